"""Loops around a GLM's minimum: the negative binomial's theta, and Firth's adjusted score."""

import numpy as np
from scipy import special

from betahat.core.arrays import Floats
from betahat.numerics import doubled
from betahat.numerics.block import Block, Mapped, Passes
from betahat.numerics.combinations import combine
from betahat.numerics.doubled import Doubled
from betahat.numerics.families import by_count
from betahat.numerics.layout import Layout
from betahat.numerics.least_squares import least_squares
from betahat.numerics.links import LINKS
from betahat.numerics.losses import Deviance
from betahat.numerics.risk import linearised
from betahat.numerics.sandwich import Scores

_MOST_THETA = 1e8


def theta_step(
    passes: Passes, layout: Layout, link: str, coefficients: Doubled, theta: float
) -> tuple[float, float]:
    """A better theta at these means, and its standard error.

    From the Poisson it is the moment estimate, or infinite if the counts are not overdispersed.
    Otherwise it is one Newton step in its logarithm.
    """

    def summarise(block: Block) -> Floats:
        y = block.responses(1)[0]
        mu = LINKS[link].mean(
            combine(block, layout, coefficients)[0] + block.extras.get("offset", 0)
        )
        if np.isinf(theta):
            return block.weighted(np.array([(y - mu) ** 2 - y, mu**2])).sum(axis=1)
        first = by_count(lambda y: special.digamma(y + theta) - special.digamma(theta), y)
        second = by_count(
            lambda y: special.polygamma(1, y + theta) - special.polygamma(1, theta), y
        )
        first += (mu - y) / (mu + theta) - np.log1p(mu / theta)
        second += mu / theta / (mu + theta) - (mu - y) / (mu + theta) ** 2
        return block.weighted(np.array([first, second])).sum(axis=1)

    first, second = passes.reduce(summarise)
    if np.isinf(theta):
        return (second / first if first * _MOST_THETA > second else np.inf), np.nan
    slope, bend = theta * first, theta * first + theta**2 * second
    step = np.clip(-slope / bend if bend < 0 else np.sign(slope), -1.5, 1.5)
    return min(theta * np.exp(step), _MOST_THETA), float(np.sqrt(-1 / second))


def firth(
    passes: Passes,
    layout: Layout,
    loss: Deviance,
    start: Doubled,
    freedom: int | None,
    iterations: int,
) -> tuple[Doubled, int, bool]:
    """Solve the score with Firth's (1993) adjustment, by Kosmidis and Firth's (2009) scoring steps.

    `freedom` divides the Pearson statistic, where the dispersion is estimated. Returns the
    coefficients, the number of steps, and whether they converged.
    """
    link, coefficients = LINKS[loss.link], start
    for iteration in range(1, iterations + 1):
        problem = linearised(passes, layout, loss, coefficients, "expected")
        solution = least_squares(problem, layout, rough=True)
        scores = Scores(solution.whitening, np.ones(1))
        dispersion = solution.response_norms[0] ** 2 / freedom if freedom else 1.0

        def adjusted(block: Block) -> Block:
            assert block.weights is not None
            eta = block.extras["eta"] + block.extras.get("offset", 0)
            leverages = scores.leverages(scores.working(block)[0])
            bias = leverages * dispersion * link.bend(eta, link.mean(eta)) / (2 * block.weights)
            # The adjustment acts as half an observation for each unit of leverage, which damps the
            # step.
            return block.with_responses(
                1,
                [(block.responses(1)[0] + bias) / (1 + leverages)],
                weights=block.weights * (1 + leverages),
            )

        step = least_squares(Mapped(problem, adjusted), layout, rough=True).coefficients
        largest = passes.reduce(lambda block: np.abs(combine(block, layout, step)).max(), max)
        coefficients = doubled.add(coefficients, Doubled(step.high * min(1.0, 2 / largest), 0.0))
        if largest < 1e-10:
            return coefficients, iteration, True
    return coefficients, iterations, False
