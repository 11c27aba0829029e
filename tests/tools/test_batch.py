"""gpuslice batch. Commands that must stay running wait on a lock that the test holds."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import BUILD, ROOT, Machine, wait_until
from support.agent import Agent, agent_pid, hold, is_alive, ls

QUARTER = "--share 1/4 --mode isolated"
HELD = "flock --shared gate true"


@pytest.fixture(scope="module")
def shared():
    with Machine() as box:
        yield box


@pytest.fixture(autouse=True)
def in_own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gate():
    with open("gate", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def command(lines, options=QUARTER):
    Path("jobs.txt").write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
    return ["gpuslice", "batch", *options.split(), "jobs.txt"]


def batch(box, lines, options=QUARTER, **how):
    return box.run(*command(lines, options), **how)


def start(box, lines, options=QUARTER, **how):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return box.popen(*command(lines, options), **pipes, start_new_session=True, **how)


def rows(summary):
    """The summary's cells, by line number."""
    table = (re.split(r"  +", row) for row in summary.split("\n\n")[0].splitlines()[1:])
    return {int(cells[0]): cells[1:] for cells in table}


def statuses(summary):
    return {number: cells[0] for number, cells in rows(summary).items()}


def logs(directory="jobs-logs"):
    return {int(path.stem): path.read_bytes() for path in Path(directory).glob("*.log")}


def wait_for_counts(box, running, queued):
    def reached():
        status = ls(box)
        return (len(status["slices"]), status["queued"]) == (running, queued) and status

    return wait_until(reached, f"{running} slices and {queued} queued")


def test_summary_gives_each_line_its_status_time_and_peak(machine):
    lines = [
        "gpuslice-load --memory 1G --kernels 0",
        "gpuslice-load --memory 5G",
        "sleep 0.2; exit 7",
        "kill -TERM $$",
        "no-such-program",
    ]
    # One at a time: a context of no size has no figure, so a neighbour's growth is taken for it.
    result = batch(machine(context_memory=0), lines, "--memory 4G --jobs 1")
    assert result.returncode == 1
    table = rows(result.stdout)
    assert {n: (status, peak, refused) for n, (status, _, peak, refused, _) in table.items()} == {
        1: ("ok", "1 GiB", "0"),
        2: ("exit 1", "0 B", "1"),
        3: ("exit 7", "0 B", "0"),
        4: ("SIGTERM", "0 B", "0"),
        5: ("exit 127", "0 B", "0"),
    }
    assert [cells[-1] for cells in table.values()] == lines
    assert all(re.fullmatch(r"[\d.]+m?s", cells[1]) for cells in table.values())
    assert "1 of 5 succeeded, 4 failed" in result.stdout
    assert "1 failed after being refused memory" in result.stdout
    assert re.search(r"line 3: exit 7 after .*; see jobs-logs/3.log", result.stderr)
    assert b"CUDA_ERROR_OUT_OF_MEMORY" in logs()[2]


def test_as_many_run_as_fit_and_only_a_few_are_queued(machine, gate):
    box = machine(gpus="2x16GiB")
    process = start(box, [HELD] * 30)
    status = wait_for_counts(box, running=8, queued=4)
    names = [entry["name"] for entry in status["slices"] + status["queue"]]
    assert names == [f"jobs-{process.pid}.{line}" for line in range(1, 13)]
    gate.close()
    out, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    assert statuses(out) == dict.fromkeys(range(1, 31), "ok")


def test_peaks_are_known_for_more_lines_than_the_agent_remembers(machine):
    result = batch(machine(), ["true"] * 220, "--memory 1G --mode isolated")
    assert [cells[2] for cells in rows(result.stdout).values()] == ["0 B"] * 220


def test_a_command_has_our_directory_environment_and_signals_but_no_input(shared):
    line = 'pwd; echo "$WORD" >&2; cat; grep -E "^Sig(Blk|Ign)" /proc/self/status; ls /proc/self/fd'
    batch(shared, [line], env={"WORD": "a b"}, input="not for the job", check=True)
    expected = shared.run("bash", "-c", line, env={"WORD": "a b"}, stderr=subprocess.STDOUT)
    assert logs()[1].decode() == expected.stdout


