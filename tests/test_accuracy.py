"""The accuracy promise, against exact arithmetic."""

from fractions import Fraction

import numpy as np
import polars as pl
import pytest

import betahat as bh
from tests.support import REFERENCE, close, column, digits, exact_least_squares, reference

pytestmark = pytest.mark.filterwarnings("ignore:The fit to y is perfect")
ROWS = 150
ONES = np.ones(ROWS)


def keeps_promise(formula, data, columns, weights=None):
    options = {} if weights is None else {"weights": "w"}
    fit = bh.ols(formula, data | ({} if weights is None else {"w": weights}), **options)
    estimates, errors, remainder = exact_least_squares(columns, data["y"], weights)
    allowed = np.maximum(1e-10 * np.abs(estimates), 1e-6 * errors)
    assert (np.abs(column(fit) - estimates) <= allowed).all()
    close(column(fit, "std_error"), errors, 1e-8)
    close(fit.stats["sigma"] * np.sqrt(fit.stats["df_resid"]), remainder, 5e-9)
    return fit


def conditioned(random, exponent):
    left, right = (np.linalg.qr(random.normal(size=shape))[0] for shape in ((ROWS, 5), (5, 5)))
    return left * np.logspace(0, -exponent, 5) @ right


@pytest.mark.parametrize("noise", [1, 1e-6, 1e-13])
@pytest.mark.parametrize("exponent", [0, 2, 4, 6, 8, 10, 12, 13.5])
def test_condition_numbers(either_path, exponent, noise):
    random = np.random.default_rng(int(exponent * 10))
    x = conditioned(random, exponent)
    y = x @ random.normal(size=5) + noise * random.normal(size=ROWS)
    keeps_promise("y ~ X", {"X": x, "y": y}, [ONES, *x.T])


def test_a_column_lost_in_rounding_is_named_and_the_rest_is_exact(either_path):
    random = np.random.default_rng(0)
    x, y = conditioned(random, 15), random.normal(size=ROWS)
    with pytest.warns(bh.BetahatWarning, match=r"X\[4\] is collinear"):
        fit = bh.ols("y ~ X", {"X": x, "y": y})
    estimates, errors, _ = exact_least_squares([ONES, *x.T[:4]], y)
    assert (np.abs(column(fit)[:5] - estimates) <= 1e-6 * errors).all()


@pytest.mark.parametrize("start", [1.7e9, 1.7e12, 1.7e15])
@pytest.mark.parametrize("formula", ["t", "0 + t + x", "t:g", "g*t", "g/t", "0 + g + t", "t*x"])
def test_sorted_timestamps(either_path, start, formula):
    random = np.random.default_rng(1)
    t, x, g = (
        start + np.sort(random.uniform(0, 1e3, ROWS)),
        random.normal(size=ROWS),
        np.arange(ROWS) // 50,
    )
    data = {
        "t": t,
        "x": x,
        "g": g.astype(str),
        "y": (t - start) * (1 + g) + x + random.normal(size=ROWS),
    }
    a, b, c = ((g == level).astype(float) for level in range(3))
    columns = {
        "t": [ONES, t],
        "0 + t + x": [t, x],
        "t:g": [ONES, t * a, t * b, t * c],
        "g*t": [ONES, b, c, t, t * b, t * c],
        "g/t": [ONES, b, c, t * a, t * b, t * c],
        "0 + g + t": [a, b, c, t],
        "t*x": [ONES, t, x, [Fraction(u) * Fraction(v) for u, v in zip(t, x, strict=True)]],
    }
    keeps_promise(f"y ~ {formula}", data, columns[formula])


@pytest.mark.parametrize("size", [1e8, 1e13])
@pytest.mark.parametrize("row", [0, 77])
def test_a_wild_row(either_path, size, row):
    random = np.random.default_rng(2)
    x = random.normal(size=(ROWS, 3))
    x[row] *= size
    keeps_promise("y ~ X", {"X": x, "y": x.sum(axis=1) + random.normal(size=ROWS)}, [ONES, *x.T])


@pytest.mark.parametrize(
    "units",
    [(1e160, 1, 1), (1e-165, 1, 1), (1e150, 1e-150, 1), (1e200, 1e200, 1e200), (1, 1, 1e-200)],
)
def test_extreme_units(either_path, units):
    x, z, noise = np.random.default_rng(3).normal(size=(3, ROWS))
    data = {"x": x * units[0], "z": (z + 5) * units[1], "y": (x + z + noise) * units[2]}
    fit = keeps_promise("y ~ x + z", data, [ONES, data["x"], data["z"]])
    plain = bh.ols("y ~ x + z", {"x": x, "z": z + 5, "y": x + z + noise}, se="HC3")
    close(column(bh.ols("y ~ x + z", data, se="HC3"), "statistic"), column(plain, "statistic"))
    close(fit.residuals / units[2], plain.residuals, 1e-8)


