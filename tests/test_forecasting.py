import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.linalg import toeplitz
from scipy.signal import lfilter
from scipy.stats import multivariate_normal
from statsmodels.tsa.seasonal import STL

import betahat as bh
from betahat.numerics.arima import CONDITIONAL, Order, fit_all
from betahat.numerics.seasonality import compute_seasonal_strength
from tests.support import close, column, near

ignore_warnings = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


def simulate_ar1(length, seed=0):
    return bh.Arma([0.6], constant=8).simulate(length, seed=seed)


@pytest.mark.parametrize(
    ("frequency", "period"),
    [("MS", 12), ("ME", 12), ("QS", 4), ("D", 7), ("B", 5), ("W", 52), ("h", 24)],
)
@ignore_warnings
def test_default_forecast_takes_period_from_dates(frequency, period):
    random, length = np.random.default_rng(period), max(4 * period, 70)
    expected = 50 + np.resize(random.normal(0, 10, period), length + period)
    y = expected[:length] + random.normal(0, 0.5, length)
    data = pd.DataFrame({"t": pd.date_range("2015-01-01", periods=length, freq=frequency), "y": y})
    fit = bh.arima("y ~ 1", data[::-1])
    assert (fit.order.period, fit.order.seasonal_d) == (period, 1)
    assert np.abs(fit.forecast(period)["prediction"] - expected[length:]).max() < 2.5
    assert bh.arima("y ~ 1", data, seasonal=1).order.period == 1


def test_text_dates_are_inferred_as_time_within_groups():
    months = [f"{year}-{month:02}" for year in (2021, 2022, 2023) for month in range(1, 13)]
    data = {"month": months * 2, "g": np.repeat([1, 2], 36), "y": simulate_ar1(72)}
    forecast = bh.arima("y ~ 1", data, order=(1, 0, 0), by="g").forecast(1)
    assert forecast["month"].cast(pl.String).to_list() == ["2024-01-01"] * 2


@pytest.mark.parametrize("offsets", [30 * np.arange(40) + np.arange(40) % 3, np.arange(40) ** 2])
def test_irregular_dates_order_the_rows(offsets, tmp_path):
    dates = np.datetime64("2020-01-01") + offsets.astype("m8[D]")
    data = pl.DataFrame({"date": dates, "y": simulate_ar1(40)})
    fit = bh.arima("y ~ 1", data[:36].reverse(), order=(1, 0, 0))
    expected = bh.arima("y ~ 1", data[:36].drop("date"), order=(1, 0, 0))
    near(fit.residuals[::-1], expected.residuals)
    assert bh.arima("y ~ 1", data[:36].reverse(), **fit.recipe.options).coef == fit.coef
    for time in (None, "index"):
        with pytest.raises(bh.BetahatError, match="irregular_time=True needs"):
            bh.arima("y ~ 1", data.drop("date").with_row_index(), time=time, irregular_time=True)
    fit.save(tmp_path / "fit.json")
    loaded = bh.load(tmp_path / "fit.json")
    assert loaded.forecast(2).equals(expected.forecast(2))
    forecast = loaded.forecast(2, data=data[36:].reverse())
    assert forecast.equals(expected.forecast(2, data=data[36:].drop("date")))
    assert str(bh.cross_validate(fit, folds=2)) == str(bh.cross_validate(expected, folds=2))
    panel = pl.concat([data[:36].with_columns(g=pl.lit(g)) for g in "ab"]).reverse()
    forecast = bh.arima("y ~ 1", panel, order=(1, 0, 0), by="g").forecast(1)
    close(forecast["prediction"], [expected.forecast(1)["prediction"][0]] * 2)


