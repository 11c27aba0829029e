"""What a job is shown."""

import shutil

import pytest
from support import LIB, GiB, MiB, Out

CAP = 2 * GiB
LAST_KNOWN_DRIVER = 580  # as in src/abi/private_nvml.h


def test_cuda_and_nvml_show_the_slice_as_the_gpu(node, mode):
    job = node.driver(*node.slice(f"--memory 2G --mode {mode}")).init()
    job.alloc(512 * MiB)
    free, total = job.meminfo()
    assert total == job.ok("cuDeviceTotalMem_v2", Out(), 0) == CAP
    assert 0 < free < CAP - 512 * MiB
    shown = job.eval(f"memory({node.uuid!r})")
    assert shown == {"total": CAP, "reserved": 0, "free": free, "used": CAP - free}
    assert job.uuids() == [node.uuid]
    assert job.ok("nvmlDeviceGetCount_v2", Out("I")) == 1
    assert job.ok("nvmlDeviceGetCount", Out("I")) == 1


def test_nvml_lists_only_the_slices_processes(node, mode):
    job = node.driver(*node.slice(f"--memory 2G --mode {mode}")).init()
    neighbour = node.job().init()
    node.held_by(neighbour)
    lists = [job.eval(f"processes({node.uuid!r}, {kind!r})") for kind in ("Compute", "MPSCompute")]
    assert dict(lists[0] + lists[1]).keys() == {job.pid}


def test_nvidia_smi_shows_the_slice(node, record):
    if not shutil.which("nvidia-smi"):
        pytest.skip("nvidia-smi is not on PATH")
    job = node.job(*node.slice("--memory 2G --mode isolated")).init()
    job.alloc(512 * MiB)
    neighbour = node.job().init()
    inside = node.beside(job)

    def ask(*options):
        return node.run(*inside, "nvidia-smi", *options, check=True).stdout

    bare = "--format=csv,noheader,nounits"
    gpus, pids = ask("--query-gpu=uuid,memory.total", bare), ask("--query-compute-apps=pid", bare)
    table = ask()
    record(table=table, pids=pids)
    assert gpus == f"{node.uuid}, 2048\n"
    assert "2048MiB" in table
    node.held_by(neighbour)
    if int(node.ask("describe")["driver"].split(".")[0]) > LAST_KNOWN_DRIVER:
        pytest.skip("this nvidia-smi lists processes by a private call of unknown layout")
    assert pids.split() == [str(job.pid)]
    assert f" {neighbour.pid} " not in table


def test_free_memory_is_never_more_than_the_card_has(node, tmp_path):
    """A limit above the card's size shows this without filling the card."""
    node.require_idle()
    neighbour = node.job().init()
    neighbour.alloc(GiB)
    variables = {
        "LD_PRELOAD": LIB / "libgpuslice-quota.so",
        "CUDA_DEVICE_MEMORY_LIMIT": "1t",
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": tmp_path / "cache",
    }
    job = node.driver(env=variables).init()
    assert job.meminfo()[0] <= neighbour.meminfo()[0] + 2 * MiB
    assert job.eval(f"memory({node.uuid!r})")["free"] <= node.memory()["free"] + 2 * MiB


def test_a_whole_gpu_looks_as_it_does_without_gpuslice(node, record):
    node.require_idle()
    seen = []
    for prefix in ([], node.slice("")):
        job = node.job(*prefix).init()
        seen.append(job.meminfo())
        job.exit()
    (bare_free, bare_total), (free, total) = seen
    record(bare=seen[0], whole=seen[1])
    assert total == bare_total
    assert abs(free - bare_free) <= 64 * MiB
