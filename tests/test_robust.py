import warnings
from functools import partial

import numpy as np
import polars as pl
import pytest
from scipy.optimize import linprog

import betahat as bh
from tests.support import REFERENCE, close, column, near, reference, sample


def cases(*kinds):
    return reference("cases/robust.json", keep=lambda case: case["kind"] in kinds)


@pytest.mark.parametrize("case", cases("rlm", "lmrob"))
@pytest.mark.parametrize("seed", [0, 1])
def test_rlm_and_lmrob(case, seed, either_path):
    method, expected = case["options"]["psi"] if case["kind"] == "rlm" else "mm", case["expected"]
    fit = bh.robust(case["formula"], REFERENCE / case["data"], method=method, seed=seed)
    near(column(fit), expected["coef"], 1e-6)
    close(column(fit, "std_error"), expected["se"], 1e-6)
    close(fit.stats["sigma"], expected["scale"], 1e-6)
    near(fit.weights, expected["weights"], 1e-6)
    if method == "mm":
        near(fit.initial["estimate"], expected["s_coef"], 1e-6)


@pytest.mark.parametrize("case", cases("lts"))
def test_least_trimmed_squares(case):
    fit, expected = (
        bh.robust(case["formula"], REFERENCE / case["data"], method="lts"),
        case["expected"],
    )
    assert fit.stats["trimmed_to"] == case["options"]["h"]
    near(fit.initial["estimate"], expected["raw_coef"], 1e-6)
    near(column(fit), expected["reweighted_coef"], 1e-6)
    assert np.flatnonzero(fit.weights == 0).tolist() == expected["outlier_rows"]
    found = [fit.stats[name] for name in ("objective", "initial_sigma", "sigma")]
    close(found, [expected[name] for name in ("objective", "raw_scale", "reweighted_scale")], 1e-6)


@pytest.mark.parametrize("case", cases("rq"))
def test_rq(case, either_path):
    taus = case["options"]["tau"]
    fit = bh.quantile(case["formula"], REFERENCE / case["data"], tau=taus)
    close(column(fit).reshape(len(taus), -1), case["expected"]["coef"], 1e-9)
    close([fit.stats[tau]["objective"] for tau in taus], case["expected"]["objective"], 1e-10)


@pytest.mark.parametrize("method", ["mm", "lts"])
@pytest.mark.parametrize("rows", [200, 6000])
def test_a_quarter_of_the_rows_far_out_with_a_rare_level(method, rows):
    random = np.random.default_rng(0)
    x, g, noise = random.normal(size=rows), np.arange(rows) % 8, random.normal(size=rows)
    g[-3:] = 8
    y, bad = 2 * x + g + 0.5 * noise, np.arange(rows) < rows // 4
    fit = bh.robust("y ~ x + C(g)", {"x": x + 10 * bad, "g": g, "y": y - 10 * bad}, method=method)
    assert abs(fit.coef["x"] - 2) < 0.15
    assert abs(fit.coef["C(g)[T.8]"] - 8) < 1
    assert not fit.weights[bad].any()


@pytest.mark.parametrize("method", ["mm", "huber", "bisquare", "lts"])
def test_units_and_one_enormous_outlier(method):
    data = sample(100)
    fit = bh.robust("y ~ x + z", data, method=method)
    close(
        column(bh.robust("I(y*1e-9) ~ I(x + 1e6) + I(z*1e9)", data, method=method))[1:],
        column(fit)[1:] * [1e-9, 1e-18],
        1e-6,
    )
    far, farther = (
        data.with_columns(y=pl.col("y") + size * (np.arange(100) == 7)) for size in (1e3, 1e9)
    )
    near(
        column(bh.robust("y ~ x + z", farther, method=method)),
        column(bh.robust("y ~ x + z", far, method=method)),
        1e-5,
    )


def test_most_rows_exactly_on_a_line():
    x = np.arange(30.0)
    with pytest.warns(bh.BetahatWarning, match="exactly on the fit"):
        fit = bh.robust("y ~ x", {"x": x, "y": 1 + 2 * x + 50 * (x % 7 == 0)})
    close(column(fit), [1, 2])


