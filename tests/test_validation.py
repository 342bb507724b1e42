import json

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import betahat as bh
from tests.support import CARS, close, near
from tests.test_glm import responses

MODELS = [
    ("ols", "y ~ x*g + scale(z)", {"weights": "w", "offset": "z"}),
    ("ols", "y + cost ~ x", {}),
    ("ols", "y ~ ns(x, df=4) + center(z):g", {"se": "HC1"}),
    ("ols", "y ~ x + I(z + 1e12)", {"where": "w > 0.7"}),
    ("ols", "y ~ x", {"by": "g"}),
    ("glm", "count ~ x + g", {"family": "negative_binomial"}),
    ("glm", "k ~ x", {"family": "binomial", "by": "g", "weights": "w"}),
    ("curve", "cost = a*exp(b*x)", {"start": {"b": 0}}),
    ("classify", "h ~ y + x", {}),
    ("classify", "h ~ y + x", {"method": "pairwise", "by": "g"}),
    ("classify", "k ~ x", {"method": "threshold"}),
    ("erm", "y ~ x", {"loss": "huber"}),
    ("density", "cost", {"distribution": "gamma"}),
]


@pytest.mark.filterwarnings("ignore:.*extrapolating")
@pytest.mark.parametrize(("model", "formula", "options"), MODELS)
def test_cross_validation_is_refitting_by_hand(either_path, tmp_path, model, formula, options):
    data = responses(240)
    getattr(bh, model)(formula, data, **options).save(tmp_path / "fit.json")
    result = bh.cross_validate(bh.load(tmp_path / "fit.json"), folds=3, data=data)
    fold = result.predictions.filter(fold=1)
    by_hand = getattr(bh, model)(
        formula, data[result.predictions.filter(pl.col("fold") != 1)["row"]], **options
    ).predict(data[fold["row"]])
    found = fold.select("^prediction.*$").to_numpy().squeeze()
    assert (
        (found == by_hand).all() if model == "classify" else np.allclose(found, by_hand, 1e-6, 1e-7)
    )
    assert result.stats["nobs"] == result.predictions.height
    assert result.stats["empirical_risk"] != result.stats["expected_risk"]
    assert "held out" in str(result)


def test_leave_one_out_is_exact_and_counts_lone_rows():
    data = responses(40).with_columns(
        g=pl.when(pl.int_range(40) == 7).then(pl.lit("lone")).otherwise("g"), each=np.arange(40)
    )
    fit = bh.ols("y ~ x + g", data, weights="w", offset="z")
    result = bh.cross_validate(fit, folds="loo")
    by_hand = [
        bh.ols("y ~ x + g", data.filter(pl.col("each") != i), weights="w", offset="z").predict(
            data[i], unseen="missing"
        )[0]
        for i in range(40)
    ]
    near(result.predictions["prediction"], by_hand)
    assert (result.stats["nobs"], result.stats["unpredicted"]) == (39, 1)
    assert bh.cross_validate(fit, folds=4).stats["unpredicted"] == 1


