"""Suspending: ten servers on one GPU, the time to wake, a high priority, and the gate's own cost.

docs/figures.md has the method. Exits 1 if a target is missed. The simulator's checkpoints take no
host memory, but the agent cannot know that, so 15 GiB of it must be free.
"""

from __future__ import annotations

import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from support import BUILD, GiB, Job, KiB, Machine, MiB, Out, wait_until
from support.agent import call, hold, run

CALLS = BUILD / "tests/quota-calls"
PEER = os.path.abspath(os.environ["PEER"]) if os.environ.get("PEER") else None


@dataclass
class Figure:
    name: str
    value: float
    least: float | None = None
    most: float | None = None

    def report(self) -> bool:
        low = self.least is not None and self.value < self.least
        high = self.most is not None and self.value > self.most
        bounds = {"at least": self.least, "at most": self.most}
        target = "".join(f"  ({w} {bound:.3g})" for w, bound in bounds.items() if bound is not None)
        print(f"  {self.name:<66}{self.value:9.3f}{target}{'  MISSED' * (low or high)}", flush=True)
        return not low and not high


class Server:
    """A job whose model is one number, repeated. A request reads that back, and runs a kernel."""

    def __init__(self, box: Machine, number: int, size: int, options: str) -> None:
        self.job = hold(box, f"--name s{number} --wait {options}", stderr=subprocess.DEVNULL).init()
        self._box, self._number, self._size = box, number, size
        self._address = self.job.alloc(size)
        self.job.ok("cuMemsetD8_v2", self._address, number, size)
        self._kernel = self.job.kernel()

    def answers(self) -> bool:
        last = self.job.ok("cuMemcpyDtoH_v2", Out("B"), self._address + self._size - 1, 1)
        results = self.job.launch(self._kernel, 5_000_000), self.job.status("cuCtxSynchronize")
        return last == self._number and results == (0, 0)

    def status(self) -> dict:
        return call(self._box, "query", name=f"s{self._number}")["slices"][0]


def ten_servers() -> Iterator[Figure]:
    """The driver's times are a twentieth of those reported, and so is the time between requests."""
    count = 300
    with Machine(gpus="1x80GiB", checkpoint_time="245ms", restore_time="140ms") as box:
        options = "--memory 14G --suspend-idle 200ms"
        servers = [Server(box, number, 13 * GiB, options) for number in range(1, 11)]
        before = sum(server.status()["suspensions"] for server in servers)
        dice = random.Random(1)
        arrivals: list[list[float]] = [[] for _ in servers]
        moment = time.monotonic()
        for chosen in dice.choices(arrivals, [1 / rank**1.2 for rank in range(1, 11)], k=count):
            moment += dice.expovariate(1 / 0.1)
            chosen.append(moment)

        def serve(server: Server, moments: list[float]) -> list[float]:
            delays = []
            for due in moments:
                time.sleep(max(0, due - time.monotonic()))
                if server.answers():
                    delays.append(1000 * (time.monotonic() - due))
            return delays

        with ThreadPoolExecutor(len(servers)) as pool:
            delays = sorted(delay for own in pool.map(serve, servers, arrivals) for delay in own)
        name = "Ten servers of 14 GiB on 80 GiB"
        yield Figure(f"{name}: right answers to {count} requests", len(delays), least=count)
        moves = sum(server.status()["suspensions"] for server in servers) - before
        yield Figure(f"{name}: suspensions", moves, least=1)
        yield Figure(f"{name}: the median answer, ms", statistics.median(delays))
        yield Figure(f"{name}: the slowest, ms", delays[-1])


def time_in(job: Job, source: str) -> float:
    timed = f"import time; began = time.monotonic(); {source}; 1000 * (time.monotonic() - began)"
    return job.eval(timed)


def waking() -> Iterator[Figure]:
    """Beside each wake, a process with no gpuslice makes the same calls on as much memory."""

    def steps(*names: str) -> str:
        return "; ".join(
            f"assert call('cuCheckpointProcess{name}', os.getpid(), None) == (0,)" for name in names
        )

    with (
        Machine(gpus="1x2GiB", call_costs="real") as box,
        Machine(gpus="1x2GiB", call_costs="real") as apart,
    ):
        bare = apart.job().init()
        bare.alloc(GiB)
        servers = [
            Server(box, number, GiB, "--memory 1.5G --suspend-idle 1ms") for number in (1, 2)
        ]
        added: dict[str, list[float]] = {"into free room": [], "in place of an idle job": []}
        for turn in range(16):
            waker = servers[turn % 2]
            leave = time_in(bare, steps("Lock", "Checkpoint"))
            back = time_in(bare, steps("Restore", "Unlock"))
            time.sleep(0.5)  # The other has then stayed for as long as its own trip took.
            is_free = turn % 4 >= 2
            if is_free:
                run(box, "--memory 1.5G --mode isolated --wait", check=True)
                wait_until(lambda: len(call(box, "query")["slices"]) == 2)
            took = time_in(waker.job, "assert call('cuCtxSynchronize') == (0,)")
            added["into free room" if is_free else "in place of an idle job"].append(
                took - back - (0 if is_free else leave)
            )
    for how, times in added.items():
        yield Figure(
            f"Waking {how}: added to the driver's, median ms", statistics.median(times), most=50
        )
        yield Figure(f"Waking {how}: the most, ms", max(times), most=50)


