"""The one join between scans and clinical facts, which every importer maps its download onto."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.tables import Table
from adstage.cohort.visits import visit_key
from adstage.errors import InputError

KEYS = ("person", "session", "day")
CDR_RATINGS = (0, 0.5, 1, 2, 3)


@dataclass
class Download:
    """What an importer found.

    Each of ``scans`` has ``subject`` and ``image``, and may have ``person`` (the id in the tables, if that differs),
    ``session``, ``day`` (days from any fixed origin), other cohort columns, and a reason to be ``dropped``. A volume
    has a ``candidate``, with which it competes to be its session's T1w.
    Each frame of ``facts`` has ``person``, and ``session`` or ``day`` if it is about visits. Earlier frames win.
    """

    name: str
    scans: list[dict[str, Any]]
    facts: list[pd.DataFrame] = field(default_factory=list)
    window: int = 90
    notes: list[str] = field(default_factory=list)


def person_key(name: str) -> str:
    """An id without regard to letter case or leading zeros, which spreadsheets change."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", plain_id(name))


def plain_id(name: str) -> str:
    return name.lower().removeprefix("sub-")


def clashing(ids: Iterable[str]) -> set[str]:
    """The keys that several of these ids share, such as 07 and 007. Their zeros matter."""
    return {key for key, count in Counter(map(person_key, set(map(plain_id, ids)))).items() if count > 1}


def days(dates: Any) -> Any:
    return (dates - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1)


def facts_of(table: Table, person: pd.Series, **columns: pd.Series) -> pd.DataFrame:
    """A frame for ``Download.facts``, in which empty text is missing. Its index says where each row came from."""
    frame = pd.DataFrame({"person": person, **columns})
    frame = frame.mask(frame == "").dropna(subset="person")
    return frame.set_axis([f"{table.path.name}, row {row}" for row in frame.index])


def from_cdr(cdr: pd.Series) -> dict[str, pd.Series]:
    """The label that a global CDR gives. A blank is unknown, never a control, and so is a code such as 9."""
    rated = cdr.where(cdr.isin(CDR_RATINGS))
    label = rated.map(lambda value: "impaired" if value > 0 else "control", na_action="ignore")
    why = cdr.where(rated.isna()).map("its CDR is {:g}, which is not a rating from 0 to 3".format, na_action="ignore")
    source = label.map(lambda _: "cdr cdr_sb", na_action="ignore")
    return {"label": label, "cdr": rated, "label_from": source, "unlabelled": why}


def with_keys(download: Download) -> Download:
    """The same, with every person and session in the one spelling on which they are joined."""
    people = [scan.get("person", scan["subject"]) for scan in download.scans]
    exact = set().union(clashing(people), *(clashing(facts["person"]) for facts in download.facts))

    def keyed(name: str) -> str:
        return plain_id(name) if (key := person_key(name)) in exact else key

    scans = [
        scan | {"person": keyed(person), "session": visit_key(scan["session"]) if scan.get("session") else None}
        for scan, person in zip(download.scans, people, strict=True)
    ]
    frames = [facts.assign(person=facts["person"].map(keyed)) for facts in download.facts]
    frames = [
        f.assign(session=f["session"].map(visit_key, na_action="ignore")) if "session" in f else f for f in frames
    ]
    return replace(download, scans=scans, facts=frames)


def _nearest(scans: pd.DataFrame, known: pd.DataFrame, column: str, window: int) -> pd.Series:
    """Of two visits equally near, the earlier counts. A day with two different values has none."""
    dated = scans[["person", "day"]].dropna().astype({"person": str, "day": float}).sort_values("day")
    known = (
        known.drop_duplicates(["person", "day"], keep=False).astype({"person": str, "day": float}).sort_values("day")
    )
    nearest = pd.merge_asof(dated, known, on="day", by="person", direction="nearest", tolerance=float(window))
    return nearest[column].set_axis(dated.index).reindex(scans.index)


