"""Hooks that run twice, out of order or not at all, and faults of jobs and of the node."""

import contextlib
import ctypes
import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest
from slurm.cluster import ALICE, BOB
from support import ROOT, GiB, wait_until

PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
ONE_GPU = {"gpus": 1, "gres": "Name=gpu Type=sim File={dir}/nvidia0"}
OUT_OF_MEMORY = 2


def mps(gpu, percentage, restarts=0):
    return {"SLURM_JOB_GPUS": gpu, PERCENTAGE: percentage, "SLURM_JOB_RESTART_COUNT": restarts}


def miss_the_epilog(node, *request):
    node.set_hook("epilog", "true")
    job_id = node.srun(*request, "printenv", "SLURM_JOB_ID").stdout.strip()
    node.wait_for_end(job_id)
    node.set_hook("epilog")
    assert job_id in node.slices()


def test_hooks_that_run_twice_at_once_change_nothing(cluster):
    node = cluster()
    twice = "$HOOK & $HOOK && wait $! && $HOOK"
    node.set_hook("prolog", twice)
    node.set_hook("epilog", twice)
    job = node.job("--gres=mps:60").init()
    assert list(node.slices()) == [job.id]
    job.exit()
    node.wait_for_end()
    assert (node.slices(), node.node_state()) == ({}, "idle")


def test_a_running_job_survives_a_stray_prolog_or_epilog(cluster):
    node = cluster()
    job = node.job("--gres=mps:60").init()
    before = node.slices()[job.id]["started"]
    for hook in ("epilog", "prolog"):
        assert node.hook(hook, job.id, **mps(0, 60)).returncode == 0
    after = node.slices()[job.id]
    assert (after["started"], after["state"]) == (before, "running")


def test_an_epilog_with_no_prolog_harms_nobody(cluster):
    node = cluster()
    job = node.job("--gres=mps:50").init()
    node.cancel(node.allocate("--gres=mps:50"))
    assert (list(node.slices()), node.node_state()) == ([job.id], "mix")
    assert job.try_alloc(GiB) == 0


def test_a_requeued_job_gets_a_new_slice_even_if_its_epilog_was_missed(cluster):
    node = cluster()
    job_id = node.sbatch("printenv GPUSLICE_SLICE; sleep 600", "--gres=mps:60")
    wait_until(lambda: node.output(job_id), "the first run")
    node.set_hook("epilog", "true")
    node.run("scontrol", "requeue", job_id)
    wait_until(lambda: node.run("squeue", "-h", "-o%t").stdout == "PD\n", "the requeueing")
    time.sleep(1)  # Slurm refuses a run that starts in the second in which the last one ended.
    node.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    wait_until(lambda: node.output(job_id).count("/run/gpuslice") == 2, "the second run", 60)
    first, second = (line for line in node.output(job_id).splitlines() if line.startswith("/run"))
    assert [node.path(first).exists(), node.path(second).exists()] == [False, True]


def test_a_late_epilog_of_an_earlier_run_spares_the_next_runs_slice(cluster):
    node = cluster()
    node.hook("prolog", 7, **mps(0, 60))
    node.hook("prolog", 7, **mps(3, 20, restarts=1))
    node.hook("epilog", 7, **mps(0, 60))
    (grant,) = node.slices()["7"]["gpus"]
    assert (grant["uuid"], grant["compute_limit"]) == (node.gpu(3)["uuid"], 20)
    node.hook("epilog", 7, **mps(3, 20, restarts=1))
    assert node.slices() == {}


@pytest.mark.parametrize(("dead", "next_job"), [("gpu:1", "mps:10"), ("mps:10", "gpu:1")])
def test_a_grant_that_no_epilog_released_makes_way(cluster, dead, next_job):
    node = cluster(**ONE_GPU)
    miss_the_epilog(node, f"--gres={dead}")
    job = node.job(f"--gres={next_job}", uid=BOB)
    assert list(node.slices()) == [job.id]


