"""Training: speed against a stock MONAI bundle, a step at the paper's size, and accuracy on whole brains."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from adstage.files import read_json
from adstage.report.page import with_interval
from adstage.report.results import BASELINES
from adstage.stats.scores import score
from adstage.study.simulate import simulate_cohort
from adstage.workflow.runner import configured, run
from tools import Bench, Row, process, seconds

PAPER_STEP = """
import sys, time
from adstage.machine import keep_freed_memory
from adstage.workflow.runner import configured
keep_freed_memory()
options = {"data": sys.argv[1], "out": sys.argv[2], "inputs": "t1,texture"}
with configured("train", options, ["gscanet_paper"]) as workflow:
    trainer = workflow.parser.get_parsed_content("train::trainer")
    trainer.scaler = None
    for _, batch in zip(range(2), trainer.data_loader):
        start = time.perf_counter()
        trainer._iteration(trainer, batch)
    size = sum(p.numel() for p in trainer.network.parameters())
    print(f"{time.perf_counter() - start:.1f};{size:,};{tuple(batch['image'].shape[1:])}")
"""


def _clocked(work: Callable[..., Any], spent: Counter, name: str) -> Callable[..., Any]:
    def clocked(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = work(*arguments)
        spent[name] += time.perf_counter() - start
        return result

    return clocked


def _both(name: str, options: dict[str, Any], out: Path) -> Row:
    """Ours includes validation, checkpoints and MLflow; the stock trainer has no validation or checkpoint."""
    with configured(
        "train", options | {"out": out / "ours", "explain": 0, "quiet": True, "grading": 0, "bfloat16": False}
    ) as workflow:
        get, spent = workflow.parser.get_parsed_content, Counter[str]()
        trainer, dataset, settings = map(get, ("train::trainer", "train::dataset", "settings"))
        tested = get("recipe").views(get("participants").side("test"))
        trainer.prepare_batch = _clocked(trainer.prepare_batch, spent, "augment")
        trainer._process_function = _clocked(trainer._process_function, spent, "step")
        validator = get("validate::evaluator")
        validator.run = _clocked(validator.run, spent, "validate")
        with get("tracker").running():
            ours = seconds(trainer.run)
        auc = score(get("classifier"), tested).scored().values()["auc"]
        epochs, network = trainer.state.max_epochs, get("model_def").build()

    data = tuple(
        {"image": sample["image"], "label": int(sample["label"])}
        for sample in map(dataset.__getitem__, range(len(dataset)))
    )
    given = {"data": data, "network": network, "epochs": epochs, "dimensions": data[0]["image"].dim() - 1}
    out.mkdir(exist_ok=True)
    torch.save(given | {"batch_size": settings.batch_size, "learning_rate": settings.learning_rate}, out / "given.pt")
    theirs = float(process(Path(__file__).with_name("stock.py"), out)[2].splitlines()[-1])
    network.load_state_dict(torch.load(out / "stock.pt"))
    rate, overhead = epochs * len(dataset) / ours, ours - spent["step"] - spent["validate"]
    speeds = {"adstage (samples/s)": rate, "Stock (samples/s)": theirs, "Ratio": rate / theirs}
    shares = {
        "Loading, logging, checkpoints": f"{overhead / ours:.0%}",
        "Augmentation": f"{spent['augment'] / ours:.0%}",
    }
    return {"Case": name, **speeds, **shares, "AUC": auc, "Stock AUC": score(network, tested).scored().values()["auc"]}


def cases(bench: Bench) -> dict[str, dict[str, Any]]:
    slabs, brains = bench.data / "oasis1" / "cohort.csv", simulate_cohort(bench.scratch / "brains", people=40)
    return {
        "X-FASNet, slabs, 3 epochs": {"data": slabs},
        "X-FASNet, pictures, 1 epoch": {"data": bench.data / "kac" / "cohort.csv", "split": "slice", "epochs": 1},
        "GSCANet, slabs, 6 epochs": {"data": slabs, "model": "gscanet", "epochs": 6},
        "GSCANet, simulated whole brains, 2 epochs": {
            "data": brains,
            "model": "gscanet",
            "inputs": "t1,texture",
            "epochs": 2,
        },
    }


def throughput(bench: Bench) -> Iterator[Row]:
    for number, (name, options) in enumerate(cases(bench).items()):
        yield _both(name, options, bench.scratch / str(number))


def paper_step(bench: Bench) -> Iterator[Row]:
    cohort = simulate_cohort(bench.scratch / "brains", people=7)
    _, peak, output = process("-c", PAPER_STEP, cohort, bench.scratch / "run")
    step, size, shape = output.splitlines()[-1].split(";")
    yield {"Input": shape, "Parameters": size, "Step (s)": step, "Peak (GB)": peak}


def fusion(bench: Bench) -> Iterator[Row]:
    """Simulated whole brains in which image, connectivity and scores each hold a separate part of the signal."""
    cohort = simulate_cohort(bench.scratch / "brains", people=240, spacing=4, overlap=0.45)
    options = {"data": cohort, "test_fraction": 0.5, "explain": 0, "quiet": True, "epochs": 8}
    for model, inputs in [
        ("xfasnet", "t1"),
        *(("gscanet", i) for i in ("t1,texture", "fc", "scores", "t1,texture,fc,scores")),
    ]:
        out = bench.scratch / f"{model}-{inputs}"
        run("train", **options, model=model, inputs=inputs, out=out, layout={"spacing": 4})
        metrics = read_json(out / "metrics.json")
        yield {"Network": metrics["model"], "Inputs": inputs, "AUC": with_interval(metrics["auc"])}


def whole_brain(bench: Bench) -> Iterator[Row]:
    """Older against younger on IXI, half held out. The first run also aligns and measures the heads."""
    words = ["-m", "adstage", "train", "--data", bench.data / "ixi" / "cohort.csv", "--test_fraction", 0.5]
    for model, cache in (("xfasnet", "empty"), ("xfasnet", "full"), ("gscanet", "aligned heads")):
        took, peak, _ = process(*words, "--model", model, "--out", out := bench.scratch / f"{model} {cache}")
        metrics = read_json(out / "metrics.json")
        others = {BASELINES[name]: with_interval(own["auc"]) for name, own in metrics["baselines"].items()}
        costs = {"Cache": cache, "Seconds": took, "Peak (GB)": peak}
        yield {"Network": model, "AUC": with_interval(metrics["auc"]), **others, **costs}
