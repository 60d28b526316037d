"""Class names, ordered from healthy to impaired."""

import re
from collections.abc import Iterable

from adstage.errors import InputError, some
from adstage.files import Names, as_list

STAGES = (
    "cn nc nl hc control controls healthy normal nondemented notdemented nodementia noimpairment unimpaired "
    "cognitivelynormal negative",
    "smc scd",
    "emci smci stable",
    "mci verymild verymilddemented verymilddementia verymildimpairment",
    "lmci pmci progressive",
    "mild milddemented milddementia mildimpairment",
    "moderate moderatedemented moderatedementia moderateimpairment",
    "ad alzheimer alzheimers alzheimersdisease dementia demented impaired patient patients case positive",
    "severe severedemented severedementia",
)
_RANK = {name: rank for rank, names in enumerate(STAGES) for name in names.split()}


def _rank(name: str) -> float | None:
    if re.fullmatch(r"\d+(\.\d+)?", name):
        return float(name)
    return _RANK.get(re.sub("[^a-z]", "", name.lower()))


def is_stage(name: str) -> bool:
    return _rank(name) is not None and not name[0].isdigit()


def check_healthy_first(classes: list[str], *, is_stated: bool) -> None:
    """For a recipe that learns what is healthy from the first class. ``is_stated``: the user gave this order."""
    first, *others = map(_rank, classes)
    if first is not None and None not in others:
        holds = all(rank is not None and first <= rank for rank in others)
    else:
        holds = first == 0 or (is_stated and 0 not in others)
    if not holds:
        raise InputError(
            f"This recipe takes the first class for healthy, and that is {classes[0]}. Give --classes, healthy first."
        )


def order_classes(labels: Iterable[str], given: Names = None) -> list[str]:
    """The order that ``--classes`` gives, or else that of the usual names, with other names after them."""
    present = sorted(set(labels) - {""})
    if len(present) < 2:
        held = f"only the class {present[0]!r}" if present else "no labelled scan"
        raise InputError(f"The cohort has {held}; a classifier needs two or more classes.")
    if names := as_list(given):
        if sorted(names) != present:
            raise InputError(f"--classes names {some(names, 9)}, but the cohort's classes are {some(present, 9)}.")
        return names
    ranks = {name: _rank(name) for name in present}
    return sorted(present, key=lambda name: float("inf") if (rank := ranks[name]) is None else rank)
