"""Least squares to the accuracy promise, in as few passes as the problem allows.

1. Accumulate shifted moments in float64, factor them by Cholesky, and estimate the error.
2. While the promise is in doubt, replace the responses and the worst columns by what is left of
   them after the earlier columns, computed in double-double, and accumulate again. This is
   CholeskyQR2 (Fukaya and others, 2014) on only the columns that need it.
3. Polish a small problem with one step against its exact gradient.
"""

from dataclasses import replace

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.numerics import doubled, tuning
from betahat.numerics.attempt import EXTENDED_ROUNDOFF, Attempt, Norms, alias_tolerances
from betahat.numerics.basis import Basis
from betahat.numerics.block import Block, Passes, add_each, exact_design_columns
from betahat.numerics.doubled import Doubled
from betahat.numerics.layout import Layout
from betahat.numerics.moments import Moments
from betahat.numerics.solution import Solution, Whitening, residual_combinations

_MOST_PASSES = 16
_SAFE_SQUARES = 2.0**300


def accumulate(passes: Passes, basis: Basis) -> tuple[Moments, int]:
    """The moments of the working columns, and the number of rows."""
    moments, rows = passes.reduce(
        lambda block: (basis.moments(block), block.size),
        add_each,
        lambda summary: summary[0].is_finite(),
    )
    return moments, rows


def _in_range(gram: Floats, shift: Floats) -> bool:
    squares = gram.diagonal() + shift**2 * gram[0, 0]
    return bool(((squares < _SAFE_SQUARES) & (squares > 1 / _SAFE_SQUARES)).all())


def _recentred(basis: Basis, gram: Floats) -> Basis | None:
    """A basis with better shifts, if the sample's means were far from the true ones."""
    means = gram[0] / gram[0, 0] * basis.layout.shiftable
    off = (means * gram[0] > 0.9999 * gram.diagonal()) & (
        np.abs(means) > 1e-15 * np.abs(basis.shift)
    )
    return replace(basis, shift=basis.shift + means) if off.any() else None


def measure(basis: Basis, gram: Floats, matrix: Floats) -> Norms:
    """The design columns' norms, from the moments of a basis that replaces none of them."""
    layout = basis.layout
    shifts = basis.shift[layout.value_of[layout.anchored]]
    added = 2 * matrix[layout.anchors, layout.anchored] + shifts * matrix.diagonal()[layout.anchors]
    squares = matrix.diagonal() + np.bincount(layout.anchored, shifts * added, len(matrix))
    centred = layout.per_column(gram.diagonal() - gram[0] ** 2 / gram[0, 0])
    lengths = np.sqrt(np.maximum([squares, centred], 0))
    return Norms(lengths[0], lengths[1], float(np.sqrt(gram[0, 0])))


def first_moments(passes: Passes, layout: Layout) -> tuple[Basis, Moments, int, int]:
    """Moments that are in range and well centred: the basis, they, the rows and the passes."""
    basis = Basis.centred(layout, passes.sample())
    moments, rows = accumulate(passes, basis)
    count = 1
    if not _in_range(moments.gram, basis.shift):
        basis = Basis.rescaled(layout, passes)
        moments, rows = accumulate(passes, basis)
        count += 2
    for _ in range(2):
        if not (better := _recentred(basis, moments.gram)):
            break
        basis, moments, count = better, accumulate(passes, better)[0], count + 1
    return basis, moments, rows, count


