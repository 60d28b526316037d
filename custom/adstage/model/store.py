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
from adstage.files import as_list, as_path, read_json, resource, write_bytes, write_json
from adstage.ledger import Ledger
from adstage.model import format1
from adstage.model.known import Known
from adstage.model.people import People
from adstage.model.recipe import Recipe
from adstage.model.trust import check_trust, without_downloads
from adstage.networks import GSCANet, XFASNet
from adstage.networks.classifier import Classifier
from adstage.networks.precision import on_device
from adstage.networks.xfasnet import fold_repvgg
from adstage.preprocess.transforms import build_steps

FORMAT = 2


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

    def knowing(self, known: Known) -> "Model":
        return replace(self, recipe=replace(self.recipe, known=known))

    def save(self, folder: Ledger, network: Classifier) -> "Model":
        stream = io.BytesIO()
        torch.save({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, stream)
        write_bytes(folder.file("models/model.pt"), stream.getvalue())
        content = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(folder.file("models/recipe.json"), {"format": FORMAT, "adstage": __version__, **content})
        return replace(self, folder=folder.path)


def describe_model(recipe: Recipe, network: Any, parent: Model | None = None) -> Model:
    """The model that a config declares. ``network`` is a constructor with its arguments (``"_mode_": "callable"``)."""
    if isinstance(network, torch.nn.Module):
        raise InputError('network must be declared with "_mode_": "callable", so that the model can store it.')
    network = partial(network)
    try:
        arguments = json.loads(json.dumps(network.keywords))
    except TypeError as error:
        raise InputError(f"A model can store only plain arguments for its network: {error}.") from error
    model = Model(recipe, f"{network.func.__module__}.{network.func.__name__}", arguments)
    if parent is None:
        return model
    declared = model.target, without_downloads(model.target, arguments)
    if network.func not in (XFASNet, GSCANet) and declared != (parent.target, parent.arguments):
        raise InputError(
            f"The overlay declares another network than the {parent.name} of --init_from. Drop one of them."
        )
    return replace(parent, recipe=recipe, performance={}, folder=None)


def _read(folder: Path) -> tuple[Model, int]:
    """The model as its recipe.json describes it, and the file's format."""
    path = folder / "models" / "recipe.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a finished run: it has no models/recipe.json.")
    try:
        content = read_json(path)
        if content["format"] > FORMAT:
            raise InputError(f"{folder} comes from adstage {content['adstage']}, which is newer. Upgrade adstage.")
        stored = content["recipe"]
        known = Known.read(stored["known"]) if "known" in stored else Known()
        recipe = Recipe(**stored | {"layout": Layout(**stored["layout"]), "known": known})
        build_steps(recipe.t1_steps)
        target, arguments = str(content["target"]), dict(content["arguments"])
        return Model(recipe, target, arguments, int(content["members"]), content["performance"], folder), content[
            "format"
        ]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged.") from error


def _upgraded(model: Model) -> Model:
    if model.folder and (people := People.load(model.folder)) is not None:
        return replace(model, recipe=format1.from_people(model.recipe, people, model.folder))
    if model.recipe.scores:
        member = model.load().each_member()[0]
        return replace(model, recipe=format1.from_scaling(model.recipe, member.mean, member.scale))
    return model


def open_model(run_dir: object = None, trust: object = None) -> Model:
    """The model of a run, a cross-validation or an exported bundle; with none named, the shipped one.

    Its network must be one of adstage, MONAI or timm, unless ``trust`` holds the name of its constructor.
    """
    model, stored_format = _read(resource("bundle") if run_dir is None else as_path(run_dir))
    check_trust(model.target, model.arguments, as_list(trust))
    model = replace(model, arguments=without_downloads(model.target, model.arguments))
    return _upgraded(model) if stored_format == 1 else model


def for_inference(model: Model, network: Classifier, device: torch.device | str) -> torch.nn.Module:
    """``network`` with the model's weights, its RepVGG blocks folded, on the device."""
    return on_device(fold_repvgg(model.load(network)), device).requires_grad_(False)


def ensemble(models: Sequence[Model]) -> tuple[Model, Classifier]:
    """One model that holds all the members of several with the same recipe."""
    network = models[0].load()
    network.members.extend(member for model in models[1:] for member in model.load().members)
    return replace(models[0], members=len(network.members), folder=None), network
