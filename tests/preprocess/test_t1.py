import json
import tarfile

import nibabel as nib
import numpy as np
import pandas as pd
import pydicom
import pytest
import SimpleITK as sitk
import torch
from nibabel.processing import resample_from_to
from scipy import ndimage
from scipy.spatial.transform import Rotation

from adstage.preprocess import correction
from adstage.preprocess.reading import read_volume
from adstage.preprocess.template import template
from adstage.preprocess.transforms import MaskBraind
from adstage.study.simulate import simulated_brain
from support import ROOT, adstage, predictions, save

HEAD = "OAS1_0019_MR1_mpr-1_anon"


def r(a, b):
    return np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]


@pytest.fixture(scope="module")
def heads(shared, atlas, tmp_path_factory):
    out = tmp_path_factory.mktemp("heads")
    adstage("preprocess", shared / "oasis1" / "heads", "--out", out / "mni", "--threads", 2)
    adstage("predict", shared / "oasis1" / "heads", "--atlas", atlas, "--out", out / "predicted")
    return out


def test_each_head_matches_its_own_slab(shared, heads):
    aligned = sorted((heads / "mni").glob("*_mni.nii.gz"))
    assert len(aligned) == 6
    for path in aligned:
        slab = nib.load(shared / "oasis1" / "slabs" / f"{path.name[:13]}.nii.gz")
        ours = resample_from_to(nib.load(path), slab, order=1).get_fdata()
        print(path.name, match := r(ours[32:144, :, 36:130], slab.get_fdata()[32:144, :, 36:130]))
        assert match >= 0.9


def test_the_shipped_model_gives_a_head_and_its_slab_the_same_answer(shared, heads, tmp_path):
    raw = predictions(heads / "predicted")["p_impaired"]
    slabs = [shared / "oasis1" / "slabs" / f"{name[:13]}.nii.gz" for name in raw.index]
    adstage("predict", *slabs, "--space", "mni", "--explain", 0, "--out", tmp_path)
    ready = predictions(tmp_path)["p_impaired"][raw.index.str[:13]]
    print(raw.to_numpy(), ready.to_numpy())
    np.testing.assert_allclose(raw, ready, atol=0.1)
    assert np.ptp(raw.filter(like="0179")) <= 0.1


def test_a_heads_map_lies_on_its_own_grid_and_its_report_names_regions(shared, heads):
    heat = nib.load(heads / "predicted" / "gradcam" / f"{HEAD}.nii.gz")
    head = nib.load(shared / "oasis1" / "heads" / f"{HEAD}.nii.gz")
    assert heat.shape == head.shape
    np.testing.assert_allclose(heat.affine, head.affine)
    page = (heads / "predicted" / "scan_reports" / f"{HEAD}.html").read_text()
    assert "Hippocampus_" in page
    assert "development estimate" in page


def test_the_same_head_saved_otherwise_gives_the_same_result(shared, heads, tmp_path):
    head, folder = nib.load(shared / "oasis1" / "heads" / f"{HEAD}.nii.gz"), tmp_path / "in"
    voxels, tilt = head.get_fdata(dtype="f4"), np.eye(4)
    turned = nib.Nifti1Image(voxels, head.affine).as_reoriented([[2, 1], [0, -1], [1, -1]])
    tilt[:3] = np.c_[Rotation.from_euler("xyz", [25, -15, 20], degrees=True).as_matrix(), [900, -700, 500]]
    save(folder / "tilted.nii", np.where(voxels == 0, np.nan, voxels * 1e-4)[..., None], tilt @ head.affine)
    save(folder / "sideways.nii", voxels, head.affine[[1, 2, 0, 3]])
    nib.save(nib.MGHImage(np.asarray(turned.dataobj) * 300, turned.affine), folder / "turned.mgz")
    nib.save(nib.AnalyzeImage(voxels, head.affine), folder / "analyze.hdr")
    sitk.WriteImage(sitk.ReadImage(head.get_filename()), folder / "itk.nrrd")
    adstage("preprocess", folder, "--out", tmp_path / "mni")
    adstage("predict", folder, "--explain", 0, "--out", tmp_path / "predicted")
    first = nib.load(heads / "mni" / f"{HEAD}_mni.nii.gz").get_fdata()
    matches = {path.name: r(nib.load(path).get_fdata(), first) for path in (tmp_path / "mni").glob("*.nii.gz")}
    found = predictions(tmp_path / "predicted")
    change = found["p_impaired"] - predictions(heads / "predicted")["p_impaired"][HEAD]
    print(matches, change)
    assert len(matches) == 5
    assert min(matches.values()) >= 0.98
    assert change.abs().max() <= 0.03
    assert "left and right are not certain" in found["warnings"]["sideways"]


