"""``adstage export``: a model as a bundle in the MONAI model zoo's form, with no per-person data."""

import re
import shutil
import tempfile
import warnings
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import adstage
from adstage.errors import InputError
from adstage.files import Names, PathLike, as_path, read_json, resource, safe_name, write_json, write_text
from adstage.host import silenced
from adstage.ledger import LEDGER, Ledger
from adstage.model.recipe import Recipe
from adstage.model.store import Model, for_inference, open_model
from adstage.notes import say
from adstage.report.page import Section, write_page
from adstage.report.results import BASELINES, figure_cells
from adstage.report.sheet import accuracy_sentence
from adstage.stats.figures import FIGURES


def _inert(text: str) -> str:
    """The config parser reads metadata too, and would run or resolve text that starts with $, @ or %."""
    return f" {text}" if text.startswith(("$", "@", "%")) else text


def _tensor(kind: str, form: str, names: list[str], shape: list[int], span: list[float]) -> dict[str, Any]:
    described = {"type": kind, "format": form, "num_channels": len(names), "spatial_shape": shape, "dtype": "float32"}
    channels = {str(number): _inert(name) for number, name in enumerate(names)}
    return described | {"value_range": span, "is_patch_data": False, "channel_def": channels}


def _input_channels(recipe: Recipe) -> list[str]:
    count = recipe.input_shape[0]
    return recipe.channel_names if count == len(recipe.channel_names) else [f"channel {n}" for n in range(count)]


def metadata_of(model: Model) -> dict[str, Any]:
    """The bundle's metadata, with this model's tensors and figures and the versions that are installed."""
    recipe, metadata = model.recipe, read_json(resource("configs", "metadata.json"))
    inputs = {"image": _tensor("image", "magnitude", _input_channels(recipe), list(recipe.input_shape[1:]), [])}
    if recipe.numeric_names:
        inputs["numeric"] = _tensor("tuples", "raw", recipe.numeric_names, [], [])
    figures = {name: model.performance.get(name, {}).get("value") for name in FIGURES}
    return metadata | {
        "monai_version": version("monai"),
        "pytorch_version": version("torch").partition("+")[0],
        "numpy_version": version("numpy"),
        "required_packages_version": {name: version(name) for name in metadata["required_packages_version"]},
        "description": f"A trained adstage model, {model.name}, for {recipe}.",
        "data_source": "simulated" if recipe.simulated else "See the model card.",
        "eval_metrics": {name: value for name, value in figures.items() if value is not None},
        "network_data_format": {
            "inputs": inputs,
            "outputs": {"pred": _tensor("logits", "classes", recipe.classes, [], [])},
        },
    }


def _inference_config(model: Model) -> dict[str, Any]:
    """inference.json with the network spelled out. Nothing of ours runs before MONAI adds the bundle to the path."""
    config = read_json(resource("configs", "inference.json"))
    del config["initialize"]
    return config | {
        "bundle_root": "$@config.root",
        "run_dir": "@bundle_root",
        "trust": list(model.doubts) or None,
        "network_def": {
            "_target_": "adstage.networks.classifier.Classifier",
            "network": {"_target_": model.network.target, "_mode_": "callable", **model.network.arguments},
            **model.classifier_arguments,
        },
    }


def _markdown(text: object) -> str:
    return re.sub(r"([\\`*<>|\[\]])", r"\\\1", str(text))


def _ranges_sentence(model: Model) -> str:
    known = model.recipe.known
    spans = [
        f"{name} {known.span(name)}" for name in dict.fromkeys(["age", *model.recipe.scores]) if name in known.ranges
    ]
    return f"Trained on {', '.join(spans)}." if spans else ""


