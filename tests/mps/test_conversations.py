"""One set of conversations, held with NVIDIA's own MPS daemons and with the simulator's.

NVIDIA's daemon answers with no GPU, and then each server that it starts fails. The simulator is set
to match: the same release, and servers that crash. The second half is gpuslice against all four.
"""

import collections
import contextlib
import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys

import pytest
from support import BIN, BUILD, LIB, NOBODY, require, wait_until
from support.sealed import Sealed

CONTROL, SERVER = "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"
RECEIPT = "get_default_active_thread_percentage"
CUDA_VERSIONS = {535: 12020, 550: 12040}
CLIENT = sys.executable, "-c", "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def nvidias(release):
    root = BUILD / f"deps/mps-{release}"
    require((root / "usr/bin" / CONTROL).exists(), "needs tools/unpack-suites")
    return root


class Mps:
    """One release of MPS, installed as Debian has it: the server is in sbin."""

    def __init__(self, host, directory, release, programs):
        self.host, self.directory, self.release = host, directory, release
        self.pipe = directory / "pipe"
        self.pipe.mkdir()
        for place, program in zip(("bin", "sbin"), programs):
            (directory / place).mkdir()
            shutil.copy(program, directory / place)
        self.users_path = f"{directory}/bin:{BIN}:/usr/bin:/bin"
        host.env.update(
            PATH=f"{directory}/sbin:{self.users_path}",
            HOME=str(directory),
            CUDA_MPS_PIPE_DIRECTORY=str(self.pipe),
            CUDA_MPS_LOG_DIRECTORY=str(self.pipe),
        )

    def start(self, **options):
        self.host.run(CONTROL, "-d", check=True, **options)

    def say(self, *commands, **options):
        result = self.host.run(CONTROL, input="\n".join(commands) + "\n", **options)
        return result.returncode, result.stdout, result.stderr

    def ask(self, *commands, **options):
        status, out, err = self.say(*commands, **options)
        assert (status, err) == (0, "")
        return out

    def gpuslice(self, *words, **options):
        return self.host.run("gpuslice", "mps", *words, **options)

    def status(self, *words):
        return json.loads(self.gpuslice("status", "--json", *words).stdout)

    def log(self, name="control"):
        return (self.pipe / f"{name}.log").read_text()

    def await_log(self, text, name="control"):
        wait_until(lambda: text in self.log(name), f"'{text}' in the log")

    def hold_open(self):
        """A front end that stays connected until its stdin is closed."""
        before = self.log().count("NEW UI")
        front_end = self.host.popen(CONTROL, **PIPES)
        wait_until(lambda: self.log().count("NEW UI") > before, "the front end to connect")
        return front_end


class NvidiasMps(Mps):
    @contextlib.contextmanager
    def servers_held(self, when):
        """Daemons started in here have servers that wait to open a FIFO, until the block ends."""
        library = self.directory / "held/libcuda.so.1"  # loaded before the server connects
        profile = self.directory / ".nv/nvidia-application-profile-globals-rc"  # read after
        fifo = library if when == "listed" else profile
        fifo.parent.mkdir()
        os.mkfifo(fifo)
        self.host.env["LD_LIBRARY_PATH"] = f"{library.parent}:{self.host.env['LD_LIBRARY_PATH']}"
        yield
        writer = os.open(fifo, os.O_RDWR)
        fifo.unlink()
        os.close(writer)


class SimulatedMps(Mps):
    @contextlib.contextmanager
    def servers_held(self, when):
        knobs = ("mps_server_time=600s", f"mps_starting_server={when}")
        self.host.run("gpuslice-sim", "set", *knobs, check=True)
        yield
        self.host.run("gpuslice-sim", "set", "mps_server_time=0", check=True)


