"""``adstage cv``: repeated stratified k-fold by person, or one site left out at a time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from adstage.cohort.audit import check_leaks
from adstage.cohort.scans import Scan
from adstage.cohort.splits import person_folds
from adstage.errors import InputError
from adstage.files import write_csv
from adstage.handlers.statistics import Scored
from adstage.handlers.tracking import Tracker
from adstage.model.people import People
from adstage.model.recipe import Recipe
from adstage.model.store import ensemble
from adstage.model.vetting import learn, vetted
from adstage.notes import say
from adstage.report import charts
from adstage.report.page import Section
from adstage.report.predictions import prediction_table
from adstage.report.results import cohort_section, demographics, figure_cells, result_sections
from adstage.study.baselines import baseline_scores
from adstage.study.parts import Part, Plan, scored, train_all
from adstage.study.results import compile_metrics, with_performance, write_study
from adstage.workflow.enrolment import Enrolment, held_against
from adstage.workflow.output import OutputFolder
from adstage.workflow.preflight import whole_number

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


def cross_validate(
    *,
    out: object,
    folds: int = 10,
    repeats: int = 1,
    by_site: bool = False,
    shuffle_labels: bool = False,
    development: bool = False,
    overlays: Sequence[object] = (),
    **options: Any,
) -> None:
    """Run the study, resuming it if it was stopped. Other options are those of train.json."""
    whole_number("folds", folds, 2), whole_number("repeats", repeats)
    if options.get("split") == "slice" or options.get("init_from"):
        raise InputError("Cross-validation always goes by person and from fresh weights: drop --split and --init_from.")
    folder = OutputFolder(out, "cv")
    folder.check()
    plan = Plan.of(options, overlays)
    enrolled, notes, recipe = plan.enrolled, plan.notes, plan.model.recipe
    if shuffle_labels:
        enrolled = enrolled.with_scans(_shuffled(enrolled.scans, plan.seed))
        notes.add("The labels were shuffled between people: this is a control, and its AUC should be near 0.5.")
    notes.add(*[DEVELOPMENT] * development)
    scans = enrolled.scans
    dealt: list[Any] = [
        _site_folds(scans) if by_site else person_folds(scans, folds=folds, seed=(plan.seed, r)) for r in range(repeats)
    ]
    names = np.array([[assigned[scan.subject] for scan in scans] for assigned in dealt])
    seen = enrolled.people()
    check_leaks(seen.twins(), {scan.subject: f"person {n}" for n, scan in enumerate(scans, 1)})

    design = {"folds": len(np.unique(names)), "repeats": repeats, "by_site": by_site, "shuffled_labels": shuffle_labels}
    tracker = Tracker(f"cv {plan.model.name}", plan.parameters | design)
    with folder.claimed(plan.identity(design)), tracker.running():
        parts: list[list[Part]] = [[] for _ in names]
        for repeat, assigned in enumerate(names):
            for number, fold in enumerate(np.unique(assigned)):
                split = [
                    replace(s, split="test" if own == fold else "") for s, own in zip(scans, assigned, strict=True)
                ]
                seed, explain = plan.seed + 1000 * repeat + number, 0 if repeat or number else 6
                where = folder.path / "folds" / f"r{repeat}-f{number}"
                parts[repeat].append(plan.part(where, split, tracker.run_id, recipe=recipe, seed=seed, explain=explain))
        every = [part for repeat_parts in parts for part in repeat_parts]
        train_all(every, options.get("scheduler"), "Folds")

        found = [{k: v for part in own for k, v in part.probabilities(recipe.classes).items()} for own in parts]
        tested = np.array([all(scan.name in own for own in found) for scan in scans])
        reasons = {name: reason for part in every for name, reason in part.exclusions().items()}
        known = learn(enrolled.items, recipe)
        enrolled = enrolled.without({scan.name: reasons[scan.name] for scan in compress(scans, ~tested)}, notes)
        scans, names = enrolled.scans, names[:, tested]
        pooled = scored(scans, recipe.classes, np.array([[own[scan.name] for scan in scans] for own in found]))
        warned = held_against(enrolled, replace(known, likeness=None, voxel_mm=0), recipe, notes).items
        tables = [prediction_table(warned, own, recipe) for own in pooled.scores]
        write_csv(
            folder.file("predictions.csv"), pd.concat(t.assign(repeat=r, fold=names[r]) for r, t in enumerate(tables))
        )
        enrolled.write_exclusions(folder)
        seen.save(folder)
        model, network = ensemble([part.model() for part in every])
        model = model.knowing(known)
        baselines = _baselines(enrolled, names, recipe)
        metrics = compile_metrics(plan.model, scans, pooled, baselines, notes) | design | {"development": development}
        metrics["auc_by_repeat"] = [scored(scans, recipe.classes, own[None]).values()["auc"] for own in pooled.scores]
        basis = f"in cross-validation on {metrics['n']} people{' with shuffled labels' * shuffle_labels}"
        with_performance(model, metrics, basis + " (a development estimate)" * development).save(folder, network)
        sections = [
            *result_sections(metrics, pooled, baselines),
            cohort_section(scans, enrolled.excluded, {"all": scans}, recipe.classes),
            _fold_section(every, enrolled, names[0], pooled, recipe.classes),
        ]
        kind = "leaving out each site" if by_site else f"{folds}-fold cross-validation"
        write_study(
            folder,
            f"{plan.model.name}: {kind}" + f", {repeats} repeats" * (repeats > 1),
            metrics,
            sections,
            notes,
            tracker,
        )
        tracker.log_files(folder)
    say(f"Report: {folder.path / 'report.html'}")
