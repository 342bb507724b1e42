"""Parameters of a term that may be only noise.

If a term's amplitude is zero, its shape parameters have no true values (Davies, 1977). The fit then
picks those that suit the noise best, and their Wald errors, and the amplitude's, mean nothing.
"""

from functools import lru_cache

import numpy as np
from scipy import special

from betahat.core.arrays import Floats, Mask
from betahat.formula.calculus import derivative
from betahat.models.curve.problem import CurveProblem
from betahat.models.curve.structure import Structure, get_structure
from betahat.numerics.cholesky import row_norms

_SIGNIFICANCE = 0.05


@lru_cache(maxsize=32)
def _find_null_amplitudes(structure: Structure) -> list[tuple[list[int], Floats]]:
    """Group the nonlinear parameters by the values of the linear ones that leave them no effect.
    Return each group, and a basis of those values as columns."""
    random, linear = np.random.default_rng(0), structure.linear
    count, groups = 2 * len(linear) + 2, dict[bytes, tuple[list[int], Floats]]()
    inputs = list(random.uniform(0.3, 0.9, (len(structure.inputs), count, 1)))
    # A point for each linear parameter at 1, and one with all at 0.
    points = np.tile(random.uniform(0.3, 0.9, len(structure.parameters)), (len(linear) + 1, 1))
    points[:, linear] = np.eye(len(linear) + 1)[:, :-1]
    for index in structure.nonlinear:
        slopes = [derivative(right, structure.parameters[index]) for right in structure.rights]
        values = np.vstack(
            [structure.evaluate(s, inputs, points) + np.zeros((count, len(points))) for s in slopes]
        )
        if not np.isfinite(values).all() or values[:, -1].any() or not values.any():
            continue
        _, singular_values, vectors = np.linalg.svd(values[:, :-1])
        basis = vectors[singular_values <= 1e-12 * singular_values[0]].T
        groups.setdefault((np.round(basis @ basis.T, 6) + 0.0).tobytes(), ([], basis))[0].append(
            index
        )
    return list(groups.values())


def find_unsupported_parameters(
    problem: CurveProblem, point: Floats, factor: Floats, start: Floats, scale: float, df: float
) -> Mask:
    """Return the parameters of terms that are not significant, allowing for the search over their
    shapes. `factor` is the triangle of the Jacobian at `point`, and `scale` the noise's size."""
    structure, unsupported = get_structure(problem.equations), np.zeros(len(point), bool)
    if not len(linear := structure.linear):
        return unsupported
    columns = factor[:, linear]
    signal = columns @ point[linear]
    for indices, basis in _find_null_amplitudes(structure):
        null_columns = columns @ basis
        lengths = row_norms(null_columns.T)
        null_columns /= np.where(lengths > 0, lengths, 1)
        excess = (
            signal - null_columns @ np.linalg.lstsq(null_columns, signal)[0]
            if basis.size
            else signal
        )
        chi2, rank = np.square(row_norms(excess) / scale), len(linear) - basis.shape[1]
        rank += any(index in structure.phases for index in indices)
        p_value = (
            special.chdtrc(rank, chi2) if np.isinf(df) else special.fdtrc(rank, df, chi2 / rank)
        )
        # About how many independent shapes the fit could choose from.
        searched = {index for index in indices if np.isnan(start[index])}
        trial_count = 2.0
        if any(each.frequency in searched for each in structure.oscillations):
            trial_count = 10.0 * problem.size
        elif any(shift.parameter in searched for shift in structure.shifts):
            trial_count = max(problem.size / 2, 2)
        if p_value * trial_count > _SIGNIFICANCE:
            unsupported[indices] = True
            unsupported[linear[row_norms(basis) < 1e-9]] = True
    return unsupported
