"""Splitting delimited text into chunks of whole, validated records.

Polars validates quotes and field counts only in the columns that it is asked for, so they are
validated here, on the bytes. The masks have one bit per byte, as in Langdale and Lemire (2019),
"Parsing gigabytes of JSON per second".
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedIOBase

import numpy as np

from betahat.core.arrays import Array, Ints, Mask
from betahat.data.formats import grid

CHUNK_BYTES = 1 << 22
# Without a limit, an unclosed quote would buffer the rest of the file.
MAX_QUOTED_BYTES = 1 << 25
_MASK_BYTES = 1 << 19
_QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_QUOTED_FIELD = re.compile(rb'"[^"]*+(?:""[^"]*+)*+"')
_UNCLOSED_QUOTE = "has a quote that is not closed at the end of its cell"


class MalformedRecordError(Exception):
    """`line_index` counts from the start of the chunk, whose first line is its placeholder."""

    def __init__(self, line_index: int, cause: str) -> None:
        super().__init__(cause)
        self.line_index = line_index


@dataclass(frozen=True)
class Chunk:
    """Whole records, quoted as RFC 4180 requires, after a placeholder record of empty fields.

    The placeholder keeps Polars from taking the first bytes for a compression format or a BOM.
    """

    data: bytes
    # The bits of the bytes inside quotes; None if there is no quote.
    quoted_bits: Array | None = None
    # Whether the record after the last one has a quote that is not closed.
    precedes_unclosed_quote: bool = False


def _mark_bytes(codes: Array, value: int, compare: np.ufunc = np.equal) -> Array:
    """The bits of the `codes` for which `compare(code, value)` holds, in 64-bit words."""
    packed = np.zeros((len(codes) // 64 + 1) * 8, np.uint8)
    # A mask as long as the chunk would be allocated in fresh pages each time.
    for start in range(0, len(codes), _MASK_BYTES):
        bits = np.packbits(compare(codes[start : start + _MASK_BYTES], value), bitorder="little")
        packed[start // 8 : start // 8 + len(bits)] = bits
    return packed.view("<u8")


def _find_set_bits(bits: Array) -> Ints:
    """The offsets of sparse bits, of which only the nonzero bytes are unpacked."""
    packed = bits.view(np.uint8)
    indices = np.flatnonzero(packed != 0)
    offsets = np.flatnonzero(np.unpackbits(packed[indices], bitorder="little").view(bool))
    return indices[offsets >> 3] << 3 | offsets & 7


def _shift_forward(bits: Array) -> Array:
    """The bits of the bytes that follow the marked ones."""
    shifted = bits << 1
    shifted[1:] |= bits[:-1] >> 63
    return shifted


def _compute_prefix_xor(bits: Array) -> Array:
    parity = bits.copy()
    for distance in (1, 2, 4, 8, 16, 32):
        parity ^= parity << distance
    parity[1:] ^= -np.bitwise_xor.accumulate(parity[:-1] >> 63)
    return parity


def _test_bits(bits: Array, offsets: Ints) -> Mask:
    return (bits[offsets >> 6] >> (offsets & 63).astype(np.uint64) & 1).astype(bool)


def _count_bits_between(bits: Array, ends: Ints) -> Ints:
    """The number of set bits from each offset in `ends` to the next, starting at offset 0."""
    words = ends >> 6
    later = np.bitwise_count(bits[words] >> (ends & 63).astype(np.uint64))
    return np.diff(np.cumsum(np.bitwise_count(bits), dtype=np.int64)[words] - later, prepend=0)


def _find_quoted_bits(data: bytes, separator: int) -> Array | None:
    """The bits of the bytes inside quotes; None unless each quote starts or ends a field."""
    codes = np.frombuffer(data, np.uint8)
    quotes = _mark_bytes(codes, _QUOTE)
    quoted = _compute_prefix_xor(quotes)
    boundaries = quotes | _mark_bytes(codes, separator) | _mark_bytes(codes, _LF)
    if _CR in data:
        boundaries |= _mark_bytes(codes, _CR)
    bad_openings = quotes & quoted & ~_shift_forward(boundaries)
    bad_closings = _shift_forward(quotes & ~quoted) & ~boundaries
    return None if (bad_openings | bad_closings).any() else quoted


def _normalize_newlines(data: bytes) -> bytes:
    """Replace CR with LF, unless each one precedes an LF, as Polars accepts."""
    if _CR not in data:
        return data
    codes = np.frombuffer(data, np.uint8)
    if (_shift_forward(_mark_bytes(codes, _CR)) & ~_mark_bytes(codes, _LF)).any():
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _requote_fields(data: bytes, separator: bytes) -> tuple[bytes, bytes, bool]:
    """Escape quotes inside unquoted fields, as in 5" nail, and strip padding around quoted ones.

    Return the text up to the first unclosed quote, the rest, and whether the rest is malformed
    whatever follows it.
    """
    field_end = re.compile(b"[%b\r\n]" % re.escape(separator))
    pieces: list[bytes] = []
    copied = offset = 0
    while (quote := data.find(b'"', offset)) >= 0:
        start = max(data.rfind(separator, offset, quote), data.rfind(b"\n", offset, quote)) + 1
        is_quoted = not data[start:quote].strip()
        match = _QUOTED_FIELD.match(data, quote) if is_quoted else None
        end_match = field_end.search(data, match.end() if match else quote)
        assert end_match is not None
        offset = end_match.start()
        if not is_quoted:
            field = b'"%b"' % data[start:offset].replace(b'"', b'""')
        elif match is None or data[match.end() : offset].strip():
            return b"".join([*pieces, data[copied:start]]), data[start:], match is not None
        else:
            field = match[0]
        if len(field) != offset - start:
            pieces += [data[copied:start], field]
            copied = offset
    return b"".join([*pieces, data[copied:]]), b"", False


def _split_last_record(data: bytes, separator: bytes) -> tuple[Chunk, bytes]:
    """Return the whole records, and the start of one that ends inside a quoted field."""
    if _QUOTE not in data:
        return Chunk(data), b""
    quoted, unclosed, is_malformed = _find_quoted_bits(data, separator[0]), b"", False
    if quoted is None:
        data, unclosed, is_malformed = _requote_fields(data, separator)
        quoted = _compute_prefix_xor(_mark_bytes(np.frombuffer(data, np.uint8), _QUOTE))
    end = len(data)
    if unclosed or quoted[-1] >> 63:
        newlines = _find_set_bits(_mark_bytes(np.frombuffer(data, np.uint8), _LF))
        end = int(newlines[~_test_bits(quoted, newlines)][-1]) + 1
    return Chunk(data[:end], quoted[: end // 64 + 1], is_malformed), data[end:] + unclosed


def split_chunks(file: BufferedIOBase, separator: str, width: int) -> Iterator[Chunk]:
    """Yield each record from the file's position onwards in exactly one chunk."""
    placeholder, remainder = (separator * (width - 1) + "\n").encode(), b""
    buffer = np.empty(CHUNK_BYTES, np.uint8).data
    while byte_count := file.readinto(buffer):
        block, line = buffer[:byte_count], file.readline()
        terminator = b"" if (line or block)[-1] == _LF else b"\n"
        data = _normalize_newlines(b"".join([placeholder, remainder, block, line, terminator]))
        chunk, remainder = _split_last_record(data, separator.encode())
        yield chunk
        if chunk.precedes_unclosed_quote:
            return
        if len(remainder) > MAX_QUOTED_BYTES:
            break
    yield Chunk(placeholder, None, bool(remainder))


