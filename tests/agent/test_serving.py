"""Detached jobs and their logs, stops, names, and the accounts, through the command line."""

import csv
import io
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from support import Machine, MiB, require_root, wait_until
from support.agent import Agent, agent_pid, hold, is_alive, kill, ls, refusal, run, slices, start

ALICE, BOB = 61001, 61002
SMALL = "--memory 1G --mode isolated"


@pytest.fixture(scope="module")
def box():
    with Machine() as made:
        yield made


def detach(box, name, script, **how):
    return run(box, f"{SMALL} --detach --name {name}", "bash", "-c", script, check=True, **how)


def follow(box, name):
    return box.popen("gpuslice", "logs", name, "--follow", stdout=subprocess.PIPE).stdout


def test_a_detached_job_has_our_directory_and_environment_and_its_log_has_its_end(box, tmp_path):
    script = 'cat; pwd; echo "$WORD" >&2; printf unended; exit 3'
    assert (
        detach(box, "a/../b", script, cwd=tmp_path, env={"WORD": "w"}, input="no").stdout
        == "a/../b\n"
    )
    assert (
        follow(box, "a/../b").read()
        == f"{tmp_path}\nw\nunended\ngpuslice: the job ended with status 3\n"
    )
    assert slices(box, "--all")["a/../b"]["exit_status"] == 3


def test_what_keeps_a_detached_job_from_starting_comes_to_the_terminal(box):
    detach(box, "taken", "echo first; sleep 600")
    assert "is in use" in refusal(run(box, f"{SMALL} --detach --name taken"))
    assert "larger than any GPU" in refusal(run(box, "--memory 99G --detach"))
    assert run(box, f"{SMALL} --detach", "no-such-program").returncode == 127
    assert follow(box, "taken").readline() == "first\n"

    waiting = box.popen("gpuslice", "run", "--detach", "--wait", "true", stderr=subprocess.PIPE)
    assert "waiting: no room" in waiting.stderr.readline()
    waiting.kill()
    wait_until(lambda: ls(box)["queued"] == 0, "the job to leave the queue with its starter")
    box.run("gpuslice", "stop", "taken", check=True)
    wait_until(lambda: not list((box.state_dir / "logs").glob("new-*")), "unused logs to go")


def test_a_log_has_pythons_prints_at_once_and_its_keeper_outlasts_sigterm(box):
    program = "import os, time; print(os.getppid()); time.sleep(600)"
    detach = ["gpuslice", "run", "--detach", "--name=py", "--memory=1G", "--"]
    box.run("env", "-u", "PYTHONUNBUFFERED", *detach, sys.executable, "-c", program, check=True)
    wait_until(lambda: box.run("gpuslice", "logs", "py").stdout)
    os.kill(int(box.run("gpuslice", "logs", "py").stdout), signal.SIGTERM)
    box.run("gpuslice", "stop", "py", check=True)
    assert "ended with status 143" in box.run("gpuslice", "logs", "--follow", "py").stdout


def test_a_restart_can_wait_for_the_workers_of_a_crashed_server(box):
    server = ["gpuslice", "run", "--name=crashed", "--keep=1s", "--memory=2G"]
    worker = "gpuslice-load --memory 1G --kernels 2 --pause 1s >/dev/null 2>&1 &"
    has_begun = "until gpuslice ls --json | grep -q 'memory_used.: *[1-9]'; do sleep 0.05; done"
    box.run(*server, "--", "sh", "-c", f"{worker} {has_begun}", check=True)
    box.run(*server, "--wait", "--", "true", check=True)


def test_a_log_keeps_the_end_of_its_output_within_its_size(box):
    detach(box, "loud", "seq 4000000")
    assert follow(box, "loud").read().endswith("\n4000000\n")
    kept = box.run("gpuslice", "logs", "loud", check=True).stdout
    assert 7 * MiB < len(kept) <= 16 * MiB
    numbers = kept.split()[1:]
    assert int(numbers[-1]) - int(numbers[0]) + 1 == len(numbers)


