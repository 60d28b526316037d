"""Pooling an evaluator's views into one result a scan, and the figures on those."""

import numpy as np
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import Tensor

from adstage.errors import InputError
from adstage.handlers.statistics import Scored
from adstage.model.dataset import ViewDataset


def balanced_log_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy in which each class that is present counts equally. Unlike AUC it is always defined."""
    weights = 1 / torch.bincount(labels, minlength=logits.shape[1]).clamp(min=1)
    return F.cross_entropy(logits, labels, weight=weights.to(logits.dtype))


class ScanScores:
    """Averages the logits of each scan's views. With labels, the loss and all figures become the engine's metrics."""

    def __init__(self, dataset: ViewDataset) -> None:
        self.dataset = dataset
        self.views = torch.tensor([item.views for item in dataset.items])[:, None]
        self.logits = torch.zeros(len(dataset.items), len(dataset.recipe.classes), dtype=torch.float64)

    def attach(self, engine: Engine, name: str = "loss") -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self.logits.zero_())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish, name)

    def _add(self, engine: Engine) -> None:
        scans, logits = engine.state.batch["scan"], engine.state.output["pred"]  # type: ignore[index,call-overload]
        self.logits.index_add_(0, scans, logits.cpu().double() / self.views[scans])

    def _finish(self, engine: Engine, name: str) -> None:
        if not self.logits.isfinite().all():
            raise InputError(
                "The network's output is NaN, so its weights are unusable. Train with a lower learning_rate."
            )
        if (self.dataset.labels >= 0).all():
            engine.state.metrics |= {name: float(balanced_log_loss(self.logits, self.dataset.labels))}
            engine.state.metrics |= self.scored().values()

    @property
    def probabilities(self) -> np.ndarray:
        """Rounded as predictions.csv holds them, so that the file reproduces every figure."""
        return self.logits.softmax(1).numpy().round(8)

    def scored(self) -> Scored:
        subjects = np.array([item.scan.subject for item in self.dataset.items])
        probabilities = self.probabilities[None]
        return Scored(subjects, self.dataset.labels.numpy(), probabilities, probabilities.argmax(2))
