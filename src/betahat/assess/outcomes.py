"""What a fit predicted for some rows, beside what happened."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Array, Floats, Ints
from betahat.core.errors import BetahatError
from betahat.data.columns import Batch, Labels
from betahat.data.source import Source
from betahat.design.evaluation import Evaluator
from betahat.design.new_rows import Status, observed
from betahat.design.values import as_number
from betahat.models.likelihood import require_support
from betahat.numerics.block import Block, row_numbers
from betahat.results.components import ERROR
from betahat.results.fit import Fit
from betahat.results.generalised import Generalised
from betahat.results.grouped import GroupedFit
from betahat.results.predictor import Predictor, Request
from betahat.results.scoring import Scored, scored_batches
from betahat.results.single import SingleFit


@dataclass(frozen=True)
class Outcomes:
    """The last axis of each array is the row. A class is its place among the reference's
    classes."""

    rows: Ints
    # A row for each response; NaN where there is none.
    actual: Floats
    prediction: Floats
    status: Array
    weights: Floats | None = None
    # A row for each of the reference's `detail_names`.
    details: Floats | None = None
    # A GLM's, before the weights.
    deviances: Floats | None = None

    def take(self, index: Any) -> Outcomes:
        present = {name: part for name, part in vars(self).items() if part is not None}
        return Outcomes(**{name: part[..., index] for name, part in present.items()})

    @classmethod
    def joined(cls, parts: list[Outcomes]) -> Outcomes:
        if len(parts) == 1:
            return parts[0]
        names = [name for name, part in vars(parts[0]).items() if part is not None]
        return cls(**{n: np.concatenate([vars(part)[n] for part in parts], axis=-1) for n in names})

    @property
    def scorable(self) -> Array:
        usable = np.isfinite(self.actual + self.prediction).all(axis=0)
        return usable if self.weights is None else usable & (self.weights > 0)


def predictor_of(fit: Fit) -> Predictor:
    single = fit.example if isinstance(fit, GroupedFit) else fit
    assert isinstance(single, SingleFit)
    return single.predictor


def _glm_deviances(fit: Fit, batch: Batch, actual: Floats, prediction: Floats) -> Floats:
    """Each group may have its own theta."""
    predictors, members = {0: predictor_of(fit)}, np.zeros(batch.size, int)
    if isinstance(fit, GroupedFit) and batch.size:
        predictors = {group: single.predictor for group, single in fit.singles.items()}
        members = fit.groups.of_rows(batch)
    result = np.full(batch.size, np.nan)
    for group, predictor in predictors.items():
        if (chosen := members == group).any():
            assert isinstance(predictor, Generalised)
            family = predictor.loss.family
            require_support(
                Block(batch.rows, []),
                actual,
                family.outside(actual) & chosen,
                "The response",
                family.support,
            )
            result[chosen] = family.deviance(
                actual[chosen], prediction[chosen], 1 - prediction[chosen]
            )
    return result


def outcomes_of(fit: Fit, source: Source, reference: Fit, forecasting: bool = False) -> Outcomes:
    """The reference is the fit to all the rows, whose classes a fold's fit may not all have."""
    design, spec = reference.design, reference.design.spec
    needed = spec.columns_of(
        [*spec.responses, *(node for role, node in spec.numbers.items() if role != "weights")]
    )
    source.require(needed)
    weighted = "weights" in spec.numbers and set(spec.columns_of([spec.numbers["weights"]])) <= set(
        source.names
    )
    needed += spec.columns_of([spec.numbers["weights"]]) if weighted else []
    is_glm, levels = (
        isinstance(predictor_of(reference), Generalised),
        design.responses[0].levels if design.responses else None,
    )
    limits.require_memory(
        (source.size or 0) * 8.0 * (12 + len(reference.detail_names)),
        "Keeping each row's prediction",
        "Score fewer rows.",
    )

    def finish(batch: Batch, scored: Scored) -> Outcomes:
        evaluate, ones = Evaluator(batch.columns, design.states), np.ones(batch.size)
        numbers = {
            role: as_number(evaluate(node)) * ones
            for role, node in spec.numbers.items()
            if weighted or role != "weights"
        }
        if (numbers.get("weights", ones) < 0).any():
            raise BetahatError(
                f"weights must never be negative, but {spec.numbers['weights'].label} is in "
                "some rows."
            )
        weights, prediction = numbers.get("weights"), scored.scores.prediction
        if design.has_components:
            prediction = scored.scores.details.get(ERROR, np.nan * ones)[None]
        actual = observed(design if reference.classes is not None else fit.design, batch)
        actual = np.zeros_like(prediction) if actual is None else actual
        if "trials" in numbers:
            actual, weights = (
                actual / numbers["trials"],
                numbers["trials"] * numbers.get("weights", 1),
            )
        if "sigma" in numbers and len(actual) == 1:
            weights = numbers["sigma"] ** -2
        details = None
        if levels is not None and fit.classes is not None:
            known = np.isfinite(prediction)
            prediction[known] = levels.encode(Labels(prediction[known].astype(int), fit.classes))
            # A class that the fold's fit never saw gets no probability or vote.
            blank = np.where(known[0], 0.0, np.nan)
            details = np.array(
                [
                    np.where(
                        known[0], np.nan_to_num(scored.scores.details.get(name, blank)), np.nan
                    )
                    for name in reference.detail_names
                ]
            )
        elif levels is not None:
            actual = np.where(actual < 0, np.nan, actual)
        status = np.where(
            np.isnan(actual).any(axis=0) & (scored.status <= Status.EXTRAPOLATING),
            Status.MISSING,
            scored.status,
        )
        deviances = _glm_deviances(fit, batch, actual[0], prediction[0]) if is_glm else None
        return Outcomes(
            row_numbers(batch.rows), actual, prediction, status, weights, details, deviances
        )

    return Outcomes.joined(
        list(
            scored_batches(
                fit,
                source,
                Request(refuse_unseen=False, forecasting=forecasting),
                finish,
                needed,
                quiet=True,
            )
        )
    )
