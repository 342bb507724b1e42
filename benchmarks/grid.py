"""Every model, size, operation and interface, each beside its fastest peer.

    python -m benchmarks.grid [MODEL ...] > grid.csv

A peer need not give standard errors. Through a frame or a file it is charged the quickest way to
arrays, and it saves with joblib. One that would take over `TIMEOUT_SECONDS`, going by its time at
the size before, is left out; a workload with no peer left is not counted.
"""

import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm
from scipy import optimize, stats
from sklearn import (
    cross_decomposition,
    decomposition,
    kernel_approximation,
    linear_model,
    neural_network,
    tree,
)
from sklearn.pipeline import make_pipeline

import betahat as bh
from benchmarks.environments import PeerUnavailableError
from benchmarks.outside import Python, R
from benchmarks.problems import dense
from betahat import sklearn as fronts

ROWS, WIDTHS, TIMEOUT_SECONDS = (100, 10_000, 1_000_000), (5, 40), 8
PCA, LINE = partial(decomposition.PCA, 3), linear_model.LinearRegression
NETWORK = partial(neural_network.MLPRegressor, batch_size=256, n_iter_no_change=10**6)
# Our options, our estimator, the peers' estimators, and R's call.
MODELS = {
    "ols": ({}, "LinearRegression", [LINE], "summary(lm(y ~ x))"),
    "glm": (
        {"family": "poisson"},
        "GLM",
        [
            partial(linear_model.PoissonRegressor, alpha=0, solver=s, tol=1e-8)
            for s in ("lbfgs", "newton-cholesky")
        ],
        "glm(y ~ x, poisson)",
    ),
    "classify": (
        {},
        "Classifier",
        [partial(linear_model.LogisticRegression, C=1e12, tol=1e-8)],
        "glm(y ~ x, binomial)",
    ),
    "erm": ({"loss": "huber"}, None, [linear_model.HuberRegressor], None),
    "ridge": (
        {},
        "Ridge",
        [partial(linear_model.RidgeCV, np.geomspace(1e-3, 1e5, 100))],
        "glmnet::cv.glmnet(x, y, alpha=0)",
    ),
    "lasso": ({}, "Lasso", [partial(linear_model.LassoCV, cv=10)], "glmnet::cv.glmnet(x, y)"),
    "elastic_net": (
        {},
        "ElasticNet",
        [partial(linear_model.ElasticNetCV, cv=10)],
        "glmnet::cv.glmnet(x, y, alpha=0.5)",
    ),
    "select": (
        {"method": "backward"},
        "SubsetRegression",
        [],
        "leaps::regsubsets(x, y, nvmax=ncol(x), method='backward')",
    ),
    "pcr": ({"components": 3}, "PCR", [lambda: make_pipeline(PCA(), LINE())], "pls::pcr(y ~ x, 3)"),
    "pls": (
        {"components": 3},
        "PLS",
        [partial(cross_decomposition.PLSRegression, 3)],
        "pls::plsr(y ~ x, 3)",
    ),
    "pca": (
        {"components": 3},
        "PCA",
        [PCA],
        "prcomp(x, rank.=3)",
    ),
    "kernel_pca": (
        {"components": 3},
        "KernelPCA",
        [lambda: make_pipeline(kernel_approximation.Nystroem(n_components=1000), PCA())],
        None,
    ),
    "robust": ({}, "RobustRegression", [], "robustbase::lmrob(y ~ x)"),
    "quantile": (
        {},
        "QuantileRegression",
        [],
        "quantreg::rq.fit(cbind(1, x), y, method=if (nrow(x) > 1000) 'pfn' else 'br')",
    ),
    "model_tree": ({}, "ModelTree", [tree.DecisionTreeRegressor], None),
    "last_layer": ({}, "LastLayer", [partial(NETWORK, hidden_layer_sizes=(64, 16))], None),
    "autoencoder": (
        {},
        "Autoencoder",
        [partial(NETWORK, hidden_layer_sizes=(32, 32, 2, 32, 32))],
        None,
    ),
    "arima": ({"order": (1, 0, 1)}, None, [], "arima(y, c(1, 0, 1))"),
    "curve": ({"start": {"a": 1, "k": 0.1}}, None, [], None),
    "density": ({"distribution": "gamma"}, None, [], None),
}
INTEL_ESTIMATORS = {
    "ols": "linear_model.LinearRegression()",
    "classify": "linear_model.LogisticRegression(C=1e12, tol=1e-8)",
    "pca": "decomposition.PCA(3)",
}
ONE_COLUMN = {"arima": "y ~ 1", "curve": "y = a*exp(k*x0)", "density": "y"}
UNSUPERVISED = ("pca", "kernel_pca", "autoencoder")


