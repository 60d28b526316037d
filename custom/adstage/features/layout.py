"""Which part of the brain a network reads, and how it is cut into views."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from nibabel.affines import apply_affine
from torch import Tensor

from adstage.cohort.scans import Scan
from adstage.errors import InputError, ScanError
from adstage.files import digest
from adstage.preprocess.geometry import Box, Grid, Volume
from adstage.preprocess.reading import read_volume
from adstage.preprocess.template import HIPPOCAMPUS, brain_depth

PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}
WHOLE_CENTRE, WHOLE_EXTENT = np.array([0.0, -17.0, 6.0]), np.array([160.0, 192.0, 160.0])
MEDIAL_TEMPORAL_MM = np.array([50, 40, 50])


@dataclass(frozen=True)
class Layout:
    """A scan is resampled to the grid and cropped to ``box``. With ``hemisphere``, that many voxels at each side
    become two views, the left one mirrored. With ``axis``, each slice along it is a view. ``flatten`` is the degree
    of a bias field that is divided out on the grid. Pictures have only a ``shape`` and a ``band`` (the two blurs, in
    pixels, whose difference is kept). A model without images has nothing.
    """

    shape: Sequence[int] = ()
    affine: Sequence[Sequence[float]] | None = None
    box: Sequence[Sequence[int]] = ()
    hemisphere: int = 0
    axis: int | None = None
    band: Sequence[float] = ()
    flatten: int = 0

    def same_as(self, other: Layout) -> bool:
        return digest(vars(self)) == digest(vars(other))  # a stored one has lists for tuples

    @property
    def grid(self) -> Grid:
        return Grid(np.array(self.affine), tuple(self.shape))

    @property
    def crop(self) -> Box:
        return tuple(slice(*span) for span in self.box)

    @property
    def region(self) -> Grid:
        return self.grid.cropped(self.crop)

    @property
    def view_shape(self) -> tuple[int, ...]:
        if self.affine is None:
            return tuple(self.shape) or (1, 1, 1)
        return tuple(self.cut(torch.empty(1, *self.shape, device="meta")).shape[2:])

    def cut(self, channels: Tensor) -> Tensor:
        """From (C, X, Y, Z) on the grid to views (V, C, ...)."""
        views = channels[(slice(None), *self.crop)][None]
        if self.hemisphere:
            views = torch.cat([views[:, :, : self.hemisphere].flip(2), views[:, :, -self.hemisphere :]])
        return views if self.axis is None else views.movedim(2 + self.axis, 1).flatten(0, 1)

    def paste(self, maps: Tensor, between: float = 0.0) -> Volume:
        """From one map a view back to template space, with a value for what lies ``between`` two hemispheres."""
        if self.axis is not None:
            maps = maps.unflatten(0, (2 if self.hemisphere else 1, -1)).movedim(1, 1 + self.axis)
        if not self.hemisphere:
            return Volume(maps[0], self.region.affine)
        whole = maps.new_full(self.region.shape, between)
        whole[: self.hemisphere], whole[-self.hemisphere :] = maps[0].flip(0), maps[1]
        return Volume(whole, self.region.affine)

    def __str__(self) -> str:
        size = " x ".join(map(str, self.view_shape))
        if self.affine is None:
            return f"pictures at {size}" if self.shape else "no image"
        low, high = self.region.corners.min(0), self.region.corners.max(0)
        where = ", ".join(f"{name} {a:.0f} to {b:.0f}" for name, a, b in zip("xyz", low, high, strict=True))
        count = "" if self.axis is None else f"{self.region.shape[self.axis]} {list(PLANES)[self.axis]} slices of "
        return f"{count}{size} voxels{' from each hemisphere' if self.hemisphere else ''} (MNI {where} mm)"


def usual_grid(scans: Sequence[Scan]) -> Grid | None:
    """The commonest grid of an even sample of the scans, if most are in template space and that is a part of it."""
    volumes = [scan for scan in scans if scan.images]
    aligned = [scan for scan in volumes if scan.space == "mni"]
    grids = []
    for scan in aligned[:: len(aligned) // 7 + 1] if 2 * len(aligned) > len(volumes) else []:
        with suppress(ScanError):
            grids.append(read_volume(scan.images[0]).volume.grid.canonical())
    if not grids:
        return None
    keys = [(grid.shape, grid.affine.round(2).tobytes()) for grid in grids]
    grid = grids[keys.index(Counter(keys).most_common(1)[0][0])]
    brain = brain_depth()
    covered = float(grid.covers(brain.grid, torch.device("cpu"))[brain.data > 0.5].float().mean())
    if covered < 0.002:
        raise InputError("The volumes are marked space=mni, but their headers place them outside the template's brain.")
    return grid if covered < 0.8 else None


def _axis(plane: str) -> int:
    if plane not in PLANES:
        raise InputError(f"plane is {plane!r}; choose {', '.join(PLANES)}.")
    return PLANES[plane]


def _with_region(layout: Layout, region: Any) -> Layout:
    """Crop to ``[[x0, x1], [y0, y1], [z0, z1]]`` in template millimetres."""
    box = tuple(slice(0, side) for side in layout.shape)
    if region is not None:
        if np.shape(region) != (3, 2):
            raise InputError(f"region is {region!r}; give millimetres as [[x0,x1],[y0,y1],[z0,z1]].")
        box = layout.grid.box_around(np.array(list(product(*region))))
    if any(span.start >= span.stop for span in box):
        raise InputError(f"region {region} lies outside the scans.")
    return replace(layout, box=[[span.start, span.stop] for span in box])


def picture_layout(*, size: int, band: Sequence[float] = ()) -> Layout:
    if len(band) not in (0, 2):
        raise InputError(f"band is {band!r}; give two blurs in pixels, such as [2,5], or [] for none.")
    return Layout([size, size], band=list(band))


def whole_layout(
    *,
    spacing: float,
    plane: str | None = None,
    slice_range: Sequence[float] | None = None,
    slice_step: float = 8,
    region: Any = None,
) -> Layout:
    """The whole brain as one volume, or as slices of a plane, 168 mm wide (201 mm where they run front to back)."""
    centre, extent, steps = WHOLE_CENTRE.copy(), WHOLE_EXTENT.copy(), np.full(3, float(spacing))
    axis = None if plane is None else _axis(plane)
    if axis is not None:
        steps *= 1 if plane == "coronal" else 1.2
        extent = 168 * steps / spacing
        low, high = slice_range or centre[axis] + np.array([-1, 1]) * (WHOLE_EXTENT[axis] / 2 - 16)
        centre[axis], extent[axis], steps[axis] = (low + high) / 2, abs(high - low) + slice_step, slice_step
    grid = Grid.around(centre.tolist(), steps.tolist(), np.round(extent / steps).astype(int).tolist())
    return _with_region(Layout(list(grid.shape), grid.affine.tolist(), axis=axis), region)


def partial_layout(
    grid: Grid, *, plane: str | None = None, region: Any = "medial temporal", flatten: int = 4
) -> Layout:
    """The cohort's own grid. Where it holds both hippocampi, the default is a box around each.

    The plane ``thinnest`` slices the volume across its shortest side.
    """
    axis = None if plane is None else int(np.argmin(grid.shape)) if plane == "thinnest" else _axis(plane)
    layout = Layout(list(grid.shape), grid.affine.tolist(), axis=axis, flatten=flatten)
    if region != "medial temporal":
        return _with_region(layout, None if region == "all" else region)
    x, y, z = HIPPOCAMPUS
    middle, right = apply_affine(np.linalg.inv(grid.affine), [[0, y, z], [x + 8, y, z]])
    size = np.round(MEDIAL_TEMPORAL_MM / grid.spacing).astype(int)
    reach = round(right[0] - middle[0] + size[0] / 2)
    start = np.round(middle - size / 2).astype(int)
    box = np.array([[round(middle[0]) - reach, round(middle[0]) + reach + 1], *np.c_[start, start + size][1:]])
    clipped = box.clip(0, np.array(grid.shape)[:, None])
    if (clipped[0] != box[0]).any() or (np.diff(clipped)[:, 0] * grid.spacing < 8).any():
        return _with_region(layout, None)
    return replace(layout, box=clipped.tolist(), hemisphere=int(size[0]))
