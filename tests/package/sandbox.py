"""A machine to install packages on: a throwaway root, in namespaces of its own."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from subprocess import PIPE
from typing import Any

from support import ROOT, Job, require, require_root, wait_until
from support.host import PYTHON

ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "container": "test"}
SYSTEMD = "/lib/systemd/systemd"


class Sandbox:
    """Its files are a copy-on-write view of `base`, less the checkout. With `systemd`, that is its
    PID 1. Leaving the `with` block ends every process in it and drops every change.
    """

    def __init__(self, base: Path = Path("/"), systemd: bool = False) -> None:
        require_root()
        spaces = ["--mount", "--pid", "--net", "--ipc", "--uts", "--cgroup", "--kill-child"]
        require(subprocess.run(["unshare", *spaces, "true"]).returncode == 0, "needs namespaces")
        self.env = dict(ENVIRONMENT)
        with contextlib.ExitStack() as stack:
            self._stack = stack
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            join, init = [], ["cat"]
            if systemd:
                require(Path(SYSTEMD).exists(), "needs deps/test-systemd.apt")
                join = ["sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', self._make_cgroup()]
                init = [SYSTEMD, "--unit=multi-user.target", "--log-target=null"]
            powers = "--bounding-set=-sys_boot,-sys_module,-sys_time,-sys_rawio,-syslog"
            script = [Path(__file__).with_suffix(".sh"), scratch, base, ROOT, *init]
            command = [*join, "setpriv", powers, "--pdeathsig=KILL", "unshare", *spaces, *script]
            outer = self._start(command, env=ENVIRONMENT, stdin=PIPE, stdout=PIPE)
            assert outer.stdout.readline() == "ready\n"
            self._init = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip()
            if systemd:
                up = ["systemctl", "is-active", "multi-user.target"]
                wait_until(lambda: self.attempt(*up).returncode == 0, "systemd")
            self._stack = stack.pop_all()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def path(self, name: str) -> Path:
        """A file of the sandbox, as seen from outside. Do not follow absolute links through it."""
        return Path(f"/proc/{self._init}/root{name}")

    def add(self, file: Path) -> str:
        shutil.copyfile(file, self.path(f"/tmp/{file.name}"))
        return f"/tmp/{file.name}"

    def popen(self, *command: Any, uid: int = 0, **options: Any) -> subprocess.Popen:
        enter = [shutil.which("nsenter"), "-t", self._init, "--all", f"-S{uid}", f"-G{uid}"]
        return self._start([*enter, *command], env=self.env, **options)

    def attempt(self, *command: Any, **options: Any) -> subprocess.CompletedProcess:
        child = self.popen(*command, stdin=subprocess.DEVNULL, stdout=PIPE, stderr=PIPE, **options)
        out, err = child.communicate(timeout=90)
        return subprocess.CompletedProcess(command, child.returncode, out, err)

    def run(self, *command: Any, **options: Any) -> str:
        result = self.attempt(*command, **options)
        assert result.returncode == 0, result
        return result.stdout.strip()

    def simulate_gpu(self) -> None:
        """From now on, commands and the service see a GPU of the installed simulator."""
        hold = ["sh", "-c", "env && exec cat >/dev/null"]
        machine = self.popen("gpuslice-sim", "--gpus=1x16GiB", "--", *hold, stdin=PIPE, stdout=PIPE)
        # Not GPUSLICE_STATE_DIR. nsenter keeps the pipe open, so there is no end to read to.
        wanted = {"PATH", "LD_LIBRARY_PATH", "GPUSLICE_SIM_DIR"}
        while wanted:
            name, value = machine.stdout.readline().rstrip("\n").split("=", 1)
            if name in wanted:
                wanted.remove(name)
                self.env[name] = value
                self.extend_unit(f"Environment={name}={value}")
        self.extend_unit("StandardOutput=append:/tmp/log")

    def extend_unit(self, setting: str) -> None:
        directory = self.path("/run/systemd/system/gpusliced.service.d")
        directory.mkdir(parents=True, exist_ok=True)
        with open(directory / "test.conf", "a") as drop_in:
            drop_in.write(f"[Service]\n{setting}\n")

    def job(self, *prefix: Any, uid: int = 0) -> Job:
        script = self.add(ROOT / "tests/support/puppet.py")
        return Job(self.popen(*prefix, PYTHON, "-IS", script, uid=uid, stdin=PIPE, stdout=PIPE))

    def slices(self) -> dict[str, Any]:
        listing = json.loads(self.run("gpuslice", "ls", "--json"))
        return {entry["name"]: entry for entry in listing["slices"]}

    def _start(self, command: list[Any], **options: Any) -> subprocess.Popen:
        child = subprocess.Popen([str(word) for word in command], text=True, **options)
        self._stack.enter_context(child)
        self._stack.callback(child.kill)
        return child

    def _make_cgroup(self) -> Path:
        """A child of ours, which is all of the hierarchy that the sandbox can see."""
        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
        roots = [mount[1] for mount in mounts if mount[2] == "cgroup2" and "rw" in mount[3]]
        require(roots, "needs a writable cgroup2 hierarchy")
        ours = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
        cgroup = Path(tempfile.mkdtemp(prefix="gpuslice-test.", dir=roots[0] + ours))

        def remove() -> None:
            wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
            for directory, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(directory)

        self._stack.callback(remove)
        return cgroup
