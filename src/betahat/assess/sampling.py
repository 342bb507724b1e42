"""A seeded sample of a fit's rows, with its extreme ones, for checks and plots."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from betahat.core.arrays import Floats, Mask
from betahat.data.columns import Batch
from betahat.data.source import Kinds, MemorySource, Source
from betahat.numerics.block import row_numbers
from betahat.results.fit import Fit


def some_of(used: Mask, most: int, seed: int) -> Mask:
    places = np.flatnonzero(used)
    if len(places) <= most:
        return used
    chosen = np.zeros(len(used), bool)
    chosen[np.random.default_rng(seed).choice(places, most, replace=False)] = True
    return chosen


def sample_strata(strata: Sequence[tuple[Mask, int]], seed: int) -> Floats:
    """Sample at most so many rows of each stratum. Return the number of rows that each sampled row
    stands for, and zero for the rest."""
    samples = [(some_of(rows, max_count, seed), rows.sum()) for rows, max_count in strata]
    return np.sum([sample * (count / max(sample.sum(), 1)) for sample, count in samples], axis=0)


def largest(values: Floats, most: int) -> Mask:
    """NaN is never among them."""
    known = np.nan_to_num(values, nan=-np.inf)
    chosen = np.zeros(len(values), bool)
    chosen[known.argpartition(-min(most, len(known)))[-most:]] = True
    return chosen & ~np.isnan(values)


def gather_columns(source: Source, names: Sequence[str], kinds: Kinds, chosen: Mask) -> Batch:
    return source.select(names, kinds).gather(
        lambda batch: batch.take(np.flatnonzero(chosen[row_numbers(batch.rows)])), "A sample"
    )


def gathered(fit: Fit, source: Source, chosen: Mask) -> Batch:
    """The fit's columns in the chosen rows."""
    return gather_columns(source, fit.design.spec.columns, fit.design.kinds, chosen)


def as_table(batch: Batch, like: Source) -> MemorySource:
    """The rows as data of their own, numbered from 0."""
    source = MemorySource.of(replace(batch, rows=range(batch.size)))
    source.own_weights, source.unlisted = like.own_weights, like.unlisted
    return source
