"""The formulas that might follow a curve which a fit misses, and their trials."""

from collections.abc import Callable
from functools import partial

import numpy as np

from betahat.assess.evidence import Evidence
from betahat.assess.remedies import Remedy, Trials
from betahat.design.design import Design
from betahat.formula.tree import Node
from betahat.numerics.faults import Pattern

_SPLINE_DFS = 2, 3, 5, 8, 12, 18, 27, 40
_ROWS_PER_DF = 20


def _list_functions(design: Design, node: Node) -> set[str]:
    """The texts of the numeric variables that are functions of the same columns as `node`."""
    return {
        variable.text
        for variable in design.variables.values()
        if variable.node.names == node.names and variable.levels is None
    }


def substitute_variable(design: Design, node: Node, replacement: str) -> list[str]:
    """The terms with `replacement` for every numeric function of `node`, in interactions too."""
    replaced, factors = _list_functions(design, node), {factor.text for factor in design.factors}
    terms: dict[frozenset[str], str] = {}
    for term in design.spec.terms:
        parts = dict.fromkeys(replacement if v.text in replaced else v.text for v in term)
        terms.setdefault(frozenset(parts), ":".join(parts))
    # A term in the variable and factors alone already spans its main effect.
    is_spanned = any(parts - factors == {replacement} for parts in terms)
    return [*terms.values(), *[replacement] * (not is_spanned)]


def _count_copies(design: Design, node: Node) -> int:
    """The number of design columns for each column of a basis that replaces `node`."""
    replaced, copies = _list_functions(design, node), {frozenset[str](): 1}
    for term in design.coding.terms:
        if widths := [v.width for v in term.variables if v.text in replaced]:
            others = frozenset(v.text for v in term.variables) - replaced
            copies[others] = term.width // int(np.prod(widths))
    return sum(copies.values())


def try_curve_remedies(
    trials: Trials, evidence: Evidence, curve: Pattern, has_logarithm: Callable[[Node], bool]
) -> list[Remedy]:
    design, spec = trials.fit.design, trials.spec
    first, last = (evidence.predictors.nodes.get(curve.key[index]) for index in (0, -1))
    if spec.encoded or first is None or last is None:
        return []

    def try_terms(name: str, terms: list[str]) -> list[Remedy]:
        return trials.predicting(name, partial(trials.recipe, formula=trials.formula(terms)))

    if len(curve.key) > 1:
        terms = [":".join(v.text for v in term) for term in (*spec.terms, (first, last))]
        return try_terms("An interaction", terms)
    max_df = min(
        len(np.unique(evidence.predictors.numbers[curve.key[0]])) - 1,
        max(evidence.effective_row_count // (_ROWS_PER_DF * _count_copies(design, first)), 3),
    )
    splines = [
        remedy
        for df in sorted({min(df, max_df) for df in _SPLINE_DFS if df <= 4 * len(curve.shape) + 4})
        for remedy in try_terms(
            f"A spline in {first.label}",
            substitute_variable(design, first, f"ns({first.text}, df={df})"),
        )
        if not trials.adds_aliased_terms(remedy)
    ]
    remedies = trials.select_simplest(splines)
    if has_logarithm(first):
        terms = substitute_variable(design, first, f"log({first.text})")
        remedies += try_terms(f"A log of {first.label}", terms)
    return remedies
