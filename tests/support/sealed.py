"""Namespaces for programs that must not touch the machine: NVIDIA's own, and gVisor."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.build import BIN
from support.conditions import require, require_root
from support.host import Host

# As root, NVIDIA's libraries make device nodes.
PRIVATE_DEV = """
mount -t tmpfs none /dev && mkdir -m 1777 /dev/shm && ln -s /proc/self/fd /dev/fd || exit
for node in null:3 zero:5 random:8 urandom:9; do mknod -m 666 /dev/${node%:*} c 1 ${node#*:}; done
"$@" sh -c 'env -0 && echo && exec cat >/dev/null'
exit  # Until here the shell stays, as the init that reaps daemons.
"""


class Sealed(Host):
    """Mount, network and PID namespaces, with a /dev of their own. Their processes end with them.

    Commands get the environment that `launcher`, such as gpuslice-sim, gives to its own.
    """

    def __init__(self, directory: Path, launcher: Sequence[Any] = ()) -> None:
        require_root()
        self._holder = subprocess.Popen(
            [
                *("unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"),
                *("sh", "-c", PRIVATE_DEV, "sh", *map(str, launcher)),
            ],
            env={"PATH": f"{BIN}:/usr/bin:/bin", "GPUSLICE_STATE_DIR": str(directory / "state")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        listing = b""
        with self._holder.stdout as output:
            while not listing.endswith(b"\0\n") and (line := output.readline()):
                listing += line
        require(listing, "needs mount, network and PID namespaces")
        super().__init__(dict(e.split("=", 1) for e in os.fsdecode(listing).split("\0")[:-1]))
        holder = self._holder.pid
        self._init = Path(f"/proc/{holder}/task/{holder}/children").read_text().strip()

    def __enter__(self) -> Sealed:
        return self

    def __exit__(self, *_: object) -> None:
        self._holder.stdin.close()
        self._holder.wait(30)
        for child in self._children:
            child.kill()
            child.wait()
            for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()

    def popen(self, *command: Any, uid: int | None = None, **options: Any) -> subprocess.Popen:
        user = () if uid is None else (f"--setuid={uid}", f"--setgid={uid}")
        enter = ("nsenter", f"--target={self._init}", "--mount", "--net", "--pid", *user)
        return super().popen(*enter, *command, **options)

    def proc(self, pid: int) -> Path:
        """The /proc entry of a process, by the PID that it has in here."""
        return Path(f"/proc/{self._init}/root/proc/{pid}")
