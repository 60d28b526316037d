import errno
import gzip
import os
import shutil
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

from adstage.cohort import tables
from adstage.handlers.checkpoints import Checkpoints
from adstage.model import inputs
from adstage.preprocess import cache
from adstage.report.scan import ScanReports
from support import SMALL, adstage, edited, predictions, probabilities, same_weights, save

TRAIN = [*SMALL["xfasnet"], "--explain", 0]


@pytest.fixture
def two(cohort):
    return [cohort.parent / "t1" / f"sim-00{number}.nii.gz" for number in (1, 2)]


@pytest.fixture
def predict(xfasnet_run, tmp_path):
    return ["predict", "--space", "mni", "--run", xfasnet_run, "--out", tmp_path / "out"]


@pytest.mark.parametrize("command", ["predict", "preprocess"])
def test_each_broken_file_is_one_row_and_the_good_scan_is_finished(two, predict, tmp_path, refused, command):
    good, folder = nib.load(two[0]), tmp_path / "in"
    huge = nib.Nifti1Header()
    huge.set_data_shape((640,) * 3)
    save(folder / "flat.nii", good.get_fdata()[:, :, 20:21], good.affine)
    save(folder / "overflow.nii", good.get_fdata() * 1e300, good.affine)
    save(folder / "nan.nii", np.full(good.shape, np.nan), good.affine)
    broken = {
        "cut.mgh": nib.MGHImage(good.get_fdata(dtype="f4"), good.affine).to_bytes()[:100],
        "cut.mgz": gzip.compress(nib.MGHImage(good.get_fdata(dtype="f4"), good.affine).to_bytes()[:9000]),
        "minc.mnc": (Path(nib.__file__).parent / "tests" / "data" / "small.mnc").read_bytes(),
        "surface.gii": nib.GiftiImage().to_bytes(),
        "lone.hdr": nib.Nifti1Pair(good.dataobj, good.affine).header.binaryblock,
        "text.nrrd": b"NRRD0004\ntype: what\n",
        "text.mha": b"ObjectType = Image\nNDims = 9\n",
        "empty.nii.gz": b"",
        "huge.nii": huge.binaryblock + bytes(99),
        "dicom/1.dcm": bytes(128) + b"DICM" + b"\xff" * 99,
    }
    for name, content in broken.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "dangling.nii").symlink_to(tmp_path / "gone")
    words = predict if command == "predict" else ["preprocess", "--space", "mni", "--out", tmp_path / "out"]
    assert "14 of 15 scans" in refused(*words, two[0], folder, folder / "minc.mnc", folder / "surface.gii")
    rows = pd.read_csv(tmp_path / "out" / ("predictions.csv" if command == "predict" else "qc.csv")).set_index("scan")
    assert rows["status"]["sim-001"] == "ok"
    assert "size limit" in rows["status"]["huge"]


@pytest.mark.parametrize(("owner", "step"), [(inputs, "volume_views"), (ScanReports, "_map")])
def test_an_unforeseen_error_in_one_scan_spares_the_other(two, predict, tmp_path, monkeypatch, owner, step):
    real, faults = getattr(owner, step), [MemoryError("no room")]

    def once(*arguments, **options):
        if faults:
            raise faults.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, step, once)
    adstage(*predict, *two, "--threads", 1, "--cache_dir", tmp_path / "cache", status=int(owner is inputs))
    first, second = predictions(tmp_path / "out").astype(object).fillna("").itertuples()
    assert "MemoryError: no room" in first.status + first.warnings
    assert (tmp_path / "out" / "scan_reports" / f"{second.Index}.html").exists()


