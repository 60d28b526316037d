"""A scan's Pearson matrix and graph measures, from whichever functional input it has."""

import csv
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from adstage import features
from adstage.blueprint import Blueprint
from adstage.cohort.scans import Scan, sidecars_of
from adstage.cohort.tables import key, read_matrix
from adstage.errors import InputError, ScanError, one_line, some
from adstage.preprocess import bold
from adstage.preprocess.atlas import HOW_TO_GET, REGIONS
from adstage.preprocess.cache import Cache, Computed, Entry, content_hash, stamp
from adstage.preprocess.t1 import aligned_t1

GLOBAL_MEASURES = ("aCp", "aLp", "aEloc", "aSigma", "assortativity", "synchronization")
NODAL_MEASURES = tuple(f"aCp {region}" for region in REGIONS)
MIN_TIME_POINTS = 40


def read_timeseries(path: Path) -> np.ndarray:
    """Time by AAL-90 region, from a delimited table or a .npy file. Columns named after the regions go by name."""
    try:
        table = pd.DataFrame(np.load(path)) if path.suffix == ".npy" else read_matrix(path)
        named = [key(region) for region in REGIONS]
        series = (table[named] if set(named) <= set(table) else table).to_numpy(dtype=float)
    except InputError as error:
        raise ScanError(one_line(error).removesuffix(".")) from error
    except (ValueError, IndexError, OSError, EOFError, csv.Error, zlib.error) as error:
        raise ScanError(f"{path.name} is not a readable table of numbers") from error
    if series.shape[1] not in (90, 116):
        raise ScanError(f"the time series has {series.shape[1]} columns, not one for each of AAL's 90 or 116 regions")
    if len(series) < MIN_TIME_POINTS:
        raise ScanError(f"the time series has {len(series)} time points; {MIN_TIME_POINTS} are needed")
    return series[:, : len(REGIONS)]


def _measured(signals: bold.Signals, source: Path) -> Computed:
    seen = np.isfinite(signals.series).all(0) & (np.ptp(signals.series, axis=0) > 0)
    lost = [region for region, has_signal in zip(REGIONS, seen, strict=True) if not has_signal]
    if len(lost) > bold.MAX_LOST_REGIONS:
        raise ScanError(f"{len(lost)} of the {len(REGIONS)} regions have no signal")
    if lost:
        signals.warnings.append(f"no functional signal in {some(lost)}")
    matrix = np.full((len(REGIONS),) * 2, np.nan)
    matrix[np.ix_(seen, seen)] = np.corrcoef(signals.series[:, seen].T)
    if not (np.triu(matrix, 1) > 0).any():
        raise ScanError("no two regions correlate positively")
    found = features.graph_measures(matrix)
    measures = {name: found[name] for name in GLOBAL_MEASURES}
    measures |= dict(zip(NODAL_MEASURES, np.where(seen, found["nodal_aCp"], np.nan).tolist(), strict=True))
    facts: dict[str, Any] = {"measures": measures, "quality": signals.quality, "warnings": signals.warnings}
    facts["content"] = content_hash([source])
    return {"matrix": matrix, "displacement": signals.displacement}, facts


def connectivity(
    scan: Scan, *, settings: bold.BoldSettings, steps: list[Blueprint], atlas: Path | None, cache: Cache
) -> Entry:
    """The cached ``matrix``, ``displacement`` and measures. Ready time series are taken as already cleaned."""
    source = scan.timeseries or scan.bold
    if source is None:
        raise ScanError("there is none")
    if not source.exists():
        raise ScanError(f"{source.name} does not exist")
    if scan.timeseries:
        return cache.get(("series", stamp([source])), lambda: _measured(bold.Signals(read_timeseries(source)), source))
    if atlas is None:
        raise InputError(f"BOLD runs need the AAL atlas: {HOW_TO_GET}.")
    raw = bool(scan.images) and not bold.in_template_space(source)
    tr = scan.numbers.get("tr")

    def compute() -> Computed:
        t1 = aligned_t1(scan.images[0], space=scan.space, steps=steps, cache=cache).admitted() if raw else None
        try:
            signals = bold.bold_signals(source, t1=t1, confounds=scan.confounds, tr=tr, atlas=atlas, settings=settings)
        except InputError as error:  # a bad confounds table spoils this scan only
            raise ScanError(str(error)) from error
        return _measured(signals, source)

    inputs = [source, atlas, *sidecars_of(source), scan.confounds, *scan.images]
    files = stamp(path for path in inputs if path and path.exists())
    return cache.get(("bold", files, tr, scan.space, steps, asdict(settings)), compute)
