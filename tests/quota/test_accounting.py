"""Every kind of device memory is charged, for as long as the driver holds it."""

import struct

import pytest
from support import GiB, KiB, MiB, Out

OOM, INVALID_VALUE = 2, 1
DEVICE, HOST = 1, 2
CAP = GiB
BIG = 640 * MiB  # One fits, and two do not.
THRESHOLD, FLOAT = 4, 0x20


@pytest.fixture
def sliced(machine, new_slice):
    return new_slice(machine(context_memory=0), CAP)


@pytest.fixture
def job(sliced):
    return sliced.job().init()


def location(kind=DEVICE, index=0, shareable=0):
    """The properties of an allocation or of a pool."""
    return struct.pack("4i72x", 1, shareable, kind, index)


def used(job):
    free, total = job.meminfo()
    return total - free


def array(layout, *fields):
    return (Out(), struct.pack(layout, *fields))


# name: arguments for BIG bytes, and the call that undoes it
WAYS = {
    "cuMemAlloc": ((Out("I"), BIG), "cuMemFree"),
    "cuMemAlloc_v2": ((Out(), BIG), "cuMemFree_v2"),
    "cuMemAllocManaged": ((Out(), BIG, 1), "cuMemFree_v2"),
    "cuMemAllocPitch": ((Out("I"), Out("I"), MiB - 100, 640, 4), "cuMemFree"),
    "cuMemAllocPitch_v2": ((Out(), Out(), MiB - 100, 640, 4), "cuMemFreeAsync"),
    "cuMemAllocAsync": ((Out(), BIG, 0), "cuMemFreeAsync"),
    "cuMemAllocAsync_ptsz": ((Out(), BIG, 0), "cuMemFreeAsync_ptsz"),
    "cuMemCreate": ((Out(), BIG, location(), 0), "cuMemRelease"),
    "cuArrayCreate": (array("4I", 16384, 10240, FLOAT, 1), "cuArrayDestroy"),
    "cuArrayCreate_v2": (array("2Q2I", 16384, 10240, FLOAT, 1), "cuArrayDestroy"),
    "cuArray3DCreate": (array("6I", 1024, 1024, 40, FLOAT, 4, 0), "cuArrayDestroy"),
    "cuArray3DCreate_v2": (array("3Q3I", 1024, 1024, 40, FLOAT, 4, 0), "cuArrayDestroy"),
    "cuMipmappedArrayCreate": (
        (*array("3Q3I", 16384, 8192, 0, FLOAT, 1, 0), 2),
        "cuMipmappedArrayDestroy",
    ),
}


@pytest.mark.parametrize("name", WAYS)
def test_the_cap_gives_out_of_memory_charges_nothing_and_lifts_after_a_free(name, sliced, job):
    arguments, undo = WAYS[name]
    result, first, *_ = job.call(name, *arguments)
    assert (result, used(job)) == (0, BIG)
    assert job.status(name, *arguments) == OOM
    assert used(job) == BIG
    job.ok(undo, first, 0)
    job.ok("cuCtxSynchronize")
    assert used(job) == 0
    assert job.status(name, *arguments) == 0
    assert sliced.machine.inspect()["gpus"][0]["memory_peak"] == BIG
    assert sliced.usage()["gpus"][0] == {"memory": BIG, "peak": BIG, "refusals": 1}


@pytest.mark.parametrize("lookup", [{}, {"linked": True}, {"version": 12000}], ids=str)
def test_the_cap_holds_however_the_function_was_found(job, lookup):
    job.alloc(BIG, **lookup)
    name = "cuMemAlloc" if "version" in lookup else "cuMemAlloc_v2"
    assert job.status(name, Out(), BIG, **lookup) == OOM


def test_one_cap_covers_all_processes_and_a_refusal_names_it_once(sliced, job):
    job.alloc(600 * MiB)
    second = sliced.job().init()
    assert [second.try_alloc(600 * MiB) for _ in range(3)] == [OOM] * 3
    second.alloc(424 * MiB)
    lines = sliced.stderr().splitlines()
    assert len(lines) < 3
    assert "refused 600 MiB" in lines[0]
    assert "holds 600 MiB of its cap of 1 GiB (slice test)" in lines[0]


