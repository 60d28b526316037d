"""Fluid and grey-matter channels, and the linear model that reads them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

TISSUES = 2


def with_tissue(image: Tensor) -> Tensor:
    """Views with two more channels, from a first in which fluid is 0, grey matter 0.5 and white matter 1."""
    centred = 2 * image[:, :1] - 1
    return torch.cat([image, (-centred).clamp(min=0), (1 - centred.abs()).clamp(min=0)], 1)


def tissue_of(channels: Tensor) -> Tensor:
    """The channels that ``with_tissue`` added."""
    return channels[:, -TISSUES:]


class TissueModel(nn.Module):
    """A linear model of the tissue channels. Fitted after training, it only then gets a ``share`` of the logits."""

    weight: Tensor
    centre: Tensor
    share: Tensor

    def __init__(self, shape: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(num_classes, TISSUES, *shape))
        self.register_buffer("centre", torch.zeros(TISSUES, *shape))
        self.register_buffer("share", torch.zeros(()))

    def forward(self, channels: Tensor, logits: Tensor) -> Tensor:
        if self.training and not self.share:  # and until then, training may crop its views
            return logits
        own = (tissue_of(channels) - self.centre).flatten(1) @ self.weight.flatten(1).T
        return logits + self.share * (own - logits)

    def by_voxel(self, channels: Tensor, slopes: Tensor) -> Tensor:
        """What each voxel adds to a sum of the logits, in which each class counts by its slope."""
        weight = torch.tensordot(slopes, self.weight, dims=1)
        return (self.share * weight * (tissue_of(channels) - self.centre)).sum(1)
