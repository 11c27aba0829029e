"""Each kind of memory is held for as long as NVIDIA's documents say."""

import random
import struct

import pytest
from support import GiB, KiB, MiB, Out

INVALID_VALUE = 1
DEVICE, HOST = 1, 2
RELEASE_THRESHOLD, RESERVED = 4, 5
FLOAT = 0x20


@pytest.fixture
def m(machine):
    return machine(
        gpus="2x4GiB", context_memory=0, reserved_memory=0, unlisted_memory=0, exit_delay="0"
    )


@pytest.fixture
def job(m):
    return m.job().init()


def properties(place=DEVICE, device=0):
    """Serves for cuMemCreate and for pools. The memory can be exported."""
    return struct.pack("4i72x", 1, 1, place, device)


def test_small_allocations_share_a_block_and_large_ones_are_rounded(m, job):
    small = [job.alloc(size) for size in (1, 513, 300 * KiB, MiB)]
    assert m.held() == 2 * MiB
    job.alloc(MiB + 1)
    assert m.held() == 4 * MiB
    for pointer in small[1:]:
        job.free(pointer)
    assert m.held() == 4 * MiB
    job.free(small[0])
    assert m.held() == 2 * MiB
    assert job.status("cuMemFree_v2", small[0]) == INVALID_VALUE


@pytest.mark.parametrize("seed", range(3))
def test_live_allocations_never_overlap_and_all_memory_comes_back(m, job, seed):
    rng = random.Random(seed)
    live = {}
    for _ in range(400):
        if live and rng.random() < 0.45:
            job.free(pointer := rng.choice(list(live)))
            del live[pointer]
            continue
        size = rng.randint(1, rng.choice([4 * KiB, MiB, 40 * MiB]))
        pooled = rng.random() < 0.4
        pointer = job.ok("cuMemAllocAsync", Out(), size, 0) if pooled else job.alloc(size)
        assert pointer % 512 == 0
        assert all(pointer + size <= p or p + n <= pointer for p, n in live.items())
        live[pointer] = size
    assert m.held() >= sum(live.values())
    for pointer in live:
        job.free(pointer)
    job.ok("cuCtxSynchronize")
    assert m.held() == 0


def test_a_full_gpu_refuses_everyone_and_charges_nothing(m, job):
    job.alloc(3 * GiB)
    other = m.job().init()
    assert [other.try_alloc(size) for size in (GiB + 1, 2**64 - 1, GiB)] == [2, 2, 0]
    assert m.inspect()["gpus"][0]["memory_peak"] == 4 * GiB


