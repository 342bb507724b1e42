"""The checks of a linear fit's residuals, each with its finding and remedies."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np

from betahat.assess import evidence
from betahat.assess.collinearity import Columns
from betahat.assess.curve_remedies import try_curve_remedies
from betahat.assess.dependence import (
    ROW_ORDER,
    GroupDependence,
    TimeDependence,
    find_dependence,
    measure_serial_correlation,
    read_times,
)
from betahat.assess.evidence import evidence_of, matters
from betahat.assess.findings import Finding, Outcome
from betahat.assess.remedies import SAMPLING_WEIGHT, Remedy, Trials, best_first
from betahat.assess.sampling import as_table, gather_columns, some_of
from betahat.assess.working import (
    Working,
    has_classical_errors,
)
from betahat.core.arrays import Floats, Ints
from betahat.core.errors import counted, listing
from betahat.core.notes import Note
from betahat.data.columns import Batch
from betahat.data.source import Source
from betahat.design.values import as_number
from betahat.formula.tree import Name, Node
from betahat.numerics.faults import Pattern
from betahat.results.single import SingleFit

_TRIAL_ROWS = 2500
_INFLATION = 5
_DISPERSION = 1.3, 0.005


def _and(names: list[str]) -> str:
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def _describe_discrete_response(values: Floats) -> str:
    if len(values) == 2:
        advice = "Use glm with family='binomial'"
        advice += ", with the response coded as 0 and 1" * (values.tolist() != [0, 1])
    else:
        advice = "Use glm with family='poisson'"
        is_count = values[0] >= 0 and (values % 1 == 0).all()
        advice += ", if the response can be expressed as a count" * (not is_count)
    return (
        f"The response is discrete, with {len(values):,} distinct values. Its less common values "
        f"are not outliers, and least squares cannot test for any. {advice}."
    )


def _describe_error_impact(corrections: list[Remedy]) -> str:
    """The end of a finding's message, which must agree with its remedy to the standard errors."""
    if corrections and not corrections[0].helped:
        return ", but correcting for it changes the slopes' standard errors by under 10%."
    return ", so the standard errors are not to be trusted."


