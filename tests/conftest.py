import polars as pl
import pytest

from betahat.cli.main import run
from betahat.numerics import tuning


@pytest.fixture
def base():
    return pl.DataFrame(
        {
            "x": range(1, 9),
            "z": [2, 7, 1, 8, 2, 8, 1, 9],
            "g": list("ababcbca"),
            "y": [3.1, 4.9, 7.2, 8.8, 11.3, 12.7, 15.2, 16.9],
        }
    )


@pytest.fixture
def large_path(monkeypatch):
    """Send small data the way of large: a sample, many blocks, compiled kernels and no polish."""
    monkeypatch.setattr(tuning, "COMPILED_CELLS", 0)
    monkeypatch.setattr(tuning, "POLISHED_CELLS", 0)
    monkeypatch.setattr(tuning, "block_rows", lambda width, cells=0: 53)
    monkeypatch.setattr("betahat.data.source.SAMPLE_ROWS", 16)


@pytest.fixture(params=["small", "large"])
def either_path(request):
    if request.param == "large":
        request.getfixturevalue("large_path")


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        found = run([str(argument) for argument in arguments])
        printed = capfd.readouterr()
        assert found == status, printed.err
        return printed

    return call
