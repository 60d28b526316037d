"""Running the bundle's configs from Python. The command line, studies and MONAI Label all come through here."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai.bundle.config_parser import ConfigParser
from monai.bundle.workflows import ConfigWorkflow

from adstage.errors import InputError, one_line, user_error
from adstage.files import as_list, as_path, resource
from adstage.workflow.preflight import NAMES, check_options

LISTS = ("classes", "scores", "inputs", "trust")


def overlay_path(name: object) -> Path:
    """One of the bundle's overlays by name, or the user's own file."""
    path = as_path(name) if str(name).endswith((".json", ".yaml")) else resource("configs", f"{name}.json")
    if not path.is_file():
        raise InputError(f"There is no overlay {name}.")
    return path


def _inert(name: str, value: Any) -> Any:
    """Paths and names in forms that the config parser does not look into, so that $, @ and % in them stay text."""
    if name in LISTS:
        return tuple(as_list(value))
    if name == "image_kind" and str(value).startswith(("$", "@", "%")):
        return f" {value}"
    if name in NAMES and value != "download":
        return tuple(map(as_path, value)) if isinstance(value, list | tuple) else as_path(value)
    return value


@contextmanager
def configured(config: str, options: Mapping[str, Any], overlays: Sequence[object] = ()) -> Iterator[ConfigWorkflow]:
    """An initialised workflow, whose errors come out from under MONAI's wrappers. An option that is None is unset."""
    logging.getLogger("monai.bundle.workflows").setLevel(logging.ERROR)
    files = [str(path) for path in (resource("configs", f"{config}.json"), *map(overlay_path, overlays))]
    given = {name: _inert(name, value) for name, value in options.items() if value is not None}
    try:
        check_options(given, ConfigParser.load_config_files(files))
        workflow = ConfigWorkflow(files, logging_file=False, workflow_type=None, **given)
    except InputError:
        raise
    except (KeyError, IndexError, ValueError) as error:
        raise InputError(f"An option or overlay does not fit {config}.json: {one_line(error)}") from error
    try:
        workflow.initialize()
        yield workflow
    except RuntimeError as error:
        if cause := user_error(error):
            raise cause from None
        raise


def run(config: str, *, overlays: Sequence[object] = (), **options: Any) -> None:
    """Run ``train``, ``evaluate``, ``inference`` or ``preprocess``, overriding any of its keys.

    Example:
        run("train", data="cohort.csv", model="xfasnet", out="run", epochs=20)
    """
    with configured(config, options, overlays) as workflow:
        workflow.run()
