"""Which clinical columns may be inputs."""

from collections.abc import Sequence

from adstage.cohort.cohort import Cohort
from adstage.cohort.scans import Scan
from adstage.cohort.tables import key
from adstage.errors import InputError
from adstage.files import Names, as_list

USUAL_SCORES = ("mmse", "cdr_sb")
DIAGNOSES = ("label", "cdr", "cdr_global", "global_cdr", "cdglobal", "cdrtot", "dx", "dx_bl", "diagnosis")


def _label_sources(scans: Sequence[Scan]) -> set[str]:
    return {key(name) for scan in scans for name in scan.cells.get("label_from", "").split()}


def usual_scores(scans: Sequence[Scan]) -> list[str]:
    """Those that the cohort has, except any that its labels were derived from."""
    held = [name for name in USUAL_SCORES if any(name in scan.numbers for scan in scans)]
    return [name for name in held if name not in _label_sources(scans)]


def _encodes_label(name: str, scans: Sequence[Scan]) -> bool:
    """Whether a column of a few codes, under any name, fixes the label exactly."""
    pairs = [(scan.numbers[name], scan.label) for scan in scans if name in scan.numbers]
    codes = {code for code, _ in pairs}
    return 1 < len(codes) <= 5 and len(pairs) >= 20 and len(set(pairs)) == len(codes) and name != "sex"


def choose_scores(cohort: Cohort, named: Names, option: str = "--scores") -> list[str]:
    """The columns that the option names, or else MMSE and CDR sum of boxes where the cohort has them."""
    names = [key(name) for name in as_list(named)] or usual_scores(cohort.scans)
    if not names:
        raise InputError("The cohort has no mmse or cdr_sb. Name the columns to use with --scores.")
    sources = _label_sources(cohort.scans)
    for name in names:
        if name in (*DIAGNOSES, *sources) or (name not in USUAL_SCORES and _encodes_label(name, cohort.scans)):
            raise InputError(
                f"The label is derived from {name}, so {name} cannot be an input. Leave it out of {option}."
            )
    check_scores(cohort, names)
    if empty := [name for name in names if not any(name in scan.numbers for scan in cohort.scans)]:
        raise InputError(f"The cohort has no values for the score {empty[0]!r}.")
    return names


def check_scores(cohort: Cohort, names: Sequence[str]) -> None:
    """Raise, naming the row, if one of these columns holds something other than numbers."""
    for name in set(names) - {"sex"}:
        if cohort.table is not None and name in cohort.table:
            cohort.table.numbers(name)
