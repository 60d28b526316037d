import json
import random

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from adstage.preprocess.atlas import load_atlas
from adstage.study.simulate import simulated_brain, simulated_series
from support import SMALL, adstage, imported, make, metrics, save, write_dicom


@pytest.mark.parametrize("size", [None, (128, 128)])
def test_the_people_of_the_kaggle_set_are_found_from_scrambled_pictures(shared, tmp_path, size):
    truth = pd.read_csv(shared / "kac" / "cohort.csv")
    truth["name"] = [f"{number}.jpg" for number in random.Random(0).sample(range(6400), 6400)]
    for row in truth.itertuples():
        (target := tmp_path / "in" / row.label / row.name).parent.mkdir(parents=True, exist_ok=True)
        source = shared / "kac" / row.image
        Image.open(source).resize(size).save(target) if size else target.symlink_to(source)
    found, _ = imported(tmp_path / "in", tmp_path)
    both = found.assign(name=found["image"].str.rpartition("/")[2]).merge(truth, on="name")
    assert len(both) == 6400
    assert both["subject_x"].nunique() == len(both.groupby(["subject_x", "subject_y"])) == 200
    order = [
        abs(np.corrcoef(rows["slice_x"].astype(int), rows["slice_y"])[0, 1]) for _, rows in both.groupby("subject_x")
    ]
    assert min(order) > 0.999


