"""Classifiers, empirical risk and densities."""

import datetime

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import betahat as bh
from betahat.results.classes import Classifier
from tests.support import REFERENCE, close, column, near, reference, sample


def weka(kind):
    return reference("cases/weka.json", keep=lambda case: case["kind"] == kind)


def declared(case):
    ((name, levels),) = case["options"]["nominal"].items()
    return bh.read(REFERENCE / case["data"]).cast({name: pl.Enum(levels)}), np.array(levels)


def agrees(fit, levels, expected):
    assert fit.fitted.tolist() == levels[expected["fitted"]].tolist()
    assert (
        bh.cross_validate(fit, folds="fold").predictions["prediction"].to_list()
        == levels[expected["cv_predictions"]].tolist()
    )


@pytest.mark.parametrize("case", weka("via_regression"))
def test_multi_response_agrees_with_weka(case):
    (data, levels), expected = declared(case), case["expected"]["no_selection"]
    fit = bh.classify(case["formula"], data, method="multi_response")
    near(fit.augment().select("^score_.*$"), expected["outputs"], 1e-6)
    agrees(fit, levels, expected)


@pytest.mark.filterwarnings("ignore:.*collinear within some pairs", "ignore:There is separation")
@pytest.mark.parametrize("case", weka("pairwise"))
def test_pairwise_agrees_with_weka(case, either_path):
    data, levels = declared(case)
    agrees(
        bh.classify(case["formula"], data, method="pairwise"),
        levels,
        case["expected"]["no_selection"],
    )
    logistic = bh.classify(case["formula"], data, method="pairwise", base="logistic")
    differing = np.flatnonzero(logistic.fitted != levels[case["expected"]["logistic"]["fitted"]])
    assert differing.tolist() == ([148] if "glass" in case["id"] else [])
    for row in differing:  # There statsmodels' maximum likelihood sides with us.
        pair, x = (
            data["Type"].is_in(levels[1:3].tolist()).to_numpy(),
            sm.add_constant(data[logistic.estimates.names[1:]].to_numpy()),
        )
        second = (data["Type"] == levels[2]).to_numpy() * 1.0
        other = sm.GLM(second[pair], x[pair], family=sm.families.Binomial()).fit()
        assert (other.params @ x[row] > 0) == (logistic.fitted[row] == levels[2])


@pytest.mark.parametrize("case", weka("regression_oner"))
def test_one_rule_agrees_with_weka(case):
    (data, _), expected = declared(case), case["expected"]
    for rule in expected["rules"]:
        fit = bh.classify(
            "outcome ~ " + " + ".join(expected["terms"][1:]),
            data,
            method="threshold",
            min_bucket=rule["min_bucket"],
        )
        near(column(fit), expected["coef"], 1e-6)
        near(fit.predictor.cuts, rule["breakpoints"], 1e-6)
        assert fit.predictor.outcomes.tolist() == rule["classes"]
        close(fit.stats["accuracy"], rule["train"]["accuracy"])


@pytest.mark.parametrize(
    "case", reference("cases/glm.json", keep=lambda case: case["kind"] == "multinomial")
)
def test_multinomial_agrees_with_r(case, either_path):
    fit, expected = bh.classify(case["formula"], REFERENCE / case["data"]), case["expected"]
    near(column(fit), np.ravel(expected["coef"]), 1e-6)
    near(column(fit, "std_error"), np.ravel(expected["se"]), 1e-5)
    close([fit.stats["loglik"], fit.stats["aic"]], [expected["loglik"], expected["aic"]])
    near(fit.augment(case["newdata"]).select("^probability_.*$"), expected["predict"], 1e-6)


@pytest.mark.parametrize("rows", [300, 40_000])
def test_multinomial_agrees_with_statsmodels(rows):
    data = sample(rows)
    fit, other = (
        bh.classify("h ~ y + z", data),
        sm.MNLogit(data["h"].to_numpy(), sm.add_constant(data["y", "z"].to_numpy())).fit(disp=0),
    )
    near(column(fit), np.ravel(other.params, "F"))
    close(column(fit, "std_error"), np.ravel(other.bse, "F"), 1e-5)


def test_the_rules():
    def decide(method, outputs):
        return (
            Classifier(None, None, method, np.array([0.5]), None)
            .decide(np.array(outputs)[:, None], 3)[0]
            .item()
        )

    assert decide("multi_response", [0.359, 0.322, 0.320]) == 0
    assert decide("pairwise", [1, 0, 1]) == 0  # One vote each.
    data = sample().with_columns(k=pl.col("y") > 1)
    fit = bh.classify("k ~ x + z", data, method="threshold")
    scores = fit.augment()["score"].to_numpy()
    close(
        fit.stats["accuracy"],
        max(((scores >= cut) == data["k"].to_numpy()).mean() for cut in scores),
    )
    assert "below" in str(fit)


def test_masking_and_separation_are_said():
    data = {
        "x": np.repeat([0, 5, 10], 50) + np.sin(np.arange(150)),
        "c": np.repeat(["low", "middle", "top"], 50),
    }
    with pytest.warns(bh.BetahatWarning, match="'middle' is masked"):
        bh.classify("c ~ x", data, method="multi_response")
    with pytest.warns(bh.BetahatWarning, match="separation: 'x'"):
        assert bh.classify("c ~ x", data).stats["accuracy"] == 1
    with pytest.raises(bh.BetahatError, match="only one class"):
        bh.classify("c ~ x", data, where="x < 2")


