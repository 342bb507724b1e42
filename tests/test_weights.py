"""A weight has one declared meaning, which every statistic follows."""

import inspect

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf

import betahat as bh
from betahat.core.catalogue import MODULES
from tests.support import close, column, near, sample

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
DATA = sample(90).with_columns(
    n=1 + pl.int_range(90) % 4,
    count=pl.col("y").abs().round(),
    cost=(pl.col("y") / 5).exp(),
    k=pl.col("y") > 0,
)
REPEATED = DATA[np.repeat(np.arange(90), DATA["n"])]
CALLS = [
    ("ols", "y ~ x + g", {}),
    *[("ols", "y ~ x + g", {"se": kind}) for kind in ("HC0", "HC1", "HC2", "HC3")],
    ("ols", "y ~ x + C(firm)", {"cluster": "firm"}),
    ("ols", "y ~ x", {"by": "g"}),
    ("glm", "y ~ x + g", {}),
    ("glm", "k ~ x + g", {"family": "binomial", "se": "HC3"}),
    ("glm", "k ~ x + g", {"family": "binomial", "firth": True}),
    ("glm", "count ~ x + g", {"family": "quasipoisson"}),
    ("glm", "count ~ x + g", {"family": "negative_binomial"}),
    ("glm", "cost ~ x + g", {"family": "gamma"}),
    ("classify", "h ~ x + z", {}),
    ("density", "cost", {"distribution": "gamma"}),
    ("select", "y ~ x + z + w + g", {"criterion": "bic"}),
    ("lasso", "y ~ x + z + g", {"penalty": 0.1}),
    ("pls", "y ~ x + z + g", {"components": 2}),
    ("pca", "~ x + z + y", {}),
    ("robust", "y ~ x + g", {}),
    ("robust", "y ~ x + g", {"method": "huber"}),
    ("quantile", "y ~ x + g", {"tau": 0.313}),
    ("curve", "y = a*exp(b*x) + c", {"start": {"b": 0.3}}),
    ("erm", "y ~ x + g", {"loss": "huber"}),
    ("model_tree", "y ~ x + z + g", {}),
]


def fit_model(model, formula, data, options, **more):
    return getattr(bh, model)(formula, data, **options, **more)


def test_every_weighted_model_takes_a_weight_type():
    for model in MODULES:
        parameters = inspect.signature(getattr(bh, model)).parameters
        assert ("weights" in parameters) == ("weight_type" in parameters), model


@pytest.mark.parametrize(("model", "formula", "options"), CALLS)
def test_frequencies_are_repeated_rows(either_path, model, formula, options):
    fit = fit_model(model, formula, DATA, options, weights="n", weight_type="frequency")
    expected = fit_model(model, formula, REPEATED, options)
    for name in ("estimate", "std_error", "p_value"):
        np.testing.assert_allclose(column(fit, name), column(expected, name), 1e-5, 1e-9)
    stats, expected_stats = (f.stats.get("a", f.stats) for f in (fit, expected))
    for name, value in expected_stats.items():
        if name not in ("method", "passes", "iterations"):
            assert stats[name] == (pytest.approx(value) if isinstance(value, float) else value), (
                name
            )
    assert "by" in options or "frequency weights" in str(fit)


def test_diagnostics_count_frequencies_as_rows():
    data = DATA.with_columns(y=DATA["y"].scatter(42, 60.0))
    index = np.repeat(np.arange(90), data["n"])
    fit = bh.ols("y ~ g + h", data, weights="n", weight_type="frequency")
    expected = bh.ols("y ~ g + h", data[index])
    near(bh.influence(fit).drop("row")[index], bh.influence(expected).drop("row"))
    for tool in (bh.residual_tests, bh.lack_of_fit):
        close(tool(fit)["statistic"], tool(expected)["statistic"])
    outliers = next(finding for finding in bh.check(fit).findings if finding.kind == "outliers")
    assert outliers.rows == (42,)
    assert "weight_type='frequency'" in outliers.remedies[0].call


@pytest.mark.parametrize("weight_type", ["frequency", "sampling"])
def test_only_a_precision_scales_a_prediction_interval(weight_type):
    fit = bh.ols("y ~ x", DATA, weights="n", weight_type=weight_type)
    table = fit.augment({"x": [0, 0], "n": [1, 9]}, interval="prediction")
    assert table["lower"][0] == table["lower"][1]


def test_sampling_weights_have_robust_errors_and_no_unit():
    fit, scaled = (
        bh.ols("y ~ x + g", DATA, weights=weights, weight_type="sampling")
        for weights in ("w", "w * 1e4")
    )
    expected = smf.wls("y ~ x + g", DATA.to_pandas(), weights=DATA["w"].to_numpy()).fit(
        cov_type="HC1"
    )
    close(column(fit, "std_error"), expected.bse[fit.terms["term"].to_list()])
    assert dict(scaled.stats) == pytest.approx(dict(fit.stats))
    assert fit.stats["aic"] is None
    assert "sampling weights" in str(fit)
    logistic = bh.glm("k ~ x", DATA, family="binomial", weights="w * 1e4", weight_type="sampling")
    classifier = bh.classify("k ~ x", DATA, weights="w", weight_type="sampling")
    near(column(classifier, "std_error"), column(logistic, "std_error"), 1e-6)
    assert bh.anova(logistic)["test"][0] == "Wald"


def test_undeclared_weights_are_named_as_precisions():
    assert "precision weights" in str(bh.ols("y ~ x", DATA, weights="w"))
    assert not bh.ols("y ~ x", DATA, weights="w").notes
    assert "frequency" in bh.ols("y ~ x", DATA, weights="n").notes[0].message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "w", "weight_type": "frequency"}, "whole numbers"),
        ({"weights": "w", "weight_type": "survey"}, "not known"),
        ({"weights": "w", "weight_type": "sampling", "se": "classical"}, "not valid"),
        ({"weights": "n", "weight_type": "frequency", "se": "newey_west"}, "does not apply"),
    ],
)
def test_weight_type_that_cannot_apply_is_refused(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("y ~ x", DATA, **options)
