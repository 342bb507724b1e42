import gc
import gzip
import io
import json
import random
import sys
import tempfile
from compression import zstd
from datetime import date, datetime

import polars as pl
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

import betahat as bh
from betahat.data import progress
from betahat.data.description import describe_columns
from betahat.data.formats import delimited, records, table
from tests.support import REFERENCE, close, reference, same_fit, sample

CLEAN = pl.DataFrame(
    {
        "n": range(1, 61),
        "x": [i * 100 + 0.25 for i in range(60)],
        "city": ["Zürich", "Bern", "Genève"] * 20,
    }
)
TEXT = CLEAN.write_csv()
HEADER, *ROWS = TEXT.splitlines(keepends=True)
CONTINENTAL = TEXT.replace(",", ";").replace(".", ",")


def with_line(line):
    """The text with another line as its 52nd."""
    return "".join([HEADER, *ROWS[:50], line, *ROWS[50:]])


@pytest.fixture
def streamed(monkeypatch):
    """Send any file the way of a large one, typed by its first ten rows."""
    monkeypatch.setattr(table, "SMALL_BYTES", 120)
    monkeypatch.setattr(delimited, "_HEAD_ROWS", 10)
    monkeypatch.setattr(records, "CHUNK_BYTES", 200)


@pytest.fixture(params=["whole", "streamed"])
def either_route(request):
    if request.param == "streamed":
        request.getfixturevalue("streamed")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content.encode() if isinstance(content, str) else content
        compress = {".gz": gzip.compress, ".zst": zstd.compress}.get(path.suffix, bytes)
        path.write_bytes(compress(content))
        return path

    return save


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        with xlsxwriter.Workbook(
            tmp_path / "book.xlsx", {"default_date_format": "d mmm y"}
        ) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for number, row in enumerate(rows):
                    sheet.write_row(number, 0, row)
        return tmp_path / "book.xlsx"

    return save


SAVED_FORMS = {
    "semicolons and decimal commas": CONTINENTAL,
    "a title above semicolons": "Sales, 2024\n\n" + CONTINENTAL,
    "tabs": TEXT.replace(",", "\t"),
    "bars": TEXT.replace(",", "|"),
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "Windows-1252": TEXT.encode("cp1252"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "title": 'The 5" report\nmade, today\n\n' + TEXT,
    "comment": "# one, two, three\n" + TEXT,
    "empty rows": "\n" + with_line("\n,,\n") + "\n\n",
    "a line of spaces": with_line("   \n"),
    "padding": TEXT.replace(",", " , "),
    "trailing separators": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "totals": TEXT + '1830,"177,015.00",Total\n',
    "a separate accent": TEXT.replace("ü", "u\u0308", 5),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_form_reads_as_the_clean_file(form, saved, either_route):
    path = saved(SAVED_FORMS[form])
    assert_frame_equal(bh.read(path), CLEAN)
    assert_frame_equal(bh.scan(path).narrowed(["x"], {}).collect(), CLEAN[["x"]])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv.gz", TEXT),
        ("a.csv.zst", TEXT),
        ("a.jsonl.zst", CLEAN.write_ndjson()),
        ("a [1]*'; é.csv", TEXT),
        ("a [1].jsonl", CLEAN.write_ndjson()),
        ("a.jsonl.gz", CLEAN.write_ndjson()),
        ("a.json", json.dumps(CLEAN.to_dicts(), indent=1)),
    ],
    ids=lambda value: value[:10],
)
def test_formats_and_odd_paths(name, content, saved, either_route):
    source = bh.scan(saved(content, name))
    assert_frame_equal(source.collect(), CLEAN, check_dtypes=False)
    assert_frame_equal(source.collect(), CLEAN, check_dtypes=False)


