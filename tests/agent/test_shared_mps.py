"""Neither a job nor a cleaner can spoil the agent's MPS daemon for the jobs that use it."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import GiB, MiB, Out, wait_until
from support.agent import agent_pid, daemon_pid, gpu, hold, is_alive, kill, on_gpu, run, slices

CONTROL = "nvidia-cuda-mps-control"
OVERLAP = "--share 1/4 --mode overlap"
SM_COUNT = 16
LOAD = ("gpuslice-load", "--kernels", "1")
RECEIPT = "get_default_active_thread_percentage"
CHANGES = {
    "get_active_thread_percentage {server}": "set_active_thread_percentage {server} 5",
    "get_device_pinned_mem_limit {server} 0": "set_device_pinned_mem_limit {server} 0 500M",
    "get_default_client_priority": "set_default_client_priority 1",
}


class Shared:
    """The agent's daemon, with a neighbour at work on it."""

    def __init__(self, box):
        self.box = box
        self.neighbour = hold(box, f"{OVERLAP} --name neighbour").init()
        self.daemon = daemon_pid(box)
        self.server = on_gpu(box, "mps_server")[0]["pid"]
        self.pipe = Path(gpu(box)["mps"]["pipe_directory"])
        self.env = {"CUDA_MPS_PIPE_DIRECTORY": self.pipe}

    def ask(self, command):
        """From outside any slice. A front end is dropped if it comes during one of the agent's."""
        text = f"{command.format(server=self.server)}\n{RECEIPT}\n"
        reply = wait_until(lambda: self.box.run(CONTROL, input=text, env=self.env).stdout)
        return reply.removesuffix("100.0\n").strip()

    def await_log(self, text):
        log = self.box.state_dir / "agent.log"
        wait_until(lambda: text in log.read_text(), f"'{text}' in the agent's log")

    def assert_neighbour_is_well(self):
        assert is_alive(self.daemon) and self.neighbour.try_alloc(MiB) == 0
        assert slices(self.box)["neighbour"]["warnings"] == []

    def assert_next_job_gets_its_grant(self):
        job = hold(self.box, f"{OVERLAP} --wait=40s").init()
        assert job.ok("cuDeviceGetAttribute", Out("i"), SM_COUNT, 0) == 26
        assert job.try_alloc(3 * GiB) == 0

    def assert_is_replaced_once_idle(self):
        self.neighbour.exit()
        wait_until(lambda: not is_alive(self.daemon) and not is_alive(self.server), "MPS to end")
        self.assert_next_job_gets_its_grant()


@pytest.fixture
def shared(machine):
    return Shared(machine(mps_argv="run"))


@pytest.mark.parametrize("form", [f"echo {{}} | {CONTROL}", f"{CONTROL} {{}}"])
@pytest.mark.parametrize("command", ["quit", "shutdown_server {server} -f", *CHANGES.values()])
def test_a_jobs_commands_do_not_change_the_shared_daemon(shared, command, form):
    command = command.format(server=shared.server)

    def attempt():
        result = run(shared.box, OVERLAP, "sh", "-c", form.format(command))
        return result.returncode == 0 and "is not sent" in result.stderr

    wait_until(attempt, "the command to be withheld")
    (log,) = shared.pipe.parent.glob("log/control.log")
    assert f"Cmd:{command}" not in log.read_text()
    shared.assert_next_job_gets_its_grant()
    shared.assert_neighbour_is_well()


def test_a_job_may_still_ask_the_shared_daemon(shared):
    script = f"printf get_server_list | {CONTROL}"
    reply = wait_until(lambda: run(shared.box, OVERLAP, "sh", "-c", script).stdout)
    assert reply == f"{shared.server}\n"


@pytest.mark.parametrize("when", ["watched", "between agents", "with the log gone"])
def test_limits_that_reach_the_daemon_are_taken_off(shared, when):
    if when == "between agents":
        kill(agent_pid(shared.box))
    if when == "with the log gone":
        shutil.rmtree(shared.pipe.parent / "log")
    for change in CHANGES.values():
        shared.ask(change)
    gpu(shared.box)
    wait_until(lambda: list(map(shared.ask, CHANGES)) == ["100.0", "1024G", "0"], "the settings")
    shared.assert_next_job_gets_its_grant()
    shared.assert_neighbour_is_well()