@pytest.mark.parametrize("kind", ["spread", "one heavy", "tiny", "huge"])
def test_extreme_weights(either_path, kind):
    random = np.random.default_rng(4)
    x, noise = random.normal(size=(2, ROWS))
    b = (np.arange(ROWS) % 2).astype(float)
    weights = {
        "spread": 10 ** random.uniform(-12, 12, ROWS),
        "one heavy": 1 + 1e20 * (np.arange(ROWS) == 71),
        "tiny": ONES * 1e-250,
        "huge": ONES * 1e250,
    }
    data = {"x": x + 100, "b": b > 0, "y": x + noise}
    keeps_promise("y ~ x + b", data, [ONES, x + 100, b], weights[kind])


@pytest.mark.parametrize("degree", [2, 4, 6])
@pytest.mark.parametrize("raw", [False, True])
def test_powers_of_a_year(either_path, degree, raw):
    random = np.random.default_rng(5)
    year = random.integers(2000, 2020, ROWS)
    terms = (
        f"poly(t, {degree}, raw=True)"
        if raw
        else " + ".join(f"I(t^{k})" for k in range(1, degree + 1))
    )
    columns = [[int(t) ** k for t in year] for k in range(degree + 1)]
    keeps_promise(f"y ~ {terms}", {"t": year, "y": random.normal(size=ROWS)}, columns)


def test_the_rung_is_visible(large_path):
    x, noise = np.random.default_rng(6).normal(size=(2, ROWS))
    easy, hard = (bh.ols("y ~ x", {"x": x, "y": x + size * noise}).stats for size in (1, 1e-9))
    assert (easy["method"], easy["passes"], hard["method"], hard["passes"]) == (
        "cholesky",
        1,
        "refined",
        2,
    )


@pytest.mark.parametrize("seed", range(12))
def test_dependent_columns_leave_the_fit_of_the_others(either_path, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(ROWS, 4)) * 10.0 ** random.integers(-5, 5, 4) + 10.0 ** random.integers(
        -2, 5, 4
    )
    data = {
        "X": x[:, :2],
        "s": x[:, :2] @ random.normal(size=2),
        "Z": x[:, 2:],
        "c": ONES / 10,
        "y": random.normal(size=ROWS),
    }
    with pytest.warns(bh.BetahatWarning, match="s is collinear.*c is constant"):
        fit = bh.ols("y ~ X + s + Z + c", data)
    estimates, errors, _ = exact_least_squares([ONES, *x.T], data["y"])
    assert (np.abs(column(fit)[[0, 1, 2, 4, 5]] - estimates) <= 1e-6 * errors).all()
    assert np.isfinite(fit.predict(data)).all()


def test_dependence_hidden_by_float32_is_fitted_with_a_warning():
    x, z, y = np.random.default_rng(7).normal(size=(3, ROWS)).astype(np.float32)
    with pytest.warns(bh.BetahatWarning, match="float32"):
        assert bh.ols("y ~ x + z + s", {"x": x, "z": z, "s": x + z, "y": y}).stats["rank"] == 4


def test_long_sums_do_not_drift():
    rows = 600_000
    g, x = np.arange(rows) % 2 == 1, np.arange(rows) // 2 % 3 / 10
    data = {
        "g": g,
        "x": x,
        "w": np.full(rows, 0.1),
        "y": x + 0.7 * g + np.arange(rows) // 6 % 2 / 10,
    }
    estimates = exact_least_squares([np.ones(12), x[:12], g[:12] * 1.0], data["y"][:12])[0]
    close(column(bh.ols("y ~ x + g", data, weights="w")), estimates, 1e-10)


@pytest.mark.parametrize("case", reference("nist/linear.json", "sets", "name"))
def test_nist_in_any_row_order(case):
    data = bh.read(REFERENCE / case["csv"])
    for seed in range(8):
        fit = bh.ols(
            case["model"], data.sample(fraction=1, shuffle=True, seed=seed) if seed else data
        )
        assert digits(column(fit), case["certified"]["estimates"]) >= 13
        assert digits(column(fit, "std_error"), case["certified"]["std_errors"]) >= 10


def test_datetimes_keep_their_microseconds():
    ticks = np.arange(40) * 1000
    times = pl.Series(np.datetime64("2024-03-01", "us") + ticks)
    y = ticks + np.arange(40) % 3
    slope = bh.ols("y ~ t", {"t": times, "y": y}).coef["t"]
    close(slope / 86_400e6, bh.ols("y ~ t", {"t": ticks, "y": y}).coef["t"], 1e-9)
