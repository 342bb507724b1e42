import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import betahat as bh
from tests.support import REFERENCE, close, column, near, reference, same_fit, sample


def check_predictions(fit, case):
    expected = case["expected"]["predict"]
    for interval, prefix in (("confidence", "conf"), ("prediction", "pred")):
        found = fit.augment(case["newdata"], interval=interval)
        near(
            found["prediction", "lower", "upper"].to_numpy().T,
            [expected["fit"], expected[f"{prefix}_low"], expected[f"{prefix}_high"]],
        )
    return found


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("case", reference("cases/ols.json"))
def test_agrees_with_r(case, either_path):
    expected, options = case["expected"], dict(case["options"])
    cluster, lags = options.pop("cluster", None), options.pop("newey_west_lag", None)

    def fitted(**more):
        return bh.ols(case["formula"], REFERENCE / case["data"], **options, **more)

    fit = fitted()
    assert fit.terms["term"].to_list() == expected["terms"]
    for ours, theirs in zip(
        fit.terms.columns[1:], ("coef", "se", "t", "p", "conf_low", "conf_high"), strict=True
    ):
        near(column(fit, ours), expected[theirs])
    for name in (
        "nobs",
        "rank",
        "df_resid",
        "rss",
        "sigma",
        "r2",
        "adj_r2",
        "f",
        "loglik",
        "aic",
        "bic",
    ):
        close(fit.stats.get(f"{name}_uncentred", fit.stats[name]), expected[name], 1e-9)
    if "f_uncentred" not in fit.stats:
        close(fit.stats["f_p_value"], expected["f_p"])
    near(fit.fitted[expected["rows_used"]], expected["fitted"])
    for kind, errors in expected.get("se_hc", {}).items():
        near(column(fitted(se=kind), "std_error"), errors)
    if cluster:
        near(column(fitted(cluster=cluster), "std_error"), expected["se_cluster"])
        near(column(fitted(se="newey_west", lags=lags), "std_error"), expected["se_newey_west"])
    for kind in (1, 2):
        if theirs := expected.get(f"anova{kind}"):
            rows = [
                row
                for row in zip(
                    theirs["df"], theirs["sum_sq"], theirs["f"], theirs["p"], strict=True
                )
                if row[0]
            ]
            found = bh.anova(fit, type=kind).filter(pl.col("df") > 0)
            for ours, values in zip(
                found["df", "sum_sq", "statistic", "p_value"], zip(*rows, strict=True), strict=True
            ):
                near(ours, values)
    check_predictions(fit, case)


@pytest.mark.parametrize(
    "formula",
    [
        "x*g + z",
        "g*h",
        "0 + g + x:g",
        "g/x + h",
        "(x + z + g)**2",
        "x:z:g + h",
        "C(g, Sum)*x + C(g, Sum):z + z",
        "C(g, Sum)*C(h, Sum)",
    ],
)
def test_formulas_agree_with_statsmodels(either_path, formula):
    data = sample()
    ours, theirs = (
        bh.ols(f"y ~ {formula}", data, weights="w"),
        smf.wls(f"y ~ {formula}", data.to_pandas(), weights=data["w"].to_numpy()).fit(),
    )
    near(ours.fitted, theirs.fittedvalues)
    close(ours.stats["aic"], theirs.aic + 2)
    if set(ours.coef) == set(theirs.params.index):
        near(column(ours), theirs.params[list(ours.coef)])
        near(ours.cov, theirs.cov_params().loc[list(ours.coef), list(ours.coef)])


@pytest.mark.parametrize(
    ("options", "kind", "settings"),
    [
        *[({"se": kind}, kind, {}) for kind in ("HC0", "HC1", "HC2", "HC3")],
        ({"se": "newey_west", "lags": 70}, "HAC", {"maxlags": 70}),
        ({"se": "newey_west", "lags": 0}, "HC0", {}),
        ({"cluster": "firm"}, "cluster", {"groups": sample()["firm"].to_numpy()}),
        (
            {"cluster": ["firm", "day"]},
            "cluster",
            {"groups": np.column_stack([sample()["firm"], np.arange(300) % 40])},
        ),
    ],
)
def test_robust_errors_agree_with_statsmodels(either_path, options, kind, settings):
    data = sample().with_columns(day=np.arange(300) % 40)
    ours = bh.ols("y ~ g*x", data, weights="w", **options)
    theirs = smf.wls("y ~ g*x", data.to_pandas(), weights=data["w"].to_numpy()).fit(
        cov_type=kind, cov_kwds=settings, use_t=True
    )
    near(ours.cov, theirs.cov_params())
    near(column(ours, "p_value"), theirs.pvalues)
    close(ours.stats["f"], theirs.fvalue)
    close(
        ours.test("x = 2*g[T.b]:x, g[T.c] = 1")["p_value"],
        [theirs.f_test("x = 2*g[T.b]:x, g[T.c] = 1").pvalue],
    )


