"""A cache of arrays, keyed on the input files and the recipe, safe under concurrent runs and kills."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from adstage import __version__
from adstage.files import as_path, digest, home, read_json

Computed = tuple[dict[str, np.ndarray], dict[str, Any]]


def parts_of(path: Path) -> list[Path]:
    """Every file that holds part of a scan: a folder's content, or a header with its separate data."""
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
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


class Cache:
    """Entries are folders that appear by one rename, so a reader sees a whole entry or none."""

    def __init__(self, folder: object = None) -> None:
        self.folder = as_path(folder) if folder else home() / "cache"

    def get(self, key: Any, compute: Callable[[], Computed]) -> Entry:
        name = digest(__version__, key)
        folder = self.folder / name[:2] / name
        if not folder.exists():
            self._store(folder, *compute())
        return Entry(folder, read_json(folder / "facts.json"))

    @staticmethod
    def _store(folder: Path, arrays: dict[str, np.ndarray], facts: dict[str, Any]) -> None:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder.parent))
        try:
            for name, array in arrays.items():
                np.save(partial / f"{name}.npy", np.ascontiguousarray(array))
            (partial / "facts.json").write_text(json.dumps(facts))
            partial.rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another job finished the same entry first
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
