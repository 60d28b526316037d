"""Files of weights: a stored model's, and those that anyone saved from a network alone."""

import pickle
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from adstage.errors import InputError, some

SECTIONS = ("state_dict", "model", "network", "net")  # where MONAI, ignite and Lightning keep weights in a checkpoint
IN_CLASSIFIER = re.compile(r"members\.0\.fused\.(network\.)?")


def read_weights(path: Path) -> Any:
    """Only tensors and plain values are read, so the file runs no code."""
    if path.suffix == ".safetensors" and find_spec("safetensors") is None:
        raise InputError(f"{path.name} can be read only after pip install safetensors.")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"{path} is damaged or holds more than weights.") from error


def network_weights(stored: Any) -> dict[str, Tensor]:
    """A network's own weights, from a checkpoint, a parallel wrapper's or a classifier's with one member."""
    if not isinstance(stored, Mapping):
        return {}
    stored = next((stored[name] for name in SECTIONS if isinstance(stored.get(name), Mapping)), stored)
    weights = {str(name).removeprefix("module."): v for name, v in stored.items() if isinstance(v, Tensor)}
    if "members.0.temperature" not in weights or "members.1.temperature" in weights:
        return weights
    prefix = max((found[0] for name in weights if (found := IN_CLASSIFIER.match(name))), key=len)
    return {name.removeprefix(prefix): values for name, values in weights.items() if name.startswith(prefix)}


def take_from_classifier(_network: nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook with which a network, as MONAI's CheckpointLoader gets it, also loads a run's model.pt."""
    if not prefix:
        own = network_weights(weights)
        weights.clear()
        weights.update(own)


def load_pretrained(network: nn.Module, path: Path) -> list[str]:
    """Copy each tensor that fits by name and shape, and return the layers left as they were, such as the last one."""
    stored, own = network_weights(read_weights(path)), network.state_dict()
    fitting = {name: values for name, values in stored.items() if name in own and values.shape == own[name].shape}
    parameters = [name for name, _ in network.named_parameters()]
    fresh = [name for name in parameters if name not in fitting]
    if 2 * len(fresh) >= len(parameters):
        raise InputError(
            f"{path.name} holds the weights of another network: it has none that fit {some(fresh, 3)}. "
            "Declare its network as network_def."
        )
    network.load_state_dict(fitting, strict=False)
    return fresh
