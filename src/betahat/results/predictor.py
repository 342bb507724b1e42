"""What every kind of fitted model can do with a block of new rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from betahat.core.arrays import Array, Floats, Mask
from betahat.design.design import Design
from betahat.numerics.block import Block
from betahat.results.estimates import Estimates
from betahat.results.plain import fields_of

Interval = Literal["confidence", "prediction"] | None


@dataclass(frozen=True)
class Request:
    interval: Interval = None
    level: float = 0.95
    refuse_unseen: bool = True
    # Whether costly details are wanted too.
    details: bool = True
    # Whether a series must not look at the responses of earlier rows.
    forecasting: bool = False
    # Whether to give a status to rows that are far from the training rows, or separated.
    flags_unreliable: bool = False


@dataclass
class Scores:
    """Each array has a row for each response and a column for each row of data."""

    # For a class, its place among the classes.
    prediction: Floats
    lower: Floats | None = None
    upper: Floats | None = None
    # More columns for `augment`, such as each class's probability.
    details: dict[str, Array] = field(default_factory=dict)
    estimable: Mask | None = None
    # The predictor before its link, which keeps the digits of probabilities near 0 and 1.
    linear: Floats | None = None
    # Whether a prediction interval had to assume a weight of 1.
    assumed_weight: bool = False
    # Whether a prediction interval ignores that the same rows chose the model's terms.
    is_optimistic: bool = False
    # The rows whose prediction is a limit, because it depends on a coefficient that diverges.
    separated: Mask | None = None


type BlockScorer = Callable[[Block, Design, Request], Scores]


class Predictor(ABC):
    """A frozen dataclass of plain numbers, whose fields are saved under its `kind`."""

    kind: ClassVar[str]
    classifies: ClassVar[bool] = False
    # Whether an observation is its prediction plus noise of the fit's own scale.
    has_noise: ClassVar[bool] = True
    # How far rounding can move the root of the deviance, relative to the predictions' norm.
    rounding: ClassVar[float] = 1e-11

    @abstractmethod
    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        """A row with a gap in a number must get NaN in some array."""

    def residuals(self, block: Block, design: Design, scores: Scores, kind: str) -> Floats:
        """Of a block that has its responses."""
        residuals = block.responses(len(scores.prediction)) - scores.prediction
        if kind in ("pearson", "deviance"):
            return np.sign(residuals) * np.sqrt(block.weighted(self.deviances(block, scores)))
        return residuals

    def deviances(self, block: Block, scores: Scores) -> Floats:
        """Each row's loss before its weight, for a block that has its responses."""
        return (block.responses(len(scores.prediction)) - scores.prediction) ** 2

    @property
    def ratio_name(self) -> str | None:
        """What the exponential of a coefficient is."""
        return None

    @property
    def rows_held(self) -> str | None:
        """What it holds of the training rows themselves."""
        return None

    def verify(self) -> None:  # noqa: B027
        """Raise ValueError if a loaded file's numbers could hang or mislead compiled code."""

    def to_plain(self) -> dict[str, Any]:
        return fields_of(self)

    def detail_names(self, design: Design) -> list[str]:
        return []

    def remarks(self, design: Design) -> list[str]:
        """Lines for the printout."""
        return []
