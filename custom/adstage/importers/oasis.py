"""OASIS-1, -2 and -3, with the publisher's tables."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.tables import Table
from adstage.importers.join import Download, facts_of, first_match, from_cdr

COLUMNS = ("id", "mri_id", "cdr", "m_f", "oasisid", "cdrtot", "days_to_visit", "ageatentry", "adrc_adrcclinicaldata_id")
SESSION = r"(OAS[12]_\d{4})_MR(\d+)"
SESSION_3 = r"(OAS3\d{4})_(?:MR_|sess?-)d(\d+)"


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


def oasis(folder: Path, images: Sequence[Path], tables: Sequence[Table]) -> Download | None:
    """Of one session's T1w files, a raw one is preferred, then the first by name."""
    early = [_early(t) for t in tables if "cdr" in t and t.text("mri_id", "id").str.upper().str.match("OAS[12]").any()]
    third = [_third(t) for t in tables if "oasisid" in t or "adrc_adrcclinicaldata_id" in t]
    found = {path: first_match([SESSION if early else SESSION_3], path, folder) for path in images}
    if not (early or third) or not any(found.values()):
        return None
    scans: list[dict[str, Any]] = []
    runs: dict[tuple[str, Any], Path] = {}
    for path, match in found.items():
        if match is None:
            scans.append({"subject": "", "image": path, "dropped": "no OASIS session in its name"})
            continue
        scan = {"subject": match[1], "image": path, "session": match[2], "preference": "PROCESSED" in path.parts}
        scan |= {"visit": f"MR{match[2]}"} if early else {"visit": f"d{match[2]}", "day": float(match[2])}
        if re.search(r"task-rest.*_bold", path.name):  # the longest, as the first can be a short test
            runs[match[1], match[2]] = max(path, runs.get((match[1], match[2]), path), key=lambda p: p.stat().st_size)
        elif "fseg" in path.name or (not early and "T1w" not in path.name):
            scans.append(scan | {"dropped": "not a T1w"})
        else:
            scans.append(scan)
    for scan in scans:
        scan["bold"] = runs.get((scan["subject"], scan.get("session")))
    return Download("OASIS", scans, early or third, window=365)
