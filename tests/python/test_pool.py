"""Pool."""

import ast
import json
import signal
import subprocess
from pathlib import Path

import cloudpickle
import pytest
from python.daemons import wait_until_gone
from support import wait_until
from support.agent import Agent

TRIALS = """
import ctypes, os, sys, time
from pathlib import Path

def allocate(gib):
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    if cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(gib << 30)):
        raise MemoryError(gib)
    return gib

def hold(directory, *_):
    Path(directory, str(os.getpid())).touch()
    while Path(directory, "hold").exists():
        time.sleep(0.01)
    return os.environ["GPUSLICE_SLICE"]

def crash(leaving_a_child=False):
    if leaving_a_child and os.fork() == 0:
        time.sleep(99)
    os.kill(os.getpid(), 9)

class Unrebuildable(Exception):
    def __init__(self, a, b):
        super().__init__(a + b)

def raise_unrebuildable():
    raise Unrebuildable("a", "b")

def unpicklable():
    return sys.stdin
"""


@pytest.fixture
def m(machine):
    return machine(exit_delay=0)


@pytest.fixture
def py(m, interpreter, tmp_path):
    (tmp_path / "trials.py").write_text(TRIALS)
    job = interpreter(m)
    job.eval(f"sys.path.append({str(tmp_path)!r}); import trials")
    return job


@pytest.fixture
def gate(py, tmp_path):
    """`trials.hold(gate)` leaves its PID there, and returns once the file `hold` has gone."""
    directory = tmp_path / "gate"
    directory.mkdir()
    (directory / "hold").touch()
    py.eval(f"gate = {str(directory)!r}")
    return directory


def holding(gate: Path) -> list[int]:
    return [int(path.name) for path in gate.glob("[0-9]*")]


def counts(m) -> tuple[int, int]:
    status = json.loads(m.run("gpuslice", "ls", "--json", check=True).stdout)
    return len(status["slices"]), status["queued"]


def test_as_many_workers_run_as_fit_each_in_its_own_slice(m, py, gate):
    py.eval(
        "pool = gpuslice.Pool(memory='5G', name='t'); results = pool.map(trials.hold, [gate] * 5)"
    )
    wait_until(lambda: len(holding(gate)) == 3 and counts(m) == (3, 1))
    assert py.eval("[s.name for s in gpuslice.slices()]") == ["t-1", "t-2", "t-3"]
    (gate / "hold").unlink()
    assert py.eval("len(set(results))") == 5
    wait_until(lambda: counts(m) == (0, 0), "an idle pool to hold nothing")


def test_max_workers_is_a_limit(m, py, gate):
    py.eval(
        "pool = gpuslice.Pool(memory='1G', max_workers=2); r = pool.map(trials.hold, [gate] * 3)"
    )
    wait_until(lambda: len(holding(gate)) == 2)
    assert counts(m) == (2, 0)
    (gate / "hold").unlink()
    assert py.eval("len(list(r))") == 3


@pytest.mark.parametrize("reuse", [1, None])
def test_a_bad_trial_fails_only_its_own_future(py, reuse):
    py.eval(f"""
with gpuslice.Pool(memory='6G', max_tasks_per_child={reuse}) as pool:
    futures = [pool.submit(*call) for call in [
        (trials.allocate, 1), (trials.allocate, 7), (trials.crash,), (os._exit, 3),
        (trials.raise_unrebuildable,), (trials.unpicklable,), (abs, sys.stdin), (sys.exit, 4),
        (trials.allocate, 2),
    ]]""")
    assert py.eval("[type(f.exception()).__name__ for f in futures]") == [
        *("NoneType", "OutOfMemoryError", "WorkerCrashedError", "WorkerCrashedError"),
        *("Error", "TypeError", "TypeError", "SystemExit", "NoneType"),
    ]
    assert py.eval("[f.exception().returncode for f in futures[2:4]]") == [-9, 3]
    assert py.eval("isinstance(futures[1].exception(), MemoryError)")
    assert "in allocate" in py.eval("str(futures[1].exception().__cause__)")
    assert py.eval("str(futures[4].exception()), futures[-1].result()") == ("Unrebuildable: ab", 2)


def test_running_out_of_memory_says_what_would_have_been_enough(py):
    py.eval("error = gpuslice.Pool(memory='2G').submit(trials.allocate, 3).exception()")
    assert py.eval("isinstance(error, gpuslice.OutOfMemoryError), error.memory_limit") == (
        True,
        2 << 30,
    )
    size = py.eval("str(error)").removesuffix(")").split()[-1]
    assert py.eval(f"gpuslice.Pool(memory={size!r}).submit(trials.allocate, 3).result()") == 3
    assert py.eval("import pickle; str(pickle.loads(pickle.dumps(error))) == str(error)")


