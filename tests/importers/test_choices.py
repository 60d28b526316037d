import random
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from adstage.cohort.cohort import find_scans
from support import adstage, imported, make, save, write_dicom

TWO = {"t.csv": "id,diagnosis\nP01,CN\nP02,AD\n"}
BIDS = {"participants.tsv": "participant_id\tage\tdiagnosis\nsub-01\t70\tCN\nsub-02\t89+\tAD\n"}


@pytest.fixture
def cohort_of(tmp_path):
    """The chosen columns of the cohort that these files give, and the reasons for dropping by file."""

    def run(images, tables, *words, columns=("subject", "image", "label")):
        found, dropped = imported(make(make(tmp_path / "in", images), tables), tmp_path, *words)
        found["image"] = found["image"].str.removeprefix("in/")
        reasons = dict(zip(dropped["image"].str.removeprefix(f"{tmp_path}/in/"), dropped["reason"], strict=True))
        return found[list(columns)].values.tolist(), reasons

    return run


def anat(*endings):
    return [f"sub-{n}/anat/sub-{n}_{ending}.nii.gz" for n in ("01", "02") for ending in endings]


@pytest.mark.parametrize(
    "name", ["00{}/scan_1.nii", "subj_{}/scan_1.nii", "batch_1/00{}_t1.nii", "00{}/1/t1.nii", "{}_2020-01-02.nii"]
)
def test_a_number_that_counts_something_else_names_no_person(cohort_of, name):
    found, dropped = cohort_of(
        [name.format(n) for n in range(1, 6)], {"t.csv": "id,diagnosis\n1,AD\n2,CN\n3,CN\n4,AD\n"}
    )
    assert found == [[str(n), name.format(n), label] for n, label in enumerate(["AD", "CN", "CN", "AD"], 1)]
    assert dropped == {name.format(5): "none of the table's ids in its path"}


def test_leading_zeros_count_where_they_tell_people_apart(cohort_of):
    images = ["07/t1.nii", "007/t1.nii", "7/t1.nii", "8/t1.nii", "009/t1.nii", "09/t1.nii", "A_B_t1.nii"]
    found, dropped = cohort_of(images, {"t.csv": "id,diagnosis\n07,CN\n007,AD\n008,CN\n9,AD\nA,CN\nB,AD\n"})
    assert found == [["007", "007/t1.nii", "AD"], ["008", "8/t1.nii", "CN"], ["07", "07/t1.nii", "CN"]]
    assert dropped.keys() == {"7/t1.nii", "009/t1.nii", "09/t1.nii", "A_B_t1.nii"}
    assert dropped["A_B_t1.nii"] == "several of the table's ids in its path: A, B"


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["brain_mask.nii", "flair.nii", "t1.nii"], "t1.nii"),
        (["mri/T1.mgz", "mri/aparc+aseg.mgz", "mri/brain.mgz", "mri/wm.mgz"], "mri/T1.mgz"),
        (["mri/T1.mgz", "mri/orig.mgz", "mri/orig/001.mgz", "mri/orig/002.mgz"], "mri/orig/001.mgz"),
        (["FLAIR/image.nii", "MPRAGE/image.nii", "MPRAGE_post/image.nii"], "MPRAGE/image.nii"),
    ],
)
def test_each_visit_has_one_t1w_and_the_report_says_why(cohort_of, tmp_path, names, chosen):
    found, dropped = cohort_of([f"P0{n}/{name}" for n in (1, 2) for name in names], TWO)
    assert found == [["P01", f"P01/{chosen}", "CN"], ["P02", f"P02/{chosen}", "AD"]]
    assert len(dropped) == 2 * len(names) - 2
    page = (tmp_path / "cohort_report.html").read_text().replace("&#39;", "'")
    assert all(f"{name} ({reason})" in page for name, reason in dropped.items())


def test_class_folders_keep_one_t1w_a_person(cohort_of):
    images = [f"{label}/{n}_{kind}.nii" for label in ("AD", "CN") for n in "ab" for kind in ("flair", "t1", "t1_brain")]
    assert [row[1] for row in cohort_of(images, {})[0]] == [name for name in images if name.endswith("_t1.nii")]


def test_class_folders_of_any_name_are_read_beside_a_table_of_others(cohort_of, capsys):
    assert len(cohort_of(["treated/a.nii", "untreated/b.nii"], TWO)[0]) == 2
    assert "t.csv is not used" in capsys.readouterr().out


