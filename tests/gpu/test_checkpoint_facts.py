"""The driver's checkpoint calls, on the suite's own processes and with no gpuslice."""

import os
import struct
import time

import pytest
from node import PROGRAMS
from support import NOBODY, GiB, Out

NOT_SUPPORTED = 801


def step(job, name, pid=None, timeout_ms=0):
    arguments = struct.pack("I60x", timeout_ms)
    return job.status(f"cuCheckpointProcess{name}", pid or job.pid, arguments)


def state(job):
    return job.ok("cuCheckpointProcessGetState", job.pid, Out("i"))


@pytest.fixture
def job(node):
    node.require_idle()
    job = node.driver().init()
    if not job.eval("hasattr(cuda.raw, 'cuCheckpointProcessLock')"):
        pytest.skip("this driver has no checkpoint calls")
    if job.status("cuCheckpointProcessGetState", job.pid, Out("i")) == NOT_SUPPORTED:
        pytest.skip("this GPU does not support checkpoints")
    return job


def test_a_process_suspends_itself(node, job, record, answer):
    times = {}
    for gibibytes in (1, 2):
        address = job.alloc(GiB)
        job.ok("cuMemsetD8_v2", address, 7, GiB)
        job.ok("cuCtxSynchronize")
        times[f"{gibibytes} GiB"] = seconds = {}
        for name in ("Lock", "Checkpoint", "Restore", "Unlock"):
            began = time.monotonic()
            assert step(job, name) == 0, name
            seconds[name] = round(time.monotonic() - began, 3)
            if name == "Checkpoint":
                record(listed_while_suspended=job.pid in node.processes(), state=state(job))
        answer("checkpoint_times", times)
        assert job.ok("cuMemcpyDtoH_v2", Out("B"), address + GiB - 1, 1) == 7


def test_a_lock_that_times_out(job, answer):
    job.eval(f"spin = Kernel({(PROGRAMS / 'spin.ptx').read_text()!r}, 'gpuslice_spin')")
    job.eval("spin.launch(1_000_000_000)")
    began = time.monotonic()
    result = step(job, "Lock", timeout_ms=100)
    seconds = round(time.monotonic() - began, 3)
    answer("checkpoint_lock_timeout", {"result": result, "seconds": seconds, "state": state(job)})
    assert result != 0 or step(job, "Unlock") == 0
    job.eval("spin.wait()")


def test_who_may_lock_another_process(node, job, answer):
    def attempt(caller_uid, target):
        caller = node.driver()
        caller.eval(f"cuda.raw and os.setuid({caller_uid})")
        result = step(caller, "Lock", target.pid, 2000)
        assert result != 0 or step(caller, "Unlock", target.pid) == 0
        return result

    results = {"the same user" if os.geteuid() else "root": attempt(os.geteuid(), job)}
    if os.geteuid() == 0:
        results["another user"] = attempt(NOBODY, job)
        theirs = node.driver()
        # A change of user makes a process undumpable, as one that the user started would not be.
        theirs.eval(f"cuda.raw and os.setuid({NOBODY}); c.CDLL(None).prctl(4, 1, 0, 0, 0)")
        results["the same user"] = attempt(NOBODY, theirs.init())
    answer("checkpoint_permission", results)
    assert state(job) == 0


def test_locking_an_mps_client(node, job, answer):
    """No checkpoint is tried: what one does to a server and its other clients is not documented."""
    node.require_mps()
    client = node.job(*node.slice("--memory 2G --mode overlap")).init()
    result = step(client, "Lock", timeout_ms=2000)
    answer("checkpoint_under_mps", {"lock": result})
    assert result != 0 or step(client, "Unlock") == 0
    client.alloc(1)
