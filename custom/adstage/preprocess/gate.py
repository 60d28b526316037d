"""The gate that every volume passes once it lies in template space, whoever aligned it.

It asks for evidence of a T1w of a human brain, aligned and intact. Atrophy must not count against a scan, so nothing
is asked of the tissue that ventricles grow into, nor of the outer cortex. docs/benchmarks.md sets each limit beside the
nearest real scan.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import apply_affine
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from adstage.errors import ScanError
from adstage.preprocess.geometry import Grid, Volume, bounding_box, gaussian
from adstage.preprocess.template import HIPPOCAMPUS, brain_depth, template

MIN_FIT, MIN_INNER_FIT, SURE_INNER_FIT, MIN_HIPPOCAMPAL_FIT = 0.5, 0.25, 0.45, 0.28
MIN_CONTRAST, MIN_GREY = 0.1, 0.42
MIN_SHARPNESS = 0.3
MAX_GAP, MAX_ONE_SIDED_GAP = 0.8, 0.5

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

    def within(self, field: Grid) -> "Expected":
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


def check_intensities(head: Volume) -> None:
    """Refuse a mask or a label map, before resampling blends its values."""
    sample = head.data.flatten()[:: head.data.numel() // 20_000 | 1].numpy()
    counts = np.sort(np.unique(sample[sample > sample.mean()], return_counts=True)[1])
    shares = counts / max(counts.sum(), 1)
    # After resampling, a segmentation still has two plateaus; a T1w can have one, where white matter was flattened.
    if shares[-3:].sum() > 0.5 or (len(shares) > 1 and shares[-2] > max(0.08, 10 * np.median(shares))):
        raise ScanError("many of its voxels share a few values: this is a mask or a label map, not a T1w")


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


def _sharpness(values: np.ndarray, inside: np.ndarray, step: int) -> float:
    """How much of the variogram's rise from 1 to 4 steps has come by 2 steps.

    It is 0.2 for an image without detail at this scale, and white noise does not change it.
    """
    starts, flat, squares = _sample(inside), values.ravel(), np.zeros(3)
    for axis, side in enumerate(values.shape):
        if side > 12 * step:  # across a slab there are too few pairs
            lags = np.array([1, 2, 4]) * step * math.prod(values.shape[axis + 1 :])
            paired = starts[inside.ravel().take(starts + lags[-1], mode="clip") & (starts + lags[-1] < len(flat))]
            squares += [np.square(flat[paired + lag] - flat[paired]).sum() for lag in lags]
    return float((squares[1] - squares[0]) / max(squares[2] - squares[0], 1e-30))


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
        "sharpness": _sharpness(volume, expected.deep, max(int(field.spacing.min() / LATTICE_MM + 0.01), 1)),
    }
    if len(outlined) and np.mean(theirs[outlined] <= TEMPLATE_FLUID) > MIN_OUTLINE:
        figures["fit"] = _correlation(ours[outlined], theirs[outlined])
    unlike_tissue = (volume < 0.55 * (grey - fluid) / span) | (volume > 1.25)
    sizes, gaps = _gaps(expected.tissue & unlike_tissue, expected)
    figures["hippocampal_fit"], hippocampus = _hippocampal_fit(volume, expected)
    if figures["hippocampal_fit"] < MIN_HIPPOCAMPAL_FIT:
        gaps.flat[hippocampus] = True
    voxels = np.argwhere(gaps) if gaps.any() else np.zeros((0, 3))
    return Evidence(figures | sizes, apply_affine(expected.grid.affine, voxels))


def objection(figures: dict[str, float]) -> str:
    """Why these are not the figures of an aligned T1w; empty if they are."""
    fit, inner_fit = figures.get("fit", 1), figures["inner_fit"]
    aligned = inner_fit >= (MIN_INNER_FIT if fit >= MIN_FIT else SURE_INNER_FIT)  # a close scalp blurs the outline
    if figures["contrast"] < MIN_CONTRAST and (aligned or inner_fit < -MIN_INNER_FIT):
        return "white matter is not brighter than grey matter: this is not a T1w"
    if not aligned:
        return (
            f"it does not match the template (correlation {min(fit, inner_fit):.2f}): "
            "this is not a T1w of a brain, or it is not aligned"
        )
    if figures["grey_share"] < MIN_GREY:
        return "no grey matter stands out from fluid: this is not a T1w, but perhaps a white-matter or diffusion map"
    if figures["sharpness"] < MIN_SHARPNESS:
        return "it has no fine detail: this is not a T1w, but perhaps a PET scan or a smoothed image"
    return ""


def _missing(points: np.ndarray) -> str:
    x, y, z = points.mean(0).round().astype(int)
    return f"brain tissue is missing or out of place near MNI ({x}, {y}, {z}), as after surgery or defacing"


def admit(brain: Volume, field: Grid, region: Grid | None = None) -> tuple[dict[str, float], list[str]]:
    """The figures and warnings of a T1w. Raises ScanError for anything else, and for a gap in a model's ``region``."""
    evidence = examine(brain, field)
    if reason := objection(evidence.figures):
        raise ScanError(reason)
    gaps = evidence.gaps
    if region is not None and len(hit := gaps[region.contains(gaps)]):
        raise ScanError(f"in the model's region, {_missing(hit)}")
    return evidence.figures, [_missing(gaps)] if len(gaps) else []
