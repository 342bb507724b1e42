"""The data files that a path, a directory or a glob stands for."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from betahat.core.errors import BetahatError, near_matches

PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_KNOWN = (*PARQUET_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".arff", ".csv", ".tsv")
# What writers leave beside their data.
_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata", "~$")
# The directories of these table formats also hold files whose rows were deleted or replaced.
_TRANSACTION_LOGS = {
    "_delta_log": "a Delta table. Pass polars.scan_delta(path) as the data",
    "metadata/*.metadata.json": "an Iceberg table. Pass polars.scan_iceberg(path) as the data",
    ".hoodie": "a Hudi table. Export its current rows to Parquet",
}


def get_format_suffix(path: Path) -> str:
    """The suffix before that of any compression, in lower case."""
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def _is_hidden(name: str) -> bool:
    return name[0] == "." or (name[0] == "_" and "=" not in name)


def _walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Symbolic links are followed, except to a directory that is being walked."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for entry in directory.iterdir():
        if _is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _walk_files(entry, ancestors | {resolved})
        elif get_format_suffix(entry) in _KNOWN or "=" in entry.name:
            entry.stat()  # A broken link would leave its rows out.
            if get_format_suffix(entry) in _KNOWN:
                yield entry


def _reject_transaction_logs(files: list[Path]) -> None:
    for directory in sorted({parent for file in files for parent in file.absolute().parents}):
        for pattern, description in _TRANSACTION_LOGS.items():
            if any(directory.glob(pattern)):
                raise BetahatError(
                    f"The files under {str(directory)!r} may include superseded rows, because it "
                    f"is {description}."
                )


def _natural_order(file: Path) -> tuple[list[str], Path]:
    """Part 2 comes before part 10."""
    return [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", str(file))], file


def find_files(pattern: str) -> list[Path]:
    if not pattern:
        raise BetahatError("The path is empty. Give a file, a folder or a glob.")
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path's raises for a name like ~a.csv)
    if pattern == "-" or (path.exists() and not path.is_dir()):
        return [path]
    # Path.glob takes no absolute pattern, and matches hidden files.
    found = [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = [
        file
        for match in found
        for file in (_walk_files(match) if match.is_dir() else [match])
        if file.is_file() and not file.name.startswith(_MARKERS)
    ]
    if not files:
        advice = near_matches(path.name, [other.name for other in path.parent.glob("*.*")])
        raise BetahatError(
            f"No file matches {pattern[:300]!r}.{' ' + advice if advice.startswith('Did') else ''}"
        )
    _reject_transaction_logs(files)
    # A file that links also lead to is read once, by the path that is most like its own.
    aliases: dict[Path, list[Path]] = {}
    for file in sorted(files):
        aliases.setdefault(file.resolve(), []).append(file)
    distinct = [
        max(paths, key=lambda alias: len(set(alias.parts) & set(target.parts)))
        for target, paths in aliases.items()
    ]
    return sorted(distinct, key=_natural_order)
