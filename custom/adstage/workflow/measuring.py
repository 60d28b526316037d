"""``adstage measure``: volumes and segmentations, with a page for each scan and no classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from adstage.anatomy.reference import Reference, shipped_reference
from adstage.anatomy.volumes import Measurement, MeasureScan
from adstage.cohort.scans import Scan
from adstage.data.prepared import Prepared
from adstage.errors import InputError
from adstage.files import Names, PathLike, safe_name, write_bytes, write_text
from adstage.machine import parallel_map
from adstage.model.store import open_model
from adstage.notes import say
from adstage.report.page import Link, Section, write_page
from adstage.report.sheet import Sheet
from adstage.report.volumes import hippocampal_cells, remarks_on, undated_notes, volume_table, write_volumes
from adstage.workflow.config import RunningConfig
from adstage.workflow.job import fail_if_any_refused, job
from adstage.workflow.output import OutputFolder


def choose_reference(run_dir: PathLike | None, trust: Names) -> Reference:
    if run_dir is None:
        return shipped_reference()
    if (reference := open_model(run_dir, trust).recipe.known.reference) is None:
        raise InputError(f"{run_dir} has no reference of its own. Drop --run, or train with --reference controls.")
    return reference


@dataclass(frozen=True)
class WritePage:
    measure: MeasureScan
    reference: Reference

    def __call__(self, task: tuple[Measurement, Path]) -> None:
        measured, path = task
        aligned = self.measure.aligned(measured.scan)
        sheet = Sheet(measured.scan, facts=aligned.facts, aligned=aligned, measured=measured, reference=self.reference)
        write_text(path, sheet.html())


def _write(folder: OutputFolder, measured: Sequence[Measurement], page: WritePage) -> None:
    changes = write_volumes(folder, measured, page.reference)
    good = [own for own in measured if own.status == "ok"]
    paths = {own.scan.name: folder.free_file(f"scan_reports/{safe_name(own.scan.name)}", ".html") for own in good}
    parallel_map(page, [(own, paths[own.scan.name]) for own in good], label="Writing reports")
    if len(measured) == len(good) == 1:
        write_bytes(folder.file("report.html"), paths[good[0].scan.name].read_bytes())
        return
    links = {name: Link(name, f"scan_reports/{path.name}") for name, path in paths.items()}
    rows = [
        {
            "Scan": links.get(own.scan.name, own.scan.name),
            **hippocampal_cells(own, page.reference),
            "Remarks": remarks_on(own, page.reference) if own.status == "ok" else own.status,
        }
        for own in measured
    ]
    text = f"Centiles are among {page.reference}." if any(map(page.reference.centiles, good)) else ""
    sections = [changes, Section("Scans", text, {"": rows})]
    lead, simulated = f"{len(good)} of {len(measured)} scans measured.", any(own.scan.is_simulated for own in good)
    write_page(folder.file("report.html"), "Volumes", lead, sections, simulated=simulated)


def _summary(measured: Sequence[Measurement], reference: Reference) -> list[str]:
    remarks = [remarks_on(own, reference) for own in measured if own.status == "ok"]
    if len(measured) > 1:
        return [f"{len(remarks)} of {len(measured)} scans measured, {sum(map(bool, remarks))} of them with warnings."]
    cells = hippocampal_cells(measured[0], reference)
    return [" ".join(f"{name}: {text}." for name, text in cells.items() if text), *remarks]


def measure_scans(
    *,
    config: RunningConfig,
    scans: Sequence[Scan],
    measure: MeasureScan,
    reference: Reference,
    folder: OutputFolder | None = None,
    scheduler: str | None,
    quiet: bool,
    strict: bool,
) -> pd.DataFrame:
    """Measure the scans, write the results if there is a ``folder``, and return the content of volumes.csv."""
    if folder is not None:
        folder.check()
    measured = parallel_map(measure, scans, label="Measuring", scheduler=scheduler)
    if not quiet:
        for line in filter(None, [*_summary(measured, reference), *undated_notes(measured)]):
            say(line)
    if folder is not None:
        with job(folder, config, None, quiet=quiet):
            _write(folder, measured, WritePage(measure, reference))
    if strict:
        fail_if_any_refused([Prepared(own.scan, own.status) for own in measured])
    return volume_table(measured, reference)
