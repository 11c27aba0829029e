"""Paced jobs on a simulated machine.

No test here depends on how fast the machine is. A limit is shown by a least time that some work
must take, which load can only lengthen, and liveness by finishing within a generous deadline.
"""

import contextlib
import struct
from pathlib import Path
from typing import Any

from support import LIB, Job, Machine, Out

MS = 1_000_000
FIRST_BUSY_NS = 3200
NON_BLOCKING = 1
GLOBAL, THREAD_LOCAL, RELAXED = range(3)

PRELUDE = """
import threading, time

def must(name, *arguments):
    result, *values = call(name, *arguments)
    assert result == 0, f"{name} returned {result}"
    return values[0] if values else None

def launch(kernel, *parameters, stream=0):
    must("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, list(parameters), None)

def seconds(count, step):
    began = time.monotonic()
    for _ in range(count):
        step()
    must("cuCtxSynchronize")
    return time.monotonic() - began

def in_thread(step):
    def run():
        must("cuCtxSetCurrent", context)
        step()
        done.set()
    done = threading.Event()
    threading.Thread(target=run, daemon=True).start()
    return done
"""


def prepare(job: Job, device: int = 0) -> Job:
    """Gives the job a context, PRELUDE's functions, and the kernels `spin` and `meet`."""
    job.init(device)
    job.spin = job.kernel()
    job.meet = job.kernel("sim_meet")
    job.eval(PRELUDE)
    job.eval(f"context, spin, meet = {job.context}, {job.spin}, {job.meet}")
    return job


def hami_variables(cache: Path, **variables: Any) -> dict[str, Any]:
    preload = LIB / "libgpuslice-quota.so"
    return {"LD_PRELOAD": preload, "CUDA_DEVICE_MEMORY_SHARED_CACHE": cache, **variables}


def limited(machine: Machine, cache: Path, percent: int, device: int = 0, **options: Any) -> Job:
    """A process with no agent. Those that are given the same `cache` are one job."""
    env = hami_variables(cache, CUDA_DEVICE_SM_LIMIT=percent)
    return prepare(machine.job(env=env, **options), device)


def in_slice(machine: Machine, name: str, *options: str, **popen: Any) -> Job:
    run = ("gpuslice", "run", "--name", name, "--mode", "isolated", "--memory", "2G")
    job = prepare(machine.job(*run, *options, "--", **popen))
    job.slice_directory = job.eval("os.environ['GPUSLICE_SLICE']")
    return job


def least_seconds(work_ms: float, percent: float) -> float:
    """How long that much work takes, less what a job may have saved and may owe at the end."""
    least = (work_ms - 40) / percent / 10
    assert least > 2 * work_ms / 1000, "so little work could take as long with no limit"
    return least


def books(job: Job) -> dict[str, int]:
    """Nanoseconds from the first GPU's record in a slice's ledger: see ledger/layout.h."""
    ledger = Path(job.slice_directory) / "ledger"
    busy, held, balance = struct.unpack_from("qq64xq", ledger.read_bytes(), FIRST_BUSY_NS)
    return {"balance": balance, "busy": busy, "held": held}


def spin_for(job: Job, work_ms: int, stream: int = 0) -> float:
    """Runs kernels of 2 ms, and returns how many seconds they took."""
    return job.eval(f"seconds({work_ms // 2}, lambda: launch(spin, {2 * MS}, stream={stream}))")


def new_stream(job: Job, flags: int = NON_BLOCKING) -> int:
    return job.ok("cuStreamCreate", Out(), flags)


def graph_of(job: Job, nanoseconds: int) -> int:
    stream = new_stream(job)
    job.ok("cuStreamBeginCapture_v2", stream, GLOBAL)
    assert job.launch(job.spin, nanoseconds, stream=stream) == 0
    graph = job.ok("cuStreamEndCapture", stream, Out())
    return job.ok("cuGraphInstantiateWithFlags", Out(), graph, 0)


def launch_config() -> bytes:
    """A CUlaunchConfig for one thread on the null stream."""
    return struct.pack("7IPPI4x", 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)


def has_pacer_thread(job: Job) -> bool:
    for task in Path(f"/proc/{job.pid}/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has just ended.
            if (task / "comm").read_text() == "gpuslice-pacer\n":
                return True
    return False
