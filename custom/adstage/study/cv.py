"""``adstage cv``: repeated stratified k-fold by person, or one site left out at a time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from adstage.cohort.audit import check_leaks
from adstage.cohort.scans import Scan
from adstage.cohort.splits import person_folds
from adstage.errors import InputError
from adstage.files import PathLike, write_csv
from adstage.handlers.tracking import Tracker
from adstage.host import process_as_found
from adstage.model.people import People
from adstage.model.recipe import Recipe
from adstage.model.store import ensemble
from adstage.model.vetting import learn, vetted
from adstage.report import charts
from adstage.report.page import Section
from adstage.report.predictions import prediction_table
from adstage.report.results import cohort_section, demographics, figure_cells, result_sections
from adstage.stats.baselines import baseline_scores
from adstage.stats.figures import Scored
from adstage.study.parts import Part, Plan, held_out, scored, train_all
from adstage.study.young import deal_young, young_figures, young_predictions, young_section
from adstage.workflow.enrolment import Enrolment, held_against
from adstage.workflow.job import job
from adstage.workflow.options import check_options
from adstage.workflow.output import OutputFolder
from adstage.workflow.results import Result, compile_metrics, with_performance, write_study
from adstage.workflow.runner import Overlays
from adstage.workflow.staging import staged

EXAMPLES = 6  # maps, from the first fold
DEVELOPMENT = "The recipe was tuned on these people, so these figures are a development estimate and may flatter it."


def _shuffled(scans: Sequence[Scan], seed: int) -> list[Scan]:
    """Each person with another person's first label."""
    first = {scan.subject: scan.label for scan in reversed(scans)}
    people = sorted(first)
    drawn = dict(zip(people, np.random.default_rng(seed).permutation(people), strict=True))
    return [replace(scan, label=first[drawn[scan.subject]]) for scan in scans]


def _site_folds(scans: Sequence[Scan]) -> dict[str, str]:
    if blank := [scan.subject for scan in scans if not scan.cells["site"]]:
        raise InputError(f"--by-site needs a site for everyone, and {blank[0]} has none.")
    sites = {scan.subject: scan.cells["site"] for scan in reversed(scans)}  # a person stays with their first site
    if len(set(sites.values())) < 2:
        raise InputError("--by-site needs two or more sites.")
    return sites


def _baselines(enrolled: Enrolment, folds: np.ndarray, recipe: Recipe) -> dict[str, Scored]:
    """Out-of-fold scores of each baseline that every fold can fit. ``folds`` is (repeats, scans)."""
    classes = recipe.classes
    scores: dict[str, np.ndarray] = defaultdict(lambda: np.full((*folds.shape, len(classes)), np.nan))
    predicted: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(folds.shape, int))
    for repeat, assigned in enumerate(folds):
        for held in (assigned == fold for fold in np.unique(assigned)):
            sides = [[enrolled.items[i] for i in np.flatnonzero(side)] for side in (~held, held)]
            if recipe.scores:  # the baselines read the numbers that this fold's network read
                fold_recipe = replace(recipe, known=learn(sides[0], recipe))
                sides = [[replace(item, scan=vetted(item, fold_recipe).scan) for item in side] for side in sides]
            trained, tested = (People.of(side, enrolled.columns) for side in sides)
            for name, found in baseline_scores(trained, tested, classes).items():
                scores[name][repeat, held], predicted[name][repeat, held] = found
    return {n: scored(enrolled.scans, classes, s, predicted[n]) for n, s in scores.items() if np.isfinite(s).all()}


def _fold_section(
    parts: Sequence[Part], enrolled: Enrolment, names: np.ndarray, pooled: Scored, classes: list[str]
) -> Section:
    groups = {str(n): [s for s, own in zip(enrolled.scans, names, strict=True) if own == n] for n in np.unique(names)}
    rows = []
    for name in np.unique(names):
        fold = pooled.where(names == name)
        rows.append({"Fold": name, "People": len(set(fold.subjects)), **figure_cells(fold.intervals())})
    tables = {"Figures by fold": rows, "Demographics by fold": demographics(groups, classes)}
    curves = charts.learning_curves([part.history() for part in parts[:10]])
    return Section("Folds", "The people of each fold of the first repeat.", tables, [curves, *parts[0].examples()])


def _fold_parts(
    plan: Plan, scans: Sequence[Scan], names: np.ndarray, young_folds: np.ndarray, folder: Path, run_id: str
) -> list[list[Part]]:
    """For each repeat, a training for each fold. ``names`` is (repeats, scans), and ``young_folds`` likewise."""
    parts: list[list[Part]] = [[] for _ in names]
    asked = plan.config.parser.get_parsed_content("explain")
    examples = EXAMPLES if asked is None else min(asked, EXAMPLES)
    for repeat, assigned in enumerate(names):
        for number, fold in enumerate(np.unique(assigned)):
            split = [replace(s, split="test" if own == fold else "") for s, own in zip(scans, assigned, strict=True)]
            split += compress(plan.enrolled.young_scans, young_folds[repeat] != fold)
            seed, explain = plan.seed + 1000 * repeat + number, 0 if repeat or number else examples
            where = folder / "folds" / f"r{repeat}-f{number}"
            parts[repeat].append(plan.part(where, split, run_id, recipe=plan.model.recipe, seed=seed, explain=explain))
    return parts


