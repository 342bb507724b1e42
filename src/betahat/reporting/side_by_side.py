"""Several fits' coefficients in one table, for a terminal, a page or a paper."""

import re
from typing import Any, Literal

from betahat.assess.comparison import Fits, named
from betahat.core.errors import require_choice, require_count
from betahat.core.options import checks_options
from betahat.results.fit import Fit
from betahat.results.printing import Table, number, printable

_STATS = {
    "nobs": "Rows",
    "r2": "R-squared",
    "sigma": "Sigma",
    "loglik": "Log-likelihood",
    "aic": "AIC",
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_LATEX |= {mark: "\\" + mark for mark in "&%$#_{}"}
# For each term, its estimate and standard error; and the stats.
Column = tuple[dict[str, tuple[float | None, float | None]], dict[str, Any]]


def _columns(name: str, fit: Fit) -> dict[str, Column]:
    """One for each response, class, quantile or group."""
    found: dict[str, Column] = {}
    for row in fit.terms.rows():
        keys, (term, estimate, error) = row[:-7], row[-7:-4]
        stats = fit.stats.get(keys[0] if len(keys) == 1 else keys, fit.stats)
        heading = f"{name}: {', '.join(map(str, keys))}" if keys else name
        found.setdefault(heading, ({}, stats))[0][term] = estimate, error
    return found


def _markdown(body: Table) -> str:
    def line(cells: list[str]) -> str:
        return (
            "| "
            + " | ".join(re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", printable(c)) for c in cells)
            + " |"
        )

    rule = "|:---|" + "---:|" * (len(body.headings) - 1)
    return "\n".join([line(body.headings), rule, *map(line, body.rows)])


def _latex(body: Table, stats: int) -> str:
    def line(cells: list[str]) -> str:
        escaped = ("".join(_LATEX.get(mark, mark) for mark in printable(cell)) for cell in cells)
        return " & ".join(re.sub(r"^-(?=\d)", "$-$", cell) for cell in escaped) + r" \\"

    rows, cut = list(map(line, body.rows)), len(body.rows) - stats
    opening = rf"\begin{{tabular}}{{l{'r' * (len(body.headings) - 1)}}}"
    rule = r"\hline"
    return "\n".join(
        [
            opening,
            rule,
            line(body.headings),
            rule,
            *rows[:cut],
            rule,
            *rows[cut:],
            rule,
            r"\end{tabular}",
        ]
    )


@checks_options
def table(
    fits: Fits, *, format: Literal["text", "markdown", "html", "latex"] = "text", digits: int = 4
) -> str:
    """Any fits' estimates side by side, each above its standard error in parentheses.

    Args:
        fits: A list, or a mapping from headings to fits.
        format: What to write it in.
        digits: Significant digits.
    """
    require_choice("format", format, ("text", "markdown", "html", "latex"))
    digits = require_count("digits", digits, 1, 17)
    columns = {k: v for name, fit in named(fits).items() for k, v in _columns(name, fit).items()}
    rows = []
    for term in dict.fromkeys(term for terms, _ in columns.values() for term in terms):
        pairs = [terms.get(term, (None, None)) for terms, _ in columns.values()]
        rows.append([term, *(number(estimate, digits) for estimate, _ in pairs)])
        if any(error is not None for _, error in pairs):
            rows.append(
                ["", *("" if error is None else f"({number(error, digits)})" for _, error in pairs)]
            )
    stats = [
        [label, *cells]
        for key, label in _STATS.items()
        if any(cells := [number(own.get(key), digits) for _, own in columns.values()])
    ]
    is_naive = [own.get("se") == "naive" for _, own in columns.values()]
    if any(is_naive):
        stats.append(["Standard errors", *("naive: after selection" * own for own in is_naive)])
    body = Table(["", *columns], rows + stats, [True] + [False] * len(columns))
    if format == "latex":
        return _latex(body, len(stats))
    return {"text": Table.text, "html": Table.html, "markdown": _markdown}[format](body)
