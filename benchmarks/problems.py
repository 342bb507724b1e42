"""Seeded data, and ways to read a fit, that several workloads share."""

import numpy as np
import polars as pl

PYFIXEST_OPTIONS = "lean=True, store_data=False, copy_data=False"


def dense(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    return x, 1 + x @ random.normal(size=columns) + random.normal(size=rows)


def frame(rows, columns, levels=(), seed=0):
    """Columns x0..., integer factors g0... that have effects, and y; and the x columns' names."""
    x, y = dense(rows, columns, seed)
    random, names = np.random.default_rng(seed + 1), [f"x{i}" for i in range(columns)]
    factors = {f"g{i}": random.integers(count, size=rows) for i, count in enumerate(levels)}
    y = y + sum(
        random.normal(size=n)[codes] for n, codes in zip(levels, factors.values(), strict=True)
    )
    return pl.DataFrame(
        dict(zip(names, np.ascontiguousarray(x.T), strict=True)) | factors | {"y": y}
    ), names


def estimates(fit, names=None):
    """From the `terms` table, so that building it is part of the time."""
    terms = fit.terms
    return (terms if names is None else terms.filter(pl.col("term").is_in(names)))[
        "estimate"
    ].to_numpy()


def with_intercept(model):
    return np.append(model.intercept_, model.coef_)
