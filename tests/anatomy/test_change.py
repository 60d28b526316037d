import numpy as np
import pytest

from adstage.anatomy.change import changes, fit_bands, histories, inconsistencies, undated
from support import measurement


def visit(name, size=4000.0, **facts):
    return measurement({"hippocampus_left": size, "hippocampus_right": size}, name=name, subject="p", **facts)


@pytest.mark.parametrize(
    ("later", "first"),
    [
        ({"cells": {"date": "2022-01-01", "visit": "bl"}}, {"cells": {"date": "2020-01-01", "visit": "m06"}}),
        ({"cells": {"visit": "ses-M024"}}, {"cells": {"visit": "bl"}}),
        ({"cells": {"visit": "d0830"}}, {"cells": {"visit": "d0100"}}),
        ({"cells": {"visit": "20220101"}}, {"cells": {"visit": "20200101"}}),
        ({"age": 72.5}, {"age": 70.5}),
    ],
)
def test_scans_are_placed_in_time_by_dates_visits_or_ages(later, first):
    history = histories([visit("a", 3600, **later), visit("b", **first)])["p"]
    assert [own.scan.name for _, own in history] == ["b", "a"]
    change = changes(history)["hippocampus"]
    assert (change.percent, change.verdict) == (pytest.approx(-10), "loss")
    assert change.percent_a_year == pytest.approx(100 * (0.9**0.5 - 1), abs=0.02)


@pytest.mark.parametrize("visits", [("MR1", "MR2"), ("", ""), ("bl", "followup"), ("20200231", "20200301")])
def test_scans_without_times_are_not_compared(visits):
    assert histories([visit(str(n), cells={"visit": name}, age=70) for n, name in enumerate(visits)]) == {}
    assert undated([visit(str(n), cells={"visit": name}) for n, name in enumerate(visits)]) == ["0", "1"]


@pytest.mark.parametrize(
    ("later", "sign"), [({"age": 72}, ""), ({"age": 70}, ""), ({"age": 50}, "ages"), ({"sex": "M"}, "sex differs")]
)
def test_another_person_or_a_wrong_date_is_flagged(later, sign):
    found = " ".join(inconsistencies([(0, visit("a", age=70)), (2.3, visit("b", **later))], {}))
    assert sign in found
    assert bool(found) == bool(sign)


def test_scans_of_one_day_have_no_yearly_rate():
    history = histories([visit(name, size, cells={"date": "2020-01-01"}) for name, size in [("a", 4000), ("b", 3990)]])
    change = changes(history["p"])["hippocampus"]
    assert (change.percent_a_year, change.verdict) == (None, "no change")


def test_other_voxels_widen_the_band_and_another_space_is_not_compared():
    same, coarser = (changes([(0, visit("a")), (1, visit("b", voxel_mm=side))])["hippocampus"] for side in (1.2, 2))
    assert coarser.band > same.band
    assert changes([(0, visit("a")), (1, visit("b", space="mni"))]) == {}


def test_a_band_from_three_simulated_pairs_holds_95_in_100_new_ones():
    rng = np.random.default_rng(0)

    def band():
        pairs = [[visit("a"), visit("b", 4000 * np.exp(rng.normal(0, 0.01)))] for _ in range(3)]
        return fit_bands(pairs)["rescan"]["bands"]["hippocampus"]

    assert np.mean([abs(rng.normal(0, 0.01)) <= band() for _ in range(500)]) == pytest.approx(0.95, abs=0.025)
