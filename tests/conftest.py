"""Fixtures for every end-to-end test."""

import contextlib
import os
import signal

import pytest
from support import Machine, wait_until
from support.agent import agent_pid, is_alive


def pytest_addoption(parser):
    parser.addoption("--stop-agents", action="store_true", help="so that they save their coverage")


def pytest_configure():
    """A shell's background job, or nohup, ignores signals, and the tests' children would too."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for name in ("HUP", "INT", "QUIT", "TERM", "TSTP", "TTIN", "TTOU"):
        number = signal.Signals[f"SIG{name}"]
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if name == "INT" else signal.SIG_DFL)


def stop_agent(box):
    """A machine ends with SIGKILL, at which a process saves nothing."""
    with contextlib.suppress(OSError):  # There may be no agent, or one that a test has jammed.
        pid = agent_pid(box)
        if pid != os.getpid():  # Some tests listen on the agent's socket themselves.
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda: not is_alive(pid), timeout=5)


@pytest.fixture
def machine(pytestconfig):
    """Makes simulated machines, which end with the test: `machine(gpus="1x16GiB", KNOB=VALUE)`."""
    with contextlib.ExitStack() as stack:

        def make(*args, **options):
            box = stack.enter_context(Machine(*args, **options))
            if pytestconfig.getoption("stop_agents"):
                stack.callback(stop_agent, box)
            return box

        yield make
