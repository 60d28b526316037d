"""The first step of every config: catch what MONAI's command line lets pass, and keep errors to one line."""

import logging
import sys
import traceback
import warnings
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from inspect import signature
from itertools import pairwise
from pathlib import Path

import torch
from fire.parser import DefaultParseValue
from monai.bundle.config_parser import ConfigParser
from monai.bundle.scripts import run
from monai.bundle.workflows import ConfigWorkflow

from adstage.errors import InputError, own_process
from adstage.files import as_list
from adstage.machine import keep_freed_memory

NAMES = ("data", "out", "run_dir", "init_from", "atlas", "cache_dir")


def check_options(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if (top := name.replace("#", "::").partition("::")[0]) not in known:
            near = get_close_matches(top, known, 1)
            raise InputError(f"There is no option --{top}." + (f" Did you mean --{near[0]}?" if near else ""))


def _check_command_line(words: list[str]) -> None:
    options, loose = {}, []
    for before, word in pairwise(["", *words]):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            options[name.replace("-", "_")] = value
        elif before.startswith("--") and "=" not in before:
            options[before[2:].replace("-", "_")] = word
        else:
            loose.append(word)
    if "help" in options or "-h" in loose:
        print("Options are the top-level keys of the config file. docs/options.md and `adstage --help` describe them.")
        sys.exit(0)
    if len(loose) > 2:
        raise InputError(f"{loose[2]} belongs to no option. Give several files as one list: \"['a.json','b.json']\".")
    stored = ConfigParser.load_config_file(options["args_file"]) if "args_file" in options else {}
    files = DefaultParseValue(options["config_file"]) if "config_file" in options else stored["config_file"]
    known = {*ConfigParser.load_config_files(files if isinstance(files, list) else [files]), *signature(run).parameters}
    check_options([*options, *stored], known | {"workflow_name", "workflow_type"})
    for name, value in options.items():
        if value in ("false", "null"):
            raise InputError(f"MONAI reads --{name} {value} as text. Write False, or leave the option out.")
        if name in NAMES and isinstance(read := DefaultParseValue(value), int | float) and str(read) != value:
            raise InputError(f"MONAI reads --{name} {value} as the number {read}. Write ./{value}.")


def bundle_root() -> Path:
    """The folder of the bundle whose config is being run, which MONAI tells the config in no other way."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next(caller for caller in callers if isinstance(caller, ConfigWorkflow)).config_root_path.resolve().parent


def preflight(threads: int | None = None) -> None:
    if getattr(sys.modules["__main__"].__spec__, "name", "") == "monai.bundle.__main__":
        own_process()
        if sys.argv[1:2] == ["run"]:
            _check_command_line(sys.argv[1:])
    logging.getLogger("ignite").setLevel(logging.CRITICAL)  # it repeats every error on its way out
    warnings.filterwarnings("ignore", "`dataloader` is empty")
    keep_freed_memory()
    if threads is not None:
        torch.set_num_threads(whole_number("threads", threads))


def require(**options: object) -> None:
    for name, value in options.items():
        if not as_list(value):
            raise InputError(f"--{name} is required.")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"--{name} is {value!r}; choose {' or '.join(choices)}.")
    return value


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"--{name} is {value!r}, but must be a whole number of {least} or more.")
    return value
