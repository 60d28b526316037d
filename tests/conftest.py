import os

import pytest
from hypothesis import settings

from adstage.study.simulate import simulate_cohort
from support import SHARED, SMALL, adstage

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    os.environ["ADSTAGE_HOME"] = str(tmp_path_factory.mktemp("home"))
    for name in ("MLFLOW_TRACKING_URI", "ADSTAGE_ATLAS"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the real scans in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def atlas(shared):
    return shared / "atlas" / "aal116_1mm.nii.gz"


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """24 simulated people in three classes."""
    return simulate_cohort(tmp_path_factory.mktemp("données simulées"), people=24, spacing=4)


@pytest.fixture(scope="session")
def xfasnet_run(cohort, tmp_path_factory):
    out = tmp_path_factory.mktemp("xfasnet")
    adstage("train", "--data", cohort, "--out", out, *SMALL["xfasnet"], "--explain", 3)
    return out


@pytest.fixture(scope="session")
def gscanet_run(cohort, tmp_path_factory):
    out = tmp_path_factory.mktemp("gscanet")
    adstage("train", "--data", cohort, "--out", out, *SMALL["gscanet"], "--inputs", "t1,texture,fc,scores")
    return out


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail with one line, and returns that line."""

    def run(*words):
        capsys.readouterr()
        adstage(*words, status=1)
        lines = [
            line for line in capsys.readouterr().err.split("\n") if line.rpartition("\r")[2].startswith("adstage:")
        ]
        assert len(lines) == 1
        return lines[0].rpartition("\r")[2]

    return run
