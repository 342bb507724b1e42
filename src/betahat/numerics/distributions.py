"""Tail areas and quantiles. Infinite degrees of freedom give the normal and chi-squared."""

from typing import Any

import numpy as np
from scipy import special


def t_p_value(statistic: Any, df: Any) -> Any:
    """Two-sided."""
    return 2 * special.stdtr(df, -np.abs(statistic))


def t_quantile(level: float, df: Any) -> Any:
    """The half-width, in standard errors, of a central interval."""
    return -special.stdtrit(df, (1 - level) / 2)


def f_p_value(statistic: Any, df: Any, df_resid: Any) -> Any:
    statistic = np.maximum(statistic, 0)
    return np.where(
        np.isinf(df_resid),
        special.chdtrc(df, statistic * df),
        special.fdtrc(df, df_resid, statistic),
    )[()]


def compute_wald_size(hypothesis_count: int, cluster_count: int) -> float:
    """The true size of the nominal 5% F test from equal clusters, whose statistic is Hotelling's
    T-squared (Hansen, 2007). NaN unless there are more clusters than hypotheses."""
    df_resid = cluster_count - hypothesis_count
    critical = special.fdtri(hypothesis_count, cluster_count - 1, 0.95)
    return float(
        special.fdtrc(hypothesis_count, df_resid, critical * df_resid / (cluster_count - 1))
    )


def chi_squared_p_value(statistic: Any, df: Any) -> Any:
    return special.chdtrc(df, np.maximum(statistic, 0))
