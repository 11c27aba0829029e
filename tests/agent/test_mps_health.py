"""The agent proves its MPS daemons, notices when they fail, and brings them back.

These show that each kind of fault is recognised in a real daemon. What the agent then does over
minutes, and after a start that hangs, is in tests/unit/agent/mps_test.cc, on a virtual clock.
"""

import contextlib
import os
import re
import signal
import subprocess

import pytest
from support import BIN, GiB, MiB, require_root, wait_until
from support.agent import (
    Agent,
    agent_pid,
    daemon_pid,
    gpu,
    hold,
    is_alive,
    kill,
    ls,
    on_gpu,
    refusal,
    run,
    slices,
)

LOAD = ("gpuslice-load", "--kernels", "1")
OVERLAP = "--share 1/4 --mode overlap"


def log_of(box):
    return (box.state_dir / "agent.log").read_text()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("mps_start_fails", "exited with status 1"),
        ("mps_server_crashes", "MPS logged: "),
        ("mps_fallback", "without attaching"),
    ],
)
def test_a_daemon_that_cannot_serve_a_client_gets_no_job(machine, fault, cause):
    box = machine(f"{fault}=1")
    assert cause in refusal(run(box, OVERLAP, timeout=120))
    assert cause in gpu(box)["mps"]["problem"]
    assert gpu(box)["memory_granted"] == 0

    hold(box, "--share 1/4 --name fallback").init()
    assert slices(box)["fallback"]["mode"] == "isolated"
    assert cause in slices(box)["fallback"]["mode_reason"]
    assert not on_gpu(box, "mps_server")


def test_a_late_socket_is_waited_for(machine):
    box = machine(mps_socket_delay="1500ms")
    job = hold(box, OVERLAP).init()
    assert [p["pid"] for p in on_gpu(box, "mps_client")] == [job.pid]


def kill_server(box):
    server = next(p for p in on_gpu(box, "mps_server") if p["gpus"][0]["memory_held"])
    os.kill(server["pid"], signal.SIGKILL)


