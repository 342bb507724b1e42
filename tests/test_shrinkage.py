import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn import linear_model

import betahat as bh
from betahat.numerics import working_set
from tests.support import CARS, REFERENCE, close, column, near, reference, sample


def problem(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns)) + random.normal(size=(rows, 1))
    x = x * random.uniform(0.5, 3, columns) + random.normal(size=columns)
    return x, 2 + x[:, :4] @ [1, -1, 0.5, 0.3] + random.normal(size=rows)


def violation(fit, x, residuals, l1_ratio, scales):
    """Of the optimality conditions."""
    b, penalty = column(fit)[1:] * scales, fit.stats["penalty"]
    pull = x.T @ residuals / len(residuals) / scales - penalty * (1 - l1_ratio) * b
    slack = np.where(
        b, np.abs(pull - penalty * l1_ratio * np.sign(b)), np.abs(pull) - penalty * l1_ratio
    )
    return max(slack.max(), abs(residuals.mean()))


@pytest.mark.parametrize(
    "case", reference("cases/penalized.json", keep=lambda c: c["kind"] == "glmnet")
)
def test_glmnet(case, either_path):
    options, expected = case["options"], case["expected"]
    alpha = options["alpha"]
    ridge = (1 - alpha) / (expected["y_scale"] if options["family"] == "gaussian" else 1)
    for i, penalty in enumerate(options["lambda"]):
        fit = bh.elastic_net(
            case["formula"],
            REFERENCE / case["data"],
            penalty=penalty * (alpha + ridge),
            l1_ratio=alpha / (alpha + ridge),
            family=options["family"],
            standardize=options["standardize"],
        )
        assert fit.terms["term"].to_list() == expected["terms"]
        close(column(fit), expected["coef_exact"][i], 1e-6)
        assert fit.stats["nonzero"] == expected["nonzero"][i]
        assert fit.terms["p_value"].null_count() == fit.terms.height


def test_the_intercept_is_free_and_scales_are_learnt_in_each_fold(base):
    fit = bh.lasso("I(y + 100) ~ x + z", base, penalty=0.5, standardize=False)
    close(column(fit), [101.4892857, 1.894047619, 0])
    data = base.with_columns(x=pl.Series([1, 2, 3, 4, 5, 6, 7, 80]), fold=np.arange(8) // 2)
    fit = bh.lasso("y ~ x + z", data, penalty=0.5)
    close(bh.cross_validate(fit, folds="fold").stats["mse"], 1789.6555)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    "formula", ["y ~ x + z + g", "y ~ x * g + z", "y ~ bs(x, df=5) + ordered_binary(h)"]
)
def test_the_paths_errors_are_those_of_refitting(formula, family, either_path):
    data = sample().with_columns(fold=np.arange(300) % 4, y=pl.col("y").abs())
    fit = bh.lasso(formula, data, folds="fold", weights="w", family=family)
    loss = "mse" if family == "gaussian" else "deviance"
    for penalty, error in fit.path["penalty", "cv_error"][5:60:25].rows():
        close(bh.cross_validate(fit.at(penalty), folds="fold").stats[loss], error, 1e-6)
    assert fit.stats["cv_error"] == fit.path["cv_error"].min()


@pytest.mark.parametrize("shape", [(200, 12), (40, 300)])
@pytest.mark.parametrize("l1_ratio", [0, 0.3, 1])
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma"])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_optimality(shape, l1_ratio, family, storage):
    x, y = problem(*shape)
    y = {
        "gaussian": y,
        "binomial": 1.0 * (y > 2),
        "poisson": np.round(np.abs(y)),
        "gamma": np.abs(y),
    }[family]
    data = {"X": storage(x), "y": y}
    fit = bh.elastic_net("y ~ X", data, penalty=0.03, l1_ratio=l1_ratio, family=family)
    residuals = fit.residuals / (fit.fitted if family == "gamma" else 1)
    assert violation(fit, x, residuals, l1_ratio, x.std(axis=0)) < 1e-8


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_too_many_columns_in_play_for_their_products(family, monkeypatch):
    x, y = problem(60, 150)
    data = {"X": sparse.csr_array(x * (x > 1)), "y": y if family == "gaussian" else y > 2}
    expected = bh.elastic_net("y ~ X", data, penalty=0.1, l1_ratio=0.1, family=family)
    monkeypatch.setattr(working_set, "LARGEST_WORKING_SET", 20)
    monkeypatch.setattr("betahat.models.tuning._is_tall", lambda rows: False)
    near(
        column(bh.elastic_net("y ~ X", data, penalty=0.1, l1_ratio=0.1, family=family)),
        column(expected),
        1e-6,
    )


