"""Measuring a volume in template space against the template, for the gate.

Atrophy must not count against a scan, so nothing is asked of the tissue that ventricles grow into, nor of the outer
cortex.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import apply_affine, from_matvec
from scipy.ndimage import distance_transform_edt
from scipy.spatial.transform import Rotation
from torch import Tensor

from adstage.errors import ScanError
from adstage.preprocess.geometry import Grid, Volume, bounding_box, gaussian
from adstage.preprocess.template import HIPPOCAMPUS, brain_depth, template

MAX_GAP, MAX_ONE_SIDED_GAP, MAX_LOST_PLANE, MIN_HIPPOCAMPAL_FIT = 0.8, 0.5, 0.9, 0.28
TURN_DEGREES, SHIFT_MM = 13, 9
LATTICE_MM, SHADING_SIGMA_MM, GAP_SIGMA_MM, MEDIAL_TEMPORAL_MM = 2, 20, 8, 20
SAMPLE, MIN_POINTS = 10_000, 50
MIN_OUTLINE = 0.08  # the share of dark points from which the brain's outline counts as being in view
TEMPLATE_FLUID = np.float32(0.35)


@dataclass(frozen=True)
class Expected:
    """What the template says of each point of a 2 mm lattice that is symmetric about the midline."""

    grid: Grid
    t1: np.ndarray
    outlined: np.ndarray  # the brain and a rim around it, without the tissue that ventricles grow into
    deep: np.ndarray  # the part of that which lies 5 mm or more inside the brain
    tissue: np.ndarray  # and the part of that which is not fluid
    grey: np.ndarray  # the part of that where grey matter is thick
    medial_temporal: np.ndarray

    def within(self, field: Grid) -> Expected:
        """Only what a field of view holds. The lattice keeps its width, and so its symmetry."""
        box = (slice(None), *self.grid.box_around(field.corners)[1:])
        grid = self.grid.cropped(box)
        seen = field.contains(grid.corners).all() or field.covers(grid, torch.device("cpu")).numpy()
        masks = (self.outlined, self.deep, self.tissue, self.grey, self.medial_temporal)
        return Expected(grid, self.t1[box], *(mask[box] & seen for mask in masks))


@dataclass(frozen=True)
class Evidence:
    figures: dict[str, float]
    gaps: np.ndarray  # points (N, 3) in template millimetres where a piece of the brain is missing


@cache
def _expected() -> Expected:
    box = bounding_box(brain_depth().data > 0.3)
    t1, depth = template().coarser(LATTICE_MM).cropped(box), brain_depth().data[box]
    blurred = t1.smoothed(2).data
    ventricles = (brain_depth().smoothed(6).data[box] > 0.97) & (blurred < 0.5)
    stable = ventricles | (t1.holding(ventricles).smoothed(6).data < 0.02)
    outlined, deep = (stable & (depth > 0.35)).numpy(), (stable & (depth > 0.9)).numpy()
    grey = deep & (abs(t1.smoothed(3).data.numpy() - 0.605) < 0.055)
    points = t1.grid.points(torch.ones(deep.shape, dtype=torch.bool)).numpy()
    points[:, 0] = abs(points[:, 0])
    medial_temporal = (np.linalg.norm(points - HIPPOCAMPUS, axis=1) < MEDIAL_TEMPORAL_MM).reshape(deep.shape)
    values = t1.data.numpy().clip(TEMPLATE_FLUID)
    return Expected(t1.grid, values, outlined, deep, deep & (blurred.numpy() > 0.55), grey, medial_temporal)


def _sample(where: np.ndarray) -> np.ndarray:
    """The flat indices of an even sample of the true voxels."""
    indices = np.flatnonzero(where)
    return indices[:: len(indices) // SAMPLE | 1]


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a - a.mean(), b - b.mean()
    return float((a * b).sum() / max(np.sqrt((a * a).sum() * (b * b).sum()), 1e-30))


def _unshaded(volume: Tensor, expected: Expected) -> np.ndarray:
    """Without the coil's gain, which a scan that others aligned may still have: its smooth ratio to the template."""
    sparse = (slice(None, None, 2),) * 3
    ours, tissue = volume.numpy()[sparse], expected.tissue[sparse]
    floor = min(ours.min(), 0)
    lit = tissue & (ours - floor > 0.5 * np.median(ours[tissue] - floor))
    pair = torch.from_numpy(np.stack([(ours - floor) * lit, expected.t1[sparse] * lit]))
    found, wanted = gaussian(pair, [SHADING_SIGMA_MM / LATTICE_MM / 2] * 3)
    gain = (found + 1e-3 * found.mean()) / (wanted + 1e-3 * wanted.mean())
    return (
        ((volume - floor) / F.interpolate(gain[None, None], volume.shape, mode="trilinear")[0, 0]).nan_to_num().numpy()
    )


