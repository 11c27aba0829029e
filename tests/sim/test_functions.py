"""What frameworks ask about kernels, variables, graphs and peers."""

from support import KiB, MiB, Out

INVALID_VALUE, PEER_ACCESS_ALREADY_ENABLED, UPDATE_FAILURE = 1, 704, 910
MOST_THREADS, MOST_DYNAMIC_SHARED_MEMORY = 0, 8


def test_a_kernel_can_opt_in_to_as_much_shared_memory_as_the_device_says(machine):
    job = machine().job().init()
    kernel, most = job.kernel(), job.ok("cuDeviceGetAttribute", Out("i"), 97, 0)
    assert job.ok("cuFuncGetAttribute", Out("i"), MOST_DYNAMIC_SHARED_MEMORY, kernel) == 48 * KiB
    job.ok("cuFuncSetAttribute", kernel, MOST_DYNAMIC_SHARED_MEMORY, most)
    assert job.ok("cuFuncGetAttribute", Out("i"), MOST_DYNAMIC_SHARED_MEMORY, kernel) == most
    for attribute, value in (MOST_DYNAMIC_SHARED_MEMORY, most + 1), (MOST_THREADS, 32):
        assert job.status("cuFuncSetAttribute", kernel, attribute, value) == INVALID_VALUE


def test_occupancy_is_limited_by_blocks_threads_and_shared_memory(machine):
    job = machine().job().init()
    kernel = job.kernel()
    blocks = [
        job.ok("cuOccupancyMaxActiveBlocksPerMultiprocessor", Out("i"), kernel, threads, shared)
        for threads, shared in [(32, 0), (512, 0), (32, 48 * KiB), (2048, 0)]
    ]
    assert blocks == [32, 4, 3, 0]


def test_a_variable_loads_its_library_and_goes_with_it(machine):
    m = machine(context_memory=0, module_memory=3 * MiB)
    job = m.job().init()
    library = job.ok("cuLibraryLoadData", Out(), "binary", None, None, 0, None, None, 0)
    address = job.ok("cuLibraryGetGlobal", Out(), None, library, "counter")
    assert job.ok("cuLibraryGetGlobal", Out(), None, library, "counter") == address
    assert m.held() == 3 * MiB
    job.ok("cuMemsetD32_v2", address, 1, 1)
    assert job.status("cuMemFree_v2", address) == INVALID_VALUE
    job.ok("cuLibraryUnload", library)
    assert job.status("cuMemsetD32_v2", address, 1, 1) == INVALID_VALUE


def test_a_graph_is_updated_only_from_one_of_its_shape(machine):
    m = machine()
    job = m.job().init()
    kernel, stream = job.kernel(), job.ok("cuStreamCreate", Out(), 1)

    def graph(*lengths):
        job.ok("cuStreamBeginCapture_v2", stream, 0)
        for length in lengths:
            job.launch(kernel, length, stream=stream)
        return job.ok("cuStreamEndCapture", stream, Out())

    executable = job.ok("cuGraphInstantiateWithFlags", Out(), graph(1000, 1000), 0)
    assert job.call("cuGraphExecUpdate_v2", executable, graph(3000, 4000), Out("i20x")) == (0, 0)
    refused = job.call("cuGraphExecUpdate_v2", executable, graph(1), Out("i20x"))
    assert refused == (UPDATE_FAILURE, 2)
    job.ok("cuGraphLaunch", executable, stream)
    job.ok("cuStreamSynchronize", stream)
    assert m.inspect()["processes"][0]["gpus"][0]["gpu_time_ns"] == 7000


def test_a_context_enables_access_to_a_peer_once(machine):
    job = machine(gpus="2x16GiB").job()
    peer = job.init(1).context
    job.init(0)
    assert [job.ok("cuDeviceCanAccessPeer", Out("i"), 0, other) for other in (0, 1)] == [0, 1]
    job.ok("cuCtxEnablePeerAccess", peer, 0)
    assert job.status("cuCtxEnablePeerAccess", peer, 0) == PEER_ACCESS_ALREADY_ENABLED
    job.ok("cuCtxDisablePeerAccess", peer)
    job.ok("cuCtxEnablePeerAccess", peer, 0)