def test_a_line_can_be_what_one_would_type_in_bash(shared, tmp_path):
    Path("activate").write_text("WORD=seed")
    Path(".bashrc").write_text("echo from bashrc")
    remote = {"HOME": str(tmp_path), "SSH_CLIENT": "::1 1 22", "SHLVL": None}
    batch(shared, ["source ./activate && echo ${WORD}{1..2}"], env=remote, check=True)
    assert logs() == {1: b"seed1 seed2\n"}


def test_a_second_run_keeps_the_first_ones_logs(shared):
    batch(shared, ["echo first"])
    assert "jobs-logs.2/LINE.log" in batch(shared, ["echo second"]).stdout
    batch(shared, ["echo third"], f"{QUARTER} --logs deep/er/")
    found = [logs(name)[1] for name in ("jobs-logs", "jobs-logs.2", "deep/er")]
    assert found == [b"first\n", b"second\n", b"third\n"]


def test_commands_can_come_from_a_pipe(shared):
    result = shared.run("gpuslice", "batch", "-", input="echo a\necho b\n", check=True)
    assert logs("batch-logs") == {1: b"a\n", 2: b"b\n"}
    assert "\x1b" not in result.stdout + result.stderr


PLAIN = "# a comment \\\necho a  # another\n\n  echo 'é #'\necho b \\\n  c\necho d\n"
SAVED = {
    "plain": PLAIN,
    "unended": PLAIN.rstrip(),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "crlf-twice": PLAIN.replace("\n", "\r\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "trailing-spaces": PLAIN.replace("\n", " \t\n"),
    "no-break-spaces": PLAIN.replace("\n", "\u00a0\n"),
    "bom-and-ctrl-z": "\ufeff" + PLAIN + "\x1a",
}


@pytest.mark.parametrize("form", SAVED)
def test_files_are_read_as_editors_save_them(shared, form):
    batch(shared, SAVED[form].encode(), check=True)
    assert logs() == {2: b"a\n", 4: "é #\n".encode(), 5: b"b c\n", 7: b"d\n"}


def test_odd_bytes_reach_the_command_but_not_the_terminal(shared):
    result = batch(shared, b"echo 'caf\xe9 \x1b[2J'")
    assert logs()[1] == b"caf\xe9 \x1b[2J\n"
    assert rows(result.stdout)[1][-1] == r"echo 'caf\xe9 \x1b[2J'"


BAD_FILES = {
    "or not text; save it as UTF-8": "touch ran\n".encode("utf-16"),
    "it is UTF-16, UTF-32 or not text": "touch ran\n".encode("utf-32"),
    "jobs.txt has zero bytes": "touch ran\n".encode("utf-16-be"),
    "jobs.txt has no commands": b"# nothing\n\n",
    "line 2: the command ends in a backslash": b"touch ran\necho a \\\n",
    "line 2: the command is 128 KiB or longer": b"touch ran\necho " + b"x" * (128 << 10),
    "line 2: 'cd runs' would not affect the other lines": b"touch ran\ncd runs\n",
    "line 1: 'SEED=1' would not affect the other lines": b"SEED=1\ntouch ran\n",
    """line 1: 'ARGS="-a 1; b" N=2' would not""": b'ARGS="-a 1; b" N=2\ntouch ran\n',
    "line 1: 'OUT=$(date +%s)' would not": b"OUT=$(date +%s)\ntouch ran\n",
    "line 1: '. bin/activate; # R&D' would not": b". bin/activate; # R&D\ntouch ran\n",
    "line 1: 'module load cuda' would not": b"module load cuda\ntouch ran\n",
    "line 1: the command ends in &": b"touch ran &\nwait\n",
    "line 2: the command ends in &": b"true\ntouch 'ran' > log 2>&1 &  # it's long\n",
    "line 3: 'done' is only part of a command": b"for s in 1 2; do\n touch ran$s\ndone\n",
    "line 1: 'cd runs &&' is only part of a command": b"cd runs &&\ntouch ran\n",
}


def assert_nothing_ran(result, cause):
    assert (result.returncode, result.stdout) == (125, "")
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1
    assert os.listdir() == ["jobs.txt"]


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_before_anything_runs(shared, cause):
    assert_nothing_ran(batch(shared, BAD_FILES[cause]), cause)


def test_what_only_looks_like_a_mistake_is_run(shared):
    lines = {
        r"echo a \&": "a &",
        "echo 'a & # b' # c &": "a & # b",
        '''echo "$(echo "it's & # b")"''': "it's & # b",
        "echo a & wait": "a",
        "A='1 2' B=$((1 + (2))) printenv A": "1 2",
        "A=1 \\\n  printenv A": "1",
        "for s in a; do echo $s; done": "a",
        "cd / && pwd": "/",
    }
    batch(shared, list(lines), check=True)
    assert [log.decode().strip() for _, log in sorted(logs().items())] == list(lines.values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--memory 99G jobs.txt", "larger than any GPU"),
        ("--compute 10 jobs.txt", "--compute needs --memory"),
        ("--logs jobs.txt jobs.txt", "cannot write logs in jobs.txt: Not a directory"),
        ("missing.txt", "missing.txt: No such file"),
        (".", "Is a directory"),
    ],
)
def test_a_batch_that_cannot_start_says_why_once(shared, arguments, cause):
    Path("jobs.txt").write_text("touch ran\n" * 3)
    assert_nothing_ran(shared.run("gpuslice", "batch", *arguments.split()), cause)


