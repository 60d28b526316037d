import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import norm
from sklearn import metrics

from adstage.stats.figures import Scored


def scored(labels, scores, subjects=None):
    return Scored(np.arange(len(labels)) if subjects is None else subjects, labels, scores, scores.argmax(2))


@given(classes=st.integers(2, 4), size=st.integers(0, 60), seed=st.integers(0, 999))
def test_figures_equal_scikit_learn(classes, size, seed):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(classes), rng.integers(classes, size=size)]
    scores = rng.integers(1, 5, (len(labels), classes)).astype(float)  # with ties
    scores /= scores.sum(1, keepdims=True)
    result, called, average = scored(labels, scores[None]), scores.argmax(1), "binary" if classes == 2 else "macro"
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, called, average=average, zero_division=0)
    rejections = [metrics.recall_score(labels != k, called != k) for k in range(classes)]
    assert result.values() == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, called),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, called),
            "auc": metrics.roc_auc_score(labels, scores[:, 1] if classes == 2 else scores, multi_class="ovr"),
            "f1": f1,
            "precision": precision,
            "sensitivity": recall,
            "specificity": rejections[1] if classes == 2 else np.mean(rejections),
        }
    )
    np.testing.assert_array_equal(result.confusion_matrix(), metrics.confusion_matrix(labels, called))


def test_an_absent_class_is_undefined_and_spoils_no_mean():
    labels = np.array([0, 0, 1, 1])
    summary = scored(labels, np.eye(3)[labels][None]).summary(["a", "b", "c"])
    assert summary["per_class"]["c"]["auc"]["value"] is None
    assert summary["auc"]["value"] == 1


def simulated(rng, repeats, auc=0.75, people=120):
    """Most of a score belongs to the person, and the rest is drawn anew in each repeat."""
    labels = rng.integers(2, size=people)
    margin = (
        np.sqrt(2) * norm.ppf(auc) * labels + 0.8 * rng.normal(size=people) + 0.6 * rng.normal(size=(repeats, people))
    )
    return scored(labels, np.stack([expit(-margin), expit(margin)], 2))


@pytest.mark.parametrize("repeats", [1, 4])
def test_intervals_cover_a_known_auc_95_times_in_100(repeats):
    rng = np.random.default_rng(0)
    bounds = np.array([simulated(rng, repeats).intervals()["auc"]["ci"] for _ in range(200)])
    coverage = np.mean((bounds[:, 0] < 0.75) & (bounds[:, 1] > 0.75))
    print(f"{repeats} repeats: coverage {coverage:.3f}, mean width {np.diff(bounds).mean():.3f}")
    assert 0.91 <= coverage <= 0.985


def test_copies_of_repeats_or_scans_do_not_narrow_an_interval():
    one = simulated(np.random.default_rng(0), 1)
    repeated = scored(one.labels, one.scores.repeat(10, 0))
    rescanned = scored(one.labels.repeat(5), one.scores.repeat(5, 1), one.subjects.repeat(5))
    for other in (repeated, rescanned):
        assert other.intervals()["auc"]["ci"] == pytest.approx(one.intervals()["auc"]["ci"])
    assert one.lead_over(repeated)["auc"]["ci"] == pytest.approx([0, 0])
