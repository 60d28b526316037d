"""A scan's result and its quality, in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from adstage.anatomy.plausibility import MIN_CERTAINTY
from adstage.cohort.demographics import sex_of
from adstage.cohort.scans import Scan
from adstage.preprocess import gate, quality
from adstage.report.page import Rows

MIN_ODDS = 2  # by which the likeliest class must lead the next: with two classes, a probability of 0.67
MAX_DISSENT = 0.2  # the share of an ensemble that may prefer another class
LIMITS = {  # the figure's title, and the side of its limit on which a good scan lies
    "voxel_mm": ("Longest voxel side (mm)", "at most", quality.THICK_MM),
    "coverage": ("Brain covered", "at least", quality.FULL_COVERAGE),
    "snr": ("Signal to noise", "at least", quality.LOW_SNR),
    "overlap": ("Overlap with the template", "at least", quality.MIN_OVERLAP),
    "contrast": ("White to grey contrast", "at least", gate.MIN_CONTRAST),
    "sharpness": ("Sharpness", "at least", gate.MIN_SHARPNESS),
    "certainty": ("Certainty of the hippocampi", "at least", MIN_CERTAINTY),
}


@dataclass(frozen=True)
class Verdict:
    """What a scan's probabilities allow one to say.

    Args:
        members: each member's probabilities, where the model is an ensemble and they are at hand.
    """

    classes: Sequence[str]
    probabilities: np.ndarray
    members: np.ndarray | None = None

    @property
    def likeliest(self) -> str:
        return self.classes[int(self.probabilities.argmax())]

    @property
    def doubt(self) -> str:
        """Why the result is inconclusive; empty if it is not."""
        first, second = np.argsort(-self.probabilities, kind="stable")[:2]
        if self.probabilities[first] < MIN_ODDS * self.probabilities[second]:
            return f"that is less than twice the probability of {self.classes[second]}"
        if self.members is not None and (others := self.members.argmax(1) != first).mean() > MAX_DISSENT:
            return f"{others.sum()} of the model's {len(others)} members prefer another class"
        return ""

    @property
    def word(self) -> str:
        return "inconclusive" if self.doubt else self.likeliest

    @property
    def sentence(self) -> str:
        chance = f"with probability {self.probabilities.max():.2f}"
        if self.doubt:
            return f"Inconclusive. It leans to {self.likeliest}, {chance}, but {self.doubt}."
        return f"Most likely {self.likeliest}, {chance}."


def person(scan: Scan) -> str:
    age = f"Age {scan.numbers['age']:.4g}" if "age" in scan.numbers else "Age not given"
    stated = scan.cells.get("sex") if "sex" in scan.numbers else ""
    sex = {"F": "female", "M": "male"}.get(sex_of(scan)) or (f"sex coded {stated}" if stated else "sex not given")
    return f"{age}, {sex}"


def quality_rows(figures: Mapping[str, float]) -> Rows:
    return [
        {"Check": title, "Scan": f"{figures[name]:.3g}", "Limit": f"{side} {limit:g}"}
        for name, (title, side, limit) in LIMITS.items()
        if name in figures
    ]
