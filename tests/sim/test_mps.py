"""The simulated MPS, driven as a user would drive NVIDIA's."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import NOBODY, GiB, MiB, Out, require_root, wait_until

CONTROL = "nvidia-cuda-mps-control"
SM_COUNT, MPS_ENABLED = 16, 133
FOREVER = 10**15


class Daemon:
    def __init__(self, m, *flags, **env):
        self.m = m
        self.pipes = m.directory / "tmp/nvidia-mps"
        m.run(CONTROL, "-d", *flags, env=env, check=True)
        self.pid = int((self.pipes / f"{CONTROL}.pid").read_text())

    def ask(self, command):
        return self.m.run(CONTROL, input=command, check=True).stdout.strip()

    def begin(self, command):
        front_end = self.m.popen(CONTROL, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        front_end.stdin.write(command)
        front_end.stdin.close()
        return front_end

    def server(self):
        return int(self.ask("get_server_list"))

    def log(self, name="control"):
        return (self.m.directory / f"tmp/{name}.log").read_text()


def attribute(job, which):
    return job.ok("cuDeviceGetAttribute", Out("i"), which, 0)


def busy_client(m):
    job = m.job().init()
    job.launch(job.kernel(), FOREVER)
    return job


def still_running(process):
    try:
        process.wait(0.2)
    except subprocess.TimeoutExpired:
        return True
    return False


def test_without_a_daemon_a_client_silently_runs_unlimited(machine):
    m = machine()
    job = m.job(env={"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": 25}).init()
    assert (attribute(job, MPS_ENABLED), attribute(job, SM_COUNT)) == (0, 108)
    done = m.run(CONTROL, input="get_server_list")
    assert (done.returncode, done.stderr) == (1, "Cannot find MPS control daemon process\n")


def test_the_first_client_starts_a_server_that_costs_memory(machine):
    m = machine()
    daemon = Daemon(m)
    assert (daemon.ask("get_server_list"), m.held()) == ("", 0)
    job = m.job().init()
    server = daemon.server()
    assert attribute(job, MPS_ENABLED) == 1
    assert daemon.ask(f"get_client_list {server}") == str(job.pid)
    assert daemon.ask("ps").split()[6:10] == [str(job.pid), "0", str(server), m.uuids()[0][:22]]
    assert job.nvml_processes() == {server: 32 * MiB, job.pid: 300 * MiB}
    assert job.nvml_processes(mps=True) == {job.pid: 300 * MiB}
    assert Path(f"/proc/{server}/cmdline").read_text() == "nvidia-cuda-mps-server\0"
    assert f"PPid:\t{daemon.pid}\n" in Path(f"/proc/{server}/status").read_text()


@pytest.mark.parametrize("lock", ["fcntl", "flock"])
def test_a_directory_has_one_daemon_and_a_killed_ones_is_taken_over(machine, lock):
    m = machine(mps_lock=lock)
    daemon = Daemon(m)
    second = m.run(CONTROL, "-d")
    assert (second.returncode, "already running" in second.stdout) == (1, True)
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: "Cannot find" in m.run(CONTROL).stderr, "the daemon to die")
    assert (daemon.pipes / "control").is_socket()
    assert Daemon(m).ask("get_default_active_thread_percentage") == "100.0"


def test_a_pipe_directory_may_have_87_characters(machine):
    m = machine()
    for length, status in (87, 0), (88, 1):
        env = {"CUDA_MPS_PIPE_DIRECTORY": f"{m.directory}/".ljust(length, "x")}
        assert m.run(CONTROL, "-d", env=env).returncode == status


def test_a_second_front_end_is_dropped_in_each_of_three_ways(machine):
    m = machine()
    daemon = Daemon(m)
    m.popen(CONTROL, stdin=subprocess.PIPE)
    wait_until(lambda: "NEW UI" in daemon.log(), "the first front end")

    def ending():
        done = m.run(CONTROL, input="get_default_active_thread_percentage")
        return done.returncode, done.stdout + done.stderr

    wait_until(lambda: ending() == (0, ""), "a silent drop, by default")
    for knob, expected in {
        "loud": (1, "Cannot send command to MPS control daemon process\n"),
        "quiet_success": (0, ""),
        "quiet_failure": (1, ""),
    }.items():
        m.set(mps_drop=knob)
        assert ending() == expected


def test_replies_have_their_variants_and_a_rejection_exits_0(machine):
    m = machine()
    daemon = Daemon(m)
    daemon.ask("set_default_device_pinned_mem_limit 0 1044M")
    m.job().init()
    server = daemon.server()
    for command, usual, knob, other in [
        ("frobnicate", 'Unknown command "frobnicate"', "mps_unknown_command=silent", ""),
        ("get_client_list 7", "Server 7 not found", "mps_unknown_server=bare", "Server not found"),
        ("get_default_device_pinned_mem_limit 0", "1G", "mps_limit=megabytes", "1044M"),
        ("get_default_device_pinned_mem_limit 1", "", "mps_unset_limit=zero", "0M"),
        ("set_default_client_priority 1", "", "mps_acknowledge=echo", "1"),
        (f"get_active_thread_percentage {server}", "100.0", "mps_percentage=integer", "100"),
        (f"get_server_status {server}", "ACTIVE", "mps_status=unknown", ""),
    ]:
        assert daemon.ask(command) == usual
        m.set(knob)
        assert daemon.ask(command) == other


def test_limits_reach_new_clients_only_and_a_client_can_only_lower_them(machine):
    m = machine(sm_count=188, context_memory=GiB)
    daemon = Daemon(m, CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=3G")
    daemon.ask("set_default_active_thread_percentage 50")

    def client(percentage=None, memory=None):
        names = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
        return m.job(env=dict(zip(names, (percentage, memory)))).init()

    def limits(job):
        return attribute(job, SM_COUNT), job.meminfo()[0] // GiB

    first = client()
    assert limits(first) == limits(client(75, "0=8G")) == (94, 2)
    assert limits(client(25, "0=2048MB")) == (46, 1)
    assert limits(client(memory="0=2G,1=2G"))[1] > 3  # A GPU that it cannot see lifts every limit.
    daemon.ask("set_default_active_thread_percentage 10")
    daemon.ask(f"set_active_thread_percentage {daemon.server()} 75")
    assert (limits(first), limits(client())) == ((94, 2), (140, 2))
    assert (first.try_alloc(2 * GiB + 1), first.try_alloc(2 * GiB)) == (2, 0)


def test_a_daemon_renumbers_the_gpus(machine):
    m = machine(gpus="3x8GiB")
    a, _, c = m.uuids()
    Daemon(m, CUDA_VISIBLE_DEVICES="0,2")
    assert m.job().uuids() == [a, c]
    assert m.job(env={"CUDA_VISIBLE_DEVICES": "1"}).uuids() == [c]
    assert m.job(env={"CUDA_VISIBLE_DEVICES": "0,2"}).status("cuInit", 0) == 100


def test_contexts_are_limited_and_exclusive_mode_restricts_only_the_server(machine):
    m = machine(mps_max_clients=2, compute_mode="exclusive_process")
    Daemon(m)
    m.job().init()
    assert m.job().init().status("cuCtxCreate_v2", Out(), 0, 0) == 808
    outsider = m.run("gpuslice-load", env={"CUDA_MPS_PIPE_DIRECTORY": m.directory / "none"})
    assert "CUDA_ERROR_DEVICE_UNAVAILABLE" in outsider.stderr


def test_another_user_waits_for_the_server_unless_it_is_multiuser(machine):
    require_root()
    m = machine()
    daemon = Daemon(m)
    first, second = m.job().init(), m.job(uid=NOBODY)
    second.start("cuInit", 0)
    wait_until(lambda: f"from user {NOBODY}" in daemon.log(), "the second user to connect")
    assert not second.answered(0.1)
    first.exit()
    assert second.receive() == (0,)
    assert os.stat(f"/proc/{daemon.server()}").st_uid == NOBODY

    m = machine()
    Daemon(m, "-multiuser-server")
    assert [attribute(m.job(uid=uid).init(), MPS_ENABLED) for uid in (0, NOBODY)] == [1, 1]


def test_quit_waits_for_clients_and_refuses_new_ones(machine):
    m = machine()
    daemon = Daemon(m)
    job = m.job().init()
    front_end = daemon.begin("quit")
    wait_until(lambda: "Cmd:quit" in daemon.log(), "the command")
    assert m.job().status("cuInit", 0) == 805
    assert front_end.poll() is None
    job.exit()
    assert front_end.wait(30) == 0
    assert sorted(os.listdir(daemon.pipes)) == ["control", "control_lock", "control_privileged"]


def test_a_forced_quit_fails_and_so_do_the_clients(machine):
    m = machine()
    daemon = Daemon(m)
    job = busy_client(m)
    assert daemon.begin("quit -t 0").wait(30) == 1
    assert job.status("cuCtxSynchronize") == 806


def test_a_terminated_client_lives_on_and_can_be_killed_safely(machine):
    m = machine(mps_kill_wedges=1)
    daemon = Daemon(m)
    job = busy_client(m)
    job_pid, server = job.pid, daemon.server()
    job.start("cuCtxSynchronize")
    assert daemon.ask(f"terminate_client {server} 1") == "Invalid process 1!"
    assert daemon.ask(f"terminate_client {server} {job_pid}") == "0"
    assert job.receive() == (810,)
    job.process.kill()
    job.process.wait()
    m.run("gpuslice-load", "--kernels=1", check=True)


def test_a_client_killed_with_work_in_flight_can_wedge_the_server(machine):
    m = machine(mps_kill_wedges=1)
    daemon = Daemon(m)
    neighbour, victim = m.job().init(), busy_client(m)
    victim.process.kill()
    victim.process.wait()
    assert m.job().status("cuInit", 0) == 807
    assert "Server teardown in progress" in daemon.log("server")
    neighbour.start("cuCtxSynchronize")
    assert not neighbour.answered(0.1)
    neighbour.process.kill()
    assert still_running(daemon.begin("quit"))


def test_a_fault_reaches_every_client_and_lasts_until_they_have_gone(machine):
    m = machine()
    daemon = Daemon(m)
    bystander, culprit = busy_client(m), m.job().init()
    status = f"get_server_status {daemon.server()}"
    culprit.launch(culprit.kernel("sim_fault"))
    assert bystander.status("cuCtxSynchronize") == 700
    culprit.exit()
    assert (daemon.ask(status), m.job().status("cuInit", 0)) == ("FAULT", 807)
    bystander.exit()
    assert daemon.ask(status) == "ACTIVE"


def test_a_crashing_server_is_started_six_times(machine):
    m = machine(mps_server_crashes=1)
    daemon = Daemon(m)
    assert m.job().status("cuInit", 0) == 805
    assert daemon.log().count("exited with status 1") == 6
    assert "Failed to start" in daemon.log("server")


def test_starting_can_fail_in_three_ways(machine):
    assert machine(mps_absent=1).run("sh", "-c", f"ls $GPUSLICE_SIM_DIR/{CONTROL}").returncode != 0
    assert machine(mps_start_fails=1).run(CONTROL, "-d").returncode == 1
    assert not (Daemon(machine(mps_socket_delay="1000s")).pipes / "control").exists()


def test_a_client_can_be_left_waiting_or_without_mps(machine):
    m = machine(mps_client_hangs=1)
    daemon = Daemon(m)
    job = m.job()
    job.start("cuInit", 0)
    wait_until(lambda: "NEW CLIENT" in daemon.log(), "the client to connect")
    assert (daemon.ask("get_server_list"), job.answered(0.1)) == ("", False)
    m.set(mps_fallback=1, mps_client_hangs=0)
    assert (job.receive(), attribute(job, MPS_ENABLED)) == ((0,), 0)


@pytest.mark.parametrize(
    ("knob", "command"),
    [
        ("mps_daemon_hangs", "get_server_list"),
        ("mps_terminate_hangs", "terminate_client {server} {client}"),
        ("mps_quit_hangs", "quit -t 0"),
    ],
)
def test_a_command_can_hang(machine, knob, command):
    m = machine()
    daemon = Daemon(m)
    command = command.format(client=m.job().init().pid, server=daemon.server())
    m.set(f"{knob}=1")
    assert still_running(daemon.begin(command))
