"""Whichever command starts the agent, and whatever becomes of it, later ones are served."""

import fcntl
import os
import resource
import signal
import subprocess

import pytest
from support import wait_until
from support.agent import Agent, agent_pid, hold, kill, ls, run, slices, start

SMALL = "--memory 1G --mode isolated"
LOW_LIMITS = {
    "nofile": 64,
    "nproc": 4000,
    "stack": 1 << 20,
    "as": 64 << 30,
    "data": 64 << 30,
    "cpu": 1000,
    "fsize": 1 << 30,
}


def agents_limit(box, name):
    return resource.prlimit(agent_pid(box), getattr(resource, f"RLIMIT_{name.upper()}"))[0]


def exceeds(limit, amount):
    return limit == resource.RLIM_INFINITY or limit > amount


def start_under(box, *limits):
    job = box.job("prlimit", *limits, "gpuslice", "run", *SMALL.split(), "--")
    assert job.pid
    return job


@pytest.mark.parametrize("name", LOW_LIMITS)
def test_the_first_commands_hard_limit_is_gone_with_the_next_job(machine, name):
    box = machine()
    first = start_under(box, f"--{name}={LOW_LIMITS[name]}")
    assert agents_limit(box, name) == LOW_LIMITS[name]
    hold(box, SMALL)
    assert exceeds(agents_limit(box, name), LOW_LIMITS[name])
    assert len(slices(box)) == 2
    first.init()


def test_soft_limits_never_reach_the_agent(machine):
    box = machine()
    start_under(box, *(f"--{name}={amount}:" for name, amount in LOW_LIMITS.items()))
    assert [
        name for name, low in LOW_LIMITS.items() if not exceeds(agents_limit(box, name), low)
    ] == []


def test_an_agent_is_replaced_only_by_a_better_one(machine):
    box = machine()
    start_under(box, "--nofile=64")
    first = agent_pid(box)
    start_under(box, "--cpu=1000")
    assert agent_pid(box) == first
    crowd = [start(box, SMALL) for _ in range(6)]
    assert all(job.pid for job in crowd) and len(slices(box)) == 8
    assert (box.state_dir / "agent.log").read_text().count("serving") == 2


def test_an_agent_that_was_started_by_hand_keeps_its_limits(machine, tmp_path):
    box = machine()
    agent = Agent(box, tmp_path)
    resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE, (256, 256))
    assert run(box, SMALL).returncode == 0
    assert agent_pid(box) == agent.process.pid


def test_a_command_that_is_stopped_before_it_starts_the_agent_holds_up_nobody(machine):
    box = machine()
    box.state_dir.mkdir(0o700, exist_ok=True)
    with open(box.state_dir / "start.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        crowd = [start(box, SMALL) for _ in range(4)]
        assert all(job.pid for job in crowd) and len(slices(box)) == 4


def test_a_command_that_is_stopped_while_the_agent_starts_holds_up_nobody(machine):
    box = machine(nvml_hangs=1)
    first = box.popen("gpuslice", "run", *SMALL.split(), "--", "true")
    wait_until((box.state_dir / "agent.log").exists)
    first.send_signal(signal.SIGSTOP)
    box.set(nvml_hangs=0)
    ls(box)
    kill(agent_pid(box), signal.SIGTERM)
    assert run(box, SMALL).returncode == 0
    first.send_signal(signal.SIGCONT)
    assert first.wait(60) == 0


def test_a_queued_job_outlasts_an_agent_that_cannot_be_started_and_says_so(machine):
    box = machine()
    neighbour = hold(box)
    queued = box.popen("gpuslice", "run", "--wait", "--", "true", stderr=subprocess.PIPE)
    assert "no room" in queued.stderr.readline()
    agent = agent_pid(box)
    (box.state_dir / "start.lock").unlink()
    (box.state_dir / "start.lock").mkdir()
    os.kill(agent, signal.SIGKILL)
    assert "waiting: cannot open" in queued.stderr.readline()
    (box.state_dir / "start.lock").rmdir()
    neighbour.exit()
    assert queued.wait(60) == 0
