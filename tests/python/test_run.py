"""run, Popen and the records."""

import json
import signal

import pytest
from support import GiB, wait_until


def listing(m):
    return json.loads(m.run("gpuslice", "ls", "--json", check=True).stdout)


def test_a_command_runs_under_its_limit(machine, interpreter):
    py = interpreter(machine())
    load = "gpuslice.run(['gpuslice-load', '--memory', '%s'], memory='1G', capture_output=True)"
    assert py.eval(load % "500M" + ".returncode") == 0
    assert b"OUT_OF_MEMORY" in py.eval(load % "1G" + ".stderr")


def test_a_mig_instance_is_named_as_on_the_command_line(machine, interpreter):
    py = interpreter(machine("mig.0=8GiB+4GiB"))
    load = "gpuslice.run(['gpuslice-load', '--kernels=1'], gpu='0:1', capture_output=True)"
    assert b"4gb" in py.eval(load + ".stdout")
    assert "name them with gpu=" in py.eval("failure(gpuslice.run, ['true'], gpus=['0:1'])")[1]
    enter = "failure(lambda: gpuslice.mps(gpus=%s).__enter__())"
    assert "choose one of 0:0, 0:1" in py.eval(enter % "[0]")[1]
    assert "no other GPU beside" in py.eval(enter % "['0:0', '0:1']")[1]
    assert py.eval(enter % "['0:1']") is None


def test_it_takes_what_subprocess_takes(machine, interpreter, tmp_path):
    py = interpreter(machine())
    py.eval("import functools; run = functools.partial(gpuslice.run, memory='1G', text=True)")
    py.eval("out = lambda *args, **kwargs: run(*args, capture_output=True, **kwargs).stdout")
    assert py.eval("out('echo $X $PWD', shell=True, env={'X': 'x'}, cwd='/usr')") == "x /usr\n"
    assert py.eval("out('cat', input='in')") == "in"
    assert py.eval("out(['echo', '--wait', '--', '[a,b]', b'b'])") == "--wait -- [a,b] b\n"
    assert py.eval("run(['true']).args") == ["true"]
    assert py.eval("failure(run, ['false'], check=True)")[0] == "CalledProcessError"
    for close_fds in True, False:
        assert py.eval(f"out(['ls', '/proc/self/fd'], close_fds={close_fds})") == "0\n1\n2\n3\n"


@pytest.mark.parametrize("status", [125, 126, 127])
def test_a_commands_own_status_is_never_an_error_of_gpuslice(machine, interpreter, status):
    py = interpreter(machine())
    assert py.eval(f"gpuslice.run('exit {status}', shell=True).returncode") == status


def test_a_command_that_cannot_run_raises_as_in_subprocess(machine, interpreter):
    py = interpreter(machine())
    for command in "no-such-command", "/etc/passwd":
        expected = py.eval(f"failure(subprocess.run, [{command!r}])")
        assert py.eval(f"failure(gpuslice.run, [{command!r}])") == expected != None  # noqa: E711


def test_errors_have_the_command_lines_messages(machine, interpreter):
    m = machine()
    py = interpreter(m)
    py.eval("held = gpuslice.Popen(['sleep', '99'], memory='10G', name='held')")
    for kind, options in [
        ("InvalidRequestError", {"memory": 6}),
        ("InvalidRequestError", {"compute": 25}),
        ("InvalidRequestError", {"share": 1.5}),
        ("InvalidRequestError", {"wait": "soon"}),
        ("InvalidRequestError", {"mode": "fast"}),
        ("NotFoundError", {"gpu": 7}),
        ("AlreadyExistsError", {"memory": "1G", "name": "held"}),
        ("NoCapacityError", {"memory": "10G"}),
    ]:
        said = m.run("gpuslice", "run", *(f"--{k}={v}" for k, v in options.items()), "true").stderr
        message = said.removeprefix("gpuslice: ").rstrip("\n")
        assert py.eval(f"failure(gpuslice.run, ['true'], **{options})") == (kind, message)
    kind, message = py.eval("failure(gpuslice.run, ['true'], memory='10G', wait=0.1)")
    assert (kind, message[:13]) == ("NoCapacityError", "gave up after")
    assert py.eval("failure(gpuslice.stop, 'nobody')")[0] == "NotFoundError"


def test_without_a_driver_the_error_says_so(machine, interpreter):
    py = interpreter(machine(nvml_init_failures=99))
    for call in "gpuslice.gpus", "gpuslice.run, ['true']", "gpuslice.check_mps":
        kind, message = py.eval(f"failure({call})")
        assert kind == "NoDriverError"
        assert message.startswith("the NVIDIA driver does not work")


def test_a_waiting_command_starts_when_there_is_room_and_prints_nothing(machine, interpreter):
    m = machine()
    py = interpreter(m)
    py.eval("held = gpuslice.Popen(['sleep', '99'], memory='10G', name='held')")
    py.send("gpuslice.run(['true'], memory='10G', wait=True, capture_output=True).stderr")
    wait_until(lambda: listing(m)["queued"] == 1)
    m.run("gpuslice", "stop", "held", check=True)
    assert py.receive() == b""


def test_an_interrupted_wait_leaves_the_queue(machine, interpreter):
    m = machine()
    py = interpreter(m)
    py.eval("held = gpuslice.Popen(['sleep', '99'])")
    py.eval("_ = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)")
    py.send("failure(gpuslice.Popen, ['true'], wait=True)[0]")
    wait_until(lambda: listing(m)["queued"] == 1)
    py.process.send_signal(signal.SIGUSR1)
    assert py.receive() == "ZeroDivisionError"
    wait_until(lambda: listing(m)["queued"] == 0)


