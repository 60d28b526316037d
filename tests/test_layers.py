import ast

from support import ROOT

LAYERS = [
    *(
        "errors",
        "files",
        "ledger",
        "notes",
        "machine",
        "cohort",
        "preprocess",
        "features",
        "networks",
        "model",
        "handlers",
    ),
    *("report", "importers", "workflow", "study", "label", "cli", "__main__"),
]
PACKAGE = ROOT / "custom" / "adstage"


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names):
                if name[0] == "adstage" and name[1:] and name[1] in LAYERS:
                    yield name[1]


def test_imports_go_one_way():
    for path in PACKAGE.rglob("*.py"):
        if (layer := path.relative_to(PACKAGE).parts[0].removesuffix(".py")) != "__init__":
            allowed = [layer] if layer == "networks" else LAYERS[: LAYERS.index(layer) + 1]
            allowed = [name for name in allowed if name != "study" or layer in ("study", "cli")]
            assert set(imported_layers(path)) <= set(allowed), path
