"""GPUs whose memory is the host's (GB10), or is managed by Linux (GH200)."""

import pytest
from support import GiB, Out, require_root, wait_until
from support.agent import Agent, gpu, hold, refusal, run

OOM = 2
USABLE = 64 * GiB


def integrated(machine):
    return machine(gpus="1x64GiB", unified="integrated", reserved_memory=0)


def test_an_integrated_gpu_is_sliced_and_keeps_the_cap(machine):
    box = integrated(machine)
    job = hold(box, "--memory 8G").init()
    assert (job.try_alloc(7 * GiB), job.try_alloc(GiB)) == (0, OOM)
    assert job.meminfo()[1] == 8 * GiB
    assert job.ok("nvmlDeviceGetMemoryInfo", job.nvml_device(), Out("QQQ"))[0] == 8 * GiB
    assert (gpu(box)["memory_total"], gpu(box)["memory_left_to_host"]) == (USABLE, 8 * GiB)
    assert box.run("gpuslice", "doctor").returncode == 0
    assert "would free none" in refusal(run(box, "--memory 1G --suspendable"))
    check = box.run("gpuslice", "selftest", "--only=suspend")
    assert check.returncode == 3 and "would free none" in check.stdout


def test_even_a_whole_integrated_gpu_leaves_the_host_its_reserve(machine, tmp_path):
    box = integrated(machine)
    Agent(box, tmp_path, "gpuslice: {hostReserve: 20G}")
    assert "can give at most 44 GiB" in refusal(run(box, "--memory 45G"))
    job = hold(box).init()
    assert (job.try_alloc(43 * GiB), job.try_alloc(GiB)) == (0, OOM)


def test_a_program_outside_gpuslice_counts_with_no_total_to_go_by(machine):
    box = integrated(machine)
    box.job().init().alloc(30 * GiB)
    assert "outside gpuslice hold 30.2" in refusal(run(box, "--memory 30G"))


def test_what_the_host_takes_beyond_its_reserve_is_not_granted(machine, tmp_path):
    require_root()
    box = integrated(machine)
    meminfo = tmp_path / "meminfo"
    meminfo.write_text(f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {34 << 20} kB\n")
    script = f"mount --bind {meminfo} /proc/meminfo && exec gpusliced"
    box.popen("unshare", "--mount", "sh", "-c", script)
    wait_until((box.state_dir / "agent.sock").exists, "the agent to listen")
    wait_until(lambda: gpu(box)["memory_usable"] // (GiB // 2) == 68, "the host's use to count")


def test_freed_memory_that_stays_counted_is_granted_again(machine):
    box = machine(gpus="1x96GiB", unified="numa")
    assert run(box, "--memory 90G", "gpuslice-load", "--memory=89G", "--kernels=1").returncode == 0
    observer = box.job()
    assert observer.ok("nvmlDeviceGetMemoryInfo", observer.nvml_device(), Out("QQQ"))[2] > 89 * GiB
    job = hold(box, "--memory 60G").init()
    assert (job.try_alloc(59 * GiB), job.try_alloc(GiB)) == (0, OOM)
    box.job().init().alloc(20 * GiB)
    assert gpu(box)["memory_unmanaged"] // GiB == 20


@pytest.mark.parametrize("mode", ["isolated", "overlap"])
@pytest.mark.parametrize("kind", ["integrated", "numa"])
def test_a_slice_sees_its_room_as_free_though_the_driver_counts_stale_pages(kind, mode, machine):
    """vLLM refuses to start, and llama.cpp leaves layers off the GPU, by this figure."""
    box = machine(gpus="1x64GiB", unified=kind)
    assert run(box, "--memory 54G", "gpuslice-load", "--memory=53G", "--kernels=1").returncode == 0
    job = hold(box, f"--memory 32G --mode {mode}").init()
    room = 32 * GiB - box.held(pid=job.pid)
    assert job.meminfo() == (room, 32 * GiB)
    assert job.ok("nvmlDeviceGetMemoryInfo", job.nvml_device(), Out("QQQ"))[1] == room
    assert box.job().init().meminfo()[0] < 11 * GiB
    assert (job.try_alloc(31 * GiB), job.try_alloc(GiB)) == (0, OOM)


def test_a_job_that_is_suspended_from_a_numa_node_makes_room_and_comes_back(machine):
    box = machine(gpus="1x16GiB", unified="numa")
    job = hold(box, "--memory 12G --suspendable --priority low").init()
    address = job.alloc(6 * GiB)
    job.ok("cuMemsetD8_v2", address, 7, 1)
    load = ["gpuslice-load", "--memory=11G", "--kernels=1"]
    assert run(box, "--memory 12G --mode isolated", *load).returncode == 0
    assert job.ok("cuMemcpyDtoH_v2", Out("B"), address, 1) == 7


def test_memory_is_not_taken_for_stale_while_a_program_has_no_figure(machine):
    box = machine(gpus="1x64GiB", unified="numa", nvml_figures="unavailable")
    box.job().init().alloc(40 * GiB)
    refusal(run(box, "--memory 50G"))
