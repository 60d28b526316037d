"""What a visit's name says about its time, and when that settles which of a person's scans came first."""

import re
from collections.abc import Sequence
from functools import lru_cache

DAYS = {"d": 1, "w": 7, "m": 365.25 / 12, "y": 365.25}
UNIT = r"(d|days?|w|wks?|weeks?|m|mos?|mths?|months?|y|yrs?|years?)"
SCREENING = ("sc", "scmri", "screen", "screening")
BASELINE = ("bl", "baseline", "init", "initial", "entry", "first", "test", "pre")
LATER = r"follow ?up|fu|retest|rescan|post"
DATE = r"((?:19|20)\d\d)[-_. ]?(0[1-9]|1[0-2])[-_. ]?(0[1-9]|[12]\d|3[01])"
YEAR_LAST = r"(\d\d?)([-_.])(\d\d?)[-_.]((?:19|20)\d\d)"
Time = tuple[str, tuple[float, ...]]  # a scale, and a place on it

# A visit among other words. Short or common words count only as a folder's whole name.
IN_A_NAME = re.compile(
    rf"(?<![a-z\d])(ses-[a-z\d]+|{DATE}(?=\d{{4,6}}(?!\d)|(?!\d))|{YEAR_LAST}(?!\d)"
    r"|(?:baseline|screening|bl|sc|retest|m\d{2,3}|y\d|mr\d"
    r"|follow[-_ ]?up[-_ ]?\d*|fu\d+|(?:visit|session|timepoint|tp|wave|month|year|week)[-_ ]?\d+"
    r"|\d+[-_ ]?(?:months?|years?|weeks?))(?![a-z\d]))",
    re.I,
)


def _year_last(first: int, second: int, year: int, *, dotted: bool) -> Time | None:
    """Dots put the day first. Otherwise only a number over 12 tells which is the day."""
    if second > 12:
        return "date", (year, first, second)
    return ("date", (year, second, first)) if dotted or first > 12 or first == second else None


@lru_cache(maxsize=10_000)
def time_of(visit: str) -> Time | None:
    """Where a name places a visit: on the scale ``days`` from baseline, ``date``, or one of its own."""
    words = re.sub(r"^(ses-|4_(?=[a-z]))", "", visit.strip().lower())  # BIDS's prefix, and ADNI-4's
    if date := re.fullmatch(DATE, words):
        return "date", tuple(map(float, date.groups()))
    if date := re.fullmatch(YEAR_LAST, words):
        return _year_last(int(date[1]), int(date[3]), int(date[4]), dotted=date[2] == ".")
    if month := re.fullmatch(r"(\d\d?)[-_./]((?:19|20)\d\d)", words):
        return "month", (float(month[2]), float(month[1]))
    if re.fullmatch(r"(d|day) ?-\d+", words):  # the dash may be a minus
        return None
    words = " ".join(re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?", words))
    plain = re.sub(r"\b(visit|scan|mri|session|arm \d+)\b", "", words).strip()
    if plain in SCREENING or plain in BASELINE:
        return "days", (-1 if plain in SCREENING else 0,)
    span = re.sub(LATER, "", plain).strip()
    if found := re.fullmatch(rf"{UNIT} ([\d.]+)", span):
        return "days", (round(DAYS[found[1][0]] * float(found[2])),)
    if found := re.fullmatch(rf"([\d.]+) {UNIT}", span):
        return "days", (round(DAYS[found[2][0]] * float(found[1])),)
    numbers = tuple(map(float, re.findall(r"[\d.]+", words)))
    if re.fullmatch(rf"({LATER}) ?[\d.]*", plain):
        return "later", numbers
    scale = re.sub(r"[\d. ]+|\b(v|visit|ses|session|mr|tp|timepoint)\b", "", words)
    return (f"numbered {scale}", numbers) if len(numbers) == 1 else None


@lru_cache(maxsize=10_000)
def visit_key(visit: str) -> str:
    """The same for two spellings of one visit, such as ses-M012, m12 and "1 year"."""
    time = time_of(visit)
    return " ".join([time[0], *(f"{part:012.2f}" for part in time[1])]) if time else visit.lower().removeprefix("ses-")


def days_of_key(key: str) -> float | None:
    """Days from baseline, if the visit with this key has them in its name."""
    return float(key.removeprefix("days ")) if key.startswith("days ") else None


def _is_start(time: Time) -> bool:
    return time[0] == "days" and time[1][0] <= 0


def in_order(visits: Sequence[str], dates: Sequence[str]) -> tuple[list[tuple], bool]:
    """A sort key for each of one person's scans, and whether it is certain which comes first.

    Dates, as YYYY-MM-DD, decide if every scan has one. Names do if they lie on one scale, or if one is the baseline.
    """
    if all(dates):
        return [(date,) for date in dates], True
    times = [time_of(visit) for visit in visits]
    keys = [(2,) if time is None else (int(not _is_start(time)), *time) for time in times]
    if len(set(map(visit_key, visits))) == 1:
        return keys, not any(dates)
    known = [time for time in times if time]
    one_scale = len(known) == len(times) and len({scale for scale, _ in known}) == 1
    return keys, one_scale or (all(visits) and any(map(_is_start, known)))
