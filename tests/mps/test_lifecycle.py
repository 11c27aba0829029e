"""Starting and stopping one daemon, whatever state it is found in."""

import contextlib
import ctypes
import fcntl
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import LIB, wait_until

CONTROL = "nvidia-cuda-mps-control"
PID_FILE = f"{CONTROL}.pid"
QUIET = subprocess.DEVNULL


def kill(site, pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid not in site.residents(), "the process to die")


def is_front_end(pid):
    with contextlib.suppress(OSError):
        return not Path(f"/proc/{pid}/cmdline").read_text().endswith(("-d\0", "-server\0"))


def test_a_daemon_starts_serves_a_client_and_leaves_nothing(mps):
    assert mps.status()["state"] == "stopped"
    assert not mps.pipe.exists()
    assert "Started" in mps.ok("start")
    assert mps.pipe.stat().st_mode & 0o777 == 0o700
    assert mps.status()["servers"] == []

    client, unmanaged = mps.client(), mps.machine.job().init()
    status = mps.status()
    (server,) = status["servers"]
    assert (server["state"], server["clients"]) == ("active", [client.pid])
    assert mps.residents() == {status["pid"], server["pid"], client.pid}
    assert f"active, clients {client.pid}\n" in mps.run("status").stdout
    assert "last_trouble" not in status

    client.exit()
    assert "Stopped" in mps.ok("stop")
    assert mps.residents() == set()
    assert "No MPS daemon was running" in mps.ok("stop")
    assert unmanaged.try_alloc(1 << 20) == 0


def test_the_default_directory_is_private_to_the_machine(machine):
    sim = machine()
    printed = sim.run("gpuslice", "mps", "start", check=True).stdout
    assert printed == f"export CUDA_MPS_PIPE_DIRECTORY={sim.state_dir}/user-mps\n"
    sim.run("gpuslice", "mps", "status", check=True)


@pytest.mark.parametrize(
    ("arguments", "visible", "expected"),
    [("--gpu 3,1", None, [3, 1]), ("", "2,3", [1, 0]), ("--gpu 0", "2,3", [0])],
)
def test_the_printed_variables_allow_for_renumbering(site, arguments, visible, expected):
    mps = site(gpus="4x16GiB", cuda_order="reversed").beside("it's $odd")
    script = (
        f'v=$(gpuslice mps start {arguments}) && gpuslice mps start {arguments} >&2 && eval "$v"'
    )
    env = {**mps.env, "CUDA_VISIBLE_DEVICES": visible}
    job = mps.machine.job("sh", "-c", f'{script} && exec "$@"', "sh", env=env).init()
    assert job.uuids() == [mps.machine.uuids()[index] for index in expected]
    assert mps.status()["servers"][0]["clients"] == [job.pid]


def test_somebody_elses_healthy_daemon_is_reused_if_it_has_the_gpus(site):
    mps = site(gpus="2x16GiB", cuda_order="reversed")
    mps.pipe.mkdir()
    env = {**mps.env, "CUDA_VISIBLE_DEVICES": "0", "CUDA_MPS_LOG_DIRECTORY": mps.pipe}
    mps.machine.run(CONTROL, "-d", env=env, check=True)
    before = mps.residents()
    assert "Reusing" in mps.ok("start", "--gpu", "1")
    assert f"does not have {mps.machine.uuids()[0]}" in mps.refused("start", "--gpu", "0")
    assert mps.residents() == before


def test_callers_that_come_together_start_one_daemon_and_are_all_heard(site):
    mps = site(mps_command_time="10ms")
    script = "gpuslice mps start && gpuslice mps set --thread-percentage 40 && gpuslice mps get"
    pipes = {"stdout": QUIET, "stderr": subprocess.PIPE}
    callers = [mps.machine.popen("sh", "-c", script, env=mps.env, **pipes) for _ in range(8)]
    said = "".join(caller.communicate()[1] for caller in callers)
    assert [caller.returncode for caller in callers] == [0] * 8, said
    assert (said.count("Started"), said.count("Reusing")) == (1, 7)
    assert len(mps.residents()) == 1


def test_threads_take_turns_as_processes_do(site):
    assert site().call("threads").stdout == "1 started, 32 answered"