def test_a_summary_that_cannot_be_written_is_not_taken_for_a_batch_that_never_ran(shared):
    with open("/dev/full", "w") as full:
        result = batch(shared, ["true"], stdout=full)
    assert result.returncode == 1 and "No space left" in result.stderr


def test_it_gives_up_when_line_after_line_cannot_start(machine):
    result = batch(machine(), ["rm -r jobs-logs"] + ["true"] * 50, "--share 1")
    assert result.returncode == 1
    assert "jobs-logs/2.log: No such file" in result.stderr
    assert "1 of 51 succeeded, 50 not run" in result.stdout
    assert len(rows(result.stdout)) < 10


def test_lines_that_end_together_each_get_their_own_peak(machine, gate):
    box = machine(context_memory="512M")
    process = start(box, [f"gpuslice-load --memory {n}G --kernels 0; {HELD}" for n in (1, 2, 3)])
    wait_until(lambda: sum(b"allocated" in log for log in logs().values()) == 3)
    process.send_signal(signal.SIGSTOP)
    gate.close()
    wait_for_counts(box, running=0, queued=0)
    process.send_signal(signal.SIGCONT)
    summary = rows(process.communicate(timeout=60)[0])
    assert [cells[2] for cells in summary.values()] == ["1.5 GiB", "2.5 GiB", "3.5 GiB"]


def test_it_says_what_it_waits_for(machine):
    box = machine()
    neighbour = hold(box)
    process = start(box, ["true"])
    assert process.stderr.readline().startswith("gpuslice: waiting: no room")
    neighbour.exit()
    assert process.wait(60) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_nothing_behind_and_prints_the_summary(machine, gate, number):
    box = machine()
    process = start(box, ["true"] + [f"setsid {HELD} & echo $!; {HELD}"] * 20)
    wait_until(lambda: len(b"".join(logs().values()).split()) == 4)
    wait_for_counts(box, running=4, queued=4)
    os.killpg(process.pid, number)
    out, _ = process.communicate(timeout=60)

    assert process.returncode == -number
    assert statuses(out) == {1: "ok", 2: "stopped", 3: "stopped", 4: "stopped", 5: "stopped"}
    assert "1 of 21 succeeded, 4 stopped, 16 not run" in out
    assert "Nothing from line 6 on was run" in out
    status = ls(box)
    assert (status["slices"], status["queued"]) == ([], 0)
    assert not any(is_alive(int(pid)) for pid in b"".join(logs().values()).split())