@pytest.fixture(params=["nvidia-535", "nvidia-550", "simulated-535", "simulated-550"])
def daemon(request, scratch):
    maker, release = request.param.split("-")
    release = int(release)
    if maker == "nvidia":
        root = nvidias(release)
        with Sealed(scratch) as host:
            (libcuda,) = root.glob("usr/lib/*/nvidia/current/libcuda.so.1")
            host.env["LD_LIBRARY_PATH"] = str(libcuda.parent)
            programs = root / "usr/bin" / CONTROL, root / "usr/sbin" / SERVER
            yield NvidiasMps(host, scratch, release, programs)
    else:
        knobs = f"--set=driver_version={CUDA_VERSIONS[release]}", "--set=mps_server_crashes=1"
        with Sealed(scratch, ("gpuslice-sim", *knobs, "--")) as host:
            programs = LIB / "gpuslice-sim" / CONTROL, LIB / "gpuslice-sim" / SERVER
            yield SimulatedMps(host, scratch, release, programs)


def missing(pid):
    return f"Server {pid} not found\n"


# In order, since settings last. A pair is what 535 says, and then 550.
REPLIES = [
    ("", 'Unknown command ""\n'),
    ("help", 'Unknown command "help"\n'),
    ("frob nicate", 'Unknown command "frob"\n'),
    ("device_query", 'Unknown command "device_query"\n'),
    ("get_server_list", ""),
    ("get_server_status 7", ('Unknown command "get_server_status"\n', missing(7))),
    ("get_server_status", ('Unknown command "get_server_status"\n', "A server PID is required\n")),
    ("get_client_list 7", missing(7)),
    ("get_client_list", missing(0)),
    ("get_client_list x", missing(0)),
    ("get_device_client_list", ""),
    ("get_device_client_list 7", missing(7)),
    ("ps", "Server not found\n"),
    ("ps -p 7", missing(7) * 2 + "\n"),
    ("shutdown_server 7", missing(7)),
    ("terminate_client 7 8", missing(7) + "Server 7 not found!\n1\n"),
    ("get_active_thread_percentage 7", missing(7)),
    ("set_active_thread_percentage 7 50", missing(7)),
    ("get_device_pinned_mem_limit 7 0", missing(7)),
    ("set_device_pinned_mem_limit 7 0 1G", missing(7)),
    ("start_server", "A user id (UID) is required to start a new server\n"),
    (RECEIPT, "100.0\n"),
    ("set_default_active_thread_percentage 33.33", "33.3\n"),
    ("set_default_active_thread_percentage 0", "33.3\n"),
    ("set_default_active_thread_percentage 101", "33.3\n"),
    ("set_default_active_thread_percentage x", "33.3\n"),
    ("set_default_active_thread_percentage 50%", "50.0\n"),
    (f"frob\nget_server_list\n{RECEIPT}", 'Unknown command "frob"\n50.0\n'),
    ("get_default_client_priority", "0\n"),
    ("set_default_client_priority 1", ""),
    ("set_default_client_priority 2", "Invalid priority value - must be 0 or 1!\n"),
    ("get_default_client_priority", "1\n"),
    ("get_default_device_pinned_mem_limit 0", ""),
    *(
        (f"set_default_device_pinned_mem_limit {to}\nget_default_device_pinned_mem_limit 0", reply)
        for to, reply in [
            ("0 512M", "512M\n"),
            ("0 1044M", "1G\n"),
            ("0 100", "100M\n"),
            ("0 1.5G", "1M\n"),
            ("0 x", ""),
            ("0 2g", "2G\n"),
            ("1 3G", "2G\n"),
            ("GPU-00000000 3G", ""),
        ]
    ),
]


def test_replies(daemon):
    daemon.start()
    for command, reply in REPLIES:
        expected = reply if isinstance(reply, str) else reply[daemon.release == 550]
        assert (command, daemon.ask(command)) == (command, expected)


def test_a_daemons_files_from_start_to_quit(daemon):
    absent = (1, "", "Cannot find MPS control daemon process\n")
    assert daemon.say("get_server_list") == absent
    daemon.start()
    second = daemon.host.run(CONTROL, "-d")
    assert (second.returncode, second.stderr) == (1, "")
    assert second.stdout == "An instance of this daemon is already running\n"

    assert (daemon.pipe / f"{CONTROL}.pid").exists() == (daemon.release == 550)
    with open(daemon.pipe / "control_lock") as lock:
        asked = struct.pack("hhqqi", fcntl.F_RDLCK, 0, 0, 0, 0)
        kind, *_, holder = struct.unpack("hhqqi", fcntl.fcntl(lock, fcntl.F_GETLK, asked))
    with open(f"/proc/{holder}/cmdline") as command:
        assert (kind, command.read()) == (fcntl.F_WRLCK, f"{CONTROL}\0-d\0")
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as knocker,
        pytest.raises(OSError, match="Protocol wrong type"),
    ):
        knocker.connect(str(daemon.pipe / "control"))

    assert daemon.ask("quit") == ""
    wait_until(lambda: daemon.say("get_server_list") == absent, "the daemon to go")
    left = {"control", "control_lock", "control_privileged", "control.log", "server.log"}
    assert set(os.listdir(daemon.pipe)) == left


