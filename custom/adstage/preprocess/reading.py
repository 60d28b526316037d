"""Volumes and pictures from disk, with their geometry checked before any voxel is read."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from PIL import Image, ImageOps

from adstage.cohort.discovery import bids_words, candidate_of
from adstage.cohort.scans import VOLUMES
from adstage.errors import ScanError
from adstage.preprocess import dicom
from adstage.preprocess.geometry import Grid, Volume

MAX_VOXELS = 512**3
MAX_RUN_VOXELS = 1_200_000_000
MAX_PIXELS = 8192**2
ITK_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
MILLIMETRES = {"meter": 1000.0, "micron": 0.001}


@dataclass
class Loaded:
    """Voxels as the file orders them (time last), with what the reader has to say."""

    voxels: np.ndarray
    affine: np.ndarray
    warnings: list[str] = field(default_factory=list)
    source: str = ""
    timing: dict[str, Any] = field(default_factory=dict)

    @property
    def volume(self) -> Volume:
        return Volume(torch.from_numpy(self.voxels).contiguous(), self.affine)


@contextmanager
def _unreadable() -> Iterator[None]:
    try:
        yield
    except ScanError, MemoryError, Image.DecompressionBombError:
        raise
    except ImportError as error:  # nibabel knows formats such as MINC2, for which it needs other packages
        raise ScanError("its format is not supported: convert it to NIfTI") from error
    except Exception as error:  # the readers raise many kinds for a damaged file
        cause = "may not be read" if isinstance(error, PermissionError) else "is truncated, damaged or not an image"
        raise ScanError(f"the file {cause}") from error


def _checked_shape(shape: tuple[int, ...], functional: bool) -> tuple[int, ...]:
    shape = (*shape[:3], *(side for side in shape[3:] if side != 1))
    size = " x ".join(map(str, shape))
    if not functional and len(shape) > 3:
        raise ScanError(f"this is a 4D series ({size}), such as a BOLD run, not one T1w volume")
    if len(shape) != 3 + functional or min(shape) < 1:
        raise ScanError(f"its shape is {size}, not that of a {'4D run' if functional else 'volume'}")
    if math.prod(shape) > (limit := MAX_RUN_VOXELS if functional else MAX_VOXELS):
        raise ScanError(f"its header claims {size} voxels, over the size limit of {limit:,}")
    return shape


def _read_nibabel(path: Path, functional: bool) -> Loaded:
    image: Any = nib.load(path, mmap=False)
    shape = _checked_shape(tuple(map(int, image.shape)), functional)
    if image.get_data_dtype().kind not in "uif":
        raise ScanError("it holds colour or complex values, not intensities")
    affine, doubts, timing = np.array(image.affine, dtype=float), [], {}
    if isinstance(image, nib.Nifti1Pair):
        (sform, has_sform), (qform, has_qform) = image.get_sform(coded=True), image.get_qform(coded=True)
        if not has_sform and not has_qform:
            raise ScanError("its header gives no orientation (neither sform nor qform is set)")
        if (
            has_sform
            and has_qform
            and np.abs(Grid(sform, shape[:3]).corners - Grid(qform, shape[:3]).corners).max() > 8
        ):
            doubts.append("sform and qform disagree; the sform was used")
        length, time = image.header.get_xyzt_units()
        affine[:3] *= MILLIMETRES.get(length, 1.0)
        if functional and time in ("sec", "msec"):
            timing["HeaderTime"] = float(image.header.get_zooms()[3]) / (1000 if time == "msec" else 1)
    elif isinstance(image, nib.AnalyzeImage):
        doubts.append("Analyze files do not record left and right; the radiological convention was used")
    return Loaded(image.get_fdata(dtype=np.float32).reshape(shape), affine, doubts, timing=timing)


def _read_itk(path: Path, functional: bool) -> Loaded:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # from ITK's generated wrappers
        import itk

        reader = getattr(itk, ITK_READERS[path.suffix.lower()]).New()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    sides = tuple(reader.GetDimensions(axis) for axis in range(reader.GetNumberOfDimensions()))
    shape = _checked_shape((*sides, reader.GetNumberOfComponents()), functional)
    image = itk.ImageFileReader[itk.Image[itk.F, len(shape)]].New(FileName=str(path), ImageIO=reader)
    image.Update()
    affine = np.eye(4)
    for axis in range(3):
        affine[:3, axis] = np.array(reader.GetDirection(axis))[:3] * reader.GetSpacing(axis)
        affine[axis, 3] = reader.GetOrigin(axis)
    affine[:2] *= -1  # ITK counts left and posterior as positive
    return Loaded(itk.array_from_image(image.GetOutput()).T, affine)


def zero_non_finite(volumes: np.ndarray) -> list[str]:
    """Set to 0 each voxel that is not finite in one of a stack of volumes, and return a warning if there is any."""
    if (finite := np.isfinite(volumes)).all():
        return []
    volumes[:, lost := ~finite.all(0)] = 0
    return [f"{int(lost.sum()):,} voxels that were not finite count as background"]


def read_volume(path: Path, *, functional: bool = False) -> Loaded:
    """Read NIfTI, Analyze, MGZ, NRRD, MetaImage or DICOM. Where both are set, the sform wins."""
    if not path.exists():
        raise ScanError("the file does not exist")
    if not path.name.lower().endswith(VOLUMES) and dicom.is_container(path):
        with dicom.converted(path, functional=functional) as series:
            loaded = read_volume(series.path, functional=functional)
        said = list(dict.fromkeys(loaded.warnings + series.warnings))
        return replace(loaded, source=series.source, timing=series.timing, warnings=said)
    with _unreadable():
        loaded = (_read_itk if path.suffix.lower() in ITK_READERS else _read_nibabel)(path, functional)
    if not np.isfinite(loaded.affine).all() or abs(np.linalg.det(loaded.affine)) < 1e-6:
        raise ScanError("its header has no usable voxel size or orientation")
    if not functional:  # in a run, only the volumes that are kept decide
        loaded.warnings += zero_non_finite(loaded.voxels[None])
        if (
            path.name.lower().endswith(VOLUMES)
            and (named := candidate_of(path, bids_words(path, path.parent))).is_named
        ):
            loaded.warnings += [dicom.WITH_CONTRAST] * named.has_contrast
    if loaded.voxels.min() == loaded.voxels.max():
        raise ScanError("the volume is empty: every voxel has the same value")
    return loaded


def read_picture(path: Path) -> Image.Image:
    """A picture's brightness as floating point, the way up that a viewer shows it."""
    if not path.exists():
        raise ScanError("the file does not exist")
    try:
        with _unreadable(), Image.open(path) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            grey = ImageOps.exif_transpose(picture).convert("F")
    except Image.DecompressionBombError as error:
        raise ScanError(f"the picture is over the size limit of {MAX_PIXELS:,} pixels") from error
    if np.ptp(np.asarray(grey)) == 0:
        raise ScanError("the picture is blank")
    return grey
