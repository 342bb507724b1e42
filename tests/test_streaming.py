"""A text file gives the same result at any size and on any number of threads."""

import json
import random
from contextlib import contextmanager
from datetime import date

import polars as pl
import pytest

import betahat as bh
from betahat.data.description import describe_columns
from betahat.data.formats import delimited, records, table
from tests.support import same_fit

ROW_COUNT = 90
CELL_GENERATORS = {
    "integer": lambda rng: str(rng.randrange(40)),
    "decimal": lambda rng: f"{rng.uniform(-50, 50):.2f}",
    "code": lambda rng: f"{rng.randrange(300):04}",
    "word": lambda rng: rng.choice(["north", "south", "Zürich"]),
    "band": lambda rng: rng.choice(["1", "2", "3+", "18-24"]),
    "quoted": lambda rng: rng.choice(['"a, b"', '"two\nlines"', '"say ""hi"""', '""']),
    "date": lambda rng: f"{rng.randint(1, 28):02}/{rng.randint(1, 12):02}/2024",
    "new_year": lambda rng: "01/01/2024",
    "truth": lambda rng: rng.choice(["true", "FALSE"]),
    "empty": lambda rng: "",
}
AWKWARD_CELLS = [
    *["", " ", "NA", "NaN", "#N/A", "?", "007", " 08", "2.5", "2.0", "1e3", "inf", "-0", " 12 "],
    *['"2,5"', '"1,234"', "1.234", "(4)", "$5", "5%", "1 000", "oops", "x^2", "\ufeffa", "true"],
    *["9007199254740993", "98765432109876543210", "01/13/2024", "02/03/2024", "26/01/21"],
    *["13/02/2024 10:30", '5" nail', ' "padded" ', '"cr\r\nlf"', '"7"', "Total"],
]
BLANK_LINES = ["", "  ", "{0}{0}", '""{0}""']
MALFORMED_SUFFIXES = ["{0}9", "{0}{0}9", '{0}"open', '{0}"a"b']


@contextmanager
def stream_small_files(chunk_bytes, thread_count):
    with pytest.MonkeyPatch.context() as patch, bh.threads(thread_count):
        patch.setattr(table, "SMALL_BYTES", 300)
        patch.setattr(delimited, "_HEAD_ROWS", 30)
        patch.setattr(records, "CHUNK_BYTES", chunk_bytes)
        patch.setattr("betahat.data.column_types._BATCH_ROWS", 50)
        patch.setattr("betahat.data.parts.SAMPLE_ROWS", 30)
        patch.setattr("betahat.data.streams._COLLECTED_ROWS", 35)
        yield


def generate_text(rng):
    """Return the separator, and a table whose first column numbers its rows."""
    separator = rng.choice(",,;\t")
    generators = rng.sample(list(CELL_GENERATORS.values()), 2)
    rows = [[f"{i}", *(generate(rng) for generate in generators)] for i in range(ROW_COUNT)]
    for _ in range(rng.randint(1, 3)):
        column_index, cell = rng.randint(1, 2), rng.choice(AWKWARD_CELLS)
        # Other columns' first rows decide a doubtful decimal mark, so they are left alone.
        for row in rng.sample(rows[30:], rng.choice([1, 1, 25])):
            row[column_index] = cell
    if rng.random() < 0.3:
        rng.choice(rows[1:]).pop()
    lines = [separator.join(row) for row in rows]
    if rng.random() < 0.2:
        lines[rng.randrange(1, ROW_COUNT)] += rng.choice(MALFORMED_SUFFIXES).format(separator)
    if rng.random() < 0.3:
        lines.insert(rng.randrange(ROW_COUNT), rng.choice(BLANK_LINES).format(separator))
    newline = rng.choice(["\n", "\r\n"])
    return separator, newline.join([separator.join("iab"), *lines]) + rng.choice([newline, ""])


