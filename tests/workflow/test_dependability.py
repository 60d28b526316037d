import errno
import os
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from adstage.data import views
from support import SMALL, adstage, metrics, predictions, python, same_weights, tracked

LONGER = [*SMALL["xfasnet"], "--epochs", 12, "--explain", 0, "--threads", 1]


def started(*words):
    return subprocess.Popen([sys.executable, "-m", "adstage", *map(str, words)], stdout=subprocess.DEVNULL)


def kill_soon_after(process, ready, within):
    deadline = time.monotonic() + 200
    while not ready():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)
    time.sleep(random.uniform(0, within))
    process.kill()
    assert process.wait() != 0


@pytest.fixture(scope="module")
def whole(cohort, tmp_path_factory):
    adstage("train", "--data", cohort, "--out", out := tmp_path_factory.mktemp("whole"), *LONGER)
    return out


def test_a_killed_training_resumes_to_the_same_weights(cohort, whole, tmp_path, refused, capsys):
    command = ["train", "--data", cohort, "--out", tmp_path, *LONGER]
    kill_soon_after(started(*command), (tmp_path / "checkpoint.pt").exists, 0.4)
    assert "other data or options" in refused(*command, "--seed", 5)
    adstage(*command)
    assert "Resuming after epoch" in capsys.readouterr().out
    assert same_weights(tmp_path, whole)
    runs = tracked()[1]
    assert [run.info.status for run in runs[:3]] == ["FINISHED", "FAILED", "KILLED"]


@pytest.mark.parametrize("writes", [5, 16])
def test_a_full_disk_loses_nothing(cohort, whole, tmp_path, refused, monkeypatch, writes):
    command, left = ["train", "--data", cohort, "--out", tmp_path, *LONGER], iter(range(writes))

    def fill_up(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        assert "No space left" in refused(*command)
    assert not list(tmp_path.rglob(".partial*"))
    adstage(*command)
    assert same_weights(tmp_path, whole)


def test_a_cohort_too_large_to_hold_streams_to_the_same_weights(cohort, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "MAX_HELD_BYTES", 0)
    adstage("train", "--data", cohort, "--out", tmp_path, *LONGER)
    assert same_weights(tmp_path, whole)


def test_two_jobs_share_a_new_cache_and_store(cohort, whole, tmp_path, monkeypatch):
    monkeypatch.setenv("ADSTAGE_HOME", str(tmp_path / "home"))
    jobs = [started("train", "--data", cohort, "--out", tmp_path / name, *LONGER) for name in "ab"]
    assert [job.wait(300) for job in jobs] == [0, 0]
    assert same_weights(tmp_path / "a", whole)
    assert same_weights(tmp_path / "b", whole)


def test_killed_preprocessing_keeps_what_it_finished(shared, tmp_path):
    heads = sorted((shared / "oasis1" / "heads").iterdir())[:2]
    command = ["preprocess", *heads, "--out", tmp_path / "out", "--cache_dir", tmp_path / "cache"]
    kill_soon_after(started(*command, "--threads", 1), lambda: any((tmp_path / "cache").glob("*/[!.]*")), 0.5)
    finished = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").glob("*/[!.]*/brain.npy")}
    adstage(*command)
    assert all(path.stat().st_mtime_ns == before for path, before in finished.items())
    assert len(list((tmp_path / "out").glob("[!.]*_mni.nii.gz"))) == 2


def test_two_torchrun_processes_score_each_person_once(cohort, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", port]
    done = python(
        *launch,
        "-m",
        "adstage",
        "train",
        "--data",
        cohort,
        "--out",
        tmp_path,
        *SMALL["gscanet"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    assert predictions(tmp_path)["subject"].is_unique
    assert metrics(tmp_path)["n"] == len(predictions(tmp_path)) == 6


@pytest.fixture(scope="module")
def serial_cv(cohort, tmp_path_factory):
    adstage("cv", "--data", cohort, "--folds", 3, "--out", out := tmp_path_factory.mktemp("cv"), *LONGER)
    return out


def test_a_killed_cross_validation_skips_its_finished_folds(cohort, serial_cv, tmp_path, refused):
    command = ["cv", "--data", cohort, "--folds", 3, "--out", tmp_path, *LONGER]
    kill_soon_after(started(*command), (tmp_path / "folds" / "r0-f1" / "checkpoint.pt").exists, 0.4)
    first = tmp_path / "folds" / "r0-f0" / "models" / "model.pt"
    before = first.stat().st_mtime_ns
    assert "other data or options" in refused(*command, "--folds", 4)
    adstage(*command)
    assert first.stat().st_mtime_ns == before
    assert same_weights(tmp_path, serial_cv)


def test_dask_equals_the_serial_result_though_a_worker_is_killed(cohort, serial_cv, tmp_path):
    from distributed import Client

    with (
        Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client,
        ThreadPoolExecutor() as pool,
    ):
        workers = list(client.run(os.getpid).values())
        study = pool.submit(
            adstage,
            "cv",
            "--data",
            cohort,
            "--folds",
            3,
            "--out",
            tmp_path,
            *LONGER,
            "--scheduler",
            client.scheduler.address,
        )
        while not any(tmp_path.glob("folds/*/checkpoint.pt")) and not study.done():
            time.sleep(0.01)
        os.kill(workers[0], 9)
        study.result(300)
    assert same_weights(tmp_path, serial_cv)
    assert metrics(tmp_path) == metrics(serial_cv)
