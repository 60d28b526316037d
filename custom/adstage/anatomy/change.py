"""How a person's volumes change between dated scans, beside what rescans alone do."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache

import numpy as np
from scipy.special import stdtrit

from adstage.anatomy.hemispheres import SIDES, STRUCTURES, TISSUES
from adstage.anatomy.volumes import Measurement
from adstage.cohort.demographics import sex_of
from adstage.cohort.scans import Scan
from adstage.cohort.visits import time_of
from adstage.files import read_json, resource
from adstage.preprocess.geometry import Grid

MEASURES = (*(f"{name}{side}" for name in STRUCTURES for side in ("", "_left", "_right")), *TISSUES)
YEAR_DAYS, MIN_YEARS = 365.25, 0.25  # over a shorter time, a yearly rate is mostly a rescan's noise, multiplied
AGE_SLACK_YEARS = 1.5  # ages are whole years, and a visit may be months from its name
SAME_VOXELS, SAME_FIELD_MM, MIN_PART_MM3 = 1.3, 1.0, 100
KINDS = {  # of pairs of scans, each with its own band
    "rescan": "rescans with the same voxel size",
    "resolution": "scans with different voxel sizes",
    "slab": "rescans of a slab",
}


@dataclass(frozen=True)
class Change:
    """One measure from a person's first scan to the last. ``band`` holds 95% of rescans' differences, as a logarithm.

    Args:
        years: since the person's first scan, for each scan that has the measure.
    """

    scans: list[Scan]
    years: list[float]
    volumes: list[float]
    kind: str
    band: float

    @property
    def percent(self) -> float:
        return 100 * (self.volumes[-1] / self.volumes[0] - 1)

    @property
    def band_percent(self) -> float:
        return 100 * float(np.expm1(self.band))

    @property
    def percent_a_year(self) -> float | None:
        """From a line through the logarithms of all the volumes."""
        if self.years[-1] - self.years[0] < MIN_YEARS:
            return None
        return 100 * float(np.expm1(np.polyfit(self.years, np.log(self.volumes), 1)[0]))

    @property
    def verdict(self) -> str:
        if abs(np.log(self.volumes[-1] / self.volumes[0])) <= self.band:
            return "no change"
        return "loss" if self.percent < 0 else "gain"


def _day(text: str) -> tuple[str, float] | None:
    time = time_of(text)
    if time and time[0] == "date":
        try:
            return "date", date(*map(int, time[1])).toordinal()
        except ValueError:
            return None
    return ("days", time[1][0]) if time and time[0] == "days" else None


def _years(scans: Sequence[Scan]) -> dict[str, float]:
    """The time of each scan that has one: by dates, by visits such as m12, or by ages, whichever places most scans."""
    scales: dict[str, dict[str, float]] = {"date": {}, "days": {}, "age": {}}
    for scan in scans:
        for time in filter(None, (_day(scan.cells.get(column, "")) for column in ("visit", "date"))):
            scales[time[0]][scan.name] = time[1] / YEAR_DAYS
    ages = {scan.name: scan.numbers["age"] for scan in scans if "age" in scan.numbers}
    if len(set(ages.values())) == len(ages):  # many tables repeat the age at the first visit
        scales["age"] = ages
    times = max(scales.values(), key=len)
    return {name: time - min(times.values()) for name, time in times.items()}


def histories(measured: Iterable[Measurement]) -> dict[str, list[tuple[float, Measurement]]]:
    """For each person with two or more dated scans, those in order, each with its years since the first."""
    people = defaultdict(list)
    for own in measured:
        people[own.scan.subject].append(own)
    found = {}
    for subject, visits in people.items():
        if len(years := _years([own.scan for own in visits])) > 1:
            dated = [(years[own.scan.name], own) for own in visits if own.scan.name in years]
            found[subject] = sorted(dated, key=lambda visit: visit[0])
    return found


def undated(measured: Sequence[Measurement]) -> list[str]:
    """The scans that belong to a person with several, but have no place in that person's history."""
    counts = Counter(own.scan.subject for own in measured)
    placed = {own.scan.name for history in histories(measured).values() for _, own in history}
    return [own.scan.name for own in measured if counts[own.scan.subject] > 1 and own.scan.name not in placed]


