"""``adstage cohort``: recognise a download, join it, choose from it, and write the cohort table."""

import os
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import nibabel as nib
import pandas as pd

from adstage.cohort.classes import is_stage
from adstage.cohort.cohort import PATHS, class_names, load_cohort
from adstage.cohort.discovery import find_images
from adstage.cohort.scans import Scan, is_picture, read_sidecars
from adstage.cohort.tables import Table, is_table, key, read_table
from adstage.errors import InputError, ScanError, one_line
from adstage.files import as_path, digest, replacing, safe_name, write_csv, write_json
from adstage.importers import adni, adni_tables, bids, clinical, folders, oasis
from adstage.importers.choice import is_template_slab, one_a_visit
from adstage.importers.class_folders import class_folders
from adstage.importers.conversion import label_conversion
from adstage.importers.join import KEYS, Download, drop, join, with_keys
from adstage.importers.selection import as_label, select_classes, select_people
from adstage.importers.summary import beside, summarise
from adstage.ledger import Ledger, listed
from adstage.notes import say
from adstage.preprocess import dicom

KNOWN = tuple(dict.fromkeys((*clinical.COLUMNS, *oasis.COLUMNS, *adni_tables.COLUMNS)))
WORKING = (*KEYS, "dropped", "unlabelled", "chosen", "preferred_to")
FIRST = ("subject", "image", "label", "slice", "visit", "date", "space", "age", "sex", "site", "mmse", "cdr_sb")


def _tables(folder: Path, given: Sequence[object], out: Path) -> list[Table]:
    """The tables given, or else those at the top of the folder that have a header we know."""
    if given:
        return [read_table(as_path(path), KNOWN) for path in given]
    found, own = [], listed(folder)
    for path in sorted(folder.iterdir()):
        earlier = (
            re.fullmatch(rf"{re.escape(out.stem)}(_dropped|_earlier\d+)?\.csv", path.name) and path.parent == out.parent
        )
        if is_table(path) and not (earlier or path.name in own or path.name.startswith((".", "~"))):
            try:
                found.append(read_table(path, KNOWN))
            except InputError as error:
                say(f"Not used: {one_line(error)}")
    return found


def _are_people(by_class: Download, tables: Sequence[Table]) -> bool:
    """Whether what looked like class folders are the people of a table, in a column that we do not know."""
    names = {scan["label"] for scan in by_class.scans if "label" in scan and not is_stage(scan["label"])}
    columns = (table.cells[column] for table in tables for column in table.cells if column not in clinical.LABELS)
    return any(cells.is_unique and cells.isin(names).any() for cells in columns)


def _recognise(folder: Path, tables: list[Table], label: str | None, id_pattern: str | None, given: bool) -> Download:
    if not (images := find_images(folder)):
        raise InputError(f"{folder} holds no scans.")
    volumes = [path for path in images if not is_picture(path)]
    download = (
        adni.adni(folder, volumes, tables)
        or oasis.oasis(folder, volumes, tables)
        or bids.bids(folder, volumes, tables, label)
        or folders.with_own_table(folder, volumes or images, tables, label)
    )
    if download is None and given:
        raise InputError(f"No id in {tables[0].path.name} is part of a scan's path in {folder}.")
    if download is not None:
        return download
    if (download := class_folders(folder, volumes or images, id_pattern)) and not _are_people(download, tables):
        download.notes += [
            f"{table.path.name} is not used: none of its ids is in the scans' paths." for table in tables
        ]
        return download
    if tables:
        raise InputError(
            f"No id in {tables[0].path.name} is part of a scan's path. Its ids belong in a column named subject or id."
        )
    raise InputError(f"{folder} has no class folders and no table that names its scans. Give the table with --table.")


def _converted_run(series: Path, subject: str, into: Path) -> Path:
    """A DICOM run as NIfTI with a sidecar, both holding only voxels, geometry and timing."""
    target = into / f"{safe_name(subject)}_{digest(str(series))[:8]}_bold.nii.gz"
    with dicom.converted(series, functional=True) as found:
        source = nib.Nifti1Image.from_filename(found.path)
        with replacing(target) as partial:
            nib.Nifti1Image(source.dataobj[...], source.affine).to_filename(partial)
    write_json(target.with_name(target.name.replace(".nii.gz", ".json")), found.timing)
    return target


def _fill_functional(kept: pd.DataFrame, into: Path) -> None:
    for column in {"bold", "tr"} - set(kept):
        kept[column] = None
    for index, run in kept["bold"].dropna().items():
        try:
            path = _converted_run(Path(run), kept.loc[index, "subject"], into) if Path(run).is_dir() else Path(run)
            kept.at[index, "bold"] = path
            kept.at[index, "tr"] = read_sidecars(path).get("RepetitionTime", kept.at[index, "tr"])
        except ScanError as error:
            say(f"{kept.loc[index, 'subject']}: the resting run is left out, as {one_line(error)}.")
            kept.loc[index, "bold"] = None


