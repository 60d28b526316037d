import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from nilearn import signal
from nilearn.maskers import NiftiLabelsMasker
from scipy import ndimage
from scipy.spatial.transform import Rotation

from adstage.cohort.scans import Scan
from adstage.errors import ScanError
from adstage.features.connectivity import connectivity
from adstage.model.store import open_model
from adstage.preprocess import bold, motion
from adstage.preprocess.cache import Cache
from adstage.preprocess.geometry import Volume
from adstage.preprocess.t1 import aligned_t1
from support import adstage, predictions, save

RUN = "bold/sub-02_task-objectcategories_bold.nii.gz"
CONFOUNDS = "bold/sub-0001_task-restingstate_acq-seq_desc-confounds_regressors.tsv"


def test_a_raw_run_reaches_a_matrix_and_the_scans_report(shared, atlas, gscanet_run, tmp_path):
    t1 = shared / "bold" / "sub-02_T1w.nii.gz"
    (tmp_path / "c.csv").write_text(f"subject,image,bold\nx,{t1},{shared / RUN}\n")
    adstage("predict", tmp_path / "c.csv", "--run", gscanet_run, "--atlas", atlas, "--out", tmp_path / "out")
    assert "no mmse" in predictions(tmp_path / "out")["warnings"].item()
    assert "Head motion" in (tmp_path / "out" / "report.html").read_text()
    scan, steps = Scan("x", "x", (t1,), bold=shared / RUN), open_model(gscanet_run).recipe.t1_steps
    found = connectivity(scan, settings=bold.BoldSettings(), steps=steps, atlas=atlas, cache=Cache())
    matrix = np.array(found["matrix"])
    mirrored, others = np.nanmean(matrix.diagonal(1)[::2]), np.nanmean(matrix[np.triu_indices(90, 2)])
    print(mirrored, others, found.facts["quality"], found.facts["warnings"])
    assert matrix.shape == (90, 90)
    assert mirrored > others + 0.2


def test_injected_motion_is_recovered(shared):
    image, rng = nib.load(shared / RUN), np.random.default_rng(0)
    still, centre = image.dataobj[..., 20].astype("f4"), (image.affine @ [40, 40, 17, 1])[:3]
    truth = np.c_[rng.uniform(-2, 2, (9, 3)), np.radians(rng.uniform(-2, 2, (9, 3)))]
    truth[4], volumes = 0, []
    for shift, turn in zip(truth[:, :3], Rotation.from_rotvec(truth[:, 3:]).as_matrix(), strict=True):
        moved = nib.affines.from_matvec(turn, centre + shift - turn @ centre)
        to_source = np.linalg.inv(moved @ image.affine) @ image.affine
        volumes.append(ndimage.affine_transform(still, to_source, mode="nearest") + rng.normal(0, 3, still.shape))
    run = Volume(torch.tensor(np.array(volumes), dtype=torch.float32), image.affine)
    transforms = motion.estimate_motion(run)
    error = np.abs(motion.motion_parameters(transforms, centre) - truth)
    print(error[:, :3].max(), np.degrees(error[:, 3:].max()))
    assert error[:, :3].max() < 0.2
    assert np.degrees(error[:, 3:].max()) < 0.2
    before = run.data.std(0).mean()
    assert motion.realign(run, transforms).data.std(0).mean() < 0.6 * before


def test_slice_timing_brings_slices_into_step():
    times = np.array([0, 1, 0.5, 1.5])
    waves = np.sin(0.3 * (2 * np.arange(60)[:, None] + times))[:, None, None]
    run = motion.correct_slice_timing(Volume(torch.tensor(waves), np.eye(4)), times, axis=2, tr=2)
    np.testing.assert_allclose(
        run.data[2:-2, 0, 0], np.sin(0.3 * (2 * np.arange(2, 58) + 0.75))[:, None].repeat(4, 1), atol=0.01
    )


