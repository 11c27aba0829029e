"""Compute shares, judged by the wall clock against the same load with no library."""

import json
import os
import re
import subprocess

import pytest

SECONDS = 1.5
MOST_EXCESS = 0.05
LEAST_PART = 0.8


def start(node, prefix, load, seconds=SECONDS):
    command = [*prefix, "gpuslice-load", *load.split(), "--duration", f"{seconds}s"]
    return node.popen(*command, stdout=subprocess.PIPE)


def rate(process):
    output = process.communicate()[0]
    kernels, seconds = re.search(r"ran (\d+) kernels .* in ([\d.]+) s", output).groups()
    return int(kernels) / float(seconds)


def judge(node, share, granted):
    """Too much is always a failure. Too little is one only if nothing else could explain it."""
    assert share <= granted + MOST_EXCESS
    if share < granted * LEAST_PART and os.getloadavg()[0] > len(os.sched_getaffinity(0)):
        pytest.skip(f"it got {share:.0%} of the time, but the CPUs are overloaded")
    assert share >= granted * LEAST_PART


@pytest.mark.parametrize(
    ("kernel", "launch"), [("50us", "plain"), ("1ms", "ex"), ("1ms", "graph"), ("20ms", "plain")]
)
def test_a_lone_job_gets_its_share_of_time(node, kernel, launch, record):
    node.require_idle()
    load = f"--kernel-time {kernel} --launch {launch}"
    bare = rate(start(node, [], load, 0.4))
    share = rate(start(node, node.slice("--memory 2G --compute 25% --mode isolated"), load)) / bare
    record(share=round(share, 3), bare_kernels_a_second=round(bare))
    judge(node, share, 0.25)


def test_the_self_test_passes(node, record):
    """All of it but `stop`, which ends an MPS client that has work in flight."""
    node.require_room()
    checks = "cap,view,time-shares" + (",mps,sm-shares,throughput" if node.has_mps() else "")
    command = ["gpuslice", "selftest", "--json", "--only", checks, "--duration", "2s"]
    done = node.run(*command, timeout=None)
    record(report=json.loads(done.stdout))
    if done.returncode == 3:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
