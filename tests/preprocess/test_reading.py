import gzip
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch

from adstage.cohort.cohort import find_scans
from adstage.errors import ScanError
from adstage.preprocess.cache import Cache, stamp
from adstage.preprocess.geometry import Volume
from adstage.preprocess.reading import read_volume
from support import save, write_dicom

VOXELS = np.random.default_rng(0).integers(1, 999, (12, 14, 16)).astype(np.float32)
AFFINE = np.array([[2, 0, 0, -9], [0, 3, 0, 20], [0, 0, 1.5, 7], [0, 0, 0, 1.0]])
SHEARED = AFFINE + np.array([[0, 0.3, 0, 0], [0, 0, 0.2, 0], [0.1, 0, 0, 0], [0, 0, 0, 0]])


def assert_same_place(path, affine=AFFINE):
    truth = Volume(torch.from_numpy(VOXELS), affine)
    torch.testing.assert_close(read_volume(path).volume.on(truth.grid).data, truth.data, atol=0.05, rtol=0)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair, nib.MGHImage])
def test_nibabel_formats_keep_a_sheared_geometry(tmp_path, kind):
    kind(VOXELS, SHEARED).to_filename(path := tmp_path / f"a{kind.valid_exts[0]}")
    assert_same_place(path, SHEARED)


@pytest.mark.parametrize("ending", ["nrrd", "nhdr", "mha", "mhd"])
def test_itk_formats_keep_left_and_right(tmp_path, ending):
    turned = nib.Nifti1Image(VOXELS, AFFINE).as_reoriented([[1, -1], [2, 1], [0, -1]])
    sitk.WriteImage(sitk.ReadImage(save(tmp_path / "a.nii", turned.dataobj, turned.affine)), tmp_path / f"a.{ending}")
    assert_same_place(tmp_path / f"a.{ending}")


def test_a_sheared_nrrd_is_read(tmp_path):
    header = {"space": "right-anterior-superior", "space directions": SHEARED[:3, :3].T, "space origin": SHEARED[:3, 3]}
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS, header)
    assert_same_place(tmp_path / "a.nrrd", SHEARED)


def test_a_fourth_axis_of_one_and_nans_are_tolerated(tmp_path):
    loaded = read_volume(save(tmp_path / "a.nii", np.where(VOXELS > 990, np.nan, VOXELS)[..., None]))
    np.testing.assert_array_equal(loaded.voxels, np.where(VOXELS > 990, 0, VOXELS))
    assert "not finite" in loaded.warnings[0]


def test_the_sform_wins_with_a_warning_and_no_orientation_is_refused(tmp_path):
    image = nib.Nifti1Image(VOXELS, AFFINE)
    image.set_qform(np.diag([-2, 3, 1.5, 1]), 1)
    image.to_filename(tmp_path / "a.nii")
    assert_same_place(tmp_path / "a.nii")
    assert "disagree" in read_volume(tmp_path / "a.nii").warnings[0]
    nib.Nifti1Image(VOXELS, None).to_filename(tmp_path / "b.nii")
    with pytest.raises(ScanError, match="no orientation"):
        read_volume(tmp_path / "b.nii")


def test_the_t1w_is_chosen_among_a_studys_series_and_no_identity_is_kept(tmp_path):
    write_dicom(tmp_path / "study" / "a", VOXELS[::-1], AFFINE, "t2_flair", number=9)
    write_dicom(tmp_path / "study" / "b", VOXELS, AFFINE, "MPRAGE", number=4)
    (scan,) = find_scans(tmp_path).scans
    assert_same_place(scan.images[0])
    assert read_volume(scan.images[0]).source == "DICOM series 4 (MPRAGE, 12 x 14 x 16) of 2"


def test_a_series_with_a_missing_slice_is_refused(tmp_path):
    with pytest.raises(ScanError, match="missing, repeated or unevenly spaced"):
        read_volume(write_dicom(tmp_path, VOXELS, AFFINE, "MPRAGE", skip=[5]))


def test_the_cache_follows_the_input_and_keeps_nothing_of_a_failure(tmp_path):
    cache, header = Cache(tmp_path / "cache"), save(tmp_path / "a.hdr", VOXELS)

    def total():
        return cache.get(stamp([header]), lambda: ({}, {"sum": float(read_volume(header).voxels.sum())})).facts["sum"]

    before = total()
    assert cache.get(stamp([header]), lambda: pytest.fail("computed twice")).facts["sum"] == before
    (tmp_path / "a.img").write_bytes((2 * VOXELS).tobytes("F"))
    assert total() == 2 * before
    with pytest.raises(TypeError):
        cache.get("broken", lambda: ({"a": VOXELS}, {"not JSON": object()}))
    assert cache.get("broken", lambda: ({}, {"ok": 1})).facts == {"ok": 1}
    assert not list(cache.folder.rglob(".partial*"))


def test_an_enhanced_multiframe_file_keeps_its_geometry(tmp_path):
    with gzip.open(Path(nib.__file__).parent / "nicom" / "tests" / "data" / "philips_mprage.dcm.gz") as stream:
        header = pydicom.dcmread(stream)
    header.PixelData = np.random.default_rng(0).integers(0, 99, len(header.PixelData) // 2, dtype="<u2").tobytes()
    header.save_as(tmp_path / "frames.dcm")
    positions = [
        frame.PlanePositionSequence[0].ImagePositionPatient for frame in header.PerFrameFunctionalGroupsSequence
    ]
    grid = read_volume(tmp_path / "frames.dcm").volume.grid
    assert read_volume(tmp_path).volume.grid.shape == grid.shape
    voxels = nib.affines.apply_affine(np.linalg.inv(grid.affine), np.array(positions, float) * [-1, -1, 1])
    np.testing.assert_allclose(voxels, voxels.round(), atol=0.01)
    assert sorted(np.ptp(voxels.round(), axis=0)) == [0, 0, len(positions) - 1]