def test_an_earlier_calls_refusal_is_not_blamed_for_a_failure(py):
    py.eval("pool = gpuslice.Pool(memory='2G', max_workers=1, max_tasks_per_child=2)")
    recover = "import contextlib, trials\nwith contextlib.suppress(Exception): trials.allocate(3)"
    py.eval(f"futures = pool.submit(exec, {recover!r}, {{}}), pool.submit(int, 'x')")
    assert py.eval("futures[0].result(), type(futures[1].exception()) is ValueError") == (
        None,
        True,
    )


def test_retry_oom_gives_a_call_more_up_to_its_bound(py):
    py.eval("""
with gpuslice.Pool(share='1/8', retry_oom='6G', name='t') as pool:
    futures = [pool.submit(trials.allocate, gib) for gib in (1, 3, 7)]""")
    assert py.eval("[f.result() for f in futures[:2]]") == [1, 3]
    assert py.eval("isinstance(futures[2].exception(), gpuslice.OutOfMemoryError)")
    ran = py.eval(
        "[s.gpus[0].compute_limit for s in gpuslice.slices(ended=True) if s.gpus[0].memory_peak]"
    )
    assert ran == [12.5] * 4


def test_a_retry_settles_for_what_its_user_may_have(m, py, tmp_path):
    Agent(m, tmp_path, "gpuslice: {limits: {everyUser: {memory: 5G}}}")
    assert (
        py.eval("gpuslice.Pool(memory='4G', retry_oom=True).submit(trials.allocate, 4).result()")
        == 4
    )


@pytest.mark.parametrize(("options", "gpus"), [("", {0, 1}), ("placement='pack'", {0})])
def test_workers_with_no_compute_limit_spread_unless_told(machine, interpreter, options, gpus):
    py = interpreter(machine(gpus="2x16GiB"))
    py.eval(f"pool = gpuslice.Pool(memory='2G', {options}); import time")
    py.eval("futures = [pool.submit(time.sleep, 600) for _ in range(2)]")
    wait_until(lambda: py.eval("len(gpuslice.slices())") == 2)
    assert py.eval("{s.gpus[0].index for s in gpuslice.slices()}") == gpus


def test_a_crash_is_noticed_although_a_forked_child_lives_on(py):
    kind, message = py.eval("failure(gpuslice.Pool(memory='1G').submit(trials.crash, True).result)")
    assert kind == "WorkerCrashedError"
    assert "signal 9" in message


def test_workers_are_out_of_reach_of_each_others_gpu_faults_unless_asked(py, gate):
    py.eval("pools = gpuslice.Pool(memory='1G'), gpuslice.Pool(memory='1G', mode='overlap')")
    for count in 1, 2:
        py.eval(f"future = pools[{count - 1}].submit(trials.hold, gate)")
        wait_until(lambda count=count: len(holding(gate)) == count)
    assert py.eval("[s.mode for s in gpuslice.slices()]") == ["isolated", "overlap"]


def test_a_worker_can_take_many_calls_after_one_initializer(py):
    py.eval("""
setup = {'initializer': os.chdir, 'initargs': ['/usr']}
with gpuslice.Pool(max_tasks_per_child=3, max_workers=1, **setup) as pool:
    futures = [pool.submit(call) for call in (os.getpid, os.getcwd, os.getpid, os.getpid)]""")
    first, directory, third, fourth = py.eval("[future.result() for future in futures]")
    assert (directory, third) == ("/usr", first)
    assert fourth != first


def test_large_arguments_and_results_arrive_whole(py):
    py.eval("data = os.urandom(8 << 20)")
    assert py.eval("gpuslice.Pool().submit(bytes.swapcase, data).result() == data.swapcase()")


def test_a_slice_that_can_never_fit_fails_every_future_with_the_reason(py):
    expected = py.eval("failure(gpuslice.run, ['true'], memory='99G')")
    py.eval("pool = gpuslice.Pool(memory='99G'); futures = [pool.submit(int), pool.submit(int)]")
    assert py.eval("[failure(future.result) for future in futures]") == [expected] * 2
    assert expected is not None


def test_cancelled_calls_leave_the_agents_queue(m, py):
    py.eval("held = gpuslice.Popen(['sleep', '99']); pool = gpuslice.Pool(); f = pool.submit(int)")
    wait_until(lambda: counts(m) == (1, 1))
    assert py.eval("pool.shutdown(cancel_futures=True); f.cancelled()")
    wait_until(lambda: counts(m) == (1, 0))
    assert py.eval("failure(pool.submit, int)")[0] == "RuntimeError"