def _write(out: Path, kept: pd.DataFrame) -> list[Scan]:
    """Write the table once it has passed the checks of training. An earlier, different one is renamed."""
    for column in set(PATHS) & set(kept):
        kept[column] = kept[column].map(lambda p: os.path.relpath(p, out.parent), na_action="ignore")
    kept = kept.sort_values(["subject", "slice"]) if "slice" in kept else kept
    kept = kept[list(dict.fromkeys([*(name for name in FIRST if name in kept), *kept]))].dropna(axis=1, how="all")
    with replacing(out) as partial:
        write_csv(
            partial,
            kept.map(lambda cell: as_label(cell) if isinstance(cell, int | float) else cell, na_action="ignore"),
        )
        try:
            scans = load_cohort(partial, visits="all").scans
        except InputError as error:
            raise InputError(
                f"The joined table is not a valid cohort: {str(error).replace(partial.name, out.name)}"
            ) from error
        if out.exists() and out.read_bytes() != partial.read_bytes():
            earlier = next(p for n in count(1) if not (p := out.with_stem(f"{out.stem}_earlier{n}")).exists())
            earlier.write_bytes(out.read_bytes())
            say(f"The earlier {out.name} is kept as {earlier.name}.")
    Ledger(out.parent, "cohort").record(out.name)
    return scans


def _check_replaceable(out: Path) -> None:
    """A table is adstage's if it is listed, or if it has the two files beside it that release 0.1 wrote with one."""
    written = (out.with_name(f"{out.stem}_{name}") for name in ("dropped.csv", "report.html"))
    if Ledger(out.parent, "cohort").is_foreign(out.name) and out.stat().st_size and not all(map(Path.exists, written)):
        raise InputError(f"{out} would be overwritten, and adstage did not write it. Choose another --out.")


def _label(scans: pd.DataFrame, download: Download, label: str | None, within: float | None) -> None:
    """Settle each scan's label, and drop those that have none."""
    adni.refine_mci(scans)
    if within is not None:
        label_conversion(scans, download, within)
    elif label == "conversion" and label not in scans:
        raise InputError("--label conversion needs --within MONTHS, such as --within 36.")
    elif label:
        if label not in scans:
            raise InputError(
                f"--label names {label}, but the tables give {', '.join(scans.columns.difference(WORKING))}."
            )
        scans["label"] = scans[label].map(as_label, na_action="ignore")
        scans["label_from"] = "cdr cdr_sb" if label == "cdr" else label
    drop(scans, scans["label"].isna(), scans["unlabelled"])
    scans["label"] = class_names(scans["label"].fillna("").astype(str)).replace("", None)


def build_cohort(
    folder: object,
    out: object,
    *,
    table: Sequence[object] = (),
    classes: object = None,
    label: str | None = None,
    min_age: float | None = None,
    max_age: float | None = None,
    sites: object = None,
    without_sites: object = None,
    window: int | None = None,
    within: float | None = None,
    prefer: Sequence[str] = (),
    space: str | None = None,
    id_pattern: str | None = None,
) -> None:
    """Write ``out``, with OUT_dropped.csv and OUT_report.html beside it."""
    source, target, label = as_path(folder), as_path(out), label and key(label)
    if not source.is_dir():
        raise InputError(f"{source} is not a folder.")
    if target.suffix.lower() != ".csv" or target in map(as_path, table):
        raise InputError("--out must name a .csv file that is not one of the input tables.")
    for option, pattern in [("id-pattern", id_pattern or ""), *(("prefer", pattern) for pattern in prefer)]:
        try:
            re.compile(pattern)
        except re.error as error:
            raise InputError(f"--{option} is not a regular expression: {error}.") from error
    if within is not None and (label != "conversion" or not within > 0):
        raise InputError("--within goes with --label conversion, and is a number of months above 0.")
    _check_replaceable(target)
    download = with_keys(_recognise(source, _tables(source, table, target), label, id_pattern, bool(table)))
    if not download.scans:
        raise InputError(f"The folder looks like {download.name}, but holds no T1w scan.")
    one_a_visit(download, source, prefer, space)
    scans = join(download, window)
    _label(scans, download, label, within)
    select_people(scans, min_age, max_age, sites, without_sites)
    select_classes(scans, classes)

    chosen = scans[scans["dropped"] == ""]
    dropped = scans[~scans["image"].isin(set(chosen["image"]))].drop_duplicates("image")
    dropped = dropped.rename(columns={"dropped": "reason"}).fillna({"label": ""})
    with beside(target, "dropped", ".csv") as path:
        write_csv(path, dropped[["subject", "image", "label", "reason"]])
    if chosen.empty:
        rivals = dropped["reason"][dropped["reason"] != "not a T1w"]
        reason = (dropped["reason"] if rivals.empty else rivals).mode()[0]
        raise InputError(f"All {len(dropped)} scans were dropped, most because: {reason}.")
    kept: Any = chosen.drop(columns=list(WORKING), errors="ignore").astype(object).replace("", None)
    slabs = None if space else kept["image"].map(lambda path: "mni" if is_template_slab(path) else None)
    kept["space"] = space or (kept["space"].fillna(slabs) if "space" in kept else slabs)
    _fill_functional(kept, target.with_name(f"{target.stem}_bold"))
    summarise(target, source, download, _write(target, kept), chosen, dropped)
