"""The brain mask, from deepbet's network (Fisch et al. 2024, arXiv:2308.07003)."""

import warnings
from functools import cache

import cc3d
import fill_voids
import numpy as np
import torch
from deepbet.utils import DATA_PATH

from adstage.errors import ScanError
from adstage.preprocess.geometry import Grid, Volume, quantiles
from adstage.preprocess.registration import find_pose, rotation_of

UPRIGHT = Grid.around((0, -17, 6), np.array([176, 216, 184]) / 192, (192,) * 3)
ROUGH = Grid.around((0, -17, -10), (2, 2, 2), (128,) * 3)
GOOD_POSE = 0.9  # correlation with the blurred template; real heads reach 0.93 or more


@cache
def _network(name: str, device: torch.device) -> torch.nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch.jit is deprecated, and the weights come in no other form
        return torch.jit.load(f"{DATA_PATH}/models/{name}.pt", map_location=device).eval()


def _segment(head: Volume, network: str) -> Volume:
    """The probability of brain, limited to its largest piece, with holes filled."""
    low, high = quantiles(head.data, 0.005, 0.995)
    scaled = ((head.data - low) / max(high - low, 1e-12)).clamp(0, 1)
    scaled = 0.226 * (scaled - scaled.mean()) / (scaled.std() + 1e-6) + 0.449  # as deepbet was trained
    with torch.no_grad(), torch.jit.optimized_execution(False):
        probability = _network(network, head.data.device)(scaled[None, None])[0, 1]
    piece = fill_voids.fill(cc3d.largest_k((probability > 0.5).cpu().numpy(), k=1) > 0)
    if piece.sum() * abs(np.linalg.det(head.affine)) < 100_000:
        raise ScanError("no brain was found: this is not a T1w head")
    inside = torch.from_numpy(piece).to(probability.device)
    return head.holding(torch.where(inside == (probability > 0.5), probability, inside.float()))


def find_brain(head: Volume) -> tuple[Volume, np.ndarray]:
    """The probability of brain, and a rough affine from the template to the head.

    deepbet's coarse network finds the pose. Its fine one then sees the head upright and centred, however it lay
    or was stored, at 192 voxels a side: as good on the reference heads as deepbet's 256, at under half the cost.
    """
    small = head.coarser(4)
    bright = small.grid.points(small.data > small.data.mean())
    view = head.on(Grid.around(bright.mean(0).tolist(), ROUGH.spacing.tolist(), ROUGH.shape))
    pose = np.eye(4)
    for _ in range(3):
        brain = view.holding(view.data * (_segment(view, "bbox_model").data > 0.5))
        turned = rotation_of(pose)
        pose, fit = find_pose(brain, anywhere=False)
        if fit < GOOD_POSE:
            pose, fit = max((pose, fit), find_pose(brain, anywhere=True), key=lambda found: found[1])
        if (turned.inv() * rotation_of(pose)).magnitude() < np.radians(40):
            break
        view = head.on(ROUGH.moved(pose))  # the first mask of a head on its side is poor, and so is its pose
    return _segment(head.on(UPRIGHT.moved(pose)), "model"), pose
