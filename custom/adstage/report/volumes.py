"""volumes.csv, segmentations/, and each person's change over time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from adstage.anatomy.change import KINDS, MIN_YEARS, Change, changes, histories, inconsistencies, shipped_bands, undated
from adstage.anatomy.hemispheres import STRUCTURES
from adstage.anatomy.plausibility import spoken
from adstage.anatomy.reference import Reference
from adstage.anatomy.volumes import NAMES, Measurement
from adstage.errors import some
from adstage.files import safe_name, write_csv, write_text
from adstage.ledger import Ledger
from adstage.machine import parallel_map
from adstage.report import plots
from adstage.report.brains import write_nifti
from adstage.report.page import Link, Rows, Section, rendered

History = Sequence[tuple[float, Measurement]]
PLOTTED = [*(name + side for side in ("", "_left", "_right") for name in STRUCTURES), *NAMES[-3:]]


def remarks_on(measured: Measurement, reference: Reference) -> str:
    return "; ".join([*measured.warnings, *reference.remarks(measured)])


def hippocampal_cells(measured: Measurement, reference: Reference) -> dict[str, str]:
    """For a list of scans."""
    centiles, cells = reference.centiles(measured), {}
    for name in NAMES[:2]:
        size = plots.millilitres(measured.volumes[name]) if name in measured.volumes else ""
        rank = f", centile {plots.centile_text(centiles[name])}" if name in centiles else ""
        cells[spoken(name).capitalize()] = size + rank
    return cells


def volume_table(measured: Sequence[Measurement], reference: Reference) -> pd.DataFrame:
    """One row a scan. The centiles' columns are there if any scan has an age, and the parts' if any is partial."""
    columns = [f"{name}_mm3" for name in NAMES]
    if any("age" in own.scan.numbers for own in measured):
        columns += [f"{name}_centile" for name in reference.coefficients]
    if any(own.parts for own in measured):
        columns += [f"{name}_in_view" for name in NAMES]
    rows = []
    for own in measured:
        scan = own.scan
        numbers = {f"{name}_mm3": size for name, size in own.volumes.items()}
        numbers |= {f"{name}_centile": centile for name, centile in reference.centiles(own).items()}
        numbers |= {f"{name}_in_view": size for name, size in own.parts.items()}
        row = {"scan": scan.name, "subject": scan.subject, "image": str(scan.images[0]) if scan.images else ""}
        cells = {name: round(numbers.get(name, np.nan), 1) for name in columns}
        rows.append({**row, "status": own.status, **cells, "warnings": remarks_on(own, reference)})
    return pd.DataFrame(rows)


def _write_segmentation(task: tuple[Measurement, Path]) -> None:
    labels = task[0].labels()
    write_nifti(task[1], labels.data.numpy(), labels.affine)


def _change_row(subject: str, name: str, change: Change) -> dict[str, object]:
    yearly = change.percent_a_year
    return {
        "subject": subject,
        "measure": f"{name}_in_view" if change.kind == "slab" else name,
        "first_scan": change.scans[0].name,
        "last_scan": change.scans[-1].name,
        "years": round(change.years[-1] - change.years[0], 3),
        "first_mm3": round(change.volumes[0], 1),
        "last_mm3": round(change.volumes[-1], 1),
        "change_percent": round(change.percent, 2),
        "percent_a_year": np.nan if yearly is None else round(yearly, 2),
        "rescan_band_percent": round(change.band_percent, 2),
        "verdict": change.verdict,
    }


def _change_notes(history: History, found: Mapping[str, Change]) -> list[str]:
    notes = [f"{own.scan.name}: {remark}" for _, own in history for remark in own.warnings if own.volumes]
    notes += [f"{own.scan.name} was not measured: {own.status}" for _, own in history if own.status != "ok"]
    return inconsistencies(history, found) + notes


def undated_notes(measured: Sequence[Measurement]) -> list[str]:
    if not (names := undated(measured)):
        return []
    return [f"No change is reported for {some(names)}: a person's scans need dates, or visits such as bl and m12."]


def _change_text(found: Mapping[str, Change]) -> tuple[str, str]:
    """The page's lead, and what its bands are."""
    if not found:
        return "No volume can be compared between these scans.", ""
    name, change = next(iter(found.items()))
    lead = f"{spoken(name).capitalize()}{', the part in view' if change.kind == 'slab' else ''}: {change.verdict}"
    lead += " that can be measured. " if change.verdict == "no change" else ". "
    lead += f"It differs by {change.percent:+.1f}%, where rescans differ by up to {change.band_percent:.1f}%."
    if (yearly := change.percent_a_year) is not None and change.verdict != "no change":
        lead += f" That is {yearly:+.1f}% a year."
    text = (
        "Millilitres by years since the first scan. The band is where 95% of rescans would lie; a change inside it "
        f"cannot be told from none. It comes from {shipped_bands()[change.kind]['people']} people's "
        f"{KINDS[change.kind]}, so another scanner or sequence may differ by more. A rate needs scans "
        f"{12 * MIN_YEARS:.0f} months apart."
    )
    return lead, text