@pytest.mark.parametrize("when", ["watched", "between agents"])
@pytest.mark.parametrize("command", ["quit", "shutdown_server {server}"])
def test_a_daemon_that_is_told_to_quit_keeps_its_clients_and_gets_no_more(shared, command, when):
    if when == "between agents":
        kill(agent_pid(shared.box))
    command = command.format(server=shared.server)

    def is_heard():
        front_end = shared.box.popen(CONTROL, env=shared.env, stdin=subprocess.PIPE)
        front_end.stdin.write(f"{command}\n")
        front_end.stdin.close()
        log = shared.pipe.parent / "log/control.log"
        wait_until(lambda: "Cmd:" + command in log.read_text() or front_end.poll() is not None)
        return "Cmd:" + command in log.read_text()

    wait_until(is_heard, "the daemon to hear it")
    gpu(shared.box)
    shared.await_log("somebody has told it to quit")
    run(shared.box, "--share 1/4", *LOAD, check=True)
    shared.assert_neighbour_is_well()
    shared.assert_is_replaced_once_idle()


@pytest.mark.parametrize("removed", ["pipe/control", "pipe/control*", "pipe/*", "pipe", "*"])
def test_a_daemon_that_loses_its_files_is_neither_killed_nor_leaked(shared, removed):
    for path in shared.pipe.parent.glob(removed):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shared.await_log("its socket has been removed")
    run(shared.box, "--share 1/4", *LOAD, check=True)
    shared.assert_neighbour_is_well()
    shared.assert_is_replaced_once_idle()


@pytest.mark.parametrize("victim", ["daemon", "server"])
def test_an_unreachable_daemon_is_still_watched(shared, victim):
    shutil.rmtree(shared.pipe.parent)
    shutil.rmtree(shared.box.state_dir / "daemon-records")
    shared.await_log("its socket has been removed")
    kill(getattr(shared, victim))
    shared.await_log("affected jobs: neighbour")
    shared.assert_is_replaced_once_idle()


@pytest.mark.parametrize("prefix", ["", "env -u LD_PRELOAD"])
def test_a_wrapper_that_clears_the_directory_for_its_own_daemon_harms_nobody(shared, prefix):
    script = f"rm -r {shared.pipe}/*; {prefix} {CONTROL} -d"
    run(shared.box, OVERLAP, "sh", "-c", script, check=True)
    shared.await_log("cannot be asked")
    run(shared.box, "--share 1/4", *LOAD, check=True)
    shared.assert_neighbour_is_well()
    shared.assert_is_replaced_once_idle()


def test_the_very_next_job_is_spared_a_setting_that_reached_the_daemon(shared):
    shared.ask("set_active_thread_percentage {server} 5")
    shared.assert_next_job_gets_its_grant()


def test_the_very_next_job_is_not_granted_on_a_removed_socket(machine):
    box = machine()
    run(box, OVERLAP, "sh", "-c", 'rm -r "${CUDA_MPS_PIPE_DIRECTORY:?}"', check=True)
    run(box, OVERLAP, *LOAD, check=True)


def test_a_job_with_nothing_on_the_gpu_gets_a_new_daemon_for_one_that_it_cannot_reach(machine):
    box = machine()
    job = hold(box, OVERLAP)
    first = daemon_pid(box)
    (Path(gpu(box)["mps"]["pipe_directory"]) / "control").unlink()
    wait_until(lambda: not is_alive(first) and gpu(box).get("mps", {}).get("state") == "running")
    assert job.init().try_alloc(MiB) == 0


def test_a_process_that_outlives_its_slice_cannot_tell_the_daemon_to_quit(shared):
    inherited = run(shared.box, OVERLAP, "env", "-0").stdout.split("\0")[:-1]
    wait_until(lambda: len(slices(shared.box)) == 1, "the slice to be freed")
    env = dict(entry.split("=", 1) for entry in inherited)
    assert "is not sent" in shared.box.run(CONTROL, input="quit\n", env=env).stderr
    shared.assert_next_job_gets_its_grant()
