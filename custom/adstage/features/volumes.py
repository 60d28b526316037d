"""Volumes as a model's inputs."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from adstage.anatomy.coverage import share_in_view
from adstage.anatomy.hemispheres import GREY, STRUCTURES
from adstage.anatomy.segmenter import hemispheres_of
from adstage.anatomy.volumes import Measurement
from adstage.preprocess.geometry import Grid, Volume

MIN_SHARE = 0.05  # of a structure's usual place; where a region holds less, its volume there is mostly noise
FLUID = 0.25  # as in an MP-RAGE, where white matter is 1


def volumes_in(region: Grid | None) -> list[str]:
    """What can be measured in a region of template space, or in the whole brain."""
    structures = [name for name in STRUCTURES if region is None or share_in_view(name, [region]) >= MIN_SHARE]
    return [*structures, "grey_matter", "white_matter"]


def volume_features(measured: Measurement, names: Sequence[str]) -> list[float]:
    """The cube root of each volume, both sides together, in template space. NaN for a scan that was not measured.

    The template's millimetres take out the head's size, and the root takes out the skew of the ventricles.
    """
    if measured.status != "ok":
        return [math.nan] * len(names)
    sizes = measured.in_template
    return [math.cbrt(sum(sizes[own] for own in sizes if own.startswith(name))) for name in names]


def structure_features(brain: Volume, present: Tensor, field: Grid) -> dict[str, float]:
    """The same roots for the deep structures, from a brain whose fluid is 0, grey matter 0.5 and white matter 1.

    The segmenter itself evens out only grey and white matter, so the brightness of a scanner's fluid would move an
    atrophied hippocampus by 5%. Here all three tissues get the intensities that it learned from.
    """
    darker, brighter = 2 * brain.data.clamp(max=0.5), 2 * (brain.data - 0.5).clamp(min=0)
    usual = brain.holding((FLUID + (GREY - FLUID) * darker + (1 - GREY) * brighter) * present)
    sides = hemispheres_of(usual, [field, brain.grid], "structures").values()
    return dict(zip(STRUCTURES, np.cbrt(np.sum([side.volumes for side in sides], axis=0)).tolist(), strict=True))
