"""Every way of launching is held to the limit, and pacing changes nothing else."""

import pytest
from pace.paced import (
    GLOBAL,
    MS,
    RELAXED,
    THREAD_LOCAL,
    books,
    graph_of,
    hami_variables,
    has_pacer_thread,
    in_slice,
    launch_config,
    least_seconds,
    limited,
    new_stream,
    prepare,
    spin_for,
)
from support import BUILD, Out, wait_until

ONE_THREAD = (1, 1, 1, 1, 1, 1, 0)
PATHS = {
    "cuLaunchKernel": lambda job: (job.spin, *ONE_THREAD, 0, [2 * MS], None),
    "cuLaunchCooperativeKernel": lambda job: (job.spin, *ONE_THREAD, 0, [2 * MS]),
    "cuLaunchKernelEx": lambda job: (launch_config(), job.spin, [2 * MS], None),
    "cuGraphLaunch": lambda job: (graph_of(job, 2 * MS), 0),
}


@pytest.mark.parametrize("twin", ["", "_ptsz"])
@pytest.mark.parametrize("name", PATHS)
def test_every_launch_path_is_held_to_the_limit(machine, tmp_path, name, twin):
    job = limited(machine(), tmp_path / "job", 20)
    step = f"lambda: must({name + twin!r}, *{PATHS[name](job)!r})"
    assert job.eval(f"seconds(50, {step})") > least_seconds(100, 20)


def test_the_launch_calls_from_before_cuda_4_are_held_to_the_limit(machine, tmp_path):
    job = limited(machine(), tmp_path / "job", 20)
    job.ok("cuParamSetv", job.spin, 0, (2 * MS).to_bytes(8, "little"), 8)
    job.ok("cuParamSetSize", job.spin, 8)
    assert job.eval("seconds(50, lambda: must('cuLaunchGrid', spin, 1, 1))") > least_seconds(
        100, 20
    )


def test_processes_and_threads_share_one_allowance(machine, tmp_path):
    node = machine()
    jobs = [limited(node, tmp_path / "job", 25) for _ in range(3)]
    began = jobs[0].eval("time.monotonic()")
    for job in jobs:
        job.send(
            f"other = in_thread(lambda: seconds(20, lambda: launch(spin, {MS})))\n"
            f"seconds(20, lambda: launch(spin, {MS}))\n"
            "other.wait(50) and time.monotonic()"
        )
    ends = [job.receive() for job in jobs]
    assert all(ends)
    assert max(ends) - began > least_seconds(120, 25)


def test_a_launch_that_fails_returns_the_drivers_error_and_the_next_works(machine, tmp_path):
    job = limited(machine(), tmp_path / "job", 20)
    empty_grid = (job.spin, 0, *ONE_THREAD[1:], 0, [MS], None)
    assert job.eval(f"{{call('cuLaunchKernel', *{empty_grid}) for _ in range(600)}}") == {(1,)}
    assert spin_for(job, 100) > least_seconds(100, 20)


def test_a_fault_is_reported_and_wedges_nothing(machine, tmp_path):
    job = limited(machine(), tmp_path / "job", 50)
    assert job.launch(job.kernel("sim_fault")) == 0
    error = job.status("cuCtxSynchronize")
    assert error != 0
    assert job.launch(job.spin, MS) == error
    assert job.exit() == 0


def test_contexts_can_come_and_go_with_kernels_in_flight(machine, tmp_path):
    job = limited(machine(context_time="0ms"), tmp_path / "job", 20)
    for _ in range(12):
        context = job.ok("cuCtxCreate_v2", Out(), 0, 0)
        assert job.launch(job.kernel(), 3 * MS) == 0
        job.ok("cuCtxDestroy_v2", context)
    assert job.launch(job.spin, 3 * MS) == 0
    job.ok("cuDevicePrimaryCtxReset_v2", 0)
    assert spin_for(prepare(job), 100) > least_seconds(100, 20)


