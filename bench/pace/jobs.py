"""Starts jobs under a limiter, and reads back when their steps and kernels finished."""

from __future__ import annotations

import re
import shlex
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable

DEADLINE = 180


@dataclass(frozen=True)
class Job:
    """What to run, and under what limit. Each command is one process."""

    commands: tuple[tuple[str, ...], ...]
    percent: int | None = None
    burst: bool = False
    gpus: int = 1
    gib: int = 3


# Gives the words that go before a job's command. The directory is for that job alone.
Limiter = Callable[[Job, Path], "list[str]"]


def bare(_job: Job, _directory: Path) -> list[str]:
    return []


def gpuslice(job: Job, _directory: Path) -> list[str]:
    words = ["gpuslice", "run", "--mode", "isolated", "--gpus", str(job.gpus)]
    words += ["--memory", f"{job.gib}G"]
    if job.percent:
        words += ["--compute", f"{job.percent}%"]
    return [*words, *(["--burst"] if job.burst else []), "--"]


def preloaded(library: Path) -> Limiter:
    """A library that takes HAMi's variables. They have no way to ask for a burst."""
    return lambda job, directory: [
        "env",
        f"LD_PRELOAD={library}",
        f"CUDA_DEVICE_MEMORY_SHARED_CACHE={directory}.cache",
        f"CUDA_DEVICE_SM_LIMIT={0 if job.burst else job.percent or 0}",
        f"CUDA_DEVICE_MEMORY_LIMIT={job.gib}g",
        "GPU_CORE_UTILIZATION_POLICY=force",
        "LIBCUDA_LOG_LEVEL=0",
    ]


class JobError(RuntimeError):
    pass


@dataclass
class Site:
    """Where jobs run."""

    scratch: Path
    gpus: Sequence[str]  # as CUDA_VISIBLE_DEVICES names them; a job gets the first ones
    is_simulated: bool
    popen: Callable[..., Any] = field(
        default=lambda *words, **options: subprocess.Popen(words, **options)
    )

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


class Run:
    """One job. Its output goes to files, so that reading it takes no time from the job."""

    def __init__(self, site: Site, limiter: Limiter, job: Job) -> None:
        directory = site.directory()
        self._outputs = [directory / str(number) for number in range(len(job.commands))]
        script = "".join(
            f'{shlex.join(command)} >{shlex.quote(str(path))} & all="$all $!"; '
            for command, path in zip(job.commands, self._outputs)
        )
        script += 'for one in $all; do wait "$one" || status=1; done; exit "${status:-0}"'
        visible = f"CUDA_VISIBLE_DEVICES={','.join(site.gpus[: job.gpus])}"
        self._errors = directory / "errors"
        with self._errors.open("w") as errors:
            words = ["env", visible, *limiter(job, directory), "sh", "-c", script]
            self._process = site.popen(*words, stderr=errors)

    def finish(self) -> Run:
        if self._process.wait(DEADLINE) != 0:
            raise JobError(self._errors.read_text().strip()[-400:] or "a job failed in silence")
        self.texts = [path.read_text() for path in self._outputs]
        return self

    def steps(self, label: str = "step") -> Steps:
        found = re.findall(rf"^{label} ([\d.]+) ([\d.]+)$", self.texts[0], re.M)
        if not found:
            raise JobError(f"a job finished no {label}")
        return Steps([(float(began), float(ended)) for began, ended in found])


@dataclass(frozen=True)
class Steps:
    """When each began and ended, on the monotonic clock."""

    times: Sequence[tuple[float, float]]

    def within(self, begin: float, end: float) -> Steps:
        return Steps([step for step in self.times if begin <= step[1] <= end])

    def lengths(self) -> list[float]:
        return sorted(ended - began for began, ended in self.times)

    def rate(self) -> float:
        """Steps a second."""
        return slope([(ended, count) for count, (_, ended) in enumerate(self.times)])


def side_by_side(all_steps: Sequence[Steps], warm_up: float) -> list[Steps]:
    """The steps that ended while every job was running."""
    begin = max(steps.times[0][0] for steps in all_steps) + warm_up
    end = min(steps.times[-1][1] for steps in all_steps)
    shared = [steps.within(begin, end) for steps in all_steps]
    if any(len(steps.times) < 2 for steps in shared):
        raise JobError("too few steps ended while the jobs were all running")
    return shared


def slope(points: Sequence[tuple[float, int]]) -> float:
    """Of the line that fits best, since a job that takes turns advances in fits and starts."""
    if len(points) < 2:
        return 0
    time, count = (statistics.fmean(column) for column in zip(*points))
    spread = sum((t - time) ** 2 for t, _ in points)
    return sum((t - time) * (n - count) for t, n in points) / spread
