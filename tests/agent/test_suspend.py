"""Suspending with the real library and driver calls. The agent's rules are in tests/unit/agent."""

import os
import re
import signal
import struct
import subprocess

import pytest
from support import GiB, MiB, Out, require_root, wait_until
from support.agent import Agent, agent_pid, call, hold, kill, run, slices, start

UNAVAILABLE = 46
# What a library has from cuGetExportTable is like this: the address of the driver itself.
PRIVATE_CALL = """
libc = ctypes.CDLL(None)
libc.dlvsym.restype = ctypes.c_void_p
dlsym = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(
    libc.dlvsym(None, b"dlsym", b"GLIBC_2.34"))
private = ctypes.CFUNCTYPE(ctypes.c_int)(dlsym(library("cu")._handle, b"cuCtxSynchronize"))
"""


def sleeper(box, options="--suspendable", **how):
    """A job with a GiB of sevens, in a slice of most of the GPU."""
    job = hold(box, f"--name job --memory 12G {options}", **how).init()
    job.address = job.alloc(GiB)
    job.ok("cuMemsetD8_v2", job.address, 7, GiB)
    return job


def beside(box, job):
    return box.job(env=job.eval("dict(os.environ)"))


def listed(box):
    return next(entry for entry in call(box, "query")["slices"] if entry["name"] == "job")


def checkpoints(box):
    return {p["pid"]: p["checkpoint"] for p in box.inspect()["processes"] if "checkpoint" in p}


def displace(box):
    """Another job needs the room for a moment."""
    run(box, "--memory 12G --mode isolated --wait", check=True)
    assert listed(box)["state"] == "suspended"


def refusal_to_suspend(box):
    result = box.run("gpuslice", "suspend", "job")
    assert (result.returncode, result.stdout) == (1, ""), result
    wait_until(lambda: listed(box)["state"] == "running" and not checkpoints(box), "it to run on")
    return result.stderr


@pytest.mark.parametrize("lock_awaits", ["work", "calls"])
def test_all_of_a_busy_jobs_processes_go_and_come_back(machine, lock_awaits):
    box = machine(gpus="2x16GiB", checkpoint_linger="200ms", checkpoint_lock_awaits=lock_awaits)
    job = sleeper(box, "--suspendable --gpus 2 --compute 50")
    worker = beside(box, job).init(1)
    worker.send(f"""
import select
while not select.select([0], [], [], 0)[0]:
    assert call("cuLaunchKernel", {worker.kernel()}, 1, 1, 1, 1, 1, 1, 0, 0, [10**6], None) == (0,)
    assert call("cuCtxSynchronize") == (0,)""")
    held = box.held(0), box.held(1)
    assert "suspended, with 1.5" in box.run("gpuslice", "suspend", "job", check=True).stdout
    assert list(checkpoints(box).values()) == ["checkpointed"] * 2
    assert slices(box)["job"]["mode"] == "isolated"
    assert "job: suspended" in box.run("gpuslice", "ls").stdout

    other = hold(box, "--gpu 0").init()
    other.alloc(15 * GiB)
    job.start("cuMemcpyDtoH_v2", Out("B"), job.address + GiB - 1, 1)
    assert "is taken whole" in box.run("gpuslice", "resume", "job").stderr
    resume = box.popen("gpuslice", "resume", "job", "--wait", stdout=subprocess.DEVNULL)
    wait_until(lambda: call(box, "query")["queued"], "the resume to queue")
    assert not job.answered()
    other.process.kill()
    assert resume.wait(60) == 0
    assert job.receive() == (0, 7)
    assert (box.held(0), box.held(1)) == held
    assert job.try_alloc(11 * GiB) == 2, "the cap still holds"
    assert worker.exit() == 0


def test_a_call_wakes_the_job_however_it_reaches_the_driver(machine):
    box = machine()
    job = sleeper(box, "--suspend-idle 50ms")
    read = Out("B"), job.address, 1
    job.eval("""
copy = find("cuMemcpyDtoH", version=12000)
from concurrent.futures import ThreadPoolExecutor""")
    ways = [
        lambda: job.ok("cuMemcpyDtoH_v2", *read) == 7,
        lambda: job.ok("cuMemcpyDtoH_v2", *read, linked=True) == 7,
        lambda: job.eval(f"copy(marshal({read[0]!r}), marshal({job.address}), marshal(1))") == 0,
        lambda: job.ok("cuMemAlloc_v2", Out(), MiB, linked=True),
        lambda: job.ok("cuDeviceGetCount", Out("i")) == 1,
        lambda: job.eval("set(ThreadPoolExecutor(8).map(call, ['cuInit'] * 8, [0] * 8))") == {(0,)},
        lambda: beside(box, job).init().exit() == 0,
    ]
    for number, way in enumerate(ways):
        displace(box)
        assert way(), number
    assert listed(box)["suspensions"] == len(ways)


