"""What a model was trained on, and how a person's numbers compare with it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from adstage.anatomy.reference import Reference
from adstage.cohort.cohort import RANGES, SEXES
from adstage.cohort.scans import Scan
from adstage.errors import some
from adstage.model.likeness import Likeness

# How ADNI, NACC, SPSS and REDCap tables say "unknown": -1, -4, 8, 9, 88, 95 to 99, 888.8, -999 and the like.
MISSING_CODE = re.compile(r"-[14]|-?(7+|8+|9+|9+[5-8])(\.[89]+)?")


def _beyond(value: float, low: float, high: float) -> float:
    """How far a value lies outside a range, in widths of that range."""
    return max(low - value, value - high, 0) / (high - low or abs(high) or 1)


def _is_missing_code(value: float, low: float, high: float) -> bool:
    """Whether a value is spelled like a code, and lies too far from the others to be one of them."""
    if not MISSING_CODE.fullmatch(f"{value:.10g}"):
        return False
    if value < 0:
        return low >= 0 or _beyond(value, low, high) > 0.25
    if value < 100:  # a real score is often 8 or 77, so such a code must lie above all others, and one digit far above
        return value > high and _beyond(value, low, high) > (0.7 if value < 10 else 0.25)
    return _beyond(value, low, high) > 0.25


def range_of(name: str, values: Iterable[float]) -> list[float]:
    """The least and greatest of a column's values, without its codes for a missing value."""
    distinct = set(values)
    spelled = set() if name in RANGES else {value for value in distinct if MISSING_CODE.fullmatch(f"{value:.10g}")}
    plain = distinct - spelled or {min(distinct, key=abs)}
    low, high = min(plain), max(plain)
    for value in sorted(spelled, key=lambda value: _beyond(value, min(plain), max(plain))):
        if not _is_missing_code(value, low, high):
            low, high = min(low, value), max(high, value)
    return [low, high]


def sex_coding(scan: Scan) -> str:
    return "M or F" if scan.cells.get("sex", "").lower() in SEXES else "a number"


def usual_sex_coding(scans: Sequence[Scan]) -> str:
    codings = Counter(sex_coding(scan) for scan in scans if "sex" in scan.numbers)
    return codings.most_common(1)[0][0] if codings else ""


@dataclass(frozen=True)
class Known:
    """Facts about the training and validation people as a group. What is empty is not checked.

    Args:
        ranges: the least and greatest age, and value of each numeric input.
        sex_coding: how the cohort wrote sex, since 1 means male in one table and female in the next.
        voxel_mm: the longest voxel side that a volume given in template space may have.
        likeness: the summary of pictures, or of volumes of another kind than T1w.
        reference: for centiles, where the model has its own.
        segmenter: the version of the one that measured its inputs.
        youngest_patient: of a model with an age curve, the age below which that fades out.
    """

    ranges: dict[str, list[float]] = field(default_factory=dict)
    sex_coding: str = ""
    voxel_mm: float = 0.0
    likeness: Likeness | None = None
    reference: Reference | None = None
    segmenter: str = ""
    youngest_patient: float = 0.0

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Known:
        ranges = {name: [float(low), float(high)] for name, (low, high) in stored["ranges"].items()}
        likeness, reference = stored["likeness"], stored.get("reference")
        parts = {"likeness": likeness and Likeness(**likeness), "reference": reference and Reference(**reference)}
        return cls(**{**stored, "ranges": ranges, **parts})

    def widened(self, earlier: Known) -> Known:
        """With what a model knew before it was fine-tuned."""
        ranges = earlier.ranges | self.ranges
        for name in earlier.ranges.keys() & self.ranges.keys():
            ends = earlier.ranges[name] + self.ranges[name]
            ranges[name] = [min(ends), max(ends)]
        voxel_mm, reference = max(self.voxel_mm, earlier.voxel_mm), self.reference or earlier.reference
        youngest = earlier.youngest_patient  # the curve is not fitted again
        return replace(self, ranges=ranges, voxel_mm=voxel_mm, reference=reference, youngest_patient=youngest)

    def outside(self, name: str, value: float) -> bool:
        return name in self.ranges and _beyond(value, *self.ranges[name]) > 0

    def span(self, name: str) -> str:
        return "{:g} to {:g}".format(*self.ranges[name])

    def unusable(self, name: str, scan: Scan) -> str:
        """Why a score must count as missing; empty if it need not. The table's reader has checked those in RANGES."""
        value = scan.numbers[name]
        if name == "sex" and self.sex_coding not in ("", sex_coding(scan)):
            return f"sex {scan.cells['sex']} counts as missing: in training it was {self.sex_coding}"
        if name in RANGES or not self.outside(name, value):
            return ""
        if name == "sex" or _is_missing_code(value, *self.ranges[name]) or _beyond(value, *self.ranges[name]) > 1:
            return f"{name} {value:g} counts as missing: in training it ran from {self.span(name)}"
        return ""

    def doubts(self, numbers: Mapping[str, float], scores: Sequence[str]) -> list[str]:
        """A warning for a person's age, and for each score, that lies outside the training range."""
        return [
            f"{name} {numbers[name]:g} is outside the model's training range, {self.span(name)}"
            for name in dict.fromkeys(["age", *scores])
            if name in numbers and self.outside(name, numbers[name])
        ]


def age_notes(scans: Sequence[Scan], known: Known) -> list[str]:
    """A note for the top of a report, if any of these people is younger or older than all whom the model knows."""
    if not (
        names := [scan.name for scan in scans if "age" in scan.numbers and known.outside("age", scan.numbers["age"])]
    ):
        return []
    return [
        f"The age of {len(names)} of {len(scans)} scans is outside the model's training range, {known.span('age')}, "
        f"so their results may not hold: {some(names)}."
    ]
