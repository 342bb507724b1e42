"""`features=`: a learnt step that turns the columns of another design into new columns.

It appears in a spec as the call `features(columns...)`, whose state `models/` hands down.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from betahat.data.columns import Batch, Labels
from betahat.design.design import Design
from betahat.design.learning import State
from betahat.design.new_rows import new_rows
from betahat.design.values import Value, Wide
from betahat.formula.tree import FEATURES, Call, Name
from betahat.numerics.layers import Encoder


class Step(dict[str, Any]):
    """A state that keeps its design once that is parsed."""

    @classmethod
    def of(
        cls, design: Design, encoder: Encoder, names: Sequence[str], rows_held: str | None
    ) -> Step:
        plain = {"design": design.to_plain(), "encoder": vars(encoder), "names": list(names)}
        return cls(plain, rows_held=rows_held)

    @cached_property
    def design(self) -> Design:
        return Design.from_plain(self["design"])


def features_call(columns: Sequence[str]) -> Call:
    return Call(tuple(map(Name, columns)), FEATURES)


def features(state: State, *inputs: Value) -> Wide:
    assert isinstance(state, Step)
    design, size = (
        state.design,
        len(inputs[0]) if isinstance(inputs[0], Labels) else inputs[0].shape[0],
    )
    batch = Batch(dict(zip(design.spec.inputs, inputs, strict=True)), range(size))
    rows, result = new_rows(design, batch, False), np.full((size, len(state["names"])), np.nan)
    if rows.block is not None:
        places = slice(None) if rows.places is None else rows.places
        result[places] = Encoder(**state["encoder"])(rows.block, design.layout)
    return Wide([result], state["names"])
