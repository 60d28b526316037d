import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score

from adstage.data.views import Views
from adstage.explain.gradcam import explain
from adstage.fitting.fusion import start_numeric_weights
from adstage.fitting.linear import blend_linear
from adstage.fitting.stacking import fit_stack
from adstage.networks import VGG
from adstage.networks.classifier import Classifier
from adstage.stats.scores import score
from support import views_of

SHAPE, NAN = (1, 8, 8), float("nan")


def people(count, seed, ages=(60, 90), patients=True):
    """Simulated: a structure and the image's brightness both fall with age, and again with disease."""
    rng = np.random.default_rng(seed)
    age, sex = rng.uniform(*ages, count), rng.integers(2, size=count)
    loss = ((age - 20) / 35) ** 2 + 0.3 * sex + patients * np.arange(count) % 2 + rng.normal(0, 0.4, (2, count))
    images = 0.45 - 0.05 * loss[0].reshape(-1, 1, 1, 1, 1) + rng.normal(0, 0.01, (count, 2, *SHAPE))
    return views_of(images, np.c_[10 - loss[1], age, sex], ["train"] * count)


@pytest.fixture(scope="module")
def unstacked():
    torch.manual_seed(0)
    network, trained = partial(VGG, spatial_dims=2, in_channels=3, num_classes=2, widths=[4]), people(200, 0)
    stack = {"others": 0, "structures": 1, "age_curve": True}
    classifier = Classifier(network, num_classes=2, numeric_features=3, tissue=True, linear=SHAPE[1:], stack=stack)
    start_numeric_weights(classifier.eval().members[0], trained)
    return blend_linear(classifier, score(classifier, trained), trained=trained, share=1)


@pytest.fixture(scope="module")
def stacked(unstacked):
    return fit_stack(*unstacked, young=people(60, 1, (18, 60), patients=False), share=0.5)[0]


def lead(classifier, views, age=None, sex=None):
    given = {1: age, 2: sex}
    items = [
        replace(item, numeric=[own if given.get(n) is None else given[n] for n, own in enumerate(item.numeric)])
        for item in views.items
    ]
    return score(classifier, Views(items, classes="ab", shape=SHAPE, numeric_features=3)).logits.diff()[:, 0].numpy()


def test_the_step_changes_nothing_it_is_given_and_returns_its_classifiers_own_scores(unstacked):
    classifier, scores = unstacked
    before = copy.deepcopy(classifier.state_dict())
    fitted, new_scores = fit_stack(classifier, scores, young=people(4, 1), share=0.5)
    torch.testing.assert_close(classifier.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(new_scores.logits, score(fitted, scores.views).logits, rtol=1e-3, atol=1e-3)
    assert fit_stack(fitted, new_scores, young=people(4, 2), share=0.1)[0] is fitted


def test_the_curve_is_the_least_squares_parabola_of_healthy_people(stacked):
    member, young = stacked.members[0], people(60, 1, (18, 60), patients=False)
    healthy = people(200, 0).items[::2] + young.items
    numeric = torch.tensor([item.numeric for item in healthy])
    images = stacked.channels(torch.tensor(np.array([item.image["views"] for item in healthy])).float().flatten(0, 1))
    logits = member.linear(images, torch.zeros(len(images), 2)).unflatten(0, (-1, 2)).mean(1)
    evidence = member.stack.evidence(logits, member.standardise(numeric)).numpy()
    _, age, sex = numeric.double().numpy().T
    terms = np.c_[age, age**2, sex]
    expected = LinearRegression().fit(terms, evidence).predict(terms)
    np.testing.assert_allclose(member.stack.expected(numeric), expected, atol=2e-3)


def test_age_helps_among_the_old_and_accuses_no_young_person(stacked):
    old, young = people(400, 2), people(200, 3, (18, 40), patients=False)
    with_age, without = (roc_auc_score(old.labels, lead(stacked, old, age)) for age in (None, NAN))
    assert with_age > without + 0.1 > 0.8
    np.testing.assert_allclose(lead(stacked, young), lead(stacked, young, NAN), atol=1e-5)
    assert (lead(stacked, young) < 0).all()


def test_youth_does_not_hide_an_atrophied_brain(stacked):
    patients = people(100, 4, (85, 90))
    assert (lead(stacked, patients, 30)[1::2] > 0).all()
    assert (lead(stacked, patients, 50)[1::2] > 0).all()


@given(st.floats(0, 119), st.sampled_from([0.0, 1.0, NAN]))
def test_no_birthday_moves_the_answer_by_a_jump(stacked, age, sex):
    few = people(4, 5)
    assert np.abs(lead(stacked, few, age + 0.1, sex) - lead(stacked, few, age, sex)).max() < 0.2


def test_an_unknown_sex_lies_between_the_two(stacked):
    few = people(4, 6)
    halfway = (lead(stacked, few, 70, 0.0) + lead(stacked, few, 70, 1.0)) / 2
    np.testing.assert_allclose(lead(stacked, few, 70, NAN), halfway, atol=1e-4)


@pytest.mark.parametrize("age", [NAN, 75.0, 105.0])
def test_the_map_of_the_linear_model_passes_through_the_stack_with_its_sign(stacked, age):
    dark, numeric = torch.full((1, *SHAPE), 0.1), torch.tensor([7, age, NAN])
    found = explain(stacked, dark, numeric, 1)
    assert found.evidence.min() > 0
    assert np.isfinite(found.numeric_shares).all()
    assert (found.numeric_shares[1] > 0.01) == (age > 0)
