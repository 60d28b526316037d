"""Running the bundle's configs from Python. The command line, studies and MONAI Label all come through here."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from monai.bundle.config_parser import ConfigParser
from monai.bundle.utils import merge_kv
from monai.bundle.workflows import ConfigWorkflow

from adstage.errors import InputError, one_line, user_error
from adstage.files import PathLike, as_list, as_path, resource
from adstage.host import process_as_found, silenced
from adstage.workflow.config import NAMES, RunningConfig
from adstage.workflow.config_text import PATHS
from adstage.workflow.preflight import checked
from adstage.workflow.staging import staged

Overlays = PathLike | Sequence[PathLike]


def overlay_path(name: PathLike) -> Path:
    """One of the bundle's overlays by name, or the user's own file."""
    if isinstance(name, Mapping):
        raise InputError("An overlay is a name or a file. Give a dict's ids as keywords: **overlay.")
    is_file = str(name).lower().endswith((".json", ".yaml", ".yml"))
    path = as_path(name) if is_file else resource("configs", f"{name}.json")
    if not path.is_file():
        raise InputError(f"There is no overlay {name}.")
    return path


def overlay_paths(overlays: Overlays) -> list[Path]:
    return [overlay_path(name) for name in (overlays if isinstance(overlays, list | tuple) else [overlays])]  # type: ignore[arg-type]


def _as_absolute(value: Any) -> Any:
    return value if isinstance(value, pd.DataFrame) else as_path(value)


def _inert(name: str, value: Any) -> Any:
    """Paths and names in forms that the config parser does not look into, so that $, @ and % in them stay text."""
    if name in NAMES:
        return tuple(as_list(value))
    if name == "meanings" and isinstance(value, dict):
        return tuple(value.items())
    if name == "image_kind" and str(value).startswith(("$", "@", "%")):
        return f" {value}"
    if name in PATHS and str(value) != "download":
        return tuple(map(_as_absolute, value)) if isinstance(value, list | tuple) else _as_absolute(value)
    if isinstance(value, np.generic):
        return value.item()
    return copy.deepcopy(value) if isinstance(value, dict | list) else value  # the parser edits these in place


def _workflow(files: list[str], options: Mapping[str, Any]) -> ConfigWorkflow:
    """An option that is None is unset, and one whose name starts with + extends, as in an overlay."""
    given = {name: _inert(name, value) for name, value in options.items() if value is not None}
    try:
        for name in [name for name in given if name.startswith("+")]:
            merged = ConfigParser(ConfigParser.load_config_files(files))
            merge_kv(merged, name, given.pop(name))
            given[name[1:]] = merged[name[1:]]
        with silenced("monai.bundle.workflows"):
            workflow = ConfigWorkflow(files, logging_file=False, workflow_type=None, **given)
        workflow.parser.resolve_macro_and_relative_ids()
    except (KeyError, IndexError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        cause = one_line(error).replace("'query key: ", "it has no id '")
        raise InputError(f"An option or overlay does not fit {Path(files[0]).name}: {cause}") from error
    return workflow


@contextmanager
def configured(config: str, options: Mapping[str, Any], overlays: Overlays = ()) -> Iterator[ConfigWorkflow]:
    """An initialised workflow, whose errors come out from under MONAI's wrappers."""
    files = [resource("configs", f"{config}.json"), *overlay_paths(overlays)]
    workflow = _workflow(list(map(str, files)), options)
    with process_as_found():
        try:
            workflow.parser["config"] = checked(RunningConfig(config, workflow.parser))
            workflow.initialize()
            yield workflow
        except (RuntimeError, ValueError, ImportError, SyntaxError) as error:
            if (cause := user_error(error)) and cause is not error:
                raise cause from cause.__cause__
            raise


def run(config: str, *, overlays: Overlays = (), **options: Any) -> Any:
    """Run ``train``, ``evaluate``, ``inference``, ``measure`` or ``preprocess`` with any keys, and return its result.

    Example:
        run("train", data="cohort.csv", model="xfasnet", out="run", epochs=20)
    """
    with staged(options.get("data")) as data, configured(config, options | {"data": data}, overlays) as workflow:
        workflow.run()
        result = workflow.parser.get_parsed_content("result")
        workflow.finalize()
    return result
