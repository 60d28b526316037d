"""DICOM as a clinic hands it over, converted by dcm2niix. Of its headers only timing and sequence facts are kept."""

import re
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dcm2niix
import nibabel as nib

from adstage.cohort import dicoms
from adstage.cohort.dicoms import MAX_ZIP_BYTES, MAX_ZIP_FILES, Series
from adstage.cohort.ranking import T1_NAME, Candidate, choose
from adstage.errors import ScanError, some
from adstage.files import read_json

UNEVEN = re.compile(r"Interslice distance varies|Missing images|Slice positions repeated|not divisible by", re.I)
WITH_CONTRAST = "it was taken with a contrast agent, which the model has not seen"


@dataclass(frozen=True)
class Converted:
    """A temporary NIfTI file, and a sentence on which series it is."""

    path: Path
    header: dict[str, Any]
    shape: tuple[int, ...]
    source: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def timing(self) -> dict[str, Any]:
        return {name: self.header[name] for name in ("RepetitionTime", "SliceTiming") if name in self.header}


def is_container(path: Path) -> bool:
    """A folder, a zip, a DICOMDIR, or one file of a series."""
    return path.is_dir() or path.suffix.lower() == ".zip" or path.name.upper() == "DICOMDIR" or dicoms.is_dicom(path)


def _unzipped(path: Path, into: Path) -> Iterator[Path]:
    """The members under names of our own, so that none can land elsewhere."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if len(members) > MAX_ZIP_FILES or sum(member.file_size for member in members) > MAX_ZIP_BYTES:
                raise ScanError(
                    f"the zip is over the size limit of {MAX_ZIP_BYTES // 10**9} GB or {MAX_ZIP_FILES:,} files"
                )
            for number, member in enumerate(members):
                with archive.open(member) as source, (into / f"{number:06d}").open("wb") as target:
                    shutil.copyfileobj(source, target)
                yield into / f"{number:06d}"
    except (zipfile.BadZipFile, RuntimeError, EOFError) as error:
        raise ScanError("the zip is truncated, damaged or encrypted") from error


def _series(path: Path, scratch: Path) -> list[Series]:
    if path.is_dir() or path.name.upper() == "DICOMDIR":
        return dicoms.sort_files((path if path.is_dir() else path.parent).rglob("*"))
    return dicoms.sort_files(_unzipped(path, scratch)) if path.suffix.lower() == ".zip" else [dicoms.series_of(path)]


def _convert(series: Series, scratch: Path) -> list[Converted]:
    """Each image that one series holds, such as its echoes."""
    into = Path(tempfile.mkdtemp(dir=scratch))
    (folder := into / "files").mkdir()
    for number, file in enumerate(series.files):
        shutil.copyfile(file, folder / f"{number:06d}.dcm")
    command = [dcm2niix.bin, "-g", "i", "-b", "y", "-ba", "y", "-z", "n", "-f", "%s", "-o", into, folder]
    output = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if UNEVEN.search(output.stdout + output.stderr):
        raise ScanError("the DICOM series has missing, repeated or unevenly spaced slices")
    found = []
    for path in sorted(into.glob("*.nii")):
        if not re.search("_(Eq|Tilt)_", path.name):  # those are resampled copies of a faulty series
            header = read_json(sidecar) if (sidecar := path.with_suffix(".json")).exists() else {}
            found.append(Converted(path, header, nib.Nifti1Image.from_filename(path).shape))
    return found


def _t1w_series(found: Sequence[Series]) -> Series:
    ranked = [(choice, best) for choice, best in map(dicoms.rank_series, dicoms.by_study(found)) if best]
    if not ranked:
        raise ScanError(f"none of its {len(found)} DICOM series is a T1w volume")
    if len(ranked) > 1:
        raise ScanError(f"it holds {len(ranked)} DICOM studies: give each a folder, or name one file of a T1w")
    ((choice, best),) = ranked
    if choice.is_tie:
        numbers = some([str(series.number) for series in best])
        raise ScanError(f"DICOM series {numbers} are different kinds of T1w: name one file of the one to use")
    return best[0]


def _t1w(found: Sequence[Series], scratch: Path) -> tuple[Series, Converted]:
    series = _t1w_series(found)
    volumes = {image.path: image for image in _convert(series, scratch) if len(image.shape) == 3}
    parts = [
        Candidate(path, path.stem, {"ImageType": image.header.get("ImageType", ())}) for path, image in volumes.items()
    ]
    if not (best := choose(parts).best):
        raise ScanError(f"DICOM series {series.number} is incomplete, or is not one volume")
    return series, volumes[best[0].path]


def _run(found: Sequence[Series], scratch: Path) -> tuple[Series, Converted]:
    for series in sorted(found, key=lambda series: -len(series.files)):
        if runs := [image for image in _convert(series, scratch) if len(image.shape) == 4]:
            return series, max(runs, key=lambda image: image.shape[3])
    raise ScanError(f"none of its {len(found)} DICOM series is a 4D run")


@contextmanager
def converted(path: Path, *, functional: bool = False) -> Iterator[Converted]:
    """The T1w, or the longest 4D run, of anything that ``is_container``."""
    with tempfile.TemporaryDirectory() as scratch:
        if not (found := _series(path, Path(scratch))):
            raise ScanError("it holds no readable DICOM series")
        if not any(series.header.get("Modality", "MR") == "MR" for series in found):
            raise ScanError(f"its DICOM modality is {found[0].header['Modality']}, not MR")
        series, image = (_run if functional else _t1w)(found, Path(scratch))
        # The description is free text that can hold a name or a date, so only the sequence's keyword is quoted.
        keyword = None if functional else T1_NAME.search(series.header.get("SeriesDescription", ""))
        facts = [*([keyword[0]] if keyword else []), " x ".join(map(str, image.shape))]
        source = f"DICOM series {series.number} ({', '.join(facts)}) of {len(found)}"
        warnings = [WITH_CONTRAST] if not functional and series.candidate().has_contrast else []
        yield Converted(image.path, image.header, image.shape, source, warnings)
