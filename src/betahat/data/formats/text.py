"""Bytes as text: compression, encodings, and the temporary copies that they call for."""

import gzip
import io
import shutil
from compression import zstd
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import charset_normalizer

from betahat.core.errors import BetahatError
from betahat.core.files import create_temporary_directory
from betahat.data.formats import table
from betahat.data.formats.table import ReadOptions


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".zst")


def _open_bytes(path: Path) -> Any:
    if not is_compressed(path):
        return path.open("rb")
    return gzip.open(path) if path.suffix.lower() == ".gz" else zstd.open(path)


def _encoding_of(path: Path) -> str:
    with _open_bytes(path) as file:
        head = file.read(table.SMALL_BYTES) + file.readline()
        # In UTF-16 the line break has a second byte.
        head += file.read(len(head) % 2) if head[:2] == b"\xff\xfe" else b""
    # UTF-16 without a BOM may be valid UTF-8, but it has a zero byte in each ASCII character.
    if b"\0" not in head[:4]:
        with suppress(UnicodeDecodeError):
            head.decode()
            return "utf_8"
    match = charset_normalizer.from_bytes(
        head, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    ).best()
    if match is None:
        raise BetahatError(
            "it is not text in UTF-8, UTF-16 or Windows-1252; name its encoding with encoding="
        )
    return match.encoding


def open_text(path: Path, options: ReadOptions) -> io.TextIOWrapper:
    encoding = options.encoding or _encoding_of(path)
    is_utf8 = encoding.lower().replace("-", "_") in ("utf_8", "utf8", "ascii")
    return io.TextIOWrapper(_open_bytes(path), "utf_8_sig" if is_utf8 else encoding)


def start_and_whole(path: Path, options: ReadOptions, owner: object) -> tuple[str, bytes | Path]:
    """The first lines, and all the text as UTF-8: in memory if it is small, or else in a file."""
    with open_text(path, options) as text:
        start = text.read(table.SMALL_BYTES) + text.readline()
        if len(start) < table.SMALL_BYTES:
            if not start.strip():
                raise BetahatError("it is empty")
            return start, start.encode()
        if (
            text.encoding == "utf_8_sig"
            and not is_compressed(path)
            and text.newlines in ("\n", "\r\n")
        ):
            return start, path
        copy = create_temporary_directory(owner) / "text"
        with copy.open("w", encoding="utf-8", newline="") as file:
            file.write(start)
            shutil.copyfileobj(text, file)
    return start, copy


def open_whole(whole: bytes | Path) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(whole) if isinstance(whole, bytes) else whole.open("rb")


def lines_of(whole: bytes | Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_whole(whole), "utf_8_sig")