def test_the_daemon_inherits_no_descriptor_signal_mask_or_limit(site, scratch):
    mps = site()

    def spoil_signals():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    env = {
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "10",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=1G",
        "CUDA_MPS_CLIENT_PRIORITY": "1",
        "LD_PRELOAD": LIB / "libgpuslice-quota.so",
    }
    with open(scratch / "secret", "w") as file:
        options = {"pass_fds": [file.fileno()], "preexec_fn": spoil_signals}
        mps.ok("start", "--log-dir", scratch / "logs", env=env, **options)

    daemon = Path(f"/proc/{mps.status()['pid']}")
    assert not any(fd.resolve() == scratch / "secret" for fd in (daemon / "fd").iterdir())
    fields = dict(line.split(":", 1) for line in (daemon / "status").read_text().splitlines())
    assert not int(fields["SigBlk"], 16) >> (signal.SIGUSR1 - 1) & 1
    assert not int(fields["SigIgn"], 16) >> (signal.SIGUSR2 - 1) & 1
    assert b"libgpuslice-quota" not in (daemon / "environ").read_bytes()
    assert mps.get() == {
        "thread_percentage": 100,
        "memory_limits": [{"device": 0}],
        "priority": "normal",
    }
    assert (scratch / "logs/control.log").stat().st_size > 0


def test_a_missing_control_program_is_named_with_the_fix(site):
    mps = site(mps_absent=1)
    for verb in ("start", "status", "get"):
        assert f"{CONTROL} is not on PATH; install" in mps.refused(verb)
    assert not mps.pipe.exists()


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo no driver >&2; exit 3", "exited with status 3 and said 'no driver'"),
        ("echo no driver; exit 1", "exited with status 1 and said 'no driver'"),
        (
            "echo Error: x >$CUDA_MPS_LOG_DIRECTORY/control.log",
            "exited at once (its log: Error: x)",
        ),
        ("exec sleep 600", "did not answer in"),
    ],
)
def test_a_control_program_that_fails_is_quoted(site, scratch, script, expected):
    mps = site()
    broken = scratch / CONTROL
    broken.write_text(f'#!/bin/sh\n[ "$1" = -d ] || exit 1\n{script}\n')
    broken.chmod(0o755)
    env = {"PATH": f"{scratch}:{mps.machine.env['PATH']}"}
    timeout = "1s" if "sleep" in script else "20s"
    assert expected in mps.refused("start", "--timeout", timeout, env=env)
    assert mps.residents() == set()


def test_a_daemon_that_exits_without_a_word_is_reported_with_its_log_line(site):
    mps = site(mps_start_fails=1)
    said = mps.refused("start")
    assert f"{CONTROL} exited with status 1" in said
    assert (mps.pipe / "control.log").read_text().splitlines()[-1] in said
    assert mps.residents() == set()


def test_a_socket_that_appears_five_seconds_late_is_waited_for(site):
    mps = site(mps_socket_delay="5s")
    assert "Started" in mps.ok("start")
    assert mps.status()["state"] == "running"


def test_a_daemon_that_never_answers_is_given_up_on_and_removed(site):
    mps = site(mps_socket_delay="600s")
    assert "did not answer" in mps.refused("start", "--timeout", "1s")
    assert mps.residents() == set()


def test_a_server_that_crashes_is_reported_with_its_log_line(mps):
    mps.machine.set(mps_server_crashes=1)
    said = mps.refused("start", "--server")
    assert "exits as it starts" in said
    assert "Failed to start" in said
    assert mps.residents() == set()
    assert "Failed to start" in mps.status()["last_trouble"]


def test_a_server_that_is_slow_to_start_is_waited_for_until_the_deadline(site):
    mps = site(mps_server_time="600s")
    assert "did not start in time" in mps.refused("start", "--server", "--timeout", "2s")
    assert mps.residents() == set()
    mps.machine.set(mps_server_time="300ms")
    mps.start()
    assert mps.status()["servers"][0]["state"] == "active"


def test_a_fault_shows_in_the_status(site):
    mps = site()
    mps.start()
    client = mps.client()
    mps.machine.set(mps_fault=1)
    wait_until(lambda: "fatal GPU" in mps.status().get("last_trouble", ""), "the log line")
    (server,) = mps.status()["servers"]
    assert (server["state"], server["clients"]) == ("fault", [client.pid])


