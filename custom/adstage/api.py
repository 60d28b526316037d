"""adstage from Python. Each function runs the bundle's config, and leaves the calling process as it found it."""

import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import pandas as pd
from nibabel.spatialimages import SpatialImage

from adstage.errors import InputError
from adstage.files import PathLike
from adstage.workflow import runner
from adstage.workflow.results import Result

__all__ = ["InputError", "Result", "cross_validate", "evaluate", "measure", "predict", "train"]

type Input = PathLike | SpatialImage | pd.DataFrame


def predict(
    inputs: Input | Iterable[Input],
    run: PathLike | Result | None = None,
    *,
    out: PathLike | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Assess scans, and return a table like predictions.csv. A scan that is refused has the reason as its ``status``.

    Args:
        inputs: scans, folders, cohort tables or nibabel images, or a DataFrame with a cohort table's columns.
        run: a run, a study or an exported bundle; by default the shipped model.
        out: a folder for the table, the maps, the volumes and the reports. Without it, none is made.
        options: any other key of inference.json, such as ``space="mni"``, and ``overlays``.

    Example:
        >>> adstage.predict(nibabel.load("scan.nii.gz"))["p_impaired"]
    """
    defaults: dict[str, Any] = {
        "run_dir": _folder_of(run),
        "quiet": True,
        "strict": False,
        "explain": None if out else 0,
        "measure": out is not None,
    }
    with tempfile.TemporaryDirectory() if out is None else nullcontext(out) as folder:
        return runner.run("inference", data=inputs, out=folder, **defaults | options)


def measure(
    inputs: Input | Iterable[Input],
    run: PathLike | Result | None = None,
    *,
    out: PathLike | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Measure T1w scans, and return a table like volumes.csv. A scan that is refused has the reason as its ``status``.

    Args:
        inputs: as for ``predict``.
        run: a model with its own reference for the centiles; by default they come from the shipped one.
        out: a folder for the table, the segmentations and the reports. Without it, none is made.
        options: any other key of measure.json, such as ``age`` and ``sex`` for one scan.

    Example:
        >>> adstage.measure("scan.nii.gz", age=74, sex="F")["hippocampus_left_centile"]
    """
    defaults: dict[str, Any] = {"run_dir": _folder_of(run), "quiet": True, "strict": False, "report": out is not None}
    return runner.run("measure", data=inputs, out=out, **defaults | options)


def train(data: PathLike | pd.DataFrame, *, out: PathLike = "adstage_run", **options: Any) -> Result:
    """Train a model and test it on held-out people. ``options`` are any other keys of train.json, and ``overlays``.

    Example:
        >>> metrics, folder = adstage.train(cohort, model="gscanet", out="run")
    """
    return runner.run("train", data=data, out=out, **options)


def evaluate(
    data: PathLike | pd.DataFrame,
    run: PathLike | Result | None = None,
    *,
    out: PathLike = "adstage_evaluation",
    **options: Any,
) -> Result:
    """Score a model on people whom it never saw. ``options`` are any other keys of evaluate.json, and ``overlays``."""
    options.setdefault("run_dir", _folder_of(run))
    return runner.run("evaluate", data=data, out=out, **options)


def cross_validate(data: PathLike | pd.DataFrame, *, out: PathLike = "adstage_study", **options: Any) -> Result:
    """Cross-validate by person. ``options`` are those of ``adstage cv``, such as ``folds``, and keys of train.json."""
    from adstage.study import cv  # an exported bundle has no studies

    return cv.cross_validate(data=data, out=out, **options)


def _folder_of(run: PathLike | Result | None) -> PathLike | None:
    return run.folder if isinstance(run, Result) else run
