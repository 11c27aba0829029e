"""A job with whole GPUs may run its own MPS. In any other slice, it is told that it cannot."""

import pytest
from support import GiB, MiB, Out, wait_until
from support.agent import Agent, gpu, is_alive, ls, on_gpu, run, slices

CONTROL = "nvidia-cuda-mps-control"
SM_COUNT = 16
HALF = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50"
OWN_DIRECTORY = "export CUDA_MPS_PIPE_DIRECTORY=$GPUSLICE_SIM_DIR/tmp/own"
WARNING = "the job's own MPS daemon is not used"
LOAD = "gpuslice-load --kernels 1"


def wrapped(box, options, setup):
    """A scriptable job, behind a wrapper that has run `setup`."""
    wrapper = ("sh", "-ec", f'{setup}; exec "$@"', "sh")
    return box.job("gpuslice", "run", *options.split(), "--", *wrapper)


def own_daemon(box):
    return int((box.directory / f"tmp/own/{CONTROL}.pid").read_text())


@pytest.mark.parametrize(
    "start",
    [
        f"{OWN_DIRECTORY}; {CONTROL} -d",
        f"{CONTROL} -d",
        f"unset CUDA_VISIBLE_DEVICES; {OWN_DIRECTORY}; {CONTROL} -d",
        'eval "$(gpuslice mps start --gpu 0 --server)"',
    ],
)
def test_a_whole_gpu_job_is_a_client_of_its_own_daemon_on_its_own_gpu(machine, start):
    box = machine(gpus="2x16GiB")
    job = wrapped(box, "--gpu 1", f"{start}; export {HALF}").init()
    assert job.ok("cuDeviceGetAttribute", Out("i"), SM_COUNT, 0) == 54
    assert job.uuids() == box.uuids()[1:]
    assert len(on_gpu(box, "mps_server")) == 1
    assert box.held(0) == 0


def clients(box):
    return {process["pid"] for process in on_gpu(box, "mps_client")}


@pytest.mark.parametrize("first", ["--gpu 0", "--gpu 0 --memory 4G --mode isolated"])
def test_a_daemon_that_is_given_no_directory_is_its_jobs_alone(machine, first):
    box = machine(gpus="3x16GiB")
    owner = wrapped(box, first, f"{CONTROL} -d").init()
    plain = wrapped(box, "--gpu 1", f"! echo quit | {CONTROL}").init()
    second = wrapped(box, "--gpu 2", f"{CONTROL} -d; echo get_server_list | {CONTROL}").init()
    box.job().init()
    assert [job.uuids() for job in (owner, plain, second)] == [[uuid] for uuid in box.uuids()]
    assert clients(box) == ({owner.pid, second.pid} if first == "--gpu 0" else {second.pid})


def test_a_job_neither_uses_nor_stops_anothers_daemon_in_a_directory_that_both_name(machine):
    box = machine(gpus="2x16GiB")
    owner = wrapped(box, "--gpu 0", f"{OWN_DIRECTORY}; {CONTROL} -d")
    assert owner.pid
    script = f"{OWN_DIRECTORY}; {CONTROL} -d; {LOAD} && echo quit | {CONTROL}"
    result = run(box, "--gpu 1", "sh", "-c", script, check=True)
    assert "is another job's, so this process runs without MPS" in result.stderr
    assert '"quit" is not sent' in result.stderr
    assert clients(box) == set()
    owner.init()
    assert clients(box) == {owner.pid}


def test_a_job_may_set_and_stop_its_own_daemon(machine):
    script = (
        f"{CONTROL} -d; echo set_default_active_thread_percentage 50 | {CONTROL}; {LOAD}; "
        f"echo quit | {CONTROL}; {LOAD}"
    )
    result = run(machine(), "", "sh", "-ec", script, check=True)
    assert result.stdout.index(" 54 SMs") < result.stdout.index(" 108 SMs")
    assert result.stderr == ""


def test_it_may_use_a_daemon_that_it_was_started_under(machine):
    box = machine()
    script = f'eval "$(gpuslice mps start)"; {HALF} gpuslice run -- {LOAD}'
    result = box.run("sh", "-ec", script, check=True)
    assert " 54 SMs" in result.stdout and WARNING not in result.stderr


