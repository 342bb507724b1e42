"""Expressions in a fit's terms: hypotheses, and derived quantities by the delta method."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, near_matches
from betahat.core.notes import warn
from betahat.design.evaluation import Evaluator, is_learnt
from betahat.design.functions import CONSTANTS, require_known_functions
from betahat.design.values import as_number
from betahat.formula.calculus import derivative, total
from betahat.formula.parser import parse_expression
from betahat.formula.tree import IDENTIFIER, Items, Name, Node, Operation, quoted
from betahat.numerics.distributions import f_p_value
from betahat.results.degeneracy import compute_wald_statistic
from betahat.results.estimates import Covariance, Estimates, inference

_BACKTICKED = r"`(?:\\.|[^`\\])*`"


def _parse(text: Any, names: Sequence[str], role: str) -> Node:
    """Term names such as `x:g[T.b]` may stand as they are printed, and `=` compares."""
    if not isinstance(text, str):
        raise BetahatError(f"{role} must be text, not {type(text).__name__}.")
    awkward = [name for name in names if name in text and not re.fullmatch(IDENTIFIER, name)]
    awkward.sort(key=len, reverse=True)
    known = "|".join(rf"(?<![\w.]){re.escape(name)}(?![\w\[])" for name in awkward) or "(?!)"

    def spelt(match: re.Match[str]) -> str:
        return (
            quoted(match["term"], "`") if match["term"] else "==" if match["equals"] else match[0]
        )

    pattern = (
        rf"{_BACKTICKED}|(?P<term>{known})|(?P<equals>(?<![=<>!])=(?!=))|(?P<odd>[\w.]+\[[^\]]*\])"
    )
    for match in re.finditer(pattern, text):
        if match["odd"]:
            raise BetahatError(
                f"The fit has no term {match['odd']!r}. {near_matches(match['odd'], names[:5000])}"
            )
    lookup = set(names)
    tree = parse_expression(f"[{re.sub(pattern, spelt, text)}]", role)
    tree = tree.substituted(
        lambda node: Name(node.label) if node.names and node.label in lookup else None
    )
    require_known_functions([tree])
    for name in tree.names:
        if name not in lookup and name not in CONSTANTS:
            raise BetahatError(f"The fit has no term {name!r}. {near_matches(name, names[:5000])}")
    if not isinstance(tree, Items) or not tree.operands or any(map(is_learnt, tree.walk())):
        raise BetahatError(f"{role} must be arithmetic on the fit's terms, not {text!r}.")
    return tree


def _linearised(trees: Sequence[Node], estimates: Estimates, key: int) -> tuple[Floats, Floats]:
    """Each tree's value at the estimates, and its gradient."""
    places = {name: i for i, name in enumerate(estimates.names)}
    values, gradients = np.empty(len(trees)), np.zeros((len(trees), len(places)))
    for i, tree in enumerate(trees):
        point = {name: estimates.values[key, places[name]] for name in tree.names if name in places}
        if lacking := [name for name, value in point.items() if np.isnan(value)]:
            raise BetahatError(f"The term {lacking[0]!r} has no estimate; the fit's notes say why.")
        evaluate = Evaluator(point, {}, precise=False)
        values[i] = as_number(evaluate(tree))
        for name in point:
            gradients[i, places[name]] = as_number(evaluate(derivative(tree, name)))
    gradients[~np.isfinite(values)] = np.nan
    if estimates.null is not None and estimates.sizes is not None:
        shares = np.abs(estimates.null) * estimates.sizes
        null = np.where(shares > 1e-9 * shares.max(axis=1, keepdims=True), estimates.null, 0)
        if (np.abs(gradients @ null.T) > 1e-7 * np.abs(gradients) @ np.abs(null.T)).any():
            warn("This is not estimable: it holds only with the aliased terms taken as zero.")
    return values, gradients


def covariance_of(estimates: Estimates) -> Covariance:
    if estimates.covariance is None or not estimates.testable:
        raise BetahatError("This fit has no standard errors, so it cannot test or derive anything.")
    return estimates.covariance


