"""Keeping one T1w of each visit, with the reason for it and against each of the others."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib

from adstage.cohort.ranking import OF_A_REPEAT, Candidate, Choice, choose, choose_by_looking
from adstage.errors import ScanError, one_scan, some
from adstage.importers.join import Download

TIE = "it ties with another kind of T1w, so choose with --prefer"
ANNEX_POINTER_BYTES = 400


def is_template_slab(path: Path) -> bool:
    """Whether a NIfTI says that it is in MNI space and is too thin to be aligned anyway."""
    with suppress(ScanError), one_scan():
        if path.name.endswith((".nii", ".nii.gz", ".hdr")) and isinstance(image := nib.load(path), nib.Nifti1Pair):
            extent = [side * size for side, size in zip(image.shape[:3], image.header.get_zooms(), strict=False)]
            return bool(image.header["sform_code"] == 4 and min(extent) < 90)
    return False


def _is_fetched(path: Path) -> bool:
    """git-annex and Git LFS leave a dangling link, or a line of text, in the place of a file."""
    try:
        size = path.stat().st_size
        return not (
            0 < size < ANNEX_POINTER_BYTES and path.is_file() and re.match(rb"/annex/|version http", path.read_bytes())
        )
    except OSError:
        return False


def _looked_at(visits: Sequence[Sequence[Candidate]], space: str | None) -> list[Choice]:
    """Each visit's choice after the gate has seen its doubtful images. Their alignment is cached for training."""
    from adstage.machine import parallel_map
    from adstage.preprocess.cache import Cache
    from adstage.preprocess.t1 import aligned_t1
    from adstage.preprocess.transforms import default_steps

    steps, cache = default_steps(), Cache()

    def is_t1w(path: Path) -> bool:
        with suppress(ScanError), one_scan():
            own = space or ("mni" if is_template_slab(path) else "native")
            return bool(aligned_t1(path, space=own, steps=steps, cache=cache).admitted())
        return False

    return parallel_map(lambda candidates: choose_by_looking(candidates, is_t1w), visits, label="Looking at images")


def _is_named(pattern: str, candidate: Candidate, folder: Path) -> bool:
    return bool(re.search(pattern, candidate.path.relative_to(folder).as_posix(), re.I))


def _preferred(
    candidates: Sequence[Candidate], prefer: Mapping[str, bool], folder: Path
) -> tuple[list[Candidate], str]:
    """The images that the first fitting pattern of --prefer names, and that pattern; else all of them.

    ``prefer`` says of each pattern whether it names any possible T1w at all. One that does not asks for another kind.
    """
    for pattern, names_t1w in prefer.items():
        if named := [c for c in candidates if _is_named(pattern, c, folder) and not (names_t1w and c.is_other)]:
            return named if names_t1w else [replace(candidate, insisted=True) for candidate in named], pattern
    return list(candidates), ""


def _settle(scans: dict[Path, dict[str, Any]], choice: Choice, pattern: str, folder: Path) -> None:
    reasons = dict.fromkeys(scans, "another image is named by --prefer") | {c.path: why for c, why in choice.others}
    shown = {path: path.relative_to(folder).as_posix() for path in scans} if len(scans) > 1 else {}
    if choice.is_tie:
        reasons |= dict.fromkeys((c.path for c in choice.best), f"{TIE}: {some([shown[c.path] for c in choice.best])}")
    elif choice.best:
        first, *repeats = choice.best
        reasons |= dict.fromkeys((candidate.path for candidate in repeats), OF_A_REPEAT)
        del reasons[first.path]
        remarks = [f"named by --prefer {pattern}" if pattern else first.evidence]
        remarks += ["taken with a contrast agent, since the visit has no other"] * first.has_contrast
        rivals = "; ".join(f"{shown[path]} ({why})" for path, why in sorted(reasons.items()))
        scans[first.path] |= {"chosen": "; ".join(remarks), "preferred_to": rivals}
    for path, reason in reasons.items():
        scans[path]["dropped"] = reason


def one_a_visit(download: Download, folder: Path, prefer: Sequence[str], space: str | None) -> None:
    """Drop all but each visit's T1w, which gets ``chosen`` and ``preferred_to``. It follows ``with_keys``."""
    visits: dict[Any, dict[Path, dict[str, Any]]] = defaultdict(dict)
    for scan in download.scans:
        if "dropped" not in scan and not _is_fetched(scan["image"]):
            scan["dropped"] = "the file was not fetched: it is a broken link or a pointer"
        if "dropped" not in scan and "candidate" in scan:
            visits[scan["person"], scan["session"]][scan["image"]] = scan
    possible = [scan["candidate"] for own in visits.values() for scan in own.values() if not scan["candidate"].is_other]
    patterns = {pattern: any(_is_named(pattern, candidate, folder) for candidate in possible) for pattern in prefer}
    pools = {key: _preferred([s["candidate"] for s in own.values()], patterns, folder) for key, own in visits.items()}
    choices = {key: choose(pool) for key, (pool, _) in pools.items()}
    if unsure := [key for key, choice in choices.items() if choice.is_unsure]:
        choices |= zip(unsure, _looked_at([pools[key][0] for key in unsure], space), strict=True)
    for key, choice in choices.items():
        _settle(visits[key], choice, pools[key][1], folder)
    for scan in download.scans:
        scan.pop("candidate", None)