def _model_card(model: Model, name: str, rows: list[dict[str, str]]) -> str:
    table = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)] if rows else []
    lines = [
        f"# {name}",
        f"{model.name}, made with adstage {adstage.__version__}. For research only; not a diagnosis.",
        "**Trained on simulated data.** It says nothing about people." if model.recipe.simulated else "",
        f"Recipe: {_markdown(model.recipe)}.",
        _markdown(_ranges_sentence(model)),
        "## Figures",
        accuracy_sentence(model),
        "\n".join("| " + " | ".join(map(_markdown, row)) + " |" for row in table),
        "It may do worse on other scanners and populations. It carries no list of its training people, so "
        "`adstage evaluate` cannot check a cohort for overlap with them.",
        "## Use",
        "Install the packages in configs/metadata.json. Then, from any directory:",
        f"    python -m monai.bundle run inference --config_file {name}/configs/inference.json --data SCAN --out DIR",
        "The networks in models/ take a batch of views and return logits. A scan's probabilities are the softmax of "
        "the mean over its views.",
        "## Terms",
        "The code is under the Apache License 2.0. The weights are also subject to the terms of their training data. "
        "The segmenter in adstage/bundle/anatomy is for non-commercial research only; its credits are there.",
    ]
    return "\n\n".join(filter(None, lines)) + "\n"


def write_onnx(model: Model, path: Path) -> None:
    """The folded network, for any number of views."""
    network, recipe = for_inference(model, model.build(), "cpu"), model.recipe
    examples = {"image": torch.zeros(2, *recipe.input_shape)}
    if recipe.numeric_names:
        examples["numeric"] = torch.zeros(2, len(recipe.numeric_names))
    with warnings.catch_warnings(), silenced("torch.onnx"):
        warnings.simplefilter("ignore")
        names = {"input_names": list(examples), "output_names": ["pred"]}
        shapes = [{0: "views"} for _ in examples]
        program = torch.onnx.export(network, tuple(examples.values()), **names, dynamic_shapes=shapes, verbose=False)  # type: ignore[arg-type]
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path, external_data=False)


def export(
    *,
    out: PathLike,
    run_dir: PathLike | None = None,
    name: str = "adstage_model",
    onnx: bool = True,
    trust: Names = None,
) -> None:
    """Write OUT/NAME, OUT/NAME.zip and OUT/report.html."""
    model, folder = open_model(run_dir, trust), as_path(out)
    assert model.folder is not None
    network = model.load()
    if safe_name(name) != name:
        raise InputError(f"--name {name!r} cannot be a folder's name.")
    if taken := [path for path in (folder / name, folder / f"{name}.zip", folder / "report.html") if path.exists()]:
        raise InputError(f"{taken[0]} exists and is never overwritten. Choose another --out.")
    rows = [{"Method": "this model", **figure_cells(model.performance)}] if model.performance else []
    rows += [{"Method": BASELINES[n], **figure_cells(f)} for n, f in model.performance.get("baselines", {}).items()]

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        bundle = Path(scratch) / name
        model.save(Ledger(bundle, "export"), network)
        (bundle / LEDGER).unlink()
        write_json(bundle / "configs" / "inference.json", _inference_config(model))
        write_json(bundle / "configs" / "metadata.json", metadata_of(model))
        write_text(bundle / "docs" / "README.md", _model_card(model, name, rows))
        shutil.copyfile(resource("configs", "logging.conf"), bundle / "configs" / "logging.conf")
        shutil.copyfile(resource("bundle", "LICENSE"), bundle / "LICENSE")
        if run_dir is None:
            shutil.copyfile(resource("bundle", "README.md"), bundle / "docs" / "README.md")
        unwanted = shutil.ignore_patterns("__pycache__", "bundle", "configs", "importers", "label", "study", "cli.py")
        shutil.copytree(Path(adstage.__file__).parent, bundle / "adstage", ignore=unwanted)
        write_json(bundle / "adstage" / "configs" / "inference.json", _inference_config(model))  # what overlays change
        shutil.copyfile(resource("configs", "segmenter.json"), bundle / "adstage" / "configs" / "segmenter.json")
        shutil.copytree(resource("bundle", "anatomy"), bundle / "adstage" / "bundle" / "anatomy")
        if onnx and find_spec("onnxscript"):
            write_onnx(model, bundle / "models" / "model.onnx")
        elif onnx:
            say("No ONNX file was written: install adstage with its [onnx] extra.")
        Path(shutil.make_archive(str(bundle), "zip", scratch, name)).rename(folder / f"{name}.zip")
        bundle.rename(folder / name)
    section = Section("Figures", accuracy_sentence(model), {"": rows})
    write_page(
        folder / "report.html", name, f"{model.name}; {model.recipe}.", [section], simulated=model.recipe.simulated
    )
    say(f"Bundle: {folder / name} and {name}.zip")
