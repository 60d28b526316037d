"""A model on disk: models/recipe.json and models/model.pt, in a run folder or a bundle."""

import io
import json
import pickle
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from pydoc import locate
from typing import Any

import torch

from adstage import __version__
from adstage.errors import InputError, one_line
from adstage.features.layout import Layout
from adstage.files import as_path, read_json, resource, write_bytes, write_json
from adstage.model.recipe import Recipe
from adstage.networks.classifier import Classifier
from adstage.networks.precision import on_device
from adstage.networks.xfasnet import fold_repvgg

FORMAT = 1


@dataclass(frozen=True)
class Model:
    """A recipe and a network's constructor. ``performance`` holds the headline figures that reports quote."""

    recipe: Recipe
    target: str
    arguments: dict[str, Any]
    members: int = 1
    performance: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None

    @property
    def name(self) -> str:
        name = self.arguments.get("model_name") or self.target.rpartition(".")[2].replace("XFASNet", "X-FASNet")
        return (
            name
            + " with a linear model" * bool(self.recipe.linear)
            + f" (ensemble of {self.members})" * (self.members > 1)
        )

    @property
    def classifier_arguments(self) -> dict[str, Any]:
        recipe = self.recipe
        sizes: dict[str, Any] = {"num_classes": len(recipe.classes), "numeric_features": len(recipe.numeric_names)}
        sizes |= {"linear": recipe.network_shape} if recipe.linear else {}
        return sizes | {"members": self.members, "tissue": recipe.tissue, "min_side": recipe.min_side}

    def build(self) -> Classifier:
        """The classifier, untrained."""
        constructor = locate(self.target)
        if not callable(constructor):
            raise InputError(f"This model needs {self.target}, which is not installed.")
        try:
            return Classifier(partial(constructor, **self.arguments), **self.classifier_arguments)
        except (TypeError, ValueError) as error:
            raise InputError(f"The network cannot be built: {one_line(error)}") from error

    def load(self, into: Classifier | None = None) -> Classifier:
        """The classifier with its stored weights, all of which must fit."""
        assert self.folder is not None
        path = self.folder / "models" / "model.pt"
        network = self.build() if into is None else into
        try:
            weights = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
            raise InputError(f"{path} is damaged or holds more than weights.") from error
        try:
            network.load_state_dict(weights, strict=True)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The weights in {path} have another shape than the {self.name} of its recipe.") from error
        return network.eval()

    def save(self, folder: Path, network: Classifier) -> "Model":
        stream = io.BytesIO()
        torch.save({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, stream)
        write_bytes(folder / "models" / "model.pt", stream.getvalue())
        content = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(folder / "models" / "recipe.json", {"format": FORMAT, "adstage": __version__, **content})
        return replace(self, folder=folder)


def describe_model(recipe: Recipe, network: Any, parent: Model | None = None) -> Model:
    """The model that a config declares. ``network`` is a constructor with its arguments (``"_mode_": "callable"``)."""
    if parent is not None:
        return replace(parent, recipe=recipe, performance={}, folder=None)
    if isinstance(network, torch.nn.Module):
        raise InputError('network must be declared with "_mode_": "callable", so that the model can store it.')
    network = partial(network)
    try:
        arguments = json.loads(json.dumps(network.keywords))
    except TypeError as error:
        raise InputError(f"A model can store only plain arguments for its network: {error}.") from error
    return Model(recipe, f"{network.func.__module__}.{network.func.__name__}", arguments)


def open_model(run_dir: object = None) -> Model:
    """The model of a run, a cross-validation or an exported bundle; with none named, the shipped one."""
    folder = resource("bundle") if run_dir is None else as_path(run_dir)
    path = folder / "models" / "recipe.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a finished run: it has no models/recipe.json.")
    try:
        content = read_json(path)
        if content["format"] > FORMAT:
            raise InputError(f"{folder} comes from adstage {content['adstage']}, which is newer. Upgrade adstage.")
        recipe = Recipe(**content["recipe"] | {"layout": Layout(**content["recipe"]["layout"])})
        return Model(
            recipe, content["target"], content["arguments"], content["members"], content["performance"], folder
        )
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged.") from error


def for_inference(model: Model, network: Classifier, device: torch.device | str) -> torch.nn.Module:
    """``network`` with the model's weights, its RepVGG blocks folded, on the device."""
    return on_device(fold_repvgg(model.load(network)), device).requires_grad_(False)


def ensemble(models: Sequence[Model]) -> tuple[Model, Classifier]:
    """One model that holds all the members of several with the same recipe."""
    network = models[0].load()
    network.members.extend(member for model in models[1:] for member in model.load().members)
    return replace(models[0], members=len(network.members), folder=None), network
