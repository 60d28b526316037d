"""MONAI's and torch's own parts, each put in by an overlay, and each seen to have its effect."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import monai
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient
from monai.networks.nets import resnet18
from sklearn.metrics import accuracy_score, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from adstage.model.store import open_model
from adstage.workflow.runner import configured, run
from support import ROOT, SMALL, adstage, metrics, probabilities, python, same_weights, tracked

SCORES = "$monai.handlers.from_engine(['pred', 'label'])"
LOSS = "$monai.handlers.from_engine(['loss'], first=True)"
FLIP = {"_target_": "RandFlipd", "keys": "image", "prob": 0.5, "spatial_axis": 1}
SOFTMAX = {"_target_": "Activationsd", "keys": "pred", "softmax": True}
QUICK = [*SMALL["xfasnet"], "--explain", 0, "--report", False]


def documented(heading):
    section = (ROOT / "docs" / "customising.md").read_text().partition(f"## {heading}\n")[2]
    return json.loads(re.search(r"```json(.*?)```", section, re.S)[1])


@dataclass
class Lab:
    cohort: Path
    plain: Path
    folder: Path

    def overlay(self, content):
        path = self.folder / f"overlay{len(list(self.folder.iterdir()))}.json"
        path.write_text(json.dumps(content))
        return path

    def train(self, content, *words):
        path = self.overlay(content)
        adstage("train", "--data", self.cohort, "--overlay", path, "--out", path.with_suffix(""), *QUICK, *words)
        return path.with_suffix("")

    def predicts_as_tested(self, trained, *words):
        out, tested = self.folder / "predicted", probabilities(trained)
        adstage("predict", self.cohort, "--run", trained, "--out", out, "--explain", 0, *words)
        return np.allclose(probabilities(out).loc[tested.index], tested, atol=1e-4)

    def differs(self, trained):
        return not np.allclose(probabilities(trained), probabilities(self.plain), atol=1e-4)


@pytest.fixture
def lab(cohort, xfasnet_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Lab(cohort, xfasnet_run, tmp_path)


def history(trained):
    return pd.read_csv(trained / "history.csv")


def network_of(trained):
    return open_model(trained).load().each_member()[0].network


def random_transforms(lab):
    first, again = (lab.train(documented("Augmentation")) for _ in range(2))
    assert not same_weights(first, lab.train({"augment": documented("Augmentation")["augment"]}))
    assert same_weights(first, again)
    assert lab.predicts_as_tested(first)


def whole_preprocessing(lab):
    transforms = [
        {"_target_": "EnsureTyped", "keys": "image"},
        *documented("Augmentation")["+train::random_transforms"],
    ]
    saver = {"_target_": "CheckpointSaver", "save_dir": "@output_dir", "save_dict": {"model": "@network"}}
    trained = lab.train(
        {
            "train::preprocessing": {"_target_": "Compose", "transforms": transforms},
            "validate::handlers": [saver | {"save_key_metric": True, "key_metric_filename": "best.pt"}],
        }
    )
    assert lab.differs(trained)
    assert torch.load(trained / "best.pt").keys() == network_of(trained).state_dict().keys()


def softmax_postprocessing(lab):
    names = "$lambda batch: [{'filename_or_obj': one['scan']} for one in batch]"
    handler = {"_target_": "ClassificationSaver", "output_dir": "saved", "batch_transform": names}
    handler["output_transform"] = "$monai.handlers.from_engine('pred')"
    assert not lab.differs(lab.train({"validate::postprocessing": SOFTMAX}))
    assert lab.predicts_as_tested(
        lab.plain, "--overlay", lab.overlay({"postprocessing": SOFTMAX, "handlers": [handler]})
    )
    saved, predicted = pd.read_csv("saved/predictions.csv", header=None, index_col=0), probabilities(Path("predicted"))
    np.testing.assert_allclose(saved.loc[predicted.index], predicted, atol=1e-5)


def deterministic_transforms(lab):
    trained = lab.train(documented("Deterministic transforms"))
    assert open_model(trained).recipe.input_shape == (1, 32, 32)
    assert lab.predicts_as_tested(trained)
    stored = json.loads((trained / "models" / "recipe.json").read_text())
    stored["recipe"]["transforms"].pop()
    (trained / "models" / "recipe.json").write_text(json.dumps(stored))
    assert not lab.predicts_as_tested(trained)


def stock_t1_steps(lab):
    scan, normalise = lab.cohort.parent / "t1" / "sim-001.nii.gz", {"keys": "image", "nonzero": True}
    steps = [{"_target_": "NormalizeIntensityd", **normalise}]
    adstage("preprocess", scan, "--space", "mni", "--overlay", lab.overlay({"+t1_steps": steps}), "--out", "aligned")
    voxels = nib.load("aligned/sim-001_mni.nii.gz").get_fdata()
    assert abs(voxels[voxels != 0].mean()) < 0.1 < -voxels.min()
    trained = lab.train({"+t1_steps": [{"_target_": "MedianSmoothd", "keys": "image", "radius": 1}, *steps]})
    assert lab.differs(trained)
    assert lab.predicts_as_tested(trained)


def transform_of_the_dataset(lab):
    assert lab.differs(lab.train({"train::dataset::transform": FLIP}))


def cache_dataset(lab):
    cached = {
        "_target_": "CacheDataset",
        "data": "@train::views",
        "transform": "@train::preprocessing",
        "progress": False,
    }
    flips = {"+train::random_transforms": [FLIP]}
    overlay = flips | {"train::dataset": cached, "validate::dataset::_target_": "CacheDataset"}
    assert same_weights(lab.train(overlay), lab.train(flips))
    with configured("train", {"data": lab.cohort, "layout::spacing": 8}, lab.overlay(overlay)) as workflow:
        loader = workflow.parser.get_parsed_content("train::trainer").data_loader
        assert loader.dataset.cache_num == len(loader.dataset) > 0


def data_loaders(lab):
    loader = {
        "_target_": "DataLoader",
        "dataset": "@train::dataset",
        "batch_size": 5,
        "shuffle": True,
        "num_workers": 1,
    }
    assert lab.differs(lab.train({"train::dataloader": loader}))
    assert tracked()[1][0].data.params["batch_size"] == "5"
    loader = {"_target_": "torch.utils.data.DataLoader", "dataset": "@dataset", "batch_size": 7, "shuffle": True}
    assert lab.predicts_as_tested(lab.plain, "--overlay", lab.overlay({"dataloader": loader}))


def decollate_or_not(lab):
    for value in (True, False):
        trained = lab.train(
            {
                "train::trainer::decollate": value,
                "validate::evaluator::decollate": value,
                "validate::postprocessing": None,
            }
        )
        assert not lab.differs(trained)
        pd.testing.assert_frame_equal(history(trained), history(lab.plain))


def monais_tracking(lab):
    options = {"data": str(lab.cohort), "out": "run", "epochs": 2, "layout": {"spacing": 8}, "explain": 0}
    monai.bundle.run(
        "training", config_file=str(ROOT / "configs" / "train.json"), logging_file=False, tracking="mlflow", **options
    )
    client = MlflowClient("sqlite:///run/mlruns.db")
    (logged,) = client.search_runs([client.get_experiment_by_name("monai_experiment").experiment_id])
    losses = [point.value for point in client.get_metric_history(logged.info.run_id, "train_loss")]
    assert np.mean(losses) == pytest.approx(history(Path("run"))["train_loss"].mean())
    assert logged.data.metrics["auc"] == pytest.approx(history(Path("run"))["val_auc"].iloc[-1])
    assert sum(count for name, count in logged.data.metrics.items() if "_as_" in name) == 3
    assert client.list_artifacts(logged.info.run_id) == []


def statistics_handlers(lab):
    overlay = documented("TensorBoard")
    overlay["+train::handlers"].append({"_target_": "StatsHandler", "name": "$'stats'", "output_transform": LOSS})
    overlay["log"] = "$logging.getLogger('stats').addHandler(logging.FileHandler('stats.txt'))"
    overlay |= {"+imports": ["$import logging"], "+initialize": ["@log"]}
    trained = lab.train(overlay)
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    losses = [event.value for event in events.Scalars("train_loss")]
    assert np.mean(losses) == pytest.approx(history(trained)["train_loss"].mean())
    assert [event.value for event in events.Scalars("auc")] == pytest.approx(history(trained)["val_auc"].tolist())
    assert f"{losses[-1]:.4f}" in Path("stats.txt").read_text()


def metrics_by_scan(lab):
    declared = {
        "area": {"_target_": "ROCAUC", "output_transform": SCORES},
        "right": {"_target_": "ignite.metrics.Accuracy", "output_transform": SCORES},
        "recall": {"_target_": "ConfusionMatrix", "metric_name": "sensitivity", "output_transform": SCORES},
    }
    one_hot = {"_target_": "AsDiscreted", "keys": "label", "to_onehot": 3}
    for overlay in (
        {"key_metric": declared},
        {"key_metric": {"area": declared["area"]}, "+postprocessing::transforms": [one_hot]},
    ):
        adstage(
            "evaluate",
            "--data",
            lab.cohort,
            "--run",
            lab.plain,
            "--overlay",
            lab.overlay(overlay),
            "--out",
            "scored",
            "--explain",
            0,
        )
        table = pd.read_csv("scored/predictions.csv")
        labels, found = table["label"].map(["CN", "MCI", "AD"].index), table.filter(regex="^p_").to_numpy()
        right = accuracy_score(labels, found.argmax(1))
        expected = {"area": roc_auc_score(labels, found, multi_class="ovr"), "right": right, "recall": right}
        for name in overlay["key_metric"]:
            assert metrics(Path("scored"))["evaluator"][name] == pytest.approx(expected[name])
    rows = history(lab.train({"validate::key_metric": declared, "train::key_metric": declared}))
    np.testing.assert_allclose(rows[["val_area", "val_right"]], rows[["val_auc", "val_accuracy"]])
    assert rows[["train_area", "train_right"]].stack().between(0.01, 1).all()


def key_metric_chooses_the_weights(lab):
    first_is_best = {"_target_": "ignite.metrics.MetricsLambda", "f": "$iter([3, 1, 2]).__next__"}
    saver = {
        "_target_": "CheckpointSaver",
        "save_dir": "@output_dir",
        "save_dict": {"model": "@network"},
        "save_interval": 1,
    }
    trained = lab.train({"validate::key_metric": {"mine": first_is_best}, "+train::handlers": [saver]})
    torch.testing.assert_close(network_of(trained).state_dict(), torch.load(trained / "model_epoch=1.pt"))


def zoo_network(lab):
    overlay = {
        "network_def": {
            "_target_": "DenseNet",
            "spatial_dims": 2,
            "in_channels": 1,
            "out_channels": 3,
            "block_config": [2, 2],
        },
        "imports": ["$import glob"],
        "initialize": ["$monai.utils.set_determinism(seed=None)"],
        "network": "$@network_def.to(@device)",
        "optimizer": {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": "@learning_rate"},
    }
    trained = lab.train(overlay)
    assert isinstance(network_of(trained), monai.networks.nets.DenseNet)
    assert lab.predicts_as_tested(trained)


def pretrained_weights(lab):
    source = resnet18(spatial_dims=2, n_input_channels=3, num_classes=10)
    torch.save({"state_dict": {f"module.{k}": v for k, v in source.state_dict().items()}}, "pretrained.pt")
    trained = lab.train(
        documented("A network with pretrained weights"), "--learning_rate", 0, "--epochs", 1, "--layout::spacing", 8
    )
    assert torch.equal(network_of(trained).layer4[1].conv2.weight, source.layer4[1].conv2.weight)
    assert network_of(trained).fc.out_features == 3


def loss_and_optimiser(lab):
    trained = lab.train(documented("A loss and an optimiser"))
    np.testing.assert_allclose(history(trained)["learning_rate"], [0.015, 0.005, 0], atol=1e-9)
    recorded = tracked()[1][0].data.params
    assert (recorded["loss"], recorded["smoothing"]) == ("FocalLoss(use_softmax=True, gamma=2)", "0.0")
    assert (recorded["optimizer"], recorded["learning_rate"]) == ("SGD(lr=0.02, momentum=0.9)", "0.02")
    assert json.loads((trained / "config.json").read_text())["loss"]["_target_"] == "FocalLoss"
    other = documented("A loss and an optimiser") | {"loss::gamma": 1, "loss::to_onehot_y": True}
    assert not same_weights(lab.train(other), trained)
    assert lab.differs(lab.train({"loss": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True}}))


def the_optimisers_own_rate(lab):
    frozen = {"optimizer": {"_target_": "torch.optim.Adagrad", "params": "$@classifier.parameters()", "lr": 0.0}}
    assert (history(lab.train(frozen))["learning_rate"] == 0).all()
    for constant in ({"lr_scheduler": None}, {"train::handlers": []}):
        assert (history(lab.train(constant, "--learning_rate", 0.003))["learning_rate"] == 0.003).all()


def schedule_on_a_plateau(lab):
    plateau = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "optimizer": "@optimizer"}
    rows = history(lab.train({"lr_scheduler": plateau | {"patience": 0, "threshold": 0.9, "factor": 0.5}}))
    assert rows["learning_rate"].tolist() == [0.005, 0.0025, 0.00125]


def random_crops_beside_the_linear_model(lab):
    crops = {"_target_": "RandSpatialCropSamplesd", "keys": "image", "roi_size": 32, "num_samples": 2}
    assert lab.predicts_as_tested(lab.train({"+train::random_transforms": [crops]}, "--linear", 0.5))


def the_zoos_own_handlers(lab):
    handlers = [
        {"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler", "print_lr": False},
        {"_target_": "ValidationHandler", "validator": "@validate::evaluator", "epoch_level": True, "interval": 1},
    ]
    assert not lab.differs(lab.train({"train::handlers": handlers}))


def a_loss_as_key_metric(lab):
    loss = {"_target_": "ignite.metrics.Loss", "loss_fn": "$torch.nn.CrossEntropyLoss()", "output_transform": SCORES}
    saver = {"_target_": "CheckpointSaver", "save_dir": "@output_dir", "save_dict": {"model": "@network"}}
    overlay = {"validate::key_metric": {"mine": loss}, "+train::handlers": [saver | {"save_interval": 1}]}
    trained = lab.train(overlay | {"+validate::additional_metrics": {"accuracy": loss}})
    rows = history(trained).set_index("epoch")
    np.testing.assert_allclose(rows[["val_mine", "val_accuracy_declared"]], rows[["val_loss"] * 2], rtol=1e-5)
    kept = torch.load(trained / f"model_epoch={rows['val_mine'].idxmin()}.pt")
    torch.testing.assert_close(network_of(trained).state_dict(), kept)


def early_stopping(lab):
    trained = lab.train(documented("Early stopping and another key metric"), "--epochs", 30)
    accuracy = history(trained)["val_accuracy"]
    assert len(accuracy) == accuracy.idxmax() + 1 + 3 < 30
    assert lab.predicts_as_tested(trained)


def checkpoint_loader(lab):
    torch.save(network_of(lab.plain).state_dict(), "alone.pt")
    for path in ("alone.pt", str(lab.plain / "models" / "model.pt")):
        loader = {"_target_": "CheckpointLoader", "load_path": path, "load_dict": {"model": "@network"}}
        trained = lab.train({"+train::handlers": [loader]}, "--learning_rate", 0, "--epochs", 1)
        torch.testing.assert_close(*(dict(network_of(own).named_parameters()) for own in (trained, lab.plain)))


def images_and_frames(lab):
    frame = pd.read_csv(lab.cohort).drop(columns="timeseries")
    frame["image"] = [lab.cohort.parent / path for path in frame["image"]]
    result = run("train", data=frame, out="run", epochs=3, layout={"spacing": 4, "slice_range": [-32, 0]}, explain=0)
    assert result.metrics == metrics(lab.plain)
    name, image = (
        probabilities(lab.plain).index[0],
        nib.load(lab.cohort.parent / "t1" / f"{probabilities(lab.plain).index[0]}.nii.gz"),
    )
    table = run(
        "inference", data=nib.Nifti1Image(image.get_fdata(), image.affine), run_dir="run", space="mni", out="out"
    )
    np.testing.assert_allclose(table.filter(regex="^p_").iloc[0], probabilities(lab.plain).loc[name], atol=1e-4)


def mlflow_under_predict(lab):
    handler = {
        "_target_": "MLFlowHandler",
        "tracking_uri": "sqlite:///own.db",
        "iteration_log": False,
        "close_on_complete": True,
    }
    words = ["--run", lab.plain, "--out", "out", "--explain", 0, "--overlay", lab.overlay({"+handlers": [handler]})]
    done = python("-m", "adstage", "predict", lab.cohort, *words)
    assert done.returncode == 0, done.stderr
    client = MlflowClient(f"sqlite:///{lab.folder / 'own.db'}")
    (logged,) = client.search_runs([client.get_experiment_by_name("monai_experiment").experiment_id])
    assert logged.info.status == "FINISHED"


CASES = [
    random_transforms,
    whole_preprocessing,
    softmax_postprocessing,
    deterministic_transforms,
    stock_t1_steps,
    transform_of_the_dataset,
    cache_dataset,
    data_loaders,
    decollate_or_not,
    monais_tracking,
    statistics_handlers,
    metrics_by_scan,
    key_metric_chooses_the_weights,
    zoo_network,
    pretrained_weights,
    loss_and_optimiser,
    the_optimisers_own_rate,
    schedule_on_a_plateau,
    random_crops_beside_the_linear_model,
    the_zoos_own_handlers,
    a_loss_as_key_metric,
    early_stopping,
    checkpoint_loader,
    images_and_frames,
    mlflow_under_predict,
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_stock_part_has_its_effect(lab, case):
    case(lab)