@pytest.mark.parametrize(("rows", "ties"), [(40, False), (41, True), (7000, False), (7000, True)])
@pytest.mark.parametrize("tau", [0.05, 0.5])
def test_quantiles_against_a_linear_program(rows, ties, tau):
    data = sample(rows).with_columns(pl.col("x", "y").round(0 if ties else 9))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if ties else "error", ".*tied")
        fit = bh.quantile("y ~ x + g", data, tau=tau, weights="w")
    x = (
        np.array([np.ones(rows), data["x"], data["g"] == "b", data["g"] == "c"], float)
        * data["w"].to_numpy()
    )
    dual = linprog(
        -(data["y"] * data["w"]).to_numpy(), A_eq=x, b_eq=np.zeros(4), bounds=(tau - 1, tau)
    )
    close(fit.stats["objective"], -dual.fun, 1e-10)
    close(fit.residuals * (tau - (fit.residuals < 0)) @ data["w"].to_numpy(), -dual.fun, 1e-10)


@pytest.mark.parametrize("model", [bh.quantile, bh.robust])
def test_intervals_cover(model):
    hits = []
    for seed in range(100):
        random = np.random.default_rng(seed)
        x = random.uniform(1, 3, 300)
        slope = model("y ~ x", {"x": x, "y": x + x * random.standard_t(3, 300)}).terms.row(
            1, named=True
        )
        hits.append(slope["conf_low"] < 1 < slope["conf_high"])
    assert np.mean(hits) >= 0.89


def test_several_quantiles_predict_and_validate():
    data = sample(600)
    fit = bh.quantile("y ~ x + z", data, tau=[0.1, 0.9])
    assert fit.predict(data).shape == (600, 2)
    assert {"prediction_0.1", "upper_0.9", "residual_0.9"} <= set(fit.augment().columns)
    assert abs(bh.cross_validate(fit).stats["share_below_0.9"] - 0.9) < 0.02
    assert bh.quantile("y ~ x", data, tau=[0.1, 0.9], by="g").predict(data).shape == (600, 2)
    assert [note.kind for note in bh.quantile("y ~ 1", {"y": [1, 2, 4, 9]}).notes] == ["not_unique"]


RESISTANT_MODELS = {
    **{method: partial(bh.robust, method=method) for method in ("mm", "lts", "huber", "bisquare")},
    "quantile": partial(bh.quantile, tau=0.6),
    "erm": partial(bh.erm, loss="huber"),
}


def make_plane(row_count=80, slope=1.5):
    x, z, noise = np.random.default_rng(5).normal(size=(3, row_count))
    g = np.arange(row_count) % 3
    return {"x": x, "z": z, "g": g, "y": 2 + slope * x - z + g + noise}


def replace_values(data, names, rows, value):
    changed = {name: data[name].copy() for name in names}
    for values in changed.values():
        values[rows] = value
    return data | changed


@pytest.mark.parametrize("method", ["mm", "lts"])
@pytest.mark.parametrize(
    ("names", "row_count", "slope", "code"),
    [
        ("x", 1, 0.1, 999_999_999),
        ("x", 12, 0.5, -9.97e36),
        ("xz", 2, 1.5, 1e20),
        ("xzy", 3, 2.0, 999_999_999),
        ("x", 36, 1.5, 1.79e308),
    ],
)
def test_high_breakdown_fit_ignores_predictor_codes(method, names, row_count, slope, code):
    data, coded = make_plane(slope=slope), slice(row_count)
    fit = bh.robust("y ~ x + z", replace_values(data, names, coded, code), method=method)
    # The same rows as ordinary outliers in the response, or absent where they are too many.
    other = (
        replace_values(data, "y", coded, 500) if row_count < 20 else pl.DataFrame(data)[row_count:]
    )
    near(column(fit), column(bh.robust("y ~ x + z", other, method=method)), 1e-6)
    assert not fit.weights[coded].any()
    assert fit.stats["outliers"] == (fit.weights == 0).sum()


