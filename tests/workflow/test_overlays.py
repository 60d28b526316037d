"""Overlays that would have no effect or a wrong one, and the record of those that ran."""

import json
from pathlib import Path

import monai
import pytest
import torch

from adstage.handlers.checkpoints import Checkpoints
from adstage.model.store import open_model
from support import ROOT, SMALL, adstage, edited, same_weights, tracked

QUICK = [*SMALL["xfasnet"], "--explain", 0, "--report", False]
NORMALISE = {"_target_": "NormalizeIntensityd", "keys": "image"}
FLIP = {"_target_": "RandFlipd", "keys": "image"}
SGD = {"_target_": "torch.optim.SGD", "params": "$@classifier.parameters()", "lr": 0.1}
VGG = {"_target_": "adstage.networks.VGG", "spatial_dims": 2, "in_channels": 3, "num_classes": 3}
SAVER = {"_target_": "CheckpointSaver", "save_dict": {"model": "@network"}}
DETERMINISTIC = "train::deterministic_transforms"


def written(folder, overlay):
    (folder / "mine.json").write_text(json.dumps(overlay))
    return folder / "mine.json"


@pytest.mark.filterwarnings("ignore:Can't merge entry")
@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ({"+train::random_transform": [FLIP]}, "Did you mean --train::random_transforms?"),
        ({"random_transforms": [FLIP]}, "Did you mean --train::random_transforms?"),
        ({"loss_function": {"_target_": "FocalLoss"}}, "nothing in train.json uses that id"),
        ({"train": {"random_transforms": [FLIP]}}, "replaces all of it"),
        ({"train::random_transforms": [FLIP], "train::preprocessing": FLIP}, "random_transforms would have no effect"),
        ({"optimizer": SGD, "learning_rate": 0.5}, "learning_rate would have no effect"),
        ({"network_def": VGG, "network_options::width": 4}, "network_options::width would have no effect"),
        ({"recipes::whole::xfasnet::epohcs": 3}, "no option --recipes::whole::xfasnet::epohcs"),
        ({"recipes::whole::xfasnet::linear": 2}, "less than or equal to 1"),
        ({"augment": {"afine": 0.1}}, "no option --augment::afine"),
        ({"tissue": "false"}, "must be True or False"),
        ({"epochs": None}, "--epochs is null"),
        ({DETERMINISTIC: [FLIP]}, "which is random"),
        ({DETERMINISTIC: [{"_target_": "Lambdad", "keys": "image", "func": "$lambda x: x"}]}, "cannot store"),
        ({DETERMINISTIC: [NORMALISE | {"keys": "img"}]}, "cannot transform a sample"),
        ({DETERMINISTIC: [{"_target_": "ShiftIntensityd", "keys": "label", "offset": 1}]}, "only the image"),
        ({"train::preprocessing": {"_target_": "Compose", "transforms": [NORMALISE, FLIP]}}, "other images than"),
        ({"train::preprocessing": {"_target_": "Compose", "transforms": [FLIP, NORMALISE]}}, "other images than"),
        ({"train::dataloader::batch_size": 4, "batch_size": 8}, "batch_size would have no effect"),
        ({"+train::handlers": [{"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler"}]}, "already steps"),
        ({"validate::handlers": [{"_target_": "EarlyStopHandler", "trainer": "@train::trainer"}]}, "without that"),
        ({"validate::handlers": [SAVER | {"save_dir": "$@output_dir + '/models'"}]}, "another save_dir"),
        ({"loss": "$torch.nn.CrossEntropyLoss("}, "expression in the config is wrong"),
        ({"network": VGG, "optimizer::params": "$@network_def.parameters()"}, "none of the classifier's weights"),
        ({"validate::preprocessing": NORMALISE}, "other images than"),
        ({DETERMINISTIC: [NORMALISE], "train::preprocessing": FLIP}, "other images than"),
        ({"train::random_transforms": [FLIP | {"probability": 1}]}, "RandFlipd cannot be built"),
        ({"loss": {"_target_": "FocusLoss"}}, "FocusLoss"),
        ({"network_def": VGG | {"num_classes": 1000}}, "into 3 logits"),
        ({"network_def": VGG | {"in_channels": 5}}, "must turn 3 channels"),
        ({"network_def": "$torch.nn.Flatten()"}, "Declare it with _target_"),
        (
            {"network_def": VGG, "network": "$@network_def.append(torch.nn.Linear(3, 3))"},
            "changed after network_def built it",
        ),
        ({"network_def": VGG | {"num_classes": "$len(@recipe.clases)"}}, "expression in the config is wrong"),
        ({"loss": {"_target_": "torch.nn.NLLLoss"}}, "Check the changes to loss"),
        ({"validate::dataloader::batch_size": 4, "validate::dataloader::drop_last": True}, "left out some views"),
        (
            {"train::dataloader::batch_size": 999, "train::dataloader::drop_last": True, "lr_scheduler": None},
            "no batch",
        ),
    ],
)
def test_an_overlay_that_cannot_work_is_one_line(cohort, tmp_path, refused, overlay, message):
    words = [word for word in QUICK if "epochs" not in overlay or word not in ("--epochs", 3)]
    assert message in refused(
        "train", "--data", cohort, "--out", tmp_path / "run", "--overlay", written(tmp_path, overlay), *words
    )
    assert not (tmp_path / "run" / "models").exists()


