"""Do compute shares hold? Uses GPUs 0 and 1, which must be idle, or else the simulator.

PEER=path/to/libvgpu.so adds HAMi-core. Arguments name what to run: lone, together, burst, cost, or
one of the patterns. Exits 1 if gpuslice misses a target.
"""

from __future__ import annotations

import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import patterns
from jobs import JobError, Limiter, Site, bare, gpuslice, preloaded
from loads import Load, LoadRun

BUILD = Path(__file__).resolve().parents[2] / "build"
FRAMEWORKS = BUILD / "frameworks/bin/python"
# PyTorch's own kernels take this long on the simulator. Its products take as long as their FLOPs.
SIMULATOR = ("--gpus", "2x16GiB", "--set", "call_costs=real", "--set", "kernel_time=20us")
PATHS = ("plain", "graph")
KERNELS = ("50us", "1ms", "20ms")
POINTS, LEAST_BUSY, MOST_SLOWDOWN = 3, 95, 2


class Benchmark:
    def __init__(self, site: Site, peer: Limiter | None) -> None:
        self.site = site
        self.peer = peer
        self.misses = 0

    def judge(self, value: float, met: bool) -> str:
        self.misses += not met
        return f"{value:.1f}" + ("" if met else " MISS")

    def judge_share(self, value: float, wanted: float) -> str:
        return self.judge(value, abs(value - wanted) <= POINTS)

    def shares(
        self, jobs: Sequence[tuple[Limiter, Load]], seconds: float, warm_up: float
    ) -> list[float]:
        """What each job received while all were running."""
        for _ in range(3):  # One job may start so late that the other has ended.
            runs = [LoadRun(self.site, limiter, load, warm_up + seconds) for limiter, load in jobs]
            for run in runs:
                run.finish()
            begin = max(run.began for run in runs) + warm_up
            end = min(run.ended for run in runs)
            if end - begin > seconds / 4:
                return [run.share(begin, end) for run in runs]
        raise RuntimeError("the jobs hardly ran at the same time, so there is nothing to compare")

    def lone(self) -> None:
        heading(
            f"A lone job: percent of the GPU (target: within {POINTS} points)",
            *("Limit", "Kernel", "Launch", "gpuslice", *(("HAMi-core",) if self.peer else ())),
        )
        paths = itertools.cycle(PATHS)
        loads = [
            Load(limit, kernel, next(paths)) for limit in (10, 25, 50, 75) for kernel in KERNELS
        ]
        loads += [Load(25, launch="ex"), Load(25, launch="cooperative")]
        for load in [*loads, Load(25, options=("--per-thread-stream",))]:
            cells = [
                self.judge_share(self.shares([(gpuslice, load)], 1, 0.2)[0], load.percent or 0)
            ]
            if self.peer:  # Its controller needs time to settle.
                cells.append(f"{self.shares([(self.peer, load)], 2, 1)[0]:.1f}")
            row(
                f"{load.percent}%",
                load.kernel,
                load.launch + ("_ptsz" if load.options else ""),
                *cells,
            )

    def patterns(self, names: Sequence[str]) -> None:
        peers = [self.peer] if self.peer else []
        heading(
            "The patterns of real programs",
            *("Pattern", "Target", "gpuslice", "No library", *(("HAMi-core",) if peers else ())),
        )
        suite = patterns.Patterns(self.site, is_short=False)
        for name in names:
            if name == "pytorch" and importlib.util.find_spec("torch") is None:
                self.misses += 1
                print(f"MISS: {sys.executable} has no PyTorch; see `make frameworks`")
                continue
            own = list(getattr(suite, name)(gpuslice))
            others = [
                values_of(getattr(suite, name)(limiter), len(own)) for limiter in [bare, *peers]
            ]
            for figure, *values in zip(own, *others):
                self.misses += not figure.is_met()
                verdict = f"{figure.value:.2f}" + ("" if figure.is_met() else " MISS")
                row(figure.name, figure.target(), verdict, *values)

    def together(self) -> None:
        heading(
            f"Together (target: each within {POINTS} points, at least {LEAST_BUSY}% busy)",
            *("Jobs (limit, processes x kernel)", "Received", "Busy"),
            *(("HAMi-core", "Busy") if self.peer else ()),
        )
        for loads in (
            [Load(30), Load(70)],
            [Load(30, "20ms"), Load(70, "50us")],
            [Load(30, "50us"), Load(70, "20ms", "graph")],
            [
                Load(25, "50us", processes=2),
                Load(25, "1ms", processes=4),
                Load(25, "5ms", processes=3),
                Load(25, "20ms"),
            ],
            [Load(70), Load(None, "5ms", processes=2)],
        ):
            spare = 100 - sum(load.percent or 0 for load in loads)
            own = self.shares([(gpuslice, load) for load in loads], 3, 0.5)
            cells = [
                " : ".join(
                    self.judge_share(v, load.percent or spare) for v, load in zip(own, loads)
                ),
                self.judge(sum(own), sum(own) >= LEAST_BUSY),
            ]
            if self.peer:
                peers = self.shares([(self.peer, load) for load in loads], 3, 0.5)
                cells += [" : ".join(f"{value:.1f}" for value in peers), f"{sum(peers):.1f}"]
            row("; ".join(map(describe, loads)), *cells)

        first, second = self.shares([(gpuslice, Load(30)), (bare, Load(None))], 3, 0.5)
        cells = [f"{self.judge_share(first, 30)} : {second:.1f}", f"{first + second:.1f}"]
        row("30% 1x1ms; a program outside gpuslice", *cells, *(("", "") if self.peer else ()))

    def burst(self) -> None:
        heading(
            "25% with --burst, joined by 75% (target: back to its share within 0.5 s)",
            *("Kernel", "Alone", "0.5 to 1.5 s after", "The neighbour"),
        )
        for kernel in KERNELS:
            first = LoadRun(self.site, gpuslice, Load(25, kernel, burst=True), 3.5)
            time.sleep(1)
            second = LoadRun(self.site, gpuslice, Load(75), 2)
            arrival = second.finish().began
            first.finish()
            alone = first.share(first.began, arrival - 0.1)
            after = (r.share(arrival + 0.5, arrival + 1.5) for r in (first, second))
            row(kernel, self.judge_share(alone, 100), *map(self.judge_share, after, (25, 75)))

    def cost(self) -> None:
        heading(
            f"Under a share of 50%: percent slower than with no library (target: {MOST_SLOWDOWN})",
            *("Kernels, then synchronise", "Pause", "gpuslice"),
            *(("HAMi-core",) if self.peer else ()),
        )
        limiters = [bare, gpuslice, *([self.peer] if self.peer else [])]
        for batch, kernel, pause in (
            (1, "50us", "150us"),
            (100, "50us", "15ms"),
            (1, "1ms", "3ms"),
            (1, "20ms", "60ms"),
        ):
            load = Load(50, kernel, options=("--batch", str(batch), "--pause", pause))
            rounds = [
                [LoadRun(self.site, one, load, 0.6).finish().kernels_per_second for one in limiters]
                for _ in range(3)
            ]
            plain, *limited = (max(rates) for rates in zip(*rounds))
            own, *peers = (100 * (plain / rate - 1) for rate in limited)
            cells = (self.judge(own, own <= MOST_SLOWDOWN), *(f"{value:.1f}" for value in peers))
            row(f"{batch} x {kernel}", pause, *cells)


