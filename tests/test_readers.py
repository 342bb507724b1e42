"""Inputs that are easily misread: each gives the clean table's result, or a clear error."""

import json
import os
from compression import zstd
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

import betahat as bh
from betahat.data.inputs import as_source
from tests.support import close, same_fit, sample
from tests.test_streaming import stream_small_files

SALES = pl.DataFrame(
    {
        "region": ["east"] * 30 + ["west"] * 30 + ["north"] * 30,
        "units": [3 + index * 7 % 19 for index in range(90)],
        "cost": [1.25 + index * 11 % 23 for index in range(90)],
    }
)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["whole", "streamed"])
def either_route(request):
    if request.param == "whole":
        yield
    else:
        with stream_small_files(200, 2):
            yield


def write_text(text, name="data.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def write_sheets(hidden=(), **sheets):
    with xlsxwriter.Workbook("book.xlsx") as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
            sheet.hide() if name in hidden else sheet.activate()
    return "book.xlsx"


def format_sum(label, frame=SALES):
    return f"{label},{frame['units'].sum()},{frame['cost'].sum()}\n"


def format_rows(frame=SALES):
    return frame.write_csv(include_header=False)


HEADER = "region,units,cost\n"
CERTAIN_TOTALS = {
    "above notes": format_rows() + format_sum("TOTAL 2024") + "\nSource: survey\nProvisional\n",
    "mean": format_rows() + f"Average,{SALES['units'].mean()},{SALES['cost'].mean()}\n",
    "first": format_sum("Grand total:") + format_rows(),
}
PROBABLE_TOTALS = {
    "another label": format_rows() + format_sum("All regions"),
    "rounded mean": format_rows()
    + f"Mean,{SALES['units'].mean():.1f},{SALES['cost'].mean():.1f}\n",
    "one column": format_rows() + f"Total,{SALES['units'].sum()},7.5\n",
    "no label": format_rows() + format_sum(""),
    "interior": format_rows(SALES[:60]) + format_sum("Total", SALES[:60]) + format_rows(SALES[60:]),
    "rounded": format_rows() + f"Total,{SALES['units'].sum() + 2},\n",
    "subtotals": "".join(
        format_rows(part) + format_sum(f"{part['region'][0]} Total", part)
        for part in SALES.iter_slices(30)
    )
    + format_sum("Grand Total"),
}


@pytest.mark.parametrize("case", CERTAIN_TOTALS)
def test_labelled_total_is_dropped(case, either_route):
    path = write_text(HEADER + CERTAIN_TOTALS[case])
    assert_frame_equal(bh.read(path).drop_nulls(), SALES)
    assert bh.read(path, keep_totals=True).drop_nulls().height == SALES.height + 1


@pytest.mark.parametrize("case", PROBABLE_TOTALS)
def test_other_sums_are_dropped_with_warning(case, either_route):
    with pytest.warns(bh.BetahatWarning, match="were dropped.*keep_totals=True"):
        fit = bh.ols("cost ~ units", write_text(HEADER + PROBABLE_TOTALS[case]))
    same_fit(fit, bh.ols("cost ~ units", SALES))
    assert fit.stats["dropped"] == 0


def test_total_that_does_not_add_up_is_kept_with_warning():
    with pytest.warns(bh.BetahatWarning, match="do not add up were kept: 90"):
        assert bh.read(write_text(HEADER + format_rows() + "Total,12,12.5\n")).height == 91


@pytest.mark.parametrize(
    "rows",
    [
        [(["Agip", "BP", "Total"][i % 3], i % 3 + 1, i * 5 % 13) for i in range(90)],
        [("Total" if i == 2 else f"firm {i}", i + 1, i * 5 % 13 + 7) for i in range(90)],
        [("a", 2**i, 2**i) for i in range(20)],
    ],
    ids=["codes", "rank", "doubling"],
)
def test_accidental_sums_are_kept(rows, either_route):
    path = write_text(HEADER + "".join(",".join(map(str, row)) + "\n" for row in rows))
    assert bh.read(path).rows() == rows


@pytest.mark.parametrize("error_count", [2, 6])
def test_chance_sum_of_small_counts_is_kept(error_count, either_route):
    rows = "".join(f"{i / 7},{i % 9 / 4},{int(i < error_count)},ok\n" for i in range(200))
    path = write_text(f"x,y,errors,comment\n{rows}0.5,0.7,{error_count},paid as a lump sum\n")
    with pytest.warns(bh.BetahatWarning, match="were kept: 200"):
        assert bh.read(path).height == 201


@pytest.mark.parametrize("level", ["Total Care", "average"])
def test_frequent_label_is_a_level(level, either_route):
    rows = [([level, "basic", "plus"][i % 3], (-1) ** i) for i in range(200)]
    rows += [("basic", 1), (level, 1)]
    path = write_text("plan,sign\n" + "".join(f"{plan},{sign}\n" for plan, sign in rows))
    assert bh.read(path).rows() == rows


def test_total_and_mean_are_both_dropped(either_route):
    means = f"Mean,{SALES['units'].mean()},{SALES['cost'].mean()}\n"
    path = write_text(HEADER + format_rows() + format_sum("Total") + means)
    assert_frame_equal(bh.read(path), SALES)


@pytest.mark.parametrize("label", ["sum", "GESAMT", "tOtAlEs", "Gesamtergebnis"])
def test_late_label_is_found_in_any_case(label):
    body = pl.concat([SALES] * 200)
    path = write_text(HEADER + format_rows(body) + format_sum(label, body) + format_rows())
    with stream_small_files(20_000, 2), pytest.warns(bh.BetahatWarning, match="dropped: 18,?000"):
        assert bh.read(path).height == body.height + SALES.height


def test_typed_numbers_ignore_decimal_comma():
    cells = [2.375, "1,5", "1.250", 4, 1e-12]
    expected = [2.375, 1.5, 1250, 4, 1e-12]
    cells, expected = [*cells, "2,25"], [*expected, 2.25]
    book = write_sheets(data=[["x", "k"], *([cell, "a"] for cell in cells)])
    records = write_text("".join(json.dumps({"x": cell}) + "\n" for cell in cells), "data.jsonl")
    for path in (book, records):
        assert bh.read(path)["x"].to_list() == expected
        assert bh.read(path, text="x")["x"].to_list()[:4] == ["2.375", "1,5", "1.250", "4"]


def test_distinct_text_cells_stay_distinct(either_route):
    codes = ["1.1", "1.2"] * 60 + ["1.10"]
    amounts = [f"{index}.5" for index in range(121)]
    frame = pl.DataFrame(
        {"code": codes, "amount": amounts, "id": [str(2**60 + i) for i in range(121)]}
    )
    expected = frame.cast({"amount": pl.Float64, "id": pl.Int64})
    frame.write_ndjson("data.jsonl")
    for path in ("data.jsonl", write_sheets(data=[frame.columns, *frame.rows()])):
        assert_frame_equal(bh.read(path), expected)
        same_fit(bh.ols("amount ~ code", path), bh.ols("amount ~ code", expected))


@pytest.mark.parametrize("form", ["%y/%m/%d", "%y.%m.%d", "%y/%m/%d %H:%M"])
def test_possible_year_first_date_raises(form, either_route):
    days = [datetime(2024, month, day) for month in (1, 2) for day in range(1, 29)]
    path = write_text("day,k\n" + "".join(f"{day:{form}},a\n" for day in days))
    with pytest.raises(bh.BetahatError, match=f"year first or last.*dates='{form}'"):
        bh.read(path)
    assert bh.read(path, dates=form)["day"].cast(pl.Datetime).to_list() == days
    assert bh.read(path, dates="dmy")["day"][0] == date(2001, 1, 24)


def test_year_first_reading_in_the_future_is_ruled_out(monkeypatch):
    today = SimpleNamespace(today=lambda: date(2026, 6, 1))
    monkeypatch.setattr("betahat.data.inference.date", today)
    frame = bh.read(write_text("day,k\n31/01/24,a\n15/02/24,b\n"))
    assert frame["day"].to_list() == [date(2024, 1, 31), date(2024, 2, 15)]


def test_hidden_sheet_is_read_only_by_name():
    path = write_sheets(["old"], old=[["a", "b"], [1, 2]], new=[["a"], [3]])
    assert bh.read(path).rows() == [(3,)]
    assert bh.read(path, sheet="old").rows() == [(1, 2)]


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.txt", "\t"), ("a.csv", ";")])
def test_commas_in_every_row_do_not_split(name, separator):
    text = f"last, first, title{separator}age\n" + f"Doe, J, Dr{separator}41\n" * 20
    assert bh.read(write_text(text, name)).row(0) == ("Doe, J, Dr", 41)


def test_valid_utf8_is_not_decoded_otherwise():
    assert bh.read(write_text("k,mark\n1,\N{BALLOT X}\n"))["mark"][0] == "\N{BALLOT X}"


@pytest.mark.parametrize("columns", [["units", "cost"], SALES.columns, ["cost"]])
def test_missing_header_raises(columns):
    for path in (write_text(format_rows(SALES[columns])), write_sheets(a=SALES[columns].rows())):
        with pytest.raises(bh.BetahatError, match="no header row"):
            bh.read(path)


@pytest.mark.parametrize("header", ["region,5,10", "east,2023,2024", ",0,1"])
def test_numeric_names_are_a_header(header):
    assert bh.read(write_text(f"{header}\n{format_rows()}")).height == SALES.height


@pytest.mark.parametrize(
    "cells",
    [
        ["13/05/1999"] * 9 + ["14/05/99"],
        ["13.05.1999", "14.05.99"] * 9 + ["1.1.2000"],
        ["13/05/99", "14/05/65"],
    ],
)
def test_uncertain_century_raises(cells):
    with pytest.raises(bh.BetahatError, match=r"'14.05.\d\d' is not a date with a certain century"):
        bh.read(write_text("day,k\n" + "".join(f"{cell},a\n" for cell in cells)))


def test_certain_years_are_read():
    frame = bh.read(write_text("short,long\n13/05/99,0001-01-01\n14/05/21,2021-05-14\n"))
    assert frame.rows() == [(date(1999, 5, 13), date(1, 1, 1)), (date(2021, 5, 14),) * 2]


def test_parquet_timestamps_are_exact():
    times = [datetime(1500, 3, 1), datetime(2999, 1, 2, 3)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"t": times}), "old [1].parquet", **options)
    assert bh.read("old [1].parquet")["t"].to_list() == times
    zoned = pa.table(
        {"t": pa.array([0, 86_400, 172_800], pa.timestamp("s", "+05:45")), "y": [1, 4, 5]}
    )
    pq.write_table(zoned, "zoned.parquet")
    for data in (zoned, "zoned.parquet"):
        close(list(bh.ols("y ~ t", data).coef.values()), [4 / 3, 2])


