"""Analysis of variance, from the estimates and their covariance.

A hypothesis is a subspace of the fit's orthonormal coordinates. Its sum of squares is that of the
effects in the subspace, and its test uses whatever covariance the fit has.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any, Literal

import numpy as np
import polars as pl

from betahat.assess.deviance import deviance_rows, has_likelihood
from betahat.assess.manova import MultivariateTest, multivariate_rows
from betahat.assess.nested import nested_rows
from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, require_choice
from betahat.core.notes import warn
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.design.coding import CodedTerm
from betahat.numerics.cholesky import row_norms
from betahat.numerics.distributions import f_p_value
from betahat.results.degeneracy import compute_wald_statistic
from betahat.results.estimates import Estimates
from betahat.results.fit import Fit
from betahat.results.quantities import covariance_of
from betahat.results.single import SingleFit
from betahat.results.tables import table_of_rows


@checks_options
def anova(
    *fits: Fit, type: Literal[1, 2, 3] = 2, test: MultivariateTest | None = None, data: Any = None
) -> pl.DataFrame:
    """Test each term of one fit, or each of several nested fits against the one before.

    Args:
        fits: One fit, or nested fits to the same rows.
        type: 1 tests each term after those before it. 2 tests it after all the terms that do not
            contain it. 3 tests it after all the others, whatever the coding of the factors.
        test: With several responses, which MANOVA test to show; by default all four.
        data: The rows, if the test needs them and the fit was saved or pickled.
    """
    require_choice("type", type, (1, 2, 3))
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        raise BetahatError(
            "anova takes one fit, or several nested ones. Give the type by name: anova(fit, "
            "type=1)."
        )
    if test is not None and len(fits[0].design.response_names) == 1:
        raise BetahatError("test= chooses among MANOVA tests, which need several responses.")
    if len(fits) > 1 and type != 2:
        raise BetahatError(f"type={type} applies to the terms of one fit, not to nested fits.")
    with computing():
        if len(fits) > 1:
            return table_of_rows(nested_rows(fits, test, data))
        if data is not None:
            fits[0].training_values(data, "fitted")
        return table_of_rows(
            fits[0].for_each(lambda fit: _term_rows(fit, type, test, data, fit is fits[0]))
        )


def _orthonormal(rows: Floats) -> Floats:
    """Columns that span independent rows, each prefix spanning the same prefix."""
    return np.linalg.qr((rows / row_norms(rows)[:, None]).T)[0]


def _beyond(whole: Floats, part: Floats) -> Floats:
    """Orthonormal columns for what `whole` spans and `part`, which lies within it, does not."""
    return whole @ np.linalg.qr(whole.T @ part, mode="complete")[0][:, part.shape[1] :]


class Hypotheses:
    def __init__(self, estimates: Estimates, terms: list[CodedTerm]) -> None:
        self.estimates, self.terms, self.covariance = estimates, terms, covariance_of(estimates)
        covered = self.covariance.covered
        known = np.isfinite(estimates.values[0, covered])
        self.columns = covered[known]
        root = self.covariance.root[known]
        lengths = row_norms(root)[:, None]
        self.effects = np.linalg.solve(
            root / lengths, estimates.values[:, self.columns].T / lengths
        )
        self.is_covered = np.isin(np.arange(len(estimates.names)), covered)

    def _subspace(self, rows: Floats) -> Floats:
        """Of the estimable part of the hypotheses in these rows."""
        null, sizes = self.estimates.null, self.estimates.sizes
        if null is not None and sizes is not None and len(rows):
            sizes = np.where(sizes > 0, sizes, 1.0)
            rows = np.linalg.qr((rows / sizes).T)[0].T
            directions = null * sizes / row_norms(null * sizes)[:, None]
            mixtures, overlaps, _ = np.linalg.svd(rows @ directions.T)
            rows = mixtures[:, int((overlaps > 1e-8).sum()) :].T @ rows * sizes
        return _orthonormal(rows[:, self.is_covered] @ self.covariance.root)

    def _on(self, terms: list[CodedTerm]) -> Floats:
        columns = [c for term in terms for c in range(term.columns.start, term.columns.stop)]
        rows = np.zeros((len(columns), len(self.is_covered)))
        rows[np.arange(len(columns)), columns] = 1
        return self._subspace(rows)

    def _averaged(self, term: CodedTerm, relatives: list[CodedTerm]) -> Floats:
        """The term's effects, averaged with equal weight over the levels of the other factors."""
        rows = np.zeros((term.width, len(self.is_covered)))
        for other in [term, *(r for r in relatives if set(r.numbers) == set(term.numbers))]:
            maps = []
            for variable in other.variables:
                coding = variable.coding(variable.text in other.contrasted)
                if variable not in term.variables:
                    coding = coding.mean(axis=0, keepdims=True)
                elif variable.text in term.contrasted:
                    coding = coding[1:] - coding[0]
                maps.append(coding)
            # Axes run from the slowest variable to the fastest; rows go in the term's own order.
            product = reduce(np.kron, reversed(maps)).reshape(
                *(len(m) for m in reversed(maps)), other.width
            )
            order = [*reversed(other.variables)]
            axes = [order.index(v) for v in reversed(term.variables)]
            axes += [i for i in range(len(order) + 1) if i not in axes]
            rows[:, other.columns] = product.transpose(axes).reshape(term.width, other.width)
        return self._subspace(rows)

    def of_type(self, kind: int) -> Iterator[tuple[CodedTerm, Floats | None]]:
        """Each term, with orthonormal columns for its hypothesis; None if it was absorbed."""
        for term in self.terms:
            if not term.variables:
                continue
            relatives = [
                other for other in self.terms if set(other.variables) > set(term.variables)
            ]
            if not all(self.is_covered[t.columns].all() for t in [term, *relatives * (kind > 1)]):
                yield term, None
            elif kind == 1 and self.estimates.null is not None:
                # The aliased columns need not be the later ones.
                later = self.terms[self.terms.index(term) :]
                yield term, _beyond(self._on(later), self._on(later[1:]))
            elif kind == 1:
                own = (self.columns >= term.columns.start) & (self.columns < term.columns.stop)
                yield term, np.eye(len(own))[:, own]
            elif kind == 2:
                yield term, _beyond(self._on([term, *relatives]), self._on(relatives))
            else:
                yield term, self._averaged(term, relatives)


