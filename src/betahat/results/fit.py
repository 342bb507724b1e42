"""What every fit offers."""

import copy
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from betahat.core.arrays import Array, Floats
from betahat.core.errors import BetahatError, listing, require_choice, require_level
from betahat.core.files import require_not_an_input
from betahat.core.notes import Note, raise_warnings
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.data.columns import Batch
from betahat.data.inputs import as_source
from betahat.data.source import Source
from betahat.design.design import Design
from betahat.design.new_rows import STATUS_NAMES, as_trained
from betahat.design.rows import changed_error
from betahat.results import quantities, scoring
from betahat.results.calibration import inverted_rows
from betahat.results.plain import figure
from betahat.results.predictor import Interval, Request
from betahat.results.printing import Printable
from betahat.results.recipe import Recipe
from betahat.results.scoring import Scored
from betahat.results.storage import write_model
from betahat.results.tables import stacked, table, table_of_rows

Unseen = Literal["error", "missing"]


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Printable, ABC):
    """A fitted model. It cannot be changed; print it for a summary."""

    title: str
    recipe: Recipe
    design: Design
    # What was done to the data, or went wrong.
    notes: tuple[Note, ...]
    # The rows that were fitted, and what they were like. Saving and pickling drop the rows.
    source: Source | None
    fingerprint: list[int]
    # How to fit another recipe to those rows.
    fitter: Callable[[Recipe, Source], Fit] | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def terms(self) -> pl.DataFrame:
        """A row for each term: its estimate, standard error, test and interval."""

    @property
    @abstractmethod
    def coef(self) -> Mapping[Any, Any]:
        """The estimates by term; by response, class or group first where there are several."""

    @property
    @abstractmethod
    def stats(self) -> Mapping[Any, Any]:
        """Figures for the whole fit; by response or group first where there are several."""

    @property
    @abstractmethod
    def cov(self) -> Any:
        """The covariance matrix of the estimates, in the order of `terms`."""

    @abstractmethod
    def score(self, batch: Batch, request: Request) -> Scored: ...

    @abstractmethod
    def training_values(self, data: Any, kind: str) -> Floats:
        """For each response and input row: "fitted", or a kind of residual."""

    @abstractmethod
    def for_each(self, rows_of: Callable[[Any], list[dict[str, Any]]]) -> list[dict[str, Any]]:
        """The rows of a table about a `SingleFit`: this one's, or each group's after its keys."""

    @abstractmethod
    def to_plain(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def level(self) -> float: ...

    @property
    def classes(self) -> Array | None:
        """The labels that a classifier predicts."""
        return None

    @property
    def detail_names(self) -> list[str]:
        return []

    @property
    def notes_with_causes(self) -> tuple[Note, ...]:
        """The notes as warned at fitting time, which may quote cells and so are never stored."""
        return self.notes

    def needed_columns(self) -> list[str]:
        """The columns that new data must have."""
        return list(self.design.spec.inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {
            "source": None,
            "fitter": None,
        }

    def __copy__(self) -> Self:
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The source is only read, and may own a temporary file, so copies share it.
        memo[id(self.source)] = self.source
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return replace(self, **copy.deepcopy(fields, memo))

    def training_source(self, data: Any = None) -> Source:
        if data is not None:
            return as_source(data)
        if self.source is None:
            raise BetahatError(
                "This fit no longer holds its rows: it was saved or pickled, or is one "
                "group's. Pass a saved fit's rows as data=; fit a group again with where=; "
                "or, for fitted values and residuals, call augment(data)."
            )
        return self.source

    def _shaped(self, values: Floats) -> Array:
        if (classes := self.classes) is None:
            return values[0] if len(values) == 1 else values.T
        if not np.isnan(values[0].sum()):
            return classes.take(values[0].astype(np.intp))
        return scoring.class_labels(classes, values[0]).mapped(classes.astype(object), None)

    def _training(self, kind: str, data: Any = None) -> Array:
        with computing():
            values = self.training_values(data, kind)
        result = (
            self._shaped(values)
            if kind == "fitted"
            else values[0]
            if len(values) == 1
            else values.T
        )
        result.flags.writeable = False
        return result

    @cached_property
    def fitted(self) -> Array:
        """The prediction for each input row; NaN where the row was not used."""
        return self._training("fitted")

    @cached_property
    def residuals(self) -> Floats:
        """The response less the prediction for each input row; NaN where the row was not used."""
        return self._training("response")

    @property
    def weights(self) -> Floats:
        """How much each input row counted in a robust fit, from 0 to 1; NaN where it was not
        used."""
        if self.recipe.model != "robust":
            raise AttributeError("Only a fit from robust has weights of its own.")
        return self._training("weight")

    @checks_options
    def predict(self, data: Any, *, unseen: Unseen = "error") -> Array:
        """One prediction for each row of `data`, missing where an input is.

        A level that no training row had is an error, unless `unseen="missing"`.
        """
        require_choice("unseen", unseen, ("error", "missing"))
        request = Request(refuse_unseen=unseen == "error", details=False)
        with computing():
            parts = scoring.scored_batches(
                self, as_source(data), request, lambda _, scored: scored.scores.prediction
            )
            return self._shaped(np.hstack(list(parts)))

    @checks_options
    def augment_batches(
        self,
        data: Any,
        *,
        interval: Interval = "confidence",
        level: float | None = None,
        keep: Any = None,
        unseen: Unseen = "missing",
    ) -> Iterator[pl.DataFrame]:
        """`augment` a batch at a time, for data that is larger than memory."""
        require_choice("interval", interval, ("confidence", "prediction", None))
        require_choice("unseen", unseen, ("error", "missing"))
        require_level(level := self.level if level is None else level)
        if (
            self.classes is not None or self.design.has_components or self.detail_names == ["leaf"]
        ) and interval == "confidence":
            interval = None
        source, request = self.training_source(data), Request(interval, level, unseen == "error")
        with computing():
            yield from scoring.augmented_batches(
                self, source, request, scoring.kept_names(keep, source)
            )

    @checks_options
    def augment(
        self,
        data: Any = None,
        *,
        interval: Interval = "confidence",
        level: float | None = None,
        keep: str | Sequence[str] | bool | None = None,
        unseen: Unseen = "missing",
    ) -> Any:
        """A table with a row for each row of `data`, by default the data that was fitted.

        It has the row's number, the `keep` columns, the prediction, an interval for its mean
        ("confidence") or for a new observation ("prediction"), the residual and a status. A pandas
        frame in gives a pandas frame out, with its index.
        """
        direct = scoring.holds_its_columns(data)
        batches = self.augment_batches(
            data, interval=interval, level=level, keep=None if direct else keep, unseen=unseen
        )
        result = stacked(list(batches))
        return (
            scoring.beside_input(result, data, scoring.kept_names(keep, as_source(data)))
            if direct
            else result
        )

    @checks_options
    def forecast(
        self, h: int | None = None, *, data: Any = None, level: float | None = None
    ) -> pl.DataFrame:
        """An ARIMA fit's next `h` steps, with standard errors and intervals for the values.

        `data` holds rows after the end of the fitted series. Those with a response are new
        observations, and the forecast starts after the last of them. The others give the
        regressors' future values; regressors made from the time column need none.
        """
        if self.recipe.model != "arima":
            raise BetahatError("Only a fit from arima forecasts. Use predict with the new rows.")
        require_level(level := self.level if level is None else level)
        future = None
        with computing():
            if data is not None:
                source, spec = as_source(data), self.design.spec
                if set(usable_names := spec.columns_of(spec.nodes)).isdisjoint(source.names):
                    raise BetahatError(
                        "data= has none of the model's columns. Pass new observations or "
                        f"regressors under those names: {listing(usable_names)}."
                    )
                names = [name for name in spec.columns if name in source.names]
                future = source.select(names, self.design.kinds).gather(
                    lambda batch: as_trained(self.design, batch), "A forecast"
                )
            columns = self.forecast_columns(h, future, level)
        return table(columns | {"status": pl.Series(STATUS_NAMES).gather(columns["status"])})

    def forecast_columns(
        self, steps: int | None, future: Batch | None, level: float
    ) -> dict[str, Any]:
        raise NotImplementedError

    def test(self, hypotheses: str | Sequence[str]) -> pl.DataFrame:
        """The joint Wald test of equations in the terms, such as "x = 2*z" or "x = 0, z = 0"."""
        with computing():
            return table_of_rows(
                self.for_each(lambda fit: quantities.test_rows(fit.estimates, hypotheses))
            )

    def derive(
        self, expressions: str | Sequence[str], *, level: float | None = None
    ) -> pl.DataFrame:
        """Functions of the terms, such as "log(2)/k", with standard errors by the delta method."""
        require_level(level := self.level if level is None else level)
        with computing():
            return table_of_rows(
                self.for_each(
                    lambda fit: quantities.derived_rows(fit.estimates, expressions, level)
                )
            )

    def invert(
        self,
        y: Any,
        *,
        replicates: Any = None,
        level: float | None = None,
        weight: float | None = None,
        sigma: float | None = None,
    ) -> pl.DataFrame:
        """Calibration: for each sample, the value of the one input that gives its response.

        `y` is on the scale of the formula's left side: each sample's mean of `replicates` readings,
        or a list of its readings. A fit with `weights=` or `sigma=` needs the readings' own.
        """
        require_level(level := self.level if level is None else level)
        with computing():
            return table_of_rows(
                self.for_each(lambda fit: inverted_rows(fit, y, replicates, level, weight, sigma))
            )

    def ratios(self) -> pl.DataFrame:
        """The exponentials of the terms and their intervals: odds ratios or rate ratios."""
        if (name := self.ratio_name) is None:
            raise BetahatError(
                "Ratios need a log or logit link. Use derive for other functions of the terms."
            )
        with np.errstate(over="ignore"):
            ratios = {
                c: np.exp(self.terms[c].to_numpy()) for c in ("estimate", "conf_low", "conf_high")
            }
        labels = {column.name: column for column in self.terms.get_columns()[:-6]}
        return table(
            labels
            | ratios
            | {"p_value": self.terms["p_value"], "ratio": [name] * self.terms.height}
        )

    @property
    def ratio_name(self) -> str | None:
        return None

    def residuals_of(
        self, kind: Literal["response", "deviance", "pearson", "working"], data: Any = None
    ) -> Floats:
        """A kind of residual for each input row. Pearson and deviance residuals include the
        weights."""
        require_choice("kind", kind, ("response", "deviance", "pearson", "working"))
        return self._training(kind, data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for `betahat.load`. It holds no code, and says if it holds
        rows."""
        require_not_an_input(path, self.source.paths if self.source else [])
        write_model(self.to_plain(), path)
        self.report_stored_data()

    def report_stored_data(self) -> None:
        for description in self.describe_stored_data():
            print(f"betahat: the saved model holds {description}.", file=sys.stderr)

    def describe_stored_data(self) -> Iterator[str]:
        """Yield a description of each part of the model that holds training rows or values."""
        held = [self.rows_held, *(state.get("rows_held") for state in self.design.states.values())]
        yield from filter(None, held)

    @property
    def rows_held(self) -> str | None:
        return None

    @property
    def path(self) -> pl.DataFrame:
        """A row for each step: each penalty, subset or number of components; or each iteration."""
        raise AttributeError("Each group has its own path: use fit[group].path.")

    @checks_options
    def at(
        self,
        value: float | None = None,
        *,
        penalty: float | None = None,
        size: int | None = None,
        components: int | None = None,
    ) -> Fit:
        """The fit at another penalty, size or number of components.

        A saved fit has the penalties and components on its `path`; anything else needs the rows.
        """
        given = {"penalty": penalty, "size": size, "components": components}
        if (name := next((name for name in given if name in self.recipe.options), None)) is None:
            raise BetahatError(
                f"A fit from {self.recipe.model} has no penalty, size or components."
            )
        values = [own for own in (value, *given.values()) if own is not None]
        if len(values) != 1 or (value is None and given[name] is None):
            raise BetahatError(f"For a fit from {self.recipe.model}, call at({name}=...).")
        recipe = replace(self.recipe, options=self.recipe.options | {name: figure(values[0])})
        if (stored := self._stored_at(recipe, name)) is not None:
            return stored
        if self.source is None or self.fitter is None:
            raise BetahatError(
                f"This fit no longer holds its rows, and did not keep {name}={values[0]}. "
                f"Call {self.recipe.model} with it."
            )
        fit = self.fitter(recipe, self.source)
        if fit.fingerprint != self.fingerprint:
            raise changed_error()
        raise_warnings(fit.notes)
        return fit

    def _stored_at(self, recipe: Recipe, name: str) -> Fit | None:
        return None

    def common_plain(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "recipe": vars(self.recipe),
            "design": self.design.to_plain(),
            "notes": [vars(note) for note in self.notes],
            "fingerprint": self.fingerprint,
        }


def common_fields(
    plain: Mapping[str, Any],
) -> tuple[str, Recipe, Design, tuple[Note, ...], None, list[int]]:
    notes = tuple(Note(**note) for note in plain["notes"])
    return (
        plain["title"],
        Recipe(**plain["recipe"]),
        Design.from_plain(plain["design"]),
        notes,
        None,
        plain["fingerprint"],
    )
