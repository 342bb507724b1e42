import warnings

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import betahat as bh
from betahat.numerics import tuning
from tests.support import REFERENCE, close, column, near, reference, same_fit, sample

K = [0, 0, 1, 0, 1, 0, 1, 1]


def responses(rows=400, seed=0):
    random, data = np.random.default_rng(seed), sample(rows, seed)
    mu = np.exp(0.3 * data["x"] - 0.2 * data["z"] + (data["g"] == "b") * 0.5 + 1).to_numpy()
    return data.with_columns(
        k=random.random(rows) < mu / (2 + mu),
        count=random.negative_binomial(3, 3 / (3 + mu)),
        cost=random.gamma(4, mu / 4),
    )


@pytest.mark.parametrize(
    "case", reference("cases/glm.json", keep=lambda case: case["kind"] == "glm")
)
def test_agrees_with_r(case, either_path):
    expected, path = case["expected"], REFERENCE / case["data"]
    fit = bh.glm(case["formula"], path, **case["options"])
    assert list(fit.coef) == expected["terms"]
    near(column(fit), expected["coef"], 1e-6)
    near(column(fit, "std_error"), expected["se"], 1e-5)
    near(fit.fitted, expected["fitted"], 1e-6)
    for name in set(expected) & {
        "nobs",
        "df_resid",
        "df_null",
        "deviance",
        "null_deviance",
        "dispersion",
        "theta",
        "loglik",
        "aic",
        "bic",
    }:
        close(fit.stats[name], expected[name], 1e-6)
    if "predict" in expected:
        near(column(fit, "statistic"), expected["statistic"], 1e-5)
        near(fit.predict(case["newdata"]), expected["predict"]["response"], 1e-6)
        near(
            column(bh.glm(case["formula"], path, se="HC0", **case["options"]), "std_error"),
            expected["se_hc0"],
            1e-5,
        )


@pytest.mark.filterwarnings("ignore:The .* link function")
@pytest.mark.parametrize(
    ("response", "family", "link", "theirs"),
    [
        ("k", "binomial", "logit", sm.families.Binomial()),
        ("k", "binomial", "cloglog", sm.families.Binomial(sm.families.links.CLogLog())),
        ("k", "binomial", "cauchit", sm.families.Binomial(sm.families.links.Cauchy())),
        ("count", "poisson", "sqrt", sm.families.Poisson(sm.families.links.Sqrt())),
        ("cost", "gamma", "identity", sm.families.Gamma(sm.families.links.Identity())),
        ("cost", "gaussian", "log", sm.families.Gaussian(sm.families.links.Log())),
        ("cost", "inverse_gaussian", "log", sm.families.InverseGaussian(sm.families.links.Log())),
        ("count", "tweedie", "log", sm.families.Tweedie(var_power=1.5)),
    ],
)
def test_families_agree_with_statsmodels(either_path, response, family, link, theirs):
    data, formula = responses().cast({"k": int}), f"{response} ~ g*x + z"
    fit = bh.glm(formula, data, family=family, link=link, weights="w")
    other = smf.glm(formula, data.to_pandas(), family=theirs, var_weights=data["w"].to_numpy()).fit(
        tol=1e-13, maxiter=500
    )
    near(column(fit), other.params[list(fit.coef)], 1e-6)
    near(column(fit, "std_error"), other.bse[list(fit.coef)], 1e-5)
    close(
        [fit.stats["deviance"], fit.stats["null_deviance"]], [other.deviance, other.null_deviance]
    )
    near(fit.residuals_of("deviance"), other.resid_deviance, 1e-5)
    near(fit.residuals_of("pearson"), other.resid_pearson, 1e-5)
    found = fit.augment()
    assert ((found["lower"] < found["prediction"]) & (found["prediction"] < found["upper"])).all()
    near(
        column(bh.glm(formula, data, family=family, link=link, weights="w", solver="gradient")),
        column(fit),
        1e-6,
    )


