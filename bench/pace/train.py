"""Runs the hardware suite's PyTorch workloads in turn, and prints when their steps began and ended.

    train.py DIRECTORY PROCESSES SECONDS NAME[,NAME...]

So many processes are given the same directory, and start each workload together. The workload `ddp`
needs two, and a GPU for each. In `alternating` the processes take turns at the small eager step, so
that each has the GPU to itself and all see the same changes in the CPU's speed.
"""

from __future__ import annotations

import itertools
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any, Callable

import torch

PROGRAM = runpy.run_path(str(Path(__file__).resolve().parents[2] / "tests/gpu/programs/pytorch.py"))
TURN = 0.2


def take_number(directory: Path, name: str) -> int:
    for number in range(100):
        try:
            (directory / f"{name}-{number}").mkdir()
        except FileExistsError:
            continue
        return number
    raise RuntimeError(f"{directory} is in use")


def wait_for_all(directory: Path, name: str, processes: int) -> None:
    take_number(directory, name)
    deadline = time.monotonic() + 120
    while not (directory / f"{name}-{processes - 1}").exists():
        if time.monotonic() > deadline:
            sys.exit("train.py: another process did not start")
        time.sleep(0.005)


def wait_for_turn(rank: int, processes: int) -> None:
    into_turn = (time.monotonic() - rank * TURN) % (processes * TURN)
    if into_turn > TURN * 0.8:  # The rest is for the last step to end in.
        time.sleep(processes * TURN - into_turn)


def data_parallel(directory: Path, rank: int) -> Callable[[], Any]:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "nccl", f"file://{directory}/store", world_size=2, rank=rank
    )
    wrap = torch.nn.parallel.DistributedDataParallel
    step: Callable[[], Any] = PROGRAM["Trainer"](
        width=1024, layers=4, batch=8, length=512, wrap=wrap
    ).step
    return step


def main() -> None:
    directory, processes, seconds = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    rank = take_number(directory, "rank")
    for place, name in enumerate(sys.argv[4].split(",")):
        workload = "eager" if name == "alternating" else name
        step = data_parallel(directory, rank) if name == "ddp" else PROGRAM["workload"](workload)
        for _ in range(3):
            step()
        torch.cuda.synchronize()
        wait_for_all(directory, f"ready{place}", processes)
        end = time.monotonic() + seconds
        last = directory / f"last{place}"
        for count in itertools.count():
            if name == "alternating":
                wait_for_turn(rank, processes)
            began = time.monotonic()
            # A rank names the last step before it runs it, and so before the other can finish it.
            if began > end and name == "ddp" and rank == 0:
                last.write_text(str(count))
            step()
            torch.cuda.synchronize()
            print(f"{name} {began:.6f} {time.monotonic():.6f}")
            if (last.exists() and last.read_text() == str(count)) if name == "ddp" else began > end:
                break
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
