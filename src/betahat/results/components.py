"""Fits that turn rows into a few scores, and scores back into rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.design.design import Design
from betahat.numerics.block import Block
from betahat.numerics.layers import Encoder, Layer, through
from betahat.results import summary
from betahat.results.estimates import Estimates
from betahat.results.fit import Unseen
from betahat.results.predictor import Predictor, Request, Scores
from betahat.results.printing import Printout, Table
from betahat.results.single import SingleFit
from betahat.results.tables import table

_MOST_SHOWN = 8
ERROR = "reconstruction_error"


@dataclass(frozen=True, eq=False)
class Encoding(Predictor):
    kind = "encoding"
    has_noise = False

    means: Floats
    scales: Floats
    forward: list[Layer]
    # From the scores to the standardised columns.
    backward: list[Layer]

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.means, self.scales, self.forward)

    @property
    def rows_held(self) -> str | None:
        landmarks = self.forward[0].get("landmarks")
        return None if landmarks is None else f"{len(landmarks):,} rows, as the kernel's landmarks"

    def detail_names(self, design: Design) -> list[str]:
        return [ERROR]

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        if request.interval == "prediction":
            raise BetahatError("Components have no intervals.")
        encoder = self.encoder
        found = encoder(block, design.layout)
        if not request.details:
            return Scores(found.T)
        errors, first = [], 0
        for piece in block.pieces(encoder.widest):
            rebuilt = through(self.backward, found[first : (first := first + piece.size)])
            errors.append(((encoder.standardised(piece, design.layout) - rebuilt) ** 2).sum(axis=1))
        return Scores(found.T, details={ERROR: np.concatenate(errors)})

    def deviances(self, block: Block, scores: Scores) -> Floats:
        return np.zeros_like(scores.prediction)

    def residuals(self, block: Block, design: Design, scores: Scores, kind: str) -> Floats:
        raise BetahatError("Components have no residuals. augment gives each row's " + ERROR + ".")


@dataclass(frozen=True, eq=False, repr=False)
class Components(SingleFit):
    """What `pca`, `kernel_pca` and `autoencoder` return. Any can be a model's `features=`."""

    predictor: Encoding

    @property
    def variances(self) -> Floats:
        """Of the components that were kept, with divisor n - 1."""
        return np.array(self.tables["path"]["variance"][: len(self.design.outputs)])

    @property
    def loadings(self) -> Floats:
        """A row for each column and a column for each component: for `pca` the unit directions, and
        otherwise the correlations between the two. `terms` has them with their names."""
        return self.estimates.values.T.copy()

    def transform(self, data: Any = None, *, unseen: Unseen = "error") -> Floats:
        """A row of scores for each row of `data`, by default the data that was fitted."""
        found = self.predict(self.training_source(data), unseen=unseen)
        return found.reshape(len(found), len(self.design.outputs))

    def inverse_transform(self, scores: Any) -> Floats:
        """The rows that have these scores, in the columns' own units and the order of `terms`."""
        scores, count = np.asarray(scores), len(self.design.outputs)
        if scores.dtype.kind not in "fiu" or scores.ndim != 2 or scores.shape[1] != count:
            raise BetahatError(f"scores must be a matrix of numbers with {count} columns.")
        return (
            through(self.predictor.backward, scores) * self.predictor.scales + self.predictor.means
        )

    def printout(self) -> Printout:
        names, terms = self.design.outputs[:_MOST_SHOWN], self.estimates.names
        columns = zip(names, self.estimates.values.round(4).tolist(), strict=False)
        rows = list(zip(terms, *([f"{v:.3f}" for v in own] for _, own in columns), strict=True))
        caption = "Loadings" if self.recipe.model == "pca" else "Correlations with the columns"
        loadings = Table(
            ["term", *names],
            [list(row) for row in rows[:20]],
            [True] + [False] * len(names),
            caption,
        )
        variances = table(self.tables["path"])[: len(names)]
        more = len(terms) > 20 or len(self.design.outputs) > len(names)
        figures = ["The rest are in .terms and .path."] * more + summary.figure_lines(self.stats)
        scaled = "standardised" if self.recipe["scale"] else "centred"
        facts = [f"{summary.sample_line(self.stats)}; {scaled} columns"]
        tables = [Table.of(variances), loadings]
        return Printout(f"{self.title}: {self.recipe.text}", facts, tables, figures, self.notes)
