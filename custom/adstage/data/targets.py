"""Training targets graded by clinical scores, and by any other numbers that can teach."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from adstage.data.prepared import Prepared


def graded(items: Sequence[Prepared], targets: Tensor, names: Sequence[str], share: float) -> Tensor:
    """One-hot targets, moved by ``share`` towards what a logistic regression on the named columns expects.

    A patient who scores like a control often looks like one too, and a hard target would teach the network noise.
    The columns shape only these targets. A scan that lacks one keeps its hard target, and one of little weight has no
    say in the regression.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    scores = np.array([[item.scan.numbers.get(name, np.nan) for name in names] for item in items])
    known, labels = np.isfinite(scores).all(1), targets.argmax(1).numpy()
    fitted = known & np.array([item.weight == 1 for item in items])
    if not names or set(labels[fitted]) != set(range(targets.shape[1])):
        return targets
    regression = make_pipeline(StandardScaler(), LogisticRegression(alpha=fitted.sum() / 15))
    expected = regression.fit(scores[fitted], labels[fitted]).predict_proba(scores[known])
    moved = targets.clone()
    rows = torch.from_numpy(known)
    moved[rows] = targets[rows].lerp(torch.from_numpy(expected).float(), share)
    return moved
