"""Robust and quantile regression, `check`, and model trees."""

import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import betahat as bh
from benchmarks.environments import PeerUnavailableError
from benchmarks.harness import Race, timed, workload
from benchmarks.outside import R
from benchmarks.problems import dense, estimates
from benchmarks.tree_accuracy import WEKA, write_arff


def contaminated(rows, columns):
    x, y = dense(rows, columns)
    return x, y + 10 * (np.random.default_rng(1).random(rows) < 0.05)


@workload("huber", 5)
def huber():
    import statsmodels.api as sm

    x, y = contaminated(200_000, 20)
    peers = {
        "rlm": R("answer <- summary(MASS::rlm(cbind(1, x), y))$coefficients[, 1]", x=x, y=y),
        "statsmodels": lambda: sm.RLM(y, sm.add_constant(x)).fit(conv="coefs", tol=1e-6).params,
    }
    return Race(
        lambda: estimates(bh.robust("y ~ X", {"X": x, "y": y}, method="huber")),
        peers,
        1e-4,
        repeats=3,
    )


@workload("mm", 3)
def mm():
    x, y = contaminated(50_000, 10)
    peers = {"lmrob": R("answer <- coef(lmrob(y ~ x))", "library(robustbase)", x=x, y=y)}
    return Race(lambda: estimates(bh.robust("y ~ X", {"X": x, "y": y})), peers, 1e-5, repeats=3)


@workload("quantile", 2)
def quantile():
    x, y = contaminated(200_000, 20)
    peers = {
        f"quantreg {method}": R(
            f"answer <- rq.fit(cbind(1, x), y, method='{method}')$coef",
            "library(quantreg)",
            x=x,
            y=y,
        )
        for method in ("fn", "pfn", "pfnb")
    }
    return Race(lambda: estimates(bh.quantile("y ~ X", {"X": x, "y": y})), peers, repeats=3)


def check_race(faulty):
    import statsmodels.api as sm

    x, y = dense(1_000_000, 20)
    y = y + faulty * np.sin(2 * x[:, 0])
    fit = bh.ols("y ~ .", {f"x{j}": x[:, j].copy() for j in range(20)} | {"y": y})
    return Race(
        lambda: (bh.check(fit), estimates(fit))[1],
        {"one statsmodels fit": lambda: sm.OLS(y, sm.add_constant(x)).fit().params},
        repeats=5,
    )


workload("check", 1)(partial(check_race, False))
workload("check-curved", 1)(partial(check_race, True))


def friedman(rows):
    from sklearn.datasets import make_friedman1

    return make_friedman1(rows, 10, noise=1, random_state=0)


def tree_race(method):
    from sklearn.tree import DecisionTreeRegressor

    x, y = friedman(80_000)
    peers = {"scikit-learn": lambda: DecisionTreeRegressor().fit(x, y) and None}
    return Race(lambda: bh.model_tree("y ~ X", {"X": x, "y": y}, method=method), peers, repeats=3)


workload("tree", 1)(partial(tree_race, "shrunk"))
workload("tree-m5p", 1)(partial(tree_race, "m5p"))


@workload("tree-growth", None)
def tree_growth():
    small, large = ({"X": x, "y": y} for x, y in map(friedman, (80_000, 800_000)))
    found = []
    for method in ("shrunk", "m5p"):
        first, second = (
            min(timed(partial(bh.model_tree, "y ~ X", data, method=method)) for _ in range(3))
            for data in (small, large)
        )
        found.append(f"{method}: ten times the rows take {second / first:.1f}x")
    return "; ".join(found)


@workload("weka", None)
def weka():
    if not (shutil.which(WEKA[0]) and Path(WEKA[WEKA.index("-cp") + 1]).exists()):
        raise PeerUnavailableError("Java or Weka is not installed")
    x, y = friedman(80_000)
    ours = [
        min(
            timed(partial(bh.model_tree, "y ~ X", {"X": x, "y": y}, method=method))
            for _ in range(3)
        )
        for method in ("shrunk", "m5p")
    ]
    with tempfile.TemporaryDirectory() as folder:
        data, path = pl.DataFrame(x).with_columns(y=y), Path(folder) / "d.arff"
        write_arff(path, data, data)
        start = time.perf_counter()
        subprocess.check_output([*WEKA, "-t", path, "-no-cv", "-o", "-v"])
        seconds = time.perf_counter() - start
    return (
        f"M5P takes {seconds:.0f} s: {seconds / ours[0]:.0f}x our default, "
        f"{seconds / ours[1]:.0f}x our m5p"
    )
