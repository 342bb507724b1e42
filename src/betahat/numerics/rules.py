"""Rules that cut one number into two classes. Each returns the cuts and the class between them."""

import numpy as np

from betahat.core.arrays import Floats, Ints


def _tallies(outputs: Floats, classes: Floats, weights: Floats) -> tuple[Floats, Floats, Ints]:
    """In order of output: the outputs, each class's running weight, and the classes."""
    order = np.argsort(outputs, kind="stable")
    classes, weights = classes[order].astype(np.intp), weights[order]
    running = np.pad(
        np.cumsum([weights * (1 - classes), weights * classes], axis=1), ((0, 0), (1, 0))
    )
    return outputs[order], running, classes


def _between(outputs: Floats, ends: Ints) -> Floats:
    return np.maximum(
        (outputs[ends - 1] + outputs[ends]) / 2, np.nextafter(outputs[ends - 1], np.inf)
    )


def fewest_errors(outputs: Floats, classes: Floats, weights: Floats) -> tuple[Floats, Ints]:
    """One cut, with class 1 above it. Of equally good cuts, the nearest to one half."""
    outputs, running, _ = _tallies(outputs, classes, weights)
    ends = np.flatnonzero(np.diff(outputs) > 0) + 1
    errors = running[1, ends] + running[0, -1] - running[0, ends]
    slack = 1e-12 * running[:, -1].sum()
    if not len(ends) or running[:, -1].min() < errors.min() - slack:
        return np.zeros(0), np.array([running[:, -1].argmax()])
    cuts = _between(outputs, ends[errors <= errors.min() + slack])
    return cuts[[np.abs(cuts - 0.5).argmin()]], np.array([0, 1])


def one_rule(outputs: Floats, classes: Floats, weights: Floats, least: int) -> tuple[Floats, Ints]:
    """Holte's (1993) 1R. A bucket fills until one class has `least` rows, runs on while that class
    or the same output does, and joins the bucket before it if they agree."""
    outputs, running, classes = _tallies(outputs, classes, weights)
    size, changes = len(outputs), np.append(np.flatnonzero(np.diff(classes)) + 1, len(outputs))
    ends: list[int] = []
    outcomes: list[int] = []
    start = 0
    while start < size:
        end = min(size, *(int(np.searchsorted(own, own[start] + least)) for own in running))
        end = int(changes[np.searchsorted(changes, end)])
        end = int(np.searchsorted(outputs, outputs[end - 1], side="right"))
        counts = running[:, end] - running[:, start]
        if outcomes and counts[outcomes[-1]] == counts.max():
            ends[-1] = end
        else:
            ends.append(end)
            outcomes.append(int(counts.argmax()))
        start = end
    return _between(outputs, np.array(ends[:-1], np.intp)), np.array(outcomes)
