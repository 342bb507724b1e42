"""Other models to try, and how each did on held-out rows beside the one in hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from betahat.assess.comparison import in_own_units
from betahat.assess.folding import Plan
from betahat.assess.held_out import held_out_outcomes
from betahat.assess.metrics import Metric, estimate_mean
from betahat.assess.outcomes import Outcomes
from betahat.assess.planning import FoldOptions, build_plan
from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.data.source import MemorySource, Source
from betahat.formula.parser import parse_relation
from betahat.formula.terms import Term
from betahat.formula.tree import Dot
from betahat.models.registry import fit_recipe, recipe_of
from betahat.numerics.faults import choose_unit
from betahat.results.generalised import Generalised
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

Measure = Literal["error", "log-likelihood"]
_FOLDS = 5
# The column of a trial's table that says how many rows each one stands for.
SAMPLING_WEIGHT = "_sampling_weight"
# Options that say how one model is fitted or shown. A remedy may lack these, and no others.
_MODEL_SETTINGS = frozenset(
    {"method", "criterion", "size", "folds", "rule", "seed", "solver", "max_iterations", "level"}
)


@dataclass(frozen=True)
class Remedy:
    name: str
    # Python to copy, in which `data` is the caller's.
    call: str
    helped: bool
    # The relative change in held-out error, or in the standard errors for a remedy to those.
    change: float | None
    message: str

    def __str__(self) -> str:
        return f"{self.name}: {self.message}"


def call_of(recipe: Recipe) -> str:
    defaults = recipe_of(recipe.model, None).options
    given = [
        f"{k}={v!r}" for k, v in recipe.options.items() if k != "features" and v != defaults.get(k)
    ]
    if inner := recipe["features"]:
        own = Recipe(**inner)
        text = (
            call_of(own)
            if own.formula
            else repr(call_of(own).replace("None, data, ", "").replace("None, data", "")[3:])
        )
        given.append(f"features={text}")
    return f"bh.{recipe.model}({', '.join([repr(recipe.formula), 'data', *given])})"


def _same_scale_losses(
    fit: SingleFit, outcomes: Outcomes, measure: Measure, reference: SingleFit
) -> Floats:
    """Deviances are in the `reference` fit's family, since they change with a fitted theta."""
    _, actual, prediction = in_own_units(fit, outcomes)
    # The routes to the outcomes need not scale the weights alike.
    weights = 1.0 if outcomes.weights is None else outcomes.weights / outcomes.weights.mean()
    predictor = (reference if measure == "error" else fit).predictor
    if isinstance(predictor, Generalised):
        family = predictor.loss.family
        deviances = family.deviance(actual, prediction, 1 - prediction)
        if measure == "error":
            return weights * deviances
        return weights * (deviances / 2 - family.constant(actual, np.ones(len(actual))))
    if measure == "log-likelihood":
        # With the Jacobian, a normal model of log(y) is a model of y like any other.
        unit = choose_unit(outcomes.actual[0])
        squares = weights * ((outcomes.actual[0] - outcomes.prediction[0]) / unit) ** 2
        stretch = np.log(unit * (actual if fit.design.responses[0].node.children else 1))
        return (np.log(np.nanmean(squares)) + squares / np.nanmean(squares)) / 2 + stretch
    return weights * ((actual - prediction) / choose_unit(actual)) ** 2


@dataclass(frozen=True)
class _Trial:
    fit: SingleFit
    # On the held-out rows; NaN for a row that has none.
    losses: Floats

    @property
    def parameter_count(self) -> float:
        is_linear = self.fit.recipe.model in ("ols", "glm")
        return self.fit.figures[0]["rank"] if is_linear else np.inf


def _count_aliased_terms(fit: SingleFit) -> int:
    return int(np.isnan(fit.estimates.values).sum())


