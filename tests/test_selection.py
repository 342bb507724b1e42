from itertools import combinations

import numpy as np
import polars as pl
import pytest

import betahat as bh
from tests.support import CARS, REFERENCE, close, column, near, reference, same_fit, sample


def cases(kind):
    return reference("cases/penalized.json", keep=lambda case: case["kind"] == kind)


@pytest.mark.parametrize("case", cases("subsets"))
@pytest.mark.parametrize("method", ["exhaustive", "forward", "backward"])
def test_leaps(case, method):
    expected = case["expected"][method]
    fit = bh.select(
        case["formula"], REFERENCE / case["data"], method=method.replace("exhaustive", "best")
    )
    path = fit.path.sort("size")[1:]
    for name in ("rss", "r2", "adj_r2", "cp"):
        near(path[name], expected[name])
    near(path["bic"].diff()[1:], np.diff(expected["bic"]), 1e-8)
    for size in (1, 7, 8, 12):
        assert set(fit.at(size=size).coef) == {"Intercept", *expected["selected"][size - 1]}


@pytest.mark.parametrize("case", cases("step"))
@pytest.mark.parametrize("method", ["both", "forward", "backward"])
def test_step(case, method, either_path):
    expected = case["expected"][method]
    fit = bh.select(
        case["formula"], REFERENCE / case["data"], method=method.replace("both", "stepwise")
    )
    taken = fit.path[: fit.path["chosen"].arg_true()[0] + 1]
    assert taken["move"].to_list()[1:] == expected["steps"]
    near(np.diff(taken["aic"]), np.diff(expected["path_extract_aic"]), 1e-8)
    close([fit.coef[term] for term in expected["terms"]], expected["coef"])
    close(fit.stats["aic"], expected["aic"])
    assert "optimistic" in str(fit)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_best_against_every_subset_with_factors_interactions_and_a_dependent_column(seed):
    data = sample(45, seed).with_columns(s=pl.col("x") + pl.col("z"))
    terms = ["x", "z", "s", "w", "g", "h", "x:g", "z:w"]
    subsets = [s for size in range(9) for s in combinations(terms, size)]
    allowed = [s for s in subsets if all(part in s for term in s for part in term.split(":"))]
    least = min(bh.ols("y ~ " + " + ".join(["1", *s]), data).stats["aic"] for s in allowed)
    formula = "y ~ " + " + ".join(terms)
    close(bh.select(formula, data, method="best").stats["aic"], least)
    for method in ("stepwise", "forward", "backward"):
        fit = bh.select(formula, data, method=method)
        assert all(tuple(own.split(" + ")) in allowed for own in fit.path["terms"] if own != "1")
        (chosen,) = fit.path.filter("chosen").to_dicts()
        close(chosen["aic"], fit.stats["aic"])


@pytest.mark.parametrize("method", ["stepwise", "forward", "best"])
def test_each_fold_does_its_own_search(method, tmp_path):
    random = np.random.default_rng(0)
    data = {f"x{i}": random.normal(size=60) for i in range(12)} | {"fold": np.arange(60) % 5}
    data["y"] = data["x3"] + random.normal(size=60)
    fit = bh.select("y ~ .", data, method=method, criterion="cv", folds="fold", rule="1se")
    assert list(fit.coef) == ["Intercept", "x3"]
    fit.at(size=5).save(tmp_path / "m.json")
    honest = bh.cross_validate(bh.load(tmp_path / "m.json"), folds="fold", data=data).stats["mse"]
    close(fit.path.filter(size=5)["cv_error"], [honest])


def test_the_rows_are_those_of_the_search_and_prediction_needs_only_what_was_kept():
    fit = bh.select("price ~ engine_size + normalized_losses + width", CARS, size=1)
    expected = bh.ols(f"price ~ {list(fit.coef)[1]}", CARS, where="!is_missing(normalized_losses)")
    same_fit(fit, expected)
    close(fit.predict({list(fit.coef)[1]: [1]}), [column(fit).sum()])
    assert np.isfinite(fit.residuals).sum() == fit.stats["nobs"]


@pytest.mark.parametrize("options", [{}, {"size": 1}, {"method": "best"}, {"by": "g"}])
def test_selected_terms_have_no_tests(options):
    fit = bh.select("y ~ x + z + w + firm", sample(), **options)
    for name in ("statistic", "p_value", "conf_low", "conf_high"):
        assert fit.terms[name].null_count() == fit.terms.height
    if "by" not in options:
        assert "f_p_value" not in fit.stats
        assert "(p " not in str(fit)
        assert "naive standard errors" in str(fit)
        assert fit.augment()["lower"].null_count() == 300
        for call in (lambda: fit.test("x = 0"), lambda: fit.augment(interval="prediction")):
            with pytest.warns(bh.BetahatWarning, match="same rows chose"):
                call()


def test_refusals():
    data = {f"x{i}": np.sin(np.arange(30) * (i + 1.0) ** 1.5) for i in range(60)} | {
        "y": np.arange(30)
    }
    with pytest.raises(bh.BetahatError, match="limit is 50"):
        bh.select("y ~ .", data, method="best")
    with pytest.raises(bh.BetahatError, match="forward"):
        bh.select("y ~ .", data)
    assert bh.select("y ~ .", data, method="forward", size=3).stats["size"] == 3
