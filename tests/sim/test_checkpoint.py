"""The checkpoint calls, as NVIDIA documents them and as their users report."""

import struct
import time

import pytest
from support import NOBODY, GiB, Out, require_root

RUNNING, LOCKED, CHECKPOINTED, FAILED = range(4)
OUT_OF_MEMORY, OPERATING_SYSTEM, ILLEGAL_STATE, NOT_SUPPORTED = 2, 304, 401, 801


def steps(job, names, pid=None, timeout_ms=0):
    arguments = struct.pack("I60x", timeout_ms)
    return [job.status(f"cuCheckpointProcess{n}", pid or job.pid, arguments) for n in names.split()]


def state(job):
    return job.ok("cuCheckpointProcessGetState", job.pid, Out("i"))


def test_each_step_needs_its_state_and_the_gpu_is_free_in_between(machine):
    m = machine()
    job = m.job().init()
    job.alloc(GiB)
    held = m.held()
    for step, after in ("Lock", 1), ("Checkpoint", 2), ("Restore", 1), ("Unlock", 0):
        allowed = {RUNNING: "Lock", LOCKED: "Checkpoint Unlock", CHECKPOINTED: "Restore"}[
            state(job)
        ]
        for other in {"Lock", "Checkpoint", "Restore", "Unlock"} - set(allowed.split()):
            assert steps(job, other) == [ILLEGAL_STATE]
        assert (steps(job, step), state(job)) == ([0], after)
        assert m.held() == (0 if after == CHECKPOINTED else held)
        assert (job.pid in job.nvml_processes()) == (after != CHECKPOINTED)


def test_a_call_waits_until_another_process_unlocks(machine):
    m = machine(checkpoint_permission="same_user")
    job, other = m.job().init(), m.job()
    assert steps(other, "Lock Checkpoint Restore", job.pid) == [0, 0, 3], "it needs cuInit"
    job.start("cuCtxSynchronize")
    assert not job.answered(0.1)
    assert steps(other.init(), "Restore Unlock", job.pid) == [0, 0]
    assert job.receive() == (0,)


def test_by_default_only_root_may_lock_another_process(machine):
    require_root()
    m = machine()
    job, other = m.job().init(), m.job().init()
    other.eval(f"os.setuid({NOBODY})")
    assert steps(other, "Lock", job.pid) == [OPERATING_SYSTEM]


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_restore_that_finds_no_room_is_the_last(machine, repeatable):
    m = machine(restore_is_repeatable=repeatable)
    job, other = m.job().init(), m.job().init()
    job.alloc(10 * GiB)
    steps(job, "Lock Checkpoint")
    address = other.alloc(10 * GiB)
    assert steps(job, "Restore") == [OUT_OF_MEMORY]
    other.free(address)
    expected = ([0, 0], RUNNING) if repeatable else ([OPERATING_SYSTEM, ILLEGAL_STATE], FAILED)
    assert (steps(job, "Restore Unlock"), state(job)) == expected


def test_a_lock_waits_for_running_work_until_its_timeout(machine):
    m = machine(checkpoint_lock_timeout=999)
    job = m.job().init()
    job.launch(job.kernel(), 60_000_000_000)
    assert (steps(job, "Lock", timeout_ms=20), state(job)) == ([999], RUNNING)
    m.set(checkpoint_lock_awaits="calls")
    assert steps(job, "Lock", timeout_ms=20) == [0]


def test_what_cannot_be_checkpointed(machine):
    m = machine()
    managed, exporter, importer = (m.job().init() for _ in range(3))
    managed.ok("cuMemAllocManaged", Out(), GiB, 1)
    handle = exporter.ok("cuIpcGetMemHandle", Out("64s"), exporter.alloc(GiB))
    importer.eval(f"""
class Handle(ctypes.Structure): _fields_ = [("words", ctypes.c_uint64 * 8)]
assert call("cuIpcOpenMemHandle_v2", {Out()!r}, Handle.from_buffer_copy({handle!r}), 1)[0] == 0""")
    assert steps(managed, "Lock Checkpoint Unlock") == [0, NOT_SUPPORTED, 0]
    assert steps(exporter, "Lock Checkpoint Unlock") == [0, NOT_SUPPORTED, 0]
    assert steps(importer, "Lock Checkpoint Restore") == [0, 0, OPERATING_SYSTEM]
    m.set(driver_version=12060)
    assert steps(managed, "Lock") == [NOT_SUPPORTED]


def test_with_real_costs_a_move_takes_as_long_as_reported(machine):
    m = machine(context_memory=0)
    job = m.job().init()
    job.alloc(GiB)
    m.set(call_costs="real")
    for names, least in ("Lock Checkpoint", 0.13 + 0.34), ("Restore", 0.15 + 0.19):
        began = time.monotonic()
        assert not any(steps(job, names))
        assert time.monotonic() - began >= least
