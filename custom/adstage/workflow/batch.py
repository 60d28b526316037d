"""``adstage preprocess``: scans to template space, with a quality table and a page of overlays."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from adstage.cohort.scans import Scan
from adstage.errors import ScanError, one_line
from adstage.files import safe_name, write_csv
from adstage.machine import parallel_map
from adstage.model.inputs import Prepared
from adstage.notes import say
from adstage.preprocess.cache import Cache
from adstage.preprocess.t1 import aligned_t1
from adstage.preprocess.template import GRID
from adstage.preprocess.transforms import describe_steps
from adstage.report import brains
from adstage.report.page import Picture, Section, write_page
from adstage.report.scan import QUALITY, write_nifti
from adstage.workflow.job import fail_if_any_refused
from adstage.workflow.output import OutputFolder


@dataclass(frozen=True)
class WriteAligned:
    """Writes one scan's SCAN_mni.nii.gz, and returns its row of qc.csv and its overlay."""

    folder: Path
    steps: list[dict[str, Any]]
    cache: Cache
    device: torch.device | str
    inputs: frozenset[Path]

    def __call__(self, scan: Scan) -> tuple[dict[str, Any], Picture | None]:
        row = {"scan": scan.name, "image": str(scan.images[0]) if scan.images else "", "status": "ok", "warnings": ""}
        target = self.folder / f"{safe_name(scan.name)}_mni.nii.gz"
        try:
            if scan.is_picture or not scan.images:
                raise ScanError("only volumes can be aligned to the template")
            if target.resolve() in self.inputs:
                raise ScanError(f"its output would replace the input {target.name}")
            aligned = aligned_t1(
                scan.images[0], space=scan.space, steps=self.steps, cache=self.cache, device=self.device
            )
        except ScanError as error:
            return row | {"status": one_line(error)}, None
        write_nifti(target, aligned.brain.on(GRID).data.numpy(), GRID.affine, space="mni")
        facts = aligned.facts
        row |= {"warnings": "; ".join(facts["warnings"]), "source": facts["source"], "output": target.name}
        overlay = brains.three_planes(aligned.brain, brains.nearest_seen(aligned.field, (8, -24, 8)), pixel=1.2)
        return row | {k: round(v, 3) for k, v in facts["quality"].items()}, brains.as_picture(overlay, scan.name)


def preprocess_scans(
    scans: Sequence[Scan],
    folder: OutputFolder,
    t1_steps: Sequence[Any],
    cache: Cache,
    device: torch.device | str,
    scheduler: str | None,
) -> None:
    inputs = frozenset(path.resolve() for scan in scans for path in scan.images)
    with folder.claimed():
        write = WriteAligned(folder.path, describe_steps(t1_steps), cache, device, inputs)
        results = parallel_map(write, scans, label="Preprocessing", scheduler=scheduler)
        table = pd.DataFrame([row for row, _ in results])
        write_csv(folder.path / "qc.csv", table)
        shown = {"scan": "Scan", "status": "Status", "warnings": "Warnings", "source": "Source", **QUALITY}
        rows = table.filter(list(shown)).astype(object).fillna("").rename(columns=shown).to_dict("records")
        overlays = [picture for _, picture in results if picture]
        sections = [
            Section("Quality control", tables={"": rows}),
            Section("Fit to the template", "The template's outline is green." * bool(overlays), pictures=overlays),
        ]
        write_page(
            folder.path / "report.html", "Preprocessing", f"{len(overlays)} of {len(scans)} scans aligned.", sections
        )
    for row, _ in results:
        if remarks := "; ".join(filter(None, (row.get("source"), row["warnings"]))):
            say(f"{row['scan']}: {remarks}")
    say(f"Report: {folder.path / 'report.html'}")
    fail_if_any_refused([Prepared(scan, row["status"]) for scan, (row, _) in zip(scans, results, strict=True)])
