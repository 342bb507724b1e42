"""The small-sample factor leaves out singletons and levels that are nested in the clusters."""

import numpy as np
import polars as pl
import pytest

import betahat as bh
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


def make_panel(unit_count, singleton_count=0):
    random = np.random.default_rng(3)
    unit = np.append(np.repeat(np.arange(unit_count), 4), unit_count + np.arange(singleton_count))
    x, noise = random.normal(size=(2, len(unit)))
    columns = {"unit": unit, "year": np.arange(len(unit)) % 4, "x": x, "y": x + unit % 3 + noise}
    return pl.DataFrame(columns).with_columns(
        name=pl.format("u{}", "unit"), state=pl.col("unit") // 3
    )


def get_slope_error(fit):
    return fit.terms.filter(pl.col("term") == "x")["std_error"].item()


@pytest.mark.parametrize("cluster", ["unit", "state"])
@pytest.mark.parametrize(
    ("unit_count", "effects"),
    [(30, "C(unit)"), (30, "name"), (30, "C(unit, Sum)"), (30, "0 + name"), (1602, "C(unit)")],
)
def test_nested_levels_are_not_counted(either_path, unit_count, effects, cluster):
    data = make_panel(unit_count)
    x, y = (data[name].to_numpy().reshape(-1, 4) for name in ("x", "y"))
    x, y = (v - v.mean(axis=0) - v.mean(axis=1, keepdims=True) + v.mean() for v in (x, y))
    residuals = y - x * (x * y).sum() / (x * x).sum()
    scores = np.bincount(data[cluster], (x * residuals).ravel())
    # One slope, one intercept and three years.
    factor = len(scores) / (len(scores) - 1) * (x.size - 1) / (x.size - 5)
    fit = bh.ols(f"y ~ {effects} + x + C(year)", data, cluster=cluster)
    close(get_slope_error(fit), np.sqrt(factor * scores @ scores) / (x * x).sum())


@pytest.mark.parametrize("options", [{"se": "HC1"}, {"cluster": "unit"}, {"cluster": "year"}])
@pytest.mark.parametrize("singleton_count", [20, 1600])
def test_singletons_change_no_standard_error(either_path, singleton_count, options):
    data = make_panel(12, singleton_count)
    fit = bh.ols("y ~ x + name", data, **options)
    expected = bh.ols("y ~ x + name", data[:48], **options)
    close(get_slope_error(fit), get_slope_error(expected))
    assert fit.stats["df_test"] == expected.stats["df_test"]


def test_singletons_are_removed_repeatedly():
    data = make_panel(12)["unit", "year", "x", "y"]
    # Without the row of year 9, unit 50 has one row.
    extra = pl.DataFrame({"unit": [50, 50], "year": [9, 0], "x": [1.0, 2.0], "y": [5.0, 1.0]})
    errors = [
        get_slope_error(bh.ols("y ~ x + C(unit) + C(year)", each, cluster="unit"))
        for each in (pl.concat([data, extra]), data)
    ]
    close(*errors)
