"""An ADNI download, as IDA gives it or as Clinica converts it, with ADNI's tables."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import pandas as pd

from adstage.cohort.ranking import Candidate
from adstage.cohort.tables import Table
from adstage.cohort.visits import visit_key
from adstage.importers import adni_tables, bids
from adstage.importers.adni_tables import PERSON, AdniTables
from adstage.importers.join import Download, first_match

CONVERTED = r"ADNI(\d{3})S(\d{4,5})(?!\d)"
DATE_FOLDER = r"^(\d{4}-\d\d-\d\d)(?:_(\d\d)_(\d\d)|$)"
IMAGE_IDS = (r"_I(\d+)\.", r"^I(\d+)(?:\.|$)")
SERIES_IN_NAME = r"_MR_(.+?)_+br_"  # what follows is when the file was processed, not when the scan was taken
CORRECTIONS = re.compile(r"GradWarp|B1(?:.Correction)?|N3m?|Scaled(?!_2)")
RESTING = re.compile(r"rest|fcmri|fmri|bold", re.I)
ADNI_3 = "2016-08"  # since then the accelerated T1w is the standard one
EPOCH = date(1970, 1, 1)
SAME_VISIT_DAYS = 30


def _series(path: Path, folder: Path, person: str) -> str:
    """The series' name: the folder below the person's, or else the middle of the file's name."""
    parts = path.parts[len(folder.parts) - 1 :]
    below = parts[parts.index(person) + 1 : -1] if person in parts else ()
    if names := [name for name in below if not (re.match(DATE_FOLDER, name) or visit_key(name).startswith("days "))]:
        return names[0]
    return named[1] if (named := re.search(SERIES_IN_NAME, path.name, re.I)) else path.name.replace(person, "")


def _downloaded(path: Path, folder: Path, tables: AdniTables) -> dict[str, Any]:
    person, dated, image = (first_match(patterns, path, folder) for patterns in ([PERSON], [DATE_FOLDER], IMAGE_IDS))
    listed_date, described, listed_person = tables.images.get(image[1] if image else "", ("", "", ""))
    if (person := person or re.search(PERSON, listed_person)) is None:
        return {"subject": "", "image": path, "dropped": "no ADNI id in its path"}
    when, words = dated[1] if dated else listed_date, described or _series(path, folder, person[0])
    scan: dict[str, Any] = {"subject": person[0], "person": person[2], "site": person[1], "image": path}
    try:
        day: float | None = (date.fromisoformat(when) - EPOCH).days
        scan["date"] = when
    except ValueError:
        day = tables.day_of(person[2].lstrip("0"), visit_key(path.parent.name))
    if day is None:
        return scan | {"dropped": "no date or visit in its folders, and no date in an image list"}
    scan |= {"session": (when := (EPOCH + timedelta(day)).isoformat()), "day": day}
    if RESTING.search(words):
        return scan | {"resting": True}
    order = (*map(float, dated.groups("0")[1:] if dated else (0, 0)), float(image[1]) if image else 0)
    corrections = len(CORRECTIONS.findall(words))
    candidate = Candidate(path, CORRECTIONS.sub("", words), {}, order, corrections, accelerated=when >= ADNI_3)
    return scan | {"candidate": replace(candidate, excluded=not candidate.is_named)}


def _with_runs(found: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The scans, each with the nearest resting run of its visit."""
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    scans: list[dict[str, Any]] = []
    for scan in found:
        (runs[scan["person"]] if scan.pop("resting", False) else scans).append(scan)
    for scan in (scan for scan in scans if "candidate" in scan and not scan["candidate"].is_other):
        near = [(abs(run["day"] - scan["day"]), run["image"]) for run in runs[scan["person"]]]
        scan["bold"] = min(near)[1] if near and min(near)[0] <= SAME_VISIT_DAYS else None
    paired = {scan.get("bold") for scan in scans}
    alone = (run for own in runs.values() for run in own if run["image"] not in paired)
    return scans + [run | {"dropped": "a resting run that no T1w is paired with"} for run in alone]


def _converted(scan: dict[str, Any], tables: AdniTables) -> dict[str, Any]:
    """A scan of Clinica's BIDS or CAPS, whose session is a visit code, on the day of that visit."""
    if (person := re.search(CONVERTED, scan["subject"])) is None:
        return scan | {"dropped": "no ADNI id in its path"}
    scan = scan | {"subject": f"{person[1]}_S_{person[2]}", "person": person[2], "site": person[1]}
    day = tables.day_of(person[2].lstrip("0"), visit_key(scan["session"] or "bl"))
    return scan | ({"dropped": "its visit is in none of the tables"} if day is None else {"day": day})


def adni(folder: Path, images: Sequence[Path], tables: Sequence[Table]) -> Download | None:
    if not (own := adni_tables.recognised(tables)):
        return None
    read = AdniTables(own)
    if any(re.search(CONVERTED, path.name) for path in images):
        scans = [_converted(scan, read) for scan in bids.scans_of(folder, images)]
    else:
        scans = _with_runs([_downloaded(path, folder, read) for path in images])
    if not any(scan["subject"] for scan in scans):
        return None
    return Download("ADNI", scans, read.facts(), notes=read.notes)


def refine_mci(scans: pd.DataFrame) -> None:
    """EMCI and LMCI come from the baseline diagnosis, and apply only while the person is still MCI."""
    if "baseline" in scans:
        baseline = scans.pop("baseline")
        scans["label"] = scans["label"].mask((scans["label"] == "MCI") & baseline.notna(), baseline)
