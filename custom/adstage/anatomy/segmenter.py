"""The shipped segmenter, as configs/segmenter.json declares it, on a brain in template space."""

import itertools
import threading
from dataclasses import dataclass
from functools import cache, cached_property

import cc3d
import numpy as np
import torch
import torch.nn.functional as F
from monai.bundle.config_parser import ConfigParser
from torch import Tensor, nn

from adstage.anatomy.hemispheres import (
    GREY_STRUCTURES,
    GRIDS,
    SIDES,
    STRIDE,
    STRUCTURES,
    in_view,
    network_input,
    scaled,
)
from adstage.files import read_json, resource
from adstage.preprocess.cache import content_hash
from adstage.preprocess.geometry import Grid, Volume, bounding_box

FREESURFER_NUMBERS = {"left": (17, 18, 5, 4), "right": (53, 54, 44, 43)}  # in the order of STRUCTURES
NUMBERS = {
    f"{structure}_{side}": FREESURFER_NUMBERS[side][place]
    for (place, structure), side in itertools.product(enumerate(STRUCTURES), SIDES)
}
HAZE = 0.02  # lower probabilities count as none, or a large empty region would add up to a volume
ISLAND = 0.05  # of a structure
_BUILDING = threading.Lock()


@dataclass(frozen=True)
class Hemisphere:
    """One network's answer for one side, on a grid in template millimetres.

    Args:
        shares: each class's probability (classes, X, Y, Z), which is zero where the scan is not ``seen``.
        image: what the network read.
    """

    shares: Volume
    seen: Tensor
    image: Tensor

    @cached_property
    def classes(self) -> Tensor:
        return most_likely(self.shares.data)

    @property
    def volumes(self) -> list[float]:
        """In template mm³. Summing probabilities, not voxels, lets a change of less than a voxel count."""
        return (self.shares.data.sum((1, 2, 3)).double() * np.prod(self.shares.grid.spacing)).tolist()


def most_likely(shares: Tensor) -> Tensor:
    """Each voxel's class, counted from 1, or 0 where it is more likely none of them."""
    classes, possible = torch.zeros(shares.shape[1:], dtype=torch.uint8), (total := shares.sum(0)) > 0
    best, index = shares[:, possible].max(0)
    classes[possible] = ((index + 1) * (best > 1 - total[possible])).byte()
    return classes


@cache
def version() -> str:
    """Changes with the weights."""
    return content_hash([resource("bundle", "anatomy", f"{part}.pt") for part in GRIDS])[:12]


@cache
def _network(part: str, device: torch.device) -> nn.Module:
    declared = ConfigParser({"network": read_json(resource("configs", "segmenter.json"))["networks"][part]})
    with torch.device("meta"):  # no random numbers are drawn
        network = declared.get_parsed_content("network")
    weights = torch.load(resource("bundle", "anatomy", f"{part}.pt"), map_location=device, weights_only=True)
    network.load_state_dict(weights, assign=True)
    return network.to(memory_format=torch.channels_last_3d).eval()


def _reached(grid: Grid, fields: list[Grid]) -> Grid:
    """The part of a hemisphere's grid that the fields reach on either side, in whole strides of the network."""
    for field in fields:
        spans = grid.box_around(np.vstack([field.moved(mirror).corners for mirror in SIDES.values()]))
        grid = grid.cropped(tuple(slice(s.start // STRIDE * STRIDE, -(-s.stop // STRIDE) * STRIDE) for s in spans))
    return grid


def _drop_islands(shares: Tensor) -> None:
    """For a structure that is one piece. A larger second piece stays, and is a sign of failure."""
    inside = (shares > 0).contiguous()
    numbered = cc3d.connected_components(inside.numpy())[inside.numpy()]
    pieces, values = torch.from_numpy(numbered.astype(int)), shares[inside]
    shares[inside] = values * (torch.bincount(pieces, values)[pieces] > ISLAND * values.sum())


def hemispheres_of(brain: Volume, fields: list[Grid], part: str) -> dict[str, Hemisphere]:
    """Both sides go through the network together: torch's convolutions are much slower on one small volume."""
    if not min((right := _reached(GRIDS[part], fields)).shape):
        return {}
    image, device = scaled(brain, fields, part).coarser(right.spacing[0]), brain.data.device
    grids = [right.moved(mirror) for mirror in SIDES.values()]
    seen = torch.stack([in_view(grid, fields) for grid in grids])
    # Repeating the border keeps a slab's edge from darkening.
    values = torch.stack([image.on(grid, padding="border").data.cpu() * in_view(grid, [brain.grid]) for grid in grids])
    inputs = torch.stack([network_input(own, right, inside) for own, inside in zip(values, seen, strict=True)])
    with _BUILDING:
        network = _network(part, device)
    with torch.no_grad():
        logits = network(inputs.to(device)).cpu()
    own_half = inputs[:, 1:2] > 0  # tissues have no side, so each hemisphere counts them up to the midline
    shares = logits.softmax(1)[:, 1:] if part == "structures" else logits.sigmoid() * own_half
    F.threshold(shares, HAZE, 0, inplace=True).mul_(seen[:, None])
    if part == "structures":
        for own, name in itertools.product(shares, GREY_STRUCTURES):
            _drop_islands(own[STRUCTURES.index(name)])
    return {
        side: Hemisphere(Volume(shares[index], grids[index].affine), seen[index], values[index])
        for index, side in enumerate(SIDES)
    }


def segment(brain: Volume, fields: list[Grid], device: torch.device | str = "cpu") -> dict[str, dict[str, Hemisphere]]:
    """The ``structures`` and the ``tissues`` of each side, as far as they lie inside all the ``fields`` of view."""
    return {part: hemispheres_of(brain.holding(brain.data.to(device)), fields, part) for part in GRIDS}


def label_map(structures: dict[str, Hemisphere], grid: Grid) -> Tensor:
    """FreeSurfer's numbers on any grid. Probabilities are resampled before a class is chosen."""
    labels = torch.zeros(grid.shape, dtype=torch.uint8)
    for side, hemisphere in structures.items():
        if not (anywhere := hemisphere.shares.data.amax(0) > 0).any():
            continue
        shares = hemisphere.shares.cropped(bounding_box(anywhere, margin=1))
        box = grid.box_around(shares.grid.corners)
        if min((part := grid.cropped(box)).shape):
            where = shares.grid.coordinates(part, labels.device)[None]
            classes = most_likely(F.grid_sample(shares.data[None], where, align_corners=False)[0])
            numbers = torch.tensor([0, *FREESURFER_NUMBERS[side]], dtype=torch.uint8)
            labels[box] = torch.where(classes > 0, numbers[classes.long()], labels[box])
    return labels
