"""gpuslice's own programs, as the tests use them."""

from __future__ import annotations

import json
import os
import signal
import socket
import struct
import subprocess
from pathlib import Path
from typing import Any

from support.conditions import wait_until
from support.host import Host
from support.job import Job
from support.machine import Machine


def run(box: Host, options: str, *command: Any, **how: Any) -> subprocess.CompletedProcess:
    """`gpuslice run OPTIONS -- COMMAND`, to its end. The command is `true` unless given."""
    return box.run("gpuslice", "run", *options.split(), "--", *(command or ["true"]), **how)


def start(box: Host, options: str = "", **how: Any) -> Job:
    """A scriptable job under `gpuslice run OPTIONS`. It may still be waiting for its slice."""
    return box.job("gpuslice", "run", *options.split(), "--", **how)


def hold(box: Host, options: str = "", **how: Any) -> Job:
    """A scriptable job that has been granted its slice."""
    job = start(box, options, **how)
    assert job.pid
    return job


def ls(box: Host, *options: str, **how: Any) -> dict[str, Any]:
    return json.loads(box.run("gpuslice", "ls", "--json", *options, check=True, **how).stdout)


def slices(box: Host, *options: str) -> dict[str, dict[str, Any]]:
    return {entry["name"]: entry for entry in ls(box, *options)["slices"]}


def gpu(box: Host, index: int = 0) -> dict[str, Any]:
    return ls(box)["gpus"][index]


def refusal(result: subprocess.CompletedProcess) -> str:
    """The message of a `gpuslice run` that failed by itself, as it must: one line, on stderr."""
    assert (result.returncode, result.stdout) == (125, ""), result
    assert result.stderr.startswith("gpuslice: ") and result.stderr.count("\n") == 1, result
    return result.stderr


def connect(box: Host) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(str(box.state_dir / "agent.sock"))
    return connection


def call(box: Host, kind: str, **fields: Any) -> dict[str, Any]:
    """One call in the agent's protocol, and the first line that comes back."""
    with connect(box) as connection, connection.makefile() as replies:
        connection.sendall(json.dumps({"version": 1, "type": kind, **fields}).encode() + b"\n")
        return json.loads(replies.readline())


def agent_pid(box: Host) -> int:
    with connect(box) as connection:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("3i", credentials)[0]


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    os.kill(pid, number)
    wait_until(lambda: not is_alive(pid), f"process {pid} to end")


def daemon_pid(box: Host, index: int = 0) -> int:
    """The MPS daemon that the agent runs on a GPU."""
    pipe = Path(gpu(box, index)["mps"]["pipe_directory"])
    return int((pipe / "nvidia-cuda-mps-control.pid").read_text())


def on_gpu(box: Machine, kind: str) -> list[dict[str, Any]]:
    """The oracle's live processes of a kind: program, mps_client or mps_server."""
    return [p for p in box.inspect()["processes"] if (p["kind"], p["state"]) == (kind, "running")]


class Agent:
    """`gpusliced --config` in the foreground, with its files in `directory`."""

    def __init__(self, box: Host, directory: Path, config: str = "version: v1\n") -> None:
        self.box = box
        self.config = directory / "config.yaml"
        self._log = directory / "agent.log"
        if not self.config.exists():
            self.config.write_text(config)
        self.start()

    def start(self) -> None:
        with self._log.open("a") as log:
            self.process = self.box.popen("gpusliced", "--config", self.config, stderr=log)
        wait_until(self._is_serving, "the agent to listen")

    def _is_serving(self) -> bool:
        assert self.process.poll() is None, self.log()
        try:
            return agent_pid(self.box) == self.process.pid
        except OSError:
            return False

    def end(self, number: int = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        return self.process.wait(60)

    def reconfigure(self, config: str) -> None:
        self.config.write_text(config)
        self.process.send_signal(signal.SIGHUP)

    def ready(self, *options: Any) -> subprocess.CompletedProcess:
        return self.box.run("gpuslice", "ready", "--config", self.config, *options)

    def wait_until_ready(self) -> None:
        result = self.ready("--wait=50s")
        assert result.returncode == 0, result.stderr

    def log(self) -> str:
        return self._log.read_text()