def _detail(values: np.ndarray, inside: np.ndarray, step: int) -> dict[str, float]:
    """Two signs of anatomy at the scale of ``step`` voxels.

    ``sharpness`` is how much of the variogram's rise from 1 to 4 steps has come by 2. It is 0.2 for a smooth image,
    and white noise does not change it. Noise that is itself a little smooth does, but it lacks ``edges``: the 99th
    percentile of the difference between neighbours over its median, which is 3.8 for any Gaussian noise.
    """
    starts, flat, changes = _sample(inside), values.ravel(), []
    for axis, side in enumerate(values.shape):
        if side > 12 * step:  # across a slab there are too few pairs
            lags = np.array([[1], [2], [4]]) * step * math.prod(values.shape[axis + 1 :])
            ends = starts + lags[-1]
            paired = starts[inside.ravel().take(ends, mode="clip") & (ends < len(flat))]
            changes.append(np.abs(flat[paired + lags] - flat[paired]))
    near, middle, far = np.square(every := np.hstack(changes)).sum(1)
    usual, steep = np.quantile(every[0], [0.5, 0.99])
    return {"sharpness": float((middle - near) / max(far - near, 1e-30)), "edges": float(steep / max(usual, 1e-3))}


def _misplacement(values: np.ndarray, deep: np.ndarray, expected: Expected) -> float:
    """How much better the template fits after the best of twelve turns and shifts than it does in place."""
    whole, chosen = _expected(), deep[::4]
    voxels = np.stack([*np.unravel_index(chosen, values.shape), np.ones(len(chosen))]).astype(np.float32)
    moved = (np.linalg.inv(whole.grid.affine) @ _moves() @ expected.grid.affine)[:, :3].astype(np.float32) @ voxels
    theirs = whole.t1.ravel()[np.ravel_multi_index(moved.round().astype(int).swapaxes(0, 1), whole.t1.shape, "clip")]
    in_place, *elsewhere = (_correlation(values.ravel()[chosen], own) for own in theirs)
    return max(elsewhere) - in_place


@cache
def _moves() -> np.ndarray:
    """No move, then one about and one along each axis in each direction."""
    axes, centre = np.vstack([np.eye(3), -np.eye(3)]), np.array([0, -18, 10])
    turns = Rotation.from_rotvec(TURN_DEGREES * axes, degrees=True).as_matrix()
    turned = [from_matvec(turn, centre - turn @ centre) for turn in turns]
    return np.stack([np.eye(4), *turned, *(from_matvec(np.eye(3), SHIFT_MM * axis) for axis in axes)])


def _lost_planes(missing: np.ndarray, tissue: np.ndarray) -> tuple[float, np.ndarray]:
    """The largest share of one plane's tissue that is missing, and the voxels of any plane that is lost.

    Planes that only graze the brain do not count.
    """
    worst, lost = 0.0, np.zeros_like(missing)
    for axis in range(3):
        sparse = tuple(slice(None, None, 1 if other == axis else 2) for other in range(3))
        others = tuple(other for other in range(3) if other != axis)
        gone, wanted = (mask[sparse].sum(others, np.uint16, keepdims=True) for mask in (missing, tissue))
        share = gone / np.maximum(wanted, 1) * (wanted >= max(wanted.max() / 4, MIN_POINTS / 2))
        if (worst := max(worst, float(share.max()))) > MAX_LOST_PLANE:
            lost |= missing & (share > MAX_LOST_PLANE)
    return worst, lost


