"""Equations, stacked systems and what is derived from fits."""

import numpy as np
import polars as pl
import pytest
from scipy import optimize, stats

import betahat as bh
from betahat.formula.calculus import ELEMENTARY, derivative
from betahat.formula.parser import parse_expression
from betahat.formula.program import Program
from tests.support import REFERENCE, close, column, digits, near, reference, same_fit, sample

DECAY = {"t": np.arange(1, 9) * 100, "v": [7.4, 5.5, 4.1, 3.0, 2.2, 1.7, 1.2, 0.9]}
NIST = reference("nist/nonlinear.json", "sets", "name")


def noisy_decay(rows, seed=0, noise=0.1):
    t = np.linspace(0, 5, rows)
    return {
        "t": t,
        "v": 10 * np.exp(-0.7 * t) + noise * np.random.default_rng(seed).normal(size=rows),
    }


@pytest.mark.parametrize("case", NIST)
def test_nist_from_both_starts_and_from_none(case):
    data, certified, names = bh.read(REFERENCE / case["csv"]), case["certified"], case["parameters"]
    for start in ("start1", "start2"):
        fit = bh.curve(
            case["model"], data, start=dict(zip(names, map(float, case[start]), strict=True))
        )
        assert digits([fit.coef[name] for name in names], certified["estimates"]) >= 8
        errors = dict(fit.terms["term", "std_error"].rows())
        assert digits([errors[name] for name in names], certified["std_errors"]) >= (
            2 if case["name"] == "Lanczos1" else 6
        )
    close(
        bh.curve(case["model"], data).stats["rss"],
        float(certified["rss"]),
        0.01 if case["name"] == "Lanczos1" else 1e-8,
    )


@pytest.mark.parametrize("name", ELEMENTARY)
def test_derivatives_match_differences(name):
    tree = parse_expression(
        f"{name}(a*a + "
        f"{1 if 'cosh' in name else 0}{', 0.9 - a' * (len(ELEMENTARY[name].derivatives) - 1)})**a "
        "/ (2 - a)",
        "it",
    )
    program = Program([tree, derivative(tree, "a")], ["a"])
    with np.errstate(all="ignore"):
        if np.isfinite(slope := program(np.float64(0.8))[1]):
            np.testing.assert_allclose(
                slope, (program(0.8 + 1e-6)[0] - program(0.8 - 1e-6)[0]) / 2e-6, 1e-7, 1e-9
            )
        else:
            assert not program(np.float64(0.8))[0] > 0


@pytest.mark.parametrize("start", [None, {"a": 1, "k": 1}, {"a": 9, "k": 0.002}])
def test_a_poor_start(start):
    fit = bh.curve("v = a*exp(-k*t)", DECAY, start=start)
    close(
        [column(fit), column(fit, "std_error")],
        [[10.00427, 0.002998927], [0.048012, 1.8423e-5]],
        3e-5,
    )
    exact = bh.curve(
        "v = a*exp(-k*t)", {"t": DECAY["t"], "v": 10 * np.exp(-0.003 * DECAY["t"])}, start=start
    )
    close(column(exact), [10, 0.003], 1e-12)
    assert "Parameters: a, k" in str(fit)


@pytest.mark.parametrize("rows", [60, 100_000])
@pytest.mark.parametrize("option", ["sigma", "weights"])
def test_agrees_with_scipy(rows, option, tmp_path):
    data = noisy_decay(rows) | {"s": np.linspace(0.05, 0.2, rows)}

    def model(t, a, k):
        return a * np.exp(-k * t)

    values, cov = optimize.curve_fit(
        model, data["t"], data["v"], [9, 1], data["s"], option == "sigma", xtol=1e-14, ftol=1e-14
    )
    options = {"sigma": "s"} if option == "sigma" else {"weights": "1/s^2"}
    fit, by_function = (
        bh.curve("v ~ a*exp(-k*t)", data, **options),
        bh.curve(model, data, response="v", **options),
    )
    close(column(fit), values)
    close(fit.cov, cov, 1e-5)
    same_fit(by_function, fit, 1e-7)
    if option == "sigma":
        close(
            fit.stats["chi2_p_value"],
            stats.chi2.sf(((fit.residuals / data["s"]) ** 2).sum(), rows - 2),
            1e-6,
        )
    fit.save(tmp_path / "fit.json")
    assert (
        bh.load(tmp_path / "fit.json")
        .augment(data, interval="prediction")
        .equals(fit.augment(interval="prediction"))
    )
    with pytest.raises(bh.BetahatError, match="cannot be saved"):
        by_function.save(tmp_path / "fit.json")


