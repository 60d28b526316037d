"""Random changes to a training batch, all at once and on its device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms.regularization.array import MixUp
from torch import Tensor

from adstage.preprocess.geometry import gaussian

THIN = 16  # an axis shorter than this is neither cropped, moved nor turned


@dataclass(frozen=True)
class Augment:
    """Each strength is the most that a change can be; 0 switches it off.

    Args:
        crop: the share of each side that is cut away, at random ends. For a network that pools globally.
        affine: rotation, scale and shear, as a fraction.
        shift: translation, as a fraction of the view's side. Without ``affine`` it is by whole voxels.
        gamma: contrast of the T1w channel, as the logarithm of an exponent.
        blur: of the T1w channel, as a Gaussian's sigma in voxels. Each view is blended with its blurred self.
        noise: in the T1w channel, as a standard deviation where white matter is 1.
        flip: swap left and right in half of the batches. For views whose first axis runs that way.
        mixup: the Beta parameter with which two samples and their labels are blended (arXiv:1710.09412).
    """

    crop: float = 0.0
    affine: float = 0.0
    shift: float = 0.0
    gamma: float = 0.0
    blur: float = 0.0
    noise: float = 0.0
    flip: bool = False
    mixup: float = 0.0

    def _cropped(self, image: Tensor) -> Tensor:
        if not self.crop:
            return image
        sides = torch.tensor(image.shape[2:])
        kept = (sides * (1 - self.crop)).round().long().clamp(min=THIN).minimum(sides)
        starts = (torch.rand(len(image), len(sides)) * (sides - kept + 1)).long()
        boxes = ([slice(*ends) for ends in torch.stack([start, start + kept], dim=1).tolist()] for start in starts)
        return torch.stack([view[:, *box] for view, box in zip(image, boxes, strict=True)])

    def _moved(self, image: Tensor) -> Tensor:
        sides = torch.tensor(image.shape[2:])
        free = sides >= THIN
        if not self.affine:
            steps = (torch.empty(len(sides)).uniform_(-self.shift, self.shift) * sides * free).round().long()
            return image.roll(steps.tolist(), list(range(2, image.dim()))) if steps.any() else image
        if len(sides) == 3 and not free.all():  # as channels of a picture, a slab's slices move five times faster
            thin = 2 + int(sides.argmin())
            slices = image.movedim(thin, 2)
            return self._moved(slices.flatten(1, 2)).unflatten(1, slices.shape[1:3]).movedim(2, thin)
        free = free.flip(0)  # affine_grid counts axes from the last
        change = torch.empty(len(image), len(sides), len(sides) + 1).uniform_(-1, 1) * free[:, None]
        change *= torch.cat([self.affine * free, torch.tensor([2 * self.shift])])
        theta = (torch.eye(len(sides), len(sides) + 1) + change).to(image.device)
        where = F.affine_grid(theta, list(image.shape), align_corners=False)
        return F.grid_sample(image.float(), where, padding_mode="border", align_corners=False)

    def _rescanned(self, t1w: Tensor) -> Tensor:
        """With the contrast, resolution and noise of another scanner for each view."""

        def draw(low: float, high: float) -> Tensor:
            return torch.empty(len(t1w), *[1] * (t1w.dim() - 1)).uniform_(low, high).to(t1w.device)

        if self.gamma:
            t1w = (t1w.abs().clamp(min=1e-6).log() * draw(-self.gamma, self.gamma).exp()).exp() * t1w.sign()
        if self.blur:
            t1w = t1w.lerp(gaussian(t1w, [self.blur] * (t1w.dim() - 2)), draw(0, 1))
        if self.noise:
            t1w = t1w + torch.randn(t1w.shape).to(t1w.device) * draw(0, self.noise)
        return t1w

    def __call__(self, image: Tensor, *, t1: bool) -> Tensor:
        """The views cropped, moved, flipped and as if rescanned. ``t1`` says if the first channel is a T1w."""
        if image.shape[1]:
            image = self._moved(self._cropped(image))
            if self.flip and torch.rand(()) < 0.5:
                image = image.flip(2)
        image = image.float()
        if t1:
            image[:, :1] = self._rescanned(image[:, :1])
        return image

    def mixed(self, batches: Sequence[Tensor], random_state: np.random.RandomState) -> list[Tensor]:
        """Each of these with the same pairs of samples blended in the same shares."""
        if not self.mixup:
            return list(batches)
        mixer = MixUp(len(batches[0]), self.mixup)
        mixer.set_random_state(state=random_state).randomize(None)
        as_pictures = [batch.cpu().flatten(1)[..., None, None] for batch in batches]  # all that MixUp takes
        return [mixer.apply(flat).view(batch.shape).to(batch) for flat, batch in zip(as_pictures, batches, strict=True)]
