"""What `run`, `set`, `ls` and `top` say of a share is what is in force."""

import re

from pace.paced import in_slice, prepare, spin_for
from support.agent import slices


def overlapping(node, *options):
    run = ("gpuslice", "run", "--name", "mps", "--mode", "overlap", "--memory", "2G")
    return prepare(node.job(*run, *options, "--"))


def shown(node):
    return [node.run("gpuslice", *words).stdout for words in (["ls"], ["top", "--once"])]


def test_a_guarantee_that_an_mps_server_would_break_is_refused_or_waited_for(machine):
    node = machine()
    mps = overlapping(node)
    ninety = ("gpuslice", "run", "--memory", "2G", "--compute", "90%", "--burst")
    refused = node.run(*ninety, "--", "true")
    assert refused.returncode == 125
    assert "can promise only 50% of its time beside its MPS server" in refused.stderr

    in_slice(node, "small", "--compute", "10%")
    raised = node.run("gpuslice", "set", "small", "--compute", "60%")
    assert raised.returncode != 0
    assert "at most 50% of compute" in raised.stderr

    waiter = node.popen(*ninety, "--wait", "--", "true")
    assert mps.exit() == 0
    assert waiter.wait(60) == 0


def test_the_time_that_a_job_has_been_held_back_is_shown(machine):
    node = machine()
    job = in_slice(node, "job", "--compute", "10%")
    assert not any("HELD" in text for text in shown(node))
    taken = spin_for(job, 100)
    assert 0.1 < slices(node)["job"]["gpus"][0]["held_seconds"] < taken
    for text in shown(node):
        assert "HELD" in text


def test_under_mps_the_share_that_processes_started_with_is_shown(machine):
    node = machine()
    overlapping(node, "--compute", "40%")
    node.run("gpuslice", "set", "mps", "--compute", "20%", check=True)
    grant = slices(node)["mps"]["gpus"][0]
    assert (grant["compute_limit"], grant["compute_in_force"]) == (20, 40)
    listed, top = shown(node)
    assert re.search(r"^mps .* 20% of SMs \(40% in force\)", listed, re.M)
    assert "40% SMs, not 20%" in top
