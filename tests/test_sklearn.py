import numpy as np
import pytest
from sklearn.base import is_classifier, is_regressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import betahat as bh
from betahat import sklearn as fronts
from tests.support import close, column, same_fit, sample

ESTIMATORS = [
    fronts.LinearRegression(),
    fronts.GLM(),
    fronts.Ridge(penalty=0.01),
    fronts.Lasso(penalty=0.01),
    fronts.ElasticNet(penalty=0.01),
    fronts.Ridge(penalty=0.01, family="binomial"),
    fronts.PCR(folds=3),
    fronts.PLS(folds=3),
    fronts.SubsetRegression(method="forward"),
    fronts.RobustRegression(method="huber"),
    fronts.QuantileRegression(),
    fronts.ModelTree(),
    fronts.Classifier(),
    fronts.PCA(),
    fronts.KernelPCA(),
]
NETWORKS = [
    fronts.LastLayer(hidden=(4,), steps=100),
    fronts.Autoencoder(components=1, hidden=(), steps=5),
]


def exceptions(estimator):
    """Only the check that weights equal repeated rows, which uses 15 rows of 30 columns."""
    name = type(estimator).__name__
    reason = "weights are precisions or shares, so the count of rows matters too"
    if name in ("LinearRegression", "GLM", "RobustRegression", "QuantileRegression", "Classifier"):
        reason = "more columns than rows are refused, since no fit is best"
    elif name in ("Ridge", "Lasso", "ElasticNet"):
        return {}
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=exceptions)
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@parametrize_with_checks(NETWORKS, expected_failed_checks=exceptions)
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.neural
def test_networks_pass_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_terms_and_inference(library):
    data = sample()
    x = data["x", "g"].to_pandas() if library == "pandas" else data["x", "g"]
    model = fronts.LinearRegression(terms="x * g", se="HC3").fit(x, data["y"], data["w"])
    fit = bh.ols("y ~ x * g", data, se="HC3", weights="w")
    same_fit(model.fit_, fit)
    close([model.intercept_, *model.coef_], column(fit))
    close(model.predict(x), fit.fitted)


def test_coef_has_a_name_for_each_entry():
    data = sample()
    model = fronts.LinearRegression().fit(data["g", "x", "z"], data["y"])
    names = model.get_feature_names_out().tolist()
    assert names == ["g[T.b]", "g[T.c]", "x", "z"]
    close(model.coef_, [bh.ols("y ~ g + x + z", data).coef[name] for name in names])


@pytest.mark.parametrize("is_array", [True, False])
def test_coef_of_a_subset_is_in_the_input_order(is_array):
    data = sample()
    x = data["w", "z", "firm", "x"]
    model = fronts.SubsetRegression(size=2).fit(
        inputs := x.to_numpy() if is_array else x, data["y"]
    )
    assert (model.coef_ != 0).tolist() == [False, True, False, True]
    close(x.to_numpy() @ model.coef_ + model.intercept_, model.predict(inputs))
    expected = ["x0", "x1", "x2", "x3"] if is_array else x.columns
    assert model.get_feature_names_out().tolist() == expected


def test_reordered_terms_line_up_with_the_input():
    data = sample()
    x = data["x", "z", "w"]
    model = fronts.LinearRegression(terms="w + x").fit(x, data["y"])
    close(x.to_numpy() @ model.coef_ + model.intercept_, model.predict(x))
    pca = fronts.PCA(terms="w + z + x").fit(x)
    close(np.abs(pca.components_), np.abs(fronts.PCA().fit(x).components_))
    close(pca.inverse_transform(pca.transform(x)), x.to_numpy())
    assert not hasattr(fronts.PCA().fit(data["x", "g"]), "components_")


@pytest.mark.parametrize("method", ["logistic", "multi_response"])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.filterwarnings("ignore:.*is masked")
def test_coef_rows_line_up_with_classes(method, class_count):
    data = sample()
    x = data["x", "z"].to_numpy()
    y = np.array(["m", "z", "a"])[np.digitize(data["y"], [-1, 1][: class_count - 1])]
    model = fronts.Classifier(method=method).fit(x, y)
    outputs = x @ model.coef_.T + model.intercept_
    indices = (outputs[:, 0] > 0).astype(int) if class_count == 2 else outputs.argmax(axis=1)
    assert model.classes_[indices].tolist() == model.predict(x).tolist()
    assert not hasattr(fronts.Classifier(method="pairwise").fit(x, y), "coef_")


@pytest.mark.parametrize("estimator", [fronts.GLM, fronts.Ridge, fronts.Lasso, fronts.ElasticNet])
def test_binomial_family_is_a_classifier(estimator):
    data = sample()
    x, y = data["x", "z"], np.where(data["y"] > 0, "yes", "no")
    model = estimator(family="binomial").fit(x, y)
    assert is_classifier(model)
    assert is_regressor(estimator())
    assert not hasattr(estimator(), "predict_proba")
    assert model.classes_.tolist() == ["no", "yes"]
    log_odds = x.to_numpy() @ model.coef_[0] + model.intercept_[0]
    close(model.predict_proba(x)[:, 1], 1 / (1 + np.exp(-log_odds)))
    close(model.score(x, y), np.mean((log_odds > 0) == (y == "yes")))
    with pytest.raises(bh.BetahatError, match="Use Classifier"):
        model.fit(x, data["g"])
    with pytest.raises(bh.BetahatError, match="quasibinomial"):
        model.fit(x, data["w"] / 2)


@pytest.mark.xdist_group("processes")
def test_a_search_over_a_pipeline_in_other_processes():
    x = np.random.default_rng(0).normal(size=(200, 5))
    pipeline = make_pipeline(fronts.PCA(), fronts.Lasso())
    grid = {"pca__components": [1, 5], "lasso__penalty": [1e-3, 1.0]}
    search = GridSearchCV(pipeline, grid, cv=3, n_jobs=2).fit(x, x @ np.arange(5))
    assert search.best_params_ == {"pca__components": 5, "lasso__penalty": 1e-3}
