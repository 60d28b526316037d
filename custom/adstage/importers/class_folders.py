"""A folder for each class."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adstage.cohort.classes import is_stage
from adstage.cohort.cohort import SPLITS
from adstage.cohort.scans import is_picture
from adstage.cohort.visits import IN_A_NAME
from adstage.errors import InputError
from adstage.importers.join import Download, first_match
from adstage.importers.matching import parts_of
from adstage.importers.people import group_pictures
from adstage.importers.placing import give_days, placed

MAX_CLASSES = 12
KNOWN_IDS = (r"(\d{3}_S_\d{4,5})(?!\d)", r"(OAS[12]_\d{4}|OAS3\d{4})", r"(sub-[A-Za-z0-9]+)")
KINDS = r"t[12]w?|flair|mp2?rage|dwi|dti|pet|brain|masks?|seg|ce|gd"
ENDING = re.compile(rf"([-_ ]+({KINDS}|run-?\d+|repeat|{IN_A_NAME.pattern}))+$", re.I)
NO_PERSON = re.compile(
    rf"{KINDS}|{'|'.join(SPLITS)}|raw|nifti|dicom|images|scans|(site|cent(er|re)|scanner|batch).*", re.I
)


def _class_depth(parts: Sequence[Sequence[str]]) -> int | None:
    """The level of folders that names the classes: one with the usual names, or else the first that varies."""
    levels = [{names[depth] for names in parts} for depth in range(min(map(len, parts)) - 1)]
    varied = [d for d, names in enumerate(levels) if len(names) > 1 and not {n.lower() for n in names} <= SPLITS.keys()]
    depth = next((depth for depth in varied if any(map(is_stage, levels[depth]))), varied[0] if varied else None)
    if depth is None or len(levels[depth]) > MAX_CLASSES:
        return None
    return None if any(re.fullmatch(r"(sub|ses)-.*|\d{3}_S_\d+", name) for name in levels[depth]) else depth


def _people(
    folder: Path, paths: Sequence[Path], labels: Sequence[str], below: Sequence[Sequence[str]], id_pattern: str | None
) -> list[dict[str, Any]]:
    """Each image's ``subject``, with the ``id`` that its path holds. ``below`` has the names below its class's."""
    named = [first_match([id_pattern] if id_pattern else KNOWN_IDS, path, folder) for path in paths]
    if id_pattern and not all(named):
        raise InputError(f"--id-pattern finds no id in {paths[named.index(None)].relative_to(folder)}.")
    if all(named):
        return [dict.fromkeys(("subject", "id"), match[match.lastindex or 0]) for match in named if match]
    ids = [next((name for name in names[:-1] if not NO_PERSON.fullmatch(name)), "") for names in below]
    if not all(ids):
        if all(map(is_picture, paths)):
            return group_pictures(paths, labels)
        ids = [own or ENDING.sub("", names[-1]) or names[-1] for own, names in zip(ids, below, strict=True)]
    return [{"subject": f"{label}_{name}", "id": name} for label, name in zip(labels, ids, strict=True)]


def class_folders(folder: Path, images: Sequence[Path], id_pattern: str | None) -> Download | None:
    """People come from ids in the paths, from a folder or a file each, or else, for pictures, from the images.

    Folders called train and test are not used as a split, since they usually share people.
    """
    nested = [path for path in images if path.parent != folder]
    parts = [parts_of(path, folder) for path in nested]
    if not nested or (depth := _class_depth(parts)) is None:
        return None
    labels, below = [names[depth] for names in parts], [names[depth + 1 :] for names in parts]
    scans = []
    for path, label, names, person in zip(
        nested, labels, below, _people(folder, nested, labels, below, id_pattern), strict=True
    ):
        scan: dict[str, Any] = person | {"image": path, "label": label}
        if (name := scan.pop("id", "")) and not is_picture(path):
            scan |= placed(path, names, [name])
            scan["session"] = scan["session"] or label  # one person in two classes was scanned at two visits
        scans.append(scan)
    give_days(scans)
    loose = [{"subject": "", "image": p, "dropped": "not in a class folder"} for p in images if p.parent == folder]
    return Download("class folders", scans + loose)
