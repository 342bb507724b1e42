"""Weighted scores of predictions, each with a standard error where it is a mean over the rows."""

from typing import NamedTuple

import numpy as np

from betahat.assess.outcomes import Outcomes, predictor_of
from betahat.core.arrays import Floats, Ints
from betahat.numerics.cholesky import row_norms
from betahat.numerics.families import Binomial
from betahat.numerics.faults import choose_unit
from betahat.numerics.losses import Huber
from betahat.numerics.quantiles import check_loss
from betahat.results.components import ERROR
from betahat.results.density import Density
from betahat.results.fit import Fit
from betahat.results.generalised import Generalised
from betahat.results.resistant import Quantiles
from betahat.results.single import SingleFit

# A class that was given no chance at all would make the cross-entropy infinite.
LEAST_PROBABILITY = 1e-15


class Metric(NamedTuple):
    value: float
    error: float = np.nan

    def scale_by(self, factor: float) -> Metric:
        return Metric(self.value * factor, self.error * factor)


def estimate_mean(losses: Floats, shares: Floats | None, clusters: Ints | None) -> Metric:
    """The mean with row weights `shares`, which sum to 1, and its standard error."""
    value = float(losses.mean() if shares is None else shares @ losses)
    deviations = losses - value
    if shares is not None:
        deviations *= shares * len(losses)
    if clusters is not None:
        sums: Floats = np.bincount(clusters, deviations)
        deviations = sums[np.bincount(clusters) > 0]
    count = np.float64(len(deviations))
    return Metric(value, float(row_norms(deviations) * np.sqrt(count / (count - 1)) / len(losses)))


class Scorecard:
    """The metrics of some rows. Errors treat the rows, or else these clusters, as independent."""

    def __init__(self, outcomes: Outcomes, clusters: Ints | None = None) -> None:
        self.outcomes, self.clusters, self.size = outcomes, clusters, len(outcomes.rows)
        weights = outcomes.weights
        self.shares = None if weights is None else weights / weights.sum()

    def average(self, values: Floats) -> float:
        return float(values.mean() if self.shares is None else self.shares @ values)

    def mean(self, losses: Floats) -> Metric:
        return estimate_mean(losses, self.shares, self.clusters)

    def regression(self, actual: Floats, prediction: Floats) -> dict[str, Metric]:
        if (unit := choose_unit(actual)) != 1:
            actual, prediction = actual / unit, prediction / unit
        errors = actual - prediction
        mse, mae = self.mean(errors * errors), self.mean(np.abs(errors))
        a, p = actual - self.average(actual), prediction - self.average(prediction)
        wa, wp = (
            (a / self.size, p / self.size)
            if self.shares is None
            else (a * self.shares, p * self.shares)
        )
        rmse = Metric(np.sqrt(mse.value), mse.error / (2 * np.sqrt(mse.value)))
        return {
            "mse": mse.scale_by(unit).scale_by(unit),
            "rmse": rmse.scale_by(unit),
            "mae": mae.scale_by(unit),
            "r2": Metric(float(1 - mse.value / ((wa @ a) or np.nan))),
            "correlation": Metric(float(wa @ p / np.sqrt(wa @ a) / np.sqrt(wp @ p))),
        }

    def auc(self, events: Floats, scores: Floats) -> float:
        """The chance that an event outscores a non-event, ties counting half."""
        shares = np.ones(self.size) if self.shares is None else self.shares
        order = np.argsort(scores)
        starts = np.append(0, np.flatnonzero(np.diff(scores[order])) + 1)
        yes, no = (np.add.reduceat((shares * part)[order], starts) for part in (events, 1 - events))
        return float(yes @ (np.cumsum(no) - no / 2) / (yes.sum() * no.sum()))

    def classification(
        self, wrong: Floats, surprise: Floats | None, auc: float
    ) -> dict[str, Metric]:
        error = self.mean(wrong)
        entropy = {} if surprise is None else {"cross_entropy": self.mean(surprise)}
        return {
            "error_rate": error,
            **entropy,
            "accuracy": Metric(1 - error.value, error.error),
            "auc": Metric(auc),
        }

    def classes(self, probabilities: bool) -> dict[str, Metric]:
        (actual,), (prediction,), details = (
            self.outcomes.actual,
            self.outcomes.prediction,
            self.outcomes.details,
        )
        assert details is not None
        surprise = None
        if probabilities:
            given = np.where(actual < 0, 0, details[actual.astype(np.intp), np.arange(self.size)])
            surprise = -np.log(np.maximum(given, LEAST_PROBABILITY))
        # With more than two classes, the mean over classes of each against the rest.
        ranked = enumerate(details) if len(details) > 2 else [(1, details[-1])]
        areas = [
            area
            for place, scores in ranked
            if np.isfinite(area := self.auc((actual == place) * 1.0, scores))
        ]
        return self.classification(
            (actual != prediction) * 1.0, surprise, float(np.mean(areas)) if areas else np.nan
        )

    def metrics(self, fit: Fit) -> dict[str, Metric]:
        """The first is the risk: the mean of the loss that suits the model."""
        predictor, outcomes = predictor_of(fit), self.outcomes
        if isinstance(predictor, Density):
            return {"negative_loglik": self.mean(-np.log(outcomes.prediction[0]))}
        if fit.design.has_components:
            return {ERROR: self.mean(outcomes.prediction[0])}
        if predictor.classifies:
            return self.classes(fit.detail_names[0].startswith("probability"))
        if isinstance(predictor, Quantiles):
            residuals, found = outcomes.actual - outcomes.prediction, dict[str, Metric]()
            for tau, own in zip(predictor.taus.tolist(), residuals, strict=True):
                suffix = f"_{tau}" * (len(residuals) > 1)
                found[f"check_loss{suffix}"] = self.mean(check_loss(own, tau))
                found[f"share_below{suffix}"] = self.mean((own < 0) * 1.0)
            return found | (
                self.regression(*outcomes.actual, *outcomes.prediction)
                if len(residuals) == 1
                else {}
            )
        if len(outcomes.actual) > 1:
            each = zip(fit.design.response_names, outcomes.actual, outcomes.prediction, strict=True)
            return {
                f"{name}_{response}": value
                for response, *own in each
                for name, value in self.regression(*own).items()
            }
        (actual,), (prediction,) = outcomes.actual, outcomes.prediction
        found = self.regression(actual, prediction)
        if isinstance(fit, SingleFit) and (delta := fit.figures[0].get("delta")):
            return {
                "huber": self.mean(Huber(delta).at(actual, prediction[None], None).losses / 2)
            } | found
        if not isinstance(predictor, Generalised) or outcomes.deviances is None:
            return found
        found = {"deviance": self.mean(outcomes.deviances)} | found
        found["actual_over_expected"] = Metric(
            self.average(actual) / np.float64(self.average(prediction))
        )
        if not isinstance(predictor.loss.family, Binomial):
            return found
        logs = np.log(np.maximum([prediction, 1 - prediction], LEAST_PROBABILITY))
        wrong = np.where(prediction > 0.5, 1 - actual, actual)
        return found | self.classification(
            wrong, -actual * logs[0] - (1 - actual) * logs[1], self.auc(actual, prediction)
        )
