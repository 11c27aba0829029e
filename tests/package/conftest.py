"""The packages, made once for all of pytest's workers."""

import fcntl
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from support import BUILD, ROOT, require


@pytest.fixture(scope="session")
def sysroot() -> Path:
    path = BUILD / f"deps/glibc-2.28/{platform.machine()}-conda-linux-gnu/sysroot"
    require(path.exists(), "needs deps/package-glibc-2.28.conda")
    return path


@pytest.fixture(scope="session")
def dist(tmp_path_factory, sysroot) -> Path:
    require(shutil.which("dpkg-shlibdeps"), "needs deps/package.apt")
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with open(shared / "dist.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "dist").exists():
            formats = ["deb", "tarball", "gpu-bundle"]
            command = [ROOT / "packaging/package.py", "--output", shared / "dist", *formats]
            subprocess.run(command, check=True)
    return shared / "dist"


@pytest.fixture(scope="session")
def deb(dist) -> Path:
    (path,) = dist.glob("*.deb")
    return path


@pytest.fixture(scope="session")
def prefix(dist, tmp_path_factory) -> Path:
    """The tarball, unpacked."""
    (tarball,) = dist.glob("*-linux-*.tar.gz")
    directory = tmp_path_factory.mktemp("unpacked")
    subprocess.run(["tar", "-xf", tarball, "-C", directory], check=True)
    (path,) = directory.iterdir()
    return path
