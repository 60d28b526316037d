"""Volumes on grids, and the one way they are sampled and smoothed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import inv_ornt_aff, io_orientation
from torch import Tensor

Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Grid:
    """A shape, and the affine from its voxel indices to millimetres (right, anterior, superior)."""

    affine: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def around(cls, centre: Sequence[float], spacing: Sequence[float], shape: Sequence[int]) -> Grid:
        affine = np.diag([*spacing, 1.0])
        affine[:3, 3] = np.asarray(centre) - np.asarray(spacing) * (np.asarray(shape) - 1) / 2
        return cls(affine, tuple(int(side) for side in shape))

    @property
    def spacing(self) -> np.ndarray:
        return voxel_sizes(self.affine)

    @property
    def corners(self) -> np.ndarray:
        """The eight outer corners, in millimetres."""
        return apply_affine(self.affine, list(itertools.product(*[(-0.5, side - 0.5) for side in self.shape])))

    def moved(self, transform: np.ndarray) -> Grid:
        return Grid(transform @ self.affine, self.shape)

    def cropped(self, box: Box) -> Grid:
        ranges = [range(side)[part] for side, part in zip(self.shape, box, strict=True)]
        steps = np.diag([*(r.step for r in ranges), 1.0])
        steps[:3, 3] = [r.start for r in ranges]
        return Grid(self.affine @ steps, tuple(len(r) for r in ranges))

    def box_around(self, points: np.ndarray) -> Box:
        """The voxels of this grid between the extremes of some points in millimetres."""
        voxels = apply_affine(np.linalg.inv(self.affine), points)
        low, high = np.floor(voxels.min(0)).clip(0, self.shape), np.ceil(voxels.max(0) + 1).clip(0, self.shape)
        return tuple(slice(int(a), int(b)) for a, b in zip(low, high, strict=True))

    def canonical(self) -> Grid:
        """The same voxels with the axes in right, anterior, superior order."""
        orientation = io_orientation(self.affine)
        shape = tuple(self.shape[axis] for axis in np.argsort(orientation[:, 0]))
        return Grid(self.affine @ inv_ornt_aff(orientation, self.shape), shape)

    def to_unit(self) -> np.ndarray:
        """From millimetres to the reversed -1..1 coordinates of ``grid_sample``."""
        scale = np.diag([*(2 / np.asarray(self.shape)), 1.0])
        scale[:3, 3] = 1 / np.asarray(self.shape) - 1
        return (scale @ np.linalg.inv(self.affine))[[2, 1, 0]]

    def points(self, where: Tensor) -> Tensor:
        """Millimetre coordinates (N, 3) of the true voxels."""
        affine = torch.as_tensor(self.affine, dtype=torch.float32, device=where.device)
        return where.nonzero().float() @ affine[:3, :3].T + affine[:3, 3]

    def coordinates(self, of: Grid, device: torch.device) -> Tensor:
        """Where each voxel of ``of`` lies in this grid, as ``grid_sample`` wants it."""
        matrix = torch.as_tensor(self.to_unit() @ of.affine, dtype=torch.float32, device=device)
        x, y, z = (torch.arange(side, device=device)[:, None] * matrix[:, axis] for axis, side in enumerate(of.shape))
        return (x[:, None] + y + matrix[:, 3])[:, :, None] + z

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Which of some points (N, 3) in millimetres lie inside this grid's field of view."""
        return (np.abs(points @ self.to_unit()[:, :3].T + self.to_unit()[:, 3]) <= 1).all(1)

    def covers(self, other: Grid, device: torch.device) -> Tensor:
        """Which voxels of ``other`` lie inside this grid's field of view."""
        return (self.coordinates(other, device).abs() <= 1.001).all(-1)


@dataclass(frozen=True, eq=False)
class Volume:
    """A tensor whose last three axes lie on a grid."""

    data: Tensor
    affine: np.ndarray

    @property
    def grid(self) -> Grid:
        return Grid(self.affine, tuple(self.data.shape[-3:]))

    def holding(self, data: Tensor) -> Volume:
        return Volume(data, self.affine)

    def moved(self, transform: np.ndarray) -> Volume:
        return Volume(self.data, transform @ self.affine)

    def cropped(self, box: Box) -> Volume:
        return Volume(self.data[..., box[0], box[1], box[2]].contiguous(), self.grid.cropped(box).affine)

    def on(self, grid: Grid, mode: str = "bilinear", *, padding: str = "zeros") -> Volume:
        """Resampled to ``grid``. Outside the field of view it is zero, or repeats the ``border``."""
        result = self.data.new_zeros(grid.shape, dtype=torch.float32)
        box = grid.box_around(self.grid.corners if padding == "zeros" else grid.corners)
        part = grid.cropped(box)
        if min(part.shape):
            where = self.grid.coordinates(part, self.data.device)
            source = self.data.float()[None, None]
            result[box] = F.grid_sample(source, where[None], mode, padding, align_corners=False)[0, 0]
        return Volume(result, grid.affine)

    def smoothed(self, sigma_mm: float | np.ndarray) -> Volume:
        return self.holding(gaussian(self.data.float(), sigma_mm / self.grid.spacing))

    def coarser(self, spacing_mm: float) -> Volume:
        """Averaged in whole blocks of voxels, to about this spacing."""
        steps = np.clip(np.round(spacing_mm / self.grid.spacing), 1, self.grid.shape).astype(int)
        scale = np.diag([*steps, 1.0])
        scale[:3, 3] = (steps - 1) / 2
        return Volume(F.avg_pool3d(self.data.float()[None], steps.tolist())[0], self.affine @ scale)


def gaussian(data: Tensor, sigmas: Sequence[float] | np.ndarray) -> Tensor:
    """Gaussian smoothing of the last axes, sigma in voxels, as one matrix product an axis."""
    for axis, sigma in enumerate(sigmas, start=data.dim() - len(sigmas)):
        if sigma > 0.2:
            index = torch.arange(data.shape[axis], device=data.device)
            distance = (index[:, None] - index) / float(sigma)
            kernel = torch.exp(-0.5 * distance**2) * (distance.abs() < 4)
            data = (data.movedim(axis, -1) @ (kernel / kernel.sum(0))).movedim(-1, axis)
    return data.contiguous()


def bounding_box(where: Tensor, margin: int = 0) -> Box:
    """The smallest box that holds every true voxel, grown by a margin."""
    spans = [where.any(dim=others).nonzero() for others in ((1, 2), (0, 2), (0, 1))]
    return tuple(slice(max(int(span[0]) - margin, 0), int(span[-1]) + 1 + margin) for span in spans)


def quantiles(values: Tensor, *fractions: float) -> list[float]:
    """Quantiles of an even sample of about 200,000 of the values."""
    flat = values.flatten()
    return np.quantile(flat[:: len(flat) // 200_000 | 1].cpu().numpy(), fractions).tolist()


def correlation(a: Tensor, b: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].nan_to_num())