@pytest.mark.parametrize("client", ["export CUDA_VISIBLE_DEVICES=0", "unset CUDA_VISIBLE_DEVICES"])
def test_a_daemon_on_one_of_the_jobs_gpus_numbers_it_afresh(machine, client):
    box = machine(gpus="3x16GiB")
    setup = f"{OWN_DIRECTORY}; CUDA_VISIBLE_DEVICES=1 {CONTROL} -d; {client}"
    job = wrapped(box, "--gpu 1,2", setup).init()
    job.alloc(GiB)
    assert job.uuids() == box.uuids()[2:]
    (listed,) = ls(box)["slices"]
    assert [entry["memory_used"] > GiB for entry in listed["gpus"]] == [False, True]


def test_its_server_counts_as_the_jobs_and_is_no_escape(machine, tmp_path):
    box = machine(gpus="2x16GiB")
    Agent(box, tmp_path, "gpuslice: {stopEscapes: true}")
    job = wrapped(box, "--gpu 1 --name own", f"{OWN_DIRECTORY}; {CONTROL} -d").init()
    job.alloc(GiB)
    assert slices(box)["own"]["gpus"][0]["memory_used"] == box.held(1)
    # An escape that began later is stopped, so the server has had its chance to be.
    assert run(
        box, "--gpu 0", "env", "-u", "LD_PRELOAD", "gpuslice-load", "--duration=50s"
    ).returncode

    assert slices(box)["own"]["warnings"] == []
    assert gpu(box, 1)["unmanaged"] == []
    assert job.try_alloc(MiB) == 0
    refused = box.run("gpuslice", "set", "own", "--compute", "50")
    assert (refused.returncode, "runs its own MPS" in refused.stderr) == (1, True)


@pytest.mark.parametrize("ending", ["exit", "stop", "never a client"])
def test_the_daemon_and_server_that_a_job_leaves_end_with_it(machine, ending):
    box = machine()
    bystander = {"CUDA_MPS_PIPE_DIRECTORY": box.directory / "tmp/other"}
    box.run(CONTROL, "-d", env=bystander, check=True)
    job = wrapped(box, "--name own", f"{OWN_DIRECTORY}; {CONTROL} -d")
    assert job.pid
    daemon, usable = own_daemon(box), gpu(box)["memory_usable"]
    if ending != "never a client":
        job.init()
    box.run("gpuslice", "stop", "own", check=True) if ending == "stop" else job.exit()

    assert ls(box)["slices"] == []
    wait_until(lambda: not is_alive(daemon) and box.held() == 0, "the job's MPS to end")
    assert gpu(box)["memory_usable"] == usable
    run(box, "", *LOAD.split(), check=True)
    box.run("gpuslice", "mps", "status", env=bystander, check=True)


@pytest.mark.parametrize(
    "options",
    ["--memory 4G --mode isolated", "--share 1/2 --mode overlap", "--share 1/1 --mode overlap"],
)
def test_any_other_job_is_told_that_its_daemon_is_not_used(machine, options):
    box = machine()
    assert "MPS" not in run(box, options, *LOAD.split(), check=True).stderr
    script = f"{OWN_DIRECTORY}; {CONTROL} -d; echo client >&2; {LOAD}; echo ps | {CONTROL}"
    result = run(box, options, "sh", "-ec", script, check=True)
    by_daemon, by_client = result.stderr.split("client\n", 1)
    assert WARNING in by_daemon and WARNING in by_client
    assert result.stdout.endswith("Server not found\n")


def test_a_slice_that_has_been_shrunk_is_whole_no_longer(machine):
    box = machine()
    script = (
        f"{OWN_DIRECTORY}; {CONTROL} -d; export {HALF}; {LOAD}; "
        f"gpuslice set own --memory 4G >/dev/null 2>&1; echo shrunk >&2; {LOAD}"
    )
    result = run(box, "--name own", "sh", "-ec", script, check=True)
    before, after = result.stderr.split("shrunk\n")
    assert WARNING not in before and WARNING in after
    assert result.stdout.index(" 54 SMs") < result.stdout.index(" 108 SMs")
    wait_until(lambda: not on_gpu(box, "mps_server"), "the job's server to end")