def _write_results(
    folder: OutputFolder,
    plan: Plan,
    enrolled: Enrolment,
    parts: list[list[Part]],
    names: np.ndarray,
    young_folds: np.ndarray,
    design: dict[str, Any],
    tracker: Tracker,
) -> dict[str, Any]:
    """Pool the folds' predictions, write the study with its ensemble, and return its metrics."""
    recipe, notes = plan.model.recipe, plan.notes
    every = [part for repeat_parts in parts for part in repeat_parts]
    found = [{k: v for part in own for k, v in part.probabilities(recipe.classes).items()} for own in parts]
    tested = np.array([all(scan.name in own for own in found) for scan in enrolled.scans])
    reasons = {name: reason for part in every for name, reason in part.exclusions().items()}
    known, folds = learn(enrolled.items + enrolled.young, recipe), np.unique(names)
    enrolled.everyone().save(folder)
    enrolled = enrolled.without({scan.name: reasons[scan.name] for scan in compress(enrolled.scans, ~tested)}, notes)
    scans, names = enrolled.scans, names[:, tested]
    pooled = scored(scans, recipe.classes, np.array([[own[scan.name] for scan in scans] for own in found]))
    warned = held_against(enrolled, replace(known, likeness=None, voxel_mm=0), recipe, notes).items
    tables = [
        prediction_table(warned, own, recipe).assign(repeat=r, fold=names[r]) for r, own in enumerate(pooled.scores)
    ]
    write_csv(folder.file("predictions.csv"), pd.concat(tables))
    enrolled.write_exclusions(folder)

    baselines = _baselines(enrolled, names, recipe)
    if recipe.age_curve:
        baselines["without_age"] = scored(
            scans, recipe.classes, held_out(parts, folds, enrolled.items, names, with_age=False)
        )
    metrics = compile_metrics(plan.model, scans, pooled, baselines, notes) | design
    young_sections = []
    if enrolled.young:
        table = young_predictions(parts, folds, enrolled.young, young_folds, recipe)
        write_csv(folder.file("young_controls.csv"), table)
        metrics["young_controls"] = young_figures(table, recipe.classes[0])
        young_sections.append(young_section(metrics["young_controls"], recipe.classes[0]))
    metrics["auc_by_repeat"] = [scored(scans, recipe.classes, own[None]).values()["auc"] for own in pooled.scores]
    basis = f"in cross-validation on {metrics['n']} people"
    if design["shuffled_labels"]:
        basis += " with shuffled labels"
    if design["development"]:
        basis += " (a development estimate)"
    model, network = ensemble([part.model() for part in every])
    with_performance(model.knowing(known), metrics, basis).save(folder, network)
    sections = [
        *result_sections(metrics, pooled, baselines),
        *young_sections,
        cohort_section(scans, enrolled.excluded, {"all": scans}, recipe.classes, enrolled.young_scans),
        _fold_section(every, enrolled, names[0], pooled, recipe.classes),
    ]
    kind = "leaving out each site" if design["by_site"] else f"{design['folds']}-fold cross-validation"
    if len(parts) > 1:
        kind += f", {len(parts)} repeats"
    write_study(folder, f"{plan.model.name}: {kind}", metrics, sections, notes, tracker)
    return metrics


def cross_validate(
    *,
    out: PathLike,
    data: Any = None,
    folds: int = 10,
    repeats: int = 1,
    by_site: bool = False,
    shuffle_labels: bool = False,
    development: bool = False,
    overlays: Overlays = (),
    **options: Any,
) -> Result:
    """Run the study, resuming it if it was stopped. Other options are those of train.json."""
    check_options({"folds": folds, "repeats": repeats})
    folder = OutputFolder(out, "cv")
    folder.check()
    with process_as_found(), staged(data) as files:
        plan = Plan.of(options | {"data": files}, overlays)
        if plan.model.recipe.split == "slice" or plan.settings.parent is not None:
            raise InputError(
                "Cross-validation always goes by person, and from no other run: drop --split and --init_from."
            )
        enrolled = plan.enrolled
        if shuffle_labels:
            enrolled = enrolled.with_scans(_shuffled(enrolled.scans, plan.seed))
            plan.notes.add(
                "The labels were shuffled between people: this is a control, and its AUC should be near 0.5."
            )
        if development:
            plan.notes.add(DEVELOPMENT)
        scans, young = enrolled.scans, enrolled.young_scans
        dealt: list[Any] = [
            _site_folds(scans) if by_site else person_folds(scans, folds=folds, seed=(plan.seed, r))
            for r in range(repeats)
        ]
        names = np.array([[assigned[scan.subject] for scan in scans] for assigned in dealt])
        young_folds = deal_young(young, np.unique(names), repeats, by_site, plan.seed)
        check_leaks(enrolled.everyone().twins(), {s.subject: f"person {n}" for n, s in enumerate(scans + young, 1)})

        design = {
            "folds": len(np.unique(names)),
            "repeats": repeats,
            "by_site": by_site,
            "shuffled_labels": shuffle_labels,
        }
        tracker = Tracker(f"cv {plan.model.name}", plan.parameters | design)
        with job(folder, plan.config, tracker, quiet=plan.notes.quiet, identity=plan.identity(design, names.tolist())):
            parts = _fold_parts(plan, scans, names, young_folds, folder.path, tracker.run_id)
            train_all([part for own in parts for part in own], options.get("scheduler"), "Folds")
            metrics = _write_results(
                folder, plan, enrolled, parts, names, young_folds, design | {"development": development}, tracker
            )
    return Result(metrics, folder.path)
