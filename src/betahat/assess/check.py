"""Is the model wrong? Name each fault in plain words, and try its remedies."""

from typing import Any

from betahat.assess.checker import Checker
from betahat.assess.dependence import (
    ROW_ORDER,
)
from betahat.assess.findings import Check
from betahat.assess.frequencies import expand_frequencies
from betahat.assess.remedies import RecipeBuilder
from betahat.assess.series_check import SeriesChecker
from betahat.assess.working import (
    Working,
    is_diagnosable,
    require_diagnosable,
)
from betahat.core.errors import BetahatError, require_count
from betahat.core.notes import Note
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.data.source import Source
from betahat.models.registry import fit_recipe
from betahat.results.arima import ArimaFit
from betahat.results.fit import Fit
from betahat.results.single import SingleFit


def _find_obstacle(work: Working) -> str | None:
    """Why the fit's residuals cannot be checked, if they cannot."""
    if any(note.kind == "separation" for note in work.fit.notes):
        return "has terms with no finite estimate"
    if not work.fit.figures[0].get("converged", True):
        return "did not converge"
    if work.df < 5:
        return "has fewer than 5 residual degrees of freedom"
    return "is exact to within rounding" if work.is_exact else None


def _refit_unweighted(fit: SingleFit, source: Source) -> SingleFit:
    """The same terms, with weight 1 for each row of positive weight."""
    weights = f"1 * (({fit.design.spec.numbers['weights'].text}) > 0)"
    unweighted = fit_recipe(RecipeBuilder(fit).recipe(weights=weights), source)
    assert isinstance(unweighted, SingleFit)
    return unweighted


def is_checkable(fit: Fit) -> bool:
    return is_diagnosable(fit) or isinstance(fit, ArimaFit)


@checks_options
def check(fit: Fit, *, time: str | None = None, seed: int = 0, data: Any = None) -> Check:
    """Look for what is wrong with a model, try the remedies, and say which of them helped.

    Args:
        fit: From ols, glm, select or arima.
        time: The column that orders the rows in time, or "row" if they are in that order. By
            default, a date column of the data.
        seed: For the folds and, on large data, the sample.
        data: The rows that were fitted, if the fit was saved or pickled.
    """
    require_count("seed", seed, 0)
    if isinstance(fit, ArimaFit):
        if time not in (None, fit.recipe["time"] or ROW_ORDER) or seed:
            raise BetahatError(
                "An arima fit is checked in its own time order, with nothing random. Leave time "
                "and seed out."
            )
        with computing():
            own = SeriesChecker(fit, data)
            found = [*own.autocorrelation(), *own.outliers(), *own.heteroscedasticity()]
        return Check.of(
            f"Check of {fit.title}: {fit.recipe.text}", found, [n for n in fit.notes if n.warning]
        )
    fit = require_diagnosable(fit, "check")
    title, notes = f"Check of {fit.recipe.text}", [note for note in fit.notes if note.warning]
    with computing():
        origins = None
        if fit.design.spec.weight_type == "frequency":
            if time is not None:
                raise BetahatError(
                    "time= needs one observation in each row, not frequency weights."
                )
            (fit, origins), data = expand_frequencies(fit, data), None
        work, source = Working.of(fit, data), fit.training_source(data)
        if fit.design.spec.weight_type == "sampling" and not _find_obstacle(work):
            work = Working.of(_refit_unweighted(fit, source), source)
            message = (
                "Sampling weights are not precisions, so patterns were sought in the residuals of "
                "the unweighted fit. Remedies keep the weights."
            )
            notes.append(Note("sampling", message))
        if obstacle := _find_obstacle(work):
            message = f"The fit {obstacle}, so its residuals cannot be checked."
            return Check(title, [], {}, (*notes, Note("unchecked", message, warning=True)))
        checker = Checker(fit, work, source, seed, time, origins)
        kinds = [
            "nonlinearity",
            "collinearity",
            "outliers",
            "heteroscedasticity",
            "autocorrelation",
            "overdispersion",
        ]
        if checker.seen.curves and not checker.seen.general_curve:
            kinds = ["outliers", *(kind for kind in kinds if kind != "outliers")]
        outcomes = [outcome for kind in kinds for outcome in getattr(checker, kind)()]
        return Check.of(title, outcomes, notes + checker.list_notes())
