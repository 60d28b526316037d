import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import imported, make

A, B, C = (f"901_S_900{n}" for n in (1, 2, 3))
MERGE = [
    "RID,PTID,VISCODE,EXAMDATE,DX_bl,AGE,PTGENDER,MMSE,DX",
    f"9001,{A},bl,2006-03-10,LMCI,72,Male,28,MCI",
    f"9001,{A},m12,2007-03-12,LMCI,72,Male,21,Dementia",
    f"9002,{B},bl,2006-04-01,CN,70,Female,30,CN",
    f"9002,{B},m06,2006-10-01,CN,70,Female,29,CN",
    f"9003,{C},bl,2006-05-01,LMCI,80,Male,27,MCI",
    f"9003,{C},m24,2008-04-20,LMCI,80,Male,26,MCI",
]
LIST = ["Image Data ID,Subject,Group,Sex,Age,Visit,Description,Acq Date"] + [
    f"I{n},{person},{group},M,72,{visit},MPR; GradWarp; B1 Correction; N3; Scaled,{day}"
    for n, person, group, visit, day in [
        (1, A, "MCI", "sc", "3/01/2006"),
        (2, B, "CN", "sc", "3/20/2006"),
        (3, B, "CN", "m06", "10/01/2006"),
    ]
]


def in_folders(person, series, day, number):
    return f"ADNI/{person}/{series}/{day}_09_00_00.0/I{number}/scan.nii"


def stamped(person, number):
    return f"ADNI_{person}_MR_MPR__GradWarp__B1_Correction__N3__Scaled_Br_20070319113623975_S{number}_I{number}.nii"


def run(folder, images, tables, *words):
    make(make(folder / "in", images), {name: "\n".join(rows) for name, rows in tables.items()})
    return imported(folder / "in", folder, *words)


def test_a_scans_date_is_the_lists_and_never_the_processing_stamp(tmp_path):
    images = [stamped(A, 1), stamped(B, 2), stamped(B, 3), stamped(C, 4)]
    found, dropped = run(tmp_path, images, {"merge.csv": MERGE, "list.csv": LIST})
    assert found[["subject", "label", "mmse"]].values.tolist() == [[A, "LMCI", "28"], [B, "CN", "30"], [B, "CN", "29"]]
    assert "no date" in dropped["reason"].item()


def test_an_image_list_alone_labels_by_entry_group_and_says_so(tmp_path):
    found, _ = run(tmp_path, [stamped(A, 1), stamped(B, 2)], {"list.csv": LIST})
    assert found["label"].tolist() == ["MCI", "CN"]
    assert "group at entry" in (tmp_path / "cohort_report.html").read_text()


@pytest.mark.parametrize(
    ("day", "chosen", "others"),
    [
        ("2012-03-01", "MPRAGE", ["MPRAGE_GRAPPA2", "MPRAGE_Repeat", "Axial_T2_Star", "B1-Calibration_Body"]),
        ("2012-03-01", "MT1__GradWarp__N3m", ["MPRAGE", "Total_Intracranial_Volume_Brain_Mask"]),
        (
            "2007-03-01",
            "MPR__GradWarp__B1_Correction__N3__Scaled",
            ["MPR__GradWarp", "MPR-R__GradWarp__B1_Correction__N3__Scaled"],
        ),
        (
            "2018-03-01",
            "Accelerated_Sagittal_MPRAGE",
            ["Accelerated_Sagittal_MPRAGE_ND", "MPRAGE", "HighResHippocampus"],
        ),
        (
            "2024-03-01",
            "Accelerated_Sagittal_MPRAGE__MSV21_",
            [
                "CS_Sagittal_MPRAGE__MSV22_",
                "HS_Sagittal_MPRAGE__MSV22_",
                "t1_fl2d_sag",
                "Accelerated_Sagittal_MPRAGE_MPR_Cor",
            ],
        ),
    ],
)
def test_the_standard_series_of_its_phase_is_kept(tmp_path, day, chosen, others):
    images = [in_folders(A, series, day, number) for number, series in enumerate([*others, chosen])]
    found, _ = run(tmp_path, images, {"DXSUM.csv": ["PTID,EXAMDATE,DIAGNOSIS", f"{A},{day},1"]})
    assert found["image"].item() == f"in/{images[-1]}"


