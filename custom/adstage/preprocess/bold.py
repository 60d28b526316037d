"""From a raw or fMRIPrep BOLD run to cleaned AAL-90 signals."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.interpolate import CubicSpline

from adstage.cohort.scans import read_sidecars
from adstage.cohort.tables import read_table
from adstage.errors import ScanError
from adstage.preprocess import motion
from adstage.preprocess.atlas import REGIONS, load_atlas
from adstage.preprocess.geometry import Volume, quantiles
from adstage.preprocess.reading import Loaded, read_volume, zero_non_finite
from adstage.preprocess.registration import RIGID, align
from adstage.preprocess.t1 import Aligned
from adstage.preprocess.template import brain_depth, template

MOTION = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
NUISANCE = (*MOTION, "white_matter", "csf")
MIN_REGION_COVERAGE, MAX_LOST_REGIONS = 0.3, 9
MIN_FIT = 0.6


@dataclass(frozen=True)
class BoldSettings:
    """``max_displacement`` is in millimetres a volume; ``min_seconds`` of the run must stay under it."""

    dropped: int = 10
    high_pass: float = 0.01
    low_pass: float = 0.1
    max_displacement: float = 0.5
    min_seconds: float = 180.0


@dataclass
class Signals:
    """Time by region; a region that was not seen is NaN."""

    series: np.ndarray
    displacement: np.ndarray = field(default_factory=lambda: np.zeros(0))
    quality: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def in_template_space(path: Path) -> bool:
    """Whether fMRIPrep has already normalised this run."""
    return bool(re.search(r"_space-MNI152[A-Za-z0-9]*_", path.name))


def repetition_time(given: float | None, timing: dict[str, Any], warnings: list[str]) -> float:
    """Seconds a volume: from the table or the sidecar, or else from a header that states its time unit."""
    stated = [float(value) for value in (given, timing.get("RepetitionTime")) if value]
    if stated and max(stated) - min(stated) > 0.01:
        raise ScanError(f"the table gives a repetition time of {stated[0]:g} s, but the sidecar {stated[1]:g} s")
    if not stated and timing.get("HeaderTime", 1) not in (0, 1):  # 1 is what software writes when it does not know
        stated = [timing["HeaderTime"]]
        warnings.append(f"the repetition time, {stated[0]:g} s, comes from the image header")
    if not stated:
        raise ScanError("the repetition time is unknown: fill the tr column or add the JSON sidecar")
    if not 0.1 <= stated[0] <= 10:
        raise ScanError(f"the repetition time is {stated[0]:g}, which is not a time in seconds")
    return stated[0]


def read_confounds(path: Path, volumes: int) -> np.ndarray:
    """Six motion parameters and two tissue means, from an fMRIPrep table."""
    table = read_table(path, NUISANCE)
    table.require(*NUISANCE)
    confounds = np.column_stack([table.numbers(name).bfill().ffill() for name in NUISANCE])
    if len(confounds) != volumes:
        raise ScanError(f"the confounds table has {len(confounds)} rows, but the run has {volumes} volumes")
    if np.isnan(confounds).any():
        raise ScanError(f"the confounds table has no values for {NUISANCE[np.isnan(confounds[0]).argmax()]}")
    return confounds


def _still(displacement: np.ndarray, tr: float, settings: BoldSettings) -> np.ndarray:
    """The numbers of the volumes that are kept. The others are censored."""
    still = np.flatnonzero(displacement <= settings.max_displacement)
    if (seconds := len(still) * tr) < settings.min_seconds or len(still) < 40:
        raise ScanError(f"only {seconds:.0f} s of the run is usable; {settings.min_seconds:.0f} s is needed")
    return still


def clean(series: np.ndarray, confounds: np.ndarray, tr: float, settings: BoldSettings) -> Signals:
    """Detrend, band-pass and regress the confounds with nilearn, leaving out volumes with too much motion.

    The filter needs even steps, so censored volumes are first interpolated from the others. nilearn 0.14 means to do
    the same, but misses some, whose spikes then spread to their neighbours.
    """
    from nilearn import signal

    displacement = motion.framewise_displacement(confounds[:, :6])
    still = _still(displacement, tr, settings)
    seen, steps = np.isfinite(series[still]).all(0), np.arange(still[0], still[-1] + 1)
    cleaned = np.full((len(still), series.shape[1]), np.nan)
    cleaned[:, seen] = signal.clean(
        CubicSpline(still, series[still][:, seen])(steps),
        confounds=CubicSpline(still, confounds[still])(steps),
        sample_mask=still - still[0],
        t_r=tr,
        high_pass=settings.high_pass,
        low_pass=settings.low_pass if settings.low_pass < 0.5 / tr else None,
        standardize="zscore_sample",
        extrapolate=False,
    )
    quality = {"usable_seconds": len(still) * tr, "mean_displacement": float(displacement.mean())}
    return Signals(cleaned, displacement, quality)


def _to_t1(mean: Volume, t1: Aligned) -> tuple[np.ndarray, float]:
    """The transform from template to BOLD millimetres, rigid with respect to the person's T1w."""
    transform = np.array(t1.facts["transform"])
    brain = t1.brain.coarser(2).moved(transform)
    inside = brain.holding(brain.data > 0.05).smoothed(2).data
    near = inside > 0.02
    chosen = torch.randperm(int(near.sum()), generator=torch.Generator().manual_seed(0))[:20_000].sort().values
    points, value, inside = (
        brain.grid.points(near)[chosen],
        brain.smoothed(1.5).data[near][chosen],
        inside[near][chosen],
    )
    reference = torch.stack([inside, value, value**2, value**3], dim=1)  # any smooth relation between the contrasts
    bright = mean.grid.points(mean.data > 0.3 * quantiles(mean.data, 0.98)[0])
    starts = np.tile(np.eye(4), (2, 1, 1))  # where the scanner put them, and centre on centre
    starts[1, :3, 3] = (bright.mean(0) - points.mean(0)).numpy()
    rough, fits = align(mean.smoothed(4), points[::4], reference[::4], starts, freedom=RIGID, iterations=25)
    fine, fit = align(mean, points, reference, rough[[fits.argmax()]], freedom=RIGID, iterations=25)
    return fine[0] @ transform, float(fit[0])


