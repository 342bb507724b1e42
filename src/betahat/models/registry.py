"""The table of models, and the one way in which any of them is fitted."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import numpy as np

from betahat.core.arrays import Ints
from betahat.core.catalogue import MODULES
from betahat.core.errors import BetahatError, require_choice, require_level
from betahat.core.notes import raise_warnings
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.data.inputs import as_source
from betahat.data.source import Source, retry_on_type_change
from betahat.design.rows import Rows, with_rows
from betahat.design.spec import Spec
from betahat.models import help
from betahat.results.fit import Fit
from betahat.results.groups import Groups
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit
from betahat.results.stacked import StackedFits
lazy from betahat.models.features import described, with_features
lazy from betahat.models.groups import fit_groups

Impute = Literal["mean"] | None
Features = Fit | str | None


@dataclass(frozen=True)
class Model:
    # Checks the options, and says what the model needs of the data.
    specify: Callable[[Recipe, Source], Spec]
    estimate: Callable[[Recipe, Spec, Source], SingleFit]
    title: Callable[[Recipe], str]
    # A shortcut for by=: every group's key, and the fits of those that one pass can solve.
    stacked: Callable[[Recipe, Rows], tuple[Ints, StackedFits] | None] | None = None
    # Another: every group's own fit or failure, from one call.
    together: (
        Callable[[Recipe, Rows, Groups], tuple[dict[int, SingleFit], dict[int, str]] | None] | None
    ) = None
    # Whether a fit spends its time in kernels, so that groups gain from threads.
    threaded: bool = False


def on_rows(
    fit: Callable[[Recipe, Rows], SingleFit],
) -> Callable[[Recipe, Spec, Source], SingleFit]:
    """The `estimate` of a model that needs nothing but its design's rows."""
    return lambda recipe, spec, source: with_rows(source, spec, lambda rows: fit(recipe, rows))


def fitting[Function: Callable[..., Any]](more: str = "") -> Callable[[Function], Function]:
    """Check a model's options, and complete its help from `more` and from the shared help."""

    def decorate(function: Function) -> Function:
        if function.__doc__ is None:  # Under python -OO.
            return cast(Function, checks_options(function))
        summary, _, own = inspect.cleandoc(function.__doc__).partition("\n\nArgs:")
        entries = {
            name: text
            for source in (help.SHARED, more, own)
            for name, text in re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", _indented(source), re.M)
        }
        lines = [f"    {name}: {entries[name]}" for name in inspect.signature(function).parameters]
        function.__doc__ = "\n".join([summary, "", "Args:", *lines])
        return cast(Function, checks_options(function))

    return decorate


def _indented(text: str) -> str:
    return textwrap.indent(textwrap.dedent(text), "    ")


def recipe_of(name: str, formula: Any, **options: Any) -> Recipe:
    """A model's recipe, with the defaults of its function."""
    model_named(name)
    parameters = list(inspect.signature(getattr(_module(name), name)).parameters.values())[2:]
    defaults = {parameter.name: parameter.default for parameter in parameters}
    for option in options:
        require_choice(f"{name}'s option", option, defaults)
    return _build_recipe(name, formula, defaults | options)


def _build_recipe(name: str, formula: Any, options: dict[str, Any]) -> Recipe:
    if "se" in options and options["se"] is None:
        is_sampled = options.get("weight_type") == "sampling"
        options = options | {"se": "HC1" if is_sampled else "classical"}
    return Recipe(name, formula, _plain(options))


def _module(name: str) -> Any:
    return importlib.import_module(f"betahat.models.{MODULES[name]}")


def model_named(name: str) -> Model:
    if name not in MODULES:
        raise BetahatError(f"A {name} fit cannot be fitted again to other rows.")
    return _module(name).MODEL


def _plain(option: Any) -> Any:
    if isinstance(option, np.generic):
        return option.item()
    if isinstance(option, Mapping):
        return {name: _plain(value) for name, value in option.items()}
    return [_plain(item) for item in option] if isinstance(option, list | tuple) else option


def refit(recipe: Recipe, spec: Spec, source: Source) -> Fit:
    """Fit a model whose spec is known, raising no warnings."""
    model = model_named(recipe.model)
    if recipe["features"] is not None:
        spec = with_features(recipe, spec, source)
    if "by" in spec.keys:
        return fit_groups(recipe, spec, source, model)
    return model.estimate(recipe, spec, source)


def run(name: str, /, formula: Any, data: Any, **options: Any) -> Fit:
    if (
        not isinstance(formula, str | list | tuple)
        and isinstance(data, str)
        and not callable(formula)
    ):
        raise BetahatError(f"The formula comes first: {name}(formula, data).")
    if "level" in options:
        require_level(options["level"])
    if options.get("features") is not None:
        options["features"] = described(options["features"])
    fit = fit_recipe(_build_recipe(name, _plain(formula), options), as_source(data))
    raise_warnings(fit.notes_with_causes)
    return fit


def fit_recipe(recipe: Recipe, source: Source) -> Fit:
    """The fit that holds its rows, raising no warnings."""
    with computing():
        specify = model_named(recipe.model).specify
        fit = retry_on_type_change(lambda: refit(recipe, specify(recipe, source), source))
    if recipe["features"] is not None:
        fit = replace(fit, title=f"{fit.title} on {recipe['features']['model']} features")
    return replace(fit, source=source, fitter=fit_recipe)