def test_repeated_or_missing_dates_are_refused_without_time():
    months = np.datetime64("2015-01") + np.arange(40).astype("m8[M]")
    data = pd.DataFrame(
        {"m": months.astype("M8[s]"), "y": simulate_ar1(40), "other": [1, "a"] * 20}
    )
    with pytest.raises(bh.BetahatError, match=r"'m'.* 2015-04-01.*by=.*duplicate.*oldest first"):
        bh.arima("y ~ 1", pd.concat([data, data[3:4]]).sort_values("m", ascending=False))
    with pytest.raises(bh.BetahatError, match=r"'m'.* 2015-01-01.*by="):
        bh.arima("y ~ 1", pd.concat([data, data]))
    data.loc[5, "m"] = pd.NaT
    with pytest.raises(bh.BetahatError, match=r"'m'.*missing in row 5"):
        bh.arima("y ~ 1", data)


@pytest.mark.parametrize(("date_format", "expected"), [("%Y%m", 202101), ("%Y%m%d", 20210101)])
@ignore_warnings
def test_date_codes_are_inferred_as_time(date_format, expected):
    codes = pd.date_range("2016-01", periods=60, freq="MS").strftime(date_format).astype(int)
    y = simulate_ar1(60) + 20 * np.sin(np.arange(60) * np.pi / 6)
    data = pd.DataFrame({"code": codes, "y": y})[::-1]
    fit = bh.arima("y ~ 1", data)
    assert (fit.order.period, fit.forecast(1)["code"][0]) == (12, expected)
    for formula, other in [
        ("y ~ code", data),
        ("y ~ .", data),
        ("y ~ 1", data.assign(code=codes[0] + np.arange(60))),
        ("y ~ 1", data.assign(code=codes[0])),
    ]:
        assert bh.arima(formula, other, order=(1, 0, 0)).recipe["time"] is None


def test_forecast_refuses_data_with_no_model_column():
    data = {"y": simulate_ar1(40), "price": np.ones(40)}
    for where in (None, "price > 0"):
        fit = bh.arima("y ~ 1", data, order=(1, 0, 0), where=where)
        with pytest.raises(bh.BetahatError, match="none of the model's columns"):
            fit.forecast(1, data={"price": [3.0]})


@ignore_warnings
def test_drift_and_mean_are_selected_by_aicc():
    noise = np.random.default_rng(3).normal(size=80)
    trending = {"y": np.cumsum(noise + 2)}
    close(bh.arima("y ~ 1", trending).coef["drift"], 2, 0.15)
    assert "drift" not in bh.arima("y ~ 1", trending, drift=False).coef
    assert "mean" in bh.arima("y ~ 1", {"y": noise + 5}).coef
    assert "mean" not in bh.arima("y ~ 1", {"y": noise - noise.mean()}).coef
    assert "drift" in bh.arima("y ~ 1", {"y": trending["y"].cumsum()}, drift=True).coef


@pytest.mark.parametrize("seed", range(6))
@ignore_warnings
def test_selected_model_is_stationary_and_invertible(seed):
    t, noise = np.arange(90 + 20 * seed), np.random.default_rng(seed).normal(size=190)
    y = 0.3 * t + 4 * np.sin(t * np.pi / 6) + noise[: len(t)]
    fit = bh.arima("y ~ 1", {"y": y}, seasonal=12 if seed % 2 else None)
    assert fit.stats["converged"]
    assert np.abs(np.append(fit.process.ar_roots, fit.process.ma_roots)).min(initial=2) > 1.01


def test_seasonal_strength_matches_statsmodels():
    y = simulate_ar1(180) + np.resize(np.arange(12) % 5, 180)
    # statsmodels needs odd windows that exceed the period, as those for 12 do.
    parts = STL(y, 12, seasonal=11, trend=21, low_pass=13, seasonal_deg=0).fit(inner_iter=2)
    expected = 1 - parts.resid.var() / (parts.resid + parts.seasonal).var()
    close(compute_seasonal_strength(y, 12), expected, 1e-6)


def test_conditional_fit_minimises_the_sum_of_squares():
    y = bh.Arma([0.5], [0.4]).simulate(300)
    fits = fit_all(y[:, None], np.array([0, 300]), Order(1, 0, 1), CONDITIONAL)

    def compute_rms(ar, ma):
        return np.sqrt(np.mean(lfilter([1], [1, ma], y[1:] - ar * y[:-1]) ** 2))

    close(fits.figures[0, -1], compute_rms(*fits.values[0]), 1e-9)
    for step in (*np.eye(2) / 100, *np.eye(2) / -100):
        assert compute_rms(*fits.values[0] + step) > fits.figures[0, -1]