@pytest.mark.parametrize("ordered", [False, True])
def test_categoricals_keep_their_meaning(ordered, either_route):
    frame = sample().to_pandas()
    frame["g"] = pd.Categorical(frame["g"], ["c", "unused", "a", "b"], ordered=ordered)
    frame["firm"] = pd.Categorical(frame["firm"] % 3 * 5)
    frame.to_parquet("data.parquet", row_group_size=70)
    expected = bh.ols("y ~ g + firm", frame)
    for data in ("data.parquet", bh.read("data.parquet"), pa.Table.from_pandas(frame)):
        fit = bh.ols("y ~ g + firm", data)
        same_fit(fit, expected)
        close(fit.predict(frame), expected.predict(data))


def test_ordered_arrow_dictionary_keeps_its_order_in_parquet():
    levels = pa.DictionaryArray.from_arrays([1, 0, 1], ["low", "high"], ordered=True)
    pq.write_table(pa.table({"g": levels}), "data.parquet")
    assert bh.read("data.parquet")["g"].dtype == pl.Enum(["low", "high"])


def test_level_order_does_not_depend_on_partitions():
    dask_dataframe = pytest.importorskip("dask.dataframe")
    frame = sample().sort("g", descending=True).to_pandas()
    partitioned = dask_dataframe.from_pandas(frame, npartitions=4).astype({"g": "category"})
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        partitioned.to_parquet("parts")
        for data in (partitioned, "parts"):
            same_fit(bh.ols("y ~ x + g", data), bh.ols("y ~ x + g", frame))


