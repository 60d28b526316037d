"""ADNI's tables: ADNIMERGE, or DXSUM, MMSE, CDR, PTDEMOG and the study entry, and the image list."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from adstage.cohort.tables import Table
from adstage.cohort.visits import visit_key
from adstage.importers.join import days, facts_of

COLUMNS = (
    "rid",
    "ptid",
    "examdate",
    "visdate",
    "dx_bl",
    "mmscore",
    "image_data_id",
    "image_id",
    "acq_date",
    "entry_age",
)
PERSON = r"(\d{3})_S_(\d{4,5})(?!\d)"
DIAGNOSES = {
    spelling: name
    for name, spellings in {"CN": "cn nl smc 1", "MCI": "mci emci lmci 2", "AD": "dementia ad 3"}.items()
    for spelling in spellings.split()
}
CHANGES = {code: name for name, codes in {"CN": "179", "MCI": "248", "AD": "356"}.items() for code in codes}
ENTRY_GROUP = ("dx_bl", "entry_research_group", "research_group", "group")
BY_ENTRY = (
    "No table has diagnoses by visit, so each scan is labelled by the person's group at entry, which a later scan may "
    "have left. Add DXSUM for the diagnosis at the scan."
)
START = (visit_key("bl"), visit_key("sc"))


def _is_list(table: Table) -> bool:
    return "image_data_id" in table or "image_id" in table


def _is_dated(table: Table) -> bool:
    return "examdate" in table or "visdate" in table


def recognised(tables: Sequence[Table]) -> list[Table]:
    """ADNI's tables among these. There are none where a user's own undated diagnoses are all that could label."""
    own = [t for t in tables if "rid" in t or t.text("ptid", "subject", "subject_id").str.match(PERSON).any()]
    if any("rid" not in t and (t.text("diagnosis", "dx").ne("") & _diagnosis(t).isna()).any() for t in own):
        return []  # the user's own, with codes that are not ADNI's
    labelled = any(name in t for t in own if not _is_list(t) for name in ("label", "diagnosis", "dx", "class", "group"))
    return own if any(map(_is_dated, own)) or (any(map(_is_list, own)) and not labelled) else []


def _roster(table: Table) -> pd.Series:
    ids = table.text("ptid", "subject", "subject_id").str.extract(PERSON)[1].fillna(table.text("rid"))
    return ids.str.lstrip("0")


def _codes(table: Table) -> pd.Series:
    later = table.text("viscode2")
    return later.mask(later == "", table.text("viscode", "entry_visit"))


def _days(table: Table) -> pd.Series:
    if _is_list(table) and not _is_dated(table):
        return days(table.dates("acq_date", "study_date", "image_date", month_first=True))
    return days(table.dates("examdate").fillna(table.dates("visdate", "entry_date")))


def _diagnosis(table: Table) -> pd.Series:
    found = table.text("dxchange").str.removesuffix(".0").map(CHANGES)
    for column in ("dxcurren", "diagnosis", "dx"):  # old files write a conversion as "MCI to Dementia"
        named = table.text(column).str.lower().str.removesuffix(".0").str.replace(r".* to ", "", regex=True)
        found = named.map(DIAGNOSES).astype(object).fillna(found)
    return found


def _sum_of_boxes(table: Table) -> pd.Series:
    boxes = ("cdmemory", "cdorient", "cdjudge", "cdcommun", "cdhome", "cdcare")
    return pd.concat([table.numbers(box) for box in boxes], axis=1).sum(axis=1, skipna=False)


def _born(table: Table, roster: pd.Series, day: pd.Series) -> pd.Series:
    """From the age at baseline or entry, or else from the middle of the month of birth."""
    first = days(table.dates("examdate_bl")).fillna(day.groupby(roster).transform("min"))
    month = pd.to_datetime(table.text("ptdob"), format="%m/%Y", errors="coerce")
    age = table.numbers("entry_age", *["age"] * (not _is_list(table)))
    return (first - 365.25 * age).fillna(days(month) + 14)


class AdniTables:
    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = [replace(t, cells=t.cells.mask(t.cells.isin(["-1", "-4", "-1.0", "-4.0"]), "")) for t in tables]
        self.notes: list[str] = []
        self.images: dict[str, tuple[str, str, str]] = {}  # the date, description and person of each image id
        self._visits: dict[tuple[str, str], float] = {}
        for table in self.tables:
            day = _days(table)
            if _is_list(table):
                ids = table.text("image_data_id", "image_id").str.lstrip("I")
                dates = pd.to_datetime(day, unit="D").dt.strftime("%Y-%m-%d").fillna("")
                facts = (
                    dates,
                    table.text("description", "image_description"),
                    table.text("subject", "subject_id", "ptid"),
                )
                self.images |= zip(ids, zip(*facts, strict=True), strict=True)
            codes = table.text("visit") if _is_list(table) else _codes(table)
            for person, code, when in zip(_roster(table), codes, day, strict=True):
                if code and when == when:
                    visit = person, visit_key(code)
                    self._visits[visit] = min(when, self._visits.get(visit, when))

    def day_of(self, person: str, key: str) -> float | None:
        """When a visit was, by any table that dates it. Screening and baseline stand in for each other."""
        keys = (key, *START) if key in START else (key,)
        return next((self._visits[person, key] for key in keys if (person, key) in self._visits), None)

    def _about_people(self, table: Table, by_entry: bool) -> pd.DataFrame:
        roster, day, entered = _roster(table), _days(table), table.text(*ENTRY_GROUP).str.upper()
        columns = {
            "sex": table.text("ptgender", "sex")
            .str.removesuffix(".0")
            .replace({"1": "M", "2": "F"})
            .str[:1]
            .str.upper()
        }
        columns |= {"born": _born(table, roster, day), "baseline": entered.where(entered.isin(["EMCI", "LMCI"]))}
        if by_entry:
            columns["label"] = entered.str.lower().map(DIAGNOSES)
        frame = facts_of(table, roster, day=day, **columns).sort_values(["day", *columns])
        return frame.drop(columns="day").groupby("person", as_index=False).first()

    def _about_visits(self, table: Table) -> pd.DataFrame:
        roster, day = _roster(table), _days(table)
        if _is_list(table) and not _is_dated(table):
            return facts_of(table, roster, day=day, age=table.numbers("age"), mmse=table.numbers("mmse_total_score"))
        label, codes = _diagnosis(table), _codes(table)
        values = {"label": label, "mmse": table.numbers("mmse", "mmscore")}
        values["cdr_sb"] = table.numbers("cdrsb").fillna(_sum_of_boxes(table))
        undated = day.isna() & pd.DataFrame(values).notna().any(axis=1)
        by_code = [
            self.day_of(person, visit_key(code)) for person, code in zip(roster[undated], codes[undated], strict=True)
        ]
        day = day.fillna(pd.Series(by_code, day.index[undated], dtype=float))
        if lost := int((undated & day.isna()).sum()):
            self.notes.append(
                f"{table.path.name}: {lost} rows are not used, since no table gives the date of their visit."
            )
        return facts_of(table, roster, day=day, visit=codes.where(label.notna()), **values)

    def facts(self) -> list[pd.DataFrame]:
        """Frames for ``Download.facts``. Those of ADNIMERGE come first, whatever the files are called."""
        tables = sorted(self.tables, key=lambda table: ("dx_bl" not in table, _is_list(table), "ptdob" in table))
        visits = [self._about_visits(table) for table in tables]
        if by_entry := not any("label" in frame and frame["label"].notna().any() for frame in visits):
            self.notes.append(BY_ENTRY)
        return [*(self._about_people(table, by_entry) for table in tables), *visits]
