"""What every model promises. Each exception is listed here, with its reason."""

import inspect
import json
import pickle
import re
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.core import limits
from betahat.core.catalogue import MODULES
from tests.support import ROOT, column, near, sample

FORMULA = "y ~ x + z + g"
CALLS = dict.fromkeys(MODULES, (FORMULA, {})) | {
    "curve": ("y = a*(x + b) + c*z", {}),
    "glm": ("count ~ x + z + g", {"family": "poisson"}),
    "classify": ("h ~ x + z + g", {}),
    "density": ("x", {"distribution": "normal"}),
    "quantile": (FORMULA, {"tau": 0.31}),
    "ridge": (FORMULA, {"penalty": 0.1}),
    "lasso": (FORMULA, {"penalty": 0.1}),
    "elastic_net": (FORMULA, {"penalty": 0.1}),
    "select": (FORMULA, {"size": 4}),
    "pcr": (FORMULA, {"components": 3}),
    "pls": (FORMULA, {"components": 2}),
    "arima": (FORMULA, {"order": (1, 0, 0), "time": "t"}),
    "pca": ("~ x + z + g", {"components": 2}),
    "kernel_pca": ("~ x + z + g", {}),
    "autoencoder": ("~ x + z + g", {"hidden": (4,), "steps": 20}),
    "last_layer": (FORMULA, {"hidden": (4,), "steps": 20}),
}
NETWORKS = ["autoencoder", "last_layer"]
# Training draws its batches by row index.
ORDER_MATTERS = NETWORKS
WEIGHTS_ARE_NOT_COUNTS = {
    "robust": "they are precisions, which scale the residuals that are then ranked",
    "model_tree": "how far to grow and prune depends on the count of rows",
    "select": "AIC depends on the count of rows",
    "kernel_pca": "scales have the divisor n - 1, and the kernel is not linear in them",
    "autoencoder": "batches are drawn by row",
    "last_layer": "batches are drawn by row",
}
NO_LEVELS = {"curve", "density"}


def table(rows=240):
    return sample(rows).with_columns(
        t=pl.int_range(rows), count=pl.col("y").abs().round(), k=1 + pl.col("firm") % 3
    )


DATA = table()
pytestmark = pytest.mark.filterwarnings("ignore:.*predicted as the commonest")


def parametrize_models(names):
    marks = dict.fromkeys(NETWORKS, pytest.mark.neural)
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=marks.get(name, ())) for name in names]
    )


every = parametrize_models(MODULES)


def having(option):
    return parametrize_models(name for name in MODULES if takes(name, option))


def takes(name, option):
    return option in inspect.signature(getattr(bh, name)).parameters


def fit_of(name, data, **more):
    return getattr(bh, name)(CALLS[name][0], data, **CALLS[name][1] | more)


@cache
def plain(name):
    return fit_of(name, DATA)


def same(found, expected, tolerance=1e-7):
    assert found.terms["term"].to_list() == expected.terms["term"].to_list()
    near(column(found), column(expected), tolerance)


def same_predictions(found, expected):
    assert (
        found.tolist() == expected.tolist()
        if found.dtype == object
        else np.allclose(found, expected, 1e-9, 1e-12, True)
    )


@every
@pytest.mark.parametrize("kind", ["pandas", "arrow", "lazy", "arrays", "csv", "parquet", "dask"])
def test_each_kind_of_input(name, kind, tmp_path):
    inputs = {
        "pandas": DATA.to_pandas,
        "arrow": DATA.to_arrow,
        "lazy": DATA.lazy,
        "arrays": lambda: {own.name: own.to_numpy() for own in DATA},
        "csv": lambda: DATA.write_csv(tmp_path / "d.csv") or tmp_path / "d.csv",
        "parquet": lambda: DATA.write_parquet(tmp_path / "d.parquet") or tmp_path / "d.parquet",
        "dask": lambda: dd.from_pandas(DATA.to_pandas(), npartitions=3),
    }
    same(
        fit := fit_of(name, data := inputs[kind]()),
        plain(name),
        1e-5 if name in ORDER_MATTERS else 1e-7,
    )
    assert len(fit.predict(data)) == len(fit.augment()) == len(DATA)


