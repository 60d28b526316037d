"""Fine-tuning keeps a model's network and inputs. An option that asks for others is refused, not ignored."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from adstage.cohort.cohort import Cohort
from adstage.cohort.tables import key
from adstage.errors import InputError, some
from adstage.features.scores import check_scores
from adstage.features.views import TextureMaps
from adstage.files import Names, as_list
from adstage.model.recipe import Recipe
from adstage.preprocess.bold import BoldSettings
from adstage.preprocess.transforms import default_steps

OPTION_OF = {"transforms": "train::deterministic_transforms"}


def check_inherited(options: Mapping[str, tuple[Any, Any]]) -> None:
    """For each option, what was asked for (None if nothing) and what the model has."""
    for name, (asked, inherited) in options.items():
        if asked is not None and asked != inherited:
            shown = some(as_list(inherited), 9) if isinstance(inherited, list) else inherited
            shown = "another value" if shown is None else shown or "none"
            raise InputError(
                f"--{name} differs from the model in --init_from, which has {shown}. "
                f"Fine-tuning keeps the network and its inputs: drop --{name}, or --init_from."
            )


def check_recipe(
    recipe: Recipe,
    cohort: Cohort,
    processing: Mapping[str, Any],
    *,
    classes: Names,
    inputs: Names,
    scores: Names,
    image_kind: str | None,
) -> None:
    """``processing`` holds the options that always have a value. One that is at its default was not asked for."""
    if unknown := sorted({scan.label for scan in cohort.scans} - set(recipe.classes)):
        raise InputError(f"The cohort has the class {some(unknown)}, which the model to fine-tune does not know.")
    defaults = {"t1_steps": default_steps(), "transforms": [], "texture": TextureMaps().options}
    usual = defaults | {"bold": asdict(BoldSettings()), "nodal": False, "min_side": 0}
    named = set(as_list(inputs))
    if named and as_list(scores):
        named.add("scores")
    check_inherited(
        {
            "inputs": (sorted(named) or None, sorted(recipe.inputs)),
            "scores": (sorted(map(key, as_list(scores))) or None, sorted(recipe.scores)),
            "classes": ([name.lower() for name in as_list(classes)] or None, [name.lower() for name in recipe.classes]),
            "image-kind": (image_kind, recipe.image_kind),
            **{
                OPTION_OF.get(name, name): (value, getattr(recipe, name))
                for name, value in processing.items()
                if value != usual[name]
            },
        }
    )
    check_scores(cohort, recipe.scores)