def test_fmriprep_signals_agree_with_nilearn_and_a_lost_region_keeps_its_place(shared, atlas, tmp_path):
    labels = nib.load(atlas).slicer[::5, ::5, ::5]
    regions, rng = np.asarray(labels.dataobj), np.random.default_rng(0)
    table = pd.read_csv(shared / CONFOUNDS, sep="\t")
    voxels = (500 + rng.normal(0, 9, (117, len(table)))[regions]).astype("f4")
    voxels[regions == 0] = voxels[regions == 21] = np.nan
    path = save(tmp_path / "sub-1_task-rest_space-MNI152NLin2009cAsym_desc-preproc_bold.nii", voxels, labels.affine)
    settings = bold.BoldSettings(max_displacement=99, min_seconds=60)
    ours = bold.bold_signals(
        path, t1=None, confounds=shared / CONFOUNDS, tr=0.75, atlas=atlas, settings=settings
    ).series
    raw = NiftiLabelsMasker(labels, standardize=None).fit_transform(
        nib.Nifti1Image(np.nan_to_num(voxels[..., 10:]), labels.affine)
    )
    options = {"t_r": 0.75, "high_pass": 0.01, "low_pass": 0.1, "standardize": "zscore_sample"}
    theirs = signal.clean(raw[:, :90].astype(float), confounds=table[list(bold.NUISANCE)][10:].to_numpy(), **options)
    assert np.flatnonzero(np.isnan(ours).any(0)).tolist() == [20]
    np.testing.assert_allclose(np.delete(ours, 20, 1), np.delete(theirs, 20, 1), atol=2e-3)


def test_a_run_that_never_lies_still_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ScanError, match="of the run is usable"):
        bold.clean(rng.normal(size=(200, 90)), rng.normal(size=(200, 8)), 2, bold.BoldSettings())


@pytest.mark.parametrize(
    ("given", "timing", "message"),
    [
        (None, {"HeaderTime": 1}, "unknown"),
        (3, {"RepetitionTime": 2}, "but the sidecar"),
        (None, {"RepetitionTime": 2000}, "seconds"),
    ],
)
def test_the_repetition_time_is_never_assumed(given, timing, message):
    with pytest.raises(ScanError, match=message):
        bold.repetition_time(given, timing, [])


@pytest.mark.parametrize("jumps", [[40, 159], [1, 2, 199], list(range(5, 200, 5))])
@pytest.mark.parametrize("spike", [500, np.nan])
def test_what_a_censored_volume_holds_changes_nothing(jumps, spike):
    rng = np.random.default_rng(0)
    series, confounds = rng.normal(size=(200, 90)), rng.normal(0, 0.001, (200, 8))
    confounds[:, 0] += np.isin(np.arange(200), jumps).cumsum()
    calm = bold.clean(series, confounds, 2, bold.BoldSettings()).series
    series[jumps], confounds[jumps, 6:] = spike, spike
    np.testing.assert_array_equal(bold.clean(series, confounds, 2, bold.BoldSettings()).series, calm)
    assert len(calm) == 200 - len(jumps)
    assert abs(np.corrcoef(calm.T)[np.triu_indices(90, 1)].mean()) < 0.02


def test_a_censored_volume_of_a_raw_run_reaches_no_other(shared, atlas, tmp_path):
    image, steps = nib.load(shared / RUN), open_model().recipe.t1_steps
    t1 = aligned_t1(shared / "bold" / "sub-02_T1w.nii.gz", space="native", steps=steps, cache=Cache())
    shutil.copy(shared / RUN.replace(".nii.gz", ".json"), tmp_path / "run.json")
    voxels, found = image.get_fdata(dtype="f4")[..., :70], []
    voxels[..., 40] = np.roll(voxels[..., 40], 1, 1)  # the middle of what is left, and moved by a voxel
    for _ in range(2):
        path, settings = save(tmp_path / "run.nii", voxels, image.affine), bold.BoldSettings(min_seconds=80)
        found.append(bold.bold_signals(path, t1=t1, confounds=None, tr=None, atlas=atlas, settings=settings))
        voxels[:40, :, :, 40] *= 3
        voxels[30:50, 30:50, 15, 40] = np.nan
    assert np.flatnonzero(found[1].displacement > 0.5).tolist() == [30, 31]
    np.testing.assert_allclose(found[1].series, found[0].series, atol=1e-4)
