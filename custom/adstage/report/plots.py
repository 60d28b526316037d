"""Small charts that a page draws itself as SVG, since a batch needs thousands and matplotlib takes 0.1 s for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from adstage.anatomy.change import Change
from adstage.anatomy.plausibility import spoken
from adstage.anatomy.reference import Reference
from adstage.anatomy.volumes import Measurement

LEFT, RIGHT, TOP, BOTTOM = 34, 192, 6, 84  # of the axes, in the 200 x 100 of templates/parts.html
NOTABLE = 5  # centiles from the unhealthy end


@dataclass
class Plot:
    """Shapes are added in the data's units. Each has a ``style`` that the page's style sheet knows."""

    title: str
    value: str
    x_span: tuple[float, float]
    y_span: tuple[float, float]
    flagged: bool = False
    shapes: list[tuple[str, str]] = field(default_factory=list)
    dots: list[tuple[float, float]] = field(default_factory=list)

    def _placed(self, x: ArrayLike, y: ArrayLike) -> list[tuple[float, float]]:
        across = np.interp(np.asarray(x, float), self.x_span, (LEFT, RIGHT))
        up = np.interp(np.asarray(y, float), self.y_span, (BOTTOM, TOP))
        return list(zip(across.round(1).tolist(), up.round(1).tolist(), strict=True))

    def line(self, x: ArrayLike, y: ArrayLike, style: str) -> None:
        self.shapes.append((style, " ".join(f"{a},{b}" for a, b in self._placed(x, y))))

    def band(self, x: np.ndarray, low: np.ndarray, high: np.ndarray, style: str) -> None:
        self.line(np.r_[x, x[::-1]], np.r_[low, high[::-1]], style)

    def points(self, x: ArrayLike, y: ArrayLike) -> None:
        self.dots += self._placed(x, y)

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        return _ticks(self.x_span, (LEFT, RIGHT))

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return _ticks(self.y_span, (BOTTOM, TOP))


def _ticks(span: tuple[float, float], pixels: tuple[float, float]) -> list[tuple[float, str]]:
    """Two to five round values, and where they lie."""
    least = (span[1] - span[0]) / 4.5
    step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10.0 ** math.floor(math.log10(least))) >= least)
    values = step * np.arange(math.ceil(span[0] / step), math.floor(span[1] / step) + 1)
    return [(round(float(np.interp(value, span, pixels)), 1), f"{value:g}") for value in values]


def _around(values: ArrayLike) -> tuple[float, float]:
    low, high = float(np.asarray(values).min()), float(np.asarray(values).max())
    margin = 0.08 * (high - low) or 0.5
    return max(low - margin, 0), high + margin


def millilitres(mm3: float) -> str:
    return f"{mm3 / 1000:.{0 if mm3 >= 100_000 else 1 if mm3 >= 10_000 else 2}f} ml"


def centile_text(centile: float) -> str:
    """The tails of a reference of a hundred people say no more than this."""
    return "below 1" if centile < 1 else "above 99" if centile > 99 else f"{centile:.0f}"


def is_notable(name: str, centile: float) -> bool:
    """Atrophy shrinks tissue and enlarges fluid."""
    return centile > 100 - NOTABLE if name.startswith(("temporal_horn", "lateral_ventricle")) else centile < NOTABLE


def centile_plot(name: str, measured: Measurement, reference: Reference) -> Plot:
    """A volume among those of healthy people of this sex and head size. Without an age it is a line."""
    size, centile = measured.volumes[name], reference.centiles(measured).get(name)
    span = (reference.ages[0] - 3, reference.ages[1] + 3)
    ages = np.linspace(*span, 24)
    curves = {level: reference.curve(name, measured, level, ages) / 1000 for level in (5, 25, 50, 75, 95)}
    value = millilitres(size) + ("" if centile is None else f", centile {centile_text(centile)}")
    plot = Plot(spoken(name).capitalize(), value, span, _around([*curves[5], *curves[95], size / 1000]))
    plot.band(ages, curves[5], curves[95], "outer")
    plot.band(ages, curves[25], curves[75], "inner")
    plot.line(ages, curves[50], "median")
    if centile is None:
        plot.line(span, [size / 1000] * 2, "own dashed")
    else:
        plot.points([measured.scan.numbers["age"]], [size / 1000])
        plot.flagged = is_notable(name, centile)
    return plot


def _time_span(years: Sequence[float]) -> tuple[float, float]:
    length = max(*years, 0.1)
    return -0.06 * length, 1.06 * length


def change_plot(name: str, change: Change) -> Plot:
    """A volume over the years, with the band in which a rescan of the first would lie."""
    sizes, span = np.array(change.volumes) / 1000, _time_span(change.years)
    low, high = sizes[0] * np.exp([-change.band, change.band])
    value = f"{change.percent:+.1f}%: {change.verdict}"
    plot = Plot(spoken(name).capitalize(), value, span, _around([*sizes, low, high]), change.verdict != "no change")
    plot.band(np.array(span), np.full(2, low), np.full(2, high), "outer")
    plot.line(change.years, sizes, "own")
    plot.points(change.years, sizes)
    return plot


def probability_plot(name: str, years: Sequence[float], probabilities: Sequence[float]) -> Plot:
    value = f"{probabilities[0]:.2f} to {probabilities[-1]:.2f}"
    plot = Plot(f"Probability of {name}", value, _time_span(years), (0, 1))
    plot.line(years, probabilities, "own")
    plot.points(years, probabilities)
    return plot
