"""The config that is being run: what its overlays changed, what it declares, and its record."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, is_dataclass, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from pydoc import locate
from typing import Any

from monai.bundle.config_item import ConfigComponent, ConfigExpression
from monai.bundle.config_parser import ConfigParser
from monai.bundle.reference_resolver import ReferenceResolver
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS

from adstage.blueprint import Blueprint
from adstage.errors import InputError
from adstage.files import read_json, resource
from adstage.preprocess.transforms import STEPS
from adstage.workflow.config_text import FROM_PYTHON, LEFT_OUT, PATHS, as_json, is_plain_text, without_paths
from adstage.workflow.options import Options

RUN_IDS = ("initialize", "run", "finalize")
NAMES = ("classes", "scores", "inputs", "teacher", "structures", "trust")
HANDED_OVER = ("config", "cohort", "recipe")  # ids whose finished objects adstage's own front ends pass in
TUNABLES = ("epochs", "batch_size", "learning_rate", "weight_decay")


def _is_section(value: object) -> bool:
    return isinstance(value, dict) and not ConfigComponent.is_instantiable(value)


def _changes(config: dict[str, Any], base: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if _is_section(value) and _is_section(base.get(name)):
            yield from _changes(value, base[name], f"{prefix}{name}::")
        elif name not in base or value != base[name]:
            yield f"{prefix}{name}", value


def _overlap(first: str, second: str) -> bool:
    """Whether one id is the other or lies inside it."""
    return f"{first}::".startswith(f"{second}::") or f"{second}::".startswith(f"{first}::")


def _is_import(value: Any) -> bool:
    statements = value if isinstance(value, list) else [value]
    return bool(statements) and all(map(ConfigExpression.is_import_statement, statements))


class RunningConfig:
    """One of the bundle's configs, with its overlays and options, in the parser that runs it.

    Args:
        name: of the file in configs/.
        run_ids: the ids that will be run.
        root: the folder of the bundle.
    """

    def __init__(
        self, name: str, parser: ConfigParser, run_ids: Collection[str] = RUN_IDS, root: Path = Path()
    ) -> None:
        self.name, self.parser, self.run_ids, self.root = name, parser, run_ids, root
        self.base = read_json(resource("configs", f"{name}.json"))

    @property
    def content(self) -> dict[str, Any]:
        """The merged config as JSON, without the bundle's metadata."""
        given = {name: value for name, value in self.parser.config.items() if name != "_meta_"}  # type: ignore[union-attr]
        handed = [name for name in HANDED_OVER if not isinstance(given.get(name), dict | str)]
        return as_json(given | {name: self.base[name] for name in handed if name in self.base})

    @property
    def changes(self) -> dict[str, Any]:
        """The ids that differ from the bundle's own file, with their values."""
        return dict(_changes(self.content, self.base))

    @property
    def changed_parts(self) -> dict[str, Any]:
        """The changes other than to options, such as a loss or a handler."""
        options = (
            *Options.model_fields,
            *PATHS,
            *NAMES,
            "meanings",
            "scheduler",
            "parent_run",
            "device",
            "bundle_root",
        )
        return {name: value for name, value in self.changes.items() if name.partition("::")[0] not in options}

    def _used_ids(self) -> set[str]:
        """Those that the job refers to, directly or not."""
        content = ConfigParser(self.content, globals=False)
        waiting, used = [name for name in self.run_ids if name in content], set()
        while waiting:
            if (name := waiting.pop()) in used:
                continue
            if name not in content:
                section = name.rpartition("::")[0]
                advice = f" An overlay that sets {section} replaces all of it: set {section}::NAME." if section else ""
                raise InputError(f"The config refers to @{name}, which it does not define.{advice}")
            used.add(name)
            referred = ReferenceResolver.find_refs_in_config(content[name], name)
            if name.endswith("::handlers") and "train::trainer" in referred:
                raise InputError(f"{name} cannot refer to @train::trainer. EarlyStopHandler gets it without that.")
            waiting += referred
        return used

    def check_all_used(self) -> None:
        """Refuse an option, or an overlay's id, that would have no effect."""
        used = self._used_ids() | {"threads", "bundle_root"}  # preflight reads one, and MONAI's tools set the other
        if "is_not_rank0" in self.parser:  # --tracking adds its settings, whether it reads them or not
            used |= DEFAULT_MLFLOW_SETTINGS["configs"].keys()  # type: ignore[attr-defined]
        base = ConfigParser(self.base, globals=False)
        for name, value in self.changes.items():
            if name.startswith("_") or _is_import(value) or any(_overlap(name, other) for other in used):
                continue
            if name in base or self.base.get(name.partition("::")[0]) == {}:
                raise InputError(
                    f"{name} would have no effect, since an overlay replaces the part that reads it. "
                    f"Drop it, or refer to it there as @{name}."
                )
            known = [*self.base, *(f"{top}::{inner}" for top, v in self.base.items() if _is_section(v) for inner in v)]
            near = get_close_matches(name, known, 1, 0.7) or [own for own in known if own.endswith(f"::{name}")]
            guess = f" Did you mean --{near[0]}?" if near else ""
            raise InputError(f"There is no option --{name}: nothing in {self.name}.json uses that id.{guess}")

    def declaration(self, part: Any) -> tuple[Callable[..., Any], dict[str, Any]] | None:
        """The constructor and the arguments with which the config built this object; None if it has no ``_target_``."""
        if isinstance(part, partial):
            return part.func, part.keywords
        resolver = self.parser.ref_resolver
        for name, built in resolver.resolved_content.items():
            if built is part and isinstance(component := resolver.items.get(name), ConfigComponent):
                target = component.resolve_module_name()
                return locate(target) if isinstance(target, str) else target, component.resolve_args()  # type: ignore[return-value]
        return None

    def blueprint(self, part: Any, where: str) -> Blueprint:
        """How a model stores this part of the id ``where``."""
        if isinstance(part, STEPS) and is_dataclass(part):
            return Blueprint.of(type(part), asdict(part))
        if (declared := self.declaration(part)) is None:
            raise InputError(f"A model cannot store the {type(part).__name__} in {where}. Declare it with _target_.")
        return Blueprint.of(*declared)

    def blueprints(self, parts: Sequence[Any], where: str) -> list[Blueprint]:
        return [self.blueprint(part, where) for part in parts]

    def built(self, name: str) -> Any:
        """What an id has been resolved to, or None. Asking does not count as using it."""
        return self.parser.ref_resolver.resolved_content.get(name)

    def describe(self, part: Any) -> str:
        """A part's name, with those of its arguments that are plain and no paths."""
        if isinstance(part, Blueprint):
            return str(replace(part, arguments=without_paths(part.arguments, None)))
        _, arguments = self.declaration(part) or (None, {})
        plain = {name: value for name, value in as_json(arguments).items() if FROM_PYTHON not in str(value)}
        return self.describe(Blueprint(type(part).__name__, plain))

    def resolved(self) -> dict[str, Any]:
        """The content with the numbers that the recipe chose. It runs as it is, without overlays or options."""
        chosen = {name: self.built(name) for name in self._used_ids().intersection(TUNABLES)}
        return self.content | as_json({name: value for name, value in chosen.items() if value is not None})

    def shareable(self) -> dict[str, Any]:
        """Without paths, and without the text in ids of an overlay's own, such as a list of people to leave out."""
        content = self.resolved()
        texts = [name for name in content.keys() - self.base.keys() if is_plain_text(content[name])]
        return without_paths(content | dict.fromkeys(texts, LEFT_OUT), self.base)