def test_folds_are_seeded_stratified_grouped_or_ordered():
    data = responses(200).with_columns(day=np.arange(200)[::-1] // 3, part=np.arange(200) % 4)
    fit = bh.classify("h ~ y", data)
    first, again, other = (
        bh.cross_validate(fit, folds=5, seed=seed).predictions for seed in (0, 0, 1)
    )
    assert first.equals(again)
    assert not first.equals(other)
    spreads = (
        first.group_by("actual", "fold")
        .len()
        .group_by("actual")
        .agg(pl.col("len").max() - pl.col("len").min())
    )
    assert spreads["len"].max() <= 1
    line = bh.ols("y ~ x", data)
    grouped = bh.cross_validate(line, folds=5, groups="firm").predictions.with_columns(data["firm"])
    assert grouped.n_unique(["firm", "fold"]) == data["firm"].n_unique()
    last = bh.cross_validate(line, folds=4, time="day").predictions.filter(fold=4)
    past = data.filter(pl.col("day") < data[last["row"]]["day"].min())
    near(last["prediction"], bh.ols("y ~ x", past).predict(data[last["row"]]))
    assert (
        bh.cross_validate(bh.ols("y ~ .", data["y", "x", "part"]), folds="part").stats
        == bh.cross_validate(line, folds="part").stats
    )


def test_a_fold_that_lacks_a_class():
    data = (
        responses(90)
        .with_columns(part=np.arange(90) % 3)
        .with_columns(
            c=pl.when(pl.int_range(90).is_in([0, 3, 6])).then(pl.lit("a rare one")).otherwise("g")
        )
    )
    result = bh.cross_validate(bh.classify("c ~ x", data), folds="part")
    assert result.stats["nobs"] == 90
    assert result.predictions["probability_a rare one"][0] == 0
    assert "no chance" in str(result)
    with pytest.warns(bh.BetahatWarning, match="only one class"):
        assert (
            bh.cross_validate(bh.classify("I(c == 'a rare one') ~ x", data), folds="part").stats[
                "unpredicted"
            ]
            == 30
        )


def test_metrics_agree_with_scikit_learn():
    train, test = responses(300), responses(200, 1)
    weights = {"sample_weight": test["w"]}
    fit = bh.glm("count ~ x + g", train, family="poisson", weights="w")
    found, pair = bh.evaluate(fit, test).stats, (test["count"], fit.predict(test))
    for name, metric in (
        ("deviance", metrics.mean_poisson_deviance),
        ("rmse", metrics.root_mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("r2", metrics.r2_score),
    ):
        close(found[name], metric(*pair, **weights))
    close(found["empirical_risk"], fit.stats["deviance"] / train["w"].sum())
    chances = bh.glm("k ~ round(x)", train, family="binomial", weights="w")
    for fit in (chances, bh.classify("k ~ round(x)", train, weights="w")):
        result, pair = bh.evaluate(fit, test), (test["k"], chances.predict(test))
        close(
            [result.stats["auc"], result.stats["cross_entropy"]],
            [metrics.roc_auc_score(*pair, **weights), metrics.log_loss(*pair, **weights)],
        )
        close(result.confusion[:, 1:], metrics.confusion_matrix(pair[0], pair[1] > 0.5, **weights))
    line = bh.ols("y ~ x", train)
    close(
        bh.evaluate(line, test).stats["std_error"],
        ((test["y"] - line.predict(test)) ** 2).std() / 200**0.5,
    )


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (
            [
                "curve",
                "price = a*horsepower**b*c",
                "--start",
                "b=1",
                "--constants",
                "c=2",
                "--bounds",
                "b=0:",
            ],
            {"start": {"b": 1}, "constants": {"c": 2}, "bounds": {"b": (0, None)}},
        ),
        (
            ["glm", "price ~ width", "--family", "gamma", "--cluster", "make"],
            {"family": "gamma", "cluster": "make"},
        ),
        (
            ["classify", "drive_wheels ~ width + height", "--method", "pairwise"],
            {"method": "pairwise"},
        ),
        (
            ["erm", "price ~ width", "--loss", "huber", "--solver", "gradient"],
            {"loss": "huber", "solver": "gradient"},
        ),
        (["density", "price", "--by", "fuel_type"], {"by": "fuel_type"}),
    ],
)
def test_the_command_and_python_agree(command, arguments, options):
    fit = getattr(bh, arguments[0])(arguments[1], CARS, **options)
    assert (
        json.loads(command(*arguments[:2], CARS, *arguments[2:], "--json", "--save", "m.json").out)[
            "terms"
        ]
        == fit.terms.to_dicts()
    )
    assert (
        json.loads(command("cv", "m.json", CARS, "--folds", "3", "--json").out)["stats"]
        == bh.cross_validate(fit, folds=3).stats
    )
    assert "held out" in command("evaluate", "m.json", CARS, "--out", "rows.csv").out
    assert len(command("predict", "m.json", CARS).out.splitlines()) == 206


