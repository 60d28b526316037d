"""Which form of a model with an age curve a scan gets, in words."""

from adstage.cohort.demographics import sex_of
from adstage.cohort.scans import Scan
from adstage.model.recipe import Recipe
from adstage.networks.stack import FADE_YEARS


def uses_age(scan: Scan, recipe: Recipe) -> bool:
    return recipe.age_curve and scan.numbers.get("age", -FADE_YEARS) > recipe.known.youngest_patient - FADE_YEARS


def form_of(scan: Scan, recipe: Recipe) -> str:
    """Empty for a model without an age curve."""
    if not recipe.age_curve:
        return ""
    if "age" not in scan.numbers:
        return "without age, since none was given"
    no_patient = f"since the model knows no patient under {recipe.known.youngest_patient:g}"
    if not uses_age(scan, recipe):
        return f"without age, {no_patient}"
    given = "age and sex" if sex_of(scan) else "age"
    if scan.numbers["age"] < recipe.known.youngest_patient:
        return f"partly with {given}, {no_patient}"
    return f"with {given}"


def unread_of_person(scan: Scan) -> list[str]:
    """Warnings for a table's age and sex that cannot be used."""
    if "age" in scan.numbers:
        is_unread = scan.cells.get("sex") and not sex_of(scan)
        return [f"sex {scan.cells['sex']} is not F or M, so it was not used"] if is_unread else []
    if others := [name for name, cell in scan.cells.items() if cell and "age" in name.split("_")]:
        return [f"assessed without age: if {others[0]} is the age at this scan in years, name it age"]
    return ["assessed without age, since its cell is empty"] if "age" in scan.cells else []
