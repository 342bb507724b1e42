"""The commands that use a fit, or look at a file."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

lazy import polars as pl

import betahat
from betahat.cli.arguments import (
    WHOLE_NUMBER,
    Integer,
    Text,
    parse_columns,
    parse_folds,
    spell_as_flags,
)
from betahat.cli.fitting import Report, write_page
from betahat.cli.session import OUTPUT, READING, Output, Reading
from betahat.core.errors import BetahatError
from betahat.core.files import expand_path
lazy from betahat.cli.output import print_json, show_table, tell, write_frames
lazy from betahat.core.notes import warn
lazy from betahat.data.description import describe_columns
lazy from betahat.results.printing import note_text, wrapped
lazy from betahat.results.storage import FORMAT

WeightType = Literal["precision", "frequency", "sampling"]


def show(model: Path, /, *, report: Report = None, output: Output = OUTPUT) -> None:
    """Print a saved model.

    Args:
        model: A file written by --save.
    """
    fit = betahat.load(model)
    output.guard([model], report)
    if output.strict and (doubts := [note for note in fit.notes if note.warning]):
        raise BetahatError(f"{doubts[0].message} (--strict)")
    write_page(fit, report)
    output.report(fit)


def _require_scored(frame: pl.DataFrame) -> None:
    """For --strict: fail unless every row of a table of predictions has the status "ok"."""
    if "status" in frame.columns and (failed := frame.filter(pl.col("status") != "ok")).height:
        first = failed.row(0, named=True)
        subject = f"Row {first['row']}" if "row" in first else "A forecast"
        raise BetahatError(f"{subject} has the status {first['status']!r}. (--strict)")


def predict(
    model: Path,
    data: Text,
    /,
    *,
    interval: Literal["confidence", "prediction", "none"] | None = None,
    level: float | None = None,
    keep: list[str] | None = None,
    unseen: Literal["error", "missing"] = "error",
    reading: Reading = READING,
    output: Output = OUTPUT,
) -> None:
    """Score each row of a file of any size with a saved model, as CSV.

    Args:
        model: A file written by --save.
        data: The rows to score; - for standard input.
        interval: For the mean (confidence, the default) or for a new observation (prediction).
        level: The coverage of the interval; by default the fit's.
        keep: A column to copy to the output, such as an identifier. Repeat it for several.
        unseen: What to do with a level that no training row had.
    """
    if output.json and output.out is not None:
        raise BetahatError("predict writes its rows once: give --json or --out, not both.")
    if interval == "none" and level is not None:
        raise BetahatError("--level applies to an interval, but --interval is none.")
    fit, source = betahat.load(model), reading.open(data)
    output.guard([model, *source.paths])
    kept = parse_columns(keep, source.names)
    requests_interval = level is not None or interval not in (None, "none")

    def validate_batches(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        row_count = 0
        for batch in batches:
            if requests_interval and not any(
                name.startswith("lower") and name not in kept for name in batch.columns
            ):
                raise BetahatError(
                    f"A fit from {fit.recipe.model} has no intervals. Omit --interval and --level."
                )
            if output.strict:
                _require_scored(batch)
            row_count += batch.height
            yield batch
        if output.strict and not row_count:
            raise BetahatError("The data has no row to score. (--strict)")

    batches = fit.augment_batches(
        source,
        interval=None if interval == "none" else interval or "confidence",
        level=level,
        keep=kept,
        unseen=unseen,
    )
    write_frames(validate_batches(batches), output.out, output.json)


def forecast(
    model: Path,
    h: Integer,
    /,
    *,
    data: str | None = None,
    level: float | None = None,
    reading: Reading = READING,
    output: Output = OUTPUT,
) -> None:
    """Forecast with a saved ARIMA model.

    Args:
        model: A file written by arima --save.
        h: The number of steps.
        data: A file of the regressors' future values.
        level: The coverage of the intervals; by default the fit's.
    """
    source = reading.open_optional(data)
    output.guard([model, *(source.paths if source else [])])
    frame = betahat.load(model).forecast(h, data=source, level=level)
    if output.strict:
        _require_scored(frame)
    show_table(frame, output.out, output.json)


def _is_formula(item: str) -> bool:
    is_file = item.lower().endswith(".json") or expand_path(item).exists()
    return "~" in item and not is_file


def _is_saved_model(item: str) -> bool:
    """Judge by the file's header, since data may be JSON too and a model may have any name."""
    with suppress(OSError):
        if (path := expand_path(item)).is_file():
            with path.open("rb") as file:
                return json.dumps(FORMAT).encode() in file.read(256)
    return False


