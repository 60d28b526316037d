"""The MNI152 2009a symmetric template and its tissue maps, from the files inside nilearn's wheel."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from adstage.preprocess.geometry import Grid, Volume

GRID = Grid.around((0, -18, 22), (1, 1, 1), (197, 233, 189))
HIPPOCAMPUS = (27.0, -24.0, -13.0)  # the body of the right one, in millimetres


@cache
def template(kind: str = "t1") -> Volume:
    """The skull-stripped ``t1``, or the ``gm`` or ``wm`` probability, from 0 to 1."""
    spec = find_spec("nilearn")  # importing nilearn.datasets would cost a second
    assert spec is not None and spec.origin is not None
    name = f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"
    voxels = nib.Nifti1Image.from_filename(Path(spec.origin).parent / "datasets" / "data" / name).get_fdata(
        dtype=np.float32
    )
    return Volume(torch.from_numpy(voxels / voxels.max()).contiguous(), GRID.affine)


@cache
def brain_depth() -> Volume:
    """The template's brain mask blurred by 4 mm: 0.5 on its surface, 0.93 at 6 mm inside, 0.07 at 6 mm outside."""
    brain = template()
    return brain.holding(brain.data > 0).coarser(2).smoothed(4)
