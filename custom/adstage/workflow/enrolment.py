"""Who takes part, and on which side: exclusions, the split, and the audit that comes before any training."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import numpy as np
import pandas as pd

from adstage.cohort.audit import check_leaks, confounds
from adstage.cohort.cohort import PATHS, Cohort
from adstage.cohort.scans import Scan
from adstage.cohort.splits import assign_splits
from adstage.data.prepared import Prepared, usable
from adstage.errors import InputError, some
from adstage.features.scores import usual_scores
from adstage.files import digest, write_csv
from adstage.ledger import Ledger
from adstage.model.known import Known, age_notes
from adstage.model.people import People
from adstage.model.recipe import Recipe
from adstage.model.store import Model
from adstage.model.vetting import learn, vetted
from adstage.notes import Notes
from adstage.workflow.young import part_young

SHARED = "Slices were split at random, so the same people are in training and test: this measures memory of people."
FRACTIONS = {"person": (0.2, 0.1), "slice": (0.3, 0.02)}  # for test and validation
UNCHECKED = "This model carries no list of its training people, so overlap with these people was not checked."


@dataclass(frozen=True)
class Enrolment:
    """The scans that are used, those left out with the reason, and the columns that the baselines read.

    The ``young`` controls are only ever trained on. They are among neither the ``items`` nor any side.
    """

    items: list[Prepared]
    excluded: list[tuple[Scan, str]]
    columns: list[str]
    known: Known = field(default_factory=Known)
    young: list[Prepared] = field(default_factory=list)
    teacher: list[str] = field(default_factory=list)

    @property
    def scans(self) -> list[Scan]:
        return [item.scan for item in self.items]

    @property
    def young_scans(self) -> list[Scan]:
        return [item.scan for item in self.young]

    def side(self, *splits: str) -> list[Prepared]:
        return [item for item in self.items if item.scan.split in splits]

    def people(self, *splits: str) -> People:
        return People.of(self.side(*splits) if splits else self.items, self.columns)

    def everyone(self) -> People:
        return self.people().with_young(self.young)

    def with_scans(self, scans: Sequence[Scan]) -> Enrolment:
        return replace(self, items=[replace(item, scan=scan) for item, scan in zip(self.items, scans, strict=True)])

    def without(self, reasons: Mapping[str, str], notes: Notes) -> Enrolment:
        """Leave out the scans that ``reasons`` names, and say so."""
        if reasons:
            notes.add(f"Left out {len(reasons)} scans: {some([f'{name} ({why})' for name, why in reasons.items()])}.")
        left_out = [(scan, reasons[scan.name]) for scan in self.scans if scan.name in reasons]
        kept = [item for item in self.items if item.scan.name not in reasons]
        return replace(self, items=kept, excluded=self.excluded + left_out)

    @property
    def data_hash(self) -> str:
        """Changes with any image, label, number or split, and reveals none of them."""
        facts = [
            (s.subject, s.label, s.split, s.cells.get("site"), list(map(s.numbers.get, self.columns + self.teacher)))
            for s in self.scans + self.young_scans
        ]
        return digest(facts, [(item.content, item.numeric) for item in self.items + self.young])

    def write_exclusions(self, folder: Ledger) -> None:
        if self.excluded:
            rows = [(scan.name, scan.subject, scan.label, reason) for scan, reason in self.excluded]
            write_csv(folder.file("exclusions.csv"), pd.DataFrame(rows, columns=["scan", "subject", "label", "reason"]))


def enrol(
    cohort: Cohort, prepared: Sequence[Prepared], recipe: Recipe, notes: Notes, young_below: float = 0
) -> Enrolment:
    """Leave out what cannot be used, and say by class what that was and what might give the label away."""
    items = usable(prepared)
    refused = [(item.scan, item.status) for item in prepared if item.status != "ok"]
    if not items:
        if not refused:
            raise InputError("No scan has a label.")
        scan, reason = refused[0]
        other = " To train on other images than T1w, name them with --image-kind." if "not a T1w" in reason else ""
        raise InputError(f"No scan can be used. {scan.name}: {reason}.{other}")
    if recipe.simulated:
        notes.add("The data are simulated.")
    for reason, count in Counter(reason for _, reason in cohort.set_aside).items():
        notes.add(f"Left out {count} scans: {reason}.")
    for label in recipe.classes:
        if lost := [f"{scan.name} ({reason})" for scan, reason in refused if scan.label == label]:
            notes.add(f"Left out {len(lost)} {label} scans: {some(lost)}.")
    items, young = part_young(items, recipe.classes[0], young_below)
    if young and all(item.scan.label != recipe.classes[0] for item in items):
        raise InputError(
            f"Every {recipe.classes[0]} is younger than every patient, so age alone gives the label away. "
            "To train all the same, add --young_below 0."
        )
    if young:
        notes.add(
            f"Young controls (up to age {max(item.scan.numbers['age'] for item in young):g}; scans: {len(young)}) are "
            f"trained on at a weight of {young[0].weight:g}, and left out of the figures."
        )
    missing = defaultdict(set)
    for item in items:
        for name in item.missing:
            missing[name].add(item.scan.name)
    if len(missing.get("functional data", ())) == len(items):
        raise InputError(f"No scan has usable functional data. {items[0].scan.name}: {'; '.join(items[0].warnings)}.")
    scans = [item.scan for item in items]
    sizes = {item.scan.name: round(2 * item.voxel_mm) for item in items if item.voxel_mm}
    notes.add(*confounds(scans, missing, {"voxel size": sizes}))
    columns = list(dict.fromkeys(["age", "sex", *(recipe.scores or usual_scores(scans))]))
    return Enrolment(items, cohort.set_aside + refused, columns, young=young, teacher=recipe.teacher)


def _draw_sides(
    enrolled: Enrolment, draw: Callable[[list[Scan]], list[Scan]], parent: Model | None, notes: Notes
) -> list[Scan]:
    """Whoever a fine-tuned model has already seen goes to training, and ``draw`` splits the others."""
    seen = np.zeros(len(enrolled.items), bool)
    if parent is not None and (earlier := People.load(parent.folder)) is not None:
        seen = earlier.recognises(enrolled.people())
    elif parent is not None:
        notes.add(UNCHECKED)
    drawn = iter(draw(list(compress(enrolled.scans, ~seen))))
    return [
        replace(s, split="train") if was_seen else next(drawn) for s, was_seen in zip(enrolled.scans, seen, strict=True)
    ]


def held_against(enrolled: Enrolment, known: Known, recipe: Recipe, notes: Notes) -> Enrolment:
    """Treat every scan as a model that knows this would: leave out unlike images, and drop unusable numbers."""
    recipe = replace(recipe, known=known)
    items = [vetted(item, recipe) for item in enrolled.items]
    for name in recipe.scores:
        pairs = zip(enrolled.scans, items, strict=True)
        if lost := [
            f"{scan.name} ({scan.cells[name]})" for scan, item in pairs if name in scan.numbers and name in item.missing
        ]:
            notes.add(
                f"In {len(lost)} scans {name} is a code or far out of range, and counts as missing: {some(lost)}."
            )
    refused = {item.scan.name: item.status for item in items if item.status != "ok"}
    return replace(enrolled, items=items, known=known).without(refused, notes)


def split_people(
    enrolled: Enrolment,
    recipe: Recipe,
    *,
    test_fraction: float | None,
    val_fraction: float | None,
    seed: int,
    parent: Model | None,
    notes: Notes,
) -> Enrolment:
    """Give each scan its side, and stop if a person crosses the split.

    The training and validation people decide what the model will know, and all sides are held against that.
    """
    usual_test, usual_val = FRACTIONS[recipe.split]
    draw = partial(
        assign_splits,
        by=recipe.split,
        test_fraction=usual_test if test_fraction is None else test_fraction,
        val_fraction=usual_val if val_fraction is None else val_fraction,
        seed=seed,
    )
    scans = _draw_sides(enrolled, draw, parent, notes)
    if recipe.split == "slice":
        notes.add(SHARED)
    else:
        sides = {scan.subject: scan.split for scan in scans + enrolled.young_scans}
        notes.add(*check_leaks(enrolled.everyone().twins(), sides))
    split = enrolled.with_scans(scans)
    for label in recipe.classes:
        if absent := sorted({"train", "val", "test"} - {scan.split for scan in scans if scan.label == label}):
            notes.add(f"No {label} scan is in {' or '.join(absent)}. Consider merging it: adstage cohort --classes.")
    known = learn(split.side("train", "val") + split.young, recipe, parent.recipe.known if parent else None)
    vetted_split = held_against(split, known, recipe, notes)
    if lost := sorted({scan.split for scan in scans} - {scan.split for scan in vetted_split.scans}):
        scan, reason = next(pair for pair in reversed(vetted_split.excluded) if pair[0].split == lost[0])
        raise InputError(f"No {lost[0]} scan can be used. {scan.name}: {reason}.")
    notes.add(*age_notes([item.scan for item in vetted_split.side("test")], known))
    return vetted_split


def unseen_people(cohort: Cohort, prepared: Sequence[Prepared], model: Model, notes: Notes) -> Enrolment:
    """The part of a cohort that a model may be scored on."""
    enrolled, seen = enrol(cohort, prepared, model.recipe, notes), People.load(model.folder)
    notes.add(*age_notes(enrolled.scans, model.recipe.known))
    if seen is None:
        notes.add(UNCHECKED)
        return enrolled
    enrolled = replace(enrolled, columns=seen.columns.tolist())
    known = seen.recognises(enrolled.people())
    reason = "the model was trained or validated on this person"
    if model.recipe.split == "slice" and known.any():
        known = np.isin([item.content for item in enrolled.items], seen.content)
        reason = "the model was trained or validated on this slice"
        notes.add(SHARED)
    elif others := sorted({scan.subject for scan in compress(enrolled.scans, ~known)} & set(seen.subject)):
        notes.add(
            f"{len(others)} ids are training people's, but the images show others, who are scored: {some(others)}."
        )
    if known.all():
        raise InputError(
            "The model was trained or validated on everyone in this cohort. Its own metrics.json is held out."
        )
    if known.any():
        notes.add(f"Scoring only the {(~known).sum()} test scans; the model has seen the other {known.sum()}.")
    left_out = [(item.scan, reason) for item, was_seen in zip(enrolled.items, known, strict=True) if was_seen]
    kept = [item for item, was_seen in zip(enrolled.items, known, strict=True) if not was_seen]
    return Enrolment(kept, enrolled.excluded + left_out, enrolled.columns)


def write_split(folder: Ledger, cohort: Cohort, enrolled: Enrolment) -> None:
    """The rows that were used, with their side and with absolute paths, so that the file is itself a cohort."""
    assert cohort.table is not None
    own = cohort.table.cells.drop(columns=list(PATHS), errors="ignore").to_dict("index")
    rows = []
    for scan in enrolled.scans + enrolled.young_scans:
        decided = {"subject": scan.subject, "scan": scan.name, "label": scan.label, "space": scan.space}
        for row, image in zip(scan.rows, scan.images or [""], strict=True):
            rows.append(scan.cells | own[row] | decided | {"image": str(image), "split": scan.split})
    table = pd.DataFrame(rows)
    write_csv(folder.file("split.csv"), table.loc[:, (table != "").any()])
