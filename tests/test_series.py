import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.linalg import toeplitz
from scipy.stats import multivariate_normal

import betahat as bh
from tests.support import REFERENCE, close, column, near, reference

LEVELS = np.array([52, 54, 55, 53, 51, 48, 47, 46, 48, 50, 53, 54, 52, 51, 49, 47, 48, 51, 52, 54])


def cases(kind):
    return reference("cases/arma.json", keep=lambda case: case["kind"] == kind)


@pytest.mark.parametrize("case", cases("armaacf"))
def test_theory(case):
    process, expected = bh.Arma(case["options"]["ar"], case["options"]["ma"]), case["expected"]
    for name in ("acf", "pacf", "psi"):
        near(getattr(process, name)(case["options"]["lag_max"]), expected[name])


@pytest.mark.parametrize("case", cases("arima"))
def test_against_r(case, tmp_path):
    options, expected, data = case["options"], case["expected"], bh.read(REFERENCE / case["data"])
    fit = bh.arima(case["formula"], data, order=options["order"], seasonal=options.get("seasonal"))
    exact = expected | expected.get("differenced", {})
    assert list(fit.coef) == expected["terms"]
    near(column(fit), exact["coef"], 1e-4)
    close(column(fit, "std_error"), expected["se"], 1e-2)
    close([fit.stats["loglik"], fit.stats["nobs"]], [exact["loglik"], expected["nobs"]], 1e-6)
    close(fit.stats["sigma2"], exact["sigma2"], 1e-4)
    fit.save(tmp_path / "m.json")
    ahead = bh.load(tmp_path / "m.json").forecast(options["horizon"], data=case.get("newdata"))
    near(ahead["prediction"], expected["forecast"], 1e-4)
    near(ahead["std_error"], expected["forecast_se"], 1e-4)
    if "differenced" not in expected:
        near(fit.residuals, expected["residuals"], 1e-4)
        if own := expected.get("ljung_box_residuals"):
            close(
                bh.ljung_box(fit, own["lag"]).row(0)[1:],
                [own["statistic"], *own["df"], own["p"]],
                1e-3,
            )
    if (
        "sample_acf" in expected
        and case["formula"].startswith("y ")
        and "differenced" not in expected
    ):
        near(bh.acf(data["y"], len(expected["sample_pacf"])), expected["sample_acf"])
        near(bh.pacf(data["y"], len(expected["sample_pacf"])), expected["sample_pacf"])


@pytest.mark.parametrize("unit", [1, 1e-6, 1e8])
def test_the_mean_and_the_constant_in_any_units(unit):
    fit = bh.arima("s ~ 1", {"s": LEVELS * unit}, order=(1, 0, 0))
    found = [
        fit.coef["ar1"],
        fit.stats["sigma2"] / unit**2,
        fit.stats["loglik"] + 20 * np.log(unit),
        fit.coef["mean"] / unit,
    ]
    close(found, [0.73951, 3.1644, -40.29429, 51.2475], 2e-5)
    assert round(fit.stats["constant"] / unit, 2) == 13.35
    close(fit.process.mean, fit.coef["mean"])


def test_near_a_unit_root():
    t = np.arange(1, 26)
    with pytest.warns(bh.BetahatWarning, match="non-stationary"):
        fit = bh.arima("y ~ 1", {"y": 1.1**t + 0.02 * (-1) ** t}, order=(1, 0, 0))
    close([fit.coef["ar1"], fit.stats["loglik"]], [0.99479, -19.40245], 1e-5)


@pytest.mark.parametrize("gaps", [[], [9, 10, 40, 79]])
@pytest.mark.parametrize("d", [0, 1])
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_the_likelihood_and_forecasts_are_those_of_the_joint_normal(gaps, d):
    x = np.cos(np.arange(83))
    noise = bh.Arma([0.5, 0, 0, 0.3, -0.15], [0.4]).simulate(80)
    y = 2 * x[:80] + (np.cumsum(noise) if d else noise + 5)
    y[gaps] = np.nan
    fit = bh.arima("y ~ x", {"x": x[:80], "y": y}, order=(1, d, 1), seasonal=(1, 0, 1, 4))
    covariance, level = (
        toeplitz(fit.process.autocovariance(82)),
        fit.coef.get("mean", 0) + fit.coef["x"] * x,
    )
    if d:
        sums = np.tri(83) * (np.arange(83) > 0)
        covariance, level = sums @ covariance @ sums.T, level - level[0] + y[0]
    seen = np.flatnonzero(np.isfinite(y))[d:]
    own = covariance[np.ix_(seen, seen)]
    close(fit.stats["loglik"], multivariate_normal(level[seen], own).logpdf(y[seen]), 1e-9)
    weights, ahead = (
        np.linalg.solve(own, covariance[seen, 80:]).T,
        fit.forecast(3, data={"x": x[80:]}),
    )
    near(ahead["prediction"], level[80:] + weights @ (y - level[:80])[seen], 1e-8)
    near(
        ahead["std_error"] ** 2,
        (covariance[80:, 80:] - weights @ covariance[seen, 80:]).diagonal(),
        1e-8,
    )


