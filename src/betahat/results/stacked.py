"""Many groups' least-squares fits to one design, held as arrays with a row for each group."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.core.arrays import Array, Floats, Ints, Mask
from betahat.data.columns import Batch
from betahat.design.design import Design
from betahat.design.new_rows import new_rows, observed
from betahat.design.rows import changed_error
from betahat.numerics.block import Block, design_columns, exact_design_columns, row_numbers
from betahat.numerics.cholesky import row_norms
from betahat.numerics.doubled import Doubled, dot
from betahat.results.estimates import Covariance, Estimates
from betahat.results.fit import Fit
from betahat.results.linear import Linear, with_interval
from betahat.results.plain import FrozenDict, figure
from betahat.results.predictor import BlockScorer, Request, Scores
from betahat.results.single import SingleFit


@dataclass(frozen=True, eq=False)
class StackedFits:
    # The other groups' rows of these arrays mean nothing.
    solved: Mask
    coefficients: Floats
    corrections: Floats
    roots: Floats
    stats: dict[str, Array]
    shared_stats: dict[str, Any]
    span: list[float] | None

    @cached_property
    def errors(self) -> Floats:
        return row_norms(self.roots) * self.stats["sigma"][:, None]

    def each_coef(self, design: Design) -> list[FrozenDict]:
        return [
            FrozenDict(zip(design.coding.names, row, strict=True))
            for row in self.coefficients.tolist()
        ]

    def each_stats(self, design: Design) -> list[FrozenDict]:
        rows = zip(
            *([figure(value) for value in column.tolist()] for column in self.stats.values()),
            strict=True,
        )
        return [FrozenDict(zip(self.stats, row, strict=True), **self.shared_stats) for row in rows]

    def fit(self, group: int, whole: Fit) -> SingleFit:
        own, figures = (
            slice(group, group + 1),
            {name: values[group] for name, values in self.stats.items()},
        )
        names = whole.design.coding.names
        covariance = Covariance(
            self.roots[group], np.arange(len(names)), self.stats["sigma"][own], np.ones((1, 1))
        )
        estimates = Estimates(
            names,
            self.coefficients[own],
            covariance,
            int(figures["df_resid"]),
            whole.recipe["level"],
        )
        predictor, nobs = (
            Linear(self.coefficients[own], self.corrections[own]),
            int(figures["nobs"]),
        )
        recipe = replace(whole.recipe, options=whole.recipe.options | {"by": None})
        design = whole.design.ungrouped
        return SingleFit(
            whole.title,
            recipe,
            design,
            (),
            None,
            [nobs, nobs, 0],
            predictor,
            estimates,
            [figures | self.shared_stats],
            span=self.span,
        )

    def scorer(self, rows: Ints | range, groups: Ints) -> BlockScorer:
        """For these rows, which are in these groups."""
        numbers = row_numbers(rows)

        def score(block: Block, design: Design, request: Request) -> Scores:
            layout, predictions, errors = design.layout.with_responses(0), [], []
            members = (
                groups
                if block.size == len(groups)
                else groups[np.searchsorted(numbers, row_numbers(block.rows))]
            )
            for piece in replace(block, extras={"group": members}).pieces(layout.predictors * 8):
                own = piece.extras["group"]
                coefficients = Doubled(self.coefficients[own].T, self.corrections[own].T)
                predictions.append(
                    dot(exact_design_columns(piece, layout), coefficients, axis=0).high
                )
                if request.interval:
                    errors.append(
                        row_norms(
                            np.einsum(
                                "in,nik->nk",
                                design_columns(piece, layout, piece.values()),
                                self.roots[own],
                            )
                        )
                    )
            scores = Scores(np.concatenate(predictions)[None] + block.extras.get("offset", 0))
            if not request.interval:
                return scores
            sigmas = self.stats["sigma"][members]
            return with_interval(
                scores,
                np.concatenate(errors) * sigmas,
                block,
                design,
                request,
                sigmas,
                self.stats["df_resid"][members],
            )

        return score

    def training_values(self, design: Design, batch: Batch, groups: Ints, kind: str) -> Floats:
        block, actual = new_rows(design, batch, refuse_unseen=False).block, observed(design, batch)
        if block is None or actual is None or block.size != batch.size:
            raise changed_error()
        fitted = self.scorer(batch.rows, groups)(block, design, Request()).prediction
        found, size = (
            np.sqrt(np.bincount(groups, block.weighted(v[0] ** 2), len(self.solved)))
            for v in (actual - fitted, fitted)
        )
        if (np.abs(found - np.sqrt(self.stats["rss"])) > 1e-7 * found + Linear.rounding * size)[
            self.solved
        ].any():
            raise changed_error()
        if kind in ("pearson", "deviance"):
            return (actual - fitted) * np.sqrt(block.weighted(np.ones(block.size)))
        return fitted if kind == "fitted" else actual - fitted