def test_the_drivers_own_errors_come_through_and_charge_nothing(sliced, job):
    assert job.try_alloc(0) == INVALID_VALUE
    assert job.status("cuMemAlloc_v2", None, MiB) == INVALID_VALUE
    assert job.status("cuMemAllocManaged", Out(), BIG, 99) == INVALID_VALUE
    assert job.status("cuMemCreate", Out(), BIG + 1, location(), 0) == INVALID_VALUE
    assert job.status("cuArrayCreate_v2", *array("2Q2I", 1024, 1024, FLOAT, 3)) == INVALID_VALUE
    assert job.status("cuMemFree_v2", 0x1234000) == INVALID_VALUE
    assert job.try_alloc(2**64 - 1) == OOM
    assert job.status("cuMemAllocPitch_v2", Out(), Out(), 2**40, 2**40, 4) == OOM
    neighbour = sliced.machine.job().init()
    most = neighbour.alloc(15 * GiB + 512 * MiB)
    assert job.try_alloc(BIG) == OOM
    neighbour.free(most)
    assert job.meminfo() == (CAP, CAP)
    job.ok("cuCtxSetCurrent", 0)
    assert job.try_alloc(MiB) == job.status("cuMemGetInfo_v2", Out(), Out()) == 201


def test_small_allocations_share_blocks_up_to_the_last_byte(machine, new_slice):
    sliced = new_slice(machine(context_memory=0), 8 * MiB)
    job = sliced.job().init()
    job.eval("made = [call('cuMemAlloc_v2', {'layout': 'Q'}, 4096) for _ in range(2049)]")
    assert job.eval("[result for result, _ in made]") == [0] * 2048 + [OOM]
    job.eval("[call('cuMemFree_v2', address) for _, address in made[:2048:2]]")
    assert job.try_alloc(8 * KiB) == OOM  # Half is free, but only in holes that are too small.
    job.alloc(4 * KiB)
    assert used(job) == sliced.machine.held() == 8 * MiB


def test_host_memory_is_not_charged(job):
    job.ok("cuMemAllocHost_v2", Out(), 2 * CAP)
    job.ok("cuMemCreate", Out(), 2 * CAP, location(HOST), 0)
    pool = job.ok("cuMemPoolCreate", Out(), location(HOST))
    job.ok("cuMemAllocFromPoolAsync", Out(), 2 * CAP, pool, 0)
    assert used(job) == 0


def test_memory_goes_to_the_gpu_that_the_request_names(machine, new_slice):
    sliced = new_slice(machine(gpus="2x16GiB", context_memory=0), CAP, gpus=(0, 1))
    job = sliced.job()
    job.ok("cuInit", 0)
    job.ok("cuMemCreate", Out(), 64 * MiB, location(index=1), 0)  # With no context at all.
    stream = job.init(1).ok("cuStreamCreate", Out(), 0)
    job.init(0).ok("cuMemAllocAsync", Out(), 128 * MiB, stream)
    pool = job.ok("cuDeviceGetDefaultMemPool", Out(), 1)
    job.ok("cuMemAllocFromPoolAsync_ptsz", Out(), 256 * MiB, pool, 0)
    assert (sliced.used(0), sliced.used(1)) == (0, 448 * MiB)


def test_created_memory_lives_while_it_is_mapped_or_retained(job):
    base = job.ok("cuMemAddressReserve", Out(), 512 * MiB, 0, 0, 0)
    for address in (base, base + 256 * MiB):
        handle = job.ok("cuMemCreate", Out(), 256 * MiB, location(), 0)
        job.ok("cuMemMap", address, 256 * MiB, 0, handle, 0)
        job.ok("cuMemRelease", handle)
    retained = job.ok("cuMemRetainAllocationHandle", Out(), base + MiB)
    assert used(job) == 512 * MiB
    job.ok("cuMemUnmap", base, 512 * MiB)
    assert used(job) == 256 * MiB
    job.ok("cuMemRelease", retained)
    assert used(job) == 0


def test_memory_that_another_process_exported_is_charged_once(sliced, job):
    handle = job.ok("cuIpcGetMemHandle", Out("64s"), job.alloc(BIG))
    importer = sliced.job().init()
    importer.eval(f"""
class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]
handle = Handle.from_buffer_copy({handle!r})
assert call("cuIpcOpenMemHandle_v2", {{"layout": "Q"}}, handle, 1)[0] == 0""")
    importer.alloc(CAP - BIG)
    assert sliced.used() == sliced.machine.held() == CAP


def test_a_pool_is_charged_until_it_is_trimmed(sliced, job):
    pool = job.ok("cuMemPoolCreate", Out(), location())
    job.ok("cuMemPoolSetAttribute", pool, THRESHOLD, struct.pack("Q", CAP))
    for _ in range(2):  # The second time, it reuses what it holds.
        job.ok("cuMemFreeAsync", job.ok("cuMemAllocFromPoolAsync", Out(), BIG, pool, 0), 0)
    job.ok("cuCtxSynchronize")
    assert sliced.job().init().try_alloc(BIG) == OOM
    job.ok("cuMemPoolTrimTo", pool, 64 * MiB)
    assert sliced.used() == 64 * MiB


