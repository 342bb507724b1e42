"""Run contenders in turn, check that their answers agree, and time them."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import psutil

from benchmarks.environments import PeerUnavailableError
from benchmarks.worker import measure_seconds

WORKLOADS = {}


@dataclass
class Race:
    """Each contender returns the same few numbers. A peer that returns None is only a yardstick."""

    ours: Callable
    peers: dict[str, Callable]
    tolerance: float = 1e-6
    # The exact answer, where the peers are not expected to find it.
    truth: np.ndarray | None = None
    repeats: int = 7
    remarks: list[str] = field(default_factory=list)


def workload(name, target):
    """`target` is the least ratio of the fastest peer's time to ours that we aim for."""

    def register(build):
        WORKLOADS[name] = (build, target)
        return build

    return register


def peak_growth(call):
    """The most that the process's resident memory grows during the call, in bytes."""
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch():
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        call()
    finally:
        done.set()
        watcher.join()
    return peak - before


def distance(answer, reference):
    answer, reference = np.ravel(answer), np.ravel(reference)
    return np.abs(answer - reference).max() / np.abs(reference).max()


def timed(call):
    time.sleep(0.15)  # Idle BLAS and OpenMP threads spin for a while after the previous contender.
    if hasattr(call, "seconds"):  # A peer in another process times itself.
        call()
        return call.seconds
    return measure_seconds(call)


def run(race):
    """The median time of ours and of each peer that agrees with us, and our peak memory."""
    answer = race.ours()
    if race.truth is not None and distance(answer, race.truth) > race.tolerance:
        raise AssertionError(f"our answer is off by {distance(answer, race.truth):.1e}")
    memory, contenders = peak_growth(race.ours), {"betahat": race.ours}
    unavailable = []
    for name, peer in race.peers.items():
        try:
            theirs = peer()
        except PeerUnavailableError as error:
            unavailable.append(f"{name} is unavailable: {error}")
            continue
        if theirs is not None and (gap := distance(theirs, answer)) > race.tolerance:
            race.remarks.append(f"{name} differs by {gap:.0e}")
            if race.truth is None:
                continue
        contenders[name] = peer
    race.remarks += unavailable
    if len(unavailable) == len(race.peers):
        raise PeerUnavailableError("; ".join(unavailable))
    if len(contenders) == 1:
        raise AssertionError("no peer agrees: " + "; ".join(race.remarks))
    times = {name: [] for name in contenders}
    for repeat in range(race.repeats):
        fastest_peer = min((min(t) for n, t in times.items() if t and n != "betahat"), default=0)
        for name, call in contenders.items():
            if not repeat or name == "betahat" or min(times[name]) < 2 * fastest_peer:
                times[name].append(timed(call))
    return {name: float(np.median(each)) for name, each in times.items()}, memory
