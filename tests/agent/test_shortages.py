"""A shortage gets a prompt refusal or a wait, costs no job its slice, and leaves no trace."""

import contextlib
import os
import resource
import subprocess

from support import require_root, wait_until
from support.agent import Agent, agent_pid, connect, hold, ls, refusal, run, slices, start

ISOLATED = "--mode isolated"


@contextlib.contextmanager
def limited(pid, kind, amount):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (amount, before[1]))
    yield
    resource.prlimit(pid, kind, before)


def test_out_of_descriptors_the_agent_keeps_a_live_jobs_slice(machine, tmp_path):
    box = machine()
    agent = Agent(box, tmp_path)
    job = hold(box, f"{ISOLATED} --memory 12G --name a").init()
    with limited(agent.process.pid, resource.RLIMIT_NOFILE, 3), connect(box):
        wait_until(lambda: "Too many open files" in agent.log(), "the shortage to be logged")
    assert slices(box)["a"]["pids"] == [job.pid]
    assert "no room" in refusal(run(box, f"{ISOLATED} --memory 12G"))
    job.exit()
    assert run(box, f"{ISOLATED} --memory 12G").returncode == 0


def test_a_stop_that_found_no_thread_can_be_made_again(machine):
    require_root()  # The limit on processes does not bind root, so it takes another user.
    uid = 50_000 + os.getpid() % 10_000
    box = machine(uid=uid)
    job = hold(box, f"{ISOLATED} --memory 1G --name a")
    prlimit = ["prlimit", f"--pid={agent_pid(box)}"]
    box.run(*prlimit, "--nproc=1:", check=True)
    failed = box.run("gpuslice", "stop", "a")
    assert failed.returncode == 1 and "temporarily unavailable" in failed.stderr
    assert slices(box)["a"]["state"] == "running"
    box.run(*prlimit, "--nproc=1000:", check=True)
    box.run("gpuslice", "stop", "a", check=True)
    assert job.process.wait(30) < 0


def test_with_no_space_a_job_is_refused_or_waits_and_the_agent_is_not_ready(machine):
    box = machine()
    ls(box)
    with limited(agent_pid(box), resource.RLIMIT_FSIZE, 0):
        assert "File too large" in refusal(run(box, f"{ISOLATED} --memory 1G"))
        assert "cannot grant" in box.run("gpuslice", "ready").stderr
        waiter = start(box, f"{ISOLATED} --memory 1G --wait", stderr=subprocess.PIPE)
        assert "File too large" in waiter.process.stderr.readline()
    assert waiter.init() and len(slices(box)) == 1
    box.run("gpuslice", "ready", check=True)


def test_a_log_that_nobody_reads_holds_up_nobody_and_says_what_it_lacks(machine):
    box = machine()
    agent = box.popen("gpusliced", stderr=subprocess.PIPE, pipesize=4096)
    assert "serving" in agent.stderr.readline()
    for number in range(30):
        run(box, f"{ISOLATED} --memory 1G --name {number:0120}", check=True)
    os.read(agent.stderr.fileno(), 4096)
    run(box, f"{ISOLATED} --memory 1G", check=True)
    assert "line(s) could not be written" in agent.stderr.readline()


def test_a_terminal_that_nobody_reads_holds_up_nobody(machine):
    box = machine()
    unread, terminal = os.openpty()
    with open(unread), open(terminal):
        box.popen("gpusliced", stderr=terminal)
        wait_until(lambda: box.run("gpuslice", "ready").returncode == 0, "the agent")
        for number in range(100):
            run(box, f"{ISOLATED} --memory 1G --name {number:0120}", check=True, timeout=20)


def test_a_system_agent_restarts_with_no_space(machine, tmp_path):
    require_root()
    box = machine()
    agent = Agent(box, tmp_path)
    hold(box, "--memory 1G --name a")
    agent.end()
    command = ["prlimit", "--fsize=0", "gpusliced", "--config", agent.config]
    successor = box.popen(*command, stderr=subprocess.PIPE)
    assert "a: adopted" in successor.stderr.readline()