def test_quasi_likelihood_clusters_ratios_and_anova():
    data = responses()
    other = smf.glm("count ~ g + x", data.to_pandas(), family=sm.families.Poisson())
    close(
        column(bh.glm("count ~ g + x", data, family="quasipoisson"), "std_error"),
        other.fit(scale="X2").bse,
        1e-6,
    )
    clustered = other.fit(cov_type="cluster", cov_kwds={"groups": data["firm"].to_numpy()})
    close(
        column(bh.glm("count ~ g + x", data, family="poisson", cluster="firm"), "std_error"),
        clustered.bse,
        1e-6,
    )
    data = data.with_columns(data["x"].scatter(3, None))
    big, small = (
        bh.glm("count ~ g + x", data, family="poisson"),
        bh.glm("count ~ g", data, family="poisson", where="!is_missing(x)"),
    )
    close(
        big.ratios()["estimate", "conf_low"], np.exp(big.terms["estimate", "conf_low"].to_numpy())
    )
    gain = 2 * (big.stats["loglik"] - small.stats["loglik"])
    close(
        [
            bh.anova(big)["statistic"][1],
            bh.anova(big, type=1)["statistic"][1],
            bh.anova(small, big)["statistic"][1],
        ],
        [gain] * 3,
    )
    close(bh.anova(big, type=3)["p_value"][1], big.terms["p_value"][3])


def test_offsets(base):
    data = base.with_columns(
        c=pl.Series([2, 3, 6, 7, 8, 9, 10, 12]), e=pl.Series([10, 20, 10, 30, 20, 40, 20, 30])
    )
    fit = bh.glm("c ~ x", data, family="poisson", offset="log(e)")
    close(
        [*column(fit), *fit.predict(data)[:2]],
        [-1.645019437, 0.09319477553, 2.118610463, 4.651093661],
    )
    with pytest.raises(bh.BetahatError, match="no column 'e'"):
        fit.predict(data.drop("e"))


@pytest.mark.parametrize("labels", [(0, 1), (False, True), ("no", "yes")])
def test_which_class_is_the_event(base, labels):
    data = base.with_columns(k=pl.Series([labels[k] for k in K]))
    for fit in (bh.glm("k ~ x", data, family="binomial"), bh.classify("k ~ x", data)):
        close([*column(fit), fit.terms["std_error"][1]], [-2.673379621, 0.5940843602, 0.4322416])
        assert f"Event: k = {labels[1]}" in str(fit)
    close(bh.glm("k ~ x", data, family="binomial", positive=labels[0]).coef["x"], -0.5940843602)


@pytest.mark.parametrize(
    ("family", "link", "formula", "k", "term"),
    [
        *[
            ("binomial", link, "k ~ x", [0] * 4 + [1] * 4, "'x'")
            for link in ("logit", "probit", "cloglog")
        ],
        ("binomial", "logit", "k ~ I(x + 1.7e9)", [0] * 4 + [1] * 4, "1.7e9"),
        ("binomial", "logit", "k ~ g", [0, 1, 1, 0, 1, 0, 1, 0], r"separation: 'g\[T.c\]' can"),
        ("binomial", "logit", "k ~ I(floor(x/2))", [0, 0, 0, 0, 1, 1, 1, 1], "floor"),
        *[
            (family, "log", "k ~ x + g", [1, 9, 3, 1, 0, 7, 0, 2], r"separation: 'g\[T.c\]' can")
            for family in ("poisson", "tweedie", "negative_binomial")
        ],
        ("poisson", "log", "k ~ g", [0, 2, 0, 1, 3, 4, 1, 0], r"g\[T.b\]"),
    ],
)
def test_separation_is_named_and_firth_is_finite(base, either_path, family, link, formula, k, term):
    data = base.with_columns(k=pl.Series(k))
    with pytest.warns(bh.BetahatWarning, match=term) as caught:
        bh.glm(formula, data, family=family, link=link)
    assert "separation" in str(caught[0].message)
    assert np.isfinite(
        column(bh.glm(formula, data, family=family, link=link, firth=True), "std_error")
    ).all()