@pytest.mark.parametrize("gap_count", [10, 60])
def test_likelihood_is_exact_with_few_or_many_gaps(gap_count):
    y = bh.Arma([0.7], constant=1).simulate(200)
    y[np.random.default_rng(0).choice(200, gap_count, replace=False)] = np.nan
    fit, known = bh.arima("y ~ 1", {"y": y}, order=(1, 0, 0)), np.isfinite(y)
    covariance = toeplitz(fit.process.autocovariance(199))[np.ix_(known, known)]
    expected = multivariate_normal(cov=covariance).logpdf(y[known] - fit.coef["mean"])
    close(fit.stats["loglik"], expected, 1e-9)


@pytest.mark.parametrize(
    ("series", "options"),
    [
        (np.zeros(44), {}),
        (np.full(44, 0.1), {"order": (1, 0, 1)}),
        (1e6 - 0.1 * np.arange(44), {}),
        (3.0 * np.arange(8), {}),
        (0.7 * np.arange(44), {"seasonal": 4}),
        (0.7 * np.arange(44), {"order": (0, 2, 1)}),
        (np.resize([3, 9, 4, 1], 44) + 0.25 * np.arange(44), {"seasonal": 4}),
    ],
)
def test_series_without_noise_is_continued(series, options, tmp_path):
    y = series[:-4].copy()
    y[10:11] = np.nan
    with pytest.warns(bh.BetahatWarning, match="variance is 0"):
        fit = bh.arima("y ~ 1", {"y": y}, **options)
    assert fit.terms["p_value"].null_count() == fit.terms.height
    fit.save(tmp_path / "fit.json")
    loaded = bh.load(tmp_path / "fit.json")
    assert loaded.forecast(4)["prediction"].to_numpy() == pytest.approx(series[-4:], rel=1e-12)
    with pytest.warns(bh.BetahatWarning, match="contradict"):
        loaded.forecast(1, data={"y": [-5.0]})


@pytest.mark.parametrize("dtype", [int, float, str])
@pytest.mark.parametrize(
    ("frequency", "date_format"),
    [("M", "%Y%m"), ("Q", "%Y%q"), ("Q", "%Y0%q"), ("D", "%Y%m%d"), ("h", "%Y%m%d%H")],
)
def test_numeric_date_codes_follow_the_calendar(frequency, date_format, dtype):
    periods = pd.period_range("2019-12-30", periods=90, freq=frequency)
    codes, y = np.array(periods.strftime(date_format), int), simulate_ar1(60)
    kept = np.delete(np.arange(60), 17)
    data = {"t": codes[kept].astype(dtype), "y": y[kept]}
    fit = bh.arima("y ~ 1", data, order=(1, 0, 0), time="t")
    y[17] = np.nan
    close(column(fit), column(bh.arima("y ~ 1", {"y": y}, order=(1, 0, 0))))
    assert fit.forecast(30)["t"].to_list() == codes[60:].tolist()


@pytest.mark.parametrize(
    ("formula", "times"),
    [
        ("y ~ 1", [100 * year + week for year in (2022, 2023) for week in range(1, 53)]),
        ("y ~ 1", [*range(2022340, 2022366), *range(2023001, 2023020)]),
        ("y ~ 1", [year + month / 100 for year in (2022, 2023) for month in range(1, 13)]),
        ("y ~ 1", [*range(20230201, 20230231), *range(20230301, 20230310)]),
        ("y ~ t", [100 * year + month for year in (2022, 2023) for month in range(1, 13)]),
    ],
)
def test_date_codes_are_never_used_as_plain_numbers(formula, times):
    with pytest.raises(bh.BetahatError, match="Convert it to dates"):
        bh.arima(formula, {"t": times, "y": simulate_ar1(len(times))}, time="t")


