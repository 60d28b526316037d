"""``adstage cohort`` on large invented downloads, whose image files are empty."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from tools import Bench, Row, process

LABELS = ("CN", "MCI", "AD")
Files = Iterator[tuple[str, str]]


def _own(files: int) -> Files:
    """One scan a person."""
    yield from ((f"{n:06d}/t1.nii.gz", "") for n in range(files))
    yield "clinical.csv", "\n".join(["id,diagnosis,age", *(f"{n},{LABELS[n % 3]},70" for n in range(files))])


def _contrasts(files: int) -> Files:
    """Two of a person's four visits have a T1w and a FLAIR."""
    people, visits = range(files // 4), ("bl", "m12", "m24", "m36")
    yield from ((f"P{n}/{v}/{kind}.nii.gz", "") for n in people for v in visits[:2] for kind in ("t1", "flair"))
    yield (
        "clinical.csv",
        "\n".join(["id,visit,diagnosis", *(f"P{n},{v},{LABELS[n % 3]}" for n in people for v in visits)]),
    )


def _bids(files: int) -> Files:
    """Two sessions and a table for each person."""
    yield "participants.tsv", "\n".join(["participant_id\tsex", *(f"sub-{n}\tF" for n in range(files // 2))])
    for n in range(files // 2):
        yield f"sub-{n}/sub-{n}_sessions.tsv", f"session_id\tdiagnosis\nses-M000\t{LABELS[n % 3]}\nses-M012\tAD\n"
        yield from ((f"sub-{n}/ses-{s}/anat/sub-{n}_ses-{s}_T1w.nii.gz", "") for s in ("M000", "M012"))


def _adni(files: int) -> Files:
    """Four yearly visits a person."""
    rows = ["PTID,VISCODE,EXAMDATE,DX_bl,AGE,MMSE,DX"]
    for n in range(files):
        person, year = f"011_S_{10_000 + n // 4}", n % 4
        yield f"{person}/MPRAGE/{2010 + year}-03-01_09_00_00.0/I{n}/scan.nii", ""
        rows.append(f"{person},m{12 * year},{2010 + year}-03-09,LMCI,70,28,{LABELS[n % 3]}")
    yield "ADNIMERGE.csv", "\n".join(rows)


def _written(files: Files, folder: Path) -> Path:
    for name, text in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def downloads(bench: Bench) -> Iterator[Row]:
    layouts = {"a folder a person": _own, "visits and contrasts": _contrasts, "BIDS": _bids, "ADNI": _adni}
    for name, layout in layouts.items():
        for files in (20_000, 200_000):
            folder = _written(layout(files), bench.scratch / f"{name} {files}")
            time, peak, _ = process("-m", "adstage", "cohort", folder, "--out", folder / "out" / "cohort.csv")
            kept = len(pd.read_csv(folder / "out" / "cohort.csv"))
            yield {"Layout": name, "Files and rows": files, "Kept": kept, "Time (s)": time, "Peak (GB)": peak}
