"""The cap holds, and the job is charged only for itself, whatever NVML says of processes."""

import struct
import subprocess

import pytest
from support import GiB, MiB, Out, wait_until
from support.host import JOB_CC
from support.nvml import WORLDS

OOM = 2
CONTEXT = 400 * MiB  # Unlike the library's estimate.
LARGEST_CONTEXT = 496 * MiB  # 64 MiB, and 2 KiB for each of 108 * 2,048 threads
ESTIMATE = 300 * MiB
CAP = 2 * GiB
STEP = 128 * MiB  # What the GPU's total may stand in for.

everywhere = pytest.mark.parametrize("world", WORLDS.values(), ids=list(WORLDS))


def used(job):
    free, total = job.meminfo()
    return total - free


def lists_read(machine):
    return machine.inspect()["gpus"][0]["process_lists"]


def loads(count):
    return f"[call('cuModuleLoadData', {Out()}, '.entry k()')[0] for _ in range({count})]"


@pytest.fixture
def meddled(tmp_path):
    """`meddled(machine, change)` is the environment of a process that has the worst of neighbours:
    between any two looks, whatever the process has done, the GPU's total moves by `change`."""

    def make(machine, change):
        name, inner = b"libnvidia-ml.so.1", b"libnvidia-ml.so.9"
        library = (machine.directory / name.decode()).read_bytes()
        (tmp_path / inner.decode()).write_bytes(library.replace(name, inner))
        source = """int nvmlDeviceGetMemoryInfo_v2(void* device, long long* memory) {
          static long long used = 1LL << 40;
          memory[4] = used += CHANGE;
          return 0;
        }"""
        command = [JOB_CC, f"-DCHANGE={change}", "-shared", "-fPIC", "-o", name]
        command += ["-Wl,--no-as-needed", inner, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True, cwd=tmp_path)
        return {"LD_LIBRARY_PATH": f"{tmp_path}:{machine.env['LD_LIBRARY_PATH']}"}

    return make


@everywhere
def test_a_job_gets_its_cap_exactly_while_a_neighbour_grows(world, machine, new_slice):
    host = machine(**world.knobs, context_memory=CONTEXT, unlisted_memory=0)
    sliced = new_slice(host, CAP)
    job = sliced.job(*world.prefix).init()
    neighbour = host.job().init()
    for size in (6 * GiB, 100 * MiB, 2 * MiB):
        neighbour.alloc(size)
        job.kernel()
        job.alloc(200 * MiB)
        assert sliced.used() == used(job)
    job.ok("cuCtxCreate_v2", Out(), 0, 0)
    job.alloc(CAP - 2 * CONTEXT - 600 * MiB)
    assert job.try_alloc(1) == OOM
    assert host.held() - host.held(pid=neighbour.pid) == CAP
    assert ("cannot tell from NVML" not in sliced.stderr()) == world.has_figures


@everywhere
def test_the_processes_of_a_job_are_each_counted_once(world, machine, new_slice):
    sliced = new_slice(machine(**world.knobs, context_memory=CONTEXT, unlisted_memory=0), CAP)
    jobs = [sliced.job(*world.prefix).init() for _ in range(3)]
    for job in jobs:
        job.alloc(100 * MiB)
    assert {used(job) for job in jobs} == {sliced.machine.held()}


def test_a_sandboxs_first_process_is_not_charged_for_the_rest(machine, new_slice):
    host = machine(nvml_pids="one", context_memory=CONTEXT, module_memory=10 * MiB)
    job = new_slice(host, CAP).job(*WORLDS["container"].prefix).init()
    job.kernel()
    assert (job.pid, used(job)) == (1, CONTEXT + 10 * MiB)
    host.job().init().alloc(6 * GiB)
    job.alloc(CAP - CONTEXT - 10 * MiB)
    assert job.try_alloc(1) == OOM


@pytest.mark.parametrize(("change", "charged"), [(6 * GiB, LARGEST_CONTEXT), (-GiB, ESTIMATE)])
def test_with_no_figure_a_neighbour_cannot_make_a_context_cost_just_anything(
    change, charged, machine, new_slice, meddled
):
    host = machine(nvml_pids="one", context_memory=CONTEXT)
    job = new_slice(host, CAP).job(**meddled(host, change)).init()
    assert used(job) == charged


