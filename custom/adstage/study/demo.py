"""``adstage demo``: both networks trained, evaluated and applied on a simulated cohort, offline."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adstage.errors import InputError
from adstage.files import PathLike, read_json
from adstage.notes import say
from adstage.report.page import Link, Section, write_page
from adstage.report.results import figure_cells
from adstage.study.simulate import simulate_cohort
from adstage.workflow.output import OutputFolder
from adstage.workflow.runner import run

RUNS = {
    "xfasnet": {"layout": {"slice_range": [-40, 8]}},
    "gscanet": {
        "layout": {"spacing": 4},
        "network_options": {"strides": [1, 1, 1, 1]},
        "inputs": "t1,texture,fc,scores",
    },
}


@contextmanager
def _filling(folder: OutputFolder, name: str) -> Iterator[Path]:
    """A subfolder that is not there yet. What the block writes in it becomes the demo's own."""
    if (path := folder.path / name).exists():
        raise InputError(f"{path} holds files that adstage demo did not write. Choose another --out.")
    try:
        yield path
    finally:
        for file in path.rglob("*"):
            folder.record(file.relative_to(folder.path).as_posix())


def demo(*, out: PathLike = "adstage_demo", people: int = 72, epochs: int = 10) -> None:
    folder = OutputFolder(out, "demo")
    with folder.claimed(), _filling(folder, "demo_cohort") as scans, _filling(folder, "demo_runs") as runs:
        say(f"Simulating {people} people from the MNI template.")
        cohort = simulate_cohort(scans, people=people)
        new = simulate_cohort(scans / "new", people=3, seed=1)
        rows = []
        for model, options in RUNS.items():
            trained, evaluated, applied = (runs / model / s for s in ("train", "evaluate", "predict"))
            run("train", data=cohort, model=model, out=trained, epochs=epochs, explain=6, **options)  # type: ignore[arg-type]
            run("evaluate", data=cohort, run_dir=trained, out=evaluated, explain=3)
            run("inference", data=new, run_dir=trained, out=applied)
            metrics = read_json(trained / "metrics.json")
            links = {
                p.name.capitalize(): Link("report", f"demo_runs/{model}/{p.name}/report.html")
                for p in (trained, evaluated, applied)
            }
            rows.append({"Network": metrics["model"], "Test people": metrics["n"], **figure_cells(metrics), **links})
        lead = "Two networks, each trained, evaluated on held-out people and applied to three new scans."
        write_page(
            folder.file("report.html"), "adstage demo", lead, [Section("Runs", tables={"": rows})], simulated=True
        )
    say(f"The data are simulated. Report: {folder.path / 'report.html'}")
