"""Plots of a fit's estimates and paths."""

from typing import Any, cast

import numpy as np

from betahat.core.errors import BetahatError
from betahat.reporting.canvas import GREY, Axes, colour, entry, label, literal, points, ticks
from betahat.reporting.view import View
from betahat.results.components import Components
from betahat.results.predictor import Request
from betahat.results.single import SingleFit

_MOST_TERMS = 30
_AXES = ("penalty", "components", "size", "iteration")


def coefficients(ax: Axes, views: dict[str, View]) -> None:
    series: dict[str, dict[str, Any]] = {}
    for name, view in views.items():
        terms = view.fit.terms
        alone = set(terms["term"]) == {"Intercept"}
        for *keys, term, estimate, _, _, _, low, high in terms.head(20_000).rows():
            if (alone or term != "Intercept") and estimate:
                series.setdefault(" ".join(map(str, filter(None, [name, *keys]))), {})[term] = (
                    estimate,
                    low,
                    high,
                )
    series = dict(list(series.items())[:8])
    names = list(dict.fromkeys(term for own in series.values() for term in own))
    more, names = (
        f" (the first {_MOST_TERMS} of {len(names):,})" * (len(names) > _MOST_TERMS),
        names[:_MOST_TERMS],
    )
    for i, (name, own) in enumerate(series.items()):
        x, low, high = np.array([own.get(term, [None] * 3) for term in names], float).T
        y = np.arange(len(names)) + 0.6 * ((i + 0.5) / len(series) - 0.5)
        ax.errorbar(
            x, y, xerr=np.abs([x - low, high - x]), fmt="o", ms=4, color=colour(i), **entry(name)
        )
    ax.axvline(0, color=GREY, lw=1)
    ticks(ax.yaxis, names)
    ax.set_ylim(max(len(names), 1) - 0.4, -0.6)
    label(ax, "Estimates" + more, "estimate", "")


def _path(view: View, column: str | None = None) -> tuple[dict[str, Any], str]:
    path = getattr(view.fit, "tables", {}).get("path", {})
    name = next((name for name in _AXES if name in path), None)
    if name is None or (column is not None and column not in path):
        raise BetahatError(
            f"This fit has no {'cross-validated ' * (column == 'cv_error')}path to plot."
        )
    return path, name


def _mark_choice(ax: Axes, view: View, name: str) -> None:
    value = view.fit.figures[0][name]  # type: ignore[attr-defined]
    ax.axvline(value, color=GREY, ls="--", lw=1)
    if name == "penalty":
        ax.set_xscale("log")
    else:
        ax.xaxis.get_major_locator().set_params(integer=True)


def path(ax: Axes, view: View) -> None:
    own, name = _path(view)
    if name == "iteration":
        return risk(ax, view)
    steps, names = getattr(view.fit, "steps", None), view.design.coding.names
    if steps is None:
        for i, criterion in enumerate(("aic", "bic")):
            ax.plot(
                own[name], own[criterion], "o-", ms=4, color=colour(i), **entry(criterion.upper())
            )
    else:
        slopes = np.flatnonzero(steps.columns >= view.design.spec.intercept)
        sizes = cast(SingleFit, view.fit).estimates.sizes
        values = steps.values[:, 0, slopes] * (1 if sizes is None else sizes[steps.columns[slopes]])
        for rank, i in enumerate(np.argsort(-np.abs(values).mean(axis=0))[:200]):
            style = (
                {"color": colour(rank), **entry(names[steps.columns[slopes[i]]])}
                if rank < 8
                else {"color": "#c4c8cf", "lw": 0.7, "zorder": 1}
            )
            ax.plot(own[name], values[:, i], **style)
    _mark_choice(ax, view, name)
    return label(
        ax, "Path", name, "criterion" if steps is None else "effect of one standard deviation"
    )


def cv(ax: Axes, view: View) -> None:
    own, name = _path(view, "cv_error")
    x, y, errors = (np.array(own[column]) for column in (name, "cv_error", "cv_std_error"))
    ax.plot(x, y, color=colour(0))
    ax.fill_between(x, y - errors, y + errors, color=colour(0), alpha=0.18, lw=0)
    _mark_choice(ax, view, name)
    label(ax, "Cross-validation", name, "held-out error, with its standard error")


def risk(ax: Axes, view: View) -> None:
    own, name = _path(view, "risk")
    ax.plot(own[name], own["risk"], "o-" if len(own[name]) < 50 else "-", color=colour(0))
    ax.xaxis.get_major_locator().set_params(integer=True)
    label(ax, "Descent of the risk", name, "empirical risk")


def _components(view: View) -> Components:
    if not isinstance(view.fit, Components):
        raise BetahatError("This plot is for a fit from pca, kernel_pca or autoencoder.")
    return view.fit


def scree(ax: Axes, view: View) -> None:
    fit = _components(view)
    own = fit.path.head(30)
    kept = own["component"].to_numpy() <= len(fit.variances)
    ax.bar(
        own["component"],
        own["share" if "share" in own.columns else "variance"],
        color=np.where(kept, colour(0), "#c4c8cf"),
    )
    if "cumulative" in own.columns:
        ax.plot(
            own["component"], own["cumulative"], "o-", ms=4, color=colour(1), **entry("cumulative")
        )
    ax.xaxis.get_major_locator().set_params(integer=True)
    label(
        ax, "Scree", "component", "share of the variance" if "share" in own.columns else "variance"
    )


def biplot(ax: Axes, view: View) -> None:
    fit = _components(view)
    if len(fit.variances) < 2:
        raise BetahatError("A biplot needs two components.")
    scores = fit.score(view.batch, Request(details=False)).scores.prediction[:2]
    points(ax, *scores)
    arrows = fit.loadings[:, :2]
    arrows *= 0.75 * np.abs(scores).max(axis=1).min() / np.abs(arrows).max()
    placed, gap = list[Any](), np.ptp(scores, axis=1) * [0.15, 0.04]
    for i in np.argsort(-np.hypot(*arrows.T))[:12]:
        spot = arrows[i] * 1.03
        while any((np.abs(spot - other) < gap).all() for other in placed):
            spot[1] -= gap[1] / 4
        placed.append(spot)
        ax.annotate("", arrows[i], (0, 0), arrowprops={"arrowstyle": "->", "color": colour(1)})
        side = "left" if arrows[i, 0] >= 0 else "right"
        ax.text(
            *spot,
            literal(fit.estimates.names[i], 24),
            color=colour(1),
            fontsize=8.5,
            ha=side,
            va="center",
        )
    ax.update_datalim(arrows * 1.3)
    ax.autoscale_view()
    label(ax, "Biplot" + view.remark, *fit.design.outputs[:2])