def test_a_tie_is_put_to_the_user_who_settles_it(cohort_of, capsys):
    images = ["P01/t1_mprage.nii", "P01/t1_spgr.nii", "P02/t1_spgr.nii", "P02/flair.nii"]
    assert [row[0] for row in cohort_of(images, TWO)[0]] == ["P02"]
    assert "choose with --prefer: P01/t1_mprage.nii, P01/t1_spgr.nii" in capsys.readouterr().out
    assert [row[1] for row in cohort_of(images, TWO, "--prefer", "mprage")[0]] == [images[0], images[2]]
    assert [row[1] for row in cohort_of(images, TWO, "--prefer", "flair")[0]] == [images[3]]


def test_where_names_say_nothing_the_image_decides(cohort, cohort_of, tmp_path):
    for person, (t1, other) in {"P01": "12", "P02": "21"}.items():
        scan = nib.load(cohort.parent / "t1" / f"sim-00{t1}.nii.gz")
        voxels = scan.get_fdata(dtype="f4")
        save(tmp_path / "in" / person / f"scan_{t1}.nii", voxels, scan.affine)
        save(tmp_path / "in" / person / f"scan_{other}.nii", (255 - voxels) * (voxels > 0), scan.affine)
    found, dropped = cohort_of([], TWO, "--space", "mni")
    assert [row[1] for row in found] == ["P01/scan_1.nii", "P02/scan_2.nii"]
    assert set(dropped.values()) == {"the image is not a T1w"}


def test_codes_for_unknown_are_no_ratings_and_no_scores(cohort_of):
    table = {"t.csv": "id,cdr,mmse\nP1,0,-4\nP2,1,20\nP3,9,20\nP4,99,99\nP5,-1,\n"}
    found, dropped = cohort_of([f"P{n}/t1.nii" for n in range(1, 6)], table, columns=["label", "mmse"])
    assert found == [["control", ""], ["impaired", "20"]]
    assert dropped["P3/t1.nii"] == "its CDR is 9, which is not a rating from 0 to 3"


@pytest.mark.parametrize(
    ("column", "cells", "folders"),
    [
        ("visit", ("bl", "m24"), ("Baseline", "2 years")),
        ("visit", ("1", "2"), ("1", "2")),
        ("date", ("2019-01-10", "2021-03-01"), ("20190125", "2021-02-20")),
    ],
)
def test_each_visit_gets_its_own_diagnosis(cohort_of, column, cells, folders):
    table = f"id,{column},diagnosis\nP1,{cells[1]},AD\nP1,{cells[0]},MCI\nP2,{cells[0]},CN\nP3,{cells[0]},CN\nP3,{cells[1]},AD\n"
    images = [f"P1/{folder}/t1.nii" for folder in folders] + ["P2/t1.nii", "P3/t1.nii"]
    found, dropped = cohort_of(images, {"t.csv": table})
    assert [row[1:] for row in found] == [[images[0], "MCI"], [images[1], "AD"], [images[2], "CN"]]
    assert "names no visit" in dropped["P3/t1.nii"]


def test_dicom_studies_are_visits_and_their_dates_are_not_written(cohort_of, tmp_path):
    voxels = np.random.default_rng(0).integers(1, 99, (12, 12, 12))
    for folder, name, date in [("a", "mprage", "20210301"), ("b", "flair", "20210301"), ("c", "mprage", "20190110")]:
        write_dicom(tmp_path / "in" / "P1" / folder, voxels, np.eye(4), name, study=f"1.{date}", StudyDate=date)
    table = {"t.csv": "id,date,diagnosis\nP1,2019-01-20,MCI\nP1,2021-03-09,AD\n"}
    found, _ = cohort_of([], table, columns=["image", "label", "visit"])
    assert found == [["P1/c", "MCI", "study 1"], ["P1/a", "AD", "study 2"]]
    assert not any(
        secret in path.read_text() for path in tmp_path.glob("cohort*") for secret in ("SECRET", "20210301", "2021-03")
    )


