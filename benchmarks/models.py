"""Curves, splines, several responses, GLMs and cross-validation."""

from contextlib import suppress
from functools import partial

import numpy as np
import polars as pl

import betahat as bh
from benchmarks.environments import PeerUnavailableError
from benchmarks.harness import Race, distance, workload
from benchmarks.outside import Python
from benchmarks.problems import PYFIXEST_OPTIONS, dense, estimates, frame
from benchmarks.scale import peak_memory


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


def curve_race(rows):
    t, start = np.linspace(0, 5, rows), {"a": 1.0, "k": 1.5, "c": 0.0}
    data = {"t": t, "y": decay(t, 3, 0.7, 1) + 0.1 * np.random.default_rng(0).normal(size=rows)}
    if rows > 1000:
        from scipy.optimize import curve_fit

        peers = {"curve_fit": lambda: curve_fit(decay, t, data["y"], list(start.values()))[0]}
    else:
        from lmfit import Model

        peers = {
            "lmfit": lambda: list(Model(decay).fit(data["y"], t=t, **start).best_values.values())
        }
    return Race(lambda: estimates(bh.curve("y = a*exp(-k*t) + c", data, start=start)), peers, 1e-5)


workload("curve", 2)(partial(curve_race, 1_000_000))
workload("curve-small", 1)(partial(curve_race, 100))


@workload("splines", 5)
def splines():
    import statsmodels.formula.api as smf

    data, formula = frame(1_000_000, 1)[0].to_pandas(), "y ~ bs(x0, df=10)"

    def peer():
        fit = smf.ols(formula, data).fit()
        return (fit.params, fit.bse)[0]

    return Race(lambda: estimates(bh.ols(formula, data)), {"statsmodels": peer}, repeats=5)


@workload("responses", 1 / 2.5)
def responses():
    x, y = dense(1_000_000, 50)
    many = y[:, None] + np.random.default_rng(1).normal(size=(len(y), 20))
    one = many[:, 0].copy()
    return Race(
        lambda: estimates(bh.ols("Y ~ X", {"X": x, "Y": many}))[:51],
        {"one response": lambda: estimates(bh.ols("y ~ X", {"X": x, "y": one}))},
    )


# Each class's coefficients against the first's. Binary models give those already.
COEFFICIENTS = (
    "answer = np.column_stack([model.intercept_, model.coef_]); "
    "answer = answer[1:] - answer[0] if len(answer) > 1 else answer"
)


def logistic_peers(x, y):
    """Each takes `tol`. scikit-learn runs the same statement as its Intel extension."""
    from sklearn.linear_model import LogisticRegression

    code = (
        "model = LogisticRegression(C=1e12, solver=solver, tol=tol, max_iter=1000).fit(x, y); "
        + COEFFICIENTS
    )
    compiled = compile(code, "<peer>", "exec")

    def fit_locally(solver, tol):
        namespace = {"np": np, "LogisticRegression": LogisticRegression, "x": x, "y": y}
        namespace |= {"solver": solver, "tol": tol}
        exec(compiled, namespace)
        return namespace["answer"]

    intel = Python(code, "from sklearnex.linear_model import LogisticRegression", x=x, y=y)
    solvers = ("lbfgs", "newton-cg", "newton-cholesky")
    return {f"scikit-learn {solver}": partial(fit_locally, solver) for solver in solvers} | {
        f"intelex {solver}": intel.derive_call(solver=solver) for solver in solvers[:2]
    }


def at_equal_accuracy(ours, peers):
    """Each peer at the loosest power of ten for `tol` that agrees with us to six digits."""
    answer, tuned = ours(), {}
    for name, peer in peers.items():
        bind = peer.derive_call if isinstance(peer, Python) else partial(partial, peer)
        with suppress(PeerUnavailableError):  # The harness reports it.
            for tolerance in (1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10):
                tuned[name] = bind(tol=tolerance)
                if distance(tuned[name](), answer) <= 1e-6:
                    break
    return Race(ours, tuned, repeats=5)


@workload("logistic", 3)
def logistic():
    x, eta = dense(1_000_000, 50)
    y = (np.random.default_rng(1).logistic(size=len(eta)) < eta / 5).astype(float)
    peers = logistic_peers(x, y)
    peers["glum"] = Python(
        "model = GeneralizedLinearRegressor(family='binomial', alpha=0, gradient_tol=tol)"
        ".fit(x, y); answer = np.append(model.intercept_, model.coef_)",
        "from glum import GeneralizedLinearRegressor",
        x=x,
        y=y,
    )
    return at_equal_accuracy(
        lambda: estimates(bh.glm("y ~ X", {"X": x, "y": y}, family="binomial")), peers
    )


@workload("multinomial", 2)
def multinomial():
    random, x = np.random.default_rng(1), dense(500_000, 20)[0]
    y = (x @ random.normal(size=(20, 5)) / 3 + random.gumbel(size=(len(x), 5))).argmax(axis=1)
    return at_equal_accuracy(
        lambda: estimates(bh.classify("y ~ X", {"X": x, "y": y})), logistic_peers(x, y)
    )


@workload("poisson", 2)
def poisson():
    data, names = frame(2_000_000, 8, (50, 500))
    data = data.with_columns(y=np.random.default_rng(2).poisson(np.exp(data["y"].to_numpy() / 5)))
    data, slopes = data.to_pandas().astype({"g0": "category", "g1": "category"}), " + ".join(names)
    peers = {
        "glum": Python(
            "answer = GeneralizedLinearRegressor(family='poisson', alpha=0, drop_first=True, "
            "gradient_tol=tol).fit(data.drop(columns='y'), data['y']).coef_[:8]",
            "from glum import GeneralizedLinearRegressor",
            data=data,
        ),
        "pyfixest": Python(
            f"answer = fepois('y ~ {slopes} | g0 + g1', data, iwls_tol=tol, {PYFIXEST_OPTIONS})"
            ".coef()",
            "from pyfixest import fepois",
            data=data,
        ),
    }
    formula = f"y ~ {slopes} + g0 + g1"
    return at_equal_accuracy(
        lambda: estimates(bh.glm(formula, data, family="poisson"), names), peers
    )


@workload("logistic-small", 3)
def logistic_small():
    import statsmodels.formula.api as smf

    data, formula = (
        frame(500, 4)[0].with_columns(y=(pl.col("y") > 1).cast(int)).to_pandas(),
        "y ~ x0 + x1 + x2 + x3",
    )

    def peer():
        fit = smf.logit(formula, data).fit(disp=0)
        return (fit.params, fit.bse, fit.tvalues, fit.pvalues, fit.conf_int())[0]

    return Race(lambda: estimates(bh.glm(formula, data, family="binomial")), {"statsmodels": peer})


@workload("cross-validation", 1 / 3)
def cross_validation():
    x, y = dense(1_000_000, 50)
    fit = bh.ols("y ~ X", {"X": x, "y": y})
    return Race(
        lambda: bh.cross_validate(fit).stats["empirical_risk"],
        {"one fit": lambda: bh.ols("y ~ X", {"X": x, "y": y}).stats["rss"] / len(y)},
    )


GLM = "bh.glm('k ~ {terms}', {path!r}, family='binomial')"
workload("memory-glm", None)(partial(peak_memory, "parquet", 40_000_000, GLM))