@pytest.mark.parametrize("write", ["write_csv", "write_ndjson", "write_parquet", "write_excel"])
def test_standard_input(write, monkeypatch):
    getattr(CLEAN, write)(content := io.BytesIO())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.getvalue())))
    assert_frame_equal(bh.read("-"), CLEAN)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "NA", "#N/A", "?", "NULL", "2"], {}, [1, None, None, None, None, 2]),
        (["NA", "US", "DE"], {}, ["NA", "US", "DE"]),
        (["007", "12"], {}, ["007", "12"]),
        (["1", "2"], {"text": "v"}, ["1", "2"]),
        (["1.5", "-999.0", "gone"], {"missing": ["-999", "gone"]}, [1.5, None, None]),
        (["$1,200.50", "($3.25)", "$4.50-"], {}, [1200.5, -3.25, -4.5]),
        (["12.3%", "5%"], {}, [0.123, 0.05]),
        (["1,234", "5"], {"decimal": "."}, [1234, 5]),
        (["1,234", "5"], {"decimal": ","}, [1.234, 5]),
        (["TRUE", "false"], {}, [True, False]),
        (["03/04/2024", "13/04/2024"], {}, [date(2024, 4, 3), date(2024, 4, 13)]),
        (["03/04/2024"], {"dates": "mdy"}, [date(2024, 3, 4)]),
        (["20240304"], {"dates": "%Y%m%d"}, [date(2024, 3, 4)]),
        (["4 Mar 2024"], {}, [date(2024, 3, 4)]),
        (["2024-03-04T10:30:00+02:00"], {}, [datetime(2024, 3, 4, 8, 30)]),
    ],
)
def test_spellings(cells, options, expected, saved):
    path = saved("v,k\n" + "".join(f'"{cell}",1\n' for cell in cells))
    assert bh.read(path, **options)["v"].to_list() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("d,k\n" + "03/04/2024,1\n" * 30, "column 'd'.*dates='dmy'"),
        (with_line('"1,234",1,Bern\n').replace(".25", ""), "column 'n'.*decimal="),
        (with_line("1,oops,Bern\n"), "'x' holds numbers, but row 50 .*line 52.*'oops'"),
        (with_line("1,unknown,Bern\n" * 20), "'x' holds numbers.*'unknown'.*missing="),
        (with_line("1,2,5,Bern\n"), "line 52 has 4 cells and the header has 3"),
        (with_line('1,2,"Bern\n'), "line 52 has a quote"),
        (TEXT.replace("x", "n", 1), "2 columns are called 'n'"),
        ("", "it is empty"),
    ],
    ids=lambda value: value[:12],
)
def test_a_doubt_or_mistake_is_named(content, message, saved, either_route):
    with pytest.raises(bh.BetahatError, match=message):
        bh.read(saved(content))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("1,2,5,Bern\n", "line 52 has 4 cells"),
        ("1,2,Bern,,5\n1\n", "line 52 has 5 cells"),
        ('1,2,"a\nb"\n1,2,"c,d",e\n', "line 54 has 4 cells"),
        ('1,2,"big nail\n' + "3,4,Bern\n" * 40 + '5,6,"big bolt\n', "line 52 has a quote"),
        ('1,2,"\n3,4,Bern\n5,6,"\n', "line 52 has a quote.*absorb"),
        ('1,2,"Bern" Ost\n', "line 52 has a quote"),
    ],
    ids=lambda value: value[:14],
)
def test_malformed_row_in_unused_column_raises(lines, message, saved, either_route):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("x ~ n", saved(with_line(lines)))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_late_missing_marker_keeps_each_row_once(thread_count, saved):
    row_count, missing_index = 640_000, 410_000
    lines = (f"{'NA' if i == missing_index else i / 4},{i}\n" for i in range(row_count))
    path = saved("y,index\n" + "".join(lines))
    assert path.stat().st_size > table.SMALL_BYTES
    with bh.threads(thread_count):
        assert bh.read(path)["index"].to_list() == list(range(row_count))
        mean = bh.ols("y ~ 1", path).coef["Intercept"]
    close(mean, (sum(range(row_count)) - missing_index) / 4 / (row_count - 1), 1e-13)