DAMAGE = {
    "emptied": lambda entry: [path.unlink() for path in entry.iterdir()],
    "half deleted": lambda entry: (entry / "views.npy").unlink(),
    "truncated": lambda entry: os.truncate(entry / "views.npy", 500),
    "zeroed": lambda entry: np.save(entry / "views.npy", 0 * np.load(entry / "views.npy")),
    "without facts": lambda entry: (entry / "facts.json").write_text("[]"),
    "a file": lambda entry: (shutil.rmtree(entry), entry.write_text("?")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_entry_is_computed_again(two, predict, tmp_path, damage):
    command = [*predict, two[0], "--explain", 0, "--cache_dir", tmp_path / "cache"]
    adstage(*command)
    before, (entry,) = probabilities(tmp_path / "out"), (tmp_path / "cache").glob("*/*")
    DAMAGE[damage](entry)
    adstage(*command)
    assert probabilities(tmp_path / "out").equals(before)


def test_a_result_of_other_code_is_not_reused(tmp_path, monkeypatch):
    cache.Cache(tmp_path).get("key", lambda: ({}, {"by": "old"}))
    monkeypatch.setattr(cache, "_code_hash", lambda: "fixed")
    assert cache.Cache(tmp_path).get("key", lambda: ({}, {"by": "new"})).facts == {"by": "new"}


def test_a_cache_that_cannot_be_written_is_one_clear_line(two, predict, tmp_path, refused, monkeypatch):
    (tmp_path / "file").touch()
    assert "--cache_dir" in refused(*predict, *two, "--cache_dir", tmp_path / "file")

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", full)
    assert "cannot be written: No space left" in refused(*predict, *two, "--cache_dir", tmp_path / "cache")


@pytest.mark.parametrize(
    "fault", ["create_run", "log_batch", "log_artifact", "set_terminated", "not a database", "a folder"]
)
def test_a_fault_of_the_tracking_store_costs_one_line(cohort, xfasnet_run, tmp_path, monkeypatch, capsys, fault):
    if hasattr(MlflowClient, fault):
        monkeypatch.setattr(MlflowClient, fault, lambda *_, **__: 1 / 0)
    else:
        (tmp_path / "store").mkdir() if fault == "a folder" else (tmp_path / "store").write_text("text" * 99)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'store'}")
    adstage("train", "--data", cohort, "--out", tmp_path / "run", *TRAIN)
    assert capsys.readouterr().out.count("MLflow cannot record") == 1
    assert same_weights(tmp_path / "run", xfasnet_run)


def test_a_run_resumes_under_nothing_but_its_own_data_and_options(cohort, tmp_path, refused, monkeypatch):
    save_checkpoint = Checkpoints._save
    command = ["train", "--data", edited(cohort, tmp_path), "--out", tmp_path / "run", *TRAIN, "--grading", 0.5]

    def stop(self, engine):
        save_checkpoint(self, engine)
        raise OSError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "_save", stop)
        refused(*command)
    for words in (
        ["--val_interval", 2],
        ["--optimizer::eps", 0.1],
        ["--loss::smoothing", 0.4],
        ["--lr_scheduler::pct_start", 0.5],
    ):
        assert "other data or options" in refused(*command, *words), words
    for column in ("mmse", "age"):
        edited(cohort, tmp_path, lambda table, column=column: table.assign(**{column: table[column] - 1}))
        assert "other data or options" in refused(*command)
    edited(cohort, tmp_path)
    adstage(*command)


@pytest.mark.parametrize(("interval", "validated"), [(2, [2, 4, 5]), (9, [5])])
def test_only_validated_epochs_have_a_validation_loss_and_can_be_kept(
    cohort, tmp_path, monkeypatch, interval, validated
):
    kept, train = [], Checkpoints.train
    monkeypatch.setattr(Checkpoints, "train", lambda self, t: (train(self, t), kept.append(self.best["epoch"])))
    adstage("train", "--data", cohort, "--out", tmp_path, *TRAIN, "--epochs", 5, "--val_interval", interval)
    assert pd.read_csv(tmp_path / "history.csv").dropna(subset="val_loss")["epoch"].tolist() == validated
    assert kept[0] in validated


@pytest.mark.parametrize("command", ["predict", "train"])
def test_a_table_that_expands_too_far_or_is_cut_short_is_one_line(tmp_path, refused, monkeypatch, command):
    monkeypatch.setattr(tables, "MAX_BYTES", 100_000)
    rows = b"subject,image,label\n" + b"a,a.nii,CN\n" * 20_000
    (tmp_path / "large.csv.gz").write_bytes(gzip.compress(rows))
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(rows[:50_000])[:-30])
    (tmp_path / "plain.csv.gz").write_bytes(rows[:99])
    with zipfile.ZipFile(tmp_path / "large.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sharedStrings.xml", rows)
    for name, cause in {
        "large.csv.gz": "limit",
        "large.xlsx": "limit",
        "cut.csv.gz": "truncated",
        "plain.csv.gz": "damaged",
    }.items():
        words = [tmp_path / name] if command == "predict" else ["--data", tmp_path / name]
        assert cause in refused(command, *words, "--out", tmp_path / "out")
