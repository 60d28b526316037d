"""Centiles for age, sex and head size, from healthy people.

The logarithm of each volume is a parabola in age, plus a term for sex and one for the logarithm of the intracranial
volume. A centile comes from that regression's prediction interval, so it is less extreme where few people were like
this one.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr, stdtrit

from adstage.anatomy import segmenter
from adstage.anatomy.volumes import NAMES, Measurement
from adstage.cohort.demographics import sex_of
from adstage.errors import InputError
from adstage.files import read_json, resource

RANKED = tuple(name for name in NAMES if name != "intracranial")
MIN_PEOPLE = 20  # four for each of the five terms
REACH_YEARS, REACH_SIZE = 3, 1.15  # how far past the oldest or youngest, and the largest or smallest head, it is used
FEW = 10


def _terms(age: ArrayLike, sex: str, cavity: float) -> np.ndarray:
    """A person of unknown sex lies halfway between women and men."""
    decades = (np.asarray(age, float) - 50) / 10
    constant = [
        np.full_like(decades, value) for value in (1, {"F": -0.5, "M": 0.5}.get(sex, 0), np.log(cavity / 1.5e6))
    ]
    return np.stack([*constant, decades, decades**2], axis=-1)


def _terms_of(measured: Measurement, age: ArrayLike | None = None) -> np.ndarray:
    scan = measured.scan
    return _terms(scan.numbers["age"] if age is None else age, sex_of(scan), measured.volumes["intracranial"])


@dataclass(frozen=True)
class Reference:
    """Regressions and counts, with nothing about any one person.

    Args:
        source: whom it was built from, in words.
        decades: how many people it has in each, by its first year.
        space: ``native``, or ``mni`` if its scans were aligned before they were measured.
        leverage: the inverse of the terms' cross-product, which says how well the curves are known at each place.
        deviations: of each volume's logarithm around its curve.
    """

    source: str
    decades: dict[str, int]
    ages: list[float]
    cavities: list[float]
    space: str
    segmenter: str
    freedom: int
    leverage: list[list[float]]
    coefficients: dict[str, list[float]]
    deviations: dict[str, float]

    @classmethod
    def fit(cls, healthy: Sequence[Measurement], source: str, names: Sequence[str] = RANKED) -> Reference:
        """On each person's first scan that has an age and every volume, in the space that most scans have."""
        usable = [own for own in healthy if "age" in own.scan.numbers and set(NAMES) <= own.volumes.keys()]
        space = max(spaces := Counter(own.facts["space"] for own in usable), key=spaces.__getitem__, default="")
        people = list({own.scan.subject: own for own in reversed(usable) if own.facts["space"] == space}.values())
        if len(people) < MIN_PEOPLE:
            raise InputError(
                f"A reference needs {MIN_PEOPLE} healthy people with an age and a whole brain in view, "
                f"but {source} have {len(people)}."
            )
        terms = np.stack([_terms_of(own) for own in people])
        logs = np.log([[max(own.volumes[name], 1) for name in names] for own in people])
        # Centring keeps a term that does not vary, such as sex among women only, out of the fit.
        means = np.r_[0, terms.mean(0)[1:]]
        centring = np.eye(len(means)) - np.outer(np.eye(len(means))[0], means)
        inverse = centring @ np.linalg.pinv(terms @ centring, rcond=1e-8)
        coefficients, freedom = inverse @ logs, len(people) - int(np.linalg.matrix_rank(terms))
        deviations = np.sqrt(np.square(logs - terms @ coefficients).sum(0) / freedom)
        ages = [own.scan.numbers["age"] for own in people]
        cavities = [own.volumes["intracranial"] for own in people]
        return cls(
            source=source,
            decades={str(decade): count for decade, count in sorted(Counter(int(a) // 10 * 10 for a in ages).items())},
            ages=[float(np.floor(min(ages))), float(np.ceil(max(ages)))],
            cavities=[round(min(cavities), -4), round(max(cavities), -4)],
            space=space,
            segmenter=segmenter.version(),
            freedom=freedom,
            leverage=(inverse @ inverse.T).tolist(),
            coefficients=dict(zip(names, coefficients.T.tolist(), strict=True)),
            deviations=dict(zip(names, deviations.tolist(), strict=True)),
        )

    def __str__(self) -> str:
        people, (youngest, oldest) = sum(self.decades.values()), self.ages
        return f"{people} healthy people aged {youngest:g} to {oldest:g}: {self.source}"

    def misfit(self, measured: Measurement) -> str:
        """Why its curves do not apply to this head at any age; empty if they do."""
        if self.segmenter != segmenter.version():
            return "the reference was measured with another segmenter"
        if "intracranial" not in measured.volumes:
            return "the head's size is not known"
        if measured.facts["space"] != self.space:
            return f"the reference's scans were {'' if self.space == 'mni' else 'not '}in template space"
        if not self.cavities[0] / REACH_SIZE < measured.volumes["intracranial"] < self.cavities[1] * REACH_SIZE:
            return "the head's size is outside the reference's"
        return ""

    def objection(self, measured: Measurement) -> str:
        """Why this scan has no centiles; empty if it has."""
        if "age" not in measured.scan.numbers:
            return "no age was given"
        if not self.ages[0] - REACH_YEARS <= (age := measured.scan.numbers["age"]) <= self.ages[1] + REACH_YEARS:
            return f"age {age:g} is outside the reference's, {self.ages[0]:g} to {self.ages[1]:g}"
        return self.misfit(measured)

    def remarks(self, measured: Measurement) -> list[str]:
        """For a scan with an age and volumes: why it has no centiles, or that they rest on few people."""
        if "age" not in measured.scan.numbers or not measured.volumes:
            return []
        if reason := self.objection(measured):
            return [f"no centiles: {reason}"]
        decade = int(measured.scan.numbers["age"]) // 10 * 10
        if (peers := self.decades.get(str(decade), 0)) < FEW:
            return [f"centiles are rough: the reference has only {peers} aged {decade} to {decade + 9}"]
        return []

    def _expected(self, name: str, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and deviation of a new person's logarithm."""
        leverage = np.einsum("...i,ij,...j", terms, np.array(self.leverage), terms)
        return terms @ self.coefficients[name], self.deviations[name] * np.sqrt(1 + leverage)

    def centiles(self, measured: Measurement) -> dict[str, float]:
        """From 0 to 100, for each volume that has a curve."""
        if self.objection(measured):
            return {}
        found, terms = {}, _terms_of(measured)
        for name in (name for name in self.coefficients if name in measured.volumes):
            mean, deviation = self._expected(name, terms)
            found[name] = 100 * float(stdtr(self.freedom, (np.log(max(measured.volumes[name], 1)) - mean) / deviation))
        return found

    def curve(self, name: str, measured: Measurement, centile: float, ages: np.ndarray) -> np.ndarray:
        """The volume at this centile over the ages, for this person's sex and head size."""
        mean, deviation = self._expected(name, _terms_of(measured, ages))
        return np.exp(mean + deviation * stdtrit(self.freedom, centile / 100))


@cache
def shipped_reference() -> Reference:
    return Reference(**read_json(resource("bundle", "anatomy", "reference.json")))
