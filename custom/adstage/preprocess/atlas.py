"""The AAL-90 regions (Tzourio-Mazoyer et al. 2002). The atlas is GPL, so the user supplies or downloads it."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import torch

from adstage.errors import InputError, ScanError, one_line
from adstage.files import PathLike, as_path
from adstage.preprocess.geometry import Volume
from adstage.preprocess.reading import read_volume

_PAIRS = (
    "Precentral Frontal_Sup Frontal_Sup_Orb Frontal_Mid Frontal_Mid_Orb Frontal_Inf_Oper Frontal_Inf_Tri "
    "Frontal_Inf_Orb Rolandic_Oper Supp_Motor_Area Olfactory Frontal_Sup_Medial Frontal_Med_Orb Rectus Insula "
    "Cingulum_Ant Cingulum_Mid Cingulum_Post Hippocampus ParaHippocampal Amygdala Calcarine Cuneus Lingual "
    "Occipital_Sup Occipital_Mid Occipital_Inf Fusiform Postcentral Parietal_Sup Parietal_Inf SupraMarginal Angular "
    "Precuneus Paracentral_Lobule Caudate Putamen Pallidum Thalamus Heschl Temporal_Sup Temporal_Pole_Sup "
    "Temporal_Mid Temporal_Pole_Mid Temporal_Inf"
)
REGIONS = tuple(f"{pair}_{side}" for pair in _PAIRS.split() for side in "LR")
HOW_TO_GET = "give its image with --atlas or ADSTAGE_ATLAS, or fetch it with --atlas download"


def find_atlas(given: PathLike | None = None) -> Path | None:
    """The atlas that an option or ``ADSTAGE_ATLAS`` names, checked; None if neither does."""
    given = given or os.environ.get("ADSTAGE_ATLAS")
    if given == "download":
        from nilearn.datasets import fetch_atlas_aal

        given = fetch_atlas_aal(version="SPM12", verbose=0).maps
    if not given:
        return None
    load_atlas(as_path(given))
    return as_path(given)


@cache
def load_atlas(path: Path) -> Volume:
    """Regions numbered 1 to 90, from an image labelled by position (1 to 116) or by SPM's codes (2001 on)."""
    try:
        atlas = read_volume(path).volume
    except ScanError as error:
        raise InputError(f"The atlas {path}: {one_line(error)}.") from error
    labels = np.unique(atlas.data.numpy())
    if len(labels) - 1 not in (90, 116):
        raise InputError(f"The atlas {path} has {len(labels) - 1} regions, but AAL has 116 or 90 (AAL3 is different).")
    numbered = torch.bucketize(atlas.data, torch.from_numpy(labels))
    return atlas.holding((numbered * (numbered <= len(REGIONS))).float())


def region_shares(heat: Volume, atlas: Path) -> np.ndarray:
    """The share of a map in template space that each region holds. The rest lies in none of them."""
    regions = load_atlas(atlas).on(heat.grid, "nearest").data.long()
    sums = torch.bincount(regions.flatten(), heat.data.flatten(), len(REGIONS) + 1).numpy()
    return sums[1:] / max(sums.sum(), 1e-12)
