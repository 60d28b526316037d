import copy
import json

import pytest
import torch
from monai.bundle import ConfigParser

from adstage.explain.gradcam import explain
from adstage.features.layout import Layout
from adstage.model.recipe import Recipe
from adstage.model.store import Model
from adstage.networks import GSCANet, XFASNet
from adstage.networks.blocks2d import RepVGGBlock
from adstage.networks.blocks3d import GridPool
from adstage.networks.loss import BalancedLoss
from adstage.networks.precision import MixedPrecisionInferer, on_device
from adstage.networks.xfasnet import VARIANTS, fold_repvgg
from adstage.workflow.config import RunningConfig
from support import ROOT

NETWORKS = [
    *((XFASNet, {"variant": variant}, (1, 37, 50)) for variant in VARIANTS),
    (XFASNet, {}, (1, 168, 168)),
    (GSCANet, {}, (10, 40, 10, 40)),
    (GSCANet, {"self_calibration": False}, (10, 20, 24, 20)),
    (GSCANet, {"attention": False, "numeric_features": 3}, (10, 9, 1, 9)),
]


@pytest.mark.parametrize(("network", "options", "shape"), NETWORKS)
def test_every_weight_trains_at_batch_size_one(network, options, shape):
    model = network(num_classes=3, **options)
    logits = model(torch.rand(1, *shape))
    logits[0, 0].backward()
    assert logits.shape == (1, 3)
    assert all(weights.grad is not None and weights.grad.isfinite().all() for weights in model.parameters())


@pytest.mark.parametrize("overlay", ["resnet", "densenet", "senet", "efficientnet", "vit", "vgg"])
@pytest.mark.parametrize("shape", [[40, 40], [24, 10, 24]])
def test_comparison_networks_classify_and_explain(overlay, shape):
    config = json.loads((ROOT / "configs" / f"{overlay}.json").read_text())
    recipe = Recipe(
        "whole", ["a", "b"], ["t1", "scores"], Layout(shape), [], scores=["mmse"], min_side=config.get("min_side", 0)
    )
    parser = ConfigParser(config | {"recipe": recipe})
    network = parser.get_parsed_content("network_def")
    classifier = Model(recipe, RunningConfig("train", parser).blueprint(network, "network_def")).build(network)
    views = torch.rand(2, 1, *shape)
    assert classifier(views).shape == (2, 2)
    assert explain(classifier, views, torch.ones(1), 1).maps.shape == (2, *shape)


def test_folding_keeps_the_output():
    torch.manual_seed(0)
    network, image = XFASNet(), torch.rand(4, 1, 64, 64)
    for _ in range(3):
        network(image)
    folded = fold_repvgg(copy.deepcopy(network))
    assert not any(isinstance(module, RepVGGBlock) for module in folded.modules())
    torch.testing.assert_close(folded(image), network.eval()(image), atol=1e-5, rtol=1e-4)


def test_gscanet_has_sixteen_blocks():
    assert sum(type(module).__name__ == "Bottleneck" for module in GSCANet().modules()) == 16


@pytest.mark.parametrize(("shape", "stride"), [((2, 1, 2), 1), ((3, 1, 3), 2), ((4, 4, 4), 2), ((5, 4, 6), 1)])
def test_bfloat16_gradients_are_right_on_tiny_maps(shape, stride):
    torch.manual_seed(0)
    exact, image = torch.nn.Conv3d(32, 32, 3, stride, 1, groups=2), torch.randn(16, 32, *shape)
    mixed = on_device(copy.deepcopy(exact), "cpu")
    exact(image).square().sum().backward()
    MixedPrecisionInferer(bfloat16=True)(image, mixed).square().sum().backward()
    assert (mixed.weight.grad - exact.weight.grad).norm() < 0.02 * exact.weight.grad.norm()


def test_the_loss_is_least_for_even_logits_when_the_input_says_nothing():
    logits = torch.zeros(1, 3, requires_grad=True)
    targets = torch.eye(3).repeat_interleave(torch.tensor([90, 7, 3]), 0)
    BalancedLoss([90, 7, 3], smoothing=0.1)(logits.expand(100, -1), targets).backward()
    assert logits.grad.abs().max() < 1e-6


def test_grid_pooling_equals_torchs_adaptive_pooling():
    maps = torch.rand(2, 3, 7, 1, 6, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(GridPool([2, 2, 4])(maps), torch.nn.functional.adaptive_avg_pool3d(maps, [2, 2, 4]))
