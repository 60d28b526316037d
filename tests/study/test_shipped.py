import shutil
from contextlib import nullcontext

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import adstage as api
from adstage.cohort.classes import check_healthy_first
from adstage.cohort.cohort import find_scans
from adstage.cohort.scans import Scan
from adstage.data.prepared import Prepared
from adstage.errors import InputError
from adstage.model.store import open_model
from adstage.study.shipped import TEACHER, shipped_cohort
from adstage.workflow.young import part_young
from shipped import CHANGES, changed, held_out
from support import ROOT, adstage, metrics, predictions, same_weights

QUICK = {"overlays": "shipped", "epochs": 1, "explain": 0, "teacher": list(TEACHER)}


@pytest.fixture(scope="module")
def everyone(shared):
    return shipped_cohort(shared).set_index("subject", drop=False).rename_axis(None)


@pytest.fixture(scope="module")
def few(everyone):
    """Twenty controls, twenty patients and eight young people."""
    return pd.concat([everyone.query("age >= 60").groupby("label").head(20), everyone.query("age < 60").head(8)])


@pytest.fixture(scope="module")
def study(few, tmp_path_factory):
    return api.cross_validate(few, out=tmp_path_factory.mktemp("study"), folds=2, **QUICK).folder


def test_young_controls_are_held_out_too_and_stay_out_of_the_figures(few, study):
    young, table = set(few.query("age < 60").index), pd.read_csv(study / "young_controls.csv")
    assert metrics(study)["n"] == 40
    assert young.isdisjoint(predictions(study)["subject"])
    assert sum(row["n"] for row in metrics(study)["young_controls"]) == 2 * len(young)
    for fold in (0, 1):
        trained = pd.read_csv(study / "folds" / f"r0-f{fold}" / "split.csv").query("age < 60")
        assert set(trained["split"]) == {"train"}
        assert set(table.query(f"fold == {fold}")["subject"]) == young - set(trained["subject"])


def test_the_figure_without_age_is_what_the_folds_predict_without_it(few, study):
    found = []
    for fold, rows in predictions(study).groupby("fold"):
        scans = few.loc[rows["subject"], ["image", "space", "label"]]
        found.append(api.predict(scans, study / "folds" / f"r0-f{fold}", measure=False))
    found = pd.concat(found)
    expected = roc_auc_score(found["label"] == "impaired", found["p_impaired"])
    assert metrics(study)["baselines"]["without_age"]["auc"]["value"] == pytest.approx(expected, abs=0.003)


def test_nothing_is_fitted_on_a_test_persons_image_age_or_teacher(few, everyone, tmp_path):
    table = few.assign(split=np.where(np.arange(len(few)) < 6, "test", ""))
    spoiled, tested = table.copy(), table["split"] == "test"
    spoiled.loc[tested, ["age", "mmse", *TEACHER]] = [61, 3, 0.1, 0.2, 0.3]
    spoiled.loc[tested, "image"] = few.query("age < 60")["image"].head(6).to_numpy()
    for name, rows in {"a": table, "b": spoiled}.items():
        api.train(rows.query("age >= 60"), out=tmp_path / name, report=False, **QUICK)
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_a_young_control_is_known_again_and_mmse_joins_the_stack(few, everyone, tmp_path):
    found, run = api.train(few, out=tmp_path / "run", **QUICK | {"scores": "mmse,age"})
    assert open_model(run).recipe.scores == ["mmse"]
    assert "the model reads mmse" in (run / "report.html").read_text().partition("<h2>")[0]
    again = api.evaluate(few, run, out=tmp_path / "scored", explain=0).metrics
    assert again["n"] == found["n"] == 8
    assert again["baselines"] == found["baselines"]


def test_controls_are_young_only_below_every_patient_and_in_all_their_scans():
    people = [("a", "CN", 30), ("b", "CN", 52), ("c", "AD", 50), ("d", "CN", 40), ("d", "CN", 55), ("e", "CN", None)]
    items = [Prepared(Scan(n, n, label=label, numbers={"age": age} if age else {})) for n, label, age in people]
    assert [item.scan.subject for item in part_young(items, "CN", 60)[1]] == ["a"]
    assert part_young(items, "CN", 0)[1] == []


@pytest.mark.parametrize(
    ("classes", "is_stated", "holds"),
    [
        ("CN,MCI,AD", False, True),
        ("sMCI,pMCI", False, True),
        ("0,0.5", False, True),
        ("control,ftd", False, True),
        ("volunteer,case", True, True),
        ("case,volunteer", False, False),
        ("a,b", False, False),
        ("ftd,control", True, False),
        ("AD,CN", True, False),
    ],
)
def test_the_first_class_must_be_known_to_be_the_healthy_one(classes, is_stated, holds):
    with nullcontext() if holds else pytest.raises(InputError, match="healthy first"):
        check_healthy_first(classes.split(","), is_stated=is_stated)