@pytest.mark.parametrize("hidden", [CONTEXT, CONTEXT - 50 * MiB])
@pytest.mark.parametrize("figures", ["zero", "unavailable"])
def test_a_neighbours_exit_does_not_make_contexts_free(figures, hidden, machine, new_slice):
    host = machine(nvml_figures=figures, context_memory=hidden)
    sliced = new_slice(host, CAP)
    stays, leaves = host.job().init(), host.job().init()
    host.set(context_memory=CONTEXT, context_time="2s")
    job = sliced.job()
    job.ok("cuInit", 0)
    job.send(f"call('cuCtxCreate_v2', {Out()}, 0, 0)")
    wait_until(lambda: sliced.used() != 0, "the context to be announced")
    leaves.exit()
    assert job.receive()[0] == 0
    assert used(job) == ESTIMATE
    host.set(context_time=0)
    sliced.job().init()
    assert used(job) == ESTIMATE + CONTEXT
    assert stays.try_alloc(MiB) == 0


@pytest.mark.parametrize("size", [10 * MiB, 200 * MiB])
@everywhere
def test_loaded_code_stops_at_the_cap_and_is_refunded(world, size, machine, new_slice):
    host = machine(**world.knobs, context_memory=CONTEXT, module_memory=size)
    host.job().init()
    sliced = new_slice(host, GiB)
    job = sliced.job(*world.prefix).init()
    made = job.eval(f"[call('cuModuleLoadData', {Out()}, '.entry k()') for _ in range(70)]")
    assert made[-1][0] == OOM
    doubted = 0 if world.has_figures else max(size - 32 * MiB, 0)  # of the first large rise
    assert host.held() - CONTEXT - doubted == sliced.used() > GiB - size
    for result, module in made:
        assert result == OOM or job.call("cuModuleUnload", module)[0] == 0
    assert used(job) == CONTEXT


def test_with_no_figure_a_limit_a_graph_and_a_contexts_code_come_and_go(machine, new_slice):
    costs = {"context_memory": CONTEXT, "module_memory": 20 * MiB, "graph_exec_memory": 6 * MiB}
    host = machine(nvml_pids="one", unlisted_memory=0, **costs)
    job = new_slice(host, CAP).job().init()
    heap = 2
    assert job.call("cuCtxSetLimit", heap, CAP)[0] == OOM
    for size in (GiB, 100 * MiB):
        job.ok("cuCtxSetLimit", heap, size)
        assert used(job) == host.held() > CONTEXT
    before = used(job)
    graph = job.ok("cuGraphInstantiateWithFlags", Out(), job.ok("cuGraphCreate", Out(), 0), 0)
    assert used(job) == before + 6 * MiB
    job.ok("cuGraphExecDestroy", graph)
    second = job.ok("cuCtxCreate_v2", Out(), 0, 0)
    job.kernel()
    job.ok("cuCtxDestroy_v2", second)
    assert used(job) == host.held() == before


def test_with_no_figure_a_neighbours_leap_during_a_load_costs_little(machine, new_slice, meddled):
    host = machine(nvml_pids="one", context_memory=CONTEXT)
    job = new_slice(host, CAP).job(**meddled(host, 6 * GiB)).init()
    job.kernel()
    assert used(job) == LARGEST_CONTEXT + 32 * MiB


def test_a_figure_that_drops_to_zero_lifts_nothing(machine, new_slice):
    sliced = new_slice(machine(context_memory=CONTEXT, module_memory=200 * MiB), CAP)
    job = sliced.job().init()
    job.kernel()
    sliced.machine.set(nvml_figures="zero")
    assert job.try_alloc(CAP - CONTEXT) == OOM
    job.alloc(CAP - CONTEXT - 200 * MiB)
    assert job.try_alloc(1) == OOM


@pytest.mark.parametrize("listing", ["omitted", "counted"])
@pytest.mark.parametrize("way", ["plain", "pool"])
def test_managed_memory_is_charged_once_and_hides_no_code(way, listing, machine, new_slice):
    costs = {"module_memory": 200 * MiB, "launch_memory": 50 * MiB}
    sliced = new_slice(machine(nvml_managed=listing, **costs), 8 * GiB)
    job = sliced.job().init()
    if way == "plain":
        addresses = [job.ok("cuMemAllocManaged", Out(), size, 1) for size in (4 * GiB, 100)]
    else:
        pool = job.ok("cuMemPoolCreate", Out(), struct.pack("4i72x", 2, 0, 0, 0))
        addresses = [job.ok("cuMemAllocFromPoolAsync", Out(), 4 * GiB, pool, 0)]
    assert job.launch(job.kernel(), 0) == 0
    job.ok("cuCtxSynchronize")
    assert used(job) == sliced.machine.held()
    for address in addresses:
        job.free(address)
    job.kernel()
    job.ok("cuCtxSynchronize")
    assert used(job) == sliced.machine.held()


