"""Training speed beside the first release's, through the command of each, in turns."""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tools import Bench, Row
from training import cases

RELEASE, ROUNDS = "5383cfa", 5
HERE = Path(__file__).parent


def _rate(checkout: Path, options: dict[str, object], out: Path) -> float:
    overlay = out.with_name("stopwatch.json")
    overlay.write_text(json.dumps({"+train::handlers": [{"_target_": "stopwatch.Stopwatch"}]}))
    options = options | {"out": out, "overlay": overlay, "explain": 0, "report": False, "linear": 0}
    words = [sys.executable, "-m", "adstage", "train", *(f"--{name}={value}" for name, value in options.items())]
    paths = {"PYTHONPATH": os.pathsep.join(map(str, (checkout / "custom", HERE)))}
    done = subprocess.run(words, env=os.environ | paths, capture_output=True, text=True, check=True)
    return float(re.findall(r"samples/s (\S+)", done.stdout)[0])


def throughput(bench: Bench) -> Iterator[Row]:
    released = bench.scratch / RELEASE
    subprocess.run(["git", "clone", "--quiet", HERE.parent, released], check=True)
    subprocess.run(["git", "-C", released, "checkout", "--quiet", RELEASE], check=True)
    for number, (name, options) in enumerate(cases(bench).items()):
        rates = [
            [
                _rate(checkout, options, bench.scratch / f"{number}-{turn}-{checkout.name}")
                for checkout in (HERE.parent, released)
            ]
            for turn in range(ROUNDS)
        ]
        now, then = map(statistics.median, zip(*rates, strict=True))
        ratios = sorted(ours / theirs for ours, theirs in rates)
        yield {
            "Case": name,
            "Now (samples/s)": f"{now:.1f}",
            f"{RELEASE} (samples/s)": f"{then:.1f}",
            "Ratio": now / then,
            "Ratio by round": f"{ratios[0]:.2f} to {ratios[-1]:.2f}",
        }