def test_pictures_that_are_not_neighbours_ask_for_ids(shared, tmp_path, refused):
    for row in pd.read_csv(shared / "kac" / "cohort.csv").query("slice in (3, 20)").itertuples():
        (target := tmp_path / "in" / row.label / f"{row.subject}-{row.slice}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        target.symlink_to(shared / "kac" / row.image)
    assert "cannot be told apart" in refused("cohort", tmp_path / "in", "--out", tmp_path / "cohort.csv")
    found, _ = imported(
        tmp_path / "in", tmp_path, "--id-pattern", r"(.*)-\d+\.jpg", "--classes", "NonDemented,Demented=*"
    )
    assert found.groupby("label")["subject"].nunique().to_dict() == {"Demented": 100, "NonDemented": 100}


def test_oasis_1_gives_the_benchmark_cohort(shared, tmp_path):
    table = shared / "oasis1" / "oasis_cross-sectional.csv"
    found, dropped = imported(shared / "oasis1" / "slabs", tmp_path, "--table", table, "--min-age", 60)
    truth, columns = (
        pd.read_csv(shared / "oasis1" / "cohort.csv", dtype=str),
        ["subject", "label", "age", "sex", "mmse", "space"],
    )
    assert found[columns].values.tolist() == truth[columns].values.tolist()
    assert len(found) + len(dropped) == 399
    everyone, _ = imported(shared / "oasis1" / "slabs", tmp_path, "--table", table)
    assert (everyone["cdr"] != "").all()
    assert len(pd.read_csv(tmp_path / "cohort_earlier1.csv")) == 162


def test_oasis_2_labels_each_visit_by_its_own_cdr(shared, tmp_path):
    table = pd.read_csv(shared / "oasis1" / "oasis_longitudinal.csv")
    table.to_excel(tmp_path / "oasis_longitudinal-8d83e569.xlsx", index=False)
    folder = make(tmp_path, [f"{visit}/RAW/mpr-{n}.nifti.hdr" for visit in table["MRI ID"] for n in (1, 2)])
    found, dropped = imported(folder, tmp_path / "out")
    assert (found["label"] == "impaired").tolist() == (table["CDR"] > 0).tolist()
    assert len(dropped) == 373


@pytest.mark.parametrize(
    "clinical",
    [
        "OASISID,days_to_visit,age at visit,MMSE,CDRTOT,CDRSUM\nOAS30001,0,70,30,0,0\nOAS30001,1000,72.74,22,1,5\nOAS30002,0,80,29,0,0\n",
        "ADRC_ADRCCLINICALDATA ID,mmse,cdr,sumbox\nOAS30001_ClinicalData_d0000,30,0,0\nOAS30001_ClinicalData_d1000,22,1,5\nOAS30002_ClinicalData_d0000,29,0,0\n",
    ],
)
def test_oasis_3_takes_the_nearest_visit_within_a_year(tmp_path, clinical):
    def scan(person, day, kind="anat1", ending="T1w.nii.gz", part="NIFTI"):
        return f"{person}_MR_d{day}/{kind}/{part}/sub-{person}_ses-d{day}_{ending}"

    names = [scan("OAS30001", "0100", ending=f"run-0{n}_T1w.nii.gz") for n in (1, 2)] + [
        scan("OAS30001", "0900"),
        scan("OAS30002", "0700"),
    ]
    make(tmp_path, [*names, scan("OAS30001", "0900", "func1", "task-rest_bold.nii.gz")])
    make(tmp_path, {"cdr.csv": clinical, "people.csv": "OASISID,AgeatEntry,GENDER\nOAS30001,70,2\nOAS30002,80,1\n"})
    make(tmp_path, {scan("OAS30001", "0900", "func1", "task-rest_bold.json", "BIDS"): '{"RepetitionTime": 2.2}'})
    found, dropped = imported(tmp_path, tmp_path / "out")
    assert found[["label", "mmse", "sex", "age", "tr"]].values.tolist() == [
        ["control", "30", "F", "70.3", ""],
        ["impaired", "22", "F", "72.5", "2.2"],
    ]
    assert [reason[:12] for reason in dropped["reason"]] == ["a repeat, or", "no diagnosis"]


def test_bids_joins_sessions_and_prefers_fmriprep(tmp_path):
    func = "derivatives/fmriprep/sub-01/ses-M000/func/sub-01_ses-M000_task-rest_acq-x_run-1"
    make(
        tmp_path,
        [
            f"sub-{p}/ses-{s}/anat/sub-{p}_ses-{s}_T1w.nii.gz"
            for p, s in [("01", "M000"), ("01", "M012"), ("01", "M024"), ("02", "M000")]
        ],
    )
    make(
        tmp_path,
        [f"{func}_space-MNI152NLin2009cAsym_res-2_desc-preproc_bold.nii.gz", f"{func}_desc-confounds_timeseries.tsv"],
    )
    make(tmp_path, [f"sub-0{n}/ses-M000/func/sub-0{n}_ses-M000_task-rest_bold.nii.gz" for n in (1, 2)])
    tables = {
        "dataset_description.json": "{}",
        "task-rest_bold.json": '{"RepetitionTime": 3}',
        "participants.tsv": "participant_id\tsex\tsite\tdiagnosis\nsub-01\tF\t7\tMCI\nsub-02\tM\t9\tCN\n",
        "sub-01/sub-01_sessions.tsv": "session_id\tdiagnosis\tMMS\nses-M000\tMCI\t27\nses-M012\tAD\tn/a\nses-M024\tn/a\t20\n",
        "sub-02/sub-02_sessions.tsv": "session_id\tdiagnosis\tMMSE\nses-M000\tCN\t30\n",
    }
    found, dropped = imported(make(tmp_path, tables), tmp_path / "out")
    assert found[["subject", "label", "mmse", "tr"]].values.tolist() == [
        ["sub-01", "MCI", "27", ""],
        ["sub-01", "AD", "", ""],
        ["sub-02", "CN", "30", "3"],
    ]
    assert "desc-preproc" in found["bold"][0]
    assert "desc-confounds" in found["confounds"][0]
    assert "M024" in dropped["image"].item()
    assert imported(tmp_path, tmp_path / "out", "--without-sites", "7")[0]["subject"].tolist() == ["sub-02"]


def test_a_plain_table_is_joined_by_the_ids_in_the_paths(tmp_path):
    make(tmp_path, ["P1_t1.nii", "P10_t1.nii", "007/t1.nii", "stray.nii"])
    make(tmp_path, {"t.csv": "Patient ID;Diagnosis;Age;APOE4\nP1;AD;70,5;2\nP10;CN;71;0\n7;CN;72;1\n"})
    found, dropped = imported(tmp_path, tmp_path / "out")
    assert found[["subject", "image", "age", "apoe4"]].values.tolist() == [
        ["7", "../007/t1.nii", "72", "1"],
        ["P1", "../P1_t1.nii", "70.5", "2"],
        ["P10", "../P10_t1.nii", "71", "0"],
    ]
    assert dropped["image"].item().endswith("stray.nii")


ADNI_SCANS = [
    "002_S_0010/MPRAGE/2011-01-10_09_00_00.0/I1/a.nii",
    "002_S_0010/MPRAGE/2012-01-15_09_00_00.0/I2/a.nii",
    "002_S_0010/MPRAGE/2014-06-01_09_00_00.0/I3/a.nii",
    "941_S_10010/Accelerated_Sagittal_MPRAGE/2023-05-20_09_00_00.0/I4/a.nii",
    "941_S_10010/Axial_FLAIR/2023-05-20_09_10_00.0/I5/a.nii",
]


def test_adni_joins_its_separate_tables_by_date(tmp_path):
    tables = {
        "DXSUM_01Jan2025.csv": "RID,VISCODE2,EXAMDATE,DXCHANGE,DIAGNOSIS\n10,bl,2011-01-20,2,\n10,m12,2012-01-10,5,-4\n10010,4_bl,2023-05-01,,1\n",
        "MMSE.csv": "PTID,VISDATE,MMSCORE\n002_S_0010,2011-01-02,27\n002_S_0010,2012-01-10,-1\n941_S_10010,2023-05-01,30\n",
        "CDR.csv": "RID,EXAMDATE,CDGLOBAL,CDRSB\n10,2011-01-02,0.5,1.5\n",
        "list.csv": '"Image Data ID","Subject","Group","Sex","Age","Description","Acq Date"\n"I1","002_S_0010","LMCI","M","71","MPRAGE","1/10/2011"\n',
    }
    found, dropped = imported(make(make(tmp_path, ADNI_SCANS), tables), tmp_path / "out")
    expected = [["LMCI", "bl", "27", "1.5", "002"], ["AD", "m12", "", "", "002"], ["CN", "4_bl", "30", "", "941"]]
    assert found[["label", "visit", "mmse", "cdr_sb", "site"]].values.tolist() == expected
    assert dropped["reason"].tolist() == ["no diagnosis within 90 days of the scan", "not a T1w"]
    assert imported(tmp_path, tmp_path / "out", "--classes", "CN,MCI")[0]["label"].tolist() == ["MCI", "CN"]


def test_an_invented_adni_download_trains_gscanet_on_all_three_inputs(atlas, tmp_path):
    rng, folder, visits = np.random.default_rng(0), tmp_path / "ADNI", []
    for number in range(8):
        person, ill = f"011_S_{4000 + number}", number % 2
        brain = simulated_brain(ill, rng, spacing=2)
        voxels, visit = brain.data.numpy() * 900, folder / person / "MPRAGE" / "2012-03-01_10_00_00.0"
        if number == 0:
            write_dicom(visit / "I100", voxels, brain.affine, "MPRAGE")
        else:
            save(visit / f"I{100 + number}" / "scan.nii", voxels, brain.affine)
        if number == 1:  # a processed duplicate, and a later visit at which the person has converted
            save(folder / person / "MT1__N3m" / visit.name / "I200" / "scan.nii", voxels, brain.affine)
            save(visit.with_name("2013-03-05_10_00_00.0") / "I201" / "scan.nii", voxels, brain.affine)
            visits.append((person, "nv", "2013-03-20", "LMCI", "Dementia", 70, 19, 6))
        if number < 3:
            mean = brain.coarser(6)
            regions = load_atlas(atlas).on(mean.grid, "nearest").data.long().numpy()
            series = np.c_[np.zeros(75), simulated_series(ill, rng, 75)].T[regions]
            run = (mean.data.numpy() > 0.15)[..., None] * (1200 - 500 * mean.data.numpy()[..., None] + 15 * series)
            rest = folder / person / "Resting_State_fMRI" / "2012-03-01_10_20_00.0" / f"I{300 + number}"
            if number == 0:
                write_dicom(rest, run, mean.affine, "Resting State fMRI", number=5, tr=3)
            else:
                save(rest / "run.nii", run.astype("f4"), mean.affine)
                (rest / "run.json").write_text(json.dumps({"RepetitionTime": 3}))
        visits.append(
            (
                person,
                "bl",
                "2012-03-12",
                ["CN", "LMCI"][ill],
                ["CN", "MCI"][ill],
                70,
                None if number == 4 else 29 - 3 * ill,
                ill,
            )
        )
    columns = ["PTID", "VISCODE", "EXAMDATE", "DX_bl", "DX", "AGE", "MMSE", "CDRSB"]
    pd.DataFrame(visits, columns=columns).assign(ABETA=">1700").to_csv(
        tmp_path / "ADNIMERGE_01Jan2025.csv", index=False
    )

    found, dropped = imported(folder, tmp_path / "out", "--table", tmp_path / "ADNIMERGE_01Jan2025.csv")
    assert found.query("subject == '011_S_4001'")[["label", "age"]].values.tolist() == [["LMCI", "70"], ["AD", "71"]]
    assert found["tr"].tolist() == ["3", "3", "", "3", "", "", "", "", ""]
    assert "I101" in dropped["image"].item()
    words = [*SMALL["gscanet"], "--inputs", "t1,texture,fc,scores", "--atlas", atlas]
    adstage("train", "--data", tmp_path / "out" / "cohort.csv", "--out", tmp_path / "out" / "run", *words)
    assert metrics(tmp_path / "out" / "run")["classes"] == ["CN", "LMCI"]
    assert "5 of 8 scans lack functional data" in (tmp_path / "out" / "run" / "report.html").read_text()
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
