"""Fitting the linear model of the tissue channels whose logits are blended with a network's."""

import copy

import torch
from sklearn.linear_model import Ridge
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor

from adstage.data.views import Views, plain
from adstage.networks.classifier import Classifier
from adstage.networks.tissue import tissue_of
from adstage.preprocess.geometry import gaussian
from adstage.stats.scores import ScanScores

BLUR_VOXELS, PENALTY = 2.0, 12.0
EMPHASIS = (0.5, 1.0)  # of fluid and grey matter


def _mean_tissue(classifier: Classifier, views: Views, scan: int) -> Tensor:
    images = torch.stack([plain(image) for image in views.images_of(scan)])
    return tissue_of(classifier.channels(images)).mean(0)


def _ridge_weights(tissue: Tensor, trained: Views) -> Tensor:
    """Weights (classes, tissues, ...) for centred tissue maps. Voxels count by how closely they follow the targets."""
    blur = [BLUR_VOXELS] * (tissue.dim() - 2)
    emphasis = torch.tensor(EMPHASIS).repeat_interleave(tissue[0, 0].numel())
    voxels = gaussian(tissue, blur).flatten(1) * emphasis
    relevance = (voxels.T @ trained.targets).norm(dim=1) / (voxels.std(0) + 0.01)
    voxels = voxels * relevance
    ridge = Ridge(PENALTY * float(voxels.square().sum(1).mean()) + 1e-9)
    ridge.fit(voxels.numpy(), trained.targets.numpy(), compute_sample_weight("balanced", trained.labels))
    weight = (torch.from_numpy(ridge.coef_).float() * relevance * emphasis).view(-1, *tissue.shape[1:])
    # Near equal odds among K classes, a logit moves K times as far as its probability.
    return len(weight) * gaussian(weight, blur)


def _spread(logits: Tensor) -> float:
    return float((logits - logits.mean(1, keepdim=True)).var(0).sum().sqrt()) + 1e-6


def blend_linear(
    classifier: Classifier, scores: ScanScores, *, trained: Views, share: float
) -> tuple[Classifier, ScanScores]:
    """Fit a ridge regression on the ``trained`` scans' targets, and give it ``share`` of the logits.

    The network's logits are brought to the spread of the regression's, which varies less from run to run. A model
    that is being fine-tuned keeps the one it has.
    """
    blended = copy.deepcopy(classifier)
    member = blended.each_member()[0]
    if member.linear is None or member.linear.share:
        return classifier, scores
    tissue = torch.stack([_mean_tissue(classifier, scores.views, scan) for scan in range(len(scores.views.items))])
    training = scores.on_side("train")
    centre = tissue[training].mean(0)
    weight = _ridge_weights(tissue[training] - centre, trained)
    linear_logits = (tissue - centre).flatten(1) @ weight.flatten(1).T
    offset, temperature = member.offset.cpu(), member.temperature.cpu().item()
    network_logits = scores.logits * temperature - offset
    gain = _spread(network_logits[training]) / _spread(linear_logits[training])
    member.linear.centre.copy_(centre)
    member.linear.weight.copy_(gain * weight)
    member.linear.share.fill_(share)
    member.temperature *= gain
    logits = network_logits.lerp(gain * linear_logits.double(), share)
    return blended, ScanScores(scores.views, (logits + offset) / (temperature * gain))