@pytest.mark.parametrize("call", ["run(['true'], wait=True)", "Pool().submit(int).result()"])
def test_a_program_that_is_killed_leaves_the_queue(machine, interpreter, call):
    m = machine()
    holder, py = interpreter(m), interpreter(m)
    holder.eval("held = gpuslice.Popen(['sleep', '999'])")
    py.send(f"gpuslice.{call}")
    wait_until(lambda: listing(m)["queued"] == 1)
    py.process.kill()
    wait_until(lambda: listing(m)["queued"] == 0)


def test_a_timeout_ends_the_job(machine, interpreter):
    m = machine()
    py = interpreter(m)
    kind, _ = py.eval("failure(gpuslice.run, ['sleep', '99'], memory='1G', timeout=0.1)")
    assert kind == "TimeoutExpired"
    assert py.eval("gpuslice.slices()") == []


def test_records_describe_gpus_and_slices(machine, interpreter):
    m = machine(gpus="2x16GiB")
    py = interpreter(m)
    py.eval("job = gpuslice.Popen(['sleep', '99'], memory='2G', compute=25, gpu=[1], name='a b')")
    assert py.eval(
        "[(g.index, g.uuid, g.memory_total, g.memory_granted) for g in gpuslice.gpus()]"
    ) == [(index, uuid, 16 * GiB, index * 2 * GiB) for index, uuid in enumerate(m.uuids())]
    py.eval("(s,) = gpuslice.slices(); (grant,) = s.gpus")
    assert py.eval("s.name, job.name, s.pids == (job.pid,), s.ended") == ("a b", "a b", True, None)
    assert py.eval("grant.index, grant.memory_limit, grant.compute_limit") == (1, 2 * GiB, 25)
    assert py.eval("job.stop(); job.returncode, gpuslice.slices()") == (-signal.SIGTERM, [])
    assert py.eval("[(s.name, s.state) for s in gpuslice.slices(ended=True)]") == [("a b", "ended")]


def test_every_field_that_is_not_optional_is_one_that_the_agent_sends(machine, interpreter):
    py = interpreter(machine())
    py.eval("import dataclasses; job = gpuslice.Popen(['sleep', '99'])")
    py.eval("records = *gpuslice.gpus(), *gpuslice.slices(), *gpuslice.slices()[0].gpus")
    absent = "[f.type for r in records for f in dataclasses.fields(r) if vars(r)[f.name] is None]"
    assert {kind.endswith("| None") for kind in py.eval(absent)} == {True}


def test_pickles_name_no_private_module(machine, interpreter):
    py = interpreter(machine())
    py.eval("import pickle; kept = pickle.dumps((gpuslice.gpus(), gpuslice.WorkerCrashedError(3)))")
    assert py.eval("b'gpuslice._' in kept, pickle.loads(kept)[1].returncode") == (False, 3)


def test_three_floating_thirds_make_a_whole(machine, interpreter):
    py = interpreter(machine())
    py.eval("jobs = [gpuslice.Popen(['sleep', '99'], share=1 / 3) for _ in range(3)]")
    assert py.eval("len(gpuslice.slices())") == 3


def test_a_detached_job_can_be_followed_stopped_and_accounted_for(machine, interpreter):
    py = interpreter(machine())
    py.eval("up = 'echo up; sleep 600'")
    py.eval(
        "gpuslice.run(up, shell=True, memory='4G', name='-a', detach=True, keep=600).returncode"
    )
    py.eval("other = gpuslice.Popen(['sleep', '600'], memory='1G', detach=True, priority='low')")
    assert py.eval("lines = gpuslice.logs('-a', follow=True); next(lines)") == "up\n"
    py.eval("gpuslice.stop('-a', other.name, grace=30, main_only=True)")
    assert py.eval("list(lines)") == ["gpuslice: the job ended with status 143\n"]
    assert py.eval("[(s.name, s.state) for s in gpuslice.slices()]") == [("-a", "kept")]
    assert py.eval("gpuslice.stop(all=True); gpuslice.slices()") == []
    assert py.eval(
        "[(row.name, row.jobs) for row in gpuslice.usage(since=3600, by='name')][0]"
    ) == ("-a", 1)
    assert py.eval("failure(list, gpuslice.logs('b'))")[0] == "NotFoundError"
    assert py.eval("failure(gpuslice.stop, 'b', grace=1)")[0] == "NotFoundError"


def test_a_drained_gpu_refuses_a_detached_job_with_its_reason(machine, interpreter):
    py = interpreter(machine())
    assert (
        py.eval("gpuslice.drain(0, reason='fan', wait=True); gpuslice.gpus()[0].drained") == "fan"
    )
    kind, message = py.eval("failure(gpuslice.run, ['true'], detach=True)")
    assert kind == "NoCapacityError" and "is drained: fan" in message
    assert py.eval("gpuslice.undrain(0); gpuslice.run(['true']).returncode") == 0


def test_current_is_the_slice_that_the_process_is_in(machine, interpreter):
    box = machine()
    assert interpreter(box).eval("gpuslice.current()") is None
    py = interpreter(box, "gpuslice", "run", "--memory=2G", "--name=mine", "--")
    assert py.eval("gpuslice.current().resize(memory='3G').gpus[0].memory_limit") == 3 << 30
    assert py.init().meminfo()[1] == 3 << 30
    assert py.eval("failure(gpuslice.current().resize, memory='99G')")[0] == "NoCapacityError"
