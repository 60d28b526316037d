"""DICOM folders, converted by dcm2niix. Of their headers only timing and sequence facts are kept."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dcm2niix
import nibabel as nib

from adstage.cohort.scans import NOT_T1_NAME, T1_NAME
from adstage.errors import ScanError
from adstage.files import read_json

UNEVEN = re.compile(r"Interslice distance varies|Missing images|Slice positions repeated|not divisible by", re.I)


@dataclass(frozen=True)
class Series:
    path: Path
    header: dict[str, Any]
    shape: tuple[int, ...]
    voxel: float  # the longest side, in millimetres

    @property
    def words(self) -> str:
        return f"{self.header.get('SeriesDescription', '')} {self.header.get('ProtocolName', '')}"

    @property
    def timing(self) -> dict[str, Any]:
        return {name: self.header[name] for name in ("RepetitionTime", "SliceTiming") if name in self.header}

    def t1_likeness(self) -> tuple[bool, bool, bool, float, int]:
        """Sorts the best T1w last: by name, by timing, original before derived, finest voxels, latest series."""
        short_echo = self.header.get("EchoTime", 1) < 0.02 and self.header.get("FlipAngle", 90) < 90
        original = "DERIVED" not in self.header.get("ImageType", [])
        number = self.header.get("SeriesNumber", 0)
        return bool(T1_NAME.search(self.words)), short_echo, original, -round(self.voxel, 1), number


def _convert(folder: Path, into: Path) -> tuple[list[Series], str]:
    command = [dcm2niix.bin, "-g", "i", "-b", "y", "-ba", "y", "-z", "n", "-d", "9", "-f", "%s", "-o", into, folder]
    output = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    found = []
    for path in sorted(into.glob("*.nii")):
        if not re.search("_(Eq|Tilt)_", path.name):  # those are resampled copies of a faulty series
            image, sidecar = nib.Nifti1Image.from_filename(path), path.with_suffix(".json")
            header = read_json(sidecar) if sidecar.exists() else {}
            found.append(Series(path, header, image.shape, float(max(image.header.get_zooms()[:3]))))
    return found, output.stdout + output.stderr


@contextmanager
def converted(folder: Path, *, functional: bool = False) -> Iterator[tuple[Series, str]]:
    """The folder's T1w (or longest 4D run) as a temporary NIfTI file, and a sentence on which series that is."""
    with tempfile.TemporaryDirectory() as scratch:
        found, messages = _convert(folder, Path(scratch))
        if not found:
            raise ScanError("the folder holds no complete DICOM series")
        if not (magnetic := [s for s in found if s.header.get("Modality", "MR") == "MR"]):
            raise ScanError(f"its DICOM modality is {found[0].header['Modality']}, not MR")
        if functional:
            usable = sorted((s for s in magnetic if len(s.shape) == 4), key=lambda s: s.shape[3])
        else:
            volumes = (s for s in magnetic if len(s.shape) == 3 and s.shape[2] > 10 and not NOT_T1_NAME.search(s.words))
            usable = sorted(volumes, key=Series.t1_likeness)
        kind = "4D run" if functional else "T1w volume"
        if not usable:
            raise ScanError(f"none of the folder's {len(found)} DICOM series is a {kind}")
        chosen = usable[-1]
        # dcm2niix prints a series' warnings just before the line that names its file.
        before = messages.partition(f"{chosen.path.with_suffix('')} (")[0]
        if UNEVEN.search(before.rpartition("Convert ")[0].rpartition("Convert ")[2]):
            raise ScanError("the DICOM series has missing, repeated or unevenly spaced slices")
        # The description is free text that can hold a name or a date, so only the sequence's keyword is quoted.
        keyword = T1_NAME.search(chosen.words)
        facts = [keyword[0]] if keyword and not functional else []
        facts.append(" x ".join(map(str, chosen.shape)))
        yield chosen, f"DICOM series {chosen.header.get('SeriesNumber', '?')} ({', '.join(facts)}) of {len(found)}"
