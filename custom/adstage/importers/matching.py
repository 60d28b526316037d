"""Finding a table's people in the paths of scans."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from adstage.cohort.scans import stem
from adstage.cohort.visits import DATE, YEAR_LAST
from adstage.importers.join import clashing, person_key, plain_id

MOST_PIECES = 6
NEVER_PEOPLE = re.compile(
    r"run|visit|ses|session|series|echo|mpr|tp|rep|batch|site|part"
)  # what a number after it counts
SELDOM_PEOPLE = re.compile(r"scan|img|image|vol")
PREFIX = re.compile(r"^(subject|subj|sub|patient|pat|id)(?=\d+$)", re.I)


@dataclass(frozen=True)
class Match:
    """An id in one part of a path. A ``slot`` is the part's depth, and for a piece of it the word before."""

    person: str
    text: str
    slot: tuple[int, str | None]

    @property
    def is_whole(self) -> bool:
        return self.slot[1] is None

    @property
    def as_written(self) -> str:
        """The id with the path's own zeros."""
        return self.text if person_key(self.text) == person_key(self.person) else PREFIX.sub("", self.text)


class Ids:
    """A table's ids. Leading zeros are ignored unless they tell two ids apart."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = {plain_id(name): name for name in sorted(set(names) - {""})}
        ambiguous = clashing(self.exact)
        self.loose = {key: name for plain, name in self.exact.items() if (key := person_key(plain)) not in ambiguous}

    def find(self, text: str) -> str | None:
        found = self.exact.get(plain_id(text)) or self.loose.get(person_key(text))
        return found or (self.find(PREFIX.sub("", text)) if PREFIX.match(text) else None)

    def matches(self, parts: Sequence[str]) -> Iterator[Match]:
        for depth, part in enumerate(parts):
            if person := self.find(part):
                yield Match(person, part, (depth, None))
                continue
            words = re.split(
                r"([\W_]+)", re.sub(rf"(?<!\d)({DATE}|{YEAR_LAST})(?!\d)", lambda date: self._kept(date[0]), part)
            )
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
        counts_else = [bool(SELDOM_PEOPLE.fullmatch(match.slot[1] or "")) for match in (a, b)]
        if counts_else[0] != counts_else[1] or not a.text.isdigit():
            return not counts_else[0]
        more = len(people[a.slot]) - len(people[b.slot])
        return more >= 0 if a.is_whole and not b.is_whole else more > 0 and a.is_whole == b.is_whole

    return {
        b.slot for own in found for a in own for b in own if b.text.isdigit() and a.person != b.person and beats(a, b)
    }


def _may_be_a_person(match: Match, parts: Sequence[str], person_depths: Collection[int]) -> bool:
    """A bare number in a longer name is not, below a folder that is someone else's, whom the table lacks."""
    depth, before = match.slot
    if before is None or not match.text.isdigit():
        return True
    numbered = [level for level, part in enumerate(parts[:depth]) if re.search(r"\d", part)]
    if NEVER_PEOPLE.fullmatch(before) or (numbered and SELDOM_PEOPLE.fullmatch(before)):
        return False
    return not any(level in person_depths for level in numbered)


def match_people(paths: Sequence[Path], folder: Path, ids: Ids) -> list[list[Match]]:
    """For each path, the matches that stand. A whole part of the path goes before pieces of one."""
    parts = [parts_of(path, folder) for path in paths]
    found = [list(ids.matches(names)) for names in parts]
    depths = {
        m.slot[0]
        for own in found
        for m in own
        if m.is_whole and (not m.text.isdigit() or len(m.text) > 1 or len(own) == 1)
    }
    found = [[m for m in own if _may_be_a_person(m, names, depths)] for own, names in zip(found, parts, strict=True)]
    discredited, standing = _discredited(found), []
    for matches in found:
        matches = [match for match in matches if not (match.text.isdigit() and match.slot in discredited)]
        named = {match.person for match in matches if match.is_whole and not match.text.isdigit()}
        standing.append([match for match in matches if not named or match.is_whole or match.person in named])
    return standing
