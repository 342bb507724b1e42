"""The objective `deviance / (2 W) + penalty * sum(l1 |b| + l2 b**2 / 2)`, of weight W.

Columns are never standardised in place: their scales go into `l1` and `l2`. So do the sample's
working units, which leaves `penalty` in the data's units.
"""

from dataclasses import dataclass

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.families import Gaussian, Tweedie
from betahat.numerics.losses import Deviance
from betahat.numerics.samples import Sample, Table
from betahat.numerics.units import Units, scale_by_power_of_two
lazy from betahat.numerics.compiled.shrinking import solve_path

# The linear predictor has the response's units to this power.
_LINK_POWERS = frozendict(identity=1, log=0, sqrt=0.5, inverse=-1, inverse_squared=-2)


@dataclass(frozen=True)
class Shrinkage:
    l1_ratio: float
    factors: Floats
    standardise: bool
    nonnegative: bool
    # None for squared error.
    loss: Deviance | None
    # Whether penalties are in the working units instead.
    in_working_units: bool = False

    @property
    def allows_rescaled_response(self) -> bool:
        """Whether the deviance is homogeneous in the response and its mean."""
        return self.loss is None or isinstance(self.loss.family, Gaussian | Tweedie)

    def get_exponents(self, units: Units) -> tuple[int, float]:
        """Those of the working units of the linear predictor, and of one row's deviance."""
        exponent = int(units.responses[0])
        if self.loss is None or not exponent:
            return exponent, 2 * exponent
        power = self.loss.family.power if isinstance(self.loss.family, Tweedie) else 0
        return int(_LINK_POWERS[self.loss.link] * exponent), (2 - power) * exponent

    def convert_offset(self, table: Table) -> Floats:
        """The table's offset in the linear predictor's working units."""
        if not (exponent := table.units.responses[0]):
            return table.offset
        if self.loss is not None and self.loss.link == "log":
            return table.offset - exponent * np.log(2)
        return np.ldexp(table.offset, -self.get_exponents(table.units)[0])

    def per_column(self, sample: Sample, slack: float) -> Floats:
        """As `solve_path` takes them."""
        scales = sample.scales(True) if self.standardise else 1.0
        sizes = np.sqrt(sample.squares)
        l1 = self.l1_ratio * self.factors * scales
        l2 = (1 - self.l1_ratio) * self.factors * scales**2
        if sample.units.rescaling is not None and not self.in_working_units:
            predictor_exponent, deviance_exponent = self.get_exponents(sample.units)
            exponents = predictor_exponent - sample.units.columns * (not self.standardise)
            l1 = scale_by_power_of_two(l1, exponents - deviance_exponent)
            l2 = scale_by_power_of_two(l2, 2 * exponents - deviance_exponent)
        # A constant column stays at zero, whatever its own size.
        l1, l2 = np.where(sizes > 0, l1, 1.0), np.where(sizes > 0, l2, 0.0)
        bounded = np.full(len(l1), self.nonnegative)
        return np.array([l1, l2, bounded, np.where(sizes > 0, slack * sizes, np.inf)])

    def deviances(self, sample: Sample, coefficients: Floats) -> Floats:
        """For each row of an intercept and slopes."""
        if self.loss is None:
            return sample.squared_errors(coefficients[:, None])[:, 0]
        assert isinstance(sample, Table)
        parts = np.array_split(coefficients, -(-len(coefficients) * len(sample.weights) // 2**22))
        offset = self.convert_offset(sample)
        each = (eta + offset for part in parts if len(part) for eta in sample.predictors(part))
        found = [self.loss.at(sample.y[0], eta[None], None).losses @ sample.weights for eta in each]
        return np.nan_to_num(found, nan=np.inf)


class Quadratic:
    """The kernel's state for one matrix, which may grow."""

    def __init__(self, room: int) -> None:
        self.factor, self.members = np.empty((room, room)), np.zeros(room, np.int64)
        self.state, self.converged = np.zeros(2), True

    def solve(
        self, gram: Floats, gradient: Floats, start: Floats, penalties: Floats, columns: Floats
    ) -> Floats:
        path = np.empty((len(penalties), len(start)))
        own = (gradient.copy(), start.copy(), penalties.copy(), np.ascontiguousarray(columns))
        self.converged &= solve_path(gram, *own, self.factor, self.members, self.state, path)
        return path
