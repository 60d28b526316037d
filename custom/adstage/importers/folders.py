"""BIDS, a folder with a table of the user's own, and class folders."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.classes import is_stage
from adstage.cohort.cohort import SPLITS
from adstage.cohort.scans import entities, is_picture, stem
from adstage.cohort.tables import Table, read_table
from adstage.errors import InputError
from adstage.importers.join import Download, facts_of, first_match, from_cdr, person_key
from adstage.importers.people import group_pictures

PEOPLE = ("participant_id", "subject", "subject_id", "patient_id", "patient", "ptid", "id")
LABELS = ("label", "diagnosis", "dx", "group", "class")
NUMBERS = {"age": ("age", "age_bl"), "mmse": ("mmse", "mms"), "cdr_sb": ("cdr_sb", "cdrsb", "sumbox")}
COLUMNS = (*PEOPLE, *LABELS, "session_id")
KNOWN_IDS = (r"(\d{3}_S_\d{4,5})(?!\d)", r"(OAS[12]_\d{4}|OAS3\d{4})", r"(sub-[A-Za-z0-9]+)")


def _facts(table: Table, person: pd.Series, label: str | None) -> pd.DataFrame:
    """The usual columns under their usual names, and all others as they are."""
    columns = {name: table.text(name) for name in table.cells.columns.difference([*COLUMNS, "image", "person", "day"])}
    columns |= {name: table.numbers(*spellings) for name, spellings in NUMBERS.items()}
    columns |= {"sex": table.text("sex", "gender", "m_f")} | from_cdr(table.numbers("cdr_global", "cdr"))
    if label and label in table:
        columns[label] = table.text(label)
    if any(name in table for name in LABELS):
        given = table.text(*LABELS)
        if given.ne("").any():
            columns |= {"label": given, "label_from": table.text("label_from")}
    if "session_id" in table:
        columns["session"] = table.text("session_id")
    for name in ("bold", "confounds", "timeseries"):
        if name in table:
            columns[name] = table.text(name).map(lambda cell: cell and str(table.path.parent / cell))
    return facts_of(table, person, **columns)


def _visit(path: Path) -> tuple[str, str]:
    return entities(path).get("sub", ""), entities(path).get("ses", "")


def _functional(runs: Sequence[Path]) -> dict[str, Path]:
    """A visit's resting run: fMRIPrep's in MNI space with its confounds, or else the first raw one."""
    for run in (run for run in runs if "space-MNI152" in run.name and "desc-preproc" in run.name):
        for table in sorted(run.parent.glob("*_desc-confounds_*.tsv")):
            if all(entities(run).get(name) == value for name, value in entities(table).items() if name != "desc"):
                return {"bold": run, "confounds": table}
    return next(({"bold": run} for run in runs if "desc" not in entities(run)), {})


def bids(folder: Path, images: Sequence[Path], tables: Sequence[Table], label: str | None) -> Download | None:
    """Of one session's T1w files, a raw one is preferred, then the first by name."""
    anatomy = [p for p in images if p.parent.name == "anat" and stem(p).endswith("_T1w") and _visit(p)[0]]
    if not anatomy or not any("participant_id" in table for table in tables):
        return None
    runs: dict[tuple[str, str], list[Path]] = {}
    for path in images:
        if stem(path).endswith("_bold") and "rest" in entities(path).get("task", "").lower():
            runs.setdefault(_visit(path), []).append(path)
    scans = []
    for path in anatomy:
        (subject, session), named = _visit(path), entities(path)
        scan = {"subject": f"sub-{subject}", "image": path, "session": session or "1", "visit": session}
        scan |= {"preference": ("desc" in named) + ("space" in named), **_functional(runs.get(_visit(path), []))}
        scans.append(scan | {"space": "mni" if named.get("space", "").startswith("MNI152") else None})
    sessions = {path.parent.name: read_table(path, COLUMNS) for path in sorted(folder.glob("sub-*/sub-*_sessions.tsv"))}
    visits = [
        _facts(table, table.text("session_id").map(lambda _, name=name: name), label)
        for name, table in sessions.items()
    ]
    people = [_facts(table, table.text("participant_id"), label) for table in tables if "participant_id" in table]
    if visits:
        merged = pd.concat(visits)
        if merged["label"].notna().any():  # a person's baseline diagnosis must not label a later visit
            people = [
                facts if "session" in facts else facts.drop(columns=["label", "label_from", "cdr"]) for facts in people
            ]
        people.insert(0, merged)
    return Download("BIDS", scans, people)