@pytest.mark.parametrize("source", ["PTDEMOG.csv", "entry.csv"])
def test_todays_tables_give_age_entry_group_and_undated_scores(tmp_path, capsys, source):
    tables = {
        "DXSUM.csv": ["PTID,RID,VISCODE2,EXAMDATE,DIAGNOSIS", f"{A},9001,bl,2012-03-05,2", f"{B},9002,bl,2012-03-05,3"],
        "MMSE.csv": ["RID,VISCODE,VISCODE2,EXAMDATE,MMSCORE", "9001,v01,sc,,25", "9002,v01,sc,,20", "9002,v11,m12,,15"],
    }
    more = {
        "PTDEMOG.csv": ["PTID,VISCODE2,VISDATE,PTGENDER,PTDOB", *(f"{p},sc,2012-02-20,2,04/1940" for p in (A, B))],
        "entry.csv": [
            "subject_id,entry_age,entry_research_group,entry_date",
            f"{A},71.9,EMCI,2012-02-20",
            f"{B},71.9,AD,2012-02-20",
        ],
    }
    found, _ = run(
        tmp_path, [in_folders(p, "MPRAGE", "2012-03-01", 1) for p in (A, B)], tables | {source: more[source]}
    )
    first = "EMCI" if source == "entry.csv" else "MCI"
    assert found[["label", "age", "mmse"]].values.tolist() == [[first, "71.9", "25"], ["AD", "71.9", "20"]]
    assert "MMSE.csv: 1 rows are not used" in capsys.readouterr().out


def test_clinicas_bids_is_joined_by_visit_code(tmp_path):
    name = "sub-ADNI901S9001/ses-{0}/anat/sub-ADNI901S9001_ses-{0}_T1w.nii.gz"
    found, dropped = run(tmp_path, [name.format(visit) for visit in ("M000", "M012", "M048")], {"merge.csv": MERGE})
    assert found[["subject", "label", "age"]].values.tolist() == [[A, "LMCI", "72"], [A, "AD", "73"]]
    assert "M048" in dropped["image"].item()


def test_people_without_a_table_are_no_classes(tmp_path, refused):
    make(tmp_path, [f"sub-{n}/anat/sub-{n}_T1w.nii" for n in (1, 2)])
    assert "--table" in refused("cohort", tmp_path, "--out", tmp_path / "c.csv")


@pytest.mark.parametrize(
    ("months", "labels"), [(24, ["progressive", "stable"]), (36, ["progressive"]), (6, ["stable"])]
)
def test_conversion_goes_by_the_dates_of_later_diagnoses(tmp_path, months, labels):
    images = [in_folders(p, "MPRAGE", day, 1) for p, day in ((A, "2006-03-01"), (B, "2006-03-20"), (C, "2006-04-25"))]
    found, _ = run(tmp_path, images, {"merge.csv": MERGE}, "--label", "conversion", "--within", months)
    assert found["label"].tolist() == labels


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_the_order_of_rows_and_of_tables_changes_nothing(tmp_path_factory, seed):
    rng = random.Random(seed)
    between = in_folders(A, "MPRAGE", "2006-04-09", 9)  # as far from the visit before as from the one after
    merge = [*MERGE[1:], f"9001,{A},m03,2006-05-09,LMCI,72,Male,22,Dementia"]
    tables = {
        f"{rng.random()}.csv": [rows[0], *rng.sample(body, len(body))]
        for rows, body in ((MERGE, merge), (LIST, LIST[1:]))
    }
    found, _ = run(tmp_path_factory.mktemp("adni"), [between, stamped(B, 2)], tables)
    assert found[["label", "mmse", "age", "sex"]].values.tolist() == [
        ["LMCI", "28", "72.1", "M"],
        ["CN", "30", "70", "F"],
    ]


@pytest.mark.parametrize("name", ["I2.nii", f"{B}/I2.nii", f"{B}/bl/t1.nii", f"{B}/2006-03-20/t1.nii"])
def test_a_scan_that_was_filed_by_hand_is_placed_by_its_image_id_visit_or_date(tmp_path, name):
    found, _ = run(tmp_path, [name], {"merge.csv": MERGE, "list.csv": LIST})
    assert found[["subject", "mmse"]].values.tolist() == [[B, "30"]]
