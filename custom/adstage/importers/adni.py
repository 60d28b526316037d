"""An ADNI download, with ADNIMERGE or the DXSUM, MMSE and CDR tables, and optionally the image list."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.scans import NOT_T1_NAME, T1_NAME
from adstage.cohort.tables import Table
from adstage.importers.join import Download, days, facts_of, first_match

COLUMNS = ("rid", "ptid", "examdate", "visdate", "dx_bl", "mmscore", "image_data_id", "image_id", "acq_date")
PERSON = r"(\d{3})_S_(\d{4,5})(?!\d)"
DATES = (r"^(\d{4})-(\d\d)-(\d\d)_\d\d", r"_((?:19|20)\d\d)(\d\d)(\d\d)\d{6,}_")
IMAGE_IDS = (r"_I(\d+)\.", r"^I(\d+)$")
RESTING = re.compile(r"rest|fcmri|fmri|bold", re.I)
DIAGNOSES = {
    "cn": "CN",
    "nl": "CN",
    "smc": "CN",
    "mci": "MCI",
    "emci": "MCI",
    "lmci": "MCI",
    "dementia": "AD",
    "ad": "AD",
}
DIAGNOSES |= {"1": "CN", "2": "MCI", "3": "AD"}
CHANGES = {code: name for name, codes in {"CN": "179", "MCI": "248", "AD": "356"}.items() for code in codes}
SAME_VISIT_DAYS = 30


def _diagnosis(table: Table) -> pd.Series:
    found = table.text("dxchange").str.removesuffix(".0").map(CHANGES)
    for column in ("dxcurren", "diagnosis", "dx"):  # old files write a conversion as "MCI to Dementia"
        named = table.text(column).str.lower().str.removesuffix(".0").str.replace(r".* to ", "", regex=True)
        found = named.map(DIAGNOSES).astype(object).fillna(found)
    return found


def _facts(table: Table) -> list[pd.DataFrame]:
    table = replace(table, cells=table.cells.mask(table.cells.isin(["-1", "-4", "-1.0", "-4.0"]), ""))
    roster = table.text("ptid", "subject", "subject_id").str.extract(PERSON)[1].fillna(table.text("rid"))
    enrolled = table.text("dx_bl", "research_group", "group").str.upper()
    sex = table.text("ptgender", "sex").replace({"1": "M", "2": "F"}).str[:1].str.upper()
    day = days(table.dates("examdate").fillna(table.dates("visdate")))
    first = days(table.dates("examdate_bl")).fillna(day.groupby(roster).transform("min"))
    born = first - 365.25 * table.numbers("age")  # ADNIMERGE's AGE is the age at baseline
    people = facts_of(table, roster, sex=sex, born=born, baseline=enrolled.where(enrolled.isin(["EMCI", "LMCI"])))
    if "examdate" not in table and "visdate" not in table:
        day = days(table.dates("acq_date", "study_date", "image_date", month_first=True))
        return [
            people.groupby("person", as_index=False).first(),
            facts_of(table, roster, day=day, age=table.numbers("age")),
        ]
    label = _diagnosis(table)
    visits = facts_of(
        table,
        roster,
        day=day,
        label=label,
        visit=table.text("viscode2", "viscode").where(label.notna()),
        mmse=table.numbers("mmse", "mmscore"),
        cdr_sb=table.numbers("cdrsb").fillna(_sum_of_boxes(table)),
    )
    return [people.groupby("person", as_index=False).first(), visits]


def _sum_of_boxes(table: Table) -> pd.Series:
    boxes = ("cdmemory", "cdorient", "cdjudge", "cdcommun", "cdhome", "cdcare")
    return pd.concat([table.numbers(box) for box in boxes], axis=1).sum(axis=1, skipna=False)


def _image_list(tables: Sequence[Table]) -> dict[str, tuple[Any, str]]:
    """The date and description of each image id."""
    listed: dict[str, tuple[Any, str]] = {}
    for table in tables:
        if "image_data_id" in table or "image_id" in table:
            dates = table.dates("acq_date", "study_date", "image_date", month_first=True)
            ids, words = (
                table.text("image_data_id", "image_id").str.lstrip("I"),
                table.text("description", "image_description"),
            )
            listed |= dict(zip(ids, zip(dates, words, strict=True), strict=True))
    return listed


def _scan(path: Path, folder: Path, listed: dict[str, tuple[Any, str]]) -> dict[str, Any]:
    person, dated, image = (first_match(patterns, path, folder) for patterns in ([PERSON], DATES, IMAGE_IDS))
    if person is None:
        return {"subject": "", "image": path, "dropped": "no ADNI id in its path"}
    date, words = listed.get(image[1] if image else "", (None, ""))
    date = pd.to_datetime("-".join(dated.groups()), errors="coerce") if dated else date
    words += " " + path.as_posix().partition(person[0])[2]
    scan: dict[str, Any] = {"subject": person[0], "person": person[2], "site": person[1], "image": path}
    if pd.isna(date):
        return scan | {"dropped": "no date in its path or in an image list"}
    scan |= {"date": f"{date:%Y-%m-%d}", "session": f"{date:%Y%m%d}", "day": days(date)}
    if RESTING.search(words):
        return scan | {"resting": True}
    if NOT_T1_NAME.search(re.sub("B1.?Correction", "", words)) or not T1_NAME.search(words):
        return scan | {"dropped": "not a T1w"}
    second_choice = len(re.findall(r"repeat|accel|grappa|sense|scaled_2|MPR-R", words, re.I)) > 0
    return scan | {"preference": 10 * second_choice - len({*re.findall("GradWarp|B1|N3|Scaled", words)})}


def adni(folder: Path, images: Sequence[Path], tables: Sequence[Table]) -> Download | None:
    """Of one day's T1w series, the unaccelerated first acquisition in its most corrected form is kept."""
    tables = [t for t in tables if "rid" in t or t.text("ptid", "subject", "subject_id").str.match(PERSON).any()]
    if not any("examdate" in t or "visdate" in t for t in tables) or not any(re.search(PERSON, str(p)) for p in images):
        return None
    listed = _image_list(tables)
    found = [_scan(path, folder, listed) for path in images]
    runs = [scan for scan in found if scan.pop("resting", False)]
    scans = [scan for scan in found if all(scan is not run for run in runs)]
    for scan in scans:
        near = [run for run in runs if run["person"] == scan.get("person") and "preference" in scan]
        near = [run for run in near if abs(run["day"] - scan["day"]) <= SAME_VISIT_DAYS]
        scan["bold"] = min(near, key=lambda run: abs(run["day"] - scan["day"]))["image"] if near else None
    paired = {scan["bold"] for scan in scans}
    scans += [
        run | {"dropped": "a resting run that no T1w is paired with"} for run in runs if run["image"] not in paired
    ]
    return Download("ADNI", scans, [facts for table in tables for facts in _facts(table)])


def refine_mci(scans: pd.DataFrame) -> None:
    """EMCI and LMCI come from the baseline diagnosis, and apply only while the person is still MCI."""
    if "baseline" in scans:
        baseline = scans.pop("baseline")
        scans["label"] = scans["label"].mask((scans["label"] == "MCI") & baseline.notna(), baseline)