def test_linear_equations_are_solved_directly(either_path):
    data = sample().with_columns(t=pl.col("z") + 2000)
    fit = bh.curve("log(w) = a + b*t + c*t^2 + d*(g == 'b') + R*x", data, constants={"R": 2})
    other = bh.ols("log(w) ~ t + I(t^2) + I(g == 'b') + offset(2*x)", data)
    assert fit.stats["method"] == "linear"
    close(fit.terms[:, 1:], other.terms[:, 1:])
    near(
        fit.augment(interval="prediction")["w_upper"],
        other.augment(interval="prediction")["w_upper"],
        1e-6,
    )


def test_equations_that_share_parameters():
    data = noisy_decay(40) | {"u": 10 - noisy_decay(40, 1)["v"]}
    fit = bh.curve(["v = a*exp(-k*t)", "u = a*(1 - exp(-k*t))"], data, sigma=[0.1, 0.3])
    long = {
        "t": np.tile(data["t"], 2),
        "second": np.arange(80) >= 40,
        "y": np.append(data["v"], data["u"]),
    }
    same_fit(
        fit,
        bh.curve("y = a*ifelse(second, 1 - exp(-k*t), exp(-k*t))", long, sigma="0.1 + 0.2*second"),
    )
    assert fit.residuals.shape == fit.predict(data).shape == (40, 2)


def test_what_goes_wrong_is_said():
    data = noisy_decay(30)
    with pytest.warns(bh.BetahatWarning, match="'a', 'b' cannot be told apart"):
        fit = bh.curve("v = a*b*exp(-k*t)", data, start={"a": 1, "b": 1, "k": 1})
    close(fit.terms.row(2)[1:3], bh.curve("v = a*exp(-k*t)", data).terms.row(1)[1:3], 1e-6)
    with pytest.warns(bh.BetahatWarning, match="'k' stopped at a bound"):
        fit = bh.curve("v = a*exp(-k*t)", data, bounds={"k": (0, 0.5)})
    close(fit.terms.row(0)[1:3], bh.ols("v ~ 0 + exp(-0.5*t)", data).terms.row(0)[1:3])
    with pytest.warns(bh.BetahatWarning, match="did not converge"):
        bh.curve("v = a*exp(-k*t)", data, start={"k": 5}, max_iterations=1)
    for options, message in (
        ({"start": {"q": 1}}, "not a parameter"),
        ({"sigma": 0}, "positive"),
        ({"constants": {"t": 1}}, "both"),
    ):
        with pytest.raises(bh.BetahatError, match=message):
            bh.curve("v = a*exp(-k*t)", data, **options)


def test_a_zero_dose_and_groups():
    dose = np.tile([0, 0.1, 0.3, 1, 3, 10, 30], 4)
    data = {
        "dose": dose,
        "plate": np.arange(28) // 14,
        "y": 5 * dose**0.8 / (2**0.8 + dose**0.8) + np.sin(np.arange(28)) / 100,
    }
    fit = bh.curve("y = top/(1 + (ec50/dose)**h)", data, by="plate")
    close(column(fit), [5, 2, 0.8] * 2, 0.02)


def test_profile_intervals_are_where_the_sum_of_squares_says():
    data = noisy_decay(12, noise=1.0)
    fit = bh.curve("v = a*exp(-k*t)", data, intervals="profile")
    for end in fit.terms.row(1)[-2:]:
        gain = (
            bh.curve("v = a*exp(-k*t)", data, constants={"k": end}).stats["rss"] - fit.stats["rss"]
        )
        close(gain / fit.stats["sigma"] ** 2, stats.t.ppf(0.975, 10) ** 2, 1e-5)


def test_linearize_is_one_gauss_newton_step():
    data = noisy_decay(50)
    t, (a, k) = data["t"], (8, 0.4)
    step = np.linalg.lstsq(
        np.column_stack([np.exp(-k * t), -a * t * np.exp(-k * t)]), data["v"] - a * np.exp(-k * t)
    )[0]
    with pytest.warns(bh.BetahatWarning, match="not enough"):
        far = bh.linearize("v = a*exp(-k*t)", data, at={"a": a, "k": k})
    close([far.coef["a"], far.coef["k"]], np.add([a, k], step))
    gaps = far.coef["a"] * np.exp(-far.coef["k"] * t) - far.fitted
    close(far.stats["departure"], np.sqrt(np.mean(gaps**2)) / far.stats["sigma"])
    assert bh.linearize("v = a*exp(-k*t)", data, at={"a": 10, "k": 0.7}).stats["enough"]


def position(t):
    return [[1, t, t**2 / 2], [0, 1, t]]


COV = np.array([[0.04, 0.03], [0.03, 0.09]])


def measured(seed, t):
    return np.array([position(each) for each in t]) @ [1, 2, 3] + np.random.default_rng(
        seed
    ).multivariate_normal([0, 0], COV, len(t))


