"""Ranks that wait for each other, neighbours that die or stop, and a page that is damaged."""

import os
import random
import signal
import subprocess
from pathlib import Path

import pytest
from pace.paced import MS, books, in_slice, least_seconds, limited, new_stream, spin_for
from support import require, wait_until

NOT_READY = 600


def turn_page(directory: Path) -> Path:
    require(not os.path.exists("/tmp/vgpulock"), "this machine's jobs share HAMi's directory")
    return wait_until(lambda: next(directory.glob("gpuslice-turns-GPU-*"), None))


@pytest.mark.parametrize("synchronise", [False, True])
@pytest.mark.parametrize("second_gpu", [0, 1])
def test_ranks_that_wait_for_each_other_finish(machine, tmp_path, second_gpu, synchronise):
    node = machine(gpus="2x16GiB")
    ranks = [limited(node, tmp_path / "job", 40, device) for device in (0, second_gpu)]
    for number, rank in enumerate(ranks):
        rank.send(
            "for _ in range(30):\n"
            f"    launch(spin, {(1 + number) * MS})\n"
            "    launch(meet, 1, 2)\n"
            f"    if {synchronise}: must('cuCtxSynchronize')\n"
            "call('cuCtxSynchronize')"
        )
    assert [rank.receive(120) for rank in ranks] == [(0,), (0,)]


def test_ranks_in_separate_jobs_finish(machine, tmp_path):
    node = machine()
    ranks = [limited(node, tmp_path / name, 50) for name in "ab"]
    for rank in ranks:
        rank.send("for _ in range(4): launch(meet, 1, 2)\ncall('cuCtxSynchronize')")
    assert [rank.receive(120) for rank in ranks] == [(0,), (0,)]


def test_a_job_deep_in_debt_still_launches_what_its_running_kernel_waits_for(machine):
    job = in_slice(machine(), "job", "--compute", "1%")
    first, second = new_stream(job), new_stream(job)
    job.eval(f"launch(meet, 1, 2, stream={first}); time.sleep(0.3)")
    wait_until(lambda: books(job)["balance"] < -100 * MS, "the job to be in debt")
    assert job.launch(job.meet, 1, 2, stream=second) == 0
    assert job.status("cuCtxSynchronize") == 0


def test_a_thread_can_queue_behind_a_kernel_that_it_releases_later(machine, tmp_path):
    job = limited(machine(), tmp_path / "job", 50)
    first, second = new_stream(job), new_stream(job)
    job.eval(f"launch(meet, 1, 2, stream={first})")
    job.eval(f"for _ in range(40): launch(spin, 1000, stream={first})")
    assert job.status("cuStreamQuery", first) == NOT_READY
    assert job.launch(job.meet, 1, 2, stream=second) == 0
    assert job.status("cuCtxSynchronize") == 0


def test_a_stream_that_waits_for_the_host_does_not_lift_the_limit(machine, tmp_path):
    job = limited(machine(), tmp_path / "job", 10)
    blocked, live = new_stream(job), new_stream(job)
    job.eval(
        "libc, gate = ctypes.CDLL(None), ctypes.create_string_buffer(64)\n"
        "libc.sem_init(gate, 0, 0)\n"
        "wait = ctypes.cast(libc.sem_wait, ctypes.c_void_p).value\n"
        f"must('cuLaunchHostFunc', {blocked}, wait, ctypes.addressof(gate))\n"
        f"launch(meet, 1, 1, stream={blocked})\n"
        "time.sleep(0.3)"
    )
    taken = job.eval(
        "began = time.monotonic()\n"
        f"for _ in range(50): launch(spin, {2 * MS}, stream={live})\n"
        f"must('cuStreamSynchronize', {live})\n"
        "libc.sem_post(gate)\n"
        "time.monotonic() - began"
    )
    assert taken > least_seconds(100, 10)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, None])
def test_a_holder_that_dies_stops_or_never_finishes_holds_up_nobody(machine, tmp_path, fate):
    node = machine()
    holder, neighbour = (limited(node, tmp_path / name, 50) for name in "ab")
    pid = holder.pid
    holder.eval("launch(meet, 1, 2)")
    if fate:
        os.kill(pid, fate)
    # Forty turns: were the holder waited for until the last resort, each would take 5 s.
    step = f"lambda: (launch(spin, {MS}), must('cuCtxSynchronize'), time.sleep(0.005))"
    assert neighbour.eval(f"seconds(40, {step})") < 40


@pytest.mark.parametrize("damage", ["garbage", "truncation", "removal"])
def test_a_damaged_page_neither_crashes_nor_wedges_nor_unlimits(machine, tmp_path, damage):
    node = machine()
    jobs = [limited(node, tmp_path / name, 10) for name in "ab"]
    for job in jobs:
        spin_for(job, 2)
        job.send(f"seconds(100, lambda: launch(spin, {2 * MS}))")
    page = turn_page(tmp_path)
    generator = random.Random(1)
    with open(page, "r+b", buffering=0) as file:
        while not all(job.answered(0.002) for job in jobs):
            if damage == "garbage":
                os.pwrite(file.fileno(), generator.randbytes(16384), 0)
            elif damage == "truncation":
                file.truncate(0)
            else:
                page.unlink(missing_ok=True)
    for job in jobs:
        assert job.receive() > least_seconds(200, 10) / 2  # Each may take the other to be unpaced.
        assert job.exit() == 0


def test_without_a_page_the_limit_holds_and_the_job_is_told(machine, tmp_path):
    node = machine()
    spin_for(limited(node, tmp_path / "first", 50), 2)
    page = turn_page(tmp_path)
    page.unlink()
    victim = tmp_path / "victim"
    victim.write_text("unchanged")
    page.symlink_to(victim)

    job = limited(node, tmp_path / "second", 20, stderr=subprocess.PIPE)
    assert spin_for(job, 100) > least_seconds(100, 20)
    assert job.exit() == 0
    assert f"cannot open {page}" in job.process.stderr.read()
    assert victim.read_text() == "unchanged"


def test_a_file_that_takes_the_pages_descriptor_is_not_written_to(machine, tmp_path):
    job = limited(machine(), tmp_path / "job", 20, stderr=subprocess.PIPE)
    spin_for(job, 2)
    page = turn_page(tmp_path)
    (number,) = (fd.name for fd in Path(f"/proc/{job.pid}/fd").iterdir() if fd.readlink() == page)
    results = tmp_path / "results"
    results.write_text("unchanged")
    job.eval(f"os.dup2(os.open({str(results)!r}, os.O_RDWR), {number})")
    assert spin_for(job, 100) > least_seconds(100, 20)
    assert job.exit() == 0
    assert results.read_bytes() == b"unchanged"
    assert f"closed descriptor {number}" in job.process.stderr.read()
