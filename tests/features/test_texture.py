import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import graycomatrix, graycoprops

from adstage.features import texture_maps

PROPERTIES = ("mean", "std", "contrast", "dissimilarity", "homogeneity", "ASM", "energy", "max", "entropy")
cases = given(
    shape=st.tuples(*[st.integers(1, 7)] * 3),
    levels=st.integers(2, 17),
    radius=st.integers(1, 3),
    seed=st.integers(0, 999),
)


def statistics(counts):
    if not counts.sum():
        return np.zeros(9)
    matrix = (counts / counts.sum())[..., None, None]
    return [matrix.max() if name == "max" else graycoprops(matrix, name)[0, 0] for name in PROPERTIES]


def window(voxel, radius):
    return tuple(slice(max(at - radius, 0), at + radius + 1) for at in voxel)


@cases
def test_planar_maps_equal_scikit_image(shape, levels, radius, seed):
    grey = np.random.default_rng(seed).integers(levels, size=shape).astype(np.uint8)
    maps = texture_maps(grey, levels=levels, radius=radius)
    assert maps.dtype == np.float32
    for x, y, z in list(np.ndindex(shape))[::3]:
        patch = grey[(*window((x, y), radius), z)].copy()
        counts = graycomatrix(patch, [1], np.radians([0, 45, 90, 135]), levels, symmetric=True).sum((2, 3))
        np.testing.assert_allclose(maps[:, x, y, z], statistics(counts), atol=1e-4)


@cases
def test_masked_3d_maps_equal_a_count_of_every_pair(shape, levels, radius, seed):
    rng = np.random.default_rng(seed)
    grey, mask = rng.integers(levels, size=shape), rng.random(shape) < 0.75
    maps = texture_maps(grey, mask, levels=levels, radius=radius, planar=False)
    assert not maps[:, ~mask].any()
    for voxel in rng.permutation(np.argwhere(mask))[:6]:
        patch, inside = grey[window(voxel, radius)], {*map(tuple, np.argwhere(mask[window(voxel, radius)]))}
        counts = np.zeros((levels, levels))
        for a, step in itertools.product(inside, itertools.product((-1, 0, 1), repeat=3)):
            if any(step) and (b := tuple(np.add(a, step))) in inside:
                counts[patch[a], patch[b]] += 1
        np.testing.assert_allclose(maps[(slice(None), *voxel)], statistics(counts), atol=1e-4)


@pytest.mark.parametrize("value", [8, -1, 0.5, np.nan])
def test_values_that_are_not_grey_levels_are_refused(value):
    with pytest.raises(ValueError, match="whole grey levels"):
        texture_maps(np.full((3, 3, 3), value))
