"""Finding a table's people, and the visit, in the paths of scans."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adstage.cohort.discovery import candidate_of
from adstage.cohort.scans import stem
from adstage.cohort.visits import DATE, IN_A_NAME, time_of, visit_key
from adstage.importers.join import clashing, person_key, plain_id

MOST_PIECES = 6
COUNTS_SOMETHING_ELSE = re.compile(r"scan|run|visit|ses|session|series|echo|mpr|tp|rep|img|image|vol|batch|site|part")


@dataclass(frozen=True)
class Match:
    """An id in one part of a path. A ``slot`` is the part's depth, and for a piece of it the word before."""

    person: str
    text: str
    slot: tuple[int, str | None]

    @property
    def is_whole(self) -> bool:
        return self.slot[1] is None


class Ids:
    """A table's ids. Leading zeros are ignored unless they tell two ids apart."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = {plain_id(name): name for name in sorted(set(names) - {""})}
        ambiguous = clashing(self.exact)
        self.loose = {key: name for plain, name in self.exact.items() if (key := person_key(plain)) not in ambiguous}

    def find(self, text: str) -> str | None:
        return self.exact.get(plain_id(text)) or self.loose.get(person_key(text))

    def matches(self, parts: Sequence[str]) -> Iterator[Match]:
        for depth, part in enumerate(parts):
            if person := self.find(part):
                yield Match(person, part, (depth, None))
                continue
            words = re.split(r"([\W_]+)", re.sub(rf"(?<!\d){DATE}(?!\d)", lambda date: self._kept(date[0]), part))
            free = 0  # the longest id wins, so that A_1 is not also read as 1
            for start in range(0, len(words), 2):
                ends = range(min(start + 2 * MOST_PIECES - 1, len(words)), max(start, free), -2)
                if end := next((end for end in ends if self.find("".join(words[start:end]))), None):
                    text, free = "".join(words[start:end]), end
                    before = re.sub(r"\d+", "", words[start - 2].lower()) if start else ""
                    yield Match(self.find(text) or "", text, (depth, before))

    def _kept(self, date: str) -> str:
        """A date's month and day are no ids, though the whole of it can be one."""
        return date if self.find(date) else "date"


def parts_of(path: Path, folder: Path) -> list[str]:
    return [*path.parts[len(folder.parts) : -1], stem(path)]


def _discredited(found: Sequence[Sequence[Match]]) -> set[tuple[int, str | None]]:
    """The slots whose numbers count something else, such as scans: in some path a better slot names another person."""
    people = defaultdict(set)
    for match in (match for matches in found for match in matches):
        people[match.slot].add(match.person)

    def beats(a: Match, b: Match) -> bool:
        counts_else = [bool(COUNTS_SOMETHING_ELSE.fullmatch(match.slot[1] or "")) for match in (a, b)]
        if counts_else[0] != counts_else[1] or not a.text.isdigit():
            return not counts_else[0]
        more = len(people[a.slot]) - len(people[b.slot])
        return more >= 0 if a.is_whole and not b.is_whole else more > 0 and a.is_whole == b.is_whole

    return {
        b.slot for own in found for a in own for b in own if b.text.isdigit() and a.person != b.person and beats(a, b)
    }


def match_people(paths: Sequence[Path], folder: Path, ids: Ids) -> list[list[Match]]:
    """For each path, the matches that stand. A whole part of the path goes before pieces of one."""
    found = [list(ids.matches(parts_of(path, folder))) for path in paths]
    discredited, standing = _discredited(found), []
    for matches in found:
        matches = [match for match in matches if not (match.text.isdigit() and match.slot in discredited)]
        named = {match.person for match in matches if match.is_whole and not match.text.isdigit()}
        standing.append([match for match in matches if not named or match.is_whole or match.person in named])
    return standing


def _visit_in(parts: list[str], known: Collection[str], person_depth: int) -> str:
    """The visit that a path names, which is then taken out of ``parts``. ``known`` holds the keys of the table's.

    Above the person's folder, a word such as test is no visit.
    """
    names = []
    for index, part in enumerate(parts):
        time = time_of(part) if index < len(parts) - 1 and part else None
        stated = time and (not time[0].startswith("numbered") or re.fullmatch(r"(?i)(v|mr)[-_ ]?\d+", part))
        if (stated and index >= person_depth) or (time and visit_key(part) in known):
            parts[index] = ""
            names.append(part)
        else:
            names += [found[0] for found in IN_A_NAME.finditer(part)]
            parts[index] = IN_A_NAME.sub("", part)
    return next((name for name in names if visit_key(name) in known), names[0] if names else "")


def placed(path: Path, parts: Sequence[str], ids: Iterable[str], visits: Collection[str] = ()) -> dict[str, Any]:
    """A volume's visit and its candidate, from the ``parts`` of its path and the ``ids`` that they hold."""
    rest = list(parts)
    for text in ids:
        rest = [re.sub(rf"(?<![^\W_])(sub-)?{re.escape(text)}(?![^\W_])", "", part) for part in rest]
    depth = next((index for index, part in enumerate(parts) if part != rest[index]), 0)
    visit = _visit_in(rest, visits, depth)
    candidate = candidate_of(path, "/".join(filter(None, rest)))
    scan: dict[str, Any] = {"image": path, "candidate": candidate}
    if (time := time_of(visit)) and time[0] == "date":
        date = "{:04.0f}-{:02.0f}-{:02.0f}".format(*time[1])
        return scan | {"date": date, "session": date}
    if not visit and (study := candidate.header.get("StudyInstanceUID")):
        return scan | {"session": f"study {study}", "study_date": candidate.header.get("StudyDate", "")}
    return scan | {"visit": visit.removeprefix("ses-"), "session": visit}