@pytest.mark.parametrize("has_time", [False, True])
def test_forecast_conditions_on_new_observations(has_time):
    x = np.random.default_rng(1).normal(size=65)
    data = pl.DataFrame({"t": np.arange(65), "x": x, "y": simulate_ar1(65) + 2 * x})
    fit = bh.arima("y ~ x", data[:60], order=(1, 0, 0), time="t" if has_time else None)
    ar, mean, slope = fit.coef.values()
    new = data[60:].with_columns(y=pl.Series([30.0, None, 40.0, None, None]))
    forecast = fit.forecast(data=new.reverse() if has_time else new)
    expected = mean + slope * x[63:] + ar ** np.arange(1, 3) * (40 - mean - slope * x[62])
    close(forecast["prediction"], expected)
    close(forecast["std_error"], fit.stats["sigma"] * np.sqrt([1, 1 + ar**2]))
    with pytest.raises(bh.BetahatError, match="remove the response column"):
        fit.forecast(2, data=data[60:])
    if has_time:
        with pytest.warns(bh.BetahatWarning, match="not after the end"):
            assert fit.forecast(2, data=pl.concat([data[:60], new])).equals(forecast)
        assert forecast["t"].to_list() == [63, 64]


def test_forecast_rejects_undefined_new_observation():
    fit = bh.arima("log(y) ~ 1", {"y": simulate_ar1(50)}, order=(1, 0, 0))
    with pytest.raises(bh.BetahatError, match="not finite in row 1"):
        fit.forecast(1, data={"y": [20.0, -1.0]})


@pytest.mark.parametrize(
    ("order", "make_z"),
    [
        ((1, 0, 0), lambda x, t: 0 * x),
        ((1, 0, 0), lambda x, t: 3 - 0.1 * x),
        ((1, 1, 0), lambda x, t: 7 + 0 * x),
        ((1, 2, 0), lambda x, t: 0.1 * t + x),
    ],
)
def test_forecast_is_null_where_it_needs_an_aliased_coefficient(order, make_z, tmp_path):
    x = np.random.default_rng(2).normal(size=63)
    z = make_z(x, np.arange(63))
    data = {"y": simulate_ar1(60) + x[:60], "x": x[:60], "z": z[:60]}
    with pytest.warns(bh.BetahatWarning, match="No estimate for 'z'"):
        fit = bh.arima("y ~ x + z", data, order=order)
    reduced = bh.arima("y ~ x", data, order=order)
    near(fit.residuals[2:], reduced.residuals[2:])
    fit.save(tmp_path / "fit.json")
    future = {"x": x[60:], "z": z[60:] + np.array([0, 1, 0])}
    with pytest.warns(bh.BetahatWarning, match="'z' has no estimate"):
        forecast = bh.load(tmp_path / "fit.json").forecast(data=future)
    assert forecast["status"].to_list() == ["ok", "not estimable", "ok"]
    assert forecast["prediction"][1] is None
    near(forecast["prediction"][::2], reduced.forecast(data=future)["prediction"][::2])
    with pytest.warns(bh.BetahatWarning, match="not estimable"):
        assert fit.augment(future)["status"][1] == "not estimable"


def test_grouped_forecast_updates_some_groups_and_reports_unknown_ones():
    data = {"y": simulate_ar1(100), "g": np.repeat(["a", "b"], 50)}
    fit = bh.arima("y ~ 1", data, order=(1, 0, 0), by="g")
    with pytest.warns(bh.BetahatWarning, match="'new'"):
        forecast = fit.forecast(1, data={"y": [40.0, 1.0], "g": ["b", "new"]})
    assert forecast.select("g", "status").rows() == [
        ("a", "ok"),
        ("b", "ok"),
        ("new", "unseen level"),
    ]
    expected = [fit["a"].forecast(1), fit["b"].forecast(1, data={"y": [40.0]})]
    close(forecast["prediction"][:2], pl.concat(expected)["prediction"])


