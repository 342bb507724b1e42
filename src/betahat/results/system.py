"""The fit of a stacked system, whose new data is a list of settings t."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.results.predictor import Interval
from betahat.results.single import SingleFit
from betahat.results.tables import table


def matrices_of(h: Callable[[Any], Any], t: Any) -> Floats:
    """M x d x n. A vector from h is one row."""
    if not callable(h):
        raise BetahatError("h must be a function that gives a d x n matrix for one t.")
    settings = t.to_numpy() if hasattr(t, "to_numpy") else t
    if not hasattr(settings, "__len__") or getattr(settings, "ndim", 1) == 0 or not len(settings):
        raise BetahatError("t must be a list or array with an entry for each measurement.")
    matrices: list[Floats] = []
    for i, setting in enumerate(settings):
        given = h(setting)
        try:
            matrices.append(np.atleast_2d(np.asarray(given, float)))
        except TypeError, ValueError:
            raise BetahatError(f"h(t[{i}]) is not a matrix of numbers.") from None
        if matrices[i].ndim != 2 or matrices[i].shape != matrices[0].shape or not matrices[i].size:
            raise BetahatError(
                f"h must give a d x n matrix of one shape, but h(t[{i}]) has shape "
                f"{matrices[i].shape}."
            )
    result = np.array(matrices)
    if not (finite := np.isfinite(result).all(axis=(1, 2))).all():
        raise BetahatError(f"h(t[{finite.argmin()}]) is not finite. Leave that measurement out.")
    return result


@dataclass(frozen=True, eq=False, repr=False)
class SystemFit(SingleFit):
    h: Callable[[Any], Any]
    # The system A x = b as it was given, before any weighting: d rows for each measurement.
    A: Floats
    b: Floats
    outputs: int

    def _columns(self, t: Any) -> dict[str, Floats]:
        matrix = self.A if t is None else matrices_of(self.h, t).reshape(-1, self.A.shape[1])
        return dict(zip(self.estimates.names, matrix.T, strict=True))

    def predict(self, data: Any, **options: Any) -> Floats:
        """A row of d outputs for each setting in `data`."""
        return super().predict(self._columns(data), **options).reshape(-1, self.outputs)

    def augment(  # type: ignore[override]
        self, data: Any = None, *, interval: Interval = "confidence", level: float | None = None
    ) -> pl.DataFrame:
        """A row for each setting in `data` and each output."""
        if interval == "prediction" and np.isinf(self.estimates.df):
            raise BetahatError(
                "With known errors, add a new measurement's own variance to the confidence "
                "interval's."
            )
        frame = super().augment(self._columns(data), interval=interval, level=level)
        rows, outputs = np.divmod(np.arange(frame.height), self.outputs)
        return table(frame.to_dict() | {"row": rows}).insert_column(1, pl.Series("output", outputs))

    def training_values(self, data: Any, kind: str, verify_rows: bool = True) -> Floats:
        fitted = self.predict(None)
        return (fitted if kind == "fitted" else self.b.reshape(fitted.shape) - fitted).T

    def to_plain(self) -> dict[str, Any]:
        raise BetahatError(
            "A stacked fit cannot be saved, because h is a Python function and a model file "
            "holds no code."
        )
