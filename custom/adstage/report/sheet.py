"""The page about one scan: result, quality and volumes first, and then the slices to check them against."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from adstage.anatomy.hemispheres import SIDES, STRUCTURES, TISSUES
from adstage.anatomy.plausibility import spoken
from adstage.anatomy.reference import Reference
from adstage.anatomy.volumes import Measurement
from adstage.cohort.demographics import sex_of
from adstage.cohort.scans import Scan
from adstage.model.forms import form_of, uses_age
from adstage.model.store import Model
from adstage.preprocess.geometry import Volume
from adstage.preprocess.quality import THICK_MM
from adstage.preprocess.t1 import Aligned
from adstage.report import brains, plots, viewer
from adstage.report.page import Section, rendered, with_interval
from adstage.report.verdicts import MIN_ODDS, Verdict, person, quality_rows


def accuracy_sentence(model: Model, *, with_age: bool | None = None) -> str:
    """For a model with an age curve, of the form that was used; by default, of both."""
    if not (figures := model.performance):
        return "This model's accuracy is in the report of its run."

    def stated(own: dict[str, Any]) -> str:
        return f"accuracy was {with_interval(own['accuracy'])} and its AUC {with_interval(own['auc'])}"

    basis = f"{figures['basis']}; the brackets are 95% intervals."
    if not model.recipe.age_curve:
        return f"This model's {stated(figures)} {basis}"
    without = figures["baselines"]["without_age"]
    if with_age is False:
        return f"Without age, this model's {stated(without)} {basis}"
    other = "" if with_age else f" Without age, its {stated(without)}."
    return f"With age, this model's {stated(figures)} {basis}{other}"


def _meanings(model: Model) -> str:
    recipe = model.recipe
    stated = [f"“{name}” means {recipe.meanings[name]}." for name in recipe.classes[::-1] if name in recipe.meanings]
    if len(stated) < len(recipe.classes):
        unstated = " and ".join(f"“{name}”" for name in recipe.classes if name not in recipe.meanings)
        stated.append(
            f"The model's training cohort defines {unstated}; the result says whose scans this one resembles."
        )
    return " ".join(stated)


def _charted(measured: Measurement, reference: Reference) -> dict[str, Any]:
    """A row of charts for each side, and in words the volumes that the reference has no curve for."""
    whole, curves = measured.volumes, reference.coefficients
    rows = [[*(f"{name}_{side}" for name in STRUCTURES), tissue] for side, tissue in zip(SIDES, TISSUES, strict=False)]
    names = [name for row in rows for name in row if name in curves]
    others = [f"{spoken(name)} {plots.millilitres(whole[name])}" for name in TISSUES if name not in curves]
    sex = "this sex" if sex_of(measured.scan) else "either sex"
    text = f"Millilitres by age, among healthy people of {sex} and this head size. "
    text += "Bands: centiles 5 to 95 and 25 to 75. "
    if reason := reference.objection(measured):
        text += f"There are no centiles, since {reason}; the dashed line is this scan. "
    return {
        "plots": [plots.centile_plot(name, measured, reference) if name in whole else None for name in names],
        "others": ", ".join(others).capitalize(),
        "text": f"{text}The reference is {reference}.",
    }


def _tabled(measured: Measurement, reference: Reference) -> dict[str, Any]:
    """For a head that the reference does not fit."""
    whole = measured.volumes

    def cell(name: str) -> str:
        if name in whole:
            return plots.millilitres(whole[name])
        return f"{plots.millilitres(measured.parts[name])} in view" if measured.parts[name] >= 5 else "not in view"

    rows = [
        {"": side.capitalize(), **{spoken(name).capitalize(): cell(f"{name}_{side}") for name in STRUCTURES}}
        for side in SIDES
    ]
    tissues = [{spoken(name).capitalize(): cell(name) for name in TISSUES}]
    text = f"There are no centiles, since {reference.misfit(measured)}."
    if measured.parts:
        text = f"Some of the brain is out of view or not intact, and a part of a structure is not its volume. {text}"
    return {"tables": [rows, tissues], "text": text}


@dataclass
class Sheet:
    """What is known of one scan. All but the scan may be missing.

    Args:
        facts: the ``quality`` and ``warnings`` of its image.
        evidence: from -1 to 1, for the likeliest class.
    """

    scan: Scan
    warnings: Sequence[str] = ()
    facts: dict[str, Any] = field(default_factory=dict)
    aligned: Aligned | None = None
    measured: Measurement | None = None
    reference: Reference | None = None
    model: Model | None = None
    verdict: Verdict | None = None
    evidence: Volume | None = None
    sections: list[Section] = field(default_factory=list)

    def _quality(self) -> dict[str, Any]:
        figures, doubts = dict(self.facts.get("quality", {})), list(self.facts.get("warnings", []))
        if (measured := self.measured) is not None:
            own = measured.facts.get("plausibility", {})
            certainties = [own[name]["certainty"] for name in own if name.startswith("hippocampus")]
            figures |= measured.facts.get("quality", {}) | ({"certainty": min(certainties)} if certainties else {})
            doubts += measured.warnings if measured.status == "ok" else [f"no volumes: {measured.status}"]
        if figures.get("voxel_mm", 0) > THICK_MM and not any(doubt.startswith("thick") for doubt in doubts):
            doubts.append(f"thick slices ({figures['voxel_mm']:.1f} mm)")  # only a raw head has been told so
        source = self.facts.get("source") and f"Read from {self.facts['source']}."
        return {"rows": quality_rows(figures), "doubts": list(dict.fromkeys(doubts)), "source": source}

    def _result(self, model: Model, verdict: Verdict) -> dict[str, Any]:
        scores = [f"{name} {self.scan.cells.get(name) or 'missing'}" for name in model.recipe.scores]
        members = verdict.members if verdict.members is not None and len(verdict.members) > 1 else None
        return {
            "verdict": verdict,
            "members": [] if members is None else members[:, -1].tolist(),
            "undecided": 1 / (1 + MIN_ODDS),
            "meanings": _meanings(model),
            "form": form_of(self.scan, model.recipe),
            "accuracy": accuracy_sentence(model, with_age=uses_age(self.scan, model.recipe)),
            "scores": ", ".join(scores),
        }

    def _slices(self, aligned: Aligned) -> dict[str, Any]:
        labels = self.measured.template_labels() if self.measured and self.measured.entry else None
        evidence, found = self.evidence, {}
        if evidence is not None and self.verdict is not None:
            subject, classes = self.verdict.likeliest, self.verdict.classes
            if len(classes) == 2 and subject == classes[0]:  # so that warm colours mean the same in every report
                evidence, subject = evidence.holding(-evidence.data), classes[1]
            found = {"subject": subject, "bar": viewer.map_colours(np.linspace(-1, 1, 21)).tolist()}
        if labels is None:
            outlined = brains.three_planes(aligned.brain, brains.nearest_seen(aligned.field, (8, -24, 8)))
            close_up = brains.as_picture(outlined, "The aligned brain, with the template's outline in green.")
        else:
            outlined = brains.hippocampi(aligned.brain, aligned.field, labels)
            close_up = brains.as_picture(outlined, "The medial temporal lobes, from front to back.")
            found["colours"] = {spoken(name): colour for name, colour in brains.COLOURS.items()}
        return found | {"stacks": viewer.stacks(aligned.brain, aligned.field, labels, evidence), "close_up": close_up}

    def html(self) -> str:
        quality, measured, reference = self._quality(), self.measured, self.reference
        values: dict[str, Any] = {"title": self.scan.name, "lead": person(self.scan), "quality": quality}
        notes = [warning for warning in self.warnings if warning not in quality["doubts"]]
        if self.model and self.verdict:
            values["result"] = self._result(self.model, self.verdict)
        if measured and reference and measured.status == "ok":
            values["volumes"] = (_tabled if reference.misfit(measured) else _charted)(measured, reference)
            notes += reference.remarks(measured)
        if self.aligned:
            values["slices"] = self._slices(self.aligned)
        simulated = self.scan.is_simulated or bool(self.model and self.model.recipe.simulated)
        return rendered("scan.html", notes=notes, sections=self.sections, simulated=simulated, **values)