def timed(call):
    """The median of three calls or more after a first, but one call alone if it is slow."""
    if isinstance(call, Python):
        call()  # The first call also pays for the imports that a local peer has already made.
    times, start = [], time.perf_counter()
    while not times or (times[-1] < 0.4 and (len(times) < 4 or time.perf_counter() - start < 0.03)):
        begun = time.perf_counter()
        call()
        times.append(getattr(call, "seconds", None) or time.perf_counter() - begun)
        if isinstance(call, R):
            break
    return statistics.median(times[1:] or times)


def problem(model, rows, width):
    (x, y), random = dense(rows, width), np.random.default_rng(1)
    z = (y - y.mean()) / y.std()
    responses = {
        "glm": lambda: random.poisson(np.exp(z / 2)) * 1.0,
        "classify": lambda: (random.logistic(size=rows) < z / 2) * 1.0,
        "arima": lambda: bh.Arma([0.7], [0.3]).simulate(rows),
        "curve": lambda: 2 * np.exp(x[:, 0] / 2) + random.normal(size=rows) / 10,
        "density": lambda: random.gamma(3, size=rows),
        "model_tree": lambda: y + 3 * np.abs(x[:, 0]),
    }
    return x, responses.get(model, lambda: y)()


def peers_of(model, x, y):
    """Each fits, and returns something that may predict."""

    def estimator(kind):
        own = kind()
        if isinstance(own, neural_network.MLPRegressor):
            own.set_params(max_iter=max(2000 // -(-len(x) // 256), 1))
        return own.fit(x, x if model == "autoencoder" else y)

    found = {
        f"{type(kind()).__module__.partition('.')[0]} {i}": partial(estimator, kind)
        for i, kind in enumerate(MODELS[model][2])
    }
    if model in INTEL_ESTIMATORS:
        found["sklearnex"] = Python(
            f"estimator = {INTEL_ESTIMATORS[model]}.fit(x, y)",
            "import joblib, pandas as pd; from sklearnex import decomposition, linear_model",
            x=x,
            y=y,
        )
    if model == "ols":
        found["statsmodels"] = lambda: sm.OLS(y, sm.add_constant(x)).fit() and None
    if model == "curve":
        found["scipy"] = lambda: (
            optimize.curve_fit(lambda t, a, k: a * np.exp(k * t), x[:, 0], y, [1, 0.1]) and None
        )
    if model == "density":
        found["scipy"] = lambda: stats.gamma.fit(y, floc=0) and None
    return found


def build_operations(peer, method, x, path):
    """Return the calls that use a peer's fitted estimator, by name; none if it has no estimator."""
    statements = {
        "predict": f"estimator.{method}(x)",
        "augment": f"pd.DataFrame(estimator.{method}(x))",
        "save": f"joblib.dump(estimator, {str(path)!r})",
        "load": f"joblib.load({str(path)!r})",
    }
    if isinstance(peer, Python):
        return {name: peer.derive_call(code) for name, code in statements.items()}
    if (estimator := peer()) is None:
        return {}
    namespace = {"estimator": estimator, "x": x, "pd": pd, "joblib": joblib}
    return {
        name: partial(exec, compile(code, "<peer>", "exec"), namespace)
        for name, code in statements.items()
    }


def workloads(model, rows, width, directory, known):
    options, front, _, in_r = MODELS[model]
    x, y = problem(model, rows, width)
    limit = TIMEOUT_SECONDS / 100
    peers = {
        name: call
        for name, call in peers_of(model, x, y).items()
        if known.get(name, 0) < limit or "layer" in model or "auto" in model
    }
    if in_r and known.get("R", 0) < limit and not (peers and rows > 10_000):
        peers["R"] = R(f"{in_r}; answer <- 0", x=x, y=y)
    times = {}
    for name, call in peers.items():
        try:
            times[name] = timed(call)
        except PeerUnavailableError as error:
            print(f"{model}: {name} is unavailable: {error}", file=sys.stderr)
            known[name] = np.inf
    known |= {name: seconds * (rows > 100) for name, seconds in times.items()}
    best = min(times.values(), default=np.nan)
    columns = {f"x{j}": x[:, j].copy() for j in range(width)} | (
        {} if model in UNSUPERVISED else {"y": y}
    )
    formula = ONE_COLUMN.get(model, "~ ." if model in UNSUPERVISED else "y ~ .")
    arrays = (
        columns
        if model in (*ONE_COLUMN, "select")
        else {"X": x} | ({} if model in UNSUPERVISED else {"y": y})
    )
    frame, path = pl.DataFrame(columns), directory / "d.parquet"
    frame.write_parquet(path, compression="uncompressed")
    used = ["x0", "y"] if model in ONE_COLUMN else frame.columns
    inputs = {
        "arrays": (arrays, lambda: None),
        "pandas": (table := pd.DataFrame(columns), lambda: table[used].to_numpy()),
        "polars": (frame, lambda: frame[used].to_numpy()),
        "file": (path, lambda: pl.read_parquet(path, columns=used).to_numpy()),
    }
    function = partial(getattr(bh, model), formula, **options)
    fits = {"arrays": function(arrays), "columns": function(frame)}
    fastest = min(set(times) - {"R"}, key=times.get, default=None)
    method = "transform" if "pca" in model else "predict"
    operations = build_operations(peers[fastest], method, x, directory / "p") if fastest else {}

    def time_peer(operation):
        return timed(operations[operation]) if operations else np.nan

    applying = time_peer("predict")
    for name, (data, conversion) in inputs.items():
        fit, converting = fits["arrays" if name == "arrays" else "columns"], timed(conversion)
        yield "fit", name, timed(partial(function, data)), best + converting
        yield "predict", name, timed(partial(fit.predict, data)), applying + converting
    if front:
        yield (
            "fit",
            "scikit-learn",
            timed(lambda: getattr(fronts, front)(**options).fit(x, y)),
            best,
        )
    fit, saved = fits["columns"], directory / "m.json"
    if model == "ols":
        peer = sm.OLS(y, sm.add_constant(x)).fit()
        tabling = timed(lambda: peer.get_prediction(sm.add_constant(x)).summary_frame())
    else:
        tabling = time_peer("augment")
    yield (
        "augment",
        "polars",
        timed(partial(fit.augment, frame)),
        tabling + timed(inputs["polars"][1]),
    )
    if rows == 10_000:
        with contextlib.redirect_stderr(io.StringIO()):
            yield (
                "save",
                "file",
                timed(partial(fit.save, saved)),
                time_peer("save"),
            )
        yield (
            "load",
            "file",
            timed(partial(bh.load, saved)),
            time_peer("load"),
        )
    if rows == 10_000 and width == WIDTHS[0] and model not in ("curve", "arima"):
        # A new process for each: ours through the command, and the peer's through a script.
        flags = [str(part) for option, value in options.items() for part in (f"--{option}", value)]
        ours = [Path(sys.executable).with_name("betahat"), model, formula, path, *flags]
        theirs = [
            sys.executable,
            "-c",
            "import polars, scipy.stats" + ", sklearn.linear_model" * (model != "density"),
        ]
        first, second = (
            timed(partial(subprocess.run, own, check=True, capture_output=True))
            for own in (ours, theirs)
        )
        yield (
            "first fit",
            "command",
            first,
            second + min((t for n, t in times.items() if n != "R"), default=np.nan),
        )


def main(models):
    warnings.simplefilter("ignore")
    print("model,rows,columns,operation,interface,ours_ms,peer_ms,ratio")
    ratios = []
    for model in models:
        for width in WIDTHS[: 1 if model in ONE_COLUMN else 2]:
            known = {}
            for rows in ROWS[
                : 2 if model == "kernel_pca" or (model == "model_tree" and width > 5) else 3
            ]:
                with tempfile.TemporaryDirectory() as directory:
                    for *what, ours, peer in workloads(model, rows, width, Path(directory), known):
                        ratios += [peer / ours] * bool(np.isfinite(peer))
                        print(
                            model,
                            rows,
                            width,
                            *what,
                            f"{ours * 1e3:.3f},{peer * 1e3:.3f},{peer / ours:.3f}",
                            sep=",",
                            flush=True,
                        )
    print(f"{len(ratios)} workloads; median ratio {np.median(ratios):.2f}", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