@pytest.mark.parametrize("listing", ["omitted", "counted"])
@pytest.mark.parametrize("released", ["managed", "plain", "plain on a busy stream", "code"])
def test_managed_memory_is_charged_once_after_a_release(released, listing, machine, new_slice):
    sliced = new_slice(machine(nvml_managed=listing, module_memory=GiB), 8 * GiB)
    job = sliced.job().init()
    module = job.ok("cuModuleLoadData", Out(), ".entry k()")
    meet = job.kernel("sim_meet")
    managed = released == "managed"
    address = job.ok("cuMemAllocManaged", Out(), GiB, 1) if managed else job.alloc(GiB)
    job.ok("cuMemAllocManaged", Out(), GiB, 1)
    if released == "plain on a busy stream":
        assert job.launch(meet, 0, 2) == 0
    if released == "code":
        job.ok("cuModuleUnload", module)
    else:
        job.ok("cuMemFreeAsync", address, 0)
    assert used(job) == sliced.machine.held()
    if released == "plain on a busy stream":
        other = sliced.machine.job().init()
        assert other.launch(other.kernel("sim_meet"), 0, 2) == 0
    job.ok("cuStreamSynchronize", 0)
    assert used(job) == sliced.machine.held(pid=job.pid)


# vLLM has a piece for each layer and batch size, and PyTorch's cache grows as they are captured.
START = """
def made(name, *arguments):
    result, value = call(name, {"layout": "Q"}, *arguments)
    assert result == 0, (name, result)
    return value
for _ in range(100):
    made("cuModuleGetFunction", made("cuModuleLoadData", ".entry k()"), "k")
graph = made("cuGraphCreate", 0)
for piece in range(1000):
    made("cuGraphInstantiateWithFlags", graph, 0)
    call("cuCtxSynchronize")
    made("cuMemAlloc_v2", 2 << 20)"""
CHURN = """
while True:
    call("cuMemFree_v2", call("cuMemAlloc_v2", {"layout": "Q"}, 2 << 20)[1])
    __import__("time").sleep(0.0002)"""


@pytest.mark.parametrize("name", ["host", "container on 550", "gVisor"])
@pytest.mark.parametrize("mode", ["isolated", "overlap"])
def test_a_start_like_vllms_reads_the_process_list_under_200_times(mode, name, machine, new_slice):
    world = WORLDS[name]
    host = machine(**world.knobs, module_memory=2 * MiB, graph_exec_memory=2 * MiB)
    host.job().init().send(CHURN)
    pipes = host.directory / "pipes" if mode == "overlap" else ""
    if pipes:
        host.run(
            "nvidia-cuda-mps-control", "-d", env={"CUDA_MPS_PIPE_DIRECTORY": pipes}, check=True
        )
    job = new_slice(host, 6 * GiB, pipes=pipes).job(*world.prefix).init()
    job.eval(START)
    assert lists_read(host) < 200
    if world.has_figures:
        assert used(job) == host.held(pid=job.pid)


def test_small_loads_are_charged_as_they_come_and_stop_at_the_cap(machine, new_slice):
    sliced = new_slice(machine(context_memory=CONTEXT, module_memory=4 * MiB), GiB)
    job = sliced.job().init()
    for count in range(1, 4):
        job.kernel()
        assert sliced.used() == CONTEXT + count * 4 * MiB
    assert job.eval(loads(155)) == [0] * 153 + [OOM] * 2
    assert sliced.used() == sliced.machine.held() == GiB
    assert sliced.machine.inspect()["gpus"][0]["memory_peak"] == GiB + 4 * MiB


def test_a_neighbour_that_frees_as_much_hides_at_most_31_loads(machine, new_slice, meddled):
    host = machine(context_memory=CONTEXT, module_memory=10 * MiB)
    sliced = new_slice(host, CONTEXT + 100 * MiB)
    job = sliced.job(**meddled(host, 0)).init()
    results = job.eval(loads(40))
    assert results.index(OOM) == 31
    assert sliced.used() == host.held() == CONTEXT + 310 * MiB


def test_what_a_neighbour_takes_is_charged_for_a_while_and_refuses_nothing(
    machine, new_slice, meddled
):
    host = machine(context_memory=CONTEXT)
    sliced = new_slice(host, GiB)
    job = sliced.job(**meddled(host, 50 * MiB)).init()
    excess = []
    for _ in range(5):
        job.kernel()
        excess.append(sliced.used() - CONTEXT)
    assert 0 < max(excess) <= STEP and excess[-1] > 0
    job.alloc(GiB - CONTEXT)
    assert job.eval(loads(3)) == [0] * 3
    assert sliced.used() == GiB