def test_ctrl_c_spares_a_neighbour_under_mps_however_many_jobs_need_its_help(machine):
    box = machine(mps_kill_wedges=1)
    overlap = "--share 1/16 --mode overlap"
    neighbour = hold(box, overlap).init()
    load = "gpuslice-load --duration 10m --kernel-time 50ms --progress"
    process = start(box, [load] * 8, overlap)
    wait_until(lambda: sum(log.count(b"\n") > 2 for log in logs().values()) == 8)
    box.set(mps_command_time="120ms")  # Together, they take longer than one stop waits for MPS.
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == -signal.SIGINT
    assert "without MPS's help" not in (box.state_dir / "agent.log").read_text()
    assert neighbour.launch(neighbour.kernel(), 1000) == 0
    neighbour.ok("cuCtxSynchronize")


def test_a_second_ctrl_c_kills_what_ignores_the_first(machine, tmp_path, gate):
    box = machine()
    Agent(box, tmp_path, "gpuslice: {stopGrace: 30m}")
    process = start(box, [f"trap '' TERM; touch deaf; {HELD}"])
    wait_until(Path("deaf").exists)
    process.send_signal(signal.SIGINT)
    assert "Ctrl-C again kills" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    status, _, peak, *_ = rows(process.communicate(timeout=60)[0])[1]
    assert (status, peak) == ("stopped", "-")  # It did not wait to ask the agent.
    wait_for_counts(box, running=0, queued=0)


def test_an_interrupt_ends_the_jobs_even_with_no_agent(machine, tmp_path, gate):
    box = machine()
    agent = Agent(box, tmp_path)
    process = start(box, [f"echo began; {HELD}"])
    wait_until(lambda: logs().get(1))
    box.set(nvml_init_failures=1_000_000)
    agent.end(signal.SIGKILL)
    process.terminate()
    assert statuses(process.communicate(timeout=60)[0]) == {1: "stopped"}


def test_a_hang_up_is_ignored_under_nohup(machine, gate):
    box = machine()
    process = box.popen("nohup", *command([HELD]), stdout=subprocess.PIPE)
    wait_for_counts(box, running=1, queued=0)
    process.send_signal(signal.SIGHUP)
    gate.close()
    assert process.wait(60) == 0


def test_a_killed_batch_leaves_the_queue_and_its_running_jobs_finish(machine, gate):
    box = machine()
    process = start(box, [f"echo began; {HELD}; echo ended"] * 20)
    wait_for_counts(box, running=4, queued=4)
    wait_until(lambda: list(logs().values()) == [b"began\n"] * 4)
    process.kill()
    wait_for_counts(box, running=4, queued=0)
    gate.close()
    wait_for_counts(box, running=0, queued=0)
    assert logs() == dict.fromkeys(range(1, 5), b"began\nended\n")


def test_it_outlives_its_agent(machine, tmp_path, gate):
    box = machine()
    agent = Agent(box, tmp_path)
    process = start(box, [HELD] * 10)
    wait_for_counts(box, running=4, queued=4)
    agent.end(signal.SIGKILL)
    gate.close()
    assert statuses(process.communicate(timeout=60)[0]) == dict.fromkeys(range(1, 11), "ok")


def numbered(count):
    """The first holds the whole GPU until the gate opens. Each then notes that it has run."""
    return [f"{HELD}; echo {number} >>order" for number in range(1, count + 1)]


def assert_all_ran(process, count):
    out, err = process.communicate(timeout=60)
    assert statuses(out) == dict.fromkeys(range(1, count + 1), "ok"), err
    assert process.returncode == 0
    order = [int(number) for number in Path("order").read_text().split()]
    assert sorted(order) == list(range(1, count + 1))
    return order


def wait_for_words(process, words):
    assert any(words in line for line in process.stderr)


WHOLE = "--mode isolated"
SHORTAGE = {"LD_PRELOAD": BUILD / "tests/libshortage.so"}


@pytest.mark.parametrize(
    "call", ["disk", "execve", "fork", "malloc", "open", "sendmsg", "socket", "socketpair"]
)
def test_a_shortage_is_waited_out_and_every_line_runs_once(machine, gate, call):
    box = machine()
    process = start(box, numbered(8), WHOLE, env=SHORTAGE)
    wait_for_counts(box, running=1, queued=4)
    wait_until(logs)
    failures = Path(f"short-of-{call}")
    failures.touch()
    gate.close()
    wait_until(lambda: failures.stat().st_size > 4, "the call to fail again and again")
    if call not in ("malloc", "sendmsg"):
        wait_for_words(process, "waiting: cannot")
    failures.unlink()
    assert_all_ran(process, 8)