@pytest.mark.parametrize(
    "name", ["cuStreamSynchronize", "cuStreamSynchronize_ptsz", "cuCtxSynchronize_v2", "event"]
)
def test_a_pool_is_charged_until_a_synchronise_releases_it(name, sliced, job):
    job.ok("cuMemFreeAsync", job.ok("cuMemAllocAsync", Out(), BIG, 0), 0)
    assert sliced.used() == BIG
    if name == "event":
        event = job.ok("cuEventCreate", Out(), 0)
        job.ok("cuEventRecord", event, 0)
        job.ok("cuEventSynchronize", event)
    else:
        job.ok(name, 0)
    assert sliced.used() == sliced.machine.held() == 0


@pytest.mark.parametrize("size", [MiB, BIG])
def test_plain_memory_freed_on_a_busy_stream_is_charged_until_it_is_gone(size, sliced, job):
    sibling = sliced.job().init()
    job.ok("cuMemFreeAsync", job.alloc(size), 0)
    assert sliced.used() == 0
    address = job.alloc(size)
    assert job.launch(job.kernel("sim_meet"), 0, 2) == 0
    job.ok("cuMemFreeAsync", address, 0)
    assert sliced.used() == sliced.machine.held() >= size
    assert [one.try_alloc(CAP) for one in (job, sibling)] == [OOM, OOM]
    assert sibling.launch(sibling.kernel("sim_meet"), 0, 2) == 0
    job.ok("cuStreamSynchronize", 0)
    sibling.alloc(CAP)
    assert sliced.machine.inspect()["gpus"][0]["memory_peak"] == CAP


@pytest.mark.parametrize("need", ["plain", "created", "pooled", "graph", "module", "context"])
def test_idle_pool_memory_makes_way_as_it_does_on_a_full_gpu(need, sliced, job):
    pool = job.ok("cuMemPoolCreate", Out(), location())
    job.ok("cuMemPoolSetAttribute", pool, THRESHOLD, struct.pack("Q", CAP))
    job.ok("cuMemAllocFromPoolAsync", Out(), 64 * MiB, pool, 0)
    job.ok("cuMemFreeAsync", job.ok("cuMemAllocFromPoolAsync", Out(), BIG, pool, 0), 0)
    job.ok("cuCtxSynchronize")
    graph = job.ok("cuGraphInstantiateWithFlags", Out(), capture(job, BIG, free=True), 0)
    sliced.machine.set(module_memory=BIG, context_memory=BIG)
    calls = {
        "plain": ("cuMemAlloc_v2", Out(), BIG),
        "created": ("cuMemCreate", Out(), BIG, location(), 0),
        "pooled": ("cuMemAllocAsync", Out(), BIG, 0),
        "graph": ("cuGraphLaunch", graph, 0),
        "module": ("cuModuleLoadData", Out(), ".entry large()"),
        "context": ("cuCtxCreate_v2", Out(), 0, 0),
    }
    assert job.status(*calls[need]) == 0
    assert sliced.used() == sliced.machine.held() == BIG + 64 * MiB
    assert job.try_alloc(BIG) == OOM


def test_a_managed_pool_is_capped_though_it_prefers_no_gpu(sliced, job):
    pool = job.ok("cuMemPoolCreate", Out(), struct.pack("4i72x", 2, 0, 0, 0))
    job.ok("cuMemAllocFromPoolAsync", Out(), BIG, pool, 0)
    assert job.status("cuMemAllocFromPoolAsync", Out(), BIG, pool, 0) == OOM
    assert sliced.used() == sliced.machine.held() == BIG


def test_a_pool_that_grows_past_the_cap_is_cut_back(sliced, job):
    job.alloc(CAP - 10 * MiB)
    assert job.status("cuMemAllocAsync", Out(), MiB, 0) == OOM  # It grows by 32 MiB.
    assert sliced.used() == sliced.machine.held() == CAP - 10 * MiB


def test_a_failed_pool_query_leaks_nothing_and_keeps_the_cap(sliced, job):
    sliced.machine.set(pool_query_failures=1000)
    address = job.ok("cuMemAllocAsync", Out(), BIG, 0)
    assert job.try_alloc(BIG) == OOM
    sliced.machine.set(pool_query_failures=0)
    job.free(address)
    job.ok("cuCtxSynchronize")
    assert sliced.used() == 0


