"""Plots of what a fit leaves, and of the classes that it gets wrong."""

import numpy as np
from scipy import special

from betahat.assess.influence import influence
from betahat.assess.sampling import largest
from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.numerics.faults import choose_unit
from betahat.reporting.canvas import (
    GREY,
    Axes,
    colour,
    entry,
    label,
    name_rows,
    points,
    ticks,
    trend,
)
from betahat.reporting.view import View


def _standardize(values: Floats) -> Floats:
    values = values / choose_unit(values)
    return values / (np.nanstd(values) or 1)


def residuals(ax: Axes, view: View) -> None:
    x, y = view.fitted, view.residuals
    points(ax, x[view.chosen], y[view.chosen])
    ax.axhline(0, color=GREY, lw=1)
    trend(ax, x, y)
    name_rows(ax, x, y, np.abs(y))
    label(
        ax,
        "Residuals" + view.remark,
        "fitted",
        "residual" if view.predictor.has_noise else "deviance residual",
    )


def scale_location(ax: Axes, view: View) -> None:
    y = np.sqrt(np.abs(_standardize(view.residuals)))
    points(ax, view.fitted[view.chosen], y[view.chosen])
    trend(ax, view.fitted, y)
    label(ax, "Scale and location" + view.remark, "fitted", "root of the scaled residual")


def qq(ax: Axes, view: View) -> None:
    y = np.sort(view.residuals[np.isfinite(view.residuals)])
    y, x = _standardize(y), special.ndtri((np.arange(len(y)) + 0.5) / len(y))
    ends = np.arange(min(len(y), 200))
    shown = np.unique([*ends, *(len(y) - 1 - ends), *np.linspace(0, len(y) - 1, 600).astype(int)])
    points(ax, x[shown], y[shown], colour(0))
    low, high = np.quantile(y, [0.25, 0.75])
    ax.axline((0, (low + high) / 2), slope=(high - low) / 1.349, color=GREY, lw=1)
    label(ax, "Normal Q-Q", "normal quantile", "scaled residual")


def leverage(ax: Axes, view: View) -> None:
    found = influence(view.fit, dfbetas=False, data=view.data)
    x, y, pull = (found[name].to_numpy() for name in ("leverage", "standardized", "cooks_d"))
    if not np.isfinite(y).any():
        raise BetahatError("kind='leverage' requires residuals, but the fit is exact.")
    shown = view.chosen | largest(x, 100) | largest(pull, 100)
    points(ax, x[shown], y[shown])
    ax.set(xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    grid = np.linspace(1e-9, min(ax.get_xlim()[1], 1), 200)
    contour = np.sqrt(0.5 * np.nansum(x) * (1 - grid) / grid)
    if contour.min() < np.abs(ax.get_ylim()).max():
        ax.plot(grid, contour, "--", color=colour(1), lw=1, **entry("Cook's distance 0.5"))
        ax.plot(grid, -contour, "--", color=colour(1), lw=1)
    name_rows(ax, x, y, pull)
    label(ax, "Leverage" + view.remark, "leverage", "standardised residual")


def roc(ax: Axes, views: dict[str, View]) -> None:
    for name, view in views.items():
        found = view.assessment
        if found.confusion is None:
            raise BetahatError("kind='roc' is for a classifier, or a binomial glm.")
        own = found.outcomes.take(found.outcomes.scorable)
        weights = 1 if own.weights is None else own.weights
        curves = [
            (name, own.actual[0], (own.prediction if own.details is None else own.details)[-1])
        ]
        if own.details is not None and len(own.details) > 2:
            classes = view.design.responses[0].levels.names[:8]  # type: ignore[union-attr]
            curves = [
                (f"{name} {c}".strip(), own.actual[0] == i, own.details[i])
                for i, c in enumerate(classes)
            ]
        for title, events, scores in curves:
            order = np.argsort(-scores)
            ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
            x, y = (
                np.append(0, np.cumsum((weights * part)[order])[ends])
                for part in (1 - events, events)
            )
            x, y, step = x / x[-1], y / y[-1], len(x) // 2000 + 1
            text = f"{title} AUC {np.trapezoid(y, x):.3f}".strip()
            ax.plot([*x[::step], 1], [*y[::step], 1], color=colour(len(ax.lines)), **entry(text))
    ax.plot([0, 1], [0, 1], color=GREY, lw=1)
    label(ax, "ROC on the training rows", "false positive rate", "true positive rate")


def confusion(ax: Axes, view: View) -> None:
    found = view.assessment.confusion
    if found is None:
        raise BetahatError("kind='confusion' is for a classifier, or a binomial glm.")
    counts, names = found.drop("actual").to_numpy(), found["actual"].to_list()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-300)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (i, j), count in np.ndenumerate(counts if len(counts) <= 12 else []):
        ax.text(
            j,
            i,
            f"{count:,.0f}",
            ha="center",
            va="center",
            color="white" if shares[i, j] > 0.6 else "black",
        )
    ticks(ax.xaxis, names[: counts.shape[1]], slanted=True)
    ticks(ax.yaxis, names)
    label(ax, "Confusion on the training rows", "predicted", "actual")
    ax.grid(False)