def make_panel(firm_count=12, year_count=8):
    random = np.random.default_rng(5)
    firm, year = np.divmod(np.arange(firm_count * year_count), year_count)
    x = random.normal(size=len(firm))
    y = x + 2 * random.normal(size=firm_count)[firm] + random.normal(size=len(firm))
    return pl.DataFrame({"firm": firm, "state": firm // 2, "year": year, "x": x, "y": y})


def count_folds_per_level(result, data, name):
    folds = result.predictions.with_columns(data[result.predictions["row"]][name])
    return folds.group_by(name).agg(pl.col("fold").n_unique())["fold"].max()


@pytest.mark.parametrize("model", [bh.ols, bh.glm])
@pytest.mark.parametrize("folds", [10, 4, "loo"])
def test_folds_keep_clusters_whole(model, folds):
    data = make_panel()
    result = bh.cross_validate(model("y ~ x", data, cluster="firm"), folds=folds)
    expected = bh.cross_validate(model("y ~ x", data), folds=folds, groups="firm")
    assert count_folds_per_level(result, data, "firm") == 1
    assert result.stats == pytest.approx(dict(expected.stats))


@pytest.mark.parametrize("cluster", [["firm", "state"], ["state", "firm"], "floor(firm / 2)"])
def test_folds_keep_nested_and_computed_clusters_whole(cluster):
    data = make_panel()
    fit = bh.ols("y ~ x", data, cluster=cluster, where="year > 0")
    result = bh.cross_validate(fit)
    assert count_folds_per_level(result, data, "state") == 1
    assert result.predictions["fold"].n_unique() == 6
    with pytest.raises(bh.BetahatError, match=r"too few values of .* \(6\) for folds=7"):
        bh.cross_validate(fit, folds=7)


def test_folds_that_split_clusters_are_reported():
    data = make_panel()
    with pytest.warns(bh.BetahatWarning, match="firm and of year cross"):
        result = bh.cross_validate(bh.ols("y ~ x", data, cluster=["firm", "year"]))
    assert count_folds_per_level(result, data, "firm") == 1
    fit = bh.ols("y ~ x", data, cluster="firm")
    assert "known clusters" in bh.cross_validate(fit, folds="year").notes[0].message
    assert not bh.cross_validate(fit, groups="state", folds=3).notes
    fixed_effects = bh.cross_validate(bh.ols("y ~ x + C(firm)", data, cluster="firm"))
    assert fixed_effects.stats["nobs"] == data.height
    assert "known clusters" in fixed_effects.notes[0].message


def test_held_out_standard_errors_are_clustered():
    data = make_panel()
    fit = bh.ols("y ~ x", data, cluster="firm")
    for result in (bh.evaluate(fit, data), bh.cross_validate(fit, folds=3, time="year")):
        rows = result.predictions.with_columns(
            data[result.predictions["row"]]["firm"],
            loss=(pl.col("actual") - pl.col("prediction")) ** 2,
        )
        means = rows.group_by("firm").agg(pl.col("loss").mean())["loss"]
        close(result.stats["std_error"], means.std() / len(means) ** 0.5)


def test_compare_keeps_any_fits_clusters_whole():
    data = make_panel()
    fits = {"robust": bh.robust("y ~ x", data), "ols": bh.ols("y ~ x", data, cluster="firm")}
    assert bh.compare(fits).equals(bh.compare(fits, groups="firm"))


@pytest.mark.parametrize("options", [{"folds": "loo"}, {"folds": "state"}, {"time": "year"}])
@pytest.mark.parametrize("tool", [bh.cross_validate, bh.compare])
def test_seed_is_refused_for_folds_that_are_not_random(tool, options):
    with pytest.raises(bh.BetahatError, match="seed=3 does not apply"):
        tool(bh.ols("y ~ x", make_panel()), seed=3, **options)


@pytest.mark.parametrize("unit", [1e-170, 1e160])
def test_held_out_scores_scale_with_the_response(unit):
    data = make_panel()
    plain, scaled = (bh.ols("y ~ x", data.with_columns(pl.col("y") * u)) for u in (1, unit))
    expected, found = bh.cross_validate(plain).stats, bh.cross_validate(scaled).stats
    close([found["rmse"] / unit, found["r2"]], [expected["rmse"], expected["r2"]])
    close(bh.compare([scaled])[0, 1:3].to_numpy() / unit, bh.compare([plain])[0, 1:3])


def test_extrapolated_rows_are_scored():
    data = make_panel().with_columns(
        x=pl.when(pl.int_range(pl.len()) == 3).then(500).otherwise("x")
    )
    result = bh.cross_validate(bh.ols("y ~ ns(x, df=2)", data))
    assert result.predictions["status"][3] == "extrapolating"
    assert result.stats["nobs"] == data.height
