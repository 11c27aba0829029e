"""Whether granted memory is really there, while short jobs follow each other on full GPUs."""

from __future__ import annotations

import collections
import subprocess

from support import Machine

WORKERS = 25
# Two fit on a GPU and three do not, so each job needs the memory of one that has just ended. Their
# lengths differ, so that one starts while its neighbour's memory is draining.
WORKER = """for job in $(seq "$1"); do
    load="gpuslice-load --memory=6600M --kernels=1 --kernel-time=$((1 + ($$ + job) * 37 % 90))ms"
    said=$(gpuslice run --wait --mode=isolated --memory=7G $load 2>&1) || echo "$said" | tail -n 1
done"""


def failures_among(count: int) -> collections.Counter[str]:
    """What the jobs that failed said last. Each stays within its cap."""
    # One GPU is slow to answer, so jobs come and go on the others while the agent reads them all.
    with Machine("nvml_list_time.7=4ms", gpus="8x16GiB", exit_delay="120ms") as box:
        command = ["sh", "-c", WORKER, "worker", count // WORKERS]
        workers = [box.popen(*command, stdout=subprocess.PIPE) for _ in range(WORKERS)]
        return collections.Counter(line.strip() for worker in workers for line in worker.stdout)
