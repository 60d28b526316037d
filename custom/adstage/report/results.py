"""The sections of a report on labelled people: cohort, figures, baselines and subgroups."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adstage.cohort.scans import Scan
from adstage.report import charts
from adstage.report.page import Rows, Section, with_interval
from adstage.stats.figures import FIGURES, PER_CLASS, Scored

TITLES = {"auc": "AUC", "f1": "F1", "balanced_accuracy": "Balanced accuracy"}
BASELINES = {
    "majority": "majority class",
    "age_sex": "age and sex",
    "scores": "scores alone",
    "scores_age_sex": "scores, age and sex",
    "volumes_age_sex": "volumes, age and sex",
    "svm_voxels": "linear SVM on voxels",
    "without_age": "the same without age",
}


def figure_cells(figures: Mapping[str, Any], names: Sequence[str] = FIGURES[:3]) -> dict[str, str]:
    return {TITLES.get(name, name.capitalize()): with_interval(figures[name]) for name in names}


def headline(metrics: Mapping[str, Any]) -> str:
    unit = "people" if metrics["unit"] == "person" else "slices"
    return (
        f"AUC {with_interval(metrics['auc'])}, accuracy {with_interval(metrics['accuracy'])}, on {metrics['n']} {unit}."
    )


def _mean(scans: Sequence[Scan], name: str) -> str:
    values = [scan.numbers[name] for scan in scans if name in scan.numbers]
    return f"{np.mean(values):.1f} ({np.std(values, ddof=1) if len(values) > 1 else 0:.1f})" if values else ""


def demographics(groups: Mapping[str, Sequence[Scan]], classes: Sequence[str]) -> Rows:
    rows = []
    for group, members in groups.items():
        for label in classes:
            scans = [scan for scan in members if scan.label == label]
            people = list({scan.subject: scan for scan in reversed(scans)}.values())
            women = [scan.cells["sex"].lower() in ("f", "female", "woman") for scan in people if "sex" in scan.numbers]
            coded = any(scan.cells["sex"][0].isdigit() for scan in people if "sex" in scan.numbers)
            row = {"Group": group, "Class": label, "People": len(people), "Scans": len(scans)}
            row |= {"Age, mean (SD)": _mean(people, "age"), "Women": sum(women) if women and not coded else ""}
            rows.append(row | {"MMSE, mean (SD)": _mean(people, "mmse")})
    return [{name: cell for name, cell in row.items() if any(r[name] != "" for r in rows)} for row in rows]


def cohort_section(
    used: Sequence[Scan],
    excluded: Sequence[tuple[Scan, str]],
    groups: Mapping[str, Sequence[Scan]],
    classes: Sequence[str],
    young: Sequence[Scan] = (),
) -> Section:
    def counted(step: str, scans: Sequence[Scan]) -> dict[str, Any]:
        labels = Counter(scan.label for scan in scans)
        return {"Step": step, "All scans": len(scans), **{name: labels[name] for name in classes}}

    flow = [counted("In the table", [*used, *young, *(scan for scan, _ in excluded)])]
    for reason, _ in Counter(reason for _, reason in excluded).most_common():
        flow.append(counted(f"Left out: {reason}", [scan for scan, why in excluded if why == reason]))
    if young:
        flow.append(counted("Young controls, not in the figures", young))
        groups = {**groups, "young controls": young}
    flow.append(counted("Used", used))
    return Section("Cohort", tables={"Cohort flow": flow, "Demographics": demographics(groups, classes)})


def result_sections(metrics: Mapping[str, Any], scored: Scored, baselines: Mapping[str, Scored]) -> list[Section]:
    classes, positive = metrics["classes"], metrics["positive"]
    text = "Brackets are 95% bootstrap intervals over people. "
    text += (
        f"The positive class is {positive}." if positive else "Figures are means over classes, each against the rest."
    )
    overall = [{"Figure": name, "Value": value} for name, value in figure_cells(metrics, FIGURES).items()]
    per_class = [{"Class": c, "n": f["n"], **figure_cells(f, PER_CLASS)} for c, f in metrics["per_class"].items()]
    pictures = [
        charts.roc_curves(scored, classes, {BASELINES[n]: s for n, s in baselines.items() if n != "majority"}),
        charts.confusion_matrix(metrics["confusion_matrix"], classes),
        charts.reliability(metrics["calibration"]["bins"], positive or "the chosen class"),
    ]
    compared = [{"Method": "this network", **figure_cells(metrics), "Network's lead in AUC": ""}]
    for name, figures in metrics["baselines"].items():
        lead = with_interval(figures["difference"]["auc"], signed=True)
        compared.append({"Method": BASELINES[name], **figure_cells(figures), "Network's lead in AUC": lead})
    groups = [{"Group": name, "People": f["n"], **figure_cells(f)} for name, f in metrics["subgroups"].items()]
    paired = "Fitted and scored on the same people as the network. A lead whose interval spans 0 is not established."
    return [
        Section("Results", text, {"": overall, "By class": per_class}, pictures),
        Section("Baselines", paired, {"": compared}),
        Section("By sex, age and site", tables={"": groups} if groups else {}),
    ]
