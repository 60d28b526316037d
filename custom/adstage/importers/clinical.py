"""Clinical tables that follow no one study's layout: a user's own, and those of BIDS."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import pandas as pd

from adstage.cohort.cohort import RANGES, class_names
from adstage.cohort.tables import Table
from adstage.cohort.visits import time_of, visit_key
from adstage.importers.join import days, facts_of, from_cdr, person_key
from adstage.importers.placing import STUDY
from adstage.model.known import MISSING_CODE

PEOPLE = ("participant_id", "subject", "subject_id", "patient_id", "patient", "ptid", "id")
LABELS = ("label", "diagnosis", "dx", "group", "class", "diagnosis_bl")
VISITS = ("session_id", "session", "visit", "viscode", "timepoint")
DATES = ("date", "visit_date", "exam_date", "examdate", "examination_date", "scan_date", "acq_time")
NUMBERS = {
    "age": ("age", "age_bl"),
    "mmse": ("mmse", "mms"),
    "cdr_sb": ("cdr_sb", "cdrsb", "sumbox"),
    "moca": ("moca",),
}
COLUMNS = (*PEOPLE, *LABELS, "session_id")
RESERVED = (*COLUMNS, *VISITS, *DATES, "image", "scan", "person", "day", "dropped", "unlabelled", "chosen", "born")
NO_DIAGNOSIS = ("unknown", "unk", "missing", "-4", "-9", "-99", "-999", "99", "999")


def _on_scale(table: Table, name: str, notes: list[str]) -> pd.Series:
    """A column with a fixed scale. A code for "unknown" is left empty, and any other value beyond it is refused."""
    title, low, high = RANGES[name]
    values = reduce(pd.Series.fillna, map(table.numbers, NUMBERS[name]))  # people's files can differ in its spelling
    beyond = values[(values < low) | (values > high)]
    for row, value in beyond.items():
        if not MISSING_CODE.fullmatch(f"{value:g}"):
            raise table.fault(row, f"{name} is {value:g}, but {title} runs from {low} to {high}. Correct it.")
    if len(beyond):
        notes.append(
            f"{table.path.name}: {len(beyond)} values of {name}, such as {beyond.iloc[0]:g}, count as missing."
        )
    return values.drop(beyond.index).reindex(values.index)


def _diagnoses(table: Table, column: str) -> pd.Series:
    given = class_names(table.text(column))
    return given.mask(given.str.lower().isin(NO_DIAGNOSIS), "")


def _joined_by(table: Table, scans: Sequence[dict[str, Any]]) -> str | None:
    """What says which row is a scan's: its ``session``, its ``day``, or nothing but its person."""
    visits, dated = set(table.text(*VISITS)) - {""}, any(name in table for name in DATES)
    named = {visit for scan in scans if (visit := scan.get("visit")) and not visit.startswith(STUDY)}
    if set(map(visit_key, visits)) & set(map(visit_key, named)):
        return "session"
    if dated and any("day" in scan for scan in scans):
        return "day"
    scales = [{time[0] for name in names if (time := time_of(name))} for names in (visits, named)]
    several = table.text(*PEOPLE).loc[lambda ids: ids != ""].duplicated().any()
    if visits and (several or scales[0] & scales[1]):
        return "session"
    return "day" if dated and several else None


def _facts(table: Table, by: str | None, source: str | None, label: str | None, notes: list[str]) -> pd.DataFrame:
    """The usual columns under their usual names, and all others as they are. ``source`` is the column of labels."""
    columns = {name: table.text(name) for name in table.cells.columns.difference(RESERVED)}
    columns |= {name: _on_scale(table, name, notes) for name in NUMBERS}
    columns |= {"sex": table.text("sex", "gender", "m_f")} | from_cdr(table.numbers("cdr_global", "cdr"))
    if source:
        del columns["unlabelled"]
        columns |= {"label": _diagnoses(table, source), "label_from": table.text("label_from")}
    if label and label in table:
        columns[label] = table.text(label)
    for name in ("bold", "confounds", "timeseries"):
        if name in table:
            columns[name] = table.text(name).map(lambda cell: cell and str(table.path.parent / cell))
    dates = table.dates(*DATES)
    columns |= {"day": days(dates)} if by == "day" else {"date": dates.dt.strftime("%Y-%m-%d")}
    if by == "session":
        columns["session"] = table.text(*VISITS)
    return facts_of(table, table.text(*PEOPLE), **columns)


def clinical_facts(
    tables: Sequence[Table], scans: Sequence[dict[str, Any]], label: str | None, notes: list[str]
) -> list[pd.DataFrame]:
    """Frames for ``Download.facts``, those about visits first, so that the tables' names decide nothing.

    Labels have one source: the first of LABELS that any table fills, or else the CDR. Tables that give one person or
    visit two labels are refused, and a person's baseline diagnosis does not label a later visit.
    """
    source = next(
        (name for name in LABELS if any(name in t and _diagnoses(t, name).ne("").any() for t in tables)), None
    )
    frames: dict[str | None, list[pd.DataFrame]] = {"session": [], "day": [], None: []}
    for table in tables:
        by = _joined_by(table, scans)
        frames[by].append(_facts(table, by, source, label, notes))
    by_visit = {person_key(p) for by in ("session", "day") for f in frames[by] for p in f["person"][f["label"].notna()]}
    for facts in frames[None]:
        facts.loc[facts["person"].map(person_key).isin(by_visit), ["label", "label_from", "cdr"]] = None
    ordered = []
    for by, own in frames.items():
        if len(own) > 1:
            ordered.append(pd.concat(own)[[*filter(None, ("person", by)), "label"]])
        ordered += own
    return ordered
