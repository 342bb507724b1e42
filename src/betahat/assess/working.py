"""The least-squares problem that a fit solved last, which every diagnostic starts from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.design.rows import Rows
from betahat.models.glm_options import link_of
from betahat.models.linear_fits import less_offset
from betahat.numerics.block import Block, BlockList, Mapped, Passes
from betahat.numerics.cholesky import row_norms
from betahat.numerics.doubled import Doubled
from betahat.numerics.least_squares import least_squares
from betahat.numerics.risk import linearised
from betahat.numerics.sandwich import Scores
from betahat.numerics.solution import Solution
from betahat.results.fit import Fit
from betahat.results.generalised import Generalised, per_trial
from betahat.results.grouped import GroupedFit
from betahat.results.linear import Linear
from betahat.results.predictor import Request
from betahat.results.single import SingleFit

_MODELS = ("ols", "glm", "select")
_POWER_LINKS = ("identity", "sqrt", "inverse", "inverse_squared")
# Relative errors of data that was computed in a few steps, and that was written with 12 digits.
_COMPUTED_ROUNDOFF = 2.0**-49
_WRITTEN_ROUNDOFF = 1e-11


def _get_rms(values: Floats) -> float:
    return float(row_norms(values) / np.sqrt(len(values)))


def is_diagnosable(fit: Fit) -> bool:
    return (
        isinstance(fit, SingleFit)
        and fit.recipe.model in _MODELS
        and fit.design.layout.responses == 1
    )


def has_classical_errors(fit: SingleFit) -> bool:
    """By the options: the label of a `select` fit's errors is "naive", whatever their formula."""
    return (
        fit.recipe["se"] in (None, "classical")
        and not fit.recipe["cluster"]
        and fit.design.spec.weight_type != "sampling"
    )


def require_diagnosable(fit: Any, what: str) -> SingleFit:
    if isinstance(fit, GroupedFit):
        raise BetahatError(f"{what} takes one group's fit. Fit that group with where=.")
    if not isinstance(fit, SingleFit) or not is_diagnosable(fit):
        raise BetahatError(
            f"{what} takes a fit from ols, glm or select that has one "
            f"response{', or one from arima' * (what == 'check')}. For two classes, use glm with "
            "family='binomial'."
        )
    return fit


@dataclass(frozen=True)
class Working:
    fit: SingleFit
    rows: Rows
    solution: Solution

    @classmethod
    def of(cls, fit: SingleFit, data: Any) -> Working:
        rows = fit.training_rows(data)
        rows = Rows.again(rows.source, rows.design)
        solution = least_squares(_problem(fit, rows), fit.design.layout)
        glm = isinstance(fit.predictor, Generalised)
        if glm and data is not None:
            # The working problem does not give the deviance, by which other rows are told.
            fit.training_values(data, "fitted")
        found = fit.figures[0]["deviance"] if glm else solution.residual_norms[0] ** 2
        fit.require_same_rows(rows, np.array([found]), solution.response_norms**2)
        return cls(fit, rows, solution)

    @property
    def is_glm(self) -> bool:
        return isinstance(self.fit.predictor, Generalised)

    @property
    def passes(self) -> Passes:
        return _problem(self.fit, self.rows)

    @property
    def df(self) -> int:
        return self.rows.observation_count - self.solution.rank

    @cached_property
    def rounding_level(self) -> float:
        """The size of a Pearson residual that the rounding of the data could cause."""
        fit, solution, sample = self.fit, self.solution, self.rows.sample()
        assert isinstance(fit.predictor, Linear)
        linear = fit.predictor.combination(sample, fit.design.layout)[0]
        # A log or logit link turns the response's relative error into an absolute one.
        is_relative = self.is_glm and link_of(fit.recipe) not in _POWER_LINKS
        response_size = max(_get_rms(linear), _get_rms(sample.extras.get("offset", np.zeros(1))))
        sizes = np.append(
            np.abs(np.nan_to_num(fit.estimates.values[0])) * solution.sizes,
            max(response_size, is_relative),
        )
        stored = sizes @ np.maximum(fit.design.layout.stored_roundoff(), _COMPUTED_ROUNDOFF)
        written = min(_WRITTEN_ROUNDOFF * sizes.sum(), 100 * _WRITTEN_ROUNDOFF * np.ptp(linear))
        weights = self.problem(sample).weighted(np.ones(sample.size))
        return float(max(stored, written) * _get_rms(np.sqrt(weights)))

    @property
    def is_exact(self) -> bool:
        """Whether the residuals are rounding errors, which have patterns of their own."""
        noise = self.solution.residual_norms[0] / np.sqrt(self.rows.tally.used)
        return bool(self.solution.perfect[0] or noise <= self.rounding_level)

    @cached_property
    def scores(self) -> Scores:
        return Scores(self.solution.whitening, np.ones(1))

    def problem(self, block: Block) -> Block:
        return _problem(self.fit, BlockList([block])).sample()

    def residuals(self, block: Block) -> tuple[Block, Floats, Floats]:
        """The block for `scores`, and its Pearson and deviance residuals."""
        working, (pearson,) = self.scores.working(self.problem(block))
        if not self.is_glm:
            return working, pearson, pearson
        fit = self.fit
        scores = fit.predictor.score(block, fit.design, fit.estimates, Request())
        pearson, deviance = (
            fit.predictor.residuals(block, fit.design, scores, kind)[0]
            for kind in ("pearson", "deviance")
        )
        return working, pearson, deviance


def _problem(fit: SingleFit, rows: Passes) -> Passes:
    predictor, design = fit.predictor, fit.design
    assert isinstance(predictor, Linear)
    if not isinstance(predictor, Generalised):
        return less_offset(rows, design)
    coefficients = Doubled(predictor.coefficients, predictor.corrections)
    return linearised(
        Mapped(rows, per_trial), design.layout, predictor.loss, coefficients, "expected"
    )
