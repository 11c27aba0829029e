"""Suspending a job, by hand and on demand."""

import hashlib
import random
import time

import pytest
from node import require_package
from support import GiB, MiB, Out, agent

PATTERN = "random.Random(1).randbytes(64 << 20)"


def suspend(node):
    began = time.monotonic()
    result = node.run("gpuslice", "suspend", "test")
    if "no checkpoints" in result.stderr:
        pytest.skip("this driver has no checkpoint calls")
    assert result.returncode == 0, result.stderr
    return time.monotonic() - began


def test_memory_holds_the_same_bytes_after_a_round_trip(node, record):
    job = node.driver(*node.slice("--memory 3G --compute 50% --suspendable")).init()
    address = job.alloc(GiB)
    job.eval(f"import hashlib, random; data = {PATTERN}; seen = c.create_string_buffer(len(data))")
    job.eval(f"""
for at in range(0, len(data), {MiB}):  # The simulator keeps no larger piece.
    assert call('cuMemcpyHtoD_v2', {address} + at, data[at : at + {MiB}], {MiB}) == (0,)""")
    used = node.memory()["used"]

    record(seconds_out=suspend(node))
    agent.wait_until(lambda: node.memory()["used"] < used - GiB, "the memory to be freed")
    job.send(f"call('cuMemcpyDtoH_v2', seen, {address}, len(data))")
    assert not job.answered(0.5)
    began = time.monotonic()
    node.run("gpuslice", "resume", "test", check=True)
    record(seconds_in=time.monotonic() - began)
    assert job.receive() == (0,)
    expected = hashlib.sha256(random.Random(1).randbytes(64 * MiB)).hexdigest()
    assert job.eval("hashlib.sha256(seen.raw).hexdigest()") == expected
    assert job.try_alloc(2 * GiB) == 2, "the cap still holds"
    job.ok("cuMemAlloc_v2", Out(), GiB)


def test_pytorch_wakes_on_demand(node, record):
    """NVIDIA's runtime and libraries also make calls by private ways, which must not hang."""
    require_package("torch")
    node.require_idle()
    job = node.framework("pytorch", *node.slice("--memory 3G --suspend-idle 1s"))
    job.eval("train(3)")
    suspend(node)
    node.run("gpuslice", "resume", "test", check=True)
    for step in "kept.tolist() == [3, 1, 4]", "train(3)", "train(3, graphs=True)":
        job.eval("kept = torch.tensor([3, 1, 4]).cuda()")
        agent.run(node, "--wait=30s", check=True)  # for the whole GPU
        assert agent.slices(node)["test"]["state"] == "suspended"
        began = time.monotonic()
        assert job.eval(step)
        record(**{step: time.monotonic() - began})
