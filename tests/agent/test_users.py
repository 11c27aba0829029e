"""One system agent, several users, and clients that misbehave."""

import contextlib
import json
import random
import resource
import signal
import struct
import subprocess

import pytest
from support import GiB, require_root, wait_until
from support.agent import (
    Agent,
    call,
    connect,
    daemon_pid,
    gpu,
    hold,
    kill,
    ls,
    on_gpu,
    refusal,
    run,
    slices,
    start,
)
from support.host import PYTHON

ALICE, BOB = 61001, 61002
MPS_FAILURES_OFFSET = 20  # in a ledger of version 1


@pytest.fixture
def shared(machine, tmp_path):
    require_root()

    def make(config="version: v1", **knobs):
        box = machine(**knobs)
        box.agent = Agent(box, tmp_path, config)
        return box

    return make


def call_as(box, uid, kind, **fields):
    script = (
        "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]);"
        "s.sendall(sys.argv[2].encode() + b'\\n'); print(s.makefile().readline())"
    )
    line = json.dumps({"version": 1, "type": kind, **fields})
    return json.loads(
        box.run(PYTHON, "-c", script, box.state_dir / "agent.sock", line, uid=uid).stdout
    )


def test_only_its_owner_or_root_can_stop_resize_or_open_a_slice(shared):
    box = shared()
    job = hold(box, "--memory 2G --name hers", uid=ALICE).init()
    assert (slices(box)["hers"]["user"], slices(box)["hers"]["mode"]) == (str(ALICE), "isolated")
    for command in (["stop", "hers"], ["set", "hers", "--memory", "1G"]):
        result = box.run("gpuslice", *command, uid=BOB)
        assert result.returncode == 1 and f"belongs to {ALICE}" in result.stderr
    directory = job.eval("os.environ['GPUSLICE_SLICE']")
    assert box.run("cat", f"{directory}/ledger", uid=BOB).returncode != 0
    assert box.run("rm", f"{directory}/ledger", uid=ALICE).returncode != 0

    box.run("gpuslice", "set", "hers", "--memory", "3G", uid=ALICE, check=True)
    assert job.meminfo()[1] == 3 * GiB
    impostor = box.job(uid=BOB, env={"GPUSLICE_SLICE": directory})
    assert impostor.pid
    box.run("gpuslice", "stop", "hers", check=True)
    assert impostor.eval("1") == 1


def test_only_root_deals_in_leases(shared):
    box = shared()
    request = {"key": "job-1", "demand": {"memory": GiB}, "lease": {"uid": ALICE, "gid": ALICE}}
    assert "only root" in call_as(box, ALICE, "acquire", request=request)["cause"]
    granted = call(box, "acquire", request=request)["slice"]
    assert call(box, "acquire", request=request)["slice"] == granted
    assert call_as(box, ALICE, "lookup", key="job-1")["slice"] == granted
    assert "belongs to" in call_as(box, BOB, "lookup", key="job-1")["cause"]
    assert "only root" in call_as(box, ALICE, "release", key="job-1")["cause"]
    assert "only root" in call_as(box, ALICE, "resize", name=granted["name"], memory=9)["cause"]
    assert "only root" in call_as(box, ALICE, "retire")["cause"]
    assert [call(box, "release", key="job-1")["type"] for _ in range(2)] == ["done", "done"]
    assert not slices(box)


def test_a_second_user_never_hangs_behind_mps(shared):
    box = shared("gpuslice: {mode: overlap}")
    hers = hold(box, "--memory 2G --name hers", uid=ALICE).init()
    his = hold(box, "--memory 2G --name his", uid=BOB).init()
    assert [entry["mode"] for entry in slices(box).values()] == ["overlap", "isolated"]
    assert "serves another user" in slices(box)["his"]["mode_reason"]
    assert "serves another user" in refusal(run(box, "--memory 1G --mode overlap", uid=BOB))
    hers.exit()
    his.exit()
    his = hold(box, "--memory 2G", uid=BOB).init()
    assert [p["pid"] for p in on_gpu(box, "mps_client")] == [his.pid]


def test_multi_user_mode_puts_everybody_on_one_server(shared):
    box = shared("gpuslice: {mode: overlap, mps: {multiUser: true}}")
    for uid in (ALICE, BOB):
        hold(box, "--memory 2G", uid=uid).init()
    assert (len(on_gpu(box, "mps_client")), len(on_gpu(box, "mps_server"))) == (2, 1)