@pytest.mark.parametrize(
    ("images", "chosen"),
    [
        (anat("run-1_T1w", "ce-gad_run-1_T1w"), "run-1_T1w"),
        (anat("UNIT1", "inv-1_MP2RAGE", "inv-2_MP2RAGE", "T1map"), "UNIT1"),
        (
            [
                *anat("T1w", "T2starw", "PDw", "part-phase_T1w", "defacemask", "MTR"),
                *("sub-01/pet/sub-01_trc-18FFDG_pet.nii.gz", "sub-01/fmap/sub-01_magnitude1.nii.gz"),
                *("derivatives/strip/sub-01/anat/sub-01_T1w.nii.gz", "sourcedata/sub-02/anat/sub-02_T1w.nii.gz"),
                "derivatives/freesurfer/sub-01/mri/orig.mgz",
            ],
            "T1w",
        ),
    ],
)
def test_cohort_and_predict_take_the_raw_plain_t1w_of_bids(cohort_of, tmp_path, images, chosen):
    found, _ = cohort_of(images, BIDS, columns=["image", "age"])
    assert found == [list(pair) for pair in zip(anat(chosen), ["70", "89"], strict=True)]
    assert [scan.images[0] for scan in find_scans(tmp_path / "in").scans] == [
        tmp_path / "in" / name for name in anat(chosen)
    ]


def test_a_scan_that_was_never_fetched_is_dropped(cohort_of, tmp_path):
    link, present = anat("T1w")
    (tmp_path / "in" / link).parent.mkdir(parents=True)
    (tmp_path / "in" / link).symlink_to("../../.git/annex/objects/xx/SHA256E-s9.nii.gz")
    found, dropped = cohort_of([present], BIDS)
    assert [row[0] for row in found] == ["sub-02"]
    assert "not fetched" in dropped[link]


@pytest.mark.parametrize("raw", [False, True])
def test_fmripreps_one_t1w_serves_each_session_and_is_no_visit_itself(cohort_of, raw):
    visits = [(n, s) for n in ("01", "02") for s in ("M000", "M012")]
    runs = [f"derivatives/sub-{n}/ses-{s}/func/sub-{n}_ses-{s}_task-rest_" for n, s in visits]
    files = [f"derivatives/{name}" for name in anat("desc-preproc_T1w", "space-MNI152NLin2009cAsym_desc-preproc_T1w")]
    files += [
        run + end
        for run in runs
        for end in ("space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz", "desc-confounds_timeseries.tsv")
    ]
    files += [f"sub-{n}/ses-{s}/anat/sub-{n}_ses-{s}_T1w.nii.gz" for n, s in visits if raw]
    found, _ = cohort_of(files, BIDS, columns=["subject", "visit", "bold", "image"])
    assert [(row[0][4:], row[1]) for row in found] == visits
    assert all(run in row[2] and row[3].startswith("derivatives") != raw for run, row in zip(runs, found, strict=True))


def test_labels_have_one_source(cohort_of):
    rows = {"1": "CN\t0", "2": "AD\t1", "3": "n/a\t0.5", "4": "n/a\t0"}
    tables = {
        f"sub-{n}/sub-{n}_sessions.tsv": f"session_id\tdiagnosis\tcdr_global\nses-M000\t{row}\n"
        for n, row in rows.items()
    }
    found, _ = cohort_of(
        [f"sub-{n}/ses-M000/anat/sub-{n}_ses-M000_T1w.nii.gz" for n in rows], tables, columns=["subject", "label"]
    )
    assert found == [["sub-1", "CN"], ["sub-2", "AD"]]


def test_clinicas_caps_gives_one_aligned_image_a_person(cohort_of):
    name = "subjects/sub-{0}/ses-M000/t1_linear/sub-{0}_ses-M000_space-MNI152NLin2009cSym_{1}res-1x1x1_T1w.nii.gz"
    images = [name.format(n, crop) for n in ("01", "02") for crop in ("", "desc-Crop_")]
    table = {"labels.tsv": "participant_id\tsession_id\tdiagnosis\nsub-01\tses-M000\tCN\nsub-02\tses-M000\tAD\n"}
    found, _ = cohort_of(images, table, columns=["image", "label", "space"])
    assert found == [[images[0], "CN", "mni"], [images[2], "AD", "mni"]]


def test_oasis_as_clinica_converts_it_joins_the_publishers_tables(cohort_of, tmp_path):
    name = "sub-{0}/ses-{1}/anat/sub-{0}_ses-{1}_T1w.nii.gz"
    table = {"t.csv": "ID,M/F,Age,MMSE,CDR\nOAS1_0001_MR1,F,74,29,0\nOAS1_0003_MR1,F,73,27,0.5\n"}
    found, _ = cohort_of([name.format(f"OASIS1000{n}", "M000") for n in (1, 3)], table, columns=["subject", "label"])
    assert found == [["OAS1_0001", "control"], ["OAS1_0003", "impaired"]]
    shutil.rmtree(tmp_path / "in")
    table = {"t.csv": "OASISID,days_to_visit,MMSE,CDRTOT\nOAS30001,0,30,0\nOAS30001,1100,22,1\n"}
    found, _ = cohort_of([name.format("OAS30001", visit) for visit in ("M006", "M036")], table, columns=["label"])
    assert found == [["control"], ["impaired"]]


