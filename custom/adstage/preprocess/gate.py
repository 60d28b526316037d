"""The gate that every volume passes once it lies in template space, whoever aligned it.

It asks for evidence of a T1w of a human brain, aligned and intact. docs/benchmarks.md sets each limit beside the
nearest real scan.
"""

import numpy as np

from adstage.errors import ScanError
from adstage.preprocess.evidence import Evidence, examine
from adstage.preprocess.geometry import Grid, Volume

MIN_FIT, MIN_INNER_FIT, SURE_INNER_FIT, MAX_MISPLACEMENT = 0.5, 0.25, 0.45, 0.11
MIN_CONTRAST, MIN_GREY = 0.1, 0.42
MIN_SHARPNESS, MIN_EDGES = 0.3, 4.2


def check_intensities(head: Volume) -> None:
    """Refuse a mask or a label map, before resampling blends its values."""
    sample = head.data.flatten()[:: head.data.numel() // 20_000 | 1].numpy()
    counts = np.sort(np.unique(sample[sample > sample.mean()], return_counts=True)[1])
    shares = counts / max(int(counts.sum()), 1)
    # After resampling, a segmentation still has two plateaus; a T1w can have one, where white matter was flattened.
    if shares[-3:].sum() > 0.5 or (len(shares) > 1 and shares[-2] > max(0.08, 10 * np.median(shares))):
        raise ScanError("many of its voxels share a few values: this is a mask or a label map, not a T1w")


def blank_slices(head: Volume) -> list[list[int]]:
    """The axis and index of each empty slice that lies between well-filled ones, as after a broken transfer."""
    filled, blank = head.data != 0, []
    for axis in range(3):
        sparse = filled[tuple(slice(None, None, 1 if other == axis else 3) for other in range(3))]
        counts = sparse.movedim(axis, 0).flatten(1).sum(1).cpu().numpy()
        full = np.flatnonzero(counts >= counts.max() / 4)
        blank += [[axis, index] for index in range(full[0], full[-1]) if not counts[index]]
    return blank


def check_slices(blank: list[list[int]], field: Grid, region: Grid | None) -> None:
    """Refuse a scan with blank slices in a region of template space, or anywhere."""
    spans = field.box_around((region or field).corners)
    if lost := [index for axis, index in blank if spans[axis].start <= index < spans[axis].stop]:
        raise ScanError(f"tissue is missing: {len(lost)} of its slices through the brain are blank")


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
    if figures["misplacement"] > MAX_MISPLACEMENT:
        return "it is not aligned: the template fits it better when turned or shifted"
    if figures["grey_share"] < MIN_GREY:
        return "no grey matter stands out from fluid: this is not a T1w, but perhaps a white-matter or diffusion map"
    if figures["sharpness"] < MIN_SHARPNESS or figures["edges"] < MIN_EDGES:
        return "it has no fine detail: this is not a T1w, but perhaps a PET scan, or a smoothed or very noisy image"
    return ""


def _missing(points: np.ndarray) -> str:
    x, y, z = points.mean(0).round().astype(int)
    return f"brain tissue is missing or out of place near MNI ({x}, {y}, {z}), as after surgery or defacing"


def verified(brain: Volume, field: Grid) -> Evidence:
    """The evidence that this is an aligned T1w. Raises ScanError for anything else."""
    evidence = examine(brain, field)
    if reason := objection(evidence.figures):
        raise ScanError(reason)
    return evidence


def gap_warnings(evidence: Evidence) -> list[str]:
    return [_missing(evidence.gaps)] if len(evidence.gaps) else []


def admit(brain: Volume, field: Grid, region: Grid | None = None) -> tuple[dict[str, float], list[str]]:
    """The figures and warnings of a T1w. Raises ScanError for anything else, and for a gap in a model's ``region``."""
    evidence = verified(brain, field)
    if region is not None and len(hit := evidence.gaps[region.contains(evidence.gaps)]):
        raise ScanError(f"in the model's region, {_missing(hit)}")
    return evidence.figures, gap_warnings(evidence)
