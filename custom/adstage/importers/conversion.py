"""``--label conversion``: whether a person with MCI at the scan had dementia some months later."""

import re
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from adstage.cohort.visits import DAYS, days_of_key
from adstage.errors import InputError
from adstage.importers.join import Download, drop

MCI, DEMENTIA = re.compile(r"[elsp]?mci|mild cognitive impairment"), re.compile(r"ad|dementia|demented|alzheimer.*")
SLACK_DAYS = 45  # a visit that was planned for the last month falls a little before or after it


def _times(frame: pd.DataFrame, dated: bool) -> pd.Series:
    return (frame["day"] if dated else frame["session"].map(days_of_key, na_action="ignore")).astype(float)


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
    frames = [facts for facts in download.facts if "label" in facts and facts["label"].notna().any()]
    dated = any("day" in facts for facts in frames)
    history = defaultdict(list)
    for facts in (facts for facts in frames if ("day" if dated else "session") in facts):
        visits = facts.assign(time=_times(facts, dated)).dropna(subset=["label", "time"])
        for person, time, label in zip(visits["person"], visits["time"], visits["label"], strict=True):
            history[person].append((time, bool(DEMENTIA.fullmatch(label.lower()))))
    has_mci = scans["label"].map(lambda label: bool(MCI.fullmatch(str(label).lower())))
    if not history or not has_mci.any():
        raise InputError(
            "--label conversion needs people with MCI, and their later diagnoses by date or by visits such as m12."
        )
    drop(scans, scans["label"].isna(), scans["unlabelled"])
    drop(scans, ~has_mci, "not MCI at the scan")
    drop(scans, (start := _times(scans, dated)).isna(), "the time of the scan is not known")
    outcome = pd.Series(
        [
            _outcome([(time - now, demented) for time, demented in history[person] if time > now], months * DAYS["m"])
            for person, now in zip(scans["person"], start, strict=True)
        ],
        scans.index,
    )
    drop(scans, outcome == "", f"followed too briefly to know the diagnosis at {months:g} months")
    drop(scans, ~outcome.isin(["stable", "progressive"]), outcome)
    scans["label"] = scans["label"].mask(scans["dropped"] == "", outcome)
