"""A statistic that does not exist is null, with the reason."""

import numpy as np
import polars as pl
import pytest
from scipy import optimize

import betahat as bh
from tests.support import close, column, sample

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


def list_kinds(fit):
    return [note.kind for note in fit.notes]


def list_null_terms(fit, name="p_value"):
    return fit.terms.filter(pl.col(name).is_null())["term"].to_list()


@pytest.mark.parametrize(
    ("family", "link", "edge"),
    [
        ("poisson", "identity", 0),
        ("poisson", "sqrt", 0),
        ("quasipoisson", "identity", 0),
        ("binomial", "identity", 0),
        ("binomial", "identity", 1),
        ("binomial", "log", 1),
    ],
)
def test_group_on_the_boundary_has_exact_means(either_path, family, link, edge):
    inner = (
        [1, 0, 1, 1, 0, 0, 0, 0, 1, 0] if family == "binomial" else [4, 1, 7, 3, 2, 0, 1, 2, 1, 1]
    )
    data = {"g": np.repeat(["a", "b", "c"], 25), "y": np.repeat([*inner, *[edge] * 5], 5)}
    fit = bh.glm("y ~ g", data, family=family, link=link)
    expected = data["y"].reshape(3, -1).mean(axis=1)
    np.testing.assert_allclose(fit.predict({"g": ["a", "b", "c"]}), expected, atol=1e-11)
    assert "boundary" in list_kinds(fit)
    assert fit.stats["converged"]
    assert list_null_terms(fit) == ["g[T.c]"]
    if family != "quasipoisson":
        interior = bh.glm("y ~ g", data, family=family, link=link, where="g != 'c'")
        close(column(fit, "std_error")[:2], column(interior, "std_error"))


@pytest.mark.parametrize(
    ("family", "link", "bounds"),
    [
        ("binomial", "log", (-np.inf, 0)),
        ("binomial", "identity", (0, 1)),
        ("poisson", "sqrt", (0, np.inf)),
        ("negative_binomial", "identity", (0, np.inf)),
    ],
)
def test_boundary_maximum_agrees_with_constrained_optimizer(family, link, bounds):
    random = np.random.default_rng(5)
    x, z = random.uniform(size=(2, 60))
    if family == "binomial":
        y = (random.random(60) < 1.5 * x - 0.2) * 1.0
    else:
        y = random.poisson(np.maximum(9 * x - 3, 0) * random.gamma(2, 0.5, 60)) * 1.0
    fit = bh.glm("y ~ x + z", {"x": x, "z": z, "y": y}, family=family, link=link)
    design, loss = np.column_stack([np.ones(60), x, z]), fit.predictor.loss

    def compute_deviance(coefficients):
        eta = np.clip(design @ coefficients, bounds[0] + 1e-14, bounds[1] - 1e-14)
        return loss.at(y, eta[None], None).losses.sum()

    expected = optimize.minimize(
        compute_deviance,
        [-0.7 if link == "log" else 0.5, 0, 0],
        method="SLSQP",
        constraints=optimize.LinearConstraint(design, *bounds),
        tol=1e-13,
    )
    assert "boundary" in list_kinds(fit)
    assert fit.stats["deviance"] <= expected.fun + 1e-9
    np.testing.assert_allclose(column(fit), expected.x, atol=1e-4)


@pytest.mark.parametrize("largest", [16, 20])
def test_interior_maximum_over_many_magnitudes_is_no_boundary(largest):
    random = np.random.default_rng(0)
    x = np.exp(random.uniform(0, largest, 300))
    y = np.append(0, random.poisson(3 + 2 * x[1:]))
    x[0] = 1
    fit = bh.glm("y ~ x", {"x": x, "y": y}, family="poisson", link="identity")
    assert not fit.notes
    close((y / fit.fitted).mean(), 1, 1e-6)


def test_rare_events_in_many_trials_converge():
    data = {"x": np.arange(6.0), "s": [11, 19, 32, 38, 52, 61], "n": [10**7] * 6}
    fit = bh.glm("s ~ x", data, family="binomial", link="identity", trials="n")
    expected = bh.glm("s ~ x", data, family="poisson", link="identity")
    assert not fit.notes
    close(column(fit, "std_error") * 1e7, column(expected, "std_error"), 1e-4)


@pytest.mark.parametrize("link", ["identity", "sqrt"])
def test_row_of_zeros_is_no_boundary(link):
    x = np.tile([0.0, 1, 2, 4], 10)
    data = {"x": x, "y": np.random.default_rng(0).poisson(2 * x)}
    fit, expected = (
        bh.glm("y ~ 0 + x", data, family="poisson", link=link, where=where)
        for where in (None, "x > 0")
    )
    for name in ("estimate", "std_error"):
        close(column(fit, name), column(expected, name))


