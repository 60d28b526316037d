"""What a stored model may name. A model is data from anyone, and opening it must run nothing of theirs."""

import inspect
import re
import typing
from collections.abc import Iterator
from pydoc import locate
from typing import Any

from monai.transforms.transform import Transform
from torch import nn

from adstage.blueprint import Blueprint

PACKAGES = ("adstage.networks.", "monai.networks.nets.")
TRANSFORMS = (
    "adstage.preprocess.transforms.",
    *(f"monai.transforms.{kind}." for kind in ("croppad", "intensity", "post", "signal", "spatial", "utility")),
)
CALL_BY_NAME = ("CuCIM", "TorchIO", "TorchVision")  # transforms that pass their arguments to another library
TIMM = ("timm.create_model", "timm.models._factory.create_model")
OUTWARD_KEY = re.compile(r"^_|url|path|file|dir$|repo|checkpoint|weights|pretrained_")
PLAIN_TEXT = re.compile(r"[\w. +-]*")


def _builds_a_network(constructor: Any) -> bool:
    """A module's class, or a function such as ``resnet18`` that declares one as its result."""
    if not getattr(constructor, "__module__", "").startswith(PACKAGES):
        return False
    built = typing.get_type_hints(constructor).get("return") if inspect.isfunction(constructor) else constructor
    return inspect.isclass(built) and issubclass(built, nn.Module)


def _outward(name: str, value: Any) -> Iterator[str]:
    """Arguments that could make a constructor read a file or a URL, or a config run an expression."""
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _outward(inner, item)
    elif isinstance(value, list):
        for item in value:
            yield from _outward(name, item)
    if isinstance(value, str) and not PLAIN_TEXT.fullmatch(value):
        yield name
    if OUTWARD_KEY.search(name) and isinstance(value, str | dict):
        yield name


def _doubt_about_arguments(blueprint: Blueprint) -> str:
    if outward := next(_outward("", blueprint.arguments | {"pretrained": False}), None):
        return f"with an argument, {outward!r}, that could reach a file, a URL or other code"
    return ""


def doubt_about_network(network: Blueprint) -> str:
    """Why building this could do more than build a network; empty if it cannot. It imports only from PACKAGES."""
    target = network.target
    if target not in TIMM and not (target.startswith(PACKAGES) and _builds_a_network(locate(target))):
        return "which is not a network of adstage, MONAI or timm"
    return _doubt_about_arguments(network)


def doubt_about_transform(transform: Blueprint) -> str:
    """Why this could do more than compute an image; empty if it cannot. It imports only from TRANSFORMS."""
    found = locate(transform.target) if transform.target.startswith(TRANSFORMS) else None
    is_transform = inspect.isclass(found) and issubclass(found, Transform)
    name = f"{found.__module__}.{found.__name__}" if inspect.isclass(found) else ""  # where it is really defined
    if not (is_transform and name.startswith(TRANSFORMS)) or any(word in name for word in CALL_BY_NAME):
        return "which is not a transform of adstage or MONAI that only computes"
    return _doubt_about_arguments(transform)


def without_downloads(network: Blueprint) -> Blueprint:
    """A stored model has all its weights, so its network starts from no pretrained ones. For a trusted network."""
    constructor = locate(network.target)
    takes_it = "pretrained" in network.arguments or (
        callable(constructor) and "pretrained" in inspect.signature(constructor).parameters
    )
    return Blueprint(network.target, network.arguments | {"pretrained": False}) if takes_it else network
