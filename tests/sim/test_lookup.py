"""The simulator answers NVIDIA's own clients, and resolves names as NVIDIA's driver does."""

import ast
import re
import subprocess
import sys

import pytest
from support import BUILD, LIB, GiB, MiB, Out, require

SIMULATED = LIB / "gpuslice-sim/libcuda.so.1"
VERSIONS = [major * 1000 + minor * 10 for major in range(1, 14) for minor in range(10)]

RESOLVE = """
class Symbol(ctypes.Structure):
    _fields_ = [(field, ctypes.c_char_p) for field in ("file", "base", "name", "address")]

def resolve(name, version, flags):
    address, status, symbol = ctypes.c_void_p(), ctypes.c_int(-1), Symbol()
    result = library("cu").cuGetProcAddress_v2(
        name.encode(), ctypes.byref(address), version, ctypes.c_uint64(flags), ctypes.byref(status)
    )
    if address.value:
        libc.dladdr(address, ctypes.byref(symbol))
    return result, status.value if result == 0 else None, symbol.name

libc = ctypes.CDLL(None)
"""


def exports(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


@pytest.mark.parametrize(("release", "api"), [(575, 12090), (590, 13010), (595, 13020)])
def test_every_name_version_and_flag_resolves_as_in_the_real_driver(machine, release, api):
    real = BUILD / f"deps/driver-{release}/cuda-compat"
    require(real.exists(), f"NVIDIA's driver {release} is not installed")
    m = machine(driver_version=api)
    names = sorted({re.sub("_.*", "", symbol) for symbol in exports(SIMULATED)})
    names += ["cuNoSuchCall", "cuMemAlloc_v2", ""]
    # Only older drivers answer for a version above their own, and then from a private table.
    versions = [version for version in VERSIONS if version <= api or api >= 13000]
    questions = f"[(n, v, f) for n in {names} for v in {versions} for f in (0, 2)]"
    answers = []
    for env in {}, {"LD_LIBRARY_PATH": real}:
        job = m.job(env=env)
        job.eval(RESOLVE)
        source = f"'\\n'.join(repr((q, resolve(*q))) for q in {questions})"
        answers.append(job.eval(source).splitlines())
    differences = [pair for pair in zip(*answers) if pair[0] != pair[1]]
    assert len(answers[0]) > 20_000
    assert differences[:10] == []


def test_every_call_in_nvidias_header_exists():
    header = BUILD / "deps/driver-595/targets/x86_64-linux/include/cudaTypedefs.h"
    require(header.exists(), "needs deps/test-driver-595.conda")
    declared = set(re.findall(r"\*PFN_(cu[A-Za-z0-9]+)_v", header.read_text()))
    assert len(declared) > 400
    assert declared - {re.sub("_.*", "", symbol) for symbol in exports(SIMULATED)} == set()


def test_a_call_that_is_not_simulated_says_so_once_and_fails(machine):
    job = machine().job(stderr=subprocess.PIPE).init()
    assert [job.status("cuCtxGetCacheConfig", Out("i")) for _ in "12"] == [801] * 2
    assert job.exit() == 0
    said = job.process.stderr.read()
    assert said == "gpuslice-sim: cuCtxGetCacheConfig is not simulated\n"


def test_the_first_form_fails_for_a_missing_name_and_leaves_the_pointer(machine):
    job = machine().job()
    assert job.call("cuGetProcAddress", "cuNoSuchCall", Out("Q", 7), 12000, 0) == (500, 7)
    assert job.call("cuGetProcAddress", "cuMemAllocAsync", Out("Q", 7), 11000, 0) == (500, 7)
    assert job.status("cuGetProcAddress", "cuInit", Out(), 12000, 4) == 1


def test_an_old_driver_has_no_async_allocation(machine):
    m = machine(driver_version=11010)
    symbols = exports(m.directory / "libcuda.so.1")
    assert not [symbol for symbol in symbols if re.search("AllocAsync|MemPool|ProcAddr", symbol)]
    job = m.job().init()
    assert job.ok("cuDriverGetVersion", Out("i")) == 11010
    assert job.try_alloc(MiB) == 0


@pytest.mark.parametrize("per_thread", ["0", "1"])
def test_nvidias_python_packages_run(machine, per_thread):
    program = """
import pynvml
from cuda.bindings import driver as cu

def ok(result, *values):
    assert result == cu.CUresult.CUDA_SUCCESS, result
    return values[0] if values else None

ok(*cu.cuInit(0))
ok(*cu.cuCtxSetCurrent(ok(*cu.cuDevicePrimaryCtxRetain(0))))
ok(*cu.cuMemAlloc(1 << 30))
ok(*cu.cuMemAllocAsync(1, 0))
wanted = cu.CUmemAllocationProp()
wanted.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
wanted.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
ok(*cu.cuMemCreate(4 << 20, wanted, 0))

pynvml.nvmlInit()
gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2)
(process,) = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
print([memory.used, process.usedGpuMemory, pynvml.nvmlDeviceGetPciInfo(gpu).busId])
"""
    env = {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": per_thread}
    done = machine().run(sys.executable, "-c", program, env=env, check=True)
    used = GiB + (300 + 32 + 4) * MiB
    assert ast.literal_eval(done.stdout) == [used + 8 * MiB, used, "00000000:17:00.0"]