def capture(job, *sizes, free):
    """A graph that makes these allocations, and frees each before the next if `free` is set."""
    stream = job.ok("cuStreamCreate", Out(), 1)
    job.ok("cuStreamBeginCapture_v2", stream, 0)
    for size in sizes:
        address = job.ok("cuMemAllocAsync", Out(), size, stream)
        if free:
            job.ok("cuMemFreeAsync", address, stream)
        job.meminfo()  # Nothing that the library does may invalidate the capture.
    return job.ok("cuStreamEndCapture", stream, Out())


@pytest.mark.parametrize("run", ["cuGraphLaunch", "cuGraphLaunch_ptsz", "cuGraphUpload"])
def test_graph_memory_is_charged_until_it_is_trimmed(run, sliced, job):
    job.alloc(CAP - 96 * MiB)
    graphs = [
        capture(job, 64 * MiB, 64 * MiB, 64 * MiB, free=True),  # It fits only by reuse.
        capture(job, 128 * MiB, free=True),
        capture(job, 64 * MiB, 64 * MiB, free=False),
    ]
    fitting, *others = (job.ok("cuGraphInstantiateWithFlags", Out(), graph, 0) for graph in graphs)
    assert [job.status(run, fitting, 0) for _ in range(2)] == [0, 0]
    assert [job.status(run, graph, 0) for graph in others] == [OOM, OOM]
    assert "for a graph" in sliced.stderr()
    assert used(job) == sliced.machine.inspect()["gpus"][0]["memory_peak"] == CAP - 32 * MiB
    job.ok("cuDeviceGraphMemTrim", 0)
    assert sliced.used() == CAP - 96 * MiB


def test_a_graphs_reservation_does_not_hide_the_context(machine, new_slice):
    sliced = new_slice(machine(context_memory=300 * MiB), CAP)
    job = sliced.job().init()
    graph = capture(job, *[64 * MiB] * 8, free=True)
    executable = job.ok("cuGraphInstantiateWithFlags", Out(), graph, 0)
    job.ok("cuCtxSynchronize")  # A measurement is now due.
    job.ok("cuGraphLaunch", executable, 0)
    assert used(job) == sliced.machine.held() == 364 * MiB


def test_a_graph_whose_need_only_the_driver_knows_is_refused_before_it_runs(sliced, job):
    stream = job.ok("cuStreamCreate", Out(), 1)
    job.ok("cuStreamBeginCapture_v2", stream, 0)
    for address in [job.ok("cuMemAllocAsync", Out(), BIG, stream) for _ in range(2)]:
        job.ok("cuMemFreeAsync", address, stream)
    graph = job.ok("cuStreamEndCapture", stream, Out())
    executable = job.ok("cuGraphInstantiateWithFlags", Out(), graph, 0)
    assert job.status("cuGraphLaunch", executable, 0) == OOM
    upload = Out("QQQi", 2)
    assert job.status("cuGraphInstantiateWithParams", Out(), graph, upload) == OOM
    assert sliced.used() == sliced.machine.held() == 0
    assert sliced.machine.inspect()["processes"][0]["gpus"][0]["launches"] == 0