def inconsistencies(history: Sequence[tuple[float, Measurement]], found: Mapping[str, Change]) -> list[str]:
    """Signs that these are not one person's scans, from one scanner, in this order."""
    signs = []
    if (cavity := found.get("intracranial")) and cavity.verdict != "no change":
        signs.append(f"the intracranial volume differs by {cavity.percent:+.1f}%, but a skull does not change")
    if len({sex_of(own.scan) for _, own in history} - {""}) > 1:
        signs.append("the sex differs between the scans")
    ages = {years: own.scan.numbers["age"] for years, own in history if "age" in own.scan.numbers}
    if len(set(ages.values())) > 1 and np.ptp([age - years for years, age in ages.items()]) > AGE_SLACK_YEARS:
        signs.append("the ages do not fit the times of the scans")
    return [f"check the person, the dates and the scanner: {', and '.join(signs)}"] if signs else []


def with_totals(volumes: Mapping[str, float]) -> dict[str, float]:
    """With the sum of each structure's two sides, under its plain name."""
    pairs = {name: [volumes.get(f"{name}_{side}") for side in SIDES] for name in STRUCTURES}
    return dict(volumes) | {name: sum(filter(None, pair)) for name, pair in pairs.items() if all(pair)}


def _corners(measured: Measurement) -> np.ndarray:
    return Grid(np.array(measured.facts["affine"]), tuple(measured.facts["shape"])).canonical().corners


def kind_of(measured: Sequence[Measurement]) -> str:
    """How these scans can be compared, as one of KINDS; empty if some are in template space and some are not."""
    if len({own.facts["space"] for own in measured}) > 1:
        return ""
    same_field = all(np.allclose(_corners(own), _corners(measured[0]), atol=SAME_FIELD_MM) for own in measured)
    if measured[0].facts["space"] == "mni" and same_field and not any(own.volumes for own in measured):
        return "slab"
    voxels = [own.facts["quality"]["voxel_mm"] for own in measured]
    return "rescan" if max(voxels) < SAME_VOXELS * min(voxels) else "resolution"


def _comparable(measured: Measurement, kind: str) -> dict[str, float]:
    if kind == "slab":
        return with_totals({name: size for name, size in measured.parts.items() if size > MIN_PART_MM3})
    return with_totals(measured.volumes)


def fit_bands(pairs: Iterable[Sequence[Measurement]]) -> dict[str, dict]:
    """For each kind of pair, its number of people and each measure's 95% limit of a new pair's difference.

    A pair's true difference is taken to be zero. Student's t widens the limit for few people, and a structure's two
    sides share one.
    """
    differences: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    people: dict[str, int] = defaultdict(int)
    for pair in pairs:
        first, second = (_comparable(own, kind_of(pair)) for own in pair)
        people[kind := kind_of(pair)] += 1
        for name in first.keys() & second.keys():
            differences[kind][_one_side(name)].append(np.log(second[name] / first[name]))
    return {
        kind: {
            "people": people[kind],
            "bands": {
                name: round(float(stdtrit(len(own), 0.975) * np.sqrt(np.mean(np.square(own)))), 4)
                for name, own in sorted(measures.items())
            },
        }
        for kind, measures in differences.items()
    }


def _one_side(name: str) -> str:
    return name.replace("_left", "_side").replace("_right", "_side")


@cache
def shipped_bands() -> dict[str, dict]:
    return read_json(resource("bundle", "anatomy", "rescans.json"))


def changes(history: Sequence[tuple[float, Measurement]]) -> dict[str, Change]:
    """Each of MEASURES that two or more of a person's scans have."""
    measured = [(years, own) for years, own in history if own.status == "ok"]
    if len(measured) < 2 or not (kind := kind_of([own for _, own in measured])):
        return {}
    bands, found = shipped_bands()[kind]["bands"], {}
    visits = [(own.scan, years, _comparable(own, kind)) for years, own in measured]
    for name in MEASURES:
        having = [(scan, years, volumes[name]) for scan, years, volumes in visits if volumes.get(name)]
        if len(having) > 1 and _one_side(name) in bands:
            scans, times, sizes = map(list, zip(*having, strict=True))
            found[name] = Change(scans, times, sizes, kind, bands[_one_side(name)])
    return found