def with_own_table(folder: Path, images: Sequence[Path], tables: Sequence[Table], label: str | None) -> Download | None:
    """Scans whose file or folder names hold the ids of a table."""
    tables = [table for table in tables if any(name in table for name in PEOPLE)]
    ids = {person_key(name): name for table in tables for name in table.text(*PEOPLE) if name}
    scans: list[dict[str, Any]] = []
    for path in images:
        words = re.split(r"([\W_]+)", "/".join([*path.relative_to(folder).parts[:-1], stem(path)]))
        spans = {
            "".join(words[a : b + 1]) for a in range(0, len(words), 2) for b in range(a, min(a + 12, len(words)), 2)
        }
        found = {person_key(span) for span in spans} & ids.keys()
        found = {key for key in found if not any(key != other and key in re.split(r"[\W_]+", other) for other in found)}
        if len(found) > 1:  # such as 007/scan_1: the id as it is written beats one that only equals it as a number
            found = {key for key in found if ids[key] in spans} or found
        reason = f"{'several' if found else 'none'} of the table's ids in its path"
        scans.append(
            {"subject": ids[found.pop()], "image": path}
            if len(found) == 1
            else {"subject": "", "image": path, "dropped": reason}
        )
    if all("dropped" in scan for scan in scans):
        return None
    return Download("a folder and a table", scans, [_facts(table, table.text(*PEOPLE), label) for table in tables])


def _class_depth(parts: Sequence[Sequence[str]]) -> int | None:
    """The level of folders that names the classes: one with the usual names, or else the first that varies."""
    levels = [{folders[depth] for folders in parts} for depth in range(min(map(len, parts)))]
    varied = [
        depth
        for depth, names in enumerate(levels)
        if len(names) > 1 and not {n.lower() for n in names} <= SPLITS.keys()
    ]
    return next((depth for depth in varied if any(map(is_stage, levels[depth]))), varied[0] if varied else None)


def class_folders(folder: Path, images: Sequence[Path], id_pattern: str | None) -> Download | None:
    """People come from ids in the paths, from a folder each, or else, for pictures, from the images themselves.

    Folders called train and test are not used as a split, since they usually share people.
    """
    nested = [path for path in images if path.parent != folder]
    parts = [path.relative_to(folder).parts[:-1] for path in nested]
    if not nested or (depth := _class_depth(parts)) is None or len({p[depth] for p in parts}) > 12:
        return None
    scans: list[dict[str, Any]] = [{"image": path, "label": p[depth]} for path, p in zip(nested, parts, strict=True)]
    named = [first_match([id_pattern] if id_pattern else KNOWN_IDS, path, folder) for path in nested]
    if id_pattern and not all(named):
        raise InputError(f"--id-pattern finds no id in {nested[named.index(None)].relative_to(folder)}.")
    own_folders = all(len(p) > depth + 1 and p[depth + 1].lower() not in SPLITS for p in parts)
    if all(named):
        people = [{"subject": match[match.lastindex or 0]} for match in named if match]
    elif own_folders:
        people = [{"subject": f"{p[depth]}_{p[depth + 1]}"} for p in parts]
    elif all(map(is_picture, nested)):
        people = group_pictures(nested, [scan["label"] for scan in scans])
    else:
        people = [{"subject": f"{p[depth]}_{stem(path)}"} for path, p in zip(nested, parts, strict=True)]
    loose = [
        {"subject": "", "image": path, "dropped": "not in a class folder"} for path in images if path.parent == folder
    ]
    return Download("class folders", [scan | person for scan, person in zip(scans, people, strict=True)] + loose)
