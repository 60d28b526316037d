"""A volume's visit, from its path or else its DICOM study, and what is left of the path to rank it by."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.discovery import candidate_of
from adstage.cohort.visits import IN_A_NAME, time_of, visit_key
from adstage.importers.join import days

STUDY = "study "


def _visits_in(part: str, known: Collection[str], *, is_folder: bool, below_person: bool) -> list[str]:
    """Above the person's folder, a word such as test is no visit, and a date in a longer name is the export's."""
    if is_folder and part and (time := time_of(part)):
        stated = not time[0].startswith("numbered") or re.fullmatch(r"(?i)v[-_ ]?\d+", part)
        if visit_key(part) in known or (stated and (below_person or time[0] == "date")):
            return [part]
    found = [match[0] for match in IN_A_NAME.finditer(part)]
    found += [word for word in re.findall(r"[^\W_]+", part) if not word.isdigit() and visit_key(word) in known][:1]
    return [name for name in found if below_person or not visit_key(name).startswith("date")]


def _taken_out(parts: list[str], known: Collection[str], person_depth: int) -> str:
    """The visit that a path names, which is then no longer in ``parts``. ``known`` holds the keys of the table's."""
    names: list[str] = []
    for index in (*range(person_depth, len(parts)), *range(person_depth)[::-1]):
        if index < person_depth and names:
            break
        for name in _visits_in(
            parts[index], known, is_folder=index < len(parts) - 1, below_person=index >= person_depth
        ):
            if not (names and re.fullmatch(r"(?i)t\d", name)):  # T1 in a time point's folder is the contrast
                parts[index] = parts[index].replace(name, "", 1)
                names.append(name)
    return next((name for name in names if visit_key(name) in known), names[0] if names else "")


def placed(path: Path, parts: Sequence[str], ids: Iterable[str], visits: Collection[str] = ()) -> dict[str, Any]:
    """A volume's visit and its candidate, from the ``parts`` of its path and the ``ids`` that they hold."""
    rest = list(parts)
    for text in filter(None, ids):
        rest = [_without(text, part) for part in rest]
    depth = next((index for index, part in enumerate(parts) if part != rest[index]), 0)
    visit = _taken_out(rest, visits, depth)
    candidate = candidate_of(path, "/".join(filter(None, rest)))
    scan: dict[str, Any] = {"image": path, "candidate": candidate}
    if (time := time_of(visit)) and time[0] == "date":
        date = "{:04.0f}-{:02.0f}-{:02.0f}".format(*time[1])
        return scan | {"date": date, "session": date}
    if not visit and (study := candidate.header.get("StudyInstanceUID")):
        return scan | {"session": STUDY + study, "study_date": candidate.header.get("StudyDate", "")}
    return scan | {"visit": visit.removeprefix("ses-"), "session": visit}


def _without(text: str, part: str) -> str:
    """A name without an id that stands in it as whole words."""
    before, found, after = part.partition(text)
    if not found or before[-1:].isalnum() or after[:1].isalnum():
        return before + found + _without(text, after) if found else part
    return before.removesuffix("sub-") + after


def give_days(scans: Sequence[dict[str, Any]]) -> None:
    """Give dated scans their day. DICOM studies are numbered by theirs, since no date from a header is written."""
    written = pd.Series([scan.get("date") or scan.get("study_date", "") for scan in scans], dtype=str)
    dates = pd.to_datetime(written.str.replace("-", ""), format="%Y%m%d", errors="coerce")
    studies: dict[str, set[float]] = defaultdict(set)
    for scan, day in zip(scans, days(dates), strict=True):
        if day != day:
            scan.pop("date", None)
            continue
        scan["day"] = day
        if "study_date" in scan:
            studies[scan["subject"]].add(day)
    for scan in scans:
        if scan.pop("study_date", None) is not None and "day" in scan:
            scan["session"] = scan["visit"] = f"{STUDY}{sorted(studies[scan['subject']]).index(scan['day']) + 1}"
