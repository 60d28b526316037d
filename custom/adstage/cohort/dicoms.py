"""Sorting DICOM files into series and studies by their headers. No id or date read here reaches an output."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adstage.cohort.ranking import Candidate, Choice, choose
from adstage.errors import ScanError, one_scan

TEXTS = (
    "PatientID",
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "StudyDate",
    "Modality",
    "MRAcquisitionType",
    "SeriesDescription",
    "ProtocolName",
    "ContrastBolusAgent",
)
NUMBERS = ("SeriesNumber", "InstanceNumber", "EchoTime", "FlipAngle", "SliceThickness", "NumberOfFrames")
SAMPLE, MIN_SLICES = 12, 11
MAX_ZIP_BYTES, MAX_ZIP_FILES = 5_000_000_000, 100_000


def _starts_as_dicom(start: bytes) -> bool:
    """With the standard's preamble, or as old files do with an early element of group 2 or 8."""
    return start[128:132] == b"DICM" or (len(start) > 131 and start[:2] in (b"\2\0", b"\10\0") and start[3] == 0)


def is_dicom(path: Path) -> bool:
    with suppress(OSError):
        if path.name.upper() != "DICOMDIR" and path.is_file():
            with path.open("rb") as stream:
                return _starts_as_dicom(stream.read(132))
    return False


def is_dicom_zip(path: Path) -> bool:
    with suppress(ScanError), one_scan():
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                members = _sample([member for member in archive.infolist() if not member.is_dir()])
                return any(_starts_as_dicom(archive.open(member).read(132)) for member in members)
    return False


def _sample(items: Sequence[Any]) -> Sequence[Any]:
    return items[:: len(items) // SAMPLE + 1]


def _header(source: Any) -> dict[str, Any]:
    """What the ranking reads from a path or a stream, in a BIDS sidecar's units; empty if it is no DICOM image."""
    import pydicom

    with suppress(ScanError), one_scan():
        tags: list[Any] = [*TEXTS, *NUMBERS, "ImageType", "Rows", "SOPInstanceUID", "ContrastBolusAgentSequence"]
        file = pydicom.dcmread(source, stop_before_pixels=True, force=True, specific_tags=tags)
        if "Rows" in file:
            header: dict[str, Any] = {
                name: str(file[name].value) for name in (*TEXTS, "SOPInstanceUID") if file.get(name)
            }
            header |= {name: float(file[name].value) for name in NUMBERS if file.get(name)}
            header |= {"EchoTime": header.get("EchoTime", 1000) / 1000, "voxel": header.get("SliceThickness", 1)}
            if file.get("ContrastBolusAgentSequence"):  # an enhanced file's way to say it
                header["ContrastBolusAgent"] = "given"
            return header | {"ImageType": list(file.get("ImageType") or ())}
    return {}


@dataclass(frozen=True)
class Series:
    files: list[Path]
    header: dict[str, Any]

    @property
    def study(self) -> tuple[str, str]:
        return self.header.get("PatientID", ""), self.header.get("StudyInstanceUID", "")

    @property
    def number(self) -> int:
        return int(self.header.get("SeriesNumber", 0))

    def candidate(self, path: Path | None = None, words: str = "") -> Candidate:
        """Of repeats the latest is taken, since a series is repeated when the first was spoiled."""
        thin = len(self.files) * self.header.get("NumberOfFrames", 1) < MIN_SLICES
        return Candidate(path or self.files[0], words, self.header, order=(-self.number,), excluded=thin)


def _sorted(headers: Iterable[tuple[Path, dict[str, Any]]]) -> list[Series]:
    """A second copy of an image, as in a folder that was exported twice, is left out."""
    found: dict[tuple[Any, ...], Series] = {}
    seen: set[tuple[Any, ...]] = set()
    for path, header in headers:
        if header:
            key = tuple(header.get(name) for name in (*TEXTS[:3], "SeriesNumber"))
            if (image := (key, header.get("SOPInstanceUID", path), header.get("InstanceNumber"))) in seen:
                continue
            seen.add(image)
            series = found.setdefault(key, Series([], header))
            series.files.append(path)
            if {"P", "PHASE"} & set(series.header["ImageType"]):  # some scanners keep magnitude and phase together
                series.header.update(header)
    return list(found.values())


def _person(source: Any) -> dict[str, str]:
    import pydicom

    file = pydicom.dcmread(source, stop_before_pixels=True, force=True, specific_tags=["PatientAge", "PatientSex"])
    years = re.fullmatch(r"0*([1-9]\d?|1[01]\d)Y?", str(file.get("PatientAge", "")).strip())  # anonymisers write 000Y
    sex = str(file.get("PatientSex", "")).strip().upper()
    return ({"age": years[1]} if years else {}) | ({"sex": sex} if sex in ("F", "M") else {})


def age_and_sex(path: Path) -> dict[str, str]:
    """What a sample of the headers in a file, folder or zip agree on. A birth date is not read: it is often made up."""
    stated: list[dict[str, str]] = []
    with suppress(ScanError), one_scan():
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                members = _sample([member for member in archive.infolist() if not member.is_dir()])
                stated = [
                    _person(archive.open(own)) for own in members if _starts_as_dicom(archive.open(own).read(132))
                ]
        else:
            folder = path.parent if path.name.upper() == "DICOMDIR" else path
            files = _sample(sorted(file for file in folder.rglob("*") if file.is_file())) if folder.is_dir() else [path]
            stated = [_person(file) for file in files if is_dicom(file)]
    facts = {fact for header in stated for fact in header.items()}
    return {name: text for name, text in facts if sum(name == other for other, _ in facts) == 1}


def sort_files(files: Iterable[Path]) -> list[Series]:
    return _sorted((path, _header(path)) for path in sorted(filter(is_dicom, files)))


def series_in_zip(path: Path) -> list[Series]:
    """From the members' headers alone; their ``files`` cannot be opened."""
    with suppress(ScanError), one_scan(), zipfile.ZipFile(path) as archive:
        members = [
            member for member in archive.infolist()[:MAX_ZIP_FILES] if _starts_as_dicom(archive.open(member).read(132))
        ]
        return _sorted((path / member.filename, _header(archive.open(member))) for member in members)
    return []


def series_in(folder: Path) -> list[Series]:
    """The series of the files directly in a folder. All headers are read only if a sample shows more than one."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    sampled = sort_files(_sample(files))
    return [Series(files, sampled[0].header)] if len(sampled) == 1 else sort_files(files)


def series_of(file: Path) -> Series:
    """The series that a file belongs to, from the files beside it."""
    if series := next((series for series in sort_files(file.parent.iterdir()) if file in series.files), None):
        return series
    raise ScanError("the DICOM file is damaged or holds no image")


def by_study(series: Iterable[Series]) -> list[list[Series]]:
    studies = defaultdict(list)
    for one in series:
        studies[one.study].append(one)
    return list(studies.values())


def rank_series(study: Sequence[Series]) -> tuple[Choice, list[Series]]:
    """The choice among one study's series, and those that rank first."""
    candidates = {series.candidate(): series for series in study}
    choice = choose(list(candidates))
    return choice, [candidates[candidate] for candidate in choice.best]