def test_a_private_call_wakes_the_job_even_if_it_is_made_during_the_checkpoint(machine):
    box = machine(checkpoint_time="1s")
    job = sleeper(box, "--suspend-idle 50ms")
    job.eval(PRIVATE_CALL)
    other = start(box, "--memory 12G --mode isolated --wait")
    wait_until(lambda: checkpoints(box), "the lock")
    job.send("private()")
    assert other.exit() == 0
    assert job.receive() == 0
    displace(box)
    assert job.eval("private()") == 0


def test_arguments_pass_through_the_gate_unchanged(machine):
    """One of these has the longest list that the simulator reads, and one a structure by value."""
    box = machine()
    job, exporter = sleeper(box), box.job().init()
    assert job.launch(job.kernel(), 3_000_000) == 0
    job.ok("cuCtxSynchronize")
    (own,) = (p for p in box.inspect()["processes"] if p["pid"] == job.pid)
    assert own["gpus"][0]["gpu_time_ns"] == 3_000_000
    handle = exporter.ok("cuIpcGetMemHandle", Out("64s"), exporter.alloc(MiB))
    job.eval(f"""
class Handle(ctypes.Structure): _fields_ = [("words", ctypes.c_uint64 * 8)]
assert call("cuIpcOpenMemHandle_v2", {Out()!r}, Handle.from_buffer_copy({handle!r}), 1)[0] == 0""")
    assert "has used CUDA IPC" in refusal_to_suspend(box)


def test_asking_is_not_work_but_a_long_kernel_is(machine):
    box = machine()
    job = sleeper(box, "--suspend-idle 300ms")
    wait_until(lambda: job.meminfo() and listed(box)["idle_seconds"] > 0.5, "it to count as idle")
    job.launch(job.kernel(), 3600 * 10**9)
    wait_until(lambda: listed(box)["idle_seconds"] > 0.5, "it to seem idle")
    assert "no room" in run(box, "--memory 12G").stderr
    assert listed(box)["suspensions"] == 0


def test_work_that_waits_for_a_held_call_does_not_keep_a_job_from_halting(machine):
    box = machine()
    job = sleeper(box)
    meet, streams = job.kernel("sim_meet"), [job.ok("cuStreamCreate", Out(), 1) for _ in range(2)]
    assert job.launch(meet, 0, 2, stream=streams[0]) == 0
    asker = box.popen("gpuslice", "suspend", "job", stdout=subprocess.DEVNULL)
    wait_until(lambda: "locked" in checkpoints(box).values(), "the lock to be tried")
    assert job.launch(meet, 0, 2, stream=streams[1]) == 0
    assert asker.wait(60) == 0


def test_two_jobs_that_call_at_random_moments_never_hang(machine):
    box = machine()
    jobs = [hold(box, "--memory 12G --suspend-idle 1ms --wait").init() for _ in range(2)]
    for seed, job in enumerate(jobs):
        address = job.alloc(GiB)
        job.send(f"""
import random, time
dice = random.Random({seed})
for value in range(12):
    assert call("cuMemsetD8_v2", {address}, value, 8) == (0,)
    time.sleep(dice.uniform(0.05, 0.25))
    assert call("cuMemcpyDtoH_v2", {Out("B")!r}, {address}, 1) == (0, value)""")
    assert [job.receive(120) for job in jobs] == [None, None]
    assert box.inspect()["gpus"][0]["memory_peak"] < 2 * GiB


def test_what_cannot_be_checkpointed_is_refused_with_the_reason(machine):
    box = machine()
    job = sleeper(box)
    pinned = struct.pack("iiii16x", 1, 1, 1, 0)  # on device 0, to be shared by a descriptor
    uses = {
        "managed memory": lambda other: other.ok("cuMemAllocManaged", Out(), MiB, 1),
        "CUDA IPC": lambda other: other.ok("cuIpcGetMemHandle", Out("64s"), other.alloc(MiB)),
        "a shared handle": lambda other: other.ok(
            "cuMemExportToShareableHandle",
            *(Out("i"), other.ok("cuMemCreate", Out(), 2 * MiB, pinned, 0), 1, 0),
            version=12000,
        ),
        "multicast": lambda other: other.status("cuMulticastCreate", Out(), None, linked=True),
        "no checkpoints, which came with release": lambda other: None,
    }
    for reason, use in uses.items():
        box.set(driver_version=12060 if "release" in reason else 13020)
        other = beside(box, job).init()
        use(other)
        assert f"process {other.pid} " in (said := refusal_to_suspend(box)) and reason in said
        assert other.alloc(MiB) and other.exit() == 0


