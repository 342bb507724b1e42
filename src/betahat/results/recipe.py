"""A model's name and options, as data."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """Everything needed to fit the same model again: see `models.registry.refit`."""

    model: str
    formula: Any
    options: dict[str, Any]

    def __getitem__(self, option: str) -> Any:
        return self.options.get(option)

    @property
    def text(self) -> str:
        if callable(self.formula):
            return (
                f"{self['response'] or 'y'} = {getattr(self.formula, '__name__', 'function')}(...)"
            )
        return (
            "; ".join(map(str, self.formula))
            if isinstance(self.formula, list)
            else str(self.formula)
        )
