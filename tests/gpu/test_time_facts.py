"""What calls cost, and how the GPU divides its time. The simulator follows these."""

import statistics

import pytest
from node import PROGRAMS

UNTIMED = 2


@pytest.fixture(autouse=True)
def _alone(node):
    node.require_idle()


def with_kernel(node, name, *prefix):
    job = node.driver(*prefix).init()
    job.eval(f"{name} = Kernel({(PROGRAMS / f'{name}.ptx').read_text()!r}, 'gpuslice_{name}')")
    return job


def test_what_calls_cost(node, record, answer):
    def costs(*prefix):
        measured = with_kernel(node, "spin", *prefix).eval(f"call_costs(spin, {node.uuid!r})")
        node.clear()
        return measured

    bare = costs()
    answer("elapsed_time_cost", bare["elapsed_time"])
    record(bare=bare)
    record(capped=costs(*node.slice("--memory 2G --mode isolated")))
    record(paced=costs(*node.slice("--memory 2G --compute 99% --mode isolated")))
    assert bare["launch_and_wait"] > bare["query"]


def test_what_events_cost_the_gpu(node, record, answer):
    job = with_kernel(node, "spin")
    events = {"no_event": (), "one_untimed": (UNTIMED,), "one_timed": (0,), "two_timed": (0, 0)}
    queued = {
        name: job.eval(f"queued_kernel_ns(spin, 5000, {flags})") for name, flags in events.items()
    }
    lengths = (0, 5000, 50_000, 1_000_000)
    bracketed = {length: job.eval(f"bracketed_kernel_ns(spin, {length})") for length in lengths}
    record(queued_kernel_of_5us=queued, between_two_events=bracketed)
    answer(
        "event_cost_on_the_gpu",
        {kind: queued[f"one_{kind}"] - queued["no_event"] for kind in ("timed", "untimed")},
    )
    assert all(measured >= length for length, measured in bracketed.items())


def test_how_contexts_take_turns(node, record, answer):
    watcher, rival = with_kernel(node, "gaps"), with_kernel(node, "spin")
    rival.eval("spin.launch(400_000_000)")
    absences = watcher.eval("absences(gaps)")
    rival.eval("spin.wait()")
    if len(absences) < 10:
        pytest.skip("the kernel that reads the GPU's clock saw no turns")
    turn = statistics.median(b[0] - a[1] for a, b in zip(absences, absences[1:]))
    away = statistics.median(back - left for left, back in absences)
    record(turn=turn, away=away)
    answer("time_slice", turn)
    answer("context_switch", (away - turn) / 2)  # The rival's turn lies between two switches.
    assert away / 4 < turn < 20_000_000, "the pacer takes turns to be short and about equal"