@pytest.mark.parametrize("call", ["fork", "socket", "socketpair"])
def test_a_shortage_from_the_start_is_a_prompt_refusal(shared, call):
    Path(f"short-of-{call}").touch()
    result = batch(shared, ["touch ran"] * 3, env=SHORTAGE)
    Path(f"short-of-{call}").unlink()
    assert_nothing_ran(result, "cannot")


def test_an_interrupt_in_a_shortage_still_stops_the_jobs(machine, gate):
    box = machine()
    process = start(box, ["true", *[HELD] * 9], env=SHORTAGE)
    wait_for_counts(box, running=4, queued=4)
    Path("short-of-fork").touch()
    box.run("gpuslice", "stop", f"jobs-{process.pid}.6", check=True)
    wait_for_words(process, "waiting: cannot start a process")
    process.terminate()
    out, _ = process.communicate(timeout=60)
    assert "1 of 10 succeeded, 4 stopped, 5 not run" in out
    wait_for_counts(box, running=0, queued=0)


def test_no_line_is_dropped_while_the_agent_cannot_come_back(machine, gate):
    box = machine()
    process = start(box, numbered(8), WHOLE)
    wait_for_counts(box, running=1, queued=4)
    agent = agent_pid(box)
    obstacle = box.state_dir / "start.lock"
    obstacle.unlink()
    obstacle.mkdir()
    os.kill(agent, signal.SIGKILL)
    wait_for_words(process, "waiting: cannot open")
    gate.close()
    wait_for_words(process, "line 1: ok")
    obstacle.rmdir()
    assert_all_ran(process, 8)


def test_lines_that_were_never_queued_wait_for_the_agent_too(machine):
    box = machine()
    ls(box)
    obstacle = box.state_dir / "start.lock"
    obstacle.unlink()
    obstacle.mkdir()
    lines = [f"echo {number} >>order" for number in range(1, 101)]
    lines[0] += f"; kill -KILL {agent_pid(box)}"
    process = start(box, lines, "--memory 1G --mode isolated")
    wait_for_words(process, "waiting: cannot open")
    obstacle.rmdir()
    assert_all_ran(process, 100)


def test_it_and_run_say_when_the_agent_is_silent(machine):
    box = machine()
    ls(box)
    agent = agent_pid(box)
    os.kill(agent, signal.SIGSTOP)
    process = start(box, ["echo 1 >order"])
    single = box.popen("gpuslice", "run", "--wait", "--", "true", stderr=subprocess.PIPE)
    for waiter in (process, single):
        wait_for_words(waiter, "has not answered yet")
    os.kill(agent, signal.SIGCONT)
    assert_all_ran(process, 1)
    assert single.wait(60) == 0


def test_a_terminal_gets_a_bar_that_the_summary_replaces(machine, terminal, gate):
    window = terminal(machine())
    window.type(" ".join(command(["true", "false", HELD, HELD])))
    window.wait_for("█" * 20 + "░" * 20 + " 2/4 done (1 failed), 2 running")
    gate.close()
    screen = window.wait_for("3 of 4 succeeded")
    assert "line 2: exit 1" in screen
    assert "█" not in screen


def report(result):
    return {line["line"]: line for line in json.loads(result.stdout)["lines"]}


def load(size):
    return f"gpuslice-load --memory {size} --kernels 0"


@pytest.mark.parametrize(
    ("options", "gpus"),
    [("--memory 2G", 4), ("--memory 2G --placement pack", 1), (QUARTER, 1)],
)
def test_lines_with_no_compute_limit_spread_over_the_gpus(machine, gate, options, gpus):
    box = machine(gpus="4x16GiB")
    start(box, [HELD] * 4, options)
    status = wait_for_counts(box, running=4, queued=0)
    assert len({entry["gpus"][0]["index"] for entry in status["slices"]}) == gpus


