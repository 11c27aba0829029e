"""What a job is told of processes and of free memory is true."""

import pytest
from support import GiB, MiB, Out, agent, nvml
from support.nvml import NOT_FOUND, WORLDS, entries

OOM, INSUFFICIENT_SIZE = 2, 7
CONTEXT, RESERVE = 300 * MiB, 256 * MiB
MEMORY_V2 = 40 | 2 << 24
DRIVER_580 = 13000


def nvml_memory(job):
    """Both versions: total, free and used; and total, reserved, free and used."""
    device = job.nvml_device()
    first = job.ok("nvmlDeviceGetMemoryInfo", device, Out("3Q"))
    return first, job.ok("nvmlDeviceGetMemoryInfo_v2", device, Out("I4Q", MEMORY_V2))[1:]


def named(asker, pid, memory):
    """An entry with its program, which is Python unless an emulator runs that."""
    return pid, memory, asker.eval(f"os.readlink('/proc/{pid}/exe')")


def start_mps(host):
    pipes = host.directory / "pipes"
    host.run("nvidia-cuda-mps-control", "-d", env={"CUDA_MPS_PIPE_DIRECTORY": pipes}, check=True)
    return pipes


@pytest.mark.parametrize("long_records", [0, 1])
@pytest.mark.parametrize("mode", ["isolated", "overlap"])
def test_every_version_of_every_list_holds_only_the_slices_processes(
    mode, long_records, machine, new_slice
):
    host = machine(driver_version=DRIVER_580, nvml_long_records=long_records)
    pipes = start_mps(host) if mode == "overlap" else ""
    new_slice(host, 10 * GiB, pipes=pipes).job().init().alloc(8 * GiB)
    sliced = new_slice(host, 2 * GiB, pipes=pipes)
    first, second = sliced.job().init(), sliced.job().init()
    host.job().init()
    second.alloc(GiB)
    own = [(first.pid, CONTEXT), (second.pid, CONTEXT + GiB)]
    expected = {"Compute": own, "Graphics": [], "MPSCompute": own if pipes else []}
    layouts = {**nvml.VERSIONS, "_v3": "IQIIQ" if long_records else "IQII"}
    for asker in (first, sliced.job()):
        for kind, listed in expected.items():
            for version, layout in layouts.items():
                assert entries(asker, kind, version, layout) == listed, (kind, version)
            assert nvml.details(asker, kind) == listed
            assert nvml.private_entries(asker, kind) == [named(asker, *entry) for entry in listed]


@pytest.mark.parametrize("world", WORLDS.values(), ids=list(WORLDS))
def test_a_job_finds_itself_once_with_its_charge_whatever_nvml_says(world, machine, new_slice):
    host = machine(**world.knobs, driver_version=DRIVER_580)
    host.job().init().alloc(8 * GiB)
    sliced = new_slice(host, 2 * GiB)
    job = sliced.job(*world.prefix).init()
    job.ok("cuCtxCreate_v2", Out(), 0, 0)
    job.alloc(GiB)
    on_host = host.inspect()["processes"][1]["pid"]
    pid = on_host if world.knobs.get("nvml_pids") == "host" else job.pid
    assert entries(job) == [(pid, GiB + 2 * CONTEXT)]
    asker = sliced.job()
    assert nvml.private_entries(asker) == [named(asker, on_host, GiB + 2 * CONTEXT)]
    assert entries(job, "Graphics") == entries(job, "MPSCompute") == []


def test_a_list_says_how_much_room_it_needs_and_drops_the_dead(machine, new_slice):
    host = machine(pid_offset=5_000_000)
    host.job().init()
    sliced = new_slice(host, GiB)
    watcher = sliced.job()
    ask = ("nvmlDeviceGetComputeRunningProcesses", watcher.nvml_device())
    assert watcher.call(*ask, Out("I"), None) == (0, 0)
    first, second = sliced.job().init(), sliced.job().init()
    assert watcher.call(*ask, Out("I"), None) == (INSUFFICIENT_SIZE, 2)
    assert watcher.call(*ask, Out("I", 1), Out("IQ")) == (INSUFFICIENT_SIZE, 2, 0, 0)
    assert watcher.status(*ask, None, None) == 2
    first.exit()
    assert entries(watcher) == [(second.pid + 5_000_000, CONTEXT)]
    host.set(gpu_lost=1)
    assert watcher.status(*ask, Out("I"), None) == 15


