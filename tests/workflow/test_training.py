import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from adstage.model.store import open_model
from support import SMALL, adstage, edited, metrics, predictions, probabilities, same_weights, save, tracked

X, G = SMALL["xfasnet"], SMALL["gscanet"]


def test_a_run_holds_its_test_people_and_figures_that_follow_from_them(xfasnet_run):
    table, figures, split = predictions(xfasnet_run), metrics(xfasnet_run), pd.read_csv(xfasnet_run / "split.csv")
    assert sorted(table["subject"]) == sorted(split.query("split == 'test'")["subject"])
    assert (figures["classes"], figures["unit"], figures["n"], figures["simulated"]) == (
        ["CN", "MCI", "AD"],
        "person",
        6,
        True,
    )
    labels = table["label"].map(figures["classes"].index)
    assert figures["auc"]["value"] == pytest.approx(
        roc_auc_score(labels, probabilities(xfasnet_run), multi_class="ovr")
    )
    assert {"majority", "age_sex", "scores", "svm_voxels"} <= figures["baselines"].keys()
    assert "Simulated data" in (xfasnet_run / "report.html").read_text()
    assert not (xfasnet_run / "checkpoint.pt").exists()


def test_mlflow_gets_the_run_and_nothing_about_a_person(cohort, tmp_path):
    adstage("train", "--data", cohort, "--out", tmp_path, *X, "--seed", 41, "--explain", 1)
    client, (latest, *_) = tracked()
    assert (latest.info.status, latest.data.params["seed"]) == ("FINISHED", "41")
    assert {"data_hash", "learning_rate", "version.torch"} <= latest.data.params.keys()
    assert len(client.get_metric_history(latest.info.run_id, "val_loss")) == 3
    client.download_artifacts(latest.info.run_id, "", (copy := tmp_path / "copy").mkdir() or str(copy))
    assert (copy / "models" / "model.pt").exists()
    assert (copy / "figures" / "roc.svg").exists()
    sent = str(latest.data).encode() + b"".join(path.read_bytes() for path in copy.rglob("*.*"))
    assert b"sim-0" not in sent
    assert str(tmp_path.parent).encode() not in sent


def test_a_nan_loss_stops_the_run_and_mlflow_says_failed(cohort, tmp_path, refused):
    assert "NaN" in refused("train", "--data", cohort, "--out", tmp_path, *X, "--learning_rate", 1e30)
    assert tracked()[1][0].info.status == "FAILED"
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--epohcs", 1], "Did you mean --epochs?"),
        (["--epochs", 0], "whole number"),
        (["--network_options::widht", 4], "widht"),
        (["--network_options::variant", "best"], "choose one of"),
        (["--layout::planes", "axial"], "planes"),
        (["--classes", "CN,AD"], "the cohort's classes are"),
        (["--inputs", "t1,fc"], "X-FASNet reads only t1"),
        (["--split", "slice"], "2D pictures"),
        (["--overlay", "nothing"], "no overlay"),
    ],
)
def test_a_bad_option_ends_in_one_line_and_writes_nothing(cohort, tmp_path, refused, words, message):
    assert message in refused("train", "--data", cohort, "--out", tmp_path / "run", *X, *words)
    assert not (tmp_path / "run").exists()


def test_bad_inputs_end_in_one_line(cohort, xfasnet_run, tmp_path, refused):
    one_class = edited(cohort, tmp_path, lambda table: table.query("label == 'AD'"))
    assert "only the class 'AD'" in refused("train", "--data", one_class, "--out", tmp_path / "a")
    (tmp_path / "empty").mkdir()
    assert "holds no scans" in refused("predict", tmp_path / "empty", "--run", xfasnet_run, "--out", tmp_path / "a")
    assert "never overwritten" in refused("train", "--data", cohort, "--out", xfasnet_run)
    assert "output of adstage train" in refused("predict", cohort, "--run", xfasnet_run, "--out", xfasnet_run)
    other = shutil.copytree(xfasnet_run, tmp_path / "other")
    torch.save({"weight": torch.zeros(3)}, other / "models" / "model.pt")
    assert "another shape" in refused("predict", cohort, "--run", other, "--out", tmp_path / "a")


def test_evaluate_leaves_out_trained_people_even_under_new_names(cohort, xfasnet_run, tmp_path, refused, capsys):
    renamed = edited(cohort, tmp_path, lambda table: table.assign(subject="new-" + table["subject"]))
    adstage("evaluate", "--data", renamed, "--run", xfasnet_run, "--out", tmp_path / "out", "--explain", 0)
    assert "only the 6 test scans" in capsys.readouterr().out
    np.testing.assert_allclose(probabilities(tmp_path / "out"), probabilities(xfasnet_run), atol=1e-5)
    trained = edited(xfasnet_run / "split.csv", tmp_path, lambda table: table.query("split != 'test'"))
    assert "everyone in this cohort" in refused(
        "evaluate", "--data", trained, "--run", xfasnet_run, "--out", tmp_path / "b"
    )


