"""The commands that judge, compare and draw fits."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import betahat
from betahat.cli.arguments import Integer, Text, parse_folds
from betahat.cli.commands import WeightType, fits_from
from betahat.cli.fitting import Report, write_page
from betahat.cli.session import OUTPUT, READING, Output, Reading
from betahat.core.errors import BetahatError
from betahat.core.files import replacing
lazy from betahat.cli.output import print_json, show_table, write_frames
lazy from betahat.results import tables

_PICTURES = (".png", ".svg", ".pdf")


def _headed(fits: list[betahat.Fit], items: tuple[str, ...]) -> dict[str, betahat.Fit]:
    return {item.removesuffix(".json"): fit for item, fit in zip(items, fits, strict=False)}


def check(
    model: Text,
    data: Text,
    /,
    *,
    family: str | None = None,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    offset: str | None = None,
    where: str | None = None,
    time: str | None = None,
    seed: Integer = 0,
    report: Report = None,
    reading: Reading = READING,
    output: Output = OUTPUT,
) -> None:
    """Say what is wrong with a model, and which remedies helped. With --strict, a finding fails.

    Args:
        model: A file written by --save, or a formula.
        data: The rows that the model was fitted to.
        family: For a formula, fit a GLM of this family in place of least squares.
        weights: For a formula, as in ols.
        weight_type: For a formula, as in ols.
        offset: For a formula, as in ols.
        where: For a formula, as in ols.
        time: The column that orders the rows in time, or row if they are in that order. By default,
            a date column by which they are sorted.
        seed: For the folds and, on large data, the sample.
    """
    options: dict[str, Any] = {
        "family": family,
        "weights": weights,
        "weight_type": weight_type,
        "offset": offset,
        "where": where,
    }
    (fit,), source = fits_from(
        (model, data), reading, output, report, requires_data=True, **options
    )
    found = betahat.check(fit, time=time, seed=seed, data=source)
    if output.json:
        print_json(found.to_plain())
    else:
        print(found)
    if output.strict and found.findings:
        raise BetahatError(f"{found.verdict} (--strict)")
    if output.out is not None:
        names = ("kind", "size", "message")
        write_frames(
            [tables.table({n: [getattr(f, n) for f in found.findings] for n in names})], output.out
        )
    write_page(fit, report, source, found)


def compare(
    *models: Text,
    metric: Literal["rmse", "mae", "error_rate"] | None = None,
    folds: str = "10",
    groups: str | None = None,
    time: str | None = None,
    seed: Integer = 0,
    reading: Reading = READING,
    output: Output = OUTPUT,
) -> None:
    """Rank models by cross-validation on the same rows and folds.

    Args:
        models: Saved models or formulas, then the data file.
        metric: By default the root mean squared error, or the error rate for classes.
        folds: Their number, loo for one row each, or a column of fold labels.
        groups: A column whose groups are never split between folds.
        time: A column to order by; each fold is then predicted from earlier rows only.
        seed: For the random folds.
    """
    fits, source = fits_from(models, reading, output, requires_data=True)
    frame = betahat.compare(
        _headed(fits, models),
        metric=metric,
        folds=parse_folds(folds),
        groups=groups,
        time=time,
        seed=seed,
        data=source,
    )
    show_table(frame, output.out, output.json)


def table(
    *models: Text,
    format: Literal["text", "markdown", "html", "latex"] = "text",
    digits: Integer = 4,
    reading: Reading = READING,
) -> None:
    """Print models' estimates side by side.

    Args:
        models: Saved models or formulas, then the data file if there is a formula.
        format: What to write it in.
        digits: Significant digits.
    """
    fits, source = fits_from(models, reading, OUTPUT)
    if source is not None and all(fit.source is None for fit in fits):
        raise BetahatError(
            f"{models[-1]!r} is not a saved model, and a table of saved models uses no data."
        )
    print(betahat.table(_headed(fits, models), format=format, digits=digits))


def plot(
    *models: Text,
    out: Annotated[Path, Parameter(group="Output")],
    kind: str | None = None,
    term: str | None = None,
    reading: Reading = READING,
) -> None:
    """Draw one or more models.

    Args:
        models: Saved models or formulas, then the data file if the plot shows rows.
        out: A .png, .svg or .pdf file.
        kind: Such as fit, residuals, qq, leverage, partial, coefficients, path, cv, roc or tree. By
            default, the one that says most about the model.
        term: For partial, the one input to show.
    """
    if out.suffix.lower() not in _PICTURES:
        raise BetahatError(f"--out {str(out)!r} must end in one of {', '.join(_PICTURES)}.")
    fits, source = fits_from(models, reading, OUTPUT, out)
    figure = betahat.plot(_headed(fits, models), kind=kind, term=term, data=source)  # type: ignore[arg-type]
    with replacing(out) as file:
        figure.savefig(file, format=out.suffix.lower()[1:], dpi=150)
