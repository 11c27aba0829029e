"""gpuslice-load."""

import subprocess
import sysconfig
from pathlib import Path

import pytest
from support import ROOT, GiB, require, wait_until


def departed(m):
    """What the oracle recorded of the one process that ran, on the first GPU."""
    (process,) = m.inspect()["processes"]
    return process["gpus"][0]


@pytest.mark.parametrize("stream", [[], ["--per-thread-stream"]])
@pytest.mark.parametrize("path", ["plain", "ex", "cooperative", "graph"])
def test_each_path_makes_one_launch_for_each_kernel_and_waits_for_them(machine, path, stream):
    m = machine(context_memory=0)
    m.run(
        "gpuslice-load", "--kernels=7", "--kernel-time=1.5ms", "--launch", path, *stream, check=True
    )
    assert (departed(m)["launches"], departed(m)["gpu_time_ns"]) == (7, 7 * 1_500_000)
    assert m.inspect()["gpus"][0]["memory_peak"] == 0


def test_it_holds_what_it_was_asked_to_on_the_device_asked(machine):
    m = machine(gpus="2x8GiB", context_memory=0)
    m.popen("gpuslice-load", "--memory=1G", "--device=1", "--duration=1h")
    wait_until(lambda: m.held(1) == GiB, "the allocation")


@pytest.mark.parametrize("pause", [[], ["--pause=1ms", "--batch=3"]])
def test_progress_counts_up_to_what_was_launched(machine, pause):
    m = machine()
    done = m.run("gpuslice-load", "--kernels=45", "--progress", *pause, check=True)
    counts = [int(line.split()[1]) for line in done.stdout.splitlines()[1:-1]]
    assert counts == sorted(counts)
    assert counts[0] < counts[-1] == departed(m)["launches"] == 45


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--memory=1T", "cuMemAlloc_v2 failed: CUDA_ERROR_OUT_OF_MEMORY"),
        ("--device=3", "CUDA_ERROR_INVALID_DEVICE"),
        ("--memory=12", "12"),
        ("--kernel-time=5", "not a time"),
        ("--kernels=-1", "--kernels"),
        ("--launch=fast", "--launch"),
    ],
)
def test_a_failure_is_named(machine, option, named):
    done = machine().run("gpuslice-load", option)
    assert done.returncode in (1, 2)
    assert named in done.stderr


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("path", ["src/load/spin.ptx", "tests/gpu/programs/gaps.ptx"])
def test_the_kernels_assemble_for_real_gpus(path, architecture, tmp_path):
    ptxas = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvcc/bin/ptxas")
    require(ptxas.exists(), "needs deps/test-ptxas.pip")
    source, binary = ROOT / path, tmp_path / "kernel.cubin"
    subprocess.run([ptxas, "-arch", architecture, source, "-o", binary], check=True)
    assert f"gpuslice_{source.stem}".encode() in binary.read_bytes()
