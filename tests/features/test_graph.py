import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adstage.errors import ScanError
from adstage.features import graph_measures
from adstage.features.connectivity import read_timeseries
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


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sep": "\t"},
        {"sep": " ", "header": False},
        {"sep": ";", "decimal": ","},
        {"encoding": "utf-8-sig"},
        {"index": True},
    ],
)
def test_time_series_read_the_same_however_saved(tmp_path, options):
    series = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 90)), columns=REGIONS)
    (series if "header" in options else series.iloc[:, ::-1]).to_csv(tmp_path / "s.txt", **{"index": False} | options)
    np.testing.assert_allclose(read_timeseries(tmp_path / "s.txt"), series)


def test_a_series_of_another_atlas_is_refused(tmp_path):
    np.savetxt(tmp_path / "s.txt", np.random.default_rng(0).normal(size=(50, 200)))
    with pytest.raises(ScanError, match="200 columns"):
        read_timeseries(tmp_path / "s.txt")


def test_region_names_follow_the_atlas(shared):
    assert list(REGIONS) == pd.read_csv(shared / "atlas" / "aal116_labels.tsv", sep="\t")["name"][:90].tolist()
