"""The report: one page that needs no network, with the verdict first."""

import base64
import io
import os
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import Environment, PackageLoader

from betahat.assess.assessment import Assessment
from betahat.assess.check import check, is_checkable
from betahat.assess.findings import Check
from betahat.assess.held_out import NO_FIT, used_rows
from betahat.assess.planning import FoldOptions
from betahat.assess.validation import validate_fit
from betahat.assess.working import is_diagnosable
from betahat.core.catalogue import MODULES
from betahat.core.errors import BetahatError, counted
from betahat.core.files import replacing, require_not_an_input
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.data.source import Source
from betahat.reporting.plotting import draw_figure, kinds_for, require_rows_apply
from betahat.reporting.view import View
from betahat.results.fit import Fit
from betahat.results.printing import Printout, note_text, printable

_FOLD_OPTIONS = FoldOptions(5, default_folds=5)
_RESIDUAL_KINDS = ("residuals", "qq", "scale_location", "leverage")
_READINGS = {
    "fit": "The points should lie along the line, evenly on both sides.",
    "residuals": "The trend should be flat. A bend means a missed curve; a fan, unequal variance.",
    "qq": "Points off the line at the ends mean heavier or lighter tails than a normal's.",
    "scale_location": "A sloping trend means that the noise changes with the prediction.",
    "leverage": "Rows far to the right and far from zero pull the fit most. Rows count from 0.",
    "partial": "How the prediction moves with each input alone.",
    "coefficients": "Each estimate in its own units, with its interval where it has one.",
    "path": "The dashed line marks the fit that was chosen.",
    "cv": "Lower is better. The dashed line marks the fit that was chosen.",
    "scree": "How much of the variance each component holds.",
    "biplot": "The rows on the first two components, and the direction in which each column grows.",
    "roc": "The nearer the top left corner, the better the classes are ranked.",
    "confusion": "Counts off the diagonal are mistakes.",
    "risk": "The loss on the training rows after each iteration.",
    "density": "The curve should follow the bars.",
    "tree": "Each leaf has its own linear model. Rows that pass a test take the upper branch.",
    "forecast": "The bands are 80% and 95% intervals.",
    "acf": "Residual correlations outside the band mean that the model misses some pattern.",
    "pacf": "The same, after allowing for the shorter lags.",
}


def _redact(message: str, source: Source | None) -> str:
    """Without the paths of the data, or the error from a fold's fit."""
    message = "".join(message.partition(NO_FIT)[:2])
    for path in source.paths if source else ():
        message = message.replace(os.fspath(path), "the data")
    return message


@dataclass
class _HeldOutSection:
    printout: Printout | None = None
    # Why there is no printout.
    omission: str | None = None
    # Sentences for the verdict.
    concerns: list[str] = field(default_factory=list)


def _list_concerns(result: Assessment) -> list[str]:
    concerns, counts = [], result.counts
    values = {name: metric.value for name, metric in result.held_out.items()}
    if negative := [v for name, v in values.items() if name.partition("_")[0] == "r2" and v < 0]:
        concerns.append(
            "The model predicts held-out rows worse than their mean does "
            f"(R-squared {min(negative):.2g})."
        )
    elif values.get("auc", 1) <= 0.5:
        concerns.append(
            f"The model ranks held-out rows no better than chance (AUC {values['auc']:.2f})."
        )
    if counts["unpredicted"] > 0.1 * counts["nobs"]:
        concerns.append(f"{counted(counts['unpredicted'], 'held-out row')} had no prediction.")
    elif any(note.warning for note in result.notes):
        concerns.append("The cross-validation has warnings.")
    return concerns


def _build_held_out_section(fit: Fit, source: Source | None) -> _HeldOutSection:
    """On every row, since a fit to a sample is another model with another score."""
    if source is None:
        return _HeldOutSection(omission="This fit does not hold its rows.")
    try:
        result = validate_fit(fit, source, _FOLD_OPTIONS)
    except BetahatError as error:
        reason = _redact(str(error), source)
        return _HeldOutSection(None, reason, ["The held-out error could not be measured."])
    printout = result.printout()
    notes = [replace(note, message=_redact(note.message, source)) for note in printout.notes]
    printout = replace(printout, facts=[result.title, *printout.facts], notes=notes)
    return _HeldOutSection(printout, concerns=_list_concerns(result))


