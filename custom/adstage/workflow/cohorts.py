"""The scans that a stored model is to be given."""

from collections.abc import Sequence
from dataclasses import replace

from adstage.cohort.cohort import Cohort, Source, find_scans, load_cohort
from adstage.cohort.demographics import with_age_and_sex
from adstage.errors import InputError, some
from adstage.features.scores import check_scores
from adstage.features.views import T1W
from adstage.model.recipe import Recipe


def scans_to_assess(
    data: Source | Sequence[Source] | None,
    *,
    space: str,
    recipe: Recipe,
    age: float | None = None,
    sex: str | None = None,
) -> Cohort:
    cohort = with_age_and_sex(find_scans(data, space=space, any_kind=recipe.image_kind != T1W), age, sex)
    check_scores(cohort, recipe.scores)
    return cohort


def evaluation_cohort(data: Source | None, *, visits: str, space: str, recipe: Recipe) -> Cohort:
    """The cohort, read as the model's own was, with its labels spelled as the model's classes."""
    cohort = load_cohort(data, visits=visits, split=recipe.split, space=space)
    spelling = {name.lower(): name for name in recipe.classes}
    if unknown := sorted({scan.label for scan in cohort.scans if scan.label.lower() not in spelling}):
        raise InputError(
            f"The cohort has the class {some(unknown)}, but the model knows {some(recipe.classes, 9)}. "
            "Rename classes with adstage cohort --classes."
        )
    check_scores(cohort, recipe.scores)
    if recipe.age_curve:
        cohort = with_age_and_sex(cohort)
    return replace(cohort, scans=[replace(scan, label=spelling[scan.label.lower()]) for scan in cohort.scans])
