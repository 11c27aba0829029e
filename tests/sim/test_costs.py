"""What calls cost the host. Only lower bounds are checked, which no load on the host can break."""

import time

import pytest
from support import Out, wait_until

NEVER = "100000s"


def seconds_for(job, name, *arguments, times=1):
    """Around a bare loop in the job, so that little but the driver is counted."""
    return job.eval(f"""
import time
function, arguments = find({name!r}), [marshal(argument) for argument in {arguments!r}]
start = time.monotonic()
results = {{function(*arguments) for _ in range({times})}}
assert results == {{0}}, results
time.monotonic() - start
""")


def test_the_first_process_waits_for_the_gpu_to_wake(machine):
    assert seconds_for(machine(wake_time="300ms").job(), "cuInit", 0) >= 0.3


def test_a_process_that_comes_while_the_gpu_wakes_waits_too(machine):
    m = machine(wake_time="1s")
    first, second = m.job(), m.job()
    start = time.monotonic()
    for job in first, second:
        job.start("cuInit", 0)
    wait_until(lambda: first.answered() or second.answered())
    assert time.monotonic() - start >= 1


def test_a_gpu_stays_awake_while_a_process_has_it_open(machine):
    m = machine()
    keeper = m.job().init()
    m.set(wake_time=NEVER)
    assert m.job().init().exit() == 0
    assert keeper.exit() == 0
    late = m.job()
    late.start("cuInit", 0)
    assert not late.answered(1)


def test_only_the_visible_gpus_are_woken(machine):
    m = machine(f"wake_time.1={NEVER}", gpus="2x16GiB")
    assert m.job(env={"CUDA_VISIBLE_DEVICES": "0"}).status("cuInit", 0) == 0


def test_an_mps_server_keeps_the_gpu_awake(machine):
    m = machine()
    m.run("nvidia-cuda-mps-control", "-d", check=True)
    assert m.job().init().exit() == 0
    m.set(wake_time=NEVER)
    assert m.job().status("cuInit", 0) == 0


def test_real_costs_slow_the_start(machine):
    assert seconds_for(machine(call_costs="real").job(), "cuInit", 0) >= 0.5


@pytest.mark.parametrize(
    ("name", "nanoseconds"), [("cuLaunchKernel", 3500), ("cuEventRecord", 2500)]
)
def test_real_costs_slow_each_call(machine, name, nanoseconds):
    job = machine(call_costs="real").job().init()
    arguments = {
        "cuLaunchKernel": (job.kernel("any"), 1, 1, 1, 1, 1, 1, 0, 0, None, None),
        "cuEventRecord": (job.ok("cuEventCreate", Out(), 0), 0),
    }
    assert seconds_for(job, name, *arguments[name], times=10_000) >= nanoseconds * 1e-5