@pytest.mark.parametrize("order", ["auto", (1, 1, 0)])
@pytest.mark.parametrize(
    ("y_unit", "x_unit"), [(1e-170, 1), (1e160, 1), (1, 1e-170), (1, 1e160), (1e160, 1e160)]
)
def test_fit_is_invariant_to_units(order, y_unit, x_unit):
    x = np.random.default_rng(4).normal(size=82)
    y = (simulate_ar1(80) - 19).cumsum() + 2 * x[:80] + np.resize([9, 0, -9, 3], 80)
    options = {"order": order, "seasonal": 4 if order == "auto" else (0, 1, 0, 4)}
    expected = bh.arima("y ~ x", {"y": y, "x": x[:80]}, **options)
    fit = bh.arima("y ~ x", {"y": y * y_unit, "x": x[:80] * x_unit}, **options)
    assert fit.title == expected.title
    close(column(fit, "statistic"), column(expected, "statistic"), 1e-4)
    forecast = fit.forecast(data={"x": x[80:] * x_unit})
    for name in ("prediction", "std_error"):
        close(forecast[name].to_numpy() / y_unit, expected.forecast(data={"x": x[80:]})[name], 1e-6)
    close(fit.residuals[5:] / y_unit, expected.residuals[5:], 1e-4)


@pytest.mark.parametrize(("y_unit", "x_unit"), [(1e160, 1e-170), (1e-170, 1e160)])
def test_unrepresentable_coefficient_is_rejected(y_unit, x_unit):
    data = {"y": simulate_ar1(50) * y_unit, "x": simulate_ar1(50, 1) * x_unit}
    with pytest.raises(bh.BetahatError, match="Rescale"):
        bh.arima("y ~ x", data, order=(1, 0, 0))


def test_boundary_estimate_has_no_standard_error():
    y, x = np.random.default_rng(1).normal(size=(2, 200))
    fit = bh.arima("y ~ x", {"y": y, "x": x}, order=(0, 1, 1), drift=True)
    assert [note.kind for note in fit.notes] == ["not_invertible"]
    assert fit.terms["std_error"].is_null().to_list() == [True, True, False]
    close(fit.test("x = 0")["p_value"], fit.terms["p_value"][2:])


def test_overfitted_white_noise_gives_no_extreme_p_value():
    y = np.random.default_rng(5).normal(size=(300, 60))
    data = {"y": y.ravel(), "g": np.repeat(range(300), 60)}
    with warnings.catch_warnings(action="ignore"):
        fit = bh.arima("y ~ 1", data, order=(1, 0, 1), by="g")
    assert fit.terms["p_value"].count() > 100
    assert fit.terms["p_value"].min() > 1e-6


@ignore_warnings
def test_report_accepts_a_constant_series(tmp_path):
    bh.report(bh.arima("y ~ 1", {"y": np.full(30, 4.0)}), tmp_path / "fit.html")
    assert "every residual is 0" in (tmp_path / "fit.html").read_text()


def test_check_advises_the_calendar_period():
    t = np.arange(80)
    y = simulate_ar1(80) + 6 * np.cos(t * np.pi / 2)
    data = {"y": y, "t": np.datetime64("2000-01") + (3 * t).astype("m8[M]")}
    (finding, *_) = bh.check(bh.arima("y ~ 1", data, order=(0, 1, 0))).findings
    assert "seasonal=4" in finding.remedies[0].call


def test_newest_first_rows_with_several_date_columns_are_refused():
    ordered = np.datetime64("2024-01-01") + np.arange(40).astype("m8[D]")
    y = np.arange(40) + np.random.default_rng(0).normal(size=40)
    data = pl.DataFrame({"ordered": ordered, "shipped": ordered + np.timedelta64(3, "D"), "y": y})
    for rows in (data, data.cast({pl.Date: pl.String})):
        with pytest.raises(bh.BetahatError, match="newest first by 'ordered'"):
            bh.arima("y ~ 1", rows.reverse(), order=(0, 1, 0))
    for rows, time in ((data, None), (data.reverse(), "ordered")):
        close(bh.arima("y ~ 1", rows, order=(0, 1, 0), time=time).forecast(1)["prediction"], y[-1:])
