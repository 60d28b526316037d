import pytest

from adstage.cohort.cohort import load_cohort
from adstage.cohort.visits import visit_key
from adstage.errors import InputError


@pytest.fixture
def first(tmp_path):
    def label_of_first(*rows, **options):
        lines = [f"a,{n}.nii,L{n},{visit},{date}" for n, (visit, date) in enumerate(rows)]
        for number in range(len(rows)):
            (tmp_path / f"{number}.nii").touch()
        (tmp_path / "c.csv").write_text("\n".join(["subject,image,label,visit,date", *lines[::-1]]))
        return load_cohort(tmp_path / "c.csv", **options).scans[0].label

    return label_of_first


@pytest.mark.parametrize(
    "names",
    [
        *(("Baseline visit", "Follow-up 1"), ("6 months", "1 year"), ("m06", "y1"), ("test", "retest"), ("sc", "bl")),
        *(
            ("ses-M006", "ses-M120"),
            ("V2", "V10"),
            ("visit 1", "Visit 2"),
            ("MR1", "MR2"),
            ("d0030", "d1000"),
            ("pre", "post"),
        ),
        *(("week 30", "9 months"), ("4_bl", "4_m12"), ("20190301", "2020-01-05"), ("baseline_arm_1", "month_12_arm_1")),
        *(
            ("bl", "unscheduled"),
            ("follow-up 1", "follow-up 2"),
            ("wave 2", "wave 3"),
            ("6-month follow-up", "18-month follow-up"),
        ),
    ],
)
def test_the_earlier_name_comes_first(first, names):
    assert first(*((name, "") for name in names)) == "L0"


@pytest.mark.parametrize(
    "rows",
    [
        (("spring", ""), ("autumn", "")),
        (("visit 2", ""), ("m06", "")),
        (("follow-up", ""), ("1 year", "")),
        (("", ""), ("m06", "")),
        (("", ""), ("", "")),
        (("", "2020-01-01"), ("", "")),
    ],
)
def test_an_uncertain_order_asks_for_dates_unless_all_visits_are_used(first, rows):
    with pytest.raises(InputError, match="which scan of a came first"):
        first(*rows)
    assert first(*rows, visits="all")


def test_dates_go_before_names(first):
    assert first(("m12", "2019-01-01"), ("bl", "2020-01-01")) == "L0"


def test_one_visit_has_one_key():
    assert visit_key("ses-M012") == visit_key("m12") == visit_key("1 year") != visit_key("m24")
    assert visit_key("ses-01") == visit_key("Visit 1") == visit_key("1")
