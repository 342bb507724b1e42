"""Each workload runs in a process of its own, so that none inherits another's threads or memory."""

import os
import platform
import subprocess
import sys
import warnings
from pathlib import Path

import psutil

from benchmarks import least_squares, models, resistant, scale, series, shrinkage  # noqa: F401
from benchmarks.environments import PeerUnavailableError
from benchmarks.harness import WORKLOADS, Race, run
from betahat.core.threads import thread_count


def hardware():
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    names = [line.partition(":")[2].strip() for line in text.splitlines() if "model name" in line]
    vectors = next((name for name in ("avx512f", "avx2", "asimd") if name in text), "unknown")
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{next(iter(names), platform.processor())}, {vectors}, {thread_count()} threads, "
        f"{memory:.0f} GiB"
    )


def report(name):
    build, target = WORKLOADS[name]
    warnings.simplefilter("ignore")
    try:
        race = build()
        if not isinstance(race, Race):
            print(f"{name:<20} {race}")
            return
        times, memory = run(race)
    except PeerUnavailableError as error:
        print(f"{name:<20} skipped: {error}")
        return
    ours = times.pop("betahat")
    ratio = min(times.values()) / ours
    peers = ", ".join(f"{peer} {times[peer] * 1e3:,.1f}" for peer in sorted(times, key=times.get))
    aim = f"{'meets' if ratio >= target else 'MISSES'} {target:.2g}x" if target else ""
    print(
        f"{name:<20} {ours * 1e3:>9,.2f} {memory / 1e6:>7.0f} {ratio:>6.2f}x {aim:<13} "
        f"{'; '.join([peers, *race.remarks])}"
    )


def main(arguments):
    if arguments[:1] == ["--one"]:
        return report(arguments[1])
    chosen = [name for name in WORKLOADS if not arguments or name.startswith(tuple(arguments))]
    if not chosen:
        sys.exit(f"No such workload. There are: {', '.join(WORKLOADS)}")
    print(hardware())
    print(
        f"{'workload':<20} {'ours, ms':>9} {'peak MB':>7} {'ratio':>7} {'target':<13} peers, ms",
        flush=True,
    )
    # These pin OpenBLAS to an older processor, which would slow the peers.
    environment = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    runs = [
        subprocess.run([sys.executable, "-m", "benchmarks", "--one", name], env=environment)
        for name in chosen
    ]
    return sys.exit(max(each.returncode for each in runs))


if __name__ == "__main__":
    main(sys.argv[1:])
