"""Unmodified PyTorch in a slice."""

import pytest
from node import require_package
from support import GiB, MiB

CAP = 3 * GiB
ALLOCATORS = {
    "native": "backend:native",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}


@pytest.fixture(autouse=True)
def _needs_pytorch():
    require_package("torch")


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_it_runs_out_of_memory_at_the_cap_and_recovers(node, mode, allocator, record):
    prefix = node.slice(f"--memory 3G --mode {mode}")
    job = node.framework("pytorch", *prefix, env={"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]})
    sizes = job.eval("sizes()")
    assert sizes["total"] == sizes["property"] == CAP
    got = job.eval(f"fill({CAP})")
    record(room=sizes["free"], got=got)
    assert sizes["free"] - 256 * MiB < got <= sizes["free"]

    job.eval(f"let_go(); take({got - 64 * MiB}); let_go()")
    # cuBLAS allocates its handle beside PyTorch's cache, which has filled the slice.
    job.eval("torch.cuda.empty_cache()")
    losses = job.eval("train(3) + train(3, graphs=True)")
    charged, held = CAP - job.eval("sizes()")["free"], node.held_by(job)
    record(losses=losses, charged=charged, held=held, slice=node.charged())
    assert held <= CAP
    assert abs(charged - held) <= 8 * MiB


def test_it_learns_in_a_quarter_as_it_does_without_gpuslice(node, mode, record):
    job = node.framework("pytorch", *node.slice(f"--memory 3G --compute 25% --mode {mode}"))
    assert job.eval("load_with_workers(8)") == 32
    runs = "[train(20), train(20, graphs=True)]"
    inside = job.eval(runs)
    if not job.eval("computes()"):
        pytest.skip("it trained, but this GPU's kernels compute nothing")
    outside = node.framework("pytorch").eval(runs)
    record(losses_inside=[run[-1] for run in inside], losses_outside=[run[-1] for run in outside])
    for ours, theirs in zip(inside, outside):
        assert ours[-1] < ours[0] / 2
        assert ours == pytest.approx(theirs, rel=0.05)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_two_ranks_train_in_one_slice(node, mode, backend, tmp_path, record):
    options = f"--memory 4G --compute 50% --mode {mode}"
    variables = {}
    if backend == "nccl":
        if len(node.all_gpus) < 2:
            pytest.skip("NCCL needs a GPU for each rank")
        options += " --gpus 2"
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(node.all_gpus)
    elif mode == "overlap":
        options += " --processes 2"
    first = node.framework("pytorch", *node.slice(options), env=variables)
    ranks = [first, node.framework("pytorch", *node.beside(first))]
    for number, rank in enumerate(ranks):
        rank.send(f"be_a_rank({str(tmp_path / 'rendezvous')!r}, {number}, {backend!r})")
    weights = [rank.receive() for rank in ranks]
    record(weights=weights, slice=node.charged())
    assert node.charged()["refusals"] == 0
    if first.eval("computes()"):
        assert weights[0] == weights[1]