def test_a_dead_jobs_lease_stops_standing_when_slurm_gives_its_room_to_another(cluster):
    node = cluster()

    def standing_after_prolog(job_id, **variables):
        node.hook("prolog", job_id, **variables)
        notes = node.path("/run/gpuslice/standing-leases").glob("slurm-*")
        return {int(note.name.removeprefix("slurm-")) for note in notes}

    node.hook("prolog", 1, **mps(1, 100))
    node.hook("prolog", 2, **mps(0, 60))
    assert standing_after_prolog(3, **mps(0, 40)) == {1, 2, 3}
    assert standing_after_prolog(4, **mps(0, 41)) == {1, 3, 4}
    assert standing_after_prolog(5, SLURM_JOB_GPUS=0) == {1, 5}
    assert standing_after_prolog(6, **mps(0, 1)) == {1, 6}


def test_reclaiming_spares_a_running_job_and_one_that_is_between_steps(cluster):
    node = cluster(**ONE_GPU)
    running = node.job("--gres=mps:20").init()
    resting = node.allocate("--gres=mps:40")
    node.srun(f"--jobid={resting}", "true")
    miss_the_epilog(node, "--gres=mps:40")
    newcomer = node.job("--gres=mps:40").init()
    step = node.job(f"--jobid={resting}").init()
    assert node.slices().keys() == {running.id, newcomer.id, resting}
    assert [step.try_alloc(5 * GiB), step.try_alloc(2 * GiB)] == [0, OUT_OF_MEMORY]
    assert running.try_alloc(2 * GiB) == 0


def test_with_the_manuals_limits_no_user_can_take_the_room_of_a_job_between_steps(cluster):
    manual = (ROOT / "docs/guides/slurm.md").read_text()
    node = cluster(agent=re.search("limits: .*", manual)[0], **ONE_GPU)
    resting = node.allocate("--gres=mps:60")
    node.srun(f"--jobid={resting}", "true")
    wait_until(lambda: node.hook("epilog", 99, **mps(0, 10)) and not node.slices(), "reclaiming")
    take = ["gpuslice", "run", "--gpu=11", "--share=1/2", "true"]
    assert node.srun(*take, uid=BOB, check=False).returncode == 125
    node.run(*take)
    assert node.job(f"--jobid={resting}").init().try_alloc(8 * GiB) == 0


def test_a_dead_grant_goes_at_a_later_hook_even_if_nobody_needs_its_room(cluster):
    node = cluster()
    miss_the_epilog(node, "--gres=mps:10")
    with socket.socket(socket.AF_UNIX) as left_by_a_killed_stepd:
        left_by_a_killed_stepd.bind(str(node.dir / "spool-n1/n1_1.0"))
    wait_until(lambda: node.hook("epilog", 99, **mps(5, 10)) and not node.slices(), "reclaiming")


def test_a_user_can_renew_only_their_own_standing_lease_and_only_as_it_stands(cluster):
    node = cluster()
    node.hook("prolog", 7, **mps(0, 10))
    note = node.path("/run/gpuslice/standing-leases/slurm-7").read_text()
    node.hook("epilog", 7, **mps(0, 10))
    node.path("/run/gpuslice/standing-leases/slurm-7").write_text(note)
    (node.dir / "out/own").write_text(note)

    def ask(uid, key):
        call = json.loads(note)
        call["request"]["key"] = key
        call["request"]["lease"]["uid"] = uid
        call["request"]["demand"]["share"]["numerator"] = 90
        script = (
            "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]);"
            "s.send(sys.argv[2].encode() + b'\\n'); print(s.makefile().readline())"
        )
        agent = "/run/gpuslice/agent.sock"
        return node.run("python3", "-c", script, agent, json.dumps(call), uid=uid).stdout

    for uid, key in [(BOB, "slurm-7"), (ALICE, "slurm-8"), (ALICE, f"../../..{node.dir}/out/own")]:
        assert "only root may hold" in ask(uid, key)
    ask(ALICE, "slurm-7")
    assert node.slices()["7"]["gpus"][0]["compute_limit"] == 10


