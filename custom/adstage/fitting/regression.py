"""What several fitting steps share."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor


def fit_logits(inputs: Tensor, labels: Tensor, classes: int) -> Tensor:
    """A balanced logistic regression on inputs whose spread is about 1, as (inputs + 1, classes) with the bias last.

    The penalty grows with the number of inputs. A class without a person gets zeros.
    """
    regression = LogisticRegression(alpha=max(1, inputs.shape[1] / 4), class_weight="balanced", max_iter=500)
    regression.fit(inputs.numpy(), labels)
    rows = np.c_[regression.coef_, regression.intercept_]
    weight = torch.zeros(classes, rows.shape[1])
    weight[regression.classes_] = torch.from_numpy(np.vstack([-rows, rows]) / 2 if len(rows) == 1 else rows).float()
    return weight.T


def spread_of(logits: Tensor) -> float:
    """How far scans differ in the leads of their classes."""
    return float((logits - logits.mean(1, keepdim=True)).var(0).sum().sqrt()) + 1e-6
