"""A cohort table or MONAI data list, validated and turned into scans."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.discovery import find_t1_scans
from adstage.cohort.scans import Scan, is_picture, unique_names
from adstage.cohort.splits import check_supplied_split
from adstage.cohort.tables import Table, frame_as_table, is_table, key, read_content, read_table
from adstage.cohort.visits import in_order
from adstage.errors import InputError
from adstage.files import PathLike, as_list, as_path

PATHS = ("image", "bold", "confounds", "timeseries")
COLUMNS = ("subject", "image", "label", "scan", "slice", "visit", "date", "space", "split", "site", "sex", *PATHS[1:])
RANGES = {
    "mmse": ("MMSE", 0, 30),
    "cdr_sb": ("CDR sum of boxes", 0, 18),
    "moca": ("MoCA", 0, 30),
    "age": ("age", 0, 120),
    "tr": ("the repetition time in seconds", 0.1, 10),
}
ASK_FOR_DATES = "Fill in the date column, name visits such as bl and m12, or use --visits all."
SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
SEXES = {"m": 1.0, "male": 1.0, "man": 1.0, "f": 0.0, "female": 0.0, "woman": 0.0}
type Source = PathLike | pd.DataFrame


@dataclass(frozen=True)
class Cohort:
    """Scans to work on, the table that they came from, and those set aside with the reason."""

    scans: list[Scan]
    table: Table | None = None
    set_aside: list[tuple[Scan, str]] = field(default_factory=list)

    @property
    def simulated(self) -> bool:
        return any(scan.is_simulated for scan in self.scans)


def _read_data_list(path: Path) -> Table:
    """A MONAI data list as a table. Its sections are the split, and its ``labels`` name integer classes."""
    stored = read_content(path)
    try:
        content = json.loads(stored)
        content = {"training": content} if isinstance(content, list) else content
        names = content.get("labels", {})
        names = {str(k): v for k, v in (enumerate(names) if isinstance(names, list) else names.items())}
        sections = {name: items for name, items in content.items() if name in SPLITS and items}
        rows = []
        for section, items in sections.items():
            for item in items:
                cells = {"image": item} if isinstance(item, str) else item
                row = {key(name): "" if value is None else str(value) for name, value in cells.items()}
                if "label" in row:
                    row["label"] = str(names.get(row["label"], row["label"]))
                rows.append(({"split": section} if len(sections) > 1 else {}) | row)
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{path.name} is not a MONAI data list; data_lists/ has an example.") from error
    return Table(path, pd.DataFrame(rows, range(1, len(rows) + 1), dtype=str).fillna(""))


def _choice(table: Table, column: str, choices: dict[str, str]) -> pd.Series:
    text = table.text(column).str.lower()
    if (wrong := ~text.isin([*choices, ""])).any():
        allowed = " or ".join(dict.fromkeys(choices.values()))
        raise table.fault(wrong.idxmax(), f"{column} is {text[wrong.idxmax()]!r}, but must be {allowed}.")
    return text.map(choices).fillna("")


def _numbers(table: Table) -> pd.DataFrame:
    """Every column that holds numbers, with those that we know range-checked."""
    columns = {}
    for name in table.cells.columns.difference(COLUMNS):
        if name not in RANGES:
            with suppress(InputError):
                columns[name] = table.numbers(name)
            continue
        (title, low, high), values = RANGES[name], table.numbers(name)
        if (wrong := (values < low) | (values > high)).any():
            problem = f"{name} is {values[wrong.idxmax()]:g}, but {title} runs from {low} to {high}."
            raise table.fault(wrong.idxmax(), f"{problem} Correct it or leave the cell empty.")
        columns[name] = values
    sex = table.text("sex")
    columns["sex"] = sex.str.lower().map(SEXES).astype(float).fillna(pd.to_numeric(sex, errors="coerce"))
    return pd.DataFrame(columns, table.cells.index)


def one_spelling(names: pd.Series) -> pd.Series:
    """Names that differ only in letter case, width or a final full stop, all in their commonest spelling."""
    plain = names.str.normalize("NFKC").str.lower().str.removesuffix(".")
    counts = Counter(zip(plain, names, strict=True))
    usual = dict(sorted(counts, key=lambda pair: (-counts[pair], pair), reverse=True))  # the last of each stays
    return plain.map(usual).astype(str)


def class_names(labels: pd.Series) -> pd.Series:
    """Labels in one spelling each, a number's included: 1.0 is 1, and 0,50 is 0.5."""
    numeric = labels.str.fullmatch(r"-?\d+[.,]\d+")
    plain = labels.str.replace(",", ".").str.replace(r"\.?0*$", "", regex=True)
    return one_spelling(labels.mask(numeric, plain))


