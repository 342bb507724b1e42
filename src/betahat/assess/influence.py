"""How much each row moves the fit (Belsley, Kuh and Welsch, 1980; Pregibon, 1981, for GLMs)."""

from typing import Any

import numpy as np
import polars as pl

from betahat.assess.working import Working, require_diagnosable
from betahat.core.arrays import Floats, Ints
from betahat.core.errors import BetahatError
from betahat.core.limits import require_memory
from betahat.core.notes import warn
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.numerics.block import Block, row_numbers
from betahat.numerics.cholesky import row_norms
from betahat.results.fit import Fit
from betahat.results.scoring import kept_columns
from betahat.results.tables import table

_FIGURES = ("leverage", "standardized", "studentized", "cooks_d", "dffits")


@checks_options
def influence(
    fit: Fit, *, dfbetas: bool = True, keep: Any = None, data: Any = None
) -> pl.DataFrame:
    """A row for each input row: its leverage, scaled residuals, and pull on the estimates.

    A row that was not used has nulls, and so has one of leverage 1, but for its leverage. So has
    every row of a fit that is exact to within rounding.

    Args:
        fit: From ols, glm or select.
        dfbetas: Whether to add, for each term, how far the row moves it in standard errors.
        keep: Columns of the data to copy to the table.
        data: The rows that were fitted, if the fit was saved or pickled.
    """
    fit = require_diagnosable(fit, "influence")
    with computing():
        work = Working.of(fit, data)
        solution, df, stats = work.solution, work.df, fit.figures[0]
        if len(solution.absorbed) > 1:
            raise BetahatError("Leverages are not computed for several many-level factors.")
        estimated = ~solution.aliased[solution.covered] & dfbetas
        terms = [f"dfbetas_{fit.estimates.names[i]}" for i in solution.covered[estimated]]
        directions = solution.root[estimated] / row_norms(solution.root[estimated])[:, None]
        size = fit.fingerprint[0]
        require_memory(
            16.0 * size * (6 + len(terms)), "The table of influence", "Pass dfbetas=False."
        )
        sigma = np.sqrt(stats["dispersion"]) if work.is_glm else stats["sigma"]
        fixed = work.is_glm and stats["dispersion"] == 1
        total = np.sqrt(stats["deviance"]) if work.is_glm else solution.residual_norms[0]

        if is_exact := not fixed and work.is_exact:
            warn("The fit is exact to within rounding, so only the leverages are defined.")

        def visit(block: Block) -> tuple[Ints, Floats]:
            working, pearson, deviance = work.residuals(block)
            # With frequency weights, each figure is that of one of the row's copies.
            copies = block.extras.get("frequency", 1)
            pearson, deviance = pearson / np.sqrt(copies), deviance / np.sqrt(copies)
            leverage = np.minimum(work.scores.leverages(working) / copies, 1)
            rest = np.where(leverage < 1 - 1e-10, 1 - leverage, np.nan)
            rest = rest * np.nan if is_exact else rest
            left = np.maximum(1 - (deviance / total) ** 2 / rest, 0)
            without = 1.0 if fixed else total * np.sqrt(left / (df - 1 or np.nan))
            pull = pearson / rest / without
            figures = [
                leverage,
                deviance / sigma / np.sqrt(rest),
                np.sign(deviance)
                * np.hypot(deviance, pearson * np.sqrt(leverage / rest))
                / without,
                (pearson / rest / sigma) ** 2 * leverage / solution.rank,
                pull * np.sqrt(leverage),
            ]
            if terms:
                figures += list(
                    directions @ work.scores.orthonormal(working).T * pull / np.sqrt(copies)
                )
            return row_numbers(block.rows), np.array(figures)

        found = np.full((len(_FIGURES) + len(terms), size), np.nan)
        for numbers, figures in work.rows.stream(visit):
            found[:, numbers] = figures
        columns = dict(zip([*_FIGURES, *terms], found, strict=True))
        kept = kept_columns(keep, fit.training_source(data), np.arange(size), {"row", *columns})
    return table({"row": np.arange(size)} | kept | columns)
