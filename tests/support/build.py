"""Where the built programs are."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("BUILD_UNDER_TEST", "build")
BIN = BUILD / "bin"
LIB = BUILD / "lib"


@functools.cache
def public_build() -> Path:
    """A prefix that any user can read, with the build's bin/ and lib/ and the scriptable job."""
    prefix = Path(tempfile.mkdtemp(prefix="gpuslice-build.", dir="/tmp"))
    atexit.register(shutil.rmtree, prefix)
    subprocess.run(["cp", "-R", BIN, LIB, ROOT / "tests/support/puppet.py", prefix], check=True)
    subprocess.run(["chmod", "-R", "a+rX", prefix], check=True)
    return prefix
