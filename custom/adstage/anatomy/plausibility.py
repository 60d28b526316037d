"""Whether a segmentation can be one of a brain. docs/benchmarks.md sets each limit beside the nearest real scan."""

from collections.abc import Mapping

import cc3d
import numpy as np

from adstage.anatomy.hemispheres import GREY_STRUCTURES, STRUCTURES
from adstage.anatomy.segmenter import Hemisphere
from adstage.errors import ScanError

USUAL_MM3 = {"hippocampus": (2000, 7500), "amygdala": (400, 2500)}  # in template space, from severe atrophy to youth
IMPOSSIBLE = 1.5  # times beyond those
MAX_ASYMMETRY, MIN_CERTAINTY, MIN_ONE_PIECE = 1.4, 0.6, 0.9
GREY, MAX_FLUID = (0.55, 0.85), 0.67  # median intensities, as scaled: fluid is near 0.35, grey matter 0.7, white 1
INTRACRANIAL_ML, BRAIN_SHARE = (900, 2300), (0.5, 0.9)
MIN_VOXELS = 200  # a slab may only graze a structure


def spoken(name: str) -> str:
    """``temporal_horn_left`` as "left temporal horn"."""
    *words, last = name.split("_")
    return " ".join([last, *words] if last in ("left", "right") else [*words, last])


def figures_of(hemisphere: Hemisphere, side: str) -> dict[str, dict[str, float]]:
    """For each structure that is large enough: its intensity, its mean probability and its largest piece's share."""
    found = {}
    for number, structure in enumerate(STRUCTURES, 1):
        if (inside := hemisphere.classes == number).sum() >= MIN_VOXELS:
            shares, pieces = hemisphere.shares.data[number - 1], cc3d.connected_components(inside.numpy())
            found[f"{structure}_{side}"] = {
                "intensity": float(hemisphere.image[inside].median()),
                "certainty": float(shares.square().sum() / shares.sum()),
                "one_piece": float(np.bincount(pieces[inside.numpy()]).max() / int(inside.sum())),
            }
    return found


def _of_shapes(figures: Mapping[str, Mapping[str, float]], whole: Mapping[str, float]) -> dict[str, bool]:
    doubts = {}
    for name, own in figures.items():
        if name.startswith(GREY_STRUCTURES):
            doubts[f"the {spoken(name)} does not have the brightness of grey matter"] = not (
                GREY[0] < own["intensity"] < GREY[1]
            )
            doubts[f"the {spoken(name)} lies in several pieces"] = name in whole and own["one_piece"] < MIN_ONE_PIECE
        elif name.startswith("lateral_ventricle"):
            doubts[f"the {spoken(name)} is too bright for fluid"] = own["intensity"] > MAX_FLUID
        if name.startswith("hippocampus"):
            doubts[f"the outline of the {spoken(name)} is uncertain"] = own["certainty"] < MIN_CERTAINTY
    return doubts


def _of_sizes(whole: Mapping[str, float], in_template: Mapping[str, float]) -> dict[str, bool]:
    doubts = {}
    for name in whole:
        if name.startswith(GREY_STRUCTURES):
            (low, high), size = USUAL_MM3[name.partition("_")[0]], in_template[name]
            if name.startswith("hippocampus") and not low / IMPOSSIBLE < size < high * IMPOSSIBLE:
                raise ScanError(f"the segmentation failed: its {spoken(name)} has {whole[name]:.0f} mm³")
            doubts[f"the {spoken(name)} is implausibly {'small' if size < low else 'large'}"] = not low < size < high
    if len(pair := sorted(size for name, size in whole.items() if name.startswith("hippocampus"))) == 2:
        doubts[f"one hippocampus is {pair[1] / pair[0]:.1f} times the other"] = pair[1] > MAX_ASYMMETRY * pair[0]
    if cavity := whole.get("intracranial"):
        share = (whole["grey_matter"] + whole["white_matter"]) / cavity
        doubts[f"the brain fills {share:.0%} of the skull"] = not BRAIN_SHARE[0] < share < BRAIN_SHARE[1]
        doubts[
            f"an intracranial volume of {cavity / 1000:.0f} ml is not an adult's, unless the voxel size is wrong"
        ] = not INTRACRANIAL_ML[0] < cavity / 1000 < INTRACRANIAL_ML[1]
    return doubts


def doubts(
    figures: Mapping[str, Mapping[str, float]], whole: Mapping[str, float], in_template: Mapping[str, float]
) -> list[str]:
    """What a reader must check. Raises ScanError for a segmentation that has plainly failed.

    Args:
        whole: the scan's own mm³ of what is wholly in view.
        in_template: the same in template space, where heads are of one size.
    """
    raised = [doubt for doubt, found in (_of_shapes(figures, whole) | _of_sizes(whole, in_template)).items() if found]
    return [f"check the segmentation: {', '.join(raised)}"] if raised else []
