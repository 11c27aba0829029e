"""The library does not disturb the program that it is loaded into."""

import os
import re
import shutil
import subprocess

import pytest
from support import BUILD, LIB, GiB, MiB, Out, require, wait_until

LIBRARY = LIB / "libgpuslice-quota.so"
DLSYM_PROBE = (BUILD / "tests/quota-dlsym-probe", BUILD / "tests/libquota-dlsym-plugin.so")
OOM = 2


def traced(machine, *command, env):
    require(shutil.which("strace"), "needs strace")
    preload = f"LD_PRELOAD={env.pop('LD_PRELOAD')}"
    return machine.run("strace", "-qq", "-E", preload, *command, env=env, check=True).stderr


def test_it_needs_only_glibc_2_17():
    headers = subprocess.check_output(["objdump", "-p", LIBRARY], text=True)
    needed = set(re.findall(r"NEEDED +(\S+)", headers))
    assert needed == {"libc.so.6", "libdl.so.2", "libpthread.so.0"}
    versions = re.findall(r" GLIBC_(\S+)", headers)
    assert max(tuple(map(int, version.split("."))) for version in versions) == (2, 17)


def test_it_limits_a_program_under_glibc_2_17(tmp_path):
    sysroot = require(next(BUILD.glob("deps/old-glibc/*/sysroot"), None), "needs glibc 2.17")
    source = os.path.join(os.path.dirname(__file__), "old_glibc.c")
    libraries = sysroot / "lib64"
    compile_it = ["cc", f"--sysroot={sysroot}", f"-B{sysroot}/usr/lib64", f"-L{libraries}", source]
    driver = ["-DDRIVER", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run([*compile_it, *driver], cwd=tmp_path, check=True)
    subprocess.run([*compile_it, "-ldl", "-o", "program"], cwd=tmp_path, check=True)
    env = {
        "LD_PRELOAD": str(LIBRARY),
        "CUDA_DEVICE_MEMORY_LIMIT": "1g",
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": "ledger",
    }
    command = [next(libraries.glob("ld-2.17.so")), "--library-path", f"{libraries}:.", "./program"]
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True) == "2.17 0 0 2\n"


def test_it_does_nothing_in_a_process_that_never_uses_cuda(machine, new_slice):
    sliced = new_slice(machine(), GiB)
    log = traced(sliced.machine, "sh", "-c", ":", env=dict(sliced.env))
    assert LIBRARY.name in log
    assert not re.search(f"{sliced.directory}|gpuslice-slice|libcuda|libnvidia|clone|write", log)


@pytest.mark.parametrize("driver", ["none", "old", "current"])
def test_dlsym_keeps_its_meaning(driver, machine, new_slice):
    sliced = new_slice(machine(driver_version=11010 if driver == "old" else 13020), GiB)
    env = {"LD_LIBRARY_PATH": None} if driver == "none" else {}
    bare = sliced.run(*DLSYM_PROBE, **env, LD_PRELOAD=None)
    limited = sliced.run(*DLSYM_PROBE, **env)
    assert (limited.stdout, limited.stderr) == (bare.stdout, "")
    assert bare.stdout.startswith("own symbol: 1\nown symbol is not next: 1\n")
    assert ("cuMemAllocAsync: found 0" in bare.stdout) == (driver == "old")


def test_a_program_built_with_addresssanitizer_still_starts(machine, new_slice):
    program = ["setarch", "--addr-no-randomize", f"{DLSYM_PROBE[0]}-asan", DLSYM_PROBE[1]]
    assert "cuMemAlloc_v2: found 1" in new_slice(machine(), GiB).run(*program).stdout


def test_an_old_driver_is_limited_too(machine, new_slice):
    job = new_slice(machine(driver_version=11010, context_memory=0), GiB).job().init()
    job.alloc(GiB)
    assert job.try_alloc(1) == OOM


