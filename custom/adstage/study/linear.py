"""Fitting the linear model of the tissue channels whose logits are blended with a network's."""

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.utils.class_weight import compute_sample_weight

from adstage.handlers.metrics import ScanScores
from adstage.model.dataset import ViewDataset
from adstage.networks.classifier import Classifier
from adstage.preprocess.geometry import gaussian

BLUR_VOXELS, PENALTY = 2.0, 12.0
EMPHASIS = (0.5, 1.0)  # of fluid and grey matter


def blend_linear(network: Classifier, trained: ViewDataset, scores: ScanScores, share: float) -> None:
    """Fit a ridge regression on the training scans, give it ``share`` of the logits, and bring ``scores`` up to date.

    Voxels count by how closely they follow the targets. The network's logits are brought to the spread of the
    regression's, which varies less from run to run. A model that is being fine-tuned keeps the one it has.
    """
    member = network.each_member()[0]
    linear, every = member.linear, scores.dataset
    if linear is None or linear.share:
        return
    views = (torch.from_numpy(np.array(every.views(scan))).float() for scan in range(len(every.items)))
    tissue = torch.stack([network.channels(own)[:, -2:].mean(0) for own in views])
    fitted, blur = (
        torch.tensor([item.scan.split == "train" for item in every.items]),
        [BLUR_VOXELS] * (tissue.dim() - 2),
    )
    linear.centre.copy_(centre := tissue[fitted].mean(0))
    emphasis = torch.tensor(EMPHASIS).repeat_interleave(centre[0].numel())
    voxels = gaussian(tissue[fitted] - centre, blur).flatten(1) * emphasis
    relevance = (voxels.T @ trained.targets).norm(dim=1) / (voxels.std(0) + 0.01)
    voxels = voxels * relevance
    ridge = Ridge(PENALTY * float(voxels.square().sum(1).mean()) + 1e-9)
    ridge.fit(voxels.numpy(), trained.targets.numpy(), compute_sample_weight("balanced", trained.labels))
    weight = gaussian((torch.from_numpy(ridge.coef_).float() * relevance * emphasis).view(linear.weight.shape), blur)
    weight *= len(weight)  # near equal odds among K classes, a logit moves K times as far as its probability
    logits = (tissue - centre).flatten(1) @ weight.flatten(1).T
    spreads = [(own - own.mean(1, keepdim=True))[fitted].var(0).sum().sqrt() for own in (scores.logits, logits)]
    gain = float((spreads[0] + 1e-6) / (spreads[1] + 1e-6))
    linear.weight.copy_(gain * weight)
    linear.share.fill_(share)
    member.temperature *= gain
    scores.logits.div_(gain).lerp_(logits.double(), share)
