"""The library against NVIDIA's own driver and runtime, which load without a GPU."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import BUILD, LIB, ROOT, require

LIBRARY = LIB / "libgpuslice-quota.so"
OTHER_EXPORTS = {"dlsym", "__asan_default_options", "setuid", "seteuid", "setreuid", "setresuid"}
SUSPICIOUS = re.compile(
    "Alloc|Create|Launch|Load|Instantiate|Upload|Import|IpcOpen|Reserve|Clone|Restore|Prefetch"
    "|MemMap|MapBuffer|MapResources|Bind|AddNode|(Host|GL|Graphics.*)Register|LinkAdd"
)


@functools.cache
def exports(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


def hooked_names():
    forwarded = re.findall(r"X\((\w+)\)", (ROOT / "src/quota/suspend/forwarded.inc").read_text())
    return exports(LIBRARY) - set(forwarded)


@pytest.fixture(params=[575, 590, 595])
def prefix(request):
    path = BUILD / f"deps/driver-{request.param}"
    require(path.exists(), f"needs deps/test-driver-{request.param}.conda")
    return path


@pytest.fixture
def calls(prefix):
    names = exports(prefix / "cuda-compat/libcuda.so.1")
    return sorted(name for name in names if re.match("cu[A-Z]", name))


@pytest.fixture
def without_and_with(prefix, tmp_path):
    """Runs a command on the driver alone, then limited by the library, and gives both outputs."""

    def run(*command, stdin=""):
        bare = {"PATH": os.defpath, "LD_LIBRARY_PATH": str(prefix / "cuda-compat")}
        limited = {
            **bare,
            "LD_PRELOAD": str(LIBRARY),
            "CUDA_DEVICE_MEMORY_LIMIT": "1g",
            "CUDA_DEVICE_MEMORY_SHARED_CACHE": str(tmp_path / "ledger"),
        }
        options = {"input": stdin, "text": True, "stderr": subprocess.STDOUT}
        return [subprocess.check_output(command, env=env, **options) for env in (bare, limited)]

    return run


def test_every_lookup_gives_the_same_variant_and_the_hook_if_there_is_one(calls, without_and_with):
    names = "\n".join([*calls, "cuNoSuchFunction"])
    bare, limited = without_and_with(BUILD / "tests/quota-lookup-probe", stdin=names)
    hooks = hooked_names()
    expected = [
        f"{how} {LIBRARY.name if name in hooks else library} {name}"
        for how, library, name in map(str.split, bare.splitlines())
    ]
    assert limited.splitlines() == expected
    assert sum(LIBRARY.name in line for line in expected) > 500


def test_every_call_that_allocates_or_launches_is_hooked_or_has_a_reason(calls):
    lines = (Path(__file__).parent / "unlimited_calls.txt").read_text().splitlines()
    reasons = dict(line.split(maxsplit=1) for line in lines if line and line[0] != "#")
    hooks = hooked_names()

    def base(name):
        return re.sub(r"(_v\d+)?(_pts[zd])?$", "", name)

    # A new version of a hooked call is a hole whatever its name.
    hooked = {base(name) for name in hooks}
    wanted = [name for name in calls if SUSPICIOUS.search(name) or base(name) in hooked]
    holes = [n for n in wanted if n not in hooks and not any(re.fullmatch(r, n) for r in reasons)]
    assert holes == []


def test_a_linked_program_reaches_every_call_through_the_library(calls):
    """Otherwise a suspended job could make one that does not wake it."""
    assert {name for name in calls if not name.startswith("cuCheckpoint")} <= exports(LIBRARY)


def test_the_newest_driver_has_every_function_that_is_hooked():
    driver = BUILD / "deps/driver-595/cuda-compat/libcuda.so.1"
    require(driver.exists(), "needs deps/test-driver-595.conda")
    nvml = BUILD / "deps/driver-595/targets/x86_64-linux/lib/stubs/libnvidia-ml.so"
    assert exports(LIBRARY) - exports(driver) - exports(nvml) == OTHER_EXPORTS


RUNTIME_CLIENT = """
import ctypes, sys
runtime = ctypes.CDLL(sys.argv[1])
value, pointer = ctypes.c_int(), ctypes.c_void_p()
print(runtime.cudaDriverGetVersion(ctypes.byref(value)), value.value)
print(runtime.cudaGetDeviceCount(ctypes.byref(value)))
print(runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(1)))
print(runtime.cudaDeviceSynchronize(), runtime.cudaDeviceReset())
"""


def test_the_real_runtimes_give_the_same_results(without_and_with):
    runtimes = sorted(BUILD.glob("deps/driver-*/targets/*/lib/libcudart.so.1[23]"))
    assert {runtime.suffix for runtime in runtimes} == {".12", ".13"}
    for runtime in runtimes:
        bare, limited = without_and_with(sys.executable, "-S", "-c", RUNTIME_CLIENT, runtime)
        assert limited == bare
        assert re.match(r"0 1[23]\d\d\d\n", bare)
