"""The clusters that fits declare with `cluster=`, as units for cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from betahat.assess.sampling import gather_columns
from betahat.core.arrays import Ints, Mask
from betahat.core.notes import Note
from betahat.data.columns import Batch
from betahat.data.source import Source
from betahat.design.evaluation import Evaluator
from betahat.design.levels import labels_of
from betahat.formula.tree import Node, is_call
from betahat.results.fit import Fit

# Keys are crossed if linking their clusters puts more than this share of the rows in one.
_MAX_LINKED_SHARE = 0.5


@dataclass(frozen=True)
class Clusters:
    label: str
    # Each row's cluster, from 0 with no unused code.
    codes: Ints
    notes: tuple[Note, ...] = ()

    @property
    def count(self) -> int:
        return int(self.codes.max()) + 1

    def are_split_by(self, folds: Ints) -> bool:
        return not _get_nested_mask(self.codes, folds).all()


def _encode_nodes(fit: Fit, nodes: Sequence[Node], batch: Batch) -> dict[str, Ints]:
    evaluate = Evaluator(batch.columns, fit.design.states)
    return {
        node.label: np.unique(labels_of(evaluate(node)).codes, return_inverse=True)[1]
        for node in nodes
    }


def _read_codes(fit: Fit, nodes: Sequence[Node], source: Source, used: Mask) -> dict[str, Ints]:
    if not nodes:
        return {}
    batch = gather_columns(source, fit.design.spec.columns_of(nodes), fit.design.kinds, used)
    return _encode_nodes(fit, nodes, batch)


def _get_nested_mask(inner: Ints, outer: Ints) -> Mask:
    """The rows whose `inner` level occurs with only one value of `outer`."""
    example = np.zeros(inner.max() + 1, np.int64)
    example[inner] = outer
    return np.bincount(inner, example[inner] != outer)[inner] == 0


def _link_codes(first: Ints, second: Ints) -> Ints:
    """The finest partition of the rows that splits no cluster of either key."""
    start = first.max() + 1
    size = start + second.max() + 1
    edges = sparse.coo_array((np.ones(len(first)), (first, start + second)), (size, size))
    return connected_components(edges, directed=False)[1][first]


def _merge_keys(keys: dict[str, Ints]) -> Clusters | None:
    """Keep whole the first key's clusters, and those of each later key that is not crossed."""
    if not keys:
        return None
    (label, codes), *others = keys.items()
    notes = []
    for other_label, other_codes in others:
        linked = _link_codes(codes, other_codes)
        is_nested = linked.max() == min(codes.max(), other_codes.max()) > 0
        if is_nested or np.bincount(linked).max() <= _MAX_LINKED_SHARE * len(linked):
            label, codes = f"{label} and {other_label}", linked
        else:
            message = (
                f"The clusters of {label} and of {other_label} cross, so no folds keep both "
                f"whole. These keep {label} whole: the error is for new values of {label} with "
                f"known values of {other_label}."
            )
            notes.append(Note("split_clusters", message, warning=True))
    return Clusters(label, codes, tuple(notes))


def get_cluster_nodes(fit: Fit) -> tuple[Node, ...]:
    return fit.design.spec.keys.get("cluster", ())


def encode_cluster_keys(fit: Fit, batch: Batch) -> list[Ints]:
    """For each of the fit's `cluster=` keys, the cluster of each row of `batch`."""
    return list(_encode_nodes(fit, get_cluster_nodes(fit), batch).values())


def read_clusters(pairs: Sequence[tuple[Fit, Source]], used: Mask) -> Clusters | None:
    """The clusters of the `used` rows, over every fit's keys. None if no fit has `cluster=`."""
    keys: dict[str, Ints] = {}
    for fit, source in pairs:
        keys |= _read_codes(fit, get_cluster_nodes(fit), source, used)
    return _merge_keys(keys)


def find_nested_factor(
    pairs: Sequence[tuple[Fit, Source]], used: Mask, clusters: Clusters
) -> str | None:
    """A factor or `by=` key that leaves most rows of a held-out cluster with no prediction."""
    for fit, source in pairs:
        # lump() gives an unseen level a prediction.
        nodes = [factor.node for factor in fit.design.factors if not is_call(factor.node, "lump")]
        nodes += fit.design.spec.keys.get("by", ())
        for label, codes in _read_codes(fit, nodes, source, used).items():
            if _get_nested_mask(codes, clusters.codes).mean() > 0.5:
                return label
    return None
