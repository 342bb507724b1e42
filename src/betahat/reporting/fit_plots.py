"""Plots of a fit among its data."""

from typing import Any

import numpy as np

from betahat.core.errors import BetahatError, near_matches
from betahat.data.columns import Labels
from betahat.design.evaluation import Evaluator
from betahat.design.values import as_number
from betahat.reporting.canvas import GREY, Axes, colour, entry, label, points, ticks
from betahat.reporting.view import View
from betahat.results.predictor import Request, Scores

_MOST_LINES = 8


def _curves(view: View, scores: Scores) -> list[tuple[str, Any, Any, Any]]:
    """A name, values and interval for each line that the scores make."""
    if view.fit.classes is not None:
        return [(name, values, None, None) for name, values in scores.details.items()][:_MOST_LINES]
    count = len(scores.prediction) if view.design.outputs else 1
    return [
        (
            view.design.outputs[i] if count > 1 else "",
            *(p if p is None else p[i] for p in (scores.prediction, scores.lower, scores.upper)),
        )  # type: ignore[misc]
        for i in range(count)
    ]


def _draw(ax: Axes, view: View, x: Any, scores: Scores, name: str, shade: int) -> int:
    for own, values, lower, upper in _curves(view, scores):
        ax.plot(x, values, color=colour(shade), **entry(" ".join(filter(None, (name, own)))))
        if lower is not None:
            ax.fill_between(x, lower, upper, color=colour(shade), alpha=0.18, lw=0)
        shade += 1
    return shade


def _observed_and_predicted(ax: Axes, views: dict[str, View]) -> None:
    for i, (name, view) in enumerate(views.items()):
        points(ax, view.at_rows(view.fitted), view.actual, colour(i), **entry(name))
    ax.axline((np.nanmean(view.actual),) * 2, slope=1, color=GREY, lw=1)
    label(ax, "Observed against predicted" + view.remark, "predicted", view.response)


def fit(ax: Axes, views: dict[str, View]) -> None:
    """Along the one numeric input if there is one, with a line for each level of one factor."""
    view = next(iter(views.values()))
    if view.fit.classes is not None or not view.design.responses:
        raise BetahatError(f"A fit from {view.fit.recipe.model} has no numeric response to plot.")
    numbers = [name for name, factor in view.inputs.items() if not factor]
    factors = [name for name, factor in view.inputs.items() if factor]
    simple = (
        len(numbers) == 1 and len(factors) <= (len(views) == 1) and not view.design.spec.offsets
    )
    alike = all(
        set(v.fit.needed_columns()) == set(view.inputs) and v.response == view.response
        for v in views.values()
    )
    if not (simple and alike) or (factors and len(view.levels(factors[0])[1]) > _MOST_LINES):
        return _observed_and_predicted(ax, views)
    (name,), shade = numbers, 0
    x, sigma = view.axis(name), view.number("sigma")
    if factors:
        labels, names = view.levels(factors[0])
        for i, level in enumerate(names):
            own, grid = labels.codes == i, view.grid(name, labels.codes == i)
            points(ax, x[own], view.actual[own], colour(shade))
            setting = Labels(np.full(len(grid), i), labels.levels)
            shade = _draw(
                ax, view, grid, view.scores({name: grid, factors[0]: setting}), level, shade
            )
    else:
        points(ax, x, view.actual)
        for title, own_view in views.items():
            grid = view.grid(name)
            shade = _draw(ax, own_view, grid, own_view.scores({name: grid}), title, shade)
    if sigma is not None and len(x) <= 400:
        ax.errorbar(x, view.actual, sigma, fmt="none", ecolor=GREY, elinewidth=0.8)
    if len(views) == 1 and not factors and view.predictor.has_noise:
        band = view.scores({name: grid}, "prediction")
        if (
            band.lower is not None
            and np.isfinite(band.lower).any()
            and not view.design.spec.numbers
        ):
            ax.plot(
                grid,
                band.lower[0],
                "--",
                color=colour(0),
                lw=0.9,
                **entry("interval for a new row"),
            )
            ax.plot(grid, band.upper[0], "--", color=colour(0), lw=0.9)  # type: ignore[index]
    return label(ax, "Fit" + view.remark, name, view.response)


def partial(ax: Axes, view: View, term: str) -> None:
    """The prediction as one input moves and the others stay typical, with each row's residual."""
    if term not in view.inputs:
        raise BetahatError(
            f"term={term!r} is not one of the inputs. {near_matches(term, view.inputs)}"
        )
    dotted = view.fit.classes is None and view.predictor.has_noise
    if view.inputs[term]:
        labels, names = view.levels(term)
        names, own = names[:30], labels.codes < 30
        x, column = (
            labels.codes + np.random.default_rng(0).uniform(-0.15, 0.15, len(labels)),
            labels,
        )
        scores = view.scores({term: Labels(np.arange(len(names)), labels.levels)})
        for i, (name, values, lower, upper) in enumerate(_curves(view, scores)):
            errors = None if lower is None else np.abs([values - lower, upper - values])
            ax.errorbar(
                range(len(names)), values, errors, fmt="o", color=colour(i), zorder=3, **entry(name)
            )
        ticks(ax.xaxis, names, slanted=True)
    else:
        x = column = view.axis(term)
        own, grid = np.ones(len(x), bool), view.grid(term)
        _draw(ax, view, grid, view.scores({term: grid}), "", 0)
    if dotted:
        alone = view.scores({term: column}, None).prediction[0]
        points(ax, x[own], (alone + view.actual - view.at_rows(view.fitted))[own])
    label(ax, "", term, view.response)


def density(ax: Axes, view: View) -> None:
    if view.fit.recipe.model != "density":
        raise BetahatError("kind='density' is for a fit from density.")
    node = view.design.spec.variables[0]
    x = as_number(Evaluator(view.batch.columns, view.design.states)(node))
    whole = bool((x == np.round(x)).all() and np.ptp(x) < 60)
    bins = (
        np.arange(x.min() - 0.5, x.max() + 1) if whole else int(np.clip(2 * len(x) ** 0.4, 8, 60))
    )
    ax.hist(
        x, bins, weights=view.number("weights"), density=True, color="#d1d5db", edgecolor="white"
    )
    order = np.argsort(x)
    scores = view.fit.score(view.batch.take(order), Request("confidence", view.fit.level))
    if len(view.inputs) == 1 and not node.children and not whole:
        x, order = view.grid(node.label), np.arange(300)
        scores.scores = view.scores({node.label: x})
    _draw(ax, view, x[order], scores.scores, "", 0)
    label(ax, "Fitted density", node.label, "density")