@every
def test_blocks_and_threads(name, request):
    expected = plain(name)
    request.getfixturevalue("large_path")
    same(fit := fit_of(name, DATA), expected, 1e-5 if name in ORDER_MATTERS else 1e-7)
    with bh.threads(1):
        assert fit_of(name, DATA).terms.equals(fit.terms)


@every
def test_the_order_of_rows_and_columns(name):
    rows = DATA if name in ORDER_MATTERS else DATA.sample(fraction=1, shuffle=True, seed=1)
    same(fit_of(name, rows[DATA.columns[::-1]]), plain(name))


@having("weights")
def test_weights(name):
    weighted = fit_of(name, DATA, weights="k")
    assert not weighted.terms.equals(plain(name).terms)
    if name not in WEIGHTS_ARE_NOT_COUNTS:
        same(weighted, fit_of(name, DATA[np.repeat(np.arange(len(DATA)), DATA["k"])]))
    same(fit_of(name, DATA, weights="k*(t > 9)"), fit_of(name, DATA[10:], weights="k"))
    with pytest.raises(bh.BetahatError, match="negative"):
        fit_of(name, DATA, weights="k - 2")


@every
def test_missing_values(name):
    holed = DATA.with_columns(x=pl.when(pl.col("t") != 5).then("x"))
    fit = fit_of(name, holed, **({"impute": None} if name == "model_tree" else {}))
    assert fit.stats["dropped"] == 1
    assert "missing" in [note.kind for note in fit.notes]
    same(fit, fit_of(name, DATA, where="t != 5"))
    assert fit.augment(holed)["status"][4:7].to_list() == ["ok", "missing", "ok"]
    if name != "density":
        assert fit_of(name, holed, impute="mean").augment(holed)["status"].n_unique() == 1


@parametrize_models(name for name in MODULES if name not in NO_LEVELS)
def test_unseen_levels(name):
    new = DATA[:3].with_columns(g=pl.Series(["a", "new", "b"]))
    assert plain(name).augment(new)["status"].to_list() == ["ok", "unseen level", "ok"]
    # A tree takes it as a gap, as Weka's does, and warns.
    if name != "model_tree":
        with pytest.raises(bh.BetahatError, match="g is 'new'"):
            plain(name).predict(new)


@every
def test_mistakes(name):
    with pytest.raises(bh.BetahatError, match=r"no option 'wher'.*'where'"):
        fit_of(name, DATA, wher="x > 0")
    with pytest.raises(bh.BetahatError, match="no usable rows"):
        fit_of(name, DATA, where="x > 99")
    with pytest.raises(bh.BetahatError, match="no rows"):
        fit_of(name, DATA[:0])
    assert len(plain(name).predict(DATA[:0])) == 0


@every
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_any_option_of_the_wrong_kind_and_any_tiny_data_give_a_fit_or_a_clear_error(name):
    trials = [(DATA[:rows], {}) for rows in (1, 2, 3, 7)]
    trials += [(DATA.with_columns(pl.lit(1.0).alias(own)), {}) for own in ("x", "y")]
    options = list(inspect.signature(getattr(bh, name)).parameters)[2:]
    trials += [
        (DATA[:40], {own: value})
        for own in options
        for value in ("?", -1, 2.5, [None], {1: 2}, None, np.nan)
    ]
    for data, more in trials:
        try:
            str(fit_of(name, data, **more))
        except bh.BetahatError:
            continue
        except Exception as error:
            pytest.fail(f"{len(data)} rows, {more}: {error!r}")


@having("by")
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_groups(name, tmp_path):
    fit, own = fit_of(name, DATA, by="t >= 120"), fit_of(name, DATA[120:])
    same(fit[True], own)
    same_predictions(fit.predict(DATA)[120:], own.predict(DATA[120:]))
    fit.save(tmp_path / "m.json")
    same_predictions(bh.load(tmp_path / "m.json").predict(DATA), fit.predict(DATA))
    assert bh.cross_validate(fit, folds=2).stats["nobs"]
    bh.report(fit, tmp_path / "r.html")


