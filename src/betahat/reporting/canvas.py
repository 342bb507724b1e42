"""What every plot shares: colours, labels, and text that stays text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.results.printing import printable

# Okabe and Ito's, which people with any kind of colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31")
GREY = "#6b7280"
Axes = Any


def colour(place: int) -> str:
    return COLOURS[place % len(COLOURS)]


def literal(text: object, most: int = 70) -> str:
    """Matplotlib would read what is between dollar signs as mathematics."""
    own = printable(str(text))
    own = own if len(own) <= most else own[: most - 3] + "..."
    return own.replace("$", r"\$")


def label(ax: Axes, title: str, x: str, y: str) -> None:
    ax.set_title(literal(title, 90), loc="left", fontsize=10.5)
    ax.set(xlabel=literal(x), ylabel=literal(y))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#e5e7eb", linewidth=0.6)
    ax.set_axisbelow(True)
    handles, names = ax.get_legend_handles_labels()
    if handles:
        ax.legend(
            handles, [name[1:] for name in names], fontsize=8.5, framealpha=0.8, edgecolor="none"
        )


def entry(name: object) -> dict[str, str]:
    """For the legend, which would skip a name that starts with an underscore."""
    return {"label": " " + literal(name, 50)} if name != "" else {}


def points(ax: Axes, x: Any, y: Floats, shade: Any = GREY, **more: Any) -> None:
    many = len(y) > 400
    ax.scatter(
        x,
        y,
        s=7 if many else 18,
        c=shade,
        alpha=0.35 if many else 0.65,
        lw=0,
        rasterized=many,
        **more,
    )


def ticks(axis: Any, names: Sequence[object], slanted: bool = False) -> None:
    style = (
        {"rotation": 40, "ha": "right"} if slanted and sum(len(str(n)) for n in names) > 30 else {}
    )
    axis.set_ticks(range(len(names)), [literal(name, 32) for name in names], fontsize=8.5, **style)


def trend(ax: Axes, x: Floats, y: Floats) -> None:
    """Means in bins of equal count, over every row and not only those drawn."""
    known = np.flatnonzero(np.isfinite(x + y))
    if len(known) >= 30 and np.ptp(x[known]):
        bins = np.array_split(known[np.argsort(x[known])], int(np.clip(len(known) ** 0.4, 3, 40)))
        ax.plot([x[own].mean() for own in bins], [y[own].mean() for own in bins], color=colour(1))


def name_rows(ax: Axes, x: Floats, y: Floats, sizes: Floats) -> None:
    """Number the three rows that stand out most."""
    for row in np.argsort(-np.nan_to_num(sizes, nan=-np.inf))[:3]:
        ax.annotate(str(row), (x[row], y[row]), (4, 2), textcoords="offset points", fontsize=8)