def test_conversion_needs_mci_at_the_scan_and_long_enough_follow_up(cohort_of, capsys):
    histories = {
        "early": "MCI AD",
        "last": "MCI MCI MCI AD",
        "late": "MCI MCI MCI MCI AD",
        "steady": "MCI MCI - CN",
        "brief": "MCI MCI",
        "gap": "MCI MCI - - AD",
        "back": "MCI AD MCI MCI",
        "well": "CN MCI AD AD",
    }
    rows = [f"{p},m{12 * n:02d},{dx}" for p, own in histories.items() for n, dx in enumerate(own.split())]
    images = [f"{person}/bl/t1.nii" for person in histories] + ["well/m12/t1.nii"]
    table = {"t.csv": "\n".join(["id,visit,diagnosis", *rows])}
    found, _ = cohort_of(images, table, "--label", "conversion", "--within", 36, columns=["subject", "label"])
    assert dict(found) == {
        "early": "progressive",
        "last": "progressive",
        "well": "progressive",
        "late": "stable",
        "steady": "stable",
    }
    assert "Dropped 2: followed too briefly" in capsys.readouterr().out


def test_mirrored_pictures_are_one_person_to_the_importer_and_the_audit(shared, tmp_path, refused):
    table = pd.read_csv(shared / "kac" / "cohort.csv").query("label in ('NonDemented', 'MildDemented')")
    table = table[table["subject"].isin(table.drop_duplicates("subject").groupby("label").head(8)["subject"])]
    rows = []
    for number, row in enumerate(table.itertuples()):
        (folder := tmp_path / "in" / row.label).mkdir(parents=True, exist_ok=True)
        picture = Image.open(shared / "kac" / row.image)
        turned = ImageOps.mirror(picture) if row.label == "NonDemented" else ImageOps.flip(picture)
        for name, copy in ((f"{number}.jpg", picture), (f"{number}_aug.jpg", turned)):
            copy.save(folder / name, quality=95)
            rows.append((row.subject + "b" * (copy is turned), folder / name, row.label))
    found, _ = imported(tmp_path / "in", tmp_path)
    assert found.groupby("subject").size().tolist() == [64] * 16
    twice = pd.DataFrame(rows, columns=["subject", "image", "label"])
    twice.assign(split=np.where(twice["subject"] == rows[1][0], "test", "")).to_csv(tmp_path / "twice.csv")
    assert "one person across the split" in refused(
        "train", "--data", tmp_path / "twice.csv", "--out", tmp_path / "run"
    )


CLUTTER = [
    "flair",
    "t2",
    "t1_mask",
    "t1_brain",
    "t1_gd",
    "t1_seg",
    "pet",
    "dwi",
    "t1_n4",
    "derivatives/t1",
    "a/t1_mni",
    "zz",
]
VISITS = [
    (f"P{n}", visit, ["CN", "MCI", "AD"][(n + k) % 3])
    for n in range(1, 5)
    for k, visit in enumerate(["bl", "m12"][: n % 2 + 1])
]


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.lists(st.sampled_from(CLUTTER), unique=True), st.booleans())
def test_no_order_folder_name_or_other_image_changes_who_gets_what(tmp_path_factory, seed, clutter, as_bids):
    rng, folder = random.Random(seed), tmp_path_factory.mktemp("download")
    rows, names, expected = rng.sample(VISITS, len(VISITS)), [], set()
    for person, visit, label in VISITS:
        above = "".join(rng.choices("qxz_", k=4)) + "x"
        if as_bids:
            start = f"{above}/sub-{person}/ses-{visit}/anat/sub-{person}_ses-{visit}_"
            names += [f"{start}run-{n}_T1w.nii" for n in (1, 2)] + [f"derivatives/{start}T1w.nii"] * len(clutter)
            names += [f"{start}desc-{kind[-2:]}_{rng.choice(['T1w', 'mask', 'FLAIR'])}.nii" for kind in clutter]
            expected.add((f"sub-{person}", f"sub-{person}_ses-{visit}_run-1_T1w.nii", label))
        else:
            names += [f"{above}/{person}/{visit}/{kind}.nii" for kind in ("t1_1", "t1_2", *clutter)]
            expected.add((person, "t1_1.nii", label))
    header = "participant_id,session_id,diagnosis" if as_bids else "id,visit,diagnosis"
    make(make(folder, names), {"t.csv": "\n".join([header, *map(",".join, rows)])})
    adstage("cohort", folder, "--out", folder / "out" / "c.csv")
    found = pd.read_csv(folder / "out" / "c.csv")
    assert set(zip(found["subject"], found["image"].str.rpartition("/")[2], found["label"], strict=True)) == expected
    assert len(found) == len(VISITS)


