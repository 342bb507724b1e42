"""Rows in the two forms that shrinkage and components work on: their covariances, or the rows.

Columns are the predictors without the intercept. Products are per unit of weight, and are about
the means if the model is `centred`, or else about zero. Everything is in the sample's working
`units`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import LinearOperator, eigsh

from betahat.core.arrays import Floats, Ints, Mask
from betahat.core.limits import require_memory
from betahat.numerics.basis import Basis
from betahat.numerics.block import Block, Passes, row_numbers
from betahat.numerics.constancy import is_rounding_noise
from betahat.numerics.layout import Layout
from betahat.numerics.matrices import (
    dense_predictors,
    has_intercept,
    is_mostly_zeros,
    sparse_predictors,
    with_constant,
)
from betahat.numerics.units import Units, is_safe_magnitude

# A variance under this share of the shifted column's mean square is lost to cancellation.
_CANCELLATION = 1e-13
# Only a fold that lacks the one huge value of a column has a variance this small.
_SMALLEST_VARIANCE = 2.0**-800
# Past this size, a few components are found by Lanczos's method.
_LARGEST_EIGENPROBLEM = 2500


def _is_constant(variances: Floats, means: Floats, is_single: Mask | bool) -> Mask:
    is_noise = is_rounding_noise(np.sqrt(variances), means, is_single)
    return is_noise | (variances < _SMALLEST_VARIANCE)


def _is_cancelled(variances: Floats, squares: Floats) -> Mask:
    # As a difference, so that a variance that overflowed is not taken for zero.
    return variances - _CANCELLATION * squares <= 0


class Sample(ABC):
    rows: int
    weight: float
    centred: bool
    units: Units

    @property
    @abstractmethod
    def means(self) -> Floats: ...

    @property
    @abstractmethod
    def variances(self) -> Floats:
        """About the means; exactly zero for a column that is constant but for rounding."""

    @property
    @abstractmethod
    def response_means(self) -> Floats: ...

    @property
    @abstractmethod
    def response_squares(self) -> Floats:
        """Each response's mean square about zero."""

    @property
    @abstractmethod
    def with_responses(self) -> Floats:
        """Each column's product with each response."""

    @abstractmethod
    def times(self, vectors: Floats) -> Floats:
        """The columns' products with one another, times these columns of coefficients."""

    @abstractmethod
    def _spectrum(self, factors: Floats) -> tuple[Floats, Floats]: ...

    @abstractmethod
    def squared_errors(self, coefficients: Floats) -> Floats:
        """The weighted sums, for coefficients by step, response, and intercept then column."""

    @cached_property
    def squares(self) -> Floats:
        """Each column's product with itself."""
        return self.variances if self.centred else self.variances + self.means**2

    def is_in_safe_range(self) -> bool:
        """Whether no square can have overflowed or underflowed."""
        sizes = np.sqrt(np.append(self.variances + self.means**2, self.response_squares))
        return is_safe_magnitude(np.append(sizes, self.weight / self.rows))

    def scales(self, standardise: bool) -> Floats:
        """The standard deviations with divisor n, or one of the data's units. A constant column has
        its own size."""
        if not standardise:
            return np.ldexp(1.0, -self.units.columns)
        sizes = np.sqrt(np.where(self.variances > 0, self.variances, self.squares))
        return np.where(sizes > 0, sizes, 1.0)

    def spectrum(self, scales: Floats, count: int | None = None) -> tuple[Floats, Floats]:
        """The eigenvalues above rounding of the scaled columns' products, from the greatest, and a
        column for each eigenvector, signed so that its largest entry is positive."""
        factors, size = (self.squares > 0) / scales, len(scales)
        if count is not None and min(size, self.rows) > max(_LARGEST_EIGENPROBLEM, 4 * count):
            product = LinearOperator(
                (size, size),
                lambda v: factors * self.times((factors * v)[:, None])[:, 0],
                dtype=float,
            )
            values, vectors = eigsh(product, count, v0=np.random.default_rng(0).normal(size=size))
        else:
            values, vectors = self._spectrum(factors)
        floor = values.max(initial=0) * 8 * np.finfo(float).eps * np.sqrt(size)
        order = np.argsort(-values, kind="stable")[: np.count_nonzero(values > floor)][:count]
        vectors = vectors[:, order]
        vectors[factors == 0] = 0
        # Entries that are equal but for rounding must not let the rounding choose the sign.
        sizes = np.abs(vectors)
        leaders = (sizes >= sizes.max(axis=0, initial=0) * (1 - 1e-9)).argmax(axis=0)
        return values[order], vectors * np.sign(vectors[leaders, np.arange(len(order))])

    def with_intercepts(self, slopes: Floats) -> Floats:
        """Slopes by step, response and column, each after its least-squares intercept."""
        intercepts = (self.response_means - slopes @ self.means) * self.centred
        return np.concatenate([intercepts[..., None], slopes], axis=-1)


