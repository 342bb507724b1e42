"""`plot`: which picture suits a fit, and the figure that it is drawn on."""

import io
from collections.abc import Callable
from typing import Any, Literal, get_args

import matplotlib.axes
from matplotlib.figure import Figure

from betahat.assess.comparison import Fits, named
from betahat.assess.held_out import used_rows
from betahat.assess.working import is_diagnosable
from betahat.core.catalogue import MODULES
from betahat.core.errors import BetahatError, require_choice
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.reporting import estimate_plots, fit_plots, residual_plots, series_plots, tree_plot
from betahat.reporting.canvas import Axes
from betahat.reporting.view import View
from betahat.results.fit import Fit

Kind = Literal[
    "fit",
    "residuals",
    "qq",
    "scale_location",
    "leverage",
    "partial",
    "coefficients",
    "path",
    "cv",
    "scree",
    "biplot",
    "roc",
    "confusion",
    "risk",
    "density",
    "tree",
    "forecast",
    "acf",
    "pacf",
]
_OF_SEVERAL: dict[str, Callable[[Axes, dict[str, View]], None]] = {
    "fit": fit_plots.fit,
    "coefficients": estimate_plots.coefficients,
    "roc": residual_plots.roc,
}
_OF_ONE: dict[str, Callable[[Axes, View], None]] = {
    "residuals": residual_plots.residuals,
    "qq": residual_plots.qq,
    "scale_location": residual_plots.scale_location,
    "leverage": residual_plots.leverage,
    "confusion": residual_plots.confusion,
    "density": fit_plots.density,
    "path": estimate_plots.path,
    "cv": estimate_plots.cv,
    "risk": estimate_plots.risk,
    "scree": estimate_plots.scree,
    "biplot": estimate_plots.biplot,
    "tree": tree_plot.tree,
    "forecast": series_plots.forecast,
    "acf": series_plots.acf,
    "pacf": series_plots.pacf,
}
_WITHOUT_ROWS = ("tree", "forecast", "cv", "path", "risk", "scree", "coefficients")
_MOST_PANELS = 9


class Picture(Figure):
    """A figure that shows itself in a notebook, without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def kinds_for(fit: Fit, has_rows: bool) -> list[str]:
    """The plots that suit a fit, the most telling first."""
    model, path = fit.recipe.model, getattr(fit, "tables", {}).get("path", {})
    kinds = ["tree"] * (model == "model_tree" and hasattr(fit, "tables"))
    kinds += ["cv"] * ("cv_error" in path) + ["risk" if "risk" in path else "path"] * bool(path)
    if fit.design.has_components:
        kinds = ["scree", *["biplot"] * (len(fit.design.outputs) > 1)]
    elif model == "density":
        kinds = ["density"]
    elif model == "arima":
        kinds = (
            ["forecast", "acf", "pacf", "residuals", "qq"]
            if hasattr(fit, "tables")
            else ["forecast"]
        )
    elif fit.classes is not None:
        kinds += ["confusion", "roc", "partial"]
    elif "binomial" in str(fit.recipe["family"]).removeprefix("negative_binomial"):
        kinds += ["fit", "roc", "partial"] if len(fit.needed_columns()) == 1 else ["roc", "partial"]
    elif model != "stacked":
        kinds += ["fit", "residuals", "qq", "scale_location", *["leverage"] * is_diagnosable(fit)]
        kinds += ["partial"] * (len(fit.needed_columns()) > 1)
    if not fit.design.has_components:
        kinds.append("coefficients")
    return [kind for kind in kinds if has_rows or kind in _WITHOUT_ROWS]


def _panels(view: View, term: str | None, ax: Axes) -> Figure:
    if not view.design.responses or not (
        names := [term] if term is not None else list(view.inputs)[:_MOST_PANELS]
    ):
        raise BetahatError("Partial effects need a response, and inputs that are single columns.")
    if ax is not None:
        fit_plots.partial(ax, view, names[0])
        return ax.get_figure(root=True)
    across = 2 if len(names) == 4 else min(len(names), 3)
    down = -(-len(names) // across)
    figure = Picture((6.4 if across == 1 else 11, 3.0 * down + 0.8), layout="constrained")
    first = None
    for i, name in enumerate(names):
        own = figure.add_subplot(down, across, i + 1, sharey=first)
        fit_plots.partial(own, view, name)
        first = first or own
        own.set_ylabel(own.get_ylabel() * (i % across == 0))
    figure.suptitle("Partial effects, with the other inputs at typical values", fontsize=10.5)
    return figure


def require_rows_apply(fit: Fit, data: Any) -> None:
    if data is not None and fit.recipe.model not in MODULES:
        raise BetahatError("data does not apply to a stacked fit, which has no table of rows.")


def draw_figure(
    views: dict[str, View], kind: str, ax: Axes = None, term: str | None = None
) -> Figure:
    view = next(iter(views.values()))
    with computing():
        if kind == "partial":
            return _panels(view, term, ax)
        if ax is None:
            size = (10, 5) if kind == "tree" else (6.4, 4.2)
            ax = Picture(size, layout="constrained").add_subplot()
        if kind in _OF_SEVERAL:
            _OF_SEVERAL[kind](ax, views)
        else:
            _OF_ONE[kind](ax, view)
    return ax.get_figure(root=True)


@checks_options
def plot(
    fit: Fit | Fits,
    *,
    kind: Kind | None = None,
    ax: Any = None,
    term: str | None = None,
    data: Any = None,
) -> Figure:
    """Draw a fit, and return the matplotlib figure.

    Args:
        fit: A fit; or, for the kinds fit, coefficients and roc, a list or mapping of several.
        kind: By default, the plot that says most about this model.
        ax: Matplotlib axes to draw on, in place of a new figure.
        term: For partial, which it implies: the one input to show.
        data: The rows that were fitted, if the fit was saved or pickled.
    """
    require_choice("kind", kind, (*get_args(Kind), None))
    if term is not None:
        if not isinstance(term, str):
            raise BetahatError(f"term must be the name of one input, not {term!r}.")
        if (kind := kind or "partial") != "partial":
            raise BetahatError(f"term applies only to kind='partial', not kind={kind!r}.")
    if ax is not None and not isinstance(ax, matplotlib.axes.Axes):
        raise BetahatError(f"ax must be one matplotlib Axes, not a {type(ax).__name__}.")
    fits = named(fit)
    views = {name * (len(fits) > 1): View(own, data) for name, own in fits.items()}
    view = next(iter(views.values()))
    suited = kinds_for(view.fit, data is not None or view.fit.source is not None)
    chosen: str = kind or next((k for k in suited if len(views) == 1 or k in _OF_SEVERAL), "fit")
    if len(views) > 1 and chosen not in _OF_SEVERAL:
        raise BetahatError(f"kind={chosen!r} shows one fit. Pass each its own ax=.")
    if any(own.recipe.model == "stacked" for own in fits.values()) and chosen != "coefficients":
        raise BetahatError(
            "A stacked fit has no table of rows. Only its coefficients can be plotted."
        )
    for own in fits.values() if data is not None and chosen in _WITHOUT_ROWS else ():
        # These kinds may never read the rows, and so would accept any.
        require_rows_apply(own, data)
        with computing():
            used_rows(own, own.training_source(data))
    return draw_figure(views, chosen, ax, term)
