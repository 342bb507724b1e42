"""Proof that a likelihood has no maximum (Albert and Anderson, 1984).

The proof is a direction for the coefficients that helps some rows for ever and harms none. It is
checked on every row, each against its own size, so a sound fit with extreme rows raises no alarm.
"""

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.block import Block, Passes
from betahat.numerics.combinations import combine, magnitudes
from betahat.numerics.doubled import exact
from betahat.numerics.layout import Layout
from betahat.numerics.losses import Loss


def find_divergent_direction(
    passes: Passes, layout: Layout, loss: Loss, sizes: Floats, direction: Floats
) -> Floats | None:
    """The direction, with a row for each output and zero at the coefficients that converge, if it
    is a proof."""

    def extremes(direction: Floats, largest: float | None) -> Floats:
        """The most that any row gains, and the most that any loses beyond what is allowed."""

        def summarise(block: Block) -> Floats:
            gains = loss.advantages(block.responses(1)[0], combine(block, layout, exact(direction)))
            if gains is None:
                return np.array([0.0, np.inf])
            if largest is None:
                return np.array([gains.max(), -gains.min()])
            own = combine(magnitudes(block), layout, exact(np.abs(direction))).sum(axis=0)
            return np.array([gains.max(), -(gains + 1e-6 * np.minimum(own, largest)).min()])

        return passes.reduce(summarise, np.maximum)

    gain, harm = extremes(direction, None)
    if not (gain > 0 and harm <= 1e-6 * gain):
        return None
    # What is left of the terms that do converge is no part of the proof.
    direction = np.where(np.abs(direction) * sizes > 1e-6 * gain, direction, 0)
    gain, harm = extremes(direction, gain)
    return direction / gain if gain > 0 and harm <= 0 else None
