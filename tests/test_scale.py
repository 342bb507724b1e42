"""Groups, many-level factors and clusters."""

import os
import signal
import threading
import time

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.numerics import tuning
from tests.support import close, column, near, same_fit, sample


@pytest.mark.parametrize("options", [{}, {"weights": "w", "offset": "z"}, {"se": "HC3"}])
@pytest.mark.parametrize(
    "formula", ["y ~ x + I(x^2)", "y ~ x*flag", "y ~ 0 + x", "y ~ scale(x)", "y + w ~ x"]
)
@pytest.mark.filterwarnings("ignore:.*depend on very few rows")
def test_each_group_is_its_own_fit(either_path, tmp_path, formula, options):
    data = sample(600).with_columns(flag=pl.col("firm") > 12)
    fit = bh.ols(formula, data, by=["g", "h"], **options)
    fit.save(tmp_path / "fit.json")
    assert fit.terms.columns[:2] == ["g", "h"]
    for key, rows in list(data.with_row_index().group_by("g", "h"))[:3]:
        alone, places = bh.ols(formula, rows, **options), rows["index"].to_numpy()
        same_fit(fit[key], alone)
        near(fit.terms.filter(g=key[0], h=key[1])[:, -6:], alone.terms[:, -6:])
        near(fit.residuals[places], alone.residuals)
        found = bh.load(tmp_path / "fit.json").augment(data, interval="prediction")
        near(found[places, 1:-1], alone.augment(rows, interval="prediction")[:, 1:-1])
        if "~ x +" in formula:
            for name in ("nobs", "r2", "loglik", "f_p_value"):
                close(fit.stats[key][name], alone.stats[name])


def test_a_group_that_cannot_be_fitted_stops_nothing():
    data = sample().with_columns(firm=pl.when(pl.int_range(300) == 0).then(99).otherwise("firm"))
    with pytest.warns(bh.BetahatWarning, match=r"1 group could not be fitted \(99\)"):
        fit = bh.ols("y ~ x", data, by="firm")
    assert fit.terms.schema["firm"] == pl.Int64
    assert fit.terms.filter(firm=99)["estimate"].to_list() == [None, None]
    assert fit.coef[99]["x"] is None
    assert fit.test("x = 1").height == 26
    with pytest.warns(bh.BetahatWarning, match="not estimable"):
        assert fit.augment({"x": [0] * 4, "firm": [1, 99, 100, None]})["status"].to_list() == [
            "ok",
            "not estimable",
            "unseen level",
            "missing",
        ]
    with pytest.raises(bh.BetahatError, match="firm is '100'"):
        fit.predict({"x": [0], "firm": [100]})


def test_groups_far_apart_keep_the_promise():
    random = np.random.default_rng(0)
    g, x = np.arange(3000) // 30, random.normal(size=3000)
    data = pl.DataFrame({"g": g, "t": g * 1e8 + x, "y": g * 1e6 + x + random.normal(size=3000)})
    fit = bh.ols("y ~ t", data, by="g")
    assert not fit.singles
    close(fit[77].terms[:, 1:3], bh.ols("y ~ t", data.filter(g=77)).terms[:, 1:3], 1e-9)


def panel(rows=4000):
    random = np.random.default_rng(1)
    firm, worker, day = (random.integers(count, size=rows) for count in (60, 90, 35))
    data = sample(rows).with_columns(firm=firm, worker=worker, day=day)
    return data.with_columns(
        x=pl.col("x") + firm / 10,
        y=pl.col("y") + np.sin(firm) + np.cos(worker),
        t=1.7e9 + pl.col("z"),
    )


def absorbed_and_dense(monkeypatch, formula, data, **options):
    dense = bh.ols(formula, data, **options)
    monkeypatch.setattr(tuning, "ABSORBING_COLUMNS", 0)
    fit = bh.ols(formula, data, **options)
    assert fit.stats["method"].startswith("absorbed")
    assert fit.stats["df_resid"] == dense.stats["df_resid"]
    known = np.isfinite(column(fit, "std_error"))
    assert known[list(fit.coef).index("x")]
    close(fit.terms.filter(known)[:, 1:3], dense.terms.filter(known)[:, 1:3], 1e-8)
    close(fit.stats["r2"], dense.stats["r2"], 1e-9)
    near(fit.predict(data), dense.predict(data), 1e-7)
    return fit, dense


