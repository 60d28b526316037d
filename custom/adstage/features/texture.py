"""Grey-level co-occurrence statistics in a window around every voxel."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

Array = np.ndarray
MAX_LEVELS, MAX_RADIUS = 64, 8


@numba.njit(nogil=True, cache=True, inline="always")
def _count_row(
    grey: Array, pair_bin: Array, counts: Array, x: int, y: int, leaving: bool, reach: int, offsets: Array
) -> None:
    """Add to ``counts`` the pairs that end in row ``y``, or take away those that start in it."""
    depth = np.uint64(grey.shape[2] - 1)
    change = np.int32(-1 if leaving else 1)
    for n in range(len(offsets)):
        dx, dy, dz = offsets[n]
        low_y = y if leaving else y - abs(dy)
        column = counts[abs(dz)]
        for low_x in range(x - reach, x + reach + 1 - abs(dx)):
            first = grey[low_x + (dx < 0), low_y + (dy < 0), int(dz < 0) :]
            second = grey[low_x + (dx > 0), low_y + (dy > 0), int(dz > 0) :]
            for z in range(depth):
                column[z, pair_bin[first[z], second[z]]] += change


@numba.njit(nogil=True, cache=True, fastmath=True)
def _plane(
    grey: Array,
    levels: int,
    pair_bin: Array,
    weights: Array,
    count_log: Array,
    offsets: Array,
    radius: int,
    depth_radius: int,
    out: Array,
) -> None:
    """Fill ``out`` for the middle plane of the padded slab ``grey``.

    ``counts[e, z]`` is the histogram of the pairs in the window's cross-section that start at depth z and span e
    further voxels. It slides along y pair by pair, and the window's histogram slides along z by whole vectors.
    """
    bins = weights.shape[1]
    counts = np.zeros((2, grey.shape[2], bins + 1), np.int32)
    window = np.zeros(bins, np.int32)
    pad, span = radius + 1, 2 * depth_radius
    level, square, contrast = weights[0], weights[1], weights[2]
    distance, closeness, share = weights[3], weights[4], weights[5]
    for y in range(1, grey.shape[1] - 1):
        _count_row(grey, pair_bin, counts, pad, y, False, radius, offsets)
        if y >= 2 * radius + 1:
            _count_row(grey, pair_bin, counts, pad, y - 2 * radius - 1, True, radius, offsets)
        row = y - radius - pad
        if row < 0:
            continue
        previous = -2
        for z in range(out.shape[2]):
            if grey[pad, row + pad, z + pad] == levels:
                continue
            start = z + pad - depth_radius
            if previous == z - 1:
                flat_in, flat_out = counts[0, start + span], counts[0, start - 1]
                deep_in, deep_out = counts[1, start + span - 1], counts[1, start - 1]
                for b in range(bins):
                    window[b] += flat_in[b] - flat_out[b] + deep_in[b] - deep_out[b]
            else:
                window[:] = 0
                for extent in range(2):
                    for k in range(start, start + span + 1 - extent):
                        for b in range(bins):
                            window[b] += counts[extent, k, b]
            previous = z

            total = first = second = third = fourth = fifth = squares = same = logs = 0.0
            for b in range(bins):
                n = np.float64(window[b])
                total += n
                first += n * level[b]
                second += n * square[b]
                third += n * contrast[b]
                fourth += n * distance[b]
                fifth += n * closeness[b]
                squares += n * n * share[b]
            if total == 0:
                continue
            peak = np.int32(0)
            for b in range(levels):  # the diagonal comes first; a symmetric count doubles it
                same += window[b]
                peak = max(peak, np.int32(2 * window[b]))
            for b in range(np.uint64(levels), np.uint64(bins)):
                peak = max(peak, window[b])
            for b in range(bins):
                logs += count_log[np.uint32(window[b])]
            mean = first / total
            out[0, row, z] = mean
            out[1, row, z] = np.sqrt(max(second / total - mean * mean, 0.0))
            out[2, row, z] = third / total
            out[3, row, z] = fourth / total
            out[4, row, z] = fifth / total
            out[5, row, z] = squares / total**2
            out[6, row, z] = np.sqrt(squares) / total
            out[7, row, z] = peak / (2 * total)
            out[8, row, z] = max((count_log[int(total)] - logs + (total - same) * np.log(2.0)) / total, 0.0)


def _bins(levels: int) -> tuple[np.ndarray, np.ndarray]:
    """The bin of each unordered pair of levels, with one spare for masked voxels, and each bin's weights."""
    upper = np.triu_indices(levels, 1)
    i, j = (np.concatenate([np.arange(levels), side]) for side in upper)
    pair_bin = np.full((levels + 1, levels + 1), len(i), np.uint16)
    pair_bin[i, j] = pair_bin[j, i] = np.arange(len(i))
    gap = np.abs(i - j)
    return pair_bin, np.stack([(i + j) / 2, (i * i + j * j) / 2, gap**2, gap, 1 / (1 + gap**2), 1 - 0.5 * (gap > 0)])