def _get_test_covariance(estimates: Estimates) -> Covariance:
    covariance = covariance_of(estimates)
    if estimates.is_selected:
        warn("The same rows chose these terms, so this p-value and interval are optimistic.")
    return covariance


def _key_column(estimates: Estimates, key: int) -> dict[str, Any]:
    return {estimates.key_name: estimates.keys[key]} if estimates.key_name else {}


def _texts(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) and given else [given]


def derived_rows(estimates: Estimates, expressions: Any, level: float) -> list[dict[str, Any]]:
    covariance, rows = _get_test_covariance(estimates), []
    for key in range(len(estimates.values)):
        for text in _texts(expressions):
            trees = _parse(text, estimates.names, "A derived quantity").children
            values, gradients = _linearised(trees, estimates, key)
            columns = inference(
                values,
                covariance.errors(covariance.coordinates(gradients), key),
                np.array([estimates.get_df(row[None]) for row in gradients]),
                level,
            )
            for i, tree in enumerate(trees):
                label = {"term": text if len(trees) == 1 else tree.text}
                rows.append(
                    _key_column(estimates, key)
                    | label
                    | {n: float(c[i]) for n, c in columns.items()}
                )
    return rows


def _differences(node: Node) -> list[Node]:
    """What a hypothesis says is zero."""
    if isinstance(node, Items) or (isinstance(node, Operation) and node.symbol == "&"):
        return [difference for child in node.children for difference in _differences(child)]
    if isinstance(node, Operation) and node.symbol == "==":
        return [total([(1, node.operands[0]), (-1, node.operands[1])])]
    if isinstance(node, Operation) and node.symbol in ("<", "<=", ">", ">=", "!=", "|"):
        raise BetahatError(f"A hypothesis is an equation, as in 'x = 2*z'; {node.text} is not.")
    return [node]


def _independent(values: Floats, gradients: Floats, text: str) -> list[int]:
    """The hypotheses that do not follow from earlier ones."""
    scales = np.abs(gradients).max(axis=0)
    rows = gradients[:, scales > 0] / scales[scales > 0]
    kept: list[int] = []
    for i, row in enumerate(rows):
        mixture = np.linalg.lstsq(rows[kept].T, row)[0]
        if np.linalg.norm(row - mixture @ rows[kept]) > 1e-10 * np.linalg.norm(row):
            kept.append(i)
        elif abs(values[i] - mixture @ values[kept]) > 1e-8 * (
            abs(values[i]) + np.abs(mixture) @ np.abs(values[kept])
        ):
            raise BetahatError(f"The hypothesis {text!r} contradicts itself.")
    if not kept:
        raise BetahatError(f"The hypothesis {text!r} says nothing about any term.")
    return kept


def test_rows(estimates: Estimates, hypotheses: Any) -> list[dict[str, Any]]:
    covariance, texts = _get_test_covariance(estimates), _texts(hypotheses)
    trees = [
        tree
        for text in texts
        for tree in _differences(_parse(text, estimates.names, "A hypothesis"))
    ]
    rows, text = [], ", ".join(texts)
    for key in range(len(estimates.values)):
        values, gradients = _linearised(trees, estimates, key)
        if not (np.isfinite(values).all() and np.isfinite(gradients).all()):
            raise BetahatError(f"The hypothesis {text!r} is undefined at the estimates.")
        kept = _independent(values, gradients, text)
        coordinates = covariance.coordinates(gradients[kept])
        orthonormal = covariance.orthonormalize(coordinates, values[kept])
        statistic = compute_wald_statistic(covariance, orthonormal, text, key)
        single, df = len(kept) == 1, estimates.get_df(gradients[kept])
        exact = np.isfinite(df)
        rows.append(
            _key_column(estimates, key)
            | {
                "hypothesis": text,
                "estimate": float(values[kept[0]]) if single else np.nan,
                "std_error": float(covariance.errors(coordinates, key)[0]) if single else np.nan,
                "test": "F" if exact else "chi-squared",
                "statistic": statistic / len(kept) if exact else statistic,
                "df": len(kept),
                "df_resid": (int(df) if df % 1 == 0 else df) if exact else None,
                "p_value": float(f_p_value(statistic / len(kept), len(kept), df)),
            }
        )
    return rows
