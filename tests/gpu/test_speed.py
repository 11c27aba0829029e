"""PyTorch's speed in a slice, as a ratio to its speed with no gpuslice in the same run.

Only the ceilings are judged. The rest is for the report.
"""

import pytest
from node import require_package

SECONDS = 0.8
TRAINING = ("eager", "graph", "large")
LIBRARIES = ("cublas", "cudnn", "cufft")


def speeds(job, names):
    return {name: job.eval(f"steps_a_second({name!r}, {SECONDS})") for name in names}


def ratios(job, bare):
    return {name: round(speed / bare[name], 3) for name, speed in speeds(job, bare).items()}


def measure_bare(node, names):
    require_package("torch")
    node.require_idle()
    job = node.framework("pytorch")
    if not job.eval("computes()"):
        pytest.skip("this GPU's kernels compute nothing, so their lengths mean nothing")
    bare = speeds(job, names)
    job.exit()
    return bare


def test_training_is_timed_with_and_without_a_slice(node, record):
    bare = measure_bare(node, TRAINING)
    record(bare_steps_a_second={name: round(speed, 1) for name, speed in bare.items()})
    job = node.framework("pytorch", *node.slice("--memory 6G --mode isolated"))
    record(isolated_no_limit=ratios(job, bare))
    for percent in (90, 50, 25):
        node.run("gpuslice", "set", "test", "--compute", f"{percent}%", check=True)
        measured = ratios(job, bare)
        record(**{f"isolated_{percent}": measured})
        # A graph keeps the GPU busy all the time, so its speed is its share.
        assert measured["graph"] <= percent / 100 + 0.05
    for name, limit in {"no_limit": "", "25": "--compute 25%"}.items() if node.has_mps() else ():
        node.clear()
        job = node.framework("pytorch", *node.slice(f"--memory 6G --mode overlap {limit}"))
        record(**{f"overlap_{name}": ratios(job, bare)})


def test_nvidias_libraries_are_paced(node, record, answer):
    bare = measure_bare(node, LIBRARIES)
    job = node.framework("pytorch", *node.slice("--memory 4G --compute 25% --mode isolated"))
    measured = ratios(job, bare)
    record(bare_steps_a_second={name: round(bare[name]) for name in bare}, isolated_25=measured)
    escaped = {name: ratio > 0.35 for name, ratio in measured.items()}
    answer("private_launches", escaped)
    assert not any(escaped.values())
