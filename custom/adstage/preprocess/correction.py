"""Bias-field correction, denoising and intensity normalisation of a masked brain."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adstage.errors import ScanError
from adstage.preprocess.geometry import gaussian, quantiles


def tissue_levels(values: Tensor) -> Tensor:
    """The intensities of fluid, grey and white matter: three-class k-means, ignoring the extremes."""
    low, *centres, high = quantiles(values, 0.002, 0.05, 0.45, 0.85, 0.998)
    if not high > low:
        raise ScanError("the brain region holds a single intensity")
    counts = torch.histc(values.float(), 512, low, high).cpu().numpy() + 1e-9
    bins, levels = np.linspace(low, high, 512), np.array(centres)
    for _ in range(40):
        nearest = np.abs(bins[:, None] - levels).argmin(1)
        sizes = np.bincount(nearest, counts, 3)
        levels = np.where(sizes > 0, np.bincount(nearest, counts * bins, 3) / np.maximum(sizes, 1e-12), levels)
    return torch.tensor(np.sort(levels), dtype=torch.float32)


def normalise(image: Tensor, levels: Tensor) -> Tensor:
    """Map fluid to 0, grey matter to 0.5 and white matter to 1, so that scanner contrast drops out."""
    fluid, grey, white = levels.tolist()
    darker = ((image - fluid) / max(grey - fluid, 1e-12)).clamp(0, 1)
    brighter = ((image - grey) / max(white - grey, 1e-12)).clamp(0, 1.4)
    return (darker + brighter) / 2


def bias_field(image: Tensor, mask: Tensor, *, degree: int = 3, iterations: int = 25) -> Tensor:
    """The smooth gain that best sharpens the brain's histogram into three tissues.

    A polynomial in the log domain is fitted in turn with a Gaussian mixture (Van Leemput et al. 1999,
    doi:10.1109/42.811268), on about 40,000 voxels. The result has a median of 1 in the brain.
    """
    step = max(1, round((int(mask.sum()) / 40_000) ** (1 / 3)))
    sparse = (slice(None, None, step),) * 3
    smooth = gaussian(image, [0.7] * 3)[sparse]
    inside = mask[sparse] & (smooth > 0.3 * smooth[mask[sparse]].median())
    logs = smooth[inside].log()

    orders = torch.arange(degree + 1, device=image.device)
    axes = [
        torch.special.legendre_polynomial_p(torch.linspace(-1, 1, side, device=image.device)[:, None], orders)
        for side in image.shape
    ]
    terms = torch.tensor([t for t in itertools.product(range(degree + 1), repeat=3) if sum(t) <= degree]).T
    x, y, z = (axis[at * step][:, term] for axis, at, term in zip(axes, inside.nonzero().T, terms, strict=True))
    basis = x * y * z
    stiffness = torch.diag(2e-3 * terms.sum(0).float() ** 2).to(image.device)

    means = torch.tensor(quantiles(logs, 0.08, 0.45, 0.85), device=image.device)[:, None]
    variances, shares = torch.full_like(means, float(logs.var()) / 4 + 1e-6), torch.full_like(means, 1 / 3)
    field, weights = torch.zeros_like(logs), logs.new_zeros(terms.shape[1])
    for _ in range(iterations):
        flat = logs - field
        member = (shares.log() - 0.5 * variances.log() - 0.5 * (flat - means) ** 2 / variances).softmax(0) + 1e-9
        shares = member.mean(1, keepdim=True)
        means = (member * flat).mean(1, keepdim=True) / shares
        variances = (member * (flat - means) ** 2).mean(1, keepdim=True) / shares + 1e-4
        precision = (member / variances).sum(0)
        expected = (member * means / variances).sum(0) / precision
        weighted = basis.T * (precision / precision.sum())
        weights = torch.linalg.solve(weighted @ basis + stiffness, weighted @ (logs - expected))
        field = basis @ weights

    cube = image.new_zeros((degree + 1,) * 3)
    cube[tuple(terms)] = weights
    whole = torch.einsum("abc,xa,yb,zc->xyz", cube, *axes)
    return (whole.clamp(float(field.min()), float(field.max())) - field.median()).exp()


def noise_level(image: Tensor, mask: Tensor) -> float:
    """The noise's standard deviation, from the median size of the finest diagonal detail in the brain."""
    detail = image.diff(dim=0).diff(dim=1).diff(dim=2)[mask[1:, 1:, 1:]]
    return quantiles(detail.abs(), 0.5)[0] / 0.6745 / 8**0.5


def denoise(image: Tensor, sigma: float, *, strength: float = 1.0) -> Tensor:
    """Non-local means over the 26 neighbours, with the Rician floor removed.

    Neighbours are compared in a lightly smoothed copy, which stands in for comparing patches (Manjón et al. 2012,
    doi:10.1016/j.media.2011.04.003).
    """
    if sigma <= 0:
        return image
    padded = F.pad(image, (1,) * 6)
    values = padded.flatten()
    guide = gaussian(padded, [0.6] * 3).flatten() / (strength * sigma)
    total, weights = values.clone(), torch.ones_like(values)
    strides = np.array(padded.stride())
    for offset in list(itertools.product((-1, 0, 1), repeat=3))[14:]:  # each pair of opposite neighbours once
        shift = int(strides @ offset)
        weight = (guide[shift:] - guide[:-shift]).square_().clamp_(max=30).neg_().exp_()
        total[shift:].addcmul_(weight, values[:-shift])
        total[:-shift].addcmul_(weight, values[shift:])
        weights[shift:] += weight
        weights[:-shift] += weight
    mean = (total / weights).view_as(padded)[1:-1, 1:-1, 1:-1]
    return (mean**2 - sigma**2).clamp(min=0).sqrt()
