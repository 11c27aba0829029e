"""What the quota library adds to driver calls, beside the bare simulator and HAMi-core (PEER).

docs/figures.md has the method. Exits 1 if a target is missed.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from support import BUILD, LIB, KiB, Machine, MiB

CALLS = BUILD / "tests/quota-calls"
ORDEAL = BUILD / "tests/quota-ordeal"
LIBRARIES = {"bare": "", "gpuslice": str(LIB / "libgpuslice-quota.so")}
if peer := os.environ.get("PEER"):
    LIBRARIES["peer"] = os.path.abspath(peer)
ROUNDS = 300
JOBS = itertools.count()

Figures = dict[str, float]  # by the names in LIBRARIES


def new_job(machine: Machine, name: str, limit: str = "64g") -> dict[str, str]:
    """Both libraries are set up in the same way, with a limit that is never reached."""
    return {
        "LD_PRELOAD": LIBRARIES[name],
        "CUDA_REDIRECT": LIBRARIES[name],
        "CUDA_DEVICE_MEMORY_LIMIT": limit,
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": str(machine.directory / f"job{next(JOBS)}"),
        "LIBCUDA_LOG_LEVEL": "0",
    }


class Server:
    """A process that times calls when asked."""

    def __init__(self, machine: Machine, env: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        self._process = machine.popen(CALLS, "serve", env=env, stdin=pipe, stdout=pipe)
        self.ask("ready")

    def ask(self, command: str) -> float:
        print(command, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


def time_calls() -> dict[str, Figures]:
    """Nanoseconds for each case. The cases take turns, so that all see the same machine."""
    with Machine(gpus="1x80GiB") as machine:
        cases: dict[tuple[str, str], tuple[Server, str]] = {}
        for name in LIBRARIES:
            empty, full = (Server(machine, new_job(machine, name)) for _ in range(2))
            full.ask("hold 100000")
            crowd = new_job(machine, name)
            crowded, *_ = [Server(machine, crowd) for _ in range(65)]
            for size, label in ((4 * MiB, "4 MiB"), (4 * KiB, "4 KiB")):
                cases[label, name] = empty, f"pair {size}"
                cases[f"{label}, 100,000 live", name] = full, f"pair {size}"
                cases[f"{label}, 64 processes", name] = crowded, f"pair {size}"
            cases["query", name] = empty, "query"
        rounds = [[server.ask(call) for server, call in cases.values()] for _ in range(ROUNDS)]
    # A shared core changes speed by more than a hook costs, so compare only within a round.
    unit = statistics.median(times[0] for times in rounds)
    figures: dict[str, Figures] = {}
    for place, (label, name) in enumerate(cases):
        relative = statistics.median(times[place] / times[0] for times in rounds)
        figures.setdefault(label, {})[name] = unit * relative
    return figures


def count_launch_instructions() -> Figures:
    launches = 20_000
    figures = {}
    with Machine(gpus="1x80GiB") as machine:
        callgrind = ["valgrind", "--tool=callgrind", "--toggle-collect=launch_many"]
        callgrind.append(f"--callgrind-out-file={machine.directory}/profile")
        for name in LIBRARIES:
            env = new_job(machine, name)
            log = machine.run(*callgrind, CALLS, "launch", launches, env=env, check=True).stderr
            figures[name] = int(re.findall(r"Collected : (\d+)", log)[0]) / launches
    return figures


def time_starts() -> Figures:
    """Milliseconds until 32 processes of one job have each made a context and exited."""
    samples: dict[str, list[float]] = {name: [] for name in LIBRARIES}
    with Machine(gpus="1x80GiB", context_time="100ms", exit_delay="0") as machine:
        for turn, name in itertools.product(range(15), LIBRARIES):
            if name == "peer" and turn >= 2:  # It takes far longer.
                continue
            env = new_job(machine, name)
            preload = f"LD_PRELOAD={env.pop('LD_PRELOAD')}"
            script = f"for _ in $(seq 32); do {preload} {CALLS} start || exit & done"
            script += '; for job in $(jobs -p); do wait "$job" || exit; done'
            start = time.monotonic()
            machine.run("bash", "-c", script, env=env, check=True, timeout=300)
            samples[name].append(1000 * (time.monotonic() - start))
    return {name: min(times) for name, times in samples.items()}


def added(figures: Figures, name: str = "gpuslice") -> float:
    return figures[name] - figures["bare"]


def of_peers(figures: Figures) -> float | None:
    return added(figures) / added(figures, "peer") if "peer" in figures else None


def rows() -> Iterator[tuple[str, Figures, float | None, float, str]]:
    """What was measured, the figures, the ratio that has a target, the target, and its meaning."""
    times = time_calls()
    for size in ("4 MiB", "4 KiB"):
        plain = times[size]
        if added(plain) <= 0:
            raise RuntimeError(f"the host is too noisy: a hook seems to cost nothing in {plain}")
        yield f"allocate + free {size} (ns)", plain, of_peers(plain), 1 / 8, "of the peer's"
        for load in ("100,000 live", "64 processes"):
            loaded = times[f"{size}, {load}"]
            yield f"  with {load} (ns)", loaded, added(loaded) / added(plain), 1.5, "of ours"
    yield "cuMemGetInfo (ns)", times["query"], of_peers(times["query"]), 1 / 20, "of the peer's"
    if shutil.which("valgrind"):
        launch = count_launch_instructions()
        yield "launch (instructions)", launch, of_peers(launch), 1 / 5, "of the peer's"
    starts = time_starts()
    yield "32 starts (ms)", starts, starts["gpuslice"] / starts["bare"], 1.2, "of bare, in all"


def ordeals() -> bool:
    with Machine(context_memory=0, exit_delay="0") as machine:
        env = new_job(machine, "gpuslice", "1g")
        machine.run(ORDEAL, "race", 100_000, env=env, check=True, timeout=900)
        peak = machine.inspect()["gpus"][0]["memory_peak"] // MiB
        print(f"100,000 races for 600 MiB of 1 GiB: one winner each; the driver's peak {peak} MiB")
        report = machine.run(ORDEAL, "kill", 10_000, env=env, check=True, timeout=900).stdout
    delay, wait = map(float, report.split())
    print(f"10,000 stops and kills: longest delay {delay} ms, longest wait for a refund {wait} ms")
    return peak <= 1024 and max(delay, wait) <= 100


def main() -> int:
    print("The quota library on the simulated driver. Ratios are of the cost added to bare.")
    print(f"{'':30}", *(f"{name:>10}" for name in LIBRARIES), "   ratio  target")
    met = True
    for label, figures, ratio, target, meaning in rows():
        verdict = "       -  needs PEER"
        if ratio is not None:
            met &= ratio <= target
            verdict = f"{ratio:8.3f}  {target:.3g} {meaning}{'' if ratio <= target else '  MISSED'}"
        print(f"{label:30}", *(f"{figures[name]:10.1f}" for name in LIBRARIES), verdict, flush=True)
    return 0 if ordeals() and met else 1


if __name__ == "__main__":
    sys.exit(main())
