"""What pip installs."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from python.environments import OTHER_PYTHON, as_make_compiles, install, make_environment, pip
from support import ROOT

BARE = {"PATH": "/usr/bin:/bin"}


def works_outside_the_checkout(commands) -> None:
    job = ["run", "--memory", "1G", "--", "gpuslice-load", "--memory"]
    for size, fits in ("100M", True), ("2G", False):
        command = [commands / "gpuslice-sim", "--", commands / "gpuslice", *job, size]
        result = subprocess.run(command, env=BARE, cwd="/", capture_output=True, text=True)
        assert (result.returncode == 0) == fits, result.stderr
        assert fits or "OUT_OF_MEMORY" in result.stderr


def test_the_programs_work_from_a_fresh_environment(venv):
    works_outside_the_checkout(venv / "bin")


def test_the_programs_work_from_a_target_directory_with_an_awkward_name(wheel, tmp_path):
    target = tmp_path / "a [b] {c,d}"
    pip("install", "--no-index", "--target", target, wheel)
    works_outside_the_checkout(target / "bin")


@pytest.mark.skipif(not OTHER_PYTHON, reason="compiles everything again: make test-torchrun")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", [ROOT, f"git+file://{ROOT}"], ids=["directory", "git"])
def test_pip_builds_it_from_source(source, tmp_path):
    environment = make_environment(tmp_path / "venv")
    install(environment, source, env=as_make_compiles())
    works_outside_the_checkout(environment / "bin")
    subprocess.run([environment / "bin/python", "-c", "import gpuslice"], check=True, cwd="/")


def test_the_wheel_is_a_prefix_without_the_kubernetes_plugin(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert "-py3-none-linux_" in wheel.name
    assert {
        "gpuslice/py.typed",
        "gpuslice/bin/gpusliced",
        "gpuslice/lib/libgpuslice-quota.so",
        "gpuslice/include/gpuslice.h",
    } <= names
    assert not [name for name in names if "kube" in name]


@pytest.mark.parametrize("probe", [["env"], ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]])
def test_the_command_on_path_adds_nothing_to_what_a_job_inherits(venv, probe, machine):
    m = machine()
    (bundled,) = venv.glob("lib/*/site-packages/gpuslice/bin/gpuslice")

    def inherited(program):
        run = ("run", "--memory=1G", "--mode=isolated", "--", *probe)
        out = m.run(program, *run, env={"LANG": "C", "LC_ALL": None}, check=True).stdout
        return [line for line in out.splitlines() if "/slices/" not in line]

    assert inherited(venv / "bin/gpuslice") == inherited(bundled)


def test_importing_prints_nothing_and_changes_nothing(machine, script):
    m = machine()
    result = m.run(
        *script("""
        import os, sys

        def state():
            status = open("/proc/self/status").read().splitlines()
            return (
                [line for line in status if line.startswith(("SigB", "SigI", "SigC", "Threads"))],
                dict(os.environ), list(sys.path), os.listdir("/proc/self/fd"),
                [line for line in open("/proc/self/maps") if "libcuda" in line or "nvidia" in line],
            )

        import threading  # Old C libraries take two signals for their threads.
        before = state()
        import gpuslice
        assert state() == before
        """)
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not os.listdir(m.state_dir)


def test_every_part_has_the_same_version(venv, wheel, python):
    said = subprocess.check_output([venv / "bin/gpuslice", "--version"], text=True).split()[1]
    program = "import gpuslice; print(gpuslice.__version__)"
    assert subprocess.check_output([python, "-c", program], text=True).strip() == said
    assert wheel.name.startswith(f"gpuslice-{said}-")


def test_a_type_checker_sees_the_installed_types(python, script, tmp_path):
    _, path = script("""
        import gpuslice
        with gpuslice.Pool(memory="6G") as pool, gpuslice.mps(50) as pipe:
            reveal_type((pool.submit(len, "").result(), gpuslice.slices()[0].gpus[0].uuid, pipe))
        gpuslice.run(["true"], memory=6)
        """)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, path]
    out = subprocess.run(mypy, cwd=tmp_path, capture_output=True, text=True).stdout
    assert 'Revealed type is "tuple[int, str, str]"' in out.replace("builtins.", "")
    assert 'Argument "memory"' in out
    assert "Found 1 error" in out


def test_a_build_without_its_libraries_says_what_to_install(tmp_path):
    hide = f"-DCMAKE_FIND_ROOT_PATH={tmp_path} -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"
    build = ("wheel", "--no-build-isolation", "-w", tmp_path, ROOT)
    result = pip(*build, env={"CMAKE_ARGS": hide}, check=False)
    assert result.returncode != 0
    named = re.search(r"apt-get install (.*)", result.stdout)[1].split()
    listed = (ROOT / "deps/build.apt").read_text().split()
    assert sorted(named) == sorted(name for name in listed if name.endswith("-dev"))
