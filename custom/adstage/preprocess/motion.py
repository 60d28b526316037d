"""Slice timing and head motion in a BOLD run, held as a Volume with time first."""

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation

from adstage.preprocess.geometry import Volume, quantiles
from adstage.preprocess.registration import RIGID, align

HEAD_RADIUS_MM = 50
CHUNK = 16  # volumes aligned at once


def correct_slice_timing(
    run: Volume, times: np.ndarray, *, axis: int, tr: float, steps: np.ndarray | None = None
) -> Volume:
    """Interpolate each slice to the middle of its volume's acquisition, in place.

    ``steps`` numbers the volumes, where some of the run have been left out.
    """
    steps = np.arange(len(run.data)) if steps is None else steps
    spline = CubicSpline(steps, np.eye(len(steps)))
    for plane, delay in zip(run.data.unbind(axis + 1), (times - (times.max() + times.min()) / 2) / tr, strict=True):
        weights = torch.as_tensor(
            spline((steps - delay).clip(steps[0], steps[-1])), dtype=plane.dtype, device=plane.device
        )
        plane.copy_(torch.tensordot(weights, plane, 1))
    return run


def stillest(run: Volume) -> int:
    """The volume that differs least from its two neighbours, and so is not one that will be censored."""
    sparse = run.data[:, ::2, ::2, ::2].nan_to_num(0, 0, 0).flatten(1)
    changes = sparse.diff(dim=0).abs().mean(1)
    return int((changes[:-1] + changes[1:]).masked_fill(sparse[1:-1].std(1) == 0, torch.inf).argmin()) + 1


def estimate_motion(run: Volume, index: int | None = None) -> np.ndarray:
    """For each volume, the rigid transform (T, 4, 4) that finds one volume's points in it: by default the middle's."""
    reference = run.holding(run.data[len(run.data) // 2 if index is None else index].nan_to_num(0, 0, 0)).smoothed(2.5)
    head = reference.data > 0.15 * quantiles(reference.data, 0.98)[0]
    inner = torch.zeros_like(head)
    inner[2:-2, 2:-2, 2:-2] = True  # the outer slices move in and out of view
    head &= inner
    chosen = torch.randperm(int(head.sum()), generator=torch.Generator().manual_seed(0))[:15_000].sort().values
    points, values = reference.grid.points(head)[chosen], reference.data[head][chosen, None]
    found = []
    for volumes in run.data.split(CHUNK):
        starts = np.tile(np.eye(4), (len(volumes), 1, 1))
        moving = run.holding(volumes.nan_to_num(0, 0, 0)).smoothed(2.5)
        found.append(align(moving, points, values, starts, freedom=RIGID, iterations=20)[0])
    return np.concatenate(found)


def realign(run: Volume, transforms: np.ndarray) -> Volume:
    """Undo the motion, in place."""
    for volume, transform in zip(run.data, transforms, strict=True):
        volume.copy_(run.holding(volume).on(run.grid.moved(transform), padding="border").data)
    return run


def motion_parameters(transforms: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Translations of ``centre`` in millimetres, then rotations in radians: (T, 6)."""
    rotations = transforms[:, :3, :3]
    shifts = rotations @ centre + transforms[:, :3, 3] - centre
    return np.hstack([shifts, Rotation.from_matrix(rotations).as_rotvec()])


def framewise_displacement(parameters: np.ndarray) -> np.ndarray:
    """Millimetres moved since the volume before (Power et al. 2012); 0 for the first."""
    return np.abs(np.diff(parameters, axis=0, prepend=parameters[:1])) @ np.repeat([1, HEAD_RADIUS_MM], 3)
