"""Texture maps, connectivity, graph measures and clinical scores, and the views that a network reads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adstage.features.graph import graph_measures
    from adstage.features.texture import texture_maps

__all__ = ["graph_measures", "texture_maps"]


def __getattr__(name: str) -> Any:
    """Import a kernel on first use, so that a model without them does not pay for numba."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{name.partition('_')[0]}"), name)
