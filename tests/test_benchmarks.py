"""The benchmarks' peers get the same input as we do, and one that is unavailable is not fatal."""

import sys

import numpy as np
import pandas as pd
import pytest

from benchmarks import environments, harness, outside
from benchmarks.environments import PeerUnavailableError


def test_python_peer_keeps_its_process_and_the_types_of_its_inputs(monkeypatch):
    monkeypatch.setitem(environments.ENVIRONMENTS, "pandas", None)
    monkeypatch.setattr(outside, "prepare_environment", lambda name: sys.executable)
    peer = outside.Python(
        "print('noise'); "
        "answer = [os.getpid(), x.itemsize, np.isfortran(x), len(d.g.cat.categories)]",
        "import os; import pandas",
        x=np.ones((3, 2), np.float32, order="F"),
        d=pd.DataFrame({"g": pd.Categorical([5, 7, 5])}),
    )
    process_id, *properties = peer()
    assert properties == [4, 1, 2]
    assert peer.seconds > 0
    assert list(peer.derive_call("answer = os.getpid(), tol", tol=0.5)()) == [process_id, 0.5]


def test_unavailable_peers_are_reported(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(environments, "ROOT", tmp_path)
    peers = {"R": outside.R("answer <- 1"), "glum": outside.Python("answer = 1", "import glum")}
    race = harness.Race(lambda: 1, peers | {"local": lambda: 1}, repeats=1)
    assert set(harness.run(race)[0]) == {"betahat", "local"}
    assert [remark.partition(":")[0] for remark in race.remarks] == [
        "R is unavailable",
        "glum is unavailable",
    ]
    with pytest.raises(PeerUnavailableError, match="Rscript"):
        harness.run(harness.Race(lambda: 1, peers))
