"""Quality control of a T1w head, in place of a visual check. No limit depends on how much brain is left."""

import numpy as np
from torch import Tensor

from adstage.errors import ScanError
from adstage.preprocess.geometry import Grid, Volume, correlation
from adstage.preprocess.registration import rotation_of
from adstage.preprocess.template import brain_depth, template

THICK_MM, TOO_THICK_MM = 2.0, 3.5
MIN_FIELD_MM = 90
MIN_COVERAGE, FULL_COVERAGE = 0.85, 0.97
MIN_SNR, LOW_SNR = 4.0, 8.0
MIN_OVERLAP = 0.85
MIN_CONTRAST = 1.05
MIN_FIT = 0.2


def check_field_of_view(grid: Grid) -> None:
    extent = grid.spacing * grid.shape
    if extent.min() < MIN_FIELD_MM or extent.max() > 1000:
        raise ScanError(
            f"its field of view, {' x '.join(f'{side:.0f}' for side in extent)} mm, does not cover a whole head; "
            "if it is already in template space, set space to mni"
        )


def check_signal(head: Volume) -> None:
    """Refuse noise before the mask is tried: in a head, neighbouring voxels resemble each other."""
    sparse = head.data[::3, ::3]
    if correlation(sparse[..., 1:], sparse[..., :-1]) < 0.3:
        raise ScanError("the volume holds noise, not a T1w head")


def measure(brain: Volume, field: Grid, transform: np.ndarray, snr: float) -> dict[str, float]:
    """Figures for a brain in template space that came from a scan with this field of view."""
    coarse = (slice(None, None, 2),) * 3
    ours, theirs = brain.cropped(coarse), template().cropped(coarse)
    values = ours.data.cpu()
    seen = field.covers(ours.grid.moved(transform), values.device)
    expected, found = (theirs.data > 0) & seen, (values > 0) & seen
    white, grey = (found & (template(kind).data[coarse] > 0.8) for kind in ("wm", "gm"))
    return {
        "voxel_mm": float(field.spacing.max()),
        "coverage": float(expected.sum() / (theirs.data > 0).sum()),
        "snr": snr,
        "overlap": float(2 * (expected & found).sum() / (expected.sum() + found.sum())),
        "fit": correlation(values[expected], theirs.data[expected]),
        # An upper quantile, because ventricles grow into the template's white matter.
        "contrast": float(values[white].quantile(0.6) / values[grey].quantile(0.6)) if white.any() else 0.0,
        "rotation_degrees": float(np.degrees(rotation_of(transform).magnitude())),
        "stretch": float(np.linalg.cond(transform[:3, :3])),
    }


def judge(figures: dict[str, float]) -> list[str]:
    """The doubts that these figures raise. Raises ScanError for a scan that must not be used."""
    f = figures
    if f["coverage"] < MIN_COVERAGE:
        raise ScanError(f"the scan covers only {f['coverage']:.0%} of the brain")
    if f["snr"] < MIN_SNR:
        raise ScanError(f"there is too much noise (signal to noise {f['snr']:.1f}, at least {MIN_SNR:.0f} needed)")
    if f["overlap"] < MIN_OVERLAP or f["stretch"] > 1.45:
        raise ScanError(f"it does not fit the template (overlap {f['overlap']:.2f}): part of the head may be missing")
    if f["contrast"] < MIN_CONTRAST:
        raise ScanError("white matter is not brighter than grey matter: this is not a T1w head")
    if f["fit"] < MIN_FIT:
        raise ScanError(f"it does not fit the template (correlation {f['fit']:.2f})")
    doubts = {
        f"thick slices ({f['voxel_mm']:.1f} mm)": f["voxel_mm"] > THICK_MM,
        f"the scan covers {f['coverage']:.0%} of the brain": f["coverage"] < FULL_COVERAGE,
        f"low signal to noise ({f['snr']:.1f})": f["snr"] < LOW_SNR,
        f"the head lies {f['rotation_degrees']:.0f} degrees from its header's orientation, so left and right "
        "are not certain": f["rotation_degrees"] > 70,
    }
    return [doubt for doubt, raised in doubts.items() if raised]


def check_assessable(figures: dict[str, float]) -> None:
    """Slices this thick can be aligned, but they blur away what the networks read."""
    if figures.get("voxel_mm", 0) > TOO_THICK_MM:
        raise ScanError(f"its slices are {figures['voxel_mm']:.1f} mm thick; at most {TOO_THICK_MM} mm can be assessed")


def check_region(brain: Volume, seen: Tensor) -> None:
    """Refuse a scan that lacks part of the brain that a model reads. Both lie on the model's grid."""
    wanted = (brain_depth().on(brain.grid).data > 0.9).to(seen.device)
    inside, filled = float(seen[wanted].float().mean()), float((brain.data[wanted] != 0).float().mean())
    if not (inside >= 0.95 and filled >= 0.7):
        raise ScanError(f"the scan covers only {np.nan_to_num(min(inside, filled)):.0%} of the model's brain region")
