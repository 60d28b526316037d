"""Alzheimer's stage from brain MRI, as a MONAI bundle. For research, not diagnosis."""

import os

__version__ = "0.2.0"

# MLflow reports usage to its makers unless told otherwise, and MONAI imports it.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
