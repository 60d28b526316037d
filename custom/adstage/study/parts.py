"""A study is many runs of train.json on one enrolment. This plans it once, runs the parts, and reads them back."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from adstage.cohort.cohort import Cohort
from adstage.cohort.scans import Scan
from adstage.cohort.tables import read_table
from adstage.files import digest, read_json
from adstage.handlers.statistics import Scored
from adstage.machine import parallel_map
from adstage.model.store import Model, open_model
from adstage.notes import Notes, say
from adstage.report.page import Picture
from adstage.workflow.enrolment import Enrolment
from adstage.workflow.output import OutputFolder
from adstage.workflow.plan import Settings
from adstage.workflow.runner import configured, overlay_path, run

NO_EFFECT = ("data", "scheduler", "threads", "cache_dir", "atlas", "trust")


@dataclass(frozen=True)
class Plan:
    """What train.json makes of the options, with every scan prepared and cached."""

    options: dict[str, Any]
    overlays: Sequence[object]
    cohort: Cohort
    settings: Settings
    model: Model
    enrolled: Enrolment
    notes: Notes
    seed: int

    @classmethod
    def of(cls, options: Mapping[str, Any], overlays: Sequence[object]) -> "Plan":
        with configured("train", options, overlays) as workflow:
            get = workflow.parser.get_parsed_content
            get("network_def")  # a network that cannot be built is refused before the scans are prepared
            get("grading_share")  # for its note
            parts = ("cohort", "settings", "model_def", "enrolled", "notes", "seed")
            plan = cls(dict(options), overlays, *map(get, parts))
        say(f"Recipe: {plan.model.recipe}.")
        return plan

    @property
    def parameters(self) -> dict[str, Any]:
        named = {"recipe": str(self.model.recipe), "network": self.model.name, "seed": self.seed}
        return self.settings.described() | named | {"data_hash": self.enrolled.data_hash}

    def identity(self, *design: object) -> str:
        chosen = {name: value for name, value in self.options.items() if name not in NO_EFFECT and value is not None}
        overlays = [overlay_path(name).read_text("utf-8") for name in self.overlays]
        return digest(self.parameters, self.model.recipe, self.model.arguments, overlays, chosen, design)

    def part(
        self, folder: Path, scans: Sequence[Scan], parent_run: str, overlays: Sequence[object] = (), **options: Any
    ) -> "Part":
        """One training on these scans, which carry their split. It uses this process's thread count wherever it runs,
        since sums in another order would give slightly different weights."""
        shared = {"threads": torch.get_num_threads(), "cohort": replace(self.cohort, scans=list(scans), set_aside=[])}
        shared |= {"out": folder, "parent_run": parent_run, "scheduler": None, "report": False, "quiet": True}
        return Part(folder, self.options | shared | options, (*self.overlays, *overlays))


@dataclass(frozen=True)
class Part:
    folder: Path
    options: dict[str, Any]
    overlays: Sequence[object]

    def train(self) -> None:
        if not OutputFolder(self.folder, "train").finished:
            run("train", overlays=self.overlays, **self.options)

    def probabilities(self, classes: Sequence[str]) -> dict[str, np.ndarray]:
        """The test scans' probabilities, by name."""
        table = read_table(self.folder / "predictions.csv", ["scan"])
        first = list(table.cells).index("prediction") + 1
        values = table.cells.iloc[:, first : first + len(classes)].to_numpy(float)
        return dict(zip(table.cells["scan"], values, strict=True))

    def model(self) -> Model:
        """Its network is the one that this study's own options declared."""
        return open_model(self.folder, trust=read_json(self.folder / "models" / "recipe.json")["target"])

    def exclusions(self) -> dict[str, str]:
        """Why each scan that the part left out was left out, by name."""
        if not (path := self.folder / "exclusions.csv").is_file():
            return {}
        cells = read_table(path, ["scan"]).cells
        return dict(zip(cells["scan"], cells["reason"], strict=True))

    def history(self) -> list[dict[str, float]]:
        return pd.read_csv(self.folder / "history.csv").to_dict("records")

    def examples(self) -> list[Picture]:
        stored = read_json(self.folder / "gradcam" / "examples.json")
        return [Picture(base64.b64decode(content), "jpeg", caption) for caption, content in stored.items()]


def train_all(parts: Sequence[Part], scheduler: str | None, label: str) -> None:
    """Train the parts that are not finished: one after another, or on a Dask cluster."""
    left = [part for part in parts if not OutputFolder(part.folder, "train").finished]
    if len(left) < len(parts):
        say(f"Resuming: {len(parts) - len(left)} of {len(parts)} {label.lower()} are finished.")
    if scheduler and left:
        parallel_map(Part.train, left, label=label, scheduler=scheduler)
    else:
        for part in tqdm(left, desc=label, leave=False):
            part.train()


def scored(
    scans: Sequence[Scan], classes: list[str], scores: np.ndarray, predicted: np.ndarray | None = None
) -> Scored:
    labels = np.array([classes.index(scan.label) for scan in scans])
    return Scored(
        np.array([s.subject for s in scans]), labels, scores, scores.argmax(2) if predicted is None else predicted
    )
