"""Exit statuses hold whatever has become of the standard streams."""

import os
import subprocess

import pytest
from support import Machine
from support.agent import hold

# What the shell does to the streams. Descriptor 0 starts as a pipe whose reader has gone.
STDERR_LOST = ["2>&-", "2>/dev/full", "2>&0", "<&- 2>&-"]
STDOUT_LOST = [">&-", ">/dev/full", ">&0 2>&0", "<&- >&- 2>&-"]

VERDICTS = {
    "gpuslice": 2,
    "gpuslice ls --nonsense": 2,
    "gpuslice run --nonsense": 125,
    "gpuslice run --memory 99G -- true": 125,
    "gpuslice run --wait=50ms -- true": 125,
    "gpuslice run -- /dev/null": 126,
    "gpuslice run -- no-such-program": 127,
    "gpuslice run --memory 1G --mode isolated -- sh -c 'exit 7'": 7,
    "gpuslice batch missing.txt": 125,
    "gpuslice set job --memory 2G": 0,
    "gpuslice set nobody --memory 2G": 1,
    "gpuslice stop nobody": 1,
    "gpuslice ready": 0,
    "gpuslice ready --config other.yaml": 1,
    "gpuslice doctor": 0,
    "gpuslice selftest --only view": 0,
    "gpuslice selftest --only nonsense": 125,
    "gpuslice mps stop": 0,
    "gpuslice-slurm": 1,
}
# These are run for their output.
PRINTERS = ["ls", "ls --json", "metrics", "top", "batch --memory 1G --mode isolated jobs.txt"]


@pytest.fixture(scope="module")
def box():
    with Machine() as made:
        hold(made, "--memory 1G --mode isolated --name job")
        yield made


@pytest.fixture
def status_of(box, tmp_path):
    (tmp_path / "jobs.txt").write_text("true")
    (tmp_path / "other.yaml").write_text("gpuslice: {stopGrace: 1s}")
    reader, writer = os.pipe()
    os.close(reader)
    how = {"stdin": writer, "stdout": subprocess.DEVNULL, "cwd": tmp_path}
    yield lambda line: box.popen("sh", "-c", f"exec {line}", **how).wait(60)
    os.close(writer)


@pytest.mark.parametrize("command", VERDICTS)
def test_a_verdict_needs_no_stream(status_of, command):
    statuses = {how: status_of(f"{command} {how}") for how in STDERR_LOST + STDOUT_LOST}
    assert statuses == dict.fromkeys(statuses, VERDICTS[command])


@pytest.mark.parametrize("command", PRINTERS)
def test_output_needs_no_stderr_and_its_loss_is_a_failure(status_of, command):
    assert [status_of(f"gpuslice {command} {how}") for how in STDERR_LOST] == [0] * 4
    assert [status_of(f"gpuslice {command} {how}") for how in (">&-", ">/dev/full")] == [1, 1]


@pytest.mark.parametrize("how", STDERR_LOST + STDOUT_LOST)
def test_a_stop_that_worked_exits_with_0(box, status_of, how):
    hold(box, "--memory 1G --mode isolated --name victim")
    assert status_of(f"gpuslice stop victim {how}") == 0


@pytest.mark.parametrize("how", STDERR_LOST)
def test_a_daemon_that_started_is_not_reported_as_a_failure(status_of, how):
    verbs = ("start", "status", "get", "stop")
    assert [status_of(f"gpuslice mps {verb} {how}") for verb in verbs] == [0] * 4


def test_a_jobs_streams_are_as_closed_as_they_were(status_of):
    check = "test ! -e /proc/self/fd/0 -a ! -e /proc/self/fd/1 -a ! -e /proc/self/fd/2"
    assert status_of(f"gpuslice run --memory 1G --mode isolated -- {check} <&- >&- 2>&-") == 0
