"""gpuslice-sim as a wrapper: it should be invisible to its command, and leave nothing behind."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest
from support import BIN, BUILD, NOBODY, ROOT, GiB, MiB, require_root

SIM = BIN / "gpuslice-sim"


def sim(*arguments, **options):
    return subprocess.run([SIM, *arguments], capture_output=True, text=True, **options)


def test_arguments_stdio_and_exit_status_pass_through():
    script = 'cat; echo "$@" >&2; exit 7'
    done = sim("--", "sh", "-c", script, "sh", "[a,b]", "--gpus", "--", input="text")
    assert (done.returncode, done.stdout, done.stderr) == (7, "text", "[a,b] --gpus --\n")


def test_a_command_that_cannot_run_exits_as_in_a_shell():
    assert sim("--", "/no/such/program").returncode == 127
    assert sim("--", "/dev/null").returncode == 126


def test_a_signal_reaches_the_command_and_its_death_is_passed_back():
    command = [SIM, "--", "sh", "-c", "echo $GPUSLICE_SIM_DIR; exec sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        directory = Path(launcher.stdout.readline().strip())
        assert directory.is_dir()
        launcher.terminate()
        assert launcher.wait(30) == -signal.SIGTERM
    assert not directory.exists()


def test_the_command_has_the_terminal_and_its_interrupt():
    controller, terminal = pty.openpty()
    script = "trap 'exit 9' INT; test -t 0 && echo ready; while :; do sleep 0.1; done"
    command = ["setsid", "--ctty", "--wait", SIM, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline() == b"ready\n"
        os.write(controller, b"\x03")
        assert launcher.wait(30) == 9
    os.close(controller)
    os.close(terminal)


def test_daemons_and_directories_end_with_the_machine_and_bystanders_do_not(machine):
    other = machine()
    other.run("nvidia-cuda-mps-control", "-d", check=True)
    script = """
        nvidia-cuda-mps-control -d && gpuslice-load --kernels 0 >/dev/null
        echo get_server_list | nvidia-cuda-mps-control
        cat $GPUSLICE_SIM_DIR/tmp/nvidia-mps/*.pid
        setsid sh -c 'sleep 100 >/dev/null 2>&1 & echo $!'
        echo $GPUSLICE_SIM_DIR $GPUSLICE_STATE_DIR
    """
    *pids, directory, state = sim("--", "sh", "-ec", script, check=True).stdout.split()
    assert len(pids) == 3
    assert not [path for path in (directory, state, *pids) if Path("/proc", path).exists()]
    assert other.run("nvidia-cuda-mps-control", input="get_server_list").returncode == 0


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--gpus=17x1G", "1 to 16"),
        ("--gpus=2x16", "2x16"),
        ("--gpus=0x1G", "0x1G"),
        ("--context-memory=300", "unit"),
        ("--pid-offset=-1", "pid_offset"),
        ("--set=exit_delay=5", "unit"),
        ("--set=colour=red", "colour"),
        ("--set=gpu_lost.2=1", "no GPU '2'"),
        ("--set=cuda_order=fastest", "pci|reversed"),
    ],
)
def test_a_bad_option_is_named_and_nothing_runs(option, named):
    done = sim(option, "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert named in done.stderr


def test_the_oracle_says_when_there_is_no_machine():
    done = sim("inspect", env={})
    assert done.returncode == 125
    assert "not inside a simulated machine" in done.stderr


def test_gpus_can_differ_and_a_knob_can_be_turned_for_one(machine):
    m = machine("reserved_memory.1=0", gpus="1x80GiB,2x1.5g")
    sizes = [(gpu["memory_total"], gpu["memory_reserved"]) for gpu in m.inspect()["gpus"]]
    assert sizes == [(80 * GiB, 256 * MiB), (1536 * MiB, 0), (1536 * MiB, 256 * MiB)]


def test_a_process_without_the_variable_finds_the_machine_beside_its_library(machine):
    m = machine(context_memory=2 * MiB)
    m.job("env", "-i", f"LD_LIBRARY_PATH={m.directory}").init()
    assert m.held() == 2 * MiB


def test_any_user_can_make_a_machine_or_use_roots(machine):
    require_root()
    for m in machine(), machine(uid=NOBODY):
        job = m.job(uid=NOBODY).init()
        assert job.eval("os.getuid()") == NOBODY
        assert m.held(pid=job.pid) == 300 * MiB


def test_an_installed_simulator_finds_its_own_driver(tmp_path):
    install = ["cmake", "--install", BUILD / "sim", "--prefix", tmp_path]
    subprocess.run(install, check=True, capture_output=True)
    script = f"nvidia-cuda-mps-control -d && {BIN}/gpuslice-load --kernels 1"
    subprocess.run([tmp_path / "bin/gpuslice-sim", "--", "sh", "-c", script], check=True)


def test_the_manuals_example_prints_what_it_shows():
    manual = (ROOT / "docs/reference/simulator.md").read_text()
    command, *shown = manual.split("```console\n$ ")[1].split("```")[0].splitlines()
    printed = sim(*command.split()[1:], check=True).stdout.splitlines()
    assert printed[:-1] == shown[:-1]
    assert printed[-1].split(" in ")[0] == shown[-1].split(" in ")[0]  # The rest is timing.
