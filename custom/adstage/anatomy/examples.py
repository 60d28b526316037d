"""Labelled brains, as the segmenter learns from them. Labels have Neuromorphometrics' numbers, as DLMUSE's do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from torch import Tensor

from adstage.anatomy.hemispheres import GRIDS, SIDES, positions, scaled
from adstage.files import PathLike, as_path
from adstage.preprocess.cache import Cache
from adstage.preprocess.geometry import Grid, Volume, gaussian
from adstage.preprocess.reading import read_volume
from adstage.preprocess.t1 import aligned_t1
from adstage.preprocess.transforms import default_steps

LABELS = {"left": (48, 32, 50, 52), "right": (47, 31, 49, 51)}  # in the order of STRUCTURES
GREY = (23, 30, 31, 32, 36, 37, 38, 39, 47, 48, *range(55, 61), 71, 72, 73, 75, 76, *range(100, 208))
WHITE = (35, 40, 41, 44, 45, 61, 62, 69)
DLMUSE_WHITE = range(81, 96)
OUTER_FLUID = (0, 46)
HALF_FLUID, FLUID_RAMP = 0.53, 0.12  # once scaled, fluid is near 0.35 and grey matter near 0.7
SULCUS = (0.4, 0.68)  # from fluid to tissue. The manual cortex runs over narrow sulci, whose fluid is not grey matter.
MARGIN_MM = 12  # around a network's grid, for what a distortion pulls in


@dataclass(frozen=True)
class Example:
    """A scan on its own voxels, placed in template millimetres.

    Args:
        images: the scan in one or more forms, such as with and without its skull.
        targets: each class's share of each voxel. NaN where the labels do not say.
        distances: for structures, millimetres from each space that ``Atrophy`` enlarges.
    """

    images: Volume
    targets: Tensor
    distances: Tensor | None
    weight: float

    def mirrored(self) -> Example:
        return Example(self.images.moved(SIDES["left"]), self.targets, self.distances, self.weight)


def _placed(image: Path, labels: Path, part: str, cache: Cache) -> tuple[Volume, Tensor, Tensor]:
    """The scan, the brain mask that preprocessing gives it, and its labels."""
    aligned = aligned_t1(image, space="native", steps=default_steps(), cache=cache)
    head = scaled(Volume(read_volume(image).volume.data, aligned.field.affine), [aligned.field], part)
    mask = aligned.brain.holding(aligned.brain.data != 0).on(aligned.field).data > 0.5
    return head, mask, read_volume(labels).volume.data.long()


def _among(labels: Tensor, numbers: Sequence[int]) -> Tensor:
    return torch.isin(labels, torch.tensor(numbers))


def _beds(hippocampus: Tensor, amygdala: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """The faces of the hippocampus on which the choroid fissure and the temporal horn lie.

    In the young both are too flat to be seen or labelled, and atrophy opens them.
    """
    slope = torch.stack(torch.gradient(gaussian(hippocampus.float(), 2.5 / grid.spacing)), dim=-1)
    outward = torch.nn.functional.normalize(-slope @ torch.tensor(np.linalg.inv(grid.affine[:3, :3])).float(), dim=-1)
    rim = torch.from_numpy(ndimage.binary_dilation(hippocampus.numpy())) & ~hippocampus & ~amygdala
    x, y, _ = positions(grid).unbind(-1)
    fissure = rim & (outward @ torch.tensor([-0.45, 0, 0.9]) > 0.7) & (y < -18) & (x < 27)
    return fissure, rim & (outward @ torch.tensor([0.9, 0, 0.45]) > 0.75) & (x > 26)


def _distance(source: Tensor, grid: Grid) -> Tensor:
    outside = ndimage.distance_transform_edt(~source.numpy(), grid.spacing) - 0.5
    return gaussian(torch.from_numpy(outside).float(), [0.6] * 3)


def _structures(brain: Volume, labels: Tensor, side: str, weight: float) -> Example:
    brain, wanted = brain.moved(SIDES[side]), GRIDS["structures"]
    corners = wanted.corners + MARGIN_MM * np.sign(wanted.corners - wanted.corners.mean(0))
    box = brain.grid.box_around(corners)
    brain, labels = brain.cropped(box), labels[box]
    targets = torch.stack([labels == number for number in LABELS[side]])
    fissure, horn_bed = _beds(targets[0], targets[1], brain.grid)
    sources = [
        _among(labels, OUTER_FLUID) & (brain.data < HALF_FLUID),
        fissure,
        _among(labels, [numbers[-1] for numbers in LABELS.values()]),
        targets[2] | horn_bed,
    ]
    targets = targets.float()
    targets[:2] *= (0.5 + (brain.data - HALF_FLUID) / FLUID_RAMP).clamp(0, 1)  # an outline can enclose some fluid
    distances = torch.stack([_distance(source, brain.grid) for source in sources])
    return Example(brain.holding(brain.data[None]), targets, distances, weight)


def _tissues(head: Volume, mask: Tensor, labels: Tensor, teaches: str, weight: float) -> Example:
    """Manual labels give grey and white matter, but no skull. Automatic ones teach only the cavity and its fluid."""
    inside, unknown = labels > 0, torch.tensor(torch.nan)
    if teaches == "cavity":
        stripped = torch.from_numpy(ndimage.binary_closing((labels > 1).numpy(), iterations=2))
        forms = [head.data * mask, head.data * stripped, head.data]
        near_brain = torch.from_numpy(ndimage.binary_dilation(_among(labels, (*GREY, *WHITE, *DLMUSE_WHITE)).numpy()))
        targets = [torch.where(near_brain, unknown, 0.0)] * 2 + [inside.float()]
    else:
        forms = [head.data * mask]
        solid = ((head.data - SULCUS[0]) / (SULCUS[1] - SULCUS[0])).clamp(0, 1)
        targets = [_among(labels, GREY) * solid, _among(labels, WHITE) * solid, torch.where(inside, 1.0, unknown)]
    coarse = [head.holding(values).coarser(GRIDS["tissues"].spacing[0]) for values in (*forms, *targets)]
    stack = torch.stack([volume.data for volume in coarse])
    return Example(coarse[0].holding(stack[: len(forms)]), stack[len(forms) :], None, weight)


def read_examples(table: PathLike, *, root: PathLike, part: str, cache_dir: PathLike | None = None) -> list[Example]:
    """Both hemispheres of each scan from which the network ``part`` can learn.

    Args:
        table: has ``image`` and ``labels`` under ``root``, a sampling ``weight``, and what the labels ``teach``:
            ``anatomy``, or only the intracranial ``cavity``.
    """
    examples = []
    for row in pd.read_csv(table).to_dict("records"):
        if part == "structures" and row["teach"] == "cavity":
            continue
        head, mask, labels = _placed(
            as_path(root) / row["image"], as_path(root) / row["labels"], part, Cache(cache_dir)
        )
        if part == "structures":
            examples += [_structures(head.holding(head.data * mask), labels, side, row["weight"]) for side in SIDES]
        else:
            examples += [right := _tissues(head, mask, labels, row["teach"], row["weight"]), right.mirrored()]
    return examples
