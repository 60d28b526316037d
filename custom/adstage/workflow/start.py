"""A model and its classifier as they stand before the first step of training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from monai.networks.utils import eval_mode
from torch import nn

from adstage.blueprint import Blueprint
from adstage.data.views import Views
from adstage.errors import InputError, one_line, some
from adstage.fitting.fusion import start_numeric_weights
from adstage.model.recipe import Recipe
from adstage.model.store import Model
from adstage.model.trust import without_downloads
from adstage.model.weights import load_pretrained, take_from_classifier
from adstage.networks import GSCANet, XFASNet
from adstage.networks.classifier import Classifier
from adstage.networks.precision import on_device
from adstage.notes import Notes
from adstage.workflow.config import RunningConfig
from adstage.workflow.finetuning import check_inherited
from adstage.workflow.settings import Settings

UNKNOWN_PEOPLE = "The starting weights carry no list of people, so overlap with the test people was not checked."


def _default_blueprint(settings: Settings, recipe: Recipe, options: Mapping[str, Any]) -> Blueprint:
    if settings.parent is not None:
        inherited = settings.parent.network
        check_inherited({f"network_options::{k}": (value, inherited.arguments.get(k)) for k, value in options.items()})
        return inherited
    sizes = {"in_channels": recipe.network_channels, "num_classes": len(recipe.classes)}
    if settings.model == "gscanet":
        sizes["numeric_features"] = 0 if recipe.is_stacked else len(recipe.numeric_names)
    network = GSCANet if settings.model == "gscanet" else XFASNet
    return Blueprint.of(network, {**sizes, **settings.network_options, **options})


def default_network(settings: Settings, recipe: Recipe, options: Mapping[str, Any]) -> nn.Module:
    """The paper's network that ``--model`` names, sized for the recipe; or that of the model being fine-tuned."""
    return _default_blueprint(settings, recipe, options).build()


def default_augment(settings: Settings, model: Model) -> dict[str, Any]:
    """The recipe's strengths. Views are cropped only where the model is known to be blind to their size."""
    pools_globally = model.network.name == "GSCANet" and model.network.arguments.get("pooled") == [1, 1, 1]
    may_crop = pools_globally and not model.recipe.linear
    return {name: strength for name, strength in settings.augment.items() if name != "crop" or may_crop}


def _built(network: Any) -> nn.Module:
    """A config may give the constructor with its arguments (``"_mode_": "callable"``) in place of the network."""
    return network if isinstance(network, nn.Module) else network()


def _misfit(model: Model, network: nn.Module) -> str:
    """Why the network cannot classify the recipe's views; empty if it can."""
    recipe = model.recipe
    with eval_mode(classifier := model.build(network)):
        device = next(network.parameters(), torch.empty(0)).device
        try:
            logits = classifier.to(device)(torch.zeros(2, *recipe.input_shape, device=device))
        except (RuntimeError, ValueError, TypeError, AssertionError, IndexError) as error:
            return one_line(error)[:200]
    return "" if logits.shape == (2, len(recipe.classes)) else f"it gives the shape {list(logits.shape[1:])}"


def _check_rebuilds(blueprint: Blueprint, network: nn.Module) -> None:
    """An expression may have changed the network since it was declared, and its weights could then never be opened."""
    with torch.random.fork_rng([]):
        rebuilt = without_downloads(blueprint).build()
    declared, given = ({name: values.shape for name, values in own.state_dict().items()} for own in (rebuilt, network))
    if changed := sorted({name for name, _ in declared.items() ^ given.items()}):
        raise InputError(
            f"The network was changed after network_def built it ({some(changed, 3)}), so a model cannot store it. "
            "Make the change in a function of your own, and declare that."
        )


def _fitted_to(model: Model, network: nn.Module, settings: Settings, notes: Notes) -> Model:
    """The model, without the recipe's tissue channels if the declared network has no inputs for them."""
    if not (reason := _misfit(model, network)):
        return model
    recipe = model.recipe
    plain = replace(model, recipe=replace(recipe, tissue=False, linear=0.0))
    if recipe.tissue and not {"tissue", "linear"} & set(settings.asked) and not _misfit(plain, network):
        notes.add("The declared network has no inputs for the tissue channels, so they and the linear model are off.")
        return plain
    size = " x ".join(map(str, recipe.network_shape))
    raise InputError(
        f"{model.network.name} must turn {recipe.network_channels} channels of {size} into {len(recipe.classes)} "
        f"logits, but cannot: {reason}. Size it from @recipe, as configs/resnet.json does; min_side pads small views."
    )


def describe_model(*, config: RunningConfig, network: Any, recipe: Recipe, settings: Settings, notes: Notes) -> Model:
    """The model that a config declares, once its network is seen to fit the recipe."""
    if settings.pretrained is not None or "CheckpointLoader" in str(config.changed_parts):
        notes.add(UNKNOWN_PEOPLE)
    constructor, arguments = config.declaration(network) or (None, {})
    is_default = constructor is default_network
    blueprint = _default_blueprint(**arguments) if is_default else config.blueprint(network, "network_def")
    if (parent := settings.parent) is not None:
        if without_downloads(blueprint) != parent.network:
            raise InputError(
                f"The overlay declares another network than the {parent.name} of --init_from. Drop one of them."
            )
        return replace(parent, recipe=recipe, performance={}, folder=None)
    if is_default:
        return Model(recipe, blueprint)
    network = _built(network)
    model = _fitted_to(Model(recipe, blueprint), network, settings, notes)
    _check_rebuilds(blueprint, network)
    return model


def start_classifier(
    *, network: Any, model: Model, settings: Settings, trained: Views, device: torch.device | str, notes: Notes
) -> Classifier:
    """The classifier around ``network``, on its device, with any starting weights and its numeric inputs fitted."""
    network = _built(network)
    classifier = model.build(network)
    if settings.pretrained is not None and (fresh := load_pretrained(network, settings.pretrained)):
        notes.add(f"The starting weights have nothing that fits {some(fresh)}, which start afresh.")
    if settings.parent is not None:
        settings.parent.load(classifier)
    elif model.recipe.numeric_names:
        start_numeric_weights(classifier.each_member()[0], trained)
    network.register_load_state_dict_pre_hook(take_from_classifier)
    on_device(classifier, device)
    return classifier
