"""libgpuslice.so, as a C program meets it."""

import json
import re
import subprocess

from support import BUILD, LIB, ROOT

LIBRARY = LIB / "libgpuslice.so"


def output(*command) -> str:
    return subprocess.check_output(command, text=True)


def test_it_exports_what_the_header_declares_and_nothing_else():
    header = (ROOT / "include/gpuslice.h").read_text()
    declared = set(re.findall(r"^GPUSLICE_API .*?(\w+)\(", header, re.MULTILINE))
    listing = output("nm", "-D", "--defined-only", "--format=just-symbols", LIBRARY).split()
    assert {name.partition("@")[0] for name in listing} == declared | {"GPUSLICE_1"}


def test_it_has_a_soname_and_needs_no_cxx_runtime_or_driver():
    section = output("readelf", "-d", LIBRARY)
    assert "[libgpuslice.so.1]" in section
    needed = re.findall(r"NEEDED.*\[(.*)\]", section)
    assert [n for n in needed if not re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", n)] == []


def test_the_documented_example_builds_against_an_installation_and_runs(machine, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    for part in "capi", "cli", "agent":
        output("cmake", "--install", BUILD / "src" / part, "--prefix", prefix)
    page = (ROOT / "docs/reference/c-api.md").read_text()
    for language, name in ("c", "example.c"), ("cmake", "CMakeLists.txt"):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    options = (f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_C_FLAGS=-Wall -Wpedantic -Werror")
    output("cmake", "-S", tmp_path, "-B", build, "-GNinja", *options)
    output("cmake", "--build", build)

    m = machine()
    m.run(build / "example", check=True)
    assert list(m.state_dir.iterdir()) == []
    failed = machine(mps_absent=1).run(build / "example")
    assert (failed.returncode, failed.stderr[:20]) == (1, "MPS is not installed")


PRELUDE = f"""
from ctypes import *
lib = CDLL({str(LIBRARY)!r})
lib.gpuslice_last_error.restype = c_char_p
"""


def test_bad_arguments_are_errors_and_not_crashes(machine):
    job = machine().job()
    job.eval(PRELUDE)
    for call, words in [
        ("status(0, None)", b"`json` is NULL"),
        ("stop(None)", b"`name` is NULL"),
        ("mps_enter(None, None)", b"`rank` is NULL"),
        ("mps_enter(create_string_buffer(64), byref(c_void_p()))", b"size is 0"),
        ("local_device(None, None)", b"is NULL"),
        ("mps_daemon_directory(None)", b"is NULL"),
        ("mps_daemon_server(None)", b"is NULL"),
        ("mps_daemon_get_percentage(1, None)", b"is NULL"),
        ("mps_daemon_set_percentage(1, 42949723)", b"from 1 to 100"),  # 100 times it wraps to 5004
    ]:
        code, message = job.eval(f"lib.gpuslice_{call}, lib.gpuslice_last_error()")
        assert code == 1
        assert words in message
    assert job.eval("lib.gpuslice_mps_leave(None), lib.gpuslice_mps_variables(None)") == (0, 0)


def test_options_from_a_later_header_work_unless_a_later_one_is_set(machine):
    job = machine().job()
    job.eval(PRELUDE + "import struct; rank = c_void_p()")
    enter = "lib.gpuslice_mps_enter(struct.pack('N4Pdq', 56, 0, 0, 0, 0, {}, {}), byref(rank))"
    assert job.eval(enter.format(50, 1)) == 1
    assert b"use a later libgpuslice" in job.eval("lib.gpuslice_last_error()")
    assert job.eval(enter.format("float('nan')", 0)) == 1
    assert job.eval(enter.format(50, 0) + ", lib.gpuslice_mps_leave(rank)") == (0, 0)


def test_each_thread_has_its_own_last_error(machine):
    job = machine().job()
    job.eval(PRELUDE + "import threading; lib.gpuslice_stop(None)")
    job.eval(
        "t = threading.Thread(target=lib.gpuslice_status, args=(0, None)); t.start(); t.join()"
    )
    assert job.eval("lib.gpuslice_last_error()") == b"`name` is NULL"


def test_it_works_in_a_program_that_ignores_its_children_and_dies_of_sigpipe(machine):
    m = machine()
    job = m.job()
    job.eval(PRELUDE + "import signal; text, rank = c_char_p(), c_void_p()")
    job.eval("_ = signal.signal(signal.SIGCHLD, signal.SIG_IGN)")
    job.eval("_ = signal.signal(signal.SIGPIPE, signal.SIG_DFL)")
    assert job.eval("lib.gpuslice_mps_enter(None, byref(rank)), lib.gpuslice_mps_leave(rank)") == (
        0,
        0,
    )
    assert job.eval("lib.gpuslice_status(0, byref(text))") == 0
    assert [gpu["uuid"] for gpu in json.loads(job.eval("text.value"))["gpus"]] == m.uuids()
