"""Whether granted memory is really there, while short jobs follow each other on a full GPU."""

from __future__ import annotations

import collections
from concurrent.futures import ThreadPoolExecutor

from support import Machine

# Any two fit on a GPU and no three do, so each job needs the memory of one that has just ended.
SLICES_AND_USES = [("7G", "6600M"), ("6G", "5700M"), ("7500M", "7100M")]
WORKERS = 6


def failures_among(count: int) -> collections.Counter[str]:
    """What the jobs that failed said last. Each stays within its cap."""
    with Machine(gpus="2x16GiB", exit_delay="3ms") as box, ThreadPoolExecutor(WORKERS) as workers:

        def complaint_of(number: int) -> str | None:
            size, use = SLICES_AND_USES[number % len(SLICES_AND_USES)]
            run = ["gpuslice", "run", "--wait", "--mode=isolated", f"--memory={size}"]
            result = box.run(*run, "gpuslice-load", f"--memory={use}", "--kernels=0")
            return result.stderr.strip().rpartition("\n")[2] if result.returncode else None

        complaints = workers.map(complaint_of, range(count))
        return collections.Counter(said for said in complaints if said is not None)