@pytest.mark.parametrize(
    ("images", "tables", "kept"),
    [
        ("001/t1 077/t1_run-3 078/3_mprage", ["id,diagnosis|1,AD|3,CN"], "1:AD"),
        ("subj001/mpr-1 subj002/mpr-1 subj009/mpr-2", ["id,diagnosis|1,AD|2,CN"], "1:AD 2:CN"),
        (
            "x_20240105/P1/2015-01-01/t1 x_20240105/P1/2017-01-01/t1",
            ["id,date,dx|P1,2015-01-01,CN|P1,2017-01-01,MCI|P1,2024-01-09,AD"],
            "P1:CN P1:MCI",
        ),
        ("P1/bl/t1 P1/m24/t1", ["id,dx|P1,MCI", "id,visit,dx|P1,bl,MCI|P1,m24,AD"], "P1:MCI P1:AD"),
        ("P1/bl/t1 P2/m24/t1", ["id,visit,dx|P1,bl,CN|P2,bl,MCI"], "P1:CN"),
        (
            "P1/2015-01-09/t1 P2/2022-01-01/t1 P3/t1",
            ["id,date,dx|P1,2015-01-01,CN|P2,2014-01-01,MCI|P3,2014-01-01,AD"],
            "P1:CN P3:AD",
        ),
        (
            "P1_V1_t1 P1_V2_t1 P2_pre_t1 P2_post_t1",
            ["id,visit,dx|P1,V1,CN|P1,V2,AD|P2,pre,CN|P2,post,MCI"],
            "P1:CN P1:AD P2:CN P2:MCI",
        ),
        ("P1/15.03.2019/t1 P1/10.01.2021/t1", ["id,date,dx|P1,2019-03-15,CN|P1,2021-01-10,AD"], "P1:CN P1:AD"),
        (
            "002_S_0295/t1 002_S_0619/t1",
            ["PTID,EXAMDATE,diagnosis|002_S_0295,2006-04-18,0|002_S_0619,2006-06-01,1"],
            "002_S_0295:0 002_S_0619:1",
        ),
        ("P1/t1 P2/PD P3/PIB P4/t1_gm", ["id,dx|P1,CN|P2,AD|P3,AD|P4,AD"], "P1:CN"),
        (
            "AD/T1/a AD/T1/b AD/FLAIR/a CN/siteA/c CN/siteA/d_bl CN/siteA/d_m12",
            [],
            "AD_a:AD AD_b:AD CN_c:CN CN_d:CN CN_d:CN",
        ),
    ],
)
def test_a_path_and_a_row_meet_only_on_evidence(cohort_of, images, tables, kept):
    files = {f"{number}.csv": table.replace("|", "\n") for number, table in enumerate(tables)}
    found, _ = cohort_of([f"{name}.nii" for name in images.split()], files, columns=["subject", "label"])
    assert [":".join(row) for row in found] == kept.split()


def test_two_tables_that_disagree_are_refused_and_an_unused_one_makes_no_classes(tmp_path, refused):
    command = ["cohort", make(tmp_path / "in", ["P01/t1.nii", "P02/t1.nii"]), "--out", tmp_path / "c.csv"]
    make(tmp_path / "in", {"t.csv": "record,dx\nP01,CN\nP02,AD\n"})
    assert "No id in t.csv" in refused(*command)
    make(tmp_path / "in", TWO | {"u.csv": "id,diagnosis\nP01,AD\n"})
    assert "u.csv, row 2: this person already has another label" in refused(*command)


def test_a_tables_dates_order_its_visits_and_time_a_conversion_in_any_words(cohort_of, capsys):
    rows = [
        "P1,V2,2015-01-01,aMCI",
        "P1,V1,2016-01-01,Probable AD",
        "P2,V2,2015-01-01,MCI",
        "P2,V3,2019-01-01,deceased",
    ]
    table = {"t.csv": "\n".join(["id,visit,date,diagnosis", *rows])}
    found, _ = cohort_of(
        ["P1/V2/t1.nii", "P2/V2/t1.nii"], table, "--label", "conversion", "--within", 24, columns=["date", "label"]
    )
    assert found == [["2015-01-01", "progressive"]]
    assert "say nothing of conversion: deceased" in capsys.readouterr().out