def _gaps(missing: np.ndarray, expected: Expected) -> tuple[dict[str, float], np.ndarray]:
    """The largest local share of expected tissue that is missing, and the voxels of any gap.

    Atrophy leaves thin gyri standing, so only surgery, a cyst or a cut empties a whole neighbourhood. Around the
    hippocampus the two sides are so alike that a smaller gap shows against the other side.
    """
    steps = np.array([1, *(1 + (side > 20) for side in missing.shape[1:])])  # every second plane will do, of many
    sparse = tuple(slice(None, None, step) for step in steps)
    both = torch.from_numpy(np.stack([missing[sparse], expected.tissue[sparse]]).astype(np.float32))
    lost, wanted = gaussian(both, GAP_SIGMA_MM / LATTICE_MM / steps).numpy()
    measured = expected.tissue[sparse] & (wanted > 0.5)
    share = np.divide(lost, wanted, where=measured, out=np.zeros_like(lost))
    one_sided = (share - share[::-1]) * (expected.medial_temporal[sparse] & measured[::-1])
    gaps = np.zeros_like(missing)
    gaps[sparse] = (share > MAX_GAP) | (one_sided > MAX_ONE_SIDED_GAP)
    if gaps.any():  # so far only their centres
        gaps = missing & (distance_transform_edt(~gaps, LATTICE_MM) < 1.5 * GAP_SIGMA_MM)
    return {"gap": float(share.max()), "one_sided_gap": float(one_sided.max())}, gaps


def _hippocampal_fit(values: np.ndarray, expected: Expected) -> tuple[float, np.ndarray]:
    """The correlation with the template around whichever hippocampus fits it worse, and those voxels' indices."""
    sides = np.split(near := np.flatnonzero(expected.medial_temporal), [np.searchsorted(near, values.size // 2)])
    fits = [
        _correlation(values.flat[side], expected.t1.flat[side]) if len(side) > 4 * MIN_POINTS else 1 for side in sides
    ]
    return min(fits), sides[int(np.argmin(fits))]


def examine(brain: Volume, field: Grid) -> Evidence:
    """Measure a volume in template millimetres against the template, wherever its ``field`` of view reaches."""
    expected = _expected().within(field)
    deep, outlined, theirs = _sample(expected.deep), _sample(expected.outlined), expected.t1.ravel()
    whites, greys = deep[theirs[deep] > 0.85], deep[(theirs[deep] > 0.6) & (theirs[deep] < 0.72)]
    if min(len(whites), len(greys), expected.grey.sum()) < MIN_POINTS:
        raise ScanError("it is not aligned to the template: its header places too little of it in the brain")
    volume = _unshaded(brain.coarser(LATTICE_MM).on(expected.grid, padding="border").data, expected)
    ours = volume.ravel()
    fluid, top = np.quantile(ours[deep], [0.01, 0.99])
    grey, white = np.median(ours[greys]), np.quantile(ours[whites], 0.6)  # fluid and grey matter reach into the white
    span = max(white - fluid, (top - fluid) / 2, 1e-30)
    np.clip((ours - fluid) / span, 0, 1.3, out=ours)
    thick_grey = ours[_sample(expected.grey)]
    figures = {
        "inner_fit": _correlation(ours[deep], theirs[deep]),
        "contrast": float((white - grey) / span),
        "grey_share": float(np.mean((thick_grey > 0.25) & (thick_grey < 0.85))),
        "misplacement": _misplacement(volume, deep, expected),
        **_detail(volume, expected.deep, max(int(field.spacing.min() / LATTICE_MM + 0.3), 1)),
    }
    if len(outlined) and np.mean(theirs[outlined] <= TEMPLATE_FLUID) > MIN_OUTLINE:
        figures["fit"] = _correlation(ours[outlined], theirs[outlined])
    missing = expected.tissue & ((volume < 0.55 * (grey - fluid) / span) | (volume > 1.25))
    sizes, gaps = _gaps(missing, expected)
    sizes["lost_plane"], planes = _lost_planes(missing, expected.tissue)
    gaps |= planes
    figures["hippocampal_fit"], hippocampus = _hippocampal_fit(volume, expected)
    if figures["hippocampal_fit"] < MIN_HIPPOCAMPAL_FIT:
        gaps.flat[hippocampus] = True
    voxels = np.argwhere(gaps) if gaps.any() else np.zeros((0, 3))
    return Evidence(figures | sizes, apply_affine(expected.grid.affine, voxels))
