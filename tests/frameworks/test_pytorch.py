"""Unmodified PyTorch in a slice, checked against what only a simulator knows.

The scenarios are those of the hardware suite, which has the tests that a real GPU can run too.
Starting PyTorch takes seconds, so each test takes one process through many steps.
"""

import re
import time

import pytest
from support import ROOT, GiB, MiB, agent, wait_until

SCENARIOS = ROOT / "tests/gpu/programs/pytorch.py"
CAP = 2 * GiB
# Memory that the driver takes without being asked, which the quota library has to measure.
HIDDEN_COSTS = {"module_memory": "3MiB", "launch_memory": "512KiB", "graph_exec_memory": "8MiB"}
ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]

CONVOLVE = """
network = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64)).cuda()
network(torch.zeros(16, 3, 64, 64, device="cuda")).sum().backward()
"""


def start(box, python, options, **how):
    return agent.start(box, f"--name job {options}", python=[python], **how)


def charged(box):
    """What `gpuslice ls` has for each of the job's GPUs."""
    return agent.slices(box)["job"]["gpus"]


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_the_ledger_is_the_simulators_count_at_every_step(machine, python, mode, allocator):
    m = machine(**HIDDEN_COSTS)
    options = f"--memory 2G --compute 50% --mode {mode}"
    job = start(m, python, options, env={"PYTORCH_ALLOC_CONF": allocator}).load(SCENARIOS)

    def held_after(step):
        job.eval(step)
        job.eval("torch.cuda.synchronize()")
        sizes, held = job.eval("sizes()"), m.held(pid=job.pid)
        assert sizes == {"total": CAP, "property": CAP, "free": CAP - held}, step
        assert charged(m)[0]["memory_used"] == held, step
        return held

    at_rest = held_after("take(1); let_go()")
    assert charged(m)[0]["refusals"] == 0
    assert CAP - 128 * MiB < held_after(f"got = fill({CAP})") <= CAP
    assert charged(m)[0]["refusals"] > 0
    assert held_after("let_go(); take(got - 64 * MiB)") > CAP - 192 * MiB
    with pytest.raises(RuntimeError, match=r"torch\.OutOfMemoryError"):
        job.eval(f"take({CAP})")
    assert held_after("let_go(); torch.cuda.empty_cache()") <= at_rest

    for step in "train(3)", CONVOLVE, "train(3, graphs=True)", "assert load_with_workers(8) == 32":
        assert held_after(step) > at_rest
    (server,) = agent.on_gpu(m, "mps_server") or [None]
    beside = m.held(pid=server["pid"]) if server else 0
    assert m.inspect()["gpus"][0]["memory_peak"] - beside <= CAP
    assert job.exit() == 0


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_it_gives_up_its_room_when_idle_and_trains_on_when_it_is_called(machine, python, allocator):
    m = machine(gpus="1x4GiB", **HIDDEN_COSTS)
    options = "--memory 3G --compute 50% --suspend-idle 100ms"
    job = start(m, python, options, env={"PYTORCH_ALLOC_CONF": allocator}).load(SCENARIOS)
    job.eval(f"train(2, graphs=True); take({GiB}); kept = torch.tensor([3, 1, 4]).cuda()")
    job.eval("torch.cuda.synchronize()")
    held = m.held(pid=job.pid)
    other = agent.hold(m, "--memory 3G --wait").init()
    other.alloc(2 * GiB)
    assert m.held(pid=job.pid) == 0
    job.send("kept.tolist()")
    wait_until(lambda: agent.ls(m)["queued"], "its call to ask for room")
    other.exit()
    assert job.receive() == [3, 1, 4]
    assert m.held(pid=job.pid) == held
    job.eval("train(2, graphs=True); torch.cuda.synchronize(); sizes()")
    assert m.held(pid=job.pid) == charged(m)[0]["memory_used"]
    assert job.exit() == 0


def test_two_ranks_on_two_gpus_are_each_charged_on_their_own(machine, python, mode, tmp_path):
    m = machine(gpus="2x16GiB", kernel_time="5us", **HIDDEN_COSTS)
    first = start(m, python, f"--gpus 2 --memory 2G --compute 50% --mode {mode}")
    ranks = [first, m.job(python=[python], env=first.eval("dict(os.environ)"))]
    for number, rank in enumerate(ranks):
        rank.send(f"""
sys.path.insert(0, {str(SCENARIOS.parent)!r})
from pytorch import be_a_rank, sizes
be_a_rank({str(tmp_path / "rendezvous")!r}, {number}, "nccl")
sizes()  # Asking for free memory makes the library measure what the last launches took.
""")
    for rank in ranks:
        rank.receive(150)

    for entry, rank in zip(charged(m), ranks):
        gpu = m.uuids().index(entry["uuid"])
        assert entry["memory_used"] == m.held(gpu, rank.pid) > 300 * MiB
        assert m.held(1 - gpu, rank.pid) == 0
        assert entry["refusals"] == 0


def test_a_spawned_child_shares_the_cap_and_pays_nothing_for_a_shared_tensor(machine, python):
    m = machine()
    job = start(m, python, "--memory 2G --mode isolated").load(SCENARIOS)
    job.eval(f"take({GiB}); pool = torch.multiprocessing.get_context('spawn').Pool(1)")
    job.eval("pool.apply(exec, ('import pytorch; pytorch.shared = it', {'it': held[0]}))")
    child = job.eval("pool.apply(os.getpid)")
    assert m.held(pid=child) == 300 * MiB

    assert job.eval(f"pool.apply(fill, ({CAP},))") == 6 * 64 * MiB
    assert charged(m)[0]["memory_used"] == m.held() <= CAP


def test_training_gets_no_more_than_its_share_of_time(machine, python):
    m = machine(kernel_time="200us")
    job = start(m, python, "--memory 2G --compute 25% --mode isolated").load(SCENARIOS)

    def gpu_seconds():
        (process,) = agent.on_gpu(m, "program")
        return process["gpus"][0]["gpu_time_ns"] / 1e9

    # Unpaced, either keeps the GPU busy. A slow host could only lower the share.
    job.eval("trainer = Trainer(); steps = [trainer.step, trainer.captured()]")
    for kind in range(2):
        began, before = time.monotonic(), gpu_seconds()
        job.eval(f"for _ in range(25): steps[{kind}]().item()")
        used = gpu_seconds() - before
        assert used > 0.5
        assert used / (time.monotonic() - began) < 0.35


def test_the_documented_example_prints_what_it_shows(machine, python):
    page = (ROOT / "docs/guides/frameworks.md").read_text()
    command, shown = re.search(r"^\$ gpuslice-sim -- (.*)\n([^`]*)```", page, re.M).groups()
    assert str(python.relative_to(ROOT)) in command
    done = machine(gpus="2x16GiB").run("sh", "-c", command, cwd=ROOT, timeout=150)
    assert (done.returncode, done.stdout, done.stderr) == (0, shown, "")
