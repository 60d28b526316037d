"""Classification figures with bootstrap intervals over people.

Every figure is a function of how often each scan is counted, so all resamples are computed at once.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import binomtest

FIGURES = ("accuracy", "balanced_accuracy", "auc", "f1", "precision", "sensitivity", "specificity")
PER_CLASS = FIGURES[2:]
RESAMPLES = 2000


def _weighted_auc(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a positive scores above a negative, ties counting half, for each row of weights."""
    negatives = np.flatnonzero(~positive)[np.argsort(scores[~positive])]
    below = np.pad(weights[:, negatives].cumsum(1, dtype=float), ((0, 0), (1, 0)))
    beaten = sum(below[:, np.searchsorted(scores[negatives], scores[positive], side)] for side in ("left", "right")) / 2
    return (weights[:, positive] * beaten).sum(1) / (weights[:, positive].sum(1) * below[:, -1])


def _figures(
    labels: np.ndarray, scores: np.ndarray, predicted: np.ndarray, weights: np.ndarray
) -> dict[Any, np.ndarray]:
    """Each figure, and each ``(figure, class)``, for each row of weights; NaN where a class has no case."""
    classes = scores.shape[1]
    cells = np.eye(classes**2, dtype=np.float32)[labels * classes + predicted]
    matrix = (weights @ cells).reshape(-1, classes, classes).astype(float)
    hits, actual, called = matrix.diagonal(axis1=1, axis2=2), matrix.sum(2), matrix.sum(1)
    total = actual.sum(1, keepdims=True)
    each = {
        "auc": np.column_stack([_weighted_auc(scores[:, k], labels == k, weights) for k in range(classes)]),
        "f1": 2 * hits / (actual + called),
        "precision": hits / np.maximum(called, 1),
        "sensitivity": hits / actual,
        "specificity": (total - actual - called + hits) / (total - actual),
    }
    each = {name: np.where(actual > 0, values, np.nan) for name, values in each.items()}
    found: dict[Any, np.ndarray] = {name: v[:, 1] if classes == 2 else np.nanmean(v, 1) for name, v in each.items()}
    found |= {"accuracy": hits.sum(1) / total[:, 0], "balanced_accuracy": np.nanmean(each["sensitivity"], 1)}
    return found | {(name, k): values[:, k] for name, values in each.items() for k in range(classes)}


def interval(draws: np.ndarray) -> dict[str, Any]:
    """The first value with the 95% percentile interval of the rest; None where undefined."""
    finite = draws[1:][np.isfinite(draws[1:])]
    if not np.isfinite(draws[0]) or not len(finite):
        return {"value": None, "ci": [None, None]}
    return {"value": float(draws[0]), "ci": np.percentile(finite, [2.5, 97.5]).tolist()}


def wilson_interval(share: float, people: int) -> list[float]:
    """The 95% interval of a share, however often each of the people was counted in it."""
    return [float(end) for end in binomtest(round(share * people), people).proportion_ci(method="wilson")]


@dataclass(frozen=True)
class Scored:
    """Scores (repeats, scans, classes) and decisions (repeats, scans) for labelled scans."""

    subjects: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    predicted: np.ndarray

    def _over(self, weights: np.ndarray) -> dict[Any, np.ndarray]:
        with warnings.catch_warnings(), np.errstate(invalid="ignore", divide="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)
            repeats = [_figures(self.labels, s, p, weights) for s, p in zip(self.scores, self.predicted, strict=True)]
        return {name: np.mean([repeat[name] for repeat in repeats], axis=0) for name in repeats[0]}

    def values(self) -> dict[str, float]:
        """Each figure, computed a repeat and averaged."""
        found = self._over(np.ones((1, len(self.labels)), np.float32))
        return {name: float(found[name][0]) for name in FIGURES}

    @cached_property
    def draws(self) -> dict[Any, np.ndarray]:
        """Each figure on the people as they are, then on resamples of them.

        One resample serves all repeats, and the same people always get the same resamples, so that differences
        between two sets of scores are paired.
        """
        people, person = np.unique(self.subjects, return_inverse=True)
        counts = np.random.default_rng(0).multinomial(len(people), np.full(len(people), 1 / len(people)), RESAMPLES)
        counts = np.vstack([np.ones(len(people)), counts]).astype(np.float32)
        parts = [self._over(part[:, person]) for part in np.array_split(counts, 1 + len(person) // 1000)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def intervals(self) -> dict[str, dict[str, Any]]:
        return {name: interval(self.draws[name]) for name in FIGURES}

    def lead_over(self, other: Scored) -> dict[str, dict[str, Any]]:
        """This minus the other, with paired intervals."""
        return {name: interval(self.draws[name] - other.draws[name]) for name in FIGURES[:3]}

    def confusion_matrix(self) -> np.ndarray:
        """Rows are true classes, columns predicted; the mean over repeats."""
        classes = self.scores.shape[2]
        counts = np.bincount((self.labels * classes + self.predicted).ravel(), minlength=classes**2)
        return (counts if len(self.scores) == 1 else counts / len(self.scores)).reshape(classes, classes)

    def where(self, chosen: np.ndarray) -> Scored:
        return Scored(self.subjects[chosen], self.labels[chosen], self.scores[:, chosen], self.predicted[:, chosen])

    def summary(self, classes: list[str], unit: str = "person") -> dict[str, Any]:
        """The core of metrics.json."""
        people = len(set(self.subjects))
        return {
            "unit": unit,
            "n": people if unit == "person" else len(self.labels),
            "people": people,
            "scans": len(self.labels),
            "classes": classes,
            "positive": classes[1] if len(classes) == 2 else None,
            **self.intervals(),
            "confusion_matrix": self.confusion_matrix().tolist(),
            "per_class": {
                name: {"n": int((self.labels == k).sum()), **{f: interval(self.draws[f, k]) for f in PER_CLASS}}
                for k, name in enumerate(classes)
            },
        }


def reliability(scored: Scored) -> dict[str, Any]:
    """The Brier score, and bins of the positive class's probability (with more classes, the chosen one's)."""
    binary = scored.scores.shape[2] == 2
    stated = (scored.scores[..., 1] if binary else scored.scores.max(2)).ravel()
    happened = np.broadcast_to(scored.labels == (1 if binary else scored.predicted), scored.predicted.shape).ravel()
    parts = np.array_split(np.argsort(stated), min(max(len(scored.labels) // 15, 2), 10, len(stated)))
    bins = [{"probability": stated[p].mean(), "observed": happened[p].mean(), "n": len(p)} for p in parts]
    return {"brier": float(((stated - happened) ** 2).mean()), "bins": bins}
