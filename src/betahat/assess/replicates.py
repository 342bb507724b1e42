"""The test of a model against the scatter among replicates."""

from typing import Any

import numpy as np
import polars as pl

from betahat.assess.working import has_classical_errors
from betahat.core.errors import BetahatError
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.data.columns import as_labels
from betahat.numerics.block import Block, row_numbers
from betahat.numerics.distributions import f_p_value
from betahat.results.curve import known_errors
from betahat.results.fit import Fit
from betahat.results.single import SingleFit
from betahat.results.tables import table


@checks_options
def lack_of_fit(fit: Fit, *, data: Any = None) -> pl.DataFrame:
    """Split the residual sum of squares into pure error and lack of fit, and test the latter.

    Replicates are rows with the same value in every input column. A small p-value says that the
    model misses something that the replicates' means show.
    """
    if (
        not isinstance(fit, SingleFit)
        or fit.recipe.model not in ("ols", "curve")
        or len(fit.design.response_names) > 1
    ):
        raise BetahatError("lack_of_fit needs an ols or curve fit with one response and no by=.")
    if not has_classical_errors(fit):
        option = f"cluster={fit.recipe['cluster']!r}" if fit.recipe["cluster"] else None
        if fit.design.spec.weight_type == "sampling":
            option = "weight_type='sampling'"
        advice = (
            "Use anova(fit, larger), where larger has the same options and more terms, such as "
            "I(x**2)."
            if fit.recipe.model == "ols"
            else "Use compare([fit, other]) for the held-out error beside another curve's."
        )
        raise BetahatError(
            "lack_of_fit assumes independent errors of known relative variance, so it is not valid "
            f"with {option or f'se={fit.recipe["se"]!r}'}. {advice}"
        )

    def weights_of(block: Block) -> Any:
        return block.weighted(
            known_errors(block, 1)[0] ** -2 if "sigma" in block.extras else np.ones(block.size)
        )

    with computing():
        residuals = fit.training_values(data, "response")[0]
        used, rows = np.isfinite(residuals), fit.training_rows(data)
        weights, residuals = np.concatenate(list(rows.stream(weights_of))), residuals[used]
        batch = rows.source.gather(
            lambda batch: batch.take(np.flatnonzero(used[row_numbers(batch.rows)])), "lack_of_fit"
        )
        groups = np.zeros(len(residuals), np.int64)
        for name in fit.needed_columns():
            column = batch.columns[name]
            column = column.toarray() if hasattr(column, "toarray") else column
            for labels in map(as_labels, column.T if getattr(column, "ndim", 1) == 2 else [column]):
                groups = np.unique(
                    groups * (len(labels.levels) + 1) + labels.codes + 1, return_inverse=True
                )[1]
        totals = np.bincount(groups, weights)
        means = np.bincount(groups, weights * residuals) / totals
        squares = np.array([totals @ means**2, weights @ (residuals - means[groups]) ** 2])
        pure = fit.stats["nobs"] - len(means)
        dfs = np.array([fit.stats["df_resid"] - pure, pure])
        if not pure:
            raise BetahatError(
                "No two rows have the same inputs, so there are no replicates to test against."
            )
        if dfs[0] <= 0:
            raise BetahatError(
                "The model has a parameter for every distinct input, so it cannot lack fit."
            )
        statistic = squares[0] / dfs[0] / (squares[1] / dfs[1])
        tests = {
            "statistic": np.array([statistic, np.nan]),
            "p_value": np.array([f_p_value(statistic, *dfs), np.nan]),
        }
        return table(
            {
                "term": ["Lack of fit", "Pure error"],
                "df": dfs,
                "sum_sq": squares,
                "mean_sq": squares / dfs,
            }
            | tests
        )