@pytest.mark.parametrize("last", [800, 1e6, 1e9])
def test_an_extreme_row_is_no_separation(last):
    fit = bh.glm("k ~ x", {"x": [*range(1, 8), last], "k": K}, family="binomial")
    close(column(fit), [-2.347850686, 0.498058541])


def test_separation_agrees_with_linear_programming():
    from scipy.optimize import linprog

    separated = 0
    for seed in range(150):
        random = np.random.default_rng(seed)
        x = np.column_stack([random.normal(size=(24, 2)) * [1, 1e3], random.random((24, 2)) < 0.2])
        k = random.random(24) < 1 / (1 + np.exp(-2 * x[:, 0]))
        signed = np.column_stack([np.ones(24), x]) * np.where(k, 1, -1)[:, None]
        exists = linprog(-signed.sum(axis=0), -signed, np.zeros(24), bounds=(-1, 1)).fun < -1e-7
        with warnings.catch_warnings(action="ignore"):
            fit = bh.glm("k ~ X", {"X": x, "k": k}, family="binomial")
        assert ("separation" in [note.kind for note in fit.notes], fit.stats["converged"]) == (
            exists,
            not exists,
        ), seed
        separated += exists
    assert 30 < separated < 120


def test_damping_and_the_warning_when_it_stops_short(base):
    fit = bh.glm(
        "y ~ x", {"x": base["x"], "y": [900, 0.01, 0.02, 3, 0.01, 0.5, 0.02, 700]}, family="gamma"
    )
    close([*column(fit), fit.stats["deviance"]], [5.45438, -0.035937, 91.23357], 2e-5)
    with pytest.warns(bh.BetahatWarning, match="did not converge"):
        bh.glm("k ~ x", base.with_columns(k=pl.Series(K)), family="binomial", max_iterations=1)


