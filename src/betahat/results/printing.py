"""Printouts, as text and as HTML. Users' text is only ever text in them."""

import html
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl
lazy from rich.cells import cell_len

from betahat.core.notes import Note

WIDTH = 100
_LONGEST_CELL = 44


def printable(text: str) -> str:
    """With control characters, which a terminal would obey, spelt out."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def number(value: Any, digits: int = 5) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int):
        return f"{value:,}"
    if 10 ** (digits - 1) <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#,.{digits}g}" if value else "0"


def p_value(value: float | None) -> str:
    if value is None or math.isnan(value):
        return ""
    return "<1e-16" if value < 1e-16 else f"{value:.1e}" if value < 0.001 else f"{value:.3f}"


def _cell(column: str, value: Any) -> str:
    if column.endswith("p_value"):
        return p_value(value)
    if column == "statistic" and isinstance(value, float) and 0.1 <= abs(value) < 1e5:
        return f"{value:.2f}"
    return number(value, 2 if column == "statistic" else 5)


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    # Which columns are text, and so aligned to the left.
    textual: list[bool]
    caption: str = ""

    @classmethod
    def of(
        cls,
        frame: pl.DataFrame,
        headings: Mapping[str, str] | None = None,
        caption: str = "",
        keys: int = 0,
    ) -> Table:
        """The first `keys` columns are labels, whatever their type."""
        rows = [
            [
                str(v) if i < keys else _cell(name, v)
                for i, (name, v) in enumerate(zip(frame.columns, row, strict=True))
            ]
            for row in frame.rows()
        ]
        textual = [i < keys or not kind.is_numeric() for i, kind in enumerate(frame.dtypes)]
        return cls(
            [(headings or {}).get(name, name) for name in frame.columns], rows, textual, caption
        )

    def text(self) -> str:
        lines = [
            [_shortened(printable(cell)) for cell in line] for line in (self.headings, *self.rows)
        ]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(line: list[str]) -> str:
            gaps = [
                " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
            ]
            cells = (
                c + gap if left else gap + c
                for c, gap, left in zip(line, gaps, self.textual, strict=True)
            )
            return "  ".join(cells).rstrip()

        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        caption = [printable(self.caption)] if self.caption else []
        return "\n".join([*caption, padded(lines[0]), rule, *map(padded, lines[1:])])

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            sides = ("left" if left else "right" for left in self.textual)
            pairs = zip(cells, sides, strict=True)
            return (
                "<tr>"
                + "".join(
                    f'<{tag} style="text-align:{s};padding:2px 10px">{_escaped(c)}</{tag}>'
                    for c, s in pairs
                )
                + "</tr>"
            )

        caption = (
            f'<caption style="text-align:left;caption-side:top">{_escaped(self.caption)}</caption>'
            if self.caption
            else ""
        )
        body = "".join(row("td", cells) for cells in self.rows)
        return (
            '<table style="font-variant-numeric:tabular-nums;margin:8px '
            f'0">{caption}<thead>{row("th", self.headings)}</thead><tbody>{body}</tbody></table>'
        )


def _shortened(cell: str) -> str:
    half = _LONGEST_CELL // 2
    return cell if len(cell) <= _LONGEST_CELL else f"{cell[: half - 3]}...{cell[-half:]}"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def note_text(note: Note) -> str:
    return f"{'Warning' if note.warning else 'Note'}: {note.message}"


def wrapped(line: str, indent: str = "  ") -> str:
    return textwrap.fill(
        printable(line),
        WIDTH,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


@dataclass(frozen=True)
class Section:
    """A paragraph and its list. Each item is a sentence, and perhaps a line of code."""

    lead: str
    items: list[tuple[str, str]]

    def text(self) -> str:
        lines = [wrapped(self.lead)]
        for sentence, code in self.items:
            lines += [
                wrapped(f"  - {sentence}", "    "),
                *[f"      {printable(code)}"] * bool(code),
            ]
        return "\n".join(lines)

    def html(self) -> str:
        items = "".join(
            f"<li>{_escaped(sentence)}"
            + f"<br><code>{_escaped(code)}</code>" * bool(code)
            + "</li>"
            for sentence, code in self.items
        )
        return f"<p>{_escaped(self.lead)}</p><ul>{items}</ul>"


@dataclass(frozen=True)
class Printout:
    title: str
    facts: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    notes: Sequence[Note] = ()
    sections: Sequence[Section] = ()
    # Lines whose indents matter.
    blocks: Sequence[Sequence[str]] = ()

    def text(self) -> str:
        sections = [
            "\n".join(
                map(
                    wrapped,
                    [textwrap.shorten(self.title, 3 * WIDTH, placeholder=" ..."), *self.facts],
                )
            ),
            *("\n".join(wrapped(line, "      ") for line in block) for block in self.blocks),
            *(section.text() for section in self.sections),
            *(table.text() for table in self.tables),
            "\n".join(map(wrapped, self.figures)),
            "\n".join(wrapped(note_text(note)) for note in self.notes),
        ]
        return "\n\n".join(section for section in sections if section)

    def html(self) -> str:
        def paragraph(lines: Sequence[str]) -> str:
            return f"<p>{'<br>'.join(lines)}</p>" if lines else ""

        notes = [
            f"<b>{_escaped(note_text(n))}</b>" if n.warning else _escaped(note_text(n))
            for n in self.notes
        ]
        parts = [
            paragraph([f"<b>{_escaped(self.title)}</b>", *map(_escaped, self.facts)]),
            *(
                f'<pre style="white-space:pre-wrap">{"<br>".join(map(_escaped, block))}</pre>'
                for block in self.blocks
            ),
            *(section.html() for section in self.sections),
            *(table.html() for table in self.tables),
            paragraph([*map(_escaped, self.figures)]),
            paragraph(notes),
        ]
        # These classes keep notebooks from reading a $ in a name as mathematics.
        return f'<div class="betahat tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class Printable:
    """Prints the same in a terminal and in a notebook."""

    def printout(self) -> Printout:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.printout().text()

    def _repr_html_(self) -> str:
        return self.printout().html()