def test_limits_for_each_user(shared):
    users = f"{{everyUser: {{memory: 4G}}, users: {{{BOB}: {{slices: 1}}}}}}"
    box = shared(f"gpuslice: {{limits: {users}}}")
    assert "the limit is 4 GiB" in refusal(run(box, "--memory 5G --wait", uid=ALICE))
    first = hold(box, "--memory 3G --name a", uid=ALICE)
    assert "would have 5 GiB" in refusal(run(box, "--memory 2G", uid=ALICE))
    assert "limit is 4 GiB" in box.run("gpuslice", "set", "a", "--memory=5G", uid=ALICE).stderr
    waiting = start(box, "--memory 2G --wait", uid=ALICE)
    hold(box, "--memory 8G", uid=BOB)
    assert "2 slices" in refusal(run(box, "--memory 1G", uid=BOB))
    first.exit()
    assert waiting.pid


def test_advice_is_something_that_the_user_can_do(shared):
    box = shared(
        f"gpuslice: {{limits: {{users: {{{ALICE}: {{slices: 0}}, {BOB}: {{memory: 4G}}}}}}}}"
    )
    assert "ask an administrator" in refusal(run(box, "--memory 1G --wait", uid=ALICE))
    hold(box, "--memory 1G --name roots")
    run(box, "--memory 1G --name roots", uid=BOB, check=True)
    assert "gpuslice stop" in refusal(run(box, "--memory 1G --name roots"))


def test_one_users_trials_do_not_starve_anothers_job(shared):
    box = shared()
    blocker = hold(box)
    for i, uid in enumerate([ALICE] * 8 + [BOB]):
        command = ["gpuslice", "run", "--wait", "--memory=10G", f"--name={i}", "true"]
        job = box.popen(*command, uid=uid, stderr=subprocess.PIPE)
        assert "waiting" in job.stderr.readline()
    blocker.exit()
    wait_until(lambda: len(slices(box, "--all")) == 10, "the queue to drain")
    assert list(slices(box, "--all"))[1:4] == ["0", "8", "1"]


def test_users_wait_for_a_system_agent_rather_than_start_their_own(shared):
    box = shared()
    hold(box, "--memory 1G")
    box.agent.end()
    job = start(box, "--memory 1G", uid=ALICE)
    box.agent.start()
    assert job.pid and len(slices(box)) == 2


def test_silent_clients_delay_nobody_and_are_limited_in_number(shared):
    box = shared()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        for _ in range(512):
            stack.enter_context(connect(box)).sendall(b'{"version": 1, ')
        assert "over 512 connections" in box.run("gpuslice", "ls").stderr
        assert run(box, "--memory 1G", uid=ALICE).returncode == 0
    wait_until(lambda: box.run("gpuslice", "ls").returncode == 0, "the connections to be forgotten")


def test_malformed_calls_get_a_refusal_and_change_nothing(machine):
    box = machine()
    hold(box, "--memory 1G --mode isolated --name a")

    def answer(data):
        with connect(box) as connection, connection.makefile() as replies:
            connection.sendall(data)
            return json.loads(replies.readline())

    assert "at most 16384 bytes" in answer(b"x" * 16384)["cause"]
    assert "nested too deeply" in answer(b"[" * 16000 + b"\n")["cause"]
    assert "version 2 is not known" in answer(b'{"version": 2, "type": "query"}\n')["cause"]
    oddities = [None, -1, 0, 2**63 - 1, 2**64, 1e308, "", "x" * 300, [], [[]], {}, True]
    fields = ["memory", "compute", "share", "gpu_count", "gpus", "mode", "processes", "burst"]
    rng = random.Random(1)
    for _ in range(300):
        demand = {rng.choice(fields): rng.choice(oddities) for _ in range(2)}
        request = {"key": "k", "demand": {"memory": 99 * GiB, **demand}, "name": "a"}
        request[rng.choice(["wait", "command", "labels"])] = rng.choice(oddities)
        assert call(box, "acquire", request=request)["type"] == "failure"
    for memory in (-1, 0, 2**63 - 1):
        assert call(box, "resize", name="a", memory=memory)["type"] == "failure"
    assert ls(box)["gpus"][0]["memory_granted"] == GiB
    assert (box.state_dir / "agent.log").read_text().count("serving") == 1


def test_a_users_limit_counts_what_is_held_and_does_not_starve_their_large_job(shared):
    box = shared("gpuslice: {limits: {everyUser: {memory: 10G}}}")
    first = hold(box, "--memory 5G --name a", uid=ALICE).init()
    first.alloc(4 * GiB)
    box.run("gpuslice", "set", "a", "--memory=1M", uid=ALICE, check=True)
    large = start(box, "--memory 9G --wait", uid=ALICE, stderr=subprocess.PIPE)
    assert "would have 13.29 GiB" in large.process.stderr.readline()
    assert "the limit is 10 GiB" in refusal(run(box, "--memory 3G", uid=ALICE))
    first.exit()
    assert large.pid


