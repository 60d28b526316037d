import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import adstage as api
from adstage.anatomy import reference
from adstage.anatomy.volumes import NAMES
from adstage.cohort.cohort import find_scans
from adstage.cohort.demographics import with_age_and_sex
from adstage.model.store import open_model
from adstage.study.simulate import simulate_cohort
from support import adstage, edited, metrics, predictions, probabilities, volumes, write_dicom

HEADS = [f"OAS1_0179_MR1_mpr-{n}_anon" for n in (1, 2)]


@pytest.fixture(scope="module")
def visits(shared, tmp_path_factory):
    """One patient's two raw heads, under invented dates, and a file that is no scan."""
    folder = tmp_path_factory.mktemp("visits")
    (folder / "broken.nii").write_text("no")
    images = [*(shared / "oasis1" / "heads" / f"{name}.nii.gz" for name in HEADS), folder / "broken.nii"]
    dates = ["2020-03-01", "2021-03-01", "2022-03-01"]
    pd.DataFrame({"subject": "<i>p", "image": images, "date": dates, "age": 87, "sex": "F"}).to_csv(
        folder / "visits.csv"
    )
    return folder / "visits.csv"


def test_measure_and_predict_write_the_same_volumes_segmentations_and_change(visits, tmp_path):
    for command in ("measure", "predict"):
        adstage(command, visits, "--out", tmp_path / command, status=1)
    table = volumes(tmp_path / "measure")
    pd.testing.assert_frame_equal(table, volumes(tmp_path / "predict"))
    assert list(table.columns[:14]) == ["subject", "image", "status", *(f"{name}_mm3" for name in NAMES)]
    assert table.loc["broken", "status"] != "ok"
    assert table.filter(regex="mm3|centile").loc["broken"].isna().all()
    assert (table.loc[HEADS, ["hippocampus_left_centile", "hippocampus_right_centile"]] < 50).all(axis=None)

    scan, labels = (
        nib.load(table["image"].iloc[0]),
        nib.load(tmp_path / "predict" / "segmentations" / f"{HEADS[0]}.nii.gz"),
    )
    assert labels.shape == scan.shape[:3]
    np.testing.assert_allclose(labels.affine, scan.affine, atol=1e-4)
    numbers = np.asarray(labels.dataobj)
    assert np.unique(numbers).tolist() == [0, 4, 5, 17, 18, 43, 44, 53, 54]
    left, right = (nib.affines.apply_affine(labels.affine, np.argwhere(numbers == n).mean(0))[0] for n in (17, 53))
    assert left < right

    change = pd.read_csv(tmp_path / "predict" / "change.csv", index_col="measure").loc["hippocampus"]
    assert (change["verdict"], change["years"]) == ("no change", pytest.approx(1, abs=0.01))
    (page,) = (path.read_text() for path in (tmp_path / "predict" / "change").iterdir())
    assert "Probability of impaired" in page
    assert "broken was not measured" in page
    assert "<i>p" not in page
    report = (tmp_path / "predict" / "scan_reports" / f"{HEADS[0]}.html").read_text()
    assert all(text in report for text in ("Age 87, female", "healthy people aged", "Share by Structure"))


