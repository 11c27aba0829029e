"""JAX and CuPy, whose CUDA runtimes are linked statically and so run only on a real GPU."""

import sys

from node import require_package
from support import GiB, MiB

CAP = 3 * GiB


def start(node, mode, package):
    require_package(package)
    prefix = node.slice(f"--memory 3G --compute 50% --mode {mode}")
    return node.job(*prefix, python=[sys.executable, "-B"])


def test_jax_takes_its_fraction_of_the_slice(node, mode, record):
    job = start(node, mode, "jax")
    job.eval("import jax; gpu = jax.devices('gpu')[0]; x = jax.numpy.ones((1024, 1024))")
    assert job.eval("float((x @ x)[0, 0])") == 1024
    pool = job.eval("gpu.memory_stats()['bytes_limit']")
    record(pool=pool, slice=node.charged())
    assert CAP / 2 < pool <= CAP * 0.75 + 2 * MiB
    assert node.held_by(job) <= CAP


def test_cupy_stops_at_the_cap_and_recovers(node, mode, record):
    job = start(node, mode, "cupy")
    free, total = job.eval("import cupy; cupy.cuda.Device().mem_info")
    assert total == job.eval("cupy.cuda.runtime.getDeviceProperties(0)['totalGlobalMem']") == CAP
    got = job.eval(f"""
import contextlib
held = []
with contextlib.suppress(cupy.cuda.memory.OutOfMemoryError):
    while len(held) <= {CAP // (64 * MiB)}:
        held.append(cupy.empty(64 << 20, cupy.uint8))
len(held) << 26
""")
    record(room=free, got=got)
    assert free - 128 * MiB < got <= free
    job.eval("held.clear(); cupy.get_default_memory_pool().free_all_blocks()")
    assert job.eval("x = cupy.ones((1024, 1024)); float((x @ x)[0, 0])") == 1024
    assert node.held_by(job) <= CAP
