"""An offset for each class, and temperature scaling (Guo et al. 2017)."""

import copy
import math

import torch
from torch import Tensor

from adstage.networks.classifier import Classifier
from adstage.networks.loss import label_smoothing
from adstage.stats.scores import ScanScores, balanced_log_loss

PRIOR_SPREAD = 0.35  # of the temperature's logarithm


def fit_temperature(logits: Tensor, labels: Tensor, people: float, expected: float = 1.0) -> float:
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


def calibrate(
    classifier: Classifier, scores: ScanScores, *, loss: object = None, grading: float = 0.0
) -> tuple[Classifier, ScanScores]:
    """Fit the offsets on training and validation people, and then the temperature on validation people alone.

    Training on augmented batches, or with a loss that does not balance the classes, leaves the logits shifted. Soft
    targets shrink them, so the temperature is expected to be under 1 by the ``grading`` and the smoothing of ``loss``.
    """
    logits, labels, held = scores.logits, scores.views.labels, scores.on_side("val")
    offset = fit_offset(logits, labels)
    people: float = scores.people_on_side("val")
    if classifier.numeric_features:
        people /= 4  # a regression starts out calibrated
    is_stacked = classifier.each_member()[0].stack is not None  # then a regression on the true labels came last
    expected = 1.0 if is_stacked else (1 - label_smoothing(loss)) * (1 - grading / 2)
    temperature = fit_temperature(logits[held] + offset, labels[held], people, expected)
    calibrated = copy.deepcopy(classifier)
    for member in calibrated.each_member():
        member.offset += offset.to(member.offset) * member.temperature
        member.temperature *= temperature
    return calibrated, ScanScores(scores.views, (logits + offset) / temperature)
