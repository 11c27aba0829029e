"""What a gpuslice.io device adds to a container's start, on real engines with simulated GPUs.

Exits 1 if it is over 30 ms.
"""

from __future__ import annotations

import os
import statistics
import sys
import time

from containers.workstation import GPUS, IMAGE, Workstation

ROUNDS = 40
TARGET_MS = 30


def time_start(station: Workstation, engine: str, name: str) -> float:
    """Milliseconds for `start`, which returns once the container's command runs."""
    started = time.perf_counter()
    station.run(engine, "start", name, check=True)
    elapsed = time.perf_counter() - started
    station.run(engine, "stop", "-t0", name, check=True)
    return 1000 * elapsed


def added_by_device(station: Workstation, engine: str) -> float:
    station.start_engine(engine)
    # As with NVIDIA's own devices, the container has a GPU's file, which the hook has to look up.
    create = (engine, "create", "--network=none", *GPUS, "--device=nvidia.com/gpu=1")
    for name, options in (("bare", []), ("sliced", ["--device=gpuslice.io/memory=4g"])):
        station.run(*create, "--name", name, *options, IMAGE, "sleep", "1000", check=True)
        time_start(station, engine, name)
    pairs = [
        (time_start(station, engine, "bare"), time_start(station, engine, "sliced"))
        for _ in range(ROUNDS)
    ]
    bare, sliced = (statistics.median(side) for side in zip(*pairs))
    added = statistics.median(after - before for before, after in pairs)
    print(f"{engine:8} {bare:8.1f} {sliced:8.1f} {added:8.1f} {sliced / bare:8.2f}")
    return added


def main() -> int:
    if os.geteuid() != 0:
        print("containers: skipped, since the engines need root")
        return 0
    print(f"A container's start, simulated GPUs: medians of {ROUNDS} pairs, in ms")
    print(f"{'':8} {'bare':>8} {'sliced':>8} {'added':>8} {'ratio':>8}")
    with Workstation() as station:
        station.run("gpuslice", "setup", "containers", check=True)
        added = max(added_by_device(station, engine) for engine in ("docker", "podman"))
    print(f"target, at most {TARGET_MS} ms: {'met' if added <= TARGET_MS else 'MISSED'}")
    return 0 if added <= TARGET_MS else 1


if __name__ == "__main__":
    sys.exit(main())