@pytest.mark.parametrize("ending", ["cuGreenCtxDestroy", "cuDevicePrimaryCtxReset_v2"])
def test_a_green_context_is_paced_and_its_events_are_let_go_before_it_ends(
    machine, tmp_path, ending
):
    job = limited(machine(), tmp_path / "job", 25)
    green = job.ok("cuGreenCtxCreate", Out(), None, 0, 1)
    job.ok("cuCtxSetCurrent", job.ok("cuCtxFromGreenCtx", Out(), green))
    assert spin_for(job, 100) > least_seconds(100, 25)
    assert job.launch(job.spin, 5 * MS) == 0
    if ending != "cuGreenCtxDestroy":
        job.ok(ending, 0)
    job.ok("cuGreenCtxDestroy", green)
    assert spin_for(prepare(job), 100) > least_seconds(100, 25)
    assert job.exit() == 0


def test_a_held_thread_keeps_its_context_and_capture_mode(machine, tmp_path):
    job = limited(machine(), tmp_path / "job", 25)
    job.ok("cuThreadExchangeStreamCaptureMode", Out("I", THREAD_LOCAL))
    spin_for(job, 40)
    assert job.ok("cuThreadExchangeStreamCaptureMode", Out("I", GLOBAL)) == THREAD_LOCAL
    assert job.ok("cuCtxPopCurrent_v2", Out()) == job.context
    assert job.ok("cuCtxGetCurrent", Out()) == 0


@pytest.mark.parametrize("capturer", ["this thread", "another thread"])
@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_a_capture_survives_while_other_launches_are_paced(machine, tmp_path, mode, capturer):
    job = limited(machine(), tmp_path / "job", 25)
    captured, live = new_stream(job), new_stream(job)
    work = f"lambda: [launch(spin, {2 * MS}, stream={live}) for _ in range(40)]"
    began = job.eval("time.monotonic()")
    job.ok("cuStreamBeginCapture_v2", captured, mode)
    for _ in range(2):
        assert job.launch(job.spin, MS, stream=captured) == 0
        if capturer == "this thread":
            job.eval(f"({work})()")
        else:
            assert job.eval(f"in_thread({work}).wait(50)")
    assert job.eval("time.monotonic()") - began > least_seconds(160, 25)
    graph = job.ok("cuStreamEndCapture", captured, Out())
    assert job.ok("cuGraphGetNodes", graph, None, Out()) == 2


def test_captured_launches_neither_wait_nor_cost(machine):
    node = machine()
    job = in_slice(node, "job", "--compute", "1%")
    stream = new_stream(job)
    job.ok("cuStreamBeginCapture_v2", stream, GLOBAL)
    job.eval(f"for _ in range(1000): launch(spin, {1000 * MS}, stream={stream})")
    graph = job.ok("cuStreamEndCapture", stream, Out())
    assert job.ok("cuGraphGetNodes", graph, None, Out()) == 1000
    assert books(job) == {"balance": 0, "busy": 0, "held": 0}

    spin_for(job, 20)  # The same figures do move for launches that run.
    assert books(job)["busy"] > 0
    assert books(job)["held"] > 0


def test_the_legacy_stream_fails_during_a_capture_just_as_it_does_unpaced(machine, tmp_path):
    node = machine()

    def results(job):
        stream = new_stream(job, flags=0)
        job.ok("cuStreamBeginCapture_v2", stream, GLOBAL)
        return job.launch(job.spin, MS), job.status("cuStreamEndCapture", stream, Out())

    assert results(limited(node, tmp_path / "job", 25)) == results(prepare(node.job()))


@pytest.mark.parametrize(
    "record", ["cuEventRecord", "cuEventRecord_ptsz", "cuEventRecordWithFlags"]
)
def test_a_rest_comes_before_the_event_that_starts_a_timing(machine, tmp_path, record):
    job = limited(machine(), tmp_path / "job", 5)
    stream = new_stream(job)
    start, end, untimed = (job.ok("cuEventCreate", Out(), flags) for flags in (0, 0, 2))
    spin_for(job, 2)
    job.eval(f"seconds(1, lambda: launch(spin, {100 * MS}))")
    flags = (0,) if "Flags" in record else ()
    job.ok(record, untimed, stream, *flags)
    assert job.eval(f"seconds(1, lambda: must({record!r}, {start}, {stream}, *{flags}))") > 0.5
    job.eval(f"for _ in range(3): launch(spin, {2 * MS}, stream={stream})")
    job.ok(record, end, stream, *flags)
    job.ok("cuCtxSynchronize")
    assert job.ok("cuEventElapsedTime", Out("f"), start, end) >= 6


