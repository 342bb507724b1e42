"""Held-out error of model trees beside Weka's M5P, on the same ten folds.

    python -m benchmarks.tree_accuracy [development]

The constants of the default method were chosen on `DEVELOPMENT` and the five cases that come with
Weka. `KEPT_ASIDE` was fixed before any was tried. All are public data from R's packages.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import betahat as bh

WEKA = ["java", "-Xss64m", "-cp", "/usr/share/java/weka.jar", "weka.classifiers.trees.M5P"]
# The package, the data, and the formula.
KEPT_ASIDE = [
    ("mlbench", "Ozone", "V4 ~ . - V2"),
    ("mlbench", "Servo", "Class ~ ."),
    ("datasets", "airquality", "Ozone ~ ."),
    ("datasets", "quakes", "depth ~ ."),
    ("datasets", "ChickWeight", "weight ~ Time + Diet"),
    ("carData", "Prestige", "prestige ~ . - census"),
    ("carData", "Salaries", "salary ~ ."),
    ("carData", "SLID", "wages ~ ."),
    ("MASS", "mcycle", "accel ~ times"),
    ("MASS", "fgl", "RI ~ ."),
]
DEVELOPMENT = [
    ("datasets", "CO2", "uptake ~ . - Plant"),
    ("datasets", "mtcars", "mpg ~ ."),
    ("datasets", "swiss", "Fertility ~ ."),
    ("datasets", "iris", "Petal.Width ~ ."),
    ("datasets", "attenu", "accel ~ mag + dist"),
    ("datasets", "Theoph", "conc ~ . - Subject"),
    ("datasets", "faithful", "eruptions ~ ."),
    ("MASS", "Cars93", "Price ~ . - Model - Make - Min.Price - Max.Price"),
    ("MASS", "UScrime", "y ~ ."),
    ("MASS", "GAGurine", "GAG ~ ."),
    ("MASS", "topo", "z ~ ."),
    ("MASS", "crabs", "BD ~ . - index"),
    ("MASS", "birthwt", "bwt ~ . - low"),
    ("carData", "UN", "infantMortality ~ ."),
    ("carData", "Mroz", "lwg ~ ."),
    ("carData", "Wong", "piq ~ . - id"),
    ("carData", "Soils", "pH ~ . - Group - Gp"),
    ("carData", "Ornstein", "interlocks ~ ."),
    ("carData", "Chile", "statusquo ~ ."),
    ("robustbase", "NOxEmissions", "LNOx ~ . - julday"),
    ("robustbase", "milk", "X5 ~ ."),
    ("mlbench", "Vehicle", "Comp ~ ."),
    ("mlbench", "Vowel", "V2 ~ ."),
]


def from_r(package, name, formula, folder):
    """The predictors, then the response as y. Factors become words."""
    script = f"""data({name}, package='{package}'); d <- as.data.frame({name})
    f <- terms({formula}, data=d)
    y <- as.numeric(d[[all.vars(f)[1]]]); d <- d[attr(f, 'term.labels')]
    words <- function(x) ifelse(is.na(x), NA, paste0('v', as.integer(factor(x))))
    d[] <- lapply(d, function(x) if (is.numeric(x)) x else words(x))
    names(d) <- paste0('x', seq_along(d)); d$y <- y
    write.csv(d[!is.na(y), ], '{folder}/d.csv', row.names=FALSE, na='')"""
    subprocess.run(["Rscript", "-e", script], check=True)
    data = pl.read_csv(Path(folder) / "d.csv", infer_schema_length=None)
    return data.with_columns(fold=np.random.default_rng(0).permutation(data.height) % 10)


def write_arff(path, rows, like):
    kinds = {
        c.name: "numeric"
        if c.dtype.is_numeric()
        else "{" + ",".join(sorted(c.drop_nulls().unique())) + "}"
        for c in like
    }
    header = "".join(f"@attribute {name} {kind}\n" for name, kind in kinds.items())
    path.write_text(
        f"@relation r\n{header}@data\n" + rows.write_csv(include_header=False, null_value="?")
    )


def weka_error(data, folder):
    train, test, squares = Path(folder) / "train.arff", Path(folder) / "test.arff", 0.0
    plain = data.drop("fold")
    for fold in range(10):
        held = data["fold"] == fold
        write_arff(train, plain.filter(~held), plain)
        write_arff(test, plain.filter(held), plain)
        printed = subprocess.check_output([*WEKA, "-t", train, "-T", test, "-o", "-v"], text=True)
        line = next(line for line in printed.splitlines() if line.startswith("Root mean squared"))
        squares += held.sum() * float(line.split()[-1]) ** 2
    return np.sqrt(squares / data.height)


def weka_cases():
    if folder := os.environ.get("BETAHAT_REFERENCE"):
        for case in json.loads((Path(folder) / "cases/weka.json").read_text())["cases"]:
            if case["kind"] == "regression":
                error = case["expected"]["m5p"]["cv"]["rmse"]
                yield (
                    case["id"].removesuffix("_regression"),
                    case["formula"],
                    bh.read(Path(folder) / case["data"]),
                    error,
                )


def r_cases(listed):
    for package, name, formula in listed:
        with tempfile.TemporaryDirectory() as folder:
            data = from_r(package, name, formula, folder)
            yield name, "y ~ . - fold", data, weka_error(data, folder)


def main(listed):
    warnings.simplefilter("ignore")
    print("| Data | Rows | Weka's M5P | Linear | `m5p` | Default |\n|---|--:|--:|--:|--:|--:|")
    ratios = []
    for name, formula, data, weka in (*weka_cases(), *r_cases(listed)):
        fits = (
            bh.ols(formula, data, impute="mean"),
            bh.model_tree(formula, data, method="m5p"),
            bh.model_tree(formula, data),
        )
        ratios.append([bh.cross_validate(fit, folds="fold").stats["rmse"] / weka for fit in fits])
        print(f"| {name} | {data.height:,} | {weka:.4g} |", *(f"{r:.3f} |" for r in ratios[-1]))
    print("| Geometric mean | | |", *(f"{r:.3f} |" for r in np.exp(np.log(ratios).mean(axis=0))))


if __name__ == "__main__":
    main(DEVELOPMENT if sys.argv[1:] == ["development"] else KEPT_ASIDE)