def _in_time(rows: pd.DataFrame, slices: pd.Series) -> pd.DataFrame:
    """The rows by person, time and slice. ``unordered`` marks the people whose first scan is not certain."""
    people = defaultdict(list)
    for row, subject, *facts in zip(
        rows.index, *(rows[c] for c in ("subject", "visit", "date", "label")), slices, strict=True
    ):
        people[subject].append((row, *facts))
    order, unordered = [], set()
    for subject, own in people.items():
        numbers, visits, dates, labels, places = zip(*own, strict=True)
        times, certain = in_order(visits, dates) if len(own) > 1 else ([()], True)
        order += [numbers[index] for index in sorted(range(len(own)), key=lambda index: (times[index], places[index]))]
        earliest = min(times)
        first = {label for label, time in zip(labels, times, strict=True) if label and time == earliest}
        if not certain or len(first) > 1:
            unordered.add(subject)
    rows = rows.loc[order]
    rows.attrs["unordered"] = unordered
    return rows


def _by_row(frame: pd.DataFrame) -> dict[Any, dict[str, Any]]:
    names, values = list(frame.columns), frame.to_numpy(object).tolist()
    return {row: dict(zip(names, cells, strict=True)) for row, cells in zip(frame.index, values, strict=True)}


def _tidy(table: Table) -> pd.DataFrame:
    """The known columns, checked and in one spelling, with absolute paths, in order of time and slice."""
    rows = table.cells.copy()
    for column in PATHS:
        rows[column] = [
            os.path.normpath(table.path.parent / os.path.expanduser(cell.replace("\\", "/"))) if cell else ""
            for cell in table.text(column)
        ]
    rows["subject"] = one_spelling(table.cells.get("subject", table.text()))
    rows["label"] = class_names(table.text("label"))
    rows["space"] = _choice(table, "space", {"native": "native", "mni": "mni"})
    rows["split"] = _choice(table, "split", SPLITS)
    rows["scan"], rows["visit"], rows["site"] = table.text("scan"), table.text("visit"), table.text("site")
    rows["date"] = table.dates("date").dt.strftime("%Y-%m-%d").fillna("")
    other_run = (rows["bold"] != "") & ~rows.duplicated(["image", "bold"])  # fMRIPrep makes one T1w for all sessions
    shared = other_run & rows.duplicated(["image", "subject"])
    if (twice := rows["image"].duplicated() & (rows["image"] != "") & ~shared).any():
        row = twice.idxmax()
        first = (rows["image"] == rows["image"][row]).idxmax()
        people = " and ".join(dict.fromkeys(rows["subject"][[first, row]]))
        raise table.fault(row, f"{table.cells['image'][row]} is already in row {first} ({people}). Remove one.")
    return _in_time(rows, table.numbers("slice").fillna(0))


def _scans(table: Table, space: str, each_picture: bool) -> list[Scan]:
    tidy = _tidy(table)
    rows, unordered = _by_row(tidy), tidy.attrs["unordered"]
    numbers = _by_row(_numbers(table))
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, row in rows.items():
        stacked = is_picture(Path(row["image"])) and not each_picture and (row["scan"] or row["subject"])
        groups[(row["subject"], row["scan"] or row["visit"] + row["date"]) if stacked else (str(number),)].append(
            number
        )

    scans, sources = [], []
    for group, members in groups.items():
        row = rows[members[0]]
        for column in ("label", "split"):
            if other := next((n for n in members if rows[n][column] != row[column]), None):
                both = f"{row[column] or 'blank'} and {rows[other][column] or 'blank'}"
                raise table.fault(
                    other, f"{row['subject']} has pictures with {column} {both}. One scan has one {column}."
                )
        files: dict[str, Any] = {column: Path(row[column]) if row[column] else None for column in PATHS[1:]}
        images = tuple(Path(rows[n]["image"]) for n in members if rows[n]["image"])
        named = "" if each_picture and is_picture(Path(row["image"])) else row["scan"]
        by_person = len(group) > 1 or not images  # otherwise the file names it
        name = named or ("_".join(filter(None, (row["subject"], row["visit"]))) if by_person else "")
        known = {column: value for column, value in numbers[members[0]].items() if value == value}
        scan = Scan(name, row["subject"], images, row["label"], row["space"] or space, row["split"], **files)
        scans.append(
            replace(scan, cells=row, numbers=known, rows=tuple(members), ordered=row["subject"] not in unordered)
        )
        sources.append(images[0] if images else table.path)
    return _named(scans, sources)