def test_index_column_is_no_predictor():
    frame = sample().select("x", "y").to_pandas().query("x > -1")
    frame.to_csv("data.csv")
    frame.rename_axis("key").to_parquet("named.parquet")
    frame.to_parquet("plain.parquet")
    for data in (
        *["data.csv", "named.parquet", "plain.parquet"],
        *[pd.read_csv("data.csv"), pl.read_csv("data.csv"), bh.read("data.csv")],
        *[pa.Table.from_pandas(frame.rename_axis("key")), pl.scan_parquet("plain.parquet")],
    ):
        same_fit(bh.ols("y ~ .", data), bh.ols("y ~ x", frame))


@pytest.mark.parametrize("name", ["pid", "userid", "paid"])
def test_loaded_index_is_reported_as_identifier(name, recwarn):
    frame = sample().select("x", "y").to_pandas()
    frame.index = pd.Index(np.random.default_rng(0).permutation(len(frame)) * 3 + 1000, name=name)
    frame.to_parquet("data.parquet")
    assert name in bh.ols("y ~ .", bh.read("data.parquet")).coef
    messages = [str(warning.message) for warning in recwarn]
    assert any("looks like an identifier" in message for message in messages) == (name != "paid")


def test_series_pair_by_index():
    frame = sample().to_pandas()
    shuffled = {"x": frame["x"], "y": frame["y"].sort_values()}
    same_fit(bh.ols("y ~ x", shuffled), bh.ols("y ~ x", frame))
    for data in (
        shuffled | {"z": frame["z"].to_numpy()},
        {"x": frame["x"][1:], "y": frame["y"][:-1]},
    ):
        with pytest.raises(bh.BetahatError, match="'x' and 'y' have different pandas indexes"):
            bh.ols("y ~ x", data)