def test_the_function_takes_an_age_and_writes_nothing_unless_asked(visits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    head = nib.load(pd.read_csv(visits)["image"][0])
    plain, young, old = (api.measure(head, age=age, sex="F").iloc[0] for age in (None, 30, 85))
    assert not list(tmp_path.iterdir())
    assert plain["hippocampus_left_mm3"] == old["hippocampus_left_mm3"] > 0
    assert "hippocampus_left_centile" not in plain
    assert young["hippocampus_left_centile"] < old["hippocampus_left_centile"]
    assert young["lateral_ventricle_left_centile"] > old["lateral_ventricle_left_centile"]


def test_a_users_own_volumes_csv_is_kept(visits, tmp_path, refused):
    head = pd.read_csv(visits)["image"][0]
    (tmp_path / "volumes.csv").write_text("mine")
    assert "volumes.csv would be overwritten" in refused("measure", head, "--out", tmp_path)
    adstage("predict", head, "--explain", 0, "--out", tmp_path)
    assert (tmp_path / "volumes.csv").read_text() == "mine"
    assert (tmp_path / "volumes~2.csv").exists()


def test_options_that_cannot_apply_are_refused(cohort, xfasnet_run, tmp_path, refused):
    out = ("--out", tmp_path / "out")
    assert "--age is for one scan" in refused("measure", cohort, "--age", 70, *out)
    assert "from 0 to 120" in refused("predict", cohort, "--age", 170, *out)
    assert "no reference of its own" in refused("measure", cohort, "--run", xfasnet_run, *out)
    assert "4.0 mm thick" in refused("train", "--data", cohort, "--inputs", "volumes", "--layout::spacing", 8, *out)
    assert "the classes are" in refused("train", "--data", cohort, "--meanings", '{"sick": "x"}', *out)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"PatientAge": "074Y", "PatientSex": "M"}, {"age": 74, "sex": 1}),
        ({"PatientAge": "000Y", "PatientSex": "O", "PatientBirthDate": "19000101"}, {}),
        ({"PatientAge": "018M", "PatientSex": "F"}, {"sex": 0}),
    ],
)
def test_age_and_sex_come_from_a_dicom_header_unless_they_are_given(tmp_path, tags, expected):
    folder = write_dicom(tmp_path / "series", np.ones((4, 4, 12)), np.eye(4), "MPRAGE", **tags)
    zipped = shutil.make_archive(tmp_path / "study", "zip", folder)
    for source in (folder, zipped, next(folder.iterdir())):
        assert with_age_and_sex(find_scans(source)).scans[0].numbers == expected
    assert with_age_and_sex(find_scans(folder), age=60).scans[0].numbers == expected | {"age": 60}
    table = pd.DataFrame({"image": [folder], "age": [61]})
    assert with_age_and_sex(find_scans(table)).scans[0].numbers == expected | {"age": 61}


@pytest.mark.parametrize(
    ("model", "inputs"), [("xfasnet", "volumes"), ("xfasnet", "t1,volumes"), ("gscanet", "t1,volumes")]
)
def test_either_network_learns_from_volumes_beside_their_baseline(shared, tmp_path, model, inputs):
    data = edited(shared / "oasis1" / "cohort.csv", tmp_path, lambda table: table[::2])
    options = ("--model", model, "--inputs", inputs, "--epochs", 1, "--explain", 1, "--test_fraction", 0.4)
    adstage("train", "--data", data, *options, "--meanings", '{"impaired": "@CDR > 0"}', "--out", tmp_path / "run")
    found = metrics(tmp_path / "run")
    assert found["auc"]["value"] > 0.62
    assert found["baselines"]["volumes_age_sex"]["auc"]["value"] > found["baselines"]["age_sex"]["auc"]["value"]
    assert "amygdala volume" not in open_model(tmp_path / "run").recipe.numeric_names  # the slabs do not reach it
    tested = predictions(tmp_path / "run").iloc[:1]
    adstage("predict", tested["image"].item(), "--space", "mni", "--run", tmp_path / "run", "--out", tmp_path / "out")
    np.testing.assert_allclose(probabilities(tmp_path / "out"), tested.filter(regex="^p_"), atol=1e-5)
    assert "“impaired” means @CDR &gt; 0." in (tmp_path / "out" / "report.html").read_text()


def test_a_study_fits_its_reference_on_its_training_controls_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "MIN_PEOPLE", 6)
    simulated = simulate_cohort(tmp_path, people=15, spacing=3)
    labels = ["impaired" if n % 3 == 2 else "control" for n in range(15)]
    data = edited(simulated, tmp_path, lambda table: table.assign(label=labels))
    options = ("--inputs", "volumes", "--reference", "controls", "--epochs", 1, "--layout::spacing", 8, "--explain", 0)
    adstage("train", "--data", data, "--model", "gscanet", *options, "--out", tmp_path / "run")
    stored = json.loads((tmp_path / "run" / "models" / "recipe.json").read_text())["recipe"]["known"]["reference"]
    split = pd.read_csv(tmp_path / "run" / "split.csv")
    controls = split[(split["label"] == "control") & (split["split"] != "test")]
    assert sum(stored["decades"].values()) == len(controls) < 10
    assert api.measure(controls, tmp_path / "run")["hippocampus_left_centile"].between(1, 99).all()
    assert api.measure(controls)["hippocampus_left_centile"].isna().all()  # the shipped one is not of template space