@pytest.mark.parametrize(
    ("response", "family"), [("k", "binomial"), ("count", "negative_binomial"), ("cost", "gamma")]
)
def test_units_gaps_weights_and_levels(either_path, response, family):
    data = responses().with_columns(n=np.arange(400) % 9 + 1)

    def fitted(terms, data=data, **options):
        return bh.glm(f"{response} ~ {terms}", data, family=family, **options)

    plain = column(fitted("x + n"), "statistic")[1:]
    for terms in ("I(x*1e-9) + I(n*1e9)", "x + I(n + 1700000000)", "I(x*1e170) + n"):
        close(column(fitted(terms), "statistic")[1:], plain, 1e-5)
    wrapped = data.with_columns(big=(pl.col("n") * 10_000).cast(pl.Int32))
    close(
        column(fitted("I(big**2)", wrapped), "statistic"),
        column(fitted("I(n**2)"), "statistic"),
        1e-5,
    )
    same_fit(
        fitted("x + g", data.with_columns(data["x"].scatter(5, None)), weights="n > 1"),
        fitted("x + g", data.with_row_index().filter(pl.col("n") > 1, pl.col("index") != 5)),
        1e-7,
    )
    with pytest.warns(bh.BetahatWarning, match="collinear"):
        near(fitted("x + n + I(x + n)").fitted, fitted("x + n").fitted, 1e-7)
    with pytest.raises(bh.BetahatError, match="'q'"):
        fitted("g").predict({"g": ["q"]})


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("count", {"family": "poisson", "cluster": "h"}),
        ("k", {"family": "binomial", "link": "probit"}),
    ],
)
def test_absorbed_factors(monkeypatch, response, options):
    data, formula = (
        responses(4000).with_columns(a=np.arange(4000) % 41, b=np.arange(4000) // 100),
        f"{response} ~ x + C(a) + C(b)",
    )
    dense = bh.glm(formula, data, **options)
    monkeypatch.setattr(tuning, "ABSORBING_COLUMNS", 0)
    fit = bh.glm(formula, data, **options)
    near(column(fit), column(dense), 1e-7)
    close(fit.terms["std_error"][1], dense.terms["std_error"][1], 1e-6)


def test_the_fused_kernel_agrees_with_its_twin(request):
    data = responses().with_columns(
        x=pl.col("x") * pl.when(pl.col("k") & (pl.col("x") > 1)).then(900).otherwise(1)
    )
    twin = bh.glm("k ~ x + z", data, family="binomial", weights="w", offset="y/9")
    request.getfixturevalue("large_path")
    fit = bh.glm("k ~ x + z", data, family="binomial", weights="w", offset="y/9")
    same_fit(fit, twin, 1e-7)
    close(fit.stats["deviance"], twin.stats["deviance"], 1e-13)


def test_a_warm_start_changes_nothing():
    data = responses(60_000)
    fit = bh.glm("k ~ g + x + z", data, family="binomial")
    other = smf.logit("k ~ g + x + z", data.cast({"k": int}).to_pandas()).fit(disp=0)
    close(column(fit), other.params, 1e-8)
    close(column(fit, "std_error"), other.bse, 1e-5)


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        ([1] * 8, {"family": "binomial"}, "only one class"),
        (["a"] * 8, {"family": "binomial"}, "only one class"),
        ([0] * 8, {"family": "poisson"}, "nothing to fit"),
        ([1, 2, -1, 0, 1, 1, 1, 1], {"family": "poisson"}, "zero or more.*-1 in row 2"),
        ([1, 0, 1.5, 0, 1, 1, 1, 1], {"family": "binomial"}, "proportion.*1.5 in row 2"),
        ([1, 3, 1, 0, 1, 1, 1, 1], {"family": "binomial", "trials": "x"}, "k out of x.*row 1"),
        (K, {"family": "gamma"}, "more than zero"),
        (K, {"family": "poisson", "link": "logit"}, "link="),
        (K, {"family": "poisson", "trials": "x"}, "does not apply"),
    ],
)
def test_impossible_responses(base, k, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.glm("k ~ x", base.with_columns(k=pl.Series(k, strict=False)), **options)


def test_a_separated_fit_reaches_its_limiting_deviance():
    data = responses().with_columns(count=pl.col("count") * (pl.col("g") != "a"))
    with pytest.warns(bh.BetahatWarning, match="separation"):
        fit = bh.glm("count ~ x + g", data, family="poisson")
    rest = bh.glm("count ~ x + g", data, family="poisson", where="g != 'a'")
    close(
        [fit.stats["deviance"], *fit.terms.row(1)[1:3]],
        [rest.stats["deviance"], *rest.terms.row(1)[1:3]],
        1e-5,
    )


def test_an_impossible_mean_is_no_prediction():
    fit = bh.glm("count + 3 ~ x", responses(), family="poisson", link="identity")
    with pytest.warns(bh.BetahatWarning, match="impossible mean"):
        assert fit.augment({"x": [0, -99, None]})["status"].to_list() == [
            "ok",
            "not estimable",
            "missing",
        ]


def test_anova_refuses_fits_that_are_not_nested():
    data = responses()
    pairs = [
        (bh.ols("y ~ z", data), bh.ols("y ~ exp(z) + x", data)),
        (bh.ols("y ~ z", data), bh.ols("y ~ z + x", data, offset="w")),
        (
            bh.glm("count ~ z", data, family="poisson"),
            bh.glm("count ~ z + x", data, family="poisson", offset="w/99"),
        ),
    ]
    for pair in pairs:
        with pytest.raises(bh.BetahatError, match="not nested"):
            bh.anova(*pair)
    assert bh.anova(bh.ols("y ~ z", data), bh.ols("y ~ poly(z, 3)", data))["df"][1] == 2
    assert bh.anova(bh.glm("count ~ x + h", data, family="poisson", by="g")).height == 6


def test_gaps_outside_the_warm_start_are_dropped():
    data = responses(400_000)
    gappy = data.with_columns(data["x"].scatter([399_998], None))
    same_fit(
        bh.glm("k ~ x + z", gappy, family="binomial"),
        bh.glm("k ~ x + z", gappy.drop_nulls(), family="binomial"),
        1e-7,
    )
