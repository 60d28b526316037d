"""Opening a model of format 1, which did not record what it was trained on. Its folder is not changed."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from adstage.cohort.cohort import SEXES
from adstage.cohort.tables import read_table
from adstage.features.views import T1W, volume_views
from adstage.model.known import Known, range_of
from adstage.model.likeness import Likeness
from adstage.model.people import People
from adstage.model.recipe import Recipe
from adstage.preprocess.t1 import Aligned
from adstage.preprocess.template import template

SPREADS = 3  # the range of a few hundred normal values, in standard deviations from their mean


def _holds_t1w(recipe: Recipe, sketches: np.ndarray) -> bool:
    """Whether the mean training image is bright where the template is, inside the brain."""
    expected = volume_views(Aligned(template(), {}), recipe.layout, t1=True, texture=None)["sketch"][0]
    inside = expected > 0.4
    return inside.sum() < 10 or np.corrcoef(sketches.mean(0, dtype=float)[inside], expected[inside])[0, 1] > 0


def _sex_coding(folder: Path) -> str:
    """From a run's split.csv, or a study's first fold's."""
    for path in [*folder.glob("split.csv"), *folder.glob("folds/r0-f0/split.csv")]:
        spelled = read_table(path, ["subject"]).text("sex").str.lower()
        return "M or F" if 2 * spelled.isin(SEXES).sum() > spelled.ne("").sum() else "a number"
    return ""


def from_people(recipe: Recipe, people: People, folder: Path) -> Recipe:
    """The recipe of a run, with what its people.npz and split.csv tell."""
    columns = zip(people.columns.tolist(), people.numbers.T, strict=True)
    held = {name: values[np.isfinite(values)].tolist() for name, values in columns if name in ("age", *recipe.scores)}
    ranges = {name: range_of(name, values) for name, values in held.items() if values}
    known = Known(ranges, _sex_coding(folder) if "sex" in recipe.scores else "")
    if not len(people.sketches):
        return replace(recipe, known=known)
    kind = recipe.image_kind
    if kind == T1W and recipe.kind != "pictures" and not _holds_t1w(recipe, people.sketches):
        kind = "other"
    if recipe.kind == "pictures" or kind != T1W:
        known = replace(known, likeness=Likeness.of(people.sketches, len(set(people.subject))))
    return replace(recipe, known=known, image_kind=kind)


def from_scaling(recipe: Recipe, mean: torch.Tensor, spread: torch.Tensor) -> Recipe:
    """The recipe of an exported model, with the ranges of its scores estimated from how it standardises them."""
    ends = torch.stack([mean - SPREADS * spread, mean + SPREADS * spread], 1).double().round(decimals=2).tolist()
    ranges = dict(zip(recipe.numeric_names, ends, strict=True))
    return replace(recipe, known=Known({name: ranges[name] for name in recipe.scores}))
