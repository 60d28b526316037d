"""Clocks and memory gauges."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]
# A child starts with its parent's peak memory, so the command is run from a small process of its own.
GAUGE = """
import resource, subprocess, sys
code = subprocess.run(sys.argv[1:]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    """The median time of some calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[repeats // 2]


def process(*words: object) -> tuple[float, float, str]:
    """Seconds, peak gigabytes and output of a new Python process."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", GAUGE, sys.executable, *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    output, _, peak = done.stdout.strip().rpartition("\n")
    return time.perf_counter() - start, int(peak) / 1e6, output


@dataclass(frozen=True)
class Bench:
    data: Path
    peers: Path
    scratch: Path

    @property
    def heads(self) -> list[Path]:
        return sorted((self.data / "oasis1" / "heads").iterdir())

    def peer(self, function: str, *arguments: object) -> Any:
        """What a function of peers.py returns, from the peers' own environment."""
        words = [self.peers, Path(__file__).with_name("peers.py"), function, *map(str, arguments)]
        return json.loads(subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])