def test_one_jobs_word_does_not_restart_mps_under_the_others(shared):
    box = shared("gpuslice: {mode: overlap, mps: {multiUser: true}}")
    his = hold(box, "--memory 2G --name his", uid=BOB).init()
    hers = hold(box, "--memory 2G", uid=ALICE)
    (log,) = box.state_dir.glob("mps/*/log/control.log")
    clients = log.read_text().count("NEW CLIENT")
    with open(hers.eval("os.environ['GPUSLICE_SLICE']") + "/ledger", "r+b") as ledger:
        ledger.seek(MPS_FAILURES_OFFSET)
        ledger.write(struct.pack("Ii", 1, 805))
    wait_until(lambda: log.read_text().count("NEW CLIENT") > clients, "the report to be checked")
    run(box, "--memory 1G", "gpuslice-load", "--kernels=1", check=True)
    assert (his.try_alloc(GiB), slices(box)["his"]["warnings"]) == (0, [])


def test_one_users_broken_mps_does_not_shut_out_the_others(shared):
    box = shared()
    hold(box, "--memory 1G --mode overlap", uid=ALICE)
    box.set(mps_start_fails=1)
    kill(daemon_pid(box))
    wait_until(lambda: "status 1" in gpu(box)["mps"].get("problem", ""), "the restart to fail")
    run(box, "--memory 1G", "gpuslice-load", "--kernels=1", uid=BOB, check=True)


def test_an_open_control_program_does_not_hold_up_a_new_configuration_for_all(shared):
    box = shared(gpus="2x16GiB")
    hold(box, "--memory 1G --mode overlap --gpu 0", uid=ALICE)
    pipe = gpu(box)["mps"]["pipe_directory"]
    how = {
        "env": {"CUDA_MPS_PIPE_DIRECTORY": pipe},
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
    }

    def open_control():  # It is dropped if it meets one of the agent's own queries.
        control = box.popen("nvidia-cuda-mps-control", uid=ALICE, bufsize=1, **how)
        with contextlib.suppress(BrokenPipeError):
            control.stdin.write("get_server_list\n")
        return control.stdout.readline()

    wait_until(open_control, "the control program to connect")
    box.agent.reconfigure("gpuslice: {stopGrace: 1s}")
    wait_until(lambda: "applying configuration" in box.agent.log(), "the reload")
    run(box, "--memory 1G --gpu 1", uid=BOB, check=True)
    assert "is busy with another" in box.agent.ready().stderr


def test_an_agent_that_stands_in_for_the_systems_keeps_its_limits_and_its_users(shared):
    box = shared("gpuslice: {limits: {everyUser: {memory: 4G}}}")
    box.agent.end(signal.SIGKILL)
    ls(box)
    assert "the limit is 4 GiB" in refusal(run(box, "--memory 5G", uid=ALICE))


def test_a_system_agent_serves_nobody_until_a_stand_in_could_find_its_limits(machine):
    require_root()
    box = machine()
    (box.state_dir / "system/in-the-way").mkdir(parents=True)
    result = box.run("gpusliced")
    assert result.returncode == 1 and f"{box.state_dir}/system" in result.stderr
    assert not (box.state_dir / "agent.sock").exists()


@pytest.mark.parametrize("blocked", ["turns", "agent.sock.new"])
def test_an_agent_that_cannot_set_up_its_directory_says_so(machine, blocked):
    box = machine()
    box.state_dir.mkdir(exist_ok=True)
    path = box.state_dir / blocked
    path.touch() if blocked == "turns" else path.mkdir()
    assert str(box.state_dir / blocked.removesuffix(".new")) in refusal(run(box, ""))


def test_the_socket_is_never_missing_or_shut_to_users_while_the_agent_restarts(shared):
    box = shared()
    hold(box, "--memory 1G")
    script = """
import os, stat, sys
print(flush=True)
while not os.path.exists(sys.argv[2]):
    assert stat.S_IMODE(os.stat(sys.argv[1]).st_mode) == 0o666
"""
    done = box.directory / "done"
    socket_path = box.state_dir / "agent.sock"
    watcher = box.popen(PYTHON, "-c", script, socket_path, done, stdout=subprocess.PIPE)
    watcher.stdout.readline()
    for _ in range(20):
        box.agent.end(signal.SIGKILL)
        box.agent.start()
    done.touch()
    assert watcher.wait(30) == 0


def test_a_lease_that_promises_no_memory_is_not_kept_out_by_an_outsider(shared):
    box = shared()
    box.job().init().alloc(14 * GiB)
    request = {"key": "pod", "demand": {"memory": 4 * GiB}, "lease": {"enforced": False}}
    assert call(box, "acquire", request=request)["type"] == "granted"


def test_one_users_many_jobs_do_not_erase_anothers_from_the_history(shared):
    box = shared()
    run(box, "--memory 1G --name hers", uid=ALICE, check=True)
    box.run("sh", "-c", "for i in $(seq 205); do gpuslice run --memory 1G true; done", check=True)
    history = slices(box, "--all")
    assert len(history) == 200 and "hers" in history
