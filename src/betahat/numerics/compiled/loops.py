"""The two vector loops that most kernels spend their time in."""

from betahat.core.arrays import Floats
from betahat.numerics.compiled.jit import reordered


@reordered
def dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@reordered
def add_scaled(target: Floats, factor: float, vector: Floats) -> None:
    for i in range(len(target)):
        target[i] += factor * vector[i]