def test_if_one_process_cannot_go_the_others_come_back(machine):
    box = machine(checkpoint_failures=1)
    job = sleeper(box)
    others = [beside(box, job).init() for _ in range(2)]
    assert "would not checkpoint" in refusal_to_suspend(box)
    assert all(other.alloc(MiB) for other in others)
    assert job.ok("cuMemcpyDtoH_v2", Out("B"), job.address, 1) == 7


def test_too_little_host_memory_is_a_refusal(machine, tmp_path):
    require_root()
    box = machine()
    (tmp_path / "meminfo").write_text("MemAvailable: 1048576 kB\n")
    script = f"mount --bind {tmp_path}/meminfo /proc/meminfo && exec gpuslice ls"
    box.run("unshare", "--mount", "sh", "-c", script, check=True)  # It starts the agent.
    sleeper(box)
    assert "the host has 1 GiB free" in refusal_to_suspend(box)


def test_a_failed_restore_fails_the_jobs_calls_and_hangs_nothing(machine):
    box = machine(restore_failures=1)
    job = sleeper(box)
    box.run("gpuslice", "suspend", "job", check=True)
    job.start("cuCtxSynchronize")
    assert "could not bring process" in box.run("gpuslice", "resume", "job").stderr
    assert job.receive() == (UNAVAILABLE,)
    assert "CUDA error 2" in listed(box)["warnings"][0]


def test_the_command_the_agent_and_the_job_can_each_be_killed_half_way(machine, tmp_path):
    box = machine(checkpoint_time="300ms", restore_time="300ms")
    agent = Agent(box, tmp_path)
    job = sleeper(box)
    for command, during, after in (
        ("suspend", "suspending", "suspended"),
        ("resume", "resuming", "running"),
    ):
        os.kill(job.pid, signal.SIGSTOP)
        asker = box.popen("gpuslice", command, "job")
        wait_until(lambda during=during: listed(box)["state"] == during, during)
        asker.kill()
        agent.end(signal.SIGKILL)
        os.kill(job.pid, signal.SIGCONT)
        agent.start()
        wait_until(lambda after=after: listed(box)["state"] == after, after)
    assert job.ok("cuMemcpyDtoH_v2", Out("B"), job.address, 1) == 7

    box.set(checkpoint_time="100s")
    asker = box.popen("gpuslice", "suspend", "job", stderr=subprocess.PIPE)
    wait_until(lambda: "copied" in listed(box).get("waiting_for", ""), "the checkpoint to begin")
    job.process.kill()
    asker.communicate(timeout=60)
    run(box, "--memory 15G --mode isolated", check=True)


def test_a_job_that_is_stopped_while_suspended_can_still_save_its_work(machine, tmp_path):
    box = machine()
    job = sleeper(box)
    job.eval(f"""
import signal
def save(*_):
    os._exit(call("cuMemcpyDtoH_v2", {Out("B")!r}, {job.address}, 1)[1])
before = signal.signal(signal.SIGTERM, save)""")
    box.run("gpuslice", "suspend", "job", check=True)
    kill(agent_pid(box))
    assert box.run("gpuslice", "stop", "job", check=True).stdout == ""
    assert job.process.wait(60) == 7


def test_an_urgent_job_runs_at_once_and_the_other_comes_back_by_itself(machine):
    box = machine()
    job = sleeper(box, "--priority low --suspendable")
    urgent = hold(box, "--memory 15G --priority high").init()
    urgent.alloc(14 * GiB)
    assert listed(box)["waiting_for"].startswith("room (no room for 12 GiB")
    for command in "ls", "top":
        assert (
            "job: suspended, priority low, 1.29 GiB in host" in box.run("gpuslice", command).stdout
        )
    metrics = box.run("gpuslice", "metrics").stdout
    for name, value in {"suspended": 1, "waiting_for_room": 1, "priority": -1}.items():
        assert re.search(f'^gpuslice_slice_{name}{{.*slice="job".*}} {value}$', metrics, re.M)
    urgent.exit()
    assert job.ok("cuMemcpyDtoH_v2", Out("B"), job.address, 1) == 7