def test_a_callback_can_shut_the_pool_down(m, py, gate):
    py.eval("pool = gpuslice.Pool(max_workers=1); first = pool.submit(trials.hold, gate)")
    py.eval("second = pool.submit(int)")
    py.eval("first.add_done_callback(lambda _: pool.shutdown(cancel_futures=True))")
    (gate / "hold").unlink()
    assert py.eval("failure(second.result)")[0] == "CancelledError"
    wait_until(lambda: counts(m) == (0, 0))
    py.eval("pool.shutdown()")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_workers_do_not_outlive_an_interrupted_or_killed_program(m, py, gate, number):
    py.eval("_ = signal.signal(signal.SIGINT, signal.default_int_handler)")
    py.send("with gpuslice.Pool(memory='6G') as p: [p.submit(trials.hold, gate) for _ in range(9)]")
    wait_until(lambda: len(holding(gate)) == 2)
    py.process.send_signal(number)
    assert py.process.wait(60) == -number
    for pid in holding(gate):
        wait_until_gone(pid)
    wait_until(lambda: counts(m) == (0, 0))


def test_workers_end_with_the_program_although_its_forked_child_lives_on(m, py, gate):
    py.eval("future = gpuslice.Pool().submit(trials.hold, gate)")
    wait_until(lambda: holding(gate))
    py.eval("child = os.fork() or os._exit(signal.pause())")
    py.process.kill()
    wait_until(lambda: counts(m) == (0, 0))


SWEEP = """
import dataclasses, gpuslice

@dataclasses.dataclass
class Score:
    value: int

def train(x):
    return Score(x * x)

def sweep():
    with gpuslice.Pool(memory="6G") as pool:
        print(list(pool.map(train, [2, 3])) == [Score(4), Score(9)])
"""


@pytest.mark.parametrize("ending", ["if __name__ == '__main__': sweep()", "sweep()"])
def test_the_main_scripts_functions_and_classes_travel(m, script, ending):
    assert m.run(*script(SWEEP + ending), check=True).stdout == "True\n"


@pytest.mark.parametrize("guard", ["", "if train: "])
def test_a_script_may_run_a_command_before_its_pool(m, script, guard):
    command = script(f"{SWEEP}{guard}gpuslice.run(['echo', 'once'], memory='6G')\nsweep()")
    assert m.run(*command, check=True).stdout == "once\nTrue\n"


def test_workers_run_no_part_of_the_statement_that_makes_the_pool(m, script):
    command = script(SWEEP + "try:\n print('before')\n sweep()\nfinally:\n print('after')")
    assert m.run(*command, check=True).stdout == "before\nTrue\nafter\n"


def test_editing_the_script_does_not_change_a_running_pool(m, script):
    ending = "with gpuslice.Pool() as p:\n open(__file__, 'w')\n print(p.submit(train, 3).result())"
    assert m.run(*script(SWEEP + ending), check=True).stdout == "Score(value=9)\n"


def test_a_main_module_keeps_its_relative_imports(m, script, tmp_path):
    (tmp_path / "package").mkdir()
    script("", "package/sibling.py")
    python, _ = script(f"from . import sibling\n{SWEEP}sweep()", "package/main.py")
    assert m.run(python, "-m", "package.main", cwd=tmp_path, check=True).stdout == "True\n"


def test_a_file_in_the_working_directory_hides_no_module_from_a_worker(m, script, tmp_path):
    (tmp_path / "data").mkdir()
    script("raise SystemExit('not the standard module')", "data/logging.py")
    assert m.run(*script(SWEEP + "sweep()"), cwd=tmp_path / "data", check=True).stdout == "True\n"


def test_functions_that_are_in_no_file_need_cloudpickle(m, python, tmp_path):
    program = SWEEP + "sweep()"
    refused = m.run(python, "-c", "import sys; sys.modules['cloudpickle'] = None" + program)
    assert "train is in no file" in refused.stderr
    assert "install cloudpickle" in refused.stderr
    (tmp_path / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    assert m.run(python, "-c", program, cwd=tmp_path, check=True).stdout == "True\n"


def test_a_program_that_just_ends_finishes_its_calls(m, script):
    command = script("import gpuslice; gpuslice.Pool().submit(print, [1])")
    out, _ = m.popen(*command, stdout=subprocess.PIPE).communicate(timeout=60)
    assert ast.literal_eval(out) == [1]
