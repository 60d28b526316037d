"""Choosing and merging classes, and choosing people."""

import re

import pandas as pd

from adstage.errors import InputError, some
from adstage.files import as_list
from adstage.importers.join import drop, person_key


def select_classes(scans: pd.DataFrame, classes: object) -> None:
    """Apply ``NEW=OLD+OLD,KEPT,OTHERS=*``. MCI takes in EMCI and LMCI unless they are named too."""
    present = {str(name).lower(): name for name in scans["label"].dropna()}
    renamed: dict[str, str] = {}
    for entry in as_list(classes):
        new, _, olds = (part.strip() for part in entry.partition("="))
        renamed |= {old.strip().lower(): new for old in (olds or new).split("+")}
    if not renamed:
        return
    finer = {name: renamed["mci"] for name in ("emci", "lmci") if "mci" in renamed and name in present}
    if unknown := sorted(renamed.keys() - present.keys() - {"*", "mci" if finer else "*"}):
        found = some(sorted(present.values()), 9)
        raise InputError(f"--classes names {unknown[0]!r}, but the classes found are {found}.")
    labels = scans["label"].map(lambda old: (finer | renamed).get(old.lower(), renamed.get("*")), na_action="ignore")
    drop(scans, labels.isna(), "its class was not chosen")
    scans["label"] = labels.fillna(scans["label"])


def select_people(
    scans: pd.DataFrame, min_age: float | None, max_age: float | None, sites: object, without: object
) -> None:
    for column, wanted in {"age": min_age is not None or max_age is not None, "site": sites or without}.items():
        if wanted and (column not in scans or scans[column].isna().all()):
            raise InputError(f"The tables give no {column} to filter by.")
    if min_age is not None:
        drop(scans, ~(scans["age"].astype(float) >= min_age), f"not known to be {min_age:g} or older")
    if max_age is not None:
        drop(scans, ~(scans["age"].astype(float) <= max_age), f"not known to be {max_age:g} or younger")
    for names, keep in ((as_list(sites), True), (as_list(without), False)):
        if names:
            site = scans["site"].fillna("").map(person_key)
            if unknown := [name for name in names if person_key(name) not in set(site)]:
                raise InputError(f"No scan comes from the site {some(unknown)}.")
            drop(scans, site.isin([person_key(name) for name in names]) != keep, "its site was not chosen")


def as_label(value: object) -> str:
    return re.sub(r"\.0$", "", str(value))
