"""A classifier as it stands before the first step of training."""

import json
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from adstage.errors import InputError
from adstage.model.dataset import ViewDataset
from adstage.model.store import Model
from adstage.networks.classifier import Classifier, Member
from adstage.networks.precision import on_device
from adstage.preprocess.cache import content_hash
from adstage.workflow.preflight import whole_number


def seeded_network(model: Model, seed: int) -> Classifier:
    torch.manual_seed(whole_number("seed", seed, 0))
    return model.build()


@torch.no_grad()
def _fit_numeric(member: Member, dataset: ViewDataset) -> None:
    """Scale the numeric inputs on the training scans, and start their weights at a logistic regression.

    A few hundred steps at a rate that suits the convolutions would barely move those weights.
    """
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # an input that no training scan has
        mean, spread = np.nanmean(dataset.numeric.numpy(), 0), np.nanstd(dataset.numeric.numpy(), 0)
    member.mean.copy_(torch.from_numpy(np.nan_to_num(mean)))
    member.scale.copy_(torch.from_numpy(np.where(spread > 0, spread, 1)))
    inputs = member.standardise(dataset.numeric).numpy()
    fitted = LogisticRegression(C=min(1, 4 / len(mean)), class_weight="balanced", max_iter=500).fit(
        inputs, dataset.labels
    )
    rows = np.c_[fitted.coef_, fitted.intercept_]
    rows = torch.from_numpy(np.vstack([-rows, rows]) / 2 if len(rows) == 1 else rows).float()
    head, present = member.fused.get_submodule("classifier"), torch.from_numpy(fitted.classes_)
    head.get_parameter("weight")[present, -len(mean) :] = rows[:, :-1]
    head.get_parameter("bias")[present] = rows[:, -1]


def _plain_attributes(part: object) -> dict[str, str]:
    """Those that are numbers, text, or lists and dicts of them."""
    found = {}
    for name, value in vars(part).items():
        with suppress(TypeError, ValueError):
            found[name] = json.dumps(value)
    return found


def fitting_parts(loss: object, optimizer: torch.optim.Optimizer, schedule: object, parent: Model | None) -> list[Any]:
    """What shapes a training besides its data and recipe, so that a run is not resumed under others."""
    described = [(type(part).__name__, _plain_attributes(part)) for part in (loss, optimizer, schedule)]
    weights = content_hash([parent.folder / "models" / "model.pt"]) if parent and parent.folder else ""
    return [described, optimizer.defaults, weights]


def start_network(
    network: Classifier, model: Model, dataset: ViewDataset, parent: Model | None, device: torch.device | str
) -> Classifier:
    """The network on its device, with a parent's weights or with its numeric inputs fitted."""
    if not isinstance(network, Classifier):
        raise InputError(
            "To train another network, override the key network, not network_def; see configs/resnet.json."
        )
    if parent is not None:
        parent.load(network)
    elif model.recipe.numeric_names:
        _fit_numeric(network.each_member()[0], dataset)
    on_device(network, device)
    return network