def test_another_user(daemon):
    daemon.start()
    refusal = f"Insufficient privileges for UID {NOBODY}"
    assert daemon.ask(RECEIPT, uid=NOBODY) == "100.0\n"
    reply = daemon.ask("set_default_active_thread_percentage 20", uid=NOBODY)
    assert reply.startswith(refusal) == (daemon.release == 550)
    assert daemon.ask(RECEIPT) == {535: "20.0\n", 550: "100.0\n"}[daemon.release]
    assert daemon.ask("start_server -uid 0", uid=NOBODY).startswith(refusal)
    assert daemon.ask("quit", uid=NOBODY) == "Not enough privilege to execute quit command\n"


def test_a_second_front_end_is_dropped_and_may_not_be_told(daemon):
    daemon.start()
    first = daemon.hold_open()
    told = (1, "", "Cannot send command to MPS control daemon process\n")
    endings = collections.Counter(
        daemon.say("set_default_active_thread_percentage 10", RECEIPT) for _ in range(20)
    )
    assert set(endings) <= {told, (0, "", ""), (1, "", "")}
    # Which it is depends on a race. One with nothing to send is the likeliest to end in silence.
    wait_until(lambda: daemon.host.run(CONTROL, input="").stderr == "", "a silent drop")
    first.communicate()
    assert daemon.ask(RECEIPT) == "100.0\n"


def test_a_server_is_tried_once_for_a_command_and_six_times_for_a_client(daemon):
    daemon.start()
    assert daemon.ask("start_server -uid 0") == ""
    daemon.await_log("exited with status 1")
    daemon.await_log("Failed to start", "server")
    assert daemon.ask("get_server_list") == ""
    assert daemon.log().count("Starting new server") == 1
    assert daemon.host.run(*CLIENT).stdout == "805\n"
    wait_until(lambda: daemon.log().count("exited with status 1") >= 1 + 6, "the log")
    assert daemon.ask("get_server_list") == ""
    assert daemon.log().count("Starting new server") == 1 + 6


def test_quit_after_a_server_has_failed(daemon):
    daemon.start()
    daemon.ask("start_server -uid 0")
    daemon.await_log("exited with status 1")
    # The daemon's status reaches the front end only if it wins a race with the daemon's exit.
    assert daemon.say("quit -t 1") in {(1, "", ""), (0, "", "")}
    daemon.await_log("Exit with status 1")


def test_the_server_is_found_through_path_alone(daemon):
    daemon.start(env={"PATH": daemon.users_path})
    daemon.ask("start_server -uid 0")
    daemon.await_log("exited with status 1")
    assert "Startup" not in daemon.log("server")
    assert "fatal" not in daemon.log()


def test_a_new_server_is_listed_and_commands_about_it_are_dropped(daemon):
    with daemon.servers_held("listed"):
        daemon.start()
        daemon.ask("start_server -uid 0")
        pid = int(daemon.ask("get_server_list"))
        for command in "get_client_list", "get_active_thread_percentage":
            assert daemon.ask(f"{command} {pid}") == ""
        assert daemon.ask("ps") == "Server not found\n"
        assert daemon.ask(f"terminate_client {pid} 1") == f"Server {pid} not found!\n1\n"
        assert f"Server {pid} is <busy>" in daemon.log()
        if daemon.release == 550:
            assert daemon.ask(f"get_server_status {pid}") == "INITIALIZING\n"


def start_a_server_that_blocks(daemon):
    """Returns once the daemon has taken the server's call, which it logs as it does any other."""
    daemon.host.popen(*CLIENT, env={"HOME": "/"}, **PIPES)
    wait_until(lambda: "Accepting" in daemon.log().partition("Starting new server")[2], "a server")


