"""Acting on a running slice."""

import os
import select
import signal
import subprocess

from support import GiB, MiB, Out, wait_until
from support.agent import Agent, agent_pid, call, gpu, hold, is_alive, on_gpu, refusal, run, slices

SHORT_GRACE = "gpuslice: {stopGrace: 300ms, mode: overlap}"
SM_COUNT = 16
MINUTE_NS = 60_000_000_000


def busy(job):
    assert job.init().launch(job.kernel(), MINUTE_NS) == 0
    return job


def test_stop_ends_every_process_of_the_job_and_no_other(machine):
    box = machine()
    neighbour = hold(box, "--memory 1G")
    script = "(setsid sleep 99 & echo $!); env -i sleep 99 & echo $!; echo $$; kill -STOP $$"
    command = ["gpuslice", "run", "--name=a", "--memory=1G", "sh", "-c", script]
    leader = box.popen(*command, stdout=subprocess.PIPE)
    pids = [int(leader.stdout.readline()) for _ in range(3)]
    assert box.run("gpuslice", "stop", "a", check=True).stdout == ""
    assert not any(map(is_alive, pids))
    assert [entry["pids"] for entry in slices(box).values()] == [[neighbour.pid]]
    again = box.run("gpuslice", "stop", "a")
    assert again.returncode == 1 and "no running slice is named 'a'" in again.stderr


def test_a_job_that_handles_sigterm_finishes_its_gpu_work(machine):
    box = machine()
    job = hold(box, "--share 1/2 --name a").init()
    job.eval(
        "import signal\n"
        "finish = lambda *_: os._exit(call('cuMemAlloc_v2', {'layout': 'Q'}, 4096)[0] + 7)\n"
        "_ = signal.signal(signal.SIGTERM, finish)"
    )
    box.run("gpuslice", "stop", "a", check=True)
    assert job.process.wait(30) == 7


def test_stop_spares_the_neighbours_of_a_client_with_work_in_flight(machine, tmp_path):
    box = machine(mps_kill_wedges=1)
    Agent(box, tmp_path, SHORT_GRACE)
    neighbour = hold(box, "--share 1/4 --name neighbour").init()
    (server,) = on_gpu(box, "mps_server")
    plain, stubborn = (
        busy(hold(box, f"--share 1/4 --name {name}")) for name in ("plain", "stubborn")
    )
    stubborn.eval("import signal; _ = signal.signal(signal.SIGTERM, signal.SIG_IGN)")

    box.run("gpuslice", "stop", "plain", check=True)
    assert "was killed" in box.run("gpuslice", "stop", "stubborn", check=True).stdout
    assert [plain.process.wait(), stubborn.process.wait()] == [-signal.SIGTERM, -signal.SIGKILL]
    run(box, "--share 1/4", "gpuslice-load", "--kernels", "1", check=True)
    assert neighbour.try_alloc(MiB) == 0
    assert [p["pid"] for p in on_gpu(box, "mps_server")] == [server["pid"]]


def test_stop_survives_a_terminate_client_that_hangs(machine):
    box = machine(mps_terminate_hangs=1)
    job = busy(hold(box, "--share 1/4 --name a"))
    box.run("gpuslice", "stop", "a", check=True)
    assert job.process.wait(30) == -signal.SIGTERM
    log = box.state_dir / "agent.log"
    wait_until(lambda: "MPS on GPU 0: stopped" in log.read_text(), "the wedged daemon to go")
    run(box, "--share 1/4 --mode overlap --wait=40s", "gpuslice-load", "--kernels=1", check=True)


def test_stop_gives_up_on_an_agent_that_is_stuck(machine):
    box = machine()
    hold(box, "--name a")
    agent = agent_pid(box)
    os.kill(agent, signal.SIGSTOP)
    result = box.run("gpuslice", "stop", "a")
    os.kill(agent, signal.SIGCONT)
    assert result.returncode == 1 and "does not answer" in result.stderr


