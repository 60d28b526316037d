"""Time adstage beside its peers, and print the results as Markdown tables. Run it on an otherwise idle machine."""

import argparse
import os
import tempfile
from pathlib import Path

import admission
import anatomy
import commands
import importing
import kernels
import release
import shipped
import training
from adstage.machine import keep_freed_memory
from tools import Bench

PARTS = {
    "kernels": kernels.features,
    "t1": kernels.t1,
    "training": training.throughput,
    "release": release.throughput,
    "paper": training.paper_step,
    "commands": commands.interfaces,
    "scale": commands.scale,
    "import": importing.downloads,
    "fusion": training.fusion,
    "whole-brain": training.whole_brain,
    "shipped-ages": shipped.ages,
    "shipped-scanners": shipped.scanners,
    "shipped-parts": shipped.parts,
    "anatomy": anatomy.accuracy,
    "anatomy-cost": anatomy.cost,
    "gate": admission.margins,
    "gate-pictures": admission.pictures,
    "gate-cost": admission.cost,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--data", type=Path, required=True, help="the folder of real scans")
    parser.add_argument("--peers", type=Path, required=True, help="a Python that has benchmarks/peers.txt installed")
    options = parser.parse_args()
    keep_freed_memory()  # as the adstage command does
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ADSTAGE_HOME"] = f"{scratch}/home"
            rows = list(PARTS[part](Bench(options.data.absolute(), options.peers.absolute(), Path(scratch))))
            print(f"\n## {part}\n")
            for cells in (list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)):
                shown = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
                print("| " + " | ".join(shown) + " |", flush=True)


if __name__ == "__main__":
    main()