def texture_maps(
    grey_levels: np.ndarray, mask: np.ndarray | None = None, *, levels: int = 8, radius: int = 2, planar: bool = True
) -> np.ndarray:
    """Mean, std, contrast, dissimilarity, homogeneity, ASM, energy, max and entropy, as float32 ``(9, X, Y, Z)``.

    Pairs are one voxel apart, with both voxels inside the window, the volume and the mask. Counts are symmetric and
    summed over the directions before they are normalised; the formulas are scikit-image's. A voxel outside the mask,
    or with no pair in its window, gets zeros.

    Args:
        grey_levels: whole numbers from 0 to ``levels - 1``.
        planar: square windows and four angles in the first two axes; otherwise cubes and 13 directions.

    Example:
        >>> texture_maps(np.ones((4, 4, 2), int))[:, 0, 0, 0]
        array([1., 0., 0., 0., 1., 1., 1., 1., 0.], dtype=float32)
    """
    grey = np.asarray(grey_levels)
    inside = np.ones(grey.shape, bool) if mask is None else np.asarray(mask) != 0
    if grey.ndim != 3 or inside.shape != grey.shape:
        raise ValueError(f"Expected a 3D array and a mask of its shape, received {grey.shape} and {inside.shape}.")
    if not (2 <= levels <= MAX_LEVELS and 1 <= radius <= MAX_RADIUS):
        raise ValueError(f"levels runs from 2 to {MAX_LEVELS}, radius from 1 to {MAX_RADIUS}; got {levels}, {radius}.")
    out = np.zeros((9, *grey.shape), np.float32)
    values = grey[inside]
    if not values.size:
        return out
    if values.min() < 0 or values.max() >= levels or (grey.dtype.kind == "f" and np.any(values % 1 != 0)):
        raise ValueError(
            f"Expected whole grey levels from 0 to {levels - 1}, received {values.min()} to {values.max()}."
        )

    pad = radius + 1
    padded = np.pad(np.where(inside, grey, levels).astype(np.uint8), pad, constant_values=levels)
    directions = list(itertools.product((-1, 0, 1), repeat=3))[14:]
    offsets = np.array([d for d in directions if not (planar and d[2])])
    pair_bin, weights = _bins(levels)
    count = np.arange(len(offsets) * (2 * radius + 1) ** 3)
    count_log = count * np.log(np.maximum(count, 1))

    def fill(x: int) -> None:
        if inside[x].any():
            near: Any = inside[max(x - radius, 0) : x + pad].any(0)  # all that the plane's windows can reach
            ys, zs = np.flatnonzero(near.any(1)), np.flatnonzero(near.any(0))
            y0, y1, z0, z1 = ys[0], ys[-1] + 1, zs[0], zs[-1] + 1
            part = padded[x : x + 2 * pad + 1, y0 : y1 + 2 * pad, z0 : z1 + 2 * pad].copy()
            target = out[:, x, y0:y1, z0:z1]
            _plane(part, levels, pair_bin, weights, count_log, offsets, radius, 0 if planar else radius, target)

    with ThreadPoolExecutor(os.cpu_count() if grey.size > 1e6 else 1) as pool:
        list(pool.map(fill, range(len(grey))))
    return out
