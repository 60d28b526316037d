"""What a scan is, and finding scans in folders."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adstage.errors import ScanError
from adstage.files import read_json

VOLUMES = (".nii.gz", ".nii", ".mgz", ".mgh", ".hdr", ".hdr.gz", ".img", ".img.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")


@dataclass(frozen=True)
class Scan:
    """One visit's data: a volume or a person's pictures, with whatever else was measured then."""

    name: str
    subject: str
    images: tuple[Path, ...] = ()
    label: str = ""
    space: str = "native"
    split: str = ""
    bold: Path | None = None
    confounds: Path | None = None
    timeseries: Path | None = None
    cells: dict[str, str] = field(default_factory=dict)  # the table's row, as text
    numbers: dict[str, float] = field(default_factory=dict)  # its numeric cells; sex is 1 for male
    rows: tuple[int, ...] = ()
    ordered: bool = True  # whether it is certain which of this person's scans came first

    @property
    def is_simulated(self) -> bool:
        return self.cells.get("source") == "simulated"

    @property
    def is_picture(self) -> bool:
        return bool(self.images) and is_picture(self.images[0])


def is_picture(path: Path) -> bool:
    return path.name.lower().endswith(PICTURES)


def stem(path: Path) -> str:
    """A file's name without its image ending."""
    ending = next(
        (ending for ending in (*VOLUMES, *PICTURES, ".zip", ".dcm") if path.name.lower().endswith(ending)), ""
    )
    return path.name[: len(path.name) - len(ending)]


def entities(path: Path) -> dict[str, str]:
    """The key-value pairs of a BIDS file name."""
    return dict(re.findall(r"(?:^|_)([a-z]+)-([A-Za-z0-9+]+)", path.name))


def sidecars_of(run: Path) -> list[Path]:
    """A run's JSON files, the most specific last: those that BIDS lets it inherit, OASIS-3's, and its own."""
    root = next((folder for folder in run.parents[:4] if (folder / "dataset_description.json").is_file()), None)
    above = [folder for folder in run.parents[:4][::-1] if root and folder.is_relative_to(root)]
    inherited = [
        p for f in above for p in sorted(f.glob("*_bold.json")) if entities(p).items() <= entities(run).items()
    ]
    own = [folder / f"{stem(run)}.json" for folder in (run.parent.parent / "BIDS", run.parent)]
    return inherited + [path for path in own if path.is_file()]


def read_sidecars(run: Path) -> dict[str, Any]:
    try:
        return {name: value for path in sidecars_of(run) for name, value in read_json(path).items()}
    except (ValueError, AttributeError) as error:
        raise ScanError("the run's sidecar is not valid JSON") from error


def unique_names(paths: Sequence[Path]) -> list[str]:
    """File stems, with folder names or a number added only where two collide, whatever their letter case."""
    names = [stem(path) for path in paths]
    for depth in range(3):
        counts = Counter(name.lower() for name in names)
        names = [
            f"{path.parents[depth].name}_{name}" if counts[name.lower()] > 1 and depth < len(path.parents) - 1 else name
            for name, path in zip(names, paths, strict=True)
        ]
        if len({name.lower() for name in names}) == len(names):
            return names
    counts = Counter(stem(path).lower() for path in paths)
    return [stem(p) if counts[stem(p).lower()] == 1 else f"{stem(p)}~{index}" for index, p in enumerate(paths, 1)]