def read_outcome(path, names, kind, **options):
    """The frame's schema and rows, or the error's message."""
    try:
        frame = bh.scan(path, **options).narrowed(names, dict.fromkeys(names, kind)).collect()
    except bh.BetahatError as error:
        return str(error)
    return frame.schema, frame.fill_nan(None).rows()


def assert_same_outcome_streamed(path, rng, **options):
    names, kind = ["i", rng.choice("ab")], rng.choice(["whole", "whole", "label", "kept"])
    expected = read_outcome(path, names, kind, **options)
    with stream_small_files(rng.randint(100, 600), rng.choice([1, 3])):
        assert read_outcome(path, names, kind, **options) == expected
    if not isinstance(expected, str):
        assert [row[0] for row in expected[1]] == list(range(ROW_COUNT))


@pytest.mark.parametrize("seed", range(60))
def test_streamed_text_equals_whole_text(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "data.csv"
    separator, text = generate_text(rng)
    path.write_bytes(text.encode())
    assert_same_outcome_streamed(path, rng, separator=separator)


@pytest.mark.parametrize("seed", range(15))
def test_streamed_json_equals_whole_json(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "data.jsonl"
    rows = [{"i": i, "a": rng.randrange(40), "b": rng.randrange(80) / 8} for i in range(ROW_COUNT)]
    for row in rng.sample(rows[30:], 3):
        row[rng.choice("ab")] = rng.choice([None, 2.5, "NA", "2,5", "007", "7", "oops"])
    for index, row in enumerate(rows):
        row["unused"] = {"key": 1} if index < 60 else {"other": "a"}
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert_same_outcome_streamed(path, rng)


def write_column(path, cells):
    rows = (f"{cell},{index % 7},{index * 37 % 11}\n" for index, cell in enumerate(cells))
    path.write_text("g,x,y\n" + "".join(rows))
    return path


@pytest.mark.parametrize(
    ("first_cells", "last_cells", "expected"),
    [
        (["7", "12"], ["007"], ["7", "12", "007"]),
        (["7", "NaN"], ["007"], ["7", "NaN", "007"]),
        (["7", "12"], list("abcd") * 5, ["7", "12", *"abcd"]),
        (["007", "12"], ["2.5"], [7, 12, 2.5]),
        (["true", "false"], ["maybe"], ["true", "false", "maybe"]),
        (
            ["01/01/2024"],
            ["02/03/2024", "02/13/2024"],
            [date(2024, *d) for d in ((1, 1), (2, 3), (2, 13))],
        ),
    ],
)
def test_late_cell_sets_column_type(first_cells, last_cells, expected, tmp_path):
    path = write_column(tmp_path / "data.csv", first_cells * 60 + last_cells)
    with stream_small_files(200, 3):
        assert bh.read(path)["g"].unique(maintain_order=True).to_list() == expected
        assert not describe_columns(bh.scan(path))[2]


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x + C(g)"])
def test_fit_restarts_after_late_leading_zeros(formula, tmp_path):
    path = write_column(tmp_path / "data.csv", ["7", "12"] * 60 + ["007"] * 5)
    expected = bh.ols(formula, path)
    assert len(expected.coef) == 4
    with stream_small_files(200, 3):
        source = bh.scan(path)
        same_fit(bh.ols(formula, source), expected)


def test_gather_restarts_after_late_leading_zeros(tmp_path):
    path = write_column(tmp_path / "data.csv", ["7", "12"] * 60 + ["007"])
    with stream_small_files(200, 3):
        batch = bh.scan(path).select(["g"], {"g": "label"}).gather(lambda each: each, "A test")
    assert batch.columns["g"].levels.tolist() == ["7", "12", "007"]


def test_kept_column_has_one_type_in_every_batch(tmp_path):
    path = write_column(tmp_path / "data.csv", ["7", "12"] * 60 + ["007"])
    fit = bh.ols("y ~ x", path)
    with stream_small_files(200, 3):
        scored = pl.concat(fit.augment_batches(path, keep="g"))
    assert scored["g"].to_list() == ["7", "12"] * 60 + ["007"]
