"""Training small networks with PyTorch. What comes out is plain numbers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
lazy import torch

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.numerics.layers import Layer, affine

_BATCH = 256
_CHECKS = 40


def require_torch() -> Any:
    try:
        return torch
    except ImportError:
        raise BetahatError(
            "Training a network needs PyTorch, which is in the extra 'neural': "
            "pip install 'betahat[neural]'."
        ) from None


def train(
    inputs: Floats,
    targets: Floats,
    weights: Floats,
    widths: Sequence[int],
    bends: Sequence[bool],
    steps: int,
    seed: int,
) -> list[Layer]:
    """Adam (Kingma and Ba, 2015) on squared error or, for integer targets, on cross-entropy.

    A layer that `bends` ends in tanh. If any does, a tenth of the rows are held out, and the
    weights that did best on them are kept.
    """
    torch, random = require_torch(), np.random.default_rng(seed)
    order = random.permutation(len(inputs))
    held = min(len(order) // 10, 10_000) * any(bends)
    checked, used = order[:held] if held else order[:10_000], order[held:]
    x, w = (torch.tensor(a, dtype=torch.float32) for a in (inputs, weights / weights.mean()))
    classes = targets.dtype.kind == "i"
    y = torch.tensor(targets, dtype=torch.int64 if classes else torch.float32)
    parameters = [
        torch.tensor(start, dtype=torch.float32, requires_grad=True)
        for a, b in pairwise([inputs.shape[1], *widths])
        for start in (random.normal(size=(a, b)) / np.sqrt(a), random.normal(size=b) / 4)
    ]

    def loss(rows: Any) -> Any:
        rows = torch.from_numpy(rows)
        values = x[rows]
        for matrix, biases, bent in zip(parameters[::2], parameters[1::2], bends, strict=True):
            values = torch.addmm(biases, values, matrix)
            values = values.tanh() if bent else values
        if classes:
            return torch.nn.functional.cross_entropy(values, y[rows], reduction="none") @ w[rows]
        return (values - y[rows]).square().mean(dim=1) @ w[rows]

    optimiser = torch.optim.Adam(parameters, fused=True)
    least, best, threads = np.inf, [p.detach().clone() for p in parameters], torch.get_num_threads()
    # Such small products gain nothing from threads, and would depend on their number.
    torch.set_num_threads(1)
    try:
        for step in range(1, steps + 1):
            rate = 0.02 * min(20 * step / steps, np.cos(np.pi / 2 * step / (steps + 1)) ** 2)
            optimiser.param_groups[0]["lr"] = float(rate)
            optimiser.zero_grad()
            with torch.enable_grad():
                loss(used if len(used) <= _BATCH else random.choice(used, _BATCH)).backward()
            optimiser.step()
            if (steps - step) % max(steps // _CHECKS, 1) == 0:
                with torch.no_grad():
                    if (value := float(loss(checked))) < least:
                        least, best = value, [p.detach().clone() for p in parameters]
    finally:
        torch.set_num_threads(threads)
    plain = [each.numpy().astype(np.float64) for each in best]
    return [affine(*each) for each in zip(plain[::2], plain[1::2], bends, strict=True)]
