"""The simple alternatives that a network has to beat."""

import warnings
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from adstage.model.people import People


def _features(people: People) -> dict[str, np.ndarray]:
    numbers, scores = people.numbers, people.numbers[:, 2:]  # age and sex come first
    found = {"age_sex": numbers[:, :2], "scores": scores, "svm_voxels": people.voxels()}
    if np.isfinite(numbers[:, :2]).any() and np.isfinite(scores).any():
        found["scores_age_sex"] = numbers
    if np.isfinite(people.volumes).any():
        found["volumes_age_sex"] = np.c_[people.volumes, numbers[:, :2]]
    return {name: values for name, values in found.items() if np.isfinite(values).any()}


def _fitted(name: str, features: np.ndarray, labels: np.ndarray) -> Any:
    if name == "svm_voxels":
        spread = np.nansum(np.nanvar(features, axis=0)) + 1e-12
        scaler, model = (
            StandardScaler(with_std=False),
            LinearSVC(C=0.3 / spread, class_weight="balanced", random_state=0),
        )
    else:
        scaler, model = StandardScaler(), LogisticRegression(class_weight="balanced")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return make_pipeline(SimpleImputer(keep_empty_features=True), scaler, model).fit(features, labels)


def baseline_scores(
    trained: People | None, tested: People, classes: list[str]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each baseline's scores and decisions for the tested scans, fitted on the trained ones.

    With no record of the training people there is only the majority class, taken from the tested labels.
    """
    labels = np.array([classes.index(label) for label in (trained or tested).label if label])
    even = np.full((len(tested.label), len(classes)), 1 / len(classes))
    found = {"majority": (even, np.full(len(even), np.bincount(labels).argmax()))}
    known = {name: values[trained.label != ""] for name, values in _features(trained).items()} if trained else {}
    for name, features in _features(tested).items():
        if name in known:
            margins = _fitted(name, known[name], labels).decision_function(features)
            logits = np.full(even.shape, -np.inf)
            logits[:, np.unique(labels)] = np.c_[-margins, margins] / 2 if margins.ndim == 1 else margins
            found[name] = softmax(logits, axis=1), logits.argmax(1)
    return found
