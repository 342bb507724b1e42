"""Basis functions, recoding, and several responses."""

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.design import learning
from tests.support import REFERENCE, close, column, near, reference, same_fit, sample
from tests.test_ols import check_predictions


@pytest.mark.filterwarnings("ignore:.*extrapolating")
@pytest.mark.parametrize("case", reference("cases/basis.json"))
def test_bases_agree_with_r(case, either_path):
    fit, expected = bh.ols(case["formula"], REFERENCE / case["data"]), case["expected"]
    near(fit.fitted, expected["fitted"])
    close([fit.stats["rank"], fit.stats["rss"]], [expected["rank"], expected["rss"]], 1e-9)
    status = check_predictions(fit, case)["status"]
    if fit.design.states:
        assert (status == "extrapolating").to_list() == expected["predict"]["extrapolated"]


@pytest.mark.parametrize("case", reference("cases/multivariate.json"))
def test_several_responses_agree_with_r(case, either_path):
    fit, expected = bh.ols(case["formula"], REFERENCE / case["data"]), case["expected"]
    near(column(fit), np.ravel(expected["coef"], "F"))
    near(column(fit, "std_error"), np.ravel(expected["se"], "F"))
    near([fit.stats[name]["r2"] for name in expected["responses"]], expected["r2"])
    near(fit.residual_cov, expected["residual_cov"])
    near(fit.predict(case["newdata"]), expected["predict"])
    for kind in (1, 2):
        for test, theirs in expected[f"manova{kind}"].items():
            found = bh.anova(fit, type=kind).filter(test=test)
            for name in ("df", "statistic", "f", "df_num", "df_den", "p_value"):
                close(found[name], theirs[name.removesuffix("_value")])


@pytest.mark.parametrize("options", [{}, {"se": "HC2"}, {"cluster": "firm"}, {"se": "newey_west"}])
def test_each_response_is_its_own_fit(either_path, options):
    data = sample().with_columns(d=pl.col("y") - pl.col("w"))
    both, size = bh.ols("y + w ~ x*g", data, **options), 6
    close(both.terms.filter(response="w")[:, 2:], bh.ols("w ~ x*g", data, **options).terms[:, 1:])
    difference = np.hstack([np.eye(size), -np.eye(size)])
    near(difference @ both.cov @ difference.T, bh.ols("d ~ x*g", data, **options).cov)


@pytest.mark.parametrize(
    ("term", "plain"),
    [
        ("poly(x, 3)", "x + I(x^2) + I(x^3)"),
        ("poly(x, z, degree=2)", "x*z + I(x^2) + I(z^2)"),
        ("poly(x, z, degree=2, raw=True)", "x*z + I(x^2) + I(z^2)"),
        ("poly(x, 2)*g", "(x + I(x^2))*g"),
        ("bs(x, knots=[0, 1], degree=1)", "x + hinge(x, [0, 1])"),
        ("hinge(x, 0.5)", "ifelse(x > 0.5, x - 0.5, 0)"),
        ("fourier(x, 1, period=3)", "sin(2*pi*x/3) + cos(2*pi*x/3)"),
        ("rbf(x, centers=[0, 1], width=2)", "exp(-x^2/8) + exp(-(x - 1)^2/8)"),
        ("cut(x, [0, 1])", "I(x > 0) + I(x > 1)"),
        ("clip(x, -1, 1)", "maximum(minimum(x, 1), -1)"),
        ("ifelse(x > 0, g, 'low')", "I(x > 0) + I(x > 0 & g == 'b') + I(x > 0 & g == 'c')"),
        ("ns(scale(x), df=3)", "ns(x, df=3)"),
    ],
)
def test_a_basis_spans_what_it_should_and_survives_saving(either_path, tmp_path, term, plain):
    data = sample()
    bh.ols(f"y ~ {term}", data).save(tmp_path / "fit.json")
    near(bh.load(tmp_path / "fit.json").predict(data[:7]), bh.ols(f"y ~ {plain}", data).fitted[:7])


def test_orthogonal_polynomials_are_orthonormal():
    fit = bh.ols("y ~ poly(I(x + 1e6), 4)", sample())
    near(fit.cov[1:, 1:] / fit.stats["sigma"] ** 2, np.eye(4), 1e-8)


def test_streamed_quantiles_are_exact(large_path, monkeypatch):
    monkeypatch.setattr(learning, "_SORTABLE", 5)
    data = sample(1000).with_columns(x=(pl.col("x") * 8).exp().round(1))
    fit = bh.ols("y ~ cut(x, quantiles=[0.5, 0.77, 0.9])", data)
    close(
        next(iter(fit.design.states.values()))["breaks"],
        np.quantile(data["x"], [0.5, 0.77, 0.9]),
        1e-15,
    )


def test_lumping_scores_rare_and_unseen_levels_alike():
    data = sample().with_columns(
        g=pl.when(pl.int_range(300) < 4).then(pl.int_range(300).cast(pl.String)).otherwise("g")
    )
    fit = bh.ols("y ~ lump(g)", data)
    close(fit.predict({"g": ["0", "never seen", None]}), [data["y"][:4].mean()] * 2 + [None])
    same_fit(bh.ols("y ~ lump(g, n=3)", data), bh.ols("y ~ lump(g, n=3)", data.reverse()))


def test_a_harmonic_that_the_sampling_cannot_see_is_aliased():
    with pytest.warns(bh.BetahatWarning, match=r"\[sin6\] is zero"):
        bh.ols(
            "y ~ fourier(t, 6, period=12)", sample().with_columns(t=np.arange(300) + 1_200_000_000)
        )