def test_unconverged_fit_has_no_tests(tmp_path):
    data = sample().with_columns(count=pl.col("y").abs().round())
    fit = bh.glm("count ~ x + g", data, family="poisson", max_iterations=1)
    fit.save(tmp_path / "model.json")
    for each in (fit, bh.load(tmp_path / "model.json")):
        assert len(list_null_terms(each)) == len(list_null_terms(each, "conf_low")) == 4
        with pytest.warns(bh.BetahatWarning, match="did not converge"):
            assert each.test("x = 0")["p_value"][0] is None
    assert bh.anova(fit)["p_value"].null_count() == 2
    assert fit.augment()["lower"].null_count() == data.height
    assert set(fit.augment()["status"]) == {"not converged"}


@pytest.mark.parametrize("options", [{}, {"se": "HC1"}, {"cluster": "firm"}, {"family": "gamma"}])
def test_perfect_fit_has_no_tests(options):
    data = sample().with_columns(y=0.7 + 0.1 * (pl.col("g") == "b"))
    fit = (bh.glm if "family" in options else bh.ols)("y ~ g + x", data, **options)
    assert "perfect_fit" in list_kinds(fit)
    assert len(list_null_terms(fit)) == 4
    assert bh.anova(fit)["p_value"].drop_nulls().is_empty()


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_factor_clustered_by_itself_has_no_errors(either_path, family):
    data = sample().with_columns(y=pl.col("y").abs().round())
    fit = bh.glm("y ~ x + C(firm)", data, family=family, cluster="firm")
    assert set(list_null_terms(fit)) == set(fit.coef) - {"x"}
    with pytest.warns(bh.BetahatWarning, match="single cluster"):
        table = bh.anova(fit)
    assert table["p_value"].is_null().to_list() == [False, True]


def test_one_treated_cluster_has_no_error():
    fit = bh.ols("y ~ x + I(firm == 3)", sample(), cluster="firm")
    assert list_null_terms(fit) == [list(fit.coef)[-1]]
    assert next(note for note in fit.notes if note.kind == "single_cluster").warning


def test_two_treated_clusters_warn_of_low_coverage():
    assert "low_coverage" in list_kinds(bh.ols("y ~ x + I(firm < 2)", sample(), cluster="firm"))
    assert not bh.ols("y ~ x + I(firm < 12)", sample(), cluster="firm").notes


@pytest.mark.parametrize(("treated_count", "is_low"), [(2, True), (25, False)])
def test_large_panel_warns_of_few_treated_clusters(treated_count, is_low):
    state, year = np.divmod(np.arange(2000), 40)
    data = {"state": state, "year": year, "y": np.random.default_rng(0).normal(size=2000)}
    data["treated"] = (state < treated_count) * (year > 20) * 1.0
    fit = bh.ols("y ~ treated + C(state) + C(year)", data, cluster="state")
    assert ("low_coverage" in list_kinds(fit)) == is_low


@pytest.mark.parametrize("se", ["HC0", "HC1", "HC3", "newey_west"])
def test_row_of_leverage_one_has_no_robust_error(either_path, se):
    data = sample().with_columns(once=pl.int_range(300) == 7)
    assert list_null_terms(bh.ols("y ~ x + once", data, se=se)) == ["once[T.True]"]


def test_level_with_constant_response_has_no_robust_error():
    data = sample().with_columns(y=pl.when(pl.col("g") == "a").then(0.3).otherwise("y"))
    fit = bh.ols("y ~ g", data, se="HC3")
    assert list_null_terms(fit, "std_error") == ["Intercept"]
    assert "zero_variance" in list_kinds(fit)


def test_joint_test_needs_enough_clusters():
    fit = bh.ols("y ~ x + z + w", sample(), cluster="h")
    assert fit.test("x = 0")["p_value"][0] is not None
    assert fit.stats["f"] is None
    with pytest.warns(bh.BetahatWarning, match="too few"):
        assert fit.test("x = 0, z = 0, w = 0")["p_value"][0] is None


@pytest.mark.parametrize("base", ["a", "c"])
@pytest.mark.parametrize("model", ["glm", "classify"])
def test_separated_level_is_not_predicted_as_ok(model, base, tmp_path):
    data = sample().with_columns(k=(pl.col("y") > 0) & (pl.col("g") != "c"))
    options = {"family": "binomial"} if model == "glm" else {}
    getattr(bh, model)(f"k ~ x + C(g, base='{base}')", data, **options).save(tmp_path / "m.json")
    table = bh.load(tmp_path / "m.json").augment({"x": [0, 0, 0], "g": ["a", "b", "c"]})
    assert table["status"].to_list() == ["ok", "ok", "separated"]
    assert model != "glm" or table["lower"].is_null().to_list() == [False, False, True]


