"""The launch patterns of real programs. Each is run under one limiter, and gives its figures.

A share is the time of a job's kernels, as a percentage of the wall clock's. Ratios are to runs with
no library, which are made once and kept.
"""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jobs import Job, Limiter, Run, Site, Steps, bare, side_by_side
from loads import BLOCKS, Load, full_rate

HERE = Path(__file__).resolve().parent
POINTS = 3
WARM_UP = 0.5


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    least: float = -math.inf
    most: float = math.inf
    is_share: bool = False

    def is_met(self) -> bool:
        return self.least <= self.value <= self.most

    def target(self) -> str:
        if self.least == -math.inf:
            return "" if self.most == math.inf else f"at most {self.most:g}"
        return (
            f"at least {self.least:g}"
            if self.most == math.inf
            else f"{self.least:g} to {self.most:g}"
        )


def share(name: str, value: float, wanted: float) -> Figure:
    return Figure(f"{name}, %", value, wanted - POINTS, wanted + POINTS, is_share=True)


@dataclass(frozen=True)
class Stepper:
    """A step is so many launches, each after some work on the host, and a synchronisation."""

    percent: int | None
    kernels: int
    kernel_us: int
    host_us: int = 0
    period_us: int = 0
    burst: bool = False

    def job(self, seconds: float) -> Job:
        command = (
            *("gpuslice-load", "--steps", "--batch", str(self.kernels), "--blocks", str(BLOCKS)),
            *("--kernel-time", f"{self.kernel_us}us", "--host-time", f"{self.host_us}us"),
            *("--period", f"{self.period_us}us", "--duration", f"{seconds}s"),
        )
        return Job((command,), self.percent, self.burst)


