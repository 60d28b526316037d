import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adstage.cohort.audit import confounds
from adstage.cohort.scans import Scan
from adstage.model.known import range_of
from adstage.model.store import open_model
from adstage.study.shipped import shipped_cohort
from adstage.study.simulate import simulate_cohort
from support import ROOT, SMALL, adstage, edited, metrics, predictions, probabilities, same_weights, save

SCORES = ["--model", "gscanet", "--epochs", 2, "--inputs", "scores", "--scores", "adas,sex,mmse", "--explain", 0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([3, 12, 40, 999], [3, 40]),
        ([0, 5, 30, -4, -1], [0, 30]),
        ([0, 1, 2, 9], [0, 2]),
        ([0, 3, 6, 7, 8, 9], [0, 9]),
        ([-3, -2, -1, 0, 2], [-3, 2]),
        ([60, 85, 88, 95, 99, 100], [60, 100]),
        ([20, 150, 300, 995, 996, 998], [20, 300]),
        ([0.2, 1.4, 888.8, -9999], [0.2, 1.4]),
        ([2400, 3900, 4800, 999], [2400, 4800]),
        ([8, 12, 16, 20], [8, 20]),
        ([0, 2, 6, 8], [0, 8]),
        ([77, 90, 100], [77, 100]),
        ([9], [9, 9]),
    ],
)
def test_a_range_leaves_out_codes_for_missing_and_nothing_else(values, expected):
    assert range_of("score", values) == expected


@given(st.integers(-20, 50), st.integers(8, 120))
def test_a_scale_without_gaps_keeps_every_value(low, length):
    low -= low == -1  # alone below zero, -1 is a code
    assert range_of("score", range(low, low + length + 1)) == [low, low + length]


def with_adas(table):
    return table.assign(adas=2.0 * (32 - table["mmse"]), split=["test"] * 6 + ["val"] * 3 + ["train"] * 15)


