"""A machine with GPUs, real or simulated, that a test runs commands on."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from support.build import BIN, ROOT, public_build
from support.job import Job

PYTHON = os.path.realpath(sys.executable)  # Outside the virtual environment, so any user's.
# Another processor's build needs its own of these.
BARE_PYTHON = (os.environ.get("JOB_PYTHON", PYTHON), "-I", "-S")
JOB_CC = os.environ.get("JOB_CC", "cc")


def as_user(uid: int | None) -> dict[str, Any]:
    return {} if uid is None else {"user": uid, "group": uid, "extra_groups": [], "cwd": "/"}


class Host:
    """Runs commands in one environment, and by default as one user."""

    def __init__(self, env: dict[str, str], uid: int | None = None) -> None:
        self.env = env
        self.uid = uid
        self.state_dir = Path(env["GPUSLICE_STATE_DIR"])
        self._children: list[subprocess.Popen] = []

    def popen(
        self, *command: Any, env: Mapping | None = None, uid: int | None = None, **options: Any
    ) -> subprocess.Popen:
        """Starts a command, in text mode. `env` adds variables; a value of None removes one."""
        uid = self.uid if uid is None else uid
        variables = dict(self.env)
        if uid is not None:
            variables["PATH"] = variables["PATH"].replace(str(BIN), str(public_build() / "bin"))
        variables.update(env or {})
        child = subprocess.Popen(
            [str(word) for word in command],
            env={key: str(value) for key, value in variables.items() if value is not None},
            **{"text": True, "stdin": subprocess.DEVNULL, **as_user(uid), **options},
        )
        self._children.append(child)
        return child

    def run(
        self,
        *command: Any,
        input: str | None = None,
        check: bool = False,
        timeout: float = 60,
        **options: Any,
    ) -> subprocess.CompletedProcess:
        """Runs a command to its end and captures its output. Takes the options of `popen`."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        child = self.popen(*command, **{**pipes, **options})
        out, err = child.communicate(input, timeout)
        self._children.remove(child)
        if check and child.returncode != 0:
            raise AssertionError(f"{child.args} exited with {child.returncode}:\n{out}{err}")
        return subprocess.CompletedProcess(child.args, child.returncode, out, err)

    def job(self, *prefix: Any, python: Sequence[Any] = BARE_PYTHON, **options: Any) -> Job:
        """Starts a scriptable job, after a prefix such as "gpuslice", "run", "--"."""
        foreign = options.get("uid", self.uid) is not None
        script = (public_build() if foreign else ROOT / "tests/support") / "puppet.py"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return Job(self.popen(*prefix, *python, script, **pipes, **options))
