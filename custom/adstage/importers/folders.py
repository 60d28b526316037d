"""A folder with a table of the user's own, and class folders."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.classes import is_stage
from adstage.cohort.cohort import SPLITS
from adstage.cohort.scans import is_picture, stem
from adstage.cohort.tables import Table
from adstage.cohort.visits import visit_key
from adstage.errors import InputError, some
from adstage.importers.clinical import DATES, PEOPLE, VISITS, Clinical
from adstage.importers.join import Download, days, first_match
from adstage.importers.matching import Ids, match_people, parts_of, placed
from adstage.importers.people import group_pictures

KIND = re.compile(r"([-_ ](t[12]w?|flair|mp2?rage|brain|mask|seg|ce|gd))+$", re.I)
KNOWN_IDS = (r"(\d{3}_S_\d{4,5})(?!\d)", r"(OAS[12]_\d{4}|OAS3\d{4})", r"(sub-[A-Za-z0-9]+)")


def _in_time(scans: Sequence[dict[str, Any]]) -> None:
    """Give dated scans their day. DICOM studies are numbered by theirs, since no date from a header is written."""
    written = pd.Series([scan.get("date") or scan.get("study_date", "") for scan in scans], dtype=str)
    dates = pd.to_datetime(written.str.replace("-", ""), format="%Y%m%d", errors="coerce")
    studies: dict[str, set[float]] = defaultdict(set)
    for scan, day in zip(scans, days(dates), strict=True):
        if day == day:
            scan["day"] = day
            studies[scan["subject"]] |= {day} if "study_date" in scan else set()
        else:
            scan.pop("date", None)
    for scan in scans:
        if scan.pop("study_date", None) is not None and "day" in scan:
            scan["session"] = scan["visit"] = f"study {sorted(studies[scan['subject']]).index(scan['day']) + 1}"


def _joined_by(table: Table, scans: Sequence[dict[str, Any]]) -> list[str]:
    """What says which row is a scan's: a visit's name that paths hold too, or else, of several rows, the date."""
    visits = set(map(visit_key, set(table.text(*VISITS)) - {""}))
    named = {scan["visit"] for scan in scans if scan.get("visit") and not scan["visit"].startswith("study ")}
    if visits & set(map(visit_key, named)):
        return ["session"]
    if not table.text(*PEOPLE).loc[lambda ids: ids != ""].duplicated().any():
        return []
    return ["day"] if any(name in table for name in DATES) else ["session"] if visits else []


def with_own_table(folder: Path, images: Sequence[Path], tables: Sequence[Table], label: str | None) -> Download | None:
    """Scans whose file or folder names hold the ids of a table."""
    tables = [table for table in tables if any(name in table for name in PEOPLE)]
    if not tables:
        return None
    visits = {visit_key(name) for table in tables for name in set(table.text(*VISITS)) if name}
    found = match_people(images, folder, Ids(name for table in tables for name in table.text(*PEOPLE)))
    if not any(found):
        return None
    scans: list[dict[str, Any]] = []
    for path, matches in zip(images, found, strict=True):
        if len(people := sorted({match.person for match in matches})) != 1:
            reason = (
                f"several of the table's ids in its path: {some(people)}"
                if people
                else "none of the table's ids in its path"
            )
            scans.append({"subject": "", "image": path, "dropped": reason})
            continue
        own = (
            {"image": path}
            if is_picture(path)
            else placed(path, parts_of(path, folder), [m.text for m in matches], visits)
        )
        scans.append(own | {"subject": people[0], "person": matches[0].text})
    _in_time(scans)
    clinical = Clinical(tables, label)
    facts = [clinical.facts(table, _joined_by(table, scans)) for table in tables]
    return Download("a folder and a table", scans, facts, notes=clinical.notes)


def _class_depth(parts: Sequence[Sequence[str]]) -> int | None:
    """The level of folders that names the classes: one with the usual names, or else the first that varies."""
    levels = [{folders[depth] for folders in parts} for depth in range(min(map(len, parts)))]
    varied = [
        depth
        for depth, names in enumerate(levels)
        if len(names) > 1 and not {n.lower() for n in names} <= SPLITS.keys()
    ]
    return next((depth for depth in varied if any(map(is_stage, levels[depth]))), varied[0] if varied else None)


def _without_kind(name: str) -> str:
    """A file's name without an ending such as _t1 or _flair, which a person's several images differ by."""
    return KIND.sub("", name) or name


def class_folders(folder: Path, images: Sequence[Path], id_pattern: str | None) -> Download | None:
    """People come from ids in the paths, from a folder each, or else, for pictures, from the images themselves.

    Folders called train and test are not used as a split, since they usually share people.
    """
    nested = [path for path in images if path.parent != folder]
    parts = [path.relative_to(folder).parts[:-1] for path in nested]
    if not nested or (depth := _class_depth(parts)) is None or len({p[depth] for p in parts}) > 12:
        return None
    classes = {p[depth] for p in parts}
    if any(re.fullmatch(r"(sub|ses)-.*|\d{3}_S_\d+", name) for name in classes):  # people are no classes
        return None
    scans: list[dict[str, Any]] = [{"image": path, "label": p[depth]} for path, p in zip(nested, parts, strict=True)]
    named = [first_match([id_pattern] if id_pattern else KNOWN_IDS, path, folder) for path in nested]
    if id_pattern and not all(named):
        raise InputError(f"--id-pattern finds no id in {nested[named.index(None)].relative_to(folder)}.")
    own_folders = all(len(p) > depth + 1 and p[depth + 1].lower() not in SPLITS for p in parts)
    if all(named):
        ids = [match[match.lastindex or 0] for match in named if match]
        people: list[dict[str, Any]] = [{"subject": name} for name in ids]
    elif not own_folders and all(map(is_picture, nested)):
        ids, people = [""] * len(nested), group_pictures(nested, [scan["label"] for scan in scans])
    else:
        ids = [
            p[depth + 1] if own_folders else _without_kind(stem(path)) for path, p in zip(nested, parts, strict=True)
        ]
        people = [{"subject": f"{p[depth]}_{name}"} for name, p in zip(ids, parts, strict=True)]
    for scan, person, name in zip(scans, people, ids, strict=True):
        path = scan["image"]
        scan |= person if is_picture(path) else person | placed(path, parts_of(path, folder)[depth + 1 :], [name])
        if not is_picture(path) and not scan["session"]:  # one person in two classes was scanned at two visits
            scan["session"] = scan["label"]
    _in_time(scans)
    loose = [
        {"subject": "", "image": path, "dropped": "not in a class folder"} for path in images if path.parent == folder
    ]
    return Download("class folders", scans + loose)
