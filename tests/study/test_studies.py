import json
import zipfile

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from monai.bundle import load
from sklearn.metrics import roc_auc_score

from adstage.cohort.cohort import find_scans
from adstage.model.inputs import PrepareScan
from adstage.model.store import open_model
from adstage.study.simulate import simulate_cohort
from support import SMALL, adstage, metrics, predictions, probabilities, python

X = [*SMALL["xfasnet"], "--epochs", 2]


@pytest.fixture(scope="module")
def study(cohort, tmp_path_factory):
    adstage("cv", "--data", cohort, "--folds", 2, "--repeats", 2, "--out", out := tmp_path_factory.mktemp("study"), *X)
    return out


def test_each_repeat_scores_everyone_once_out_of_fold(study):
    table, figures = predictions(study), metrics(study)
    assert table.groupby("repeat")["subject"].nunique().tolist() == [24, 24] == table.groupby("repeat").size().tolist()
    for (repeat, fold), held in table.groupby(["repeat", "fold"]):
        split = pd.read_csv(study / "folds" / f"r{repeat}-f{fold}" / "split.csv").groupby("split")["subject"].agg(set)
        assert split["test"] == set(held["subject"])
        assert not split["test"] & (split["train"] | split["val"])
    each = [
        roc_auc_score(t["label"].map(figures["classes"].index), t.filter(regex="^p_"), multi_class="ovr")
        for _, t in table.groupby("repeat")
    ]
    assert figures["auc"]["value"] == pytest.approx(np.mean(each))
    scores = figures["baselines"]["scores"]
    assert scores["difference"]["auc"]["value"] == pytest.approx(figures["auc"]["value"] - scores["auc"]["value"])
    assert {"roc.svg", "confusion.svg", "calibration.svg", "demographics_by_fold.csv"} <= {
        p.name for p in study.glob("*/*")
    }


def test_the_folds_form_an_ensemble_for_new_people_only(study, cohort, tmp_path, refused):
    assert open_model(study).members == 4
    assert "everyone" in refused("evaluate", "--data", cohort, "--run", study, "--out", tmp_path / "own")
    second = simulate_cohort(tmp_path / "second", people=6, seed=9, spacing=4)
    second.write_text(second.read_text().replace("\nsim-", "\nother-"))
    adstage("evaluate", "--data", second, "--run", study, "--out", tmp_path / "external", "--explain", 1)
    assert metrics(tmp_path / "external")["n"] == 6


def test_a_site_is_left_out_whole_and_shuffled_labels_are_declared(cohort, tmp_path):
    adstage("cv", "--data", cohort, "--by-site", "--shuffle-labels", "--out", tmp_path, *X, "--threads", 1)
    assert json.loads((tmp_path / "folds" / "r0-f0" / "config.json").read_text())["threads"] == 1
    table, truth = predictions(tmp_path), pd.read_csv(cohort).set_index("subject")
    assert table["fold"].tolist() == truth["site"].tolist()
    assert sorted(table["label"]) == sorted(truth["label"])
    assert table["label"].tolist() != truth["label"].tolist()
    assert "labels were shuffled" in (tmp_path / "report.html").read_text()


def test_an_ablation_runs_blocks_inputs_and_comparisons_on_one_split(cohort, tmp_path):
    adstage(
        "ablate",
        "--data",
        cohort,
        *SMALL["gscanet"],
        "--epochs",
        1,
        "--inputs",
        "t1,scores",
        "--compare",
        "vgg",
        "--out",
        tmp_path,
    )
    table = pd.read_csv(tmp_path / "tables" / "ablation.csv", thousands=",").set_index("Variant")
    sizes = table["Parameters"].dropna()
    assert list(sizes.index) == [
        "full",
        "neither block",
        "self-calibration only",
        "attention only",
        "t1 alone",
        "scores alone",
        "vgg",
    ]
    assert sizes.is_unique
    assert len({tuple(predictions(run).index) for run in (tmp_path / "variants").iterdir()}) == 1


@pytest.mark.parametrize("source", ["study", "gscanet_run"])
def test_an_exported_bundle_reproduces_its_run_elsewhere(cohort, tmp_path, request, source, capsys):
    run = request.getfixturevalue(source)
    adstage("export", "--run", run, "--out", tmp_path / "export")
    adstage("predict", cohort, "--run", run, "--explain", 0, "--out", tmp_path / "ours")
    with zipfile.ZipFile(tmp_path / "export" / "adstage_model.zip") as archive:
        archive.extractall(tmp_path / "elsewhere")
        content = b"".join(archive.read(name) for name in archive.namelist())
    assert b"sim-0" not in content
    assert str(tmp_path.parent).encode() not in content
    bundle, expected = tmp_path / "elsewhere" / "adstage_model", probabilities(tmp_path / "ours")

    without_install = "import sys, runpy; sys.meta_path[:] = [f for f in sys.meta_path if 'adstage' not in str(f)]; "
    script = without_install + "runpy.run_module('monai.bundle', run_name='__main__'); print(sys.modules['adstage'])"
    words = [
        "run",
        "inference",
        "--config_file",
        bundle / "configs" / "inference.json",
        "--data",
        cohort,
        "--explain",
        1,
    ]
    done = python("-c", script, *words, "--out", "theirs", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert str(bundle) in done.stdout
    np.testing.assert_allclose(probabilities(tmp_path / "theirs"), expected, atol=1e-4)

    item = PrepareScan(open_model(run).recipe)(find_scans(cohort).scans[0])
    inputs = {"image": np.array(item.image["views"], "f4"), "numeric": np.array([item.numeric] * item.views, "f4")}
    session = onnxruntime.InferenceSession(bundle / "models" / "model.onnx")
    from_onnx = torch.tensor(session.run(None, {i.name: inputs[i.name] for i in session.get_inputs()})[0])
    network = load("adstage_model", bundle_dir=bundle.parent, workflow_type="inference", device="cpu").eval()
    for logits in (from_onnx, network(*map(torch.tensor, inputs.values())).detach()):
        np.testing.assert_allclose(logits.mean(0).softmax(0), expected.iloc[0], atol=1e-4)
    metadata = json.loads((bundle / "configs" / "metadata.json").read_text())
    assert metadata["eval_metrics"]["auc"] == metrics(run)["auc"]["value"]
    adstage("evaluate", "--data", cohort, "--run", bundle, "--explain", 0, "--out", tmp_path / "scored")
    assert "overlap with these people was not checked" in capsys.readouterr().out


def test_the_demo_runs_both_networks_and_says_that_it_is_simulated(tmp_path):
    adstage("demo", "--out", tmp_path, "--people", 12, "--epochs", 1)
    pages = list(tmp_path.rglob("report.html"))
    assert len(pages) == 7
    assert all("Simulated data" in page.read_text() for page in pages)
