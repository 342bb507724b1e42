"""What a fit's weights mean."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, require_choice
from betahat.core.notes import Note
from betahat.formula.tree import Node
from betahat.numerics.block import Block

WeightType = Literal["precision", "frequency", "sampling"]
# The key among a design's states of the mean sampling weight, by which each weight is divided.
WEIGHT_SCALE = "$weights"


def get_weight_type(options: Mapping[str, Any]) -> WeightType | None:
    """The declared type, from the options that are not None."""
    require_choice("weight_type", options.get("weight_type"), (*get_args(WeightType), None))
    if "weight_type" in options and "weights" not in options:
        raise BetahatError(f"weight_type={options['weight_type']!r} requires weights=.")
    return options.get("weight_type")


def find_fractional_weight(weights: Floats) -> int | None:
    is_fractional = np.abs(weights - np.round(weights)) > 0
    return int(is_fractional.argmax()) if is_fractional.any() else None


def describe_assumed_type(node: Node, sample: Floats | None) -> list[Note]:
    """A note for undeclared weights whose `sample` looks like counts."""
    if sample is None or sample.max() <= 1 or find_fractional_weight(sample) is not None:
        return []
    message = (
        f"The weights {node.label!r} are taken as precisions, so each row is one observation. If "
        "they count identical rows, give weight_type='frequency'."
    )
    return [Note("weight_type", message)]


def repeat_rows(block: Block) -> Block:
    copies = block.extras["frequency"]
    repeated = block.take(np.repeat(np.arange(block.size), copies.astype(np.int64)))
    del repeated.extras["frequency"]
    return replace(repeated, weights=None)