def test_nothing_is_answered_while_a_server_starts(daemon):
    with daemon.servers_held("blocks"):
        daemon.start()
        start_a_server_that_blocks(daemon)
        waiting = daemon.host.popen(CONTROL, **PIPES)
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.communicate(f"{RECEIPT}\n", timeout=0.5)
    assert waiting.communicate(timeout=30)[0] == "100.0\n"


def test_gpuslice_starts_sets_reads_and_stops(daemon):
    assert "Started" in daemon.gpuslice("start", check=True).stderr
    status = daemon.status()
    assert (status["state"], status["servers"]) == ("running", [])
    assert daemon.host.proc(status["pid"]).joinpath("cmdline").read_text().endswith("-d\0")
    assert "Reusing" in daemon.gpuslice("start", check=True).stderr
    daemon.gpuslice("set", "--thread-percentage=33.3", "--priority=below-normal", check=True)
    assert daemon.ask(RECEIPT, "get_default_client_priority") == "33.3\n1\n"
    assert "has no server 7" in daemon.gpuslice("get", "--server=7").stderr
    assert "Stopped" in daemon.gpuslice("stop", check=True).stderr
    assert daemon.status()["state"] == "stopped"


def test_gpuslice_neither_replaces_a_busy_daemon_nor_takes_a_drop_for_an_answer(daemon):
    daemon.gpuslice("start", check=True)
    pid = daemon.status()["pid"]
    front_end = daemon.hold_open()
    for command in (["start", "--timeout=2s"], ["set", "--priority=1", "--timeout=500ms"]):
        result = daemon.gpuslice(*command)
        assert (result.returncode, "busy with another" in result.stderr) == (1, True), result
    assert daemon.status("--timeout=1s")["state"] == "busy"
    front_end.communicate()
    assert daemon.status()["pid"] == pid


def test_gpuslice_finds_the_server_in_sbin_and_reports_its_one_failure(daemon):
    result = daemon.gpuslice("start", "--server", env={"PATH": daemon.users_path})
    assert "exits as it starts" in result.stderr
    daemon.await_log("Failed to start", "server")
    assert daemon.status()["state"] == "stopped"


def test_gpuslice_refuses_to_start_a_daemon_that_would_find_no_server(daemon):
    (daemon.directory / "sbin" / SERVER).unlink()
    assert f"{SERVER} is neither on PATH nor beside" in daemon.gpuslice("start").stderr
    assert daemon.status()["state"] == "stopped"


def test_gpuslice_does_not_take_a_server_that_is_only_listed_for_one_that_works(daemon):
    with daemon.servers_held("listed"):
        daemon.start()
        result = daemon.gpuslice("start", "--server", "--timeout=2s")
        assert "did not start in time" in result.stderr
        (server,) = daemon.status()["servers"]
        setting = (f"--server={server['pid']}", "--thread-percentage=5", "--timeout=1s")
        assert daemon.gpuslice("set", *setting).returncode == 1


def test_gpuslice_waits_for_a_daemon_that_is_silent_because_a_server_starts(daemon):
    with daemon.servers_held("blocks"):
        daemon.start()
        pid = daemon.status()["pid"]
        start_a_server_that_blocks(daemon)
        assert daemon.status("--timeout=500ms")["state"] == "starting"
        assert "is starting a server" in daemon.gpuslice("start", "--timeout=2s").stderr
        patient = daemon.host.popen("gpuslice", "mps", "start", **PIPES)
    assert "Reusing" in patient.communicate(timeout=60)[1]
    assert daemon.status()["pid"] == pid


def test_the_log_tells_what_a_daemon_has_been_told_and_has_not_refused(daemon):
    def told():
        caller = BUILD / "tests/mps_caller", daemon.pipe, 0, 1000, "told"
        return daemon.host.run(*caller, check=True).stdout.split()

    daemon.start()
    daemon.ask("quit", uid=NOBODY)
    daemon.ask("shutdown_server 7", RECEIPT)
    assert told() == []
    daemon.ask("set_default_client_priority 1")
    assert told() == ["set"]
    daemon.say("quit")
    daemon.await_log("Exit with status")
    assert told() == ["set", "leave"]
    wait_until(lambda: daemon.host.run(CONTROL, "-d").returncode == 0, "another daemon")
    assert told() == []


