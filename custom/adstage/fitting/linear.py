"""Fitting the linear model of the tissue channels whose logits are blended with a network's."""

import copy

import torch
from sklearn.linear_model import Ridge
from torch import Tensor

from adstage.data.views import Views, plain
from adstage.fitting.regression import spread_of
from adstage.networks.classifier import Classifier
from adstage.networks.tissue import tissue_of
from adstage.preprocess.geometry import gaussian
from adstage.stats.scores import ScanScores

BLUR_VOXELS, PENALTY = 2.0, 12.0
EMPHASIS = (0.5, 1.0)  # of fluid and grey matter


def _mean_tissues(classifier: Classifier, views: Views) -> Tensor:
    """Each scan's tissue channels, averaged over its views."""
    scans = (torch.stack([plain(image) for image in views.images_of(scan)]) for scan in range(len(views.items)))
    return torch.stack([tissue_of(classifier.channels(images)).mean(0) for images in scans])


def _ridge_weights(tissue: Tensor, trained: Views) -> Tensor:
    """Weights (classes, tissues, ...) for centred tissue maps. Voxels count by how closely they follow the targets."""
    blur, shares = [BLUR_VOXELS] * (tissue.dim() - 2), trained.weights / trained.weights.sum()
    emphasis = torch.tensor(EMPHASIS).repeat_interleave(tissue[0, 0].numel())
    voxels = gaussian(tissue, blur).flatten(1) * emphasis
    relevance = (voxels.T * shares @ trained.targets).norm(dim=1) / ((shares @ voxels.square()).sqrt() + 0.01)
    voxels = voxels * relevance
    of_class = torch.bincount(trained.labels, shares)
    balanced = trained.weights / (of_class[trained.labels] * of_class.count_nonzero())
    ridge = Ridge(PENALTY * float(shares @ voxels.square().sum(1)) + 1e-12)
    ridge.fit(voxels.numpy(), trained.targets.numpy(), balanced.numpy())
    weight = (torch.from_numpy(ridge.coef_).float() * relevance * emphasis).view(-1, *tissue.shape[1:])
    # Near equal odds among K classes, a logit moves K times as far as its probability.
    return len(weight) * gaussian(weight, blur)


def blend_linear(
    classifier: Classifier, scores: ScanScores, *, trained: Views, share: float
) -> tuple[Classifier, ScanScores]:
    """Fit a ridge regression on the ``trained`` scans' targets, and give it ``share`` of the logits.

    The network's logits are brought to the spread of the regression's, which varies less from run to run. A model
    that is being fine-tuned keeps the one it has.
    """
    if (linear := classifier.each_member()[0].linear) is None or linear.share:
        return classifier, scores
    blended = copy.deepcopy(classifier)
    member, taught = blended.each_member()[0], _mean_tissues(classifier, trained)
    assert member.linear is not None
    centre = torch.tensordot(trained.weights / trained.weights.sum(), taught, dims=1)
    weight = _ridge_weights(taught - centre, trained)
    linear_logits = (_mean_tissues(classifier, scores.views) - centre).flatten(1) @ weight.flatten(1).T
    training = scores.on_side("train")
    offset, temperature = member.offset.cpu(), member.temperature.cpu().item()
    network_logits = scores.logits * temperature - offset
    gain = spread_of(network_logits[training]) / spread_of(linear_logits[training])
    member.linear.centre.copy_(centre)
    member.linear.weight.copy_(gain * weight)
    member.linear.share.fill_(share)
    member.temperature *= gain
    logits = network_logits.lerp(gain * linear_logits.double(), share)
    return blended, ScanScores(scores.views, (logits + offset) / (temperature * gain))
