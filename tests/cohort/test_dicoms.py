import shutil
import zipfile

import numpy as np
import pydicom
import pytest

from adstage.cohort.cohort import find_scans
from adstage.errors import ScanError
from adstage.preprocess import dicom
from adstage.preprocess.cache import content_hash
from adstage.preprocess.reading import read_volume
from support import save, write_dicom

VOXELS, AFFINE = np.random.default_rng(0).integers(1, 999, (12, 14, 16)), np.diag([1.0, 1, 1, 1])


def series(folder, name, number, **options):
    return write_dicom(folder, VOXELS + 1000 * number, AFFINE, name, number=number, **options)


def number_read(path):
    return int(read_volume(path).voxels.max()) // 1000


@pytest.mark.parametrize("flat", [True, False])
@pytest.mark.parametrize(
    ("rivals", "chosen"),
    [
        ({2: ("t1_mprage_sag_ipat2_1p0iso", {}), 3: ("t2_space", {})}, 2),
        ({2: ("t1_mprage", {}), 3: ("t1_mprage", {"ContrastBolusAgent": "Gadobutrol"}), 4: ("t1_mprage_POST", {})}, 2),
        (
            {
                2: ("mp2rage_INV1", {}),
                3: ("mp2rage_UNI", {"ImageType": ["DERIVED", "PRIMARY", "M", "UNI"]}),
                4: ("mp2rage_INV2", {}),
            },
            3,
        ),
        (
            {
                2: ("t1", {"MRAcquisitionType": "3D"}),
                3: ("t1", {"MRAcquisitionType": "2D"}),
                4: ("t1", {"Modality": "CT"}),
            },
            2,
        ),
        ({2: ("mprage", {}), 3: ("mprage", {"ImageType": ["ORIGINAL", "PRIMARY", "P"]})}, 2),
        ({2: ("mprage", {}), 3: ("mprage", {})}, 3),
        ({2: ("series", {"FlipAngle": 9}), 3: ("series", {"FlipAngle": 120, "EchoTime": 90})}, 2),
    ],
)
def test_the_plain_t1w_of_a_study_is_read(tmp_path, rivals, chosen, flat):
    for number, (name, tags) in rivals.items():
        series(tmp_path / "study" / ("" if flat else str(9 - number)), name, number, **tags)
    (scan,) = find_scans(tmp_path).scans
    assert number_read(scan.images[0]) == chosen
    assert read_volume(scan.images[0]).warnings == []


def test_a_contrast_scan_that_must_be_used_carries_a_warning(tmp_path):
    enhanced = series(tmp_path / "a", "t1_mprage", 2, ContrastBolusAgent="Gadobutrol")
    for path in (enhanced, save(tmp_path / "sub-1_ce-gad_T1w.nii", VOXELS.astype("f4"))):
        assert read_volume(path).warnings == [dicom.WITH_CONTRAST]


def test_two_kinds_of_t1w_are_put_to_the_user_who_names_a_file(tmp_path):
    for number, name in ((2, "t1_mprage"), (3, "t1_spgr")):
        series(tmp_path, name, number)
    with pytest.raises(ScanError, match="series 3, 2 are different kinds"):
        read_volume(tmp_path)
    assert number_read(next(tmp_path.glob("2_*"))) == 2


def test_two_patients_in_one_folder_are_two_scans(tmp_path):
    for number, name in ((2, "mprage"), (3, "flair"), (4, "mprage")):
        series(tmp_path, name, number, study=f"1.2.{number // 2}", PatientID=f"p{number // 2}")
    images = [scan.images[0] for scan in find_scans(tmp_path).scans]
    assert sorted(map(number_read, images)) == [2, 4]
    assert content_hash(images[:1]) != content_hash(images[1:])
    with pytest.raises(ScanError, match="2 DICOM studies"):
        read_volume(tmp_path)


def test_a_series_is_read_from_any_container(tmp_path):
    folder = series(tmp_path / "cd" / "DICOM", "mprage", 2)
    series(folder, "flair", 3)
    (tmp_path / "cd" / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    (bare := tmp_path / "bare").mkdir()
    for path in folder.glob("2_*"):
        file = pydicom.dcmread(path)
        file.preamble, file.is_implicit_VR = None, True
        del file.file_meta
        file.save_as(bare / path.stem)
    zipped = shutil.make_archive(tmp_path / "zipped" / "study", "zip", tmp_path / "cd")
    expected = read_volume(folder)
    assert number_read(tmp_path) == 2  # with every image twice
    for given in (zipped, tmp_path / "zipped", tmp_path / "cd" / "DICOMDIR", next(folder.glob("2_*")), bare):
        (scan,) = find_scans(given).scans
        loaded = read_volume(scan.images[0])
        np.testing.assert_array_equal(loaded.voxels, expected.voxels)
        np.testing.assert_allclose(loaded.affine, expected.affine)


def test_a_zip_stays_in_its_folder_and_under_the_limit(tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for file in series(tmp_path / "source", "mprage", 2).iterdir():
            archive.writestr(f"{'../' * 9}{tmp_path}/escaped/{file.name}", file.read_bytes())
    assert number_read(path) == 2
    assert not (tmp_path / "escaped").exists()
    (tmp_path / "cut.zip").write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ScanError, match="truncated"):
        read_volume(tmp_path / "cut.zip")
    monkeypatch.setattr(dicom, "MAX_ZIP_BYTES", 1000)
    with pytest.raises(ScanError, match="size limit"):
        read_volume(path)