def _exactly(scans: pd.DataFrame, known: pd.DataFrame, keys: list[str], column: str) -> pd.Series:
    clash = known.duplicated(keys) & known["person"].isin(scans["person"])
    if clash.any() and column in ("label", "age", "sex", "mmse", "cdr_sb"):
        problem = f"this person already has another {column}, and nothing says which visit each scan belongs to."
        raise InputError(f"{clash.idxmax()}: {problem}")
    known = known.drop_duplicates(keys, keep=False).astype(dict.fromkeys(keys, str))
    return scans[keys].astype(str).merge(known, how="left")[column].set_axis(scans.index)


def _looked_up(scans: pd.DataFrame, facts: pd.DataFrame, column: str, window: int) -> pd.Series:
    """For each scan, the value at its own session, or at the nearest visit within the window that has one.

    A scan that cannot be placed in time gets the value of the person's one row, or if it names no visit at all, the
    value on which their rows agree.
    """
    keys = [name for name in KEYS if name in facts]
    known = facts[[*keys, column]].dropna().drop_duplicates()
    found = _nearest(scans, known, column, window) if "day" in keys else _exactly(scans, known, keys, column)
    if len(keys) > 1 and (unplaced := scans[keys[1]].isna()).any():
        agreed = facts[["person", column]].dropna().drop_duplicates().drop_duplicates("person", keep=False)
        single = scans["person"].isin(facts["person"].drop_duplicates(keep=False))
        timeless = unplaced & (single | (scans["session"].isna() & scans["day"].isna()))
        found = found.astype(object).mask(timeless, _exactly(scans, agreed, ["person"], column))
    return found


def join(download: Download, window: int | None = None) -> pd.DataFrame:
    """One row a scan with its facts, and with the reason in ``dropped`` for each that cannot be used.

    ``unlabelled`` says why a scan would have no label. The download has been through ``with_keys``.
    """
    window = download.window if window is None else window
    scans = pd.DataFrame(download.scans)
    scans = scans.reindex(columns=list(dict.fromkeys([*scans, *KEYS, "dropped", "label", "unlabelled"])))
    scans["dropped"] = scans["dropped"].astype(object).fillna("")
    for facts in download.facts:
        for column in facts.columns.difference(KEYS):
            if facts[column].notna().any():
                found = _looked_up(scans, facts, column, window)
                scans[column] = scans[column].astype(object).fillna(found) if column in scans else found
    if "born" in scans:
        age = ((scans["day"].astype(float) - scans.pop("born").astype(float)) / 365.25).round(1)
        scans["age"] = age.fillna(scans["age"].astype(float)) if "age" in scans else age
    if download.facts:
        listed = pd.concat(facts["person"] for facts in download.facts)
        drop(scans, ~scans["person"].isin(listed) & scans["label"].isna(), "the person is in none of the tables")
    dated = any("day" in facts for facts in download.facts)
    reason = f"no diagnosis within {window} days of the scan" if dated else "no diagnosis or CDR"
    scans["unlabelled"] = scans["unlabelled"].astype(object).fillna(reason)
    if any("label" in facts and {"session", "day"} & set(facts) for facts in download.facts):
        plain = scans["unlabelled"] == reason
        scans.loc[plain & scans["day"].isna(), "unlabelled"] = "no diagnosis or CDR in a row for its visit"
        timeless = scans["session"].isna() & scans["day"].isna() & plain
        scans.loc[timeless, "unlabelled"] = "its path names no visit, and the person has no one diagnosis"
    return scans.sort_values(["subject", "day", "session"], kind="stable")


def drop(scans: pd.DataFrame, chosen: pd.Series, reason: str | pd.Series) -> None:
    """Give the chosen scans this reason, unless they have one."""
    scans.loc[chosen.reindex(scans.index, fill_value=False).astype(bool) & (scans["dropped"] == ""), "dropped"] = reason


def first_match(patterns: Sequence[str], path: Path, folder: Path) -> re.Match[str] | None:
    """The first pattern found in a file's name, or else in its folders from the innermost to ``folder`` itself."""
    parts = path.parts[len(folder.parts) - 1 :][::-1]
    return next(filter(None, (re.search(pattern, part) for pattern in patterns for part in parts)), None)