def _tissue_means(run: Volume, t1: Aligned) -> np.ndarray:
    """Mean signal of deep white matter and ventricles: the template's tissue, where the person's T1w agrees."""
    brain = t1.brain.coarser(2)
    white, grey = (template(kind).on(brain.grid).data for kind in ("wm", "gm"))
    deep = brain_depth().smoothed(6).on(brain.grid).data > 0.98
    means = []
    for name, mask in {
        "white matter": (white > 0.9) & (brain.data > 0.85),
        "ventricles": deep & (white + grey < 0.6) & (brain.data < 0.5),
    }.items():
        purity = brain.holding(mask).smoothed(1.5).on(run.grid).data
        if purity.max() < 0.3:
            raise ScanError(f"the run does not cover the {name}")
        means.append(run.data[:, purity >= 0.85 * purity.max()].mean(1).numpy())  # the purest voxels: an erosion
    return np.column_stack(means)


def region_means(run: Volume, atlas: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each region's mean signal in a run placed in template space, and the share of the region that has signal."""
    regions = load_atlas(atlas)
    mean = run.data.mean(0)
    labels = (regions.on(run.grid, "nearest").data * (mean > 0.2 * quantiles(mean, 0.98)[0])).long()
    lit = run.holding(mean > 0.2 * quantiles(mean, 0.98)[0]).on(regions.grid, "nearest").data
    numbers = regions.data.long().flatten()
    coverage = (torch.bincount(numbers, lit.flatten()) / torch.bincount(numbers))[1:].numpy()
    series = torch.stack([run.data[:, labels == n].mean(1) for n in range(1, len(REGIONS) + 1)], dim=1).double().numpy()
    series[:, coverage < MIN_REGION_COVERAGE] = np.nan
    return series, coverage


def _correct_timing(run: Volume, loaded: Loaded, tr: float, steps: np.ndarray) -> None:
    times, direction = (
        np.array(loaded.timing.get("SliceTiming", []), float),
        loaded.timing.get("SliceEncodingDirection"),
    )
    axis = "ijk".find((direction or "k")[0])
    if len(times) != run.grid.shape[axis] or not 0 <= times.min() <= times.max() <= tr:
        loaded.warnings.append("slice timing is unknown, so it was not corrected")
    else:
        times = times[::-1] if direction in ("i-", "j-", "k-") else times
        motion.correct_slice_timing(run, times, axis=axis, tr=tr, steps=steps)


def _head_motion(run: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Each volume's transform, and its six parameters about the middle of the head."""
    index = motion.stillest(run)
    reference, transforms = run.data[index].nan_to_num(0, 0, 0), motion.estimate_motion(run, index)
    centre = run.grid.points(reference > 0.3 * quantiles(reference, 0.98)[0]).mean(0).numpy()
    return transforms, motion.motion_parameters(transforms, centre)


def _only(run: Volume, kept: np.ndarray, loaded: Loaded) -> Volume:
    """The run with just these volumes, in its own memory."""
    for new, old in enumerate(kept):
        run.data[new] = run.data[old]
    loaded.warnings += zero_non_finite(run.data[: len(kept)].numpy())
    return run.holding(run.data[: len(kept)])


def bold_signals(
    path: Path, *, t1: Aligned | None, confounds: Path | None, tr: float | None, atlas: Path, settings: BoldSettings
) -> Signals:
    """Region signals of a run. A raw one is corrected and registered through ``t1``; fMRIPrep's needs ``confounds``."""
    loaded = read_volume(path, functional=True)
    loaded.timing |= read_sidecars(path)
    tr = repetition_time(tr, loaded.timing, loaded.warnings)
    volumes = loaded.voxels.shape[3]
    if (seconds := max(volumes - settings.dropped, 0) * tr) < settings.min_seconds:
        raise ScanError(
            f"the run lasts {seconds:.0f} s after its first volumes; {settings.min_seconds:.0f} s is needed"
        )
    run = Volume(torch.from_numpy(loaded.voxels).movedim(3, 0)[settings.dropped :].contiguous(), loaded.affine)
    quality = {}
    if in_template_space(path):
        if confounds is None:
            raise ScanError("an fMRIPrep run needs its table in the confounds column")
        nuisance = read_confounds(confounds, volumes)[settings.dropped :]
        still = _still(motion.framewise_displacement(nuisance[:, :6]), tr, settings)
        run = _only(run, still, loaded)
    elif t1 is None:
        raise ScanError("a raw run is registered through the person's T1w, and there is none")
    else:
        transforms, parameters = _head_motion(run)
        still = _still(motion.framewise_displacement(parameters), tr, settings)
        run = _only(run, still, loaded)
        _correct_timing(run, loaded, tr, still)
        run = motion.realign(run, transforms[still])
        to_bold, quality["t1_fit"] = _to_t1(run.holding(run.data.mean(0)), t1)
        if quality["t1_fit"] < MIN_FIT:
            raise ScanError(f"the run does not fit the T1w (correlation {quality['t1_fit']:.2f})")
        run = run.moved(np.linalg.inv(to_bold))
        nuisance = np.hstack([parameters, np.full((len(parameters), 2), np.nan)])
        nuisance[still, 6:] = _tissue_means(run, t1)
    series = np.full((len(nuisance), len(REGIONS)), np.nan)
    series[still], coverage = region_means(run, atlas)
    signals = clean(series, nuisance, tr, settings)
    signals.quality |= quality | {"least_region_coverage": float(coverage.min())}
    signals.warnings += loaded.warnings
    return signals
