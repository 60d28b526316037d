import copy
from functools import partial
from itertools import permutations

import numpy as np
import pytest
import torch

from adstage.explain.gradcam import fit_reference_activation
from adstage.fitting.calibration import calibrate, fit_temperature
from adstage.fitting.fusion import start_numeric_weights, weigh_image
from adstage.fitting.linear import blend_linear
from adstage.networks import VGG, GSCANet
from adstage.networks.classifier import Classifier
from adstage.stats.scores import ScanScores, score
from support import views_of

LABELS, VALIDATED, SHAPE = torch.arange(80) % 2, 20, (1, 8, 8, 8)


def scans_with(numeric, first=0):
    images = np.random.default_rng(0).random((80, 1, *SHAPE))
    splits = ["val"] * VALIDATED + ["train"] * (80 - VALIDATED)
    return views_of(images[first:], numeric[first:], splits[first:])


@pytest.mark.parametrize(("image_signal", "score_signal", "low", "high"), [(0, 2, 0, 0.25), (2, 0, 0.8, 1)])
@torch.no_grad()
def test_the_image_keeps_the_part_that_it_earns(image_signal, score_signal, low, high):
    torch.manual_seed(0)
    images = torch.rand(80, *SHAPE)
    network = Classifier(partial(GSCANet, in_channels=1, numeric_features=1), num_classes=2, numeric_features=1).eval()
    network.members[0].fused.classifier.weight[:, -1] = torch.tensor([-0.5, 0.5]) * score_signal
    numeric = (score_signal * (LABELS - 0.5) + torch.randn(80))[:, None]
    image = (image_signal * (LABELS - 0.5) + torch.randn(80))[:, None] * torch.tensor([-1, 1])
    weighed, _ = weigh_image(network, ScanScores(scans_with(numeric), (network(images, numeric) + image).double()))
    assert low <= 1 / weighed.members[0].temperature <= high
    before, after = (own(images, numeric) - own(images, 0 * numeric) for own in (network, weighed))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_in_any_order_a_step_changes_nothing_it_is_given_and_returns_its_classifiers_own_scores(order):
    torch.manual_seed(0)
    numeric = (2 * LABELS + torch.randn(80))[:, None]
    network = partial(VGG, spatial_dims=3, in_channels=3, num_classes=2, widths=[4])
    classifier = Classifier(network, num_classes=2, numeric_features=1, tissue=True, linear=SHAPE[1:]).eval()
    steps = [partial(blend_linear, trained=scans_with(numeric, VALIDATED), share=0.5), weigh_image, calibrate]
    start_numeric_weights(classifier.members[0], scans_with(numeric, VALIDATED))
    scores = score(classifier, scans_with(numeric))
    for step in (*(steps[number] for number in order), fit_reference_activation):
        weights, logits = copy.deepcopy(classifier.state_dict()), scores.logits
        fitted, new_scores = step(classifier, scores)
        torch.testing.assert_close((classifier.state_dict(), scores.logits), (weights, logits), rtol=0, atol=0)
        torch.testing.assert_close(new_scores.logits, score(fitted, scores.views).logits, rtol=1e-3, atol=1e-4)
        assert any(not torch.equal(weights[name], values) for name, values in fitted.state_dict().items())
        classifier, scores = fitted, new_scores


def test_temperature_finds_the_truth_and_is_stable_on_twenty_people():
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 2)
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert fit_temperature(3 * logits, labels, 4000) == pytest.approx(3, rel=0.1)
    few = [fit_temperature(a, b, 20) for a, b in zip(logits[:400].split(20), labels[:400].split(20), strict=True)]
    all_right = fit_temperature(logits[:20], logits[:20].argmax(1), 20)
    assert min(*few, all_right) > 0.3
    assert max(few) < 2.5
