"""A person's age and sex: from the table, from options, or from a DICOM header."""

from collections.abc import Mapping
from dataclasses import replace

from adstage.cohort import dicoms
from adstage.cohort.cohort import RANGES, SEXES, Cohort
from adstage.cohort.scans import PICTURES, VOLUMES, Scan
from adstage.errors import InputError

OTHER_NAMES = {"age": ("age_at_scan", "age_years", "age_in_years"), "sex": ("gender", "m_f", "ptgender")}


def sex_of(scan: Scan) -> str:
    """F or M; empty if it is missing or a number, since 1 means male in one table and female in the next."""
    spelled = scan.cells.get("sex", "").lower()
    return "FM"[int(SEXES[spelled])] if spelled in SEXES else ""


def _with(scan: Scan, stated: Mapping[str, str]) -> Scan:
    numbers = {name: SEXES[text.lower()] if name == "sex" else float(text) for name, text in stated.items()}
    return replace(scan, cells=scan.cells | dict(stated), numbers=scan.numbers | numbers)


def _from_other_columns(scan: Scan) -> Scan:
    """Only what is plainly an age in years, or a sex in words."""
    ages = [f"{age:g}" for name in OTHER_NAMES["age"] if 0 <= (age := scan.numbers.get(name, -1)) <= RANGES["age"][2]]
    sexes = [cell for name in OTHER_NAMES["sex"] if (cell := scan.cells.get(name, "")).lower() in SEXES]
    stated = {"age": ages, "sex": sexes}
    return _with(scan, {name: found[0] for name, found in stated.items() if found and name not in scan.cells})


def _from_header(scan: Scan) -> Scan:
    """The table has the last word."""
    if not scan.images or scan.images[0].name.lower().endswith(VOLUMES + PICTURES):
        return scan
    stated = dicoms.age_and_sex(scan.images[0])
    return _with(scan, {name: text for name, text in stated.items() if name not in scan.numbers})


def with_age_and_sex(cohort: Cohort, age: float | None = None, sex: str | None = None) -> Cohort:
    """The cohort with what other columns and DICOM headers add, and the ``age`` and ``sex`` of its only scan."""
    given = ({} if age is None else {"age": f"{age:g}"}) | ({} if sex is None else {"sex": sex})
    if given and len(cohort.scans) > 1:
        raise InputError(
            f"--{next(iter(given))} is for one scan, but there are {len(cohort.scans)}. "
            "Give a table with the columns image, age and sex."
        )
    return replace(cohort, scans=[_with(_from_header(_from_other_columns(scan)), given) for scan in cohort.scans])
