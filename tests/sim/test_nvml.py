"""The simulated NVML is as awkward about processes as real ones are."""

import struct
import subprocess

import pytest
from support import GiB, MiB, Out, nvml, require_root, wait_until
from support.nvml import CONTAINER, CONTAINER_WITH_INIT, entries

CONTEXT, GAP = 300 * MiB, 8 * MiB
UNAVAILABLE = 2**64 - 1
NOT_SUPPORTED, UNKNOWN = 3, 999


def in_use(job):
    return job.ok("nvmlDeviceGetMemoryInfo_v2", job.nvml_device(), Out("I4Q", 2 << 24 | 40))[4]


@pytest.mark.parametrize("module", ["host", "namespace_zero", "namespace"])
def test_the_pids_depend_on_who_asks_and_on_the_kernel_module(module, machine):
    require_root()
    m = machine(nvml_pids=module, utilization=10)
    outside = m.job().init()
    inside = m.job(*CONTAINER_WITH_INIT).init()
    m.job(*CONTAINER).init()
    on_host = [process["pid"] for process in m.inspect()["processes"]]
    assert entries(outside) == [(pid, CONTEXT) for pid in on_host]
    assert (entries(inside), nvml.sampled_pids(inside)) == {
        "host": (entries(outside), on_host),
        "namespace_zero": ([(inside.pid, 0)], on_host),
        "namespace": ([(inside.pid, CONTEXT)], [inside.pid]),
    }[module]


def test_a_container_sees_into_the_containers_in_it(machine):
    require_root()
    m = machine()
    inner = ("--pid", "--kill-child", "gpuslice-load", "--duration", "60s")
    outer = m.job(*CONTAINER)
    outer.eval(f"import subprocess; subprocess.Popen({('unshare', *inner)}, stdout=-3).pid")
    ((pid, _),) = wait_until(lambda: entries(outer), "the inner process to be listed")
    assert outer.eval(f"open('/proc/{pid}/comm').read()") == "gpuslice-load\n"


@pytest.mark.parametrize(
    ("knobs", "expected"),
    [
        ({"nvml_entries": "context"}, lambda a, b: [(a, 2 * CONTEXT)] * 2 + [(b, CONTEXT)]),
        ({"nvml_figures": "zero"}, lambda a, b: [(a, 0), (b, 0)]),
        ({"nvml_figures": "unavailable"}, lambda a, b: [(a, UNAVAILABLE), (b, UNAVAILABLE)]),
        ({"nvml_entries": "none"}, lambda a, b: []),
        ({"nvml_pids": "one"}, lambda a, b: [(1, 3 * CONTEXT)] * 2),
        ({"nvml_pids": "one", "nvml_entries": "pid"}, lambda a, b: [(1, 3 * CONTEXT)]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_every_form_of_the_list_is_wrong_in_the_same_way(knobs, expected, machine):
    m = machine(**knobs)
    first, second = m.job().init(), m.job().init()
    first.ok("cuCtxCreate_v2", Out(), 0, 0)
    forms = [entries(first, version=version) for version in nvml.VERSIONS]
    forms += [nvml.details(first), [entry[:2] for entry in nvml.private_entries(first)]]
    assert forms == [expected(first.pid, second.pid)] * 5
    assert in_use(first) == 3 * CONTEXT + GAP


@pytest.mark.parametrize(("managed", "listed"), [("omitted", 0), ("counted", 3 * GiB)])
def test_managed_memory_is_in_the_total_whether_or_not_it_is_listed(managed, listed, machine):
    job = machine(nvml_managed=managed).job().init()
    plain = job.ok("cuMemAllocManaged", Out(), 2 * GiB, 1)
    pool = job.ok("cuMemPoolCreate", Out(), struct.pack("4i72x", 2, 0, 0, 0))
    job.ok("cuMemAllocFromPoolAsync", Out(), GiB, pool, 0)
    assert (entries(job), in_use(job)) == ([(job.pid, CONTEXT + listed)], CONTEXT + 3 * GiB + GAP)
    job.free(plain)
    job.alloc(2 * MiB)
    assert entries(job) == [(job.pid, CONTEXT + listed // 3 + 2 * MiB)]


def test_the_driver_takes_a_little_in_nobodys_name_while_the_gpu_is_in_use(machine):
    m = machine(gpus="1x4GiB", reserved_memory=0)
    job = m.job()
    assert in_use(job) == 0
    room = 4 * GiB - CONTEXT - GAP
    assert job.init().meminfo()[0] == room
    assert [job.try_alloc(size) for size in (room + 1, room)] == [2, 0]
    assert (m.held(), in_use(job)) == (4 * GiB - GAP, 4 * GiB)


def test_lists_are_counted_and_can_be_slow(machine):
    m = machine(gpus="2x8GiB")
    job = m.job()
    for kind in nvml.DETAIL_MODES:
        entries(job, kind)
    assert [gpu["process_lists"] for gpu in m.inspect()["gpus"]] == [3, 0]
    m.set(nvml_list_time="600s")
    job.start("nvmlDeviceGetComputeRunningProcesses", job.nvml_device(), Out("I"), None)
    assert not job.answered(0.1)


def test_accounting_is_off_unless_it_is_turned_on(machine):
    m = machine()
    job = m.job().init()
    ask = ("nvmlDeviceGetAccountingStats", job.nvml_device(), job.pid, Out("2IQ40x"))
    assert job.status(*ask) == NOT_SUPPORTED
    m.set(nvml_accounting=1)
    assert (nvml.accounted_pids(job), job.ok(*ask)[2]) == ([job.pid], CONTEXT)


@pytest.mark.parametrize("reenters", [0, 1])
def test_the_original_calls_come_back_to_a_preload(reenters, machine, tmp_path):
    source = """int nvmlDeviceGetHandleByIndex_v2(void) { return 6; }
                int nvmlDeviceGetMemoryInfo_v2(void) { return 3; }"""
    preload = tmp_path / "refuse.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", preload]
    subprocess.run(command, input=source, text=True, check=True)
    job = machine(nvml_reenters=reenters).job(env={"LD_PRELOAD": preload})
    device = job.nvml_device()
    results = (
        job.status("nvmlDeviceGetCount", Out("I")),
        job.status("nvmlDeviceGetMemoryInfo", device, Out("3Q")),
    )
    assert results == ((UNKNOWN, NOT_SUPPORTED) if reenters else (0, 0))


def test_the_first_handle_waits_for_a_sleeping_gpu_and_then_keeps_it_awake(machine):
    m = machine(wake_time="600s")
    early = m.job()
    early.ok("nvmlInit_v2")
    early.start("nvmlDeviceGetHandleByIndex_v2", 0, Out())
    assert not early.answered(0.1)
    m.set(wake_time="1ms")
    watcher = m.job()
    watcher.nvml_device()
    m.set(wake_time="600s")
    assert [process["pid"] for process in m.inspect()["processes"]] == []
    m.job().init()
