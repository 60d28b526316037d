"""Young controls: healthy people far below the ages of the disease, who teach a model but would flatter its figures."""

from collections.abc import Sequence
from dataclasses import replace

from adstage.data.prepared import Prepared

WEIGHT = 0.1  # at full weight, a model mostly learns to tell young from old


def part_young(items: Sequence[Prepared], healthy: str, below: float) -> tuple[list[Prepared], list[Prepared]]:
    """The others, and the young controls with their weight and side.

    A person is one only if every scan of theirs is, and if the table has not put them in validation or test.
    Controls as old as any patient are never young: setting them aside would let age give the label away.
    """
    below = min([below, *(item.scan.numbers.get("age", below) for item in items if item.scan.label != healthy)])
    others = {
        item.scan.subject
        for item in items
        if item.scan.label != healthy
        or item.scan.numbers.get("age", below) >= below
        or item.scan.split not in ("", "train")
    }
    young = [item for item in items if item.scan.subject not in others]
    return (
        [item for item in items if item.scan.subject in others],
        [replace(item, weight=WEIGHT, scan=replace(item.scan, split="train")) for item in young],
    )