@pytest.mark.parametrize("read", ["cuEventElapsedTime", "cuEventElapsedTime_v2"])
def test_a_stray_event_misleads_only_until_a_time_is_read(machine, tmp_path, read):
    job = limited(machine(), tmp_path / "job", 5)
    stray, start, end = (job.ok("cuEventCreate", Out(), 0) for _ in range(3))
    for event in (stray, start, end):
        spin_for(job, 2)
        job.ok("cuEventRecord", event, 0)
    job.ok("cuEventSynchronize", end)
    job.ok(read, Out("f"), start, end)
    job.eval(f"seconds(1, lambda: launch(spin, {100 * MS}))")
    assert job.eval(f"seconds(1, lambda: must('cuEventRecord', {start}, 0))") > 0.5


def test_time_that_a_stream_spends_on_the_host_between_short_kernels_is_not_charged(machine):
    job = in_slice(machine(), "job", "--compute", "90%")
    job.eval(
        "usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value\n"
        "def step():\n"
        "    for _ in range(20): launch(spin, 100_000)\n"
        "    must('cuLaunchHostFunc', 0, usleep, 50_000)\n"
        "seconds(20, step)"
    )
    wait_until(lambda: books(job)["busy"] > 30 * MS, "its 40 ms of kernels to be charged")
    assert books(job)["busy"] < 500 * MS


def test_a_forked_child_exits_at_once_and_its_parent_stays_limited(machine, tmp_path):
    job = limited(machine(), tmp_path / "job", 25)
    spin_for(job, 10)
    fork = (
        "child = os.fork()\nif child == 0: ctypes.CDLL(None).exit(7)\nos.waitpid(child, 0)[1] >> 8"
    )
    assert job.eval(fork) == 7
    assert spin_for(job, 100) > least_seconds(100, 25)


def test_a_librarys_constructor_can_launch_while_it_holds_the_loaders_lock(machine, tmp_path):
    job = limited(machine(), tmp_path / "job", 50)
    job.eval(
        "@ctypes.CFUNCTYPE(None)\n"
        "def launches():\n"
        f"    seconds(10, lambda: (launch(spin, {MS}), time.sleep(0.02)))\n"
        "    launched.set()\n"
        "launched = threading.Event()\n"
        "os.environ['CONSTRUCTOR_CALLS'] = str(ctypes.cast(launches, ctypes.c_void_p).value)"
    )
    job.eval(f"ctypes.CDLL({str(BUILD / 'tests/libpace-constructor.so')!r}) and None")
    assert job.eval("launched.is_set()")


def test_hamis_limit_for_one_device_overrides_the_general_one(machine, tmp_path):
    env = hami_variables(tmp_path / "job", CUDA_DEVICE_SM_LIMIT=100, CUDA_DEVICE_SM_LIMIT_1=20)
    job = prepare(machine(gpus="2x16GiB").job(env=env), device=1)
    assert spin_for(job, 100) > least_seconds(100, 20)


@pytest.mark.parametrize(
    ("limit", "policy", "paced"),
    [
        (20, None, True),
        (20, "force", True),
        (20, "disable", False),
        (20, "DISABLE", False),
        (0, None, False),
        (100, None, False),
    ],
)
def test_hamis_variables_say_whether_to_pace(machine, tmp_path, limit, policy, paced):
    env = hami_variables(
        tmp_path / "job", CUDA_DEVICE_SM_LIMIT=limit, GPU_CORE_UTILIZATION_POLICY=policy
    )
    job = prepare(machine().job(env=env))
    if paced:
        assert spin_for(job, 100) > least_seconds(100, 20)
        wait_until(lambda: has_pacer_thread(job))
    else:
        spin_for(job, 20)
        assert not has_pacer_thread(job)
