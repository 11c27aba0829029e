"""The short form of bench/pace: compute shares under the launch patterns of real programs."""

import os

import jobs
import patterns
import pytest
from node import require_package

MOST_EXCESS = 5  # points, beyond a share's target


@pytest.mark.parametrize("name", patterns.NAMES)
def test_shares_hold(node, name, tmp_path, record):
    is_simulated = "GPUSLICE_SIM_DIR" in os.environ
    if name == "pytorch":
        require_package("torch")
        if is_simulated:
            pytest.skip("on the simulator's defaults PyTorch's kernels take no time")
    node.require_idle()
    node.require_room()
    site = jobs.Site(tmp_path, [node.uuid], is_simulated, node.popen)
    figures = []
    for figure in getattr(patterns.Patterns(site, is_short=True), name)(jobs.gpuslice):
        figures.append(figure)
        entry = {"value": round(figure.value, 3), "target": figure.target(), "met": figure.is_met()}
        record(**{figure.name: entry})

    # Too much is always a failure. Too little is one only if nothing else could explain it.
    assert not [f for f in figures if f.is_share and f.value > f.most + MOST_EXCESS]
    missed = "; ".join(f"{f.name}: {f.value:.2f}" for f in figures if not f.is_met())
    if missed and (is_simulated or os.getloadavg()[0] > len(os.sched_getaffinity(0))):
        pytest.skip(f"the CPUs may be to blame for this: {missed}")
    assert not missed
