"""What a fit's printout says, chosen to fit one screen."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from betahat.core.errors import counted
from betahat.design.coding import CodedTerm
from betahat.results.printing import WIDTH, Table, number, p_value
from betahat.results.tables import rows_at

MOST_ROWS = 30
_MOST_LEVELS = 12
_FIGURES = {
    "penalty": "penalty",
    "nonzero": "non-zero terms",
    "components": "components",
    "variance_share": "share of the columns' variance",
    "cv_error": "cross-validated error",
    "r2": "R-squared",
    "adj_r2": "adjusted",
    "sigma": "sigma",
    "constant": "constant c",
    "chi2": "chi-squared",
    "deviance": "deviance",
    "null_deviance": "null deviance",
    "dispersion": "dispersion",
    "theta": "theta",
    "accuracy": "training accuracy",
    "objective": "objective",
    "risk": "empirical risk",
    "loglik": "log-likelihood",
    "aic": "AIC",
    "aicc": "AICc",
    "bic": "BIC",
}


def headings(df: float, level: float) -> dict[str, str]:
    tail = 50 * (1 - level)
    return {
        "std_error": "std. error",
        "statistic": "z" if df == float("inf") else "t",
        "p_value": "p",
        "conf_low": f"{tail:.4g}%",
        "conf_high": f"{100 - tail:.4g}%",
    }


def without_empty_columns(frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame(
        [c for c in frame if c.null_count() < len(c) or c.name in ("term", "estimate")]
    )


def terms_table(
    frame: pl.DataFrame,
    terms: Sequence[CodedTerm],
    labels: Mapping[str, str],
    caption: str,
    room: int,
) -> Table:
    """If the table is too long, a term with many columns is folded into a line."""
    spans = [(term.label, term.columns, bool(term.factors)) for term in terms]
    if not spans or spans[-1][1].stop != frame.height:
        spans = [("", slice(0, frame.height), False)]
    frame, shown, folded = without_empty_columns(frame), list[int](), dict[int, str]()
    for label, columns, levels in spans:
        count = columns.stop - columns.start
        if frame.height > room and levels and count > _MOST_LEVELS:
            folded[len(shown)] = (
                folded.get(len(shown), "") + f"\n{label}: {counted(count, 'level effect')}"
            ).strip()
        else:
            shown += range(columns.start, columns.stop)
    table = Table.of(rows_at(frame, shown[:room]), labels, caption)
    blank = [""] * (frame.width - 1)
    for row in table.rows:
        row[1] = row[1] or "(none)"
    for place in sorted(folded, reverse=True):
        table.rows[place:place] = [[line, *blank] for line in folded[place].split("\n")]
    if len(shown) > room:
        table.rows.append([f"... {len(shown) - room:,} more in .terms", *blank])
    return table


def steps_table(path: pl.DataFrame) -> Table:
    """A selection's last few steps, up to the one that was chosen."""
    last = path["chosen"].to_list().index(True)
    first = max(last - 11, 0)
    names = [
        name for name in ("move", "size", "r2", "aic", "bic", "cv_error") if name in path.columns
    ]
    shown = pl.DataFrame([path[name] for name in names]).slice(first, last + 1 - first)
    return Table.of(shown, caption="Steps" + f" (after {first}, which are in .path)" * bool(first))


def sample_line(stats: Mapping[str, Any]) -> str:
    weight_type = stats.get("weight_type")
    parts = [counted(stats["nobs"], "observation" if "rows" in stats else "row") + " used"]
    if stats.get("dropped"):
        parts[0] += f", {stats['dropped']:,} dropped"
    if weight_type:
        parts.append(f"{weight_type} weights")
    if stats.get("df_resid") is not None:
        parts.append(counted(stats["df_resid"], "residual degree") + " of freedom")
    if stats.get("se"):
        parts.append(f"{stats['se']} standard errors")
    return "; ".join(parts)


def figure_lines(stats: Mapping[str, Any]) -> list[str]:
    shown = {key: label for key, label in _FIGURES.items() if stats.get(key) is not None}
    if stats.get("dispersion") == 1:
        del shown["dispersion"]
    if "rss" in stats:
        shown.pop("deviance", None)
    if "r2" in shown and not stats.get("r2_centred", True):
        shown["r2"] = "R-squared (uncentred)"
    parts = [
        f"{label} {number(stats[key], 4 if 'r2' in key else 5)}" for key, label in shown.items()
    ]
    if stats.get("chi2_p_value") is not None:
        parts[list(shown).index("chi2")] += f" (p {p_value(stats['chi2_p_value'])})"
    if stats.get("f") is not None:
        test = (
            f"F({stats['df_model']:,}, {stats['df_test']:,}) {number(stats['f'], 4)} (p "
            f"{p_value(stats['f_p_value'])})"
        )
        parts.insert(list(shown).index("loglik") if "loglik" in shown else len(parts), test)
    lines = [""]
    for part in parts:
        if lines[-1] and (part.startswith("log-lik") or len(lines[-1] + part) + 3 > WIDTH):
            lines.append("")
        lines[-1] += ("   " if lines[-1] else "") + part
    return lines if parts else []
