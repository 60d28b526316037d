"""Real scans of people whom the segmenter was not trained on."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigWorkflow
from nilearn.datasets import MNI152_FILE_PATH

from adstage.anatomy import plausibility, segmenter
from adstage.anatomy.change import changes, with_totals
from adstage.anatomy.volumes import NAMES, MeasureScan
from adstage.cohort.scans import Scan
from adstage.errors import ScanError
from adstage.machine import parallel_map
from adstage.preprocess.cache import Cache
from anatomy import TRAINED, dice
from planting import with_smaller_hippocampi
from support import ROOT, save


def measured(*paths, space="native"):
    return parallel_map(MeasureScan(Cache()), [Scan(path.name, "p", (path,), space=space) for path in paths], label="")


@pytest.fixture(scope="module")
def rescans(shared):
    assert "OAS1_0111" not in TRAINED
    return measured(*sorted((shared / "labelled" / "t1").glob("OAS1_0111_*")))


def test_the_segmentation_is_the_manual_one_on_the_scans_own_grid(rescans):
    found = pd.DataFrame(map(dice, rescans)).mean()
    assert (found[["hippocampus", "amygdala", "lateral_ventricle"]] > [0.85, 0.78, 0.88]).all(), found
    own = rescans[0]
    assert own.warnings == []
    for name in ("hippocampus_left", "hippocampus_right", "lateral_ventricle_left"):
        assert own.volumes[name] == pytest.approx((own.labels().data == segmenter.NUMBERS[name]).sum().item(), rel=0.06)
    assert own.volumes["intracranial"] == pytest.approx(1_711_000, rel=0.06)  # OASIS's eTIV


def test_a_rescan_is_no_change_and_a_planted_loss_is_found(rescans, tmp_path):
    plain = changes(list(enumerate(rescans)))["hippocampus"]
    assert abs(plain.percent) < 2
    assert plain.verdict == "no change"
    path = rescans[1].scan.images[0]
    labels = np.asarray(nib.load(path.parents[1] / "labels" / path.name).dataobj)
    (smaller,) = measured(with_smaller_hippocampi(path, [labels == 47, labels == 48], 0.04, tmp_path / "smaller.nii"))
    assert changes([(0, rescans[0]), (1, smaller)])["hippocampus"].percent == pytest.approx(-4, abs=2)


def test_volumes_follow_the_header_and_sides_follow_the_head(rescans, tmp_path):
    image, own = nib.load(rescans[0].scan.images[0]), rescans[0].volumes
    turned = nib.Nifti1Image(image.get_fdata(dtype=np.float32), np.diag([-0.9, 0.9, 0.9, 1]) @ image.affine)
    turned = turned.as_reoriented([[2, -1], [0, 1], [1, -1]])
    (found,) = measured(save(tmp_path / "mirrored.nii", 37 * turned.dataobj, turned.affine))
    for name in ("hippocampus", "lateral_ventricle"):
        for side, other in [("left", "right"), ("right", "left")]:
            assert found.volumes[f"{name}_{side}"] == pytest.approx(0.9**3 * own[f"{name}_{other}"], rel=0.025)


def test_2_mm_voxels_on_another_scanner_give_the_volume_of_1_mm(shared):
    fine, coarse = measured(*(shared / "ixi" / folder / "IXI296.nii.gz" for folder in ("fine", "t1")))
    assert with_totals(coarse.volumes)["hippocampus"] == pytest.approx(
        with_totals(fine.volumes)["hippocampus"], rel=0.05
    )


def test_a_slab_has_no_volume_but_its_part_follows_freesurfers(shared):
    theirs = pd.read_csv(shared / "oasis1" / "freesurfer_volumes.csv", index_col="subject")
    people = [name for name in pd.read_csv(shared / "oasis1" / "cohort.csv")["subject"] if name in theirs.index]
    theirs = theirs.loc[[name for name in people if name not in TRAINED][::4]]
    slabs = measured(*(shared / "oasis1" / "slabs" / f"{name}_MR1.nii.gz" for name in theirs.index), space="mni")
    assert all(own.volumes == {} and "not wholly in view" in " ".join(own.warnings) for own in slabs)
    for name, column, least in [("hippocampus", "Hippocampus", 0.7), ("temporal_horn", "Inf-Lat-Vent", 0.85)]:
        shares = theirs.filter(like=column).sum(axis=1) / theirs["eTIV"]
        assert np.corrcoef([with_totals(own.parts)[name] for own in slabs], shares)[0, 1] > least


@pytest.mark.parametrize("padded", [False, True])
def test_only_what_a_cut_leaves_whole_has_a_volume(tmp_path, padded):
    image = nib.load(MNI152_FILE_PATH)
    voxels = image.get_fdata(dtype=np.float32)
    voxels[:, :, 90:] = 0  # above z = 18, through the lateral ventricles
    (own,) = measured(save(tmp_path / "cut.nii", voxels if padded else voxels[:, :, :90], image.affine), space="mni")
    assert own.status != "ok" if padded and not own.volumes else "hippocampus_left" in own.volumes
    assert not {"lateral_ventricle_left", "lateral_ventricle_right", *NAMES[-3:]} & own.volumes.keys()


def test_an_aligned_brain_is_known_without_being_declared():
    (own,) = measured(ROOT / MNI152_FILE_PATH)
    assert own.facts["space"] == "mni"
    assert "template space" in own.warnings[-1]


def test_an_implausible_segmentation_is_never_a_silent_number(rescans):
    own = rescans[0]
    figures = own.facts["plausibility"]

    def doubts(name="hippocampus_left", factor=1.0, **changed):
        sizes = [found | {name: factor * found[name]} for found in (own.volumes, own.in_template)]
        return " ".join(plausibility.doubts(figures | {name: figures.get(name, {}) | changed}, *sizes))

    assert doubts() == ""
    assert "times the other" in doubts(factor=0.6)
    assert "several pieces" in doubts(one_piece=0.6)
    assert "brightness" in doubts(intensity=0.2)
    assert "uncertain" in doubts(certainty=0.4)
    assert "voxel size" in doubts("intracranial", 0.5)
    with pytest.raises(ScanError, match="segmentation failed"):
        doubts(factor=0.1)


def damaged(own, tmp_path, change):
    path = own.scan.images[0]
    image, labels = nib.load(path), np.asarray(nib.load(path.parents[1] / "labels" / path.name).dataobj)
    change(voxels := image.get_fdata(dtype=np.float32), labels)
    return measured(save(tmp_path / "damaged.nii", voxels, image.affine))[0]


def test_a_resected_hippocampus_has_no_volume_and_leaves_the_others_as_it_was(rescans, tmp_path):
    def resect(voxels, labels):
        offsets = np.indices(labels.shape).T - np.argwhere(labels == 48).mean(0)
        voxels[(np.linalg.norm(offsets, axis=-1).T < 20) & (voxels > 0)] = np.quantile(voxels[labels == 52], 0.3)

    own = damaged(rescans[0], tmp_path, resect)
    assert "hippocampus_left" not in own.volumes
    assert own.volumes["hippocampus_right"] == pytest.approx(rescans[0].volumes["hippocampus_right"], rel=0.04)


def test_blank_slices_are_refused(rescans, tmp_path):
    def blank(voxels, labels):
        voxels[:, int(np.argwhere(labels == 48)[:, 1].mean()) + np.arange(2)] = 0

    assert "2 of its slices through the brain are blank" in damaged(rescans[0], tmp_path, blank).status


@pytest.mark.parametrize("part", ["structures", "tissues"])
def test_the_config_trains_the_networks_that_ship(shared, tmp_path, part):
    people = pd.read_csv(ROOT / "data_lists" / "segmenter.csv").groupby("teach").head(1)
    people.to_csv(tmp_path / "people.csv")
    options = {"data": str(shared), "people": str(tmp_path / "people.csv"), "out": str(tmp_path), "part": part}
    options |= {"epochs": 1, "steps_per_epoch": 3, "initialize": []}
    workflow = ConfigWorkflow(str(ROOT / "configs" / "segmenter.json"), logging_file=False, **options)
    workflow.initialize()
    workflow.run()
    trained, shipped = (torch.load(folder / f"{part}.pt") for folder in (tmp_path, ROOT / "bundle" / "anatomy"))
    assert {name: own.shape for name, own in trained.items()} == {name: own.shape for name, own in shipped.items()}
    assert all(own.isfinite().all() for own in trained.values())
    assert trained["curves"].any()
    assert sum(path.stat().st_size for path in (ROOT / "bundle" / "anatomy").iterdir()) < 10e6