@pytest.mark.parametrize("se", ["classical", "HC3"])
@pytest.mark.parametrize(
    "coding",
    ["g*h + x*g", "C(g, base='b')*h + x*C(g, base='b')", "C(g, Sum)*C(h, Sum) + x*C(g, Sum)"],
)
def test_type_three_ignores_the_coding(coding, se):
    data = sample()
    theirs = smf.ols("y ~ C(g, Sum)*C(h, Sum) + x*C(g, Sum)", data.to_pandas()).fit()
    expected = sm.stats.anova_lm(theirs, typ=3, robust=None if se == "classical" else "hc3")["F"][
        1:-1
    ]
    close(
        sorted(bh.anova(bh.ols(f"y ~ {coding}", data, se=se), type=3)["statistic"][:-1]),
        sorted(expected),
    )


@pytest.mark.parametrize("options", [{}, {"se": "HC1"}, {"cluster": "firm"}])
def test_nested_fits_agree_with_the_term_test(options):
    small, big = (bh.ols(formula, sample(), **options) for formula in ("y ~ x", "y ~ x + h"))
    close(
        bh.anova(small, big)["statistic", "p_value"].row(1),
        bh.anova(big)["statistic", "p_value"].row(1),
    )
    with pytest.raises(bh.BetahatError, match="different rows"):
        bh.anova(small, bh.ols("y ~ x + h", sample(), where="x > -1"))


def test_hypotheses():
    fit = bh.ols("y ~ x + I(x^2) + g", sample())
    close(fit.test("I(x^2) = 0")["p_value"], [fit.terms["p_value"][2]])
    assert fit.test(["x = 1", "2*x = 2"])["df"].item() == 1
    for text, message in (
        ("x = 1, x = 2", "contradicts"),
        ("g[T.q] = 0", "no term"),
        ("x > 0", "equation"),
        ("1 = 1", "nothing"),
    ):
        with pytest.raises(bh.BetahatError, match=message):
            fit.test(text)


def test_offsets_and_original_units(either_path):
    data = sample().with_columns(v=(pl.col("y") / 10).exp())
    same_fit(bh.ols("y ~ x + offset(z)", data, offset="w"), bh.ols("I(y - z - w) ~ x", data))
    found = bh.ols("log(v) ~ x", data).augment(data, interval="prediction", keep=["g"])
    close(
        found["v_prediction", "v_lower", "v_upper"],
        np.exp(found["prediction", "lower", "upper"].to_numpy()),
        1e-12,
    )
    assert found.columns[:3] == ["row", "g", "prediction"]


def test_dot_leaves_out_the_columns_of_options():
    fit = bh.ols("y ~ . - h", sample(), weights="w", cluster="firm", offset="z", where="x > -1")
    assert list(fit.coef) == ["Intercept", "x", "g[T.b]", "g[T.c]"]


def test_nested_factors_are_aliased_by_name(either_path):
    data = sample().with_columns(region=pl.col("firm") // 5)
    for options in ({}, {"weights": "w"}):
        with pytest.warns(bh.BetahatWarning, match="No estimate for 4 terms"):
            fit = bh.ols("y ~ C(firm) + C(region) + x + C(region):x", data, **options)
        near(fit.predict(data), bh.ols("y ~ C(firm) + x + C(region):x", data, **options).fitted)


def test_changed_data_is_refused():
    for change in (
        lambda d: d["x"].__setitem__(5, 9.0),
        lambda d: [v.__setitem__(slice(None), v[::-1].copy()) for v in d.values()],
    ):
        data = {name: sample()[name].to_numpy().copy() for name in "xy"}
        fit = bh.ols("y ~ x", data)
        change(data)
        with pytest.raises(bh.BetahatError, match="changed"):
            _ = fit.residuals


def test_a_hypothesis_that_is_not_estimable_says_so():
    with pytest.warns(bh.BetahatWarning, match="collinear"):
        fit = bh.ols("y ~ x + z + I(2*x)", sample())
    assert fit.test("z = 0")["p_value"].item() < 1
    with pytest.warns(bh.BetahatWarning, match="not estimable"):
        fit.test("x = 0")
