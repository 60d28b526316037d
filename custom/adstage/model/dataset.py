"""Views as a dataset. They stream from the cache, so memory does not grow with the cohort."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from adstage.features.augment import Augment
from adstage.machine import rank, world_size
from adstage.model.prepared import Prepared
from adstage.model.recipe import Recipe
from adstage.model.targets import graded

MAX_HELD_BYTES, MAX_BATCH_VALUES = 500_000_000, 4_000_000


class ViewDataset(Dataset):
    """One sample a view: ``image``, ``numeric``, ``label`` (-1 if unknown), ``target`` and the index of its ``scan``.

    A target holds class shares: the label's alone, or with ``grading`` partly those that clinical scores suggest.
    """

    def __init__(self, items: Sequence[Prepared], recipe: Recipe, grading: float = 0.0) -> None:
        self.items, self.recipe = list(items), recipe
        index = {name: number for number, name in enumerate(recipe.classes)}
        self.labels = torch.tensor([index.get(item.scan.label, -1) for item in items], dtype=torch.long)
        self.targets = (self.labels[:, None] == torch.arange(len(index))).float()
        if grading:
            self.targets = graded([item.scan for item in items], self.targets, grading)
        self.numeric = torch.tensor([item.numeric for item in items]).view(len(items), len(recipe.numeric_names))
        self.samples = [(scan, view) for scan, item in enumerate(items) for view in range(item.views)]
        self.blank = np.zeros((1, len(recipe.channel_names), *recipe.layout.view_shape), np.float16)
        self.held: dict[int, np.ndarray] | None = {} if len(self.samples) * self.blank.nbytes < MAX_HELD_BYTES else None

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def class_counts(self) -> list[int]:
        labels = self.labels[[scan for scan, _ in self.samples]]
        return torch.bincount(labels, minlength=len(self.recipe.classes)).tolist()

    def views(self, scan: int) -> np.ndarray:
        """A small cohort is kept in memory once read; a large one is mapped from disk each time."""
        entry = self.items[scan].image
        if entry is None:
            return self.blank
        if self.held is None:
            return entry["views"]
        if scan not in self.held:
            self.held[scan] = np.array(entry["views"])
        return self.held[scan]

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        pairs = [self.samples[index] for index in indices]
        scans = torch.tensor([scan for scan, _ in pairs])
        image = torch.from_numpy(np.stack([self.views(scan)[view] for scan, view in pairs]))
        of_scans = {"numeric": self.numeric, "label": self.labels, "target": self.targets}
        return {"image": image, "scan": scans} | {name: values[scans] for name, values in of_scans.items()}

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: values[0] for name, values in self.__getitems__([index]).items()}


class ViewLoader(DataLoader):
    """Batches from ``batch_sampler``, or else in order, as large as fits in little memory."""

    def __init__(self, dataset: ViewDataset, batch_sampler: Sampler | None = None) -> None:
        size = 1 if batch_sampler else int(np.clip(MAX_BATCH_VALUES // max(dataset.blank.size, 1), 1, 64))
        super().__init__(dataset, size, batch_sampler=batch_sampler, collate_fn=dict)  # the dataset builds batches


class EvenBatches(Sampler):
    """Shuffled batches of nearly one size, so that no last batch is tiny, shared evenly among ``torchrun``'s ranks.

    The order follows ``epoch``, which the Reseed handler sets.
    """

    def __init__(self, samples: int, batch_size: int, seed: int) -> None:
        self.samples, self.seed, self.epoch = samples, seed, 0
        self.batches = max(round(samples / (batch_size * world_size())), 1)

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(self.samples)
        batches = np.array_split(order, self.batches * world_size())
        return (batch.tolist() for batch in batches[rank() :: world_size()])


class PrepareBatch:
    """An engine's ``prepare_batch``."""

    def __init__(self, recipe: Recipe, augment: Augment | None = None) -> None:
        self.recipe, self.augment = recipe, augment

    def __call__(self, batch: dict[str, Tensor], device: torch.device, non_blocking: bool = False) -> tuple[Any, ...]:
        image, numeric, target = (
            batch[k].to(device, non_blocking=non_blocking) for k in ("image", "numeric", "target")
        )
        if self.augment is not None:
            image, numeric, target = self.augment(image, numeric, target, t1="t1" in self.recipe.inputs)
        return image.float(), target, (numeric,), {}
