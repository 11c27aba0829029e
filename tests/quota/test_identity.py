"""The library finds its own process and GPU in NVML, whatever the numbering."""

import contextlib
import os
import socket
import struct
import threading
import time

import pytest
from support import GiB, MiB, Out, require_root, wait_until

OOM = 2
OFFSET = 5_000_000  # Above every real PID.
CONTEXT = 400 * MiB  # Unlike the library's estimate.
AWKWARD = {"gpus": "2x16GiB", "cuda_order": "reversed", "context_memory": CONTEXT}
ON_DEVICE_0 = struct.pack("4i16x", 1, 0, 1, 0)
AMBIGUOUS = "cannot tell from NVML"


@contextlib.contextmanager
def agent(directory, offset):
    """Answers on a slice's PID socket."""
    home = os.open(directory, os.O_PATH)  # The path may be too long for a socket's address.
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"/proc/self/fd/{home}/pid.sock")
    os.close(home)
    listener.listen(64)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller:
                    credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    caller.send(struct.pack("Ii", 1, struct.unpack("3i", credentials)[0] + offset))

    thread = threading.Thread(target=serve)
    thread.start()
    with listener:
        yield
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


def nvml_memory(job, uuid):
    job.ok("nvmlInit_v2")
    device = job.ok("nvmlDeviceGetHandleByUUID", uuid, Out())
    total, _, used = job.ok("nvmlDeviceGetMemoryInfo", device, Out("3Q"))
    return total, used


def fill_exactly(machine, job, ordinal, uuid, cap):
    """Shows that this CUDA device is that GPU, with that cap and one context charged to it."""
    assert job.uuids()[ordinal] == uuid
    job.init(ordinal)
    assert job.meminfo() == (cap - CONTEXT, cap)
    assert nvml_memory(job, uuid) == (cap, CONTEXT)
    job.alloc(cap - CONTEXT)
    assert job.try_alloc(1) == OOM
    assert machine.held(machine.uuids().index(uuid), job.pid) == cap


def contexts_of(machine, job):
    (process,) = (p for p in machine.inspect()["processes"] if p["pid"] == job.pid)
    return sum(gpu["contexts"] for gpu in process["gpus"])


ORDERS = [(0,), (1,), (1, 0), (0, 1)]


@pytest.mark.parametrize("helper", ["agent", "no agent", "wrong agent"])
@pytest.mark.parametrize("by_uuid", [False, True])
@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_a_slice_charges_the_right_gpu_and_pid(order, by_uuid, helper, machine, new_slice):
    host = machine(**AWKWARD, pid_offset=OFFSET)
    caps = [GiB, 2 * GiB]
    sliced = new_slice(host, caps, gpus=(0, 1))
    host.job().init(0).init(1).alloc(GiB)
    visible = ",".join(sliced.uuids[index] if by_uuid else str(index) for index in order)
    job = sliced.job(CUDA_VISIBLE_DEVICES=visible)
    offset = OFFSET if helper == "agent" else 0
    with contextlib.nullcontext() if helper == "no agent" else agent(sliced.directory, offset):
        for ordinal, index in reversed(list(enumerate(order))):
            fill_exactly(host, job, ordinal, sliced.uuids[index], caps[index])
    mask = sum(1 << index for index in order)
    process = {"nvml_pid": job.pid + OFFSET, "context_mask": mask}
    assert sliced.usage()["processes"] == {job.pid: process}
    assert contexts_of(host, job) == len(order)
    assert AMBIGUOUS not in sliced.stderr()


@pytest.mark.parametrize("by_uuid", [False, True])
@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_hamis_limits_go_by_cuda_ordinal(order, by_uuid, machine, hami):
    host = machine(**AWKWARD, pid_offset=OFFSET)
    in_cuda_order = host.job().uuids()
    visible = ",".join(in_cuda_order[index] if by_uuid else str(index) for index in order)
    limits = {"CUDA_DEVICE_MEMORY_LIMIT": "1g", "CUDA_DEVICE_MEMORY_LIMIT_1": "2g"}
    limited = hami(host, **limits, CUDA_VISIBLE_DEVICES=visible, LIBCUDA_LOG_LEVEL=3)
    job = limited.job()
    for ordinal, index in reversed(list(enumerate(order))):
        cap = (ordinal + 1) * GiB
        fill_exactly(host, job, ordinal, in_cuda_order[index], cap)
        assert nvml_memory(limited.job(), in_cuda_order[index]) == (cap, cap)
    assert contexts_of(host, job) == len(order)
    assert f"NVML lists this process as {job.pid + OFFSET}" in limited.stderr()


def test_the_process_is_found_whatever_the_size_of_v3_records(machine, new_slice):
    host = machine(**AWKWARD, pid_offset=OFFSET, nvml_long_records=1)
    sliced = new_slice(host, GiB)
    host.job(env={"CUDA_VISIBLE_DEVICES": sliced.uuids[0]}).init()
    fill_exactly(host, sliced.job(), 0, sliced.uuids[0], GiB)
    assert AMBIGUOUS not in sliced.stderr()