class Checker:
    def __init__(
        self,
        fit: SingleFit,
        work: Working,
        source: Source,
        seed: int,
        time: str | None,
        origins: Ints | None,
    ) -> None:
        # With frequency weights, the user's row that each of these rows repeats.
        self.origins = origins
        # With sampling weights, `work` is of the unweighted fit, and remedies are to `fit`.
        self.work, self.fit, self.source, self.seed = work, fit, source, seed
        self.seen, self.spec = evidence_of(work, source, seed), fit.design.spec
        self.has_plain_errors = has_classical_errors(fit)
        self.time = time
        self.times = None if time is None else read_times(source, time, self.seen.used)
        self.notes: list[Note] = []

    @cached_property
    def tried_on(self) -> Batch:
        batch, weights = self.seen.batch, self.seen.sampling_weights
        if weights is None:
            most = max(_TRIAL_ROWS, 10 * self.work.solution.rank)
            return batch.take(np.flatnonzero(some_of(self.seen.sampled, most, self.seed)))
        columns = batch.columns | {SAMPLING_WEIGHT: weights / weights[weights > 0].mean()}
        return replace(batch, columns=columns).take(np.flatnonzero(weights))

    @cached_property
    def trials(self) -> Trials:
        return Trials(self.fit, as_table(self.tried_on, self.source), self.seed)

    def _has_logarithm(self, node: Node) -> bool:
        """In every row that the fit used, and not only in those of the trial."""
        kinds = self.fit.design.kinds
        if not isinstance(node, Name) or kinds[node.name] != "number":
            return False
        batch = gather_columns(self.source, [node.name], kinds, self.seen.used)
        return bool(np.nanmin(as_number(batch.columns[node.name])) > 0)

    def _try_model(self, name: str, model: str, **settings: Any) -> list[Remedy]:
        """Only ols and glm absorb many-level factors, which a trial's sample may have fewer of."""
        if self.work.solution.absorbed:
            return []
        return self.trials.predicting(name, partial(self.trials.recipe, model), **settings)

    def _try_robust_errors(self) -> list[Remedy]:
        # HC3 needs leverages, which several many-level factors do not have.
        kind = "HC3" if len(self.work.solution.absorbed) < 2 else "HC1"
        return self.trials.correcting("Robust standard errors", self.source, se=kind)

    def _with(self, name: str, formula: str, **settings: Any) -> list[Remedy]:
        return self.trials.predicting(
            name, partial(self.trials.recipe, formula=formula), **settings
        )

    def _log_response(self, **settings: Any) -> list[Remedy]:
        response = self.spec.responses[0]
        if self.work.is_glm or self.spec.offsets or not self._has_logarithm(response):
            return []
        formula = self.trials.formula(response=f"log({response.text})")
        return self._with(f"A log of {response.label}", formula, **settings)

    @cached_property
    def _for_any_curve(self) -> list[Remedy]:
        trees = [] if self.work.is_glm else self._try_model("A model tree", "model_tree")
        return self._log_response() + trees

    def _describe_size(self, curve: Pattern) -> str:
        if self.seen.relative_noise > 1:
            what = "odds" if self.fit.recipe["family"] in ("binomial", "quasibinomial") else "mean"
            return f"It puts the {what} out by about {curve.size * self.seen.relative_noise:.0%}"
        if curve.size < 50:
            return f"It is {curve.size:.2g} times the size of the noise"
        return "It is far larger than the noise"

    def nonlinearity(self) -> Iterator[Outcome]:
        for i, curve in enumerate(self.seen.curves[: None if self.seen.general_curve else 1]):
            what = (
                f"The relation with {curve.key[0]} has a curve that the model misses"
                if len(curve.key) == 1
                else (
                    f"The effect of {curve.key[0]} depends on {curve.key[1]}, which the model "
                    "misses"
                )
            )
            only = ", but it rests on the outliers alone: check those first" * (
                not self.seen.general_curve
            )
            remedies = try_curve_remedies(self.trials, self.seen, curve, self._has_logarithm)
            remedies += [] if i else self._for_any_curve
            yield Finding(
                "nonlinearity",
                curve.size,
                f"{what}. {self._describe_size(curve)}{only}.",
                curve.key,
                (),
                self.trials.rank_remedies(remedies),
            )
        if not self.seen.curves and not self.seen.exact_inliers:
            yield "nonlinearity", "no curve or interaction stands out from the noise."

    def collinearity(self) -> Iterator[Outcome]:
        """Among main effects only, each with all its functions: x and its square are one."""
        if self.fit.estimates.covariance is None:
            return
        columns, spans = Columns.of(self.fit, centred=True), dict[str, list[int]]()
        for term in self.fit.design.coding.terms:
            if len(term.variables) == 1:
                node, span = term.variables[0].node, range(term.columns.start, term.columns.stop)
                if term.variables[0].kind in ("wide", "sparse") and isinstance(node, Name):
                    spans |= {self.fit.estimates.names[i]: [i] for i in span}
                else:
                    spans.setdefault(
                        node.names[0] if len(node.names) == 1 else node.label, []
                    ).extend(span)
        groups = {name: own for name, places in spans.items() if len(own := columns.among(places))}
        if lost := [
            self.fit.estimates.names[i] for i in np.flatnonzero(self.work.solution.aliased)
        ]:
            message = (
                f"{listing(lost)} is fully determined by other terms, so it has no estimate. Drop "
                "it."
            )
            yield Finding("collinearity", np.inf, message, tuple(lost))
        if len(groups) < 2:
            return
        found = columns.inflation(groups)
        factors = {name: own[0] ** (1 / len(groups[name])) for name, own in found.items()}
        worst = max(factors, key=lambda name: factors[name])
        if factors[worst] < 2:
            if not lost:
                yield (
                    "collinearity",
                    f"no variance is inflated more than {factors[worst]:.1f} times.",
                )
            return
        involved = [
            n for n in groups if n == worst or n in found[worst][1] or factors[n] >= _INFLATION
        ]
        ties = [
            abs(columns.correlation(groups[a], groups[b]))
            for a, b in combinations(involved[:12], 2)
        ]
        extent = ("up to " if min(ties) < 0.3 else f"{min(ties):.2f} to ") * (
            len(ties) > 1
        ) + f"{max(ties):.2f}"
        names = _and(involved[:6] + [f"{len(involved) - 6} more"] * (len(involved) > 6))
        message = (
            f"{names} move together (correlation {extent}). The interval for {worst} is "
            f"{np.sqrt(factors[worst]):.1f} times as wide as if they did not (VIF "
            f"{factors[worst]:.1f}). "
            "Each coefficient is the effect with the others held fixed, which few rows show, so do "
            "not read one alone. Predictions suffer far less."
        )
        if factors[worst] < _INFLATION:
            if not lost:
                yield "collinearity", "mild. " + message
            return
        trials = self.trials
        remedies = self._try_model("Ridge", "ridge")
        if not self.work.is_glm:
            remedies += self._try_model("Principal components", "pcr")
        interacting = {
            n for term in self.spec.terms if len(term) > 1 for v in term for n in v.names
        }
        droppable = [name for name in involved if name not in interacting]
        drops = [
            remedy
            for name in sorted(droppable, key=lambda name: -factors[name])[:2]
            if len(rest := [t for t in self.spec.terms if not any(name in v.names for v in t)])
            < len(self.spec.terms)
            for remedy in self._with(f"Dropping {name}", trials.formula(rest), simpler=True)
        ]
        remedies += best_first(drops)[:1]
        yield Finding(
            "collinearity", factors[worst], message, tuple(involved), (), best_first(remedies)
        )

    def outliers(self) -> Iterator[Outcome]:
        seen, rows = self.seen, self.seen.outliers.tolist()
        if seen.discrete_values is not None:
            message = _describe_discrete_response(seen.discrete_values)
            self.notes.append(Note("discrete_response", message))
            return
        if self.origins is not None:
            rows = list(dict.fromkeys(self.origins[rows].tolist()))
        if seen.outlying_share < evidence.OUTLYING_SHARE:
            few = (
                f"{counted(len(rows), 'row')} far out, too few to matter."
                if rows
                else "no row is too far from the others' fit."
            )
            yield "outliers", few
            return
        message = (
            f"{'At least ' * (not seen.sampled.all())}{counted(len(rows), 'row')} "
            f"({listing(rows)}, counting from 0) "
            f"{'lies' if len(rows) == 1 else 'lie'} up to {min(seen.worst, 1e6):,.0f} standard "
            "deviations from the "
            f"fit to the others, making {seen.outlying_share:.0%} of the squared error. Check "
            "for mistakes. No row was dropped from your fit."
        )
        if self.work.is_glm:
            remedies = self._try_robust_errors() if self.has_plain_errors else []
        else:
            ignored = np.isin(self.tried_on.rows, seen.outliers)
            remedies = self._try_model("A robust fit", "robust", ignored=ignored)
        yield Finding(
            "outliers", seen.outlying_share, message, (), tuple(rows), best_first(remedies)
        )

    def heteroscedasticity(self) -> Iterator[Outcome]:
        if (spread := self.seen.spread) is None:
            return
        if not matters(spread.size, spread.p_value, evidence.SPREAD):
            yield "heteroscedasticity", "the noise is about the same size throughout."
            return
        message = f"The noise changes about {spread.size:.1f}-fold with {spread.key}"
        if not self.has_plain_errors:
            yield "heteroscedasticity", f"{message}, which this fit's standard errors allow for."
            return
        remedies = self._try_robust_errors()
        message += f"{_describe_error_impact(remedies)} Prediction intervals ignore the change."
        remedies += self._log_response(measure="log-likelihood")
        terms = () if spread.key == evidence.FITTED else (spread.key,)
        yield Finding("heteroscedasticity", spread.size, message, terms, (), best_first(remedies))

    def _report_groups(self, found: GroupDependence) -> Finding:
        remedies = self.trials.correcting(
            "Clustered standard errors", self.source, cluster=found.column, se=None
        )
        message = (
            f"Rows with the same {found.column} have residuals with a correlation of "
            f"{found.correlation:.2f}{_describe_error_impact(remedies)}"
        )
        return Finding(
            "autocorrelation", found.correlation, message, (found.column,), (), tuple(remedies)
        )

    def autocorrelation(self) -> Iterator[Outcome]:
        """Row order is time only if `time`, a date column or Newey-West errors say so."""
        if self.seen.exact_inliers or self.origins is not None:
            return
        seen, found = self.seen, None
        serial = measure_serial_correlation(seen.residuals)
        is_allowed_for = self.fit.recipe["se"] == "newey_west" or "cluster" in self.spec.keys
        if self.time is not None and self.times is not None:
            declared = {self.time: self.times}
            found = find_dependence(self.fit, self.source, seen.used, seen.residuals, declared)
        elif self.time is not None or is_allowed_for:
            found = TimeDependence(None, serial)
        else:
            found = find_dependence(self.fit, self.source, seen.used, seen.residuals, {})
        if isinstance(found, GroupDependence) and not is_allowed_for:
            yield self._report_groups(found)
            return
        found = TimeDependence(None, serial) if isinstance(found, GroupDependence) else found
        serial = serial if found is None else found.serial
        distance = f"{serial.lag} " * (serial.lag > 1)
        previous = f"the row {distance}before"
        if found is not None and (found.lags or not found.is_sorted):
            previous = f"the residual {distance}before it in order of {found.column}"
        message = f"Each residual has a correlation of {serial.correlation:.2f} with {previous}"
        if not serial.matters:
            yield "autocorrelation", f"{message[0].lower()}{message[1:]}."
        elif is_allowed_for:
            yield "autocorrelation", f"{message}, which this fit's standard errors may allow for."
        elif found is None:
            message += (
                ". Sorting can cause that, and no date column orders the rows, so it is not a "
                f"finding. If they are in time order, give check time={ROW_ORDER!r} or a column."
            )
            self.notes.append(Note("row_order", message))
        else:
            remedies = []
            if found.is_sorted:
                remedies = self.trials.correcting(
                    "Newey-West standard errors", self.source, se="newey_west", lags=found.lags
                )
            message += _describe_error_impact(remedies)
            if not found.is_sorted:
                message += f" Sort the rows by {found.column} and check again, for a remedy."
            yield Finding("autocorrelation", serial.correlation, message, (), (), tuple(remedies))

    def overdispersion(self) -> Iterator[Outcome]:
        family = self.fit.recipe["family"]
        if family != "poisson" and not (family == "binomial" and "trials" in self.spec.numbers):
            return
        seen, figures = self.seen, self.work.fit.figures[0]
        dispersion = figures["pearson_chi2"] / figures["df_resid"]
        summary = f"the dispersion is {dispersion:.2f}, where the family assumes 1"
        if dispersion < _DISPERSION[0]:
            yield "overdispersion", f"{summary}."
        elif not matters(*seen.adjusted_dispersion, _DISPERSION):
            is_explained = seen.adjusted_dispersion[0] < _DISPERSION[0]
            cause = "comes from a curve or a few rows" if is_explained else "could be chance"
            yield "overdispersion", f"{summary}, but the excess {cause}."
        elif not self.has_plain_errors:
            yield "overdispersion", f"{summary}, which this fit's standard errors allow for."
        else:
            message = (
                f"The counts vary {dispersion:.1f} times as much as a {family} model allows, so "
                f"plain standard errors are {np.sqrt(dispersion):.1f} times too small."
            )
            trials = self.trials
            remedies = trials.correcting("A quasi family", self.source, family=f"quasi{family}")
            if family == "poisson":
                wider = partial(trials.recipe, family="negative_binomial")
                remedies += trials.predicting("The negative binomial", wider, "log-likelihood")
            yield Finding("overdispersion", dispersion, message, (), (), best_first(remedies))

    def list_notes(self) -> list[Note]:
        """What limited the checks that have run."""
        notes, size = list(self.notes), int(self.seen.sampled.sum())
        if self.seen.exact_inliers:
            message = (
                "Beside the outliers, the other rows' residuals are rounding errors, so no pattern "
                "was sought in them."
            )
            notes.append(Note("exact_inliers", message))
        if size < self.fit.fingerprint[1]:
            message = (
                f"Patterns were sought in a sample of {self.seen.batch.size:,} rows, and other "
                "models tried on a sample."
            )
            notes.append(Note("sample", message))
        if skipped := [name[0].lower() + name[1:] for name in dict.fromkeys(self.trials.skipped)]:
            message = (
                f"Not offered: {_and(skipped)}. "
                "A remedy must keep this fit's options, and be estimable on its rows."
            )
            notes.append(Note("skipped_remedies", message))
        return notes
