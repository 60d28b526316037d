"""``adstage preprocess``: scans to template space, with a quality table and a page of overlays."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from adstage.blueprint import Blueprint
from adstage.cohort.scans import Scan
from adstage.data.prepared import Prepared
from adstage.errors import ScanError, one_line, one_scan
from adstage.files import PathLike, safe_name, write_csv
from adstage.ledger import numbered
from adstage.machine import parallel_map
from adstage.notes import say
from adstage.preprocess.cache import Cache
from adstage.preprocess.t1 import aligned_t1
from adstage.preprocess.template import GRID
from adstage.report import brains
from adstage.report.page import Picture, Section, write_page
from adstage.report.scan import QUALITY
from adstage.workflow.config import RunningConfig
from adstage.workflow.job import fail_if_any_refused
from adstage.workflow.output import OutputFolder


@dataclass(frozen=True)
class WriteAligned:
    """Writes one scan's SCAN_mni.nii.gz, and returns its row of qc.csv and its overlay."""

    steps: list[Blueprint]
    cache: Cache
    device: torch.device | str

    def _write(self, scan: Scan, target: Path) -> tuple[dict[str, Any], Picture]:
        if scan.is_picture or not scan.images:
            raise ScanError("only volumes can be aligned to the template")
        path = scan.images[0]
        aligned = aligned_t1(path, space=scan.space, steps=self.steps, cache=self.cache, device=self.device).admitted()
        overlay = brains.three_planes(aligned.brain, brains.nearest_seen(aligned.field, (8, -24, 8)), pixel=1.2)
        brains.write_nifti(target, aligned.finished(self.steps).brain.on(GRID).data.numpy(), GRID.affine, space="mni")
        facts = aligned.facts
        cells = {"warnings": "; ".join(facts["warnings"]), "source": facts["source"], "output": target.name}
        return cells | {k: round(v, 3) for k, v in facts["quality"].items()}, brains.as_picture(overlay, scan.name)

    def __call__(self, task: tuple[Scan, Path]) -> tuple[dict[str, Any], Picture | None]:
        scan, target = task
        row = {"scan": scan.name, "image": str(scan.images[0]) if scan.images else "", "status": "ok", "warnings": ""}
        try:
            with one_scan():
                cells, overlay = self._write(scan, target)
        except ScanError as error:
            return row | {"status": one_line(error)}, None
        return row | cells, overlay


def _target(scan: Scan, folder: OutputFolder, inputs: frozenset[Path]) -> Path:
    """SCAN_mni.nii.gz, or SCAN~2_mni.nii.gz and so on if that is an input, or is not this scan's last result."""
    path = scan.images[0] if scan.images else folder.path / scan.name
    source = os.path.relpath(path, folder.path) if path.anchor == folder.path.anchor else str(path)

    def is_free(name: str) -> bool:
        mine = os.path.normpath(folder.path / folder.own.get(name, {}).get("source", source)) == str(path)
        return mine and not folder.is_foreign(name) and (folder.path / name).resolve() not in inputs

    name = next(filter(is_free, numbered(safe_name(scan.name), "_mni.nii.gz")))
    folder.set_aside([name] if (folder.path / name).exists() else [])
    return folder.file(name, source=source)


def preprocess_scans(
    *,
    config: RunningConfig,
    scans: Sequence[Scan],
    folder: OutputFolder,
    t1_steps: Sequence[Any],
    cache_dir: PathLike | None,
    device: torch.device | str,
    scheduler: str | None,
) -> pd.DataFrame:
    """Align the scans, and return the content of qc.csv."""
    inputs = frozenset(path.resolve() for scan in scans for path in scan.images)
    write = WriteAligned(config.blueprints(t1_steps, "t1_steps"), Cache(cache_dir), device)
    with folder.claimed():
        tasks = [(scan, _target(scan, folder, inputs)) for scan in scans]
        results = parallel_map(write, tasks, label="Preprocessing", scheduler=scheduler)
        table = pd.DataFrame([row for row, _ in results])
        write_csv(folder.file("qc.csv"), table)
        shown = {"scan": "Scan", "status": "Status", "warnings": "Warnings", "source": "Source", **QUALITY}
        rows = table.filter(list(shown)).astype(object).fillna("").rename(columns=shown).to_dict("records")
        overlays = [picture for _, picture in results if picture]
        sections = [
            Section("Quality control", tables={"": rows}),
            Section("Fit to the template", "The template's outline is green." if overlays else "", pictures=overlays),
        ]
        write_page(
            folder.file("report.html"), "Preprocessing", f"{len(overlays)} of {len(scans)} scans aligned.", sections
        )
    for row, _ in results:
        if remarks := "; ".join(filter(None, (row.get("source"), row["warnings"]))):
            say(f"{row['scan']}: {remarks}")
    say(f"Report: {folder.path / 'report.html'}")
    fail_if_any_refused([Prepared(scan, row["status"]) for scan, (row, _) in zip(scans, results, strict=True)])
    return table
