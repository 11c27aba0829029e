"""Jobs that began under the release, after today's programs have replaced it."""

import os
import signal
import subprocess

import pytest
from pace.paced import MS, hami_variables, in_slice, least_seconds, prepare, spin_for
from support import GiB, Out, wait_until
from support.agent import call, daemon_pid, gpu, hold, kill, ls, on_gpu, refusal, run, slices, start
from upgrade.installation import QUOTA_LIBRARY

OUT_OF_MEMORY = 2
MULTIPROCESSOR_COUNT = 16


def limits(box, name):
    entry = slices(box)[name]
    facts = {key: entry[key] for key in ("state", "mode", "user", "burst", "command", "started")}
    return facts, [(g["uuid"], g["memory_limit"], g.get("compute_limit")) for g in entry["gpus"]]


def assert_one_cap_of_4_gib(old, new):
    """Each has a context of 0.3 GiB, and either would have room if it were counted alone."""
    assert old.meminfo()[1] == new.meminfo()[1] == 4 * GiB
    held = old.alloc(2 * GiB)
    assert new.try_alloc(2 * GiB) == OUT_OF_MEMORY
    old.free(held)
    new.alloc(2 * GiB)
    assert old.try_alloc(2 * GiB) == OUT_OF_MEMORY
    kill(new.pid)
    wait_until(lambda: old.try_alloc(2 * GiB) == 0, "the dead process's memory to be returned")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_paced_job_keeps_its_limits_and_its_room(node, ending):
    job = in_slice(node.box, "job", "--compute", "20%")
    job.alloc(GiB)
    before = limits(node.box, "job")
    node.upgrade(ending)

    assert limits(node.box, "job") == before
    listed = slices(node.box)["job"]
    assert listed["pids"] == [job.pid]
    assert listed["gpus"][0]["memory_used"] == node.box.held(pid=job.pid)
    assert job.try_alloc(GiB) == OUT_OF_MEMORY
    assert spin_for(job, 100) > least_seconds(100, 20)
    assert "no room" in refusal(run(node.box, "--mode isolated --memory 14G"))
    job.exit()
    run(node.box, "--mode isolated --memory 14G --wait=30s", check=True)


def test_the_new_agent_changes_the_limits_of_an_old_process(node):
    job = in_slice(node.box, "job", "--compute", "90%")
    node.upgrade()
    node.box.run("gpuslice", "set", "job", "--memory", "5G", "--compute", "20%", check=True)
    assert (job.try_alloc(4 * GiB), job.try_alloc(GiB)) == (0, OUT_OF_MEMORY)
    assert spin_for(job, 100) > least_seconds(100, 20)


@pytest.mark.parametrize("mode", ["isolated", "overlap"])
def test_old_and_new_processes_of_a_job_share_its_cap(node, mode):
    old = hold(node.box, f"--name job --mode {mode} --memory 4G").init()
    node.upgrade()
    new = node.new_process_of(old).init()
    assert sorted(slices(node.box)["job"]["pids"]) == sorted([old.pid, new.pid])
    assert_one_cap_of_4_gib(old, new)


def test_they_share_a_cap_that_comes_from_the_environment_too(installed, tmp_path):
    variables = hami_variables(tmp_path / "cache", CUDA_DEVICE_MEMORY_LIMIT="4g")
    old = installed.box.job(env={**variables, "LD_PRELOAD": installed.prefix / QUOTA_LIBRARY})
    old.init()
    installed.replace_files()
    assert_one_cap_of_4_gib(old, installed.new_process_of(old).init())


def test_old_and_new_processes_of_a_job_share_its_compute(node):
    """With an account each, they would take half as long as the least that is allowed here."""
    old = in_slice(node.box, "job", "--compute", "10%")
    spin_for(old, 2)
    node.upgrade()
    new = prepare(node.new_process_of(old))
    began = old.eval("time.monotonic()")
    for process in (old, new):
        process.send(f"seconds(100, lambda: launch(spin, {2 * MS})); time.monotonic()")
    assert max(old.receive(), new.receive()) - began > 0.8 * least_seconds(400, 10)


