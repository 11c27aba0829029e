"""The accounts: how long `gpuslice usage` takes over a month of a million jobs."""

from __future__ import annotations

import contextlib
import json
import random
import sqlite3
import statistics
import sys
import time
from collections.abc import Iterator

from support import GiB, Machine

JOBS = 1_000_000
MONTH = 30 * 86400
TARGET = 1.0


def rows(uuids: list[str]) -> Iterator[tuple[object, ...]]:
    """Of 50 users, each with 40 sweeps, ending evenly over the last month."""
    dice = random.Random(1)
    first = time.time() - MONTH + 3600
    for number in range(JOBS):
        ended, length = first + number * (MONTH - 3600) / JOBS, dice.uniform(1, 600)
        sweep = f"experiment{dice.randrange(40)}"
        user, gpu = dice.randrange(50), dice.randrange(len(uuids))
        yield (
            *(ended, int((ended - length) * 1e6), f"{sweep}-4711.{number}", 0),
            *(ended - length, f"user{user}", gpu, uuids[gpu], length / 4, length / 8, length / 5),
            *(4 * GiB, 2 * GiB, 0, int(dice.random() < 0.1), "ended", 1000 + user, "python ..."),
            sweep,
        )


def main() -> int:
    print(f"Summing {JOBS:,} jobs, from spawn to exit (median of 5, with the file in the cache)")
    slowest = 0.0
    with Machine(gpus="8x16GiB") as box:
        box.run("gpuslice", "usage", check=True)  # The agent makes the table.
        with contextlib.closing(sqlite3.connect(box.state_dir / "history.db")) as database:
            with database:
                database.executemany(
                    f"INSERT INTO jobs VALUES ({','.join('?' * 19)})", rows(box.uuids())
                )
            began = time.perf_counter()
            sums = "count(*), sum(gpu_seconds), sum(used_gpu_seconds)"
            database.execute(f"SELECT user, {sums} FROM jobs GROUP BY user").fetchall()
            taken = time.perf_counter() - began
            print(f"  SQLite's own GROUP BY user, of three figures {taken:6.2f} s")
        for by in ("user", "gpu", "name"):
            times = []
            for _ in range(5):
                began = time.perf_counter()
                result = box.run(
                    "gpuslice", "usage", "--since=30d", "--json", "--by", by, check=True
                )
                times.append(time.perf_counter() - began)
                assert sum(row["jobs"] for row in json.loads(result.stdout)["rows"]) == JOBS
            median = statistics.median(times)
            slowest = max(slowest, median)
            verdict = "  MISSED" if median > TARGET else ""
            print(f"  gpuslice usage --by {by:<25}{median:6.2f} s  (at most {TARGET:g}){verdict}")
        print(f"  The file has {(box.state_dir / 'history.db').stat().st_size >> 20} MiB")
    return int(slowest > TARGET)


if __name__ == "__main__":
    sys.exit(main())
