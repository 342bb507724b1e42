"""Small, difficult problems with known answers, on which tests and intervals must be honest.

`python -m tests.calibration 3000` prints the shares for that many problems of each model.
"""

import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

import betahat as bh

# Notes that say an interval may be too narrow, though they are not raised as warnings.
CAVEATS = {"few_clusters", "persistent_series"}


def choose(random, *choices):
    return choices[random.integers(len(choices))]


def make_predictors(random):
    """Ties, skew, a rare level and empty cells."""
    row_count = choose(random, 10, 16, 25, 50, 100)
    x = choose(
        random,
        random.normal(size=row_count),
        random.integers(3, size=row_count) * 1.0,
        random.lognormal(size=row_count),
    )
    data = {
        "x": x,
        "g": random.choice(list("abc"), row_count, p=choose(random, None, [0.6, 0.33, 0.07])),
        "h": random.choice(list("pq"), row_count),
    }
    return data, choose(random, "x", "g", "x + g", "x + g", "g * h"), row_count


def make_noise(random, row_count):
    normal = random.normal(size=row_count)
    return choose(random, normal, normal, np.round(normal), random.standard_t(4, row_count))


def add_error_options(random, data, row_count):
    """The options, and a noise that the rows of a cluster share."""
    kind = choose(
        random, "classical", "classical", "HC0", "HC1", "HC2", "HC3", "newey_west", 1, 1, 2
    )
    if isinstance(kind, str):
        return {"se": kind}, np.zeros(row_count)
    count = choose(random, 2, 3, 5, 10, 20)
    data["firm"], data["year"] = random.integers([[count], [5]], size=(2, row_count))
    if random.random() < 0.5:
        data["g"] = data["g"][data["firm"] % row_count]
    return {"cluster": ["firm", "year"][:kind]}, random.normal(size=count)[data["firm"]]


# Each of these returns a label, a function that fits, and the true values by term. Terms that are
# not listed are zero, but for the intercept.


def simulate_ols(random):
    data, terms, row_count = make_predictors(random)
    options, shared = add_error_options(random, data, row_count)
    data["y"] = make_noise(random, row_count) + shared
    return str(options), lambda: bh.ols(f"y ~ {terms}", data, **options), {}


def simulate_glm(random):
    data, terms, row_count = make_predictors(random)
    rate, share = choose(random, 0.2, 1, 5), choose(random, 0.1, 0.5, 0.9)
    events, counts = random.random(row_count) < share, random.poisson(rate, row_count)
    family, links, data["y"] = choose(
        random,
        ("binomial", ["logit", "logit", "probit", "cloglog", "log", "identity"], events),
        ("poisson", ["log", "log", "log", "identity", "sqrt"], counts),
        ("quasipoisson", ["log"], counts),
        ("quasibinomial", ["logit"], events),
        ("negative_binomial", ["log"], random.negative_binomial(2, 2 / (2 + rate), row_count)),
        ("gamma", ["log", "inverse"], random.gamma(2, size=row_count)),
        ("tweedie", ["log"], random.gamma(2 * counts)),
    )
    options = {"family": family, "link": choose(random, *links)}
    if random.random() < 0.3:
        options |= add_error_options(random, data, row_count)[0]
    elif options["link"] == "logit" and family == "binomial":
        options["firth"] = bool(random.random() < 0.4)
    label = family + " sandwich" * (
        options.get("se", "classical") != "classical" or "cluster" in options
    )
    return label, lambda: bh.glm(f"y ~ {terms}", data, **options), {}


def simulate_classify(random):
    data, terms, row_count = make_predictors(random)
    shares = choose(random, [0.5, 0.5], [0.9, 0.1], [0.4, 0.3, 0.3], [0.6, 0.3, 0.1])
    data["y"] = random.choice(len(shares), row_count, p=shares)
    return f"{len(shares)} classes", lambda: bh.classify(f"y ~ {terms}", data), {}


def simulate_robust(random):
    data, terms, row_count = make_predictors(random)
    data["y"], method = (
        make_noise(random, row_count),
        choose(random, "mm", "huber", "bisquare", "lts"),
    )
    return method, lambda: bh.robust(f"y ~ {terms}", data, method=method), {}


