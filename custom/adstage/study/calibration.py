"""Temperature scaling (Guo et al. 2017), and how well probabilities match outcomes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adstage.handlers.metrics import ScanScores, balanced_log_loss
from adstage.handlers.statistics import Scored
from adstage.networks.classifier import Classifier

PRIOR_SPREAD = 0.35  # of the temperature's logarithm


def fit_temperature(logits: Tensor, labels: Tensor, people: int, expected: float = 1.0) -> float:
    """The most probable temperature under a log-normal prior around ``expected``.

    Without the prior, a few validation people who all happen to be right would drive it to 0.
    """
    logs = torch.linspace(-2.5, 2.5, 251)
    losses = torch.stack([balanced_log_loss(logits / log.exp(), labels) for log in logs])
    return float(logs[(people * losses + (logs - math.log(expected)) ** 2 / (2 * PRIOR_SPREAD**2)).argmin()].exp())


def fit_offset(logits: Tensor, labels: Tensor) -> Tensor:
    """The constant a class that gives the least balanced loss, under a weak prior around 0."""
    offset = torch.zeros_like(logits[0], requires_grad=True)
    search = torch.optim.LBFGS([offset], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        search.zero_grad()
        value = balanced_log_loss(logits + offset, labels) + offset.square().sum() / (2 * len(labels))
        value.backward()
        return value

    search.step(loss)
    return offset.detach()


def calibrate(network: Classifier, scores: ScanScores, smoothing: float, grading: float) -> None:
    """Set the offsets from training and validation people, and then the temperature from validation people alone.

    Training on augmented batches leaves the logits of plain scans shifted, by another amount in every run.
    Soft targets shrink them, so the temperature is expected to be that much under 1.
    """
    items, labels = scores.dataset.items, scores.dataset.labels
    offset = fit_offset(scores.logits, labels)
    held = torch.tensor([item.scan.split == "val" for item in items])
    people = len({item.scan.subject for item in items if item.scan.split == "val"})
    temperature = fit_temperature(
        scores.logits[held] + offset, labels[held], people, (1 - smoothing) * (1 - grading / 2)
    )
    for member in network.each_member():
        member.offset += offset.to(member.offset) * member.temperature
        member.temperature *= temperature


def reliability(scored: Scored) -> dict[str, Any]:
    """The Brier score, and bins of the positive class's probability (with more classes, the chosen one's)."""
    binary = scored.scores.shape[2] == 2
    stated = (scored.scores[..., 1] if binary else scored.scores.max(2)).ravel()
    happened = np.broadcast_to(scored.labels == (1 if binary else scored.predicted), scored.predicted.shape).ravel()
    parts = np.array_split(np.argsort(stated), min(max(len(scored.labels) // 15, 2), 10, len(stated)))
    bins = [{"probability": stated[p].mean(), "observed": happened[p].mean(), "n": len(p)} for p in parts]
    return {"brier": float(((stated - happened) ** 2).mean()), "bins": bins}