@pytest.mark.parametrize("orphan", ["stays", "exits"])
def test_a_killed_daemons_socket_proves_nothing_and_its_server_is_cleared(mps, orphan):
    mps.machine.set(mps_orphan=orphan)
    daemon, server = mps.start()
    kill(mps, daemon)
    assert (mps.pipe / "control").is_socket()
    status = mps.status()
    assert status["state"] == "stopped"
    if orphan == "stays":
        assert status["servers"] == [{"pid": server, "state": "unknown"}]
    assert set(mps.start()) == mps.residents()


def test_a_pid_file_that_names_another_process_gets_nobody_killed(mps):
    daemon, _ = mps.start()
    # It names the same pipe directory, as every client does.
    neighbour = mps.machine.popen("sleep", "600", env=mps.env)
    kill(mps, daemon)
    for pid in (*mps.bystanders, neighbour.pid, "nonsense", ""):
        (mps.pipe / PID_FILE).write_text(f"{pid}\n")
        assert "pid" not in mps.status()
        mps.ok("stop")
    assert mps.residents() == {neighbour.pid}


def test_a_hung_daemon_is_replaced_even_if_its_pid_file_is_wrong(mps):
    old = mps.start()
    os.kill(old[0], signal.SIGSTOP)
    (mps.pipe / PID_FILE).write_text(str(mps.bystanders[0]))
    status = mps.status("--timeout", "300ms")
    assert (status["state"], status["pid"]) == ("hung", old[0])
    assert "did not reply" in mps.refused("get", "--timeout", "300ms")
    assert "Replaced" in mps.ok("start", "--timeout", "6s")
    assert mps.residents() == {mps.status()["pid"]}
    assert mps.residents().isdisjoint(old)


def test_a_caller_in_a_hurry_does_not_take_a_slow_daemon_for_a_hung_one(site):
    mps = site()
    before = mps.start()
    os.kill(before[0], signal.SIGSTOP)
    assert "allow more time" in mps.refused("start", "--timeout", "600ms")
    assert mps.residents() == set(before)


@pytest.mark.parametrize("fault", ["mps_daemon_hangs", "mps_quit_hangs"])
def test_stop_kills_a_daemon_that_will_not_quit_and_not_its_client(mps, fault):
    mps.start()
    client = mps.client()
    mps.machine.set(**{fault: 1})
    assert "Killed" in mps.ok("stop", "--timeout", "1s", "--grace", "0")
    assert mps.residents() == {client.pid}


def test_stop_needs_no_control_program_that_works(site, scratch):
    mps = site()
    mps.start()
    (scratch / CONTROL).write_text("#!/no/such/shell\n")
    (scratch / CONTROL).chmod(0o755)
    assert "Killed" in mps.ok("stop", env={"PATH": f"{scratch}:{mps.machine.env['PATH']}"})
    assert mps.residents() == set()


def test_stop_waits_for_a_client_that_leaves_within_the_grace(site):
    mps = site()
    mps.start()
    client = mps.client()
    command = ("gpuslice", "mps", "stop", "--grace", "60s")
    stop = mps.machine.popen(*command, env=mps.env, stderr=subprocess.PIPE)
    wait_until(lambda: "Cmd:quit" in (mps.pipe / "control.log").read_text(), "the quit")
    assert client.try_alloc(1 << 20) == 0
    client.exit()
    assert "Stopped" in stop.communicate()[1]


@pytest.mark.parametrize("named_as", ["a link", "a removed directory"])
def test_stop_finds_a_hung_daemon_by_its_directory_and_not_by_spelling(mps, named_as):
    daemon, _ = mps.start()
    os.kill(daemon, signal.SIGSTOP)
    other = mps.beside("link")
    if named_as == "a link":
        other.pipe.symlink_to(mps.pipe)
    else:
        shutil.rmtree(mps.pipe)
        other = mps
    assert "Killed" in other.ok("stop", "--timeout", "1s", "--grace", "0")
    assert mps.residents() == set()


def test_a_process_that_survives_sigkill_is_a_fault_of_the_node(site):
    mps = site()
    _, server = mps.start()
    seize, detach, stop_at_exit = 0x4206, 17, 0x40
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    if ptrace(seize, server, 0, stop_at_exit) != 0:
        pytest.skip("needs ptrace, to hold a dying process as a stuck driver would")
    try:
        result = mps.call("stop", milliseconds=1000)
    finally:
        ptrace(detach, server, 0, 0)
    assert result.returncode == 11
    assert f"process {server} of {mps.pipe} is still there after SIGKILL" in result.stderr


