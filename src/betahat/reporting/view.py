"""The rows that a plot shows, and a fit's predictions along one of its inputs."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.assess.assessment import Assessment
from betahat.assess.outcomes import predictor_of
from betahat.assess.sampling import gathered, largest, some_of
from betahat.assess.validation import evaluate
from betahat.core.arrays import Floats, Mask
from betahat.core.errors import BetahatError
from betahat.data.columns import Batch, Column, Labels, as_labels, is_sparse, level_names
from betahat.data.folds import Subset
from betahat.design.evaluation import Evaluator
from betahat.design.new_rows import observed
from betahat.design.values import as_number, is_categorical, is_date
from betahat.numerics.block import row_numbers
from betahat.results.fit import Fit
from betahat.results.grouped import GroupedFit
from betahat.results.predictor import Request, Scores

SHOWN_ROWS = 3000
_EXTREMES = 100


class View:
    def __init__(self, fit: Fit, data: Any) -> None:
        self.fit, self.data, self.design = fit, data, fit.design
        self.predictor = predictor_of(fit)

    @property
    def response(self) -> str:
        return self.design.responses[0].node.label

    @cached_property
    def fitted(self) -> Floats:
        """For every input row; of the first response."""
        return self.fit.training_values(self.data, "fitted")[0]

    @cached_property
    def residuals(self) -> Floats:
        if self.fit.classes is not None or not self.design.responses:
            raise BetahatError(f"A fit from {self.fit.recipe.model} has no residuals to plot.")
        return self.fit.training_values(self.data, "deviance")[0]

    @cached_property
    def assessment(self) -> Assessment:
        """On the rows that the fit used, and no others."""
        used = np.isfinite(self.fitted)
        return evaluate(self.fit, Subset(self.fit.training_source(self.data), used))

    @cached_property
    def chosen(self) -> Mask:
        """A random sample, and the rows with the most extreme fitted values and residuals."""
        used = np.isfinite(self.fitted)
        if used.sum() <= SHOWN_ROWS:
            return used
        chosen = some_of(used, SHOWN_ROWS, 0)
        if self.fit.classes is None:
            chosen |= largest(self.fitted, _EXTREMES // 2) | largest(-self.fitted, _EXTREMES // 2)
            chosen |= largest(np.abs(self.residuals), _EXTREMES) if self.design.responses else False
        return chosen

    @property
    def remark(self) -> str:
        shown, used = int(self.chosen.sum()), self.fit.fingerprint[1]
        return f" ({shown:,} of {used:,} rows, with the extremes)" * (shown < used)

    @cached_property
    def batch(self) -> Batch:
        return gathered(self.fit, self.fit.training_source(self.data), self.chosen)

    @cached_property
    def actual(self) -> Floats:
        found = observed(self.design, self.batch)
        if found is None:
            raise BetahatError(f"A fit from {self.fit.recipe.model} has no response to plot.")
        return found[0] / self.number("trials", 1)

    def number(self, role: str, default: Any = None) -> Any:
        node = self.design.spec.numbers.get(role)
        return default if node is None else as_number(Evaluator(self.batch.columns, {})(node))

    @cached_property
    def inputs(self) -> dict[str, bool]:
        """The single columns that the terms and groups use, and whether each is a factor."""
        spec, found = self.design.spec, {}
        grouping = self.fit.groups.nodes if isinstance(self.fit, GroupedFit) else ()
        for name in spec.columns_of([*spec.variables, *grouping]):
            column = self.batch.columns[name]
            if getattr(column, "ndim", 1) == 1:
                found[name] = is_categorical(column) or name in spec.label_columns
        return found

    def levels(self, name: str) -> tuple[Labels, list[str]]:
        """The shown rows' codes, and the names of the levels that occur, in order."""
        labels = as_labels(self.batch.columns[name])
        present = np.flatnonzero(labels.present())
        if not labels.declared:
            present = present[np.argsort(labels.levels[present], kind="stable")]
        places = np.full(len(labels.levels), -1)
        places[present] = np.arange(len(present))
        own = Labels(labels.mapped(places, -1), labels.levels[present], labels.declared)
        return own, level_names(own.levels)

    def axis(self, name: str) -> Any:
        column = self.batch.columns[name]
        return column if is_date(column) else as_number(column)

    def grid(self, name: str, among: Any = slice(None)) -> Any:
        x = self.axis(name)[among]
        x = x[~np.isnan(x)]
        if is_date(x):
            ends = x.astype("M8[us]").astype(np.int64)
            return np.linspace(ends.min(), ends.max(), 300).astype(np.int64).astype("M8[us]")
        return np.linspace(x.min(), x.max(), 300)

    def _typical(self, name: str, size: int) -> Column:
        """The middle value, or the commonest level."""
        column = self.batch.columns[name]
        if is_sparse(column) or getattr(column, "ndim", 1) == 2:
            return np.tile(
                np.nanmean(column.toarray() if is_sparse(column) else column, axis=0), (size, 1)
            )
        if self.inputs.get(name) or isinstance(column, Labels):
            labels = as_labels(column)
            return replace(
                labels, codes=np.full(size, np.bincount(labels.codes[labels.codes >= 0]).argmax())
            )
        known = np.sort(column[~np.isnan(column)])
        return np.full(size, known[len(known) // 2])

    def scores(self, settings: dict[str, Column], interval: Any = "confidence") -> Scores:
        """With the inputs that are not set at their typical values."""
        size = len(next(iter(settings.values())))
        columns = {name: self._typical(name, size) for name in self.fit.needed_columns()} | settings
        request = Request(None if self.fit.classes is not None else interval, self.fit.level, False)
        return self.fit.score(Batch(columns, range(size)), request).scores

    def at_rows(self, values: Floats) -> Floats:
        return values[row_numbers(self.batch.rows)]
