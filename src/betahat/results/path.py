"""The fits along a path of penalties or numbers of components."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Steps:
    """One for each row of the fit's `path` table."""

    # The terms that are ever non-zero, and their estimates by step, response and those terms.
    columns: Ints
    values: Floats
    # The stats that change along the path, by step and response.
    figures: dict[str, Floats]

    @classmethod
    def of(cls, coefficients: Floats, figures: dict[str, Any]) -> Steps:
        columns = np.flatnonzero(coefficients.any(axis=(0, 1)))
        return cls(columns, coefficients[..., columns], figures)

    def coefficients(self, step: Any, count: int) -> Floats:
        own = self.values[step]
        found = np.zeros((*own.shape[:-1], count))
        found[..., self.columns] = own
        return found

    def figures_at(self, step: int, response: int) -> dict[str, Any]:
        return {
            name: (own[step] if own.ndim == 1 else own[step, response]).item()
            for name, own in self.figures.items()
        }