def start_together(sliced, count):
    """The others' contexts all appear between the first one's two looks at NVML's list."""
    jobs = [sliced.job() for _ in range(count)]
    for job in jobs:
        job.ok("cuInit", 0)
    sliced.machine.set(context_time="1s")
    for job in jobs:
        job.start("cuDevicePrimaryCtxRetain", Out(), 0)
        time.sleep(0.1)  # If the last to begin finished first, each could rule out the rest.
    for job in jobs:
        result, context = job.receive()
        assert result == 0
        job.ok("cuCtxSetCurrent", context)
    return jobs


def test_the_agent_tells_apart_processes_that_start_together(machine, new_slice):
    sliced = new_slice(machine(pid_offset=OFFSET), 4 * GiB)
    with agent(sliced.directory, OFFSET):
        jobs = start_together(sliced, 4)
    found = {pid: process["nvml_pid"] for pid, process in sliced.usage()["processes"].items()}
    assert found == {job.pid: job.pid + OFFSET for job in jobs}


@pytest.mark.parametrize("context", [0, CONTEXT])
def test_ambiguity_gives_one_warning_and_keeps_the_cap(context, machine, new_slice):
    sliced = new_slice(machine(pid_offset=OFFSET, context_memory=context), 4 * context + 100 * MiB)
    jobs = start_together(sliced, 4)
    assert 1 <= sliced.stderr().count(AMBIGUOUS) <= 4
    for job in jobs:
        job.alloc(24 * MiB)
    assert jobs[0].try_alloc(6 * MiB) == OOM
    assert sliced.used() == sliced.machine.held()
    for pid, process in sliced.usage()["processes"].items():
        assert process["nvml_pid"] in (0, pid + OFFSET)


def test_the_agent_sees_an_estimate_before_the_context_exists(machine, new_slice):
    sliced = new_slice(machine(context_memory=0), GiB)
    first, second = sliced.job(), sliced.job()
    second.ok("cuInit", 0)
    sliced.machine.set(context_time="100s")
    first.send("call('cuInit', 0), call('cuDevicePrimaryCtxRetain', {'layout': 'Q'}, 0)")
    wait_until(lambda: sliced.used() == 300 * MiB)
    second.ok("cuMemCreate", Out(), GiB, ON_DEVICE_0, 0)


def test_memory_from_before_the_first_context_does_not_hide_the_process(machine, new_slice):
    sliced = new_slice(machine(context_memory=CONTEXT, pid_offset=OFFSET), GiB)
    job = sliced.job()
    job.ok("cuInit", 0)
    job.ok("cuMemCreate", Out(), 100 * MiB, ON_DEVICE_0, 0)
    job.init()
    assert sliced.used() == CONTEXT + 100 * MiB


def test_with_no_nvml_the_stated_estimate_is_charged(machine, new_slice):
    sliced = new_slice(machine(context_memory=CONTEXT, nvml_init_failures=10**6), 2 * GiB)
    job = sliced.job().init()
    job.ok("cuCtxCreate_v2", Out(), 0, 0)
    assert job.meminfo() == (2 * GiB - 600 * MiB, 2 * GiB)
    assert job.try_alloc(2 * GiB - 598 * MiB) == OOM
    assert sliced.stderr().count(AMBIGUOUS) == 1


def test_a_passing_nvml_failure_is_not_remembered(machine, new_slice):
    sliced = new_slice(machine(context_memory=CONTEXT, nvml_init_failures=1), GiB)
    watcher = sliced.job()
    assert watcher.status("nvmlInit_v2") != 0
    assert nvml_memory(watcher, sliced.uuids[0]) == (GiB, 0)
    sliced.machine.set(nvml_init_failures=1)
    sliced.job().init()
    assert sliced.used() == CONTEXT


def test_the_process_is_found_later_if_nvml_was_down_for_its_first_context(machine, new_slice):
    costs = {"context_memory": CONTEXT, "module_memory": 100 * MiB}
    sliced = new_slice(machine(**costs, pid_offset=OFFSET, nvml_init_failures=10**6), GiB)
    with agent(sliced.directory, OFFSET):
        job = sliced.job().init()
        sliced.machine.set(nvml_init_failures=0)
        job.kernel()
    assert sliced.used() == sliced.machine.held() == CONTEXT + 100 * MiB


def test_a_silent_agent_delays_nothing_for_long(machine, new_slice):
    sliced = new_slice(machine(pid_offset=OFFSET), GiB)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(sliced.directory / "pid.sock"))
        listener.listen()
        job = sliced.job().init()
    assert sliced.usage()["processes"][job.pid]["nvml_pid"] == job.pid + OFFSET


@pytest.mark.parametrize("pids", ["host", "namespace"])
def test_processes_with_one_pid_in_different_namespaces_are_told_apart(pids, machine, new_slice):
    require_root()
    sliced = new_slice(machine(context_memory=CONTEXT, nvml_pids=pids), GiB)
    first, second = (sliced.job("unshare", "--pid", "--kill-child").init() for _ in range(2))
    assert first.pid == second.pid == 1
    processes = sliced.usage()["processes"]
    expected = list(processes) if pids == "host" else [1, 1]
    assert [process["nvml_pid"] for process in processes.values()] == expected
    assert second.meminfo() == (GiB - 2 * CONTEXT, GiB)
    first.process.kill()
    wait_until(lambda: second.meminfo() == (GiB - CONTEXT, GiB))
    assert sliced.job("unshare", "--pid", "--kill-child").init().pid == 1
    assert sliced.used() == 2 * CONTEXT
