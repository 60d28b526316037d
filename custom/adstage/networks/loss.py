"""The training loss."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class BalancedLoss(nn.Module):
    """Cross-entropy that balances classes by adding their log frequencies to the logits (arXiv:2007.07314).

    The network learns to score as if the classes were equally common, with none of the noise of large sample weights.
    Smoothing moves the targets towards the class frequencies, since uniform smoothing would favour rare classes here.
    """

    def __init__(self, counts: Sequence[int], smoothing: float = 0.0) -> None:
        super().__init__()
        self.frequencies = F.normalize(torch.tensor(counts).float().clamp(min=1), p=1, dim=0)
        self.smoothing = smoothing

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        frequencies = self.frequencies.to(logits.device)
        return F.cross_entropy(logits + frequencies.log(), target.lerp(frequencies, self.smoothing))


def label_smoothing(loss: object) -> float:
    """That of our loss or of torch's cross-entropy; other losses have none."""
    return loss.smoothing if isinstance(loss, BalancedLoss) else getattr(loss, "label_smoothing", 0.0)