def fits_from(
    items: tuple[str, ...],
    reading: Reading,
    output: Output,
    written: Path | None = None,
    *,
    requires_data: bool = False,
    **options: Any,
) -> tuple[list[Any], Any]:
    """Load saved models and fit formulas by least squares. Also return the data, if it is last."""
    has_data = len(items) > 1 and not (_is_formula(items[-1]) or _is_saved_model(items[-1]))
    if not items or (not has_data and (requires_data or any(map(_is_formula, items)))):
        raise BetahatError("Give saved models or formulas, followed by the data file.")
    source = reading.open_optional(items[-1] if has_data else None)
    models = [(item, not _is_formula(item)) for item in items[: len(items) - has_data]]
    if source is not None and options.get("cluster"):
        options["cluster"] = parse_columns(options["cluster"], source.names)
    options = {name: value for name, value in options.items() if value is not None}
    if options and any(saved for _, saved in models):
        raise BetahatError(
            f"--{next(iter(options)).replace('_', '-')} applies to formulas; a saved model keeps "
            "its own options."
        )
    output.guard(
        [Path(item) for item, saved in models if saved] + (source.paths if source else []), written
    )
    return [
        betahat.load(item)
        if saved
        else (betahat.glm if "family" in options else betahat.ols)(item, source, **options)
        for item, saved in models
    ], source


def anova(
    *models: Text,
    type: Annotated[Literal[1, 2, 3], WHOLE_NUMBER] = 2,
    test: Literal["pillai", "wilks", "hotelling_lawley", "roy"] | None = None,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    where: str | None = None,
    se: Literal["classical", "HC0", "HC1", "HC2", "HC3", "newey_west"] | None = None,
    cluster: list[str] | None = None,
    reading: Reading = READING,
    output: Output = OUTPUT,
) -> None:
    """Test each term of a model, or nested models against each other.

    Args:
        models: Saved models or formulas, then the data file if it is needed.
        type: Test each term after earlier ones (1), those not containing it (2), or all others (3).
        test: With several responses, which MANOVA test to show.
        weights: For formulas, as in ols.
        weight_type: For formulas, as in ols.
        where: For formulas, as in ols.
        se: For formulas, as in ols.
        cluster: For formulas, as in ols.
    """
    options: dict[str, Any] = {
        "weights": weights,
        "weight_type": weight_type,
        "where": where,
        "se": se,
    }
    fits, source = fits_from(models, reading, output, cluster=cluster, **options)
    frame = betahat.anova(*fits, type=type, test=test, data=source)
    show_table(frame, output.out, output.json)


def _assess(
    question: Any, model: str, data: str, reading: Reading, output: Output, **options: Any
) -> None:
    keep = options.pop("keep")
    if keep and output.out is None:
        raise BetahatError("--keep copies columns to --out, but --out was not given.")
    (fit,), source = fits_from((model, data), reading, output, requires_data=True)
    result = question(fit, data=source, keep=parse_columns(keep, source.names), **options)
    if output.strict and (result.stats["unpredicted"] or result.stats["dropped"]):
        causes = [note.message for note in result.notes if note.kind in ("unpredicted", "missing")]
        raise BetahatError(f"{' '.join(causes)} (--strict)")
    if output.out is not None:
        write_frames([result.predictions], output.out)
    if output.json:
        confusion = {} if result.confusion is None else {"confusion": result.confusion.to_dicts()}
        print_json(
            {
                "metrics": result.metrics.to_dicts(),
                "stats": result.stats,
                **confusion,
                "notes": [vars(n) for n in result.notes],
            }
        )
    else:
        print(replace(result.printout(), notes=()).text())
    for note in result.notes:
        if not note.warning:
            tell(wrapped(spell_as_flags(note_text(note))))


def evaluate(
    model: Text,
    data: Text,
    /,
    *,
    keep: list[str] | None = None,
    reading: Reading = READING,
    output: Output = OUTPUT,
) -> None:
    """Score a saved model on other data. --out gets each row's prediction.

    Args:
        model: A file written by --save.
        data: Rows that have the response; - for standard input.
        keep: A column to copy to --out, such as an identifier. Repeat it for several.
    """
    _assess(betahat.evaluate, model, data, reading, output, keep=keep)


def cv(
    model: Text,
    data: Text,
    /,
    *,
    folds: str = "10",
    groups: str | None = None,
    time: str | None = None,
    horizon: Annotated[int | None, WHOLE_NUMBER] = None,
    seed: Integer = 0,
    keep: list[str] | None = None,
    reading: Reading = READING,
    output: Output = OUTPUT,
) -> None:
    """Cross-validate a model. --out gets each row's held-out prediction.

    Args:
        model: A file written by --save, or a formula to fit by least squares.
        data: The rows that the model was fitted to.
        folds: Their number, loo for one row each, or a column of fold labels.
        groups: A column whose groups are never split between folds.
        time: A column to order by; each fold is then predicted from earlier rows only.
        horizon: For an ARIMA model, the steps in each fold.
        seed: For the random folds.
        keep: A column to copy to --out, such as an identifier. Repeat it for several.
    """
    _assess(
        betahat.cross_validate,
        model,
        data,
        reading,
        output,
        folds=parse_folds(folds),
        groups=groups,
        time=time,
        horizon=horizon,
        seed=seed,
        keep=keep,
    )


def describe(data: Text, /, *, reading: Reading = READING, output: Output = OUTPUT) -> None:
    """Show how a file is understood: each column's type, missing count, and range or levels.

    Args:
        data: A file, folder or quoted glob; - for standard input.
    """
    source = reading.open(data)
    output.guard(source.paths)
    frame, rows, problems = describe_columns(source)
    for problem in problems:
        warn(problem)
    if not output.json and output.out is None:
        print(f"{rows:,} rows, {frame.height:,} columns\n")
    show_table(frame, output.out, output.json)
