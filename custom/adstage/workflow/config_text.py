"""A config as JSON that can be saved and run again, and as JSON that can leave the machine."""

import re
from pathlib import Path
from typing import Any

import numpy as np

PATHS = ("data", "out", "run_dir", "init_from", "atlas", "cache_dir")
FROM_PYTHON, LEFT_OUT = "given from Python", "<left out>"


def _literal(text: str) -> str:
    """Text in a form that a config reads as that text, whatever $, @, % or # it holds."""
    if not text.startswith(("$", "@", "%")) and "#" not in text:
        return text
    return "$" + re.sub("[@%#]", lambda mark: f"\\x{ord(mark[0]):x}", ascii(text))


def as_json(value: Any) -> Any:
    """A config's content. The parser does not look into tuples or paths, so what they hold is text."""
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        is_text = isinstance(value, tuple)
        return [_literal(item) if is_text and isinstance(item, str) else as_json(item) for item in value]
    if isinstance(value, Path):
        return _literal(str(value))
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, str | int | float | None) else f"<{type(value).__name__} {FROM_PYTHON}>"


def is_plain_text(value: Any) -> bool:
    """Whether this holds text outside any declared part."""
    if isinstance(value, dict):
        return "_target_" not in value
    return any(map(is_plain_text, value)) if isinstance(value, list) else isinstance(value, str)


def without_paths(value: Any, base: Any, name: str = "") -> Any:
    """Without any path or list of data, which could name a person. What equals the bundle's own ``base`` stays."""
    if value == base:
        return value
    if name in (*PATHS, "dataset_dir") or (isinstance(value, str) and re.search(r"[/\\]", value)):
        return LEFT_OUT
    if isinstance(value, dict):
        inner = base if isinstance(base, dict) else {}
        return {key: without_paths(item, inner.get(key), key) for key, item in value.items()}
    if isinstance(value, list):
        return [item if isinstance(base, list) and item in base else without_paths(item, None) for item in value]
    return value
