"""metrics.json and the report, for a training, an evaluation or a cross-validation."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from adstage.cohort.cohort import Cohort
from adstage.cohort.demographics import sex_of
from adstage.cohort.scans import Scan
from adstage.data.prepared import Prepared
from adstage.data.views import Views, transform_of
from adstage.files import write_csv, write_json
from adstage.handlers.checkpoints import Checkpoints
from adstage.handlers.evaluator import ScanEvaluator
from adstage.handlers.tracking import Tracker
from adstage.ledger import Ledger
from adstage.model.people import People
from adstage.model.store import Model
from adstage.networks.classifier import Classifier
from adstage.notes import Notes, say
from adstage.report import charts
from adstage.report.page import Section, write_for_paper, write_page
from adstage.report.predictions import prediction_table
from adstage.report.results import cohort_section, headline, result_sections
from adstage.report.scan import ScanReports
from adstage.stats.baselines import baseline_scores
from adstage.stats.figures import FIGURES, Scored, reliability
from adstage.stats.scores import ScanScores, score
from adstage.workflow.enrolment import SHARED, Enrolment, write_split

MAX_SITES = 80


class Result(NamedTuple):
    """A finished job: the content of its metrics.json, in which a figure is ``{"value", "ci"}``, and its folder."""

    metrics: dict[str, Any]
    folder: Path


def _subgroups(scans: Sequence[Scan]) -> dict[str, np.ndarray]:
    sexes = [sex_of(scan) or scan.cells["sex"].lower() if "sex" in scan.numbers else "" for scan in scans]
    columns = {
        "sex": np.array(sexes),
        "site": np.array([scan.cells.get("site", "") for scan in scans]),
    }
    groups = {
        f"{name} {value}": values == value
        for name, values in columns.items()
        for value in sorted(set(values) - {""})[:MAX_SITES]
    }
    ages = np.array([scan.numbers.get("age", np.nan) for scan in scans])
    if np.isfinite(ages).any():
        middle = round(np.nanmedian(ages))
        groups |= {f"age under {middle}": ages < middle, f"age {middle} or more": ages >= middle}
    return {name: chosen for name, chosen in groups.items() if 0 < chosen.sum() < len(scans)}


def compile_metrics(
    model: Model, scans: Sequence[Scan], scored: Scored, baselines: Mapping[str, Scored], notes: Notes
) -> dict[str, Any]:
    """The content of metrics.json. It holds nothing about any one person, so it can be shared."""
    recipe = model.recipe
    metrics = scored.summary(recipe.classes, recipe.split)
    if absent := [name for name, figures in metrics["per_class"].items() if not figures["n"]]:
        notes.add(f"No test scan is {' or '.join(absent)}, so those figures are undefined and left out of the means.")
    groups = {name: scored.where(chosen) for name, chosen in _subgroups(scans).items()}
    return metrics | {
        "baselines": {name: s.intervals() | {"difference": scored.lead_over(s)} for name, s in baselines.items()},
        "subgroups": {name: {"n": len(set(s.subjects)), **s.intervals()} for name, s in groups.items()},
        "calibration": reliability(scored),
        "model": model.name,
        "inputs": recipe.inputs,
        "simulated": recipe.simulated or any(scan.is_simulated for scan in scans),
        **({"warning": SHARED} if SHARED in notes.texts else {}),
    }


def with_performance(model: Model, metrics: Mapping[str, Any], basis: str) -> Model:
    return replace(
        model, performance={"basis": basis, **{name: metrics[name] for name in ("n", *FIGURES, "baselines")}}
    )


def write_study(
    folder: Ledger, title: str, metrics: dict[str, Any], sections: Sequence[Section], notes: Notes, tracker: Tracker
) -> None:
    write_json(folder.file("metrics.json"), metrics)
    write_for_paper(folder, sections)
    write_page(
        folder.file("report.html"), title, headline(metrics), sections, notes.texts, simulated=metrics["simulated"]
    )
    tracker.log({f"test_{name}": metrics[name]["value"] for name in FIGURES})
    if not notes.quiet:
        say(headline(metrics))


def _held_out(
    model: Model,
    rescore: Callable[[Views], ScanScores],
    scores: ScanScores,
    trained: People | None,
    columns: list[str],
    notes: Notes,
) -> tuple[dict[str, Any], list[Section]]:
    items, scored = scores.views.items, scores.scored()
    found = baseline_scores(trained, People.of(items, columns), model.recipe.classes)
    baselines = {name: replace(scored, scores=s[None], predicted=p[None]) for name, (s, p) in found.items()}
    if model.recipe.age_curve:
        baselines["without_age"] = rescore(model.recipe.views_without_age(items)).scored()
    metrics = compile_metrics(model, [item.scan for item in items], scored, baselines, notes)
    return metrics, result_sections(metrics, scored, baselines)


def finish_training(
    network: Classifier,
    scores: ScanScores,
    *,
    folder: Ledger,
    model: Model,
    parent: Model | None,
    cohort: Cohort,
    enrolled: Enrolment,
    checkpoints: Checkpoints,
    reports: ScanReports,
    notes: Notes,
    tracker: Tracker,
    report: bool,
) -> Result:
    """Write a run folder. Without ``report``, as for a fold, the figures are left to whoever pools the predictions."""
    history, trained = checkpoints.progress.history, enrolled.people("train", "val").with_young(enrolled.young)
    model = model.knowing(enrolled.known)
    write_split(folder, cohort, enrolled)
    enrolled.write_exclusions(folder)
    write_csv(folder.file("history.csv"), pd.DataFrame(history))
    write_csv(folder.file("predictions.csv"), prediction_table(scores.views.items, scores.probabilities, model.recipe))
    earlier = People.load(parent.folder) if parent else None
    (trained if earlier is None else trained + earlier).save(folder)
    if not report:
        tracker.log({f"test_{name}": value for name, value in scores.scored().values().items()})
        examples = {picture.caption: base64.b64encode(picture.content).decode() for picture in reports.gallery}
        write_json(folder.file("gradcam/examples.json"), examples)
        model.save(folder, network)
        return Result({}, folder.path)
    metrics, results = _held_out(model, partial(score, network), scores, trained, enrolled.columns, notes)
    tested = "slices of people whom it had seen in training" if model.recipe.split == "slice" else "held-out people"
    with_performance(model, metrics, f"on {metrics['n']} {tested}").save(folder, network)
    sides = {name: [item.scan for item in enrolled.side(name)] for name in ("train", "val", "test")}
    settings = [{"Setting": name, "Value": value} for name, value in tracker.parameters.items()]
    sections = [
        *results,
        reports.summary(),
        cohort_section(enrolled.scans, enrolled.excluded, sides, model.recipe.classes, enrolled.young_scans),
        Section("Training", "", {"": settings}, [charts.learning_curves([history], checkpoints.best["epoch"])]),
    ]
    write_study(folder, f"{model.name}: training run", metrics, sections, notes, tracker)
    return Result(metrics, folder.path)


def finish_evaluation(
    scores: ScanScores,
    *,
    evaluator: ScanEvaluator,
    folder: Ledger,
    model: Model,
    prepared: Sequence[Prepared],
    enrolled: Enrolment,
    reports: ScanReports,
    notes: Notes,
    tracker: Tracker,
) -> Result:
    refused = [item for item in prepared if item.status != "ok"]
    write_csv(
        folder.file("predictions.csv"), prediction_table(enrolled.items + refused, scores.probabilities, model.recipe)
    )
    enrolled.write_exclusions(folder)

    def rescore(views: Views) -> ScanScores:
        return score(evaluator.network, views.through(transform_of(evaluator.views_loader) or dict))

    metrics, results = _held_out(model, rescore, scores, People.load(model.folder), enrolled.columns, notes)
    metrics["evaluator"] = json.loads(
        json.dumps(evaluator.state.metrics, default=lambda values: values.tolist()), parse_constant=lambda _: None
    )
    cohort = cohort_section(enrolled.scans, enrolled.excluded, {"scored": enrolled.scans}, model.recipe.classes)
    write_study(folder, f"{model.name}: evaluation", metrics, [*results, reports.summary(), cohort], notes, tracker)
    return Result(metrics, folder.path)