ID_CONTAINERS = {
    "decimal": (10**18, lambda ids: pl.Series(ids, dtype=pl.Int128).cast(pl.Decimal(38, 2))),
    "int128": (10**30, lambda ids: pl.Series(ids, dtype=pl.Int128)),
    "uint64": (2**63 + 9, lambda ids: pl.Series(ids, dtype=pl.UInt64)),
    "objects": (10**25, lambda ids: [i and Decimal(i) for i in ids]),
    "list with NaN": (2**60, lambda ids: [i or np.nan for i in ids]),
    "masked": (2**60, lambda ids: np.ma.masked_equal([i or 0 for i in ids], 0)),
}


@pytest.mark.parametrize("container", ID_CONTAINERS)
def test_long_identifiers_stay_distinct(container, either_path):
    (base, convert), data = ID_CONTAINERS[container], sample()
    data = data.with_columns(data["firm"].scatter(5, None))
    ids = [None if firm is None else base + firm for firm in data["firm"]]
    long = data.to_dict() | {"firm": convert(ids)}
    same_fit(*(bh.ols("y ~ x", each, cluster="firm") for each in (long, data)))
    assert bh.ols("y ~ C(firm)", long).stats["rank"] == 25
    assert bh.ols("y ~ x", long, by="firm").terms["firm"].n_unique() == 25


def test_long_identifiers_in_text_stay_distinct(either_route):
    rows = "".join(f"{10**19 + i % 4 if i > 50 else i % 2},{i}\n" for i in range(90))
    source = bh.scan(write_text("id,y\n" + rows)).narrowed(["id"], {"id": "label"})
    assert source.collect()["id"].n_unique() == 6


