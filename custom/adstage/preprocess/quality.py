"""Quality control of a raw head and its alignment. No limit depends on how much brain is left."""

import numpy as np

from adstage.errors import ScanError
from adstage.preprocess.geometry import Grid, Volume, correlation
from adstage.preprocess.registration import rotation_of
from adstage.preprocess.template import brain_depth, template

THICK_MM, TOO_THICK_MM = 2.0, 3.5
MIN_FIELD_MM = 90
MIN_COVERAGE, FULL_COVERAGE = 0.85, 0.97
MIN_SNR, LOW_SNR = 4.0, 8.0
MIN_OVERLAP = 0.85
MIN_SIZE, MAX_SIZE = 0.35, 1.4  # of the template, whose brain of 1.9 litres is larger than most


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
    return {
        "voxel_mm": float(field.spacing.max()),
        "coverage": float(expected.sum() / (theirs.data > 0).sum()),
        "snr": snr,
        "overlap": float(2 * (expected & found).sum() / (expected.sum() + found.sum())),
        "rotation_degrees": float(np.degrees(rotation_of(transform).magnitude())),
        "size": float(abs(np.linalg.det(transform[:3, :3]))),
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
        raise ScanError(
            f"it does not fit the template (overlap {f['overlap']:.2f}): "
            "this is not a T1w, or part of the head is missing"
        )
    if not MIN_SIZE < f["size"] < MAX_SIZE:
        raise ScanError(
            f"its brain has {f['size']:.0%} of the template's volume: "
            "this is not an adult human, or the header's voxel size is wrong"
        )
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


def check_coverage(region: Grid, field: Grid) -> None:
    """Refuse a scan whose field of view lacks part of the brain that a model reads."""
    sparse = region.cropped(tuple(slice(None, None, max(int(2 / side), 1)) for side in region.spacing))
    wanted = brain_depth().on(sparse).data > 0.9
    if not (inside := float(field.covers(sparse, wanted.device)[wanted].float().mean())) >= 0.95:
        raise ScanError(f"the scan covers only {np.nan_to_num(inside):.0%} of the model's brain region")
