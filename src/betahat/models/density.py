"""Maximum likelihood for the distribution of one column."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, require_choice
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec, row_expression, row_spec
from betahat.design.weights import WeightType
from betahat.models.likelihood import checked, information_criteria
from betahat.models.linear_fits import finish
from betahat.models.registry import Model, fitting, on_rows, run
from betahat.numerics.block import Block, Passes
from betahat.numerics.constancy import is_rounding_noise
from betahat.numerics.descent import Probe, newton
from betahat.numerics.distribution_fits import DISTRIBUTIONS, Summary
from betahat.numerics.distributions import t_quantile
from betahat.results.density import Density
from betahat.results.estimates import Covariance, Estimates
from betahat.results.fit import Fit
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

# Beyond this a t distribution is normal, for any sample.
_NORMAL_DF = 1e4
# With fewer observations, the t likelihood often peaks on a chance cluster of values.
_MIN_T_OBSERVATIONS = 30


@fitting()
def density(
    column: str,
    data: Any,
    *,
    distribution: Literal[
        "auto", "normal", "lognormal", "exponential", "gamma", "weibull", "t", "poisson"
    ] = "auto",
    weights: str | None = None,
    weight_type: WeightType | None = None,
    level: float = 0.95,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Fit a distribution to one column by maximum likelihood. `predict` gives the density.

    Args:
        column: A column or an expression.
        distribution: "auto" fits all that apply, ranks them by AIC, and keeps the best.
        weight_type: Counts of identical rows (the default), or inverse probabilities of being
            sampled.
        where: A condition that picks the rows, such as "x > 0".
    """
    return run(
        "density",
        column,
        data,
        distribution=distribution,
        weights=weights,
        weight_type=weight_type,
        level=level,
        where=where,
        by=by,
    )


@dataclass(frozen=True)
class _Likelihood:
    """In coordinates that have no units: logarithms of ratios to the start, and a scaled
    location."""

    passes: Passes
    name: str
    start: Floats
    # Subtracted from the values, so that a location far from zero can move by small steps.
    origin: float

    def parameters(self, point: Floats) -> tuple[Floats, Floats]:
        """And their derivatives in the coordinates."""
        values = self.start * np.exp(point)
        slopes = values.copy()
        if DISTRIBUTIONS[self.name].located:
            values[0], slopes[0] = self.start[0] + self.start[1] * point[0], self.start[1]
        return values, slopes

    def probe(self, point: Floats, curvature: bool) -> Probe:
        # The Hessian is the central difference of the exact gradient, all from one pass.
        name, origin, steps = self.name, self.origin, 1e-5 * np.eye(len(point))
        tried = [self.parameters(each) for each in (point, *(point + steps), *(point - steps))]

        def summarise(block: Block) -> Floats:
            distribution, x, weights = (
                DISTRIBUTIONS[name],
                block.responses(1)[0] - origin,
                block.weighted(np.ones(block.size)),
            )
            scores = [
                np.array(distribution.gradient(x, *values)) * slopes[:, None] @ weights
                for values, slopes in tried
            ]
            return np.concatenate(
                [[distribution.log_density(x, *tried[0][0]) @ weights, weights.sum()], *scores]
            )

        totals = self.passes.reduce(summarise)
        if not np.isfinite(totals).all():
            return Probe(np.inf, point, np.nan, 0)
        score, *others = totals[2:].reshape(-1, len(point))
        hessian = np.subtract(others[len(point) :], others[: len(point)]) / 2e-5
        bends, directions = np.linalg.eigh((hessian + hessian.T) / 2)
        # Away from the maximum it may not be concave, and the step must still go uphill.
        step = directions @ (
            score @ directions / np.maximum(np.abs(bends), 1e-14 * np.abs(bends).max())
        )
        step /= max(1.0, np.abs(step).max() / 2)
        root = directions / np.sqrt(bends) if bends[0] > 0 else None
        return Probe(
            -2 * totals[0],
            score,
            totals[1],
            int(totals[1]),
            step,
            float(step @ score),
            root,
            1e-20 * totals[1],
        )


def _summary(rows: Rows) -> Summary:
    sample = rows.sample().responses(1)[0]
    median = float(np.median(sample))
    unit = float(np.abs(sample - median).max()) or abs(median) or 1.0

    def summarise(block: Block) -> Floats:
        x = block.responses(1)[0]
        z, logs = (x - median) / unit, np.log(x / median)
        wz, wlogs = block.weighted(z), block.weighted(logs)
        total = block.size if block.weights is None else block.weights.sum()
        return np.array([total, wz.sum(), wz @ z, wlogs.sum(), wlogs @ logs])

    totals = rows.reduce(summarise)
    _, mean, square, log_mean, log_square = totals / totals[0]
    deviation, log_deviation = np.sqrt(np.maximum([square - mean**2, log_square - log_mean**2], 0))
    if is_rounding_noise(unit * deviation, median, bool(rows.design.layout.single)):
        deviation = log_deviation = 0.0
    return Summary(
        median + unit * mean,
        unit * deviation,
        np.log(median) + log_mean,
        log_deviation,
        median,
        float(np.median(np.abs(sample - median))),
    )