def test_with_no_limits_it_changes_nothing(machine):
    host = machine(gpus="2x16GiB")
    job = host.job(env={"LD_PRELOAD": LIBRARY}).init()
    job.alloc(15 * GiB)
    assert job.uuids() == host.uuids()
    assert job.meminfo() == (460 * MiB, 16 * GiB - 256 * MiB)
    assert "ledger" not in job.eval("open('/proc/self/maps').read()")


@pytest.fixture
def careless_free(tmp_path):
    """A free() that sets errno for the library, as glibc's sometimes did before 2.33."""
    source = """
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
void __libc_free(void*);
void free(void* memory) {
  __libc_free(memory);
  Dl_info caller;
  if (dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "-quota.so")) {
    errno = EINVAL;
  }
}"""
    command = [
        "cc",
        "-D_GNU_SOURCE",
        "-shared",
        "-fPIC",
        "-x",
        "c",
        "-",
        "-o",
        tmp_path / "free.so",
    ]
    subprocess.run(command, input=source, text=True, check=True)
    return tmp_path / "free.so"


def test_errno_signals_and_standard_streams_are_left_alone(machine, new_slice, careless_free):
    sliced = new_slice(machine(pid_offset=5_000_000), GiB)
    sliced.job().init()
    job = sliced.job(LD_PRELOAD=f"{careless_free} {LIBRARY}")
    job.eval("""
import re, signal
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
driver = ctypes.CDLL("libcuda.so.1", use_errno=True)
def errno_after(name, *arguments):
    function = driver[name]
    ctypes.set_errno(77)
    return function(*map(marshal, arguments)), ctypes.get_errno()
def signals(task):
    status = open(f"/proc/self/task/{task}/status").read()
    return re.findall(r"Sig(?:Blk|Ign|Cgt):.*(........)\\n", status)
reader, writer = os.pipe()
os.dup2(writer, 2)
os.close(reader)""")
    before = job.eval("signals(os.getpid())")
    assert job.eval("errno_after('cuInit', 0)") == (0, 77)
    job.init()
    assert job.eval(f"errno_after('cuMemAlloc_v2', {Out()}, {MiB})") == (0, 77)
    assert job.eval(f"errno_after('cuMemAlloc_v2', {Out()}, {GiB})") == (OOM, 77)
    assert job.eval("signals(os.getpid())") == before
    names = "{open(f'/proc/self/task/{t}/comm').read(): t for t in os.listdir('/proc/self/task')}"
    wait_until(lambda: "gpuslice\n" in job.eval(names), "the thread to have named itself")
    thread = job.eval(names)["gpuslice\n"]
    assert job.eval(f"signals({thread})")[0] == "7ffbfeff"  # All that can be blocked.


@pytest.mark.parametrize("name", ["cuInit", "cuDevicePrimaryCtxRetain"])
def test_a_librarys_constructor_and_another_thread_can_both_start_cuda(name, machine, new_slice):
    job = new_slice(machine(), GiB).job()
    if name != "cuInit":
        job.ok("cuInit", 0)
    job.eval(f"""
import threading
function = find({name!r})
arguments = (0,) if {name!r} == "cuInit" else (ctypes.create_string_buffer(8), 0)
loading, results = threading.Event(), []
other = threading.Thread(target=lambda: loading.wait() and results.append(function(*arguments)))
other.start()
@ctypes.CFUNCTYPE(None)
def constructor():
    loading.set()
    other.join(0.2)  # It has finished, or is waiting for the loader.
    results.append(function(*arguments))
os.environ["CONSTRUCTOR_CALLS"] = str(ctypes.cast(constructor, ctypes.c_void_p).value)""")
    job.eval(f"ctypes.CDLL({str(BUILD / 'tests/libpace-constructor.so')!r}) and other.join()")
    assert job.eval("results") == [0, 0]


def test_the_steady_state_makes_no_system_call(machine, new_slice):
    sliced = new_slice(machine(), 2 * GiB)
    sliced.job().init().alloc(MiB)
    log = traced(sliced.machine, BUILD / "tests/quota-calls", "steady", env=dict(sliced.env))
    assert re.search(r'^write\(1, "begin.*\nwrite\(1, "end', log, re.M), log[-2000:]