def test_fine_tuning_keeps_young_controls_out_of_the_figures(few, study, tmp_path, refused):
    shutil.copytree(study / "folds" / "r0-f0" / "models", tmp_path / "parent" / "models")
    api.train(few, init_from=tmp_path / "parent", out=tmp_path / "run", epochs=1, explain=0)
    assert set(pd.read_csv(tmp_path / "run" / "split.csv").query("age < 60")["split"]) == {"train"}
    few.query("age < 60 or label == 'impaired'").to_csv(table := tmp_path / "cohort.csv", index=False)
    assert "age alone gives" in refused(
        "train", "--data", table, "--init_from", tmp_path / "parent", "--out", tmp_path / "b"
    )


def test_a_stacked_model_exports_to_onnx_with_both_forms(study, tmp_path):
    adstage("export", "--run", study / "folds" / "r0-f0", "--out", tmp_path)
    model = open_model(tmp_path / "adstage_model")
    image = torch.rand(3, *model.recipe.input_shape)
    numeric = torch.tensor([[12, 8, 16, age, sex] for age, sex in ((np.nan, np.nan), (55, np.nan), (80, 1))])
    session = onnxruntime.InferenceSession(model.folder / "models" / "model.onnx")
    (found,) = session.run(None, {"image": image.numpy(), "numeric": numeric.numpy()})
    np.testing.assert_allclose(found, model.load()(image, numeric).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--structures", "amygdala"], "the slab shows"),
        (["--teacher", "label"], "cannot be an input"),
        (["--teacher", "gone"], "no values"),
        (["--teacher", "fs_amygdala", "--grading", 0], "--grading above 0"),
        (["--inputs", "volumes"], "needs t1"),
        (["--classes", "impaired,control"], "healthy first"),
        (["--slab::shape", "[176,10]"], "--slab::shape"),
    ],
)
def test_an_option_that_cannot_work_is_refused(few, tmp_path, refused, words, message):
    few.to_csv(table := tmp_path / "cohort.csv", index=False)
    assert message in refused("train", "--data", table, "--overlay", "shipped", "--out", tmp_path / "run", *words)


def test_the_shipped_model_is_this_recipe_and_its_folds_are_listed(everyone, study):
    shipped, recipe = open_model(), open_model(study).recipe
    assert (shipped.network, shipped.recipe.numeric_names) == (open_model(study).network, recipe.numeric_names)
    assert shipped.recipe.layout.same_as(recipe.layout)
    assert shipped.recipe.young_below == recipe.young_below
    assert set(pd.read_csv(ROOT / "data_lists" / "oasis1_folds.csv")["subject"]) == set(everyone.index)


def test_the_report_says_which_form_was_used(everyone, tmp_path):
    person = everyone.loc["OAS1_0003"]
    forms = {
        ("", ""): "without age, since none was given",
        (73, "F"): "with age and sex.",
        (73, "2"): "with age.",
        (55, "F"): "partly with age and sex",
        (30, "F"): "without age, since the model knows no patient under",
    }
    found = []
    for number, ((age, sex), form) in enumerate(forms.items()):
        table = pd.DataFrame([{"image": person["image"], "space": "mni", "age": age, "sex": sex}])
        found.append(api.predict(table, out=tmp_path / str(number), measure=False).iloc[0])
        page = (tmp_path / str(number) / "report.html").read_text()
        assert f"Assessed {form}" in page
        assert ("Without age, this model" in page) == form.startswith("without")
    ageless, given, coded, _, young = found
    assert young["p_impaired"] == ageless["p_impaired"] != given["p_impaired"] != coded["p_impaired"]
    assert "its cell is empty" in ageless["warnings"]
    assert "sex 2 is not F or M" in coded["warnings"]
    assert given["warnings"] == young["warnings"] == ""


def test_other_names_for_age_and_sex_are_read_or_named(everyone):
    scan = {"image": everyone.loc["OAS1_0019", "image"], "space": "mni"}
    columns = ({"age": 89, "sex": "M"}, {"Age at scan": 89, "M/F": "M"}, {"age_at_onset": 89})
    plain, renamed, unclear = api.predict([pd.DataFrame([scan | own]) for own in columns], measure=False).itertuples()
    assert plain.p_impaired == pytest.approx(renamed.p_impaired, abs=1e-6)
    assert "if age_at_onset is the age" in unclear.warnings


def test_held_out_young_adults_are_controls_on_both_scanners(shared, everyone):
    ixi = [scan for scan in find_scans(shared / "ixi" / "cohort.csv").scans if scan.numbers["age"] < 40][:3]
    found = [held_out(scans) for scans in (ixi, find_scans(everyone.query("age < 40").head(12)).scans)]
    assert pd.concat(found).max(axis=None) < 0.5


def test_a_patients_slab_keeps_its_answer_at_2_mm_and_in_another_contrast(everyone, tmp_path):
    scans = find_scans(everyone.query("label == 'impaired'").head(6)).scans
    for name in CHANGES:
        moved = held_out([changed(scan, name, tmp_path) for scan in scans]) - held_out(scans)
        assert moved["without"].abs().max() < 0.08
