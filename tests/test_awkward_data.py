"""Inputs that linear-model libraries are known to get wrong. The figures are R's or exact."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import betahat as bh
from tests.support import close, column

X, Z = pl.col("x"), pl.col("z")
FIT_Z = [1.231187242, 2.012847017, -0.05821027761]


def says(pattern):
    return pytest.warns(bh.BetahatWarning, match=pattern)


def refuses(pattern):
    return pytest.raises(bh.BetahatError, match=pattern)


def test_dependent_columns(base):
    with says("s is collinear with x, z"):
        fit = bh.ols("y ~ x + z + s", base.with_columns(s=X + Z))
    close(column(fit), [*FIT_Z, None])
    close(fit.predict({"x": [9], "z": [2], "s": [11]}), [19.23038984])
    with says("not estimable"):
        assert fit.augment({"x": [9], "z": [2], "s": [0]})["status", "prediction"].row(0) == (
            "not estimable",
            None,
        )


@pytest.mark.parametrize("unit", [1e4, 1e9])
def test_units(base, unit):
    fit = bh.ols("y ~ a + b", base.with_columns(a=X / unit, b=Z * unit))
    close(column(fit), np.multiply(FIT_Z, [1, unit, 1 / unit]))


@pytest.mark.parametrize("storage", ["int64", "float32"])
def test_a_year_and_its_square(storage):
    i = np.arange(40)
    fit = bh.ols(
        "y ~ a + I(a**2)",
        {"a": (2000 + i % 10).astype(storage), "y": (i % 7 + i % 10).astype(storage)},
    )
    close([*column(fit), fit.stats["df_resid"]], [-135154.6856, 133.8664773, -0.03314393939, 37])


def test_timestamps_and_dates(base):
    dates = [datetime.datetime(2024, 3, 1 + x) for x in base["x"]]
    for t in (base["x"] + 1_700_000_000, pl.Series(dates), pl.Series(dates).dt.date(), dates):
        fit = bh.ols("y ~ t", {"t": t, "y": base["y"]})
        close([*fit.terms.row(1)[1:3], fit.stats["df_resid"]], [1.989285714, 0.03585290559, 6])
    assert "per day" in str(fit)
    close(fit.predict({"t": ["2024-03-10"]}), [18.96428571])
    with refuses("was a date"):
        fit.predict({"t": [9]})


def test_integers_never_wrap(base):
    data = base.with_columns(a=(X * 10_000).cast(pl.Int32), b=X * 1_000_000)
    close(column(bh.ols("y ~ I(a**2)", data)), [4.642142857, 2.106022409e-9])
    close(column(bh.ols("y ~ I(b**3)", data)), [6.016839021, 2.466457395e-20])


def test_powers(base):
    close(column(bh.ols("y ~ x + I(x^2)", base)), [1.051785714, 1.994642857, -0.0005952380952])
    with says(r"adds no term.*I\(x\*\*2\)"):
        bh.ols("y ~ x + x**2", base)


def test_awkward_names(base):
    data = base.rename({"y": "net cost", "x": "C", "z": "a-b"})
    fit = bh.ols("`net cost` ~ C + `a-b`", data)
    close([fit.coef[name] for name in ("Intercept", "C", "a-b")], FIT_Z)
    assert list(bh.ols("`net cost` ~ C + C(g)", data).coef) == [
        "Intercept",
        "C",
        "C(g)[T.b]",
        "C(g)[T.c]",
    ]


def test_a_formula_is_not_code(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with refuses("Not allowed.*'open'"):
        bh.ols("y ~ I(x + len(open('m','w').name))", base)
    assert not list(tmp_path.iterdir())


def test_term_order_and_r_squared(base):
    close(
        bh.anova(bh.ols("y ~ x + g", base), type=1)["sum_sq"],
        [166.2048214, 0.3067063492, 0.01722222222],
    )
    fit = bh.ols("v ~ x - 1", base.with_columns(v=Z + 100))
    close([fit.stats["r2"], bh.ols("y ~ 0 + g", base).stats["r2"]], [0.8004957525, 0.1684819188])
    assert "uncentred" in str(fit)


def test_missing_values(base, either_path):
    data = base.to_pandas().set_index(pd.Index([0, 1, 2, 3] * 2))
    third = np.arange(8) == 2
    fit = bh.ols("y ~ x", data.assign(y=data["y"].mask(third)), cluster="g")
    close(
        [column(fit), column(fit, "std_error")],
        [[1.001086957, 1.99673913], [0.1546791409, 0.02944705914]],
    )
    assert (fit.stats["nobs"], fit.stats["dropped"]) == (7, 1)
    assert (np.isnan(fit.residuals) == third).all()
    data = data.assign(x=data["x"].mask(third))
    fit = bh.ols("y ~ center(x)", data)
    close([fit.coef["center(x)"], fit.stats["df_resid"]], [1.99673913, 5])
    assert (np.isnan(fit.predict(data)) == third).all()
    assert fit.augment(data).index.equals(data.index)


def test_zero_weights(base):
    data = base.with_columns(w=pl.Series([1, 2, 0, 1, 0, 2, 0, 1]))
    fit = bh.ols("y ~ x", data, weights="w")
    close(
        [column(fit), column(fit, "std_error")],
        [[0.9947552448, 1.966783217], [0.116285422, 0.02424718664]],
    )
    close([fit.stats["df_resid"], fit.stats["loglik"]], [3, 4.197587835])
    with refuses("negative.*row 2"):
        bh.ols("y ~ x", data, weights="w - 0.5")
    with says("weight of 1"):
        fit.augment({"x": [1]}, interval="prediction")


def test_leverage_one(base):
    with says(r"leverage 1 \(7"):
        fit = bh.ols("y ~ x + u", base.with_columns(u=X // 8), se="HC3")
    close(column(fit, "std_error"), [0.1715815423, 0.05309719886, None])


def test_misspelt_options_and_columns(base):
    with refuses("no option 'covtype'"):
        bh.ols("y ~ x", base, covtype="HC3")
    with refuses("Did you mean 'HC3'"):
        bh.ols("y ~ x", base, se="hc3")
    with refuses("no column 'hieght'. Did you mean 'height'"):
        bh.ols("y ~ . - hieght", base.rename({"x": "height"}))


def test_unseen_level(base):
    fit = bh.ols("y ~ x + g", base.with_columns(pl.col("g").cast(pl.Enum(list("abcq")))))
    new = {"x": [4, 4], "g": ["b", "q"]}
    with refuses("g is 'q' in row 1"):
        fit.predict(new)
    close(fit.predict(new, unseen="missing"), [8.8, None])
    assert fit.augment(new)["status"].to_list() == ["ok", "unseen level"]


def test_transforms_keep_their_state(base):
    new = {"x": [9, 10]}
    close(bh.ols("y ~ center(x)", base).predict(new), [18.96428571, 20.95357143])
    with refuses("center"):
        bh.ols("y ~ I(x - np.mean(x))", base)
    for term, expected in (
        ("poly(x, 2)", [18.95535714, 20.93869048]),
        ("bs(x, df=4)", [18.8639558, 20.73611542]),
    ):
        with says("extrapolating"):
            close(bh.ols(f"y ~ {term}", base).predict(new), expected)


def test_columns_go_by_name(base):
    close(bh.ols("y ~ x + z", base).predict(pd.DataFrame({"z": [2], "x": [9]})), [19.23038984])


def test_saved_models_hold_no_rows(tmp_path):
    paths = [tmp_path / "100.json", tmp_path / "10000.json"]
    for path in paths:
        i = np.arange(int(path.stem))
        data = {"x": i % 17, "y": i % 5 + 0.1 * i, "note": [f"row{k}" for k in i]}
        bh.ols("y ~ np.log(x + 1)", data, cluster="note").save(path)
        assert "row77" not in path.read_text()
    assert abs(paths[0].stat().st_size - paths[1].stat().st_size) < 100
    script = (
        "import sys, betahat as bh; print(*(bh.load(p).predict({'x': [1]})[0] for p in "
        "sys.argv[1:]))"
    )
    close(
        subprocess.check_output([sys.executable, "-c", script, *paths]).split(),
        [6.236949617, 501.6957504],
    )


def test_many_levels():
    i = np.arange(200_000)
    g, x = i % 20_000, 7 * i % 13
    fit = bh.ols("y ~ x + C(g)", {"g": g, "x": x, "y": 2 * x + g % 11 + (i % 7 - 3) / 10})
    close([*fit.terms.row(1)[1:3], fit.stats["df_resid"]], [1.999997722, 0.0001248387908, 179_999])
    assert len(str(fit).splitlines()) < 20


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [], "y": []}, "no rows"),
        ({"x": [1, None], "y": [None, 2]}, "no usable rows.*2 rows"),
        ({"x": [1, np.inf, 3], "y": [1, 2, 4]}, "'x' is infinite in row 1"),
        ({"x": [1], "y": [1]}, "more terms"),
        ({"x": [1, 2], "y": [1]}, "differ in length"),
        ({"x": [1, "two", 3], "y": [1, 2, 4]}, "mixes.*'two'"),
        ({"x": [1, 2, 3], "y": list("abc")}, "response 'y' is text"),
        ({"x": [f"{i}.5" for i in range(40)] + ["oops"], "y": range(41)}, "numbers as text.*oops"),
        (pd.DataFrame([[1, 2, 3]], columns=["x", "x", "y"]), "2 columns are called 'x'"),
        (np.ones((3, 2)), "mapping"),
    ],
)
def test_bad_data_gets_a_clear_error(either_path, data, message):
    with refuses(message):
        bh.ols("y ~ x", data)


def test_undefined_values_name_their_row(base):
    with refuses(r"log\(z - 1\) is undefined or infinite in row 2.*z = 1"):
        bh.ols("y ~ log(z - 1)", base)
    assert bh.ols("y ~ log(z - 1)", base, where="z > 1").stats["nobs"] == 6


def test_degenerate_fits(base):
    with says("constant"):
        fit = bh.ols("y ~ x", base.with_columns(y=0.1))
    assert (fit.coef["Intercept"], fit.stats["r2"], fit.stats["rss"]) == (0.1, None, 0)
    with says("as many terms as rows"):
        fit = bh.ols("y ~ x", base.head(2))
    close([column(fit), column(fit, "std_error")], [[1.3, 1.8], [None, None]])
    close(bh.ols("y ~ 1", base).predict({"x": [0, 1]}), [base["y"].mean()] * 2)
    close(
        bh.ols("y ~ 0 + offset(2*x)", base).stats["rss"], ((base["y"] - 2 * base["x"]) ** 2).sum()
    )
