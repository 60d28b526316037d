"""Which networks a stored model may name. A model is data from anyone, and opening it must run nothing of theirs."""

import inspect
import re
import typing
from collections.abc import Collection, Iterator
from pydoc import locate
from typing import Any

from torch import nn

from adstage.errors import InputError

PACKAGES = ("adstage.networks.", "monai.networks.nets.")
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


def needs_trust(target: str, arguments: dict[str, Any]) -> str:
    """Why building this could do more than build a network; empty if it cannot. It imports only from PACKAGES."""
    if target not in TIMM and not (target.startswith(PACKAGES) and _builds_a_network(locate(target))):
        return "which is not a network of adstage, MONAI or timm"
    if outward := next(_outward("", arguments | {"pretrained": False}), None):
        return f"with an argument, {outward!r}, that could reach a file, a URL or other code"
    return ""


def check_trust(target: str, arguments: dict[str, Any], trusted: Collection[str]) -> None:
    if target not in trusted and (reason := needs_trust(target, arguments)):
        raise InputError(
            f"This model asks to call {target[:100]!r}, {reason}. That can run any code: "
            "only if you trust its author, add --trust with that name."
        )


def without_downloads(target: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A stored model has all its weights, so its network starts from no pretrained ones. For a checked ``target``."""
    constructor = locate(target)
    takes_it = "pretrained" in arguments or (
        callable(constructor) and "pretrained" in inspect.signature(constructor).parameters
    )
    return arguments | {"pretrained": False} if takes_it else arguments