@pytest.mark.parametrize("name", ["colin27", "mne_ecog"])
def test_the_mask_matches_the_reference(shared, name):
    truth = read_volume(shared / "heads" / f"{name}_brain.nii.gz").volume
    found = MaskBraind()({"image": read_volume(shared / "heads" / f"{name}_T1w.nii.gz").volume})
    ours, theirs = found["image"].holding(found["mask"]).on(truth.grid, "nearest").data > 0, truth.data > 0
    print(dice := float(2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())))
    assert dice >= 0.92


def test_bad_scans_get_their_cause_and_do_not_stop_the_good(shared, tmp_path, refused):
    source, folder = shared / "oasis1" / "heads" / f"{HEAD}.nii.gz", tmp_path / "in"
    head = nib.load(source)
    voxels = head.get_fdata(dtype="f4")
    save(folder / "noise.nii", np.random.default_rng(0).random((128,) * 3, "f4"), np.diag([2, 2, 2, 1]))
    save(folder / "empty.nii", np.zeros((99,) * 3, "u1"))
    save(folder / "half.nii", voxels[:, :125], head.affine)
    save(folder / "one_side.nii", voxels * (np.arange(128) < 64)[:, None, None], head.affine)
    colin = nib.load(shared / "heads" / "colin27_brain.nii.gz")
    save(
        folder / "inverted.nii", np.where(colin.get_fdata() > 0, 170 - colin.get_fdata(), 0).astype("f4"), colin.affine
    )
    (folder / "bold.nii.gz").symlink_to(shared / "bold" / "sub-02_task-objectcategories_bold.nii.gz")
    (folder / "cut.nii.gz").write_bytes(source.read_bytes()[:900_000])
    header = nib.Nifti1Header()
    header.set_data_shape((30000,) * 3)
    (folder / "huge.nii").write_bytes(header.binaryblock + bytes(999))
    save(folder / "template.nii", template().data, template().affine)
    shrunk = simulated_brain(2.0, np.random.default_rng(0), spacing=1.5)
    save(folder / "atrophy.nii", shrunk.data, shrunk.affine)
    (folder / "stripped.nii.gz").symlink_to(shared / "heads" / "mne_ecog_brain.nii.gz")
    assert "8 of 11 scans" in refused("preprocess", folder, "--out", tmp_path / "out")
    status = pd.read_csv(tmp_path / "out" / "qc.csv").set_index("scan")["status"]
    print(status.to_dict())
    assert status[["template", "atrophy", "stripped"]].tolist() == ["ok"] * 3
    causes = {
        "noise": "noise",
        "empty": "empty",
        "bold": "4D",
        "cut": "truncated",
        "huge": "size limit",
        "inverted": "not a T1w",
    }
    assert all(cause in status[name] for name, cause in causes.items())
    assert status[["half", "one_side"]].str.contains("covers only|part of the head").all()
    assert len(list((tmp_path / "out").glob("*_mni.nii.gz"))) == 3


def test_thick_dicom_converts_is_flagged_and_leaks_no_identity(shared, tmp_path, refused):
    with tarfile.open(shared / "heads" / "siemens_thickslice_HFS_T1w.tar.xz") as archive:
        archive.extractall(tmp_path / "in", filter="data")
    adstage("preprocess", tmp_path / "in", "--out", tmp_path / "out" / "mni")
    assert "thick slices (4.8 mm)" in pd.read_csv(tmp_path / "out" / "mni" / "qc.csv")["warnings"].item()
    assert "4.8 mm thick" in refused("predict", tmp_path / "in", "--out", tmp_path / "out" / "predicted")
    header = pydicom.dcmread(next((tmp_path / "in").rglob("*.dcm")))
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.suffix != ".gz"]
    written += [nib.load(path).header.binaryblock for path in (tmp_path / "out").rglob("*.nii.gz")]
    for secret in (header.PatientID, header.StudyDate):  # its PatientName is also the name of its folder
        assert not any(str(secret).encode() in content for content in written)


def test_corrections_remove_most_of_an_added_bias_and_noise():
    truth = template().coarser(2).data
    mask, rng = torch.from_numpy(ndimage.binary_erosion(truth > 0.2)), torch.Generator().manual_seed(0)
    spoiled = truth * torch.linspace(0.6, 1.4, len(truth))[:, None, None] + 0.05 * torch.randn(
        truth.shape, generator=rng
    )
    flat = spoiled / correction.bias_field(spoiled, mask)
    clean = correction.denoise(flat, correction.noise_level(flat, mask))
    errors = [float((image - truth)[mask].std()) for image in (spoiled, flat, clean)]
    assert errors[1] < 0.6 * errors[0]
    assert errors[2] < 0.9 * errors[1]


def test_preprocess_and_train_declare_the_same_steps():
    first, second = (json.loads((ROOT / "configs" / f"{name}.json").read_text()) for name in ("train", "preprocess"))
    assert first["t1_steps"] == second["t1_steps"]
