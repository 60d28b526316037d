"""The list of the files that adstage wrote in a folder. It replaces, moves and deletes no others."""

import csv
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from adstage.errors import InputError
from adstage.files import read_json, safe_name

LEDGER, MARK = ".adstage-files", ".adstage.json"
Entries = dict[str, dict[str, Any]]

_TABLES = "results by_class baselines by_sex_age_and_site cohort_flow demographics* share_by_* figures_by_fold ablation"
_SCORED: tuple[str, ...] = (
    "predictions.csv",
    "metrics.json",
    "exclusions.csv",
    *(f"tables/{name}.csv" for name in _TABLES.split()),
)
_SCORED += tuple(f"figures/{name}.svg" for name in ("roc", "confusion*", "calibration", "curves"))
_TRAINED = (
    *_SCORED,
    "split.csv",
    "history.csv",
    "people.npz",
    "checkpoint.pt",
    "models/model.pt",
    "models/recipe.json",
)
FORMAT_1 = {  # what each command wrote before folders had a list, besides its report and its files for each scan
    "predict": ("predictions.csv",),
    "evaluate": _SCORED,
    "measure": (),
    "preprocess": ("qc.csv",),
    "demo": ("demo_cohort/**/*", "demo_runs/**/*"),
    **dict.fromkeys(("train", "cv", "ablate"), _TRAINED),
}
OF_A_SCAN = ("gradcam/{}.nii.gz", "gradcam/{}.png", "scan_reports/{}.html")


def read_mark(folder: Path) -> dict[str, Any]:
    """Which command a folder is the output of, and whether it finished; empty for any other folder."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (mark := read_json(folder / MARK))["command"] in FORMAT_1:
            return mark
    return {}


def _rows(table: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(table.read_text("utf-8", "replace").splitlines())) if table.is_file() else []


def _format_1(folder: Path) -> Iterator[dict[str, Any]]:
    if not (mark := read_mark(folder)) or "format" in mark:
        return
    by = mark["command"]
    for job in (*sorted(folder.glob("earlier/*")), folder):
        scans = [safe_name(row.get("scan") or "") for row in _rows(job / "predictions.csv")]
        paths = [path for pattern in ("report.html", *FORMAT_1[by]) for path in job.glob(pattern)]
        for path in (*paths, *(job / name.format(scan) for scan in scans for name in OF_A_SCAN)):
            if path.is_file():
                yield {"file": path.relative_to(folder).as_posix(), "by": by}
        for row in _rows(job / "qc.csv") if by == "preprocess" else ():
            if row.get("output"):
                yield {"file": row["output"], "by": by, "source": row["image"]}


def _lines(folder: Path) -> Iterator[Any]:
    for line in (folder / LEDGER).read_bytes().splitlines():
        with suppress(ValueError):  # a line that a kill cut short
            yield json.loads(line)


def _is_as_listed(path: Path, entry: dict[str, Any]) -> bool:
    return path.is_file() and entry.get("size") in (None, path.stat().st_size)


def listed(folder: Path) -> Entries:
    """The files that adstage wrote below a folder and that are still there, by their path from it.

    An entry says ``by`` which command. An aligned scan also has its ``source``, as a path from the folder. A
    file whose ``size`` is no longer the listed one has been replaced, and is someone else's.
    """
    latest = {}
    for entry in _lines(folder) if (folder / LEDGER).is_file() else _format_1(folder):
        if isinstance(entry, dict) and isinstance(name := entry.get("file"), str):
            latest[name] = entry
    inside = (name for name in latest if ".." not in PurePosixPath(name).parts and not Path(name).anchor)
    return {
        name: latest[name] for name in inside if latest[name].get("by") and _is_as_listed(folder / name, latest[name])
    }


class Ledger:
    """One command's files in a folder. A name is listed before it is written, so a kill leaves no file unlisted."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.command = path, command
        self.reload()

    def reload(self) -> None:
        self.own = {name: entry for name, entry in listed(self.path).items() if entry["by"] == self.command}

    def _append(self, *entries: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        inherited = () if (self.path / LEDGER).is_file() else tuple(_format_1(self.path))
        with (self.path / LEDGER).open("a") as stream:
            stream.write("".join(f"\n{json.dumps(entry)}" for entry in (*inherited, *entries)))

    def is_foreign(self, name: str) -> bool:
        return name not in self.own and os.path.lexists(self.path / name)

    def check_free(self, name: str) -> None:
        folders = (self.path / parent for parent in PurePosixPath(name).parents)
        taken = [folder for folder in folders if folder.is_file()] + [self.path / name] * self.is_foreign(name)
        if taken:
            raise InputError(f"{taken[0]} would be overwritten, and adstage did not write it. Choose another --out.")

    def record(self, name: str, **facts: Any) -> None:
        if self.own.get(name) != (entry := {"file": name, "by": self.command, **facts}):
            self._append(entry)
            self.own[name] = entry

    def file(self, name: str, **facts: Any) -> Path:
        """Where to write the file of this name. Raises if someone else's is there."""
        self.check_free(name)
        self.record(name, **facts)
        return self.path / name

    def free_file(self, stem: str, ending: str) -> Path:
        """Where to write a file whose name matters less: STEM~2 and so on, if someone else's is there."""
        return self.file(next(name for name in numbered(stem, ending) if not self.is_foreign(name)))

    def seal(self, names: Iterable[str]) -> None:
        """Note the sizes of finished files."""
        self._append(*(self.own[name] | {"size": (self.path / name).stat().st_size} for name in names))

    def forget_absent(self) -> None:
        """Strike off what is gone or was never written, so that whoever next takes the name keeps their file."""
        if not (self.path / LEDGER).is_file():
            return
        latest = {entry.get("file"): entry.get("by") for entry in _lines(self.path) if isinstance(entry, dict)}
        self.reload()
        if absent := [name for name, by in latest.items() if by == self.command and name not in self.own]:
            self._append(*({"file": name} for name in absent))


def numbered(stem: str, ending: str) -> Iterator[str]:
    return (f"{stem}{f'~{number}' * (number > 1)}{ending}" for number in count(1))
