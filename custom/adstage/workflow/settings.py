"""The training settings that suit a cohort, with the user's changes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from adstage.cohort.classes import order_classes
from adstage.cohort.cohort import Cohort
from adstage.errors import InputError
from adstage.features.layout import usual_grid
from adstage.files import Names, PathLike, as_path
from adstage.model.store import Model, open_model
from adstage.preprocess.cache import content_hash
from adstage.preprocess.geometry import Grid
from adstage.workflow.finetuning import check_inherited
from adstage.workflow.options import Defaults

VIEW_DIMENSIONS = {"xfasnet": 2, "gscanet": 3}


@dataclass(frozen=True, kw_only=True)
class Settings(Defaults):
    """One entry of train.json's ``recipes``, with the changes that were ``asked`` for.

    Args:
        kind: pictures, partial or whole.
        grid: of the cohort's partial volumes.
        parent: the model that is being fine-tuned.
        pretrained: a file of weights for the network alone.
    """

    model: str
    kind: str
    grid: Grid | None
    parent: Model | None
    pretrained: Path | None
    asked: tuple[str, ...]

    @property
    def starting_weights(self) -> str:
        """A hash of the weights that the training starts from; empty for random ones."""
        if self.parent is not None and self.parent.folder is not None:
            return content_hash([self.parent.folder / "models" / "model.pt"])
        return content_hash([self.pretrained]) if self.pretrained else ""

    def epochs_of(self, steps: int) -> int:
        """A small cohort gets more epochs, so that it makes at least ``min_steps`` steps."""
        return max(self.epochs, min(math.ceil(self.min_steps / max(steps, 1)), 10 * self.epochs))

    @staticmethod
    def drops_last(samples: int, batch_size: int) -> bool:
        """A last batch of under half the size would give batch norm poor statistics."""
        return samples > batch_size and samples % batch_size < batch_size / 2

    def described(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "kind", *(field.name for field in fields(Defaults)))}


def _starting_point(init_from: PathLike | None, trust: Names) -> tuple[Model | None, Path | None]:
    """A model or else a file of weights. A run's own model.pt stands for the run, which knows its people."""
    if init_from is None:
        return None, None
    path = as_path(init_from)
    if not path.exists():
        raise InputError(f"--init_from {path} does not exist.")
    if path.parts[-2:] == ("models", "model.pt") and path.with_name("recipe.json").is_file():
        path = path.parents[1]
    return (None, path) if path.is_file() else (open_model(path, trust), None)


def choose_settings(
    *,
    recipes: Mapping[str, Mapping[str, Any]],
    cohort: Cohort,
    model: str | None,
    init_from: PathLike | None,
    trust: Names,
    overrides: Mapping[str, Any],
    slab: Mapping[str, Any] | None = None,
) -> Settings:
    """The entry for what the cohort holds: pictures, volumes of a part of the brain, or whole brains.

    With a ``slab``, that grid of template space is read from any volumes.
    """
    order_classes(scan.label for scan in cohort.scans)
    parent, pretrained = _starting_point(init_from, trust)
    if parent is not None:
        recipe = parent.recipe
        inherited = "xfasnet" if len(recipe.layout.view_shape) == VIEW_DIMENSIONS["xfasnet"] else "gscanet"
        kept = {name: (overrides[name], getattr(recipe, name)) for name in ("tissue", "linear")}
        check_inherited({"model": (model, inherited), **kept})
        model, kind, grid = inherited, recipe.kind, recipe.layout.grid if recipe.layout.affine else None
    elif 2 * sum(scan.is_picture for scan in cohort.scans) > len(cohort.scans):
        if slab:
            raise InputError("This recipe reads a slab of each volume, and the cohort has 2D pictures.")
        kind, grid = "pictures", None
    else:
        grid = Grid(np.array(slab["affine"], float), tuple(slab["shape"])) if slab else usual_grid(cohort.scans)
        kind = "whole" if grid is None else "partial"
    model = model or "xfasnet"
    if model not in recipes[kind]:
        raise InputError("GSCANet reads volumes, and this cohort has 2D pictures. Use --model xfasnet.")
    values = dict(recipes[kind][model])
    asked = {name: value for name, value in overrides.items() if value not in (None, {})}
    if "slice_range" in asked.get("layout", {}) and model == "xfasnet":
        values["layout"] = values["layout"] | {"plane": "coronal"}  # a range is of that plane, unless it names another
    for name, value in asked.items():
        values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    return Settings(
        model=model, kind=kind, grid=grid, parent=parent, pretrained=pretrained, asked=tuple(asked), **values
    )
