import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from statsmodels.stats.stattools import jarque_bera

import betahat as bh
from tests.support import CARS, REFERENCE, close, near, reference, sample


@pytest.mark.parametrize("case", reference("cases/diagnostics.json"))
def test_against_r(case, either_path):
    expected = case["expected"]
    fit = bh.ols(case["formula"], REFERENCE / case["data"], **case["options"])
    found = bh.influence(fit).drop_nulls("leverage")
    assert found["row"].to_list() == expected["rows_used"]
    names = {"leverage": "hat", "standardized": "rstandard", "studentized": "rstudent"}
    for name in (*names, "cooks_d", "dffits"):
        near(found[name], expected[names.get(name, name)])
    inflation = bh.vif(fit)
    assert inflation["term"].to_list() == expected["vif"]["terms"]
    close(inflation["vif"], expected["vif"]["gvif"], 1e-9)
    close(inflation["se_ratio"], expected["vif"]["gvif_adjusted"], 1e-9)
    for row in bh.residual_tests(fit).to_dicts():
        if (own := expected.get(row["test"])) is not None:
            close(row["statistic"], own["statistic"], 1e-9)
            assert row["p_value"] == pytest.approx(own["p"], abs=1e-6)


def test_dfbetas_are_what_leaving_the_row_out_does():
    data = sample(40).with_row_index("i")
    fit = bh.ols("y ~ x + g", data, weights="w", offset="z")
    without = bh.ols("y ~ x + g", data, weights="w", offset="z", where="i != 7")
    errors = fit.terms["std_error"] / fit.stats["sigma"] * without.stats["sigma"]
    row = bh.influence(fit, keep="firm").row(7)
    close(row[-4:], (fit.terms["estimate"] - without.terms["estimate"]) / errors)
    assert row[:2] == (7, data["firm"][7])


def test_a_glm_and_normality_against_statsmodels(either_path):
    data = sample().with_columns(k=pl.col("y").abs().round())
    peer = sm.GLM(
        data["k"].to_numpy(), sm.add_constant(data["x", "z"].to_numpy()), sm.families.Poisson()
    )
    theirs, ours = (
        peer.fit(tol=1e-13).get_influence(),
        bh.influence(bh.glm("k ~ x + z", data, family="poisson")),
    )
    near(ours["leverage"], theirs.hat_matrix_diag, 1e-6)
    near(ours["cooks_d"], theirs.cooks_distance[0], 1e-6)
    near(ours["dfbetas_x"], theirs.dfbetas[:, 1], 1e-6)
    fit = bh.ols("y ~ x", data)
    close(
        bh.residual_tests(fit).filter(test="jarque_bera")["statistic"],
        [jarque_bera(fit.residuals)[0]],
    )


def test_collinearity_needs_no_rows(base, tmp_path):
    bh.ols("price ~ engine_size + horsepower + height", CARS).save(tmp_path / "m.json")
    assert bh.vif(bh.load(tmp_path / "m.json"))["moves_with"][0].startswith("horsepower")
    x = np.column_stack([np.ones(8), base["x"], base["z"]])
    close(
        bh.condition_indices(bh.ols("y ~ x + z", base))["index"][-1],
        np.linalg.cond(x / np.linalg.norm(x, axis=0)),
    )
    with pytest.warns(bh.BetahatWarning):
        assert bh.vif(bh.ols("y ~ x + z + I(x + z)", base))["vif"][-1] == np.inf


def test_compare_scores_on_the_responses_own_scale_and_the_same_folds():
    fits = {
        "plain": bh.ols("price ~ width", CARS),
        "log": bh.ols("log(price) ~ width + curb_weight", CARS),
    }
    ranking = bh.compare(fits | {"robust": bh.robust("price ~ width", CARS)})
    assert ranking["model"].to_list() == ["log", "plain", "robust"]
    held = bh.cross_validate(fits["log"]).predictions
    close(
        ranking["rmse"][0], np.sqrt(((held["actual"].exp() - held["prediction"].exp()) ** 2).mean())
    )
    close(ranking["rmse"][1], bh.cross_validate(fits["plain"]).stats["rmse"])
    assert (
        ranking["difference_std_error"][0]
        == 0
        < ranking["difference_std_error"][2]
        < ranking["std_error"][2]
    )
    with pytest.warns(bh.BetahatWarning, match="only some of the fits"):
        assert bh.compare([fits["plain"], bh.ols("price ~ horsepower", CARS)])["nobs"][0] == 199
    with pytest.raises(bh.BetahatError, match="one response"):
        bh.compare([fits["plain"], bh.ols("height ~ width", CARS, where="price > 0")])
    classes = [
        bh.glm("aspiration ~ width", CARS, family="binomial"),
        bh.classify("aspiration ~ width", CARS),
    ]
    assert bh.compare(classes)["error_rate"].n_unique() == 1


@pytest.mark.parametrize(
    ("kind", "escaped"),
    [
        ("text", "<b>_|%"),
        ("markdown", r"\<b\>\_\|%"),
        ("html", "&lt;b&gt;_|%"),
        ("latex", r"\_\textbar{}\%"),
    ],
)
def test_tables(base, kind, escaped):
    data = base.rename({"z": "<b>_|%"})
    text = bh.table(
        [bh.ols("y ~ x", data), bh.lasso("y ~ x + `<b>_|%`", data, penalty=0.01)], format=kind
    )
    assert all(part in text for part in (escaped, "1.989", "(0.03585)", "Rows"))


@pytest.mark.parametrize(
    "options", [{"cluster": "g"}, {"se": "HC3"}, {"weights": "w", "weight_type": "sampling"}]
)
def test_lack_of_fit_refuses_nonclassical_errors(options):
    random, x = np.random.default_rng(0), np.repeat(np.arange(8.0), 25)
    data = {"x": x, "y": x + random.normal(size=200), "w": random.lognormal(size=200)}
    data["g"] = np.arange(200) // 5
    fit = bh.ols("y ~ x", data, **options)
    with pytest.raises(bh.BetahatError, match=rf"{list(options)[-1]}=.*anova"):
        bh.lack_of_fit(fit)
    assert 0 < bh.anova(fit, bh.ols("y ~ x + I(x**2)", data, **options))["p_value"][-1] < 1


def test_residual_tests_refuse_sampling_weights():
    fit = bh.ols("price ~ width", CARS, weights="height", weight_type="sampling")
    with pytest.raises(bh.BetahatError, match=r"weight_type='sampling'.*Use check"):
        bh.residual_tests(fit)
