"""The hardware suite's options and fixtures. docs/guides/hardware-suite.md has its promises."""

import signal
import time
from pathlib import Path

import pytest
from node import Node
from report import Report

# What matters most comes first, since tests that would start after the time limit are skipped. What
# NVIDIA does not document comes last.
ORDER = ["cap", "view", "mps", "shares", "patterns", "pytorch", "jax_cupy", "speed", "suspend"]
ORDER += ["memory_facts", "time_facts", "mps_facts", "checkpoint_facts"]
TIME_TO_CLEAR_UP = 30


def pytest_addoption(parser):
    add = parser.getgroup("gpuslice's hardware suite").addoption
    add("--gpu", help="a GPU's UUID, or its start [the emptiest that CUDA_VISIBLE_DEVICES allows]")
    add("--report", type=Path, default=Path("gpu-report.json"), help="[gpu-report.json]")
    add("--time-limit", type=float, default=480, metavar="SECONDS", help="for the whole run [480]")
    add("--test-limit", type=float, default=90, metavar="SECONDS", help="for one test [90]")


def pytest_configure(config):
    config.ends_at = time.monotonic() + config.option.time_limit - TIME_TO_CLEAR_UP
    config.report = Report(config.option.report.resolve())
    config.pluginmanager.register(config.report)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(ORDER)}
    items.sort(key=lambda item: places.get(item.path.stem, -1))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    left = item.config.ends_at - time.monotonic()
    if left < 1:
        pytest.skip("the run has reached its --time-limit")
    limit = min(left, item.config.option.test_limit)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"it had not ended after {limit:.0f} s"))
    signal.setitimer(signal.ITIMER_REAL, limit)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.fixture(scope="session")
def _node(pytestconfig):
    with Node(pytestconfig.option.gpu) as node:
        pytestconfig.report.machine.update(node.describe())
        yield node
    pytestconfig.report.left_running += node.left_running


@pytest.fixture
def node(_node):
    """This machine. What a test starts on it ends with the test."""
    yield _node
    _node.clear()


@pytest.fixture(params=["isolated", "overlap"])
def mode(request, node):
    if request.param == "overlap":
        node.require_mps()
    return request.param


@pytest.fixture
def record(request):
    """`record(name=value)` puts figures in the report, under this test, whatever its outcome."""
    return lambda **figures: request.config.report.record(request.node.nodeid, figures)


@pytest.fixture
def answer(pytestconfig):
    """`answer(key, value)` answers one of unknowns.py's questions in the report."""
    return pytestconfig.report.answer
