"""Where adstage keeps things, and writes that either finish or leave the old file whole."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
Names = str | Sequence[str] | None  # as ``as_list`` reads them
FORMULA = re.compile(r"(?![+-]?[\d.,]+(e[+-]?\d+)?$)[=+\-@\t\r]")


def resource(*parts: str) -> Path:
    """A path under configs/ or bundle/, which a wheel holds inside the package and a checkout beside custom/."""
    package = Path(__file__).parent
    return (package if (package / "configs").is_dir() else package.parents[1]).joinpath(*parts)


def home() -> Path:
    """The private folder for the cache and the local MLflow store."""
    folder = Path(os.environ.get("ADSTAGE_HOME") or Path.home() / ".adstage").absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def as_path(value: object) -> Path:
    """An absolute path from an option, which MONAI's command line may have read as a number."""
    return Path(os.path.abspath(os.path.expanduser(str(value))))


def as_list(value: object) -> list[str]:
    """Names from an option given as ``a,b`` or as a sequence."""
    items = value if isinstance(value, list | tuple) else [] if value is None else str(value).split(",")
    return [str(item).strip() for item in items if str(item).strip()]


def digest(*parts: Any) -> str:
    """A stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def safe_name(name: str) -> str:
    """A file name for a user's id. An id that had to change gets a hash, so two ids never share a file."""
    plain = re.sub(r"[^\w.+ -]", "_", name).strip(". ")[:100]
    return plain if plain == name else f"{plain}-{digest(name)[:8]}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of ``path`` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial, partial.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table. Text that a spreadsheet would run gets a leading apostrophe, which our reader removes."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    write_text(path, table.astype(object).map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\n"))
