"""A real one-node cluster (cluster.sh) whose node has simulated GPUs."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from support import BUILD, ROOT, Job, require, require_cgroup_v1, require_root, wait_until
from support.host import PYTHON

SCRIPT = ROOT / "tests/kubernetes/cluster.sh"
CHART = ROOT / "deploy/helm/gpuslice"
HELM = BUILD / "deps/kubernetes/bin/helm"
PODS = "/api/v1/namespaces/default/pods"
PATIENCE = 90


def _busybox() -> Path | None:
    return next((BUILD / "deps/kubernetes-runtime").glob("**/bin/busybox"), None)


def _require_host() -> None:
    require_root()
    require(HELM.exists() and _busybox(), "needs deps/test-kubernetes*")
    require_cgroup_v1("memory", "devices")
    trial = subprocess.run(["unshare", "--net", "--mount", "--cgroup", "true"], check=False)
    require(trial.returncode == 0, "the cluster needs to make namespaces")


def _fill(rootfs: Path, files: Iterable[tuple[str | Path, str | Path]]) -> None:
    """Copies each (source, path in the image), with the shared libraries that they need."""
    for name in ("bin", "lib", "lib64"):
        (rootfs / "usr" / name).mkdir(parents=True)
        (rootfs / name).symlink_to(f"usr/{name}")
    files = list(files)
    # The quota library needs parts of glibc that any distribution's image has.
    programs = [BUILD / "lib/libgpuslice-quota.so", *(source for source, _ in files)]
    needs = subprocess.run(["ldd", *programs], capture_output=True, text=True)
    libraries = set(re.findall(r"(/\S+) \(0x", needs.stdout))
    for source, path in [*files, *zip(libraries, libraries)]:
        target = rootfs / Path(path).relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
    subprocess.run(["chmod", "-R", "a+rX", rootfs], check=True)


def product_files() -> Iterator[tuple[Path, Path]]:
    """What the Dockerfile copies into its image, taken from the build tree."""
    for line in (ROOT / "deploy/Dockerfile").read_text().splitlines():
        if line.startswith("COPY --from=build"):
            *sources, directory = line.split()[2:]
            for source in map(Path, sources):
                yield BUILD / source.relative_to("/stage"), Path(directory, source.name)


def _workload_files() -> Iterator[tuple[str | Path, str | Path]]:
    """gpuslice-load, a shell, and as much of Python as the scriptable job needs."""
    listing = """import ast, ctypes, functools, os, struct, sys, traceback
print(*filter(None, (getattr(module, "__file__", None) for module in sys.modules.values())))"""
    modules = subprocess.check_output([PYTHON, "-I", "-S", "-c", listing], text=True).split()
    yield from ((path, path) for path in [PYTHON, *modules])
    yield ROOT / "tests/support/puppet.py", "/puppet.py"
    yield BUILD / "bin/gpuslice-load", "/bin/gpuslice-load"
    yield from ((_busybox(), f"/bin/{name}") for name in ("sh", "env", "sleep"))


class Cluster:
    """Has the images localhost/gpuslice:test and localhost/workload:test."""

    def __init__(self, gpus: str) -> None:
        _require_host()
        with contextlib.ExitStack() as self._stack:
            self._directory = Path(tempfile.mkdtemp(prefix="k8s.", dir="/tmp"))
            self._stack.callback(shutil.rmtree, self._directory)
            self._env = {"PATH": os.environ["PATH"], "DIR": str(self._directory)}
            self._env["OWNER"] = str(os.getpid())
            self._processes = self._stack.enter_context(contextlib.ExitStack())
            self._stack.callback(self.control, "down")
            self.control("up")
            self._start_machine(gpus)
            for name, files in ("gpuslice", product_files()), ("workload", _workload_files()):
                _fill(self._directory / name, files)
                self.control("image", f"localhost/{name}:test", self._directory / name)
            self._api = self._directory / "api.sock"
            self._start("kubectl", "proxy", f"--unix-socket={self._api}").stdout.readline()
            self._stack = self._stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def _start(self, *command: Any) -> subprocess.Popen:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([SCRIPT, "exec", *command], env=self._env, text=True, **pipes)
        return self._processes.enter_context(process)

    # Inside the cluster, so that NVML lists the PIDs that the node has. Its files go with $DIR.
    def _start_machine(self, gpus: str) -> None:
        launch = [BUILD / "bin/gpuslice-sim", "--gpus", gpus, "--", "sh", "-c"]
        hold = "echo $GPUSLICE_SIM_DIR && exec cat"
        machine = self._start("env", "TMPDIR=/var/lib", *launch, hold)
        (self._directory / "driver").symlink_to(machine.stdout.readline().strip())

    def control(self, *arguments: Any) -> str:
        result = subprocess.run(
            [SCRIPT, *arguments], env=self._env, capture_output=True, text=True, timeout=150
        )
        assert result.returncode == 0, f"{arguments}: {result.stdout}{result.stderr}"
        return result.stdout

    def on_node(self, *command: Any) -> str:
        return self.control("exec", *command)

    def request(self, path: str, method: str = "GET", body: Any = None) -> str:
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(PATIENCE)
            connection.sock.connect(str(self._api))
            connection.request(method, path, body and json.dumps(body))
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status < 300, text
        return text

    def pods(self, selector: str = "") -> dict[str, Any]:
        listing = json.loads(self.request(f"{PODS}?labelSelector={selector}"))
        return {pod["metadata"]["name"]: pod for pod in listing["items"]}

    def status(self, pod: str) -> dict[str, Any]:
        return json.loads(self.request(f"{PODS}/{pod}"))["status"]

    def allocatable(self, resource: str) -> int:
        node = json.loads(self.request("/api/v1/nodes/node1"))
        return int(node["status"]["allocatable"].get(resource, 0))

    def log(self, pod: str, container: str) -> str:
        return self.request(f"{PODS}/{pod}/log?container={container}")

    def wait(self, condition: Any, what: str) -> Any:
        return wait_until(condition, what, PATIENCE)

    def running(self, pod: str, restarts: int = 0) -> str:
        """Waits until the pod's first container runs, and returns that container's ID."""

        def container() -> Any:
            status = self.status(pod)
            assert status["phase"] != "Failed", status
            first = status.get("containerStatuses", [{}])[0]
            runs = "running" in first.get("state", {}) and first["restartCount"] == restarts
            return runs and first["containerID"].split("//")[1]

        return self.wait(container, f"pod {pod} to run")

    def job(self, container: str, *prefix: str) -> Job:
        """A scriptable job in a container. It does not go through kubelet, which may restart."""
        enter = ["ctr", "-n", "k8s.io", "task", "exec", "--exec-id", os.urandom(8).hex(), container]
        return Job(self._start(*enter, *prefix, PYTHON, "-I", "-S", "/puppet.py"))

    def describe(self) -> str:
        """For a test that has failed."""
        script = """kubectl get pods; kubectl get events | grep Warning | grep -v DNS
            tail -n 40 /var/log/pods/*/*/*.log; true"""
        return self.on_node("sh", "-c", script)
