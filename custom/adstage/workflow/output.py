"""An output folder that one job at a time writes to, and in which nothing finished is overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from filelock import FileLock, Timeout

from adstage.cohort.scans import OUTPUT_MARK
from adstage.errors import InputError
from adstage.files import as_path, read_json, write_json

OUTPUTS = (
    *("report.html", "predictions.csv", "metrics.json", "qc.csv", "split.csv", "history.csv", "exclusions.csv"),
    *("models", "gradcam", "scan_reports", "figures", "tables", "folds", "variants", "demo_cohort", "demo_runs"),
)
REPEATABLE = ("predict", "evaluate", "preprocess", "demo")


class OutputFolder:
    """A command that can be repeated moves its last results to ``earlier/N``; a training only resumes."""

    def __init__(self, out: object, command: str) -> None:
        self.path, self.command = as_path(out), command

    def _mark(self) -> dict:
        return read_json(self.path / OUTPUT_MARK) if (self.path / OUTPUT_MARK).is_file() else {}

    @property
    def finished(self) -> bool:
        return bool(self._mark().get("finished"))

    def check(self) -> None:
        mark = self._mark()
        if self.path.is_file():
            raise InputError(f"--out {self.path} is a file, not a folder.")
        if not mark and (taken := [name for name in OUTPUTS if (self.path / name).exists()]):
            raise InputError(f"{self.path} already holds {taken[0]}, which would be overwritten. Choose another --out.")
        if mark and mark["command"] != self.command:
            raise InputError(f"{self.path} holds the output of adstage {mark['command']}. Choose another --out.")
        if self.finished and self.command == "train":
            raise InputError(f"{self.path} holds a finished run, which is never overwritten. Choose another --out.")

    def _set_aside(self) -> None:
        if present := [self.path / name for name in OUTPUTS if (self.path / name).exists()]:
            earlier = next(folder for n in count(1) if not (folder := self.path / "earlier" / str(n)).exists())
            earlier.mkdir(parents=True)
            for path in present:
                path.rename(earlier / path.name)

    @contextmanager
    def claimed(self, identity: str = "") -> Iterator[None]:
        """Hold the folder for the block, and mark it finished if the block succeeds.

        A study gives an ``identity``, and resumes only in a folder that has the same.
        """
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(f"Another job is writing to {self.path}.") from error
        try:
            self.check()
            if self._mark().get("identity", identity) != identity and any(self.path.rglob("*.pt")):
                raise InputError(f"{self.path} holds a study with other data or options. Choose another --out.")
            if self.command in REPEATABLE:
                self._set_aside()
            mark = {"command": self.command, "identity": identity}
            write_json(self.path / OUTPUT_MARK, mark | {"finished": False})
            yield
            write_json(self.path / OUTPUT_MARK, mark | {"finished": True})
        finally:
            lock.release()
