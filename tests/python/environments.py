"""Virtual environments, made and filled by the tests' own pip."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import BUILD, ROOT

OTHER_PYTHON = os.environ.get("WHEEL_PYTHON")


def as_make_compiles() -> dict[str, str]:
    """Variables with which pip runs the very commands that `make` ran, so that ccache has them."""
    cache = (BUILD / "CMakeCache.txt").read_text()
    compiler = re.search(r"^CMAKE_CXX_COMPILER:\w+=(.*)", cache, re.MULTILINE)[1]
    return {
        "CXX": compiler,
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CCACHE_BASEDIR": str(ROOT),
        "CCACHE_SLOPPINESS": "locale",
    }


def pip(*arguments, env=None, check=True) -> subprocess.CompletedProcess:
    result = subprocess.run(
        [sys.executable, "-m", "pip", *arguments],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0 or not check, result.stdout
    return result


def make_environment(path: Path) -> Path:
    sharing = ["--system-site-packages"] if OTHER_PYTHON else []  # for its PyTorch
    python = OTHER_PYTHON or sys.executable
    subprocess.run([python, "-m", "venv", "--without-pip", *sharing, path], check=True)
    return path


def install(environment: Path, requirement, env=None) -> None:
    pip("--python", environment / "bin/python", "install", requirement, env=env)
