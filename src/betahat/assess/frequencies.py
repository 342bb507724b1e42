"""A fit with frequency weights as a fit to its repeated rows, for tools that examine each row."""

from dataclasses import replace
from typing import Any

import numpy as np

from betahat.assess.sampling import as_table, gathered
from betahat.core.arrays import Ints
from betahat.core.errors import BetahatError
from betahat.core.limits import require_memory
from betahat.models.registry import fit_recipe
from betahat.numerics.block import row_numbers
from betahat.results.single import SingleFit


def expand_frequencies(fit: SingleFit, data: Any) -> tuple[SingleFit, Ints]:
    """The same fit to rows of weight 1, and the number of the row that each of them repeats."""
    spec, name = fit.design.spec, fit.recipe["weights"]
    if name in spec.columns_of([*spec.responses, *spec.variables, *spec.offsets]):
        raise BetahatError(
            f"The frequency weights {name!r} are also in the model. Copy them to another column."
        )
    fit.training_values(data, "fitted")
    source, copies = fit.training_source(data), np.zeros(fit.fingerprint[0], np.int64)
    for numbers, own in fit.training_rows(data).stream(lambda b: (b.rows, b.extras["frequency"])):
        copies[row_numbers(numbers)] = own
    require_memory(
        64.0 * copies.sum() * (fit.design.layout.width + len(spec.columns)),
        f"Repeating rows by their frequency, to {copies.sum():,} rows,",
        "Examine a fit to fewer rows, chosen with where=.",
    )
    batch = gathered(fit, source, copies > 0)
    batch = batch.take(np.repeat(np.arange(batch.size), copies[copies > 0]))
    # A column takes precedence over an expression with the same text.
    table = as_table(replace(batch, columns=batch.columns | {name: np.ones(batch.size)}), source)
    expanded = fit_recipe(fit.recipe, table)
    assert isinstance(expanded, SingleFit)
    return expanded, row_numbers(batch.rows)
