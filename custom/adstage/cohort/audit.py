"""What could make a result look better than it is: one person under two names, and labels given away."""

from collections.abc import Mapping, Sequence
from itertools import chain, product
from typing import Any

import numpy as np
from scipy import stats

from adstage.cohort.scans import Scan
from adstage.errors import InputError, some

MIN_PEOPLE, NEIGHBOURS = 9, 4
MIN_SIMILARITY, MIN_LEAD = 0.68, 0.3  # OASIS-1's rescans reach 0.9 or more, and its strangers 0.43
MAX_STRANGERS_LEAD = 0.25


def similarities_of(prints: np.ndarray, cohort: np.ndarray | None = None) -> np.ndarray:
    """Unit vectors whose products say how alike two images are in what sets them apart from the cohort."""
    cohort = prints if cohort is None else cohort
    spread = cohort.std(0)
    residual = ((prints - cohort.mean(0)) / (spread + 0.5 * spread.mean() + 1e-9)).reshape(len(prints), -1)
    np.tanh(residual, out=residual)
    residual /= np.linalg.norm(residual, axis=1, keepdims=True) + 1e-9
    return residual


def same_people(
    prints: np.ndarray, owners: Sequence[str], flips: Sequence[tuple[int, ...]] = ()
) -> set[tuple[str, str]]:
    """Pairs of owners with an image of the same head, as it is or after one of ``flips``, which name axes.

    A match must be close, and far closer than the fourth-nearest other owner, so that a group of people who are all
    alike raises no alarm.
    """
    names, owner = np.unique(owners, return_inverse=True)
    if len(names) < MIN_PEOPLE:
        return set()
    prints, owner, pairs = prints[np.argsort(owner)], np.sort(owner), set()
    vectors, firsts = similarities_of(prints), np.searchsorted(owner, np.arange(len(names)))
    for turned in chain([vectors], (similarities_of(np.flip(prints, axes), prints) for axes in flips)):
        for start in range(0, len(vectors), 1024):
            alike = np.maximum.reduceat(turned[start : start + 1024] @ vectors.T, firsts, axis=1)
            alike[np.arange(len(alike)), owner[start : start + 1024]] = -1
            usual = np.partition(alike, -NEIGHBOURS, axis=1)[:, -NEIGHBOURS, None]
            for row, column in np.argwhere(alike > np.maximum(MIN_SIMILARITY, usual + MIN_LEAD * (1 - usual))):
                a, b = sorted((str(names[owner[start + row]]), str(names[column])))
                pairs.add((a, b))
    return pairs


def likeness_of_namesakes(prints: np.ndarray, owners: Sequence[str], pairs: Sequence[tuple[str, str]]) -> np.ndarray:
    """For each pair of owners, how far their likeness leads that of the first one's fourth-nearest other owner.

    It is 1 for copies, and 0 or less for most strangers. Two pipelines align one head a little differently, so the
    first owner's images are also tried a voxel to every side.
    """
    names, owner = np.unique(owners, return_inverse=True)
    firsts, seconds = np.searchsorted(names, pairs).reshape(-1, 2).T
    asked, vectors = np.isin(owner, firsts), similarities_of(prints)
    alike, axes = np.full((asked.sum(), len(prints)), -1, np.float32), tuple(range(1, prints.ndim))
    for shift in product(*([-1, 0, 1] if side > 2 else [0] for side in prints.shape[1:])):
        np.maximum(alike, similarities_of(np.roll(prints[asked], shift, axes), prints) @ vectors.T, out=alike)
    leads = []
    for first, second in zip(firsts, seconds, strict=True):
        best = np.full(len(names), -1.0)
        np.maximum.at(best, owner, alike[owner[asked] == first].max(0))
        usual = np.sort(np.delete(best, [first, second]))[-NEIGHBOURS]
        leads.append((best[second] - usual) / (1 - usual + 1e-9))
    return np.array(leads)


def same_files(hashes: Sequence[str], owners: Sequence[str]) -> set[tuple[str, str]]:
    first: dict[str, str] = {}
    matched = ((first.setdefault(content, owner), owner) for content, owner in zip(hashes, owners, strict=True))
    return {(min(pair), max(pair)) for pair in matched if pair[0] != pair[1]}


def check_leaks(twins: set[tuple[str, str]], sides: dict[str, str]) -> list[str]:
    """Stop if one person stands on two sides under two names; return a note if only on one."""
    crossing = [f"{a} ({sides[a]}) and {b} ({sides[b]})" for a, b in sorted(twins) if sides[a] != sides[b]]
    if crossing:
        raise InputError(f"Leak: these look like one person across the split: {some(crossing)}. Give them one subject.")
    pairs = [f"{a} and {b}" for a, b in sorted(twins)]
    return [f"These look like one person, who then counts twice: {some(pairs)}."] if pairs else []


def _goes_with(groups: Sequence[object], labels: Sequence[str]) -> bool:
    """Whether a grouping is associated with the label beyond chance (p < 0.01) and enough to matter."""
    table = stats.contingency.crosstab([str(group) for group in groups], labels).count
    if min(table.shape) < 2:
        return False
    return bool(stats.chi2_contingency(table).pvalue < 0.01 and stats.contingency.association(table) > 0.2)


def confounds(
    scans: Sequence[Scan], missing: dict[str, set[str]], traits: Mapping[str, Mapping[str, object]] | None = None
) -> list[str]:
    """Notes on age, sex, site, a trait of the images or the lack of an input predicting the label.

    ``missing`` names scans by input. ``traits`` gives each trait's values by scan.
    """
    people = list({scan.subject: scan for scan in reversed(scans)}.values())
    columns: dict[str, Mapping[str, Any]] = {
        name: {scan.name: scan.numbers[name] for scan in people if name in scan.numbers} for name in ("age", "sex")
    }
    columns["site"] = {scan.name: scan.cells["site"] for scan in people if scan.cells.get("site")}
    columns["space"] = {scan.name: scan.space for scan in people if scan.images and not scan.is_picture}
    notes = []
    for name, column in {**columns, **(traits or {})}.items():
        known = [scan for scan in people if scan.name in column]
        if len(known) < 10:
            continue
        values = [column[scan.name] for scan in known]
        if name == "age":
            values = list(np.digitize(values, np.quantile(values, [1 / 3, 2 / 3])))
        if _goes_with(values, [scan.label for scan in known]):
            notes.append(
                f"{name.capitalize()} alone predicts the label here, so a model may learn {name}, not disease."
            )
    for name, lacking in missing.items():
        if lacking:
            tracks = _goes_with([scan.name in lacking for scan in people], [scan.label for scan in people])
            warning = " Whether it is missing tracks the label, which a model can exploit." if tracks else ""
            notes.append(f"{len(lacking)} of {len(scans)} scans lack {name}.{warning}")
    return notes
