import gc
import logging
import os
import random
import re
import signal
import sys
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adstage
from adstage.cohort.tables import frame_as_table, read_table
from support import ROOT, edited, metrics, predictions, probabilities, python

LAYOUT = {"spacing": 4, "slice_range": [-32, 0]}


@pytest.fixture
def frame(cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pd.read_csv(edited(cohort, tmp_path))


def test_importing_loads_nothing_heavy():
    done = python(
        "-c", "import sys, adstage; print('predict' in dir(adstage), {'torch', 'numpy', 'pandas'} & set(sys.modules))"
    )
    assert done.stdout.strip() == "True set()"


def test_the_documented_program_runs(frame):
    frame.to_csv("cohort.csv", index=False)
    exec(re.search(r"```python(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)[1], names := {})
    assert names["metrics"] == metrics(names["folder"])
    assert names["oldest"].metrics["n"] == (frame["age"] >= 80).sum()
    assert names["table"]["status"].tolist() == ["ok"]


def test_every_form_of_a_scan_gives_the_files_answer_and_nothing_is_written(frame, xfasnet_run, tmp_path):
    name, expected = next(probabilities(xfasnet_run).iterrows())
    path = frame.set_index("subject")["image"][name]
    loaded = nib.load(path)
    turned = loaded.as_reoriented([[2, -1], [0, -1], [1, 1]])
    in_memory = [
        turned,
        nib.MGHImage(loaded.get_fdata(dtype="f4"), loaded.affine),
        nib.Nifti2Image(loaded.get_fdata(), loaded.affine),
    ]
    for inputs in (
        path,
        loaded,
        iter(in_memory),
        pd.DataFrame({"Image": [turned], "Age": [np.nan]}),
        frame.query("subject == @name"),
    ):
        table = adstage.predict(inputs, xfasnet_run, space="mni")
        assert len(table) == (1 if not hasattr(inputs, "__next__") else 3)
        assert np.allclose(table.filter(regex="^p_"), expected, atol=1e-4)
    assert os.listdir(tmp_path) == ["edited.csv"]
    assert turned.get_filename() is None


def test_an_image_that_was_changed_after_loading_is_not_read_from_its_file(frame, xfasnet_run):
    image = nib.load(frame["image"][0])
    image.affine[1, 3] += 60
    blanked = nib.load(frame["image"][2])
    blanked.get_fdata(dtype="f4")[:] = 0
    table = adstage.predict([frame["image"][1], image, blanked], xfasnet_run, space="mni", out="out")
    assert (table["status"] == "ok").tolist() == [True, False, False]
    pd.testing.assert_frame_equal(table.set_index("scan").filter(regex="^p_"), probabilities(Path() / "out"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: adstage.predict(np.zeros((9, 9, 9))), "not ndarray"),
        (lambda frame: adstage.predict(nib.Nifti1Image(np.zeros((9, 9, 9)), None)), "no affine"),
        (lambda frame: adstage.predict([]), "required"),
        (lambda frame: adstage.train(frame.iloc[:0]), "no rows"),
        (lambda frame: adstage.train(frame.reindex([98, 99])), "no rows"),
        (lambda frame: adstage.train(frame.assign(mmse=41).iloc[::-1]), "DataFrame, row 0: mmse is 41"),
        (lambda frame: adstage.train(frame.assign(Label=1)), "two columns named 'label'"),
        (lambda frame: adstage.train(frame, epohcs=1), "Did you mean --epochs"),
        (lambda frame: adstage.cross_validate(frame, folds=1), "2 or more"),
    ],
)
def test_bad_input_raises_one_kind_of_error(frame, call, message):
    with pytest.raises(adstage.InputError, match=message):
        call(frame)


@given(
    st.lists(
        st.tuples(
            st.none() | st.integers(-99, 9999),
            st.none() | st.floats(-1e6, 1e6),
            st.sampled_from([None, "007", "Zürich", "a, b"]),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_a_frame_reads_as_its_file_does(tmp_path_factory, rows):
    frame = pd.DataFrame(rows, columns=["Visit", "Score 1", "site"]).rename_axis("subject")
    frame.to_csv(path := tmp_path_factory.getbasetemp() / "frame.csv")
    ours, from_file = frame_as_table(frame), read_table(path, ["subject"])
    assert ours.text("site").tolist() == from_file.text("site").tolist()
    for column in ("subject", "visit", "score_1"):
        np.testing.assert_array_equal(ours.numbers(column), from_file.numbers(column))


def process_state():
    loggers = ("", "ignite", "mlflow", "monai.bundle.workflows")
    return {
        "environment": dict(os.environ),
        "path": list(sys.path),
        "hidden": [name for name, module in sys.modules.items() if module is None],
        "torch's random": torch.get_rng_state().tolist(),
        "numpy's random": str(np.random.get_state()),
        "random": random.getstate(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.deterministic),
        "logging": [(logging.getLogger(name).level, list(logging.getLogger(name).handlers)) for name in loggers],
        "warnings": list(warnings.filters),
        "hooks": (sys.excepthook, signal.getsignal(signal.SIGTERM), gc.isenabled(), gc.get_freeze_count()),
    }


def test_calls_on_images_in_memory_leave_the_process_as_it_was(frame, xfasnet_run, monkeypatch):
    monkeypatch.setattr("adstage.machine.ctypes", None)  # the allocator is set through it
    monkeypatch.setattr("adstage.workflow.preflight.gc", None)  # and the parser of a job that MONAI started is found
    frame["image"] = [nib.Nifti1Image(image.get_fdata(), image.affine) for image in map(nib.load, frame["image"])]
    before, layout = process_state(), dict(LAYOUT)
    study = adstage.cross_validate(frame[:18], folds=2, epochs=np.int64(1), layout=layout, threads=1, overlays="vgg")
    scored = adstage.evaluate(frame, study, explain=0)
    table = adstage.predict(frame[18:], study, threads=1)
    assert process_state() == before
    assert layout == LAYOUT
    assert (study.metrics, study.metrics["n"], scored.metrics["n"]) == (metrics(study.folder), 18, 6)
    np.testing.assert_allclose(table.filter(regex="^p_"), probabilities(scored.folder), atol=1e-5)
    assert table["subject"].tolist() == predictions(scored.folder)["subject"].tolist()
