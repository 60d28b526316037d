"""Clinical tables that follow no one study's layout: a user's own, and those of BIDS."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce

import pandas as pd

from adstage.cohort.cohort import RANGES, class_names
from adstage.cohort.tables import Table
from adstage.importers.join import days, facts_of, from_cdr
from adstage.model.known import MISSING_CODE

PEOPLE = ("participant_id", "subject", "subject_id", "patient_id", "patient", "ptid", "id")
LABELS = ("label", "diagnosis", "dx", "group", "class", "diagnosis_bl")
VISITS = ("session_id", "session", "visit", "viscode", "timepoint")
DATES = ("date", "visit_date", "exam_date", "examdate", "examination_date", "scan_date")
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


def _diagnoses(table: Table) -> pd.Series:
    given = class_names(table.text(*LABELS))
    return given.mask(given.str.lower().isin(NO_DIAGNOSIS), "")


@dataclass
class Clinical:
    """Reads the tables of one download. Its labels have one source: the diagnoses if there are any, or else the CDR."""

    tables: Sequence[Table]
    label: str | None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.by_diagnosis = any(_diagnoses(table).ne("").any() for table in self.tables)

    def facts(self, table: Table, by: Collection[str]) -> pd.DataFrame:
        """The usual columns under their usual names, and all others as they are. ``by`` may hold session or day."""
        columns = {name: table.text(name) for name in table.cells.columns.difference(RESERVED)}
        columns |= {name: _on_scale(table, name, self.notes) for name in NUMBERS}
        columns |= {"sex": table.text("sex", "gender", "m_f")} | from_cdr(table.numbers("cdr_global", "cdr"))
        if self.by_diagnosis:
            del columns["unlabelled"]
            columns |= {"label": _diagnoses(table), "label_from": table.text("label_from")}
        if self.label and self.label in table:
            columns[self.label] = table.text(self.label)
        for name in ("bold", "confounds", "timeseries"):
            if name in table:
                columns[name] = table.text(name).map(lambda cell: cell and str(table.path.parent / cell))
        if "session" in by:
            columns["session"] = table.text(*VISITS)
        elif "day" in by:
            columns["day"] = days(table.dates(*DATES))
        return facts_of(table, table.text(*PEOPLE), **columns)