@pytest.mark.parametrize("shape", [(200, 12), (40, 300)])
@pytest.mark.parametrize("intercept", [True, False])
def test_weights_bounds_and_no_intercept_against_scikit_learn(shape, intercept):
    x, y = problem(*shape)
    w = np.random.default_rng(1).uniform(0.5, 2, len(y))
    options = {"penalty": 0.1, "standardize": False, "nonnegative": True, "weights": "w"}
    fit = bh.elastic_net(f"y ~ {int(intercept)} + X", {"X": x, "y": y, "w": w}, **options)
    peer = linear_model.ElasticNet(
        0.1, positive=True, fit_intercept=intercept, tol=1e-13, max_iter=10**6
    )
    near(column(fit)[int(intercept) :], peer.fit(x, y, w).coef_, 1e-7)


@pytest.mark.parametrize("model", [bh.lasso, bh.ridge])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_free_term_is_fitted_in_full(model, family):
    data = sample().with_columns(pl.col("y").abs())
    options = {"family": family, "offset": "z/10"}
    fit = model("y ~ g + x + z", data, penalty=1e12, penalty_factors={"g": 0}, **options)
    near(column(fit), [*column(bh.glm("y ~ g", data, **options)), 0, 0], 1e-8)
    near(column(fit.at(0)), column(bh.glm("y ~ g + x + z", data, **options)), 1e-8)


def test_copies_constants_and_timestamps(base):
    data = base.with_columns(copy=pl.col("x"), one=7, t=pl.col("x") + 1_700_000_000)
    plain = bh.lasso("y ~ x + z", data, penalty=0.01)
    fit = bh.lasso("y ~ t + copy + one + z", data, penalty=0.01)
    close(fit.coef["t"] + fit.coef["copy"], plain.coef["x"])
    assert fit.coef["one"] == 0
    close(fit.fitted, plain.fitted, 1e-6)


def test_the_path_is_saved(tmp_path):
    fit = bh.lasso("price ~ width + height + horsepower + body_style", CARS, rule="1se")
    assert fit.path["nonzero"][0] == 0 < fit.path["nonzero"][1]
    assert fit.stats["penalty"] > fit.path["penalty"][fit.path["cv_error"].arg_min()]
    fit.save(tmp_path / "m.json")
    loaded, penalty = bh.load(tmp_path / "m.json"), fit.path["penalty"][70]
    direct = bh.lasso(fit.recipe.formula, CARS, penalty=penalty)
    close(loaded.at(penalty=penalty).predict(CARS), direct.predict(CARS))
    near(fit.path_terms.filter(penalty=penalty)["estimate"], column(direct), 1e-8)
    with pytest.raises(bh.BetahatError, match="no longer holds"):
        loaded.at(penalty=1.2345)
    with pytest.raises(bh.BetahatError, match=r"at\(penalty"):
        fit.at(size=2)


def test_many_levels_stay_sparse():
    i = np.arange(20_000)
    data = {"g": i % 5000, "x": i % 7, "y": 2.0 * (i % 7) + 50 * (i % 5000 == 3) + np.sin(i)}
    fit = bh.lasso("y ~ x + C(g)", data, penalty=0.1)
    assert {name for name, value in fit.coef.items() if value} == {"Intercept", "x", "C(g)[T.3]"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": -1}, "zero or more"),
        ({"l1_ratio": 2}, "from 0 to 1"),
        ({"penalty_factors": {"xx": 0}}, "Did you mean 'x'"),
        ({"folds": 1}, "folds must"),
        ({"se": "HC3"}, "no option"),
        ({"family": "negative_binomial"}, "theta="),
    ],
)
def test_mistakes(base, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.elastic_net("y ~ x + z", base, **options)


def test_least_squares_points_here_when_it_is_too_wide():
    x, y = problem(5, 9)
    with pytest.raises(bh.BetahatError, match=r"more terms.*ridge, lasso"):
        bh.ols("y ~ X", {"X": x, "y": y})
