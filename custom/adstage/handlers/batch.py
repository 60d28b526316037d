"""A training batch on its way to the network."""

from collections.abc import Mapping
from typing import Any

import torch
from monai.engines.utils import PrepareBatch
from monai.transforms.transform import Randomizable

from adstage.data.augment import Augment
from adstage.data.views import Sample, plain


class AugmentBatch(PrepareBatch, Randomizable):
    """A trainer's ``prepare_batch`` that augments all views at once, after any transforms of single views.

    Args:
        strengths: the arguments of ``Augment``.
        t1: whether the first channel is a T1w.
    """

    def __init__(self, *, strengths: Mapping[str, Any], t1: bool) -> None:
        self.augment, self.t1 = Augment(**strengths), t1
        self.set_random_state()

    def __call__(
        self, batchdata: Sample, device: torch.device | str | None = None, non_blocking: bool = False, **kwargs: Any
    ) -> tuple[Any, ...]:
        keys = ("image", "numeric", "target")
        image, numeric, target = (plain(batchdata[key]).to(device, non_blocking=non_blocking) for key in keys)
        image, numeric, target = self.augment.mixed([self.augment(image, t1=self.t1), numeric, target], self.R)
        return image, target, (numeric,), {}
