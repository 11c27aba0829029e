"""A cleaner removes the agent's files under running jobs. test_shared_mps.py has MPS's files."""

import shutil
import signal

import pytest
from support import GiB, wait_until
from support.agent import Agent, agent_pid, hold, kill, ls, refusal, run, slices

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
    clean(box, what)
    assert "no room" in refusal(run(box, LARGE))
    assert agent_pid(box) == agent
    run(box, "--memory 1G", "gpuslice-load", "--kernels=1", check=True)
    assert (job.try_alloc(13 * GiB), job.try_alloc(GiB)) == (2, 0)

    wait_until(lambda: len(list(box.state_dir.glob("slice-records/*.json"))) == 1, "the record")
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
