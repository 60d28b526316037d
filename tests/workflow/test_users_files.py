import json
import shutil

import pandas as pd
import pytest

from adstage.cohort.discovery import find_images
from adstage.ledger import LEDGER, MARK
from support import SMALL, adstage, predictions

TRAIN = [*SMALL["xfasnet"], "--epochs", 1, "--explain", 1]


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return lambda: [
        name for name in names if not (folder / name).is_file() or (folder / name).read_text() != f"my {name}"
    ]


@pytest.fixture
def predict(cohort, xfasnet_run):
    def run(out, scans=cohort.parent / "t1" / "sim-001.nii.gz"):
        adstage("predict", scans, "--space", "mni", "--run", xfasnet_run, "--out", out)

    return run


@pytest.fixture
def classes(cohort, tmp_path):
    for number, label in enumerate(["CN", "AD", "CN", "AD"], 1):
        (tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(cohort.parent / "t1" / f"sim-00{number}.nii.gz", tmp_path / "data" / label)
    return tmp_path / "data"


def test_predicting_twice_among_a_users_files_touches_none(predict, tmp_path):
    lost = plant(
        tmp_path, "checkpoint.pt", "people.npz", ".lock", "metrics.json", "gradcam/sim-001.nii.gz", "earlier/1/a"
    )
    predict(tmp_path)
    lost_later = plant(tmp_path, "models/model.pt", "figures/roc.svg", "scan_reports/notes.html", "gradcam/mine.png")
    predict(tmp_path)
    assert lost() == lost_later() == []
    moved = {
        path.relative_to(tmp_path / "earlier" / "2").as_posix() for path in (tmp_path / "earlier" / "2").rglob("*.*")
    }
    assert moved == {
        "predictions.csv",
        "volumes.csv",
        "report.html",
        "gradcam/sim-001~2.nii.gz",
        "scan_reports/sim-001.html",
    }


def test_a_name_that_was_ours_once_is_the_users_after(predict, cohort, tmp_path):
    predict(tmp_path)
    predict(tmp_path, cohort.parent / "t1" / "sim-002.nii.gz")
    lost = plant(tmp_path, "gradcam/sim-001.nii.gz", "gradcam/sim-002.nii.gz")
    predict(tmp_path)
    assert lost() == []


@pytest.mark.parametrize("name", ["people.npz", "checkpoint.pt", "models/model.pt", "split.csv", "figures"])
def test_training_stops_at_once_where_it_would_overwrite(cohort, tmp_path, refused, name):
    lost = plant(tmp_path, name)
    assert name in refused("train", "--data", cohort, "--out", tmp_path, *TRAIN)
    assert lost() == []


def test_training_keeps_a_users_figures_and_sends_none_to_mlflow(cohort, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    sent = []
    monkeypatch.setattr(MlflowClient, "log_artifact", lambda _self, _run, path, _folder: sent.append(path))
    lost = plant(tmp_path, "models/other.pt", "figures/roc.svg", "figures/patient.svg", "tables/results.csv")
    adstage("train", "--data", cohort, "--out", tmp_path, *TRAIN)
    assert lost() == []
    assert {str(tmp_path / "figures" / "roc~2.svg"), str(tmp_path / "models" / "model.pt")} < set(sent)
    assert not [path for path in sent if path.endswith(("other.pt", "roc.svg", "patient.svg"))]


def test_a_list_that_points_outside_its_folder_moves_nothing(predict, tmp_path):
    lost = plant(tmp_path, "mine.txt")
    predict(tmp_path / "out")
    with (tmp_path / "out" / LEDGER).open("a") as stream:
        for name in ("../mine.txt", str(tmp_path / "mine.txt")):
            stream.write("\n" + json.dumps({"file": name, "by": "predict"}))
        stream.write('\n{"file": "cut sh')
    predict(tmp_path / "out")
    assert lost() == []


def test_scans_of_one_name_are_aligned_side_by_side(cohort, tmp_path):
    out = tmp_path / "out"
    for person, source in (("p1", "sim-001"), ("p2", "sim-002"), ("p2", "sim-003")):
        (tmp_path / person).mkdir(exist_ok=True)
        scan = shutil.copy(cohort.parent / "t1" / f"{source}.nii.gz", tmp_path / person / "T1.nii.gz")
        adstage("preprocess", scan, "--space", "mni", "--out", out)
    kept = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*.nii.gz")}
    assert kept.keys() == {"T1_mni.nii.gz", "T1~2_mni.nii.gz", "earlier/2/T1~2_mni.nii.gz"}
    assert len(set(kept.values())) == 3
    assert pd.read_csv(out / "qc.csv")["output"].item() == "T1~2_mni.nii.gz"
    assert [path.name for path in find_images(out)] == ["T1_mni.nii.gz", "T1~2_mni.nii.gz"]


def test_scans_stay_visible_in_an_output_folder_and_results_do_not(predict, classes, tmp_path):
    scans = find_images(classes)
    for _ in range(2):
        predict(classes / "AD", classes / "AD")
    adstage("preprocess", classes / "CN", "--space", "mni", "--out", classes / "CN")
    predict(classes, classes)
    assert len(predictions(classes)) == 4
    assert find_images(classes) == scans
    moved = classes.rename(tmp_path / "moved")
    adstage("cohort", moved, "--id-pattern", r"sim-\d+", "--out", tmp_path / "c.csv")
    assert sorted(pd.read_csv(tmp_path / "c.csv")["label"]) == ["AD", "AD", "CN", "CN"]


def test_an_output_folder_of_format_1_is_taken_over(predict, classes):
    folder, scans = classes / "AD", find_images(classes)
    predict(folder, folder)
    (folder / LEDGER).unlink()
    (folder / MARK).write_text('{"command": "predict", "identity": "", "finished": true}')
    lost = plant(folder, "models/mine.pt", "checkpoint.pt", "scan_reports/notes.html", "gradcam/notes.txt")
    assert find_images(classes) == scans
    predict(folder, folder)
    assert (folder / "earlier" / "1" / "predictions.csv").is_file()
    assert (find_images(classes), lost()) == (scans, [])


def test_the_cohort_command_replaces_only_its_own_unedited_files(classes, tmp_path, refused):
    command = ["cohort", classes, "--id-pattern", r"sim-\d+", "--out", tmp_path / "c.csv"]
    lost = plant(tmp_path, "c_dropped.csv", "mine.csv")
    assert "would be overwritten" in refused(*command, "--out", tmp_path / "mine.csv")
    adstage(*command)
    edited = plant(tmp_path, "c_report.html")
    adstage(*command)
    adstage(*command)
    assert lost() == edited() == []
    assert sorted(path.name for path in tmp_path.glob("c_*~*")) == ["c_dropped~2.csv", "c_report~2.html"]
