"""MLflow tracking with no set-up. The store may be remote, so nothing about a person, and no path, is sent."""

import logging
import math
import os
import platform
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from adstage import __version__
from adstage.errors import InputError, one_line
from adstage.files import digest, home

EXPERIMENT = "adstage"
SHAREABLE = ("metrics.json", "history.csv", "models/*", "figures/*.svg")


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


class Tracker:
    """One MLflow run in ``MLFLOW_TRACKING_URI``, or else in one local SQLite store."""

    def __init__(self, name: str, parameters: Mapping[str, Any], parent: str | None = None) -> None:
        self.name, self.parameters, self.parent = name, parameters, parent
        self.run_id = ""

    def _open(self) -> tuple[str, Path]:
        """Connect, and return the experiment and the folder of this store's running jobs."""
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        remote = os.environ.get("MLFLOW_TRACKING_URI")
        uri = remote or f"sqlite:///{home() / 'mlflow.db'}"
        jobs = home() / "running" / digest(uri)
        jobs.mkdir(parents=True, exist_ok=True)
        with FileLock(jobs / "store"):  # jobs that create one database together can ruin it
            self.client = MlflowClient(uri)
            if found := self.client.get_experiment_by_name(EXPERIMENT):
                if found.lifecycle_stage == "deleted":
                    self.client.restore_experiment(found.experiment_id)
                return found.experiment_id, jobs
            artifacts = (home() / "mlartifacts").as_uri() if uri.startswith("sqlite:") else None
            return self.client.create_experiment(EXPERIMENT, artifacts), jobs

    def _close_killed(self, jobs: Path) -> None:
        """A job holds a lock while it lives. A lock that is free belongs to one that could not report its end."""
        from mlflow.exceptions import MlflowException

        for path in jobs.glob("*.job"):
            with suppress(Timeout, MlflowException), FileLock(path.with_suffix(".lock"), timeout=0):
                path.unlink(missing_ok=True)
                if self.client.get_run(path.stem).info.status == "RUNNING":
                    self.client.set_terminated(path.stem, "KILLED")

    @contextmanager
    def running(self) -> Iterator[None]:
        """The run is FINISHED, FAILED or KILLED when the block ends."""
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        try:
            experiment, jobs = self._open()
        except MlflowException as error:
            raise InputError(f"The MLflow store cannot be opened: {one_line(error)[:300]}") from error
        self._close_killed(jobs)
        tags = {"mlflow.parentRunId": self.parent} if self.parent else {}
        self.run_id = self.client.create_run(experiment, tags=tags, run_name=self.name).info.run_id
        versions = {name: version(name) for name in ("torch", "monai", "numpy")}
        versions |= {"adstage": __version__, "python": platform.python_version()}
        status, job = "FAILED", jobs / f"{self.run_id}.job"
        with FileLock(job.with_suffix(".lock")):
            try:
                job.touch()
                parameters = flattened({**self.parameters, "version": versions})
                self.client.log_batch(self.run_id, params=[Param(name, str(value)) for name, value in parameters])
                yield
                status = "FINISHED"
            except (KeyboardInterrupt, SystemExit):
                status = "KILLED"
                raise
            finally:
                self.client.set_terminated(self.run_id, status)
                job.unlink(missing_ok=True)
        job.with_suffix(".lock").unlink(missing_ok=True)

    def log(self, values: Mapping[str, float | None]) -> None:
        """Log numbers, at the step that ``epoch`` gives."""
        if not self.run_id:
            return
        from mlflow.entities import Metric

        now, step = int(time.time() * 1000), int(values.get("epoch") or 0)
        known = {name: v for name, v in values.items() if name != "epoch" and v is not None and math.isfinite(v)}
        self.client.log_batch(self.run_id, [Metric(name, value, now, step) for name, value in known.items()])

    def log_files(self, folder: Path) -> None:
        for path in (path for pattern in SHAREABLE for path in folder.glob(pattern)):
            self.client.log_artifact(self.run_id, str(path), None if path.parent == folder else path.parent.name)
