"""MLflow tracking with no set-up. The store may be remote, so nothing about a person, and no path, is sent."""

import math
import os
import platform
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock, Timeout

from adstage import __version__
from adstage.errors import one_line
from adstage.files import digest, home
from adstage.host import environment_restored, silenced
from adstage.ledger import Ledger
from adstage.notes import say

EXPERIMENT = "adstage"
SHAREABLE = ("metrics.json", "history.csv", "models/*", "figures/*.svg")
SQLITE = "sqlite:///"


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _try_database(path: Path) -> None:
    """Raise at once if SQLite cannot open this file; MLflow would keep trying for minutes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA schema_version")


class Tracker:
    """One MLflow run in ``MLFLOW_TRACKING_URI``, or else in one local SQLite store.

    The output folder holds every result, so a fault of the store is said once and the job goes on without it.
    """

    def __init__(self, name: str, parameters: Mapping[str, Any], parent: str | None = None) -> None:
        self.name, self.parameters, self.parent = name, parameters, parent
        self.run_id, self.failed = "", False

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            import_module("mlflow")  # which sets its logger's level
            with environment_restored(), silenced("mlflow"):
                os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own 7 wait for four minutes
                yield
        except Exception as error:
            if not self.failed:
                say(f"MLflow cannot record this run, which goes on without it: {one_line(error)[:200]}")
            self.failed = True

    def _open(self) -> tuple[str, Path]:
        """Connect, and return the experiment and the folder of this store's running jobs."""
        from mlflow import MlflowClient

        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{home() / 'mlflow.db'}"
        jobs = home() / "running" / digest(uri)
        jobs.mkdir(parents=True, exist_ok=True)
        with FileLock(jobs / "store"):  # jobs that create one database together can ruin it
            if uri.startswith(SQLITE):
                _try_database(Path(uri.removeprefix(SQLITE).partition("?")[0]))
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

    def _start(self, until_end: ExitStack) -> None:
        from mlflow.entities import Param

        experiment, jobs = self._open()
        self._close_killed(jobs)
        tags = {"mlflow.parentRunId": self.parent} if self.parent else {}
        self.run_id = self.client.create_run(experiment, tags=tags, run_name=self.name).info.run_id
        job = jobs / f"{self.run_id}.job"
        until_end.callback(job.with_suffix(".lock").unlink, missing_ok=True)
        until_end.enter_context(FileLock(job.with_suffix(".lock")))
        job.touch()
        until_end.callback(job.unlink, missing_ok=True)
        versions = {name: version(name) for name in ("torch", "monai", "numpy")}
        versions |= {"adstage": __version__, "python": platform.python_version()}
        parameters = flattened({**self.parameters, "version": versions})
        self.client.log_batch(self.run_id, params=[Param(name, str(value)) for name, value in parameters])

    @contextmanager
    def running(self) -> Iterator[None]:
        """The run is FINISHED, FAILED or KILLED when the block ends. The parts of a study that has no run get none."""
        status, until_end = "FAILED", ExitStack()
        try:
            with self._tolerant():
                if self.parent != "":
                    self._start(until_end)
            yield
            status = "FINISHED"
        except KeyboardInterrupt, SystemExit:
            status = "KILLED"
            raise
        finally:
            with self._tolerant(), until_end:
                if self.run_id:
                    self.client.set_terminated(self.run_id, status)

    def log(self, values: Mapping[str, float | None]) -> None:
        """Log numbers, at the step that ``epoch`` gives."""
        if self.failed or not self.run_id:
            return
        from mlflow.entities import Metric

        now, step = int(time.time() * 1000), int(values.get("epoch") or 0)
        known = {name: v for name, v in values.items() if name != "epoch" and v is not None and math.isfinite(v)}
        with self._tolerant():
            self.client.log_batch(self.run_id, [Metric(name, value, now, step) for name, value in known.items()])

    def log_files(self, folder: Ledger, config: dict[str, Any]) -> None:
        """Upload those of the job's own files that hold nothing of a person, and a config that holds no path."""
        if self.failed or not self.run_id:
            return
        with self._tolerant():
            self.client.log_dict(self.run_id, config, "config.json")
            for name in map(PurePosixPath, folder.own):
                if any(("/" / name).match(f"/{pattern}") for pattern in SHAREABLE):
                    self.client.log_artifact(self.run_id, str(folder.path / name), name.parent.name or None)
