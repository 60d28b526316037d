from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adstage.cohort.audit import confounds
from adstage.cohort.scans import Scan
from adstage.cohort.splits import assign_splits, person_folds


def people(sizes, visits=2):
    return [
        Scan(f"{c}-{n}-{v}", f"{c}-{n}", label=str(c))
        for c, size in enumerate(sizes)
        for n in range(size)
        for v in range(visits)
    ]


@given(sizes=st.lists(st.integers(1, 30), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_a_split_is_by_person_stratified_and_blind_to_row_order(sizes, seed):
    scans, options = people([10, *sizes]), {"test_fraction": 0.3, "val_fraction": 0.2, "seed": seed}
    sides = {(scan.subject, scan.label, scan.split) for scan in assign_splits(scans, **options)}
    assert len(sides) == 10 + sum(sizes)
    assert sides == {(scan.subject, scan.label, scan.split) for scan in assign_splits(scans[::-1], **options)}
    counts = Counter((label, side) for _, label, side in sides)
    for label, size in enumerate([10, *sizes]):
        assert counts[str(label), "train"] >= 1
        assert counts[str(label), "test"] == pytest.approx(0.3 * size, abs=0.7)


def test_folds_are_even_in_size_and_class():
    folds = person_folds(people([23, 12]), folds=5, seed=0)
    assert set(Counter(folds.values()).values()) == {7}
    assert set(Counter(fold for person, fold in folds.items() if person[0] == "1").values()) == {2, 3}


def test_only_what_gives_the_label_away_is_noted():
    scans = [
        Scan(
            str(n),
            str(n),
            label="AB"[n % 2],
            cells={"site": "xy"[n % 2], "age": "", "sex": ""},
            numbers={"age": 60 + n // 2, "sex": n // 2 % 2},
        )
        for n in range(40)
    ]
    site, lacking = confounds(scans, {"mmse": {str(n) for n in range(0, 30, 2)}})
    assert site.startswith("Site alone predicts")
    assert "tracks the label" in lacking