def high_priority() -> Iterator[Figure]:
    def start(box: Machine, options: str | None, load: str) -> subprocess.Popen:
        prefix = ["gpuslice", "run", "--memory=1G", *options.split(), "--"] if options else []
        words = ["gpuslice-load", "--steps", *load.split()]
        return box.popen(*prefix, *words, stdout=subprocess.PIPE)

    def steps_of(process: subprocess.Popen) -> list[tuple[float, float]]:
        found = re.findall(r"^step (\S+) (\S+)$", process.communicate()[0], re.M)
        return [(float(began), float(ended)) for began, ended in found]

    server = "--kernel-time 250us --batch 20 --period 25ms --duration"
    with Machine(call_costs="real") as box:
        alone = statistics.median(b - a for a, b in steps_of(start(box, None, f"{server} 2s")))
        low = start(box, "--priority low", "--kernel-time 1ms --batch 100 --duration 9s")
        requests = steps_of(start(box, "--priority high", f"{server} 8s"))[20:]
        batches = [(a, b) for a, b in steps_of(low) if requests[0][0] < a and b < requests[-1][1]]
    name = "A server at high with no guarantee, beside low"
    median = statistics.median(b - a for a, b in requests)
    yield Figure(f"{name}: times alone", median / alone, most=1.2)
    share = 100 * 0.1 * len(batches) / (batches[-1][1] - batches[0][0])
    yield Figure("The low job beside it, % of the GPU", share, least=77.5)


def awake() -> Iterator[Figure]:
    """As bench/quota, but in a slice. The cases take turns, so that all see the same machine."""
    with Machine(gpus="1x80GiB") as box:
        in_slice = ["gpuslice", "run", "--memory=8G", "--mode=isolated"]
        prefixes = {
            "bare": [],
            "plain": [*in_slice, "--"],
            "opted in": [*in_slice, "--suspend-idle=1h", "--"],
        }
        if PEER:
            limit = (
                f"CUDA_DEVICE_MEMORY_LIMIT=8g CUDA_DEVICE_MEMORY_SHARED_CACHE={box.directory}/peer"
            )
            prefixes["peer"] = [
                "env",
                f"LD_PRELOAD={PEER}",
                f"CUDA_REDIRECT={PEER}",
                *limit.split(),
            ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        callers = {
            name: box.popen(*prefix, CALLS, "serve", **pipes) for name, prefix in prefixes.items()
        }

        def ask(name: str, command: str) -> float:
            print(command, file=callers[name].stdin, flush=True)
            return float(callers[name].stdout.readline())

        def compare(label: str, added: dict[str, float], most: float) -> Iterator[Figure]:
            yield Figure(f"{label} added in a plain slice", added["plain"])
            yield Figure(f"{label} added in one that opted in", added["opted in"])
            yield Figure("  over the plain slice's", added["opted in"] / added["plain"], most=2)
            if PEER:
                yield Figure(
                    "  over what the peer adds", added["opted in"] / added["peer"], most=most
                )

        for label, command, most in (
            ("Allocate and free 4 MiB: ns", f"pair {4 * MiB}", 1 / 8),
            ("Allocate and free 4 KiB: ns", f"pair {4 * KiB}", 1 / 8),
            ("cuMemGetInfo: ns", "query", 1 / 20),
        ):
            rounds = [{name: ask(name, command) for name in callers} for _ in range(200)]
            added = {
                name: statistics.median(r[name] - r["bare"] for r in rounds) for name in callers
            }
            yield from compare(label, added, most)

        if shutil.which("valgrind"):
            count = ["valgrind", "--tool=callgrind", "--toggle-collect=launch_many"]
            count += [f"--callgrind-out-file={box.directory}/profile", CALLS, "launch", 20_000]
            logs = {
                name: box.run(*prefix, *count, check=True).stderr
                for name, prefix in prefixes.items()
            }
            each = {
                name: int(re.findall(r"Collected : (\d+)", log)[0]) / 20_000
                for name, log in logs.items()
            }
            yield from compare(
                "A launch: instructions", {name: each[name] - each["bare"] for name in each}, 1 / 5
            )


def main() -> int:
    print("Suspending and priorities on the simulated driver.")
    parts = {part.__name__: part for part in (ten_servers, waking, high_priority, awake)}
    met = [figure.report() for name in sys.argv[1:] or parts for figure in parts[name]()]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