def test_growth_is_seen_at_once_and_a_shrink_kills_nothing(machine):
    box = machine()
    job = hold(box, "--memory 4G --name a").init()
    assert job.try_alloc(6 * GiB) == 2
    assert "8 GiB, in force now" in box.run("gpuslice", "set", "a", "--memory", "8G").stdout
    assert job.meminfo()[1] == 8 * GiB
    block = job.alloc(6 * GiB)

    assert "keeps the 6.29 GiB" in box.run("gpuslice", "set", "a", "--memory", "4G").stdout
    assert (job.meminfo(), job.try_alloc(4 * MiB)) == ((0, 4 * GiB), 2)
    assert "no room" in refusal(run(box, "--memory 11G"))  # What it holds is not free to grant.
    job.free(block)
    assert job.try_alloc(GiB) == 0
    assert run(box, "--memory 11G").returncode == 0


def test_growth_is_checked_against_the_free_room(machine):
    box = machine(exit_delay="300ms")
    hold(box, "--memory 4G --compute 30 --name a")
    neighbour = hold(box, "--memory 10G --compute 60").init()
    neighbour.alloc(9 * GiB)
    for change, most in [("--memory=6G", "at most 5.71 GiB"), ("--compute=41", "at most 40%")]:
        result = box.run("gpuslice", "set", "a", change)
        assert result.returncode == 1 and most in result.stderr
    assert "nothing to change" in box.run("gpuslice", "set", "a").stderr
    assert "10% of its compute free" in refusal(run(box, "--memory 1G --compute 11"))

    neighbour.exit()
    box.run("gpuslice", "set", "a", "--memory=15G", "--compute=100", check=True)
    assert box.held() < GiB
    assert (gpu(box)["memory_granted"], gpu(box)["compute_granted"]) == (15 * GiB, 100)


def in_same_slice(box, job):
    return box.job(env=job.eval("dict(os.environ)"))


def sms(job):
    return job.init().ok("cuDeviceGetAttribute", Out("i"), SM_COUNT, 0)


def test_under_mps_a_new_share_reaches_new_processes_only(machine):
    box = machine(sm_count=100)
    job = hold(box, "--memory 4G --compute 20 --name a")
    assert sms(job) == 20
    assert "new processes only" in box.run("gpuslice", "set", "a", "--compute", "60").stdout
    assert (sms(job), sms(in_same_slice(box, job))) == (20, 60)


def test_processes_divide_the_share_and_an_extra_one_is_flagged(machine):
    box = machine(sm_count=100)
    job = hold(box, "--memory 4G --compute 40 --processes 2 --name a")
    assert (sms(job), sms(in_same_slice(box, job))) == (20, 20)
    assert slices(box)["a"]["warnings"] == []
    in_same_slice(box, job).init()
    assert "3 processes on GPU 0 but declared 2" in box.run("gpuslice", "ls").stdout


def escape_from(box, job):
    return box.job(env={**job.eval("dict(os.environ)"), "LD_PRELOAD": None}).init()


def test_a_process_without_the_library_is_counted_and_flagged(machine):
    box = machine()
    job = hold(box, "--memory 2G --name a --mode isolated")
    escaped = escape_from(box, job)
    escaped.alloc(6 * GiB)
    warnings = wait_until(lambda: [w for w in slices(box)["a"]["warnings"] if "escaped" in w])
    assert f"process {escaped.pid} " in warnings[0]
    assert slices(box)["a"]["gpus"][0]["memory_used"] == box.held()
    assert gpu(box)["memory_unmanaged"] == 0
    assert "no room" in refusal(run(box, "--memory 10G"))
    job.exit()
    assert slices(box)["a"]["state"] == "ending"
    escaped.exit()
    assert not slices(box)


def test_mps_is_a_second_line_for_a_process_without_the_library(machine):
    box = machine()
    escaped = escape_from(box, hold(box, "--memory 2G"))
    assert (escaped.try_alloc(GiB), escaped.try_alloc(2 * GiB)) == (0, 2)


def test_the_configuration_can_have_an_escape_stopped(machine, tmp_path):
    box = machine()
    Agent(box, tmp_path, "gpuslice: {stopEscapes: true}")
    job = hold(box, "--memory 2G --name a").init()
    outsider = box.job().init()
    assert escape_from(box, job).process.wait(30) == -signal.SIGTERM
    assert (job.try_alloc(MiB), outsider.try_alloc(MiB)) == (0, 0)
    assert "and was stopped" in slices(box)["a"]["warnings"][0]


