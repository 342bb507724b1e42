"""Least squares in memory, and the command."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import betahat as bh
from benchmarks.harness import Race, workload
from benchmarks.outside import Python
from benchmarks.problems import PYFIXEST_OPTIONS, dense, estimates, frame, with_intercept


def dense_race(rows, columns, convert=np.asarray, tolerance=1e-6):
    from sklearn.linear_model import LinearRegression

    x, y = dense(rows, columns)
    x = convert(x)
    y = y.astype(x.dtype) if x.dtype.kind == "f" else y
    peers = {
        "scikit-learn": lambda: with_intercept(LinearRegression().fit(x, y)),
        "scikit-learn-intelex": Python(
            "model = LinearRegression().fit(x, y); "
            "answer = np.append(model.intercept_, model.coef_)",
            "from sklearnex.linear_model import LinearRegression",
            x=x,
            y=y,
        ),
    }
    return Race(lambda: estimates(bh.ols("y ~ X", {"X": x, "y": y})), peers, tolerance, repeats=11)


workload("dense", 2)(partial(dense_race, 1_000_000, 50))
workload("dense-fortran", None)(partial(dense_race, 1_000_000, 50, np.asfortranarray))
workload("dense-float32", None)(partial(dense_race, 1_000_000, 50, np.float32, 1e-3))
workload("dense-wide", None)(partial(dense_race, 50_000, 400))
workload("dense-medium", None)(partial(dense_race, 20_000, 20))


def frame_race(rows, columns, pandas):
    import polars_ds

    data, names = frame(rows, columns)
    given = data.to_pandas() if pandas else data

    def peer():
        own = pl.from_pandas(given) if pandas else given
        found = own.select(polars_ds.lin_reg(*names, target="y", add_bias=True)).item().to_numpy()
        return np.roll(found, 1)

    return Race(lambda: estimates(bh.ols("y ~ .", given)), {"polars-ds": peer})


for library in ("polars", "pandas"):
    workload(f"{library}-10", 2)(partial(frame_race, 5_000_000, 10, library == "pandas"))
    workload(f"{library}-30", 2)(partial(frame_race, 2_000_000, 30, library == "pandas"))


@workload("ill-conditioned", 2)
def ill_conditioned():
    x, y = dense(500_000, 36)
    year = np.random.default_rng(1).integers(1990, 2025, len(y)).astype(float)
    y = y + 0.01 * (year - 2007) ** 2 + 0.001 * (year - 2007) ** 3
    design = np.column_stack([x, *(year**k for k in (3, 2, 1, 0))])
    # Centred powers are well conditioned, and share the slopes and the cubic coefficient.
    centred = np.column_stack([x, *((year - 2007) ** k for k in (3, 2, 1, 0))])
    scale = np.append(np.ones(36), 1e3)
    names = [f"X[{i}]" for i in range(36)] + ["I(year ** 3)"]
    formula, data = "y ~ X + year + I(year^2) + I(year^3)", {"X": x, "year": year, "y": y}
    return Race(
        lambda: estimates(bh.ols(formula, data), names) * scale,
        {"numpy.linalg.lstsq": lambda: np.linalg.lstsq(design, y)[0][:37] * scale},
        1e-10,
        np.linalg.lstsq(centred, y)[0][:37] * scale,
    )


@workload("factors", 5)
def factors():
    data, names = frame(2_000_000, 8, (50, 500))
    data = data.to_pandas().astype({"g0": "category", "g1": "category"})
    slopes = " + ".join(names)
    peers = {
        "glum": Python(
            "answer = GeneralizedLinearRegressor(family='normal', alpha=0, drop_first=True)"
            ".fit(data.drop(columns='y'), data['y']).coef_[:8]",
            "from glum import GeneralizedLinearRegressor",
            data=data,
        ),
        "pyfixest": Python(
            f"answer = feols('y ~ {slopes} | g0 + g1', data, {PYFIXEST_OPTIONS}).coef()",
            "from pyfixest import feols",
            data=data,
        ),
    }
    return Race(lambda: estimates(bh.ols(f"y ~ {slopes} + g0 + g1", data), names), peers, repeats=5)


@workload("small", 4)
def small():
    import statsmodels.formula.api as smf

    data = (
        frame(200, 3, (4,))[0].with_columns(g0="level " + pl.col("g0").cast(pl.String)).to_pandas()
    )
    formula = "y ~ g0 + x0 + x1 + x2"

    def peer():
        fit = smf.ols(formula, data).fit()
        return (fit.params, fit.bse, fit.tvalues, fit.pvalues, fit.conf_int())[0]

    return Race(lambda: estimates(bh.ols(formula, data)), {"statsmodels": peer})


@workload("command", 2)
def command():
    cars, formula = (
        Path(__file__).parents[1] / "examples" / "cars.csv",
        "price ~ engine_size + horsepower + width",
    )
    script = (
        f"import pandas, statsmodels.formula.api as smf; print(smf.ols({formula!r}, "
        f"pandas.read_csv({str(cars)!r})).fit().summary())"
    )

    def slope(*arguments):
        printed = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
        return next(
            float(line.split()[1]) for line in printed.splitlines() if line.startswith("width")
        )

    ours = partial(slope, Path(sys.executable).with_name("betahat"), "ols", formula, cars)
    return Race(ours, {"a statsmodels script": partial(slope, sys.executable, "-c", script)}, 1e-4)
