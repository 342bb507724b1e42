"""The process in which a Python peer runs. It imports nothing of ours, and needs only NumPy.

Each line of standard input is a JSON request, and each line of standard output its reply.
"""

import json
import multiprocessing
import os
import sys
import time
import types

import numpy as np


def measure_seconds(call):
    """The time of one call, or the mean of enough short ones to fill a tenth of a second."""
    start, call_count, elapsed = time.perf_counter(), 0, 0.0
    while not call_count or (time.perf_counter() - start < 0.1 and elapsed < 0.02):
        call()
        call_count += 1
        elapsed = (time.perf_counter() - start) / call_count
    return elapsed


def load_input(path):
    """Load an array from .npy, or a pandas frame from .npz."""
    if path.endswith(".npy"):
        return np.load(path)
    import pandas as pd

    columns = dict(np.load(path))
    categorical = columns.pop("_categorical")
    return pd.DataFrame(columns).astype(dict.fromkeys(categorical.tolist(), "category"))


def serve_requests():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a peer prints is not a reply.
    # A pool's processes inherit the inputs, and find their function in the module `peer`.
    multiprocessing.set_start_method("fork")
    namespace = vars(sys.modules.setdefault("peer", types.ModuleType("peer")))
    namespace["np"] = np
    for request in map(json.loads, sys.stdin):
        namespace |= request["variables"] | {"answer": None}
        namespace |= {name: load_input(path) for name, path in request.get("inputs", {}).items()}
        code = compile(request["code"], "<peer>", "exec")
        if "inputs" in request:
            exec(code, namespace)
            print("null", file=replies)
            continue
        seconds = measure_seconds(lambda: exec(code, namespace))
        answer = namespace["answer"]
        reply = [seconds, None if answer is None else np.ravel(answer).astype(float).tolist()]
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    serve_requests()
