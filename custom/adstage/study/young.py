"""Young controls in a cross-validation: their folds, and how often a model that never saw them calls them ill."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from adstage.cohort.scans import Scan
from adstage.data.prepared import Prepared
from adstage.model.recipe import Recipe
from adstage.report.page import Section, with_interval
from adstage.stats.figures import wilson_interval
from adstage.study.parts import Part, held_out

YOUNG_ADULT = 40


def deal_young(scans: Sequence[Scan], folds: np.ndarray, repeats: int, by_site: bool, seed: int) -> np.ndarray:
    """Each scan's fold, as (repeats, scans). The others' folds are the same with or without these people.

    Someone from a site that has no fold is never held out.
    """
    people, person = np.unique([scan.subject for scan in scans], return_inverse=True)
    if by_site:
        sites = {scan.subject: scan.cells["site"] for scan in reversed(scans)}
        return np.array([[sites[scan.subject] for scan in scans]] * repeats, str)
    random = np.random.default_rng(seed)
    return np.array([random.permutation(np.resize(folds, len(people)))[person] for _ in range(repeats)])


def young_predictions(
    parts: Sequence[Sequence[Part]], folds: np.ndarray, items: Sequence[Prepared], names: np.ndarray, recipe: Recipe
) -> pd.DataFrame:
    """A row for each scan that was held out, in each repeat and each form of the model."""
    forms = {"with age": True, "without age": False} if recipe.age_curve else {"without age": True}
    scans = [item.scan for item in items]
    known = pd.DataFrame([{"scan": s.name, "subject": s.subject, "age": s.numbers["age"]} for s in scans])
    tables = []
    for form, as_given in forms.items():
        for repeat, found in enumerate(held_out(parts, folds, items, names, with_age=as_given)):
            cells = {"repeat": repeat, "fold": names[repeat], "form": form}
            cells["prediction"] = np.array(recipe.classes)[found.argmax(1)]
            cells |= {f"p_{name}": values for name, values in zip(recipe.classes, found.T, strict=True)}
            tables.append(known.assign(**cells)[np.isin(names[repeat], folds)])
    return pd.concat(tables)


def young_figures(table: pd.DataFrame, healthy: str) -> list[dict[str, Any]]:
    """By age and form, the share who are not called healthy, with Wilson's interval over people."""
    ages = np.where(table["age"] < YOUNG_ADULT, f"under {YOUNG_ADULT}", f"{YOUNG_ADULT} or more")
    figures = []
    for (age, form), rows in table.groupby([ages, "form"]):
        people, share = rows["subject"].nunique(), float((rows["prediction"] != healthy).mean())
        called = {"value": share, "ci": wilson_interval(share, people)}
        median = float(1 - rows[f"p_{healthy}"].median())
        figures.append({"age": age, "form": form, "n": people, "called_ill": called, "median_probability": median})
    return figures


def young_section(figures: Sequence[dict[str, Any]], healthy: str) -> Section:
    rows = [
        {
            "Age": row["age"],
            "Assessed": row["form"],
            "People": row["n"],
            f"Share not called {healthy}": with_interval(row["called_ill"]),
            "Median probability of that": f"{row['median_probability']:.2f}",
        }
        for row in figures
    ]
    text = "Each was scored by a fold that left them out. Brackets are Wilson's 95% intervals."
    return Section("Young controls", text, {"": rows})