def test_a_stacked_system_is_generalised_least_squares():
    t = np.linspace(0, 2, 9)
    y = measured(0, t)
    y[3, 0] = np.nan
    fit = bh.stacked(position, t, y, cov=COV, names=["start", "speed", "acceleration"])
    known = np.isfinite(fit.b)
    weighted = fit.A[known].T @ np.linalg.inv(np.kron(np.eye(9), COV)[np.ix_(known, known)])
    close(fit.cov, np.linalg.inv(weighted @ fit.A[known]))
    close(column(fit), fit.cov @ weighted @ fit.b[known])
    close(fit.predict([1.0]), [position(1.0) @ column(fit)])
    close(fit.fitted + fit.residuals, y)
    assert fit.augment([1.0, 2.0])["output"].to_list() == [0, 1, 0, 1]
    with pytest.raises(bh.BetahatError, match="9 x 2"):
        bh.stacked(position, t, y.T)


def test_intervals_cover():
    t, hits = np.linspace(0, 2, 6), []
    for seed in range(2000):
        system, fit = (
            bh.stacked(position, t, measured(seed, t), cov=COV),
            bh.curve("v = a*exp(-k*t)", noisy_decay(15, seed, 0.3), start={"k": 1}),
        )
        rows = [*system.terms.rows(), *fit.terms.rows(), fit.derive("log(2)/k").row(0)]
        hits.append(
            [
                row[-2] <= truth <= row[-1]
                for row, truth in zip(rows, [1, 2, 3, 10, 0.7, np.log(2) / 0.7], strict=True)
            ]
        )
    assert (np.abs(np.mean(hits, axis=0) - 0.95) <= 0.02).all()


def test_calibration_is_fiellers(base):
    fit = bh.ols("y ~ x", base)
    (a, b), s, t = column(fit), fit.stats["sigma"], stats.t.ppf(0.975, 6)
    found = fit.invert([9.0, 30.0, None], replicates=3)
    x, g = (9 - a) / b, (t * s / b) ** 2 / 42
    half = t * s / b * np.sqrt((1 - g) * (1 / 3 + 1 / 8) + (x - 4.5) ** 2 / 42)
    close(
        found.row(0)[2:6],
        [
            x,
            s / b * np.sqrt(1 / 3 + 1 / 8 + (x - 4.5) ** 2 / 42),
            *(4.5 + (x - 4.5 + np.array([-half, half])) / (1 - g)),
        ],
    )
    assert found["status"].to_list() == ["ok", "extrapolating", "missing"]
    assert fit.invert([[8, 9, 10]]).equals(found[:1])
    assert bh.ols("I((x - 4)^2 + z/9) ~ poly(x, 2)", base).invert([5, -9])["status"].to_list() == [
        "ambiguous",
        "out of reach",
    ]
    decay = bh.curve("v = a*exp(-k*t)", DECAY)
    close(decay.invert(5.0)["estimate"], decay.derive("log(a/5)/k")["estimate"])


def test_lack_of_fit_is_the_test_against_a_mean_for_each_input():
    data = sample().with_columns(pl.col("x").round(0))
    line = bh.ols("y ~ x", data, weights="w")
    close(
        bh.lack_of_fit(line)["df", "statistic", "p_value"].row(0),
        bh.anova(line, bh.ols("y ~ C(x)", data, weights="w"))["df", "statistic", "p_value"].row(1),
    )
    with pytest.raises(bh.BetahatError, match="no replicates"):
        bh.lack_of_fit(bh.ols("y ~ z", data))


def make_series(function, seed=3, row_count=90):
    """Return whole-number times with gaps, and the function of them with noise."""
    random = np.random.default_rng(seed)
    t = np.flatnonzero(random.random(row_count) < 0.8).astype(float)
    return {"t": t, "y": function(t) + 0.02 * random.normal(size=len(t))}


CONVENTIONAL_SOLUTIONS = {
    "a*cos(2*pi*t/T + p) + c": (lambda t: 1 - 2 * np.cos(t * 2 * np.pi / 2.5), [2, 2.5, np.pi, 1]),
    "a*sin(w*(t - t0))": (lambda t: -3 * np.sin(2 - 0.7 * t), [3, 0.7, 2 / 0.7]),
    "a*sin(w*t) + b*cos(w*t)": (lambda t: np.cos(2 * t) - 2 * np.sin(2 * t), [-2, 2, 1]),
    "a*sin(w*t + p)**2": (lambda t: 2 * np.sin(1.1 * t + 0.5) ** 2, [2, 1.1, 0.5]),
    "a*exp(-k*t)*cos(w*t + p)": (lambda t: 3 * np.exp(-t / 40) * np.cos(t - 2), [3, 0.025, 1, -2]),
    "top + (bottom - top)/(1 + (t/ec50)**h)": (
        lambda t: 1 + 3 / (1 + (t / 30) ** 3),
        [4, 1, 30, -3],
    ),
    "u + (v - u)*expit(k*(t - m))": (lambda t: 5 - 4 / (1 + np.exp(8 - t / 5)), [1, 5, -0.2, 40]),
    "a/s*exp(-(t - m)**2/(2*s**2))": (lambda t: -3 * np.exp(-((t - 50) ** 2) / 50), [-15, 5, 50]),
    "a*exp(-j*t) + b*exp(-k*t)": (
        lambda t: 5 * np.exp(-t / 4) + 3 * np.exp(-t / 50),
        [3, 0.02, 5, 0.25],
    ),
}


