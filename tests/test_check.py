import re

import numpy as np
import polars as pl
import pytest
from scipy import signal, sparse

import betahat as bh
from betahat.assess.remedies import Trials
from betahat.data.inputs import as_source
from tests.support import CARS, REFERENCE, close

KINDS = {
    "curve": "nonlinearity",
    "wave": "nonlinearity",
    "vif": "collinearity",
    "moved": "outliers",
    "fan": "heteroscedasticity",
}


def simulated(rows, seed, skewed=False, fault=None):
    random = np.random.default_rng(seed)
    x = random.lognormal(size=(3, rows)) if skewed else random.normal(size=(3, rows))
    noise, z = (
        random.normal(size=rows),
        (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True),
    )
    if fault in ("curve", "wave"):
        bend = z[0] ** 2 if fault == "curve" else np.sin(3 * z[0])
        bend -= np.polyval(np.polyfit(z[0], bend, 1), z[0])
        noise += bend / bend.std()
    elif fault == "vif":
        x[1] = np.sqrt(19) * z[0] + z[1]
    elif fault == "moved":
        noise[random.choice(rows, rows // 50, replace=False)] += 8
    elif fault == "fan":
        noise *= 1 + 4 * x[0].argsort().argsort() / rows
    return {"a": x[0], "b": x[1], "c": x[2], "y": 1 + x.sum(axis=0) + noise}


def kinds(fit):
    return {finding.kind for finding in bh.check(fit).findings}


@pytest.fixture
def without_remedies(monkeypatch):
    for name in ("predicting", "correcting"):
        monkeypatch.setattr(Trials, name, lambda *arguments, **options: [])


@pytest.mark.parametrize(("rows", "repeats"), [(100, 60), (2000, 10), (100_000, 1)])
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("fault", [None, *KINDS])
def test_false_alarms_and_power(rows, repeats, skewed, fault, without_remedies):
    seeds = range(repeats * (1 if fault else 4))
    found = [kinds(bh.ols("y ~ a + b + c", simulated(rows, seed, skewed, fault))) for seed in seeds]
    assert np.mean([KINDS[fault] in each if fault else not each for each in found]) >= 0.9


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
def test_clean_glms(family, without_remedies):
    alarms = []
    for seed in range(40):
        random, data = np.random.default_rng(seed), simulated(400, seed)
        mean = np.exp((data["a"] + data["b"]) / 2)
        draws = {
            "binomial": random.binomial(1, mean / (1 + mean)),
            "poisson": random.poisson(mean),
            "gamma": random.gamma(3, mean / 3),
        }
        alarms.append(
            bool(kinds(bh.glm("y ~ a + b + c", data | {"y": draws[family]}, family=family)))
        )
    assert np.mean(alarms) <= 0.1


@pytest.mark.parametrize("fault", KINDS)
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_the_first_remedy_helps_and_its_call_runs(fault):
    data = simulated(600, 0, fault=fault) | {"w": np.ones(600)}
    (finding,) = bh.check(bh.ols("y ~ . ", data, weights="w")).findings
    assert finding.remedies[0].helped == (fault != "vif") or "Dropping" in finding.remedies[0].name
    for remedy in finding.remedies:
        assert remedy.helped != ("Did not help" in remedy.message)
        assert eval(remedy.call, {"bh": bh, "data": data}).stats["nobs"] == 600


def test_a_sine_gets_a_basis_that_fixes_it():
    random = np.random.default_rng(0)
    x = random.uniform(0, 12, 500)
    data = {"x": x, "y": np.sin(x) + 0.1 * random.normal(size=500)}
    (finding,) = bh.check(bh.ols("y ~ x", data)).findings
    mended = eval(finding.remedies[0].call, {"bh": bh, "data": data})
    assert mended.stats["sigma"] < 0.11
    assert not kinds(mended)
    assert "A model tree" in [remedy.name for remedy in finding.remedies]


def test_an_interaction_and_overdispersion():
    data = simulated(800, 0)
    (finding,) = bh.check(bh.ols("I(y + a*c) ~ a + b + c", data)).findings
    assert (finding.terms, finding.remedies[0].name) == (("a", "c"), "An interaction")
    data["k"] = np.random.default_rng(0).negative_binomial(3, 3 / (3 + np.exp(1.5 + data["a"] / 3)))
    finding = bh.check(bh.glm("k ~ a", data, family="poisson")).findings[-1]
    assert finding.kind == "overdispersion"
    assert [remedy.helped for remedy in finding.remedies] == [True, True]


def test_outliers_that_mask_one_another():
    data = pl.DataFrame(simulated(200, 0)).with_columns(
        a=pl.col("a") + 12 * (pl.int_range(200) < 20)
    )
    (finding,) = (
        f for f in bh.check(bh.ols("y ~ a + b + c", data)).findings if f.kind == "outliers"
    )
    assert sorted(finding.rows) == list(range(20))
    assert finding.remedies[0].helped


def test_the_cars_move_together():
    text = " ".join(str(bh.check(bh.ols("price ~ engine_size + horsepower + width", CARS))).split())
    assert "engine_size, horsepower and width move together (correlation 0.62 to 0.82)" in text
    assert "do not read one alone" in text


@pytest.mark.skipif(REFERENCE is None, reason="BETAHAT_REFERENCE is not set")
def test_the_giant_stars():
    found = bh.check(bh.ols("log_light ~ log_Te", REFERENCE / "data/starscyg.csv")).findings
    assert [sorted(f.rows) for f in found if f.kind == "outliers"] == [[10, 19, 29, 33]]


def test_changed_rows_are_refused():
    with pytest.raises(bh.BetahatError, match="has changed"):
        bh.check(bh.ols("y ~ a", simulated(100, 0)), data=simulated(100, 1))


def test_a_curve_in_a_sparse_matrix():
    data = simulated(500, 0, fault="curve")
    data["X"] = sparse.csr_array(np.column_stack([data[name] for name in "abc"]))
    assert [finding.terms for finding in bh.check(bh.ols("y ~ X", data)).findings] == [("X[0]",)]


def get_finding(result, kind):
    return next(finding for finding in result.findings if finding.kind == kind)


def list_remedies(result):
    return [remedy for finding in result.findings for remedy in finding.remedies]


def run_remedy(remedy, data):
    return eval(remedy.call, {"bh": bh, "data": data})


def make_series(row_count=240):
    random = np.random.default_rng(3)
    x, noise = signal.lfilter([1], [1, -0.7], random.normal(size=(2, row_count)))
    days = np.datetime64("2020-01-01") + np.arange(row_count).astype("m8[D]")
    return pl.DataFrame({"day": days, "step": np.arange(row_count), "x": x, "y": x + noise})


def test_row_order_is_not_time_by_default():
    data = make_series().drop("day", "step")
    for rows in (data, pl.DataFrame(simulated(300, 0)).rename({"a": "x"}).sort("y")):
        result = bh.check(bh.ols("y ~ x", rows))
        assert "autocorrelation" not in {finding.kind for finding in result.findings}
        assert "time='row'" in result.notes[0].message
    assert get_finding(bh.check(bh.ols("y ~ x", data), time="row"), "autocorrelation").size > 0.5


@pytest.mark.parametrize("container", ["frame", "text", "csv", "reversed", "declared"])
def test_a_date_column_or_time_option_orders_the_rows(container, tmp_path):
    data = make_series()
    data.write_csv(path := tmp_path / "series.csv")
    rows = {
        "frame": data.with_columns(
            unreadable=pl.concat_list("x", "y").list.head(pl.col("step") % 2)
        ),
        "text": data.with_columns(pl.col("day").cast(pl.String)),
        "csv": path,
        "reversed": data.reverse(),
        "declared": data.drop("day"),
    }[container]
    result = bh.check(bh.ols("y ~ x", rows), time="step" if container == "declared" else None)
    (remedy,) = get_finding(result, "autocorrelation").remedies
    assert remedy.helped
    assert run_remedy(remedy, rows).stats["se"].startswith("Newey-West")


def test_time_option_on_shuffled_rows():
    data = make_series()
    shuffled = bh.check(bh.ols("y ~ x", data.sample(fraction=1, shuffle=True, seed=0)), time="day")
    finding = get_finding(shuffled, "autocorrelation")
    close(finding.size, get_finding(bh.check(bh.ols("y ~ x", data)), "autocorrelation").size)
    assert not finding.remedies


@pytest.mark.parametrize("options", [{"time": 3}, {"time": "absent"}, {"time": "half"}])
def test_invalid_time_option(options):
    fit = bh.ols("y ~ x", make_series().with_columns(half=pl.col("step") // 120))
    with pytest.raises(bh.BetahatError, match=str(options["time"])):
        bh.check(fit, **options)


@pytest.mark.parametrize("options", [{"time": "step"}, {"seed": 1}])
def test_options_that_an_arima_check_cannot_use(options):
    with pytest.raises(bh.BetahatError, match="Leave time and seed out"):
        bh.check(bh.arima("y ~ 1", make_series(), order=(0, 0, 0)), **options)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + C(`site id`)"])
def test_groups_in_runs_get_clustered_errors(formula):
    site, day = np.divmod(np.arange(480), 24)
    data = make_series(480).with_columns(pl.col("day").gather(day), pl.Series("site id", site))
    data = data if "site" in formula else data.drop("day")
    finding = get_finding(bh.check(bh.ols(formula, data, se="HC3")), "autocorrelation")
    assert finding.terms == ("site id",)
    assert run_remedy(finding.remedies[0], data).stats["clusters"] == 20


def make_clusters(seed, curvature=0.0, site_count=24):
    random, site = np.random.default_rng(seed), np.arange(480) % site_count
    x, effects = random.uniform(0, 5, site_count)[site], random.normal(size=site_count)[site]
    z, noise = random.normal(size=(2, 480))
    return {"site": site, "x": x, "z": z, "y": x + z + curvature * z**2 + effects + 0.4 * noise}


@pytest.mark.parametrize("site_count", [4, 24])
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_false_alarms_and_power_with_clusters(site_count, without_remedies):
    def find_curve(seed, curvature):
        data = make_clusters(seed, curvature, site_count)
        return "nonlinearity" in kinds(bh.ols("y ~ x + z", data, cluster="site"))

    assert np.mean([find_curve(seed, 0) for seed in range(20)]) <= 0.1
    assert np.mean([find_curve(seed, 0.5) for seed in range(10)]) >= 0.9


def test_remedies_keep_the_clusters_and_other_options():
    data = make_clusters(0, curvature=0.6) | {"w": 1 + np.arange(480) % 3, "id": np.arange(480)}
    options = {"cluster": "site", "weights": "w", "offset": "x", "where": "w < 3", "level": 0.9}
    fit = bh.ols("y ~ .-id+x", data, **options)
    result = bh.check(fit)
    assert get_finding(result, "nonlinearity").terms == ("z",)
    for remedy in list_remedies(result):
        assert run_remedy(remedy, data).recipe.options == fit.recipe.options
    assert "Not offered: a model tree" in str(result)
    plan = Trials(fit, as_source(data), 0).plan
    assert len(set(zip(data["site"], plan.folds, strict=True))) == 24


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ x * g", "y ~ {0} + g + {0}:g"),
        ("y ~ g + x:g", "y ~ g + {0}:g"),
        ("y ~ (x + I(x**2)) * g + x:z", "y ~ {0} + g + {0}:g + {0}:z"),
    ],
)
def test_a_curve_remedy_keeps_interactions(formula, expected):
    random = np.random.default_rng(1)
    x, z, g = random.uniform(0.1, 5, 600), random.normal(size=600), np.arange(600) % 2
    y = (1 + g) * x + 2 * np.cos(2 * x) + 0.4 * random.normal(size=600)
    data = {"x": x, "z": z, "g": np.array(["u", "v"])[g], "y": y}
    spline, *others = get_finding(bh.check(bh.ols(formula, data)), "nonlinearity").remedies
    assert spline.helped
    assert expected.format(re.search(r"ns\(x, df=\d+\)", spline.call)[0]) in spline.call
    assert run_remedy(spline, data).terms["estimate"].null_count() == 0
    assert any(expected.format("log(x)") in remedy.call for remedy in others)


def test_the_first_remedy_is_the_simplest_that_is_as_good():
    random = np.random.default_rng(2)
    x, noise = random.uniform(1, 30, 800), random.normal(size=800)
    first_calls = [
        bh.check(bh.ols("y ~ x", {"x": x, "y": y + noise})).findings[0].remedies[0].call
        for y in (4 * np.log(x), (x - 12) ** 2 / 60)
    ]
    assert "~ log(x)" in first_calls[0]
    assert re.search(r"ns\(x, df=[23]\)", first_calls[1])
    cars = str(bh.check(bh.ols("price ~ engine_size + horsepower + width", CARS)))
    assert max(map(int, re.findall(r"df=(\d+)", cars))) <= 199 // 20


def test_no_logarithm_of_a_column_with_a_zero_outside_the_sample():
    random = np.random.default_rng(0)
    x = random.uniform(1, 30, 30_000)
    y = 10 + 4 * np.log(x) + random.normal(size=len(x))
    x[17], y[23] = 0, 0
    remedies = list_remedies(bh.check(bh.glm("y ~ x", {"x": x, "y": y})))
    assert remedies
    assert not [remedy.call for remedy in remedies if "log(" in remedy.call]


def make_rare_events(family, seed, step, row_count=400_000):
    random = np.random.default_rng(seed)
    age, exposure = random.uniform(20, 90, row_count), random.uniform(0.2, 1, row_count)
    rate = 0.004 * np.exp(age / 100) * np.where(age > 78, step, 1)
    y = random.poisson(rate * exposure) if family == "poisson" else random.binomial(1, rate)
    offset = {"offset": "log(exposure)"} if family == "poisson" else {}
    return bh.glm("y ~ age", {"age": age, "exposure": exposure, "y": y}, family=family, **offset)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_a_step_in_rare_events_is_found_and_remedied(family):
    (finding,) = bh.check(make_rare_events(family, 0, step=3)).findings
    assert (finding.kind, finding.terms) == ("nonlinearity", ("age",))
    assert finding.remedies[0].helped
    assert "weights" not in finding.remedies[0].call


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_clean_rare_events(family, without_remedies):
    fits = (make_rare_events(family, seed, step=1, row_count=40_000) for seed in range(10))
    assert np.mean([bool(kinds(fit)) for fit in fits]) <= 0.1


@pytest.mark.parametrize("row_count", [300, 30_000])
def test_the_dispersion_is_the_fits(row_count):
    random = np.random.default_rng(0)
    x = random.normal(size=row_count)
    data = {"x": x, "y": random.poisson(np.exp(1 + x * x / 8) * random.gamma(1, size=row_count))}
    finding = get_finding(bh.check(bh.glm("y ~ x", data, family="poisson")), "overdispersion")
    close(finding.size, bh.glm("y ~ x", data, family="quasipoisson").stats["dispersion"])


def test_a_spline_helps_a_negative_binomial_whose_theta_it_changes():
    random = np.random.default_rng(0)
    x = random.uniform(0, 4, 400)
    data = {"x": x, "y": random.poisson(np.exp(2 + np.cos(2 * x)) * random.gamma(5, 0.2, 400))}
    result = bh.check(bh.glm("y ~ x", data, family="negative_binomial"))
    first = get_finding(result, "nonlinearity").remedies[0]
    assert (first.name, first.helped) == ("A spline in x", True)


def test_remedies_are_scored_alike_under_sampling_weights():
    data = simulated(300, 0, fault="curve") | {"w": 50 + np.arange(300) % 7}
    changes = [
        bh.check(bh.ols("y ~ a + b + c", data, weights="w", weight_type=weight_type))
        .findings[0]
        .remedies[0]
        .change
        for weight_type in ("precision", "sampling")
    ]
    close(changes[1], changes[0])


def make_exact_fits():
    x = np.random.default_rng(0).uniform(0, 10, 200)
    y = 0.3 + x / 7
    for unit in (1, 1e-170, 1e160):
        yield bh.ols("y ~ x", {"x": x * unit, "y": y * unit})
    yield bh.ols("y ~ x", {"x": x.astype(np.float32), "y": y.astype(np.float32)})
    yield bh.ols("y ~ x", {"x": x, "y": y.round(12)})
    yield bh.ols("y ~ x", {"x": x, "y": y + 1e6 * x**2}, offset="1e6 * x**2", weights="1e12 * x")
    yield bh.glm("y ~ x", {"x": x, "y": y})
    yield bh.glm("y ~ x", {"x": x, "y": np.exp(y)}, family="gamma", link="log")


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_an_exact_fit_has_no_findings_or_influence():
    for fit in make_exact_fits():
        result = bh.check(fit)
        assert (result.findings, result.verdict) == ([], "The fit could not be checked.")
        with pytest.warns(bh.BetahatWarning, match="exact"):
            table = bh.influence(fit)
        close(table["leverage"].sum(), 2)
        assert set(table.drop("row", "leverage").null_count().row(0)) == {200}


@pytest.mark.parametrize("unit", [1, 1e-170, 1e160])
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_outliers_from_a_line_are_the_only_finding(unit, noise, without_remedies):
    random = np.random.default_rng(0)
    x = np.sort(random.uniform(0, 10, 60))
    y = 0.3 + x / 7 + noise * random.normal(size=60)
    y[[2, 50]] += 5, 9
    (finding,) = bh.check(bh.ols("y ~ x", {"x": x * unit, "y": y * unit}), time="row").findings
    assert finding.rows == (50, 2)


@pytest.mark.parametrize("fault", KINDS)
def test_findings_do_not_depend_on_units(fault, without_remedies):
    data = pl.DataFrame(simulated(300, 0, fault=fault))
    (expected,) = bh.check(bh.ols("y ~ a + b + c", data)).findings
    for unit in (1e-170, 1e160):
        (finding,) = bh.check(bh.ols("y ~ a + b + c", data * unit)).findings
        assert (finding.kind, finding.rows) == (expected.kind, expected.rows)
        close(finding.size, expected.size, 1e-6)


def test_small_noise_on_a_large_offset_is_checked():
    data = simulated(300, 0, fault="curve")
    assert kinds(bh.ols("y ~ a + b + c", data | {"y": 1.7e9 + data["y"] / 1000})) == {
        "nonlinearity"
    }


@pytest.mark.parametrize("rate", [0.05, 0.15, 0.35])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_events_of_discrete_response_are_not_outliers(family, rate):
    random = np.random.default_rng(0)
    x, y = random.uniform(0, 10, 400), (random.random(400) < rate) * 1.0
    data = {"x": x, "y": y if family == "binomial" else y * (1 + random.poisson(1, 400))}
    result = bh.check(bh.ols("y ~ x", data))
    assert not result.findings
    (note,) = (note for note in result.notes if note.kind == "discrete_response")
    assert f"family={family!r}" in note.message
    assert bh.glm("y ~ x", data, family=family).stats["converged"]


def test_select_fit_reports_heteroscedasticity():
    data = simulated(400, 0, fault="fan")
    finding = get_finding(bh.check(bh.select("y ~ a + b + c", data)), "heteroscedasticity")
    assert any("HC3" in remedy.call for remedy in finding.remedies)
    for remedy in finding.remedies:
        assert eval(remedy.call, {"bh": bh, "data": data}).stats["nobs"] == 400


def test_sampling_weights_do_not_scale_residuals():
    options, alarm_count = {"weights": "w", "weight_type": "sampling"}, 0
    for seed in range(10):
        data = simulated(400, seed) | {"w": np.random.default_rng(seed + 99).lognormal(size=400)}
        alarm_count += bool(bh.check(bh.ols("y ~ a + b + c", data, **options)).findings)
    assert alarm_count <= 1


@pytest.mark.parametrize(
    ("model", "options"), [(bh.ols, {}), (bh.glm, {}), (bh.select, {"criterion": "cv"})]
)
def test_faults_are_found_with_sampling_weights(model, options):
    data = simulated(400, 0, fault="curve") | {"w": np.random.default_rng(9).lognormal(size=400)}
    data["w"][:5] = 0
    data["y"][[2, 50]] += 40
    result = bh.check(model("y ~ a + b + c", data, weights="w", weight_type="sampling", **options))
    assert get_finding(result, "outliers").rows == (50,)
    remedy = get_finding(result, "nonlinearity").remedies[0]
    assert "weights='w'" in remedy.call
    assert eval(remedy.call, {"bh": bh, "data": data}).stats["weight_type"] == "sampling"


def simulate_dated_series():
    random = np.random.default_rng(0)
    x, noise = random.normal(size=400), signal.lfilter([1], [1, -0.8], random.normal(size=400))
    return pl.DataFrame({"d": np.datetime64("2020-01-01") + np.arange(400), "x": x, "y": x + noise})


@pytest.mark.parametrize("time", [None, "d"])
def test_shuffled_rows_are_tested_in_date_order(time):
    data = simulate_dated_series().sample(fraction=1, shuffle=True, seed=0)
    finding = get_finding(bh.check(bh.ols("y ~ x", data), time=time), "autocorrelation")
    assert finding.size > 0.7
    assert "with the residual before it in order of d" in finding.message


def test_message_agrees_with_unchanged_standard_errors():
    data = simulate_dated_series()
    # A serially independent predictor has nearly the same Newey-West and classical errors.
    x = np.random.default_rng(1).choice([-1.0, 1.0], 400)
    data = data.with_columns(x=x, y=data["y"] - data["x"] + x)
    finding = get_finding(bh.check(bh.ols("y ~ x", data)), "autocorrelation")
    assert not finding.remedies[0].helped
    assert "by under 10%" in finding.message
