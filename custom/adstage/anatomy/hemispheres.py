"""What the segmenter's two networks see: one hemisphere at a time, in template space, the left one mirrored."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from monai.networks.utils import pixelshuffle, pixelunshuffle
from torch import Tensor, nn

from adstage.errors import ScanError
from adstage.preprocess.geometry import Grid, Volume
from adstage.preprocess.template import HIPPOCAMPUS, template

STRUCTURES = ("hippocampus", "amygdala", "temporal_horn", "lateral_ventricle")
GREY_STRUCTURES = STRUCTURES[:2]
TISSUES = ("grey_matter", "white_matter", "intracranial")
SIDES = {"left": np.diag([-1.0, 1, 1, 1]), "right": np.eye(4)}  # from the right hemisphere to this one
GRIDS = {  # of the right hemisphere, each reaching a little over the midline
    "structures": Grid.around((22, -24, 2), (1, 1, 1), (56, 136, 96)),
    "tissues": Grid.around((40, -17, 6), (2, 2, 2), (48, 104, 88)),
}
STRIDE = 8  # the networks halve each side three times
GREY, FLOOR, BRIGHTEST = 0.65, 0.15, 2.0  # grey matter as in an MP-RAGE; fat and vessels are cut off at the last
POSITION_MM, NEAR_MM = 50, 10
KNOTS, KNOT_WIDTH = (0.35, 0.45, 0.55, 0.65, 0.8, 0.95), 0.1
CURVE_GAIN = 5  # a few weights have to reach whole logits at the learning rate of the convolutions


def in_view(grid: Grid, fields: Sequence[Grid]) -> Tensor:
    """Which voxels of a grid lie inside all these fields of view."""
    seen = torch.ones(grid.shape, dtype=torch.bool)
    for field in fields:
        if not field.contains(grid.corners).all():
            seen &= field.covers(grid, seen.device)
    return seen


def _level(values: Tensor, weights: Tensor, share: float) -> float:
    weighed = weights > 0
    if not weighed.any():
        return 0.0
    return float(np.quantile(values[weighed].numpy(), share, weights=weights[weighed].numpy(), method="inverted_cdf"))


def scaled(brain: Volume, fields: Sequence[Grid], part: str) -> Volume:
    """A scan in template millimetres with one contrast, judged by what is in view.

    Two straight lines take grey matter to GREY and white matter to 1, so that a voxel which mixes two tissues stays
    between them. For the ``structures`` it is the grey matter near the hippocampi, where sequences differ from the
    cortex. All is then lifted by FLOOR, except what a mask took away, so that the darkest fluid still differs from it.
    """
    grid, whites, greys, nearness = _tissue_weights()
    reached = grid.cropped(box := grid.box_around(fields[-1].corners))
    values, seen = brain.on(reached, "nearest").data.cpu(), in_view(reached, fields)
    white, grey = _level(values, whites[box] * seen, 0.75), _level(values, greys[box] * seen, 0.6)
    if part == "structures":  # without the fluid, or atrophy and a lesion on one side would change the contrast
        grey = _level(values, (greys * nearness)[box] * (seen & (values > 0.7 * grey)), 0.55)
    if not 0 < grey < white:
        raise ScanError("it shows too little grey and white matter to scale its intensities by")
    darker, brighter = brain.data.clamp(max=grey).mul_(GREY / grey), (brain.data - grey).clamp_(min=0)
    values = darker.add_(brighter, alpha=(1 - GREY) / (white - grey))
    return brain.holding(values.mul_(1 - FLOOR).add_(FLOOR).clamp_(max=BRIGHTEST).mul_(brain.data > 0))


@cache
def _tissue_weights() -> tuple[Grid, Tensor, Tensor, Tensor]:
    white, grey = (template(kind).cropped((slice(None, None, 2),) * 3) for kind in ("wm", "gm"))
    points = positions(white.grid).double()
    points[..., 0].abs_()
    nearness = (-0.5 * ((points - torch.tensor(HIPPOCAMPUS)).norm(dim=-1) / NEAR_MM) ** 2).exp()
    return white.grid, (white.data > 0.8).double(), (grey.data > 0.8).double(), nearness


def positions(grid: Grid) -> Tensor:
    """Each voxel's millimetres, as (X, Y, Z, 3)."""
    return grid.points(torch.ones(grid.shape, dtype=torch.bool)).view(*grid.shape, 3)


def network_input(image: Tensor, grid: Grid, seen: Tensor) -> Tensor:
    """The image and its three coordinates. All are zero outside the field of view, like a convolution's padding."""
    return torch.cat([image[None], positions(grid).movedim(-1, 0) / POSITION_MM]) * seen


class Packed(nn.Module):
    """Runs a network on blocks of 2 x 2 x 2 voxels, which are its channels (Shi et al. 2016, arXiv:1609.05158).

    No convolution is then at full resolution, where a CPU would spend most of its time. The network takes the image's
    8 channels and 3 of position, and gives 8 for each class. Each class also has a learned curve over a voxel's own
    intensity, added to its logit, which keeps a cleft of fluid one voxel wide out of a grey structure.
    """

    def __init__(self, network: nn.Module, classes: int) -> None:
        super().__init__()
        self.network = network
        self.curves = nn.Parameter(torch.zeros(len(KNOTS), classes))

    def forward(self, x: Tensor) -> Tensor:
        blocks = torch.cat([pixelunshuffle(x[:, :1], 3, 2), x[:, 1:, ::2, ::2, ::2]], dim=1)
        logits = pixelshuffle(self.network(blocks.contiguous(memory_format=torch.channels_last_3d)), 3, 2)
        steps = ((x[:, 0, ..., None] - x.new_tensor(KNOTS)) / KNOT_WIDTH).clamp_(-1, 1)
        return logits + (steps @ (CURVE_GAIN * self.curves)).movedim(-1, 1)
