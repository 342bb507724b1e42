"""Learnt maps from rows to rows, as plain numbers: projections, kernels and small networks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.block import Block
from betahat.numerics.combinations import plain_combination
from betahat.numerics.layout import Layout
from betahat.numerics.matrices import dense_predictors, is_mostly_zeros

# Either "weights" and "biases", and perhaps "tanh"; or "kernel", "landmarks", "gamma" and "degree".
type Layer = dict[str, Any]


def affine(weights: Floats, biases: Any = 0.0, tanh: bool = False) -> Layer:
    # In the order that a loaded file has, so that both predict alike to the last bit.
    weights = np.ascontiguousarray(weights)
    return {"weights": weights, "biases": biases + np.zeros(weights.shape[1]), "tanh": tanh}


def similarities(layer: Layer, rows: Floats) -> Floats:
    """The kernel between each row and each landmark."""
    landmarks, gamma = layer["landmarks"], layer["gamma"]
    found = rows @ (gamma * landmarks.T)
    if layer["kernel"] == "polynomial":
        return (1 + found) ** layer["degree"]
    found *= 2
    found -= gamma * np.einsum("ij,ij->i", rows, rows)[:, None]
    found -= gamma * np.einsum("ij,ij->i", landmarks, landmarks)
    return np.exp(found, out=found)


def through(layers: list[Layer], rows: Floats) -> Floats:
    for layer in layers:
        if "kernel" in layer:
            rows = similarities(layer, rows)
            continue
        rows = rows @ layer["weights"] + layer["biases"]
        if layer["tanh"]:
            np.tanh(rows, out=rows)
    return rows


@dataclass(frozen=True, eq=False)
class Encoder:
    """Layers over the standardised predictors."""

    means: Floats
    scales: Floats
    layers: list[Layer]

    @property
    def widest(self) -> int:
        sizes = (len(layer.get("weights", ())) for layer in self.layers)
        return max([len(self.means), *sizes])

    def standardised(self, block: Block, layout: Layout) -> Floats:
        columns = dense_predictors(block, layout)
        columns -= self.means[:, None]
        columns /= self.scales[:, None]
        return columns.T

    def __call__(self, block: Block, layout: Layout) -> Floats:
        """A row for each of the block's."""
        # Far from the origin, the columns must be centred before they are multiplied.
        near = len(block.columns) <= 2 and (np.abs(self.means) <= 100 * self.scales).all()
        if (near or is_mostly_zeros(layout)) and len(self.layers) == 1:
            (layer,) = self.layers
            weights = layer["weights"] / self.scales[:, None]
            full = layout.expand(np.vstack([layer["biases"] - self.means @ weights, weights]))
            rows = plain_combination(block, layout, full).T
            return np.tanh(rows) if layer["tanh"] else rows
        pieces = block.pieces(self.widest)
        return np.vstack([through(self.layers, self.standardised(p, layout)) for p in pieces])
