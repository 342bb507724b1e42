"""Separation in the terms of a penalised GLM that have no penalty."""

from dataclasses import replace

import numpy as np

from betahat.core.arrays import Floats, Mask
from betahat.core.errors import listing
from betahat.core.notes import Note
from betahat.numerics.block import Block, Mapped, Passes
from betahat.numerics.combinations import extract_columns
from betahat.numerics.layout import Layout, plain_layout
from betahat.numerics.losses import Deviance
from betahat.numerics.minimising import minimise
from betahat.results.single import SingleFit

_MAX_COLUMNS = 2000


def _find_divergent(passes: Passes, layout: Layout, loss: Deviance, is_free: Mask) -> Floats | None:
    """A penalised coefficient is finite, so the free columns alone decide whether any diverges."""
    columns = np.flatnonzero(is_free)

    def change(block: Block) -> Block:
        values = [extract_columns(block, layout, columns), *block.responses(1)]
        return Block(block.rows, values, weights=block.weights, extras=block.extras)

    found = minimise(Mapped(passes, change), plain_layout(len(columns), 1), loss, 100).divergent
    if found is None:
        return None
    divergent = np.zeros((1, layout.predictors))
    divergent[:, columns] = found
    return divergent


def mark_separation(fit: SingleFit, passes: Passes, loss: Deviance, factors: Floats) -> SingleFit:
    """The fit with no estimate for a term that diverges. `factors` multiply the penalty of each
    column but the intercept."""
    design, first = fit.design, int(fit.design.spec.intercept)
    is_free = np.append(np.ones(first, bool), factors * fit.figures[0]["penalty"] == 0)
    can_diverge = loss.advantages(np.zeros(1), np.zeros((1, 1))) is not None
    if not (can_diverge and first < is_free.sum() <= _MAX_COLUMNS):
        return fit
    divergent = _find_divergent(passes, design.layout, loss, is_free)
    if divergent is None or (fit.recipe["nonnegative"] and (divergent[0, first:] < 0).any()):
        return fit
    names = [design.coding.names[i] for i in np.flatnonzero(divergent[0]) if i >= first]
    message = (
        f"There is separation: {listing(names)} can predict some rows perfectly and has no "
        "penalty, so it has no finite estimate. Give it a penalty."
    )
    values = np.where(divergent != 0, np.nan, fit.estimates.values)
    return replace(
        fit,
        estimates=replace(fit.estimates, values=values, divergent=divergent),
        notes=(*fit.notes, Note("separation", message, warning=True)),
    )