@pytest.mark.parametrize(
    ("call", "free", "size"),
    [
        (("cuMemAlloc", Out("I"), 3 * MiB), "cuMemFree", 4),
        (("cuMemAllocManaged", Out(), 3 * MiB, 1), "cuMemFree_v2", 4),
        (("cuMemAllocPitch_v2", Out(), Out(), 1, 8192, 4), "cuMemFree_v2", 4),
        (("cuMemAllocPitch", Out("I"), Out("I"), 1, 8192, 4), "cuMemFree", 4),
        (("cuArrayCreate", Out(), struct.pack("4I", 1024, 1024, FLOAT, 2)), "cuArrayDestroy", 8),
        (
            ("cuArray3DCreate_v2", Out(), struct.pack("3Q4I", 256, 256, 16, FLOAT, 4, 0, 0)),
            "cuArrayDestroy",
            16,
        ),
        (
            (
                "cuMipmappedArrayCreate",
                Out(),
                struct.pack("3Q4I", 2048, 2048, 0, FLOAT, 1, 0, 0),
                3,
            ),
            "cuMipmappedArrayDestroy",
            22,
        ),
        (("cuMemAllocHost_v2", Out(), 8 * MiB), "cuMemFreeHost", 0),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_contexts_memory_goes_when_freed_or_with_the_context(m, job, call, free, size):
    first, second = job.call(*call)[1], job.call(*call)[1]
    assert m.held() == 2 * size * MiB
    job.ok(free, first)
    assert m.held() == size * MiB
    job.ok("cuDevicePrimaryCtxReset_v2", 0)
    assert m.held() == 0
    assert job.init().status(free, second) != 0


def test_each_context_costs_memory_until_its_last_release(machine):
    m = machine(context_memory=100 * MiB)
    job = m.job().init().init()
    created = job.ok("cuCtxCreate_v4", Out(), None, 0, 0)
    job.ok("cuDevicePrimaryCtxRelease", 0)
    assert m.held() == 200 * MiB
    job.ok("cuCtxDestroy_v2", created)
    green = job.ok("cuGreenCtxCreate", Out(), None, 0, 1)
    job.ok("cuDevicePrimaryCtxRelease", 0)
    assert m.held() == 100 * MiB
    job.ok("cuGreenCtxDestroy", green)
    assert (m.held(), job.nvml_processes(), job.try_alloc(1)) == (0, {}, 709)


def test_code_and_stacks_cost_memory_when_they_are_first_needed(m, job):
    m.set(module_memory=10 * MiB, launch_memory=MiB, sm_count=10)
    library = job.ok("cuLibraryLoadData", Out(), "binary", None, None, 0, None, None, 0)
    kernel = job.ok("cuLibraryGetKernel", Out(), library, "any")
    assert m.held() == 0
    assert job.launch(kernel) == job.launch(kernel) == 0
    assert m.held() == 11 * MiB
    job.ok("cuLibraryUnload", library)
    job.ok("cuCtxSetLimit", 0, 2 * KiB)
    assert m.held() == 10 * 2048 * KiB


def test_a_pool_keeps_freed_memory_down_to_its_threshold(m, job):
    pool = job.ok("cuDeviceGetDefaultMemPool", Out(), 0)
    job.ok("cuMemPoolSetAttribute", pool, RELEASE_THRESHOLD, struct.pack("Q", 64 * MiB))
    job.ok("cuMemFreeAsync_ptsz", job.ok("cuMemAllocAsync_ptsz", Out(), 100 * MiB, 0), 0)
    assert m.held() == job.ok("cuMemPoolGetAttribute", pool, RESERVED, Out()) == 128 * MiB
    job.ok("cuStreamSynchronize", 0)
    assert m.held() == 64 * MiB
    job.ok("cuMemPoolTrimTo", pool, 1)
    assert m.held() == 32 * MiB
    job.free(job.alloc(4 * GiB))  # The driver takes back the rest when it needs it.
    assert m.held() == 0


def test_a_pools_allocation_outlives_the_pool_and_the_context(m, job):
    pool = job.ok("cuMemPoolCreate", Out(), properties(device=1))
    pointer = job.ok("cuMemAllocFromPoolAsync", Out(), 1, pool, 0)
    job.ok("cuMemPoolDestroy", pool)
    job.ok("cuDevicePrimaryCtxReset", 0)
    assert (m.held(0), m.held(1)) == (0, 32 * MiB)
    job.init().free(pointer)
    assert m.held(1) == 0


def test_created_memory_needs_no_context_and_lives_while_mapped_or_retained(m):
    job = m.job()
    job.ok("cuInit", 0)
    job.ok("cuMemCreate", Out(), GiB, properties(HOST), 0)
    assert job.status("cuMemCreate", Out(), MiB, properties(), 0) == INVALID_VALUE
    handle = job.ok("cuMemCreate", Out(), GiB, properties(device=1), 0)
    address = job.ok("cuMemAddressReserve", Out(), GiB, 0, 0, 0)
    job.ok("cuMemMap", address, GiB, 0, handle, 0)
    job.ok("cuMemRelease", handle)
    assert job.ok("cuMemRetainAllocationHandle", Out(), address + 5) == handle
    assert job.status("cuMemUnmap", address, 2 * MiB) == INVALID_VALUE
    job.ok("cuMemUnmap", address, GiB)
    assert (m.held(0), m.held(1)) == (0, GiB)
    job.ok("cuMemRelease", handle)
    assert m.held(1) == 0


def test_exported_memory_is_held_once_and_outlives_its_maker(m, job, tmp_path):
    importer = m.job().init()
    path = str(tmp_path / "socket")
    for end in job, importer:
        end.eval("import socket; channel = socket.socket(socket.AF_UNIX)")
    importer.eval(f"channel.bind({path!r}); channel.listen()")
    handle = job.ok("cuMemCreate", Out(), GiB, properties(), 0)
    exported = job.ok("cuMemExportToShareableHandle", Out("i"), handle, 1, 0)
    job.eval(f"channel.connect({path!r}); socket.send_fds(channel, [b'x'], [{exported}])")
    (descriptor,) = importer.eval("socket.recv_fds(channel.accept()[0], 1, 1)[1]")
    imported = importer.ok("cuMemImportFromShareableHandle", Out(), descriptor, 1)
    importer.eval(f"os.close({descriptor})")
    assert job.nvml_processes() == {job.pid: GiB, importer.pid: 0}
    job.exit()
    assert m.held() == GiB
    importer.ok("cuMemRelease", imported)
    assert m.held() == 0


def test_an_ipc_handle_opens_elsewhere_at_no_cost(m, job):
    handle = job.ok("cuIpcGetMemHandle", Out("64s"), job.alloc(GiB))
    open_by_value = f"""
class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]
call("cuIpcOpenMemHandle_v2", {Out()}, Handle.from_buffer_copy({handle}), 1)
"""
    assert job.eval(open_by_value)[0] == 201
    other = m.job().init()
    result, pointer = other.eval(open_by_value)
    assert (result, m.held()) == (0, GiB)
    other.ok("cuIpcCloseMemHandle", pointer)


def test_graph_memory_is_taken_at_launch_and_kept_until_trimmed(m, job):
    def instantiate(size):
        graph = job.ok("cuGraphCreate", Out(), 0)
        wanted = Out("88s4Q", properties(), 0, 0, size)
        node, *_, pointer = job.ok("cuGraphAddMemAllocNode", Out(), graph, None, 0, wanted)
        job.ok("cuGraphAddMemFreeNode", Out(), graph, struct.pack("Q", node), 1, pointer)
        return job.ok("cuGraphInstantiateWithFlags", Out(), graph, 0)

    fitting, too_large = instantiate(GiB), instantiate(5 * GiB)
    assert m.held() == 0
    assert [job.status("cuGraphLaunch", e, 0) for e in (fitting, fitting, too_large)] == [0, 0, 2]
    job.ok("cuGraphExecDestroy", fitting)
    job.ok("cuCtxSynchronize")
    assert m.held() == GiB
    job.ok("cuDeviceGraphMemTrim", 0)
    assert m.held() == 0
