"""predictions.csv, and the page that lists a batch of scans."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from adstage.anatomy.volumes import Measurement
from adstage.data.prepared import Prepared
from adstage.files import write_csv, write_text
from adstage.ledger import Ledger
from adstage.model.forms import form_of
from adstage.model.known import age_notes
from adstage.model.recipe import Recipe
from adstage.notes import say
from adstage.report.page import Rows, Section, write_page
from adstage.report.scan import ScanReports
from adstage.report.sheet import accuracy_sentence
from adstage.report.verdicts import Verdict
from adstage.report.volumes import hippocampal_cells, undated_notes, write_volumes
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


def _rows(
    table: pd.DataFrame, items: Sequence[Prepared], measured: Sequence[Measurement], reports: ScanReports
) -> Rows:
    classes, rows = reports.model.recipe.classes, []
    has_volumes = any(own.volumes for own in measured)
    for number, row in enumerate(table.to_dict("records")):
        name, chances, is_ok = row["scan"], np.array([row[f"p_{own}"] for own in classes]), row["status"] == "ok"
        verdict = reports.verdicts.get(name, Verdict(classes, chances))
        cells = {"Scan": reports.links.get(name, name), "Result": verdict.word if is_ok else "cannot assess"}
        cells |= {own: f"{chance:.3f}" if is_ok else "" for own, chance in zip(classes, chances, strict=True)}
        if reports.model.recipe.age_curve:
            cells["Assessed"] = form_of(items[number].scan, reports.model.recipe).partition(",")[0] if is_ok else ""
        remarks = [row["warnings"] if is_ok else row["status"]]
        if has_volumes:
            cells |= hippocampal_cells(measured[number], reports.reference)
            if is_ok and measured[number].status != "ok":
                remarks.append(f"no volumes: {measured[number].status}")
        rows.append(cells | {"Remarks": "; ".join(filter(None, remarks))})
    return rows


def write_predictions(
    scores: ScanScores,
    *,
    folder: Ledger,
    items: Sequence[Prepared],
    measured: Sequence[Measurement] = (),
    reports: ScanReports,
    quiet: bool,
) -> pd.DataFrame:
    """Write the tables and report.html, which for a single scan is that scan's report, and return the predictions."""
    model, probabilities = reports.model, scores.probabilities
    table = prediction_table(items, probabilities, model.recipe)
    write_csv(folder.file("predictions.csv"), table)
    changes = [write_volumes(folder, measured, reports.reference, table)] if measured else []
    if len(items) == 1 and reports.latest:
        lead, notes = reports.verdicts[items[0].scan.name].sentence, items[0].warnings
        if form := form_of(items[0].scan, model.recipe):
            lead += f" Assessed {form}."
        write_text(folder.file("report.html"), reports.latest)
    else:
        lead = f"{len(probabilities)} of {len(items)} scans assessed by {model.name}."
        notes = age_notes([item.scan for item in items if item.status == "ok"], model.recipe.known)
        scans = Section("Scans", accuracy_sentence(model), {"": _rows(table, items, measured, reports)})
        sections = [*changes, scans, reports.summary()]
        write_page(folder.file("report.html"), "Predictions", lead, sections, notes, simulated=model.recipe.simulated)
    if not quiet:
        say("\n".join([lead, *notes, *undated_notes(measured)]))
    return table
