"""An output folder that one job at a time writes to, and in which nothing finished is overwritten."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from adstage.errors import InputError
from adstage.files import PathLike, as_path, write_json
from adstage.ledger import MARK, Ledger, read_mark

LOCK, EARLIER = ".adstage.lock", "earlier"
_SCORED = ("predictions.csv", "metrics.json", "exclusions.csv")
_MODEL = ("people.npz", "models/model.pt", "models/recipe.json")
FIXED_NAMES = {  # besides report.html. Other files step aside for a user's, but programs look for these.
    "predict": ("predictions.csv",),
    "measure": ("volumes.csv",),
    "preprocess": ("qc.csv",),
    "evaluate": _SCORED,
    "train": (*_SCORED, *_MODEL, "split.csv", "history.csv", "checkpoint.pt"),
    "cv": (*_SCORED, *_MODEL),
    "ablate": ("metrics.json",),
    "demo": (),
}
SUBFOLDERS = ("gradcam", "scan_reports", "segmentations", "change", "figures", "tables", "folds", "variants", EARLIER)
REPEATABLE = ("predict", "measure", "evaluate", "preprocess", "demo")


class OutputFolder(Ledger):
    """A command that can be repeated moves its last results to ``earlier/N``; a training only resumes."""

    def __init__(self, out: PathLike, command: str) -> None:
        super().__init__(as_path(out), command)
        self._earlier = ""

    @property
    def finished(self) -> bool:
        return bool(read_mark(self.path).get("finished"))

    def check(self) -> None:
        """Refuse, before any work is done, a folder that this command could not finish in."""
        mark = read_mark(self.path)
        if self.path.is_file():
            raise InputError(f"--out {self.path} is a file, not a folder.")
        if mark and mark["command"] != self.command:
            raise InputError(f"{self.path} holds the output of adstage {mark['command']}. Choose another --out.")
        if self.finished and self.command == "train":
            raise InputError(f"{self.path} holds a finished run, which is never overwritten. Choose another --out.")
        self.reload()
        in_the_way = [name for name in SUBFOLDERS if (self.path / name).is_file()]
        for name in ("report.html", *FIXED_NAMES[self.command], *in_the_way):
            self.check_free(name)

    def set_aside(self, names: Iterable[str]) -> None:
        """Move some of this command's files to earlier/N, which is one folder for the whole job."""
        for name in list(names):
            if not self._earlier:
                self._earlier = next(f"{EARLIER}/{n}" for n in count(1) if not (self.path / EARLIER / str(n)).exists())
            target = self.file(f"{self._earlier}/{name}")
            target.parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(target)
            with suppress(OSError):  # a folder stays while it holds anything
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()

    def _is_last_result(self, name: str) -> bool:
        """Aligned scans are not: they gather in a folder, until the same scan is aligned again."""
        return not name.startswith(f"{EARLIER}/") and not self.own[name].get("source")

    def _holds_another_study(self, identity: str) -> bool:
        trained = (path for name in ("folds", "variants") for path in (self.path / name).rglob("*.pt"))
        return read_mark(self.path).get("identity", identity) != identity and any(trained)

    @contextmanager
    def claimed(self, identity: str = "") -> Iterator[None]:
        """Hold the folder for the block, and mark it finished if the block succeeds.

        A study gives an ``identity``, and resumes only in a folder that has the same.
        """
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(f"Another job is writing to {self.path}.") from error
        try:
            self.check()
            if self._holds_another_study(identity):
                raise InputError(f"{self.path} holds a study with other data or options. Choose another --out.")
            self._append()  # a folder of format 1 gets its list before its mark changes
            self._earlier = ""
            if self.command in REPEATABLE:
                self.set_aside(filter(self._is_last_result, self.own))
            self.forget_absent()
            mark = {"command": self.command, "identity": identity, "format": 2}
            write_json(self.path / MARK, mark | {"finished": False})
            yield
            self.reload()
            fixed = ("report.html", *FIXED_NAMES[self.command])  # one of these that a user edits is still a result
            self.seal(
                name
                for name, entry in self.own.items()
                if "size" not in entry and name not in fixed and self.command != "demo"
            )
            write_json(self.path / MARK, mark | {"finished": True})
        finally:
            with suppress(OSError):
                self.forget_absent()
            lock.release()
