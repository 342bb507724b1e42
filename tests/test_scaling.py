"""Models that scale their columns: rounding, units, offsets, degenerate folds and options."""

import numpy as np
import pytest
from scipy import sparse, stats

import betahat as bh
from tests.support import close, column, near

ROW_COUNT = 120
NETWORK = {"hidden": (3,), "steps": 10}
SUPERVISED = {
    "ridge": ("ridge", {}),
    "lasso": ("lasso", {}),
    "lasso_gamma": ("lasso", {"family": "gamma", "folds": 3}),
    "ridge_poisson": ("ridge", {"family": "poisson", "folds": 3}),
    "pcr": ("pcr", {}),
    "pls": ("pls", {}),
    "select": ("select", {}),
    "select_best": ("select", {"method": "best"}),
    "select_cv": ("select", {"criterion": "cv", "method": "forward"}),
    "tree": ("model_tree", {}),
    "m5p": ("model_tree", {"method": "m5p"}),
    "last_layer": ("last_layer", NETWORK),
}
TRANSFORMERS = {
    "pca": ("pca", {"components": 2}),
    "kernel_pca": ("kernel_pca", {}),
    "autoencoder": ("autoencoder", NETWORK),
}
CASES = SUPERVISED | TRANSFORMERS


def parametrize_cases(names):
    marks = dict.fromkeys(["last_layer", "autoencoder"], pytest.mark.neural)
    return pytest.mark.parametrize(
        "case", [pytest.param(name, marks=marks.get(name, ())) for name in names]
    )


def make_data(**changes):
    random = np.random.default_rng(5)
    # Multiples of 2**-16, so that adding an offset of 2**30 is exact.
    x, z, v = np.round(random.normal(size=(3, ROW_COUNT)) * 2**16) / 2**16
    y = np.exp(1 + 0.4 * np.abs(x) + 0.3 * x - 0.2 * z + 0.1 * random.normal(size=ROW_COUNT))
    weights, folds = random.uniform(0.5, 2, ROW_COUNT), np.arange(ROW_COUNT) % 4
    return {"x": x, "z": z + x / 2, "v": v, "y": y, "w": weights, "fold": folds} | changes


DATA = make_data()


def make_rounded_constant(value, dtype=np.float64):
    """`value`, and the next float in the rows with a large response."""
    lower = dtype(value)
    return np.where(DATA["y"] > np.median(DATA["y"]), np.nextafter(lower, dtype(np.inf)), lower)


def fit_case(case, data, terms="x + z + v", **more):
    model, options = CASES[case]
    response = "y" * (case in SUPERVISED)
    return getattr(bh, model)(f"{response} ~ {terms}", data, weights="w", **options | more)


def assert_same_predictions(case, data, terms="x + z + v", response_unit=1.0):
    found = fit_case(case, data, terms).predict(data) / response_unit
    near(found, fit_case(case, DATA).predict(DATA), 1e-4 if "hidden" in CASES[case][1] else 1e-6)


@parametrize_cases(CASES)
@pytest.mark.parametrize(
    ("value", "dtype"), [(0.7, np.float64), (0.7, np.float32), (-3e200, np.float64)]
)
def test_column_constant_but_for_rounding_changes_nothing(case, value, dtype):
    data = make_data(c=make_rounded_constant(value, dtype))
    assert_same_predictions(case, data, "c + x + z + v")


@parametrize_cases(CASES)
@pytest.mark.parametrize(
    "changes",
    [
        {"x": DATA["x"] * 1e-170, "z": DATA["z"] * 1e160},
        {"w": DATA["w"] * 1e-200, "x": DATA["x"] * 1e-200},
        {"w": DATA["w"] * 1e160, "z": DATA["z"] * 1e160},
        {"x": DATA["x"] + 2**30},
    ],
    ids=["columns", "tiny_weights", "huge_weights", "offset"],
)
def test_units_and_offsets_change_no_prediction(case, changes, either_path):
    assert_same_predictions(case, make_data(**changes))


