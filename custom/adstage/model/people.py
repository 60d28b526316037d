"""The record of whom a run saw: enough to recognise them again and to refit the baselines. It is never exported."""

import io
import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from adstage.cohort.audit import MAX_STRANGERS_LEAD, MIN_PEOPLE, likeness_of_namesakes, same_files, same_people
from adstage.data.prepared import Prepared
from adstage.errors import InputError
from adstage.files import write_bytes
from adstage.ledger import Ledger

FILE = "people.npz"
PICTURE_FLIPS: list[tuple[int, ...]] = [(1,), (2,), (1, 2)]


@dataclass(frozen=True)
class People:
    """Arrays with one entry a scan, except ``sketches``, whose scans ``sketch_of`` gives."""

    subject: np.ndarray
    label: np.ndarray
    content: np.ndarray
    columns: np.ndarray
    numbers: np.ndarray
    sketches: np.ndarray
    sketch_of: np.ndarray
    volumes: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # runs before format 4 have none

    @classmethod
    def of(cls, items: Sequence[Prepared], columns: Sequence[str]) -> People:
        sketches = {index: np.array(item.image["sketch"]) for index, item in enumerate(items) if item.image}
        return cls(
            np.array([item.scan.subject for item in items]),
            np.array([item.scan.label for item in items]),
            np.array([item.content for item in items]),
            np.array(columns, str),
            np.array([[item.scan.numbers.get(name, np.nan) for name in columns] for item in items]),
            np.concatenate(list(sketches.values())) if sketches else np.zeros((0, 0), np.float16),
            np.repeat(list(sketches), [len(sketch) for sketch in sketches.values()]).astype(int),
            np.array([item.volumes for item in items]),
        )

    @classmethod
    def load(cls, folder: Path | None) -> People | None:
        if folder is None or not (folder / FILE).is_file():
            return None
        try:
            with np.load(folder / FILE) as arrays:
                return cls(**arrays)
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{folder / FILE} is damaged. Without it the model still predicts.") from error

    def save(self, folder: Ledger) -> None:
        stream = io.BytesIO()
        np.savez(stream, **vars(self))
        write_bytes(folder.file(FILE), stream.getvalue())

    def __add__(self, other: People) -> People:
        sketches = [people.sketches for people in (self, other) if len(people.sketches)] or [self.sketches]
        return People(
            np.concatenate([self.subject, other.subject]),
            np.concatenate([self.label, other.label]),
            np.concatenate([self.content, other.content]),
            self.columns,
            np.concatenate(
                [self.numbers, pd.DataFrame(other.numbers, columns=other.columns).reindex(columns=self.columns)]
            ),
            np.concatenate(sketches),
            np.concatenate([self.sketch_of, other.sketch_of + len(self.subject)]),
            pd.concat([pd.DataFrame(own.volumes).reindex(range(len(own.subject))) for own in (self, other)]).to_numpy(
                float
            ),
        )

    def with_young(self, young: Sequence[Prepared]) -> People:
        """With young controls, who get no label: they are to be recognised, but would weaken the baselines."""
        if not young:
            return self
        return self + replace(People.of(young, self.columns.tolist()), label=np.full(len(young), ""))

    def voxels(self) -> np.ndarray:
        """Each scan's mean sketch, flat; NaN for a scan without an image."""
        sums = np.zeros((len(self.subject), int(np.prod(self.sketches.shape[1:]))), np.float32)
        for scan, sketch in zip(self.sketch_of, self.sketches, strict=True):
            sums[scan] += sketch.ravel()
        counts = np.bincount(self.sketch_of, minlength=len(sums)).astype(np.float32)[:, None]
        return sums / np.where(counts > 0, counts, np.nan)

    def _prints(self) -> np.ndarray:
        detail = self.sketches.astype(np.float32)
        detail -= gaussian_filter(detail, 1.5, axes=range(1, detail.ndim))
        return detail

    def twins(self, names: Sequence[str] | None = None) -> set[tuple[str, str]]:
        """Pairs of names, by default the subjects, under which one file or one head appears."""
        owners = self.subject if names is None else np.array(names)
        pairs = same_files(self.content.tolist(), owners.tolist())
        if len(self.sketches):
            flips = PICTURE_FLIPS if self.sketches.ndim == 3 else [(1,)]  # of a volume, left for right
            pairs |= same_people(self._prints(), owners[self.sketch_of].tolist(), flips)
        return pairs

    def _strangers(self, names: Sequence[str], namesakes: set[str]) -> set[str]:
        """The shared ids whose images show two people. ``names`` are ids after a 0 for the old and a 1 for the new."""
        owners = np.array(names)[self.sketch_of].tolist()
        imaged = set(owners)
        compared = sorted(name for name in namesakes if {f"0{name}", f"1{name}"} <= imaged)
        if len(imaged) < MIN_PEOPLE or not compared:
            return set()
        leads = likeness_of_namesakes(self._prints(), owners, [(f"1{name}", f"0{name}") for name in compared])
        return {name for name, lead in zip(compared, leads, strict=True) if lead < MAX_STRANGERS_LEAD}

    def _age_and_sex(self) -> set[tuple[str, float, float]]:
        rows = zip(np.char.lower(self.subject).tolist(), self.numbers[:, :2].tolist(), strict=True)
        return {(name, age, sex) for name, (age, sex) in rows if math.isfinite(age + sex)}

    def recognises(self, others: People) -> np.ndarray:
        """For each of the others' scans, whether its person is one of these: by file, by likeness, or by an id.

        Ids such as sub-001 recur between cohorts, so an id does not count where the images show another person.
        """
        old, new = (np.char.lower(people.subject) for people in (self, others))
        both, names = self + others, [f"0{name}" for name in old] + [f"1{name}" for name in new]
        again = {second[1:] for first, second in both.twins(names) if first[0] != second[0]}
        namesakes = set(old) & set(new)
        if self.sketches.ndim == 3:  # pictures of one person differ too, where they are of other slices
            again |= {name for name, *_ in self._age_and_sex() & others._age_and_sex()}
        return np.isin(new, list(again | (namesakes - both._strangers(names, namesakes - again))))
