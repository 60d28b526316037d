"""``--label conversion``: whether a person with MCI at the scan had dementia some months later."""

import re
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from adstage.cohort.visits import DAYS, days_of_key
from adstage.errors import InputError, some
from adstage.importers.join import Download, days, drop

MCI = re.compile(r"mci\b|mild cognitive")
DEMENTIA = re.compile(r"\bad\b|dement|alzheimer")
NO_DEMENTIA = re.compile(r"\bno[nt]?[-_ ]?(dement|impair)|normal|control|healthy|unimpaired|^(cn|nc|nl|hc|smc|scd)$")
SLACK_DAYS = 45  # a visit that was planned for the last month falls a little before or after it


def _has_dementia(diagnosis: str) -> bool | None:
    """None for a word that says neither."""
    if MCI.search(diagnosis := diagnosis.lower()) or NO_DEMENTIA.search(diagnosis):
        return False
    return True if DEMENTIA.search(diagnosis) else None


def _times(frame: pd.DataFrame, clock: str) -> pd.Series:
    """Days, by the column ``day``, ``date`` or ``session``."""
    if clock == "date":
        return days(pd.to_datetime(frame["date"]))
    return (frame["day"] if clock == "day" else frame["session"].map(days_of_key, na_action="ignore")).astype(float)


def _outcome(later: Sequence[tuple[float, bool]], limit: float) -> str:
    """The label, or the reason for none, from each later visit's days since the scan and whether it found dementia."""
    onset = min((day for day, demented in later if demented), default=float("inf"))
    spared = max((day for day, demented in later if not demented), default=0)
    if spared >= onset:
        return "a diagnosis of dementia was later withdrawn"
    if onset <= limit + SLACK_DAYS:
        return "progressive"
    return "stable" if spared >= limit - SLACK_DAYS else ""


def label_conversion(scans: pd.DataFrame, download: Download, months: float) -> None:
    """Label those with MCI ``stable`` or ``progressive``, and drop all others with the reason."""
    frames = [f.dropna(subset="label") for f in download.facts if "label" in f and {"day", "session"} & set(f)]
    dated = [facts for facts in frames if "date" in facts and len(facts)]
    clock = (
        "day"
        if any("day" in f for f in frames)
        else "date"
        if dated and all(f["date"].notna().all() for f in dated)
        else "session"
    )
    history, unknown = defaultdict(list), set()
    for facts in (facts for facts in frames if clock in facts):
        for person, time, label in zip(facts["person"], _times(facts, clock), facts["label"], strict=True):
            if (demented := _has_dementia(label)) is None:
                unknown.add(label)
            elif time == time:
                history[person].append((time, demented))
    if unknown:
        download.notes.append(f"Visits with these diagnoses say nothing of conversion: {some(sorted(unknown))}.")
    has_mci = scans["label"].map(lambda label: bool(MCI.search(str(label).lower())))
    if not history or not has_mci.any():
        raise InputError(
            "--label conversion needs people with MCI, and their later diagnoses by date or by visits such as m12."
        )
    drop(scans, scans["label"].isna(), scans["unlabelled"])
    drop(scans, ~has_mci, "not MCI at the scan")
    drop(scans, (start := _times(scans, clock)).isna(), "the time of the scan is not known")
    outcome = pd.Series(
        [
            _outcome([(time - now, demented) for time, demented in history[person] if time > now], months * DAYS["m"])
            for person, now in zip(scans["person"], start, strict=True)
        ],
        scans.index,
    )
    drop(scans, outcome == "", f"followed too briefly, or too seldom, to know the diagnosis at {months:g} months")
    drop(scans, ~outcome.isin(["stable", "progressive"]), outcome)
    scans["label"] = scans["label"].mask(scans["dropped"] == "", outcome)