@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[ns]", "M8[D]", "bool"])
def test_masked_array_keeps_its_type(dtype):
    values, mask = (np.arange(30) % 4 * 10**4).astype(dtype), np.arange(30) % 7 == 0
    y = sample(30)["y"].to_numpy()
    masked, plain = (
        {"v": np.ma.array(values, mask=mask), "y": y},
        {"v": values[~mask], "y": y[~mask]},
    )
    same_fit(bh.ols("y ~ v", masked), bh.ols("y ~ v", plain))


@pytest.mark.parametrize(
    "variant", ["new york", "New  York", "NewYork ", "New York.", "\uff2eew York"]
)
def test_similar_levels_are_named(variant):
    data = sample(60).with_columns(g=pl.Series(["New York", variant, "Newark"] * 20))
    with pytest.warns(bh.BetahatWarning, match="differ only in case") as caught:
        bh.ols("y ~ g", data)
    assert repr(variant) in str(caught[0].message)
    assert "Newark" not in str(caught[0].message)


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_similar_clusters_are_counted_but_not_quoted():
    data = sample(60).with_columns(g=pl.Series(["Acme", "ACME", "Bolt", "Cog"] * 15))
    (note,) = (n for n in bh.ols("y ~ x", data, cluster="g").notes if n.kind == "similar_levels")
    assert "(1 set)" in note.message


def test_linked_directories_are_read_once(tmp_path):
    SALES[:60].write_parquet("data", partition_by="region")
    SALES[60:].write_parquet("archive", partition_by="region")
    (tmp_path / "data/region=north").symlink_to(tmp_path / "archive/region=north")
    (tmp_path / "data/latest").symlink_to(tmp_path / "data/region=west")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert_frame_equal(bh.read("data"), SALES, check_row_order=False)
    (tmp_path / "archive").rename(tmp_path / "moved")
    with pytest.raises(bh.BetahatError, match="region=north"):
        bh.read("data")


@pytest.mark.parametrize("pattern", ["data", "data/region=east", "data/**/*.parquet"])
def test_delta_table_raises(pattern, tmp_path):
    SALES.write_parquet("data", partition_by="region")
    (tmp_path / "data/_delta_log").mkdir()
    with pytest.raises(bh.BetahatError, match="Delta table"):
        bh.read(pattern)


def write_arff(frame, path):
    header = "@relation r\n@attribute units numeric\n@attribute cost numeric\n@data\n"
    write_text(header + format_rows(frame), path)


WRITERS = {
    "data.csv": pl.DataFrame.write_csv,
    "data.parquet": pl.DataFrame.write_parquet,
    "data.jsonl": pl.DataFrame.write_ndjson,
    "data.xlsx": pl.DataFrame.write_excel,
    "data.arff": write_arff,
}


@pytest.mark.parametrize("path", WRITERS)
def test_file_changed_before_residuals_raises(path, either_route):
    WRITERS[path](SALES.drop("region"), path)
    fit, status = bh.ols("cost ~ units", path), Path(path).stat()
    WRITERS[path](SALES.drop("region").with_columns(pl.col("units").reverse()), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(bh.BetahatError, match=rf"{path}' has changed"):
        fit.residuals  # noqa: B018


@pytest.mark.parametrize("path", ["data.csv", "data.parquet", "data.jsonl", "data.arff"])
@pytest.mark.parametrize("completed_passes", [0, 1])
def test_file_truncated_during_pass_raises(path, completed_passes):
    WRITERS[path](SALES.drop("region"), path)
    with stream_small_files(100, 1):
        source = as_source(path).select(["cost"])
        source.expect_passes()
        for _ in range(completed_passes):
            assert sum(source.stream(lambda batch: batch.size, 30)) == 90
        with pytest.raises(bh.BetahatError, match="has changed"):
            list(source.stream(lambda batch: os.truncate(path, 150), 30))


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"units\n1\n"])
def test_damaged_zstd_raises(damage, tmp_path):
    (tmp_path / "data.csv.zst").write_bytes(damage(zstd.compress(SALES.write_csv().encode())))
    with pytest.raises(bh.BetahatError, match=r"Cannot read 'data\.csv\.zst'"):
        bh.read("data.csv.zst")