@pytest.mark.parametrize("right", CONVENTIONAL_SOLUTIONS)
@pytest.mark.parametrize("seed", [0, 1])
def test_curve_returns_the_conventional_solution(right, seed):
    function, expected = CONVENTIONAL_SOLUTIONS[right]
    found = column(bh.curve(f"y = {right}", make_series(function), seed=seed))
    # A phase of half a turn may come out at either end of its range.
    close(np.where(np.equal(expected, np.pi), np.abs(found), found), expected, 0.04)


def make_wave(t):
    return 1 + 2 * np.sin(0.9 * t + 2.5)


@pytest.mark.parametrize(
    "equation",
    [
        "y = a*sin(2*pi*t/T + p) + c",
        "y = c + a/(1 + exp(b0 + b1*t))",
        "y = c + a*g/((t - m)**2 + g**2)",
        lambda t, a, w, p, c: a * np.sin(w * t + p) + c,
    ],
)
@pytest.mark.parametrize(
    ("t_unit", "t_origin", "y_unit", "y_origin"),
    [(1e-9, 0, 1e160, 0), (1e12, 0, 1e-170, 0), (60, 1.7e9, 1, 1e6)],
)
def test_curve_finds_the_same_fit_at_any_scale_and_offset(
    equation, t_unit, t_origin, y_unit, y_origin
):
    is_wave = callable(equation) or "sin" in equation
    data = make_series(
        make_wave
        if is_wave
        else (lambda t: 1 / (1 + np.exp(t / 4 - 9)))
        if "exp" in equation
        else (lambda t: 20 / ((t - 33) ** 2 + 9))
    )
    fit = bh.curve(
        equation, {"t": data["t"] * t_unit + t_origin, "y": data["y"] * y_unit + y_origin}
    )
    expected = bh.curve(equation, data)
    assert expected.stats["sigma"] < 0.025
    near((fit.fitted - y_origin) / y_unit, expected.fitted, 1e-6)
    assert not is_wave or abs(fit.coef["p"]) <= np.pi


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"start": {"w": 7.18, "p": 9}}, [2, 0.9 + 2 * np.pi, 2.5 + 2 * np.pi, 1]),
        ({"bounds": {"w": (4, 40), "p": (0, 7)}}, [2, 2 * np.pi - 0.9, np.pi - 2.5, 1]),
        ({"bounds": {"a": (None, 0)}}, [-2, 0.9, 2.5 - np.pi, 1]),
    ],
)
def test_start_and_bounds_override_the_conventions(options, expected):
    close(
        column(bh.curve("y = a*sin(w*t + p) + c", make_series(make_wave), **options)),
        expected,
        0.02,
    )


def test_frequency_of_a_long_series():
    data = make_series(make_wave, row_count=30_000)
    close(column(bh.curve("y = a*sin(w*t + p) + c", data)), [2, 0.9, 2.5, 1], 1e-3)


def test_frequency_above_nyquist_is_kept_on_uneven_times():
    t = np.random.default_rng(0).uniform(0, 100, 100)
    data = {"t": t, "y": np.sin(7 * t) + 0.1 * np.cos(np.arange(100) ** 2)}
    close(bh.curve("y = a*sin(w*t + p)", data).coef["w"], 7, 1e-3)


def test_function_that_cannot_be_traced_is_still_fitted():
    fit = bh.curve(lambda t, a, k: np.where(t < 0, a, a * np.exp(-k * t)), DECAY, response="v")
    close(column(fit), column(bh.curve("v = a*exp(-k*t)", DECAY)), 1e-6)


@pytest.mark.parametrize("right", ["a*sin(w*t + p) + c", "c + a*exp(-((t - m)/5)**2)"])
def test_term_fitted_to_noise_has_no_standard_errors(right):
    with pytest.warns(bh.BetahatWarning, match="not identified"):
        fit = bh.curve(f"y = {right}", make_series(np.ones_like))
    assert fit.terms.filter(pl.col("std_error").is_not_null())["term"].to_list() == ["c"]


def test_exact_curve_has_no_p_values():
    fit = bh.curve("v = a*exp(-k*t) + c", noisy_decay(20, noise=0))
    assert fit.terms["p_value"].null_count() == 3
