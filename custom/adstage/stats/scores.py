"""A classifier's logits for each scan: the mean over its views."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from monai.networks.utils import eval_mode
from torch import Tensor, nn

from adstage.data.views import Sample, Views, plain
from adstage.errors import InputError
from adstage.stats.figures import Scored


def balanced_log_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy in which each class that is present counts equally. Unlike AUC it is always defined."""
    weights = 1 / torch.bincount(labels, minlength=logits.shape[1]).clamp(min=1)
    return F.cross_entropy(logits, labels, weight=weights.to(logits.dtype))


@dataclass(frozen=True)
class ScanScores:
    """One row of logits for each scan of ``views``. They are frozen: whoever reads them gets a copy."""

    views: Views
    _logits: Tensor

    @property
    def logits(self) -> Tensor:
        return self._logits.clone()

    @property
    def probabilities(self) -> np.ndarray:
        """Rounded as predictions.csv holds them, so that the file reproduces every figure."""
        return self._logits.softmax(1).numpy().round(8)

    @property
    def loss(self) -> float:
        return float(balanced_log_loss(self._logits, self.views.labels))

    def on_side(self, split: str) -> Tensor:
        """For each scan, whether it is for ``train``, ``val`` or ``test``."""
        return torch.tensor([item.scan.split == split for item in self.views.items])

    def people_on_side(self, split: str) -> int:
        return len({item.scan.subject for item in self.views.items if item.scan.split == split})

    def scored(self) -> Scored:
        subjects = np.array([item.scan.subject for item in self.views.items])
        probabilities = self.probabilities[None]
        return Scored(subjects, self.views.labels.numpy(), probabilities, probabilities.argmax(2))


def pooled(views: Views, batches: Iterable[Sample], forward: Callable[[Sample], Tensor]) -> ScanScores:
    """The scores from batches of these views, which may come in any order and size."""
    place = {item.scan.name: index for index, item in enumerate(views.items)}
    sums = torch.zeros(len(place), len(views.classes), dtype=torch.float64)
    counts = torch.zeros(len(place), dtype=torch.long)
    for batch in batches:
        scans = torch.tensor([place[name] for name in batch["scan"]])
        sums.index_add_(0, scans, plain(forward(batch)).cpu().double())
        counts += torch.bincount(scans, minlength=len(place))
    if any(count < item.views for count, item in zip(counts.tolist(), views.items, strict=True)):
        raise InputError("The data loader left out some views, so not every scan can be scored. Turn off drop_last.")
    if not sums.isfinite().all():
        raise InputError("The network's output is NaN, so its weights are unusable. Train with a lower learning_rate.")
    return ScanScores(views, sums / counts[:, None])


def score(classifier: nn.Module, views: Views) -> ScanScores:
    """The classifier's scores, computed on its own device."""
    device = next(classifier.buffers()).device

    def forward(batch: Sample) -> Tensor:
        return classifier(plain(batch["image"]).to(device).float(), plain(batch["numeric"]).to(device))

    with eval_mode(classifier):
        return pooled(views, views.batches(), forward)