@pytest.mark.parametrize("method", ["logistic", "threshold", "multi_response", "pairwise"])
@pytest.mark.parametrize(
    "labels",
    [
        (3, 10),
        (False, True),
        (0.5, 1.5),
        ("b", "é"),
        (datetime.date(2024, 1, 1), datetime.date(2025, 1, 1)),
    ],
)
def test_labels_keep_their_type(tmp_path, method, labels):
    data = sample().with_columns(k=pl.Series([labels[int(y > 1)] for y in sample()["y"]]))
    bh.classify("k ~ x + g", data, method=method).save(tmp_path / "fit.json")
    fit = bh.load(tmp_path / "fit.json")
    assert fit.predict({"x": [-9, 9, None], "g": ["a"] * 3}).tolist() == [*labels, None]
    assert fit.augment(data).schema["prediction"] == data.schema["k"]


@pytest.mark.parametrize("loss", ["squared", "logistic", "huber"])
def test_both_solvers_reach_the_minimum_whatever_the_units(either_path, loss):
    data = sample().with_columns(t=pl.col("z") * 1e6 + 1e9, k=pl.col("y") > 1)
    formula = f"{'k' if loss == 'logistic' else 'y'} ~ x + t + g"
    newton, gradient = (
        bh.erm(formula, data, loss=loss, solver=solver, weights="w")
        for solver in ("newton", "gradient")
    )
    close(column(gradient), column(newton), 1e-6)
    assert (np.diff(gradient.path["risk"]) <= 1e-12).all()
    close(gradient.path["risk"][-1], newton.stats["risk"])
    if loss == "huber":
        design = np.column_stack([np.ones(300), data["x", "z"], data["g"] == "b", data["g"] == "c"])
        best = optimize.minimize(
            lambda b: np.average(
                special.huber(newton.stats["delta"], data["y"].to_numpy() - design @ b),
                weights=data["w"],
            ),
            np.zeros(5),
            tol=1e-9,
        )
        close(newton.stats["risk"], best.fun)
    else:
        close(
            column(newton),
            column(
                bh.glm(
                    formula,
                    data,
                    family="binomial" if loss == "logistic" else "gaussian",
                    weights="w",
                )
            ),
        )


ORACLES = {
    "normal": (lambda mean, sd: stats.norm(mean, sd), [1e6, 2]),
    "lognormal": (lambda mean, sd: stats.lognorm(sd, scale=np.exp(mean)), [-9, 0.8]),
    "exponential": (lambda rate: stats.expon(scale=1 / rate), [1e-5]),
    "gamma": (lambda shape, rate: stats.gamma(shape, scale=1 / rate), [0.4, 1e4]),
    "weibull": (lambda shape, scale: stats.weibull_min(shape, scale=scale), [2.5, 3e7]),
    "t": (lambda location, scale, df: stats.t(df, location, scale), [5, 2, 3]),
    "poisson": (stats.poisson, [1.5]),
}


@pytest.mark.parametrize("name", ORACLES)
def test_densities_are_at_the_maximum_and_auto_finds_them(either_path, name):
    make, truth = ORACLES[name]
    data = {"x": make(*truth).rvs(600, random_state=1)}
    fit = bh.density("x", data, distribution=name)

    def logs(values):
        return (make(*values).logpmf if name == "poisson" else make(*values).logpdf)(data["x"])

    values = column(fit)
    close(fit.predict(data), np.exp(logs(values)))
    close(fit.stats["aic"], 2 * len(truth) - 2 * logs(values).sum())
    # A twentieth of a standard error either way costs the same, known amount.
    for step in np.linalg.cholesky(fit.cov).T / 20:
        close(
            [logs(values).sum() - logs(values + sign * step).sum() for sign in (-1, 1)],
            [1 / 800] * 2,
            0.02,
        )
    if name != "poisson":
        assert bh.density("x", data).ranking.filter(distribution=name)["delta_aic"].item() < 2


def test_densities_refuse_what_they_cannot_fit():
    for values, name, message in (
        ([1, -2, 3], "gamma", "-2 in row 1"),
        ([1, 2.5], "poisson", "whole"),
        ([2, 2, 2], "auto", "every row"),
    ):
        with pytest.raises(bh.BetahatError, match=message):
            bh.density("x", {"x": values}, distribution=name)
    with pytest.warns(bh.BetahatWarning, match="no heavier"):
        bh.density("x", {"x": np.linspace(0, 1, 50)}, distribution="t")


def test_groups_may_have_different_classes():
    data = sample().filter((pl.col("g") != "a") | pl.col("h").is_in(["q", "s"]))
    fit = bh.classify("h ~ z", data, by="g")
    assert fit.terms.filter(g="a")["class"].to_list() == ["s", "s"]
    assert set(fit.predict(data.filter(g="a"))) <= {"q", "s"}
    with pytest.raises(bh.BetahatError, match="other classes"):
        bh.cross_validate(bh.classify("cut(y, quantiles=3) ~ x", data))
