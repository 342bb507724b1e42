"""Finding the rows that are sums or means of other rows, in one pass over a table's cells."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from betahat.core.arrays import Floats, Ints, Mask
from betahat.core.errors import listing
from betahat.core.notes import warn
from betahat.data.formats.table import TYPED_NUMBER

_TOTAL_WORDS = (
    *(prefix + "total" + suffix for prefix in ("", "sub") for suffix in ("", "s", "e", "es")),
    *("sum", "sums", "summe", "gesamt", "insgesamt", "gesamtsumme", "gesamtergebnis"),
)
_MEAN_WORDS = ("average", "averages", "avg", "mean", "means", "mittelwert", "durchschnitt")
_LABEL, _MEAN_LABEL = (
    rf"(?i)^\W*(grand |sub-)?({word})\b.{{0,40}}$|^.{{0,40}}\b({word})\W*$"
    for word in map("|".join, (_TOTAL_WORDS, _MEAN_WORDS))
)
# Each word that contains no other, and a pattern from it to the end of any word that contains it.
_LABEL_STEMS = {
    stem.encode(): rf"{stem}({'|'.join(w.partition(stem)[2] for w in _TOTAL_WORDS)})\b".encode()
    for stem in _TOTAL_WORDS
    if not any(word in stem for word in _TOTAL_WORDS if word != stem)
}
# A row is compared in magnitude with this many rows at each end of the table.
WINDOW_ROWS = 50
# Notes may follow a total, so it is any of this many last rows.
_FOOTER_ROWS = 10
_TOLERANCE = 1e-4
# A table whose cells are rounded adds up only roughly.
_ROUNDED_TOLERANCE = 1e-2
# Integers up to this magnitude, such as counts and codes, often equal a sum by chance.
_MAX_CODE = 10
# A label in more cells than this is a level of a factor, which bounds the memory.
_MAX_LABELLED_CELLS = 1 << 21


def may_contain_label(data: bytes) -> bool:
    """A quick test on raw text. One byte is found far faster than several."""
    patterns = [
        pattern
        for stem, pattern in _LABEL_STEMS.items()
        if all(
            lower in data or upper in data for lower, upper in zip(stem, stem.upper(), strict=True)
        )
    ]
    lowercase = data.lower() if patterns else b""
    return any(re.search(pattern, lowercase) for pattern in patterns)


def _match_cells(cells: pl.DataFrame, pattern: str) -> Mask:
    """By text column and row."""
    texts = [column for column in cells if column.dtype == pl.String]
    if not texts:
        return np.zeros((0, cells.height), bool)
    matches = pl.concat(texts).str.contains(pattern).fill_null(False)
    return np.asarray(matches.to_numpy().reshape(len(texts), cells.height))


def get_label_mask(cells: pl.DataFrame) -> Mask:
    return np.asarray(_match_cells(cells, _LABEL).any(axis=0))


def _mark_mean_labels(batches: Iterable[pl.DataFrame]) -> Iterator[tuple[pl.DataFrame, Mask]]:
    """The same rows, and a mask of the footer rows with the only mean label of some column."""
    footer, label_counts = pl.DataFrame(), np.zeros((1, 1), int)
    for batch in batches:
        label_counts = label_counts + _match_cells(batch, _MEAN_LABEL).sum(axis=1, keepdims=True)
        cells = pl.concat([footer, batch]) if footer.height else batch
        footer = cells.tail(_FOOTER_ROWS)
        if body_height := cells.height - footer.height:
            yield cells.head(body_height), np.zeros(body_height, bool)
    yield footer, np.asarray((_match_cells(footer, _MEAN_LABEL) & (label_counts == 1)).any(axis=0))


def _parse_numbers(cells: pl.DataFrame) -> Floats:
    """The values by row, decimal mark and column; NaN where a cell is not a finite number."""
    text = pl.concat([column.cast(pl.String) for column in cells])
    values = np.tile(text.cast(pl.Float64, strict=False).to_numpy(), (2, 1))
    doubtful = text.str.contains(r"^[^A-Za-z]*[^\d.eE-]|\.\d{3}(\.|$)").fill_null(False)
    for reading, grouping in zip(values, ",.", strict=True):
        digits = text.filter(doubtful).str.replace_all(rf"[\s$€£¥%'{TYPED_NUMBER}{grouping}]", "")
        digits = digits.str.replace(",", ".").str.replace(r"^\((.*)\)$", "-${1}")
        reading[doubtful.to_numpy()] = digits.cast(pl.Float64, strict=False).to_numpy()
    values[np.isinf(values)] = np.nan
    return values.reshape(2, cells.width, cells.height).transpose(2, 0, 1)


def _is_close(values: Floats, sums: Floats, tolerance: Floats | float = _TOLERANCE) -> Mask:
    return np.abs(values - sums) <= tolerance * np.abs(values)


def _is_small_code(values: Floats) -> Mask:
    return (np.abs(values) <= _MAX_CODE) & (values == np.round(values))


def _is_majority(matches: Mask, values: Floats) -> Mask:
    """For each row, whether most of its nonzero columns match."""
    match_counts = (matches & (values != 0)).any(axis=1).sum(axis=1)
    return np.asarray(2 * match_counts > values.any(axis=1).sum(axis=1))


def _find_outsized_rows(window: Floats, row_count: int) -> list[int]:
    """The first and last rows that, as sums would, far exceed the others in most columns."""
    sizes, found = np.abs(window[:, 0]), []
    # A sum of centred values grows as the root of their count; a doubling series must not pass.
    ratio = max(2.5, min(row_count, 1000) ** 0.5 / 3)
    for index in {0, *range(len(sizes))[-_FOOTER_ROWS:]} if len(sizes) > 5 else ():
        others = np.delete(sizes, index, axis=0).max(axis=0)
        is_outsized = (sizes[index] > ratio * others) & (others > 0)
        if 2 * is_outsized.sum() > np.count_nonzero(sizes[index]):
            found.append(index)
    return found


def has_summary_candidate(head: pl.DataFrame, tail: pl.DataFrame, row_count: int) -> bool:
    """`head` and `tail` are disjoint rows from the ends of a table of `row_count` rows or more."""
    window = pl.concat([head.head(WINDOW_ROWS), tail.tail(WINDOW_ROWS)])
    mean_labels = _match_cells(window, _MEAN_LABEL)
    if mean_labels[mean_labels.sum(axis=1) == 1, -_FOOTER_ROWS:].any():
        return True
    return bool(_find_outsized_rows(np.nan_to_num(_parse_numbers(window)), row_count))


@dataclass(frozen=True)
class _Sums:
    """Sums are of the unlabelled rows. Their first axis is the sum and the count of nonzeros."""

    row_count: int
    overall: Floats
    labelled_rows: Ints
    labelled_values: Floats
    # The sums above each labelled row.
    above: Floats
    # The values of the first and last rows, with 0 in labelled rows.
    window: Floats
    # The greatest magnitude and the count of numbers, by decimal mark and column.
    maxima: Floats
    number_counts: Floats
    # Which labelled rows are labelled as means.
    has_mean_label: Mask


def _accumulate(batches: Iterable[pl.DataFrame]) -> _Sums:
    row_count, overall = 0, np.zeros((2, 1, 1, 1))
    windows: list[Floats] = []
    labelled: list[tuple[Ints, Floats, Floats]] = []
    maxima, number_counts = np.zeros((2, 1)), np.zeros((2, 1))
    for cells, has_mean_label in _mark_mean_labels(batches):
        values, is_labelled = _parse_numbers(cells), get_label_mask(cells) | has_mean_label
        number_counts = number_counts + np.isfinite(values[~is_labelled]).sum(axis=0)
        values = np.nan_to_num(values)
        indices = np.flatnonzero(is_labelled)
        own_values = values[indices]
        values[indices] = 0
        maxima = np.maximum(maxima, np.abs(values).max(axis=0, initial=0))
        running = overall + np.cumsum([values, values != 0], axis=1)
        if sum(entry[1].size for entry in labelled) > _MAX_LABELLED_CELLS:
            labelled.clear()
        labelled.append((row_count + indices, own_values, running[:, indices]))
        overall = running[:, -1:] if cells.height else overall
        row_count += cells.height
        window = np.concatenate([*windows, values])
        windows = [window[:WINDOW_ROWS].copy(), window[WINDOW_ROWS:][-WINDOW_ROWS:].copy()]
    rows, values_by_batch, above = zip(*labelled, strict=True)
    labelled_rows = np.concatenate(rows)
    return _Sums(
        row_count,
        overall,
        labelled_rows,
        np.concatenate(values_by_batch),
        np.concatenate(above, axis=1),
        np.concatenate(windows),
        maxima,
        number_counts,
        np.isin(labelled_rows, row_count - len(has_mean_label) + np.flatnonzero(has_mean_label)),
    )


def _judge_matches(
    values: Floats, matches: Mask, summand_counts: Floats, maxima: Floats
) -> tuple[Mask, Mask]:
    """The rows that add up in most columns, and those with a sum that chance cannot explain."""
    is_evidence = matches & ~_is_small_code(values)
    is_outsized = is_evidence & (summand_counts >= 10) & (np.abs(values) > 2 * maxima)
    is_majority = _is_majority(matches, values) & is_evidence.any(axis=(1, 2))
    return is_majority, np.asarray(is_outsized.any(axis=(1, 2)))


def _match_grand_totals(sums: _Sums) -> tuple[Mask, Mask]:
    """The labelled rows at an end of the table that certainly, and probably, add up the rest."""
    values, rows = sums.labelled_values, sums.labelled_rows
    own = np.array([values, values != 0]) * ~sums.has_mean_label[:, None, None]
    is_majority, is_outsized = np.zeros((2, len(rows)), bool)
    for total, count in (sums.overall, sums.overall + own.sum(axis=1, keepdims=True) - own):
        matches = _is_close(values, total) & (count >= 2)
        majority, outsized = _judge_matches(values, matches, count, sums.maxima)
        is_majority, is_outsized = is_majority | majority, is_outsized | outsized
    is_at_end = (rows == 0) | (rows >= sums.row_count - _FOOTER_ROWS)
    is_rare = np.count_nonzero(~sums.has_mean_label) <= max(2, sums.row_count // 10)
    # A frequent label is a level, so only a row that is unlike any observation can be a total.
    is_probable = is_outsized if is_rare else is_outsized & is_majority
    return is_at_end & is_majority & is_rare, is_at_end & is_probable


def _match_means(sums: _Sums) -> tuple[Mask, Mask]:
    """The rows labelled as means that are so in most columns: exactly, and after rounding."""
    values, means = sums.labelled_values, sums.overall[0] / sums.number_counts
    is_exact = _is_close(values, means)
    is_rounded = is_exact.copy()
    for digits in range(7):
        # Programs round a tie in either direction.
        is_near = np.abs(values - means) <= 0.5001 * 10.0**-digits
        is_rounded |= is_near & (values == values.round(digits))
    exact, rounded = (
        _judge_matches(
            values, matches & (sums.number_counts >= 2), sums.number_counts, sums.maxima
        )[0]
        for matches in (is_exact, is_rounded)
    )
    return exact & sums.has_mean_label, rounded & sums.has_mean_label


def _match_subtotals(sums: _Sums, candidates: Mask) -> Mask:
    """The `candidates` that add up adjacent rows, in a column where nearly all of them do."""
    values = sums.labelled_values[candidates]
    blocks = np.diff(sums.above, axis=1, prepend=0, append=sums.overall)
    matches, summands = np.zeros(values.shape, bool), np.zeros(values.shape)
    for reference in (blocks[:, :-1], blocks[:, 1:], sums.above):
        total, count = reference[:, candidates]
        close = _is_close(values, total, np.where(count >= 10, _ROUNDED_TOLERANCE, _TOLERANCE))
        matches |= close
        summands = np.maximum(summands, count * (close & (count > 1)))
    # Small codes add up by chance (1 + 2 = 3), and then do so with the same value each time.
    is_summed = (
        (4 * matches.sum(axis=0) > 3 * len(values))
        & (2 * np.count_nonzero(summands, axis=0) > len(values))
        & (summands.sum(axis=0) >= 4)
        & ((values != values[:1]).any(axis=0) | (len(values) == 1))
    )
    if len(values) < 5:
        is_summed &= (matches & ~_is_small_code(values)).any(axis=0)
    if len(values) == 1:
        is_summed &= np.abs(values[0]) > sums.maxima
        is_summed &= np.any(_judge_matches(values, matches, summands, sums.maxima))
    found = np.zeros_like(candidates)
    found[candidates] = (matches & is_summed).any(axis=(1, 2))
    return found


def _find_unlabelled_totals(sums: _Sums) -> list[int]:
    window, (overall, count), found = sums.window, sums.overall[:, 0], []
    for index in _find_outsized_rows(window, sums.row_count):
        values = window[index]
        total = overall - (window[index:].sum(axis=0) if index else values)
        matches = _is_close(values, total) & (values != 0)
        match_count = matches.any(axis=0).sum()
        if 2 * match_count > np.count_nonzero(values[0]) and count[matches].sum() > 20:
            found.append(index and sums.row_count - len(window) + index)
    return found


@dataclass(frozen=True)
class Totals:
    """Row indices, from 0."""

    # Those that are labelled as totals or means, and are so for the whole table.
    certain: tuple[int, ...] = ()
    # Subtotals, rounded totals, and totals under another label or none.
    probable: tuple[int, ...] = ()
    # Those that are labelled and placed as totals, but do not add up.
    unmatched: tuple[int, ...] = ()

    def raise_warnings(self, path: Path) -> None:
        if self.probable:
            warn(
                f"In {path.name!r}, rows that are sums or means of other rows were dropped: "
                f"{listing(self.probable)} (counting from 0). If they are observations, read the "
                "file with keep_totals=True."
            )
        if self.unmatched:
            warn(
                f"In {path.name!r}, rows labelled as totals or means that do not add up were kept: "
                f"{listing(self.unmatched)} (counting from 0). Delete them or, if they are "
                "observations, read the file with keep_totals=True."
            )

    def drop_rows(self, cells: pl.DataFrame, start: int = 0) -> pl.DataFrame:
        """`start` is the index of the first row of `cells`."""
        if not self.certain and not self.probable:
            return cells
        indices = np.arange(start, start + cells.height)
        return cells.filter(~np.isin(indices, self.certain + self.probable))


def find_totals(batches: Iterable[pl.DataFrame]) -> Totals:
    with np.errstate(all="ignore"):
        sums = _accumulate(batches)
        is_certain, is_probable = np.logical_or(_match_grand_totals(sums), _match_means(sums))
        is_probable &= ~is_certain
        is_probable |= _match_subtotals(sums, ~(is_certain | is_probable | sums.has_mean_label))
        unlabelled = _find_unlabelled_totals(sums)
    rows = sums.labelled_rows
    is_unmatched = ~is_certain & ~is_probable & sums.labelled_values.any(axis=(1, 2))
    if not is_probable.any():
        # Otherwise only a lone label below the last number is more likely a total than a name.
        is_unmatched &= (len(rows) == 1) & (sums.above[1] == sums.overall[1]).all(axis=(1, 2))
    return Totals(
        tuple(rows[is_certain].tolist()),
        tuple(sorted([*rows[is_probable].tolist(), *unlabelled])),
        tuple(rows[is_unmatched].tolist()),
    )


def find_loaded_totals(cells: pl.DataFrame) -> Totals:
    """Most tables are cleared without parsing their numbers."""
    if cells.height > 2 and (
        get_label_mask(cells).any()
        or has_summary_candidate(cells, cells[WINDOW_ROWS:], cells.height)
    ):
        return find_totals(cells.iter_slices(max(1, (1 << 19) // cells.width)))
    return Totals()