FAULTS = {
    "daemon killed": (lambda box: kill(daemon_pid(box)), "no MPS daemon"),
    "daemon wedged": (lambda box: os.kill(daemon_pid(box), signal.SIGSTOP), "reply"),
    "fatal fault": (lambda box: box.set("mps_fault.0=1"), "FAULT"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_names_its_jobs_spares_other_gpus_and_is_recovered_from(machine, fault):
    box = machine(gpus="2x16GiB")
    hold(box, f"{OVERLAP} --gpu 0 --name hit").init()
    spared = hold(box, f"{OVERLAP} --gpu 1 --name spared").init()
    before = [daemon_pid(box, 0), daemon_pid(box, 1)]
    cause, symptom = FAULTS[fault]
    cause(box)

    (warning,) = wait_until(lambda: slices(box)["hit"]["warnings"], "the fault to be noticed")
    assert symptom in warning
    assert "affected jobs: hit\n" in log_of(box)
    run(box, f"{OVERLAP} --gpu 0 --wait=40s", *LOAD, check=True)
    assert gpu(box)["healthy"] and not is_alive(before[0])
    assert daemon_pid(box, 1) == before[1]
    assert (spared.try_alloc(MiB), slices(box)["spared"]["warnings"]) == (0, [])


def front_end(box):
    """Somebody's nvidia-cuda-mps-control, left open: a function that puts a command to it."""
    env = {"CUDA_MPS_PIPE_DIRECTORY": gpu(box)["mps"]["pipe_directory"]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def ask(command):
        print(command, file=session.stdin, flush=True)
        return session.stdout.readline().strip()

    while True:  # It is dropped if it comes during one of the agent's.
        session = box.popen("nvidia-cuda-mps-control", env=env, **pipes)
        with contextlib.suppress(BrokenPipeError):
            if ask("get_server_list"):
                return ask


@pytest.mark.parametrize("drop", ["loud", "quiet_success", "quiet_failure"])
def test_a_daemon_that_somebody_holds_open_takes_jobs_and_is_still_watched(machine, drop):
    box = machine(mps_drop=drop)
    hold(box, f"{OVERLAP} --name hit").init()
    front_end(box)
    kill(agent_pid(box))
    run(box, OVERLAP, *LOAD, check=True)
    assert "cannot be asked" in box.run("gpuslice", "ready").stderr
    assert slices(box)["hit"]["warnings"] == []
    kill_server(box)
    (warning,) = wait_until(lambda: slices(box)["hit"]["warnings"], "the fault to be noticed")
    assert "server has died" in warning


@pytest.mark.parametrize("program", [None, "#!/no/such/shell\n", "#!/bin/sh\nkill -9 $$\n"])
def test_an_agent_that_cannot_run_the_control_program_spares_the_daemon(machine, tmp_path, program):
    box = machine()
    job = hold(box, f"{OVERLAP} --name a").init()
    daemon = daemon_pid(box)
    if program:
        (tmp_path / "nvidia-cuda-mps-control").write_text(program)
        (tmp_path / "nvidia-cuda-mps-control").chmod(0o755)
    kill(agent_pid(box))
    box.run(BIN / "gpuslice", "ls", env={"PATH": tmp_path}, check=True)
    wait_until(lambda: re.search("cannot be asked|stopped", log_of(box)), "the first check")
    assert is_alive(daemon) and job.try_alloc(MiB) == 0
    assert slices(box)["a"]["warnings"] == []


def test_a_gpu_fault_that_is_over_before_any_check_still_names_its_jobs(machine):
    box = machine()
    gone, stays = (hold(box, f"{OVERLAP} --name {name}").init() for name in ("gone", "stays"))
    daemon, agent = daemon_pid(box), agent_pid(box)
    env = {"CUDA_MPS_PIPE_DIRECTORY": gpu(box)["mps"]["pipe_directory"]}
    (server,) = on_gpu(box, "mps_server")

    def state():
        command = f"get_server_status {server['pid']}"
        return box.run("nvidia-cuda-mps-control", input=command, env=env).stdout.strip()

    os.kill(agent, signal.SIGSTOP)
    box.set(mps_fault=1)
    wait_until(lambda: state() == "FAULT")
    gone.exit()
    stays.send("os.execvp('sleep', ['sleep', '99'])")
    wait_until(lambda: state() == "ACTIVE")
    os.kill(agent, signal.SIGCONT)
    for name in "gone", "stays":
        (warning,) = wait_until(lambda name=name: slices(box, "--all")[name]["warnings"])
        assert "fatal GPU error" in warning
    assert daemon_pid(box) == daemon


def test_a_client_killed_in_flight_wedges_mps_only_until_that_is_noticed(machine):
    box = machine(mps_kill_wedges=1)
    hold(box, f"{OVERLAP} --name neighbour").init()
    victim = hold(box, OVERLAP).init()
    victim.launch(victim.kernel(), 60_000_000_000)
    kill(victim.pid)
    wait_until(lambda: run(box, f"{OVERLAP} --wait=40s", *LOAD).returncode == 0, "recovery")
    assert "MPS failed under it" in slices(box)["neighbour"]["warnings"][0]


def test_a_full_gpu_is_never_probed(machine):
    box = machine()
    jobs = [hold(box, OVERLAP) for _ in range(4)]
    before = daemon_pid(box)
    assert "NEW CLIENT" in last_daemons_log(box)  # the probe, while the GPU was empty
    kill_server(box)
    wait_until(lambda: log_of(box).count("running in") == 2, "the restart")
    assert daemon_pid(box) != before
    assert "NEW CLIENT" not in last_daemons_log(box)
    assert jobs[0].init().try_alloc(GiB) == 0


def last_daemons_log(box):
    (log,) = (box.state_dir / "mps").glob("*/log/control.log")
    return log.read_text().rpartition("Starting control daemon")[2]


def test_a_process_that_misses_mps_does_not_run_on_unlimited(machine):
    box = machine()
    job = hold(box, f"{OVERLAP} --name a")
    box.set(mps_fallback=1)
    with pytest.raises(Exception, match="returned 805"):
        job.init()
    assert "could not attach to MPS" in str(slices(box)["a"]["warnings"])


def test_the_limit_on_mps_clients_is_respected(machine):
    box = machine(driver_version=13000)
    hold(box, "--memory 1G --processes 48")
    assert "49 MPS clients, and the limit is 48" in refusal(run(box, "--memory 1G --mode overlap"))
    hold(box, "--memory 1G --name extra")
    assert slices(box)["extra"]["mode"] == "isolated"


def test_a_program_outside_gpuslice_is_not_captured(machine):
    box = machine()
    hold(box, OVERLAP).init()
    outsider = box.job().init()
    assert [p["pid"] for p in on_gpu(box, "program")] == [outsider.pid]


def test_a_gpu_has_at_most_one_daemon(machine):
    box = machine(gpus="2x16GiB")
    run(box, f"{OVERLAP} --gpu 1", check=True)
    for _ in range(2):
        hold(box, f"{OVERLAP} --gpus 2").init()
    assert len(on_gpu(box, "mps_server")) == 1
    assert "different set of GPUs" in refusal(run(box, OVERLAP))


def test_the_next_agent_adopts_jobs_and_their_daemon(machine):
    box = machine()
    job = hold(box, "--memory 4G --name stays").init()
    leaves = hold(box, "--memory 4G")
    daemon, usable = daemon_pid(box), gpu(box)["memory_usable"]
    kill(agent_pid(box))
    leaves.exit()
    assert (job.try_alloc(3 * GiB), job.try_alloc(3 * GiB)) == (0, 2)

    assert list(slices(box)) == ["stays"]
    assert "no room" in refusal(run(box, "--memory 12G"))
    run(box, OVERLAP, *LOAD, check=True)
    assert (daemon_pid(box), gpu(box)["memory_usable"]) == (daemon, usable)
    box.run("gpuslice", "stop", "stays", check=True)


def test_a_server_that_was_replaced_while_no_agent_ran_names_its_jobs(machine):
    box = machine()
    hold(box, f"{OVERLAP} --name hit").init()
    env = {"CUDA_MPS_PIPE_DIRECTORY": gpu(box)["mps"]["pipe_directory"]}
    kill(agent_pid(box))
    kill_server(box)
    wait_until(lambda: box.run(*LOAD, env=env).returncode == 0, "a client to get a new server")
    assert on_gpu(box, "mps_server")
    (warning,) = wait_until(lambda: slices(box)["hit"]["warnings"], "the fault to be noticed")
    assert "server has died" in warning
    run(box, f"{OVERLAP} --wait=40s", *LOAD, check=True)
    assert gpu(box)["unmanaged"] == []


def compute_mode(box, index=0):
    return box.inspect()["gpus"][index]["compute_mode"]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_exclusive_mode_is_put_back_even_after_a_crash(machine, tmp_path, ending):
    require_root()
    box = machine()
    agent = Agent(box, tmp_path, "gpuslice: {mps: {exclusive: true, idleTimeout: 0}}")
    job = hold(box, OVERLAP).init()
    assert compute_mode(box) == "exclusive_process"
    assert "exclusive mode" in refusal(run(box, "--memory 1G --mode isolated"))
    agent.end(ending)
    assert job.try_alloc(MiB) == 0
    job.exit()
    agent.start()
    wait_until(lambda: compute_mode(box) == "default", "the compute mode to be restored")
    box.run(*LOAD, check=True)


@pytest.mark.parametrize("between_agents", [False, True])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_gpu_keeps_no_other_in_exclusive_mode(machine, tmp_path, lost, between_agents):
    require_root()
    box, other = machine(gpus="2x16GiB"), 1 - lost
    agent = Agent(box, tmp_path, "gpuslice: {mps: {exclusive: true, idleTimeout: 0}}")
    job = hold(box, f"{OVERLAP} --gpus 2")
    box.set(f"gpu_lost.{lost}=1")
    if between_agents:
        agent.end(signal.SIGKILL)
        agent.start()
    job.exit()
    wait_until(lambda: compute_mode(box, other) == "default", "the compute mode to be restored")
    survivor = hold(box, f"{OVERLAP} --gpu {other} --wait=20s").init()

    agent.end(signal.SIGKILL)
    box.set(f"gpu_lost.{lost}=0")
    agent.start()
    wait_until(lambda: compute_mode(box, lost) == "default", "the lost GPU's turn")
    assert survivor.try_alloc(MiB) == 0


@pytest.mark.parametrize("found", ["default", "exclusive_process"])
def test_compute_mode_is_left_alone_and_an_exiting_agent_takes_idle_mps_along(
    machine, tmp_path, found
):
    box = machine(compute_mode=found)
    agent = Agent(box, tmp_path)
    job = hold(box, OVERLAP).init()
    assert compute_mode(box) == found
    daemon = daemon_pid(box)
    job.exit()
    assert ls(box)["slices"] == []
    assert agent.end() == 0
    assert compute_mode(box) == found and not is_alive(daemon)


def every_variant(box, choice):
    """Each of MPS's unconfirmed behaviours, as its `choice`th alternative or else its last."""
    knobs = re.findall(
        r"^(mps_\w+)=([a-z_|]+\|[a-z_]+) ", box.run("gpuslice-sim", "knobs").stdout, re.M
    )
    assert len(knobs) > 15
    return [f"{name}={values.split('|')[: choice + 1][-1]}" for name, values in knobs]


@pytest.mark.parametrize("choice", [1, 2])
def test_a_jobs_whole_life_works_with_every_variant_of_mps(machine, choice):
    box = machine(*every_variant(machine(), choice))
    first, second = (hold(box, f"{OVERLAP} --name {name}").init() for name in ("first", "second"))
    assert {p["pid"] for p in on_gpu(box, "mps_client")} == {first.pid, second.pid}
    assert (first.try_alloc(3 * GiB), first.try_alloc(GiB)) == (0, 2)
    assert gpu(box)["memory_unmanaged"] == 0
    box.run("gpuslice", "stop", "first", check=True)
    assert second.try_alloc(GiB) == 0

    kill_server(box)
    wait_until(lambda: slices(box)["second"]["warnings"], "the fault to be noticed")
    run(box, f"{OVERLAP} --wait=40s", *LOAD, check=True)


def test_a_fault_is_noticed_under_535_which_has_no_server_status_and_no_pid_file(machine):
    box = machine(driver_version=12020)
    hold(box, f"{OVERLAP} --name hit").init()
    box.set(mps_fault=1)
    wait_until(lambda: slices(box)["hit"]["warnings"], "the fault to be noticed")
    run(box, f"{OVERLAP} --wait=40s", *LOAD, check=True)
