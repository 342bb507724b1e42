"""The design as a matrix, for the methods that need its rows and not only its moments."""

from dataclasses import replace
from typing import Any

import numpy as np
lazy from scipy import sparse

from betahat.core.arrays import Floats
from betahat.numerics.block import Block, design_columns
from betahat.numerics.layout import Layout

# With more columns for factors' levels than this, zeros are not stored.
_MOST_DENSE_LEVELS = 256


def has_intercept(layout: Layout) -> bool:
    return bool(layout.predictors and layout.pick[0] == layout.starts[-1])


def is_mostly_zeros(layout: Layout) -> bool:
    return bool(layout.sparse) or layout.starts[-1] > max(_MOST_DENSE_LEVELS, 2 * layout.width)


def with_constant(layout: Layout) -> Layout:
    """The layout whose first design column is the constant, whether or not the model has it."""
    if has_intercept(layout):
        return layout
    # The constant anchors every plain value that lacks an anchor, so that those can be shifted.
    loose = np.setdiff1d(np.flatnonzero(layout.pick > layout.starts[-1]), layout.anchored)
    return replace(
        layout,
        pick=np.append(layout.starts[-1], layout.pick),
        signed_columns=layout.signed_columns + 1,
        anchored=np.append(layout.anchored, loose) + 1,
        anchors=np.append(layout.anchors + 1, np.zeros_like(loose)),
    )


def dense_predictors(block: Block, layout: Layout) -> Floats:
    """A row for each predictor but the intercept. The block need not have its responses."""
    own = replace(layout, width=block.width, pick=layout.pick[: layout.predictors], responses=0)
    values, first = block.values(), int(has_intercept(layout))
    if not layout.starts[-1] and np.array_equal(
        own.pick[first:], np.arange(1, len(own.pick) + 1 - first)
    ):
        return values[1 : len(own.pick) + 1 - first]
    return design_columns(block, own, values)[first:]


def cell_columns(block: Block, layout: Layout, values: Floats) -> list[Any]:
    """For each grouping, its full columns as a sparse matrix."""
    found, rows = [], np.arange(block.size)
    for (cells, used), codes in zip(layout.groupings, block.codes, strict=True):
        places = (codes * len(used) + np.arange(len(used))[:, None]).ravel()
        entries = (values[list(used)].ravel(), (np.tile(rows, len(used)), places))
        found.append(sparse.csr_array(entries, shape=(block.size, cells * len(used))))
    return found


def sparse_predictors(block: Block, layout: Layout) -> Any:
    """As `dense_predictors`, without storing zeros."""
    values, count = block.values(), layout.predictors
    parts = cell_columns(block, layout, values) + [block.sparse] * bool(layout.sparse)
    full = sparse.hstack([*parts, sparse.csr_array(values.T)], format="csc").T
    chosen = full[layout.pick[:count]]
    if len(layout.signs):
        entries = (layout.signs, (layout.signed_columns, layout.signed_full))
        chosen = chosen + sparse.csr_array(entries, (count, full.shape[0])) @ full
    return chosen[int(has_intercept(layout)) :]
