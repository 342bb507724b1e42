"""The options that say which family a model has, and what they ask of the response."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from betahat.core.errors import BetahatError, require_choice
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec, formula_spec
from betahat.models.likelihood import (
    checked,
)
from betahat.numerics.block import Mapped, Passes
from betahat.numerics.families import FAMILIES, Binomial, family_named
from betahat.numerics.losses import Deviance
from betahat.results.generalised import per_trial
from betahat.results.recipe import Recipe

if TYPE_CHECKING:
    FamilyName = str
else:
    # The command offers these as its choices.
    FamilyName = Literal[tuple(FAMILIES)]

_LINK_POWERS = {"inverse": 4, "inverse_squared": 6}


def link_of(recipe: Recipe) -> str:
    return str(recipe["link"] or FAMILIES[recipe["family"]].links[0])


def parameter_of(recipe: Recipe) -> float | None:
    return {"tweedie": recipe["power"] or 1.5, "negative_binomial": recipe["theta"] or np.inf}.get(
        recipe["family"]
    )


def require_two_classes(rows: Rows, advice: str) -> None:
    response = rows.design.responses[0]
    if response.levels is not None and len(response.levels) != 2:
        names = response.levels.names
        found = f"only one class, {names[0]!r}" if len(names) == 1 else f"{len(names):,} classes"
        raise BetahatError(
            f"The response {response.node.label!r} has {found} in the rows in use. "
            f"{advice if len(names) > 2 else 'There is nothing to tell apart.'}"
        )


def require_representable_variance(rows: Rows, loss: Deviance) -> None:
    """The deviance and the working weights hold powers of the response."""
    size = float(np.abs(rows.sample().responses(1)[0]).max())
    power = max(2, getattr(loss.family, "power", 0), _LINK_POWERS.get(loss.link, 0))
    if size > 0 and abs(np.log10(size)) * power > 240:
        label = rows.design.response_names[0]
        raise BetahatError(
            f"The response {label!r} is about {size:.0e}, so this family's variance is outside the "
            "range of float64. Change its units."
        )


def response_rows(rows: Rows, loss: Deviance) -> Passes:
    """The rows, checked against the family, with any successes as proportions."""
    label, trials, support = (
        rows.design.response_names[0],
        rows.design.spec.numbers.get("trials"),
        loss.family.support,
    )
    if trials is None:
        return checked(rows, loss.family.outside, f"For this family, the response {label}", support)
    return checked(
        Mapped(rows, per_trial),
        loss.family.outside,
        f"{label} out of {trials.label}",
        "a proportion from 0 to 1",
    )


def loss_of(recipe: Recipe) -> Deviance:
    return Deviance(family_named(recipe["family"], parameter_of(recipe)), link_of(recipe))


def require_variation(rows: Rows, loss: Deviance, mean: float) -> None:
    if (mean == 0 and loss.link != "identity" and loss.family.outside(-np.ones(1))[0]) or (
        isinstance(loss.family, Binomial) and mean > 1 - 1e-15
    ):
        raise BetahatError(
            f"The response {rows.design.response_names[0]!r} is {mean:g} in every row in "
            "use: with only one class or count, there is nothing to fit."
        )


def family_spec(recipe: Recipe, source: Source) -> Spec:
    name = recipe["family"]
    require_choice("family", name, FAMILIES)
    require_choice("link", link_of(recipe), FAMILIES[name].links)
    binomial = FAMILIES[name] is Binomial
    for option, allowed in (
        ("trials", binomial),
        ("positive", binomial),
        ("power", name == "tweedie"),
        ("theta", name == "negative_binomial"),
    ):
        if recipe[option] is not None and not allowed:
            raise BetahatError(f"{option}= does not apply to family={name!r}.")
    for option, least in (("power", 1), ("theta", 1e-300)):
        if recipe[option] is not None and not (
            isinstance(recipe[option], int | float) and least <= recipe[option] < np.inf
        ):
            raise BetahatError(
                f"{option} must be a number {'of at least 1' if least == 1 else 'above 0'}, "
                f"not {recipe[option]!r}."
            )
    if recipe["firth"] and link_of(recipe) not in ("logit", "probit", "cloglog", "cauchit", "log"):
        raise BetahatError(
            f"firth=True does not apply to link={link_of(recipe)!r}, which has no separation."
        )
    labelled = binomial and recipe["trials"] is None
    kind = "class" if recipe["positive"] is not None else "either" if labelled else "number"
    return formula_spec(
        recipe.formula, recipe.options, source, response_kind=kind, event=recipe["positive"]
    )