def has_leading_zeros(data: bytes, separator: str) -> bool:
    """Whether a field may start like 007, which an integer parser would read as 7."""
    codes = np.frombuffer(data, np.uint8)
    boundaries = _mark_bytes(
        codes, ord(","), np.less_equal
    )  # These include the quote and all whitespace.
    if separator > ",":
        boundaries |= _mark_bytes(codes, ord(separator))
    after_zeros = _shift_forward(_shift_forward(boundaries) & _mark_bytes(codes, ord("0")))
    return bool((after_zeros & ~boundaries & _mark_bytes(codes, ord("0"), np.greater_equal)).any())


@dataclass(frozen=True)
class Records:
    """A validated chunk."""

    data: bytes
    # For each record after the placeholder, whether it has a field that is not blank.
    is_filled: Mask
    line_count: int


def _find_absorbed_row(
    chunk: Chunk, newlines: Ints, is_end: Mask, field_counts: Ints, separator: str
) -> int | None:
    """The index of a line whose quote absorbs a next line that reads as a row of the same table.

    Two stray quotes, such as ditto marks, are valid syntax for one cell of several lines.
    """
    is_full = field_counts == field_counts[0]
    for index in np.flatnonzero(is_end[:-2] & ~is_end[1:-1] & is_full[1:-1] & is_full[2:]):
        text = chunk.data[newlines[index] + 1 : newlines[index + 2]].decode(errors="replace")
        first, second = (line.split(separator) for line in text.split("\n"))
        if any(all(map(grid.is_number, pair)) for pair in zip(first, second, strict=True)):
            return int(index) + 1
    return None


def validate_records(chunk: Chunk, separator: str, width: int) -> Records:
    """Raise `MalformedRecordError` for the chunk's first malformed record, if it has one."""
    data, codes = chunk.data, np.frombuffer(chunk.data, np.uint8)
    ends = newlines = _find_set_bits(_mark_bytes(codes, _LF))
    separators = _mark_bytes(codes, ord(separator))
    errors = [(len(newlines), _UNCLOSED_QUOTE)] if chunk.precedes_unclosed_quote else []
    if chunk.quoted_bits is not None:
        is_end = ~_test_bits(chunk.quoted_bits, newlines)
        if not is_end.all():
            ends, counts = newlines[is_end], _count_bits_between(separators, newlines)
            if index := _find_absorbed_row(chunk, newlines, is_end, counts, separator):
                errors.append((index, f"{_UNCLOSED_QUOTE}, and would absorb the rows below it"))
            data = data.replace(b"\r\n", b"\n")
        separators &= ~chunk.quoted_bits
    field_counts = _count_bits_between(separators, ends) + 1
    first_codes = codes[ends[:-1] + 1]
    is_filled = (first_codes > _SPACE) & (first_codes != ord(separator)) & (first_codes != _QUOTE)
    long_records = np.flatnonzero(field_counts > width)
    if len(long_records) or not is_filled.all():
        content = _mark_bytes(codes, _SPACE, np.greater) & ~separators & ~_mark_bytes(codes, _QUOTE)
        is_filled = _count_bits_between(content, ends)[1:] > 0
        if len(long_records):
            # Fields beyond the header may be blank.
            offsets = _find_set_bits(separators)
            first_extra = offsets[np.cumsum(field_counts - 1)[long_records - 1] + width - 1]
            bounds = np.column_stack([first_extra, ends[long_records]]).ravel()
            for record in long_records[_count_bits_between(content, bounds)[1::2] > 0][:1]:
                cause = (
                    f"has {field_counts[record]} cells and the header has {width}; name every "
                    f"column, and put quotes around any value with {separator!r}"
                )
                errors.append((int(np.searchsorted(newlines, ends[record - 1])) + 1, cause))
    if errors:
        raise MalformedRecordError(*min(errors))
    return Records(data, is_filled, len(newlines) - 1)