def test_a_command_given_as_arguments_is_ignored(daemon):
    daemon.start()
    assert daemon.host.run(CONTROL, "quit", input="").stdout == ""
    assert daemon.ask(RECEIPT) == "100.0\n"


def overlap_slice(daemon):
    """The variables of a job whose slice is the daemon's directory."""
    ledger = daemon.directory / "ledger"
    terms = "overlap", daemon.pipe, 1, "GPU-00000000-0000-0000-0000-000000000000", 1 << 30, 2500
    daemon.host.run(BUILD / "tests/quota-agent-side", "create", ledger, *terms, check=True)
    library = shutil.copy(LIB / "libgpuslice-quota.so", daemon.directory)
    return {"LD_PRELOAD": library, "GPUSLICE_SLICE": daemon.directory}


@pytest.mark.parametrize("daemon", ["nvidia-535", "nvidia-550"], indirect=True)
def test_a_jobs_daemon_stays_out_of_nvidias_default_directory(daemon):
    env = {**overlap_slice(daemon), "CUDA_MPS_PIPE_DIRECTORY": None}
    ours = daemon.directory
    private_tmp = f"cd {ours}; mount -t tmpfs none /tmp; mkdir {ours}; mount -c --bind . {ours}"
    daemon.host.run("sh", "-ec", private_tmp, check=True)
    daemon.start(env=env)
    assert daemon.ask("set_default_active_thread_percentage 10", env=env) == "10.0\n"
    assert (ours / "mps/control").is_socket()
    assert daemon.host.run("ls", "/tmp").stdout.split() == [ours.name]


def test_a_front_end_in_an_overlap_slice_asks_but_changes_nothing(daemon):
    daemon.start()
    env = overlap_slice(daemon)
    commands = "set_default_active_thread_percentage 10", RECEIPT, " quit -t 1", "ps"
    status, out, err = daemon.say(*commands, env=env)
    assert (status, out, err.count("is not sent")) == (0, "100.0\n", 2)
    assert daemon.ask(RECEIPT) == "100.0\n"


@pytest.mark.parametrize("removed", ["sockets", "directory"])
def test_gpuslice_stops_a_daemon_that_has_lost_its_files(daemon, removed):
    daemon.gpuslice("start", check=True)
    process = daemon.host.proc(daemon.status()["pid"])
    if removed == "directory":
        shutil.rmtree(daemon.pipe)
    else:
        for name in "control", "control_privileged":
            (daemon.pipe / name).unlink()
    daemon.gpuslice("stop", check=True)
    wait_until(lambda: not process.exists(), "the daemon to go")


@pytest.mark.parametrize("release", CUDA_VERSIONS)
def test_nvidias_server_is_given_the_gpu_of_the_job_that_started_its_daemon(scratch, release):
    root = nvidias(release)
    with Sealed(scratch, ("gpuslice-sim", "--gpus=2x16GiB", "--")) as host:
        programs = root / "usr/bin" / CONTROL, root / "usr/sbin" / SERVER
        mps = NvidiasMps(host, scratch, release, programs)
        with mps.servers_held("listed"):
            held = host.env["LD_LIBRARY_PATH"]
            host.env["LD_LIBRARY_PATH"] = held.partition(":")[2]  # for the agent
            script = f"LD_LIBRARY_PATH={held} {CONTROL} -d && echo started && cat"
            job = host.popen("gpuslice", "run", "--gpu=1", "--", "sh", "-c", script, **PIPES)
            assert job.stdout.readline() == "started\n"
            mps.ask("start_server -uid 0")
            server = host.proc(int(mps.ask("get_server_list")))
            wait_until(lambda: (server / "cmdline").read_text().startswith(SERVER), "its exec")
            uuid = json.loads(host.run("gpuslice-sim", "inspect").stdout)["gpus"][1]["uuid"]
            assert f"CUDA_VISIBLE_DEVICES={uuid}" in (server / "environ").read_text().split("\0")
            job.stdin.close()
            wait_until(lambda: "Cannot find" in mps.say(RECEIPT)[2], "the agent to end the daemon")
