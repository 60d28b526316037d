import json
import shutil
import sys
import types

import pytest
import torch

from adstage.blueprint import Blueprint
from adstage.model.store import open_model
from adstage.model.trust import doubt_about_network
from support import SMALL, adstage, probabilities

OWN_NETWORK = """
from torch import nn

def tiny(channels, classes, **_):
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, classes))
"""


def rewritten(run, folder, change):
    path = shutil.copytree(run / "models", folder / "models") / "recipe.json"
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | change(content)))
    return folder


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("subprocess.run", "args"),
        ("monai.utils.misc.run_cmd", "cmd_list"),
        ("monai.utils.run_cmd", "cmd_list"),
        ("adstage.preprocess.dicom.subprocess.run", "args"),
        ("monai.networks.nets.resnet.logging.os.sys.modules", "args"),
        ("monai.networks.nets.flexible_unet.locate", "path"),
        ("monai.networks.nets.hovernet.download_url", "url"),
        ("adstage.networks.xfasnet.torch.load", "f"),
        ("adstage.networks.xfasnet.nn.Identity", "args"),
        ("timm.create_model.__globals__", "args"),
    ],
)
def test_a_model_that_names_anything_but_a_network_is_refused_unrun(
    cohort, xfasnet_run, tmp_path, refused, target, name
):
    proof = tmp_path / "ran"
    run = rewritten(xfasnet_run, tmp_path, lambda _: {"target": target, "arguments": {name: ["touch", str(proof)]}})
    assert "not a network" in refused("predict", cohort, "--run", run, "--out", tmp_path / "out")
    assert not proof.exists()


def test_every_command_that_opens_a_model_asks_for_trust(cohort, xfasnet_run, tmp_path, refused, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    run, out = rewritten(xfasnet_run, tmp_path, lambda _: {"target": "planted.Net"}), tmp_path / "out"
    for words in (
        ["evaluate", "--data", cohort, "--run", run, "--out", out],
        ["train", "--data", cohort, "--init_from", run, "--out", out],
        ["export", "--run", run, "--out", out],
        ["label", "--studies", tmp_path, "--run", run],
        ["predict", cohort, "--run", run, "--out", out, "--trust", "another.Net"],
    ):
        assert "--trust" in refused(*words)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        ("monai.networks.nets.HoVerNet", {"pretrained_url": "weights"}),
        ("monai.networks.nets.ViT", {"act": "$print(1)"}),
        ("monai.networks.nets.ViT", {"norm": ["batch", {"_target_": "print"}]}),
        ("timm.create_model", {"model_name": "hf-hub:someone/model"}),
        ("timm.create_model", {"model_name": "resnet18", "checkpoint_path": "model.pt"}),
        ("timm.create_model", {"model_name": "resnet18", "pretrained_cfg": {"tag": "a"}}),
    ],
)
def test_an_argument_that_reaches_outside_needs_trust(target, arguments):
    assert "could reach" in doubt_about_network(Blueprint(target, arguments))


@pytest.mark.parametrize(
    ("place", "stored"),
    [
        ("t1_steps", {"step": "np.save"}),
        ("t1_steps", {"target": "os.system", "arguments": {}}),
        ("transforms", {"target": "monai.transforms.io.dictionary.SaveImaged", "arguments": {"keys": "image"}}),
        ("transforms", {"target": "monai.transforms.utility.dictionary.TorchIOd", "arguments": {"name": "Lambda"}}),
        ("transforms", {"target": "monai.transforms.utility.array.torch.load", "arguments": {}}),
        ("transforms", {"target": "monai.transforms.spatial.dictionary.Flipd", "arguments": {"keys": "$print(1)"}}),
    ],
)
def test_a_transform_that_could_do_more_than_compute_needs_trust(cohort, xfasnet_run, tmp_path, refused, place, stored):
    run = rewritten(xfasnet_run, tmp_path, lambda old: {"recipe": old["recipe"] | {place: [stored]}})
    assert "--trust" in refused("predict", cohort, "--run", run, "--out", tmp_path / "out")


def test_a_stored_network_downloads_no_pretrained_weights(xfasnet_run, tmp_path):
    stored = {"target": "monai.networks.nets.EfficientNetBN", "arguments": {"model_name": "efficientnet-b0"}}
    assert open_model(rewritten(xfasnet_run, tmp_path, lambda _: stored)).network.arguments["pretrained"] is False


def test_a_timm_network_opens_without_trust(xfasnet_run, tmp_path, monkeypatch):
    """timm needs torchvision, so a stand-in with its names takes its place."""

    def create_model(model_name, pretrained=False, **_):
        assert not pretrained
        return torch.nn.Identity()

    create_model.__module__ = "timm.models._factory"
    timm, models, factory = map(types.ModuleType, ("timm", "timm.models", "timm.models._factory"))
    timm.models, models._factory, factory.create_model = models, factory, create_model
    for module in (timm, models, factory):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    declared = Blueprint.of(create_model, {"model_name": "resnest14d.gluon_in1k", "pretrained": True})
    run = rewritten(xfasnet_run, tmp_path, lambda _: {"target": declared.target, "arguments": declared.arguments})
    assert isinstance(open_model(run).build().each_member()[0].network, torch.nn.Identity)


def test_a_users_own_network_trains_freely_and_opens_with_trust(cohort, tmp_path, refused, monkeypatch):
    (tmp_path / "mylab.py").write_text(OWN_NETWORK)
    monkeypatch.syspath_prepend(tmp_path)
    network = {"_target_": "mylab.tiny", "_mode_": "callable", "channels": 3, "classes": 3}
    (tmp_path / "own.json").write_text(json.dumps({"network": network}))
    study, out = tmp_path / "study", tmp_path / "out"
    adstage("cv", "--data", cohort, "--folds", 2, "--overlay", tmp_path / "own.json", *SMALL["xfasnet"], "--out", study)
    command = ["predict", cohort, "--run", study, "--explain", 0, "--out", out]
    assert "'mylab.tiny'" in refused(*command)
    adstage(*command, "--trust", "mylab.tiny")
    assert probabilities(out).notna().all(axis=None)
    adstage("export", "--run", study, "--trust", "mylab.tiny", "--no-onnx", "--out", tmp_path / "exported")
    assert "--trust" in refused(*command, "--run", tmp_path / "exported" / "adstage_model")