def test_jobs_bounds_how_many_run(machine, gate):
    box = machine()
    process = start(box, [f"touch ran{n}; {HELD}" for n in range(3)], f"{QUARTER} --jobs 2")
    wait_until(lambda: Path("ran0").exists() and Path("ran1").exists())
    assert len(ls(box)["slices"]) == 2
    gate.close()
    assert process.wait(60) == 0
    first, second, last = sorted(ls(box, "--all")["slices"], key=lambda entry: entry["started"])
    assert last["started"] >= min(first["ended"], second["ended"])


def test_what_is_printed_as_needed_is_enough(shared):
    lines = [load("1337M"), load("2049001K")]
    peak = re.search(r"highest peak was (.*) of", batch(shared, lines, "--memory 4G").stdout)[1]
    assert batch(shared, lines, f"--memory={peak.replace(' ', '')}").returncode == 0
    summary = batch(shared, lines, "--memory 1G").stdout
    assert "Line 1 asked for 1.31 GiB at once" in summary
    assert batch(shared, lines, re.search(r"ask for (--memory \S+)", summary)[1]).returncode == 0


def test_retry_oom_runs_again_only_what_more_memory_can_help(shared):
    lines = [
        load("1G"),
        load("3G"),
        load("9G"),
        "exit 3",
        f"{load('3G')}; true",
        f"{load('2G')} && {load('5G')}",
    ]
    result = batch(shared, lines, "--memory 2G --retry-oom=8G --json")
    found = report(result)
    assert [(line["status"], line["attempts"]) for line in found.values()] == [
        *[("succeeded", 1), ("succeeded", 2), ("failed", 1)],
        *[("failed", 1), ("succeeded", 1), ("succeeded", 3)],
    ]
    assert (result.returncode, found[4]["exit_status"], found[3]["memory_refused"]) == (
        1,
        3,
        9 << 30,
    )
    assert found[6]["memory_limit"] == 8 << 30
    assert re.search(rb"OUT_OF_MEMORY.*running it again with.*allocated", logs()[2], re.S)


def test_a_retry_settles_for_what_its_user_may_have(machine, tmp_path):
    box = machine()
    Agent(box, tmp_path, "gpuslice: {limits: {everyUser: {memory: 5G}}}")
    found = report(batch(box, [load("4G"), load("6G")], "--memory 4G --retry-oom --json"))
    assert [(line["status"], line["attempts"]) for line in found.values()] == [
        ("succeeded", 2),
        ("failed", 1),
    ]


def ran():
    return sorted(Path("ran").read_text().split())


@pytest.mark.parametrize("place", ["", "--logs out"])
def test_resume_runs_only_what_has_not_succeeded_though_lines_have_moved(shared, place):
    a, b, c = (f"echo {name} | tee -a ran" for name in "abc")
    b += "; test -e mended"
    assert batch(shared, [a, b], f"{QUARTER} {place}").returncode == 1
    assert batch(shared, [a, b], f"--memory 99G {place}").returncode == 125
    Path("mended").touch()
    resume = f"{QUARTER} {place} --resume"
    result = batch(shared, [c, a, b, a], resume, check=True)
    assert statuses(result.stdout) == {1: "ok", 3: "ok", 4: "ok"}
    assert "Nothing was left to run" in batch(shared, [a, a, b, c], resume, check=True).stdout
    assert ran() == ["a", "a", "b", "b", "c"]
    assert sorted(path.read_text().strip() for path in Path().glob("*/*.log*")) == ran()


def test_a_line_that_is_cut_short_has_not_succeeded_though_it_exits_with_0(machine, tmp_path):
    box = machine()
    Agent(box, tmp_path, "gpuslice: {limits: {everyUser: {runTime: 1s}}}")
    lines = [
        "trap 'exit 0' TERM; echo a >>ran; test -e quick || { touch quick; sleep 600 & wait; }"
    ]
    assert report(batch(box, lines, f"{QUARTER} --json"))[1]["status"] == "stopped"
    batch(box, lines, f"{QUARTER} --resume", check=True)
    assert ran() == ["a", "a"]


