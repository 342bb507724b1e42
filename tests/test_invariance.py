"""Changes to the data that must leave every model's answer as it is, on seeded random problems."""

import numpy as np
import polars as pl
import pytest

import betahat as bh
from tests.support import sample
from tests.test_contract import CALLS, NETWORKS, ORDER_MATTERS, parametrize_models, takes

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
seeds = pytest.mark.parametrize("seed", [1, 2])
# These describe their columns, and so have no answer that is free of them.
UNSUPERVISED = {"density", "pca", "kernel_pca", "autoencoder"}
SUPERVISED = [name for name in CALLS if name not in UNSUPERVISED]
# A copy of a column halves its penalty or doubles its weight, by these models' definitions.
COPIES_MATTER = {"ridge", "elastic_net", "pcr", "pls", "last_layer"}


def make_problem(seed):
    random = np.random.default_rng(seed)
    row_count = int(random.integers(80, 160))
    data = sample(row_count, seed).with_columns(
        t=pl.int_range(row_count), count=pl.col("y").abs().round()
    )
    return data, random


def fit_model(name, data, formula=None, **options):
    return getattr(bh, name)(formula or CALLS[name][0], data, **CALLS[name][1] | options)


def assert_same_predictions(name, actual, expected):
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        tolerance = 1e-3 if name in NETWORKS else 1e-6
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.ptp(expected))


def get_statistic(fit, term="x"):
    return fit.terms.filter(pl.col("term") == term)["statistic"].to_numpy()


@seeds
@parametrize_models(name for name in CALLS if name != "density")
def test_rescaling_and_shifting_a_column(name, seed):
    data, random = make_problem(seed)
    expected = fit_model(name, data)
    for exponent in (random.integers(-12, 12), -170, 160):
        changed = data.with_columns(x=(pl.col("x") + random.uniform(-1e3, 1e3)) * 10.0**exponent)
        fit = fit_model(name, changed)
        assert_same_predictions(name, fit.predict(changed), expected.predict(data))
        np.testing.assert_allclose(get_statistic(fit), get_statistic(expected), 1e-4)


@seeds
@parametrize_models(name for name in CALLS if name not in ORDER_MATTERS)
def test_reordering_rows(name, seed):
    data, random = make_problem(seed)
    fit, expected = fit_model(name, data[random.permutation(data.height)]), fit_model(name, data)
    assert_same_predictions(name, fit.predict(data), expected.predict(data))
    np.testing.assert_allclose(get_statistic(fit), get_statistic(expected), 1e-4)


@seeds
@parametrize_models(name for name in CALLS if name not in NETWORKS)
def test_reordering_columns_and_terms(name, seed):
    data, _ = make_problem(seed)
    formula = CALLS[name][0].replace("x + z + g", "g + z + x")
    fit = fit_model(name, data[data.columns[::-1]], formula)
    assert_same_predictions(name, fit.predict(data), fit_model(name, data).predict(data))


@seeds
@parametrize_models(name for name in CALLS if name not in ("curve", "density"))
def test_constant_column(name, seed):
    data, random = make_problem(seed)
    data = data.with_columns(c=np.where(random.random(data.height) < 0.5, 0.1 + 0.2, 0.3))
    fit = fit_model(name, data, CALLS[name][0] + " + c")
    assert_same_predictions(name, fit.predict(data), fit_model(name, data).predict(data))


@seeds
@parametrize_models(name for name in SUPERVISED if name not in {*COPIES_MATTER, "curve"})
def test_duplicated_column(name, seed):
    data = make_problem(seed)[0].with_columns(copy="x")
    fit = fit_model(name, data, CALLS[name][0] + " + copy")
    assert_same_predictions(name, fit.predict(data), fit_model(name, data).predict(data))


@seeds
@parametrize_models(name for name in CALLS if takes(name, "weights"))
def test_rows_of_zero_weight(name, seed):
    data, _ = make_problem(seed)
    wild = data[:7].with_columns(pl.col("x", "y", "count") * 1e6, w=0.0, g=pl.lit("unused"))
    fit, expected = (fit_model(name, each, weights="w") for each in (pl.concat([data, wild]), data))
    assert_same_predictions(name, fit.predict(data), expected.predict(data))
    np.testing.assert_allclose(get_statistic(fit), get_statistic(expected), 1e-6)
    assert fit.stats["nobs"] == data.height


@parametrize_models(CALLS)
def test_far_row_is_not_ok(name):
    data, _ = make_problem(0)
    fit = fit_model(name, data)
    far = data.with_columns(x=pl.col("x") + 1e3 * (pl.col("t") == 5))
    assert np.flatnonzero(fit.augment(far)["status"] == "extrapolating").tolist() == [5]
