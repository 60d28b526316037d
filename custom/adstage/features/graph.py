"""Measures of binary brain graphs, as GRETNA defines them (Wang et al. 2015, doi:10.3389/fnhum.2015.00386).

A graph is one row of 64-bit words a node, so that sets of neighbours are intersected a word at a time.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

Array = np.ndarray
PERCENT_KEPT = np.arange(5, 51, 5)
ONE = np.uint64(1)
compiled = numba.njit(nogil=True, cache=True)


def _count_bits(_context: Any, word: Any) -> Any:
    """The number of set bits, as one processor instruction."""
    return numba.int64(word), lambda _context, builder, _signature, arguments: builder.ctpop(arguments[0])


_ones: Any = intrinsic(_count_bits)


@compiled
def _toggle(graph: Array, a: int, b: int) -> None:
    graph[a, b >> 6] ^= ONE << np.uint64(b & 63)
    graph[b, a >> 6] ^= ONE << np.uint64(a & 63)


@compiled
def _linked(graph: Array, a: int, b: int) -> bool:
    return (graph[a, b >> 6] >> np.uint64(b & 63)) & ONE != 0


@compiled
def _from_edges(edges: Array, nodes: int) -> Array:
    graph = np.zeros((nodes, (nodes + 63) // 64), np.uint64)
    for e in range(len(edges)):
        _toggle(graph, edges[e, 0], edges[e, 1])
    return graph


@compiled
def _clustering(graph: Array, edges: Array, degrees: Array) -> Array:
    closed = np.zeros(len(graph))
    for e in range(len(edges)):
        a, b, shared = edges[e, 0], edges[e, 1], 0
        for w in range(graph.shape[1]):
            shared += _ones(graph[a, w] & graph[b, w])
        closed[a] += shared
        closed[b] += shared
    return closed / np.maximum(degrees * (degrees - 1), 1)


@compiled
def _efficiency(graph: Array, members: Array) -> float:
    """The mean inverse distance between the nodes in the set ``members``, by paths inside it."""
    words = graph.shape[1]
    unseen, frontier, reached = np.empty(words, np.uint64), np.empty(words, np.uint64), np.empty(words, np.uint64)
    size, total = 0, 0.0
    for w in range(words):
        size += _ones(members[w])
    for source in range(len(graph)):
        if not (members[source >> 6] >> np.uint64(source & 63)) & ONE:
            continue
        for w in range(words):
            unseen[w], reached[w] = members[w], graph[source, w]
        unseen[source >> 6] ^= ONE << np.uint64(source & 63)
        left = size - 1
        for distance in range(1, size):
            found = 0
            for w in range(words):
                frontier[w] = reached[w] & unseen[w]
                unseen[w] ^= frontier[w]
                found += _ones(frontier[w])
            total += found / distance
            left -= found
            if found == 0 or left == 0:
                break
            for w in range(words):
                bits = frontier[w]
                while bits:
                    node = 64 * w + _ones(~bits & (bits - ONE))  # the lowest set bit
                    bits &= bits - ONE
                    for v in range(words):
                        reached[v] |= graph[node, v]
    return total / (size * (size - 1)) if size > 1 else 0.0


@compiled
def _random_means(edges: Array, degrees: Array, everyone: Array, draws: Array) -> tuple[float, float]:
    """Mean Cp and Lp of graphs rewired with their degrees kept; each row of ``draws`` holds one graph's swaps."""
    clustering = path = 0.0
    for swaps in draws:
        ends = edges.copy()
        graph = _from_edges(ends, len(degrees))
        for s in range(len(swaps)):
            first, second, side = swaps[s, 0] >> 1, swaps[s, 1] >> 1, swaps[s, 1] & 1
            a, b, c, d = ends[first, 0], ends[first, 1], ends[second, side], ends[second, 1 - side]
            if (a == c) | (a == d) | (b == c) | (b == d) or _linked(graph, a, d) or _linked(graph, c, b):
                continue
            _toggle(graph, a, b)
            _toggle(graph, c, d)
            _toggle(graph, a, d)
            _toggle(graph, c, b)
            ends[first, 1], ends[second, 1 - side] = d, b
        clustering += _clustering(graph, ends, degrees).mean()
        path += 1 / _efficiency(graph, everyone)
    return clustering / len(draws), path / len(draws)


def _measure(linked: Array, random_graphs: int, rng: np.random.Generator) -> dict[str, Any]:
    edges = np.ascontiguousarray(np.argwhere(np.triu(linked)))
    degrees = linked.sum(1)
    graph = _from_edges(edges, len(linked))
    everyone = np.packbits(np.arange(64 * graph.shape[1]) < len(graph), bitorder="little").view(np.uint64)
    nodal, efficiency = _clustering(graph, edges, degrees), _efficiency(graph, everyone)
    sigma = np.nan
    if random_graphs:
        draws = rng.integers(2 * len(edges), size=(random_graphs, 2 * len(edges), 2), dtype=np.int32)
        random_clustering, random_path = _random_means(edges, degrees, everyone, draws)
        sigma = nodal.mean() / random_clustering * random_path * efficiency if random_clustering else np.nan
    ends = degrees[edges] - degrees[edges].mean()
    spectrum = np.linalg.eigvalsh(np.diag(degrees) - linked)
    return {
        "aCp": nodal.mean(),
        "aLp": 1 / efficiency,
        "aEg": efficiency,
        "aEloc": np.mean([_efficiency(graph, neighbours) for neighbours in graph]),
        "aSigma": sigma,
        "assortativity": ends.prod(1).mean() / ends.var() if ends.var() else np.nan,
        "synchronization": spectrum[1] / spectrum[-1] if spectrum[1] > 1e-9 else 0.0,
        "nodal_aCp": nodal,
    }


def graph_measures(correlation: Array, *, random_graphs: int = 100, seed: int = 0) -> dict[str, Any]:
    """Areas under each measure over sparsity 0.05 to 0.50, for the strongest positive correlations.

    Returns ``aCp``, ``aLp``, ``aEg``, ``aEloc``, ``aSigma``, ``assortativity`` and ``synchronization`` as floats (NaN
    where undefined), and ``nodal_aCp`` with one value a node. Correlations that are not finite make no edge.
    """
    matrix = np.asarray(correlation, dtype=float)
    if matrix.ndim != 2 or len(matrix) < 3 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"Expected a square matrix of at least 3 regions, received shape {matrix.shape}.")
    if not np.allclose(matrix, matrix.T, atol=1e-5, equal_nan=True):
        raise ValueError("Expected a symmetric correlation matrix.")
    strength = np.triu(np.where(np.isfinite(matrix), matrix, 0), 1).clip(min=0)
    ranked = np.sort(strength[np.triu_indices(len(matrix), 1)])[::-1]
    if not ranked[0]:
        raise ValueError("The matrix has no positive correlation between two regions.")
    rng, curves = np.random.default_rng(seed), []
    for percent in PERCENT_KEPT:
        kept = (strength >= ranked[-(-percent * len(ranked) // 100) - 1]) & (strength > 0)
        curves.append(_measure(kept | kept.T, random_graphs, rng))
    areas = {name: np.trapezoid([curve[name] for curve in curves], PERCENT_KEPT / 100, axis=0) for name in curves[0]}
    return {name: area if area.ndim else float(area) for name, area in areas.items()}
