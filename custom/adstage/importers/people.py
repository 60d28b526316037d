"""Finding the people in a heap of slices that have no ids.

Neighbouring slices of one head share its folds; slices of different heads share only the outline.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import sparse
from scipy.linalg import hadamard
from scipy.ndimage import gaussian_filter
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree, shortest_path

from adstage.errors import InputError

SIDE, NEIGHBOURS = 56, 8
MIN_GAP, MAX_ALONE = 0.04, 0.05
ASK = "Put each person's pictures in a folder of their own inside the class folder, or give --id-pattern."


def _detail(path: Path) -> np.ndarray:
    """The picture's middle frequencies away from its outline, with a length of 1; zeros if it cannot be read.

    It comes in four parts: those that are even and odd from left to right, and from top to bottom.
    """
    try:
        with Image.open(path) as picture:
            pixels = np.asarray(picture.convert("F").resize((2 * SIDE,) * 2, Image.Resampling.BILINEAR))
    except OSError, Image.DecompressionBombError:
        return np.zeros((4, SIDE**2 // 4), np.float32)
    inside = gaussian_filter((pixels > 0.05 * pixels.max()).astype(np.float32), 2.5) ** 8
    detail = (
        ((gaussian_filter(pixels, 0.7) - gaussian_filter(pixels, 2)) * inside).reshape(SIDE, 2, SIDE, 2).mean((1, 3))
    )
    quarters = [
        turned[: SIDE // 2, : SIDE // 2].ravel()
        for turned in (detail, detail[:, ::-1], detail[::-1], detail[::-1, ::-1])
    ]
    parts = hadamard(4, np.float32) @ quarters
    return parts / (np.linalg.norm(parts) + 1e-9)


def _likeness(some: np.ndarray, every: np.ndarray) -> np.ndarray:
    """The best correlation of each pair under any flip, which only changes the signs of two of the parts."""
    even, across, down, both = (some[:, part] @ every[:, part].T for part in range(4))
    return even + np.maximum(across + np.abs(down + both), np.abs(down - both) - across)


def _likeness_tree(vectors: np.ndarray) -> sparse.coo_matrix:
    """The spanning forest that links each picture by its best matches; its weights are 2 minus the correlation."""
    count = min(NEIGHBOURS, len(vectors) - 1)
    columns, values = [], []
    for start in range(0, len(vectors), 512):
        alike = _likeness(vectors[start : start + 512], vectors)
        np.fill_diagonal(alike[:, start:], -1)
        columns.append(np.argpartition(alike, -count, axis=1)[:, -count:].copy())
        values.append(np.take_along_axis(alike, columns[-1], 1))
    links = (np.arange(len(vectors)).repeat(count), np.concatenate(columns).ravel())
    return minimum_spanning_tree(
        sparse.csr_matrix((2 - np.concatenate(values).ravel(), links), (len(vectors),) * 2)
    ).tocoo()


def group_pictures(paths: Sequence[Path], labels: Sequence[str]) -> list[dict[str, Any]]:
    """``subject`` and ``slice`` for each picture. Raises if the links do not fall clearly into close and distant."""
    vectors = np.empty((len(paths), 4, SIDE**2 // 4), np.float32)
    with ThreadPoolExecutor() as pool:
        for index, vector in enumerate(pool.map(_detail, paths)):
            vectors[index] = vector
    readable = vectors.any((1, 2))
    tree = _likeness_tree(vectors)
    edges = np.sort(np.r_[(2 - tree.data).clip(0.45, 0.8), 0.45, 0.8])
    gap = int(np.diff(edges).argmax())
    close = 2 - tree.data > edges[gap : gap + 2].mean()
    chains = sparse.csr_matrix((np.ones(close.sum()), (tree.row[close], tree.col[close])), tree.shape)
    count, person = connected_components(chains, directed=False)
    alone = (np.bincount(person)[person] == 1)[readable].mean() if readable.any() else 1
    mixed = len(set(zip(person, labels, strict=True))) > count
    if edges[gap + 1] - edges[gap] < MIN_GAP or alone > MAX_ALONE or mixed:
        cause = "pictures of one head lie in different classes" if mixed else "they are not runs of neighbouring slices"
        raise InputError(f"People cannot be told apart in these pictures: {cause}. {ASK}")

    found: list[dict[str, Any]] = [{"subject": "", "dropped": "the picture is blank or unreadable"}] * len(paths)
    for number, group in enumerate(np.unique(person[readable]), 1):
        members = np.flatnonzero(person == group)
        chain = chains[members][:, members]
        end = shortest_path(chain, directed=False, indices=0).argmax()
        for position, index in enumerate(members[np.argsort(shortest_path(chain, directed=False, indices=end))]):
            found[index] = {"subject": f"person_{number:04d}", "slice": position}
    return found
