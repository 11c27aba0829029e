"""Mode overlap, and `gpuslice mps`."""

import json

import pytest
from support import Out

MULTIPROCESSORS = 16


def sms(job):
    return job.ok("cuDeviceGetAttribute", Out("i"), MULTIPROCESSORS, 0)


@pytest.fixture(autouse=True)
def _needs_mps(node):
    node.require_mps()


def test_a_share_is_that_part_of_the_sms(node, record):
    whole = sms(node.job().init())
    job = node.job(*node.slice("--memory 2G --compute 25% --mode overlap")).init()
    record(whole=whole, quarter=sms(job), mps=node.listed()["mps"])
    assert abs(sms(job) - whole / 4) <= 2


def test_a_daemon_of_ones_own_starts_limits_and_stops(node, record):
    node.stop_agent()
    pipe = node.directory / "own"

    def mps(*words, check=True):
        return node.run("gpuslice", "mps", *words, "--pipe-dir", pipe, check=check)

    whole = sms(node.job().init())
    mps("start")
    try:
        mps("set", "--thread-percentage", "50", "--memory-limit", "2G")
        job = node.job("env", f"CUDA_MPS_PIPE_DIRECTORY={pipe}").init()
        status, limits = (json.loads(mps(word, "--json").stdout) for word in ("status", "get"))
        record(status=status, limits=limits)
        assert abs(sms(job) - whole / 2) <= 2
        assert [server["clients"] for server in status["servers"]] == [[job.pid]]
        assert limits["thread_percentage"] == 50
    finally:
        node.clear()
        if not node.left_running:
            mps("stop")
    assert mps("status", check=False).returncode == 3