WITH_A_WORKER = """
(trap 'echo worker told; exit' TERM; echo ready; while :; do sleep 0.05; done) 2>/dev/null &
trap 'echo draining; read <{fifo}; echo drained; exit' TERM
echo ready; wait
"""


def test_main_only_leaves_the_workers_alone_until_the_server_has_drained(machine, tmp_path):
    box = machine()
    os.mkfifo(tmp_path / "requests")
    detach(box, "server", WITH_A_WORKER.format(fifo=tmp_path / "requests"))
    log = follow(box, "server")
    assert log.readline() == log.readline() == "ready\n"
    stop = box.popen("gpuslice", "stop", "server", "--main-only", "--grace=10m")
    assert log.readline() == "draining\n"
    assert slices(box)["server"]["state"] == "stopping"
    (tmp_path / "requests").write_text("done\n")
    assert (log.read(), stop.wait(60)) == ("drained\nworker told\n", 0)


def test_a_grace_outlasts_the_agent_and_a_second_stop_can_shorten_it(machine, tmp_path):
    box = machine()
    agent = Agent(box, tmp_path, "gpuslice: {stopGrace: 0}")
    detach(
        box, "deaf", "trap 'echo told' TERM; echo ready; while :; do sleep 0.05; done 2>/dev/null"
    )
    log = follow(box, "deaf")
    assert log.readline() == "ready\n"
    stop = box.popen("gpuslice", "stop", "deaf", "--grace=10m")
    assert log.readline() == "told\n"
    stop.kill()
    kill(agent.process.pid)
    agent.start()
    assert log.readline() == "told\n"
    box.run("gpuslice", "stop", "deaf", "--grace=0", check=True)
    assert log.read().endswith("status 137\n")


def test_a_wrong_name_does_not_spare_the_others(box):
    jobs = [hold(box, f"{SMALL} --name {name}") for name in "ac"]
    result = box.run("gpuslice", "stop", "a", "b", "c", "a")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and "'b'" in result.stderr
    assert not any(is_alive(job.pid) for job in jobs)


def test_users_stop_only_their_own_and_see_only_their_own_arguments(machine, tmp_path):
    require_root()
    box = machine()
    agent = Agent(box, tmp_path)
    hers, his = (hold(box, f"{SMALL} --name train", uid=uid) for uid in (ALICE, BOB))
    queued = start(box, "--wait", uid=BOB, stderr=subprocess.PIPE)
    assert "waiting" in queued.process.stderr.readline()
    run(box, SMALL, "true", "--api-key=secret", uid=ALICE, check=True)

    def seen_by(uid):
        return box.run("gpuslice", "ls", "--all", "--json", uid=uid, check=True).stdout

    assert "secret" in seen_by(ALICE) and "secret" in seen_by(None)
    assert "secret" not in seen_by(BOB) and seen_by(BOB).count("puppet.py") == 1
    assert "say whose" in box.run("gpuslice", "stop", "train").stderr
    box.run("gpuslice", "stop", "--all", uid=BOB, check=True)
    assert (is_alive(hers.pid), is_alive(his.pid), queued.process.wait(60)) == (True, False, 125)
    agent.reconfigure("gpuslice: {showArguments: true}")
    wait_until(lambda: "secret" in seen_by(BOB))


def test_drain_waits_for_the_jobs_on_its_gpu(machine):
    box = machine(gpus="2x16GiB")
    job, _ = (hold(box, f"--memory 1G --gpu {index} --name on{index}") for index in (0, 1))
    assert "still has on0" in box.run("gpuslice", "drain", "0", "--wait=1ms").stderr
    drain = box.popen("gpuslice", "drain", "0", "--wait", stdout=subprocess.PIPE)
    assert any("waiting for: on0" in line for line in drain.stdout)
    job.exit()
    assert drain.wait(60) == 0
    assert "mps" not in ls(box)["gpus"][0]


def usage(box, *options):
    return box.run("gpuslice", "usage", *options, check=True).stdout