@having("features")
def test_features(name):
    assert "pc1" in fit_of(name, DATA, features=bh.pca("~ x + z", DATA, components=1)).terms["term"]


@pytest.mark.xdist_group("processes")
@pytest.mark.parametrize(
    "names",
    [
        [name for name in MODULES if name not in NETWORKS],
        pytest.param(NETWORKS, marks=pytest.mark.neural),
    ],
)
def test_saved_models_predict_alike_in_a_new_process(names, tmp_path):
    DATA.write_parquet(tmp_path / "d.parquet")
    for name in names:
        plain(name).save(tmp_path / f"{name}.json")
    script = f"""
import json, sys; sys.modules["torch"] = None
import betahat as bh
fits = [bh.load(name + ".json") for name in {names}]
print(json.dumps([[str(fit), fit.predict("d.parquet").tolist()] for fit in fits]))
"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert found == [[str(plain(name)), plain(name).predict(DATA).tolist()] for name in names]


@every
def test_pickling_printing_plotting_reporting_and_validating(name, tmp_path):
    fit, copy = plain(name), pickle.loads(pickle.dumps(plain(name)))
    same_predictions(copy.predict(DATA), fit.predict(DATA))
    assert str(copy) == str(fit)
    assert len(str(fit).splitlines()) < 60
    assert max(map(len, str(fit).splitlines())) <= 100
    assert fit.title in fit._repr_html_()
    assert fit.terms["term"][0] in bh.table([fit])
    assert bh.plot(fit).axes
    for own in (fit, copy):
        bh.report(own, tmp_path / "r.html")
        assert "<img" in (tmp_path / "r.html").read_text()
    held = bh.cross_validate(fit, folds=3, keep="t")
    assert held.predictions["row"].equals(held.predictions["t"].alias("row"))
    assert bh.cross_validate(copy, folds=3, data=DATA).stats == held.stats
    assert np.isfinite(bh.evaluate(fit, table(50)).stats["expected_risk"])


@every
def test_the_command_agrees(name, command):
    DATA.write_csv("d.csv")
    spelt = {
        k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in CALLS[name][1].items()
    }
    flags = [part for option, value in spelt.items() for part in (f"--{option}", value)]
    printed = json.loads(
        command(name, CALLS[name][0], "d.csv", *flags, "--json", "--save", "m.json").out
    )
    near([row["estimate"] for row in printed["terms"]], column(plain(name)), 1e-5)
    assert (
        len(command("predict", "m.json", "d.csv", "--keep", "t").out.splitlines()) == len(DATA) + 1
    )


@every
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_the_table_in_the_manual(name, monkeypatch, tmp_path):
    row = re.search(rf"^\| `{name}` \|.*", (ROOT / "docs" / "models.md").read_text(), re.MULTILINE)[
        0
    ]
    weights, by, streams, dask = (cell.strip().startswith("yes") for cell in row.split("|")[-5:-1])
    assert (weights, by, dask) == (takes(name, "weights"), takes(name, "by"), True)
    table(40_000).write_parquet(tmp_path / "d.parquet")
    monkeypatch.setattr(limits, "_NOT_WORTH_ASKING", 0)
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: SimpleNamespace(available=500_000))
    more = {"landmarks": 20} if name == "kernel_pca" else {}
    if streams:
        assert fit_of(name, tmp_path / "d.parquet", **more).stats["nobs"] == 40_000
    else:
        with pytest.raises(bh.BetahatError, match="holds its"):
            fit_of(name, tmp_path / "d.parquet")


@having("rule")
def test_tuning_inside_a_group_or_a_fold_with_a_learnt_design(name):
    def fit(data, **more):
        options = {"criterion": "cv"} if name == "select" else {}
        return getattr(bh, name)("y ~ bs(x, df=4) + z", data, folds="k", **options, **more)

    same(fit(DATA, by="t >= 120")[True], fit(DATA[120:]))
    assert bh.cross_validate(fit(DATA), folds=2).stats["nobs"] == len(DATA)


def test_there_is_nothing_to_impute():
    same(bh.ols("y ~ 1", DATA, impute="mean"), bh.ols("y ~ 1", DATA))
