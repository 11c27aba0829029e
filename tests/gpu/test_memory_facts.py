"""How the driver spends memory and NVML reports it, with no gpuslice. The simulator follows these.

They fail only where the quota library or the agent relies on an answer.
"""

import os
import shutil
import time

import pytest
from node import PROGRAMS
from support import GiB, KiB, MiB, Out


@pytest.fixture(autouse=True)
def _alone(node):
    node.require_room()
    node.require_idle()


def test_what_a_context_takes(node, record, answer):
    job = node.job()
    idle = node.memory()["used"]
    job.eval("import time; began = time.monotonic()")
    job.ok("cuInit", 0)
    record(init_seconds=job.eval("round(time.monotonic() - began, 3)"))
    record(used_when_idle=idle, used_after_init=node.memory()["used"])
    record(listed_after_init=job.pid in node.processes())
    job.eval("began = time.monotonic()")
    job.init()
    record(context_seconds=job.eval("round(time.monotonic() - began, 3)"))
    record(cuda=dict(zip(("free", "total"), job.meminfo())), nvml=node.memory())
    answer("context_size", node.held_by(job))
    node.job().init()
    record(with_two={"used": node.memory()["used"], "listed": list(node.processes().values())})
    assert sum(node.processes().values()) <= node.memory()["used"]


def test_what_each_call_takes(node, record):
    job = node.driver().init()

    def growth(step):
        listed, used = node.held_by(job), node.memory()["used"]
        step()
        job.ok("cuCtxSynchronize")
        return {"listed": node.held_by(job) - listed, "used": node.memory()["used"] - used}

    def allocate(size, count):
        return lambda: [job.alloc(size) for _ in range(count)]

    def touch_managed():
        job.ok("cuMemsetD8_v2", job.ok("cuMemAllocManaged", Out(), 256 * MiB, 1), 0, 256 * MiB)

    ptx = (PROGRAMS / "spin.ptx").read_text()
    steps = {
        "1 byte": allocate(1, 1),
        "16 x 512 KiB": allocate(512 * KiB, 16),
        "8 x 1 MiB": allocate(MiB, 8),
        "8 x (1 MiB + 1)": allocate(MiB + 1, 8),
        "8 x 3 MiB": allocate(3 * MiB, 8),
        "1 MiB from a pool": lambda: job.ok("cuMemAllocAsync", Out(), MiB, 0),
        "40 MiB more from it": lambda: job.ok("cuMemAllocAsync", Out(), 40 * MiB, 0),
        "a module": lambda: job.eval(f"spin = Kernel({ptx!r}, 'gpuslice_spin')"),
        "its first launch": lambda: job.eval("spin.launch(0)"),
        "100 modules": lambda: job.eval(
            f"_ = [Kernel({ptx!r}, 'gpuslice_spin') for _ in range(100)]"
        ),
        "1,000 graphs of 10": lambda: job.eval("graphs = [spin.graph(10) for _ in range(1000)]"),
        "their first launches": lambda: job.eval(
            "for graph in graphs: cuda.cuGraphLaunch(graph, spin.stream)"
        ),
        "a stack of 2 KiB": lambda: job.ok("cuCtxSetLimit", 0, 2 * KiB),
        "256 MiB managed, untouched": lambda: job.ok("cuMemAllocManaged", Out(), 256 * MiB, 1),
        "256 MiB managed, touched": touch_managed,
    }
    taken = {}
    for name, step in steps.items():
        taken[name] = growth(step)
        record(**taken)
    assert taken["8 x 3 MiB"]["listed"] <= 8 * 4 * MiB, "blocks are larger than 2 MiB"


def test_how_long_a_dead_process_keeps_its_memory(node, record):
    job = node.job().init()
    job.alloc(4 * GiB)
    below = node.memory()["used"] - 4 * GiB + MiB
    node.held_by(job)
    died = time.monotonic()
    job.process.kill()
    unlisted, returned = node.ask("watch_exit", job.pid, below)
    assert unlisted and returned
    record(unlisted_after=round(unlisted - died, 3), returned_after=round(returned - died, 3))
    assert returned - died < 3, "the agent waits for 3 s"


def test_what_nvml_lists_in_a_pid_namespace(node, answer):
    if os.geteuid() != 0 or not shutil.which("unshare"):
        pytest.skip("needs root and unshare")
    neighbour = node.job().init()
    job = node.driver("unshare", "-pf", "--mount-proc").init()
    job.alloc(256 * MiB)
    outside = node.ask("processes", "Compute")
    answer(
        "pids_in_a_namespace",
        {
            "own_pid": job.pid,
            "neighbour": neighbour.pid,
            "inside": job.eval(f"processes({node.uuid!r}, 'Compute')"),
            "outside": outside,
        },
    )
    assert job.pid == 1