def test_resume_passes_over_a_later_sweep_of_the_same_name(shared):
    first = ["echo a >>ran", "echo b >>ran; test -e mended"]
    batch(shared, first, QUARTER)
    batch(shared, ["touch mended"], QUARTER, check=True)
    result = batch(shared, first, f"{QUARTER} --resume", check=True)
    assert "resuming from jobs-logs, where 1 succeeded" in result.stderr
    assert ran() == ["a", "b", "b"]


def test_a_retry_does_not_wait_for_a_drained_gpu(machine):
    box = machine(gpus="1x12GiB,1x80GiB")
    box.run("gpuslice", "drain", "1", check=True)
    batch(box, [load("9G")], "--memory 8G --retry-oom", check=True)


def test_resume_runs_again_a_line_that_was_interrupted_though_it_exited_with_0(machine, gate):
    box = machine()
    lines = [f"trap 'exit 0' TERM; echo a >>ran; {HELD}"]
    process = start(box, lines)
    wait_until(lambda: Path("ran").exists() and ran())
    wait_until(lambda: b"started" in Path("jobs-logs/.record").read_bytes())
    assert "is still running" in batch(box, lines, f"{QUARTER} --resume").stderr
    process.send_signal(signal.SIGINT)
    process.wait(60)
    gate.close()
    batch(box, lines, f"{QUARTER} --resume", check=True)
    assert ran() == ["a", "a"]


def test_resume_waits_for_the_lines_that_a_killed_batch_left_running(machine, gate):
    box = machine()
    lines = [
        f"echo a >>ran; {HELD}",
        f"echo b >>ran; {HELD}; test -e b-ran || ! touch b-ran",
        "echo c >>ran",
    ]
    process = start(box, lines, "--share 1/2")
    record = Path("jobs-logs/.record")
    wait_until(lambda: record.exists() and record.read_text().count("started") == 2)
    process.kill()
    wait_for_counts(box, running=2, queued=0)
    wait_until(lambda: is_unlocked(record))
    again = start(box, lines, "--share 1/2 --resume")
    wait_for_words(again, "an earlier batch has left 2 running")
    gate.close()
    assert again.wait(60) == 0
    a_is_known = any(
        entry.get("exit_status") == 0
        for entry in ls(box, "--all")["slices"]
        if entry["name"] == f"jobs-{process.pid}.1"
    )
    assert ran() == ["a"] * (1 if a_is_known else 2) + ["b", "b", "c"]


def is_unlocked(path):
    return subprocess.run(["flock", "--nonblock", path, "true"]).returncode == 0


def test_the_first_record_is_still_read(shared):
    Path("jobs-logs").mkdir()
    shutil.copy(ROOT / "tests/unit/formats/batch-record-1", "jobs-logs/.record")
    found = report(batch(shared, ["true", "false"], f"{QUARTER} --resume --json"))
    assert [line["status"] for line in found.values()] == ["succeeded_earlier", "failed"]


def test_lines_start_while_their_pipe_stays_open_until_one_is_bad(shared):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = shared.popen("gpuslice", "batch", *QUARTER.split(), "-", **pipes)
    for text, news in (("true\necho a \\\r", "[1/1+] line 1: ok"), ("\n b\n", "[2/2+] line 2: ok")):
        process.stdin.write(text)
        process.stdin.flush()
        wait_for_words(process, news)
    process.stdin.write("cd /\ntouch ran\n")
    process.stdin.flush()
    wait_for_words(process, "line 4: 'cd /' would not affect")
    assert process.wait(60) == 1
    assert logs("batch-logs") == {1: b"", 2: b"a b\n"}


def test_a_line_that_pins_a_gpu_that_its_slice_lacks_is_told(machine):
    lines = [f"CUDA_VISIBLE_DEVICES={gpu} {load('1G')}" for gpu in ("0", "", "2", "$((1 + 2))")]
    result = batch(machine(gpus="4x16GiB"), lines)
    assert "line 3 sets CUDA_VISIBLE_DEVICES to a GPU that its slice will lack" in result.stderr
    assert {number for number, log in logs().items() if b"names a GPU that slice" in log} == {3, 4}