@pytest.mark.parametrize(
    ("line", "row"),
    [
        ("7,2\n", (7, 2, None)),
        ('7,2,5" nail\n', (7, 2, '5" nail')),
        ('7,2, "a, b" \n', (7, 2, "a, b")),
        ('7,2,"a\r\n""b"""\r\n', (7, 2, 'a\n"b"')),
        ("7,2,Bern,, \n", (7, 2, "Bern")),
        (",,Bern\n", (None, None, "Bern")),
    ],
)
def test_an_untidy_row_is_kept(line, row, saved, either_route):
    path = saved(with_line(line))
    assert bh.read(path).row(50) == row
    assert bh.scan(path).narrowed(["x"], {}).collect().height == 61


def test_a_separator_can_be_named(saved):
    assert_frame_equal(bh.read(saved(TEXT.replace(",", " ")), separator=" "), CLEAN)


def test_one_column_of_decimal_commas(saved):
    assert bh.read(saved("a\n1,5\n2\n3,25\n"))["a"].to_list() == [1.5, 2, 3.25]


def test_names_are_not_patterns(saved):
    assert bh.read(saved("*,^a$\n1,b\n3,c\n")).to_dict(as_series=False) == {
        "*": [1, 3],
        "^a$": ["b", "c"],
    }


@pytest.mark.parametrize(("separator", "decimal"), [(",", "2.5"), (";", "2,5")])
def test_a_late_decimal_is_not_rounded(separator, decimal, saved, streamed, monkeypatch):
    monkeypatch.setattr(records, "CHUNK_BYTES", 1 << 18)
    path = saved(("a,b\n" + "1,2\n" * 300_000).replace(",", separator) + f"{decimal}{separator}2\n")
    assert bh.read(path)["a"].sum() == 300_002.5


def test_a_level_first_met_in_the_last_file(tmp_path, either_route):
    data = sample().sort("g")
    for number, part in enumerate(data.iter_slices(25)):
        part.write_csv(tmp_path / f"part{number}.csv")
    assert_frame_equal(bh.read(tmp_path / "*.csv"), data)
    same_fit(bh.ols("y ~ x * g", tmp_path / "*.csv"), bh.ols("y ~ x * g", data))


def test_folders_are_columns(tmp_path):
    data = sample().sort("firm")
    data.write_parquet(tmp_path, partition_by="firm")
    same_fit(bh.ols("y ~ x + firm", tmp_path), bh.ols("y ~ x + firm", data))


def test_files_that_disagree_are_named(saved, tmp_path):
    saved("x,y\n1,2\n", "a.csv")
    saved("x,z\n1,2\n", "b.csv")
    with pytest.raises(bh.BetahatError, match=r"a\.csv' lacks 'z', which .*b\.csv"):
        bh.read(tmp_path)
    pl.DataFrame({"x": [1]}).write_parquet(tmp_path / "a.parquet")
    pl.DataFrame({"x": ["one"]}).write_parquet(tmp_path / "b.parquet")
    with pytest.raises(bh.BetahatError, match=r"numbers in .*a\.parquet' and text in .*b\.parq"):
        bh.read(tmp_path / "*.parquet")


def test_sheets(workbook):
    rows = [["Sales"], [], CLEAN.columns, *CLEAN.rows(), [1830, None, "Total"]]
    path = workbook(notes=[["Read me"], ["first"]], data=rows, more=[["d"], [date(2024, 3, 4)]])
    assert_frame_equal(bh.read(path), CLEAN)
    assert_frame_equal(bh.read(path, sheet=2), CLEAN)
    assert bh.read(path, sheet="more")["d"].to_list() == [date(2024, 3, 4)]
    with pytest.raises(bh.BetahatError, match=r"no sheet 'dat'.*'data'"):
        bh.read(path, sheet="dat")


def test_options_hold_for_typed_cells(workbook):
    path = workbook(data=[["a", "b", "c"], [1, -999, 1 / 3], [2, 5, "n/a"]])
    assert bh.read(path, text="a", missing="-999").rows() == [("1", None, 1 / 3), ("2", 5, None)]


