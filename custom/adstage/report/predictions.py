"""predictions.csv, and the page that lists a batch of scans."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from adstage.data.prepared import Prepared
from adstage.files import write_csv
from adstage.ledger import Ledger
from adstage.model.known import age_notes
from adstage.model.recipe import Recipe
from adstage.notes import say
from adstage.report.page import Section, write_page
from adstage.report.scan import ScanReports, accuracy_sentence
from adstage.stats.scores import ScanScores


def prediction_table(items: Sequence[Prepared], probabilities: np.ndarray, recipe: Recipe) -> pd.DataFrame:
    """One row a scan. ``probabilities`` has a row for each scan whose status is ok, in order."""
    rows, scored = [], iter(probabilities)
    for item in items:
        scan = item.scan
        values = next(scored) if item.status == "ok" else np.full(len(recipe.classes), np.nan)
        source = next(filter(None, (*scan.images, scan.timeseries, scan.bold)), "")
        row = {"scan": scan.name, "subject": scan.subject, "image": str(source), "status": item.status}
        row["prediction"] = recipe.classes[int(values.argmax())] if item.status == "ok" else ""
        row |= {f"p_{name}": value for name, value in zip(recipe.classes, values, strict=True)}
        warnings = [*item.warnings, "the model was trained on simulated data"] if recipe.simulated else item.warnings
        rows.append(row | {"label": scan.label, "warnings": "; ".join(warnings)})
    table = pd.DataFrame(rows)
    return table if table["label"].any() else table.drop(columns="label")


def write_predictions(
    scores: ScanScores, *, folder: Ledger, items: Sequence[Prepared], reports: ScanReports, quiet: bool
) -> pd.DataFrame:
    """Write the table and report.html, which for a single scan is that scan's report, and return the table."""
    model, probabilities = reports.model, scores.probabilities
    table = prediction_table(items, probabilities, model.recipe)
    write_csv(folder.file("predictions.csv"), table)
    rows = [
        {
            "Scan": reports.links.get(row["scan"], row["scan"]),
            "Result": row["prediction"] or "cannot assess",
            **{name: "" if row["status"] != "ok" else f"{row[f'p_{name}']:.3f}" for name in model.recipe.classes},
            "Remarks": row["warnings"] if row["status"] == "ok" else row["status"],
        }
        for row in table.to_dict("records")
    ]
    title, lead = "Predictions", f"{len(probabilities)} of {len(items)} scans assessed by {model.name}."
    notes = age_notes([item.scan for item in items if item.status == "ok"], model.recipe.known)
    sections = [Section("Scans", accuracy_sentence(model), {"": rows}), reports.summary()]
    if len(items) == 1 and reports.latest:
        title, sections, notes = items[0].scan.name, reports.latest, items[0].warnings
        lead = f"Most likely {rows[0]['Result']}, with probability {probabilities.max():.2f}."
    if not quiet:
        say("\n".join([lead, *notes]))
    write_page(folder.file("report.html"), title, lead, sections, notes, simulated=model.recipe.simulated)
    return table
