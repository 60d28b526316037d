import ast
import json
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pydoc import locate

from support import ROOT

BASE = ["errors", "files", "host", "blueprint", "ledger", "notes", "machine"]
PACKAGES = ["cohort", "preprocess", "anatomy", "features", "data", "networks", "model", "stats", "fitting", "explain"]
LAYERS = [*BASE, *PACKAGES, "handlers", "report", "importers", "workflow", "study", "label", "api", "cli", "__main__"]
PACKAGE = ROOT / "custom" / "adstage"
CONFIGS = sorted((ROOT / "configs").glob("*.json"))


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)


def own_names_in(config):
    """Targets, and whatever an expression imports or calls."""
    return re.findall(r"adstage(?:\.\w+)+", config.read_text())


def uses():
    """The layers that each layer uses. What a config names is used by workflow, which runs the configs."""
    named = [("workflow", name) for config in CONFIGS for name in own_names_in(config)]
    for path in PACKAGE.rglob("*.py"):
        named += [(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), name) for name in imported_names(path)]
    found = defaultdict(set)
    for layer, name in named:
        package, _, used = name.partition(".")
        if package == "adstage" and layer != "__init__":
            found[layer] |= {used.partition(".")[0]} - {layer, "__version__", ""}
    return found


def test_imports_and_the_configs_targets_go_one_way():
    found = uses()
    TopologicalSorter(found).prepare()  # raises on a cycle
    for layer, used in found.items():
        assert used <= set(LAYERS[: LAYERS.index(layer)]), layer
    assert not found["networks"]
    assert {layer for layer, used in found.items() if "study" in used} <= {"api", "cli"}


def test_every_own_target_exists():
    assert [name for config in CONFIGS for name in own_names_in(config) if locate(name) is None] == []


def test_no_object_is_declared_twice_in_a_config():
    def components(value):
        if isinstance(value, dict) and "_target_" in value:
            yield json.dumps(value, sort_keys=True)
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from components(inner)

    for config in CONFIGS:
        declared = list(components(json.loads(config.read_text())))
        assert len(declared) == len(set(declared)), config.name
