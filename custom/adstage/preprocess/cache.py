"""A cache of arrays, keyed on the input files and the recipe, safe under concurrent runs and kills."""

import hashlib
import io
import json
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from adstage.cohort import dicoms
from adstage.cohort.scans import PICTURES, VOLUMES
from adstage.errors import InputError, one_line
from adstage.files import PathLike, as_path, digest, home, read_json

COMPUTING_CODE = (
    "cohort/*.py",
    "preprocess/*.py",
    *(f"anatomy/{name}.py" for name in ("hemispheres", "segmenter", "coverage", "plausibility", "volumes")),
    "features/*.py",
    "model/inputs.py",
)
Computed = tuple[dict[str, np.ndarray], dict[str, Any]]


def parts_of(path: Path) -> list[Path]:
    """Every file that holds part of a scan: a folder's content, a DICOM series, or a header with its separate data."""
    if path.is_dir() or path.name.upper() == "DICOMDIR":
        return sorted(file for file in (path if path.is_dir() else path.parent).rglob("*") if file.is_file())
    if not path.name.lower().endswith(VOLUMES + PICTURES) and dicoms.is_dicom(path):
        return dicoms.series_of(path).files
    if pair := re.fullmatch(r"(.*)\.(?:hdr|img)(\.gz)?", path.name):
        names = [f"{pair[1]}.{ending}{pair[2] or ''}" for ending in ("hdr", "img", "mat")]
    elif path.suffix in (".mhd", ".nhdr", ".mha", ".nrrd") and path.is_file():
        with path.open(errors="replace") as stream:
            header = stream.read(65536)
        names = [path.name, *re.findall(r"(?im)^(?:ElementDataFile\s*=|data\s?file:)\s*(.*\S)", header)]
    else:
        return [path]
    return [path.parent / name for name in names if (path.parent / name).exists()]


def stamp(paths: Iterable[Path]) -> list[Any]:
    """What changes when a file does. The change time also catches an edit that restored the modification time."""
    files = [(file, file.stat()) for path in paths for file in parts_of(path)]
    return [(str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns) for file, status in files]


def content_hash(paths: Iterable[Path]) -> str:
    """A hash of the files' bytes, whatever they are called."""
    hashes = []
    for file in (file for path in paths for file in parts_of(path)):
        with file.open("rb") as stream:
            hashes.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digest(sorted(hashes))


@dataclass(frozen=True)
class Entry:
    """One finished result: arrays on disk and facts about them."""

    folder: Path
    facts: dict[str, Any]

    def __getitem__(self, name: str) -> np.ndarray:
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")


@cache
def _code_hash() -> str:
    """Changes with the code that computes entries, so that no result outlives a fix."""
    package = Path(__file__).parents[1]
    sources = [path for pattern in COMPUTING_CODE for path in sorted(package.glob(pattern))]
    return content_hash(sources)


def _checksums(folder: Path) -> dict[str, int]:
    return {path.name: zlib.crc32(path.read_bytes()) for path in sorted(folder.iterdir()) if path.suffix == ".npy"}


def _whole_entry(folder: Path) -> Entry | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = read_json(folder / "facts.json")
        if stored["checksum"] == digest(_checksums(folder), stored["facts"]):
            return Entry(folder, stored["facts"])
    return None


class Cache:
    """Entries are folders that appear by one rename. One that is not whole when it is read is computed again."""

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = as_path(folder) if folder else home() / "cache"

    def get(self, key: Any, compute: Callable[[], Computed]) -> Entry:
        name = digest(_code_hash(), key)
        folder = self.folder / name[:2] / name
        if entry := _whole_entry(folder):
            return entry
        arrays, facts = compute()
        try:
            return self._store(folder, arrays, json.loads(json.dumps(facts)))
        except OSError as error:
            raise InputError(
                f"The cache {self.folder} cannot be written: {error.strerror or one_line(error)}. "
                "Make room there, or choose another with --cache_dir."
            ) from error

    @staticmethod
    def _store(folder: Path, arrays: dict[str, np.ndarray], facts: dict[str, Any]) -> Entry:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            (partial := Path(scratch, "new")).mkdir(mode=0o700)
            for name, array in arrays.items():
                np.save(stream := io.BytesIO(), np.ascontiguousarray(array))
                (partial / f"{name}.npy").write_bytes(stream.getvalue())  # numpy's own write hides why it failed
            (partial / "facts.json").write_text(
                json.dumps({"facts": facts, "checksum": digest(_checksums(partial), facts)})
            )
            try:
                if os.path.lexists(folder) and not _whole_entry(folder):
                    folder.rename(Path(scratch, "damaged"))
                partial.rename(folder)
            except OSError:
                if not _whole_entry(folder):  # otherwise another job finished the same entry first
                    raise
        return Entry(folder, facts)
