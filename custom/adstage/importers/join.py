"""The one join between scans and clinical facts, which every importer maps its download onto."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.tables import Table
from adstage.errors import InputError

KEYS = ("person", "session", "day")


@dataclass
class Download:
    """What an importer found.

    Each of ``scans`` has ``subject`` and ``image``, and may have ``session``, ``day`` (days from any fixed origin),
    other cohort columns, a ``preference`` among one session's repeats (lowest wins), and a reason to be ``dropped``.
    Each frame of ``facts`` has ``person``, and ``session`` or ``day`` if it is about visits. Earlier frames win.
    """

    name: str
    scans: list[dict[str, Any]]
    facts: list[pd.DataFrame] = field(default_factory=list)
    window: int = 90


def person_key(name: str) -> str:
    """An id without regard to letter case or leading zeros, which spreadsheets change."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", name.lower().removeprefix("sub-").removeprefix("ses-"))


def days(dates: Any) -> Any:
    return (dates - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1)


def facts_of(table: Table, person: pd.Series, **columns: pd.Series) -> pd.DataFrame:
    """A frame for ``Download.facts``, in which empty text is missing. Its index says where each row came from."""
    frame = pd.DataFrame({"person": person.map(person_key), **columns})
    if "session" in frame:
        frame["session"] = frame["session"].map(person_key)
    frame = frame.mask(frame == "").dropna(subset="person")
    return frame.set_axis([f"{table.path.name}, row {row}" for row in frame.index])


def from_cdr(cdr: pd.Series) -> dict[str, pd.Series]:
    """The label that a global CDR gives. A blank is unknown, never a control."""
    label = cdr.where(cdr >= 0).map(lambda value: "impaired" if value > 0 else "control", na_action="ignore")
    return {"label": label, "cdr": cdr, "label_from": label.map(lambda _: "cdr cdr_sb", na_action="ignore")}


def _looked_up(scans: pd.DataFrame, facts: pd.DataFrame, column: str, window: int) -> pd.Series:
    """For each scan, the value at its own session or the nearest visit within the window that has one."""
    keys = [name for name in KEYS if name in facts]
    known = facts[[*keys, column]].dropna().drop_duplicates()
    if "day" in keys:
        dated = scans[["person", "day"]].dropna().astype({"person": str, "day": float}).sort_values("day")
        known = known.astype({"person": str, "day": float}).sort_values("day", kind="stable")
        nearest = pd.merge_asof(dated, known, on="day", by="person", direction="nearest", tolerance=float(window))
        return nearest[column].set_axis(dated.index).reindex(scans.index)
    clash = known.duplicated(keys) & known["person"].isin(scans["person"])
    if clash.any():
        problem = f"this person already has another {column}, and nothing says which visit each scan belongs to."
        raise InputError(f"{clash.idxmax()}: {problem}")
    return (
        scans[keys]
        .astype(str)
        .merge(known.drop_duplicates(keys).astype(dict.fromkeys(keys, str)), how="left")[column]
        .set_axis(scans.index)
    )


def join(download: Download, window: int | None = None) -> pd.DataFrame:
    """One row a scan with its facts, and with the reason in ``dropped`` for each that cannot be used."""
    if not download.scans:
        raise InputError(f"The folder looks like {download.name}, but holds no T1w scan.")
    window = download.window if window is None else window
    scans = pd.DataFrame(download.scans)
    scans = scans.reindex(columns=list(dict.fromkeys([*scans, *KEYS, "preference", "dropped", "label"])))
    scans["person"] = scans["person"].astype(object).fillna(scans["subject"]).map(person_key)
    scans["session"] = scans["session"].map(person_key, na_action="ignore")
    scans["dropped"] = scans["dropped"].astype(object).fillna("")
    for facts in download.facts:
        for column in facts.columns.difference(KEYS):
            found = _looked_up(scans, facts, column, window)
            scans[column] = scans[column].astype(object).fillna(found) if column in scans else found
    if "born" in scans:
        age = ((scans["day"] - scans.pop("born").astype(float)) / 365.25).round(1)
        scans["age"] = age.fillna(scans["age"]) if "age" in scans else age

    usable = scans[(scans["dropped"] == "") & scans["session"].notna()].sort_values(["preference", "image"])
    drop(scans, usable.duplicated(["person", "session"]), "a repeat, or another processing, of this visit's T1w")
    if download.facts:
        listed = pd.concat(facts["person"] for facts in download.facts)
        drop(scans, ~scans["person"].isin(listed) & scans["label"].isna(), "the person is in none of the tables")
    dated = any("day" in facts for facts in download.facts)
    scans.attrs["unlabelled"] = f"no diagnosis within {window} days of the scan" if dated else "no diagnosis or CDR"
    return scans.sort_values(["subject", "day"], kind="stable")


def drop(scans: pd.DataFrame, chosen: pd.Series, reason: str) -> None:
    """Give the chosen scans this reason, unless they have one."""
    scans.loc[chosen.reindex(scans.index, fill_value=False).astype(bool) & (scans["dropped"] == ""), "dropped"] = reason


def first_match(patterns: Sequence[str], path: Path, folder: Path) -> re.Match[str] | None:
    """The first pattern found in a file's name, or else in its folders from the innermost to ``folder`` itself."""
    parts = path.relative_to(folder.parent).parts[::-1]
    return next(filter(None, (re.search(pattern, part) for pattern in patterns for part in parts)), None)
