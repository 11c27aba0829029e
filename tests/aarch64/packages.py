"""The AArch64 packages. tests/aarch64/run runs this, with qemu-user in place."""

import re
import subprocess

import pytest
from support import ROOT

SYSROOT = ROOT / "build/deps/glibc-2.28-aarch64/aarch64-conda-linux-gnu/sysroot"
# With the larger pages, qemu cannot load glibc 2.28's own libm.
SYSTEMS = {
    "glibc 2.28": {"QEMU_LD_PREFIX": SYSROOT},
    "pages of 64 KiB": {"QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu", "QEMU_PAGESIZE": "65536"},
}


def output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    (tarball,) = ROOT.glob("dist/gpuslice-*-linux-aarch64.tar.gz")
    directory = tmp_path_factory.mktemp("tarball")
    output("tar", "-xf", tarball, "--strip-components=1", "--no-same-owner", "-C", directory)
    return directory


def test_the_deb_is_for_arm64_and_has_the_manual():
    (deb,) = ROOT.glob("dist/gpuslice_*_arm64.deb")
    assert output("dpkg-deb", "--field", deb, "Architecture") == "arm64\n"
    assert "libc6 (>= 2.28)" in output("dpkg-deb", "--field", deb, "Depends")
    assert "man1/gpuslice.1.gz" in output("dpkg-deb", "--contents", deb)


def test_every_file_is_for_aarch64_and_for_pages_of_64_kib(prefix):
    files = [
        one for one in prefix.rglob("*") if one.is_file() and one.read_bytes()[:4] == b"\x7fELF"
    ]
    assert len(files) > 10
    for file in files:
        headers = output("readelf", "--wide", "--file-header", "--program-headers", file)
        assert "AArch64" in headers
        assert set(re.findall(r"^ +LOAD .* (0x\w+)$", headers, re.M)) == {"0x10000"}, file


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("mode", ["isolated", "overlap"])
def test_a_job_is_held_to_its_slice(mode, system, prefix):
    job = f"gpuslice run --memory 2G --compute 50 --mode {mode} -- gpuslice-load --kernels 20"
    script = f"{job} --memory 1G && {job} --memory 2G"
    env = {"PATH": "/usr/bin:/bin", **SYSTEMS[system]}
    command = [prefix / "bin/gpuslice-sim", "--", "sh", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)
    assert result.stdout.count("free of 2 GiB") == 2, result.stderr
    assert result.stdout.count("ran 20 kernels") == 1
    assert result.returncode == 1 and "CUDA_ERROR_OUT_OF_MEMORY" in result.stderr
