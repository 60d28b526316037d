"""Alzheimer's stage from brain MRI, as a MONAI bundle. For research, not diagnosis."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adstage.api import InputError, Result, cross_validate, evaluate, measure, predict, train

__all__ = ["InputError", "Result", "cross_validate", "evaluate", "measure", "predict", "train"]
__version__ = "0.5.0"

# MLflow reports usage to its makers unless told otherwise, and MONAI imports it.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


def __getattr__(name: str) -> Any:
    """torch and MONAI are imported when a function is first asked for."""
    if name not in __all__:
        raise AttributeError(f"module 'adstage' has no attribute {name!r}")
    return getattr(import_module("adstage.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
