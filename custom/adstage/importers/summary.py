"""What ``adstage cohort`` tells of its work: on the terminal, and in the files beside the cohort table."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from adstage.cohort.classes import order_classes
from adstage.cohort.cohort import ASK_FOR_DATES
from adstage.cohort.scans import Scan
from adstage.errors import some
from adstage.importers.join import Download
from adstage.ledger import Ledger, numbered
from adstage.notes import say
from adstage.preprocess.cache import content_hash
from adstage.report.page import Section, write_page
from adstage.report.results import cohort_section


@contextmanager
def beside(out: Path, suffix: str, ending: str) -> Iterator[Path]:
    """Where to write OUT_SUFFIX. A file there that someone else wrote, or has edited, stays, and ours is numbered."""
    ledger = Ledger(out.parent, "cohort")

    def is_free(name: str) -> bool:
        path = out.parent / name
        return not os.path.lexists(path) or (
            name in ledger.own and ledger.own[name].get("hash") == content_hash([path])
        )

    name = next(filter(is_free, numbered(f"{out.stem}_{suffix}", ending)))
    yield out.parent / name
    ledger.record(name, hash=content_hash([out.parent / name]))
    if name != (usual := f"{out.stem}_{suffix}{ending}"):
        say(f"{usual} is not as adstage wrote it, so it is kept, and the new one is {name}.")


def _notes(download: Download, used: Sequence[Scan], chosen: pd.DataFrame) -> list[str]:
    notes = list(download.notes)
    if "chosen" in chosen and (enhanced := chosen["subject"][chosen["chosen"].str.contains("contrast", na=False)]).size:
        notes.append(f"{len(enhanced)} kept scans were taken with a contrast agent: {some(enhanced.tolist())}.")
    if unordered := sorted({scan.subject for scan in used if not scan.ordered}):
        notes.append(f"Nothing says which scan came first for {some(unordered)}. {ASK_FOR_DATES}")
    return notes


def _choices(chosen: pd.DataFrame, folder: Path) -> Section:
    volumes = chosen.reindex(columns=["subject", "image", "label", "chosen", "preferred_to"]).dropna(subset="chosen")
    rows = [
        {
            "Person": subject,
            "Image": "/".join(image.parts[len(folder.parts) :]),
            "Label": label,
            "Why": why,
            "Preferred to": rivals,
        }
        for subject, image, label, why, rivals in volumes.to_numpy().tolist()
    ]
    return Section("The T1w of each visit", tables={"": rows} if rows else {})


def summarise(
    out: Path, folder: Path, download: Download, used: Sequence[Scan], chosen: pd.DataFrame, dropped: pd.DataFrame
) -> None:
    """A reason's details, which follow a colon, are shown for one scan; OUT_dropped.csv has all."""
    names = sorted({scan.label for scan in used})
    names = order_classes(names) if len(names) > 1 else names
    say(f"Read as {download.name}. Kept {len({scan.subject for scan in used})} people:")
    for name in names:
        rows = chosen[chosen["label"] == name]
        say(f"  {name}: {rows['subject'].nunique()} people, {len(rows)} images")
    kinds = dropped["reason"].map(lambda reason: reason.partition(": ")[0])
    for kind, number in kinds.value_counts().items():
        say(f"Dropped {number}: {dropped['reason'][kinds == kind].iloc[0]}.")
    for note in (notes := _notes(download, used, chosen)):
        say(note)
    excluded = [(Scan("", "", label=label), kind) for label, kind in zip(dropped["label"], kinds, strict=True)]
    sections = [cohort_section(used, excluded, {"kept": used}, names), _choices(chosen, folder)]
    with beside(out, "report", ".html") as path:
        write_page(path, "Cohort", f"Read as {download.name}.", sections, notes)
    say(f"Cohort: {out}")
