"""Temperature scaling (Guo et al. 2017), and how well probabilities match outcomes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from adstage.handlers.metrics import ScanScores, balanced_log_loss
from adstage.handlers.statistics import Scored
from adstage.networks.classifier import Classifier

PRIOR_SPREAD = 0.5  # of the temperature's logarithm


def fit_temperature(logits: Tensor, labels: Tensor, people: int) -> float:
    """The most probable temperature under a log-normal prior around 1.

    Without the prior, a few validation people who all happen to be right would drive it to 0.
    """
    logs = torch.linspace(-2.5, 2.5, 251)
    losses = torch.stack([balanced_log_loss(logits / log.exp(), labels) for log in logs])
    return float(logs[(people * losses + logs**2 / (2 * PRIOR_SPREAD**2)).argmin()].exp())


def calibrate(network: Classifier, validator: Any, scores: ScanScores) -> None:
    """Set the network's temperature from its validation people."""
    validator.run()
    people = len({item.scan.subject for item in scores.dataset.items})
    temperature = fit_temperature(scores.logits, scores.dataset.labels, people)
    for member in network.each_member():
        member.temperature *= temperature


def reliability(scored: Scored) -> dict[str, Any]:
    """The Brier score, and bins of the positive class's probability (with more classes, the chosen one's)."""
    binary = scored.scores.shape[2] == 2
    stated = (scored.scores[..., 1] if binary else scored.scores.max(2)).ravel()
    happened = np.broadcast_to(scored.labels == (1 if binary else scored.predicted), scored.predicted.shape).ravel()
    parts = np.array_split(np.argsort(stated), min(max(len(scored.labels) // 15, 2), 10, len(stated)))
    bins = [{"probability": stated[p].mean(), "observed": happened[p].mean(), "n": len(p)} for p in parts]
    return {"brier": float(((stated - happened) ** 2).mean()), "bins": bins}
