"""``adstage ablate``: the papers' ablations and comparison networks, on one split."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from adstage.cohort.scans import Scan
from adstage.features.scores import usual_scores
from adstage.files import Names, PathLike, as_list, safe_name, write_json
from adstage.handlers.tracking import Tracker
from adstage.model.people import People
from adstage.notes import say
from adstage.report import charts
from adstage.report.page import Section, with_interval, write_for_paper, write_page
from adstage.report.results import BASELINES, figure_cells
from adstage.stats.baselines import baseline_scores
from adstage.stats.figures import Scored
from adstage.study.parts import Plan, scored, train_all
from adstage.workflow.enrolment import split_people
from adstage.workflow.job import job
from adstage.workflow.output import OutputFolder
from adstage.workflow.runner import Overlays, overlay_path

BLOCKS: dict[str, dict[str, dict[str, Any]]] = {
    "xfasnet": {
        "small branch": {"variant": "small"},
        "large branch": {"variant": "large"},
        "both branches": {"variant": "dual"},
        "both with fusion": {"variant": "fusion"},
        "both with attention": {"variant": "attention"},
    },
    "gscanet": {
        "neither block": {"self_calibration": False, "attention": False},
        "self-calibration only": {"attention": False},
        "attention only": {"self_calibration": False},
    },
}


def _variants(plan: Plan, compare: Names) -> dict[str, dict[str, Any]]:
    """Each variant's changes to the options. The full network comes first, and networks are compared alone."""
    inputs = plan.model.recipe.inputs
    variants: dict[str, dict[str, Any]] = {"full": {}}
    is_declared = {"network", "network_def"} & plan.config.changes.keys()  # then it has no switches for its blocks
    for name, switches in ({} if is_declared else BLOCKS[plan.settings.model]).items():
        variants[name] = {f"network_options::{switch}": value for switch, value in switches.items()}
    if plan.settings.model == "gscanet":
        if "scores" not in inputs and usual_scores(plan.enrolled.scans):
            inputs = [*inputs, "scores"]
            variants["full with scores"] = {"inputs": inputs}
        for name in inputs if len(inputs) > 1 else ():
            variants[f"{name} alone"] = {"inputs": name} | ({} if name == "scores" else {"scores": None})
    ours: dict[str, Any] = {name: None for name in plan.options if name.startswith("network_options::")}
    ours["network_options"] = {}  # another network has no use for them
    variants |= {Path(name).stem: {"overlays": [overlay_path(name)], **ours} for name in as_list(compare)}
    recipe = plan.model.recipe
    alone: dict[str, Any] = {"linear": 0}
    whole: dict[str, dict[str, Any]] = {"full with the linear model": {}} if recipe.linear else {}
    if recipe.is_stacked:  # X-FASNet reads scores only through a stack
        alone |= {"structures": (), "age_curve": False} | ({"scores": None} if plan.settings.model == "xfasnet" else {})
        whole = {"the whole recipe": {}}
    return {name: changes | alone for name, changes in variants.items()} | whole


def _row(name: str, size: object, result: Scored, full: Scored) -> dict[str, Any]:
    paired = result is not full and np.array_equal(result.subjects, full.subjects)
    change = with_interval(result.lead_over(full)["auc"], signed=True) if paired else ""
    cells = figure_cells(result.intervals())
    return {
        "Variant": name,
        "Parameters": size,
        "Scans": len(result.labels),
        **cells,
        "AUC minus the full network's": change,
    }


def _scored(test: Sequence[Scan], classes: list[str], found: dict[str, np.ndarray]) -> Scored:
    scans = [scan for scan in test if scan.name in found]
    return scored(scans, classes, np.array([[found[scan.name] for scan in scans]]))


def ablate(*, out: PathLike, compare: Names = None, overlays: Overlays = (), **options: Any) -> None:
    """Train every variant on one split, resuming if stopped. ``compare`` names overlays of other networks."""
    folder = OutputFolder(out, "ablate")
    folder.check()
    plan = Plan.of(options, overlays)
    recipe, variants = plan.model.recipe, _variants(plan, compare)
    fractions = {name: plan.config.parser.get_parsed_content(name) for name in ("test_fraction", "val_fraction")}
    sides = split_people(plan.enrolled, recipe, **fractions, seed=plan.seed, parent=None, notes=plan.notes)
    drawn = {scan.name: scan.split for scan in (*(scan for scan, _ in sides.excluded), *sides.scans)}
    scans = [replace(scan, split=drawn[scan.name]) for scan in plan.enrolled.scans] + plan.enrolled.young_scans
    tracker = Tracker(f"ablate {plan.model.name}", plan.parameters)
    with job(folder, plan.config, tracker, identity=plan.identity()):
        parts = {
            name: plan.part(
                folder.path / "variants" / safe_name(name).replace(" ", "_"),
                scans,
                tracker.run_id,
                explain=2,
                **changes,
            )
            for name, changes in variants.items()
        }
        train_all(list(parts.values()), options.get("scheduler"), "Variants")

        test = [item.scan for item in sides.side("test")]
        results = {
            name: _scored(test, recipe.classes, part.probabilities(recipe.classes)) for name, part in parts.items()
        }
        rows, sections, full = [], [], results["full"]
        for name, result in results.items():
            size = sum(weights.numel() for weights in parts[name].model().build().parameters())
            rows.append(_row(name, f"{size:,}", result, full))
            matrix = charts.confusion_matrix(
                result.confusion_matrix().tolist(), recipe.classes, name=f"confusion_{parts[name].folder.name}"
            )
            sections.append(Section(name, pictures=[matrix, *parts[name].examples()]))
        simple = baseline_scores(
            sides.people("train", "val"), People.of(sides.side("test"), sides.columns), recipe.classes
        )
        baselines = {name: replace(full, scores=s[None], predicted=p[None]) for name, (s, p) in simple.items()}
        rows += [_row(f"baseline: {BASELINES[name]}", "", result, full) for name, result in baselines.items()]

        text = (
            "One split and one seed. Brackets are 95% bootstrap intervals over the test people; differences are paired."
        )
        sections.insert(0, Section("Ablation", text, {"": rows}))
        metrics = {name: result.summary(recipe.classes, recipe.split) for name, result in results.items()}
        others = {
            "baselines": {name: result.intervals() for name, result in baselines.items()},
            "simulated": recipe.simulated,
        }
        write_json(folder.file("metrics.json"), {"variants": metrics, **others})
        write_for_paper(folder, sections)
        title, lead = f"{plan.model.name}: ablation", f"{len(parts)} variants on {len(set(full.subjects))} test people."
        write_page(folder.file("report.html"), title, lead, sections, plan.notes.texts, simulated=recipe.simulated)
        for row in rows:
            say(f"{row['Variant']:32} AUC {row['AUC']}")
