"""`run --wait`. The order itself is tested exhaustively in tests/unit."""

import contextlib
import json
import os
import signal
import subprocess

import pytest
from support import GiB, wait_until
from support.agent import agent_pid, connect, hold, kill, ls, refusal, run, slices, start

ISOLATED = "--mode isolated"


def enqueue(box, options):
    job = start(box, f"{ISOLATED} --wait {options}", stderr=subprocess.PIPE)
    job.reason = job.process.stderr.readline()
    return job


def queued(box):
    return [entry["name"] for entry in ls(box)["queue"]]


def test_a_job_says_what_it_waits_for_and_starts_when_there_is_room(machine):
    box = machine()
    first = hold(box, f"{ISOLATED} --memory 10G")
    second = enqueue(box, "--memory 8G --name second")
    assert second.reason == "gpuslice: waiting: no room for 8 GiB: GPU 0 has 5.75 GiB free\n"
    assert "second" in box.run("gpuslice", "ls").stdout.partition("QUEUED")[2]
    assert "in use" in refusal(run(box, "--memory 1G --name second"))
    first.exit()
    assert second.init().meminfo()[1] == 8 * GiB


def test_a_job_waits_for_a_program_outside_gpuslice(machine):
    box = machine()
    outsider = box.job().init()
    outsider.alloc(10 * GiB)
    job = enqueue(box, "--memory 8G")
    assert "programs outside gpuslice hold 10.29 GiB" in job.reason
    outsider.exit()
    assert job.init().try_alloc(7 * GiB) == 0


def test_the_wait_can_have_a_limit(machine):
    box = machine()
    hold(box)
    result = run(box, "--memory 1G --wait=200ms")
    assert result.returncode == 125 and "gave up after 200ms: no room" in result.stderr
    assert "no room" in refusal(run(box, "--memory 1G --wait=0"))


def test_ctrl_c_leaves_the_queue(machine):
    box = machine()
    hold(box)
    job = enqueue(box, "--memory 1G")
    job.process.send_signal(signal.SIGINT)
    assert job.process.wait(30) == -signal.SIGINT
    wait_until(lambda: not queued(box), "the queue to empty")


def test_small_jobs_fill_a_gap_but_cannot_starve_a_large_one(machine):
    box = machine()
    first, second = (hold(box, f"{ISOLATED} --memory 5G") for _ in range(2))
    large = enqueue(box, "--memory 14G --name large")
    filler = hold(box, f"{ISOLATED} --memory 5G")
    first.exit()
    small = enqueue(box, "--memory 5G --name small")
    assert "kept for 'large'" in small.reason
    hold(box, f"{ISOLATED} --memory 1G")  # It fits beside the large one.
    second.exit()
    filler.exit()
    assert large.pid and queued(box) == ["small"]
    large.exit()
    assert small.pid


def test_a_job_cannot_start_small_and_grow_into_room_that_is_kept(machine):
    box = machine()
    first = hold(box, f"{ISOLATED} --memory 5G")
    early = hold(box, f"{ISOLATED} --memory 2G --name early")
    large = enqueue(box, "--memory 14G --compute 70 --name large")
    first.exit()
    hold(box, f"{ISOLATED} --memory 1G --compute 10 --name late")
    for growth in ("--memory=5G", "--compute=31"):
        result = box.run("gpuslice", "set", "late", growth)
        assert result.returncode == 1 and "kept for 'large'" in result.stderr
    box.run("gpuslice", "set", "late", "--memory=1.5G", "--compute=30", check=True)
    box.run("gpuslice", "set", "early", "--memory=5G", check=True)  # It is waited for anyway.
    early.exit()
    assert large.pid


def test_changes_made_together_do_not_share_the_same_free_room(machine):
    box = machine()
    names = [f"job{i}" for i in range(4)]
    for name in names:
        hold(box, f"{ISOLATED} --memory 1G --name {name}")
    agent = agent_pid(box)
    os.kill(agent, signal.SIGSTOP)  # So that all arrive in one round.
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(connect(box)) for _ in names]
        for caller, name in zip(callers, names):
            change = {"version": 1, "type": "resize", "name": name, "memory": 7 * GiB}
            caller.sendall(json.dumps(change).encode() + b"\n")
        os.kill(agent, signal.SIGCONT)
        for caller in callers:
            assert caller.recv(4096)
    limits = sorted(entry["gpus"][0]["memory_limit"] // GiB for entry in slices(box).values())
    assert limits == [1, 1, 1, 7]


def test_a_waiting_job_outlasts_the_agent(machine):
    box = machine()
    first = hold(box)
    second = enqueue(box, "--memory 8G --name second")
    kill(agent_pid(box))
    wait_until(lambda: queued(box) == ["second"], "it to queue again")
    first.exit()
    assert second.pid and list(slices(box)) == ["second"]


def test_stop_takes_a_job_out_of_the_queue(machine):
    box = machine()
    hold(box)
    job = enqueue(box, "--memory 1G --name q")
    box.run("gpuslice", "stop", "q", check=True)
    assert job.process.wait(30) == 125 and "out of the queue" in job.process.stderr.read()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_the_queue_keeps_its_order_though_jobs_come_back_in_another(machine, signal_number):
    box = machine()
    running = hold(box)
    jobs = [enqueue(box, f"--memory 12G --name {name}") for name in "abcd"]
    jobs[0].process.send_signal(signal.SIGSTOP)
    kill(agent_pid(box), signal_number)
    wait_until(lambda: queued(box) == list("bcd"), "the others to queue again")
    jobs[0].process.send_signal(signal.SIGCONT)
    wait_until(lambda: queued(box) == list("abcd"), "the first to have its place")
    for job in jobs:
        running.exit()
        running = job
        assert job.pid


def test_a_stopped_job_keeps_its_place_over_two_restarts(machine):
    box = machine()
    hold(box)
    first, _ = (enqueue(box, f"--memory 12G --name {name}") for name in "ab")
    first.process.send_signal(signal.SIGSTOP)
    for _ in range(2):
        kill(agent_pid(box))
        # It is answered only when the agent has given up waiting for the first.
        assert "no running slice" in box.run("gpuslice", "stop", "nobody").stderr
    first.process.send_signal(signal.SIGCONT)
    wait_until(lambda: queued(box) == ["a", "b"], "the first to have its place")