def test_json_as_python_writes_it(saved):
    path = saved('{"x": 1.5}\n{"x": NaN}\n', "a.jsonl")
    assert bh.read(path)["x"].to_list() == [1.5, None]
    with pytest.raises(bh.BetahatError, match="line 2 is not valid JSON"):
        bh.read(saved('{"x": 1}\n{"x": \n', "a.jsonl"))


def test_a_second_pass_parses_no_text_and_leaves_no_files(saved, streamed, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    source = bh.scan(path := saved(TEXT)).select(["x"])
    source.expect_passes()
    for _ in range(2):
        assert sum(source.stream(lambda batch: batch.columns["x"].sum(), 16)) == 177_015
        path.unlink(missing_ok=True)
    assert list(scratch.iterdir())
    del source
    gc.collect()
    assert not list(scratch.iterdir())


def test_describe_goes_on_past_a_bad_column(saved):
    found, rows, problems = describe_columns(bh.scan(saved(with_line(",oops,Bern\n"))))
    assert rows == 61
    assert found.row(0) == ("n", "number", 1, "1 to 60")
    assert found["type"].to_list() == ["number", "unreadable", "text"]
    assert found["values"][2] == "3 levels: Bern, Genève, Zürich"
    assert "'oops'" in problems[0]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_drawn_only_on_a_terminal(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_PATIENCE", -1)
    with progress.Progress(5000) as bar:
        bar.advance(1200)
    assert ("1,200 rows" in screen.getvalue()) == terminal


ARFF = """% A comment
@relation r
@attribute 'the size' numeric
@attribute g {low, "very high", 'it\\'s'}
@attribute d date "yyyy-MM-dd HH:mm"
@attribute s string
@data
1.5, 'it\\'s', "2024-03-04 10:30", 'a, b', {2}
?, "very high", ?, '?' % Another
{2 '2024-03-05 00:00', 3 c}
"""


def test_arff(saved):
    frame = bh.read(saved(ARFF, "a.arff"))
    assert frame.columns == ["the size", "g", "d", "s", "row_weight"]
    assert frame["g"].dtype == pl.Enum(["low", "very high", "it's"])
    assert frame.rows() == [
        (1.5, "it's", datetime(2024, 3, 4, 10, 30), "a, b", 2),
        (None, "very high", None, "?", 1),
        (0, "low", datetime(2024, 3, 5), "c", 1),
    ]


def damaged_arff(seed):
    chance = random.Random(seed)
    text = ARFF
    for _ in range(chance.randint(1, 4)):
        place = chance.randrange(len(text))
        inserted = chance.choice([*"{}'\"\\%,?@ \n09yé\0", "", "{}", "''", "@data\n", "date"])
        text = text[:place] + inserted + text[place + chance.choice([0, 1, 8]) :]
    return text


def test_damaged_arff_gives_a_frame_or_a_message(saved):
    outcomes = set()
    for seed in range(300):
        try:
            outcomes.add(type(bh.read(saved(damaged_arff(seed), "a.arff"))))
        except bh.BetahatError:
            outcomes.add(bh.BetahatError)
    assert outcomes == {pl.DataFrame, bh.BetahatError}


@pytest.mark.parametrize("case", reference("arff/expected.json", "files", "file"))
def test_arff_as_weka_reads_it(case):
    frame = bh.read(REFERENCE / case["file"])
    if case["weights"]:
        assert frame.drop_in_place("row_weight").to_list() == case["weights"]
    assert frame.shape == (case["n_rows"], case["n_columns"])
    for found, expected in zip(frame, case["columns"], strict=True):
        assert (found.name, found.null_count()) == (expected["name"], expected["missing"])
        if expected["type"] == "numeric":
            close(found.sum(), expected["sum"])
        elif expected["type"] == "nominal":
            assert found.dtype == pl.Enum(expected["levels"])
            assert [(found == level).sum() for level in expected["levels"]] == expected["counts"]
        elif expected["type"] == "string":
            assert found.str.len_chars().sum() == expected["total_chars"]
    for place, key in ((0, "first_row"), (-1, "last_row")):
        row = [str(cell) if isinstance(cell, date) else cell for cell in frame.row(place)]
        assert row == case[key]
