"""Sizes past which we refuse, before allocating. docs/scale.md lists them."""

import psutil

from betahat.core.errors import BetahatError

FORMULA_CHARACTERS = 200_000
FORMULA_NESTING = 100
FORMULA_TERMS = 20_000
DESIGN_COLUMNS = 20_000
BASIS_COLUMNS = 1_000
FACTOR_CELLS = 20_000_000
CLASSES = 200
BEST_SUBSET_TERMS = 50
TREE_COLUMNS = 500
ARIMA_STATE = 1_200
ARIMA_REGRESSORS = 200
LANDMARKS = 10_000

_NOT_WORTH_ASKING = 1 << 27


def require_memory(size: float, purpose: str, way_out: str) -> None:
    """Refuse an allocation of `size` bytes that the machine cannot meet."""
    if size < _NOT_WORTH_ASKING:
        return
    available = psutil.virtual_memory().available
    if size > available:
        raise BetahatError(
            f"{purpose} needs {size / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB "
            f"is free. {way_out}"
        )