@pytest.mark.filterwarnings("ignore:Clustering in several ways")
@pytest.mark.parametrize(
    "options",
    [{}, {"weights": "w", "se": "HC1"}, {"cluster": "firm"}, {"cluster": ["firm", "worker"]}],
)
@pytest.mark.parametrize(
    "terms",
    [
        "C(firm)",
        "t + C(firm) + C(worker, base=7)",
        "x:g + C(h, Sum) + C(firm) + C(worker) + C(day)",
        "0 + g + C(firm)",
    ],
)
def test_absorbing_gives_the_dense_answer(monkeypatch, terms, options):
    fit, dense = absorbed_and_dense(monkeypatch, f"y ~ x + {terms}", panel(), **options)
    near(column(fit), column(dense), 1e-8)


def test_absorbing_on_the_large_path_with_leverages(large_path, monkeypatch):
    absorbed_and_dense(monkeypatch, "y ~ x + I(x^2) + C(firm)", panel(), se="HC3", weights="w")


@pytest.mark.filterwarnings("ignore:No estimate")
@pytest.mark.parametrize(
    "terms",
    [
        "C(firm) + C(worker)",
        "C(firm) + C(worker) + C(both)",
        "C(firm) + C(worker) + size",
        "C(firm):g",
    ],
)
def test_redundant_levels_are_counted(monkeypatch, terms):
    data = (
        panel()
        .filter(pl.col("firm") % 3 == pl.col("worker") % 3)
        .with_columns(
            both=pl.col("firm") // 2 + 100 * (pl.col("day") == 0), size=pl.col("firm").sqrt()
        )
    )
    fit, _ = absorbed_and_dense(monkeypatch, f"y ~ x + {terms}", data)
    if "worker" in terms:
        with pytest.warns(bh.BetahatWarning, match="not estimable"):
            assert np.isnan(
                fit.predict(data.head(1).with_columns(worker=(pl.col("worker") + 1) % 90))
            ).all()


def test_too_many_slopes_are_refused_before_allocating():
    i = np.arange(100_000)
    with pytest.raises(bh.BetahatError, match=r"GB.*x:C\(g\).*by="):
        bh.ols("y ~ x:C(g)", {"g": i % 30_000, "x": i % 7, "y": i % 11})


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(processes=True, **settings) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.xdist_group("cluster")
@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        ("ols", "y ~ bs(x, df=5) + g*z", {"se": "newey_west", "weights": "w"}),
        ("ols", "y ~ x + C(many)", {"cluster": "firm"}),
        ("ols", "y ~ x", {"by": "g"}),
        ("glm", "I(y > 0) ~ x + g", {"family": "binomial", "cluster": "firm"}),
        ("glm", "round(abs(y)) ~ x + g", {"family": "negative_binomial", "weights": "w"}),
        ("curve", "exp(x/2) + w = a + b*exp(k*x)", {"start": {"k": 0.1}}),
    ],
)
def test_a_frame_its_files_and_a_cluster_agree(client, tmp_path, model, formula, options):
    import dask.dataframe as dd

    data = sample(20_000).sort("g").with_columns(many=np.arange(20_000) % 2000)
    for i, part in enumerate(data.iter_slices(2000)):
        part.write_parquet(tmp_path / f"part{i}.parquet")
    expected = getattr(bh, model)(formula, data, **options)
    for each in (tmp_path / "*.parquet", dd.read_parquet(tmp_path)):
        fit = getattr(bh, model)(formula, each, **options)
        tolerance = 1e-10 if model == "ols" else 1e-6
        same_fit(fit, expected, tolerance)
        near(fit.fitted, expected.fitted, tolerance)


@pytest.mark.xdist_group("cluster")
def test_a_worker_killed_during_the_fit(client):
    import dask.dataframe as dd

    data = sample(20_000)
    frame = dd.from_pandas(data.to_pandas(), 8).map_partitions(lambda part: time.sleep(0.1) or part)
    victim = next(iter(client.run(os.getpid).values()))
    killer = threading.Timer(0.6, os.kill, (victim, signal.SIGKILL))
    killer.start()
    same_fit(bh.ols("y ~ x + g", frame, se="HC1"), bh.ols("y ~ x + g", data, se="HC1"))
    assert killer.finished.is_set()