def _warn_of_empty_cells(hypotheses: Hypotheses) -> None:
    is_aliased = np.isnan(hypotheses.estimates.values[0])
    crossed = [t for t in hypotheses.terms if len(t.factors) > 1 and is_aliased[t.columns].any()]
    reduced = [
        f"{term.label} ({basis.shape[1]} of {term.width})"
        for term, basis in (hypotheses.of_type(3) if crossed else ())
        if basis is not None and basis.shape[1] < term.width
    ]
    if reduced:
        warn(
            f"{crossed[0].label} has empty or confounded cells, so type 3 tests only the contrasts "
            f"that avoid them. Degrees of freedom tested: {', '.join(reduced)}. Use type=2, or "
            "join the factors into one."
        )


def _term_rows(
    fit: SingleFit, kind: int, test: MultivariateTest | None, data: Any, refittable: bool
) -> list[dict[str, Any]]:
    if fit.recipe.model != "ols" and not has_likelihood(fit):
        raise BetahatError(
            "anova tests the terms of ols, glm and logistic fits. For curves, compare nested "
            "fits, or use fit.test."
        )
    if (
        has_likelihood(fit)
        and refittable
        and kind < 3
        and fit.figures[0].get("se", "classical") == "classical"
        and not fit.recipe["firth"]
    ):
        return deviance_rows(fit, kind, data)
    if has_likelihood(fit) and (
        len(fit.estimates.values) > 1 or any(note.kind == "separation" for note in fit.notes)
    ):
        raise BetahatError(
            "This table needs Wald tests, which a multinomial or separated fit does not "
            "give. Use type=2, with classical errors and without by=."
        )
    estimates, figures = fit.estimates, fit.figures[0]
    hypotheses = Hypotheses(estimates, fit.design.coding.terms)
    if kind == 3:
        _warn_of_empty_cells(hypotheses)
    if len(estimates.values) > 1:
        return multivariate_rows(fit, hypotheses.effects, hypotheses.of_type(kind), test)
    rows = []
    for term, basis in hypotheses.of_type(kind):
        df, squares, statistic = None, np.nan, np.nan
        if basis is not None and (df := basis.shape[1]):
            effects = basis.T @ hypotheses.effects[:, 0]
            squares = float(effects @ effects)
            statistic = compute_wald_statistic(hypotheses.covariance, (basis, effects), term.label)
            statistic /= df
        p_value = float(f_p_value(statistic, df or 1, estimates.df))
        rows.append(_row(term.label, df, squares, statistic, p_value))
    if has_likelihood(fit):
        return [_wald_row(row, estimates.df) for row in rows]
    return [*rows, _row("Residual", figures["df_resid"], float(figures["rss"]), np.nan, np.nan)]


def _wald_row(row: dict[str, Any], df_resid: float) -> dict[str, Any]:
    test, statistic = (
        ("Wald F", row["statistic"])
        if np.isfinite(df_resid)
        else ("Wald", row["statistic"] * (row["df"] or 1))
    )
    return {
        "term": row["term"],
        "df": row["df"],
        "test": test,
        "statistic": statistic,
        "p_value": row["p_value"],
    }


def _row(
    term: str, df: int | None, squares: float, statistic: float, p_value: float
) -> dict[str, Any]:
    mean = squares / df if df else np.nan
    return {
        "term": term,
        "df": df,
        "sum_sq": squares,
        "mean_sq": mean,
        "statistic": statistic,
        "p_value": p_value,
    }
