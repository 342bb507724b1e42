"""A command for each model, with the options of its function."""

import inspect
import typing
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from betahat.cli.arguments import (
    WHOLE_NUMBER,
    Text,
    parse_assignments,
    parse_columns,
    parse_folds,
    parse_numbers,
)
from betahat.cli.session import OUTPUT, READING, Output, Reading, print_warning
lazy from betahat.reporting.page import write_report

_Save = Annotated[
    Path | None, Parameter(group="Output", help="Save the model as JSON, for predict and show.")
]
# Options that the command takes only as text.
_SPELT = {
    "folds": str | None,
    "features": str | None,
    "hidden": str | None,
    "tau": str | None,
    "order": str | None,
    "seasonal": str | None,
}
Report = Annotated[Path | None, Parameter(group="Output", help="Write an HTML page about the fit.")]
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_DATA_HELP = (
    "A CSV, TSV, Parquet, Excel, JSON Lines or ARFF file, a folder or a quoted glob; - for "
    "standard input."
)


def _origins(annotation: Any) -> set[Any]:
    return {typing.get_origin(member) for member in (annotation, *typing.get_args(annotation))}


def _spelt(default: Any) -> str | None:
    return (
        None
        if default is None
        else ",".join(map(str, default))
        if isinstance(default, tuple)
        else str(default)
    )


def _annotate(option: inspect.Parameter) -> Any:
    """The option's annotation, with strict parsing for an integer and a --no- form for a flag."""
    members = {option.annotation, *typing.get_args(option.annotation)}
    if bool in members and option.default is not False:
        negative = f"--no-{option.name.replace('_', '-')}"
        return Annotated[option.annotation, Parameter(negative=negative)]
    if int in members and not members & {str, float}:
        return Annotated[option.annotation, WHOLE_NUMBER]
    return option.annotation


def write_page(fit: Any, path: Path | None, source: Any = None, checked: Any = None) -> None:
    if path is not None:
        write_report(fit, path, source, checked)


def fitting_command(function: Callable[..., Any]) -> Callable[..., None]:
    formula, _, *options = inspect.signature(function).parameters.values()
    options = [
        p.replace(annotation=_SPELT[p.name], default=_spelt(p.default)) if p.name in _SPELT else p
        for p in options
    ]
    lists = {p.name for p in options if Sequence in _origins(p.annotation)}
    mappings = {p.name for p in options if Mapping in _origins(p.annotation)}

    def command(
        text: str,
        data: str,
        /,
        *,
        save: Path | None = None,
        report: Path | None = None,
        reading: Reading = READING,
        output: Output = OUTPUT,
        **given: Any,
    ) -> None:
        source = reading.open(data)
        output.guard(source.paths, save, report)
        given |= {name: parse_columns(given[name], source.names) for name in lists & set(given)}
        if "folds" in given:
            given["folds"] = parse_folds(given["folds"])
        given |= {
            name: parse_numbers(name, given[name])
            for name in set(_SPELT) & set(given) - {"features", "folds"}
        }
        given |= {name: parse_assignments(name, given[name]) for name in mappings & set(given)}
        with warnings.catch_warnings(record=True) as caught:
            fit = function(text, source, **given)
        # The fit's notes are printed after its summary.
        noted = {note.message for note in fit.notes}
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            if message not in noted:
                print_warning(message)
        if save is not None:
            fit.save(save)
        write_page(fit, report)
        output.report(fit)

    own = list(inspect.signature(command).parameters.values())
    parameters = [
        own[0].replace(name=formula.name, annotation=Text),
        own[1].replace(annotation=Annotated[Text, Parameter(help=_DATA_HELP)]),
        *(
            p.replace(annotation=list[str] | None if p.name in lists | mappings else _annotate(p))
            for p in options
        ),
        own[2].replace(annotation=_Save),
        own[3].replace(annotation=Report),
        *(p.replace(kind=_KEYWORD) for p in own[4:6]),
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    command.__doc__, command.__name__ = function.__doc__, function.__name__
    return command