def test_test_people_have_no_effect_on_the_model(cohort, gscanet_run, tmp_path):
    def spoil(table):
        tested = table["split"] == "test"
        return table.assign(mmse=table["mmse"].mask(tested, 3), label=table["label"].mask(tested, "AD"))

    changed = edited(gscanet_run / "split.csv", tmp_path, spoil)
    adstage(
        "train", "--data", changed, "--out", tmp_path / "run", *G, "--inputs", "t1,texture,fc,scores", "--explain", 0
    )
    first, second = (open_model(run).load().state_dict() for run in (gscanet_run, tmp_path / "run"))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_a_rescan_under_another_name_is_caught(shared, tmp_path, refused):
    slabs = shared / "oasis1" / "slabs"
    rescan = sorted(slabs.glob("*_MR2.nii.gz"))[0]
    rows = {
        "subject": ["first", "again"],
        "image": [str(rescan).replace("MR2", "MR1"), rescan],
        "split": ["train", "test"],
    }
    extra = pd.DataFrame(rows | {"label": "control", "space": "mni"})
    table = edited(shared / "oasis1" / "cohort.csv", tmp_path, lambda table: pd.concat([table, extra]))
    assert "across the split: again (test) and first (train)." in refused(
        "train", "--data", table, "--out", tmp_path / "run"
    )


def test_people_who_lack_an_input_are_still_scored(cohort, tmp_path):
    def thin(table):
        table.loc[0, "image"], table.loc[1, "timeseries"], table.loc[2, "mmse"] = None, None, None
        return table.assign(split=["test"] * 3 + [""] * 21)

    adstage(
        "train", "--data", edited(cohort, tmp_path, thin), "--out", tmp_path / "run", *G, "--inputs", "t1,fc,scores"
    )
    table = predictions(tmp_path / "run")
    assert table["warnings"].str.split("[;:]").str[0].tolist() == ["no T1w", "no functional input", "no mmse"]
    np.testing.assert_allclose(probabilities(tmp_path / "run").sum(axis=1), 1, atol=1e-6)
    assert "1 of 24 scans lack mmse" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize("column", ["cdr", "stage_code"])
def test_the_labels_source_is_refused_as_an_input(cohort, tmp_path, refused, column):
    table = edited(cohort, tmp_path, lambda t: t.assign(**{column: t["label"].map({"CN": 0, "MCI": 0.5, "AD": 1})}))
    assert f"derived from {column}" in refused(
        "train", "--data", table, "--out", tmp_path / "a", *G, "--scores", column
    )


def test_connectivity_alone_trains_on_real_time_series(shared, tmp_path):
    people = pd.read_csv(shared / "abide" / "participants.tsv", sep="\t")[::3]
    series = [shared / "abide" / "timeseries" / f"{name}.tsv.gz" for name in people["participant_id"]]
    people.rename(columns={"participant_id": "subject", "diagnosis": "label"}).assign(timeseries=series).to_csv(
        tmp_path / "c.csv"
    )
    adstage(
        "train",
        "--data",
        tmp_path / "c.csv",
        "--model",
        "gscanet",
        "--nodal",
        True,
        "--epochs",
        2,
        "--out",
        tmp_path / "run",
    )
    assert metrics(tmp_path / "run")["inputs"] == ["fc"]
    assert probabilities(tmp_path / "run").iloc[:, 0].nunique() == metrics(tmp_path / "run")["n"]


def test_a_scan_that_misses_the_models_region_is_not_assessed(cohort, xfasnet_run, tmp_path, refused):
    good = cohort.parent / "t1" / "sim-001.nii.gz"
    front = nib.load(good).slicer[:, 30:]
    part = save(tmp_path / "front.nii", front.dataobj, front.affine)
    command = ["predict", good, part, "--space", "mni", "--run", xfasnet_run, "--out", tmp_path / "out"]
    assert "of the model's brain region" in refused(*command)
    assert probabilities(tmp_path / "out").isna().all(axis=1).tolist() == [False, True]
    refused(*command)
    assert (tmp_path / "out" / "earlier" / "1" / "gradcam" / "sim-001.nii.gz").exists()


def test_users_text_stays_text(cohort, tmp_path):
    names = {"CN": "$1/0", "MCI": "=<b>x</b>", "AD": "@run_$\\frac$"}

    def odd(table):
        return table.assign(
            label=table["label"].map(names), scan="../../" + table["subject"], subject="=" + table["subject"]
        )

    run = tmp_path / "a" / "$run @x"
    adstage("train", "--data", edited(cohort, tmp_path, odd), "--out", run, *X, "--classes", ",".join(names.values()))
    assert metrics(run)["classes"] == list(names.values())
    assert "<b>" not in (run / "report.html").read_text()
    assert predictions(run)["subject"].str.startswith("'=").all()
    assert {path.parent for path in tmp_path.rglob("*.nii.gz")} == {run / "gradcam"}
    adstage("evaluate", "--data", run / "split.csv", "--run", run, "--out", tmp_path / "b", "--explain", 0)
    assert metrics(tmp_path / "b")["auc"] == metrics(run)["auc"]


def test_the_linear_model_and_graded_targets_learn_from_training_people_only(cohort, tmp_path):
    def spoil(table):
        tested = table["split"] == "test"
        return table.assign(mmse=table["mmse"].mask(tested, 3), label=table["label"].mask(tested, "AD"))

    options = [*X, "--linear", 1, "--explain", 1, "--grading"]
    adstage("train", "--data", cohort, "--out", tmp_path / "graded", *options, 0.5)
    adstage("train", "--data", cohort, "--out", tmp_path / "hard", *options, 0)
    changed = edited(tmp_path / "graded" / "split.csv", tmp_path, spoil)
    adstage("train", "--data", changed, "--out", tmp_path / "spoiled", *options, 0.5)
    assert metrics(tmp_path / "graded")["auc"]["value"] > 0.8
    assert same_weights(tmp_path / "graded", tmp_path / "spoiled")
    assert not same_weights(tmp_path / "graded", tmp_path / "hard")
