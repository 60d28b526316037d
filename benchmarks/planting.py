"""A known loss of hippocampal volume, planted in a real scan."""

from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage


def with_smaller_hippocampi(scan: Path, masks: list[np.ndarray], loss: float, target: Path) -> Path:
    """Each mask shrinks about its centre by exactly this share of its volume; the warp fades out around it."""
    image = nib.load(scan)
    voxels, spacing = image.get_fdata(dtype=np.float32), image.header.get_zooms()[:3]
    for mask in masks:
        box = tuple(slice(max(own.min() - 14, 0), own.max() + 15) for own in np.nonzero(mask))
        distance = ndimage.distance_transform_edt(~mask[box], spacing)
        weight = np.exp(-0.5 * (np.maximum(distance - 1, 0) / 3) ** 2)
        points = np.indices(distance.shape, np.float32)
        outward = points - np.reshape(ndimage.center_of_mass(mask[box]), (3, 1, 1, 1))
        sources = points + weight * outward * ((1 - loss) ** (-1 / 3) - 1)
        warped = ndimage.map_coordinates(voxels[box], sources, order=3, mode="nearest").clip(0)
        voxels[box] = np.where(voxels[box] > 0, warped, 0)
    nib.save(nib.Nifti1Image(voxels, image.affine), target)
    return target