def values_of(figures: Iterator[patterns.Figure], count: int) -> list[str]:
    """For a column that is only for comparison, in which a job that fails is a result."""
    values = []
    try:
        for figure in figures:
            values.append(f"{figure.value:.2f}")
    except JobError as error:
        print(f"A job outside gpuslice failed: {error}", file=sys.stderr)
    return values + ["failed"] * (count - len(values))


def describe(load: Load) -> str:
    limit = f"{load.percent}%" if load.percent else "no limit"
    return f"{limit} {load.processes}x{load.kernel}" + (" graph" if load.launch == "graph" else "")


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*("---" for _ in columns))


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> int:
    tables = ("lone", "together", "burst", "cost")
    chosen = sys.argv[1:] or [*patterns.NAMES, *tables]
    if not set(chosen) <= {*patterns.NAMES, *tables}:
        sys.exit(f"{__doc__}The patterns are {', '.join(patterns.NAMES)}.")
    os.environ["PATH"] = f"{BUILD / 'bin'}{os.pathsep}{os.environ['PATH']}"
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    simulated = "GPUSLICE_SIM_DIR" in os.environ
    first, second = (
        subprocess.run(
            ["gpuslice-load", "--kernels", "0", "--device", device], capture_output=True, text=True
        )
        for device in "01"
    )
    if first.returncode != 0 and not simulated:
        python = str(FRAMEWORKS) if FRAMEWORKS.exists() else sys.executable
        os.execvp("gpuslice-sim", ["gpuslice-sim", *SIMULATOR, "--", python, "-B", *sys.argv])
    if first.returncode != 0:
        sys.exit(first.stderr)
    print(
        "Compute shares on",
        "a SIMULATED GPU:" if simulated else "a real GPU:",
        first.stdout.strip(),
    )

    peer = os.environ.get("PEER")
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[: 1 if second.returncode else 2]
    with tempfile.TemporaryDirectory() as scratch:
        site = Site(Path(scratch), gpus, simulated)
        benchmark = Benchmark(site, preloaded(Path(peer).resolve()) if peer else None)
        if names := [name for name in chosen if name in patterns.NAMES]:
            benchmark.patterns(names)
        for table in chosen:
            if table in tables:
                getattr(benchmark, table)()
    print(f"\n{benchmark.misses or 'No'} targets missed.")
    return 1 if benchmark.misses else 0


if __name__ == "__main__":
    sys.exit(main())