def _choose_aliased(attempt: Attempt) -> dict[int, Floats] | None:
    """The columns that `layout.precedence` leaves without an estimate, each with its combination
    that is zero; None if they are the ones already aliased."""
    precedence = attempt.basis.layout.precedence
    if precedence is None or not attempt.aliased:
        return None
    null, sizes = np.array(list(attempt.aliased.values())), attempt.norms.uncentred
    # A column of zeros is aliased in any order.
    null = null[sizes[list(attempt.aliased)] > 0]
    floors = 1e-13 * np.abs(null * sizes).max(axis=1)
    is_free, pivots = np.ones(len(null), bool), {}
    for column in precedence[::-1].tolist():
        if not is_free.any():
            break
        shares = np.abs(null[:, column]) * sizes[column] / floors * is_free
        if shares.max() > 1e4:
            pivots[column] = row = int(shares.argmax())
            is_free[row], divisor = False, null[row, column]
            null[row], floors[row] = null[row] / divisor, floors[row] / abs(divisor)
            others = np.flatnonzero(null[:, column])
            others = others[others != row]
            floors[others] += np.abs(null[others, column]) * floors[row]
            null[others] -= np.outer(null[others, column], null[row])
    if is_free.any() or pivots.keys() <= attempt.aliased.keys():
        return None
    return {column: null[row] for column, row in pivots.items()}


def climb(
    passes: Passes, layout: Layout, outer: Norms | None = None, rough: bool = False
) -> Solution:
    """Solve for every response. `outer` gives the norms that the columns had before they were
    projected, by which to judge whether anything is left of them."""
    basis, moments, rows, count = first_moments(passes, layout)
    matrix = moments.matrix(layout)
    if layout.sparse and not np.isfinite(matrix).all():
        raise BetahatError("The sparse matrix holds values too large to square. Rescale it.")
    norms = measure(basis, moments.gram, matrix)
    if outer is not None and outer.slack is not None:
        scaled = np.ldexp([outer.uncentred, outer.centred, outer.slack], -basis.column_exponents)
        norms = Norms(scaled[0], scaled[1], norms.constant, scaled[2])
    whole = None if rough else passes.whole()
    if whole is not None and whole.size * len(layout.pick) > tuning.POLISHED_CELLS:
        whole = None
    counted = bool(layout.groupings) and passes.sample().weights is None
    first_basis, is_reordered = basis, False
    for step in range(_MOST_PASSES):
        attempt = Attempt(basis, matrix, norms, counted)
        variances, responses = attempt.doubts(rows, 1e-8 if whole is None else 2e-11)
        leans = len(attempt.aliased) > len(basis.aliased) and basis.leans_on(attempt.aliased)
        trusted = not (variances or (responses.any() and not rough) or leans)
        if trusted and not is_reordered and (aliased := _choose_aliased(attempt)):
            basis, is_reordered = first_basis.without(aliased), True
            matrix, count = accumulate(passes, basis)[0].matrix(layout), count + 1
            continue
        if trusted or step == _MOST_PASSES - 1:
            break
        growth = 100.0 if step < 2 and whole is None else 10.0 if step < 4 else 3.0
        basis = attempt.improved(growth if variances or step > 1 else None)
        matrix, count = accumulate(passes, basis)[0].matrix(basis.working_layout), count + 1
    return _solution(attempt, whole, count, trusted, rough)


def solve_at_once(basis: Basis, moments: Moments, rows: int, unweighted: bool) -> Solution | None:
    """The solution from these moments alone, if they are enough to keep the promise."""
    if not _in_range(moments.gram, basis.shift):
        return None
    matrix = moments.matrix(basis.layout)
    attempt = Attempt(basis, matrix, measure(basis, moments.gram, matrix), unweighted)
    variances, responses = attempt.doubts(rows, 1e-8)
    if variances or responses.any() or (attempt.aliased and basis.leans_on(attempt.aliased)):
        return None
    return _solution(attempt, None, 1, True)


