import json
import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.results.tree import Trees
from tests.support import CARS, REFERENCE, close, column, near, reference, same_fit, sample

X = np.arange(1, 41)
BROKEN = {"x": X, "y": np.where(X <= 20, X, 100 - 2 * X)}


def cases(kind):
    return reference("cases/weka.json", keep=lambda case: case["kind"] == kind)


def as_weka_codes_it(formula):
    return formula.replace("C(", "ordered_binary(")


@pytest.mark.parametrize(("smooth", "expected"), [(False, [10, 40]), (True, [12.07, 37.31])])
def test_smoothing_is_in_the_printed_equations(smooth, expected):
    fit = bh.model_tree("y ~ x", BROKEN, method="m5p", smooth=smooth)
    assert fit.rules.conditions == ["x <= 20.5", "x > 20.5"]
    assert fit.predict({"x": [10, 30]}).round(2).tolist() == expected
    assert f"smoothing is {'on' if smooth else 'off'}" in str(fit)
    for equation, x in zip(fit.rules.equations, (10, 30), strict=True):
        close([eval(equation[4:], {"x": x})], fit.predict({"x": [x]}), 1e-6)


@pytest.mark.parametrize("case", cases("nominal_to_binary"))
def test_nominal_to_binary(case):
    data, rows = (REFERENCE / case["data"]).with_suffix(".arff"), np.array(case["expected"]["rows"])
    fit = bh.ols("performance ~ ordered_binary(vendor)", data)
    firsts = [
        name[7:].split(",")[0] for name in case["expected"]["columns"] if name.startswith("vendor=")
    ]
    # Two vendors have the same mean, and may come in either order.
    means = dict(bh.read(data).group_by("vendor").agg(pl.col("performance").mean()).rows())
    assert [means[name.split(">=")[1][:-1]] for name in list(fit.coef)[1:]] == [
        means[name] for name in firsts
    ]
    near(column(fit)[0] + rows[:, : len(firsts)] @ column(fit)[1:], fit.fitted)


@pytest.mark.parametrize("case", cases("regression"))
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_wekas_linear_regression(case):
    fit = bh.ols(as_weka_codes_it(case["formula"]), REFERENCE / case["data"], impute="mean")
    expected = case["expected"]["linear_no_selection"]
    close(np.sqrt(np.mean(fit.residuals**2)), expected["train"]["rmse"], 1e-6)
    close(np.abs(fit.residuals).mean(), expected["train"]["mae"], 1e-6)


@pytest.mark.skipif(REFERENCE is None, reason="BETAHAT_REFERENCE is not set")
@pytest.mark.parametrize(("method", "most"), [("m5p", 1.03), ("shrunk", 0.95)])
def test_held_out_error_beside_wekas(method, most):
    ratios = [
        bh.cross_validate(
            bh.model_tree(c["formula"], REFERENCE / c["data"], method=method), folds="fold"
        ).stats["rmse"]
        / c["expected"]["m5p"]["cv"]["rmse"]
        for c in json.loads((REFERENCE / "cases/weka.json").read_text())["cases"]
        if c["kind"] == "regression"
    ]
    assert np.exp(np.log(ratios).mean()) < most
    assert max(ratios) < 1.1


@pytest.mark.parametrize("method", ["m5p", "shrunk"])
def test_rules_pick_their_leaves_rows_and_units_do_not_matter(method, either_path):
    data = sample(600).with_columns(y=pl.col("y") + 6 * pl.col("z").sub(3).abs())
    fit = bh.model_tree("y ~ x + z + g + C(firm)", data, method=method, weights="w")
    leaves = fit.augment()["leaf"]
    assert fit.stats["leaves"] == leaves.max() == fit.terms["leaf"].max() > 2
    for leaf, condition in enumerate(fit.rules.conditions, 1):
        picked = (
            bh.density("x", data, distribution="normal", where=condition)
            if (leaves == leaf).sum() > 2
            else None
        )
        assert picked is None or np.array_equal(np.isfinite(picked.fitted), leaves == leaf)
    other = bh.model_tree(
        "I(y*1e6) ~ I(x*1e-9) + I(z + 1e5) + g + C(firm)", data, method=method, weights="w"
    )
    near(other.fitted / 1e6, fit.fitted, 1e-6)


