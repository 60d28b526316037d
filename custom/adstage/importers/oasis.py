"""OASIS-1, -2 and -3, with the publisher's tables."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.discovery import bids_words, candidate_of
from adstage.cohort.tables import Table
from adstage.cohort.visits import days_of_key, visit_key
from adstage.importers import bids
from adstage.importers.join import Download, facts_of, first_match, from_cdr

COLUMNS = ("id", "mri_id", "cdr", "m_f", "oasisid", "cdrtot", "days_to_visit", "ageatentry", "adrc_adrcclinicaldata_id")
SESSION = r"(OAS[12]_\d{4})_MR(\d+)"
SESSION_3 = r"(OAS3\d{4})_(?:MR_|sess?-)d(\d+)"
CONVERTED = {True: r"sub-OASIS1(\d{4})", False: r"sub-(OAS3\d{4})"}  # by whether it is OASIS-1


def _early(table: Table) -> pd.DataFrame:
    ids = table.text("mri_id", "id").str.upper().str.extract(SESSION).fillna("")
    numbers = {name: table.numbers(name) for name in ("age", "mmse")}
    return facts_of(table, ids[0], session=ids[1], sex=table.text("m_f"), **numbers, **from_cdr(table.numbers("cdr")))


def _third(table: Table) -> pd.DataFrame:
    if "ageatentry" in table and "cdr" not in table:
        sex = table.text("gender", "m_f").replace({"1": "M", "2": "F"})
        return facts_of(table, table.text("oasisid", "subject"), born=-365.25 * table.numbers("ageatentry"), sex=sex)
    old = table.text("adrc_adrcclinicaldata_id").str.extract(r"(OAS3\d{4})_\w+_d(\d+)")
    day = table.numbers("days_to_visit").fillna(old[1].astype(float))
    return facts_of(
        table,
        old[0].fillna(table.text("oasisid")),
        day=day,
        born=(day - 365.25 * table.numbers("age_at_visit")).fillna(-365.25 * table.numbers("ageatentry")),
        mmse=table.numbers("mmse"),
        cdr_sb=table.numbers("cdrsum", "sumbox"),
        dx1=table.text("dx1"),
        **from_cdr(table.numbers("cdrtot", "cdr")),
    )


def _converted(scan: dict[str, Any], early: bool) -> dict[str, Any]:
    """A scan of Clinica's BIDS or CAPS. Its sessions are months from entry; for OASIS-1 it converts only MR1."""
    if (person := re.search(CONVERTED[early], scan["subject"])) is None:
        return scan | {"dropped": "no OASIS id in its path"}
    if early:
        return scan | {"subject": f"OAS1_{person[1]}", "session": "1", "visit": "MR1"}
    return scan | {"subject": person[1], "day": days_of_key(visit_key(scan["session"]))}


def _downloaded(folder: Path, images: Sequence[Path], early: bool) -> list[dict[str, Any]]:
    scans: list[dict[str, Any]] = []
    runs: dict[tuple[str, Any], Path] = {}
    for path in images:
        if (match := first_match([SESSION if early else SESSION_3], path, folder)) is None:
            scans.append({"subject": "", "image": path, "dropped": "no OASIS session in its name"})
        elif re.search(r"task-rest.*_bold", path.name):  # the longest, as the first can be a short test
            rivals = path, runs.get((match[1], match[2]), path)
            runs[match[1], match[2]] = max(rivals, key=lambda p: (p.exists() and p.stat().st_size, p.name))
        else:
            words = re.sub(rf"(sub-)?({SESSION}|{SESSION_3})", "", bids_words(path, folder))
            words = "processed/" * ("PROCESSED" in path.parts) + words
            scan = {"subject": match[1], "image": path, "session": match[2], "candidate": candidate_of(path, words)}
            scans.append(
                scan | ({"visit": f"MR{match[2]}"} if early else {"visit": f"d{match[2]}", "day": float(match[2])})
            )
    return [scan | {"bold": runs.get((scan["subject"], scan.get("session")))} for scan in scans]


def oasis(folder: Path, images: Sequence[Path], tables: Sequence[Table]) -> Download | None:
    early = [_early(t) for t in tables if "cdr" in t and t.text("mri_id", "id").str.upper().str.match("OAS[12]").any()]
    third = [_third(t) for t in tables if "oasisid" in t or "adrc_adrcclinicaldata_id" in t]
    if not (early or third):
        return None
    if any(re.search(f"{CONVERTED[bool(early)]}_ses-M", path.name) for path in images):
        scans = [_converted(scan, bool(early)) for scan in bids.scans_of(folder, images)]
    else:
        scans = _downloaded(folder, images, bool(early))
    return Download("OASIS", scans, early or third, window=365) if any(scan["subject"] for scan in scans) else None
