"""A report is a title, notes and sections, rendered into one self-contained page with all text escaped."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from adstage import __version__
from adstage.cohort.tables import key
from adstage.files import write_bytes, write_csv, write_text
from adstage.ledger import Ledger

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Picture:
    content: bytes
    kind: str  # the subtype of its image media type
    caption: str = ""
    name: str = ""  # a figure with a name is also saved as figures/NAME.svg

    @property
    def uri(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Link:
    text: str
    href: str

    def __str__(self) -> str:
        return self.text


@dataclass
class Section:
    title: str
    text: str = ""
    tables: dict[str, Rows] = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("adstage.report")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    script = loader.get_source(templates, "viewer.js")[0]  # by its hash, the only one that a page may run
    script_hash = f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"
    templates.globals.update(version=__version__, script=script, script_hash=script_hash)
    return templates


def rendered(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def write_page(
    path: Path,
    title: str,
    lead: str,
    sections: Sequence[Section],
    notes: Sequence[str] = (),
    *,
    simulated: bool = False,
) -> None:
    values = {"title": title, "lead": lead, "sections": sections, "notes": notes, "simulated": simulated}
    write_text(path, rendered("page.html", **values))


def write_for_paper(folder: Ledger, sections: Sequence[Section]) -> None:
    """Each table as tables/NAME.csv and each named figure as figures/NAME.svg."""
    for section in sections:
        for caption, rows in section.tables.items():
            if rows:
                write_csv(
                    folder.free_file(f"tables/{key(caption or section.title)}", ".csv"), pd.DataFrame(rows).astype(str)
                )
        for picture in section.pictures:
            if picture.name:
                write_bytes(folder.free_file(f"figures/{picture.name}", ".svg"), picture.content)


def with_interval(figure: dict[str, Any], *, signed: bool = False) -> str:
    """A figure of metrics.json as text, such as ``0.78 (0.71 to 0.85)``."""
    if figure["value"] is None:
        return "undefined"
    style = "+.3f" if signed else ".3f"
    return f"{figure['value']:{style}} ({figure['ci'][0]:{style}} to {figure['ci'][1]:{style}})"
