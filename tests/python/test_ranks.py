"""mps(): one daemon for the ranks of a job."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from python.daemons import alive, control, daemon_pid, server_of, start_by_hand, wait_until_gone
from python.environments import OTHER_PYTHON
from support import Out, wait_until

SMS, MULTIPROCESSOR_COUNT = 108, 16
LEAVE = "block.__exit__(None, None, None)"


def entering(**options) -> str:
    return f"block = gpuslice.mps(**{options!r}); block.__enter__()"


def refusal(**options) -> str:
    return f"failure(lambda: gpuslice.mps(**{options!r}).__enter__())"


def together(ranks, source: str) -> list:
    for rank in ranks:
        rank.send(source)
    return [rank.receive() for rank in ranks]


def sms(rank) -> int:
    return rank.init().ok("cuDeviceGetAttribute", Out("i"), MULTIPROCESSOR_COUNT, 0)


def watchers(m) -> list[int]:
    def watches(process: Path) -> bool:
        try:
            words = (process / "cmdline").read_bytes().split(b"\0")
        except OSError:
            return False
        return words[1:2] == [b"watch-rank"] and words[2].startswith(os.fsencode(m.state_dir))

    return [int(process.name) for process in Path("/proc").glob("[0-9]*") if watches(process)]


def wait_until_nothing_is_left(m, daemon: int) -> None:
    wait_until_gone(daemon)
    wait_until(lambda: not watchers(m), "the watchers to end")
    assert os.listdir(m.state_dir) == []


def test_eight_ranks_enter_together_and_one_is_killed(machine, interpreter):
    m = machine(gpus="2x16GiB", mps_socket_delay="100ms")
    ranks = [interpreter(m, env={"LOCAL_RANK": number}) for number in range(8)]
    victim, *others = ranks
    for rank in ranks:
        rank.send(entering(thread_percentage=50))
    wait_until(lambda: watchers(m))
    victim.process.kill()
    (pipe,) = {rank.receive() for rank in others}
    daemon = daemon_pid(pipe)

    assert control(m, pipe, "get_default_active_thread_percentage") == "50.0"
    assert together(others, "gpuslice.local_device()") == [1, 0, 1, 0, 1, 0, 1]
    assert {sms(rank) for rank in others} == {SMS // 2}
    assert {server_of(m, rank) for rank in others} == {int(control(m, pipe, "get_server_list"))}
    for rank in others:
        assert alive(daemon)
        rank.eval(LEAVE)
        assert rank.exit() == 0
    wait_until_nothing_is_left(m, daemon)


def test_ranks_that_enter_together_start_one_daemon_and_the_last_out_stops_it(
    machine, interpreter, tmp_path
):
    m = machine()
    *others, last = ranks = [interpreter(m) for _ in range(8)]
    (pipe,) = set(together(ranks, entering(log_dir=str(tmp_path))))
    daemon = daemon_pid(pipe)
    assert (tmp_path / "control.log").read_text().count("Starting control daemon") == 1
    others.pop().process.kill()
    together(others, LEAVE)
    wait_until(lambda: len(watchers(m)) == 1)
    assert alive(daemon)
    last.eval(LEAVE)
    assert not alive(daemon)
    wait_until_nothing_is_left(m, daemon)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, None])
def test_the_daemon_stops_however_the_last_rank_ends(machine, interpreter, number):
    m = machine()
    rank = interpreter(m, start_new_session=True)
    rank.eval("_ = signal.signal(signal.SIGINT, signal.default_int_handler)")
    daemon = daemon_pid(rank.eval(entering()))
    rank.init()
    if number is None:
        rank.exit()
    else:
        os.killpg(rank.pid, number)
    assert rank.process.wait(30) == -(number or 0)
    wait_until_nothing_is_left(m, daemon)


def test_a_rank_killed_while_it_starts_the_daemon_leaves_nothing(machine, interpreter):
    m = machine(mps_server_time="20s")
    rank = interpreter(m)
    rank.send(entering())
    log = wait_until(lambda: next(m.state_dir.glob("*/control.log"), None))
    wait_until(lambda: "Starting new server" in log.read_text())
    daemon = daemon_pid(log.parent)
    rank.process.kill()
    wait_until_nothing_is_left(m, daemon)


def test_the_next_job_clears_up_after_one_whose_watcher_was_killed_too(machine, interpreter):
    m = machine()
    first, second = interpreter(m), interpreter(m)
    old = daemon_pid(first.eval(entering(thread_percentage=30)))
    (watcher,) = watchers(m)
    os.kill(watcher, signal.SIGKILL)
    first.process.kill()
    first.process.wait()
    new = daemon_pid(second.eval(entering(thread_percentage=50)))
    assert not alive(old)
    second.eval(LEAVE)
    wait_until_nothing_is_left(m, new)


def test_the_programs_signal_handlers_are_kept_and_a_handled_signal_stops_nothing(
    machine, interpreter
):
    m = machine()
    rank = interpreter(m)
    rank.eval("seen = []; _ = signal.signal(signal.SIGTERM, lambda *_: seen.append(1))")
    handlers = "[l for l in open('/proc/self/status') if l.startswith(('SigB', 'SigI', 'SigC'))]"
    before = rank.eval(handlers)
    daemon = daemon_pid(rank.eval(entering()))
    assert rank.eval(handlers) == before
    for pid in rank.pid, *watchers(m):  # as Slurm would
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: rank.eval("seen") == [1])
    assert alive(daemon)
    rank.process.kill()
    wait_until_nothing_is_left(m, daemon)


def test_a_forked_child_neither_stops_the_daemon_nor_keeps_it(machine, interpreter):
    m = machine()
    rank = interpreter(m)
    daemon = daemon_pid(rank.eval(entering()))
    assert rank.eval(f"if os.fork() == 0: {LEAVE}; os._exit(0)\nos.wait()[1]") == 0
    assert alive(daemon)
    rank.eval("if os.fork() == 0: signal.pause()")
    rank.process.kill()
    wait_until_nothing_is_left(m, daemon)


def test_cuda_keeps_working_after_the_block(machine, interpreter):
    m = machine()
    rank = interpreter(m)
    daemon = daemon_pid(rank.eval(entering()))
    rank.init().eval(LEAVE)
    assert rank.try_alloc(1 << 20) == 0
    rank.exit()
    wait_until_nothing_is_left(m, daemon)


@pytest.mark.parametrize("fault", ["mps_start_fails", "mps_server_crashes"])
def test_every_rank_gets_the_same_error_even_if_the_fault_has_passed(machine, interpreter, fault):
    m = machine(**{fault: 1})
    *early, late = ranks = [interpreter(m) for _ in range(4)]
    environment = late.eval("dict(os.environ)")
    (error,) = set(together(early, refusal()))
    assert error[0] == "MpsError"
    m.set(**{fault: 0})
    assert late.eval(refusal()) == error
    assert late.eval("dict(os.environ)") == environment
    assert not list(m.state_dir.glob("*/*.pid"))
    assert len(set(together(ranks, entering()))) == 1, "a second try starts afresh"


def test_a_job_that_is_started_again_does_not_inherit_the_error(machine, interpreter):
    m = machine(mps_start_fails=1)
    assert interpreter(m).eval(refusal(name="job"))[0] == "MpsError"
    m.set(mps_start_fails=0)
    assert interpreter(m).eval(refusal(name="job")) is None


def test_a_failed_starts_logs_are_kept_for_a_day_and_a_running_jobs_for_good(machine, interpreter):
    m = machine()
    veteran, py = interpreter(m), interpreter(m)
    daemon = daemon_pid(running := veteran.eval(entering(name="veteran")))
    m.set(mps_start_fails=1)

    def fail(name: str) -> Path:
        return Path(re.search("see the logs in (.*?),", py.eval(refusal(name=name))[1])[1])

    old = fail("old")
    for path in m.state_dir.iterdir():
        os.utime(path, (0, 0))
    recent = fail("recent")
    fail("next")
    wait_until(lambda: len(watchers(m)) == 1)
    assert [path.exists() for path in (old, recent / "control.log")] == [False, True]
    assert len(list(m.state_dir.glob("ranks*"))) == 3
    assert alive(daemon) and daemon_pid(running) == daemon


def test_a_rank_with_other_settings_is_refused_and_disturbs_nobody(machine, interpreter):
    m = machine()
    first, second = interpreter(m), interpreter(m)
    first.eval(entering(thread_percentage=50))
    for percentage in 25, 75:
        kind, message = second.eval(refusal(thread_percentage=percentage))
        assert kind == "AlreadyExistsError"
        assert f"50%, where {percentage}% is wanted" in message
    assert sms(first) == SMS // 2


def test_a_percentage_that_was_computed_is_rounded_down(machine, interpreter):
    rank = interpreter(machine())
    rank.eval(entering(thread_percentage=100 / 8))
    assert rank.eval("os.environ['CUDA_MPS_ACTIVE_THREAD_PERCENTAGE']") == "12"


def test_a_daemon_that_was_there_is_used_but_never_changed_or_stopped(machine, interpreter):
    m = machine(gpus="2x16GiB")
    pipe = start_by_hand(m, CUDA_VISIBLE_DEVICES="1")
    rank = interpreter(m)
    assert "does not have" in rank.eval(refusal(pipe_dir=str(pipe), gpus=[0]))[1]
    rank.eval(entering(pipe_dir=str(pipe)) + ";" + LEAVE)
    client = interpreter(m, env={"CUDA_MPS_PIPE_DIRECTORY": pipe, "CUDA_VISIBLE_DEVICES": "1"})
    assert client.eval(entering(thread_percentage=50)) == str(pipe)
    assert (sms(client), client.uuids()) == (SMS // 2, m.uuids()[1:])
    client.exit()
    wait_until(lambda: not watchers(m))
    assert control(m, pipe, "get_default_active_thread_percentage") == "100.0"


def test_one_pipe_directory_has_one_roster_however_it_is_spelled(machine, interpreter):
    m = machine()
    first, second = interpreter(m, cwd=m.state_dir), interpreter(m)
    daemon = daemon_pid(first.eval(entering(pipe_dir="p", name="a")))
    second.eval(entering(pipe_dir=f"{m.state_dir}/./p/", name="b"))
    first.eval(LEAVE)
    assert alive(daemon)
    second.eval(LEAVE)
    assert not alive(daemon)


WRAPPER = ("sh", "-c", '"$@"; exit', "sh")
TRANSLATOR = ("sh", "-c", 'LOCAL_RANK=$MPI_LOCALRANKID "$@"; exit', "sh")
STEP = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}


@pytest.mark.parametrize(
    ("prefix", "envs", "names", "jobs"),
    [
        ((), ({}, {}), (None, None), 1),
        (WRAPPER, ({}, {}), (None, None), 2),
        (WRAPPER, ({"LOCAL_RANK": 0}, {"LOCAL_RANK": 1}), (None, None), 1),
        (TRANSLATOR, ({"MPI_LOCALRANKID": 0}, {"MPI_LOCALRANKID": 1}), (None, None), 1),
        (WRAPPER, (STEP, STEP), (None, None), 1),
        ((), (STEP, {**STEP, "SLURM_STEP_ID": 1}), (None, None), 2),
        (WRAPPER, (STEP, {}), ("a", "a"), 1),
        ((), (STEP, STEP), ("a", "b"), 2),
    ],
    ids=["launcher", "launchers", "wrappers", "translators", "step", "steps", "name", "names"],
)
def test_what_makes_ranks_one_job(machine, interpreter, prefix, envs, names, jobs):
    m = machine()
    ranks = [interpreter(m, *prefix, env=env) for env in envs]
    pipes = [rank.eval(entering(name=name)) for rank, name in zip(ranks, names)]
    assert len(set(pipes)) == jobs
    ranks[0].eval(LEAVE)
    assert server_of(m, ranks[1].init()) == int(control(m, pipes[1], "get_server_list"))


def test_a_launcher_that_inherited_a_rank_still_launches_one_job(machine, python):
    program = "import gpuslice\nwith gpuslice.mps() as pipe: print(pipe)"
    launcher = 'for rank in 0 1; do LOCAL_RANK=$rank "$@"; done'
    command = ("sh", "-c", launcher, "sh", python, "-c", program)
    first, second = machine().run(*command, env={"LOCAL_RANK": 0}, check=True).stdout.split()
    assert first == second


def test_two_jobs_of_an_interactive_shell_are_two_jobs(machine, interpreter):
    m = machine()
    ranks = [interpreter(m, preexec_fn=os.setpgrp) for _ in range(2)]
    assert len(set(together(ranks, entering()))) == 2


@pytest.mark.parametrize(
    ("visible", "gpus", "expected"),
    [
        ("2,3", None, [1, 0]),
        ("3,2", None, [0, 1]),
        (None, [3, 1], [3, 1]),
        (None, None, [3, 2, 1, 0]),
    ],
)
def test_a_rank_keeps_its_gpus_and_gets_its_variables_back(
    machine, interpreter, visible, gpus, expected
):
    m = machine(gpus="4x16GiB", cuda_order="reversed")
    env = {"CUDA_VISIBLE_DEVICES": visible, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": 10}
    ranks = [interpreter(m, env=env) for _ in range(2)]
    before = ranks[0].eval("dict(os.environ)")
    uuids = m.uuids()
    for rank in ranks:
        rank.eval(entering(thread_percentage=50, gpus=gpus))
        assert rank.uuids() == [uuids[index] for index in expected]
        assert sms(rank) == SMS // 2
    (server,) = (p for p in m.inspect()["processes"] if p["kind"] == "mps_server")
    assert {i for i, gpu in enumerate(server["gpus"]) if gpu["memory_held"]} == set(expected)
    ranks[0].eval(f"os.environ['MINE'] = '1'; {LEAVE}")
    assert ranks[0].eval("dict(os.environ)") == {**before, "MINE": "1"}


def test_ranks_that_are_each_bound_to_a_gpu_all_get_theirs(machine, interpreter):
    m = machine(gpus="2x16GiB")
    ranks = [interpreter(m, env={"CUDA_VISIBLE_DEVICES": gpu}) for gpu in (0, 1, 0)]
    pipes = together(ranks, entering())
    assert pipes[0] == pipes[2] != pipes[1]
    assert [rank.uuids() for rank in ranks] == [[m.uuids()[gpu]] for gpu in (0, 1, 0)]


def test_inside_a_slice_it_uses_the_slices_daemon(machine, interpreter):
    m = machine()
    rank = interpreter(m, "gpuslice", "run", "--share=1/2", "--")
    pipe = rank.eval("os.environ['CUDA_MPS_PIPE_DIRECTORY']")
    assert rank.eval(entering(thread_percentage=25)) == pipe
    assert rank.eval("gpuslice.mps_available(), gpuslice.local_device(3)") == (True, 0)
    assert sms(rank) == 26
    rank.eval(LEAVE)
    assert alive(daemon_pid(pipe))
    assert not watchers(m)

    isolated = interpreter(m, "gpuslice", "run", "--memory=1G", "--mode=isolated", "--")
    kind, message = isolated.eval(refusal())
    assert kind == "MpsError"
    assert "--mode overlap" in message


def test_a_whole_gpu_job_starts_a_daemon_of_its_own_on_its_own_gpu(machine, interpreter):
    m = machine(gpus="2x16GiB")
    rank = interpreter(m, "gpuslice", "run", "--gpu=1", "--")
    daemon = daemon_pid(rank.eval(entering(thread_percentage=25)))
    assert sms(rank) == 26
    assert (m.held(0), rank.uuids()) == (0, m.uuids()[1:])
    rank.exit()
    wait_until(lambda: not alive(daemon), "the daemon to stop")


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [({}, None), ({"mps_absent": 1}, "not on PATH"), ({"capability": 61}, "capability 6.1")],
)
def test_availability_is_checked_without_starting_cuda(machine, interpreter, knobs, reason):
    m = machine(**knobs)
    rank = interpreter(m)
    assert rank.eval("gpuslice.mps_available()") == (reason is None)
    if reason:
        assert reason in rank.eval("failure(gpuslice.check_mps)")[1]
        assert rank.eval(refusal()) == rank.eval("failure(gpuslice.check_mps)")
    assert "libcuda" not in Path(f"/proc/{rank.pid}/maps").read_text()
    assert os.listdir(m.state_dir) == []


def test_entering_after_cuda_has_started_is_an_error_but_loading_the_driver_is_not(
    machine, interpreter
):
    rank = interpreter(machine())
    rank.ok("cuDriverGetVersion", Out("i"))
    rank.eval(entering() + ";" + LEAVE)
    kind, message = rank.init().eval(refusal())
    assert kind == "InvalidRequestError"
    assert "CUDA has already started" in message


def test_blocks_that_overlap_as_in_two_threads_keep_and_restore_the_variables(machine, interpreter):
    py = interpreter(machine())
    py.eval("before = dict(os.environ); first, second = gpuslice.mps(50), gpuslice.mps(50)")
    py.eval("first.__enter__(); second.__enter__(); inside = dict(os.environ)")
    assert py.eval("first.__exit__(); dict(os.environ) == inside != before")
    assert py.eval("second.__exit__(); dict(os.environ) == before")


def test_a_count_of_gpus_is_not_taken_for_an_index(machine, interpreter):
    py = interpreter(machine(gpus="4x16GiB"))
    for call in "gpuslice.mps", "gpuslice.check_mps", "gpuslice.mps_available":
        kind, message = py.eval(f"failure({call}, gpus=2)")
        assert (kind, "give a list" in message) == ("InvalidRequestError", True)


def test_bad_options_are_named(machine, interpreter):
    m = machine()
    rank = interpreter(m)
    for options, words in [
        ({"thread_percentage": 0}, "from 1 to 100"),
        ({"thread_percentage": 2**32 + 50}, "from 1 to 100"),
        ({"thread_percentage": 0.5}, "from 1 to 100"),
        ({"gpus": [5]}, "no GPU '5'"),
        ({"gpus": []}, "list of GPUs is empty"),
        ({"name": ""}, "name is empty"),
        ({"name": "a\0b"}, "null character"),
        ({"pipe_dir": f"{m.state_dir}/{'x' * 88}"}, "too long"),
    ]:
        assert words in rank.eval(refusal(**options))[1]
    rank.eval("os.environ['LOCAL_RANK'] = 'first'")
    assert "LOCAL_RANK=first" in rank.eval("failure(gpuslice.local_device)")[1]
    assert os.listdir(m.state_dir) == []


@pytest.mark.parametrize(("version", "warned"), [(22907, [2, 3]), (23000, [])])
def test_ranks_that_share_a_gpu_are_warned_of_an_old_nccl(
    machine, interpreter, tmp_path, version, warned
):
    stub = tmp_path / "libnccl.so.2"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{stub.name}", "-o", stub]
    source = f"int ncclGetVersion(int* out) {{ *out = {version}; return 0; }}"
    subprocess.run(build, input=source, text=True, check=True)
    rank = interpreter(machine(gpus="2x16GiB"))
    rank.eval(f"import warnings; warnings.simplefilter('error'); nccl = ctypes.CDLL('{stub}')")
    assert rank.eval("[n for n in range(4) if failure(gpuslice.local_device, n)]") == warned


@pytest.mark.skipif(not OTHER_PYTHON, reason="needs PyTorch: make test-torchrun")
@pytest.mark.timeout(600)
def test_torchrun_launches_one_job(machine, script, tmp_path):
    m = machine(gpus="4x16GiB")
    python, path = script(f"""
        import ctypes, gpuslice, torch.distributed as dist

        with gpuslice.mps(thread_percentage=50, log_dir="{tmp_path}") as pipe:
            cuda, sms = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
            device = gpuslice.local_device()
            assert cuda.cuInit(0) == 0
            cuda.cuDeviceGetAttribute(ctypes.byref(sms), {MULTIPROCESSOR_COUNT}, device)
            dist.init_process_group("gloo")
            dist.all_gather_object(seen := [None] * 4, (pipe, device, sms.value))
            assert seen == [(pipe, device, {SMS // 2}) for device in (0, 1, 0, 1)], seen
            dist.destroy_process_group()
        """)
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=4", "--rdzv-backend=c10d")
    loopback = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    env = {"CUDA_VISIBLE_DEVICES": "2,3", "GLOO_SOCKET_IFNAME": "lo"}
    m.run(python, *torchrun, *loopback, path, env=env, check=True, timeout=500)
    wait_until(lambda: not watchers(m) and not os.listdir(m.state_dir))
    log = (tmp_path / "control.log").read_text()
    assert log.count("Starting control daemon") == log.count("Exit with status") == 1