@pytest.mark.parametrize(
    "drop",
    [
        {"mps_drop": "loud"},
        {"mps_drop": "loud", "mps_error_stream": "stdout", "mps_error_status": 0},
        {"mps_drop": "quiet_success"},
        {"mps_drop": "quiet_failure"},
    ],
)
def test_a_daemon_that_another_front_end_holds_is_busy_and_is_not_replaced(site, drop):
    mps = site(**drop)
    before = mps.start()
    pipes = {"stdin": subprocess.PIPE, "stdout": QUIET}
    session = mps.machine.popen(CONTROL, env=mps.env, **pipes)
    log = mps.pipe / "control.log"
    session.stdin.write("get_default_client_priority\n")
    session.stdin.flush()
    wait_until(lambda: "client_priority" in log.read_text(), "the other front end")
    assert "busy with another caller" in mps.refused("start", "--timeout", "3s")
    for command in (["get"], ["set", "--memory-limit=1G"]):
        assert "busy with another caller" in mps.refused(*command, "--timeout", "500ms")
    status = mps.status("--timeout", "500ms")
    assert (status["state"], [server["pid"] for server in status["servers"]]) == (
        "busy",
        [before[1]],
    )
    assert mps.call("terminate", before[1], 1, milliseconds=500).stdout == "refused"

    # A quit that is dropped is sent again, so nothing has to be killed.
    heard = log.read_text().count("Accepting")
    stop = ("gpuslice", "mps", "stop", "--grace=30s")
    stopper = mps.machine.popen(*stop, env=mps.env, stderr=subprocess.PIPE)
    wait_until(lambda: log.read_text().count("Accepting") > heard, "the first quit")
    session.communicate()
    assert "Stopped" in stopper.communicate()[1]


def test_a_control_program_that_crashes_gets_no_daemon_replaced(site, scratch):
    mps = site()
    before = mps.start()
    (scratch / CONTROL).write_text("#!/bin/sh\nkill -9 $$\n")
    (scratch / CONTROL).chmod(0o755)
    env = {"PATH": f"{scratch}:{mps.machine.env['PATH']}"}
    assert "could not run to its end" in mps.refused("start", env=env)
    assert mps.residents() == set(before)


def test_a_held_lock_delays_nobody_past_the_deadline(site):
    mps = site()
    mps.start()
    directory = os.open(mps.pipe, os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        assert "keeps the lock" in mps.refused("start", "--timeout", "200ms")
        assert mps.status("--timeout", "3s")["state"] == "running"
        mps.ok("stop", "--timeout", "1s")
    finally:
        os.close(directory)
    assert mps.residents() == set()


def test_commands_and_daemons_that_are_killed_at_random_leave_a_usable_directory(mps):
    chance = random.Random(4)
    for _ in range(15):
        verbs = chance.choices(["start --server", "stop", "set --thread-percentage 30"], k=3)
        callers = [
            mps.machine.popen(
                "gpuslice", "mps", *verb.split(), env=mps.env, stdout=QUIET, stderr=QUIET
            )
            for verb in verbs
        ]
        for caller in callers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                caller.wait(chance.uniform(0, 0.02))
            caller.kill()
            caller.wait()
        wait_until(lambda: not any(map(is_front_end, mps.residents())), "commands on their way")
        daemon, server = mps.start()
        assert mps.status()["state"] == "running"
        if victim := chance.choice([daemon, server, None]):
            kill(mps, victim)
    mps.ok("stop")
    wait_until(lambda: not mps.residents(), "every process to end")


def test_terminate_client_ends_the_work_and_survives_a_hang(site):
    mps = site()
    _, server = mps.start()
    first, second = mps.client(), mps.client()
    assert mps.call("terminate", server, first.pid).stdout == "terminated"
    assert (first.try_alloc(1 << 20), second.try_alloc(1 << 20)) == (810, 0)
    assert mps.call("terminate", server, os.getpid()).stdout == "not a client"
    assert mps.call("terminate", os.getpid(), second.pid).stdout == "not a client"

    mps.machine.set(mps_terminate_hangs=1)
    assert mps.call("terminate", server, second.pid, milliseconds=1000).stdout == "hung"
    assert mps.call("stop", milliseconds=1000).stdout == "killed"
    assert mps.residents() == {first.pid, second.pid}
