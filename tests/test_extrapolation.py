"""A row far outside the training data never has the status ok."""

import json
import pickle

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy import sparse

import betahat as bh
from tests.support import sample

pytestmark = pytest.mark.filterwarnings("ignore:.*extrapolating")


def list_statuses(fit, data):
    return fit.augment(data)["status"].to_list()


@pytest.mark.parametrize("kind", ["frame", "lazy", "parquet", "dask"])
def test_limits_come_from_every_used_row(large_path, kind, tmp_path):
    x = np.append(np.linspace(0, 1, 298), [100, 1e6])
    data = sample().with_columns(x=x, w=pl.col("w") * pl.Series(x < 1e6))
    data.write_parquet(tmp_path / "data.parquet")
    source = {
        "frame": data,
        "lazy": data.lazy(),
        "parquet": tmp_path / "data.parquet",
        "dask": dd.from_pandas(data.to_pandas(), npartitions=3),
    }[kind]
    fit = bh.ols("y ~ x", source, weights="w")
    fit.save(tmp_path / "model.json")
    for each in (fit, bh.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        with pytest.warns(bh.BetahatWarning, match="far outside"):
            statuses = list_statuses(each, {"x": [100, 190, -90, 300, -200]})
        assert statuses == ["ok"] * 3 + ["extrapolating"] * 2


def test_matrices_dates_and_groups():
    data = sample()
    matrix = data["x", "z"].to_numpy() * [1, 1000]
    fit = bh.ridge("y ~ X", {"X": matrix, "y": data["y"]}, penalty=0.1)
    assert list_statuses(fit, {"X": np.array([[0, 3e3], [3e3, 3e3]])}) == ["ok", "extrapolating"]
    counts = sparse.csr_array(matrix > [0, 3e3], dtype=float)
    fit = bh.ols("y ~ S", {"S": counts, "y": data["y"]})
    assert list_statuses(fit, {"S": sparse.csr_array([[1.0, 0], [0, 50]])}) == [
        "ok",
        "extrapolating",
    ]
    days = np.datetime64("2024-01-01") + np.arange(300).astype("m8[D]")
    fit = bh.ols("y ~ day", {"day": days, "y": data["y"], "g": data["g"]}, by="g")
    new = {"day": ["2025-01-01", "2042-01-01"], "g": ["a", "a"]}
    assert list_statuses(fit, new) == ["ok", "extrapolating"]


def test_saved_limits_do_not_reveal_the_extreme_rows(tmp_path):
    limits = []
    for largest in (7.2345, 7.3456):
        data = sample().with_columns(x=np.append(largest, np.linspace(0.3, 5, 299)))
        bh.ols("y ~ x + z", data).save(tmp_path / "model.json")
        limits.append(
            json.loads((tmp_path / "model.json").read_text())["model"]["design"]["limits"]
        )
    assert limits[0] == limits[1]


def test_array_changed_after_the_fit_keeps_its_limits():
    data = {name: column.to_numpy().copy() for name, column in sample(2000).to_dict().items()}
    fit = bh.ols("y ~ x", data)
    data["x"] *= 1000
    assert list_statuses(fit, {"x": [1, 500]}) == ["ok", "extrapolating"]
