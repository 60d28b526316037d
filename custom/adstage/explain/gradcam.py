"""Grad-CAM (Selvaraju et al. 2017) for a scan's predicted class, and the share of each input in it."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.data.meta_tensor import MetaTensor
from monai.transforms.spatial.array import SpatialResample
from torch import Tensor, nn

from adstage.data.views import Views, plain
from adstage.networks.classifier import Classifier, Member
from adstage.preprocess.geometry import gaussian
from adstage.stats.scores import ScanScores, score

VIEWS_AT_ONCE, BLUR_CELLS, BLUR_VOXELS = 32, 0.6, 2.0


@dataclass(frozen=True)
class Explanation:
    """``evidence`` has one map a view, from -1 (against the class) to 1 over the scan.

    The shares of each kind of input sum to 1. ``members`` holds each member's own probabilities.
    """

    evidence: Tensor
    channel_shares: np.ndarray
    numeric_shares: np.ndarray
    members: np.ndarray

    @property
    def maps(self) -> Tensor:
        """The evidence for the class alone, from 0 to 1."""
        return self.evidence.clamp(min=0) / self.evidence.max().clamp(min=1e-30)


def _layers(network: Any) -> list[nn.Module]:
    """Where to look: the end of the papers' networks' stems, or any convolution of another network.

    After the stem, attention carries evidence to cells far from where it was seen.
    """
    if hasattr(network, "stem_end"):
        return [network.features[network.stem_end]] if network.features else []
    return [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Conv3d)]


@contextmanager
def _watching(classifier: Classifier) -> Iterator[dict[int, Tensor]]:
    """Each member's watched feature map in the latest forward pass."""
    members = classifier.each_member()
    seen: dict[int, Tensor] = {}

    def keeper(index: int) -> Callable[..., Tensor]:
        def keep(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            if index not in seen or output[0, 0].numel() > 1:
                seen[index] = output
            return output.clone()  # an in-place activation must not overwrite what was kept

        return keep

    hooks = [layer.register_forward_hook(keeper(n)) for n, m in enumerate(members) for layer in _layers(m.network)]
    hooks.append(members[0].fused.register_forward_pre_hook(lambda *_: seen.clear()))
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def fit_reference_activation(classifier: Classifier, scores: ScanScores) -> tuple[Classifier, ScanScores]:
    """A fitting step that gives each member its mean feature map over the scored views. No logit changes."""
    fitted = copy.deepcopy(classifier)
    sums: dict[int, Any] = defaultdict(float)

    def add(*_: object) -> None:
        for index, maps in seen.items():
            sums[index] += maps.sum(0)

    with _watching(fitted) as seen, fitted.register_forward_hook(add):
        score(fitted, scores.views)
    for index, total in sums.items():
        fitted.each_member()[index].reference_activation = total / len(scores.views)
    return fitted, scores


def _spread(cells: Tensor, shape: torch.Size, stride: int, padded: int) -> Tensor:
    """Share cells out among the view's voxels, from where each cell's centre lies."""
    for axis, side in enumerate(shape, start=1):
        count = cells.shape[axis]
        size = 2 * stride or max(side, padded) / count  # a stem ends in a pool of 2
        position = (torch.arange(side) - (stride or size - 1) / 2) / size
        weights = (1 - (position.clamp(0, count - 1) - torch.arange(count)[:, None]).abs()).clamp(min=0)
        cells = (cells.movedim(axis, -1) @ weights.to(cells) / size).movedim(-1, axis)
    return cells


def _evidence(change: Tensor, slope: Tensor) -> Tensor:
    """Change times gradient, weighted towards the cells that are most unusual.

    A lesion also shifts a scan's intensity scaling, which leaves weak evidence in every cell.
    """
    unusual = change.square().sum(1)
    return (change * slope).sum(1) * unusual / unusual.mean().clamp(min=1e-30)


def _slopes(member: Member, numeric: Tensor, target: int) -> Tensor:
    """How far the target's lead moves with each of the image's logits."""
    units = torch.eye(len(member.offset), device=numeric.device)
    numeric = numeric.expand(len(units), -1)
    moved = member.finish(units, numeric) - member.finish(0 * units, numeric)
    return moved[:, target] - moved.mean(1)


def _linear_evidence(classifier: Classifier, views: Tensor, numeric: Tensor, target: int) -> Tensor:
    """What each voxel adds to the target's lead through the members' linear models."""
    channels, members = classifier.channels(views), classifier.each_member()
    leads = [m.linear.by_voxel(channels, _slopes(m, numeric, target)) for m in members if m.linear is not None]
    if not leads:
        return views.new_zeros(len(views), *views.shape[2:])
    evidence = torch.stack(leads).mean(0)
    return gaussian(evidence, [BLUR_VOXELS] * (views.dim() - 2))[(slice(None), *map(slice, views.shape[2:]))]


def _finished(members: Sequence[Member], of_image: Tensor, numeric: Tensor) -> Tensor:
    """Each member's own logits from those of its image, as (members, rows of numeric, classes)."""
    pairs = zip(members, of_image.expand(-1, len(numeric), -1), strict=True)
    return torch.stack([member.finish(logits, numeric) for member, logits in pairs])


def _stacked_parts(members: Sequence[Member], of_scan: Tensor, numeric: Tensor, target: int) -> Tensor:
    """What the target's lead would lose without each numeric input. A gradient would miss where the curve is flat."""
    each_missing = numeric.repeat(len(numeric), 1).fill_diagonal_(torch.nan)
    lost = (_finished(members, of_scan, numeric[None]) - _finished(members, of_scan, each_missing)).mean(0)
    return lost[:, target] - lost.mean(1)


def _shares(parts: Tensor) -> np.ndarray:
    return (parts / parts.sum().clamp(min=1e-30)).cpu().numpy()


@torch.enable_grad()
def explain(classifier: Classifier, views: Tensor, numeric: Tensor, target: int) -> Explanation:
    """What raises the logit of ``target`` above the mean logit, in one scan's views.

    Activations are weighted by their own gradients, not by each channel's mean gradient (HiResCAM, arXiv:2011.08891).
    The two are equal under a global average; under a flattened grid only this one marks where the evidence is.
    They count from their mean over the training scans, so that what every brain has does not light up.
    """
    members = classifier.eval().each_member()
    maps, channels, numbers = [], views.new_zeros(views.shape[1]), torch.zeros_like(numeric)
    of_image = []
    with _watching(classifier) as seen:
        for part in views.split(VIEWS_AT_ONCE):
            image, values = part.clone().requires_grad_(), numeric.clone().requires_grad_()
            read, repeated = classifier.channels(image), values.expand(len(image), -1)
            of_image.append(torch.stack([member.image_logits(read, repeated) for member in members]))
            logits = _finished(members, of_image[-1], repeated).mean(0)
            wanted = [image, values, *seen.values()]
            slopes = torch.autograd.grad((logits[:, target] - logits.mean(1)).sum(), wanted, materialize_grads=True)
            channels += (slopes[0] * part).abs().transpose(0, 1).flatten(1).sum(1)
            numbers += slopes[1]
            heat = _linear_evidence(classifier, part, numeric, target)
            if seen:
                changes = [seen[index].detach() - members[index].reference_activation for index in seen]
                each = [_evidence(change, slope) for change, slope in zip(changes, slopes[2:], strict=True)]
                cells = gaussian(torch.stack(each).sum(0), [BLUR_CELLS] * (part.dim() - 2))
                heat += _spread(
                    cells, part.shape[2:], getattr(members[0].network, "stem_stride", 0), classifier.min_side
                )
            maps.append(heat.cpu())
    heat = torch.cat(maps)
    of_scan = torch.cat(of_image, dim=1).detach().mean(1, keepdim=True)
    opinions = _finished(members, of_scan, numeric[None])[:, 0].softmax(1).cpu().numpy()
    if members[0].stack is None:
        moved = (numbers * (numeric - torch.stack([member.mean for member in members]).mean(0))).abs().nan_to_num()
    else:
        moved = _stacked_parts(members, of_scan, numeric, target).abs()
    return Explanation(heat / heat.abs().max().clamp(min=1e-30), _shares(channels), _shares(moved), opinions)


def _untransformed(heat: Tensor, image: Tensor, shape: Sequence[int]) -> Tensor:
    """A map of a transformed view, on the view as it was cut. MONAI's transforms record their moves in its affine."""
    if not isinstance(image, MetaTensor):
        return heat
    back = SpatialResample(padding_mode="zeros")
    return plain(back(MetaTensor(heat[None], image.affine), torch.eye(4), shape))[0]


def explain_scan(classifier: Classifier, views: Views, scan: int, target: int) -> Explanation:
    """``explain`` for the scan at this place in ``views``, with maps that undo any crop, flip or resizing."""
    device, images = next(classifier.buffers()).device, views.images_of(scan)
    found = explain(
        classifier, torch.stack(list(map(plain, images))).to(device), views.numeric[scan].to(device), target
    )
    maps = [_untransformed(heat, image, views.shape[1:]) for heat, image in zip(found.evidence, images, strict=True)]
    return replace(found, evidence=torch.stack(maps))