def _polished(attempt: Attempt, block: Block, coefficients: Doubled) -> tuple[Doubled, Floats]:
    """One step of iterative refinement (Björck, 1967), and the residuals' cross-products."""
    basis, count = attempt.basis, attempt.count
    if basis.scaling:
        block = basis.scaling(block)
    columns = exact_design_columns(block, basis.layout)
    residuals = doubled.dot(residual_combinations(coefficients).at(np.s_[:, :, None]), columns, 1)
    weighted = residuals
    if block.weights is not None:
        weighted = doubled.multiply(residuals, Doubled(block.weights, 0.0))
    gradient = doubled.dot(weighted.at(np.s_[:, None]), columns.at(np.s_[:count])).high
    root = attempt.root[:count]
    step = gradient @ root
    products = weighted.high @ residuals.high.T - step @ step.T
    return doubled.add(coefficients, Doubled(step @ root.T, 0.0)), products


def _solution(
    attempt: Attempt, whole: Block | None, passes: int, trusted: bool, rough: bool = False
) -> Solution:
    basis, norms, count, own = attempt.basis, attempt.norms, attempt.count, attempt.responses
    layout = basis.layout
    # The gradient is rounded before it is solved for, which a still worse design would magnify.
    if whole is not None and (np.abs(attempt.root).T @ norms.uncentred >= 1e12).any():
        whole = None
    found = doubled.exact(attempt.on_design[:, own])
    if (whole is None and not rough) or basis.replaced:
        found = basis.to_design_exactly(attempt.on_working[:, own])
    coefficients = Doubled(0 - found.high[:count].T, 0 - found.low[:count].T)
    effects, lengths = attempt.effects[:, own], attempt.lengths[count:]
    products = (attempt.unit[count:, count:] - effects.T @ effects) * np.outer(lengths, lengths)
    method = "refined" if basis.replaced else "cholesky"
    if whole is not None:
        coefficients, products = _polished(attempt, whole, coefficients)
        method += ", polished"
    remainders = np.where(attempt.exact_fits, 0, np.sqrt(np.maximum(products.diagonal(), 0)))
    divisors = np.where(remainders > 0, remainders, np.inf)
    correlation = products / np.outer(divisors, divisors)
    np.fill_diagonal(correlation, 1)

    aliased = np.ones(count, bool)
    aliased[attempt.kept] = False
    null = np.reshape([attempt.aliased[c] for c in sorted(attempt.aliased)], (-1, len(layout.pick)))
    fragile = attempt.kept[:0]
    if layout.single:
        limits = alias_tolerances(
            layout, norms, attempt.kept, attempt.root, layout.stored_roundoff()
        )
        fragile = attempt.kept[limits >= 1]
    centred = norms.centred[count:]
    centred = np.where(centred > EXTENDED_ROUNDOFF * norms.uncentred[count:], centred, 0)
    # Residuals that rounded inputs could explain are still real if the response shows them.
    rounding = 1e-8 * centred + 1e-15 * norms.uncentred[count:]

    inputs, outputs = basis.column_exponents[:count], basis.column_exponents[count:]
    weight_exponent = basis.scaling.weight_exponent if basis.scaling else 0
    if basis.scaling:
        coefficients = coefficients.scaled(outputs[:, None] - inputs)
    return Solution(
        coefficients=coefficients,
        aliased=aliased,
        null=np.ldexp(null[:, :count], inputs[sorted(attempt.aliased), None] - inputs),
        root=np.ldexp(attempt.root[:count], -inputs[:, None]),
        covered=np.arange(count),
        rank=len(attempt.kept),
        sizes=np.ldexp(norms.uncentred[:count] / norms.constant, inputs - weight_exponent),
        response_size=float(
            np.ldexp(norms.uncentred[-1] / norms.constant, outputs[-1] - weight_exponent)
        ),
        residual_norms=np.ldexp(remainders, outputs),
        centred_norms=np.ldexp(centred, outputs),
        response_norms=np.ldexp(norms.uncentred[count:], outputs),
        residual_correlation=correlation,
        perfect=remainders <= np.minimum(attempt.tolerances[own] / 8, rounding),
        fragile=fragile,
        method=method,
        passes=passes,
        trusted=trusted,
        whitening=Whitening(basis, attempt.factor / attempt.lengths[:, None], coefficients),
    )
