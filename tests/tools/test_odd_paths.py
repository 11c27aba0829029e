"""Any bytes in any path: the command works, or is refused with the reason."""

import os
import shutil

import pytest
from support import BIN, LIB, Machine
from support.agent import Agent, agent_pid, kill, refusal, run

NAMES = {
    "latin-1": os.fsdecode(b"caf\xe9"),
    "line break": "a\nb",
    "punctuation": "a b:c,'d\"$e\\%s{}",
    "unicode and escape": "é猫\x1b[2J",
}
SIZE = "--memory 1G --mode isolated"
CAPPED = "free of 1 GiB"
LOAD = ("gpuslice-load", "--kernels", "1")


@pytest.fixture(params=NAMES)
def odd(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("o") / NAMES[request.param]
    directory.mkdir(0o700)
    return directory


@pytest.fixture(scope="module")
def box():
    with Machine() as made:
        yield made


@pytest.mark.parametrize("mode", ["isolated", "auto"])
def test_as_the_state_directory(box, odd, mode):
    result = run(box, f"--memory 1G --mode {mode}", *LOAD, env={"GPUSLICE_STATE_DIR": odd})
    if odd.name in (NAMES["latin-1"], NAMES["line break"]):
        assert "set GPUSLICE_STATE_DIR to another directory" in refusal(result)
    else:
        assert CAPPED in result.stdout, result


def test_as_the_installation(machine, odd):
    for part in (BIN, LIB):
        shutil.copytree(part, odd / part.name)
    result = machine().run(odd / "bin/gpuslice", "run", *SIZE.split(), "--", *LOAD)
    assert CAPPED in result.stdout, result


def test_as_the_command_and_its_directory(box, odd):
    (odd / odd.name).symlink_to(BIN / LOAD[0])
    assert CAPPED in run(box, SIZE, odd / odd.name, *LOAD[1:], cwd=odd).stdout
    assert box.run("gpuslice", "ls", "--all").returncode == 0


def test_as_a_batchs_file_and_logs(box, odd):
    (odd / odd.name).write_text(" ".join(LOAD) + "; false")
    for options, logs in (([], "*-logs"), (["--logs", odd / "given"], "given")):
        result = box.run("gpuslice", "batch", *SIZE.split(), *options, odd.name, cwd=odd)
        assert "1 failed" in result.stdout and "\x1b" not in result.stdout + result.stderr
        assert CAPPED in next(odd.glob(logs + "/1.log")).read_text()


def test_as_the_configuration(machine, odd):
    box = machine()
    agent = Agent(box, odd, "gpuslice: {stopGrace: 3s}")
    agent.wait_until_ready()
    if os.geteuid() == 0:  # The agent that stands in for the system's must find the same file.
        kill(agent_pid(box))
        assert run(box, SIZE).returncode == 0
        agent.wait_until_ready()


def test_as_an_mps_directory(machine, odd):
    script = """
        variables=$(gpuslice mps start --pipe-dir "$0") && eval "$variables" &&
        test "$CUDA_MPS_PIPE_DIRECTORY" = "$0" && gpuslice-load --kernels 1 &&
        gpuslice mps status --json && gpuslice mps stop
    """
    assert "Stopped the MPS daemon" in machine().run("sh", "-c", script, odd, check=True).stderr
