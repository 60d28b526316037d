"""The ``adstage`` command. It only parses: nothing heavy is imported until a command runs."""

import argparse
import ast
import gc
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from adstage import __version__
from adstage.errors import InputError, one_line, own_process, user_error

OPTIONS: dict[str, dict[str, Any]] = {
    "INPUT": {"dest": "data", "nargs": "+", "help": "scans, folders of scans or cohort tables"},
    "FOLDER": {"dest": "folder", "help": "a download: class folders, BIDS, OASIS, ADNI, or scans named by id"},
    "--data": {"required": True, "metavar": "COHORT", "help": "cohort table (CSV, TSV, xlsx) or MONAI data list"},
    "--out": {"required": True, "help": "where to write"},
    "--run": {"dest": "run_dir", "metavar": "RUN", "help": "a run, study or exported bundle (default: shipped model)"},
    "--model": {"choices": ("xfasnet", "gscanet"), "help": "the 2D network (default) or the 3D one"},
    "--epochs": {"type": int, "help": "default: the recipe's"},
    "--inputs": {"help": "any of t1,texture,fc,volumes,scores (default: of the first three, all that can be read)"},
    "--scores": {"help": "columns to use as scores (default: mmse,cdr_sb)"},
    "--classes": {"help": "from healthy to impaired; for cohort also to choose and merge: CN,MCI=EMCI+LMCI,AD"},
    "--visits": {"choices": ("baseline", "all"), "help": "each person's first scan (default), or every scan"},
    "--split": {"choices": ("person", "slice"), "help": "slice reproduces the X-FASNet paper, and shares people"},
    "--space": {"choices": ("native", "mni"), "help": "mni declares volumes already aligned to the template"},
    "--image-kind": {
        "metavar": "NAME",
        "help": "train on other volumes than T1w, such as grey-matter; needs space mni",
    },
    "--trust": {"metavar": "NAME", "help": "let a model call this constructor, which can run any code"},
    "--age": {"type": float, "help": "of one scan's person; otherwise from a table or the DICOM header"},
    "--sex": {"help": "F or M"},
    "--reference": {"choices": ("shipped", "controls"), "help": "controls fits centiles on the first class"},
    "--seed": {"type": int, "help": "default: 0"},
    "--overlay": {"dest": "overlays", "action": "append", "metavar": "NAME", "help": "such as resnet, or a JSON file"},
    "--atlas": {"help": "the AAL atlas image, or the word download"},
    "--scheduler": {"help": "a Dask scheduler's address, or local"},
    "--folds": {"type": int, "help": "default: 10"},
    "--repeats": {"type": int, "help": "default: 1"},
    "--by-site": {"action": "store_true", "help": "leave out one site at a time"},
    "--shuffle-labels": {"action": "store_true", "help": "run the control in which labels mean nothing"},
    "--development": {"action": "store_true", "help": "state in the outputs that the recipe was tuned on this cohort"},
    "--compare": {"help": "other networks: resnet,densenet,senet,efficientnet,vit,vgg, or overlay files"},
    "--table": {"nargs": "+", "action": "extend", "metavar": "FILE", "help": "default: the tables in FOLDER"},
    "--label": {"metavar": "COLUMN", "help": "take the classes from this column, or conversion with --within"},
    "--within": {"type": float, "metavar": "MONTHS", "help": "the time in which MCI does or does not become dementia"},
    "--prefer": {"action": "append", "metavar": "REGEX", "help": "of a visit's images, take those whose path matches"},
    "--min-age": {"type": float},
    "--max-age": {"type": float},
    "--sites": {"help": "keep only these sites"},
    "--without-sites": {"help": "leave out these sites"},
    "--window": {"type": int, "metavar": "DAYS", "help": "between scan and visit (default: ADNI 90, OASIS-3 365)"},
    "--id-pattern": {"metavar": "REGEX", "help": "finds the person in a file's name"},
    "--name": {"help": "of the bundle (default: adstage_model)"},
    "--no-onnx": {"dest": "onnx", "action": "store_false", "help": "leave out the ONNX file"},
    "--studies": {"required": True, "metavar": "DIR", "help": "the folder of scans to serve"},
    "--port": {"type": int, "help": "default: 8000"},
    "--people": {"type": int, "help": "how many to simulate (default: 72)"},
}
TRAINING = (
    "--data --out --model --epochs --inputs --scores --classes --visits --space --image-kind --seed --overlay --atlas "
    "--scheduler"
)
CHOOSING = (
    "--table --classes --label --within --prefer --min-age --max-age --sites --without-sites --window --space "
    "--id-pattern"
)
COMMANDS = {  # the config or function that does the work, the options, and what it is for
    "demo": ("study.demo:demo", "--out --people --epochs", "train and apply both networks on simulated data"),
    "cohort": ("importers.build:build_cohort", f"FOLDER --out {CHOOSING}", "make a cohort table from a download"),
    "preprocess": (
        "preprocess",
        "INPUT --out --space --scheduler --overlay",
        "align raw T1w scans, with quality control",
    ),
    "measure": (
        "measure",
        "INPUT --out --space --age --sex --run --scheduler --trust --overlay",
        "segment T1w scans, and give volumes, centiles and change",
    ),
    "train": ("train", f"{TRAINING} --split --reference --trust", "train a model and test it on held-out people"),
    "evaluate": (
        "evaluate",
        "--data --run --out --visits --space --atlas --scheduler --trust --overlay",
        "score people a run never saw",
    ),
    "cv": (
        "study.cv:cross_validate",
        f"{TRAINING} --reference --folds --repeats --by-site --shuffle-labels --development",
        "cross-validate, with baselines",
    ),
    "ablate": ("study.ablation:ablate", f"{TRAINING} --split --compare", "run the ablations and comparison networks"),
    "predict": (
        "inference",
        "INPUT --run --out --space --age --sex --atlas --scheduler --trust --overlay",
        "assess scans, with a report for each",
    ),
    "export": ("study.export:export", "--run --out --name --no-onnx --trust", "write a portable bundle, with ONNX"),
    "label": ("label.server:serve", "--studies --run --port --space --trust", "serve a model to MONAI Label clients"),
}
TAKE_CONFIG_KEYS = ("preprocess", "measure", "train", "evaluate", "cv", "ablate", "predict")
ON_SCANS = ("predict", "measure", "preprocess")
ANY_KEY = "Any key of the config can be set too, as --key value or --key::inner value."
TEXT_KEYS = ("init_from", "cache_dir")
SLOW_TO_IMPORT = ("mlflow", "sklearn", "matplotlib.pyplot")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _parser() -> Parser:
    about = "Alzheimer's stage from brain MRI, with X-FASNet and GSCANet. For research, not diagnosis."
    parser = Parser(prog="adstage", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, flags, purpose) in COMMANDS.items():
        epilog = ANY_KEY if name in TAKE_CONFIG_KEYS else None
        command = commands.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=epilog,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        for flag in flags.split():
            details: dict[str, Any] = OPTIONS[flag] | ({"required": False} if name == "demo" else {})
            if flag.startswith("--"):
                command.add_argument(flag, **details)
            else:
                command.add_argument(metavar=flag, **details)
    return parser


