"""Analysis of deviance: each term's likelihood-ratio test, from fits without it."""

from dataclasses import replace
from typing import Any

import numpy as np

from betahat.assess.nested import deviance_test
from betahat.core.errors import BetahatError
from betahat.formula.terms import Term, term_label
from betahat.models.registry import refit
from betahat.results.degeneracy import has_converged
from betahat.results.single import SingleFit


def has_likelihood(fit: SingleFit) -> bool:
    return fit.recipe.model == "glm" or (
        fit.recipe.model == "classify" and fit.recipe["method"] == "logistic"
    )


def _get_figures(fit: SingleFit) -> dict[str, Any]:
    own = fit.figures[0]
    return own if has_converged(own, fit.estimates) else own | {"deviance": np.nan}


def deviance_rows(fit: SingleFit, kind: int, data: Any) -> list[dict[str, Any]]:
    spec, source = fit.design.spec, fit.training_source(data)
    if data is None:
        fit.training_values(None, "fitted")
    # A smaller model still needs these, so that it drops the same rows.
    spec = replace(spec, required=(*spec.required, *spec.variables))
    recipe = fit.recipe
    if np.isfinite(theta := fit.figures[0].get("theta", np.nan)):
        recipe = replace(recipe, options=recipe.options | {"theta": theta})
    elif np.isinf(theta):
        recipe = replace(recipe, options=recipe.options | {"family": "poisson"})
    known = {frozenset(spec.terms): _get_figures(fit)}

    def figures(terms: list[Term]) -> dict[str, Any]:
        if not terms and not spec.intercept:
            return {"deviance": np.nan, "rank": 0}
        if frozenset(terms) not in known:
            smaller = refit(recipe, replace(spec, terms=tuple(terms)), source)
            assert isinstance(smaller, SingleFit)
            known[frozenset(terms)] = _get_figures(smaller)
        return known[frozenset(terms)]

    if not spec.terms:
        raise BetahatError("The model has no terms to test.")
    rows = []
    for place, term in enumerate(spec.terms):
        own = {node.text for node in term}
        others = (
            list(spec.terms[:place])
            if kind == 1
            else [t for t in spec.terms if not own <= {node.text for node in t}]
        )
        small, big = figures(others), figures([t for t in spec.terms if t is term or t in others])
        df, gain = (
            big["rank"] - small["rank"],
            float(np.maximum(small["deviance"] - big["deviance"], 0)),
        )
        statistic, p_value = deviance_test(gain, df, fit, term_label(term))
        test = "likelihood ratio" if np.isinf(fit.estimates.df) else "F"
        rows.append(
            {
                "term": term_label(term),
                "df": df,
                "deviance": gain,
                "test": test,
                "statistic": statistic,
                "p_value": p_value,
            }
        )
    return rows