def _draw_pictures(fit: Fit, source: Source | None) -> tuple[list[dict[str, str]], dict[str, str]]:
    """The pictures, and for each kind that could not be drawn, the reason."""
    pictures, omissions, view = [], {}, View(fit, source)
    is_exact = is_diagnosable(fit) and any(note.kind == "perfect_fit" for note in fit.notes)
    for kind in kinds_for(fit, source is not None):
        if is_exact and kind in _RESIDUAL_KINDS:
            omissions[kind] = "The residuals are rounding errors."
            continue
        try:
            figure = draw_figure({"": view}, kind)
        except BetahatError as error:
            omissions[kind] = _redact(str(error), source)
            continue
        figure.savefig(image := io.BytesIO(), format="png", dpi=150, metadata={"Software": None})
        data = base64.b64encode(image.getvalue()).decode()
        pictures.append({"kind": kind, "data": data, "reading": _READINGS[kind]})
    return pictures, omissions


def _describe_unchecked_fit(warning_count: int, has_rows: bool) -> str:
    warned = f"has {counted(warning_count, 'warning')}" if warning_count else "raised no warnings"
    reason = (
        "no automatic checks exist for this kind of fit"
        if has_rows
        else "without its rows, it was not checked"
    )
    return f"The fit {warned}. Judge it by the figures below: {reason}."


def page_of(fit: Fit, source: Source | None, checked: Check | None = None) -> str:
    source = source if fit.recipe.model in MODULES else None
    # What would be raised as a warning is on the page.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        if source is not None:
            with computing():
                used_rows(fit, source)
            checked = checked or (check(fit, data=source) if is_checkable(fit) else None)
        held_out = _build_held_out_section(fit, source)
        pictures, omitted_pictures = _draw_pictures(fit, source)
    if checked is None:
        notes = tuple(note for note in fit.notes if note.warning)
        verdict = _describe_unchecked_fit(len(notes), source is not None)
    else:
        notes, verdict = checked.notes, checked.verdict
    has_warnings = any(note.warning for note in (*fit.notes, *notes))
    environment = Environment(loader=PackageLoader("betahat.reporting", "."), autoescape=True)
    environment.filters |= {"printable": printable, "note_text": note_text}
    return environment.get_template("page.html").render(
        fit=fit,
        verdict=" ".join([*held_out.concerns, verdict]),
        troubled=bool(has_warnings or held_out.concerns or (checked and checked.findings)),
        checked=checked,
        notes=notes,
        summary=fit.printout(),
        held_out=held_out,
        pictures=pictures,
        omitted_pictures=omitted_pictures,
    )


def write_report(
    fit: Fit, path: str | os.PathLike[str], data: Any = None, checked: Check | None = None
) -> None:
    source = None if data is None and fit.source is None else fit.training_source(data)
    require_not_an_input(path, source.paths if source else [])
    page = page_of(fit, source, checked)
    with replacing(path) as file:
        file.write(page.encode())


@checks_options
def report(fit: Fit, path: str | os.PathLike[str], *, data: Any = None) -> None:
    """Write one HTML page about any fit: the verdict, then the tables and plots.

    Its plots show rows of the data, so share it as you would share those.

    Args:
        fit: Any fit.
        path: The file to write.
        data: The rows that were fitted, if the fit was saved or pickled.
    """
    if not isinstance(fit, Fit):
        raise BetahatError(f"The first argument must be a fit, not a {type(fit).__name__}.")
    if not isinstance(path, str | os.PathLike):
        raise BetahatError(f"path must be the name of a file, not a {type(path).__name__}.")
    require_rows_apply(fit, data)
    write_report(fit, path, data)
