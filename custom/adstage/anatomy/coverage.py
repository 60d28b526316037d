"""Which structures a scan shows whole."""

import itertools

import numpy as np
import torch
from scipy.ndimage import binary_erosion

from adstage.anatomy.hemispheres import SIDES, STRUCTURES, in_view
from adstage.anatomy.segmenter import Hemisphere
from adstage.preprocess.geometry import Grid
from adstage.preprocess.template import brain_depth

USUAL_BOXES = {  # the median extent of the manual labels on the right, in template millimetres
    "hippocampus": ((8, 38), (-41, -5), (-30, 8)),
    "amygdala": ((11, 32), (-11, 0), (-30, -11)),
    "temporal_horn": ((20, 39), (-37, -5), (-30, 0)),
    "lateral_ventricle": ((0, 36), (-76, 30), (-6, 29)),
}
MAX_CUT, MIN_BRAIN = 0.005, 0.99  # the share of a structure at the edge of the view, and of the brain in view


def usual_box(structure: str, side: str) -> Grid:
    low, high = np.array(USUAL_BOXES[structure]).T
    return Grid.around((low + high) / 2, (2, 2, 2), (high - low) // 2).moved(SIDES[side])


def share_in_view(structure: str, fields: list[Grid]) -> float:
    """Of the boxes in which the two sides usually lie."""
    return float(torch.stack([in_view(usual_box(structure, side), fields) for side in SIDES]).float().mean())


def whole_structures(hemispheres: dict[str, Hemisphere], fields: list[Grid], gaps: np.ndarray) -> list[str]:
    """Those whose usual place is in view and holds no gap in the tissue, and whose segmentation is not cut off."""
    edges = {side: own.classes[own.seen & ~torch.from_numpy(_inner(own))] for side, own in hemispheres.items()}
    whole = []
    for (number, structure), side in itertools.product(enumerate(STRUCTURES, 1), hemispheres):
        box = usual_box(structure, side)
        is_cut = (edges[side] == number).sum() > MAX_CUT * (hemispheres[side].classes == number).sum()
        if in_view(box, fields).all() and not is_cut and not box.contains(gaps).any():
            whole.append(f"{structure}_{side}")
    return whole


def _inner(hemisphere: Hemisphere) -> np.ndarray:
    if hemisphere.seen.all():
        return np.pad(hemisphere.seen.numpy()[1:-1, 1:-1, 1:-1], 1)
    return binary_erosion(hemisphere.seen.numpy())


def shows_whole_brain(fields: list[Grid]) -> bool:
    depth = brain_depth().cropped((slice(None, None, 2),) * 3)
    return bool(in_view(depth.grid, fields)[depth.data > 0.5].float().mean() >= MIN_BRAIN)