def test_a_process():
    process = bh.Arma([0.5], [0.3], constant=2, variance=4)
    close([process.mean, process.process_variance], [4, 4 * (1 + 0.3 + 0.09) / 0.75])
    close(process.spectrum(np.arange(1000) / 1000).mean(), process.process_variance)
    firsts = [process.simulate(1, seed=seed)[0] for seed in range(1500)]
    close([np.mean(firsts), np.var(firsts)], [4, process.process_variance], 0.08)
    assert process.is_invertible
    assert not bh.Arma(ma=[2]).is_invertible
    for ar in ([1], [2, -1], [0.3, 0.7]):
        with pytest.raises(bh.BetahatError, match="not stationary"):
            _ = bh.Arma(ar).mean


def test_intervals_cover_over_many_series():
    process, count = bh.Arma([0.7], [0.3], 1), 2000
    y = process.simulate(count * 305).reshape(count, 305)
    fit = bh.arima(
        "y ~ 1",
        {"y": y[:, :300].ravel(), "id": np.repeat(range(count), 300)},
        order=(1, 0, 1),
        by="id",
    )
    ahead = fit.forecast(5)
    inside = (
        y[:, 300:].ravel().clip(ahead["lower"].to_numpy(), ahead["upper"].to_numpy())
        == y[:, 300:].ravel()
    )
    assert all(0.92 < share < 0.97 for share in inside.reshape(-1, 5).mean(axis=0))
    close(column(fit[7]), column(bh.arima("y ~ 1", {"y": y[7, :300]}, order=(1, 0, 1))), 1e-12)


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (np.arange("2001-01", "2006-01", dtype="M8[M]").astype("M8[D]"), datetime.date(2006, 1, 1)),
        (
            np.arange("2001-03", "2006-03", dtype="M8[M]").astype("M8[D]") - np.timedelta64(1, "D"),
            datetime.date(2006, 2, 28),
        ),
        (np.busday_offset("2024-01-01", range(60)), datetime.date(2024, 3, 25)),
        (
            np.datetime64("2024-01-01T00", "us") + np.arange(60) * np.timedelta64(1, "h"),
            datetime.datetime(2024, 1, 3, 12),
        ),
        (np.round(1990 + np.arange(60) / 12, 3), pytest.approx(1995, abs=1e-3)),
        (np.arange(60) * 5, 300),
    ],
)
def test_times_are_ordered_and_gaps_become_missing(times, following):
    y, kept = (
        bh.Arma([0.6]).simulate(60),
        np.random.default_rng(0).permutation(np.delete(np.arange(60), [7, 30])),
    )
    fit = bh.arima("y ~ 1", {"t": times[kept], "y": y[kept]}, order=(1, 0, 0), time="t")
    y[[7, 30]] = np.nan
    plain = bh.arima("y ~ 1", {"y": y}, order=(1, 0, 0))
    close(fit.residuals, plain.residuals[kept])
    assert fit.forecast(2)["t"][0] == following


def test_an_automatic_order_with_a_season_a_log_and_a_rolling_origin():
    t = np.arange(120)
    y = np.exp(
        0.02 * t + 0.3 * np.sin(t * np.pi / 6) + 0.03 * np.cumsum(bh.Arma(ma=[-0.4]).simulate(120))
    )
    data = pl.DataFrame({"t": t, "y": y})
    fit = bh.arima("log(y) ~ 1", data, seasonal=12, time="t")
    assert fit.order.seasonal_d == 1
    assert fit.ranking["order"][0] == fit.stats["order"]
    close(fit.forecast(3)["y_upper"], fit.forecast(3)["upper"].exp())
    fixed = bh.arima(
        "log(y) ~ fourier(t, 1, period=12)", data, order=(0, 1, 1), drift=True, time="t"
    )
    early = bh.arima(fixed.recipe.formula, data[:114], order=(0, 1, 1), drift=True, time="t")
    held = bh.cross_validate(fixed, folds=3, horizon=6).predictions
    close(held["prediction"][-6:], early.forecast(6)["prediction"])
    close(early.predict(data[114:]), early.predict(data)[114:])
    assert not bh.check(fixed).findings
    (finding, *_) = bh.check(bh.arima("log(y) ~ 1", data, order=(0, 1, 0))).findings
    assert "Ljung-Box" in finding.message
    assert finding.remedies[0].helped


