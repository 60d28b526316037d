"""Finding the scans below a folder."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from adstage.cohort import dicoms
from adstage.cohort.ranking import Candidate, choose
from adstage.cohort.scans import PICTURES, VOLUMES, entities, is_picture, stem
from adstage.errors import some
from adstage.files import read_json
from adstage.ledger import LEDGER, MARK, listed
from adstage.notes import say

STATED = ("Modality", "ImageType", "MRAcquisitionType", "ContrastBolusAgent", "ContrastBolusIngredient")


def _walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder that is not hidden, once however it is linked, with the names of its files."""
    visited = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        if (identity := ((status := os.stat(root)).st_dev, status.st_ino or root)) in visited:
            folders.clear()
            continue
        visited.add(identity)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield Path(root), sorted(files)


def _dicom_scans(folder: Path) -> list[Path]:
    """The folder itself, or where it holds several studies, a file of each one's T1w."""
    studies = dicoms.by_study(dicoms.series_in(folder))
    best = (dicoms.rank_series(study)[1] for study in studies if len(studies) > 1)
    return [series[0].files[0] for series in best if series] or [folder]


def find_images(folder: Path) -> list[Path]:
    """Volumes, pictures and DICOM folders and zips below a folder, except hidden files and adstage's own results.

    A scan that adstage aligned is left out only where its source is found too.
    """
    found: list[Path] = []
    own: dict[Path, dict[str, Any]] = {}
    for here, files in _walk(folder):
        if LEDGER in files or MARK in files:
            own |= {here / name: entry for name, entry in listed(here).items()}
        files = [name for name in files if not name.startswith(".")]
        images = [name for name in files if name.lower().endswith(VOLUMES + PICTURES)]
        headers = {name.replace(".hdr", ".img") for name in images if ".hdr" in name}
        found += [here / name for name in images if name not in headers]
        others = [here / name for name in files if not name.lower().endswith((*VOLUMES, *PICTURES, ".json", ".tsv"))]
        found += filter(dicoms.is_dicom_zip, others)
        if any(map(dicoms.is_dicom, islice((path for path in others if path not in own), 8))):
            found += _dicom_scans(here)
    if not own:
        return found
    sources = {path: path.parent / entry["source"] for path, entry in own.items() if "source" in entry}
    originals = {os.path.realpath(path) for path in found} if sources else set()
    alone = {path for path, source in sources.items() if os.path.realpath(source) not in originals}
    return [path for path in found if path not in own or path in alone]


def _is_file_of_voxels(path: Path) -> bool:
    return path.name.lower().endswith((*VOLUMES, *PICTURES, ".zip"))


def _sidecar(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, AttributeError):
        stated = read_json(path.with_name(f"{stem(path)}.json"))
        header = {name: stated[name] for name in STATED if isinstance(stated.get(name), str | list)}
        return header if entities(path) else header | {"SeriesDescription": str(stated.get("SeriesDescription", ""))}
    return {}


def candidate_of(path: Path, words: str) -> Candidate:
    """An image with what its sidecar or DICOM header states. A folder of several series stands for its best."""
    if path.suffix.lower() == ".zip":
        study = dicoms.series_in_zip(path)
    elif _is_file_of_voxels(path):
        return Candidate(path, words, _sidecar(path))
    else:
        study = dicoms.series_in(path) if path.is_dir() else [dicoms.series_of(path)]
    series = [*dicoms.rank_series(study)[1], *study]
    if not series:
        return Candidate(path, words)
    return series[0].candidate(path, "" if "SeriesDescription" in series[0].header else words)


def bids_visit(path: Path) -> tuple[str, str]:
    """The person and the session in a BIDS name, or else in the folders above it; empty where there is none."""
    found: dict[str, str] = {}
    for part in path.parts[-7:]:
        found |= re.findall(r"(?:^|_)(sub|ses)-([A-Za-z0-9+]+)", part)
    return found.get("sub", ""), found.get("ses", "")


def bids_words(path: Path, folder: Path) -> str:
    """A BIDS file's name without person and session, after the folder that marks it as not the dataset's own."""
    marks = [part for part in path.parts[len(folder.parts) : -1] if part in ("derivatives", "sourcedata")]
    return "/".join([*marks, re.sub(r"(sub|ses)-[A-Za-z0-9+]+_?", "", stem(path))])


def _visit_of(candidate: Candidate) -> tuple[Any, ...] | None:
    """What the images of one visit share, where the layout says: a BIDS dataset, person and session, or a FreeSurfer
    subject."""
    path, freesurfer = candidate.path, candidate.freesurfer_folder
    subject, session = bids_visit(path)
    if subject and (freesurfer or path.parent.name in ("anat", "t1_linear")):
        inner = (index for index, part in enumerate(path.parts) if re.fullmatch("sub-.*|derivatives|sourcedata", part))
        return path.parts[: next(inner, None)], subject, session
    return (freesurfer, "", "") if freesurfer else None


def _t1w_files(paths: Sequence[Path], folder: Path) -> list[Path]:
    """Of each visit, the images that rank first. Elsewhere, all but those that are named as something else, and lie
    in BIDS or beside a T1w."""
    visits: dict[Any, list[Candidate]] = defaultdict(list)
    for candidate in (candidate_of(path, bids_words(path, folder)) for path in paths):
        visits[_visit_of(candidate)].append(candidate)
    loose = visits.pop(None, [])
    for dataset, subject, session in list(visits):
        if session:  # what has no session was then made from several
            visits.pop((dataset, subject, ""), None)
    kept = {candidate.path for candidates in visits.values() for candidate in choose(candidates).best}
    with_t1w = {candidate.path.parent for candidate in loose if candidate.is_named and not candidate.is_other}
    for candidate in loose:
        path = candidate.path
        if not (candidate.is_other and (path.parent in with_t1w or bids_visit(path)[0])):
            kept.add(path)
    return [path for path in paths if path in kept]


def _t1w_studies(paths: Sequence[Path]) -> Iterator[Path]:
    """One scan a study: the folder that its series have to themselves, or else the best of them."""
    studies = defaultdict(list)
    for candidate in (candidate_of(path, "") for path in paths):
        header = candidate.header
        studies[header.get("PatientID"), header.get("StudyInstanceUID", candidate.path)].append(candidate)
    below = Counter(folder for path in paths for folder in (path, *path.parents))
    for candidates in studies.values():
        common = Path(os.path.commonpath([candidate.path for candidate in candidates]))
        if below[common] == len(candidates):
            yield common
        else:
            yield (choose(candidates).best or candidates)[0].path


def find_t1_scans(folder: Path, *, any_kind: bool = False) -> list[Path]:
    """What to assess in a folder. It says which volumes it leaves out; with ``any_kind`` it leaves out none."""
    found = find_images(folder)
    volumes = [path for path in found if _is_file_of_voxels(path) and not is_picture(path)]
    kept = set(volumes if any_kind else _t1w_files(volumes, folder) or volumes)
    if skipped := [path.name for path in volumes if path not in kept]:
        say(f"Skipped {len(skipped)} images that are not a visit's plain T1w: {some(skipped)}. Name a file to try it.")
    files = [path for path in found if path in kept or is_picture(path)]
    return files + list(_t1w_studies([path for path in found if not _is_file_of_voxels(path)]))
