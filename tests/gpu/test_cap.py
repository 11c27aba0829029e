"""The memory cap, judged by what NVML says outside the slice."""

import os
import shutil
import struct

import pytest
from support import LIB, GiB, MiB, Out, agent, wait_until

CAP = 2 * GiB
PIECE = 64 * MiB
OUT_OF_MEMORY = 2
ON_THE_GPU = struct.pack("4iQ8x", 1, 0, 1, 0, 0)
FLOATS = struct.pack("2Q2I", 4096, 4096, 0x20, 1)

WAYS = {
    "plain": (("cuMemAlloc_v2", Out(), PIECE), "cuMemFree_v2"),
    "pitched": (("cuMemAllocPitch_v2", Out(), Out(), MiB - 100, 64, 4), "cuMemFree_v2"),
    "pooled": (("cuMemAllocAsync", Out(), PIECE, 0), "cuMemFree_v2"),
    "physical": (("cuMemCreate", Out(), PIECE, ON_THE_GPU, 0), "cuMemRelease"),
    "array": (("cuArrayCreate_v2", Out(), FLOATS), "cuArrayDestroy"),
    "managed": (("cuMemAllocManaged", Out(), PIECE, 1), "cuMemFree_v2"),
}


def fill(job, request=WAYS["plain"][0]):
    """Allocates until it is refused. If the cap is broken, it stops one piece past it."""
    handles = []
    while (outcome := job.call(*request))[0] == 0:
        handles.append(outcome[1])
        assert len(handles) * PIECE <= CAP, "the job has passed its cap"
    assert outcome[0] == OUT_OF_MEMORY
    return handles


def test_every_way_to_allocate_stops_at_the_cap(node, mode, record):
    job = node.job(*node.slice(f"--memory 2G --mode {mode}")).init()
    for way, (request, free) in WAYS.items():
        room = job.meminfo()[0]
        handles = fill(job, request)
        charged = node.charged()["memory_used"]
        record(**{way: {"room": room, "got": len(handles) * PIECE, "charged": charged}})
        assert room - 2 * PIECE < len(handles) * PIECE <= room, way
        assert CAP - 2 * PIECE < charged <= CAP, way
        for handle in handles:
            job.ok(free, handle)
        job.ok("cuCtxSynchronize")
        assert job.meminfo()[0] > room - PIECE, way
    assert node.charged()["refusals"] >= len(WAYS)


def test_the_charge_is_what_the_driver_holds(node, mode, record):
    job = node.job(*node.slice(f"--memory 2G --mode {mode}")).init()
    steps = {
        "a context": lambda: None,
        "small allocations": lambda: [job.alloc(size) for size in [1, 700, 300_000, MiB] * 20],
        "odd sizes": lambda: [job.alloc(size) for size in [MiB + 1, 5 * MiB - 1] * 10],
        "a pool": lambda: job.ok("cuMemAllocAsync", Out(), 3 * MiB, 0),
        "the rest": lambda: fill(job),
    }
    for name, step in steps.items():
        step()
        charged, held = CAP - job.meminfo()[0], node.held_by(job)
        record(**{name: {"charged": charged, "held": held}})
        assert abs(charged - held) <= 8 * MiB, name
        assert held <= CAP


def test_processes_share_a_cap_and_a_dead_one_gives_its_part_back(node, mode):
    first = node.job(*node.slice(f"--memory 3G --mode {mode}")).init()
    first.alloc(GiB)
    second = node.job(*node.beside(first)).init()
    assert second.try_alloc(3 * GiB // 2 + 256 * MiB) == OUT_OF_MEMORY
    second.alloc(256 * MiB)
    before = first.meminfo()[0]
    assert second.exit() == 0
    assert first.meminfo()[0] > before + 256 * MiB


def test_a_running_job_can_be_given_more(node, mode):
    job = node.job(*node.slice(f"--memory 2G --mode {mode}")).init()
    assert job.try_alloc(CAP) == OUT_OF_MEMORY
    node.run("gpuslice", "set", "test", "--memory", "4G", check=True)
    job.alloc(CAP)
    assert job.meminfo()[1] == 4 * GiB


def test_a_stack_that_does_not_fit_is_refused(node):
    job = node.job(*node.slice("--memory 2G --mode isolated")).init()
    fill(job)
    stack = 0
    assert job.status("cuCtxSetLimit", stack, 8192) == OUT_OF_MEMORY
    assert node.held_by(job) <= CAP


def test_hamis_variables_cap_a_job_with_no_agent(node, tmp_path):
    node.require_room()
    variables = {
        "LD_PRELOAD": LIB / "libgpuslice-quota.so",
        "CUDA_DEVICE_MEMORY_LIMIT": "2g",
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": tmp_path / "cache",
    }
    job = node.job(env=variables).init()
    assert job.meminfo()[1] == CAP
    fill(job)
    assert CAP - 2 * PIECE < node.held_by(job) <= CAP


def test_a_job_in_a_pid_namespace_is_capped_and_counted_once(node, record):
    if os.geteuid() != 0 or not shutil.which("unshare"):
        pytest.skip("needs root and unshare")
    node.require_idle()
    prefix = [*node.slice("--memory 2G --mode isolated"), "unshare", "-pf", "--mount-proc"]
    job = node.job(*prefix).init()
    fill(job)
    # The agent gives unexplained memory some seconds to drain before it calls it somebody else's.
    with pytest.raises(TimeoutError):
        wait_until(
            lambda: (
                agent.slices(node)["test"].get("warnings")
                or node.charged()["memory_used"] > CAP
                or node.listed()["memory_unmanaged"] > 256 * MiB
            ),
            timeout=4,
        )
    record(charged=node.charged())
    assert node.charged()["memory_used"] > CAP - 2 * PIECE
