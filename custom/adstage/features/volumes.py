"""Volumes as a model's inputs."""

import math
from collections.abc import Sequence

from adstage.anatomy.coverage import share_in_view
from adstage.anatomy.hemispheres import STRUCTURES
from adstage.anatomy.volumes import Measurement
from adstage.preprocess.geometry import Grid

MIN_SHARE = 0.05  # of a structure's usual place; where a region holds less, its volume there is mostly noise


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