class RecipeBuilder:
    """Variants of a fit's recipe. Those of a `select` fit have the terms that it kept."""

    def __init__(self, fit: SingleFit) -> None:
        self.fit, self.spec = fit, fit.design.spec

    def formula(
        self, terms: Sequence[Term | str] | None = None, response: str | None = None
    ) -> str:
        spec = self.spec
        own = (
            [*(spec.encoded + spec.terms[1:] if spec.encoded else spec.terms)]
            if terms is None
            else terms
        )
        parts = ["0"] * (not spec.intercept)
        parts += [term if isinstance(term, str) else ":".join(v.text for v in term) for term in own]
        offsets = spec.offsets[: len(spec.offsets) - (self.fit.recipe["offset"] is not None)]
        parts += [f"offset({node.text})" for node in offsets]
        return f"{response or spec.responses[0].text} ~ {' + '.join(parts) or '1'}"

    def recipe(
        self, model: str | None = None, formula: str | None = None, **changes: Any
    ) -> Recipe:
        """With the fit's options. A model that cannot take them is refused."""
        old = self.fit.recipe
        model = model or ("ols" if old.model == "select" else old.model)
        known, defaults = recipe_of(model, None).options, recipe_of(old.model, None).options
        given = {name: value for name, value in old.options.items() if value != defaults.get(name)}
        # The errors of a model with no `se` are already robust to unequal variance, or absent.
        optional = _MODEL_SETTINGS | ({"se"} if str(old["se"]).startswith("HC") else set())
        if lost := sorted(given.keys() - known.keys() - optional):
            raise BetahatError(f"{model} has no option {lost[0]!r}.")
        kept = {name: given[name] for name in given.keys() & known.keys() - {"method"}}
        # A trial's table has only the columns that the fit used.
        right = parse_relation(old.formula, "The formula").right
        is_explicit = set(right.names) <= set(self.spec.columns) and not any(
            isinstance(node, Dot) for node in right.walk()
        )
        plain = old.formula if is_explicit and old.model != "select" else self.formula()
        return recipe_of(model, formula or plain, **kept | changes)