@pytest.mark.parametrize("order", [(1, 0, 0), "auto"])
def test_one_bad_series_does_not_stop_the_others(order):
    y = np.concatenate([bh.Arma([0.5]).simulate(50), np.full(50, np.nan), [1, 2]])
    y[5] = np.nan
    with pytest.warns(bh.BetahatWarning, match="2 groups could not"):
        fit = bh.arima(
            "y ~ 1", {"y": y, "g": np.repeat(list("abc"), [50, 50, 2])}, order=order, by="g"
        )
    close(fit.residuals[:50], bh.arima("y ~ 1", {"y": y[:50]}, order=order).residuals)
    with pytest.warns(bh.BetahatWarning, match=r"null for 2 groups.*'b', 'c'"):
        forecast = fit.forecast(2)
    assert forecast["g"].to_list() == list("aabbcc")
    assert forecast["status"].to_list() == ["ok"] * 2 + ["not estimable"] * 4
    assert forecast["prediction"].null_count() == 4


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"y": LEVELS}, {"order": (0, 2, 1), "drift": True}, "removes a drift"),
        ({"y": [1, 3, 2, np.nan, 5, 4, 7, np.nan] * 5}, {"seasonal": (0, 1, 0, 4)}, "seasons"),
        ({"y": [1, 3, 2, 5]}, {"order": (2, 1, 2)}, "too short"),
        ({"y": LEVELS, "t": [1, *range(1, 20)]}, {"time": "t"}, "more than once"),
        ({"y": LEVELS, "t": [0.4, *range(2, 21)]}, {"time": "t"}, "evenly spaced"),
        ({"y": LEVELS}, {"order": (1, 0)}, "order must"),
        ({"y": LEVELS}, {"order": (1, 0, 0), "seasonal": (2, 1, 0, 1000)}, "limit"),
    ],
)
def test_mistakes(data, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.arima("y ~ 1", data, **options)


@pytest.mark.parametrize("future", [None, {"x": [1.0]}, {"x": [1.0, None]}, {"z": [1, 2]}])
def test_missing_future_regressors(future):
    fit = bh.arima("y ~ x", {"y": LEVELS, "x": np.sin(np.arange(20) ** 2)}, order=(1, 0, 0))
    with pytest.raises(bh.BetahatError, match=r"regressor.*'x'"):
        fit.forecast(2, data=future)


@pytest.mark.parametrize(("order", "seasonal"), [((1, 1, 0), None), ((1, 0, 0), (0, 1, 0, 4))])
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_gaps_at_the_start(order, seasonal):
    def fit(y):
        return bh.arima("y ~ 1", {"y": y}, order=order, seasonal=seasonal)

    y = bh.Arma([0.6]).simulate(100).cumsum()
    close(fit(np.append([np.nan] * 50, y)).stats["loglik"], fit(y).stats["loglik"])
    # A Gaussian series is as likely backward, where the gap is not among the first values.
    y[1] = np.nan
    close(fit(y).stats["loglik"], fit(y[::-1]).stats["loglik"])


@pytest.mark.parametrize(
    ("step", "zone"),
    [
        ("B", "Europe/Berlin"),
        ("MS", "Europe/Berlin"),
        ("D", "America/New_York"),
        ("BME", None),
        ("W", None),
    ],
)
def test_calendars_and_zones(step, zone):
    times, y = (
        pd.date_range("2024-02-01", periods=101, freq=step, tz=zone),
        bh.Arma([0.6]).simulate(100),
    )
    fit = bh.arima("y ~ 1", pd.DataFrame({"t": times[:100], "y": y}), order=(1, 0, 0), time="t")
    close(column(fit), column(bh.arima("y ~ 1", {"y": y}, order=(1, 0, 0))))
    assert fit.forecast(1)["t"][0] == pd.Timestamp(times[100].to_datetime64())


@pytest.mark.filterwarnings("ignore:An AR root")
def test_a_growing_season_is_differenced_and_seen_by_check():
    t, noise = np.arange(108), np.random.default_rng(0).normal(size=108)
    y = np.exp(t / 50) * (1 + t / 200 * np.array([1, 0, -1, 0.2])[t % 4] + 0.03 * noise)
    data = {"y": y, "t": np.datetime64("1960-01") + 3 * t}
    assert bh.arima("y ~ 1", data, seasonal=4, time="t").order.seasonal_d == 1
    assert "with the row 4 before" in str(bh.check(bh.ols("log(y) ~ t", data)).findings)
    with pytest.raises(bh.BetahatError, match="period is in days"):
        bh.arima("y ~ fourier(t, 1, period=4)", data, time="t")
