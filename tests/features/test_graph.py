import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adstage.features import graph_measures
from adstage.preprocess.atlas import REGIONS


@pytest.mark.parametrize("person", ["sub-50003", "sub-50030"])
def test_measures_equal_gretna(shared, person):
    expected = json.loads((shared / "gretna" / "outputs.json").read_text())[person]
    found = graph_measures(np.loadtxt(shared / "gretna" / f"{person}_r.txt"))
    for ours, theirs in {
        "aCp": "aCp",
        "aLp": "aLp",
        "aEloc": "aEloc",
        "assortativity": "ar",
        "synchronization": "as",
    }.items():
        assert found[ours] == pytest.approx(expected[theirs], abs=1e-9)
    if person == "sub-50003":  # the only one with random graphs
        assert found["aSigma"] == pytest.approx(expected["aSigma"], rel=0.03)


@settings(max_examples=5)
@given(nodes=st.sampled_from([8, 21, 66]), seed=st.integers(0, 999))
def test_measures_equal_networkx(nodes, seed):
    matrix = np.corrcoef(np.random.default_rng(seed).normal(size=(nodes, 30)))
    ranked = sorted(((matrix[a, b], a, b) for a in range(nodes) for b in range(a)), reverse=True)
    curves = []
    for percent in range(5, 51, 5):
        graph = nx.empty_graph(nodes)
        graph.add_edges_from((a, b) for r, a, b in ranked[: -(-percent * len(ranked) // 100)] if r > 0)
        curves.append([nx.average_clustering(graph), 1 / nx.global_efficiency(graph)])
    found = graph_measures(matrix, random_graphs=0)
    np.testing.assert_allclose([found["aCp"], found["aLp"]], np.trapezoid(curves, dx=0.05, axis=0), atol=1e-9)


def test_the_seed_fixes_sigma():
    matrix = np.corrcoef(np.random.default_rng(0).normal(size=(40, 30)))
    first, again, other = (graph_measures(matrix, seed=seed)["aSigma"] for seed in (1, 1, 2))
    assert first == again != other


def test_region_names_follow_the_atlas(shared):
    assert list(REGIONS) == pd.read_csv(shared / "atlas" / "aal116_labels.tsv", sep="\t")["name"][:90].tolist()
