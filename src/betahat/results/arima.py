"""A fitted ARIMA model: its one-step predictions, and its forecasts."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.core.arrays import Array, Floats, Ints, Mask
from betahat.core.errors import BetahatError, counted, listing, require_count
from betahat.core.limits import ARIMA_STATE, require_memory
from betahat.core.notes import warn
from betahat.data.clock import Clock, times_of
from betahat.data.columns import Batch, gaps
from betahat.design.design import Design
from betahat.design.new_rows import NewRows, Status, flag_far_rows, new_rows, observed
from betahat.design.rows import changed_error
from betahat.design.screening import selected
from betahat.numerics.arima import Order, extrapolate, predictions
from betahat.numerics.block import Block, row_numbers
from betahat.numerics.distributions import t_quantile
from betahat.numerics.matrices import dense_predictors
from betahat.results.estimates import Estimates
from betahat.results.predictor import Predictor, Request, Scores
from betahat.results.process import Arma
from betahat.results.scoring import Scored, original_units
from betahat.results.single import SingleFit
from betahat.results.tables import free_name

MOST_STEPS = 100_000


def regressors(design: Design, batch: Batch, refuse_unseen: bool = False) -> tuple[Floats, NewRows]:
    """A row for each column but the intercept; NaN where a row lacks one."""
    rows = new_rows(design, batch, refuse_unseen)
    x = np.full((design.layout.predictors - design.spec.intercept, batch.size), np.nan)
    if rows.block is not None and len(x):
        x[:, slice(None) if rows.places is None else rows.places] = dense_predictors(
            rows.block, design.layout
        )
    return x, rows


def require_few_gaps(places: Ints, name: Any) -> None:
    if len(places) and (span := int(places.max()) + 1) > 20 * len(places) + MOST_STEPS:
        raise BetahatError(
            f"At its smallest step, time={name!r} spans {span:,} steps for {len(places):,} rows. "
            "Round the times, or sort the rows oldest first and leave time= out."
        )


@dataclass(frozen=True, eq=False)
class Arima(Predictor):
    kind = "arima"

    order: list[int]
    parameters: Floats
    # The mean, or the drift for each step since the first; and the regressors' coefficients.
    mean: float
    drift: float
    slopes: Floats
    # NaN where it is outside float64's range, which its square root `sigma` is not.
    variance: float
    # The number of steps that were fitted; and the state after them, then its covariance.
    length: int
    end: Floats
    clock: dict[str, Any] | None
    sigma: float | None = None
    # For each regressor with no estimate: the "weights" on 1, the step and the regressors that gave
    # a combination whose differences were 0 within a "tolerance", and its last "state".
    aliases: list[dict[str, Any]] = field(default_factory=list)
    # Set instead of `clock` where irregular dates order the rows but cannot label a forecast.
    row_clock: dict[str, Any] | None = None

    @property
    def shock_sd(self) -> float:
        return float(np.sqrt(self.variance)) if self.sigma is None else self.sigma

    @property
    def rows_held(self) -> str | None:
        return "the series' last state, from which it forecasts"

    def verify(self) -> None:
        order = Order(*self.order)
        if (
            not all(type(part) is int and 0 <= part <= ARIMA_STATE for part in self.order)
            or not order.period
        ):
            raise ValueError("not an order")
        size = order.side + order.d + order.seasonal_d * order.period
        expected = (self.parameters, (len(order.names),)), (self.end, (size + 1, size))
        if any(own.shape != shape or own.dtype.kind != "f" for own, shape in expected):
            raise ValueError("a state of the wrong size")

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        raise BetahatError("A series is scored whole, and not a block at a time.")


@dataclass(frozen=True, eq=False, repr=False)
class ArimaFit(SingleFit):
    """What `arima` returns. Given the response, `predict` and `augment` predict each row from those
    before it; without it, they forecast."""

    predictor: Arima

    @cached_property
    def order(self) -> Order:
        return Order(*self.predictor.order)

    @property
    def process(self) -> Arma:
        """That of the series, after any differencing and less the regressors' part."""
        own = self.predictor
        if not own.variance > 0:
            raise BetahatError(
                f"The fit has no ARMA process: sigma is {own.shock_sd:.3g}, and its square must be "
                "a positive float64."
            )
        ar, ma = self.order.polynomials(own.parameters)
        return Arma(ar.tolist(), ma.tolist(), self.figures[0].get("constant", 0.0), own.variance)

    def _places(self, batch: Batch, ahead: bool) -> tuple[Ints, bool, int]:
        """Each row's step from 0, whether they go on from the fit's end, and step 0's own
        number."""
        own, name = self.predictor, self.recipe["time"]
        if (clock := own.clock or own.row_clock) is None or name not in batch.columns:
            return np.arange(batch.size), ahead, own.length * ahead
        times = times_of(name, batch.columns[name], batch.rows)
        Clock.of(name, np.sort(times))
        places = Clock(**clock).places(name, times)
        if ahead and places.min() < 1:
            raise BetahatError(
                f"A forecast needs times after {clock['written']}, where the fit ends."
            )
        first = 1 if places.min() >= 1 else int(places.min())
        require_few_gaps(places - first, name)
        return places - first, first == 1, own.length - 1 + first

    def _find_inestimable(
        self, x: Floats, places: Ints, first: int, is_observed: Mask, continuing: bool
    ) -> Mask:
        """Return a mask of the rows that break a dependence which held among the fit's regressors,
        so that their prediction needs a coefficient with no estimate."""
        is_inestimable = np.zeros(len(places), bool)
        for alias in self.predictor.aliases:
            columns = np.vstack([np.ones(len(places)), first + places, x])
            values = np.full(len(is_observed), np.nan)
            values[places] = alias["weights"] @ columns
            state = alias["state"] if continuing else None
            errors = np.abs(values - extrapolate(values, is_observed, self.order, state))[places]
            rounding = 1e-9 * np.abs(alias["weights"]) @ np.abs(columns)
            is_inestimable |= errors > alias["tolerance"] + rounding
        return is_inestimable

    def _filter_rows(
        self,
        batch: Batch,
        actual: Floats | None,
        places: Ints,
        continuing: bool,
        first: int,
        refuse_unseen: bool,
    ) -> tuple[Floats, Floats, NewRows]:
        """Return each row's prediction from the `actual` values before it, its standard error over
        the shocks' standard deviation, and its status. The other parameters are from `_places`."""
        own, (x, rows) = self.predictor, regressors(self.design, batch, refuse_unseen)
        level = own.mean + own.drift * (first + places) + own.slopes @ x
        noise = np.full(places.max() + 1, np.nan)
        if actual is not None:
            noise[places] = actual - level
        if (mask := self._find_inestimable(x, places, first, np.isfinite(noise), continuing)).any():
            level[mask], noise[places[mask]], rows.status[mask] = (
                np.nan,
                np.nan,
                Status.NOT_ESTIMABLE,
            )
        expected, variances = predictions(
            noise, self.order, own.parameters, own.end if continuing else None
        )
        errors = np.where(np.isnan(level), np.nan, np.sqrt(variances[places]))
        return level + expected[places], errors, rows

    def filtered(self, batch: Batch, request: Request) -> tuple[Floats, Floats, NewRows, Ints]:
        """The results of `_filter_rows`, and the rows' places in the series."""
        responses = None if request.forecasting else observed(self.design, batch)
        actual = None if responses is None else responses[0]
        places, continuing, first = self._places(
            batch, actual is None or bool(np.isnan(actual).all())
        )
        return *self._filter_rows(
            batch, actual, places, continuing, first, request.refuse_unseen
        ), places

    def score(self, batch: Batch, request: Request) -> Scored:
        if not batch.size:
            return Scored.empty(1, np.zeros(0, np.uint8), request)
        prediction, errors, rows, _ = self.filtered(batch, request)
        scores = Scores(prediction[None])
        margins = self.predictor.shock_sd * errors * t_quantile(request.level, np.inf)
        if request.interval:
            scores.lower, scores.upper = scores.prediction - margins, scores.prediction + margins
        rows.status[np.isnan(prediction) & (rows.status <= Status.EXTRAPOLATING)] = Status.MISSING
        if request.flags_unreliable:
            flag_far_rows(self.design, batch, rows.status, self.design.spec.inputs)
        return Scored(scores, rows.status, rows.undefined)

    def training_batch(self, data: Any, verify_rows: bool = True) -> Batch:
        """The series' rows, gaps too."""
        rows, spec = self.training_rows(data), self.design.spec
        if verify_rows and not rows.tally.matches(self.fingerprint):
            raise changed_error()
        return rows.source.gather(lambda batch: selected(spec, batch), "A series")

    def in_order(self, data: Any = None) -> tuple[Batch, Ints, Floats, Floats]:
        """The training rows, their steps, one-step predictions, and innovations scaled to the
        shocks' variance."""
        return self._innovations(self.training_batch(data))

    def _innovations(self, batch: Batch) -> tuple[Batch, Ints, Floats, Floats]:
        prediction, errors, _, places = self.filtered(batch, Request(refuse_unseen=False))
        actual = observed(self.design, batch)
        assert actual is not None
        innovations = (actual[0] - prediction) / errors
        # Those of an exact fit are rounding errors.
        return batch, places, prediction, innovations * (self.predictor.shock_sd > 0)

    def residual_series(self, data: Any = None) -> Floats:
        """At each step in turn; NaN at a gap."""
        _, places, _, innovations = self.in_order(data)
        series = np.full(places.max() + 1, np.nan)
        series[places] = innovations
        return series

    def training_values(self, data: Any, kind: str, verify_rows: bool = True) -> Floats:
        batch, _, prediction, innovations = self._innovations(
            self.training_batch(data, verify_rows)
        )
        found = np.full((1, self.fingerprint[0] if verify_rows else data.size), np.nan)
        found[0, row_numbers(batch.rows)] = prediction if kind == "fitted" else innovations
        return found

    def _locate_new_rows(self, batch: Batch) -> tuple[Batch, Ints, Floats]:
        """Return the rows of `batch` that follow the fit's end, their steps from 0, and their
        responses, which are NaN where not observed."""
        own, name, spec = self.predictor, self.recipe["time"], self.design.spec
        places = np.arange(batch.size)
        if (own.clock or own.row_clock) and name in batch.columns:
            places, _, first = self._places(batch, False)
            places = places + first - own.length
            if places.min() < 0:
                warn(
                    f"The forecast does not use rows of data= whose {name!r} is not after the end "
                    "of the fitted series. To revise those values, fit again."
                )
                batch, places = batch.take(np.flatnonzero(places >= 0)), places[places >= 0]
        if (responses := observed(self.design, batch)) is None:
            return batch, places, np.full(batch.size, np.nan)
        is_undefined = np.isnan(responses[0])
        for column in spec.columns_of(spec.responses):
            if (is_missing := gaps(batch.columns[column])) is not None:
                is_undefined &= ~is_missing
        if is_undefined.any():
            raise BetahatError(
                f"{spec.responses[0].text} is not finite in row "
                f"{batch.rows[int(is_undefined.argmax())]} (counting from 0) of data=. Correct or "
                "blank that value."
            )
        return batch, places, responses[0]

    def _warn_of_unused_inputs(
        self, status: Array, is_observed: Mask, residuals: Floats, actual: Floats
    ) -> None:
        if (status == Status.NOT_ESTIMABLE).any():
            names = list(self.coef)[len(self.order.names) :]
            warn(
                f"{listing([name for name in names if self.coef[name] is None])} has no estimate, "
                "and data= has values of it that need one. Those steps have no forecast."
            )
        if (status == Status.UNSEEN_LEVEL).any():
            warn(
                "A factor in data= has a level that the fit never saw, so some forecasts are null."
            )
        if np.isnan(residuals[is_observed]).any():
            warn(
                "An observation in data= is not used, since its regressors are missing or invalid."
            )
        if not self.predictor.shock_sd and (np.abs(residuals) > 1e-9 * np.abs(actual)).any():
            warn(
                "The fit has zero variance, which the observations in data= contradict. Fit again."
            )

    def forecast_columns(
        self, steps: int | None, future: Batch | None, level: float
    ) -> dict[str, Any]:
        own, name = self.predictor, self.recipe["time"]
        batch, places, actual = Batch({}, range(0)), np.zeros(0, int), np.zeros(0)
        if future is not None and future.size:
            batch, places, actual = self._locate_new_rows(future)
        # The forecast starts after the last new observation.
        origin = int(places[np.isfinite(actual)].max(initial=-1)) + 1
        if steps is None and (places >= origin).any():
            steps = int(places.max()) + 1 - origin
        steps = require_count("h", steps, 1, MOST_STEPS)
        length = origin + steps
        require_memory(
            64.0 * length * self.design.layout.predictors, "The forecast", "Ask for fewer steps."
        )
        times = {} if own.clock is None else {name: Clock(**own.clock).after(length)}
        needed = [column for column in self.design.spec.inputs if column not in times]
        lacking = [column for column in needed if column not in batch.columns]
        # The index in `batch` of each step's row, or -1.
        indices = np.full(length, -1)
        indices[places[places < length]] = np.flatnonzero(places < length)
        if lacking or (needed and (indices[origin:] < 0).any()):
            message = (
                f"The forecast needs the regressors ({listing(lacking or needed)}) at each of the "
                f"next {counted(steps, 'step')}. Pass them as data=."
            )
            if origin:
                message += (
                    " Those steps follow the last response in data=; to forecast its own rows, "
                    "remove the response column."
                )
            raise BetahatError(message)
        places = np.flatnonzero(indices >= 0) if needed else np.arange(length)
        actual = np.append(actual, np.nan)[indices[places]]
        batch = batch.take(indices[places]) if needed else Batch({}, range(length))
        batch = replace(batch, columns=batch.columns | {k: v[places] for k, v in times.items()})
        prediction, errors, rows = self._filter_rows(batch, actual, places, True, own.length, False)
        if (is_missing := (rows.status == Status.MISSING) & (places >= origin)).any():
            raise BetahatError(
                rows.undefined
                or (
                    f"A future regressor ({listing(needed)}) is missing in row "
                    f"{batch.rows[int(is_missing.argmax())]} (counting from 0)."
                )
            )
        if origin or rows.status.any():
            self._warn_of_unused_inputs(
                rows.status, np.isfinite(actual), actual - prediction, actual
            )
        flag_far_rows(self.design, batch, rows.status, needed)
        prediction, errors = prediction[-steps:], own.shock_sd * errors[-steps:]
        margins = errors * t_quantile(level, np.inf)
        figures = {
            "prediction": prediction,
            "std_error": errors,
            "lower": prediction - margins,
            "upper": prediction + margins,
        }
        scores = Scores(prediction[None], figures["lower"][None], figures["upper"][None])
        figures |= original_units(self.design, scores) | {"status": rows.status[-steps:]}
        labels: dict[str, Any] = {"step": np.arange(1, steps + 1)} | {
            free_name(key, {"step", *figures}): values[origin:] for key, values in times.items()
        }
        return labels | figures