def test_jobs_survive_restarts_of_slurmd_and_the_agent(cluster):
    node = cluster()
    job, leaver = node.job("--gres=mps:25").init(), node.job("--gres=mps:25")
    server = node.mps_server(job)
    node.kill(node.slurmd, "TERM")
    node.start_slurmd()
    node.kill(node.agent)
    assert job.try_alloc(4 * GiB) == OUT_OF_MEMORY

    # An Epilog that gives up on the agent, and a Prolog that waits for it.
    conf = (node.dir / "slurm.conf").read_text()
    node.be_impatient()
    leaver.exit()
    node.wait_for_end(leaver.id)
    (node.dir / "slurm.conf").write_text(conf)
    node.set_hook("prolog", f"touch {node.dir}/begun; exec $HOOK")
    newcomer = node.sbatch("gpuslice-load --kernels=1", "--gres=mps:75")
    wait_until((node.dir / "begun").exists, "the Prolog")
    node.start_agent()
    node.wait_for_end(newcomer)
    assert "ran 1 kernel" in node.output(newcomer)
    assert (list(node.slices()), node.node_state()) == ([job.id], "mix")
    assert (node.mps_server(job), job.try_alloc(GiB)) == (server, 0)


@pytest.mark.parametrize("ending", ["CANCELLED", "TIMEOUT"])
def test_mps_that_slurm_wedges_is_replaced_and_its_victims_are_named(cluster, ending):
    node = cluster()
    node.set("mps_kill_wedges=1")
    victim, cancelled = (node.job("--gres=mps:30", "--time=10").init() for _ in range(2))
    wedged = node.mps_server(victim)
    assert cancelled.launch(cancelled.kernel(), 600 * 10**9) == 0
    if ending == "CANCELLED":
        node.run("scancel", cancelled.id)
    else:
        node.run("scontrol", "update", f"JobId={cancelled.id}", "EndTime=now")
        node.path("/run/skip-ahead").touch()  # See skip_ahead.c.
    node.wait_for_end(cancelled.id)
    assert f"JobState={ending}" in node.run("scontrol", "show", "job", cancelled.id).stdout

    newcomer = node.job("--gres=mps:30").init()
    assert node.mps_server(newcomer) not in (None, wedged)
    assert "MPS failed under it" in node.slices()[victim.id]["warnings"][0]
    assert f"affected jobs: slurm-{victim.id}" in node.log("gpusliced")
    told = node.srun(f"--jobid={victim.id}", "--overlap", "gpuslice-load", "--kernels=1").stdout
    assert f"slurm-{victim.id}: MPS failed under it" in told
    assert node.node_state() == "mix"


def test_a_lost_gpu_drains_the_node_with_a_reason_and_spares_running_jobs(cluster):
    node = cluster()
    bystander = node.job("--gres=mps:100").init()
    node.be_impatient()
    node.set("gpu_lost.10=1")
    assert node.srun("--gres=mps:10", "true", check=False).returncode != 0
    assert node.node_state().startswith("drng")
    assert node.drain_reason().startswith(f"gpuslice: GPU 10 ({node.gpu(1)['uuid']}): ")
    assert bystander.try_alloc(GiB) == 0


def test_a_gpu_that_stops_answering_under_a_job_drains_the_node_as_the_job_ends(cluster):
    node = cluster()
    job = node.job("--gres=gpu:1")
    node.be_impatient()
    node.set("nvml_hangs.11=1")
    assert job.exit() == 0
    node.wait_for_end()
    assert node.node_state() == "drain"
    assert "does not answer" in node.drain_reason()


@contextlib.contextmanager
def unkillable(node, pid):
    """A tracer that never lets a process past its exit holds it as a stuck driver would."""
    seize, stop_at_exit, detach = 0x4206, 0x40, 17
    namespace = os.readlink(node.path("/proc/1/ns/pid"))

    def is_it(path):
        with contextlib.suppress(OSError):
            inner = (path / "status").read_text().split("NSpid:")[1].splitlines()[0].split()[-1]
            return inner == str(pid) and os.readlink(path / "ns/pid") == namespace

    (outer,) = (int(path.name) for path in Path("/proc").glob("[0-9]*") if is_it(path))
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(seize, outer, None, ctypes.c_long(stop_at_exit)) == 0
    try:
        yield
    finally:
        os.kill(outer, 9)
        os.waitpid(outer, 0)
        ptrace(detach, outer, None, None)