def test_mm_keeps_an_extreme_row_that_follows_the_others(either_path):
    data = make_plane()
    data["x"][7] += 1e6
    data["y"][7] += 1.5e6
    fit = bh.robust("y ~ x + z + C(g)", data)
    assert fit.weights[7] > 0.99
    close(fit.coef["x"], 1.5, 1e-5)


def test_mm_keeps_coded_rows_that_have_their_own_indicator():
    data = replace_values(make_plane(), "x", slice(10), 999_999_999)
    fit = bh.robust("y ~ x + z + I(x > 1e6)", data)
    expected = bh.robust("y ~ ifelse(x > 1e6, 0, x) + z + I(x > 1e6)", data)
    close(fit.coef["z"], expected.coef["z"], 1e-6)


@pytest.mark.parametrize("model", RESISTANT_MODELS)
@pytest.mark.parametrize("fill", [1e20, 9.97e36, 1.79e308])
def test_fill_value_in_the_response_counts_as_any_outlier(model, fill, either_path):
    moderate, extreme = (
        RESISTANT_MODELS[model](
            "y ~ x + z + C(g)", replace_values(make_plane(), "y", slice(6), value)
        )
        for value in (300, fill)
    )
    # The default delta of erm is iterated to 1e-3.
    near(column(extreme), column(moderate), 1e-3 if model == "erm" else 1e-7)
    if model != "erm":
        close(column(extreme, "std_error"), column(moderate, "std_error"), 1e-6)


def test_objectives_include_a_fill_value():
    data = replace_values(make_plane(), "y", 4, 1e20)
    close(bh.quantile("y ~ x", data, tau=0.25).stats["objective"], 0.25e20)
    close(bh.erm("y ~ x", data, loss="huber", delta=2).stats["risk"], 2e20 / 80)


@pytest.mark.parametrize("model", RESISTANT_MODELS)
def test_fill_value_beside_a_level_with_a_large_effect(model):
    data = replace_values(make_plane(), "y", 0, 1e20)
    expected = RESISTANT_MODELS[model]("y ~ x + C(g)", data).coef["x"]
    data["y"] += 1e7 * (data["g"] == 1)
    close(RESISTANT_MODELS[model]("y ~ x + C(g)", data).coef["x"], expected, 1e-3)


def test_quantile_that_reaches_a_fill_value_is_refused():
    with pytest.raises(bh.BetahatError, match=r"tau=0\.95 passes through .* where="):
        bh.quantile("y ~ x", replace_values(make_plane(), "y", slice(10), 1e20), tau=0.95)


@pytest.mark.parametrize("model", RESISTANT_MODELS)
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-170, 1), (1e160, 1e160), (1, 1e-170)])
def test_resistant_fits_follow_extreme_units(model, x_unit, y_unit):
    data, fit_model = make_plane(), RESISTANT_MODELS[model]
    fit = fit_model("y ~ x + z", data | {"x": data["x"] * x_unit, "y": data["y"] * y_unit})
    close(column(fit) * [1, x_unit, 1] / y_unit, column(fit_model("y ~ x + z", data)), 1e-6)


