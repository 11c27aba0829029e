"""Steady streams of kernels from gpuslice-load, and what they received, by their throughput."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from jobs import Job, Limiter, Run, Site, bare, slope

# One wave on any data-centre GPU. A limiter that charges by grid size would not notice one block.
BLOCKS = 512


@dataclass(frozen=True)
class Load:
    percent: int | None
    kernel: str = "1ms"
    launch: str = "plain"
    processes: int = 1
    burst: bool = False
    options: tuple[str, ...] = ()


class LoadRun(Run):
    def __init__(self, site: Site, limiter: Limiter, load: Load, seconds: float) -> None:
        self.site, self.load = site, load
        command = (
            *("gpuslice-load", "--kernel-time", load.kernel, "--launch", load.launch),
            *("--blocks", str(BLOCKS), "--duration", f"{seconds}s", *load.options),
            *([] if "--pause" in load.options else ["--progress"]),
        )
        super().__init__(site, limiter, Job((command,) * load.processes, load.percent, load.burst))

    def finish(self) -> LoadRun:
        super().finish()
        totals = re.findall(r"^ran (\d+) kernels .* in ([\d.]+) s", "".join(self.texts), re.M)
        self.kernels_per_second = sum(int(count) / float(seconds) for count, seconds in totals)
        self._progress = [
            [(float(at), int(done)) for at, done in re.findall(r"^([\d.]+) (\d+)$", text, re.M)]
            for text in self.texts
        ]
        return self

    @property
    def began(self) -> float:
        return max(points[0][0] for points in self._progress)

    @property
    def ended(self) -> float:
        # The last line follows the final synchronisation, and so is out of step with the others.
        return min(points[-2][0] for points in self._progress)

    def rate(self, begin: float, end: float) -> float:
        """Kernels a second."""
        return sum(slope([p for p in points if begin <= p[0] <= end]) for points in self._progress)

    def share(self, begin: float, end: float) -> float:
        """The throughput, as a percentage of what the same load does alone with no library."""
        return 100 * self.rate(begin, end) / full_rate(self.site, self.load)


_full_rates: dict[Load, float] = {}


def full_rate(site: Site, load: Load) -> float:
    alone = replace(load, percent=None, processes=1, burst=False)
    if alone not in _full_rates:
        run = LoadRun(site, bare, alone, 0.4).finish()
        middle = (run.began + run.ended) / 2
        _full_rates[alone] = max(run.rate(run.began, middle), run.rate(middle, run.ended))
    return _full_rates[alone]
