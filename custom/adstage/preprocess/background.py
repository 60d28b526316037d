"""Making the air around a head dark, as every later step takes it to be."""

import torch
from torch import Tensor

from adstage.preprocess.geometry import Volume, gaussian, quantiles

NOISY = 0.12  # the mean step between neighbours over the image's range: 0.33 for uniform noise, about 0.03 in tissue


def _has_tissue(data: Tensor, span: float) -> bool:
    """Whether a few lines through the volume hold any stretch that is not noise."""
    steps = data[::8, ::8].diff().abs() / span
    return bool((gaussian(steps, [4]) < NOISY).float().mean() > 0.02)


def _without_noisy_air(head: Volume, low: float, span: float) -> Volume:
    data, steps = head.data, torch.zeros_like(head.data)
    for axis in range(3):
        steps += data.diff(dim=axis, append=data.narrow(axis, -1, 1)).abs_()
    return head.holding((data - low).clamp_(min=0) * (gaussian(steps, [1.5] * 3) < 3 * span * NOISY))


def with_dark_background(head: Volume) -> Volume:
    """The head as it is, unless the edges of its field of view are as bright as tissue.

    They are constant in a brain that was standardised inside its mask, and pure noise in MP2RAGE's UNI image.
    """
    data = head.data
    ends = [slice(None, None, max(side - 1, 1)) for side in data.shape]
    edge = torch.cat([data[ends[0], ends[1]].flatten(), data[ends[0], :, ends[2]].mT.flatten()])
    (low, high), level = quantiles(data[::3, ::3, ::3], 0.001, 0.999), float(edge.median())
    if level <= low + 0.2 * (high - low):
        return head
    if (edge == level).float().mean() > 0.5:
        return head.holding((data - data.min()) * (data != level))
    if edge.diff().abs().mean() > NOISY * (high - low) and _has_tissue(data, high - low):
        return _without_noisy_air(head, low, high - low)
    return head
