"""What a job sees of the machine, and what the driver sees of the job's environment."""

import struct

import pytest
from support import GiB, MiB, Out, require_root

OOM, NO_DEVICE, INVALID_DEVICE = 2, 100, 101
NVML_INVALID_ARGUMENT, NVML_NOT_FOUND = 2, 6
MEMORY_V2 = 40 | 2 << 24
GETENV = """
libc = ctypes.CDLL(None)
libc.getenv.restype = ctypes.c_char_p
[libc.getenv(name) for name in (b"CUDA_VISIBLE_DEVICES", b"CUDA_MPS_PIPE_DIRECTORY")]"""


@pytest.fixture
def sliced(machine, new_slice):
    return new_slice(machine(gpus="4x16GiB", cuda_order="rotated"), 4 * GiB, gpus=(3, 1))


def nvml_uuid(job, device):
    return job.ok("nvmlDeviceGetUUID", device, Out("96s"), 96).rstrip(b"\0").decode()


def test_every_query_reports_the_slice_and_not_the_neighbours(sliced):
    job = sliced.job().init()
    job.alloc(724 * MiB)
    sliced.machine.job(env={"CUDA_VISIBLE_DEVICES": sliced.uuids[0]}).init().alloc(11 * GiB)
    assert job.meminfo() == (3 * GiB, 4 * GiB)
    assert job.ok("cuMemGetInfo", Out("I"), Out("I")) == (3 * GiB, 4 * GiB - 1)
    assert job.ok("cuDeviceTotalMem_v2", Out(), 0) == 4 * GiB
    for asker in (job, sliced.job()):
        device = asker.nvml_device(0)
        assert asker.ok("nvmlDeviceGetMemoryInfo", device, Out("3Q")) == (4 * GiB, 3 * GiB, GiB)
        figures = asker.ok("nvmlDeviceGetMemoryInfo_v2", device, Out("I4Q", MEMORY_V2))
        assert figures == (MEMORY_V2, 4 * GiB, 0, 3 * GiB, GiB)
    assert list(sliced.usage()["processes"]) == [job.pid]


def test_cuda_and_nvml_number_the_slices_gpus_alike_and_show_no_others(sliced):
    job = sliced.job()
    devices = [job.nvml_device(index) for index in range(2)]
    assert job.uuids() == [nvml_uuid(job, device) for device in devices] == sliced.uuids
    assert [job.ok("nvmlDeviceGetIndex", device, Out("I")) for device in devices] == [0, 1]
    for suffix in ("", "_v2"):
        assert job.ok(f"nvmlDeviceGetCount{suffix}", Out("I")) == 2
        assert job.status(f"nvmlDeviceGetHandleByIndex{suffix}", 2, Out()) == NVML_INVALID_ARGUMENT
    for gpu in sliced.machine.inspect()["gpus"]:
        expected = 0 if gpu["uuid"] in sliced.uuids else NVML_NOT_FOUND
        assert job.status("nvmlDeviceGetHandleByUUID", gpu["uuid"], Out()) == expected
        assert job.status("nvmlDeviceGetHandleByPciBusId_v2", gpu["pci_bus_id"], Out()) == expected


def test_a_job_cannot_reach_another_gpu(sliced):
    outside = sliced.machine.uuids()[0]
    for visible in (outside, "2", ""):
        assert sliced.job(CUDA_VISIBLE_DEVICES=visible).status("cuInit", 0) == NO_DEVICE
    assert sliced.usage()["processes"] == {}
    assert sliced.job(CUDA_VISIBLE_DEVICES=f"1,{outside}").uuids() == sliced.uuids[1:]


def test_the_environment_is_as_it_was_after_cuinit(sliced):
    job = sliced.job(CUDA_VISIBLE_DEVICES="1").init()
    assert job.eval(GETENV) == [b"1", None]


def test_a_gpu_that_the_driver_does_not_show_is_named(machine, new_slice):
    missing = "GPU-00000000-0000-0000-0000-000000000000"
    sliced = new_slice(machine(), GiB, gpus=(0, missing))
    job = sliced.job()
    assert job.status("cuInit", 0) == INVALID_DEVICE
    assert job.status("cuDevicePrimaryCtxRetain", Out(), 0) == INVALID_DEVICE
    assert missing in sliced.stderr()


UNHOOKED = """
libc = ctypes.CDLL(None)
libc.dlvsym.restype = ctypes.c_void_p
glibc_dlsym = libc.dlvsym(None, b"dlsym", b"GLIBC_2.34")
glibc_dlsym = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(glibc_dlsym)
def unhooked(name):
    return ctypes.CFUNCTYPE(ctypes.c_int)(glibc_dlsym(library("cu")._handle, name))
context = ctypes.c_void_p()
assert unhooked(b"cuInit")(0) == 0
assert unhooked(b"cuDevicePrimaryCtxRetain")(ctypes.byref(context), 0) == 0
call("cuCtxSetCurrent", context)"""


def test_a_driver_started_behind_the_librarys_back_is_still_limited_or_refused(
    machine, new_slice, sliced
):
    job = new_slice(machine(), GiB).job()
    job.eval(UNHOOKED)
    job.alloc(724 * MiB)
    assert job.meminfo() == (0, GiB)

    job = sliced.job()  # This one has seen all four GPUs.
    job.eval(UNHOOKED)
    assert job.try_alloc(MiB) == INVALID_DEVICE


def test_a_handle_retained_behind_the_librarys_back_ends_no_mappings_charge(machine, new_slice):
    sliced = new_slice(machine(context_memory=0), GiB)
    job = sliced.job()
    job.eval(UNHOOKED)
    address = job.ok("cuMemAddressReserve", Out(), GiB, 0, 0, 0)
    handle = job.ok("cuMemCreate", Out(), GiB, struct.pack("4i16x", 1, 0, 1, 0), 0)
    job.ok("cuMemMap", address, GiB, 0, handle, 0)
    job.eval(f"unhooked(b'cuMemRetainAllocationHandle')(marshal({Out()}), marshal({address}))")
    for _ in range(2):
        job.ok("cuMemRelease", handle)
    assert sliced.used() == sliced.machine.held() == GiB
    job.ok("cuMemUnmap", address, GiB)
    assert sliced.used() == sliced.machine.held() == 0


def test_a_context_in_use_is_charged_when_first_seen_and_never_reset(machine, new_slice):
    sliced = new_slice(machine(), GiB)
    job = sliced.job()
    job.eval(UNHOOKED)
    job.eval(f"unhooked(b'cuMemAlloc_v2')(marshal({Out()}), marshal({GiB}))")
    job.init()
    assert sliced.used() == sliced.machine.held() == GiB + 300 * MiB
    assert job.try_alloc(1) == OOM


def test_a_containers_slice_holds_with_an_empty_or_hostile_environment(sliced, new_slice):
    require_root()
    roomier = new_slice(sliced.machine, 8 * GiB)
    mount = f"""mount -t tmpfs none /run && ln -s {sliced.directory} /run/gpuslice-slice
                exec "$@" """
    for variable in (None, roomier.directory):
        job = sliced.job("unshare", "--mount", "sh", "-ec", mount, "sh", GPUSLICE_SLICE=variable)
        assert job.uuids() == sliced.uuids
        assert job.init().meminfo()[1] == 4 * GiB
