"""Files, groups and many-level factors."""

import atexit
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import betahat as bh
from benchmarks.harness import Race, workload
from benchmarks.outside import Python
from benchmarks.problems import PYFIXEST_OPTIONS, estimates, frame


def written(suffix, rows):
    """One file of ten numbers, a text factor, an unused number and two responses."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    parts = []
    for seed in range(rows // 1_000_000):
        data, names = frame(1_000_000, 11, (20,), seed)
        data = data.with_columns(
            g0="level " + pl.col("g0").cast(pl.String),
            k=(pl.col("y") > 8 * pl.col("x10")).cast(pl.Int8),
        )
        data.write_ipc(folder / f"{seed}.arrow")
        parts.append(folder / f"{seed}.arrow")
    path, lazy = folder / f"data.{suffix}", pl.scan_ipc(parts)
    lazy.sink_csv(path, float_precision=6) if suffix == "csv" else lazy.sink_parquet(path)
    for part in parts:
        part.unlink()
    return path, names[:10]


def file_race(suffix, rows, factor):
    path, names = written(suffix, rows)
    used = names + ["g0"] * factor
    scan = pl.scan_csv if suffix == "csv" else pl.scan_parquet
    formula = "y ~ " + " + ".join(used)

    def just_read():
        scan(path).select(*used, "y").collect()

    truth = estimates(bh.ols(formula, scan(path).collect()))
    return Race(
        lambda: estimates(bh.ols(formula, path)),
        {"Polars, only reading": just_read},
        1e-9,
        truth,
        5,
    )


for suffix, rows in (("csv", 5_000_000), ("parquet", 10_000_000)):
    workload(f"file-{suffix}", 1 / 1.5)(partial(file_race, suffix, rows, False))
    workload(f"file-{suffix}-factor", 1 / 1.5)(partial(file_race, suffix, rows, True))


def peak_memory(suffix, rows, call):
    """The whole process's peak, for all the rows and for a tenth of them."""
    results = []
    for count in (rows // 10, rows):
        path, names = written(suffix, count)
        fit = call.format(terms=" + ".join([*names, "g0"]), path=str(path))
        script = (
            f"import betahat as bh; {fit}; print([line for line in open('/proc/self/status') if "
            "'VmHWM' in line][0].split()[1])"
        )
        start = time.perf_counter()
        peak = int(
            subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
        )
        results.append((peak * 1024 / 1e6, time.perf_counter() - start))
        path.unlink()
    (tenth, _), (whole, seconds) = results
    return (
        f"{rows:,} rows in {seconds:.1f} s and {whole:.0f} MB: {whole / tenth:.2f}x the "
        f"{tenth:.0f} MB of a tenth"
    )


OLS = "bh.ols('y ~ {terms}', {path!r})"
workload("memory-parquet", None)(partial(peak_memory, "parquet", 40_000_000, OLS))
workload("memory-csv", None)(partial(peak_memory, "csv", 20_000_000, OLS))


@workload("groups", 2)
def groups():
    import polars_ds

    data, names = frame(2_000_000, 3, (50_000,))

    def peer():
        each = data.group_by("g0").agg(
            polars_ds.lin_reg(*names, target="y", add_bias=True).alias("b")
        )
        return np.roll(each.sort("g0")["b"].explode().to_numpy().reshape(-1, 4), 1, axis=1)

    return Race(lambda: estimates(bh.ols("y ~ .", data, by="g0")), {"polars-ds": peer})


@workload("many-levels", 2)
def many_levels():
    data, names = frame(2_000_000, 3, (100_000, 1_000))
    data, slopes = data.to_pandas(), " + ".join(names)
    peer = Python(
        f"answer = feols('y ~ {slopes} | g0 + g1', data, {PYFIXEST_OPTIONS}, "
        "fixef_rm='none').coef()",
        "from pyfixest import feols",
        data=data,
    )
    return Race(
        lambda: estimates(bh.ols(f"y ~ {slopes} + C(g0) + C(g1)", data), names),
        {"pyfixest": peer},
        repeats=5,
    )
