"""``adstage cohort``: recognise a download, join it, choose from it, and write the cohort table."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import nibabel as nib
import pandas as pd
from nibabel.filebasedimages import ImageFileError

from adstage.cohort.classes import order_classes
from adstage.cohort.cohort import PATHS, load_cohort
from adstage.cohort.scans import Scan, find_images, is_picture, read_sidecars
from adstage.cohort.tables import Table, is_table, key, read_table
from adstage.errors import InputError, ScanError, one_line
from adstage.files import as_path, digest, replacing, safe_name, write_csv, write_json
from adstage.importers import adni, folders, oasis
from adstage.importers.join import KEYS, Download, drop, join
from adstage.importers.selection import as_label, select_classes, select_people
from adstage.ledger import Ledger, listed, numbered
from adstage.notes import say
from adstage.preprocess import dicom
from adstage.preprocess.cache import content_hash
from adstage.report.page import write_page
from adstage.report.results import cohort_section

KNOWN = tuple(dict.fromkeys((*folders.COLUMNS, *oasis.COLUMNS, *adni.COLUMNS)))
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


@contextmanager
def _beside(out: Path, suffix: str, ending: str) -> Iterator[Path]:
    """Where to write OUT_SUFFIX. A file there that someone else wrote, or has edited, stays, and ours is numbered."""
    ledger = Ledger(out.parent, "cohort")

    def is_free(name: str) -> bool:
        path = out.parent / name
        return not os.path.lexists(path) or (
            name in ledger.own and ledger.own[name].get("hash") == content_hash([path])
        )

    name = next(filter(is_free, numbered(f"{out.stem}_{suffix}", ending)))
    yield out.parent / name
    ledger.record(name, hash=content_hash([out.parent / name]))
    if name != (usual := f"{out.stem}_{suffix}{ending}"):
        say(f"{usual} is not as adstage wrote it, so it is kept, and the new one is {name}.")


def _recognise(folder: Path, tables: list[Table], label: str | None, id_pattern: str | None, given: bool) -> Download:
    if not (images := list(find_images(folder))):
        raise InputError(f"{folder} holds no scans.")
    volumes = [path for path in images if not is_picture(path)]
    download = (
        adni.adni(folder, volumes, tables)
        or oasis.oasis(folder, volumes, tables)
        or folders.bids(folder, volumes, tables, label)
        or folders.with_own_table(folder, volumes or images, tables, label)
    )
    if download is None and given:
        raise InputError(f"No id in {tables[0].path.name} is part of a scan's path in {folder}.")
    if download := download or folders.class_folders(folder, volumes or images, id_pattern):
        return download
    raise InputError(f"{folder} has no class folders and no table that names its scans. Give the table with --table.")


def _is_template_slab(path: Path) -> bool:
    """Whether a NIfTI says that it is in MNI space and is too thin to be aligned anyway."""
    with suppress(ImageFileError, OSError, EOFError, ValueError):
        if isinstance(image := nib.load(path), nib.Nifti1Pair):
            extent = [side * size for side, size in zip(image.shape[:3], image.header.get_zooms(), strict=False)]
            return bool(image.header["sform_code"] == 4 and min(extent) < 90)
    return False


def _converted_run(series: Path, subject: str, into: Path) -> Path:
    """A DICOM run as NIfTI with a sidecar, both holding only voxels, geometry and timing."""
    target = into / f"{safe_name(subject)}_{digest(str(series))[:8]}_bold.nii.gz"
    with dicom.converted(series, functional=True) as (found, _):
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
    beside = (out.with_name(f"{out.stem}_{name}") for name in ("dropped.csv", "report.html"))
    if Ledger(out.parent, "cohort").is_foreign(out.name) and out.stat().st_size and not all(map(Path.exists, beside)):
        raise InputError(f"{out} would be overwritten, and adstage did not write it. Choose another --out.")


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
    space: str | None = None,
    id_pattern: str | None = None,
) -> None:
    """Write ``out``, with OUT_dropped.csv and OUT_report.html beside it."""
    source, target, label = as_path(folder), as_path(out), label and key(label)
    if not source.is_dir():
        raise InputError(f"{source} is not a folder.")
    if target.suffix.lower() != ".csv" or target in map(as_path, table):
        raise InputError("--out must name a .csv file that is not one of the input tables.")
    try:
        re.compile(id_pattern or "")
    except re.error as error:
        raise InputError(f"--id-pattern is not a regular expression: {error}.") from error
    _check_replaceable(target)
    download = _recognise(source, _tables(source, table, target), label, id_pattern, bool(table))
    scans = join(download, window)
    adni.refine_mci(scans)
    if label:
        if label not in scans:
            raise InputError(f"--label names {label}, but the tables give {', '.join(scans.columns.difference(KEYS))}.")
        scans["label"] = scans[label].map(as_label, na_action="ignore")
        scans["label_from"] = "cdr cdr_sb" if label == "cdr" else label
    drop(scans, scans["label"].isna(), scans.attrs["unlabelled"])
    select_people(scans, min_age, max_age, sites, without_sites)
    select_classes(scans, classes)

    dropped = scans[scans["dropped"] != ""].rename(columns={"dropped": "reason"}).fillna({"label": ""})
    kept: Any = scans[scans["dropped"] == ""].drop(columns=[*KEYS, "preference", "dropped"]).astype(object)
    with _beside(target, "dropped", ".csv") as path:
        write_csv(path, dropped[["subject", "image", "label", "reason"]])
    if kept.empty:
        raise InputError(f"All {len(scans)} scans were dropped, most because: {dropped['reason'].mode()[0]}.")
    slabs = kept["image"].map(lambda path: "mni" if not is_picture(path) and _is_template_slab(path) else None)
    kept["space"] = space or (kept["space"].fillna(slabs) if "space" in kept else slabs)
    _fill_functional(kept, target.with_name(f"{target.stem}_bold"))
    used = _write(target, kept)

    names = sorted({scan.label for scan in used})
    names = order_classes(names) if len(names) > 1 else names
    say(f"Read as {download.name}. Kept {len({scan.subject for scan in used})} people:")
    for name in names:
        rows = kept[kept["label"] == name]
        say(f"  {name}: {rows['subject'].nunique()} people, {len(rows)} images")
    for reason, number in dropped["reason"].value_counts().items():
        say(f"Dropped {number}: {reason}.")
    excluded = [(Scan("", row.subject, label=row.label), row.reason) for row in dropped.itertuples()]
    section = cohort_section(used, excluded, {"kept": used}, names)
    with _beside(target, "report", ".html") as path:
        write_page(path, "Cohort", f"Read as {download.name}.", [section])
    say(f"Cohort: {target}")
