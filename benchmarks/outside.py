"""Peers that run in a process of their own, and time themselves without start-up or loading.

Calling one returns its `answer` and sets `seconds`, or raises `PeerUnavailableError`.
"""

import copy
import json
import os
import re
import subprocess
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.environments import ENVIRONMENTS, PeerUnavailableError, prepare_environment
from betahat.core.threads import thread_count

THREAD_VARIABLES = [
    f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA", "RAYON")
]


def build_peer_environment():
    return os.environ | dict.fromkeys(THREAD_VARIABLES, str(thread_count()))


class R:
    """`timed` sets `answer`, after `setup`. The arrays are there under their own names."""

    def __init__(self, timed, setup="", **arrays):
        self.directory, self.seconds, lines = tempfile.TemporaryDirectory(), None, []
        for name, array in arrays.items():
            path, shape = Path(self.directory.name) / name, np.shape(array)
            np.asarray(array, float).T.tofile(path)
            lines.append(f"{name} <- readBin('{path.as_posix()}', 'double', {np.prod(shape):d})")
            lines += [f"dim({name}) <- c{shape}"] * (len(shape) > 1)
        # A quick call is timed on its second run, when R has compiled it.
        lines += [
            f"cores <- {thread_count()}",
            setup,
            "go <- function() "
            f"{{ t <- Sys.time(); {timed}; c(as.numeric(Sys.time() - t, units='secs'), answer) }}",
            "found <- go(); if (found[1] < 2) found <- go()",
            "cat('\\n', format(found, digits=17), '\\n')",
        ]
        self.script = Path(self.directory.name) / "peer.R"
        self.script.write_text("\n".join(lines))

    def __call__(self):
        environment = build_peer_environment() | {"LANGUAGE": "en"}
        try:
            process = subprocess.run(
                ["Rscript", self.script], capture_output=True, text=True, env=environment
            )
        except FileNotFoundError:
            raise PeerUnavailableError("Rscript is not on PATH") from None
        if process.returncode:
            if missing := re.search(r"no package called .([\w.]+)", process.stderr):
                raise PeerUnavailableError(f"the R package {missing[1]} is not installed")
            raise RuntimeError(process.stderr)
        self.seconds, *answer = map(
            float, process.stdout.splitlines()[-1].replace("NA", "nan").split()
        )
        return np.array(answer)


def _save_input(value, stem):
    """Save an array with its dtype and memory order, or a frame with its categorical columns."""
    if not isinstance(value, pd.DataFrame):
        np.save(path := f"{stem}.npy", value)
        return path
    categorical = np.array(value.select_dtypes("category").columns, str)
    columns = {name: column.to_numpy() for name, column in value.items()}
    np.savez(path := f"{stem}.npz", _categorical=categorical, **columns)
    return path


class _Worker:
    """A process that starts on the first request and then stays warm."""

    def __init__(self, setup, inputs):
        self.setup, self.inputs, self.process = setup, inputs, None
        imported = re.findall(r"(?:from|import) (\w+)", setup)
        (self.environment,) = set(imported) & set(ENVIRONMENTS)

    def _start(self):
        script = Path(__file__).with_name("worker.py")
        self.process = subprocess.Popen(
            # -I: no module of ours may shadow one of the peer's.
            [prepare_environment(self.environment), "-I", "-W", "ignore", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=build_peer_environment(),
        )
        weakref.finalize(self, self.process.communicate)
        with tempfile.TemporaryDirectory() as directory:
            paths = {
                name: _save_input(value, Path(directory) / name)
                for name, value in self.inputs.items()
            }
            self.request(code=self.setup, inputs=paths, variables={"cores": thread_count()})

    def request(self, **request):
        if self.process is None:
            self._start()
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise RuntimeError(f"The {self.environment} process failed; its traceback is above.")
        return json.loads(reply)


class Python:
    """As `R`, in the environment of the peer that `setup` imports.

    The inputs are arrays or pandas frames. As for any peer, the first call is the warm-up.
    """

    def __init__(self, timed, setup, **inputs):
        self.worker, self.code, self.variables = _Worker(setup, inputs), timed, {}
        self.seconds = None

    def derive_call(self, timed=None, **variables):
        """Return a peer that shares this one's process, with other code or variables."""
        derived = copy.copy(self)
        derived.code, derived.variables = timed or self.code, self.variables | variables
        return derived

    def __call__(self):
        self.seconds, answer = self.worker.request(code=self.code, variables=self.variables)
        return None if answer is None else np.array(answer)
