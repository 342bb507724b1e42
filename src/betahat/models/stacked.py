"""`stacked`: vector measurements y_i = h(t_i) x, as one tall system."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, counted, require_level
from betahat.core.notes import Note, raise_warnings
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.data.frames import from_mapping
from betahat.formula.tree import Name
from betahat.models import ols
from betahat.results.plain import fields_of
from betahat.results.recipe import Recipe
from betahat.results.system import SystemFit, matrices_of


def _numbers(option: str, given: Any) -> Floats:
    try:
        return np.asarray(given, float)
    except TypeError, ValueError:
        raise BetahatError(
            f"{option} must be an array of numbers, with rows of one length."
        ) from None


def _whitened(system: Floats, sigma: Any, cov: Any) -> tuple[Floats, float]:
    """The measurements' rows [h y] with independent errors of variance 1, and the sum of log
    weights."""
    count, size = system.shape[:2]
    present = ~np.isnan(system[:, :, -1])
    if sigma is not None:
        sigma = _numbers("sigma", sigma)
        sigma = sigma[:, None] if sigma.shape == (count,) and count != size else sigma
        if (
            sigma.shape not in ((), (size,), (count, 1), (count, size))
            or not (np.isfinite(sigma) & (sigma > 0)).all()
        ):
            raise BetahatError(
                f"sigma must be positive: one number, {size} (one for each output), {count} "
                f"or {count} x {size}."
            )
        return system / sigma[..., None], -2 * float(
            np.log(np.broadcast_to(sigma, present.shape))[present].sum()
        )
    cov = _numbers("cov", cov)
    if cov.shape not in ((size, size), (count, size, size)) or not np.allclose(
        cov, np.swapaxes(cov, -1, -2), rtol=1e-10, atol=0
    ):
        raise BetahatError(
            f"cov must be a symmetric {size} x {size} matrix, or one for each measurement."
        )
    # A missing output is cut loose from the others, which keep their own covariance.
    cov = np.where(present[:, :, None] & present[:, None, :], cov, np.eye(size))
    try:
        lower = np.linalg.cholesky(cov)
    except np.linalg.LinAlgError:
        raise BetahatError("cov must be positive definite.") from None
    whitened = np.linalg.solve(lower, np.where(present[:, :, None], system, 0))
    return np.where(present[:, :, None], whitened, np.nan), -2 * float(
        np.log(np.einsum("mii->mi", lower)).sum()
    )


@checks_options
def stacked(
    h: Callable[[Any], Any],
    t: Any,
    y: Any,
    *,
    sigma: Any = None,
    cov: Any = None,
    names: Sequence[str] | None = None,
    level: float = 0.95,
) -> SystemFit:
    """Estimate x from M measurements y_i = h(t_i) x + error.

    Args:
        h: Gives the d x n matrix for one t.
        t: The M settings; each may be a vector.
        y: The M x d measurements, with NaN for any output that is missing.
        sigma: Known standard deviations: one, one for each output, or M x d.
        cov: The known d x d covariance of a measurement's errors, or M of them.
        names: Of the n unknowns; by default x[0], x[1] and so on.
        level: The coverage of the intervals.
    """
    require_level(level)
    if sigma is not None and cov is not None:
        raise BetahatError("Give sigma= or cov=, not both.")
    matrices, measured = matrices_of(h, t), _numbers("y", y)
    count, size, unknowns = matrices.shape
    measured = measured[:, None] if measured.ndim == 1 else measured
    if measured.shape != (count, size):
        raise BetahatError(
            f"y must be {count} x {size}, for {counted(count, 'setting')} and the "
            f"{counted(size, 'row')} of h; it is {measured.shape}."
        )
    names = [f"x[{i}]" for i in range(unknowns)] if names is None else [str(name) for name in names]
    if len(set(names)) != unknowns or len(names) != unknowns:
        raise BetahatError(f"names must be {unknowns} different names, one for each column of h.")
    system, known, log_weights = (
        np.concatenate([matrices, measured[:, :, None]], axis=2),
        sigma is not None or cov is not None,
        0.0,
    )
    with computing():
        if known:
            system, log_weights = _whitened(system, sigma, cov)
        response = "y" + "_" * max(map(len, names)) * ("y" in names)
        source = from_mapping(
            dict(zip([*names, response], system.reshape(-1, unknowns + 1).T, strict=True))
        )
        formula = f"{response} ~ 0 + " + " + ".join(Name(name).text for name in names)
        recipe = Recipe("ols", formula, {"se": "classical", "level": level})
        fit = ols.MODEL.estimate(recipe, ols.MODEL.specify(recipe, source), source)
        figures, estimates = (
            {
                k: v
                for k, v in fit.figures[0].items()
                if "r2" not in k and k not in ("f", "f_p_value")
            },
            fit.estimates,
        )
        if known and estimates.covariance is not None:
            figures |= ols.known_error_figures(
                figures["nobs"], figures["rank"], np.sqrt(figures["rss"]), log_weights
            )
            estimates = replace(
                estimates, covariance=replace(estimates.covariance, scale=np.ones(1)), df=np.inf
            )
    moot = ("perfect_fit", "saturated") if known else ()
    notes = (
        *(n for n in fit.notes if n.kind not in moot),
        Note("python_function", "h is a Python function, so this fit cannot be saved."),
    )
    raise_warnings(notes)
    changes: dict[str, Any] = {
        "title": "Stacked system",
        "recipe": Recipe("stacked", "y = h(t) x", {}),
        "notes": notes,
        "estimates": estimates,
        "figures": [figures],
    }
    return SystemFit(
        **fields_of(fit) | changes,
        h=h,
        A=matrices.reshape(-1, unknowns),
        b=measured.ravel(),
        outputs=size,
    )
