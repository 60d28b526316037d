"""Training targets graded by clinical scores."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from adstage.cohort.scans import Scan
from adstage.features.scores import usual_scores


def graded(scans: Sequence[Scan], targets: Tensor, share: float) -> Tensor:
    """One-hot targets, moved by ``share`` towards what a logistic regression on these scans' scores expects.

    A patient who scores like a control often looks like one too, and a hard target would teach the network noise.
    Scores shape only these targets; the model does not read them. A scan that lacks one keeps its hard target.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import scale

    names = usual_scores(scans)
    scores = np.array([[scan.numbers.get(name, np.nan) for name in names] for scan in scans])
    known, labels = np.isfinite(scores).all(1), targets.argmax(1).numpy()
    if not names or set(labels[known]) != set(range(targets.shape[1])):
        return targets
    inputs = scale(scores[known])
    expected = LogisticRegression(C=15 / len(inputs)).fit(inputs, labels[known]).predict_proba(inputs)
    moved = targets.clone()
    moved[known] = targets[known].lerp(torch.from_numpy(expected).float(), share)
    return moved
