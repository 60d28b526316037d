"""Temperature scaling (Guo et al. 2017), and how well probabilities match outcomes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adstage.handlers.metrics import ScanScores, balanced_log_loss
from adstage.handlers.statistics import Scored
from adstage.networks.classifier import Classifier

PRIOR_SPREAD, IMAGE_SPREAD = 0.35, 0.2  # of the temperature's logarithm, and of the image's part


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


@torch.no_grad()
def weigh_image(network: Classifier, scores: ScanScores, parent: object) -> None:
    """Beside numeric inputs, shrink the image's part of the logits to what the validation people bear out.

    On few people a network learns to explain, by noise in the images, whatever the numbers get wrong. The better the
    numbers do alone, the smaller the part that is expected. A model that is being fine-tuned keeps its balance.
    """
    dataset, member = scores.dataset, network.each_member()[0]
    count, labels = len(dataset.recipe.numeric_names), dataset.labels
    if parent is not None or not count or not dataset.recipe.channel_names:
        return
    head = member.fused.get_submodule("classifier")
    weight, bias = head.get_parameter("weight")[:, -count:], head.get_parameter("bias")
    numeric = (member.standardise(dataset.numeric.to(weight)) @ weight.T + bias).cpu().double()
    image = scores.logits - numeric
    expected = min(float(balanced_log_loss(numeric, labels)) / math.log(len(bias)), 1) ** 3
    held, people = _validation(scores)
    parts = torch.linspace(0.05, 1, 20)
    losses = torch.stack(
        [balanced_log_loss((numeric + p * (image - image.mean(0)))[held], labels[held]) for p in parts]
    )
    part = float(parts[(people * losses + (parts - expected) ** 2 / (2 * IMAGE_SPREAD**2)).argmin()])
    for values in (weight, bias, member.temperature):  # the same as multiplying all else by the part
        values /= part
    scores.logits.copy_(numeric + part * image)


def _validation(scores: ScanScores) -> tuple[Tensor, int]:
    """Which scans are for validation, and of how many people."""
    scans = [item.scan for item in scores.dataset.items]
    return torch.tensor([s.split == "val" for s in scans]), len({s.subject for s in scans if s.split == "val"})


def calibrate(network: Classifier, scores: ScanScores, smoothing: float, grading: float) -> None:
    """Set the offsets from training and validation people, and then the temperature from validation people alone.

    Training on augmented batches leaves the logits of plain scans shifted, by another amount in every run.
    Soft targets shrink them, so the temperature is expected to be that much under 1.
    """
    labels, (held, people) = scores.dataset.labels, _validation(scores)
    offset = fit_offset(scores.logits, labels)
    evidence = people / 4 if scores.dataset.recipe.numeric_names else people  # a regression starts out calibrated
    expected = (1 - smoothing) * (1 - grading / 2)
    temperature = fit_temperature(scores.logits[held] + offset, labels[held], evidence, expected)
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
