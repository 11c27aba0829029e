"""The agent: starting a job, starting a queued one, a machine that is full, and churn.

The GPUs are simulated. Each comparison is made within one run.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.synchronize import Event
from pathlib import Path

from churn import failures_among
from support import GiB, Machine, MiB, wait_until
from support.agent import agent_pid, call, connect, hold, ls

misses: list[str] = []


def report(what: str, figure: float, unit: str, target: float | None = None) -> None:
    verdict = "" if target is None else f"  (at most {target:g})"
    if target is not None and figure > target:
        verdict += "  MISSED"
        misses.append(what)
    print(f"  {what:<58}{figure:8.2f} {unit}{verdict}")


def time_once(box: Machine, command: str) -> float:
    """Milliseconds from spawn to exit."""
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    env = {key.encode(): value.encode() for key, value in box.env.items()}
    words = command.split()
    program = shutil.which(words[0], path=box.env["PATH"]) or words[0]
    began = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(program, words, env, file_actions=quiet), 0)
    if status != 0:
        raise RuntimeError(f"{command} failed")
    return (time.perf_counter() - began) * 1000


def median_times(commands: list[tuple[Machine, str]], runs: int) -> list[float]:
    """The commands take turns, since the host's speed drifts. A turn is 25 runs, since one that
    directly follows a heavier command is slowed by it, which would flatter the ratio."""
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(runs // 25):
        for (box, command), samples in zip(commands, times):
            samples += [time_once(box, command) for _ in range(25)]
    return [statistics.median(samples) for samples in times]


def starting_a_job() -> None:
    print("Starting a job, with the agent up (median of 500)")
    for options in ("", "--share 1/4 "):
        with Machine(gpus="2x16GiB") as box:
            command = f"gpuslice run {options}-- true"
            bare, ours = median_times([(box, "env true"), (box, command)], 500)
        report(f"{command} ({ours:.2f} ms) / env true", ours / bare, "x", 5)


def leaving_the_queue() -> None:
    print("From the end of one job to the first line of the next (30 hand-overs)")
    delays = []
    with Machine() as box:
        for _ in range(30):
            holder = hold(box, "--memory 10G")
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            waiter = box.popen("gpuslice", "run", "--memory=10G", "--wait", "echo", **pipes)
            waiter.stderr.readline()
            began = time.perf_counter()
            holder.process.kill()
            waiter.stdout.readline()
            delays.append((time.perf_counter() - began) * 1000)
            waiter.wait()
    report("median", statistics.median(delays), "ms")
    report("worst", max(delays), "ms", 50)


@dataclass
class Cost:
    ls_ms: float
    ls_to_empty: float
    json_ms: float
    json_to_empty: float
    memory_mb: float
    idle_percent: float
    enqueue_seconds: float


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def fill_queue(box: Machine, count: int, filled: Event) -> None:
    """In a process of its own: with so many descriptors, ours would be slow to start commands."""
    connections = []
    for i in range(count):
        demand = {"memory": 60 * GiB + i % 100 * MiB, "gpu_count": 8}
        request = {"key": "k", "name": f"q{i}", "demand": demand, "wait": 3_600_000}
        line = json.dumps({"version": 1, "type": "acquire", "request": request})
        connections.append(connect(box))
        connections[-1].sendall(line.encode() + b"\n")
        if i % 100 == 99:
            connections[-1].recv(4096)
    filled.set()
    signal.pause()


def cost_of(slices: int, queued: int) -> Cost:
    """Every slice has a process with a context. Requests have 100 different sizes."""
    with Machine(gpus="8x80GiB") as box, contextlib.ExitStack() as stack:
        ls(box)
        agent = agent_pid(box)
        load = ["gpuslice-load", "--kernels=2", "--pause=1h"]
        for _ in range(slices):
            box.popen("gpuslice", "run", "--memory=1600M", *load, stdout=subprocess.DEVNULL)

        def running() -> int:
            return sum(entry["gpus"][0]["memory_used"] > 0 for entry in ls(box)["slices"])

        wait_until(lambda: running() == slices, "the jobs to start", 300)
        before = cpu_seconds(agent)
        filled = multiprocessing.Event()
        filler = multiprocessing.get_context("fork").Process(
            target=fill_queue, args=(box, queued, filled)
        )
        filler.start()
        stack.callback(filler.kill)
        filled.wait(300)
        assert call(box, "query")["queued"] == queued
        enqueue_seconds = cpu_seconds(agent) - before

        with Machine(gpus="8x80GiB") as empty:
            commands = [
                (one, f"gpuslice ls {flag}") for flag in ("", "--json") for one in (box, empty)
            ]
            ls_ms, empty_ms, json_ms, empty_json_ms = median_times(commands, 200)
        before = cpu_seconds(agent)
        time.sleep(5)
        idle_percent = (cpu_seconds(agent) - before) / 5 * 100
        status = Path(f"/proc/{agent}/status").read_text()
        peak_kib = int(status.partition("VmHWM:")[2].split()[0])
    times = ls_ms, ls_ms / empty_ms, json_ms, json_ms / empty_json_ms
    return Cost(*times, peak_kib * 1024 / 1e6, idle_percent, enqueue_seconds)


def scale() -> None:
    print("8 GPUs: empty, then 40 slices and 1,000 queued, then 400 and 10,000")
    empty, tenth, full = cost_of(0, 0), cost_of(40, 1000), cost_of(400, 10_000)
    report(f"ls ({full.ls_ms:.1f} ms), full / empty", full.ls_to_empty, "x", 10)
    report(f"ls --json ({full.json_ms:.1f} ms), full / empty", full.json_to_empty, "x", 10)
    report("the agent's peak memory, full", full.memory_mb, "MB", 100)
    report("the agent's share of a core while nothing happens, empty", empty.idle_percent, "%")
    report("the same, full", full.idle_percent, "%")
    for field in ("ls_ms", "memory_mb", "idle_percent", "enqueue_seconds"):
        report(f"{field}, full / a tenth", getattr(full, field) / getattr(tenth, field), "x", 10)


def churn(count: int = 100_000) -> None:
    print(f"{count:,} short jobs on eight full GPUs")
    failures = failures_among(count)
    report("failed, though within their caps", failures.total(), "", 0)
    for complaint, times in failures.most_common(5):
        print(f"    {times} x {complaint}")


def main() -> int:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print("The agent, on simulated GPUs")
    starting_a_job()
    leaving_the_queue()
    scale()
    churn()
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
