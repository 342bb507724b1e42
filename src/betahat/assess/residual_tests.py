"""The classical tests of a least-squares fit's residuals."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from scipy import special
lazy from scipy.integrate import quad

from betahat.assess.frequencies import expand_frequencies
from betahat.assess.working import Working, require_diagnosable
from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.numerics.block import Block, Mapped
from betahat.numerics.combinations import combine
from betahat.numerics.distributions import chi_squared_p_value, f_p_value
from betahat.numerics.least_squares import least_squares
from betahat.numerics.solution import Solution
from betahat.results.fit import Fit
from betahat.results.tables import table_of_rows

# From this many rows on, Durbin and Watson's statistic is taken to be normal.
_EXACT_ROWS = 100


def _row(
    test: str, statistic: float, df: Any, p_value: float, df_resid: Any = np.nan
) -> dict[str, Any]:
    figures = {"statistic": statistic, "df": df, "df_resid": df_resid, "p_value": p_value}
    return {"test": test} | {name: float(value) for name, value in figures.items()}


def _regressed(work: Working, count: int, responses: Callable[[Block], list[Floats]]) -> Solution:
    passes = Mapped(work.passes, lambda block: block.with_responses(1, responses(block)))
    return least_squares(passes, work.fit.design.layout.with_responses(count))


def _breusch_pagan(work: Working) -> list[dict[str, Any]]:
    """Breusch and Pagan (1979), and Koenker's (1981) form, which does not assume normality."""
    scores, size, unit = work.scores, work.rows.tally.used, work.solution.residual_norms[0]
    passes = Mapped(
        work.passes,
        lambda block: block.with_responses(
            1, [size * (scores.working(block)[1][0] / unit) ** 2], weights=None
        ),
    )
    found = least_squares(passes, work.fit.design.layout.with_responses(1))
    total, df = found.centred_norms[0] ** 2, found.rank - 1
    explained = total - found.residual_norms[0] ** 2
    if work.fit.design.coding.constant is None or not df:
        explained = np.nan
    statistics = {
        "breusch_pagan": size * explained / total,
        "breusch_pagan_unstudentized": explained / 2,
    }
    return [
        _row(name, value, df, chi_squared_p_value(value, df)) for name, value in statistics.items()
    ]


def _reset(work: Working) -> dict[str, Any]:
    """Ramsey (1969), with the squares and cubes of the fitted values."""
    layout, coefficients, scores = work.fit.design.layout, work.solution.coefficients, work.scores
    fitted = combine(work.passes.sample(), layout, coefficients)[0]
    centre = fitted.mean() * (work.fit.design.coding.constant is not None)
    unit = np.abs(fitted - centre).max() or 1.0

    def responses(block: Block) -> list[Floats]:
        own = (combine(block, layout, coefficients)[0] - centre) / unit
        return [
            own**2,
            own**3,
            scores.working(block)[1][0] / np.sqrt(block.weighted(np.ones(block.size))),
        ]

    found = _regressed(work, 3, responses)
    new = np.flatnonzero(found.residual_norms[:2] > 1e-9 * found.response_norms[:2])
    ties = found.residual_correlation
    weights, _, df, _ = np.linalg.lstsq(ties[np.ix_(new, new)], ties[new, 2], 1e-10)
    share, rest = np.float64(weights @ ties[new, 2]), work.df - df
    statistic = share / df / (1 - share) * rest if df and rest > 0 else np.nan
    return _row("reset", statistic, df, f_p_value(statistic, df, rest), rest)


def _chance_negative(values: Floats) -> float:
    """That a sum of these times independent squared normals is, by Imhof's (1961) integral."""

    def integrand(u: float) -> float:
        size = np.exp(-np.log1p((values * u) ** 2).sum() / 4)
        return float(np.sin(np.arctan(values * u).sum() / 2) * size / u)

    return float(
        np.clip(
            0.5 - quad(integrand, 0, np.inf, epsabs=1e-11, limit=500, full_output=1)[0] / np.pi,
            0,
            1,
        )
    )


def _in_order(work: Working) -> list[dict[str, Any]]:
    """Durbin and Watson's (1950, 1971) test of positive correlation; Jarque and Bera's (1987)."""
    scores, size, df = work.scores, work.rows.tally.used, work.df

    def visit(block: Block) -> Floats:
        working, residuals, _ = work.residuals(block)
        return np.column_stack(
            [scores.orthonormal(working), residuals / work.solution.residual_norms[0]]
        )

    steps: Any = 0.0
    powers, bends, last, last_step, few = np.zeros(4), 0.0, None, None, []
    for rows in work.rows.stream(visit):
        powers += (rows[:, -1:] ** np.arange(1, 5)).sum(axis=0)
        own = np.diff(rows, axis=0, prepend=rows[:1] if last is None else last)
        steps += own.T @ own
        bends += (
            np.diff(own, axis=0, prepend=own[:1] if last_step is None else last_step)[:, :-1] ** 2
        ).sum()
        last, last_step = rows[-1:], own[-1:]
        few += [rows[:, :-1]] * (size < _EXACT_ROWS)
    assert last_step is not None
    statistic, inner, bends = steps[-1, -1], steps[:-1, :-1], bends + (last_step[0, :-1] ** 2).sum()
    if few:
        rest = np.linalg.svd(np.vstack(few))[0][:, size - df :]
        p_value = _chance_negative(
            np.linalg.svd(np.diff(rest, axis=0, prepend=rest[:1]), compute_uv=False) ** 2
            - statistic
        )
    else:
        first, second = (
            2 * (size - 1) - inner.trace(),
            2 * (3 * size - 4) - 2 * bends + (inner**2).sum(),
        )
        variance = 2 * (second - first**2 / df) / (df * (df + 2))
        p_value = (
            np.nan
            if work.solution.absorbed
            else special.ndtr((statistic - first / df) / np.sqrt(variance))
        )
    a, b, c, d = powers / size
    spread = b - a * a
    skew = (c - 3 * a * b + 2 * a**3) / spread**1.5
    kurtosis = (d - 4 * a * c + 6 * a * a * b - 3 * a**4) / spread**2
    departure = size / 6 * (skew**2 + (kurtosis - 3) ** 2 / 4)
    return [
        _row("durbin_watson", statistic, np.nan, p_value),
        _row("jarque_bera", departure, 2, chi_squared_p_value(departure, 2)),
    ]


@checks_options
def residual_tests(fit: Fit, *, data: Any = None) -> pl.DataFrame:
    """A row for each test: Breusch-Pagan (unequal variance), RESET (a curve), Durbin-Watson
    (positive autocorrelation, in row order) and Jarque-Bera (normality).

    Args:
        fit: A least-squares fit. Its residuals are weighted, if it is.
        data: The rows that were fitted, if the fit was saved or pickled.
    """
    with computing():
        fit = require_diagnosable(fit, "residual_tests")
        if fit.design.spec.weight_type == "frequency":
            fit, data = expand_frequencies(fit, data)[0], None
        work = Working.of(fit, data)
        if work.is_glm:
            raise BetahatError("These tests are for least squares. For a GLM, use check.")
        if fit.design.spec.weight_type == "sampling":
            raise BetahatError(
                "These tests are not valid with weight_type='sampling'. Use check, or test a fit "
                "without weights."
            )
        if work.is_exact or work.df < 2:
            raise BetahatError("The fit is exact, or nearly, so there are no residuals to test.")
        return table_of_rows([*_breusch_pagan(work), _reset(work), *_in_order(work)])