@pytest.mark.parametrize("method", ["mm", "lts", "huber", "bisquare"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("outliers", [[], [3, 40]])
def test_exact_line_has_only_its_true_outliers(method, dtype, outliers):
    x = np.random.default_rng(2).lognormal(0, 1, 90).astype(dtype)
    y = 0.7 + 0.3 * x
    y[outliers] += 5
    with pytest.warns(bh.BetahatWarning, match="exactly on the fit"):
        fit = bh.robust("y ~ x", {"x": x, "y": y}, method=method)
    assert np.flatnonzero(fit.weights < 1).tolist() == outliers
    assert (fit.stats["outliers"], fit.stats["sigma"]) == (len(outliers), 0)


def make_lts_case(row_count, slope_count):
    index = np.arange(1, row_count + 1)
    x = np.sin(np.outer(index, np.arange(1, slope_count + 1)) ** 1.5)
    return {"X": x, "y": x.sum(axis=1) + np.tan(1.4 * np.sin(index**2)) + 9 * (index == 1)}


# robustbase 0.99.7: ltsReg(formula, alpha = coverage, nsamp = "exact")[c("raw.scale", "scale")]
@pytest.mark.parametrize(
    ("formula", "row_count", "slope_count", "coverage", "expected"),
    [
        ("y ~ X", 15, 1, 0.6, [3.45816766, 3.6951299]),
        ("y ~ X", 22, 2, 0.75, [3.26173071, 3.40407114]),
        ("y ~ X", 24, 3, 0.95, [3.32679594, 3.35301529]),
        ("y ~ X", 30, 2, 0.875, [3.4507427, 3.57898308]),
        ("y ~ X - 1", 18, 1, 0.8, [3.29935595, 3.36135924]),
        ("y ~ X - 1", 25, 3, 0.5, [2.80826962, 3.32749676]),
        ("y ~ X - 1", 25, 2, 0.9, [3.32678258, 3.30331117]),
    ],
)
def test_lts_scales_match_ltsreg(formula, row_count, slope_count, coverage, expected):
    fit = bh.robust(formula, make_lts_case(row_count, slope_count), method="lts", coverage=coverage)
    close([fit.stats["initial_sigma"], fit.stats["sigma"]], expected, 1e-6)


def test_lts_errors_allow_for_the_choice_of_rows():
    fits = [
        bh.robust(
            "y ~ x",
            dict(zip("xy", np.random.default_rng(seed).normal(size=(2, 120)), strict=True)),
            method="lts",
        )
        for seed in range(60)
    ]
    assert np.mean([column(fit, "p_value") > 0.05 for fit in fits]) >= 0.9
    assert "p-values are approximate" in " ".join(str(fits[0]).split())


@pytest.mark.parametrize("model", ["mm", "huber", "quantile"])
def test_level_of_two_rows_has_no_standard_error(model):
    fit = RESISTANT_MODELS[model]("y ~ x + C(g)", replace_values(make_plane(), "g", [5, 9], 3))
    assert fit.terms.filter(pl.col("std_error").is_null())["term"].to_list() == ["C(g)[T.3]"]
    assert any("C(g)[T.3]" in note.message for note in fit.notes)


def test_only_the_tied_quantile_loses_its_standard_errors():
    data = make_plane(300)
    data["y"] = np.maximum(data["y"] - 1.5 * data["x"] - 3, 0)
    with pytest.warns(bh.BetahatWarning, match=r"At tau 0\.2, many rows are tied"):
        fit = bh.quantile("y ~ x", data, tau=[0.2, 0.9])
    assert fit.terms["p_value"].is_null().to_list() == [True, True, False, False]
    close(column(fit, "std_error")[2:], column(bh.quantile("y ~ x", data, tau=0.9), "std_error"))


def test_quantile_beyond_the_data_has_no_standard_errors():
    fit = bh.quantile("y ~ x", make_plane(), tau=0.99)
    assert fit.terms["std_error"].null_count() == 2
    assert [note.kind for note in fit.notes] == ["boundary"]


def test_crossing_quantiles_name_their_rows():
    data = make_plane(20)
    with pytest.warns(bh.BetahatWarning, match="cross") as caught:
        fit = bh.quantile("y ~ x + z", data, tau=[0.55, 0.45])
    higher, lower = fit.predict(data).T
    rows = np.flatnonzero(lower > higher + 1e-9).tolist()
    assert f"({', '.join(map(str, rows[:6]))}" in str(caught[0].message)


def test_mm_intervals_cover_with_few_skewed_rows():
    hits = []
    for seed in range(60):
        random = np.random.default_rng(seed)
        data = {"X": random.lognormal(0, 1.2, (20, 3)), "y": random.normal(size=20)}
        hits += list(column(bh.robust("y ~ X", data), "p_value") > 0.05)
    assert np.mean(hits) >= 0.88


@pytest.mark.parametrize("seed", range(4))
def test_median_of_a_binary_response_has_no_tests(seed):
    random = np.random.default_rng(seed)
    data = {"X": random.normal(size=(400, 3)), "y": random.permutation(400) % 2}
    with pytest.warns(bh.BetahatWarning, match="discrete response"):
        assert bh.quantile("y ~ X", data).terms["p_value"].null_count() == 4