def _fit_one(recipe: Recipe, rows: Rows, name: str, summary: Summary) -> SingleFit:
    distribution, label = DISTRIBUTIONS[name], rows.design.coding.names[0]
    passes = checked(
        rows, distribution.outside, f"For the {name} distribution, {label}", distribution.support
    )
    passes.reduce(lambda block: 0)
    if not summary.deviation and (len(distribution.parameters) > 1 or not summary.mean):
        raise BetahatError(
            f"{label} is {summary.median:g} in every row in use, so it has no {name} distribution."
        )
    start = np.array(distribution.start(Summary(*map(np.float64, summary))))
    origin = np.zeros(len(start))
    origin[0] = summary.median * (name in ("normal", "t"))
    likelihood = _Likelihood(passes, name, start - origin, float(origin[0]))

    def light_tailed(directions: list[Floats]) -> bool:
        return name == "t" and likelihood.parameters(directions[-1])[0][2] > _NORMAL_DF

    outcome = newton(likelihood, np.zeros(len(likelihood.start)), 1e-7, 200, light_tailed)
    if not np.isfinite(outcome.last.value):
        raise BetahatError(f"The {name} likelihood overflows on {label}. Look for wild values.")
    values, slopes = likelihood.parameters(outcome.point)
    values += origin
    sound, notes = outcome.converged and outcome.last.detail is not None, []
    if outcome.finding:
        notes.append(
            Note(
                "no_maximum",
                f"The tails of {label} are no heavier than a normal's, so df has no finite "
                "estimate. Use distribution='normal'.",
                warning=True,
            )
        )
    elif not sound:
        notes.append(
            Note(
                "not_converged",
                f"The {name} fit did not converge; many tied values can leave it with no maximum.",
                warning=True,
            )
        )
    # Where a spread is estimated, normal quantiles give a small sample too short an interval.
    df = outcome.last.spread - 1 if len(values) > 1 else np.inf
    if df < 1:
        message = (
            f"The weights count observations, and sum to {outcome.last.spread:g}. With fewer than "
            "2 there are no standard errors."
        )
        notes.append(Note("too_few_observations", message, warning=True))
    elif name == "t" and sound and outcome.last.spread < _MIN_T_OBSERVATIONS:
        message = (
            f"With fewer than {_MIN_T_OBSERVATIONS} observations, the standard errors of a t fit "
            "can be much too small. Use distribution='normal', or more rows."
        )
        notes.append(Note("too_few_observations", message, warning=True))
    is_sampled = recipe["weight_type"] == "sampling"
    notes += [Note("sampling", "With sampling weights, there are no standard errors.")] * is_sampled
    covariance = (
        Covariance(
            outcome.last.detail * slopes[:, None],
            np.arange(len(values)),
            np.ones(1),
            np.ones((1, 1)),
        )
        if sound and df >= 1 and not is_sampled
        else None
    )
    df = df if df >= 1 else np.inf
    estimates = Estimates(
        list(distribution.parameters), values[None], covariance, df, recipe["level"]
    )
    # A positive parameter's interval is symmetric in its logarithm.
    margins = np.array([[-1], [1]]) * estimates.errors * t_quantile(recipe["level"], df) / slopes
    estimates = replace(
        estimates,
        intervals=np.array(
            [likelihood.parameters(outcome.point + margin)[0] + origin for margin in margins]
        ),
    )
    figures = {"distribution": name, "converged": sound} | information_criteria(
        -outcome.last.value / 2, len(values), outcome.last.spread
    )
    if "weights" in rows.design.spec.numbers and recipe["weight_type"] is None:
        figures["weight_type"] = "frequency"
    return finish(
        f"Density ({name})", recipe, rows, Density(name, values), estimates, [figures], notes
    )


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    if rows.design.layout.predictors != 1 or rows.design.layout.sparse:
        raise BetahatError("density takes one column.")
    rows.remember()
    summary = _summary(rows)
    if recipe["distribution"] != "auto":
        return _fit_one(recipe, rows, recipe["distribution"], summary)
    fits = [_fit_one(recipe, rows, "normal", summary)]
    for name in list(DISTRIBUTIONS)[1:]:
        with suppress(BetahatError):
            fits.append(_fit_one(recipe, rows, name, summary))
    fits = sorted(
        (fit for fit in fits if fit.stats["converged"] or fit is fits[0]),
        key=lambda fit: fit.stats["aic"],
    )
    ranking = {
        name: [fit.stats[name] for fit in fits] for name in ("distribution", "loglik", "aic", "bic")
    }
    ranking["delta_aic"] = [aic - ranking["aic"][0] for aic in ranking["aic"]]
    notes = fits[0].notes
    if "poisson" in ranking["distribution"]:
        notes += (
            Note(
                "counts",
                "The values are counts. A continuous density is compared as the chance of a "
                "bin of width 1, which is rough for small counts.",
            ),
        )
    return replace(fits[0], notes=notes, tables={"ranking": ranking})


def _specify(recipe: Recipe, source: Source) -> Spec:
    require_choice("distribution", recipe["distribution"], ("auto", *DISTRIBUTIONS))
    if recipe["weight_type"] == "precision":
        raise BetahatError(
            "weight_type='precision' does not apply to density, whose rows share one distribution. "
            "Use 'frequency' or 'sampling'."
        )
    if recipe["weight_type"] == "sampling" and recipe["distribution"] == "auto":
        raise BetahatError("With weight_type='sampling' there is no AIC, so give distribution=.")
    node = row_expression("The column", recipe.formula, source)
    return replace(row_spec(recipe.options, source), terms=((node,),), numeric=True).resolved(
        source
    )


MODEL = Model(
    _specify,
    on_rows(fit_rows),
    lambda recipe: f"Density ({recipe['distribution']})",
)