@pytest.fixture(scope="module")
def run(cohort, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scores")
    adstage("train", "--data", edited(cohort, folder, with_adas), "--out", folder / "run", *SCORES)
    return folder / "run"


def test_a_model_stores_the_ranges_of_its_training_people_only(run):
    seen = pd.read_csv(run / "split.csv").query("split != 'test'")
    ranges = open_model(run).recipe.known.ranges
    assert ranges == {name: [seen[name].min(), seen[name].max()] for name in ("age", "adas", "mmse")} | {"sex": [0, 1]}


def test_codes_count_as_missing_and_unusual_values_are_named(run, tmp_path):
    usual = {"image": "", "adas": 15, "sex": "F", "mmse": 25, "age": 75}
    changes = {
        "usual": {},
        "no adas": {"adas": ""},
        "no sex": {"sex": ""},
        **{f"adas {value}": {"adas": value} for value in (-4, -1, 99, 999, 1e40)},
        **{f"sex {value}": {"sex": value} for value in (1, 2, 9)},
        "low": {"mmse": 3},
        "young": {"age": 25},
    }
    pd.DataFrame([usual | {"subject": name} | change for name, change in changes.items()]).to_csv(tmp_path / "c.csv")
    adstage("predict", tmp_path / "c.csv", "--run", run, "--explain", 0, "--out", tmp_path / "out")
    found, warnings = probabilities(tmp_path / "out"), predictions(tmp_path / "out")["warnings"].fillna("")
    for name in (name for name in changes if name.startswith(("adas", "sex"))):
        np.testing.assert_allclose(found.loc[name], found.loc[f"no {name.split()[0]}"], atol=1e-7)
        assert "counts as missing" in warnings[name]
    assert warnings["usual"] == "the model was trained on simulated data"
    assert "mmse 3 is outside" in warnings["low"]
    assert not np.allclose(found.loc["low"], found.loc["usual"])
    assert "age 25 is outside" in warnings["young"]
    assert "training range" in (tmp_path / "out" / "report.html").read_text().partition("<h2>")[0]


def test_a_code_in_training_is_the_same_as_an_empty_cell(cohort, tmp_path, capsys):
    for name, adas, sex in (("coded", 999, "9"), ("empty", None, None)):

        def change(table, adas=adas, sex=sex):
            table = with_adas(table)
            table.loc[[0, 12], "adas"], table.loc[13, "sex"] = adas, sex
            return table

        adstage("train", "--data", edited(cohort, tmp_path, change), "--out", tmp_path / name, *SCORES)
    assert "In 2 scans adas is a code" in capsys.readouterr().out
    assert same_weights(tmp_path / "coded", tmp_path / "empty")
    assert metrics(tmp_path / "coded") == metrics(tmp_path / "empty")


def test_the_shipped_model_says_first_that_a_person_is_too_young(shared, tmp_path):
    slab = shared / "oasis1" / "slabs" / "OAS1_0012_MR1.nii.gz"
    (tmp_path / "c.csv").write_text(f"image,space,age\n{slab},mni,12\n")
    adstage("predict", tmp_path / "c.csv", "--out", tmp_path / "out")
    ages = shipped_cohort(shared)["age"]
    said = f"training range, {ages.min():g} to {ages.max():g}"
    assert said in predictions(tmp_path / "out")["warnings"].item()
    assert said in (tmp_path / "out" / "report.html").read_text().partition("<h2>")[0]


def test_the_audit_says_when_space_or_voxel_size_gives_the_label_away(tmp_path):
    def people(space_of):
        return [Scan(str(n), str(n), (tmp_path / "a.nii",), "AB"[n % 2], space_of(n)) for n in range(24)]

    (note,) = confounds(people(lambda n: ("mni", "native")[n % 2]), {})
    assert note.startswith("Space alone predicts the label")
    assert confounds(people(lambda n: ("mni", "native")[n // 12]), {}) == []
    (note,) = confounds(people(lambda n: "mni"), {}, {"voxel size": {str(n): n % 2 for n in range(24)}})
    assert note.startswith("Voxel size alone")


def test_other_people_under_the_same_ids_are_scored(xfasnet_run, tmp_path):
    others = simulate_cohort(tmp_path / "others", people=12, seed=9, spacing=4)
    adstage("evaluate", "--data", others, "--run", xfasnet_run, "--explain", 0, "--out", tmp_path / "out")
    assert metrics(tmp_path / "out")["n"] == 12


def test_a_training_person_is_known_by_id_though_aligned_a_little_differently(shared, tmp_path, refused):
    table = edited(shared / "oasis1" / "cohort.csv", tmp_path, lambda table: table.groupby("label").head(15))
    adstage("train", "--data", table, "--out", tmp_path / "run", "--epochs", 1, "--explain", 0)

    def shifted(path):
        image, shift = nib.load(path), nib.affines.from_matvec(np.eye(3), [2, 0, -2])
        return save(tmp_path / "shifted" / path.rpartition("/")[2], image.dataobj, shift @ image.affine)

    seen = edited(
        tmp_path / "run" / "split.csv",
        tmp_path,
        lambda t: t.assign(image=t["image"].map(shifted)).query("split != 'test'"),
    )
    assert "everyone in this cohort" in refused(
        "evaluate", "--data", seen, "--run", tmp_path / "run", "--out", tmp_path / "out"
    )


def test_a_namesake_without_an_image_is_taken_to_be_the_same_person(run, tmp_path):
    others = edited(run / "split.csv", tmp_path, lambda table: table.assign(adas=table["adas"] + 1, scan="x"))
    adstage("evaluate", "--data", others, "--run", run, "--explain", 0, "--out", tmp_path / "out")
    assert metrics(tmp_path / "out")["n"] == 6


@pytest.mark.parametrize(
    ("words", "option"),
    [
        (["--model", "gscanet", "--inputs", "t1,texture,scores"], "--model"),
        (["--scores", "mmse"], "--scores"),
        (["--inputs", "t1,texture"], "--inputs"),
        (["--layout::spacing", 2], "--layout"),
        (["--network_options::variant", "small"], "--network_options::variant"),
        (["--classes", "AD,MCI,CN"], "--classes"),
        (["--image-kind", "grey-matter"], "--image-kind"),
        (["--texture::levels", 16], "--texture"),
        (["--overlay", "resnet"], "another network"),
    ],
)
def test_fine_tuning_refuses_an_option_that_it_would_ignore(cohort, xfasnet_run, tmp_path, refused, words, option):
    assert option in refused("train", "--data", cohort, "--init_from", xfasnet_run, "--out", tmp_path / "a", *words)


def test_fine_tuning_takes_the_options_that_made_the_model_and_widens_its_ages(xfasnet_run, tmp_path):
    others = simulate_cohort(tmp_path / "others", people=9, seed=3, spacing=4)
    young = edited(others, tmp_path, lambda table: table.assign(age=40))
    words = ["--init_from", xfasnet_run, *SMALL["xfasnet"], "--epochs", 1, "--explain", 0]
    adstage("train", "--data", young, "--out", tmp_path / "run", *words)
    before, after = (open_model(folder).recipe.known.ranges["age"] for folder in (xfasnet_run, tmp_path / "run"))
    assert after == [40, before[1]]


def test_a_model_of_format_1_learns_its_ranges_from_what_it_stored(tmp_path):
    stored = ROOT / "tests" / "stored" / "format1"
    people = pd.read_csv(stored / "cohort.csv").set_index("subject")
    seen = people.drop(predictions(stored / "gscanet")["subject"])
    recipe = open_model(stored / "gscanet").recipe
    assert recipe.known.ranges == {name: [seen[name].min(), seen[name].max()] for name in ("age", "mmse")}
    assert recipe.image_kind == "t1w"
    shutil.copytree(stored / "gscanet" / "models", tmp_path / "models")
    low, high = open_model(tmp_path).recipe.known.ranges["mmse"]
    assert low < seen["mmse"].median() < high < 50
