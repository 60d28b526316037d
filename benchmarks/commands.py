"""Whole commands through each interface, cold and warm, and how they grow with the cohort."""

import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import requests
from PIL import Image

from adstage.files import resource
from adstage.study.simulate import simulate_cohort
from adstage.workflow.runner import run
from tools import Bench, Row, process, seconds

BOLD = """
import sys, pathlib
from adstage.cohort.scans import Scan
from adstage.features.connectivity import connectivity
from adstage.preprocess.bold import BoldSettings
from adstage.preprocess.cache import Cache
from adstage.model.store import open_model
t1, run, atlas = map(pathlib.Path, sys.argv[1:])
scan, steps = Scan("x", "x", (t1,), bold=run), open_model().recipe.t1_steps
connectivity(scan, settings=BoldSettings(), steps=steps, atlas=atlas, cache=Cache())
"""


def _row(work: str, interface: str, cold: float, warm: object = "", peak: object = "") -> Row:
    return {"Work": work, "Interface": interface, "Cold (s)": cold, "Warm (s)": warm, "Peak (GB)": peak}


def _twice(bench: Bench, work: str, interface: str, *words: object) -> Row:
    """A new process with an empty cache, then another with the cache that the first left."""
    cache = bench.scratch / f"{work} {interface}"
    (cold, peak, _), (warm, _, _) = (process(*words, "--cache_dir", cache, "--out", cache / out) for out in ("a", "b"))
    return _row(work, interface, cold, warm, peak)


def _label(studies: Path, name: str) -> Iterator[Row]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [sys.executable, "-u", "-m", "adstage", "label", "--studies", studies, "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield _row(
                "Start the server", "MONAI Label", seconds(lambda: any("Serving" in line for line in server.stdout))
            )
            for task in ("stage", "stage_map", "anatomy"):
                url = f"http://127.0.0.1:{port}/infer/{task}?image={name}"
                first, warm = (
                    seconds(lambda url=url: requests.post(url, timeout=99).raise_for_status(), n) for n in (1, 3)
                )
                yield _row(f"One head, {task}", "MONAI Label", first, warm)
        finally:
            server.terminate()
            server.communicate()


def interfaces(bench: Bench) -> Iterator[Row]:
    head, slabs, out = (
        bench.data / "heads" / "mne_ecog_T1w.nii.gz",
        bench.data / "oasis1" / "cohort.csv",
        bench.scratch / "out",
    )
    ours, stock = ("-m", "adstage"), ("-m", "monai.bundle", "run", "--config_file")
    yield _row("--help", "adstage", process(*ours, "--help")[0])
    yield _twice(bench, "Predict one head", "adstage", *ours, "predict", head)
    yield _twice(bench, "Measure one head", "adstage", *ours, "measure", head)
    yield _twice(
        bench, "Predict one head", "monai.bundle", *stock, resource("configs", "inference.json"), "--data", head
    )
    times = [
        seconds(lambda: run("inference", data=head, out=out, cache_dir=bench.scratch / "c", quiet=True))
        for _ in range(2)
    ]
    yield _row("Predict one head", "Python", *times)
    (bench.scratch / "studies").mkdir()
    yield from _label(Path(shutil.copy(head, bench.scratch / "studies")).parent, "mne_ecog_T1w")
    yield _twice(bench, "Predict six heads", "adstage", *ours, "predict", *bench.heads)
    yield _twice(bench, "Train X-FASNet, 162 slabs", "adstage", *ours, "train", "--data", slabs)
    trained = bench.scratch / "Train X-FASNet, 162 slabs adstage" / "a"
    yield _twice(
        bench,
        "Evaluate it",
        "monai.bundle",
        *stock,
        resource("configs", "evaluate.json"),
        "--data",
        slabs,
        "--run_dir",
        trained,
    )
    t1, bold = (bench.data / "bold" / f"sub-02_{name}.nii.gz" for name in ("T1w", "task-objectcategories_bold"))
    once = {
        ("Export it, with ONNX", "adstage"): (*ours, "export", "--run", trained, "--out", bench.scratch / "bundle"),
        ("Raw BOLD run and T1w to a matrix", "Python"): (
            "-c",
            BOLD,
            t1,
            bold,
            bench.data / "atlas" / "aal116_1mm.nii.gz",
        ),
        ("Demo", "adstage"): (*ours, "demo", "--out", bench.scratch / "demo"),
    }
    for (work, interface), words in once.items():
        time, peak, _ = process(*words)
        yield _row(work, interface, time, "", peak)


def _more_pictures(source: Path, folder: Path, copies: int) -> Path:
    """The Kaggle pictures under new names, each copy turned another way, so that it looks like other people."""
    for number, path in enumerate(sorted(source.rglob("*.jpg"))):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            Image.open(path).rotate(180 * copy / copies).save(folder / path.parent.name / f"{copy}-{number}.jpg")
    return folder


def scale(bench: Bench) -> Iterator[Row]:
    for copies in (1, 10):
        folder = _more_pictures(bench.data / "kac" / "images", bench.scratch / f"pictures{copies}", copies)
        time, peak, _ = process("-m", "adstage", "cohort", folder, "--out", folder / "cohort.csv")
        people = pd.read_csv(folder / "cohort.csv")["subject"].nunique()
        yield {
            "Work": f"cohort: {6400 * copies:,} pictures, {people:,} people found",
            "Time (s)": time,
            "Peak (GB)": peak,
        }
    table = pd.read_csv(simulate_cohort(bench.scratch / "brains", people=2000, spacing=4))
    for people in (200, 2000):
        table[:people].to_csv(cohort := bench.scratch / "brains" / f"{people}.csv", index=False)
        options = [
            "--model",
            "gscanet",
            "--inputs",
            "t1,texture",
            "--layout::spacing",
            4,
            "--epochs",
            1,
            "--explain",
            4,
        ]
        time, peak, _ = process(
            "-m",
            "adstage",
            "train",
            "--data",
            cohort,
            *options,
            "--cache_dir",
            bench.scratch / f"cache{people}",
            "--out",
            bench.scratch / str(people),
        )
        yield {
            "Work": f"train: {people:,} simulated brains, one epoch, empty cache",
            "Time (s)": time,
            "Peak (GB)": peak,
        }
