import numpy as np
import pandas as pd
import pytest

from adstage.errors import ScanError
from adstage.features.connectivity import read_timeseries
from adstage.preprocess.atlas import REGIONS

SERIES = pd.DataFrame(np.random.default_rng(0).normal(size=(42, 90)).round(3), columns=REGIONS)


@pytest.mark.parametrize(
    "text",
    [
        SERIES.iloc[:, ::-1].to_csv(),
        SERIES.to_csv(index=False).replace(",", ", "),
        SERIES.to_csv(index=False, quoting=1),
        SERIES.to_csv(index=False, header=False, sep=";", decimal=","),
        SERIES.to_csv(index=False, header=False, sep=" ", float_format="%e").replace(" ", "   "),
        SERIES.set_axis(range(1, 91), axis=1).to_csv(index=False, sep="\t"),
        "Resting state\n\n" + SERIES.to_csv(index=False),
    ],
    ids=["by name", "spaces", "quoted", "decimal commas", "matlab", "numbered", "title"],
)
def test_time_series_as_people_save_them(tmp_path, text):
    (tmp_path / "series.txt").write_text(text)
    np.testing.assert_allclose(read_timeseries(tmp_path / "series.txt"), SERIES)


def test_a_bad_cell_is_named(tmp_path):
    SERIES.astype(object).mask(SERIES.iloc[4, 2] == SERIES, "#DIV/0!").to_csv(tmp_path / "series.csv", index=False)
    with pytest.raises(ScanError, match="not a number"):
        read_timeseries(tmp_path / "series.csv")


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
