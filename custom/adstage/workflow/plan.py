"""From a cohort and the options to a recipe and its training settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from adstage.cohort.classes import is_stage, order_classes
from adstage.cohort.cohort import Cohort, find_scans, load_cohort
from adstage.cohort.tables import key
from adstage.errors import InputError, one_line, some
from adstage.features import layout as layouts
from adstage.features.augment import Augment
from adstage.features.scores import check_scores, choose_scores, usual_scores
from adstage.features.views import T1W, TextureMaps
from adstage.files import as_list
from adstage.model.known import Known
from adstage.model.recipe import INPUTS, Recipe
from adstage.model.store import Model, open_model
from adstage.networks import GSCANet, XFASNet
from adstage.notes import Notes, say
from adstage.preprocess.bold import BoldSettings
from adstage.preprocess.geometry import Grid
from adstage.preprocess.transforms import describe_steps
from adstage.workflow.finetuning import check_inherited, check_recipe
from adstage.workflow.preflight import one_of, require, whole_number

Built = TypeVar("Built")
MODELS = ("xfasnet", "gscanet")
MANY_PICTURES = 5000


@dataclass(frozen=True)
class Settings:
    """One entry of train.json's ``recipes``, with the user's overrides."""

    model: str
    kind: str
    grid: Grid | None
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    smoothing: float
    min_steps: int = 0
    tissue: bool = False
    linear: float = 0.0
    grading: float = 0.0
    layout: dict[str, Any] = field(default_factory=dict)
    augment: dict[str, Any] = field(default_factory=dict)
    network_options: dict[str, Any] = field(default_factory=dict)

    def epochs_of(self, steps: int) -> int:
        """A small cohort gets more epochs, so that it makes at least ``min_steps`` steps."""
        return max(self.epochs, min(math.ceil(self.min_steps / steps), 10 * self.epochs))

    def augmentation(self) -> Augment:
        return _built("augment", Augment, self.augment)

    def described(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "grid"}


def _built(option: str, build: Callable[..., Built], values: Mapping[str, Any]) -> Built:
    try:
        return build(**values)
    except TypeError as error:
        raise InputError(
            f"--{option} does not fit this recipe: {one_line(error).partition('() ')[2] or error}."
        ) from error


def training_cohort(data: object, visits: object, split: object, space: object) -> Cohort:
    require(data=data)
    return load_cohort(
        data,
        visits=one_of("visits", visits, ("baseline", "all")),
        split=one_of("split", split, ("person", "slice")),
        space=one_of("space", space, ("native", "mni")),
    )


def scans_to_read(data: object, space: object, model: Model | None = None) -> Cohort:
    any_kind = model is not None and model.recipe.image_kind != T1W
    cohort = find_scans(data, space=one_of("space", space, ("native", "mni")), any_kind=any_kind)
    check_scores(cohort, model.recipe.scores if model else ())
    return cohort


def parent_model(init_from: object, trust: object = None) -> Model | None:
    return None if init_from is None else open_model(init_from, trust)


def _check_fits_parent(settings: Settings, overrides: Mapping[str, Any], parent: Model) -> None:
    asked = {name: (overrides.get(name), getattr(parent.recipe, name)) for name in ("tissue", "linear")}
    for name, value in (overrides.get("network_options") or {}).items():
        asked[f"network_options::{name}"] = value, parent.arguments.get(name)
    layout = parent.recipe.layout
    if overrides.get("layout") and not (layout.shape and _choose_layout(settings).same_as(layout)):
        asked["layout"] = overrides["layout"], layout
    check_inherited(asked)


def choose_settings(
    recipes: Mapping[str, Mapping[str, Any]],
    cohort: Cohort,
    model: object,
    overrides: Mapping[str, Any],
    parent: Model | None,
) -> Settings:
    """The recipe for what the cohort holds: pictures, volumes of a part of the brain, or whole brains."""
    order_classes(scan.label for scan in cohort.scans)
    if parent is not None:
        layout, kind = parent.recipe.layout, parent.recipe.kind
        inherited, grid = MODELS[len(layout.view_shape) - 2], layout.grid if layout.affine else None
        check_inherited({"model": (model, inherited)})
        model = inherited
    elif 2 * sum(scan.is_picture for scan in cohort.scans) > len(cohort.scans):
        kind, grid = "pictures", None
    else:
        grid = layouts.usual_grid(cohort.scans)
        kind = "whole" if grid is None else "partial"
    model = one_of("model", MODELS[0] if model is None else model, MODELS)
    if model not in recipes[kind]:
        raise InputError("GSCANet reads volumes, and this cohort has 2D pictures. Use --model xfasnet.")
    values = dict(recipes[kind][model])
    if threshold := values.get("network_options", {}).get("threshold"):  # on few pictures, sparse units only memorise
        size = min(sum(len(scan.images) for scan in cohort.scans) / MANY_PICTURES, 1)
        values["network_options"] = values["network_options"] | {"threshold": round(size * threshold, 2)}
    for name, value in overrides.items():
        if value is not None:
            values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    for name in ("epochs", "batch_size"):
        whole_number(name, values[name])
    for name in ("learning_rate", "weight_decay"):
        if not isinstance(values[name], int | float) or not values[name] >= 0:
            raise InputError(f"--{name} is {values[name]!r}, but must be a number of 0 or more.")
    for name in ("linear", "grading"):
        if not isinstance(share := values.get(name, 0), int | float) or not 0 <= share <= 1:
            raise InputError(f"--{name} is {share!r}, but must be a share from 0 to 1.")
    settings = Settings(model, kind, grid, **values)
    settings.augmentation()
    if parent is not None:
        _check_fits_parent(settings, overrides, parent)
    return replace(settings, min_steps=0) if overrides.get("epochs") else settings


def _choose_inputs(cohort: Cohort, model: str, given: object, scores: object) -> list[str]:
    taken = INPUTS if model == "gscanet" else ("t1",)
    images = any(scan.images for scan in cohort.scans)
    held = {"t1": images, "texture": images, "fc": any(scan.bold or scan.timeseries for scan in cohort.scans)}
    names = as_list(given) or [name for name in taken if held.get(name)]
    for name in (names := names + ["scores"] * bool(as_list(scores))):
        if one_of("inputs", name, INPUTS) not in taken:
            raise InputError(f"X-FASNet reads only t1. Use --model gscanet for {name}.")
        if not held.get(name, True):
            raise InputError(
                f"--inputs names {name}, but the cohort has no {'bold or timeseries' if name == 'fc' else 'image'}."
            )
    if not names:
        raise InputError("The cohort has no input that this network reads.")
    return [name for name in INPUTS if name in names]


def _choose_layout(settings: Settings) -> layouts.Layout:
    builders: dict[str, Any] = {
        "pictures": layouts.picture_layout,
        "partial": partial(layouts.partial_layout, settings.grid),  # type: ignore[arg-type]
        "whole": layouts.whole_layout,
    }
    layout = _built("layout", builders[settings.kind], settings.layout)
    if len(layout.view_shape) - 2 != MODELS.index(settings.model):
        raise InputError("X-FASNet needs a layout::plane, and GSCANet takes none.")
    return layout


def _image_kind(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"--image-kind is {name!r}, but must be a name such as grey-matter.")
    return T1W if key(name) in (T1W, "t1", "t1_weighted") else name.strip()


def make_recipe(
    cohort: Cohort,
    settings: Settings,
    *,
    classes: object,
    inputs: object,
    scores: object,
    t1_steps: Sequence[Any],
    texture: dict[str, Any],
    bold: dict[str, Any],
    nodal: bool,
    min_side: int,
    split: str,
    parent: Model | None,
    notes: Notes,
    image_kind: object = None,
) -> Recipe:
    kind = None if image_kind is None else _image_kind(image_kind)
    processing: dict[str, Any] = {
        "t1_steps": describe_steps(t1_steps),
        "texture": _built("texture", TextureMaps, texture).options,
        "bold": asdict(_built("bold", BoldSettings, bold)),
        "nodal": bool(nodal),
        "min_side": whole_number("min_side", min_side, 0),
    }
    if parent is not None:
        check_recipe(parent.recipe, cohort, processing, classes=classes, inputs=inputs, scores=scores, image_kind=kind)
        return replace(parent.recipe, split=split, simulated=parent.recipe.simulated or cohort.simulated, known=Known())
    ordered = order_classes((scan.label for scan in cohort.scans), classes)
    if not as_list(classes) and not all(is_stage(name) or name[0].isdigit() for name in ordered):
        notes.add(f"The classes were taken in the order {', '.join(ordered)}; --classes sets it, healthy first.")
    chosen = _choose_inputs(cohort, settings.model, inputs, scores)
    tissue = bool(settings.tissue) and "t1" in chosen
    layout = _choose_layout(settings) if {"t1", "texture"} & set(chosen) else layouts.Layout()
    return Recipe(
        kind=settings.kind,
        classes=ordered,
        inputs=chosen,
        layout=layout if kind in (None, T1W) else replace(layout, flatten=0),  # a map has no coil's gain
        scores=choose_scores(cohort, scores) if "scores" in chosen else [],
        tissue=tissue,
        linear=settings.linear if tissue and not {"fc", "scores"} & set(chosen) else 0.0,
        split=split,
        simulated=cohort.simulated,
        image_kind=kind or T1W,
        **processing,
    )


def grading_of(settings: Settings, recipe: Recipe, cohort: Cohort, notes: Notes) -> float:
    """How far scores grade the training targets. They do not where they are inputs."""
    if not settings.grading or recipe.scores or not (names := usual_scores(cohort.scans)):
        return 0.0
    notes.add(
        f"Training targets are graded by {' and '.join(names)}, which is not an input; --grading 0 keeps them hard."
    )
    return settings.grading


def paper_network(settings: Settings, recipe: Recipe) -> partial:
    """The constructor of the network that ``--model`` names, sized for the recipe."""
    sizes = {"in_channels": recipe.network_channels, "num_classes": len(recipe.classes), **settings.network_options}
    if settings.model == "xfasnet":
        return partial(XFASNet, **sizes)
    return partial(GSCANet, numeric_features=len(recipe.numeric_names), **sizes)


def announce(
    settings: Settings, model: Model, epochs: int, device: object, bfloat16: bool, quiet: bool, **more: Any
) -> dict[str, Any]:
    """Print the recipe, and return the run's settings for its report and MLflow."""
    precision = "bfloat16" if bfloat16 else "float32"
    if not quiet:
        say(f"Recipe: {model.recipe}.")
        say(f"{model.name}, {epochs} epochs in batches of {settings.batch_size}, on {device} in {precision}.")
    used = {"recipe": str(model.recipe), "network": model.name, "network_options": model.arguments, "epochs": epochs}
    return settings.described() | used | {"device": str(device), "precision": precision, **more}


def evaluation_cohort(data: object, visits: object, space: object, model: Model) -> Cohort:
    """The cohort, read as the model's own was, with its labels spelled as the model's classes."""
    cohort, recipe = training_cohort(data, visits, model.recipe.split, space), model.recipe
    spelling = {name.lower(): name for name in recipe.classes}
    if unknown := sorted({scan.label for scan in cohort.scans if scan.label.lower() not in spelling}):
        raise InputError(
            f"The cohort has the class {some(unknown)}, but the model knows {some(recipe.classes, 9)}. "
            "Rename classes with adstage cohort --classes."
        )
    check_scores(cohort, recipe.scores)
    return replace(cohort, scans=[replace(scan, label=spelling[scan.label.lower()]) for scan in cohort.scans])