def _named(scans: list[Scan], sources: list[Path]) -> list[Scan]:
    """Give every scan a name of its own, and a person where it has none."""
    stems = iter(unique_names([source for scan, source in zip(scans, sources, strict=True) if not scan.name]))
    taken: set[str] = set()
    named: list[Scan] = []
    for scan in scans:
        name = scan.name or next(stems)
        for candidate in (name, f"{scan.subject}_{name}", f"{name}~{len(named) + 1}"):
            if candidate.lower() not in taken:
                break
        taken.add(candidate.lower())
        named.append(replace(scan, name=candidate, subject=scan.subject or candidate))
    return named


def read_cohort_table(source: Path | pd.DataFrame) -> Table:
    if isinstance(source, pd.DataFrame):
        table = frame_as_table(source)
    elif source.suffix.lower() == ".json":
        table = _read_data_list(source)
    else:
        table = read_table(source, (*COLUMNS, *RANGES))
    if table.cells.empty:
        raise InputError(f"{table.path.name} has no rows.")
    if "timeseries" not in table and "bold" not in table:
        table.require("image")
    return table


def load_cohort(
    data: Source | None, *, visits: str = "baseline", split: str = "person", space: str = "native"
) -> Cohort:
    """A labelled cohort, with every named file present. Under ``split="slice"`` each picture is a scan."""
    if not isinstance(data, pd.DataFrame) and (isinstance(data, list | tuple) or not as_list(data)):
        raise InputError("--data is required, and must be one cohort table.")
    source = data if isinstance(data, pd.DataFrame) else as_path(data)
    if isinstance(source, Path) and source.is_dir():
        raise InputError(
            f"{source} is a folder. Make a cohort table from it with: adstage cohort FOLDER --out cohort.csv"
        )
    table = read_cohort_table(source)
    table.require("subject", "label")
    if (blank := table.cells["subject"] == "").any():
        raise table.fault(blank.idxmax(), "subject is empty, and splits go by person. Fill it in.")
    scans = _scans(table, space, each_picture=split == "slice")
    if split == "slice" and not all(scan.is_picture for scan in scans):
        raise InputError("--split slice is for cohorts of 2D pictures; volumes are always split by person.")
    if split != "slice":
        check_supplied_split(scans)
    kept, set_aside, seen = [], [], set()
    for scan in scans:
        named = [*zip(scan.rows, scan.images, strict=False)]
        for row, file in named + [(scan.rows[0], f) for f in (scan.bold, scan.confounds, scan.timeseries) if f]:
            if not file.exists():
                raise table.fault(row, f"{file} does not exist. Paths are relative to the table.")
        if visits == "baseline" and split != "slice" and scan.label and scan.subject in seen and not scan.ordered:
            raise table.fault(scan.rows[0], f"nothing says which scan of {scan.subject} came first. {ASK_FOR_DATES}")
        if not scan.label:
            set_aside.append((scan, "no label"))
        elif visits == "baseline" and split != "slice" and scan.subject in seen:
            set_aside.append((scan, "not the person's first scan"))
        else:
            kept.append(scan)
            seen.add(scan.subject)
    return Cohort(kept, table, set_aside)


def find_scans(data: Source | Sequence[Source] | None, *, space: str = "native", any_kind: bool = False) -> Cohort:
    """Scans to assess, from any mix of scans, folders and tables. Labels and people are optional."""
    inputs: Sequence[object] = data if isinstance(data, list | tuple) else [] if data is None else [data]
    frames = [frame for frame in inputs if isinstance(frame, pd.DataFrame)]
    paths = [as_path(path) for path in inputs if not isinstance(path, pd.DataFrame) and as_list(path)]
    if not frames and not paths:
        raise InputError("--data is required.")
    scans, bare, table = [], [], None
    for frame in frames:
        table = read_cohort_table(frame)
        scans += _scans(table, space, each_picture=False)
    for path in dict.fromkeys(paths):
        if (is_table(path) or path.suffix.lower() == ".json") and not path.is_dir():
            table = read_cohort_table(path)
            scans += _scans(table, space, each_picture=False)
        elif not path.is_dir():
            if not path.exists() and len(inputs) == 1:
                raise InputError(f"{path} does not exist.")
            bare.append(path)
        elif found := find_t1_scans(path, any_kind=any_kind):
            bare += found
        else:
            raise InputError(f"{path} holds no scans (NIfTI, Analyze, MGZ, NRRD, MetaImage, DICOM or pictures).")
    scans += [Scan("", "", (path,), space=space) for path in dict.fromkeys(bare)]
    return Cohort(_named(scans, [scan.images[0] if scan.images else Path() for scan in scans]), table)
