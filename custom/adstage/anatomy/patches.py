"""The segmenter's training samples: distorted patches of labelled hemispheres."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from adstage.anatomy.coverage import USUAL_BOXES
from adstage.anatomy.distortions import Atrophy, Scanner, chance, smooth_noise, uniform
from adstage.anatomy.examples import Example
from adstage.anatomy.hemispheres import BRIGHTEST, GRIDS, network_input, positions
from adstage.preprocess.geometry import Grid


def _sampled(channels: Tensor, grid: Grid, points: Tensor, padding: str = "zeros") -> Tensor:
    to_unit = torch.tensor(grid.to_unit(), dtype=torch.float32)
    where = points @ to_unit[:, :3].T + to_unit[:, 3]
    return F.grid_sample(channels[None], where[None], padding_mode=padding, align_corners=False)[0]


class Patches(Dataset[dict[str, Tensor]]):
    """Samples ``{image, label}``, drawn from torch's random numbers.

    Args:
        part: ``structures``, whose label starts with a class for all else, or ``tissues``.
        length: the samples of an epoch.
        around: for some of the structures, the share of patches that lie around it. The others lie anywhere.
        slabs: the share of patches of which only a slab is in view.
        affine: the largest rotation, scale and shear, as a fraction.
        elastic_mm: the largest deviation of a smooth displacement.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        *,
        part: str,
        shape: Sequence[int],
        length: int,
        atrophy: Atrophy,
        scanner: Scanner,
        around: Mapping[str, float],
        slabs: float = 0.2,
        affine: float = 0.1,
        elastic_mm: float = 2.5,
    ) -> None:
        self.examples, self.weights = examples, torch.tensor([float(example.weight) for example in examples])
        self.part, self.shape, self.length, self.atrophy, self.scanner = part, shape, length, atrophy, scanner
        self.around, self.slabs, self.affine, self.elastic_mm = around, slabs, affine, elastic_mm

    def __len__(self) -> int:
        return self.length

    def _box(self) -> Sequence[tuple[int, int]] | None:
        shares = torch.tensor([*self.around.values(), 1.0 - sum(self.around.values())])
        return [*map(USUAL_BOXES.get, self.around), None][int(torch.multinomial(shares, 1))]

    def _place(self) -> Grid:
        whole, shape = GRIDS[self.part], torch.tensor(self.shape)
        room = torch.tensor(whole.shape) - shape
        start = torch.rand(3) * (room + 16) - 8  # the edges would otherwise be rare
        if box := self._box():
            centre = torch.tensor([np.mean(span) + uniform(-0.4, 0.4) * np.ptp(span) for span in box])
            start = (centre - torch.tensor(whole.affine[:3, 3])) / torch.tensor(whole.spacing) - shape / 2
        first = start.round().long().clamp(min=0).minimum(room).tolist()
        return whole.cropped(tuple(slice(low, low + side) for low, side in zip(first, self.shape, strict=True)))

    def _seen(self, grid: Grid) -> Tensor:
        """Everything, or a slightly tilted slab, most often a coronal one."""
        if not chance(self.slabs):
            return torch.ones(grid.shape, dtype=torch.bool)
        axis = 1 if chance(0.7) else int(torch.randint(3, ()))
        normal = torch.eye(3)[axis] + 0.05 * torch.randn(3)
        height = (positions(grid) - torch.tensor(grid.corners.mean(0)).float()) @ normal - uniform(-12, 12)
        return height.abs() < (uniform(4, 7) if chance(0.6) else uniform(7, 30))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        example, grid = self.examples[int(torch.multinomial(self.weights, 1))], self._place()
        centre, source = torch.tensor(grid.corners.mean(0)).float(), example.images.grid
        linear = torch.eye(3) + torch.empty(3, 3).uniform_(-self.affine, self.affine) * uniform(0.3, 1)
        bend = F.interpolate(
            smooth_noise((9, 9, 9), 4, 3)[None] + 0.4 * torch.randn(3, 9, 9, 9), grid.shape, mode="trilinear"
        )
        points = (positions(grid) - centre) @ linear.T + centre + 1.5 * torch.randn(3) * torch.tensor([0.5, 1, 1])
        points = points + bend[0].movedim(0, -1) * uniform(0, self.elastic_mm)
        form = example.images.data[int(torch.randint(len(example.images.data), ()))][None]

        if example.distances is not None and chance(self.atrophy.probability):
            distances, growth = _sampled(example.distances, source, points, "border"), self.atrophy.draw()
            pushed = points + self.atrophy.displacement(distances, growth) @ linear.T
            image, targets = _sampled(form, source, pushed)[0], _sampled(example.targets, source, pushed)
            image, targets = self.atrophy.filled(image, targets, distances, growth, points[..., 0])
        else:
            image, targets = _sampled(form, source, points)[0], _sampled(example.targets, source, points)
            if self.part == "tissues" and not example.targets[0].isnan().any() and chance(self.atrophy.probability):
                image, targets = self.atrophy.widened(image, targets)

        image, seen = self.scanner(image, grid.spacing[0]).clamp(max=BRIGHTEST), self._seen(grid)
        if self.part == "structures":
            label = torch.cat([1 - (targets * seen).sum(0, keepdim=True), targets * seen]).clamp(0, 1)
        else:
            label = torch.where(seen, targets, torch.nan)
        return {"image": network_input(image, grid, seen), "label": label}


def known_voxels_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy, over the targets that are not NaN."""
    return F.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), weight=(~targets.isnan()).float())
