"""The one least-squares solver that every model calls."""

from betahat.core import limits
from betahat.core.errors import BetahatError
from betahat.numerics import tuning
from betahat.numerics.block import Passes
from betahat.numerics.ladder import climb
from betahat.numerics.layout import Indicators, Layout
from betahat.numerics.solution import Solution
lazy from betahat.numerics.absorbing import absorb


def _width(term: Indicators) -> int:
    return int(term.columns.stop - term.columns.start)


def absorbable(layout: Layout) -> list[Indicators]:
    """The terms to keep out of the moments, which would otherwise be too large."""
    if layout.predictors <= tuning.ABSORBING_COLUMNS:
        return []
    terms = [term for term in layout.indicators if _width(term) >= tuning.ABSORBED_LEVELS]
    if not terms or layout.starts[-1] in layout.pick:
        return terms
    complete = [t for t in layout.indicators if _width(t) == layout.groupings[t.grouping].cells]
    return [*terms, *(term for term in complete[:1] if term not in terms)] if complete else []


def require_room(layout: Layout, widest: str, absorbing: bool = True, outputs: int = 1) -> None:
    """Refuse a design whose moments would not fit. `widest` names the term to blame."""
    absorbed = absorbable(layout) if absorbing else []
    columns = len(layout.pick) - sum(map(_width, absorbed)) if absorbed else layout.full * outputs
    way_out = (
        f"Most come from {widest}. For a slope in each of many groups use by=; to merge rare "
        "levels use lump()."
    )
    if not absorbing and absorbable(layout):
        raise BetahatError(
            f"Only Newton's method for one output can absorb a factor of so many levels. {way_out}"
        )
    if columns > limits.DESIGN_COLUMNS:
        raise BetahatError(
            f"The model has {columns:,} columns, whose cross-products would take "
            f"{8 * columns**2 / 1e9:,.0f} GB; the limit is {limits.DESIGN_COLUMNS:,} columns. "
            f"{way_out}"
        )
    limits.require_memory(8.0 * 10 * columns**2, f"A model with {columns:,} columns", way_out)


def least_squares(passes: Passes, layout: Layout, rough: bool = False) -> Solution:
    """A `rough` solution settles the rank and the basis, but its coefficients only start a loop."""
    if terms := absorbable(layout):
        return absorb(passes, layout, terms)
    return climb(passes, layout, rough=rough)
