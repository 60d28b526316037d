"""A VGG-style network for comparisons, in 2D or 3D."""

from collections.abc import Sequence

from monai.networks.blocks import Convolution
from monai.networks.layers import Pool
from torch import nn


class VGG(nn.Sequential):
    """Stages of two 3x3 convolutions and a pool, then a global average and one linear layer (arXiv:1409.1556)."""

    def __init__(
        self, *, spatial_dims: int, in_channels: int, num_classes: int, widths: Sequence[int] = (16, 32, 64)
    ) -> None:
        layers: list[nn.Module] = []
        for before, width in zip([in_channels, *widths], widths, strict=False):
            layers += [Convolution(spatial_dims, c, width, act="relu", norm="batch") for c in (before, width)]
            layers.append(Pool["max", spatial_dims](2, ceil_mode=True))
        super().__init__(
            *layers, Pool["adaptiveavg", spatial_dims](1), nn.Flatten(), nn.Linear(widths[-1], num_classes)
        )
