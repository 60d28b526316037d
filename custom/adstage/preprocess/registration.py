"""Rigid and affine alignment by Gauss-Newton steps on sampled points, many at once."""

import itertools
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from adstage.preprocess.geometry import Volume
from adstage.preprocess.template import brain_depth, template

RIGID, SIMILARITY, AFFINE = 6, 7, 12
STEP_LENGTHS = (0.0, 0.4, 1.0, 2.2, 5.0)


def _generators(freedom: int) -> Tensor:
    """Matrices whose weighted sum, exponentiated, is a transform with this many degrees of freedom."""
    basis = torch.zeros(freedom, 4, 4)
    if freedom == AFFINE:
        basis[:, :3] = torch.eye(12).view(12, 3, 4)
        return basis
    for axis in range(3):
        a, b = (axis + 1) % 3, (axis + 2) % 3
        basis[axis, axis, 3], basis[3 + axis, b, a], basis[3 + axis, a, b] = 1, 1, -1
        basis[6:, axis, axis] = 1
    return basis


def align(
    moving: Volume, points: Tensor, reference: Tensor, starts: np.ndarray, *, freedom: int, iterations: int
) -> tuple[np.ndarray, np.ndarray]:
    """Move ``points`` (N, 3) until a linear mix of ``reference`` (N, K) best explains the values under them.

    One reference column makes this normalised correlation; several let the two contrasts differ.

    Args:
        moving: one volume for all the starts, or a stack with one for each.
        starts: transforms (B, 4, 4) from the points' space to the millimetres of ``moving``.

    Returns:
        The refined transforms, and the correlation that each reached.
    """
    device = moving.data.device
    values = moving.data.reshape(-1, 1, *moving.grid.shape)
    field = torch.cat([values, *torch.gradient(values, dim=(2, 3, 4))], dim=1)
    centring = np.eye(4)
    centring[:3, 3] = points.mean(0).tolist()
    to_unit = np.vstack([moving.grid.to_unit(), [0, 0, 0, 1]])
    transforms = torch.as_tensor(to_unit @ starts @ centring, dtype=torch.float32, device=device)
    points = F.pad(points - points.mean(0), (0, 1), value=1.0).to(device)
    explained = torch.linalg.qr(reference - reference.mean(0))[0].to(device)
    generators = _generators(freedom).to(device)
    voxels_per_unit = torch.tensor(moving.grid.shape, device=device)[:, None] / 2
    lengths = torch.tensor(STEP_LENGTHS, device=device)[:, None, None]
    each = torch.arange(len(transforms), device=device)

    def sample(source: Tensor, matrices: Tensor) -> Tensor:
        where = points @ matrices[..., :3, :].mT
        source = source.expand(len(matrices), -1, -1, -1, -1)
        return F.grid_sample(source, where[:, None], padding_mode="border", align_corners=False)[:, :, 0]

    fit, settled = torch.zeros(len(transforms)), torch.zeros(len(transforms), dtype=torch.bool, device=device)
    for _ in range(iterations):
        sampled = sample(field, transforms[:, None])[:, :, 0]
        value = sampled[:, 0] - sampled[:, 0].mean(1, keepdim=True)
        size = value.norm(dim=1, keepdim=True) + 1e-12
        value = value / size
        slope = sampled[:, 1:].mT @ (transforms[:, [2, 1, 0], :3] * voxels_per_unit) / size[..., None]
        jacobian = (slope[..., None] * points[:, None]).flatten(2) @ generators[:, :3].flatten(1).T
        jacobian = jacobian - jacobian.mean(1, keepdim=True)
        jacobian = jacobian - value[..., None] * (value[:, None] @ jacobian)
        jacobian = jacobian - explained @ (explained.T @ jacobian)
        hessian = jacobian.mT @ jacobian
        hessian = hessian + torch.diag_embed(hessian.diagonal(dim1=1, dim2=2) * 1e-3 + 1e-12)
        step = -torch.linalg.solve(hessian, (value[:, None] @ jacobian)[:, 0])

        motion = (step @ generators.flatten(1)).view(-1, 1, 4, 4)
        trials = transforms[:, None] @ torch.linalg.matrix_exp(lengths * motion)
        tried = sample(values, trials.nan_to_num())[:, 0]
        tried = F.normalize(tried - tried.mean(2, keepdim=True), dim=2)
        before = (tried[:, 0] @ explained).norm(dim=1)
        fit, best = (tried @ explained).norm(dim=2).max(1)
        transforms = torch.where(settled[:, None, None], transforms, trials[each, best])
        still = fit - before < 2e-6
        if len(values) > 1:  # each volume of a stack stops by itself, so that none depends on another
            still = settled = settled | still
        if still.all():
            break
    return np.linalg.inv(to_unit) @ transforms.double().cpu().numpy() @ np.linalg.inv(centring), fit.cpu().numpy()


@cache
def _template_samples(spacing: float, count: int) -> tuple[Tensor, Tensor]:
    """A fixed draw of points in and just around the template's brain, and its blurred values there."""
    level = template().coarser(spacing).smoothed(spacing / 2)
    near = brain_depth().on(level.grid).data > 0.01
    chosen = torch.randperm(int(near.sum()), generator=torch.Generator().manual_seed(0))[:count].sort().values
    return level.grid.points(near)[chosen], level.data[near][chosen, None]


def to_template(
    brain: Volume, starts: np.ndarray, *, spacing: float, count: int, freedom: int = AFFINE, iterations: int = 15
) -> tuple[np.ndarray, float]:
    """The best transform from template to scan millimetres that any start leads to, and its correlation."""
    level = brain.coarser(spacing).smoothed(spacing / 2)
    samples = _template_samples(spacing, count)
    transforms, fits = align(level, *samples, starts, freedom=freedom, iterations=iterations)
    return transforms[fits.argmax()], float(fits.max())


def find_pose(brain: Volume, *, anywhere: bool) -> tuple[np.ndarray, float]:
    """A rough affine from the brain's centre and size: near the header's orientation, or from any other."""
    nods = Rotation.from_euler("x", [[0], [-30], [30]], degrees=True).as_matrix()
    turns = Rotation.create_group("O").as_matrix() if anywhere else [np.eye(3)]
    ours, theirs = brain.grid.points(brain.data > 0), brain_depth().grid.points(brain_depth().data > 0.5)
    scale = (len(ours) * abs(np.linalg.det(brain.affine)) / (8 * len(theirs))) ** (1 / 3)
    starts = np.tile(np.eye(4), (len(turns) * len(nods), 1, 1))
    starts[:, :3, :3] = [scale * turn @ nod for turn, nod in itertools.product(turns, nods)]
    starts[:, :3, 3] = ours.mean(0).cpu().numpy() - starts[:, :3, :3] @ theirs.mean(0).numpy()
    rough, _ = to_template(brain, starts, spacing=6, count=3000, freedom=SIMILARITY, iterations=8)
    return to_template(brain, rough[None], spacing=4, count=10_000, iterations=10)


def rotation_of(transform: np.ndarray) -> Rotation:
    """The rotation nearest to an affine."""
    left, _, right = np.linalg.svd(transform[:3, :3])
    return Rotation.from_matrix(left @ right)