def test_a_line_needs_one_leaf_and_predictions_stay_sane():
    x = np.random.default_rng(0).normal(size=(2000, 4))
    fit = bh.model_tree("y ~ X", {"X": x[:, :3], "y": x.sum(axis=1)})
    assert fit.stats["leaves"] == 1
    assert fit.predict({"X": np.full((1, 3), 1e6)})[0] < 30


def test_gaps_and_unseen_levels_are_filled():
    fit = bh.model_tree("price ~ horsepower + body_style", CARS)
    assert fit.stats["nobs"] == 201
    mean = bh.read(CARS).drop_nulls("price")["horsepower"].mean()
    new = {"horsepower": [mean, None, mean], "body_style": ["sedan", None, "tank"]}
    with pytest.warns(bh.BetahatWarning, match="commonest, 'sedan'"):
        found = fit.augment(new)
    close(found["prediction"], [found["prediction"][0]] * 3)
    assert found["status"].to_list() == ["ok", "ok", "unseen level"]


def test_imputing_is_learnt_in_each_fold(either_path):
    data = sample().with_columns(fold=np.arange(300) % 3)
    holed = data.with_columns(pl.when(pl.int_range(300) % 7 > 0).then(pl.col("x", "g", "firm")))
    formula = "y ~ x + is_missing(x) + g + C(firm)"
    fit = bh.ols(formula, holed, impute="mean")
    filled = holed.with_columns(
        pl.col("x").fill_null(strategy="mean"),
        pl.col("g", "firm").fill_null(pl.col("g", "firm").drop_nulls().mode().min()),
        gap=pl.col("x").is_null(),
    )
    near(column(fit), column(bh.ols("y ~ x + gap + g + C(firm)", filled)))
    assert "Filled 129 missing values" in str(fit)
    held = bh.cross_validate(fit, folds="fold", keep="h").predictions
    near(
        held.filter(fold=0)["prediction"],
        bh.ols(formula, holed, impute="mean", where="fold > 0").predict(holed)[::3],
    )
    assert held["h"].equals(data["h"])
    same_fit(bh.ols("y ~ x", data, impute="mean"), bh.ols("y ~ x", data))


def test_a_very_deep_tree(tmp_path):
    fit, depth = bh.model_tree("y ~ x", BROKEN), 3000
    nodes = np.arange(2 * depth + 1)
    leaf = (nodes % 2 == 1) | (nodes == 2 * depth)
    tree = {
        "features": -1 * leaf,
        "cuts": nodes / 2,
        "seconds": np.where(leaf, nodes // 2, nodes + 2),
    }
    tree |= {"models": np.outer(range(depth + 1), [1.0, 0]), "sizes": np.ones(depth + 1, int)}
    tree["limits"] = np.tile([-np.inf, np.inf], (depth + 1, 1))
    replace(fit, predictor=Trees([tree], fit.predictor.codings)).save(tmp_path / "m.json")
    deep = pickle.loads(pickle.dumps(bh.load(tmp_path / "m.json")))
    assert deep.predict({"x": [2998.5]}) == [2999]
    assert deep.rules.conditions[-2] == "x > 2998 & x <= 2999"
    assert len(deep.tree.splitlines()) == 2 * depth
    assert len(str(deep).splitlines()) < 80
    bh.plot(deep)


def test_classes_by_trees():
    x = np.random.default_rng(0).uniform(0, 3, 400)
    fit = bh.classify(
        "k ~ x",
        {"x": x, "k": np.array(list("abc"))[x.astype(int)]},
        method="multi_response",
        base="model_tree",
    )
    held = bh.cross_validate(fit, folds=5, keep="x")
    assert held.stats["accuracy"] > 0.97
    assert held.predictions.columns[:8] == [
        "row",
        "x",
        "fold",
        "actual",
        "prediction",
        "score_a",
        "score_b",
        "score_c",
    ]


@pytest.mark.parametrize("name", ["ID", "number", "label"])
def test_a_dot_does_not_take_an_identifier_silently(name):
    values = {
        "ID": np.random.default_rng(0).permutation(300),
        "number": np.arange(300) + 1,
        "label": [f"r{i}" for i in range(300)],
    }
    data = sample()["x", "y"].with_columns(pl.Series(name, values[name]))
    with pytest.warns(bh.BetahatWarning, match="identifier"):
        bh.model_tree("y ~ .", data)
