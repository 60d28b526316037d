"""From a cohort and the options to a recipe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from monai.transforms.traits import RandomizableTrait

from adstage.anatomy.hemispheres import STRUCTURES
from adstage.anatomy.reference import MIN_PEOPLE
from adstage.cohort.classes import check_healthy_first, is_stage, order_classes
from adstage.cohort.cohort import Cohort
from adstage.cohort.tables import key
from adstage.errors import InputError, one_line, some
from adstage.features import layout as layouts
from adstage.features.scores import choose_scores, usual_scores
from adstage.features.views import T1W, TextureMaps
from adstage.features.volumes import volumes_in
from adstage.files import Names, as_list
from adstage.model.known import Known
from adstage.model.recipe import INPUTS, Recipe
from adstage.notes import Notes
from adstage.preprocess.bold import BoldSettings
from adstage.workflow.config import RunningConfig
from adstage.workflow.finetuning import check_inherited, check_recipe
from adstage.workflow.pipelines import flattened
from adstage.workflow.settings import VIEW_DIMENSIONS, Settings


def _choose_inputs(cohort: Cohort, model: str, given: Names, scores: Names, is_stacked: bool) -> list[str]:
    taken = INPUTS if model == "gscanet" else ("t1", "volumes", "scores") if is_stacked else ("t1", "volumes")
    images = any(scan.images for scan in cohort.scans)
    held = {"t1": images, "texture": images, "fc": any(scan.bold or scan.timeseries for scan in cohort.scans)}
    names = as_list(given) or [name for name in taken if held.get(name)]
    held["volumes"] = images
    if as_list(scores):
        names.append("scores")
    for name in names:
        if name not in INPUTS:
            raise InputError(f"--inputs is {name!r}; choose {' or '.join(INPUTS)}.")
        if name not in taken:
            raise InputError(f"X-FASNet reads only t1 and volumes. Use --model gscanet for {name}.")
        if not held.get(name, True):
            raise InputError(
                f"--inputs names {name}, but the cohort has no {'bold or timeseries' if name == 'fc' else 'image'}."
            )
    if not names:
        raise InputError("The cohort has no input that this network reads.")
    return [name for name in INPUTS if name in names]


def _choose_layout(settings: Settings) -> layouts.Layout:
    builders: dict[str, Callable[..., layouts.Layout]] = {
        "pictures": layouts.picture_layout,
        "partial": partial(layouts.partial_layout, settings.grid),  # type: ignore[arg-type]
        "whole": layouts.whole_layout,
    }
    try:
        layout = builders[settings.kind](**settings.layout)
    except TypeError as error:
        cause = one_line(error).partition("() ")[2] or error
        raise InputError(f"--layout does not fit this recipe: {cause}.") from error
    if len(layout.view_shape) != VIEW_DIMENSIONS[settings.model]:
        raise InputError("X-FASNet needs a layout::plane, and GSCANet takes none.")
    return layout


def _image_kind(name: str) -> str:
    return T1W if key(name) in (T1W, "t1", "t1_weighted") else name.strip()


def _deterministic(transforms: Sequence[Any], where: str) -> list[Any]:
    found = flattened(transforms)
    if random := [type(transform).__name__ for transform in found if isinstance(transform, RandomizableTrait)]:
        raise InputError(
            f"{where} holds {random[0]}, which is random, so a scan would get another answer each time. "
            "Put it in train::random_transforms."
        )
    return found


def _graded(recipe: Recipe, settings: Settings, teacher: Names, cohort: Cohort, notes: Notes) -> Recipe:
    """The recipe with how far its targets are graded, and by what. They are not where the network reads scores."""
    columns = choose_scores(cohort, teacher, "--teacher") if as_list(teacher) else []
    names = list(dict.fromkeys([*usual_scores(cohort.scans), *columns]))
    grading = settings.grading if names and (recipe.is_stacked or not recipe.scores) else 0.0
    if columns and not grading:
        raise InputError("--teacher grades the training targets, so it needs --grading above 0, and no --scores.")
    if grading:
        role = f"the model reads {' and '.join(recipe.scores)}" if recipe.scores else "the model reads no score"
        notes.add(f"Training targets are graded by {' and '.join(names)}, and {role}; --grading 0 keeps them hard.")
    return replace(recipe, grading=grading, teacher=columns)


def _stacked(recipe: Recipe, structures: Names, age_curve: bool, cohort: Cohort, notes: Notes) -> Recipe:
    """The recipe with the structures and the age curve that join its network after training."""
    names = [key(name) for name in as_list(structures)]
    if (names or age_curve) and not recipe.channel_names:
        raise InputError("--structures and --age_curve build on a network's image, so --inputs needs t1 or texture.")
    if names and not (recipe.reads_t1w_volumes and recipe.kind == "partial"):
        raise InputError("--structures are measured in a slab of T1w volumes. Add --overlay shipped, or a --slab.")
    if names and (unseen := set(names) - (shown := set(STRUCTURES) & set(volumes_in(recipe.measured_region)))):
        raise InputError(f"--structures names {some(sorted(unseen))}, but the slab shows {some(sorted(shown), 9)}.")
    aged = {scan.subject: scan.label == recipe.classes[0] for scan in cohort.scans if "age" in scan.numbers}
    healthy, patients = sum(aged.values()), len(aged) - sum(aged.values())
    if age_curve and min(healthy, patients) < MIN_PEOPLE:
        notes.add(
            f"Age is not an input: its curve needs the ages of {MIN_PEOPLE} healthy people and as many patients, "
            f"and has {healthy} and {patients}."
        )
        age_curve = False
    scores = [name for name in recipe.scores if not (age_curve and name in ("age", "sex"))]
    inputs = [name for name in recipe.inputs if scores or name != "scores"]
    return replace(recipe, structures=list(dict.fromkeys(names)), age_curve=age_curve, scores=scores, inputs=inputs)


def _meanings(given: Any, classes: Sequence[str]) -> dict[str, str]:
    try:
        meanings = {str(name): str(text).strip().removesuffix(".") for name, text in dict(given).items()}
    except TypeError, ValueError:
        raise InputError(
            """--meanings must give a text for each class, as in '{"AD": "a CDR of 1 or more"}'."""
        ) from None
    if unknown := sorted(meanings.keys() - set(classes)):
        raise InputError(f"--meanings names {some(unknown)}, but the classes are {some(list(classes), 9)}.")
    return meanings


def _for_reports(recipe: Recipe, reference: str, meanings: Any) -> Recipe:
    """The recipe with what it measures, and with what its reports take for healthy and for each class."""
    own_reference = reference == "controls"
    if not recipe.reads_t1w_volumes and (own_reference or "volumes" in recipe.inputs):
        option = "--reference controls" if own_reference else "--inputs volumes"
        raise InputError(f"{option} needs a model that reads T1w volumes; pictures and maps cannot be measured.")
    volumes = recipe.volumes or (volumes_in(recipe.measured_region) if recipe.reads_t1w_volumes else [])
    explained = recipe.meanings | _meanings(meanings, recipe.classes)
    return replace(recipe, volumes=volumes, own_reference=own_reference, meanings=explained)


def make_recipe(
    *,
    config: RunningConfig,
    cohort: Cohort,
    settings: Settings,
    classes: Names,
    inputs: Names,
    scores: Names,
    image_kind: str | None,
    t1_steps: Sequence[Any],
    transforms: Sequence[Any],
    texture: Mapping[str, Any],
    bold: Mapping[str, Any],
    nodal: bool,
    min_side: int,
    split: str,
    reference: str,
    meanings: Any,
    notes: Notes,
    teacher: Names = None,
    young_below: float | None = None,
    structures: Names = None,
    age_curve: bool | None = None,
) -> Recipe:
    """The recipe that these options ask for, or that of the model being fine-tuned if they agree with it."""
    kind = None if image_kind is None else _image_kind(image_kind)
    declared = {"t1_steps": t1_steps, "train::deterministic_transforms": transforms}
    steps, of_views = (config.blueprints(_deterministic(parts, name), name) for name, parts in declared.items())
    processing: dict[str, Any] = {
        "t1_steps": steps,
        "transforms": of_views,
        "texture": TextureMaps(**texture).options,
        "bold": asdict(BoldSettings(**bold)),
        "nodal": bool(nodal),
        "min_side": min_side,
    }
    if settings.parent is not None:
        recipe = settings.parent.recipe
        check_recipe(recipe, cohort, processing, classes=classes, inputs=inputs, scores=scores, image_kind=kind)
        if "layout" in settings.asked and not (recipe.layout.shape and _choose_layout(settings).same_as(recipe.layout)):
            check_inherited({"layout": (settings.layout, recipe.layout)})
        if age_curve and not recipe.age_curve:
            notes.add("Age is not an input, since the model in --init_from has no age curve.")
            age_curve = None
        check_inherited(
            {"structures": (as_list(structures) or None, recipe.structures), "age_curve": (age_curve, recipe.age_curve)}
        )
        below = recipe.young_below if young_below is None else float(young_below)
        simulated = recipe.simulated or cohort.simulated
        recipe = replace(recipe, split=split, simulated=simulated, young_below=below, known=Known())
        return _for_reports(_graded(recipe, settings, teacher, cohort, notes), reference, meanings)
    ordered = order_classes((scan.label for scan in cohort.scans), classes)
    if age_curve or young_below:
        check_healthy_first(ordered, is_stated=bool(as_list(classes)))
    if not as_list(classes) and not all(is_stage(name) or name[0].isdigit() for name in ordered):
        notes.add(f"The classes were taken in the order {', '.join(ordered)}; --classes sets it, healthy first.")
    chosen = _choose_inputs(cohort, settings.model, inputs, scores, bool(as_list(structures) or age_curve))
    columns = choose_scores(cohort, scores) if "scores" in chosen else []
    if "volumes" in chosen and not {"t1", "texture"} & set(chosen):
        notes.add("No image is an input, so of the network only its last linear layer is left.")
    tissue = bool(settings.tissue) and "t1" in chosen
    layout = _choose_layout(settings) if {"t1", "texture", "volumes"} & set(chosen) else layouts.Layout()
    recipe = Recipe(
        kind=settings.kind,
        classes=ordered,
        inputs=chosen,
        layout=layout if kind in (None, T1W) else replace(layout, flatten=0),  # a map has no coil's gain
        scores=columns,
        tissue=tissue,
        young_below=float(young_below or 0),
        split=split,
        simulated=cohort.simulated,
        image_kind=kind or T1W,
        **processing,
    )
    recipe = _stacked(recipe, structures, bool(age_curve), cohort, notes)
    if tissue and (recipe.is_stacked or not recipe.numeric_names):
        recipe = replace(recipe, linear=settings.linear)
    return _for_reports(_graded(recipe, settings, teacher, cohort, notes), reference, meanings)
