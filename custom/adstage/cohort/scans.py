"""What a scan is, and finding scans in folders."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from adstage.errors import ScanError, one_scan
from adstage.files import read_json
from adstage.ledger import LEDGER, MARK, listed

VOLUMES = (".nii.gz", ".nii", ".mgz", ".mgh", ".hdr", ".hdr.gz", ".img", ".img.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
T1_NAME = re.compile(r"mp[-_ ]?rage|mpr(?![a-z])|f?spgr|bravo|tfl|tfe|t1", re.I)
NOT_T1_NAME = re.compile(r"flair|t2|dti|dwi|locali[sz]er|scout|calibrat|field.?map|b1.?(body|head)|asl|mask", re.I)
OTHER_BIDS = re.compile(
    r"sub-.*_(bold|boldref|sbref|T2w|FLAIR|dwi|epi|asl|mask|dseg|probseg|phasediff|magnitude\d)\.nii"
)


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

    @property
    def is_picture(self) -> bool:
        return bool(self.images) and is_picture(self.images[0])


def is_picture(path: Path) -> bool:
    return path.name.lower().endswith(PICTURES)


def stem(path: Path) -> str:
    """A file's name without its image ending."""
    ending = next((ending for ending in VOLUMES + PICTURES if path.name.lower().endswith(ending)), "")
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


def is_dicom(path: Path) -> bool:
    if not path.is_file() or path.name == "DICOMDIR":
        return False
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"
    return False


def _walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder that is not hidden, once however it is linked, with the names of its files."""
    visited = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        if (here := Path(root)).resolve() in visited:
            folders.clear()
            continue
        visited.add(here.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield here, sorted(files)


def find_images(folder: Path) -> list[Path]:
    """Volumes, pictures and DICOM series folders below a folder, except hidden files and adstage's own results.

    A scan that adstage aligned is left out only where its source is found too.
    """
    found: list[Path] = []
    own: dict[Path, dict[str, Any]] = {}
    for here, files in _walk(folder):
        if LEDGER in files or MARK in files:
            own |= {here / name: entry for name, entry in listed(here).items()}
        files = [name for name in files if not name.startswith(".")]
        images = [name for name in files if name.lower().endswith(VOLUMES + PICTURES)]
        headers = {name.replace(".hdr", ".img") for name in images if ".hdr" in name}
        found += [here / name for name in images if name not in headers]
        others = (here / name for name in files if not name.lower().endswith(VOLUMES + PICTURES))
        if any(map(is_dicom, islice((path for path in others if path not in own), 8))):
            found.append(here)
    sources = {path: entry["source"] for path, entry in own.items() if "source" in entry}
    originals = {os.path.realpath(path) for path in found} if sources else set()
    copies = {path for path, source in sources.items() if os.path.realpath(path.parent / source) in originals}
    return [path for path in found if path not in own or (path in sources and path not in copies)]


def _study_of(series: Path) -> str:
    import pydicom

    with suppress(ScanError), one_scan():  # a damaged series is a study of its own, and is refused when it is read
        first = next(file for file in sorted(series.iterdir()) if is_dicom(file))
        return str(pydicom.dcmread(first, specific_tags=["StudyInstanceUID"]).get("StudyInstanceUID", series))
    return str(series)


def find_t1_scans(folder: Path) -> Iterator[Path]:
    """What to assess in a folder. BIDS files of other kinds are left out, and the series of one DICOM study, where
    they have a folder to themselves, count as one scan whose T1w is chosen on reading."""
    found = [path for path in find_images(folder) if not OTHER_BIDS.match(path.name)]
    studies = {path: _study_of(path) for path in found if path.is_dir()}
    series = defaultdict(list)
    for path, study in studies.items():
        series[study].append(path)
    yield from (path for path in found if path not in studies)
    for study, paths in series.items():
        common = Path(os.path.commonpath(paths))
        alone = all(other == study for path, other in studies.items() if path.is_relative_to(common))
        yield from [common] if alone else paths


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
