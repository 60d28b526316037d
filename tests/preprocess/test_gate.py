import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage

from adstage.cohort.scans import Scan
from adstage.errors import ScanError
from adstage.model.inputs import PrepareScan
from adstage.model.store import open_model
from adstage.preprocess import gate
from adstage.preprocess.background import with_dark_background
from adstage.preprocess.geometry import Volume
from adstage.preprocess.reading import read_volume
from adstage.preprocess.template import template
from adstage.study.simulate import simulated_brain
from impostors import ball, impostors, variations
from support import SMALL, adstage, edited, predictions, probabilities, save, write_dicom


def statuses(made, affine, folder):
    prepare = PrepareScan(open_model().recipe, cache_dir=folder / "cache")
    paths = ((name, save(folder / f"{name}.nii", np.asarray(voxels, "f4"), affine)) for name, voxels in made)
    return {name: prepare(Scan(name, name, (path,), space="mni")).status for name, path in paths}


@pytest.fixture(params=["slab", "whole brain"])
def brain(request, shared):
    if request.param == "slab":
        return read_volume(shared / "oasis1" / "slabs" / "OAS1_0021_MR1.nii.gz").volume
    return read_volume(shared / "heads" / "colin27_brain.nii.gz").volume.coarser(2)


def test_nothing_but_an_aligned_and_intact_t1w_is_prepared(brain, tmp_path):
    found = statuses(impostors(brain), brain.affine, tmp_path)
    for name in ("patch of noise", "noisy amyloid PET"):  # caught in some brains only: limits that the manual states
        del found[name]
    assert [name for name, status in found.items() if status == "ok" or "could not be" in status] == []
    assert "mask or a label map" in found["mask"]
    assert "not brighter" in found["inverted"]
    assert "not aligned" in found["upside down"]
    assert "PET" in found["amyloid PET"]
    assert "missing or out of place near MNI (-" in found["left hippocampus removed"]


def test_a_t1w_passes_however_it_was_scaled_masked_or_spoiled(brain, tmp_path):
    found = statuses(variations(brain), brain.affine, tmp_path)
    assert {name: status for name, status in found.items() if status != "ok"} == {}


def test_every_real_slab_passes_without_a_warning(shared):
    region, slabs = open_model().recipe.layout.region, sorted((shared / "oasis1" / "slabs").iterdir())
    assert len(slabs) == 399
    for path in slabs:
        slab = read_volume(path).volume
        assert gate.admit(slab, slab.grid, region)[1] == [], path.name


@pytest.mark.parametrize("severity", [1, 2])
def test_simulated_atrophy_is_no_gap(severity):
    shrunk = simulated_brain(severity, np.random.default_rng(severity))
    assert gate.admit(shrunk, shrunk.grid, shrunk.grid)[1] == []


def test_a_box_around_one_hippocampus_passes_and_one_outside_the_brain_does_not(shared):
    colin = read_volume(shared / "heads" / "colin27_T1w.nii.gz").volume
    box = colin.cropped(colin.grid.box_around(np.array([[5, -45, -35], [55, 5, 10]])))
    assert gate.admit(box, box.grid, box.grid)[1] == []
    away = box.moved(nib.affines.from_matvec(np.eye(3), [0, 300, 0]))
    with pytest.raises(ScanError, match="too little of it in the brain"):
        gate.admit(away, away.grid)


def test_an_unaligned_head_and_thick_slices_are_refused_as_mni(shared, tmp_path, refused):
    thick = nib.load(shared / "heads" / "colin27_T1w.nii.gz").slicer[:, :, ::5]
    scans = [shared / "bold" / "sub-02_T1w.nii.gz", save(tmp_path / "thick.nii", thick.dataobj, thick.affine)]
    refused("predict", *scans, "--space", "mni", "--out", tmp_path / "out")
    unaligned, coarse = predictions(tmp_path / "out")["status"]
    assert "not aligned" in unaligned
    assert "5.0 mm thick" in coarse


def uni_image(head):
    """A simulated MP2RAGE: the head's contrast where there is signal, and noise over the whole range elsewhere."""
    signal = ndimage.binary_opening(head > 0.15 * head.max())
    noise = np.random.default_rng(0).uniform(0, 4095, head.shape)
    return np.where(signal, 4095 * (head / np.percentile(head, 99.5)).clip(0, 1), noise)


