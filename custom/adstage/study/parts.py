"""A study is many runs of train.json on one enrolment. This plans it once, runs the parts, and reads them back."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from adstage.cohort.cohort import Cohort
from adstage.cohort.scans import Scan
from adstage.cohort.tables import read_table
from adstage.data.prepared import Prepared
from adstage.files import digest, read_json
from adstage.machine import parallel_map
from adstage.model.store import Model, open_own_model
from adstage.model.vetting import with_usable_numbers
from adstage.notes import Notes, say
from adstage.report.page import Picture
from adstage.stats.figures import Scored
from adstage.stats.scores import score
from adstage.workflow.config import TUNABLES, RunningConfig
from adstage.workflow.enrolment import Enrolment
from adstage.workflow.output import OutputFolder
from adstage.workflow.runner import Overlays, configured, overlay_paths, run
from adstage.workflow.settings import Settings

NO_EFFECT = ("data", "scheduler", "threads", "cache_dir", "atlas", "trust")


@dataclass(frozen=True)
class Plan:
    """What train.json makes of the options, with every scan prepared and cached."""

    options: dict[str, Any]
    overlays: list[Path]
    config: RunningConfig
    cohort: Cohort
    settings: Settings
    model: Model
    enrolled: Enrolment
    notes: Notes
    seed: int

    @classmethod
    def of(cls, options: Mapping[str, Any], overlays: Overlays) -> Plan:
        with configured("train", options, overlays) as workflow:
            # A network that cannot be built is refused before the scans are prepared.
            ids = ("config", "cohort", "settings", "model_def", "enrolled", "notes", "seed")
            plan = cls(dict(options), overlay_paths(overlays), *map(workflow.parser.get_parsed_content, ids))
        if not plan.notes.quiet:
            say(f"Recipe: {plan.model.recipe}.")
        return plan

    @property
    def parameters(self) -> dict[str, Any]:
        asked = self.config.shareable()
        chosen = {
            name: asked[name]
            for name in (*TUNABLES, "augment", "network_options")
            if asked[name] != self.config.base[name]
        }
        named = {"recipe": str(self.model.recipe), "network": self.model.name, "seed": self.seed}
        return self.settings.described() | chosen | named | {"data_hash": self.enrolled.data_hash}

    def identity(self, *design: object) -> str:
        changes = {name: value for name, value in self.config.changes.items() if name not in NO_EFFECT}
        return digest(
            self.parameters, self.model.recipe, self.model.network, self.settings.starting_weights, changes, design
        )

    def part(
        self, folder: Path, scans: Sequence[Scan], parent_run: str, overlays: Sequence[Path] = (), **options: Any
    ) -> Part:
        """One training on these scans, which carry their split. It uses the option's or else this process's thread
        count wherever it runs, since sums in another order would give slightly different weights."""
        threads = self.config.parser.get_parsed_content("threads") or torch.get_num_threads()
        shared = {"threads": threads, "cohort": replace(self.cohort, scans=list(scans), set_aside=[])}
        shared |= {"out": folder, "parent_run": parent_run, "scheduler": None, "report": False, "quiet": True}
        shared["data"] = folder / "split.csv"  # for its saved config
        return Part(folder, self.options | shared | options, (*self.overlays, *overlays))


@dataclass(frozen=True)
class Part:
    folder: Path
    options: dict[str, Any]
    overlays: Sequence[Path]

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
        return open_own_model(self.folder)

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


def held_out(
    parts: Sequence[Sequence[Part]], folds: np.ndarray, items: Sequence[Prepared], names: np.ndarray, *, with_age: bool
) -> np.ndarray:
    """Probabilities (repeats, scans, classes), each from the part of the scan's own fold.

    Args:
        parts: for each repeat, one for each of the ``folds``.
        names: each scan's fold, as (repeats, scans).
    """
    found = np.full((*names.shape, len(parts[0][0].model().recipe.classes)), np.nan)
    for repeat, own in enumerate(parts):
        for fold, part in zip(folds, own, strict=True):
            model, held = part.model(), names[repeat] == fold
            recipe = model.recipe
            chosen = [with_usable_numbers(item, recipe) for item in compress(items, held)]
            views = recipe.views(chosen).through(recipe.transform) if with_age else recipe.views_without_age(chosen)
            found[repeat, held] = score(model.load(), views).probabilities
    return found


def scored(
    scans: Sequence[Scan], classes: list[str], scores: np.ndarray, predicted: np.ndarray | None = None
) -> Scored:
    labels = np.array([classes.index(scan.label) for scan in scans])
    return Scored(
        np.array([s.subject for s in scans]), labels, scores, scores.argmax(2) if predicted is None else predicted
    )