@parametrize_cases(["lasso", "select", "select_best", "tree", "m5p"])
def test_duplicated_column_changes_no_prediction(case):
    assert_same_predictions(case, make_data(copy=DATA["x"]), "x + z + v + copy")


@parametrize_cases(SUPERVISED)
@pytest.mark.parametrize("unit", [1e-200, 1e160])
def test_response_units_rescale_predictions(case, unit):
    assert_same_predictions(case, make_data(y=DATA["y"] * unit), response_unit=unit)


@pytest.mark.parametrize("model", [bh.lasso, bh.ridge, bh.pls, bh.pcr])
@pytest.mark.parametrize("column_count", [6, 150])
@pytest.mark.parametrize(("unit", "offset"), [(1e-170, 0), (1e160, 0), (1, 2**30)])
def test_sparse_units_and_offsets(model, column_count, unit, offset):
    matrix = sparse.random_array((ROW_COUNT, column_count), density=0.3, rng=0).toarray()
    matrix[:, 0] = DATA["x"]
    expected = model("y ~ X", make_data(X=matrix), folds=3)
    matrix = matrix.copy()
    matrix[:, 0] = matrix[:, 0] * unit + offset
    found = column(model("y ~ X", make_data(X=sparse.csr_array(matrix)), folds=3))
    near([found[1] * unit, *found[2:]], column(expected)[1:], 1e-6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_offset_column_without_intercept_is_scaled_by_its_deviation(family):
    x = DATA["x"] + 2**30
    fit = bh.ridge("y ~ 0 + x", make_data(x=x), penalty=1e18, family=family)
    close(x @ (DATA["y"] - fit.fitted) / ROW_COUNT, 1e18 * x.var() * fit.coef["x"], 1e-6)


@pytest.mark.parametrize(
    ("family", "link", "link_power"),
    [("gamma", "inverse", -1), ("tweedie", "sqrt", 0.5), ("gaussian", "log", 0)],
)
def test_response_units_under_other_links(family, link, link_power):
    options = {"family": family, "link": link, "folds": 3}
    fit = bh.lasso("y ~ x + z", make_data(y=DATA["y"] * 1e-100), **options)
    expected = bh.lasso("y ~ x + z", DATA, **options)
    close(column(fit)[1:], column(expected)[1:] * 1e-100**link_power, 1e-6)


def test_statistics_are_in_the_units_of_the_data():
    data = make_data(y=DATA["y"] * 1e-100, w=DATA["w"] * 1e50, x=DATA["x"] * 1e80)
    fit, expected = fit_case("lasso", data), fit_case("lasso", DATA)
    for name, unit in {"penalty": 1e-100, "cv_error": 1e-200, "rss": 1e-150, "r2": 1}.items():
        near(fit.path[name] / unit, expected.path[name])
    fit = fit_case("select", data)
    close(fit.path.filter("chosen")["aic", "rss"].row(0), [fit.stats["aic"], fit.stats["rss"]])
    fit = fit_case("pls", make_data(y=DATA["y"] * 1e-200))
    assert (fit.stats["rss"], fit.stats["cv_error"]) == (None, None)
    assert "outside the range of float64" in " ".join(note.message for note in fit.notes)


def test_unstandardised_models_in_extreme_units():
    data = DATA | {name: DATA[name] * 1e-170 for name in "xzv"}
    for case, option in [("lasso", "standardize"), ("pls", "scale"), ("pcr", "scale")]:
        found, expected = (fit_case(case, own, **{option: False}) for own in (data, DATA))
        near(found.fitted, expected.fitted)
    for case, option in [("ridge", "standardize"), ("pca", "scale"), ("kernel_pca", "scale")]:
        with pytest.raises(bh.BetahatError, match=f"range of float64.*{option}=True"):
            fit_case(case, data, **{option: False})


@parametrize_cases(["lasso", "pls", "tree", "m5p"])
@pytest.mark.parametrize(("column_unit", "response_unit"), [(1e-170, 1e160), (1e160, 1e-170)])
def test_unrepresentable_coefficient_is_refused(case, column_unit, response_unit):
    with pytest.raises(bh.BetahatError, match="'x' is outside the range of float64"):
        fit_case(case, make_data(x=DATA["x"] * column_unit, y=DATA["y"] * response_unit))


def test_responses_in_different_units():
    fit = bh.pcr("y + v ~ x + z", make_data(v=DATA["v"] * 1e-200), components=2)
    close(column(fit)[3:] * 1e200, column(bh.ols("v ~ x + z", DATA)))


def test_learnt_design_with_an_offset_in_extreme_units():
    formula, data = "y ~ ns(x, df=3) + z + offset(v)", DATA | {n: DATA[n] * 1e160 for n in "yzv"}
    near(bh.lasso(formula, data).fitted / 1e160, bh.lasso(formula, DATA).fitted)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_elastic_net_grid_covers_the_useful_penalties(unit):
    fit = bh.elastic_net("y ~ x + z", make_data(y=DATA["y"] * unit))
    assert fit.path["nonzero"][0] == 0
    assert fit.path["r2"].is_between(0.1, 0.9 * fit.path["r2"].max()).sum() >= 10


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_column_constant_but_for_rounding_within_a_fold(family):
    def get_errors(constant):
        data = make_data(c=np.where(np.arange(ROW_COUNT) == 0, 2.0, constant))
        return bh.ridge("y ~ x + c", data, folds="fold", family=family).path["cv_error"]

    close(get_errors(make_rounded_constant(0.7)), get_errors(0.7))


@pytest.mark.parametrize("method", ["shrunk", "m5p"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_column_constant_but_for_rounding_within_a_leaf(method, dtype):
    def fit_tree(constant):
        values = np.where(DATA["v"] > 0, DATA["v"] + 1, constant).astype(dtype)
        return bh.model_tree("y ~ c + z", make_data(c=values), method=method)

    near(column(fit_tree(make_rounded_constant(0.7, dtype))), column(fit_tree(0.7)))


def test_float32_column_with_an_offset_is_not_constant():
    x = (DATA["x"] + 1e6).astype(np.float32)
    found, expected = (bh.ridge("y ~ x", make_data(x=own)) for own in (x, x.astype(float)))
    close(column(found), column(expected))


def test_imputed_constant_stays_constant():
    row_count = 50_000
    x = np.random.default_rng(0).normal(size=row_count)
    data = {"x": x, "c": np.where(x > 1, np.nan, 0.1), "y": np.abs(x)}
    assert bh.ridge("y ~ x + c", data, penalty=0.1, impute="mean").coef["c"] == 0


@pytest.mark.parametrize("term", ["scale(c)", "poly(c, 1)", "bs(c)", "ns(c)", "rbf(c)"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_formula_functions_refuse_rounding(term, dtype):
    with pytest.raises(bh.BetahatError, match="only one value, but for rounding"):
        bh.ols(f"y ~ x + {term}", make_data(c=make_rounded_constant(0.7, dtype)))


@pytest.mark.parametrize(("family", "majority"), [("binomial", 0), ("binomial", 1), ("poisson", 0)])
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ ns(x, df=2)"])
def test_training_fold_with_one_class_is_refused(family, majority, formula):
    data = make_data(y=np.where(np.isin(np.arange(ROW_COUNT), [2, 6]), 1 - majority, majority))
    with pytest.raises(bh.BetahatError, match=r"training fold.*Give penalty="):
        bh.ridge(formula, data, family=family, folds="fold")
    assert np.isfinite(column(bh.ridge(formula, data, family=family, penalty=0.1))).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("lasso", {"penalty": 0.1, "rule": "1se"}, "rule='1se' applies only"),
        ("ridge", {"penalty": 0, "folds": 5}, "folds=5 applies only"),
        ("elastic_net", {"penalty": 1, "seed": 3}, "seed=3 applies only"),
        ("lasso", {"folds": "fold", "seed": 3}, "only to random folds"),
        ("lasso", {"penalty": False}, "penalty must be a number"),
        ("lasso", {"penalty": []}, "penalty must be a number"),
        ("lasso", {"penalty_factors": 0}, "penalty_factors must map"),
        ("elastic_net", {"l1_ratio": True}, "l1_ratio must be"),
        ("pls", {"components": 1, "folds": "fold"}, "with components=1"),
        ("pcr", {"components": 0, "rule": "1se"}, "with components=0"),
        ("select", {"rule": "1se"}, "with criterion='aic'"),
        ("select", {"size": 1, "folds": 5}, "with size=1"),
        ("select", {"size": 1, "criterion": "bic"}, "takes the place of"),
        ("ols", {"features": "pca(weights='w')"}, "weights= does not apply"),
        ("ols", {"features": "pca(scale='no')"}, "True or False"),
        ("ols", {"features": "kernel_pca(degree=3)"}, "requires kernel='polynomial'"),
    ],
)
def test_option_that_cannot_apply_is_refused(model, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        getattr(bh, model)("y ~ x + z", DATA, **options)


def test_components_refuse_a_formula_without_intercept():
    with pytest.raises(bh.BetahatError, match="always centres"):
        bh.pca("~ 0 + x + z", DATA)


def test_tuned_fit_can_be_refitted_at_a_fixed_penalty():
    fit = bh.lasso("y ~ x + z", DATA, folds="fold", rule="1se")
    close(column(fit.at(0.123)), column(bh.lasso("y ~ x + z", DATA, penalty=0.123)))


def test_components_lost_to_unequal_units_warn():
    with pytest.warns(bh.BetahatWarning, match="Only 1 of components=2.*scale=True"):
        bh.pcr("y ~ x + z", make_data(z=DATA["z"] * 1e12), components=2, scale=False)


@pytest.mark.parametrize("distribution", ["normal", "lognormal", "exponential", "gamma", "weibull"])
@pytest.mark.parametrize("unit", [1e-200, 1e160])
def test_density_in_extreme_units(distribution, unit):
    data = make_data(y=DATA["y"] * unit)
    found, expected = (bh.density("y", own, distribution=distribution) for own in (data, DATA))
    close(found.predict(data) * unit, expected.predict(DATA), 1e-6)
    close(column(found, "statistic")[-1], column(expected, "statistic")[-1], 1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_density_refuses_rounding(dtype):
    with pytest.raises(bh.BetahatError, match="in every row"):
        bh.density("c", {"c": make_rounded_constant(0.7, dtype)})


@pytest.mark.parametrize("distribution", ["normal", "t"])
def test_density_far_from_zero(distribution):
    x = np.round(DATA["x"] ** 3 * 2**16) / 2**16
    found, expected = (bh.density("x", {"x": x + s}, distribution=distribution) for s in (2**30, 0))
    close(column(found, "std_error"), column(expected, "std_error"), 1e-6)
    near(column(found, "conf_low")[0] - 2**30, column(expected, "conf_low")[0], 1e-4)


def test_density_warns_of_a_t_fit_to_few_rows():
    with pytest.warns(bh.BetahatWarning, match="fewer than 30 observations"):
        bh.density("x", {"x": DATA["x"][:20] ** 3}, distribution="t")


def test_density_uses_t_quantiles_in_a_small_sample():
    x = DATA["x"][:4]
    mean = bh.density("x", {"x": x}, distribution="normal").terms.row(0, named=True)
    close(mean["conf_high"], x.mean() + stats.t.ppf(0.975, 3) * x.std() / 2, 1e-6)
    close(mean["p_value"], 2 * stats.t.sf(abs(x.mean()) / x.std() * 2, 3), 1e-6)