def test_utilisation_and_accounting_are_only_the_slices(machine, new_slice):
    host = machine(utilization=10, nvml_accounting=1)
    neighbour = host.job().init()
    job = new_slice(host, GiB).job()
    assert nvml.sampled_pids(job) == nvml.accounted_pids(job) == []
    job.init()
    assert nvml.sampled_pids(job) == nvml.accounted_pids(job) == [job.pid]
    ask = ("nvmlDeviceGetAccountingStats", job.nvml_device())
    assert [job.status(*ask, one.pid, Out("56x")) for one in (job, neighbour)] == [0, NOT_FOUND]
    assert nvml.sampled_pids(neighbour) == [neighbour.pid, job.pid]


def test_hamis_limit_hides_neighbours_only_on_the_gpu_that_it_is_for(machine, hami):
    host = machine(gpus="2x16GiB")
    neighbour = host.job().init(0).init(1)
    limited = hami(host, CUDA_DEVICE_MEMORY_LIMIT_0="1g")
    assert limited.job().nvml_processes(0) == {}
    job = limited.job().init(0)
    for asker in (job, limited.job()):
        assert asker.nvml_processes(0) == {job.pid: CONTEXT}
        assert asker.nvml_processes(1) == {neighbour.pid: CONTEXT}


def test_nvidia_smis_table_is_left_alone_on_a_driver_whose_layout_is_unknown(machine, new_slice):
    host = machine()
    neighbour = host.job().init()
    job = new_slice(host, GiB).job()
    assert nvml.private_entries(job) == [named(job, neighbour.pid, CONTEXT)]


@pytest.mark.parametrize("reenters", [0, 1])
@pytest.mark.parametrize("origin", ["slice", "hami"])
def test_free_memory_is_never_more_than_the_card_has(origin, reenters, machine, new_slice, hami):
    host = machine(nvml_reenters=reenters)
    limited = (
        new_slice(host, 8 * GiB) if origin == "slice" else hami(host, CUDA_DEVICE_MEMORY_LIMIT="8g")
    )
    job = limited.job().init()
    neighbour = host.job().init()
    neighbour.alloc(14 * GiB)
    free = neighbour.meminfo()[0]
    assert job.meminfo() == (free, 8 * GiB)
    assert job.ok("cuMemGetInfo", Out("I"), Out("I"))[0] == free
    for asker in (job, limited.job()):
        assert nvml_memory(asker) == (
            (8 * GiB, free, 8 * GiB - free),
            (8 * GiB, 8 * GiB - free - CONTEXT, free, CONTEXT),
        )
    job.alloc(free)
    assert (job.meminfo()[0], job.try_alloc(1)) == (0, OOM)


def test_a_whole_gpu_is_shown_as_it_is_and_the_driver_answers_every_request(machine, tmp_path):
    box = machine(gpus="2x16GiB")
    outsider = box.job().init()
    with open(tmp_path / "stderr", "w") as stderr:
        job = agent.hold(box, "--name whole --gpu 0", stderr=stderr).init()
    assert job.meminfo() == outsider.meminfo()
    assert nvml_memory(job) == nvml_memory(outsider)
    assert entries(job) == entries(outsider)
    assert job.ok("nvmlDeviceGetCount", Out("I")) == 1

    beyond = ("cuMemAllocManaged", Out(), 20 * GiB, 1)
    job.status(*beyond)
    outsider.exit()
    job.alloc(16 * GiB - RESERVE - CONTEXT - 320 * MiB)
    entry = agent.slices(box)["whole"]
    assert (entry["gpus"][0]["refusals"], entry["warnings"]) == (0, [])
    assert (tmp_path / "stderr").read_text() == ""

    box.run("gpuslice", "set", "whole", "--memory", "15360M", check=True)
    assert (job.status(*beyond), job.meminfo()[1]) == (OOM, 15 * GiB)
    assert agent.slices(box)["whole"]["gpus"][0]["refusals"] == 1
