from functools import partial
from types import SimpleNamespace as Bag

import pytest
import torch

from adstage.networks import GSCANet
from adstage.networks.classifier import Classifier
from adstage.study.calibration import weigh_image


@pytest.mark.parametrize(("image_signal", "score_signal", "low", "high"), [(0, 2, 0, 0.25), (2, 0, 0.8, 1)])
@torch.no_grad()
def test_the_image_keeps_the_part_that_it_earns(image_signal, score_signal, low, high):
    torch.manual_seed(0)
    labels, views = torch.arange(80) % 2, torch.rand(80, 1, 8, 8, 8)
    network = Classifier(partial(GSCANet, in_channels=1, numeric_features=1), num_classes=2, numeric_features=1).eval()
    network.members[0].fused.classifier.weight[:, -1] = torch.tensor([-0.5, 0.5]) * score_signal
    numeric = (score_signal * (labels - 0.5) + torch.randn(80))[:, None]
    image = (image_signal * (labels - 0.5) + torch.randn(80))[:, None] * torch.tensor([-1, 1])
    items = [Bag(scan=Bag(subject=n, split="val" if n < 20 else "train")) for n in range(80)]
    dataset = Bag(recipe=Bag(numeric_names=["a"], channel_names=["T1w"]), labels=labels, numeric=numeric, items=items)

    def score_effect():
        return network(views, numeric) - network(views, 0 * numeric)

    before = score_effect()
    weigh_image(network, Bag(dataset=dataset, logits=(network(views, numeric) + image).double()), None)
    assert low <= 1 / network.members[0].temperature <= high
    torch.testing.assert_close(score_effect(), before, atol=1e-4, rtol=0)