def test_mps_that_survives_being_killed_drains_the_node(cluster):
    node = cluster(**ONE_GPU)
    node.srun("--gres=mps:10", "true")
    node.wait_for_end()
    node.be_impatient()
    with unkillable(node, node.mps_servers()[0]):
        assert node.srun("--gres=gpu:1", "true", check=False).returncode != 0
        node.wait_for_end()
    assert node.node_state() == "drain"
    assert node.drain_reason().startswith("gpuslice: GPU 11")
    assert "MPS" in node.drain_reason()


def start_stray_process(node, job_id, env):
    """The PID of a process in the job's slice that Slurm knows nothing of."""
    load = ["gpuslice-load", "--kernels=6000", "--kernel-time=100ms"]
    node.popen(*load, uid=ALICE, env=env, stdout=subprocess.DEVNULL)
    return wait_until(lambda: node.slices()[job_id]["pids"], "the process")[0]


def leave_a_process_behind(node):
    job_id = node.allocate("--gres=mps:60")
    pid = start_stray_process(node, job_id, node.environment(f"--jobid={job_id}"))
    node.cancel(job_id)
    return pid


def test_a_process_that_outlives_its_job_is_ended_when_its_room_is_needed(cluster):
    node = cluster(**ONE_GPU)
    pid = leave_a_process_behind(node)
    beside = node.job("--gres=mps:20", uid=BOB)
    assert node.slices()["1"]["pids"] == [pid]
    newcomer = node.job("--gres=mps:60", uid=BOB)
    assert node.slices().keys() == {beside.id, newcomer.id}


def test_a_process_outside_any_step_is_ended_only_once_its_jobs_run_is_over(cluster):
    node = cluster(**ONE_GPU)
    node.be_impatient()
    node.hook("prolog", 7, **mps(0, 50))
    told = node.hook("taskprolog", 7, CUDA_VISIBLE_DEVICES=0).stdout
    pid = start_stray_process(node, "7", dict(re.findall(r"export (\w+)=(.*)", told)))
    for job_id in (8, 9):  # Job 7 has no step, and any one of the three might be the dead one.
        node.hook("prolog", job_id, **mps(0, 50))
    assert node.slices()["7"]["pids"] == [pid]
    node.hook("prolog", 7, **mps(0, 60, restarts=1))
    wait_until(lambda: not node.path(f"/proc/{pid}").exists(), "the first run's process to end")


def test_a_process_that_survives_being_killed_drains_the_node_and_fails_no_more_jobs(cluster):
    node = cluster(agent="stopGrace: 100ms", **ONE_GPU)
    pid = leave_a_process_behind(node)
    node.be_impatient()
    with unkillable(node, pid):
        assert node.srun("--gres=mps:60", "true", uid=BOB, check=False).returncode != 0
        node.wait_for_end()
    assert node.node_state() == "drain"
    reason = f"gpuslice: slurm-1 has ended, but its process {pid} will not leave GPU 11"
    assert node.drain_reason() == reason


def test_a_node_with_no_agent_runs_jobs_without_gpus_and_is_drained_by_one_with(cluster):
    node = cluster()
    node.be_impatient()
    node.kill(node.agent, "TERM")
    node.srun("true")
    assert node.srun("--gres=mps:10", "true", check=False).returncode != 0
    node.wait_for_end()
    assert node.node_state() == "drain"
    assert node.drain_reason() == "gpuslice: no agent is running at /run/gpuslice"


