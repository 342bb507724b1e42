import multiprocessing
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import betahat as bh
from betahat.numerics import tuning
from tests.support import CARS, close, column, near, same_fit, sample

KINDS = {
    "pandas": lambda d: d.to_pandas(),
    "nullable": lambda d: d.to_pandas().convert_dtypes(),
    "pandas on arrow": lambda d: d.to_pandas(use_pyarrow_extension_array=True),
    "objects": lambda d: d.to_pandas().astype(object),
    "categories": lambda d: d.to_pandas().astype({"g": "category"}),
    "categorical": lambda d: d.cast({"g": pl.Categorical}),
    "chunks": lambda d: pl.concat([d[:70], d[70:]], rechunk=False),
    "lazy": lambda d: d.lazy(),
    "arrow": lambda d: d.to_arrow(),
    "lists": lambda d: d.to_dict(as_series=False),
    "series": lambda d: d.to_dict(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_input_gives_the_same_fit(either_path, kind):
    data = sample(2500 if kind == "categorical" else 300).with_columns(flag=pl.col("w") > 1)
    data = data.with_columns(
        data[name].scatter(7 * i, None) for i, name in enumerate(["x", "g", "firm", "flag"])
    )
    fit, expected = (
        bh.ols("y ~ x*g + firm + flag", each) for each in (KINDS[kind](data), data.drop_nulls())
    )
    same_fit(fit, expected)
    assert fit.stats["dropped"] == 4
    near(fit.predict(KINDS[kind](data)), expected.predict(data))


@pytest.mark.parametrize("storage", ["f8", "f4", "f2", ">f8", "i8", "i4", "i2", "i1", "u1", "u4"])
@pytest.mark.parametrize(
    "arrange",
    [
        np.ascontiguousarray,
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
    ],
)
def test_every_layout_and_storage(large_path, monkeypatch, storage, arrange):
    monkeypatch.setattr(tuning, "block_rows", lambda *_: 999)
    random = np.random.default_rng(0)
    x, y = random.integers(100, size=(1203, 9)), random.normal(size=1203)
    data = {"X": arrange(x.astype(storage)), "y": y}
    fit, design = bh.ols("y ~ X", data), np.column_stack([np.ones(len(y)), x])
    near(column(fit), np.linalg.lstsq(design, y)[0], 1e-11)
    near(fit.predict(data), design @ column(fit), 1e-13)


def test_wide_blocks_go_to_blas_and_agree():
    random = np.random.default_rng(0)
    x, y, g = random.normal(size=(3000, 300)), random.normal(size=3000), random.random(3000) > 0.5
    near(
        column(bh.ols("y ~ X + g", {"X": x, "y": y, "g": g})),
        np.linalg.lstsq(np.column_stack([np.ones(3000), x, g]), y)[0],
    )


@pytest.mark.parametrize("options", [{}, {"se": "HC3", "weights": "w"}, {"cluster": "firm"}])
def test_a_sparse_matrix_is_a_term(either_path, options):
    matrix, data = sparse.random_array((300, 12), density=0.2, rng=0), sample().to_dict()
    fit, dense = (
        bh.ols("y ~ x*g + S", data | {"S": each}, **options) for each in (matrix, matrix.toarray())
    )
    same_fit(fit, dense)
    near(fit.augment(data | {"S": matrix})["upper"], dense.augment()["upper"])


def test_memory_does_not_grow_with_the_rows():
    x = np.random.default_rng(0).normal(size=(600_000, 20)).astype(np.float32)
    matrix = sparse.random_array((600_000, 300), density=0.002, rng=0, format="csr")
    for data, most in (({"X": x, "y": x[:, 0] ** 2}, 2e6), ({"X": matrix, "y": x[:, 0]}, 80e6)):
        bh.ols("y ~ X", data)
        tracemalloc.start()
        with bh.threads(2):
            bh.ols("y ~ X", data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < most


def large_fit(_=None):
    data = sample(400_000).to_pandas()
    return bh.ols("y ~ x*g + z + C(firm)", data, weights="w", se="HC1").terms.rows()


def test_same_bits_on_any_threads():
    with bh.threads(1):
        expected = large_fit()
    with bh.threads(3):
        assert large_fit() == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(large_fit, range(3))) == [expected] * 3


INHERITED = {}


def inherited_fit(name):
    fit = bh.ols("y ~ x*g + z", INHERITED[name])
    grouped = bh.ols("y ~ x", INHERITED[name], by="g").terms.rows()
    return fit.terms.rows(), str(fit), fit.augment()["upper"][-1], grouped


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("library", ["polars", "pandas"])
def test_a_forked_child_can_fit(library):
    INHERITED[library] = sample(400_000) if library == "polars" else sample(400_000).to_pandas()
    expected = inherited_fit(library)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(inherited_fit, [library]).get(30) == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_that_it_cannot_read_files():
    bh.read(CARS)
    with (
        multiprocessing.get_context("fork").Pool(1) as pool,
        pytest.raises(bh.BetahatError, match="spawn"),
    ):
        pool.apply_async(bh.ols, ["price ~ width", CARS]).get(30)


def test_small_fits_need_neither_numba_nor_pyarrow():
    script = f"""
import sys
sys.modules["pyarrow"] = sys.modules["numba"] = None
import pandas, betahat as bh
data = pandas.read_csv({str(CARS)!r})
print(len(bh.ols("price ~ width + make", data).augment(data, keep="make")))
print(len(bh.ols("price ~ width", {str(CARS)!r}).terms))
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"205", b"2"]


def test_long_identifiers_stay_apart():
    ids = [2**60 + i % 3 for i in range(30)] + [None]
    for data in (pl.DataFrame({"id": ids}), pd.DataFrame({"id": pd.array(ids, "Int64")})):
        close(bh.ols("y ~ C(id)", {"id": data["id"], "y": np.arange(31.0) ** 2}).stats["rank"], 3)
