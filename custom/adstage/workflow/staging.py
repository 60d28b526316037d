"""Images that a Python caller holds in memory become files for as long as the job lasts, so one reader serves all."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.spatialimages import SpatialImage

from adstage.cohort.scans import stem
from adstage.errors import InputError

PREFIX = "adstage-images-"


def _voxels(image: SpatialImage) -> np.ndarray:
    """An edit to what ``get_fdata`` returned lives only in nibabel's cache."""
    return np.asarray(image.dataobj if image._fdata_cache is None else image._fdata_cache, np.float32)


def _is_as_on_disk(image: SpatialImage) -> bool:
    """Whether the image is still just what its file holds."""
    name = image.get_filename()
    if name is None or not nib.is_proxy(image.dataobj) or not Path(name).is_file():
        return False
    stored = nib.load(name)
    same = stored.header == image.header and np.array_equal(stored.affine, image.affine)  # type: ignore[attr-defined]
    return same and (not image.in_memory or np.array_equal(_voxels(image), _voxels(stored), equal_nan=True))  # type: ignore[arg-type]


def _write(image: SpatialImage, path: Path) -> None:
    if image.affine is None:
        raise InputError("A nibabel image has no affine, so its voxel size and its left and right are unknown.")
    if image.get_data_dtype().kind not in "iuf":
        raise InputError(f"A nibabel image holds {image.get_data_dtype()} values, where a scan holds real numbers.")
    header = image.header if isinstance(image.header, nib.Nifti1Header) else None
    kind = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    path.parent.mkdir()
    kind(_voxels(image), image.affine, header, dtype=np.float32).to_filename(path)


@contextmanager
def staged(data: Any) -> Iterator[Any]:
    """``data`` with a path for each nibabel image in it: alone, in a sequence, or in a DataFrame's cells."""
    with ExitStack() as cleanup:
        numbers = count(1)
        folders: list[str] = []

        def as_file(value: Any) -> Any:
            if not isinstance(value, SpatialImage):
                return value
            number, name = next(numbers), value.get_filename()
            if name and _is_as_on_disk(value):
                return name
            if not folders:
                folders.append(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=PREFIX)))
            path = Path(folders[0], str(number), f"{stem(Path(name)) if name else f'image{number}'}.nii")
            _write(value, path)
            return path

        def as_source(value: Any) -> Any:
            if isinstance(value, pd.DataFrame):
                return value.astype(object).map(as_file)
            if not isinstance(value, SpatialImage | str | PathLike | int | float):
                raise InputError(f"Give paths, nibabel images or a DataFrame, not {type(value).__name__}.")
            return as_file(value)

        if isinstance(data, list | tuple | Iterator | pd.Series):
            yield [as_source(value) for value in data]
        else:
            yield None if data is None else as_source(data)
