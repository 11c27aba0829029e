"""Which GPUs a process sees, and what NVML says of them."""

import pytest
from support import NOBODY, GiB, MiB, Out, require_root

NO_DEVICE, INVALID_DEVICE, UNAVAILABLE = 100, 101, 46
NVML_INVALID_ARGUMENT, NVML_NOT_SUPPORTED, NVML_TIMEOUT, NVML_GPU_IS_LOST = 2, 3, 10, 15
EXCLUSIVE_PROCESS = 3


def test_visible_devices_follow_cudas_rules(machine):
    m = machine(gpus="3x8GiB", cuda_order="rotated")
    a, b, c = m.uuids()
    for visible, expected in {
        None: [b, c, a],
        "2,0": [a, b],
        "1,7,0": [c],
        "0,-1,1": [b],
        f"{c},{a[:8]}": [c, a],
        f"0,{a}": [b],
    }.items():
        assert m.job(env={"CUDA_VISIBLE_DEVICES": visible}).uuids() == expected, visible
    for visible, error in {"": NO_DEVICE, "GPU-": NO_DEVICE, "1,1": INVALID_DEVICE}.items():
        assert m.job(env={"CUDA_VISIBLE_DEVICES": visible}).status("cuInit", 0) == error
    assert m.job(env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).uuids() == [a, b, c]


def test_the_variable_is_read_at_init_and_never_by_nvml(machine):
    m = machine(gpus="2x8GiB")
    job = m.job(env={"CUDA_VISIBLE_DEVICES": "0"})
    assert job.status("cuDeviceGetCount", Out("i")) == 3
    job.eval("os.environ['CUDA_VISIBLE_DEVICES'] = '1'")
    job.init().eval("os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'")
    assert job.uuids() == m.uuids()[1:]
    assert (job.nvml_processes(0), job.nvml_processes(1)) == ({}, {job.pid: 300 * MiB})


def test_the_reserve_is_used_memory_only_to_nvmls_first_version(machine):
    job = machine(reserved_memory=GiB, context_memory=2 * GiB, unlisted_memory=0).job().init()
    gpu = job.nvml_device()
    assert job.meminfo() == (13 * GiB, 15 * GiB)
    assert job.ok("nvmlDeviceGetMemoryInfo", gpu, Out("3Q")) == (16 * GiB, 13 * GiB, 3 * GiB)
    second = job.ok("nvmlDeviceGetMemoryInfo_v2", gpu, Out("I4Q", 2 << 24 | 40))
    assert second[1:] == (16 * GiB, GiB, 13 * GiB, 2 * GiB)
    assert job.status("nvmlDeviceGetMemoryInfo_v2", gpu, Out("I4Q")) == 25


def test_a_short_process_list_gets_the_count_and_pids_can_be_shifted(machine):
    job = machine(pid_offset=5000).job().init()
    ask = "nvmlDeviceGetComputeRunningProcesses", job.nvml_device()
    assert job.call(*ask, Out("I"), None) == (7, 1)
    assert job.call(*ask, Out("I", 1), Out("IQ")) == (0, 1, job.pid + 5000, 300 * MiB)


def test_cuda_and_nvml_agree_on_the_compute_capability(machine):
    job = machine(capability=61).job().init()
    assert [job.ok("cuDeviceGetAttribute", Out("i"), which, 0) for which in (75, 76)] == [6, 1]
    gpu = job.nvml_device()
    assert job.ok("nvmlDeviceGetCudaComputeCapability", gpu, Out("i"), Out("i")) == (6, 1)


def test_a_gpu_has_no_nvlink_and_no_fabric(machine):
    job = machine().job()
    gpu = job.nvml_device()
    for name in ("nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetNvLinkRemotePciInfo_v2"):
        assert job.status(name, gpu, 0, Out("68x")) == NVML_NOT_SUPPORTED
        assert job.status(name, gpu, 18, Out("68x")) == NVML_INVALID_ARGUMENT
    fabric = Out("I32x", 2 << 24 | 36)
    assert job.status("nvmlDeviceGetGpuFabricInfoV", gpu, fabric) == NVML_NOT_SUPPORTED


def test_an_exclusive_gpu_admits_one_process(machine):
    m = machine()
    first, second = m.job(), m.job()
    first.ok("nvmlDeviceSetComputeMode", first.nvml_device(), EXCLUSIVE_PROCESS)
    first.init().ok("cuCtxCreate_v2", Out(), 0, 0)
    second.ok("cuInit", 0)
    assert second.status("cuDevicePrimaryCtxRetain", Out(), 0) == UNAVAILABLE
    first.exit()
    second.init()


def test_only_the_administrator_sets_the_compute_mode(machine):
    require_root()
    job = machine().job(uid=NOBODY)
    assert job.status("nvmlDeviceSetComputeMode", job.nvml_device(), EXCLUSIVE_PROCESS) == 4


def test_nvml_can_fail_to_start_once(machine):
    job = machine(nvml_init_failures=1).job()
    assert [job.status("nvmlInit_v2") for _ in range(2)] == [999, 0]


def test_one_gpu_can_be_lost_or_hang_while_another_answers(machine):
    m = machine(gpus="2x8GiB")
    job = m.job().init(1)
    healthy, sick = job.nvml_device(0), job.nvml_device(1)
    m.set("gpu_lost.1=1")
    assert job.status("nvmlDeviceGetIndex", sick, Out("I")) == NVML_GPU_IS_LOST
    assert job.try_alloc(1) == 999
    m.set("gpu_lost=0", "nvml_hangs.1=1")
    assert job.ok("nvmlDeviceGetIndex", healthy, Out("I")) == 0
    job.start("nvmlDeviceGetIndex", sick, Out("I"))
    assert not job.answered(0.1)
    m.set(nvml_hangs=0)
    assert job.receive() == (0, 1)


@pytest.mark.parametrize("cause", ["knob", "kernel"])
def test_an_xid_reaches_those_who_registered_for_its_gpu(machine, cause):
    m = machine(gpus="2x8GiB")
    watcher = m.job()
    gpus = [watcher.nvml_device(index) for index in range(2)]
    sets = [watcher.ok("nvmlEventSetCreate", Out()) for _ in gpus]
    for gpu, events in zip(gpus, sets):
        watcher.ok("nvmlDeviceRegisterEvents", gpu, 8, events)
    if cause == "knob":
        m.set("xid.1=31")
    else:
        job = m.job().init(1)
        job.launch(job.kernel("sim_fault"))
        assert job.status("cuCtxSynchronize") == job.try_alloc(1) == 700
    assert watcher.ok("nvmlEventSetWait_v2", sets[1], Out("3Q8x"), 30_000) == (gpus[1], 8, 31)
    for events in sets:
        assert watcher.status("nvmlEventSetWait_v2", events, Out("3Q8x"), 0) == NVML_TIMEOUT