def _change_page(subject: str, history: History, found: Mapping[str, Change], predictions: pd.DataFrame | None) -> str:
    charts = [plots.change_plot(name, found[name]) for name in PLOTTED if name in found]
    scans: Rows = [
        {"Scan": own.scan.name, "Years": f"{years:.2f}"}
        | {name.capitalize(): own.scan.cells[name] for name in ("date", "visit", "age") if name in own.scan.cells}
        for years, own in history
    ]
    if predictions is not None:
        chances = predictions.filter(regex="^p_").set_axis(predictions["scan"]).loc[[row["Scan"] for row in scans]]
        for column in chances.columns[1:]:
            if (known := chances[column].notna().to_numpy()).sum() > 1:
                years = np.array([years for years, _ in history])[known].tolist()
                charts.append(plots.probability_plot(column[2:], years, chances[column][known].tolist()))
            for row, chance in zip(scans, chances[column], strict=True):
                row[f"Probability of {column[2:]}"] = "" if np.isnan(chance) else f"{chance:.2f}"
    rows = [
        {
            "Volume": spoken(name).capitalize(),
            "First": plots.millilitres(change.volumes[0]),
            "Last": plots.millilitres(change.volumes[-1]),
            "Change": f"{change.percent:+.1f}%",
            "A year": "" if change.percent_a_year is None else f"{change.percent_a_year:+.1f}%",
            "Rescans differ by": f"±{change.band_percent:.1f}%",
            "Verdict": change.verdict,
        }
        for name, change in found.items()
    ]
    scans = [{name: row.get(name, "") for name in scans[0] if any(own.get(name) for own in scans)} for row in scans]
    sections = [Section("From the first scan to the last", tables={"": rows, "Scans": scans})]
    (lead, text), notes = _change_text(found), _change_notes(history, found)
    values = {"title": f"{subject}: change over time", "lead": lead, "notes": notes, "sections": sections}
    return rendered("change.html", plots=charts, text=text, simulated=history[0][1].scan.is_simulated, **values)


def _write_changes(folder: Ledger, measured: Sequence[Measurement], predictions: pd.DataFrame | None) -> Section:
    rows, people = [], []
    for subject, history in histories(measured).items():
        found, page = changes(history), folder.free_file(f"change/{safe_name(subject)}", ".html")
        write_text(page, _change_page(subject, history, found, predictions))
        warnings = "; ".join(_change_notes(history, found))
        rows += [_change_row(subject, name, change) | {"warnings": warnings} for name, change in found.items()]
        link = Link(subject, f"change/{page.name}")
        people.append({"Person": link, "Scans": len(history), "Finding": _change_text(found)[0], "Remarks": warnings})
    if rows:
        write_csv(folder.free_file("change", ".csv"), pd.DataFrame(rows))
    return Section("Change over time", " ".join(undated_notes(measured)), {"": people} if people else {})


def write_volumes(
    folder: Ledger, measured: Sequence[Measurement], reference: Reference, predictions: pd.DataFrame | None = None
) -> Section:
    """Write volumes.csv, the segmentations and the pages of change, and return a section that links to those."""
    write_csv(folder.free_file("volumes", ".csv"), volume_table(measured, reference))
    segmented = [own for own in measured if own.status == "ok"]
    tasks = [(own, folder.free_file(f"segmentations/{safe_name(own.scan.name)}", ".nii.gz")) for own in segmented]
    parallel_map(_write_segmentation, tasks, label="Writing segmentations")
    return _write_changes(folder, measured, predictions)
