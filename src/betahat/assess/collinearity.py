"""How far the predictors move together. The estimates' covariance says it all, without the rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from betahat.core.arrays import Floats, Ints
from betahat.core.errors import BetahatError
from betahat.core.threads import computing
from betahat.numerics.cholesky import row_norms
from betahat.results.fit import Fit
from betahat.results.single import SingleFit
from betahat.results.tables import table, table_of_rows


@dataclass(frozen=True)
class Columns:
    """The columns that have estimates, as unit vectors with the same angles between them."""

    places: Ints
    vectors: Floats

    @classmethod
    def of(cls, fit: Any, centred: bool) -> Columns:
        if (
            not isinstance(fit, SingleFit)
            or fit.estimates.covariance is None
            or fit.design.spec.numeric
        ):
            raise BetahatError(
                "Collinearity is measured on one linear fit that has standard errors."
            )
        covariance, constant = fit.estimates.covariance, fit.design.coding.constant
        known = covariance.root.any(axis=1)
        places, root = covariance.covered[known], covariance.root[known]
        if centred and constant is not None and fit.design.spec.intercept:
            places, root = places[places > 0], root[places > 0]
        # The root's rows are the dual basis of the columns, after any that are left out.
        vectors = np.linalg.pinv(root / row_norms(root)[:, None], 0).T if len(root) else root
        return cls(places, vectors / row_norms(vectors)[:, None])

    def among(self, columns: Any) -> Ints:
        return np.flatnonzero(np.isin(self.places, columns))

    def correlation(self, first: Ints, second: Ints) -> float:
        """The usual one for single columns, and otherwise the greatest canonical one."""
        if len(first) == len(second) == 1:
            return float(self.vectors[first[0]] @ self.vectors[second[0]])
        a, b = (np.linalg.qr(self.vectors[own].T)[0] for own in (first, second))
        return float(np.linalg.norm(a.T @ b, 2))

    def inflation(self, groups: dict[str, Ints]) -> dict[str, tuple[float, list[str]]]:
        """Fox and Monette's (1992) factor for each group among the others, and its partners."""
        if not groups:
            return {}
        bases = [np.linalg.qr(self.vectors[own].T)[0] for own in groups.values()]
        duals = np.linalg.pinv(np.hstack(bases), 0)
        sizes = [len(own) for own in groups.values()]
        starts, lengths = np.cumsum([0, *sizes[:-1]]), row_norms(duals)
        partial = np.abs(duals @ duals.T / lengths / lengths[:, None])
        ties = np.maximum.reduceat(np.maximum.reduceat(partial, starts), starts, axis=1)
        names, found = list(groups), {}
        for i, own in enumerate(np.split(duals, starts[1:])):
            factor = float(np.prod(np.linalg.svd(own, compute_uv=False) ** 2))
            others = [j for j in np.argsort(-ties[i], kind="stable") if j != i]
            close = [j for j in others if ties[i, j] >= min(0.3, ties[i, others[0]] / 2)]
            found[names[i]] = factor, [names[j] for j in close[:5] if factor >= 1.5]
        return found


def vif(fit: Fit) -> pl.DataFrame:
    """A row for each term: how many times its variance is inflated by the other terms.

    For a term with several columns, `vif` is the generalised factor. `se_ratio`, its root of order
    2*df, is comparable between terms: how many times wider an interval is than if the terms were
    unrelated. An aliased term's is infinite.
    """
    with computing():
        columns = Columns.of(fit, centred=True)
        assert isinstance(fit, SingleFit)
        spans = {
            term.label: np.arange(term.columns.start, term.columns.stop)
            for term in fit.design.coding.terms
            if term.variables and term.width
        }
        if len(spans) == 1 and fit.design.spec.terms[0][0].label == next(iter(spans)):
            (term,) = (term for term in fit.design.coding.terms if term.variables)
            if not term.factors and not term.variables[0].node.children:
                spans = {fit.estimates.names[i]: np.array([i]) for i in spans[term.label]}
        groups = {label: columns.among(own) for label, own in spans.items()}
        found = columns.inflation({label: own for label, own in groups.items() if len(own)})
    if not spans:
        raise BetahatError("The model has no terms but the intercept.")
    rows = []
    for label, own in spans.items():
        factor, partners = found.get(label, (np.nan, []))
        covered = np.isin(own, fit.estimates.covariance.covered).all()  # type: ignore[union-attr]
        factor = np.inf if covered and len(groups[label]) < len(own) else factor
        figures = {"vif": factor, "df": len(own), "se_ratio": factor ** (0.5 / len(own))}
        rows.append({"term": label, **figures, "moves_with": ", ".join(partners)})
    return table_of_rows(rows)


def condition_indices(fit: Fit) -> pl.DataFrame:
    """Belsley's (1991) table: a row for each singular value of the uncentred unit columns, with the
    share of each term's variance that is due to it. Terms with large shares in a row whose `index`
    is over 30 are nearly dependent."""
    with computing():
        columns = Columns.of(fit, centred=False)
        assert isinstance(fit, SingleFit)
        left, values, _ = np.linalg.svd(columns.vectors, full_matrices=False)
        shares = (left / values) ** 2
        shares /= shares.sum(axis=1, keepdims=True)
    names = [f"share_{fit.estimates.names[i]}" for i in columns.places]
    return table({"index": values[0] / values} | dict(zip(names, shares, strict=True)))
