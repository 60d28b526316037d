import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression

from adstage.anatomy import segmenter
from adstage.anatomy.reference import Reference, shipped_reference
from adstage.anatomy.volumes import NAMES
from adstage.errors import InputError
from support import measurement

NAME = "hippocampus_left"


def simulated(count, seed, sexes="FM"):
    rng, people = np.random.default_rng(seed), []
    for number in range(count):
        age, sex, cavity = rng.uniform(20, 90), rng.choice(list(sexes)), rng.normal(1.45e6, 1.2e5)
        size = 3800 * (cavity / 1.5e6) ** 0.6 * np.exp(-((age - 35) ** 2) / 15000 + 0.02 * (sex == "M"))
        sizes = dict.fromkeys(NAMES, size * np.exp(rng.normal(0, 0.07))) | {"intracranial": cavity}
        people.append(measurement(sizes, name=str(number), sex=sex, age=age))
    return people


def test_the_median_is_scikit_learns_regression():
    people, (new,) = simulated(60, 0), simulated(1, 1)

    def terms(own):
        age = own.scan.numbers["age"]
        return [age, age**2, own.scan.cells["sex"] == "M", np.log(own.volumes["intracranial"])]

    expected = LinearRegression().fit(list(map(terms, people)), np.log([own.volumes[NAME] for own in people]))
    median = Reference.fit(people, "").curve(NAME, new, 50, np.array([new.scan.numbers["age"]]))
    np.testing.assert_allclose(median, np.exp(expected.predict([terms(new)])), rtol=1e-6)


@pytest.mark.parametrize("sexes", ["FM", "F"])
def test_new_peoples_centiles_are_uniform_even_from_the_smallest_reference(sexes):
    references = [Reference.fit(simulated(20, seed, sexes), "") for seed in range(300)]
    found = [own.centiles(new) for own, new in zip(references, simulated(300, 999, sexes), strict=True)]
    centiles = [own[NAME] for own in found if own]
    assert len(centiles) > 250
    assert stats.kstest(centiles, "uniform", (0, 100)).pvalue > 0.01


def test_a_curve_and_a_centile_agree_after_the_reference_was_stored():
    reference = Reference(**json.loads(json.dumps(asdict(Reference.fit(simulated(40, 0), "")))))
    (new,) = simulated(1, 1)
    size = reference.curve(NAME, new, 10, np.array([new.scan.numbers["age"]])).item()
    on_it = measurement(new.volumes | {NAME: size}, sex=new.scan.cells["sex"], **new.scan.numbers)
    assert reference.centiles(on_it)[NAME] == pytest.approx(10)


def test_sex_as_a_number_is_not_guessed():
    reference, (new,) = Reference.fit(simulated(40, 0), ""), simulated(1, 1)
    found = {sex: reference.centiles(measurement(new.volumes, sex=sex, age=70))[NAME] for sex in ("F", "male", "1", "")}
    assert found["1"] == found[""]
    assert min(found["F"], found["male"]) < found[""] < max(found["F"], found["male"])


@pytest.mark.parametrize(
    ("changes", "cavity", "reason"),
    [
        ({"age": 9}, 1.4e6, "age 9 is outside"),
        ({"age": 70, "space": "mni"}, 1.4e6, "not in template space"),
        ({"age": 70}, 0.7e6, "head's size is outside"),
    ],
)
def test_a_person_unlike_the_reference_has_no_centile(changes, cavity, reason):
    own = measurement(dict.fromkeys(NAMES, 3000) | {"intracranial": cavity}, **changes)
    assert shipped_reference().centiles(own) == {}
    assert reason in shipped_reference().remarks(own)[0]


def test_a_persons_rescans_count_once():
    again = [replace(own, scan=replace(own.scan, subject=str(n % 10))) for n, own in enumerate(simulated(40, 0))]
    with pytest.raises(InputError, match="have 10"):
        Reference.fit(again, "these")


def test_the_shipped_reference_was_measured_with_the_shipped_segmenter():
    assert shipped_reference().segmenter == segmenter.version()
