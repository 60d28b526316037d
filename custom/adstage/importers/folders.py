"""A folder with a table of the user's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adstage.cohort.scans import is_picture
from adstage.cohort.tables import Table
from adstage.cohort.visits import visit_key
from adstage.errors import some
from adstage.importers.clinical import PEOPLE, VISITS, clinical_facts
from adstage.importers.join import Download
from adstage.importers.matching import Ids, match_people, parts_of
from adstage.importers.placing import give_days, placed


def with_own_table(folder: Path, images: Sequence[Path], tables: Sequence[Table], label: str | None) -> Download | None:
    """Scans whose file or folder names hold the ids of a table."""
    tables = [table for table in tables if any(name in table for name in PEOPLE)]
    ids = Ids(name for table in tables for name in table.text(*PEOPLE))
    if not tables or not any(found := match_people(images, folder, ids)):
        return None
    visits = {visit_key(name) for table in tables for name in set(table.text(*VISITS)) if name}
    scans: list[dict[str, Any]] = []
    for path, matches in zip(images, found, strict=True):
        people = sorted({match.person for match in matches})
        scan: dict[str, Any] = {"subject": "", "image": path}
        if not people:
            scan["dropped"] = "none of the table's ids in its path"
        elif len(people) > 1:
            scan["dropped"] = f"several of the table's ids in its path: {some(people)}"
        else:
            scan |= {"subject": people[0], "person": matches[0].as_written}
            if not is_picture(path):
                scan |= placed(path, parts_of(path, folder), [match.text for match in matches], visits)
        scans.append(scan)
    give_days(scans)
    notes: list[str] = []
    return Download("a folder and a table", scans, clinical_facts(tables, scans, label, notes), notes=notes)
