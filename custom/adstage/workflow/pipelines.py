"""Whether a dataset's transforms agree with those that the model stores."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.transforms.compose import Compose
from monai.transforms.traits import RandomizableTrait

from adstage.data.views import plain, transform_of
from adstage.errors import InputError
from adstage.model.recipe import Recipe


def flattened(transforms: Any) -> list[Any]:
    """The single transforms in lists and Composes. A OneOf and its like stay whole."""
    if type(transforms) is Compose:
        return flattened(transforms.transforms)
    if isinstance(transforms, list | tuple):
        return [single for transform in transforms for single in flattened(transform)]
    return [] if transforms is None else [transforms]


def _fixed(transforms: Any) -> list[Any]:
    return [transform for transform in flattened(transforms) if not isinstance(transform, RandomizableTrait)]


def _agrees(transforms: Sequence[Any], recipe: Recipe) -> bool:
    """Whether these give the image that the recipe's stored transforms give."""
    if not transforms and not recipe.transforms:
        return True
    given, stored = (
        plain(torch.as_tensor(transform(recipe.example())["image"])).cpu().float()
        for transform in (Compose(transforms), recipe.transform)
    )
    return given.shape == stored.shape and torch.allclose(given, stored, atol=1e-3, equal_nan=True)


def check_pipeline(engine_name: str, loader: Any, recipe: Recipe, added: Any = None) -> None:
    """Refuse a loader whose views differ from the model's by more than random transforms and the ``added`` ones.

    The network would otherwise learn from, or be scored on, images unlike those it gets elsewhere.
    """
    fixed = _fixed(transform_of(loader))
    if not _agrees([transform for transform in fixed if transform not in flattened(added)], recipe):
        raise InputError(
            f"The {engine_name} dataset's transforms give other images than those that the model stores. "
            "Declare what every view needs in train::deterministic_transforms, and keep those in the dataset."
        )


def training_only_notes(random_transforms: Any, recipe: Recipe) -> list[str]:
    """A note if transforms that change every view alike were put among the random ones."""
    fixed = _fixed(random_transforms)
    if not fixed or _agrees([*recipe.transform.transforms, *fixed], recipe):
        return []
    return [
        f"{', '.join(type(transform).__name__ for transform in fixed)} changes every training view, but no view at "
        "inference. If the network needs it there, move it to train::deterministic_transforms."
    ]
