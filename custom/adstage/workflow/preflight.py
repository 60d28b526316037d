"""The first step of every config: catch what MONAI's command line lets pass, and keep errors to one line."""

import gc
import sys
from itertools import pairwise
from typing import Any

import torch
from fire.parser import DefaultParseValue
from monai.bundle.config_parser import ConfigParser
from monai.bundle.workflows import ConfigWorkflow

from adstage.errors import InputError, own_process
from adstage.machine import join_processes, keep_freed_memory
from adstage.workflow.config import RUN_IDS, RunningConfig
from adstage.workflow.config_text import PATHS
from adstage.workflow.options import check_options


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
    for name, value in options.items():
        if value in ("false", "null"):
            raise InputError(f"MONAI reads --{name} {value} as text. Write False, or leave the option out.")
        if name in PATHS and isinstance(read := DefaultParseValue(value), int | float) and str(read) != value:
            raise InputError(f"MONAI reads --{name} {value} as the number {read}. Write ./{value}.")


def checked(config: RunningConfig) -> RunningConfig:
    """The config, once its options fit and all have an effect, with torch ready to run it."""
    config.check_all_used()
    content = config.content
    check_options(content)
    if isinstance(content.get("threads"), int):
        torch.set_num_threads(content["threads"])
    if config.name == "train":
        join_processes()
    return config


def _run_by_monai(name: str, resolved: dict[str, Any]) -> RunningConfig:
    """MONAI shows a config only the ids that it has resolved, so the parser that holds those has to be looked up."""
    living = [found for found in gc.get_objects() if issubclass(type(found), ConfigParser | ConfigWorkflow)]
    parsers = (found for found in living if isinstance(found, ConfigParser))
    parser = next(found for found in parsers if found.ref_resolver.resolved_content is resolved)
    for workflow in living:
        if isinstance(workflow, ConfigWorkflow) and vars(workflow).get("parser") is parser:
            run_ids = (*RUN_IDS, workflow.init_id, workflow.run_id, workflow.final_id)
            return RunningConfig(name, parser, run_ids, workflow.config_root_path.resolve().parent)
    return RunningConfig(name, parser)


def preflight(name: str, resolved: dict[str, Any]) -> RunningConfig:
    """The id ``config`` where MONAI started the job. adstage's own commands and functions pass theirs in."""
    if getattr(sys.modules["__main__"].__spec__, "name", "") == "monai.bundle.__main__":
        own_process()
        keep_freed_memory()
        if sys.argv[1:2] == ["run"]:
            _check_command_line(sys.argv[1:])
    return checked(_run_by_monai(name, resolved))
