"""Charts, as SVG."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from cycler import cycler

from adstage.report.page import Picture
from adstage.stats.figures import Scored

STYLE: Any = {
    "text.parse_math": False,  # class names are text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "axes.prop_cycle": cycler(color=["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]),
}


@contextmanager
def _chart(into: io.BytesIO, width: float = 3.55, height: float = 3.3) -> Iterator[Any]:
    from matplotlib.figure import Figure  # half a second, which a prediction need not pay

    with mpl.rc_context(STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure.subplots()
        figure.savefig(into, format="svg", metadata={"Date": None})


def learning_curves(histories: Sequence[Sequence[Mapping[str, float]]], chosen: int | None = None) -> Picture:
    from matplotlib.ticker import MaxNLocator

    with _chart(svg := io.BytesIO(), width=5) as axes:
        for number, history in enumerate(histories):
            for colour, (name, label) in enumerate({"train_loss": "training", "val_loss": "validation"}.items()):
                rows = [row for row in history if np.isfinite(row.get(name, np.nan))]
                values = [row["epoch"] for row in rows], [row[name] for row in rows]
                axes.plot(*values, ".-", color=f"C{colour}", label=None if number else label, lw=1, ms=3)
        if chosen:
            axes.axvline(chosen, color="grey", ls=":", label="weights kept")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="Epoch", ylabel="Loss")
        axes.legend()
    return Picture(svg.getvalue(), "svg+xml", "Loss by epoch. The training loss includes augmentation.", "curves")


def roc_curves(scored: Scored, classes: Sequence[str], baselines: Mapping[str, Scored]) -> Picture:
    from sklearn.metrics import roc_curve

    if len(classes) == 2:
        lines = [(name, source, 1) for name, source in {"network": scored, **baselines}.items() if name != "majority"]
    else:
        lines = [(f"{name} against the rest", scored, k) for k, name in enumerate(classes)]
    rates = np.linspace(0, 1, 401)
    with _chart(svg := io.BytesIO()) as axes:
        axes.plot([0, 1], [0, 1], color="grey", ls=":", lw=1)
        drawn = {}
        for name, source, k in lines:
            if 0 < (source.labels == k).sum() < len(source.labels):
                curves = [np.interp(rates, *roc_curve(source.labels == k, s[:, k])[:2]) for s in source.scores]
                width = 2 if source is scored else 1
                drawn[name] = axes.plot([0, *rates], [0, *np.mean(curves, 0)], lw=width, zorder=1 + width)[0]
        axes.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
        axes.legend(drawn.values(), drawn, loc="lower right")
    return Picture(svg.getvalue(), "svg+xml", "ROC curves.", "roc")


def confusion_matrix(
    matrix: Sequence[Sequence[float]],
    classes: Sequence[str],
    caption: str = "Confusion matrix.",
    name: str = "confusion",
) -> Picture:
    counts = np.array(matrix, float)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1e-9)
    with _chart(svg := io.BytesIO()) as axes:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, f"{round(count, 1):g}", ha="center", va="center", color=colour)
        labels = [label[:20] for label in classes]
        axes.set_xticks(range(len(classes)), labels, rotation=30, ha="right")
        axes.set_yticks(range(len(classes)), labels)
        axes.set(xlabel="Predicted", ylabel="True")
    return Picture(svg.getvalue(), "svg+xml", caption, name)


def reliability(bins: Sequence[Mapping[str, float]], event: str) -> Picture:
    with _chart(svg := io.BytesIO()) as axes:
        axes.plot([0, 1], [0, 1], color="grey", ls=":", lw=1)
        axes.plot([b["probability"] for b in bins], [b["observed"] for b in bins], "o-", clip_on=False)
        axes.set(xlabel=f"Predicted probability of {event[:24]}", ylabel="Observed share", aspect="equal")
    return Picture(svg.getvalue(), "svg+xml", "Reliability, in bins of equal size.", "calibration")


def connectivity_matrix(matrix: np.ndarray) -> Picture:
    with _chart(svg := io.BytesIO(), width=4.2) as axes:
        image = axes.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, extent=(0.5, 90.5, 90.5, 0.5), interpolation="none")
        axes.figure.colorbar(image, label="Pearson r")
        axes.set(xlabel="AAL region", ylabel="AAL region")
    return Picture(svg.getvalue(), "svg+xml", "Functional connectivity.")


def motion(displacement: np.ndarray, limit: float) -> Picture:
    with _chart(svg := io.BytesIO(), width=5.5) as axes:
        axes.plot(displacement, lw=1)
        axes.axhline(limit, color="C1", ls=":")
        axes.set(xlabel="Volume", ylabel="Framewise displacement (mm)")
    return Picture(svg.getvalue(), "svg+xml", "Head motion. Volumes above the dotted line were left out.")