@pytest.fixture(scope="module")
def native(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    head, brain = (read_volume(shared / "heads" / f"colin27_{n}.nii.gz").volume for n in ("T1w", "brain"))
    voxels, stripped, inside = head.data.numpy(), brain.data.numpy(), brain.data.numpy() > 0
    made = {
        "plain": voxels,
        "standardised": inside * (stripped - stripped[inside].mean()) / stripped[inside].std(),
        "uni": uni_image(voxels),
        "temporal": np.where(ball(head, (-34, -18, -20), 20), 20, voxels),
        "frontal": voxels * ~ball(head, (0, 72, 0), 42),
    }
    for name, values in made.items():
        save(folder / "in" / f"{name}.nii", values.astype("f4"), head.affine)
    coarse = head.coarser(4)  # at four fifths of its size, 3.2 mm
    save(folder / "in" / "coarse.nii", coarse.data, np.diag([0.8, 0.8, 0.8, 1]) @ coarse.affine)
    save(folder / "in" / "small.nii", voxels, np.diag([0.6, 0.6, 0.6, 1]) @ head.affine)
    save(folder / "in" / "white.nii", template("wm").data, template().affine)
    (folder / "in" / "pet.nii.gz").symlink_to(shared.parent / "cases" / "amyloid_pet.nii.gz")
    write_dicom(folder / "in" / "dicom", coarse.data.numpy(), coarse.affine, "AV45", Modality="PT")
    adstage("predict", folder / "in", "--explain", 0, "--out", folder / "out", status=1)
    return predictions(folder / "out").fillna({"warnings": ""})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("white", "white-matter"),
        ("pet", "PET"),
        ("dicom", "modality is PT"),
        ("temporal", "in the model's region, brain tissue is missing"),
        ("small", "not an adult human"),
    ],
)
def test_a_raw_scan_that_the_model_cannot_know_gets_its_cause(native, name, cause):
    assert cause in native["status"][name]
    assert np.isnan(native["p_impaired"][name])


def test_a_small_heads_voxels_are_measured_before_it_is_scaled(native):
    assert native["status"]["coarse"] == "ok"


def test_a_gap_outside_the_models_region_is_a_warning(native):
    assert native["status"]["frontal"] == "ok"
    assert "brain tissue is missing" in native["warnings"]["frontal"]
    assert native["warnings"]["plain"] == ""


@pytest.mark.parametrize("name", ["standardised", "uni"])
def test_a_bright_background_does_not_change_the_answer(native, name):
    assert native["p_impaired"][name] == pytest.approx(native["p_impaired"]["plain"], abs=0.08)


def test_an_ordinary_background_and_pure_noise_are_left_alone():
    noise = Volume(torch.rand(40, 40, 40, generator=torch.Generator().manual_seed(0)), np.eye(4))
    assert with_dark_background(template()) is template()
    assert with_dark_background(noise) is noise


def test_training_leaves_out_what_the_gate_refuses(cohort, tmp_path):
    first = nib.load(cohort.parent / "t1" / "sim-001.nii.gz")
    flipped = save(tmp_path / "flipped.nii", first.get_fdata()[:, :, ::-1], first.affine)
    table = edited(cohort, tmp_path, lambda table: table.assign(image=[flipped, *table["image"][1:]]))
    adstage("train", "--data", table, "--out", tmp_path / "run", *SMALL["xfasnet"], "--explain", 0)
    assert "not aligned" in pd.read_csv(tmp_path / "run" / "exclusions.csv")["reason"].item()


def test_a_model_of_grey_matter_maps_remembers_that_and_refuses_t1w(cohort, tmp_path, refused):
    def as_map(path):
        image = nib.load(path)
        grey = np.exp(-(((image.get_fdata() - 125) / 25) ** 2))
        return save(tmp_path / "maps" / path.rpartition("/")[2], grey.astype("f4"), image.affine)

    table = edited(cohort, tmp_path, lambda table: table.assign(image=table["image"].map(as_map)))
    command = ["train", "--data", table, *SMALL["xfasnet"], "--explain", 1, "--out", tmp_path / "run"]
    assert "--image-kind" in refused(*command)
    adstage(*command, "--image-kind", "grey-matter")
    assert len(predictions(tmp_path / "run")) == 6
    grey = nib.load(tmp_path / "maps" / "sim-002.nii.gz")
    flipped = save(tmp_path / "flipped.nii", grey.get_fdata()[:, ::-1], grey.affine)
    scans = [grey.get_filename(), cohort.parent / "t1" / "sim-003.nii.gz", flipped]
    refused("predict", *scans, "--space", "mni", "--run", tmp_path / "run", "--out", tmp_path / "out")
    kept, t1w, unlike = predictions(tmp_path / "out")["status"]
    assert (kept, probabilities(tmp_path / "out").notna().sum().max()) == ("ok", 1)
    assert "this is a T1w, but the model reads images of the kind 'grey-matter'" in t1w
    assert "does not look like" in unlike
