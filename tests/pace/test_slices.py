"""Pacing in slices that the agent has granted."""

import select
import struct
import subprocess

from pace.paced import MS, books, has_pacer_thread, in_slice, least_seconds, prepare, spin_for
from support import wait_until
from support.agent import call


def measured_compute(machine, name):
    """The pacer's own figure: a query by name does not ask NVML for one."""
    return call(machine, "query", name=name)["slices"][0]["gpus"][0].get("compute_used")


def test_compute_is_a_ceiling(machine):
    job = in_slice(machine(), "job", "--compute", "20%")
    assert spin_for(job, 100) > least_seconds(100, 20)


def test_with_burst_a_lone_job_is_not_held_to_its_share(machine):
    job = in_slice(machine(), "job", "--compute", "1%", "--burst")
    assert spin_for(job, 400) < least_seconds(400, 1) / 2


def test_a_lower_limit_reaches_a_process_that_was_not_paced(machine):
    node = machine()
    job = in_slice(node, "job")
    spin_for(job, 10)
    node.run("gpuslice", "set", "job", "--compute", "20%", check=True)
    assert spin_for(job, 100) > least_seconds(100, 20)


def test_a_higher_limit_reaches_a_launch_that_is_being_held(machine):
    node = machine()
    job = in_slice(node, "job", "--compute", "1%")
    job.send(f"seconds(200, lambda: launch(spin, {2 * MS}))")
    wait_until(lambda: node.inspect()["gpus"][0]["busy_ns"] > 10 * MS)
    node.run("gpuslice", "set", "job", "--compute", "90%", check=True)
    assert job.receive() < least_seconds(400, 1) / 2


def test_a_job_with_no_limit_takes_turns_only_once_a_guarantee_arrives(machine):
    node = machine()
    unlimited = in_slice(node, "unlimited")
    spin_for(unlimited, 20)
    assert not measured_compute(node, "unlimited")

    in_slice(node, "guaranteed", "--compute", "50%")
    wait_until(lambda: spin_for(unlimited, 20) and measured_compute(node, "unlimited"))


def test_the_limit_outlives_the_page(machine):
    node = machine()
    job = in_slice(node, "job", "--compute", "20%")
    spin_for(job, 2)
    (page,) = (path for path in node.state_dir.rglob("GPU-*") if path.is_file())
    page.write_bytes(b"")
    assert spin_for(job, 100) > least_seconds(100, 20)
    wait_until(lambda: page.stat().st_size > 0, "the page to be written again")


def test_the_pacer_stops_before_exit_handlers_that_came_with_the_context(machine):
    job = in_slice(machine(), "job", "--compute", "50%")
    job.eval(
        "@ctypes.CFUNCTYPE(None, ctypes.c_void_p)\n"
        "def tear_down(_):\n"
        "    print((True, 'tearing down'), flush=True)\n"
        "    os.read(0, 1)\n"
        "ctypes.CDLL(None).__cxa_atexit(tear_down, None, None)"
    )
    spin_for(job, 10)
    wait_until(lambda: has_pacer_thread(job))
    assert job.eval("ctypes.CDLL(None).exit(0)") == "tearing down"
    wait_until(lambda: not has_pacer_thread(job))
    assert job.exit() == 0


def test_a_guarantee_is_still_announced_while_nvml_hangs(machine):
    node = machine()
    job = in_slice(node, "job", "--compute", "20%")
    (page,) = (path for path in node.state_dir.rglob("GPU-*") if path.is_file())
    node.run("gpuslice-sim", "set", "nvml_hangs=1", check=True)
    spin_for(job, 100)
    page.write_bytes(b"")
    spin_for(job, 300)
    (guaranteed_until,) = struct.unpack_from("8xq", page.read_bytes())
    node.run("gpuslice-sim", "set", "nvml_hangs=0", check=True)
    assert guaranteed_until != 0


def test_a_job_with_no_limit_is_told_if_guarantees_leave_it_nothing(machine):
    node = machine()
    starved = in_slice(node, "starved", stderr=subprocess.PIPE)
    whole = in_slice(node, "whole", "--compute", "100%")
    wait_until(lambda: spin_for(starved, 2) and books(starved)["busy"], "it to take turns")
    whole.send(f"while True: launch(spin, {20 * MS})")
    starved.send(f"while True: launch(spin, {MS})")
    assert select.select([starved.process.stderr], [], [], 50)[0]
    assert 'slice "starved" is getting almost no time' in starved.process.stderr.readline()
    assert books(starved)["held"] > 2000 * MS


def test_a_process_beyond_those_that_an_overlapping_job_declared_is_told(machine):
    node = machine()
    run = ("gpuslice", "run", "--memory", "4G", "--compute", "50%", "--mode", "overlap")
    first = prepare(node.job(*run, "--processes", "2", "--", stderr=subprocess.PIPE))
    variables = first.eval("dict(os.environ)")
    second, third = (prepare(node.job(env=variables, stderr=subprocess.PIPE)) for _ in range(2))
    assert [job.exit() for job in (third, second, first)] == [0, 0, 0]
    assert first.process.stderr.read() == second.process.stderr.read() == ""
    assert "has 3 processes on one GPU but declared 2" in third.process.stderr.read()
