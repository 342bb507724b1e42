"""One run of the command: its warnings, and the files that it may not overwrite."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from betahat.cli.arguments import reject_flag, spell_as_flags
from betahat.core.errors import BetahatError, BetahatWarning
from betahat.core.files import expand_path, require_not_an_input, require_writable_file
lazy from betahat.cli.output import print_json, require_table_suffix, tell, write_frames
lazy from betahat.data.files import scan
lazy from betahat.data.streams import TableSource
lazy from betahat.results.fit import Fit
lazy from betahat.results.printing import note_text, wrapped

STANDARD_INPUT = Path("/dev/stdin")


def print_warning(message: object) -> None:
    tell(f"Warning: {spell_as_flags(str(message))}")


@Parameter(name="*", group="Reading")
@dataclass(frozen=True)
class Reading:
    sheet: str | None = None
    """A workbook's sheet, by name or by number from 1."""
    separator: str | None = None
    """The character between cells, if it is not found rightly."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the file leaves it open."""
    dates: str | None = None
    """dmy or mdy where the file leaves the order open, or a format such as %Y%m%d."""
    text: list[str] | None = None
    """A column to keep as text. Repeat it for several."""
    missing: Annotated[
        list[str] | None, Parameter(allow_leading_hyphen=True, validator=reject_flag)
    ] = None
    """Another word that marks a missing value. Repeat it for several."""
    encoding: str | None = None
    """The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252."""
    keep_totals: bool = False
    """Keep rows that are sums of other rows."""

    def open(self, data: str) -> TableSource:
        for marker in self.missing or ():
            is_number = re.fullmatch(r"-?\d{1,3}(,\d{3})+", marker) or self.decimal == ","
            if re.search(r",\S", marker) and not is_number:
                raise BetahatError(
                    f"--missing takes one marker, got {marker!r}. Repeat the flag for several, or "
                    "add --decimal , if the comma is a decimal mark."
                )
        return scan(data, **vars(self))

    def open_optional(self, data: str | None) -> TableSource | None:
        if data is not None:
            return self.open(data)
        for name, value in vars(self).items():
            if value not in (None, False):
                flag = name.replace("_", "-")
                raise BetahatError(f"--{flag} applies to a data file, but none was given.")
        return None


@Parameter(name="*", group="Output")
@dataclass(frozen=True)
class Output:
    json: bool = False
    """Print JSON."""
    out: Path | None = None
    """Write the table to a .csv, .tsv, .parquet, .json or .jsonl file."""
    strict: bool = False
    """Fail on any warning or unscored row, and write no file."""

    def guard(self, inputs: list[Path], *others: Path | None) -> None:
        """Refuse, before any work, an output path that cannot or must not be written."""
        require_table_suffix(self.out)
        written = [path for path in (self.out, *others) if path is not None]
        redirected = [STANDARD_INPUT] if STANDARD_INPUT.is_file() else []
        for path in written:
            require_not_an_input(path, inputs + redirected)
            require_writable_file(path)
        for first, second in combinations(map(expand_path, written), 2):
            if first.resolve() == second.resolve() or (
                first.exists() and second.exists() and first.samefile(second)
            ):
                raise BetahatError(
                    f"Two of --out, --save and --report name the same file, {str(second)!r}."
                )

    @contextmanager
    def handle_warnings(self) -> Iterator[None]:
        """Print each warning to standard error, or with `strict` fail on the first."""
        with warnings.catch_warnings():
            warnings.simplefilter("error" if self.strict else "always", BetahatWarning)
            warnings.showwarning = lambda message, *location, **more: print_warning(message)
            try:
                yield
            except BetahatWarning as warning:
                raise BetahatError(f"{warning} (--strict)") from None

    def report(self, fit: Fit) -> None:
        if self.out is not None:
            write_frames([fit.terms], self.out)
        if self.json:
            print_json(
                {
                    "terms": fit.terms.to_dicts(),
                    "stats": fit.stats,
                    "notes": [vars(note) for note in fit.notes],
                }
            )
        else:
            print(
                replace(fit.printout(), notes=())
                .text()
                .replace("in .terms", "with --out or --json"),
                flush=True,
            )
        for note in fit.notes_with_causes:
            tell(wrapped(spell_as_flags(note_text(note))))


READING, OUTPUT = Reading(), Output()
