"""A cleaner removes the agent's files under running jobs. test_shared_mps.py has MPS's files."""

import shutil
import signal
import subprocess

import pytest
from support import BIN, LIB, NOBODY, GiB, public_build, wait_until
from support.agent import Agent, agent_pid, hold, kill, ls, refusal, run, slices
from support.sealed import Sealed

LARGE = "--mode isolated --memory 12G"
CLEANERS = {
    "sockets": "-type s",
    "files": "-type f",
    "empty directories": "-mindepth 1 -type d -empty",
    "everything": "",
}


def clean(box, what):
    box.run("find", box.state_dir, *CLEANERS[what].split(), "-delete")  # It may lose a race.


@pytest.mark.parametrize("what", CLEANERS)
def test_a_job_keeps_its_room_and_its_cap_and_the_next_agent_adopts_it(machine, what):
    box = machine()
    job = hold(box, f"{LARGE} --name a").init()
    agent = agent_pid(box)
    (record,) = box.state_dir.glob("slice-records/*.json")
    clean(box, what)
    assert "no room" in refusal(run(box, LARGE))
    assert agent_pid(box) == agent
    run(box, "--memory 1G", "gpuslice-load", "--kernels=1", check=True)
    assert (job.try_alloc(13 * GiB), job.try_alloc(GiB)) == (2, 0)

    wait_until(record.exists, "its record")
    kill(agent)
    assert "no room" in refusal(run(box, LARGE))
    job.exit()
    assert run(box, LARGE).returncode == 0


def test_a_removed_ledger_does_not_give_a_job_its_cap_twice(machine):
    box = machine()
    job = hold(box, "--mode isolated --memory 4G --name a").init()
    job.alloc(3 * GiB)
    clean(box, "files")
    wait_until(lambda: "ledger" in " ".join(slices(box)["a"]["warnings"]), "the warning")
    load = "['gpuslice-load', '--memory=3G', '--kernels=0']"
    assert job.eval(f"import subprocess; subprocess.run({load}, capture_output=True).returncode")


def test_a_job_that_has_not_begun_on_cuda_gets_a_new_ledger(machine):
    box = machine()
    job = hold(box, "--mode isolated --memory 4G")
    clean(box, "everything")
    wait_until(lambda: list(box.state_dir.glob("slices/*/ledger")), "the ledger")
    assert job.init().meminfo()[1] == 4 * GiB


def test_the_history_is_put_back(machine):
    box = machine()
    run(box, "--mode isolated --memory 1G --name early", check=True)
    hold(box, f"{LARGE} --name a")
    clean(box, "files")
    wait_until((box.state_dir / "history.jsonl").exists, "the history")
    kill(agent_pid(box), signal.SIGTERM)
    assert set(slices(box, "--all")) == {"early", "a"}


def test_an_agent_that_cannot_put_its_files_back_is_not_ready(machine, tmp_path):
    box = machine()
    agent = Agent(box, tmp_path)
    records = box.state_dir / "slice-records"
    agent.process.send_signal(signal.SIGSTOP)
    shutil.rmtree(records)
    records.touch()
    agent.process.send_signal(signal.SIGCONT)
    result = agent.ready()
    assert result.returncode == 1 and "slice-records" in result.stderr
    assert "slice-records" in refusal(run(box, LARGE))
    assert ls(box)["slices"] == []
    records.unlink()
    agent.wait_until_ready()
    assert run(box, LARGE).returncode == 0


@pytest.mark.parametrize("removed", ["/run/gpuslice/agent.sock", "/run/gpuslice"])
def test_a_user_who_misses_the_system_agents_socket_starts_no_second_agent(tmp_path, removed):
    programs = public_build() / "bin"
    script = f"""
        mount -t tmpfs none /run && unset GPUSLICE_STATE_DIR || exit
        gpusliced >/dev/null 2>&1 &
        until test -S /run/gpuslice/agent.sock; do sleep 0.01; done
        gpuslice run {LARGE} sleep 99 >/dev/null 2>&1 &
        until gpuslice ls | grep -q sleep; do sleep 0.01; done
        rm -r {removed}
        setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups \
            {programs}/gpuslice run {LARGE} true
    """
    with Sealed(tmp_path, [programs / "gpuslice-sim", "--gpus=1x16GiB", "--"]) as host:
        assert "no room" in refusal(host.run("sh", "-c", script))


def test_another_spelling_of_a_removed_directory_finds_its_agent(machine):
    box = machine()
    hold(box, LARGE)
    clean(box, "everything")
    assert "no room" in refusal(run(box, LARGE, env={"GPUSLICE_STATE_DIR": f"/{box.state_dir}/."}))


def test_a_job_whose_ledger_was_gone_at_a_restart_is_no_escape_and_gets_a_new_one(
    machine, tmp_path
):
    box = machine()
    agent = Agent(box, tmp_path, "gpuslice: {stopEscapes: true}")
    script = "gpuslice-load --duration 3s --pause 100ms >&2; echo $?; read go; gpuslice-load"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    job = box.popen("gpuslice", "run", *LARGE.split(), "--name=a", "sh", "-c", script, **pipes)
    wait_until(box.held, "the job to start CUDA")
    agent.end()
    (ledger,) = box.state_dir.glob("slices/*/ledger")
    ledger.unlink()
    agent.start()
    assert job.stdout.readline() == "0\n"
    wait_until(ledger.exists, "a new ledger")
    job.communicate("\n", 30)
    assert job.returncode == 0


def test_the_link_to_a_library_with_a_space_in_its_path_is_put_back(machine, tmp_path):
    box = machine()
    for part in (BIN, LIB):
        shutil.copytree(part, tmp_path / "my tools" / part.name, symlinks=True)
    job = box.job(tmp_path / "my tools/bin/gpuslice", "run", *LARGE.split(), "--")
    assert job.pid
    (link,) = box.state_dir.glob("lib-*")
    link.unlink()
    wait_until((link / "libgpuslice-quota.so").exists, "the link")
