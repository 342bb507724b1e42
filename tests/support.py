import json
import os
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
import pytest

ROOT = Path(__file__).parents[1]
CARS = ROOT / "examples" / "cars.csv"
REFERENCE = Path(os.environ["BETAHAT_REFERENCE"]) if os.environ.get("BETAHAT_REFERENCE") else None


def reference(file, key="cases", label="id", keep=lambda case: True):
    """The cases of a reference file as test parameters, or one skipped parameter."""
    if REFERENCE is None:
        return [pytest.param(None, marks=pytest.mark.skip("BETAHAT_REFERENCE is not set"))]
    cases = json.loads((REFERENCE / file).read_text())[key]
    return [pytest.param(case, id=case[label]) for case in cases if keep(case)]


def close(found, expected, tolerance=1e-7):
    """Each entry relative to itself. None stands for a figure that does not exist."""
    np.testing.assert_allclose(np.array(found, float), np.array(expected, float), rtol=tolerance)


def near(found, expected, tolerance=1e-9):
    """Relative to the largest entry."""
    expected = np.array(expected, float)
    scale = np.nanmax(np.abs(expected))
    np.testing.assert_allclose(np.array(found, float), expected, rtol=0, atol=tolerance * scale)


def column(fit, name="estimate"):
    return fit.terms[name].to_numpy()


def same_fit(found, expected, tolerance=1e-9):
    assert found.terms["term"].to_list() == expected.terms["term"].to_list()
    near(column(found), column(expected), tolerance)
    close(column(found, "std_error"), column(expected, "std_error"), 100 * tolerance)


def digits(found, certified):
    certified = np.array(certified, float)
    errors = np.abs(np.array(found, float) - certified) / np.where(certified, np.abs(certified), 1)
    return -np.log10(max(errors.max(), 1e-17))


def sample(rows=300, seed=0):
    random = np.random.default_rng(seed)
    x, z = random.normal(size=(2, rows))
    g, h = random.integers(3, size=rows), random.integers(4, size=rows)
    return pl.DataFrame(
        {
            "x": x,
            "z": z + 3,
            "g": np.array(["a", "b", "c"])[g],
            "h": np.array(["p", "q", "r", "s"])[h],
            "firm": random.integers(25, size=rows),
            "w": random.uniform(0.5, 2, rows),
            "y": 1 + x * (1 + g) - z + h + random.normal(size=rows) * (1 + np.abs(x)),
        }
    )


def exact_least_squares(columns, y, weights=None):
    """Coefficients, standard errors and the root of the RSS, in rational arithmetic."""
    vectors = [[Fraction(v) for v in np.asarray(c, object)] for c in (*columns, y)]
    count, rows = len(columns), len(y)
    w = [Fraction(v) for v in weights] if weights is not None else [1] * rows
    gram = [
        [sum(a * b * c for a, b, c in zip(u, v, w, strict=True)) for v in vectors] for u in vectors
    ]
    table = [[*gram[i], *(Fraction(i == j) for j in range(count))] for i in range(count)]
    for i in range(count):
        table[i] = [v / table[i][i] for v in table[i]]
        for k in set(range(count)) - {i}:
            table[k] = [a - table[k][i] * b for a, b in zip(table[k], table[i], strict=True)]
    solution = [row[count] for row in table]
    rss = gram[-1][-1] - sum(b * g for b, g in zip(solution, gram[-1], strict=False))

    def root(value):
        half = (value.numerator.bit_length() - value.denominator.bit_length()) // 2
        return np.ldexp(np.sqrt(float(value / Fraction(4) ** half)), half)

    errors = [root(rss / (rows - count) * table[i][count + 1 + i]) for i in range(count)]
    return np.array(solution, float), np.array(errors), root(rss)