def simulate_quantile(random):
    data, terms, row_count = make_predictors(random)
    data["y"], tau = make_noise(random, row_count), choose(random, 0.1, 0.25, 0.5, 0.5)
    return f"tau {tau}", lambda: bh.quantile(f"y ~ {terms}", data, tau=tau), {}


def simulate_curve(random):
    row_count = choose(random, 8, 12, 25, 50)
    t, z = random.uniform(0, 4, row_count), random.normal(size=row_count)
    t = choose(random, t, np.ceil(t))
    equation, mean, truth = choose(
        random,
        ("a*exp(-k*t)", 2 * np.exp(-0.5 * t), {"a": 2, "k": 0.5}),
        ("a*t/(k + t)", 2 * t / (1 + t), {"a": 2, "k": 1}),
        ("a*t**k", 2 * t**0.5, {"a": 2, "k": 0.5}),
    )
    data = {"t": t, "z": z, "y": mean + choose(random, 0.05, 0.3) * make_noise(random, row_count)}
    options = choose(random, {}, {}, {"bounds": {"b": (0, None)}})
    start = truth | {"b": 0.01}
    return equation, lambda: bh.curve(f"y = {equation} + b*z", data, start=start, **options), truth


def simulate_density(random):
    count = choose(random, 5, 10, 30)
    name, values, truth = choose(
        random,
        ("normal", random.normal(size=count), {"mean": 0, "sd": 1}),
        ("poisson", random.poisson(0.7, count), {"mean": 0.7}),
        ("exponential", random.exponential(size=count), {"rate": 1}),
        ("gamma", random.gamma(2, size=count), {"shape": 2, "rate": 1}),
    )
    return name, lambda: bh.density("x", {"x": values}, distribution=name), truth


def simulate_arima(random):
    count, phi = choose(random, 20, 40, 100), choose(random, 0, 0, 0.5, 0.85)
    y = make_noise(random, count + 30)
    for index in range(1, len(y)):
        y[index] += phi * y[index - 1]
    data = {"y": y[30:], "x": random.normal(size=count)}
    order = choose(random, (1, 0, 0), (1, 0, 0), (2, 0, 0), (1, 0, 1))
    return str(order), lambda: bh.arima("y ~ x", data, order=order), {"ar1": phi}


SIMULATORS = {
    name.removeprefix("simulate_"): function
    for name, function in list(globals().items())
    if name.startswith("simulate_")
}


@dataclass
class Counts:
    fits: int = 0
    warned_fits: int = 0
    # Tests of true hypotheses, whether or not the fit warned.
    tests: int = 0
    tiny_p_values: int = 0
    # Of fits that did not warn.
    intervals: int = 0
    covering: int = 0

    def record(self, fit, truth):
        is_warned = any(note.warning or note.kind in CAVEATS for note in fit.notes)
        self.fits, self.warned_fits = self.fits + 1, self.warned_fits + is_warned
        for row in fit.terms.to_dicts():
            if row["term"] == "Intercept":
                continue
            value = truth.get(row["term"], 0)
            if value == 0 and row["p_value"] is not None:
                self.tests += 1
                self.tiny_p_values += row["p_value"] < 1e-6
            if not is_warned and row["conf_low"] is not None and row["conf_high"] is not None:
                self.intervals += 1
                self.covering += row["conf_low"] <= value <= row["conf_high"]

    def __str__(self):
        return (
            f"{self.fits:5} fits, {self.warned_fits:5} warned; {self.tiny_p_values:3} of "
            f"{self.tests:5} p-values under 1e-6; {self.covering / max(self.intervals, 1):.3f} of "
            f"{self.intervals:5} intervals cover"
        )


def count_outcomes(model, problem_count):
    """The counts for all the problems under "all", and by each kind of problem."""
    counts = defaultdict(Counts)
    for seed in range(problem_count):
        label, fit_model, truth = SIMULATORS[model](np.random.default_rng(seed))
        with warnings.catch_warnings(action="ignore", category=bh.BetahatWarning):
            try:
                fit = fit_model()
            except bh.BetahatError:
                continue
        for key in ("all", label):
            counts[key].record(fit, truth)
    return counts


if __name__ == "__main__":
    for model in sys.argv[2:] or SIMULATORS:
        for label, counts in sorted(count_outcomes(model, int(sys.argv[1])).items()):
            print(f"{model:9}{label:32}{counts}", flush=True)