def _middle(values: Floats) -> Floats:
    """Each row's median in a few places: a shift that one wild value cannot spoil."""
    found = np.sort(values[:, :: max(values.shape[1] // 9, 1)], axis=1)
    return np.nan_to_num(found[:, found.shape[1] // 2])


def median_basis(layout: Layout, sample: Block) -> Basis:
    """The basis whose moments `Covariances.of` takes."""
    layout, few = with_constant(layout), sample.take(slice(None, None, max(sample.size // 9, 1)))
    return Basis(layout, _middle(few.values()) * layout.shiftable)


@dataclass(frozen=True, eq=False)
class Covariances(Sample):
    rows: int
    weight: float
    centred: bool
    count: int
    # Of the columns and then the responses.
    centres: Floats
    matrix: Floats
    units: Units

    @classmethod
    def of(
        cls, basis: Basis, moments: Floats, rows: int, centred: bool, units: Units
    ) -> Covariances:
        layout, weight, squares = basis.layout, moments[0, 0], moments.diagonal() / moments[0, 0]
        means = moments[0] / weight
        matrix = moments / weight
        matrix -= np.outer(means, means)
        constant = _is_cancelled(matrix.diagonal(), squares)
        matrix[constant], matrix[:, constant] = 0, 0
        if layout.anchors.any():
            back = basis.unshifted(np.eye(len(means)))
            means, matrix = means @ back, back.T @ matrix @ back
        else:
            means = means + layout.per_column(basis.shift)
        means, matrix = means[1:], matrix[1:, 1:]
        constant = _is_constant(matrix.diagonal(), means, units.is_single)
        matrix[constant], matrix[:, constant] = 0, 0
        return cls(rows, float(weight), centred, layout.predictors - 1, means, matrix, units)

    @property
    def means(self) -> Floats:
        return self.centres[: self.count]

    @property
    def variances(self) -> Floats:
        return self.matrix.diagonal()[: self.count]

    @property
    def response_means(self) -> Floats:
        return self.centres[self.count :]

    @property
    def response_squares(self) -> Floats:
        return self.matrix.diagonal()[self.count :] + self.response_means**2

    @cached_property
    def products(self) -> Floats:
        return self.matrix if self.centred else self.matrix + np.outer(self.centres, self.centres)

    @property
    def with_responses(self) -> Floats:
        return self.products[: self.count, self.count :]

    def times(self, vectors: Floats) -> Floats:
        return self.products[: self.count, : self.count] @ vectors

    def _spectrum(self, factors: Floats) -> tuple[Floats, Floats]:
        return np.linalg.eigh(
            self.products[: self.count, : self.count] * factors * factors[:, None]
        )

    def squared_errors(self, coefficients: Floats) -> Floats:
        steps, responses, _ = coefficients.shape
        own = np.tile(np.eye(responses), (steps, 1))
        residuals = np.hstack([-coefficients[..., 1:].reshape(len(own), -1), own])
        biases = residuals @ self.centres - coefficients[..., 0].ravel()
        spreads = np.maximum(np.einsum("ij,ij->i", residuals @ self.matrix, residuals), 0)
        return self.weight * (spreads + biases**2).reshape(steps, responses)


@dataclass(frozen=True, eq=False)
class Table(Sample):
    """A row of weight zero is absent, so that folds share one copy of the data."""

    centred: bool
    units: Units
    # A row for each column, less its `shift`; dense or sparse.
    x: Any
    shift: Floats
    y: Floats
    weights: Floats
    # In the data's units.
    offset: Floats
    numbers: Ints
    parts: Ints

    @classmethod
    def of(
        cls,
        passes: Passes,
        layout: Layout,
        rows: int,
        units: Units,
        part_of: Callable[[Block], Ints] | None = None,
        dense: bool = False,
    ) -> Table:
        dense = dense or not is_mostly_zeros(layout)
        require_memory(
            24.0 * rows * (layout.predictors if dense else layout.width + len(layout.groupings)),
            f"This model holds its {rows:,} rows of {layout.predictors:,} columns, which",
            "Fit fewer rows with where=, or fewer columns.",
        )

        def pieces(block: Block) -> list[tuple[Any, ...]]:
            x = (dense_predictors if dense else sparse_predictors)(block, layout)
            y = np.reshape(block.responses(layout.responses), (layout.responses, block.size))
            ones = np.ones(block.size)
            parts = np.zeros(block.size, int) if part_of is None else part_of(block)
            offset = block.extras.get("offset", 0) * ones
            return [(x, y, block.weighted(ones), offset, row_numbers(block.rows), parts)]

        columns, *rest = zip(*units.convert_passes(passes).reduce(pieces), strict=True)
        centred = has_intercept(layout)
        if dense:
            x = columns[0] if len(columns) == 1 else np.hstack(columns)
            shift = _middle(x) * centred
            x -= shift[:, None]
        else:
            x = sparse.hstack(columns, format="csr")
            shift = np.zeros(x.shape[0])
            # Only a column without zeros can have an offset that dwarfs its spread.
            if centred and len(full := np.flatnonzero(np.diff(x.indptr) >= x.shape[1])):
                shift[full] = _middle(x[full].toarray())
                x = x - sparse.csr_array(shift[:, None]) @ sparse.csr_array(
                    np.ones((1, x.shape[1]))
                )
        return cls(centred, units, x, shift, *(np.concatenate(each, axis=-1) for each in rest))

    @property
    def is_dense(self) -> bool:
        return isinstance(self.x, np.ndarray)

    def only(self, chosen: Mask) -> Table:
        return replace(self, weights=self.weights * chosen)

    def take(self, places: Ints) -> Table:
        own = {
            n: getattr(self, n)[..., places] for n in ("y", "weights", "offset", "numbers", "parts")
        }
        return replace(self, x=self.x[:, places], **own)

    @cached_property
    def rows(self) -> int:  # type: ignore[override]
        return int(np.count_nonzero(self.weights))

    @cached_property
    def weight(self) -> float:  # type: ignore[override]
        return float(self.weights.sum())

    @cached_property
    def shares(self) -> Floats:
        return self.weights / self.weight

    @cached_property
    def shifted_means(self) -> Floats:
        return self.x @ self.shares

    @property
    def means(self) -> Floats:
        return self.shifted_means + self.shift

    @cached_property
    def variances(self) -> Floats:
        if self.is_dense:
            step = max((1 << 16) // len(self.shares), 1)
            pieces = (self.x[i : i + step] ** 2 @ self.shares for i in range(0, len(self.x), step))
            squares = np.concatenate([np.zeros(0), *pieces])
        else:
            squares = self.x.power(2) @ self.shares
        variances = squares - self.shifted_means**2
        if self.centred:
            variances[_is_cancelled(variances, squares)] = 0
        else:
            # Nothing was shifted, so a column far from zero needs a second pass.
            for column in np.flatnonzero(variances < 1e-4 * squares):
                deviations = as_array(self.x[[column]])[0] - self.shifted_means[column]
                variances[column] = deviations**2 @ self.shares - (deviations @ self.shares) ** 2
        is_single = np.broadcast_to(self.units.is_single, len(variances) + len(self.y))
        return np.where(
            _is_constant(variances, self.means, is_single[: len(variances)]), 0, variances
        )

    @cached_property
    def response_means(self) -> Floats:
        return self.y @ self.shares

    @property
    def response_squares(self) -> Floats:
        return self.y**2 @ self.shares

    def scores(self, vectors: Floats) -> Floats:
        return self.x.T @ vectors - self.centred * (self.shifted_means @ vectors)

    def against(self, by_row: Floats) -> Floats:
        """Each column's sum of products with each of these columns."""
        return self.x @ by_row - self.centred * np.outer(self.shifted_means, by_row.sum(axis=0))

    @cached_property
    def with_responses(self) -> Floats:
        about = self.y.T - self.centred * self.response_means
        return self.against(about * self.shares[:, None])

    def times(self, vectors: Floats) -> Floats:
        return self.against(self.scores(vectors) * self.shares[:, None])

    def _spectrum(self, factors: Floats) -> tuple[Floats, Floats]:
        """From the products of the rows, if they are fewer than the columns."""
        size = min(len(factors), len(self.shares))
        require_memory(48.0 * size**2, "Finding every component", "Ask for fewer components.")
        means, roots = self.shifted_means * self.centred * factors, np.sqrt(self.shares)
        scaled = self.x * factors[:, None]
        if size == len(factors):
            scaled = scaled * roots
            return np.linalg.eigh(as_array(scaled @ scaled.T) - np.outer(means, means))
        overlaps = scaled.T @ means - means @ means / 2
        inner = as_array(scaled.T @ scaled) - overlaps - overlaps[:, None]
        values, left = np.linalg.eigh(inner * roots * roots[:, None])
        lengths = np.sqrt(np.where(values > 0, values, np.inf))
        return values, self.against(left * roots[:, None] / lengths) * factors[:, None]

    def predictors(self, coefficients: Floats) -> Floats:
        """For each row of an intercept and slopes, its value on each row, without the offset."""
        used = np.flatnonzero(coefficients[:, 1:].any(axis=0))
        slopes = coefficients[:, 1 + used]
        constants = coefficients[:, 0] + slopes @ self.shift[used]
        x = self.x if len(used) == len(self.shift) else self.x[used]
        return slopes @ x + constants[:, None]

    def squared_errors(self, coefficients: Floats) -> Floats:
        found = self.predictors(coefficients.reshape(-1, coefficients.shape[-1]))
        return (found.reshape(*coefficients.shape[:2], -1) - self.y) ** 2 @ self.weights


def as_array(matrix: Any) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
