"""A model on disk: models/recipe.json and models/model.pt, in a run folder or a bundle."""

import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch

from adstage import __version__
from adstage.blueprint import Blueprint
from adstage.errors import InputError
from adstage.features.layout import Layout
from adstage.files import Names, PathLike, as_list, as_path, read_json, resource, write_bytes, write_json
from adstage.ledger import Ledger
from adstage.model import format1
from adstage.model.known import Known
from adstage.model.people import People
from adstage.model.recipe import Recipe
from adstage.model.trust import doubt_about_network, doubt_about_transform, without_downloads
from adstage.model.weights import read_weights
from adstage.networks.classifier import Classifier
from adstage.networks.precision import on_device
from adstage.networks.xfasnet import XFASNet, fold_repvgg
from adstage.preprocess import transforms

FORMAT = 5


@dataclass(frozen=True)
class Model:
    """A recipe and a network's constructor. ``performance`` holds the headline figures that reports quote."""

    recipe: Recipe
    network: Blueprint
    members: int = 1
    performance: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None

    @property
    def name(self) -> str:
        name = str(self.network.arguments.get("model_name") or self.network.name.replace("XFASNet", "X-FASNet"))
        parts = {"a linear model": self.recipe.linear, "volumes": self.recipe.structures}
        if beside := [part for part, is_used in parts.items() if is_used]:
            name += f" with {' and '.join(beside)}"
        return f"{name} (ensemble of {self.members})" if self.members > 1 else name

    @property
    def doubts(self) -> dict[str, str]:
        """The constructors that it takes trust to call, each with the reason."""
        found = [(self.network, doubt_about_network(self.network))]
        found += [(step, doubt_about_transform(step)) for step in (*self.recipe.t1_steps, *self.recipe.transforms)]
        return {blueprint.target: reason for blueprint, reason in found if reason}

    @property
    def classifier_arguments(self) -> dict[str, Any]:
        recipe = self.recipe
        return {
            "num_classes": len(recipe.classes),
            "numeric_features": len(recipe.numeric_names),
            "members": self.members,
            "tissue": recipe.tissue,
            "min_side": recipe.min_side,
            "linear": recipe.network_shape if recipe.linear else [],
            "stack": recipe.stack_arguments,
        }

    def build(self, first: torch.nn.Module | None = None) -> Classifier:
        """The classifier, untrained. ``first`` is its first member's network, if that is already built."""
        networks = chain([] if first is None else [first], (self.network.build() for _ in count()))
        return Classifier(networks.__next__, **self.classifier_arguments)

    def load(self, into: Classifier | None = None) -> Classifier:
        """The classifier with its stored weights, all of which must fit."""
        assert self.folder is not None
        path = self.folder / "models" / "model.pt"
        network = self.build() if into is None else into
        weights = read_weights(path)
        try:
            network.load_state_dict(weights, strict=True)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The weights in {path} have another shape than the {self.name} of its recipe.") from error
        return network.eval()

    def knowing(self, known: Known) -> Model:
        return replace(self, recipe=replace(self.recipe, known=known))

    def save(self, folder: Ledger, network: Classifier) -> Model:
        stream = io.BytesIO()
        torch.save({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, stream)
        write_bytes(folder.file("models/model.pt"), stream.getvalue())
        content = {"recipe": asdict(self.recipe), **asdict(self.network)}
        content |= {"members": self.members, "performance": self.performance}
        write_json(folder.file("models/recipe.json"), {"format": FORMAT, "adstage": __version__, **content})
        return replace(self, folder=folder.path)


def _read_step(stored: dict[str, Any]) -> Blueprint:
    if "step" not in stored:
        return Blueprint.read(stored)
    arguments = {name: value for name, value in stored.items() if name != "step"}
    return Blueprint(f"{transforms.__name__}.{stored['step']}", arguments)  # before format 3, steps were only ours


def _read_recipe(stored: dict[str, Any]) -> Recipe:
    parts: dict[str, Any] = {
        "layout": Layout(**stored["layout"]),
        "known": Known.read(stored["known"]) if "known" in stored else Known(),
        "t1_steps": [_read_step(step) for step in stored["t1_steps"]],
        "transforms": [Blueprint.read(transform) for transform in stored.get("transforms", [])],
    }
    return Recipe(**stored | parts)


def _read_network(stored: dict[str, Any]) -> Blueprint:
    network = Blueprint.read(stored)
    if network.target == f"{XFASNet.__module__}.XFASNet":
        network.arguments.pop("threshold", None)  # before format 5; it only set a bias's first value
    return network


def _read(folder: Path) -> tuple[Model, int]:
    """The model as its recipe.json describes it, and the file's format. Nothing is built."""
    path = folder / "models" / "recipe.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a finished run: it has no models/recipe.json.")
    try:
        content = read_json(path)
        if content["format"] > FORMAT:
            raise InputError(f"{folder} comes from adstage {content['adstage']}, which is newer. Upgrade adstage.")
        recipe, network = _read_recipe(content["recipe"]), _read_network(content)
        model = Model(recipe, network, int(content["members"]), content["performance"], folder)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged.") from error
    return model, content["format"]


def _upgraded(model: Model) -> Model:
    if model.folder and (people := People.load(model.folder)) is not None:
        return replace(model, recipe=format1.from_people(model.recipe, people, model.folder))
    if model.recipe.scores:
        member = model.load().each_member()[0]
        return replace(model, recipe=format1.from_scaling(model.recipe, member.mean, member.scale))
    return model


def open_model(run_dir: PathLike | None = None, trust: Names = None) -> Model:
    """The model of a run, a cross-validation or an exported bundle; with none named, the shipped one.

    Its network must be one of adstage, MONAI or timm, and its transforms those of adstage or MONAI, unless ``trust``
    names their constructors.
    """
    model, stored_format = _read(resource("bundle") if run_dir is None else as_path(run_dir))
    for target, reason in model.doubts.items():
        if target not in as_list(trust):
            raise InputError(
                f"This model asks to call {target[:100]!r}, {reason}. That can run any code: "
                "only if you trust its author, add --trust with that name."
            )
    model = replace(model, network=without_downloads(model.network))
    return _upgraded(model) if stored_format == 1 else model


def open_own_model(folder: Path) -> Model:
    """A model that this job's own config declared."""
    return open_model(folder, list(_read(folder)[0].doubts))


def for_inference(model: Model, network: Classifier, device: torch.device | str) -> torch.nn.Module:
    """``network`` with the model's weights, its RepVGG blocks folded, on the device."""
    return on_device(fold_repvgg(model.load(network)), device).requires_grad_(False)


def ensemble(models: Sequence[Model]) -> tuple[Model, Classifier]:
    """One model that holds all the members of several with the same recipe."""
    network = models[0].load()
    network.members.extend(member for model in models[1:] for member in model.load().members)
    return replace(models[0], members=len(network.members), folder=None), network