class Patterns:
    def __init__(self, site: Site, is_short: bool) -> None:
        self.site = site
        self.is_short = is_short
        self._seconds = 2 if is_short else 3
        self._bare_runs: dict[tuple[Job, ...], list[Run]] = {}

    def run(self, limiter: Limiter, jobs: Sequence[Job]) -> list[Run]:
        key = tuple(replace(job, percent=None, burst=False) for job in jobs)
        if limiter is bare and key in self._bare_runs:
            return self._bare_runs[key]
        runs = [Run(self.site, limiter, job) for job in jobs]
        for run in runs:
            run.finish()
        if limiter is bare:
            self._bare_runs[key] = runs
        return runs

    def steps(self, limiter: Limiter, *steppers: Stepper, seconds: float = 0) -> list[Steps]:
        jobs = [stepper.job(WARM_UP + (seconds or self._seconds)) for stepper in steppers]
        return side_by_side([run.steps() for run in self.run(limiter, jobs)], WARM_UP)

    def percent(self, stepper: Stepper, steps: Steps) -> float:
        # On a real GPU a kernel also takes a microsecond or two to start and to end.
        overhead = max(0, 1 / full_rate(self.site, Load(None, "50us")) - 50e-6)
        return 100 * steps.rate() * stepper.kernels * (stepper.kernel_us * 1e-6 + overhead)

    def long_launches(self, limiter: Limiter) -> Iterator[Figure]:
        mixes = [(100, 100), (300, 60), (60, 300)]
        for first, second in mixes[:1] if self.is_short else mixes:
            pair = Stepper(30, 1, first * 1000), Stepper(70, 1, second * 1000)
            seconds = 3 + max(first, second) / 100
            for stepper, steps in zip(pair, self.steps(limiter, *pair, seconds=seconds)):
                name = f"Launches of {first} and {second} ms at 30:70: the {stepper.percent}"
                yield share(name, self.percent(stepper, steps), stepper.percent or 0)
        if self.is_short:
            return
        four = [Stepper(10, 1, 300_000), Stepper(20, 1, 60_000), Stepper(30, 1, 150_000)]
        four.append(Stepper(40, 100, 1000))
        for stepper, steps in zip(four, self.steps(limiter, *four, seconds=20)):
            name = f"Launches of 300, 60, 150 and 1 ms at 10:20:30:40: the {stepper.percent}"
            yield share(name, self.percent(stepper, steps), stepper.percent or 0)

    def tiny_kernels(self, limiter: Limiter) -> Iterator[Figure]:
        quarter, roomy = (Stepper(percent, 2000, 5, host_us=6) for percent in (25, 90))
        name = "2,000 kernels of 5 us"
        yield share(f"{name} at 25%", self.percent(quarter, self.steps(limiter, quarter)[0]), 25)
        light = Stepper(5, 1, 50, period_us=30_000)
        usual = median(self.steps(bare, roomy)[0])
        for where, steppers in (("alone", [roomy]), ("beside a light job", [roomy, light])):
            slowdown = median(self.steps(limiter, *steppers)[0]) / usual
            yield Figure(f"{name} at 90%, {where}: times bare", slowdown, most=1.05)

    def host_bound(self, limiter: Limiter) -> Iterator[Figure]:
        pair = Stepper(25, 300, 10, host_us=48), Stepper(70, 100, 1000)
        light, busy = self.steps(limiter, *pair)
        slowdown = self.steps(bare, *pair)[0].rate() / light.rate()
        yield Figure("A host-bound job at 25%: times bare", slowdown, most=1.25)
        yield share("Its busy neighbour at 70%", self.percent(pair[1], busy), 70)

    def server(self, limiter: Limiter) -> Iterator[Figure]:
        server = Stepper(50, 20, 250, period_us=25_000, burst=True)
        batch = Stepper(50, 100, 1000, burst=True)
        alone = median(self.steps(bare, server, seconds=1)[0])
        requests, batches = self.steps(limiter, server, batch, seconds=2 * self._seconds)
        name = "A server at 20% load"
        yield Figure(f"{name}: median, times alone", median(requests) / alone, most=1.2)
        slowest = requests.lengths()[len(requests.times) * 99 // 100]
        yield Figure(f"{name}: 99th percentile, times the median alone", slowest / alone)
        yield Figure("The batch job beside it, %", self.percent(batch, batches), least=77.5)

    def ranks(self, limiter: Limiter) -> Iterator[Figure]:
        """With one GPU the ranks share it. That NCCL refuses, but the waits are the same."""
        gpus = min(2, len(self.site.gpus))

        def train(limiter: Limiter, percent: int | None, seconds: float) -> Steps:
            flags = self.site.directory() / "flags"
            flags.write_bytes(bytes(4096))
            words = (sys.executable, "-B", str(HERE / "rank.py"), str(flags), str(seconds))
            kind = "simulated" if self.site.is_simulated else "real"
            commands = tuple((*words, kind, str(rank), str(rank % gpus)) for rank in (0, 1))
            run = Run(self.site, limiter, Job(commands, percent, gpus=gpus)).finish()
            return side_by_side([run.steps()], WARM_UP)[0]

        # A step is as long as the late rank's wait and work. The other rank spins meanwhile, and
        # on a GPU of its own the late one is idle, in turn: rank.py's LATE, half of the time.
        usual = 1 / train(bare, None, 1.5).rate()
        needed = usual - (0.040 / 2 if gpus == 2 else 0)
        for percent in (50,) if self.is_short else (25, 50, 75):
            explained = max(usual, needed * 100 / percent)
            steps = train(limiter, percent, WARM_UP + 1.5 + 8 * explained)
            name = f"Two ranks on {gpus} GPU{'s' * (gpus - 1)} at {percent}%"
            # A fifth of that is spinning, which rests can hide. A shorter step has escaped.
            yield Figure(
                f"{name}: times what that explains", 1 / steps.rate() / explained, 0.78, 1.25
            )
            yield Figure(f"{name}: the longest step", steps.lengths()[-1] / explained, most=3)

    def train(self, *jobs: tuple[Limiter, int | None, str], seconds: float = 0) -> list[Run]:
        """Each job is a limiter, a limit and train.py's workloads, which they start together."""
        meeting = self.site.directory()
        processes = [2 if names == "ddp" else 1 for *_, names in jobs]
        words = (sys.executable, "-B", str(HERE / "train.py"), str(meeting), str(sum(processes)))
        started = []
        for (limiter, percent, names), count in zip(jobs, processes):
            commands = ((*words, str(seconds or self._seconds), names),) * count
            gib = 3 if names in ("alternating", "graph") else 7
            started.append(Run(self.site, limiter, Job(commands, percent, gpus=count, gib=gib)))
        return [run.finish() for run in started]

    def pytorch(self, limiter: Limiter) -> Iterator[Figure]:
        def rates(run: Run, names: str) -> dict[str, float]:
            return {n: side_by_side([run.steps(n)], WARM_UP)[0].rate() for n in names.split(",")}

        def alone(limiter: Limiter, percent: int | None, names: str) -> dict[str, float]:
            key = (Job(((names,),)),)
            if limiter is not bare:
                return rates(self.train((limiter, percent, names))[0], names)
            if key not in self._bare_runs:
                self._bare_runs[key] = self.train((bare, None, names))
            return rates(self._bare_runs[key][0], names)

        usual = alone(bare, None, "eager,graph,large")
        quarter = alone(limiter, 25, "eager,graph,large")
        # The graph is the eager step's kernels with no gaps, and so is the measure of their time.
        wanted = min(25, 100 * usual["eager"] / usual["graph"])
        yield share(
            "PyTorch at 25%: a small eager step",
            100 * quarter["eager"] / usual["graph"],
            round(wanted, 1),
        )
        yield share("PyTorch at 25%: its graph", 100 * quarter["graph"] / usual["graph"], 25)
        yield share(
            "PyTorch at 25%: a large eager step", 100 * quarter["large"] / usual["large"], 25
        )

        # Two Python processes differ by a few percent even with no library, so take several pairs.
        slowdowns = []
        for _ in range(1 if self.is_short else 4):
            runs = self.train((limiter, 99, "alternating"), (bare, None, "alternating"))
            roomy, plain = side_by_side([run.steps("alternating") for run in runs], WARM_UP)
            slowdowns.append(median(roomy) / median(plain))
        name = "PyTorch at 99%: the small eager step, times bare"
        yield Figure(name, statistics.fmean(slowdowns), most=1.05)

        pair = ((30, "graph"), (70, "large"))
        runs = self.train(*((limiter, percent, name) for percent, name in pair))
        together = side_by_side([run.steps(name) for run, (_, name) in zip(runs, pair)], WARM_UP)
        for (percent, name), steps in zip(pair, together):
            yield share(f"PyTorch at 30:70: {name}", 100 * steps.rate() / usual[name], percent)

        if len(self.site.gpus) > 1 and not self.is_short:
            plain_step = 1 / alone(bare, None, "ddp")["ddp"]
            for percent in (25, 50, 75):
                explained = plain_step * 100 / percent
                (run,) = self.train((limiter, percent, "ddp"), seconds=2 * self._seconds)
                (steps,) = side_by_side([run.steps("ddp")], WARM_UP)
                name = f"PyTorch's DDP at {percent}%"
                mean = 1 / steps.rate() / explained
                yield Figure(f"{name}: times what that explains", mean, 0.85, 1.25)
                yield Figure(f"{name}: the longest step", steps.lengths()[-1] / explained, most=3)


NAMES = ("long_launches", "tiny_kernels", "host_bound", "server", "ranks", "pytorch")


def median(steps: Steps) -> float:
    return statistics.median(steps.lengths())