def test_a_ruined_ledger_costs_the_agent_and_the_neighbours_nothing(machine):
    box = machine()
    jobs = [hold(box, f"--memory 4G --name {name}").init() for name in ("cut", "noise", "good")]
    cut, noise = (job.eval("os.environ['GPUSLICE_SLICE']") + "/ledger" for job in jobs[:2])
    with open(noise, "r+b") as ledger:
        ledger.write(b"\xfe" * os.path.getsize(noise))
    os.truncate(cut, 0)
    listing = slices(box)
    assert ["damaged" in str(entry["warnings"]) for entry in listing.values()] == [
        True,
        True,
        False,
    ]
    assert (gpu(box)["memory_granted"], gpu(box)["memory_unmanaged"]) == (12 * GiB, 0)
    assert jobs[2].try_alloc(3 * GiB) == 0
    for name in ("cut", "noise"):
        box.run("gpuslice", "stop", name, check=True)
    assert list(slices(box)) == ["good"]


def test_sms_that_a_running_process_still_has_are_not_granted_again(machine):
    box = machine()
    job = hold(box, "--memory 2G --compute 90 --name a")
    worker = in_same_slice(box, job).init()
    box.run("gpuslice", "set", "a", "--compute=10", check=True)
    assert "10% of its compute free" in refusal(run(box, "--memory 2G --compute 90"))
    worker.exit()
    assert run(box, "--memory 2G --compute 90").returncode == 0


def test_mps_is_never_asked_for_a_share_that_it_would_round_up(machine):
    box = machine()
    tiny = "--memory 1G --compute 1 --processes 40"
    assert "under 1%" in refusal(run(box, f"{tiny} --mode overlap --wait"))
    hold(box, "--memory 1G --compute 40 --processes 20 --name a")
    assert "under 1%" in box.run("gpuslice", "set", "a", "--compute=10").stderr
    hold(box, f"{tiny} --name b")
    assert slices(box)["b"]["mode"] == "isolated"


def test_stop_catches_a_worker_that_starts_its_successor_and_exits(machine, tmp_path):
    box = machine()
    Agent(box, tmp_path, SHORT_GRACE)
    (tmp_path / "worker").write_text("sh worker &")
    for _ in range(5):
        command = ["gpuslice", "run", "--name=a", "--memory=1G", "--mode=isolated", "sh", "-c"]
        job = box.popen(*command, "sh worker; echo; sleep 99", stdout=subprocess.PIPE, cwd=tmp_path)
        job.stdout.readline()
        box.run("gpuslice", "stop", "a", check=True)
        assert select.select([job.stdout], [], [], 0)[0], "a worker still holds the pipe"


def test_set_refuses_a_lease_that_limits_nothing(machine):
    box = machine()
    gpu(box)
    lease = {"uid": os.getuid(), "gid": os.getgid(), "enforced": False}
    request = {"key": "k", "name": "a", "demand": {"gpus": ["0"]}, "lease": lease}
    granted = call(box, "acquire", request=request)["slice"]["grants"][0]["memory"]
    result = box.run("gpuslice", "set", "a", "--memory=2G")
    assert result.returncode == 1 and "no limits to change" in result.stderr
    assert slices(box)["a"]["gpus"][0]["memory_limit"] == granted


def test_the_next_agent_finishes_a_stop_whose_command_has_ended(machine, tmp_path):
    box = machine()
    agent = Agent(box, tmp_path, "gpuslice: {stopGrace: 2s}")
    script = "(trap '' TERM; exec sh -c 'echo $$; exec sleep 99') & wait"
    command = ["gpuslice", "run", "--name=a", "--memory=1G", "sh", "-c", script]
    leader = box.popen(*command, stdout=subprocess.PIPE)
    stubborn = int(leader.stdout.readline())
    stop = box.popen("gpuslice", "stop", "a", stdout=subprocess.DEVNULL)
    leader.wait(30)
    assert slices(box)["a"]["state"] == "stopping"
    agent.end(signal.SIGKILL)
    assert stop.wait(60) == 0 and not is_alive(stubborn)
