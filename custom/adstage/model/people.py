"""The record of whom a run saw: enough to recognise them again and to refit the baselines. It is never exported."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from adstage.cohort.audit import same_files, same_people
from adstage.files import write_bytes
from adstage.model.inputs import Prepared

FILE = "people.npz"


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

    @classmethod
    def of(cls, items: Sequence[Prepared], columns: Sequence[str]) -> "People":
        sketches = {index: np.array(item.image["sketch"]) for index, item in enumerate(items) if item.image}
        return cls(
            np.array([item.scan.subject for item in items]),
            np.array([item.scan.label for item in items]),
            np.array([item.content for item in items]),
            np.array(columns, str),
            np.array([[item.scan.numbers.get(name, np.nan) for name in columns] for item in items]),
            np.concatenate(list(sketches.values())) if sketches else np.zeros((0, 0), np.float16),
            np.repeat(list(sketches), [len(sketch) for sketch in sketches.values()]).astype(int),
        )

    @classmethod
    def load(cls, folder: Path | None) -> "People | None":
        if folder is None or not (folder / FILE).is_file():
            return None
        with np.load(folder / FILE) as arrays:
            return cls(**arrays)

    def save(self, folder: Path) -> None:
        stream = io.BytesIO()
        np.savez(stream, **vars(self))
        write_bytes(folder / FILE, stream.getvalue())

    def __add__(self, other: "People") -> "People":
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
        )

    def voxels(self) -> np.ndarray:
        """Each scan's mean sketch, flat; NaN for a scan without an image."""
        sums = np.zeros((len(self.subject), int(np.prod(self.sketches.shape[1:]))), np.float32)
        for scan, sketch in zip(self.sketch_of, self.sketches, strict=True):
            sums[scan] += sketch.ravel()
        counts = np.bincount(self.sketch_of, minlength=len(sums)).astype(np.float32)[:, None]
        return sums / np.where(counts > 0, counts, np.nan)

    def twins(self, names: Sequence[str] | None = None) -> set[tuple[str, str]]:
        """Pairs of names, by default the subjects, under which one file or one head appears."""
        owners = self.subject if names is None else np.array(names)
        pairs = same_files(self.content.tolist(), owners.tolist())
        if len(self.sketches):
            detail = self.sketches.astype(np.float32)
            detail -= gaussian_filter(detail, 1.5, axes=range(1, detail.ndim))
            pairs |= same_people(detail.reshape(len(detail), -1), owners[self.sketch_of].tolist())
        return pairs

    def recognises(self, others: "People") -> np.ndarray:
        """For each of the others' scans, whether its person is one of these, by name, file or likeness."""
        names = [f"0{name}" for name in self.subject] + [f"1{name}" for name in others.subject]
        again = {new[1:] for old, new in (self + others).twins(names) if old[0] != new[0]}
        again |= set(others.subject[np.isin(np.char.lower(others.subject), np.char.lower(self.subject))])
        return np.isin(others.subject, list(again))