@pytest.mark.parametrize("guaranteed", ["old", "new"])
def test_old_and_new_jobs_see_each_other_on_the_turn_page(node, guaranteed):
    """A job with no limit is measured only once it has learnt there that it has to take turns."""

    def begin(name):
        return in_slice(node.box, name, *(["--compute", "50%"] if name == guaranteed else []))

    def is_measured():
        for job in jobs.values():
            spin_for(job, 20)
        return call(node.box, "query", name=unlimited)["slices"][0]["gpus"][0].get("compute_used")

    jobs = {"old": begin("old")}
    node.upgrade()
    jobs["new"] = begin("new")
    (unlimited,) = jobs.keys() - {guaranteed}
    wait_until(is_measured, "the job with no limit to take turns")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_job_under_mps_keeps_its_server_and_new_jobs_join_it(node, ending):
    box = node.box
    old = hold(box, "--name old --mode overlap --share 1/4").init()
    before = limits(box, "old"), daemon_pid(box), on_gpu(box, "mps_server")[0]["pid"]
    node.upgrade(ending)

    sibling = node.new_process_of(old).init()
    neighbour = hold(box, "--mode overlap --share 1/4").init()
    (server,) = on_gpu(box, "mps_server")
    assert (limits(box, "old"), daemon_pid(box), server["pid"]) == before
    clients = (old, sibling, neighbour)
    assert {p["pid"] for p in on_gpu(box, "mps_client")} == {job.pid for job in clients}
    counts = {job.ok("cuDeviceGetAttribute", Out("i"), MULTIPROCESSOR_COUNT, 0) for job in clients}
    assert len(counts) == 1 and counts.pop() <= 108 // 4
    assert old.try_alloc(4 * GiB) == OUT_OF_MEMORY

    box.run("gpuslice", "stop", "old", check=True)
    assert old.process.wait(30) == -signal.SIGTERM
    assert neighbour.launch(neighbour.kernel(), MS) == neighbour.status("cuCtxSynchronize") == 0


def test_a_queued_job_queues_again_and_gets_what_it_asked_for(node):
    first = hold(node.box, "--mode isolated --memory 10G")
    options = "--name second --mode isolated --memory 8G --compute 20 --wait"
    second = start(node.box, options, stderr=subprocess.PIPE)
    assert "waiting" in second.process.stderr.readline()
    node.upgrade()

    wait_until(lambda: [entry["name"] for entry in ls(node.box)["queue"]] == ["second"])
    # The client may have started an agent in the gap, but not one after another.
    log = node.box.state_dir / "agent.log"
    assert not log.exists() or log.read_text().count(" serving ") <= 1
    first.exit()
    assert prepare(second).meminfo()[1] == 8 * GiB
    assert spin_for(second, 100) > least_seconds(100, 20)


def without_new_keys(today, released):
    if not isinstance(released, dict):
        return today
    return {key: without_new_keys(today[key], value) for key, value in released.items()}


def test_a_lease_outlasts_the_upgrade_and_its_processes_until_it_is_released(node):
    box = node.box
    request = {
        "key": "slurm-7",
        "name": "slurm-7",
        "demand": {"memory": 4 * GiB, "mode": "isolated"},
        "lease": {"uid": os.getuid(), "gid": os.getgid()},
        "labels": {"job": "7"},
    }
    granted = call(box, "acquire", request=request)["slice"]
    variables = {"LD_PRELOAD": node.prefix / QUOTA_LIBRARY, "GPUSLICE_SLICE": granted["directory"]}
    old = box.job(env=variables).init()
    node.upgrade()

    for reply in (call(box, "lookup", key="slurm-7"), call(box, "acquire", request=request)):
        assert without_new_keys(reply["slice"], granted) == granted
    assert_one_cap_of_4_gib(old, node.new_process_of(old).init())
    old.exit()
    assert gpu(box)["memory_granted"] == 4 * GiB
    assert call(box, "release", key="slurm-7")["type"] == "done"
    wait_until(lambda: gpu(box)["memory_granted"] == 0, "the lease to end")


def test_the_history_is_kept(node):
    job = hold(node.box, "--name done --mode isolated --memory 2G").init()
    job.alloc(GiB)
    job.exit()
    wait_until(lambda: slices(node.box, "--all")["done"]["state"] == "ended")
    before = slices(node.box, "--all")["done"]
    node.upgrade()
    after = slices(node.box, "--all")["done"]
    assert before["gpus"][0].items() <= after["gpus"][0].items()
    assert {**before, "gpus": None}.items() <= {**after, "gpus": None}.items()
