"""Each byte on a GPU is counted once, and as its owner's, whatever NVML says of processes."""

import subprocess

import pytest
from support import GiB, MiB, Out, require_root, wait_until
from support.agent import gpu, hold, ls, on_gpu, refusal, run, slices
from support.nvml import CONTAINER, WORLDS

RESERVE, CONTEXT, SERVER = 256 * MiB, 300 * MiB, 32 * MiB
USABLE = 16 * GiB - RESERVE
DRIVER_SLACK = 16 * MiB
MODES = ("overlap", "isolated")


def start(box, options, *prefix):
    return box.job("gpuslice", "run", *options.split(), "--", *prefix).init()


def let_the_survey_settle(box):
    """The agent believes in an escape, or in memory that nobody explains, only when it has lasted.

    So this makes some that it will believe in later than in any that is there now: a stranger's
    managed memory, which no list shows. Returns the stranger's size.
    """
    before = gpu(box)["memory_unmanaged"]
    stranger = box.job().init()
    stranger.ok("cuMemAllocManaged", Out(), GiB, 1)
    wait_until(lambda: gpu(box)["memory_unmanaged"] > before + GiB, "the stranger to be counted")
    return GiB + CONTEXT


def about(size):
    return pytest.approx(size, abs=DRIVER_SLACK)


@pytest.mark.parametrize("world", WORLDS.values(), ids=list(WORLDS))
def test_jobs_are_counted_once_and_a_stranger_beside_them(world, machine):
    box = machine(**world.knobs)
    jobs = [start(box, f"--name {mode} --memory 4G --mode {mode}", *world.prefix) for mode in MODES]
    for job in jobs:
        job.alloc(job.meminfo()[0])
    stranger = let_the_survey_settle(box)

    listing = ls(box)
    (card,) = listing["gpus"]
    assert card["memory_unmanaged"] == about(stranger)
    assert card["mps"]["memory_used"] == about(SERVER)
    assert [program["pid"] for program in card["unmanaged"]].count(1) == 0
    for entry in listing["slices"]:
        assert (entry["gpus"][0]["memory_used"], entry["warnings"]) == (4 * GiB, [])
    assert run(box, "--memory 6G").returncode == 0
    assert "no room" in refusal(run(box, "--memory 6656M"))


def test_code_that_a_job_cannot_count_does_not_keep_the_last_quarter_out(machine):
    box = machine(nvml_pids="one", module_memory=200 * MiB, mps_absent=1)
    for _ in range(3):
        start(box, "--share 1/4").kernel()
    assert hold(box, "--share 1/4").init().meminfo()[1] == USABLE // 4
    assert gpu(box)["memory_unmanaged"] == 0


def test_a_small_stranger_is_not_taken_for_a_jobs_code(machine):
    box = machine(nvml_pids="one")
    hold(box, "--memory 4G --mode isolated").init()
    box.job().init()
    assert wait_until(lambda: gpu(box)["memory_unmanaged"], "the stranger") == about(CONTEXT)


def test_a_jobs_managed_memory_is_not_also_a_strangers(machine):
    box = machine()
    job = hold(box, "--memory 6G --mode isolated").init()
    job.ok("cuMemAllocManaged", Out(), 5 * GiB, 1)
    stranger = let_the_survey_settle(box)
    assert gpu(box)["memory_unmanaged"] == about(stranger)


@pytest.mark.parametrize("gap", [3 * MiB, 13 * MiB])
def test_what_the_driver_takes_in_nobodys_name_is_no_strangers_and_is_not_waited_for(gap, machine):
    box = machine(unlisted_memory=gap, mps_absent=1)
    jobs = [hold(box, "--share 1/4").init() for _ in range(4)]
    assert [job.meminfo()[1] for job in jobs] == [USABLE // 4] * 4
    assert gpu(box)["memory_unmanaged"] == 0
    for job in jobs:
        job.alloc(job.meminfo()[0] // (2 * MiB) * (2 * MiB))
    assert box.held() > USABLE - gap - 2 * MiB


@pytest.mark.parametrize("pids", ["host", "namespace_zero", "namespace"])
def test_an_agent_in_a_container_counts_a_job_in_another_once(pids, machine):
    require_root()
    box = machine(nvml_pids=pids)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    script = "gpuslice run --name job --memory 6G --mode isolated -- sh -c 'env -0; echo; read end'"
    home = box.popen(*CONTAINER, "sh", "-c", script, **pipes)
    env = dict(entry.split("=", 1) for entry in home.stdout.readline().split("\0")[:-1])
    job = box.job(*CONTAINER, env=env).init()
    job.alloc(job.meminfo()[0])
    stranger = let_the_survey_settle(box)
    assert gpu(box)["memory_unmanaged"] == about(stranger)
    assert slices(box)["job"]["warnings"] == []


def test_an_escape_is_reported_though_nvml_has_no_figure_for_it(machine):
    box = machine(nvml_figures="unavailable")
    escaped = start(box, "--name a --memory 1G", "env", "-u", "LD_PRELOAD")
    assert wait_until(lambda: slices(box)["a"]["warnings"], "the escape") == [
        f"process {escaped.pid} has escaped: it holds memory on GPU 0 without the quota library"
    ]


@pytest.mark.parametrize("name", ["container", "container on 550"])
def test_the_time_that_a_job_in_a_container_uses_is_found(name, machine):
    box = machine(**WORLDS[name].knobs, utilization=40)
    start(box, "--name a", *WORLDS[name].prefix)
    assert slices(box)["a"]["gpus"][0]["compute_used"] == 40


def test_a_whole_gpu_jobs_own_mps_server_and_clients_are_the_jobs(machine):
    box = machine()
    script = f'export CUDA_MPS_PIPE_DIRECTORY={box.directory}/own; nvidia-cuda-mps-control -d; "$@"'
    job = start(box, "--name whole", "sh", "-c", script, "sh")
    job.alloc(GiB)
    assert [client["pid"] for client in on_gpu(box, "mps_client")] == [job.pid]
    stranger = let_the_survey_settle(box)

    entry = slices(box)["whole"]
    assert (entry["gpus"][0]["memory_used"], entry["warnings"]) == (GiB + CONTEXT + SERVER, [])
    assert gpu(box)["memory_unmanaged"] == about(stranger)