class Trials(RecipeBuilder):
    """Every remedy is fitted to the same rows and folds, which keep the fit's clusters whole."""

    def __init__(self, fit: SingleFit, source: MemorySource, seed: int) -> None:
        super().__init__(fit)
        self.source, self.seed = source, seed
        self.used = np.ones(source.size, bool)
        # The names of the remedies that cannot keep the fit's options, or be fitted to its rows.
        self.skipped: list[str] = []
        self._trials: dict[Remedy, _Trial] = {}

    @cached_property
    def plan(self) -> Plan:
        count = min(_FOLDS, self.source.size)
        options = FoldOptions(count, seed=self.seed, default_folds=count)
        return build_plan([(self.fit, self.source)], self.used, None, options)

    def _held_out(self, recipe: Recipe) -> tuple[SingleFit, Outcomes]:
        if SAMPLING_WEIGHT in self.source.names:
            own = self.spec.numbers.get("weights")
            weights = SAMPLING_WEIGHT if own is None else f"{SAMPLING_WEIGHT} * ({own.text})"
            # Only the predictions are used, and the product need not be a whole number.
            options = recipe.options | {"weights": weights, "weight_type": None}
            recipe = replace(recipe, options=options)
        fit = fit_recipe(recipe, self.source)
        assert isinstance(fit, SingleFit)
        return fit, held_out_outcomes(fit, self.source, self.used, self.plan)[0]

    @cached_property
    def _baseline(self) -> tuple[SingleFit, Outcomes]:
        return self._held_out(self.recipe())

    def _estimate_gain(self, before: Floats, after: Floats) -> Metric:
        """The mean fall in the loss, with the standard error of that paired difference."""
        known, clusters = np.isfinite(before + after), self.plan.clusters
        return estimate_mean(
            (before - after)[known], None, None if clusters is None else clusters[known]
        )

    def predicting(
        self,
        name: str,
        build: Callable[[], Recipe],
        measure: Measure = "error",
        simpler: bool = False,
        ignored: Any = False,
    ) -> list[Remedy]:
        """It helps if it gains a standard error and 1% or, if it is `simpler`, loses under 1%.

        A remedy that cannot be fitted to these rows is not offered, and is listed in `skipped`.
        """
        try:
            recipe = build()
            before = np.where(
                ignored, np.nan, _same_scale_losses(*self._baseline, measure, self.fit)
            )
            fit, outcomes = self._held_out(recipe)
        except BetahatError:
            self.skipped.append(name)
            return []
        after = _same_scale_losses(fit, outcomes, measure, self.fit)
        known = np.isfinite(before + after)
        if known.sum() < max(0.9 * np.isfinite(before).sum(), 3):
            self.skipped.append(name)
            return []
        gain, ratio = self._estimate_gain(before, after), after[known].mean() / before[known].mean()
        is_glm = isinstance(self.fit.predictor, Generalised)
        if measure == "log-likelihood":
            change, what = float(np.expm1(-gain.value)), "held-out spread (by log-likelihood)"
        elif is_glm:
            change, what = float(ratio - 1), "held-out deviance"
        else:
            change, what = float(np.sqrt(ratio) - 1), "held-out error"
        what += " on the other rows" * bool(np.any(ignored))
        # Most of the deviance of rare events is noise that no model removes.
        is_large = change <= -0.01 or (is_glm and gain.value > 2 * gain.error)
        helped = bool(change < 0.01 if simpler else is_large and gain.value > gain.error)
        percent = f"{abs(change):.0%}" if abs(change) >= 0.01 else f"{100 * abs(change):.1g}%"
        moved = f"{what} {'fell' if change < 0 else 'rose'} by {percent}"
        moved = moved if is_large or change >= 0.01 else f"{what} hardly changed"
        doubt = ", which could be chance" * (not helped and change <= -0.01)
        message = f"{'Helped' if helped else 'Did not help'}: {moved}{doubt}."
        remedy = Remedy(name, call_of(recipe), helped, change, message)
        self._trials[remedy] = _Trial(fit, np.where(known, after, np.nan))
        return [remedy]

    def adds_aliased_terms(self, remedy: Remedy) -> bool:
        fit, baseline = self._trials[remedy].fit, self._baseline[0]
        return _count_aliased_terms(fit) > _count_aliased_terms(baseline)

    def select_simplest(self, remedies: list[Remedy]) -> list[Remedy]:
        """The one, if there are any, with the fewest parameters within a standard error of the
        best. All must come from `predicting`, with one `measure`."""
        ranked = sorted(remedies, key=lambda remedy: remedy.change or 0)
        losses = [self._trials[remedy].losses for remedy in ranked]
        gains = [self._estimate_gain(own, losses[0]) for own in losses]
        close = [
            own for own, gain in zip(ranked, gains, strict=True) if not gain.value > gain.error
        ]
        return sorted(close, key=lambda remedy: self._trials[remedy].parameter_count)[:1]

    def rank_remedies(self, remedies: list[Remedy]) -> tuple[Remedy, ...]:
        """The simplest of those that helped, and then the rest from the best down."""
        first = self.select_simplest([remedy for remedy in remedies if remedy.helped])
        return *first, *(remedy for remedy in best_first(remedies) if remedy not in first)

    def correcting(self, name: str, source: Source, **changes: Any) -> list[Remedy]:
        """A remedy that leaves the predictions alone helps if it moves a standard error by 10%.

        It is fitted to `source`, all the rows, on which the standard errors depend.
        """
        try:
            recipe, is_selection = self.recipe(**changes), self.fit.recipe.model == "select"
            before = fit_recipe(self.recipe(), source) if is_selection else self.fit
            after = fit_recipe(recipe, source)
        except BetahatError:
            self.skipped.append(name)
            return []
        errors = [dict(own.terms["term", "std_error"].rows()) for own in (before, after)]
        ratios = {
            term: errors[1][term] / error
            for term, error in errors[0].items()
            if error and errors[1].get(term) and (term != "Intercept" or len(errors[0]) == 1)
        }
        if not ratios or after.fingerprint[1] != before.fingerprint[1]:
            self.skipped.append(name)
            return []
        worst = max(ratios, key=lambda term: abs(np.log(ratios[term])))
        change = ratios[worst] - 1
        message = (
            f"Helped: the standard error of {worst} is {ratios[worst]:.2f} times what was shown. "
            "The predictions are the same."
            if abs(change) >= 0.1
            else "Did not help: no slope's standard error moves by 10%."
        )
        return [Remedy(name, call_of(recipe), abs(change) >= 0.1, change, message)]


def best_first(remedies: list[Remedy]) -> tuple[Remedy, ...]:
    return tuple(sorted(remedies, key=lambda each: (not each.helped, each.change)))