def test_a_node_that_shares_no_gpu_needs_no_agent(cluster):
    node = cluster("shard", shares=0)
    node.be_impatient()
    node.kill(node.agent, "TERM")
    assert node.environment("--gres=gpu:1", env={PERCENTAGE: 30})[PERCENTAGE] == "30"
    node.wait_for_end()
    assert node.node_state() == "idle"
    assert "no agent" not in node.log("slurmd")


def test_a_gpu_that_the_driver_does_not_have_drains_the_node(cluster):
    node = cluster()
    assert node.hook("prolog", 7, SLURM_JOB_GPUS=12).returncode == 1
    assert "Slurm's GPU 12 matches none" in node.drain_reason()


def test_a_job_with_no_room_fails_alone_and_its_user_is_told_why(cluster):
    node = cluster(**ONE_GPU)
    node.be_impatient()
    outsider = node.popen("gpuslice", "run", "--gpu=11", "--share=1/2", "sleep", 600, uid=BOB)
    wait_until(node.slices, "the outsider")
    result = node.srun("--gres=mps:60", "echo", "started", check=False)
    assert result.returncode != 0
    assert result.stdout.startswith("gpuslice: job 1 cannot have its GPU: ")
    assert "no room" in result.stdout
    assert "started" not in result.stdout
    node.srun("--gres=mps:40", "true")
    assert outsider.poll() is None


def test_a_share_is_refused_and_not_left_unlimited_when_prolog_has_not_run(cluster):
    node = cluster()
    node.set_hook("prolog", "true")
    result = node.srun("--gres=mps:10", "true", check=False)
    assert result.returncode != 0
    assert "has not run as its Prolog" in result.stdout
    node.srun("--gres=gpu:1", "true")


def test_bad_input_fails_its_job_and_not_the_node(cluster):
    node = cluster()
    cases = [
        (mps("0;1", 10), "not a list of GPUs"),
        (mps("1,,2", 10), "not a list of GPUs"),
        (mps("-1", 10), "not a list of GPUs"),
        ({"SLURM_JOB_GPUS": "1,1"}, "not a list of GPUs"),
        (mps("0,1", 10), "several GPUs"),
        (mps(0, 150), "not a fraction"),
        (mps(0, 0), "not a fraction"),
        (mps(0, "x"), "not a fraction"),
        ({**mps(0, 10), "SLURM_JOB_UID": "alice"}, "SLURM_JOB_UID"),
    ]
    for variables, complaint in cases:
        assert node.hook("prolog", 7, **variables).returncode == 0
        task = node.hook("taskprolog", 7, CUDA_VISIBLE_DEVICES=0)
        assert task.returncode == 1
        assert task.stdout.startswith("print gpuslice: ")
        assert complaint in task.stdout
    assert node.hook("taskprolog", 7).returncode == 0  # A step with no GPU.
    node.hook("epilog", 7, **mps(0, 10))
    assert node.hook("taskprolog", 7, CUDA_VISIBLE_DEVICES=0).returncode == 0
    assert (node.slices(), node.node_state()) == ({}, "idle")


def test_run_by_hand_it_says_what_it_is_for(cluster):
    result = cluster().run("gpuslice-slurm", check=False)
    assert result.returncode == 1
    assert "doctor --slurm" in result.stderr


def test_a_shard_job_whose_size_cannot_be_learned_fails_alone(cluster):
    node = cluster("shard")
    node.replace_scontrol("echo 'Unable to contact slurm controller' >&2; exit 1")
    result = node.srun("--gres=shard:1", "true", check=False)
    assert result.returncode != 0
    assert "Unable to contact slurm controller" in result.stdout
    node.wait_for_end()
    assert node.node_state() == "idle"


def test_a_scontrol_that_hangs_fails_the_job_before_slurms_timeout_drains_the_node(cluster):
    node = cluster("shard", conf="PrologEpilogTimeout=12\n")
    node.replace_scontrol("exec /bin/sleep 600")
    result = node.srun("--gres=shard:1", "true", check=False)
    assert result.returncode != 0
    assert "'scontrol show job' did not answer" in result.stdout
    node.wait_for_end()
    assert node.node_state() == "idle"