def _value(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return parse(text)
    return text


def _config_keys(words: Sequence[str]) -> dict[str, Any]:
    keys, rest = {}, iter(words)
    for word in rest:
        name, joined, text = word.removeprefix("--").partition("=")
        given = text if joined else next(rest, None)
        if not word.startswith("--") or given is None or given.startswith("--"):
            raise InputError(f"{word} is not an option with a value. See adstage --help.")
        name = name.replace("-", "_")
        keys[name] = given if name in TEXT_KEYS else _value(given)
    return keys


def _start_torch(*, plain_scans: bool) -> None:
    """Set up the command's own process, and import MONAI with less work.

    MONAI loads every optional package that it finds, and the garbage collector keeps rereading all that they create.
    A job on ``plain_scans`` has no overlay and no key of a config, so none of MONAI's parts for those packages.
    """
    hidden = SLOW_TO_IMPORT if plain_scans else ()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    import_module("monai")
    gc.freeze()
    gc.enable()
    for name in hidden:
        del sys.modules[name]
    import_module("adstage.machine").keep_freed_memory()


def _dispatch(words: Sequence[str] | None) -> None:
    parsed, unknown = _parser().parse_known_args(words)
    options = vars(parsed)
    command = options.pop("command")
    if unknown and command not in TAKE_CONFIG_KEYS:
        raise InputError(f"There is no option {unknown[0]}. See adstage {command} --help.")
    options |= _config_keys(unknown)
    if words is None and command != "cohort":
        _start_torch(plain_scans=command in ON_SCANS and not unknown and "overlays" not in options)
    module, _, function = COMMANDS[command][0].partition(":")
    if function:
        getattr(import_module(f"adstage.{module}"), function)(**options)
    else:
        import_module("adstage.workflow.runner").run(module, **options)


def main(words: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if words is None:
        own_process()
    try:
        _dispatch(words)
    except Exception as error:
        if (cause := user_error(error)) is None:
            raise
        print(f"adstage: {one_line(cause)}", file=sys.stderr)
        return 1
    return 0