def test_usage_has_more_jobs_than_ls_and_outlasts_the_rest_of_the_state(machine, tmp_path):
    box = machine()
    box.run("gpuslice", "batch", *SMALL.split(), "-", input="true\n" * 209 + "false", cwd=tmp_path)
    ((jobs, failed),) = [
        (row["jobs"], row["failed"]) for row in json.loads(usage(box, "--json"))["rows"]
    ]
    assert (jobs, failed) == (210, 1)
    kill(agent_pid(box))
    (box.state_dir / "history.jsonl").unlink()
    assert re.search(r"(?m)^0 +GPU-\w+ +210 +1 ", usage(box, "--by=gpu", "--since=2020-02-29"))


@pytest.mark.parametrize("options", ["--memory 4G", "--share 1/2"])
def test_the_time_that_kernels_ran_is_counted_whether_or_not_they_are_paced(machine, options):
    box = machine()
    load = ("gpuslice-load", "--duration=10m", "--kernel-time=20ms")
    box.popen(
        "gpuslice", "run", "--mode=isolated", *options.split(), *load, stdout=subprocess.DEVNULL
    )
    wait_until(
        lambda: [
            row
            for row in json.loads(usage(box, "--json"))["rows"]
            if row.get("busy_seconds", 0) > 0.3
        ]
    )


def test_a_name_never_becomes_a_formula(machine):
    box = machine()
    names = {
        "=1+1": "'=1+1",
        " @a": "' @a",
        "-2": "'-2",
        'a","=b': 'a","=b',
        "a;+b": "a;'+b",
        "\t=c": r"\x09=c",
    }
    for name in names:
        box.run("gpuslice", "run", *SMALL.split(), f"--name={name}", "true", check=True)
    rows = csv.DictReader(io.StringIO(usage(box, "--by=name", "--csv")))
    assert {row["name"] for row in rows} == set(names.values())


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("lss", 2, "unknown command 'lss'; did you mean ls?"),
        ("mps frobnicate", 2, "unknown command 'frobnicate'; see 'gpuslice mps --help'"),
        ("run --memroy 1G -- true", 125, "unknown option '--memroy'; did you mean --memory?"),
        ("batch --retry=1G", 125, "unknown option '--retry'"),
        ("stop -x a", 2, "unknown option '-x'"),
        ("stop", 2, "NAME is required"),
        ("stop a --all", 2, "--all takes no NAME"),
        ("run --keep 1m true", 125, "--keep needs --name"),
        ("usage --since 2026-02-30", 2, "is not a date"),
        ("usage --since 01/02/2026", 2, "is not a date"),
        ("usage --by team", 2, "use user, gpu or name"),
        ("drain 7", 1, "there is no GPU '7'"),
        ("logs nobody", 1, "no log of a job named 'nobody'"),
        ("setup jupyter --name ../x", 1, "cannot be the name of a kernel"),
        ("setup jupyter --python /bin/false", 1, "has no ipykernel"),
    ],
)
def test_a_mistake_is_named(box, words, status, message):
    result = box.run("gpuslice", *words.split(), env={"JUPYTER_DATA_DIR": box.directory})
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


LIVES = """
unset GPUSLICE_STATE_DIR
boot() { mount -t tmpfs -o mode=755 none /run; gpusliced & gpuslice ready --wait=60s >/dev/null; }
jobs_counted() { gpuslice usage --csv | cut -d, -f2 | tail -1; }
mount -t tmpfs -o size=1m none /var/lib
boot
gpuslice run --memory 1G true
gpuslice drain 1 --reason fan >/dev/null
kill $! && wait
boot
jobs_counted
gpuslice ls | grep -o 'drained: fan'
cat /dev/zero >/var/lib/filler 2>/dev/null || gpuslice run --memory 1G true
jobs_counted
rm /var/lib/filler
jobs_counted
kill $! && wait
"""


def test_accounts_and_drains_outlast_a_reboot_and_a_full_disk_stops_no_grant(machine):
    require_root()
    result = machine(gpus="2x16GiB").run(
        "unshare", "--mount", "--net", "bash", "-ec", LIVES, check=True
    )
    assert result.stdout == "1\ndrained: fan\n1\n2\n"
    assert re.search("gpuslice: .* not counted yet: .*disk is full", result.stderr)
