"""What NVIDIA's MPS daemon says and does, word for word, with no gpuslice. Clients stay idle."""

import collections
import subprocess
import time

import pytest
from support import GiB, Out, wait_until

MULTIPROCESSORS, MPS_ENABLED = 16, 133


class Daemon:
    def __init__(self, node):
        self.node = node
        self.pipe = node.directory / "facts"
        self.pipe.mkdir(exist_ok=True)
        self.prefix = ["env", *(f"CUDA_MPS_{x}_DIRECTORY={self.pipe}" for x in ("PIPE", "LOG"))]
        self.control = [*self.prefix, "nvidia-cuda-mps-control"]

    def say(self, command):
        done = self.node.run(*self.control, input=command + "\n", timeout=20)
        return {"status": done.returncode, "stdout": done.stdout, "stderr": done.stderr}


@pytest.fixture
def daemon(node):
    node.require_mps()
    node.stop_agent()
    daemon = Daemon(node)
    assert node.popen(*daemon.control, "-d").wait() == 0
    yield daemon
    node.clear()
    if not node.left_running:
        daemon.say("quit")


def test_what_the_daemon_says(node, daemon, record, answer):
    replies = []

    def say(*commands):
        replies.extend({"command": command, **daemon.say(command)} for command in commands)
        record(replies=replies)
        return replies[-1]["stdout"]

    def lists():
        return {kind: node.ask("processes", kind) for kind in ("Compute", "MPSCompute")}

    say("ps", "help", "get_server_status 1", "get_client_list 1", "terminate_client 1 2")
    say("get_default_active_thread_percentage", "get_default_device_pinned_mem_limit 0")
    say("get_default_client_priority", "get_server_list")
    began = time.monotonic()
    say("start_server -uid " + node.run("id", "-u").stdout.strip())
    server = int(wait_until(lambda: daemon.say("get_server_list")["stdout"], "a server"))
    wait_until(lambda: "INITIALIZING" not in daemon.say(f"get_server_status {server}")["stdout"])
    answer("mps_server_start", round(time.monotonic() - began, 3))
    say("ps", f"get_server_status {server}", f"get_client_list {server}", "get_server_list")
    record(server=server, with_a_server=lists(), used_with_a_server=node.memory()["used"])

    client = node.job(*daemon.prefix)
    client.ok("cuInit", 0)
    at_init = lists()
    say(f"get_client_list {server}")
    client.init()
    moments = {"at cuInit": at_init, "at its first context": lists()}
    record(client=client.pid, lists=moments)
    record(used_with_a_client=node.memory()["used"], client_memory=client.meminfo())
    listed = (when for when, seen in moments.items() if client.pid in dict(seen["MPSCompute"]))
    answer("mps_client_listed", next(listed, "never under its own PID"))
    say("ps", "get_device_client_list", f"terminate_client {server} 1", "device_query")
    say(f"get_active_thread_percentage {server}", f"set_active_thread_percentage {server} 33.3")
    limit = f"device_pinned_mem_limit {server} 0"
    say(f"get_{limit}", f"set_{limit} 1044M", f"get_{limit}", f"set_{limit} 512M", f"get_{limit}")
    clients = say(f"get_client_list {server}")
    record(files=sorted(path.name for path in daemon.pipe.iterdir()))
    client.exit()
    record(logs={name: (daemon.pipe / f"{name}.log").read_text() for name in ("control", "server")})
    assert clients.split() == [str(client.pid)]


def test_when_the_limits_are_read(node, daemon, record, answer):
    limits = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=2G"}
    put, remove = f"os.environ.update({limits})", f"for name in {limits}: del os.environ[name]"

    def seen(before_init, after_init):
        job = node.job(*daemon.prefix)
        job.eval("library('cuInit') and None")
        job.eval(before_init)
        job.ok("cuInit", 0)
        job.eval(after_init)
        job.init()
        attributes = (MULTIPROCESSORS, MPS_ENABLED)
        sms, enabled = (job.ok("cuDeviceGetAttribute", Out("i"), name, 0) for name in attributes)
        figures = {"sms": sms, "mps_enabled": enabled, "memory": job.meminfo()}
        job.exit()
        return figures

    never, during, after = seen("pass", "pass"), seen(put, remove), seen("pass", put)
    record(never=never, during_init=during, after_init=after)

    def when(is_limited):
        moments = {"in cuInit": during, "at the first context": after}
        return [moment for moment, figures in moments.items() if is_limited(figures)]

    threads = when(lambda figures: figures["sms"] < never["sms"])
    memory = when(lambda figures: figures["memory"][0] <= 2 * GiB)
    answer("mps_variables_read", {"thread_percentage": threads, "memory_limit": memory})
    assert "in cuInit" in threads, "the quota library sets it only for the length of cuInit"


def test_what_a_second_caller_gets(node, daemon, answer):
    question = "get_default_active_thread_percentage"
    first = node.popen(*daemon.control, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    first.stdin.write(question + "\n")
    first.stdin.flush()
    wait_until(lambda: question in (daemon.pipe / "control.log").read_text(), "the first caller")
    endings = collections.Counter()
    for _ in range(100):
        try:
            done = node.run(*daemon.control, input=question + "\n", timeout=2)
        except subprocess.TimeoutExpired:
            endings["waits"] += 1
            break
        endings[f"exit {done.returncode}: {(done.stdout + done.stderr).strip()}"] += 1
    answer("mps_drops_callers", dict(endings))
    node.clear()
    assert wait_until(lambda: daemon.say(question)["stdout"]) == "100.0\n"
