"""Numeric inputs beside an image: their weights before training, and the image's part after it."""

import copy
import math
import warnings

import numpy as np
import torch

from adstage.data.views import Views
from adstage.fitting.regression import fit_logits
from adstage.networks.classifier import Classifier, Member
from adstage.stats.scores import ScanScores, balanced_log_loss

IMAGE_SPREAD = 0.2  # of the prior on the image's part


def start_numeric_weights(member: Member, trained: Views) -> None:
    """Scale the numeric inputs on the training scans, and start any weights for them at a logistic regression.

    A few hundred steps at a rate that suits the convolutions would barely move those weights.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # an input that no training scan has
        mean, spread = np.nanmean(trained.numeric.numpy(), 0), np.nanstd(trained.numeric.numpy(), 0)
    member.mean.copy_(torch.from_numpy(np.nan_to_num(mean)))
    member.scale.copy_(torch.from_numpy(np.where(spread > 0, spread, 1)))
    if member.joined:
        weight, bias = member.numeric_head
        fitted = fit_logits(member.standardise(trained.numeric), trained.labels, len(bias))
        weight[:], bias[:] = fitted[:-1].T, fitted[-1]


def weigh_image(
    classifier: Classifier, scores: ScanScores, *, fine_tuning: bool = False
) -> tuple[Classifier, ScanScores]:
    """Beside numeric inputs, shrink the image's part of the logits to what the validation people bear out.

    On few people a network learns to explain, by noise in the images, whatever the numbers get wrong. The better the
    numbers do alone, the smaller the part that is expected. A model that is being fine-tuned keeps its balance.
    """
    views, labels, held = scores.views, scores.views.labels, scores.on_side("val")
    if fine_tuning or not classifier.each_member()[0].joined or not views.shape[0]:
        return classifier, scores
    weighed = copy.deepcopy(classifier)
    member = weighed.each_member()[0]
    weight, bias = member.numeric_head
    numeric = member.standardise(views.numeric.to(weight)) @ weight.T + bias
    if member.linear is not None:
        numeric = (1 - member.linear.share) * numeric
    numeric = ((numeric + member.offset) / member.temperature).cpu().double()
    image = scores.logits - numeric
    expected = min(float(balanced_log_loss(numeric, labels)) / math.log(len(bias)), 1) ** 3
    parts, centred = torch.linspace(0.05, 1, 20), image - image.mean(0)
    losses = torch.stack([balanced_log_loss((numeric + part * centred)[held], labels[held]) for part in parts])
    prior = (parts - expected) ** 2 / (2 * IMAGE_SPREAD**2)
    part = float(parts[(scores.people_on_side("val") * losses + prior).argmin()])
    for values in (weight, bias, member.offset, member.temperature):  # the same as multiplying all else by the part
        values /= part
    return weighed, ScanScores(views, numeric + part * image)