@pytest.mark.parametrize("model", ["ols", "glm", "robust", "quantile"])
@pytest.mark.parametrize(
    "terms", ["age + sex + x + C(firm)", "C(firm) + x + age + sex", "sex + C(firm, Sum) + age + x"]
)
def test_terms_that_a_factor_spans_have_no_estimate(either_path, model, terms):
    data = sample().with_columns(age=1e3 + pl.col("firm").sin(), sex=pl.col("firm") % 2 == 0)
    # The median of an even number of rows is not unique.
    options = {"tau": 0.313} if model == "quantile" else {}
    fit, expected = (
        getattr(bh, model)(f"y ~ {t}", data, **options) for t in (terms, "x + C(firm)")
    )
    assert sorted(list_null_terms(fit, "estimate")) == ["age", "sex[T.True]"]
    close(fit.predict(data), expected.predict(data), 1e-3 if model == "robust" else 1e-6)


@pytest.mark.parametrize(
    "options", [{"penalty": 0.01, "penalty_factors": {"g": 0}}, {"penalty": 0}]
)
@pytest.mark.parametrize("model", ["lasso", "ridge"])
def test_separation_in_an_unpenalised_term(model, options):
    data = sample().with_columns(k=(pl.col("y") > 0) & (pl.col("g") != "c"))
    fit = getattr(bh, model)("k ~ x + g", data, family="binomial", **options)
    assert list_null_terms(fit, "estimate") == ["g[T.c]"]
    assert fit.augment({"x": [0, 0], "g": ["a", "c"]})["status"].to_list() == ["ok", "separated"]
    penalised = getattr(bh, model)("k ~ x + g", data, family="binomial", penalty=0.01)
    assert "separation" not in list_kinds(penalised)


def test_indicators_in_the_responses_order_have_no_tests():
    fit = bh.ols("y ~ x + ordered_binary(h)", sample())
    assert list_null_terms(fit) == list(fit.coef)[2:]
    close(bh.anova(fit)["p_value"], bh.anova(bh.ols("y ~ x + h", sample()))["p_value"])


def test_sequential_anova_keeps_the_written_order():
    data = sample().with_columns(region=pl.col("firm") % 3)
    table = bh.anova(bh.ols("y ~ C(region) + C(firm) + x", data), type=1)
    assert table["df"].to_list()[:3] == [2, 22, 1]
    close(table["sum_sq"][0], bh.anova(bh.ols("y ~ C(region)", data))["sum_sq"][0])


def test_type_3_names_an_empty_cell():
    fit = bh.ols("y ~ g * h", sample(), where="g != 'c' | h != 's'")
    with pytest.warns(bh.BetahatWarning, match=r"empty.*g \(1 of 2\)"):
        bh.anova(fit, type=3)


def test_small_strata_warn_of_bias():
    data = sample().with_columns(k=pl.col("y") > 0, stratum=pl.int_range(300) // 5)
    fit = bh.classify("k ~ x + C(stratum)", data)
    assert "incidental_parameters" in list_kinds(fit)
    assert not bh.classify("k ~ x + g + h", data).notes


def test_nesting_is_checked_on_the_rows():
    data = sample().with_columns(count=pl.col("y").abs().round())

    def fit(terms):
        return bh.glm(f"count ~ {terms}", data, family="poisson")

    assert bh.anova(fit("I(x + z)"), fit("x + z"))["df"][1] == 1
    with pytest.raises(bh.BetahatError, match="not nested"):
        bh.anova(fit("w"), fit("x + z"))
    changed = bh.ols("y ~ x + z", data.with_columns(x=pl.col("x") + pl.col("y")))
    with pytest.raises(bh.BetahatError, match="not nested"):
        bh.anova(bh.ols("y ~ x", data), changed)
    t = np.linspace(0, 4, 40)
    curve = {"t": t, "y": 1 + 3 * np.exp(-t) + np.random.default_rng(0).normal(0, 0.05, 40)}
    big = bh.curve("y = a*exp(-k*t) + c", curve)
    assert bh.anova(bh.curve("y = a*exp(-t/tau)", curve), big)["p_value"][1] < 1e-6
    with pytest.raises(bh.BetahatError, match="not nested"):
        bh.anova(bh.curve("y = a/(1 + k*t)", curve), big)
