"""BIDS, with the derivatives of fMRIPrep, FreeSurfer and Clinica (CAPS)."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adstage.cohort.discovery import bids_visit, bids_words, candidate_of
from adstage.cohort.scans import entities, stem
from adstage.cohort.tables import Table, read_tables
from adstage.importers.clinical import COLUMNS, PEOPLE, clinical_facts
from adstage.importers.join import Download

SHARED = "it has no session, and the person's sessions have T1w of their own"


def _functional(runs: Sequence[Path]) -> dict[str, Path]:
    """A visit's resting run: fMRIPrep's in MNI space with its confounds, or else the first raw one."""
    runs = sorted(runs, key=lambda run: (run.name, len(run.parts)))
    for run in (run for run in runs if "space-MNI152" in run.name and "desc-preproc" in run.name):
        for table in sorted(run.parent.glob("*_desc-confounds_*.tsv")):
            if all(entities(run).get(name) == value for name, value in entities(table).items() if name != "desc"):
                return {"bold": run, "confounds": table}
    return next(({"bold": run} for run in runs if "desc" not in entities(run)), {})


def is_bids(images: Sequence[Path]) -> bool:
    return any(p.name.startswith("sub-") and p.parent.name in ("anat", "t1_linear") for p in images)


def scans_of(folder: Path, images: Sequence[Path]) -> list[dict[str, Any]]:
    """Every image but the runs, each with its session's resting run.

    fMRIPrep makes one T1w for all of a person's sessions. It stands in for each session that has a run and no T1w.
    """
    runs, visits = defaultdict(list), defaultdict(list)
    for path in images:
        if path.parent.name != "func" and not stem(path).endswith("_bold"):
            visits[bids_visit(path)].append(candidate_of(path, bids_words(path, folder)))
        elif stem(path).endswith("_bold") and "rest" in entities(path).get("task", "").lower():
            runs[bids_visit(path)].append(path)
    own = {visit for visit, found in visits.items() if visit[1] and not all(c.is_other for c in found)}
    lent = [visit for visit in runs if visit[1] and visit not in own and (visit[0], "") in visits]
    for subject, session in lent:
        visits[subject, session] += visits[subject, ""]
    with_sessions, lenders = {subject for subject, _ in own}, {subject for subject, _ in lent}
    scans = []
    for (subject, session), candidates in visits.items():
        if not session and subject in lenders:
            continue
        facts = {
            "subject": f"sub-{subject}",
            "session": session,
            "visit": session,
            **_functional(runs[subject, session]),
        }
        if not subject or (not session and subject in with_sessions):
            facts |= {"dropped": SHARED} if subject else {"subject": "", "dropped": "no BIDS subject in its path"}
        for candidate in candidates:
            space = "mni" if entities(candidate.path).get("space", "").startswith("MNI152") else None
            scans.append(facts | {"image": candidate.path, "candidate": candidate, "space": space})
    return scans


def bids(folder: Path, images: Sequence[Path], tables: Sequence[Table], label: str | None) -> Download | None:
    tables = [table for table in tables if "participant_id" in table]
    files = {path.parent.name: path for path in sorted(folder.glob("sub-*/sub-*_sessions.tsv"))}
    if not is_bids(images) or not (tables or files):
        return None
    sessions = [read_tables(files, COLUMNS, column=PEOPLE[0], name=Path("sessions.tsv"))] if files else []
    scans = scans_of(folder, images)
    notes: list[str] = []
    return Download("BIDS", scans, clinical_facts([*sessions, *tables], scans, label, notes), notes=notes)
