"""A simulated machine that a test runs commands in."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from support.build import BIN, public_build
from support.host import Host, as_user

FOREIGN_VARIABLES = ("CUDA_", "GPUSLICE_", "SLURM_", "LIBCUDA_", "GPU_CORE_")


def _settings(words: Sequence[str], knobs: Mapping[str, Any]) -> list[str]:
    def spell(key: str, value: Any) -> str:
        if isinstance(value, int):
            return f"{key}={int(value)}{'B' if key.endswith('_memory') else ''}"
        return f"{key}={value}"

    return [*words, *(spell(key, value) for key, value in knobs.items())]


class Machine(Host):
    """A running `gpuslice-sim`. Leaving its `with` block ends every process started in it.

    Knobs (`gpuslice-sim knobs`) are keywords, or strings such as "gpu_lost.1=1" for one GPU.
    With `uid`, that user makes the machine and runs its commands.
    """

    def __init__(
        self, *settings: str, gpus: str = "1x16GiB", uid: int | None = None, **knobs: Any
    ) -> None:
        self._sim = (BIN if uid is None else public_build() / "bin") / "gpuslice-sim"
        options = [f"--set={setting}" for setting in _settings(settings, knobs)]
        hold = "env -0 && echo && exec cat >/dev/null"
        self._launcher = subprocess.Popen(
            [self._sim, "--gpus", gpus, *options, "--", "sh", "-c", hold],
            env={k: v for k, v in os.environ.items() if not k.startswith(FOREIGN_VARIABLES)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **as_user(uid),
        )
        with self._launcher.stdout as output:
            listing = os.fsdecode(output.read())
        if not listing:
            raise RuntimeError(f"gpuslice-sim exited with status {self._launcher.wait()}")
        super().__init__(dict(entry.split("=", 1) for entry in listing.split("\0")[:-1]), uid)
        self.directory = Path(self.env["GPUSLICE_SIM_DIR"])

    def __enter__(self) -> Machine:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.kill()
            child.wait()
        while self._kill_residents():
            pass
        for child in self._children:
            for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()
        self._launcher.stdin.close()
        self._launcher.wait(30)

    def inspect(self) -> dict[str, Any]:
        """The oracle: what `gpuslice-sim inspect` prints."""
        return json.loads(self.run(self._sim, "inspect", check=True).stdout)

    def held(self, gpu: int = 0, pid: int | None = None) -> int:
        """The bytes really held on a GPU (by its NVML index), by everyone or by one process."""
        state = self.inspect()
        holders = [state] if pid is None else [p for p in state["processes"] if p["pid"] == pid]
        return sum(holder["gpus"][gpu]["memory_held"] for holder in holders)

    def uuids(self) -> list[str]:
        """In NVML's order."""
        return [gpu["uuid"] for gpu in self.inspect()["gpus"]]

    def set(self, *settings: str, **knobs: Any) -> None:
        self.run(self._sim, "set", *_settings(settings, knobs), check=True)

    def _kill_residents(self) -> bool:
        """Ends the daemons that commands left, which are not the launcher's descendants.

        The proof that a process is ours is this machine's unique directory in its environment.
        """
        launcher = self._launcher.pid
        spared = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
        mark = os.fsencode(self.directory)
        found = False
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                handle = os.pidfd_open(int(pid))
                stack.callback(os.close, handle)
                if pid not in spared and mark in Path(f"/proc/{pid}/environ").read_bytes():
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
                    poller = select.poll()
                    poller.register(handle, select.POLLIN)
                    found |= bool(poller.poll(10_000))
        return found
