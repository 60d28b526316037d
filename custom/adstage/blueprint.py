"""How a model stores a network or a transform: as a name with plain arguments."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pydoc import locate
from typing import Any

import numpy as np
import torch

from adstage.errors import InputError, one_line


def _dtype_name(value: object) -> str:
    """MONAI takes a data type by its name too. Nothing else that JSON lacks can be stored."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, type) and issubclass(value, np.generic):
        return value.__name__
    raise TypeError(type(value).__name__)


@dataclass(frozen=True)
class Blueprint:
    """A constructor's full name and its keyword arguments.

    Example:
        >>> Blueprint("monai.transforms.NormalizeIntensityd", {"keys": "image"}).build()
    """

    target: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, constructor: Callable[..., Any], arguments: Mapping[str, Any]) -> Blueprint:
        try:
            plain = json.loads(json.dumps(arguments, default=_dtype_name, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"A model cannot store the arguments of {constructor.__name__} ({one_line(error)}): "
                "they must be numbers, text, or lists and dicts of those."
            ) from error
        return cls(f"{constructor.__module__}.{constructor.__name__}", plain)

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Blueprint:
        return cls(str(stored["target"]), dict(stored["arguments"]))

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    def build(self) -> Any:
        constructor = locate(self.target)
        if not callable(constructor):
            raise InputError(f"This model needs {self.target}, which is not installed.")
        try:
            return constructor(**self.arguments)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.name} cannot be built: {one_line(error)}") from error

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.arguments.items())})"
