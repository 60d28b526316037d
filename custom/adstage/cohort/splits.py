"""Stratified splits and folds, by person."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from adstage.cohort.scans import Scan
from adstage.errors import InputError, some


def _shuffled_by_class(scans: Sequence[Scan], units: Sequence[str], seed: int) -> list[list[str]]:
    """Each class's people in a seeded order that does not depend on the table's. A person's class is their first."""
    first: dict[str, str] = {}
    for unit, scan in zip(units, scans, strict=True):
        first.setdefault(unit, scan.label)
    rng = np.random.default_rng(seed)
    by_class = [sorted(unit for unit in first if first[unit] == label) for label in sorted(set(first.values()))]
    return [[people[index] for index in rng.permutation(len(people))] for people in by_class]


def check_supplied_split(scans: Sequence[Scan]) -> None:
    sides = defaultdict(set)
    for scan in scans:
        sides[scan.subject].add(scan.split or "train")
    if shared := [f"{subject} ({' and '.join(sorted(held))})" for subject, held in sides.items() if len(held) > 1]:
        raise InputError(f"The split column puts one person on two sides: {some(shared)}. Keep each person on one.")


def assign_splits(
    scans: Sequence[Scan], *, by: str = "person", test_fraction: float, val_fraction: float, seed: int
) -> list[Scan]:
    """Give each scan its split, drawing whichever of test and val the table does not supply.

    ``val_fraction`` is a share of what is left after the test split. Training is served first: a class needs two
    people to be tested and three to be validated as well.
    """
    if not (0 <= test_fraction < 1 and 0 < val_fraction < 1):
        raise InputError(f"test_fraction and val_fraction lie between 0 and 1; got {test_fraction} and {val_fraction}.")
    supplied = {scan.split for scan in scans}
    units = [scan.name if by == "slice" else scan.subject for scan in scans]
    side = {unit: scan.split or "train" for unit, scan in zip(units, scans, strict=True)}
    for name, fraction in (("test", test_fraction), ("val", val_fraction)):
        if name in supplied or not fraction:
            continue
        for members in _shuffled_by_class(scans, units, seed):
            free = [unit for unit in members if side[unit] == "train"]
            side |= dict.fromkeys(free[: min(max(round(fraction * len(free)), 1), len(free) - 1) if free else 0], name)
    split = [replace(scan, split=side[unit]) for unit, scan in zip(units, scans, strict=True)]
    trained = {scan.label for scan in split if scan.split == "train"}
    if len(trained) < 2 or not {"val", "test" if test_fraction else "val"} <= set(side.values()):
        raise InputError(f"{len(side)} usable people are too few to train, validate and test on two or more classes.")
    return split


def person_folds(scans: Sequence[Scan], *, folds: int, seed: int | Sequence[int]) -> dict[str, int]:
    """Each person's fold, stratified by their first label unless there are more folds than people of any class."""
    from sklearn.model_selection import KFold, StratifiedKFold

    labels = {scan.subject: scan.label for scan in reversed(scans)}
    people = sorted(labels)
    if not 2 <= folds <= len(people):
        raise InputError(f"--folds is {folds}, but must be from 2 to the number of people, {len(people)}.")
    splitter = StratifiedKFold if folds <= max(Counter(labels.values()).values()) else KFold
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of a class with fewer people than folds
        shuffled = splitter(folds, shuffle=True, random_state=np.random.RandomState(seed))
        drawn = list(shuffled.split(people, [labels[person] for person in people]))
    return {people[index]: fold for fold, (_, held) in enumerate(drawn) for index in held}