ENDINGS = {
    "cuCtxDestroy": "cuCtxCreate",
    "cuCtxDestroy_v2": "cuCtxCreate_v2",
    "cuCtxDetach": "cuCtxCreate_v2",
    "cuDevicePrimaryCtxRelease": None,
    "cuDevicePrimaryCtxRelease_v2": None,
    "cuDevicePrimaryCtxReset": None,
    "cuDevicePrimaryCtxReset_v2": None,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_end_of_a_context_refunds_what_it_frees_and_no_more(ending, machine, new_slice):
    sliced = new_slice(machine(context_memory=100 * MiB), CAP)
    job = sliced.job()
    job.ok("cuInit", 0)
    for survivors in (96 * MiB, 192 * MiB):
        create = ENDINGS[ending]
        target = job.ok(create, Out(), 0, 0) if create else job.init() and 0
        job.alloc(200 * MiB)
        job.alloc(100)
        job.ok("cuArrayCreate_v2", *array("2Q2I", 2048, 2048, FLOAT, 1))
        job.ok("cuMemCreate", Out(), 32 * MiB, location(), 0)
        job.ok("cuMemAllocAsync", Out(), 64 * MiB, 0)
        assert sliced.used() == sliced.machine.held() == survivors + 318 * MiB
        job.ok(ending, target)
        assert sliced.used() == sliced.machine.held() == survivors


def test_a_context_with_another_user_keeps_its_charge(sliced, job):
    job.init().alloc(100 * MiB)
    job.ok("cuDevicePrimaryCtxRelease_v2", 0)
    context = job.ok("cuCtxCreate_v2", Out(), 0, 0)
    job.alloc(200 * MiB)
    job.ok("cuCtxAttach", Out(), 0)
    job.ok("cuCtxDetach", context)
    assert sliced.used() == sliced.machine.held() == 300 * MiB


def test_contexts_modules_and_first_launches_count_towards_the_cap(machine, new_slice):
    costs = {"context_memory": 400 * MiB, "module_memory": 100 * MiB, "launch_memory": 50 * MiB}
    sliced = new_slice(machine(**costs), 2 * GiB)
    job = sliced.job().init()
    kernels = [job.kernel() for _ in range(3)]
    for kernel in kernels:
        job.alloc(MiB + 1)
        assert job.launch(kernel, 0) == 0
    while job.try_alloc(5 * MiB + 1) == 0:
        pass
    assert 2 * GiB - 6 * MiB < used(job) == sliced.machine.held()
    assert sliced.machine.inspect()["gpus"][0]["memory_peak"] <= 2 * GiB
    assert job.status("cuModuleLoadData", Out(), ".entry late()") == OOM
    assert job.status("cuCtxCreate_v2", Out(), 0, 0) == OOM
    assert used(job) == sliced.machine.held()


def test_what_a_kernel_takes_at_its_first_run_shows_after_a_synchronise(machine, new_slice):
    job = new_slice(machine(context_memory=0, launch_memory=200 * MiB), CAP).job().init()
    kernel = job.kernel()
    job.alloc(2 * MiB)
    assert job.launch(kernel, 0) == 0
    job.ok("cuCtxSynchronize")
    assert used(job) == 202 * MiB


def test_an_executable_graph_that_does_not_fit_is_refused(machine, new_slice):
    sliced = new_slice(machine(context_memory=0, graph_exec_memory=BIG), CAP)
    job = sliced.job().init()
    graph = job.ok("cuGraphCreate", Out(), 0)
    first = job.ok("cuGraphInstantiateWithFlags", Out(), graph, 0)
    assert job.status("cuGraphInstantiateWithFlags", Out(), graph, 0) == OOM
    assert sliced.used() == sliced.machine.held() == BIG
    job.ok("cuGraphExecDestroy", first)
    assert used(job) == 0


def test_a_green_context_is_charged_as_the_primary_one(machine, new_slice):
    sliced = new_slice(machine(context_memory=100 * MiB), CAP)
    job = sliced.job()
    job.ok("cuInit", 0)
    green = job.ok("cuGreenCtxCreate", Out(), 1, 0, 1)
    job.ok("cuCtxSetCurrent", job.ok("cuCtxFromGreenCtx", Out(), green))
    job.alloc(BIG)
    assert job.try_alloc(BIG) == OOM
    assert sliced.used() == sliced.machine.held() == BIG + 100 * MiB
    job.ok("cuGreenCtxDestroy", green)
    assert sliced.used() == sliced.machine.held() == 0


def test_a_context_is_refused_only_if_it_really_does_not_fit(machine, new_slice):
    sliced = new_slice(machine(context_memory=10 * MiB), 20 * MiB)
    jobs = [sliced.job().init(), sliced.job().init(), sliced.job()]
    jobs[2].ok("cuInit", 0)
    assert jobs[2].status("cuDevicePrimaryCtxRetain", Out(), 0) == OOM
    assert "refused 10 MiB for a context" in sliced.stderr()
    assert sliced.used() == sliced.machine.held() == 20 * MiB
    jobs[0].exit()
    jobs[2].init()


def test_a_new_limit_is_seen_at_once_and_kills_nothing(sliced, job):
    job.alloc(100)
    sliced.update(2 * GiB)
    big = job.alloc(1536 * MiB)
    sliced.update(CAP)
    assert job.meminfo() == (0, CAP)
    assert job.try_alloc(100) == OOM
    job.free(big)
    assert job.try_alloc(100) == 0


def test_an_uncapped_slice_counts_and_shows_the_whole_gpu(machine, new_slice):
    sliced = new_slice(machine(context_memory=0), 2**64 - 1)
    job = sliced.job().init()
    job.alloc(8 * GiB)
    assert job.meminfo() == sliced.machine.job().init().meminfo()
    assert sliced.used() == 8 * GiB