def test_a_fixed_transform_among_the_random_ones_is_pointed_out(cohort, tmp_path, capsys):
    overlay = written(tmp_path, {"train::random_transforms": [FLIP, NORMALISE]})
    adstage("train", "--data", cohort, "--out", tmp_path / "run", "--overlay", overlay, *QUICK, "--epochs", 1)
    assert "NormalizeIntensityd changes every training view" in capsys.readouterr().out


def test_weights_of_another_network_are_refused(cohort, tmp_path, refused):
    torch.save(torch.nn.Linear(2, 2).state_dict(), path := tmp_path / "other.pt")
    assert "another network" in refused("train", "--data", cohort, "--out", tmp_path / "a", "--init_from", path, *QUICK)


def test_monais_own_workflow_refuses_an_unused_id_too(cohort, tmp_path):
    files = [str(ROOT / "configs" / "train.json"), str(written(tmp_path, {"train::augmentation": [FLIP]}))]
    with pytest.raises(RuntimeError) as raised:
        monai.bundle.run(config_file=files, logging_file=False, data=str(cohort), out=str(tmp_path / "run"))
    assert "train::augmentation" in str(raised.value.__cause__)


def test_a_saved_config_repeats_its_run_and_mlflow_gets_it_without_paths(cohort, xfasnet_run, tmp_path):
    (folder := tmp_path / "Jane Doe #1 @home").mkdir()
    names = {"CN": "$1/0", "MCI": "%half", "AD": "@run"}
    table = edited(cohort, folder, lambda table: table.assign(label=table["label"].map(names)))
    loader = {"_target_": "CheckpointLoader", "load_path": str(xfasnet_run / "models" / "model.pt")}
    overlay = {"+train::handlers": [loader | {"load_dict": {"model": "@classifier"}}], DETERMINISTIC: [NORMALISE]}
    overlay |= {"others": ["sim-099"], "cohort::data": "$@data if @others else None"}
    words = ["--overlay", written(folder, overlay), "--classes", ",".join(names.values()), *QUICK]
    adstage("train", "--data", table, "--out", folder / "run", *words)
    saved = json.loads((folder / "run" / "config.json").read_text())
    assert (saved["epochs"], saved["batch_size"], saved["learning_rate"]) == (3, 32, 0.005)

    client, (latest, *_) = tracked()
    sent = Path(client.download_artifacts(latest.info.run_id, "config.json", str(tmp_path))).read_text()
    assert json.loads(sent)["train"]["deterministic_transforms"] == [NORMALISE]
    assert not any(text in sent + str(latest.data) for text in ("Jane", "sim-0", str(tmp_path.parent), "edited.csv"))

    monai.bundle.run(config_file=str(folder / "run" / "config.json"), logging_file=False, out=str(tmp_path / "again"))
    assert same_weights(folder / "run", tmp_path / "again")
    assert open_model(tmp_path / "again").recipe.classes == list(names.values())


def test_a_run_with_stock_parts_resumes_to_the_same_weights(cohort, xfasnet_run, tmp_path, refused, monkeypatch):
    loader = {"_target_": "CheckpointLoader", "load_path": str(xfasnet_run / "models" / "model.pt")}
    overlay = {"+train::handlers": [loader | {"load_dict": {"model": "@network"}}], "train::random_transforms": [FLIP]}
    command = ["train", "--data", cohort, "--overlay", written(tmp_path, overlay), *QUICK, "--out"]
    adstage(*command, tmp_path / "whole")
    save = Checkpoints._save

    def stop(self, engine):
        save(self, engine)
        raise OSError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "_save", stop)
        refused(*command, tmp_path / "resumed")
    assert "other data or options" in refused(*command, tmp_path / "resumed", "--train::random_transforms::0::prob", 1)
    adstage(*command, tmp_path / "resumed")
    assert same_weights(tmp_path / "whole", tmp_path / "resumed")


def test_fine_tuning_keeps_a_models_transforms(cohort, tmp_path, refused):
    command = ["train", "--data", cohort, *QUICK, "--epochs", 1]
    half = edited(cohort, tmp_path, lambda table: table[:12])
    adstage(
        *command,
        "--data",
        half,
        "--out",
        tmp_path / "first",
        "--overlay",
        written(tmp_path, {DETERMINISTIC: [NORMALISE]}),
    )
    command += ["--init_from", tmp_path / "first" / "models" / "model.pt", "--out", tmp_path / "second"]
    other = written(tmp_path, {DETERMINISTIC: [NORMALISE | {"nonzero": True}]})
    assert DETERMINISTIC in refused(*command, "--overlay", other)
    adstage(*command)
    assert open_model(tmp_path / "second").recipe.transforms == open_model(tmp_path / "first").recipe.transforms != []
