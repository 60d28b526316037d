"""Views as MONAI samples. They stream from the cache, so memory does not grow with the cohort."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.data.utils import list_data_collate
from monai.transforms.compose import Compose
from torch import Tensor

from adstage.data.prepared import Prepared
from adstage.data.targets import graded
from adstage.features.scores import usual_scores

MAX_HELD_BYTES, MAX_BATCH_VALUES, MAX_BATCH_VIEWS = 500_000_000, 4_000_000, 64
Sample = dict[str, Any]


def plain(values: Tensor) -> Tensor:
    """Without the metadata that MONAI's transforms add, which would slow every operation of a network."""
    return values.as_subclass(Tensor)


def transform_of(loader: object) -> Any:
    """The transform of a data loader's dataset, or None: an overlay may declare any kind of either."""
    return getattr(getattr(loader, "dataset", None), "transform", None)


class Views(Sequence[Sample]):
    """The ``data`` of any MONAI dataset, with one sample a view.

    A sample holds ``image``, ``numeric``, the class number as ``label`` (-1 if unknown), the name of its ``scan``, and
    as ``target`` the class shares to train towards. Of the scans whose ``weight`` is under 1, only that share of the
    views are samples.

    Args:
        shape: the channels and sides of a view, for scans that have no image.
        numeric_features: how many numeric inputs each scan has.
        grading: how far targets move from the label towards what the scores and the ``teacher`` columns suggest.
    """

    def __init__(
        self,
        items: Sequence[Prepared],
        *,
        classes: Sequence[str],
        shape: Sequence[int],
        numeric_features: int = 0,
        grading: float = 0.0,
        teacher: Sequence[str] = (),
    ) -> None:
        self.items, self.classes, self.shape = list(items), list(classes), tuple(shape)
        number = {name: index for index, name in enumerate(classes)}
        self.labels = torch.tensor([number.get(item.scan.label, -1) for item in items], dtype=torch.long)
        self.targets = (self.labels[:, None] == torch.arange(len(classes))).float()
        if grading:
            names = list(dict.fromkeys([*usual_scores([item.scan for item in items]), *teacher]))
            self.targets = graded(items, self.targets, names, grading)
        self.weights = torch.tensor([item.weight for item in items])
        self.numeric = torch.tensor([item.numeric for item in items]).view(len(items), numeric_features)
        self._of_scan = [
            {"numeric": numeric, "label": label, "target": target, "scan": item.scan.name}
            for item, numeric, label, target in zip(items, self.numeric, self.labels, self.targets, strict=True)
        ]
        places = [(scan, view) for scan, item in enumerate(items) for view in range(item.views)]
        draws = np.random.default_rng(0).random(len(places))
        self._places = [place for place, draw in zip(places, draws, strict=True) if draw < items[place[0]].weight]
        self._fits_in_memory = len(places) * math.prod(shape) * np.float16().nbytes < MAX_HELD_BYTES
        self._held: dict[int, np.ndarray] = {}
        self._transform: Callable[[Sample], Sample] = dict
        self._dtype = torch.float32

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Sample:  # type: ignore[override]
        return self._sample(*self._places[index])

    @property
    def class_counts(self) -> list[int]:
        """Of views, not scans."""
        labels = self.labels[[scan for scan, _ in self._places]]
        return torch.bincount(labels, minlength=len(self.classes)).tolist()

    @property
    def lacks_a_class(self) -> bool:
        return 0 in self.class_counts

    @property
    def batch_size(self) -> int:
        """As many views as can be scored at once in little memory."""
        return int(np.clip(MAX_BATCH_VALUES // max(math.prod(self.shape), 1), 1, MAX_BATCH_VIEWS))

    def _stored(self, scan: int) -> np.ndarray:
        """A small cohort is kept in memory once read; a large one is mapped from disk each time."""
        entry = self.items[scan].image
        if entry is None:
            return np.zeros((1, *self.shape), np.float16)
        if not self._fits_in_memory:
            return entry["views"]
        if scan not in self._held:
            self._held[scan] = np.array(entry["views"])
        return self._held[scan]

    def _sample(self, scan: int, view: int) -> Sample:
        image = torch.from_numpy(np.require(self._stored(scan)[view], requirements="W")).to(self._dtype)
        return self._transform({"image": image, **self._of_scan[scan]})

    def through(self, transform: Callable[[Sample], Sample]) -> Views:
        """The same views, each of which passes through ``transform``."""
        views = copy.copy(self)
        views._transform = transform
        return views

    def for_dataset_with(self, transform: object) -> Views:
        """The same views, left in half precision if there is nothing to transform: whole brains batch faster so."""
        views = copy.copy(self)
        if isinstance(transform, Compose) and not transform.transforms:
            views._dtype = torch.float16
        return views

    def images_of(self, scan: int) -> list[Tensor]:
        return [torch.as_tensor(self._sample(scan, view)["image"]).float() for view in range(self.items[scan].views)]

    def batches(self) -> Iterator[Sample]:
        """All samples in order, collated."""
        for start in range(0, len(self), self.batch_size):
            yield list_data_collate([self[index] for index in range(len(self))[start : start + self.batch_size]])
