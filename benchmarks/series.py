"""ARIMA: speed, and how often the likelihood's highest peak is found."""

import warnings

import numpy as np

import betahat as bh
from benchmarks.harness import Race, workload
from benchmarks.outside import Python, R

STATSFORECAST = "from statsforecast.arima import arima, auto_arima_f"


def with_statsmodels(y, order, seasonal=(0, 0, 0, 0)):
    from statsmodels.tsa.arima.model import ARIMA

    with warnings.catch_warnings(action="ignore"):
        return ARIMA(y, order=order, seasonal_order=seasonal).fit().llf


def one_series(y, order, seasonal=None):
    """Each gives its log-likelihood. The peers run by their default, and quickest, method."""
    own = (0, 0, 0, 1) if seasonal is None else seasonal
    peers = {
        "R": R(
            f"answer <- arima(y, c{order}, list(order=c{own[:3]}, period={own[3]}))$loglik", y=y
        ),
        "statsforecast": Python(
            f"answer = arima(y, {order}, {{'order': {own[:3]}, 'period': {own[3]}}}, "
            "method='CSS-ML')['loglik']",
            STATSFORECAST,
            y=y,
        ),
        "statsmodels": lambda: with_statsmodels(y, order, seasonal or (0, 0, 0, 0)),
    }

    def ours():
        fit = bh.arima("y ~ 1", {"y": y}, order=order, seasonal=seasonal)
        return (fit.terms, fit.stats["loglik"])[1]

    return Race(ours, peers, 1e-4, repeats=5)


@workload("arima-long", 5)
def long():
    return one_series(bh.Arma([1, -0.25], [0.4], 1).simulate(10_000), (2, 0, 1))


@workload("arima-airline", 3)
def airline():
    shocks = bh.Arma(ma=[-0.4, *[0] * 10, -0.56, 0.224], variance=0.0013).simulate(144)
    return one_series(
        5 + shocks.cumsum().reshape(12, 12).cumsum(axis=0).ravel(), (0, 1, 1), (0, 1, 1, 12)
    )


@workload("arima-auto", 5)
def automatic():
    y = bh.Arma([0.6, -0.3], [0.5], 5).simulate(500)
    peers = {
        "R": R("answer <- auto.arima(y)$aic", "library(forecast)", y=y),
        "statsforecast": Python(
            "answer = auto_arima_f(y, approximation=True)['aic']", STATSFORECAST, y=y
        ),
    }
    race = Race(lambda: bh.arima("y ~ 1", {"y": y}).stats["aic"], peers, 1e-2, repeats=3)
    race.remarks += [
        f"AIC {race.ours():.2f} beside {min(peer()[0] for peer in peers.values()):.2f}"
    ]
    return race


@workload("arima-many", 5)
def many():
    y = bh.Arma([0.7], [0.3], 1).simulate(200_000)
    data, table = {"y": y, "id": np.arange(len(y)) // 200}, y.reshape(-1, 200).T
    pooled = f"""{STATSFORECAST}
from multiprocessing import Pool
def one(i): return arima(y[:, i].copy(), (1, 0, 1), method='CSS-ML')['loglik']
pool = Pool(cores)"""
    peers = {
        "R": R(
            "answer <- unlist(parallel::mclapply(1:1000, function(i) arima(y[, i], c(1, 0, "
            "1))$loglik, mc.cores=cores))",
            y=table,
        ),
        "statsforecast": Python("answer = pool.map(one, range(1000))", pooled, y=table),
    }

    def ours():
        fit = bh.arima("y ~ 1", data, order=(1, 0, 1), by="id")
        return (fit.terms, [own["loglik"] for own in fit.stats.values()])[1]

    return Race(ours, peers, 1e-3, repeats=3)


@workload("arima-peaks", None)
def peaks():
    """A third of the series are near a unit root, and a third have roots that nearly cancel."""
    random, series, orders = np.random.default_rng(0), [], []
    for seed in range(200):
        p, q = [(1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (0, 2), (3, 2)][seed % 7]
        ar, ma = random.uniform(-0.85, 0.85, p), random.uniform(-0.85, 0.85, q)
        if p and seed % 3:
            ar[0] = (
                random.uniform(0.95, 0.999) if seed % 3 == 1 else ma[0] + random.uniform(-0.1, 0.1)
            )
        process = bh.Arma(-np.atleast_1d(np.poly(ar))[1:], np.poly(ma)[1:], 1)
        series.append(process.simulate(150, seed=seed))
        orders.append((p, 0, q))
    ours = np.array(
        [
            bh.arima("y ~ 1", {"y": y}, order=o).stats["loglik"]
            for y, o in zip(series, orders, strict=True)
        ]
    )
    one = (
        "tryCatch(arima(y[, i], orders[i, ], method='ML', SSinit='Rossignol2011')$loglik, "
        "error=function(e) -1e9)"
    )
    r = R(f"answer <- sapply(1:200, function(i) {one})", y=np.transpose(series), orders=orders)()
    best = np.maximum(r, [with_statsmodels(*each) for each in zip(series, orders, strict=True)])
    return (
        f"as high as R's and statsmodels' on {np.mean(ours > best - 1e-3):.1%}; higher on "
        f"{np.mean(ours > best + 1e-3):.1%}"
    )
