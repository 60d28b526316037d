"""Whether a dataset's transforms agree with those that the model stores."""

from itertools import takewhile
from typing import Any

import torch
from monai.transforms.compose import Compose
from monai.transforms.traits import RandomizableTrait

from adstage.data.views import plain
from adstage.errors import InputError
from adstage.model.recipe import Recipe


def flattened(transforms: Any) -> list[Any]:
    """The single transforms in lists and Composes. A OneOf and its like stay whole."""
    if type(transforms) is Compose:
        return flattened(transforms.transforms)
    if isinstance(transforms, list | tuple):
        return [single for transform in transforms for single in flattened(transform)]
    return [] if transforms is None else [transforms]


def check_pipeline(engine_name: str, loader: Any, recipe: Recipe, added: Any = None) -> None:
    """Refuse a loader whose views differ from the model's before any random or ``added`` transform is reached.

    The network would otherwise learn from, or be scored on, images unlike those it gets elsewhere.
    """

    def is_shared(transform: Any) -> bool:
        return not isinstance(transform, RandomizableTrait) and transform not in flattened(added)

    leading = list(takewhile(is_shared, flattened(getattr(getattr(loader, "dataset", None), "transform", None))))
    if not leading and not recipe.transforms:
        return
    given, stored = (
        plain(torch.as_tensor(transform(recipe.example())["image"])).cpu().float()
        for transform in (Compose(leading), recipe.transform)
    )
    if given.shape != stored.shape or not torch.allclose(given, stored, atol=1e-3, equal_nan=True):
        raise InputError(
            f"The {engine_name} dataset's transforms give other images than those that the model stores. "
            "Declare what every view needs in train::deterministic_transforms, and keep those at the start."
        )
