"""The shipped reference and the rescans' bands, from the folder of real scans that docs/benchmarks.md describes.

python -m adstage.study.reference DATA bundle/anatomy
"""

import sys
from dataclasses import asdict
from pathlib import Path

from adstage.anatomy.change import fit_bands
from adstage.anatomy.reference import Reference
from adstage.anatomy.segmenter import NUMBERS
from adstage.anatomy.volumes import Measurement, MeasureScan
from adstage.cohort.cohort import find_scans
from adstage.cohort.scans import Scan
from adstage.files import write_json
from adstage.machine import keep_freed_memory, parallel_map
from adstage.preprocess.cache import Cache

HEALTHY = ("ixi/cohort.csv", "ixi/fine.csv", "labelled/scans.csv")
SOURCES = {"IXI": "IXI (London; Philips, most at 3 T and 2 mm)", "OAS1": "OASIS-1 (St Louis; Siemens, 1.5 T and 1 mm)"}
STRUCTURES_ONLY = list(NUMBERS)  # grey matter differs more between these scanners than between healthy people on one


def healthy_scans(data: Path) -> list[Scan]:
    return find_scans([data / table for table in HEALTHY]).scans


def repeated_scans(data: Path) -> list[Scan]:
    """OASIS's raw heads that were taken twice in a visit, and the slabs of the people who came back within 90 days."""
    scans = []
    for folder, space, first, second in (("heads", "native", "mpr-1", "mpr-2"), ("slabs", "mni", "MR1", "MR2")):
        for again in sorted((data / "oasis1" / folder).glob(f"*{second}*")):
            if (before := again.with_name(again.name.replace(second, first))).exists():
                scans += [Scan(path.name, before.name, (path,), space=space) for path in (before, again)]
    return scans


def pairs_of(measured: list[Measurement]) -> list[list[Measurement]]:
    people: dict[str, list[Measurement]] = {}
    for own in measured:
        people.setdefault(own.scan.subject, []).append(own)
    return [pair for pair in people.values() if len(pair) == 2]


def main(data: Path, out: Path) -> None:
    keep_freed_memory()
    healthy, repeated = (
        parallel_map(MeasureScan(Cache()), scans, label="Measuring")
        for scans in (healthy_scans(data), repeated_scans(data))
    )
    people = {own.scan.subject for own in healthy if not own.parts and own.status == "ok"}
    counts = [f"{sum(name.startswith(start) for name in people)} of {source}" for start, source in SOURCES.items()]
    write_json(out / "reference.json", asdict(Reference.fit(healthy, " and ".join(counts), STRUCTURES_ONLY)))
    write_json(out / "rescans.json", fit_bands(pairs_of(healthy + repeated)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
