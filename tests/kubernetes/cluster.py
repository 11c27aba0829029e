"""A real cluster (cluster.sh) whose nodes have simulated GPUs, set up as by the GPU Operator."""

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
from typing import Any, NamedTuple

import pytest
from kubernetes.nvidia_specs import OPERATORS_SPEC, operators_spec
from support import BIN, BUILD, ROOT, Job, require, require_root, wait_until
from support.host import PYTHON

SCRIPT = ROOT / "tests/kubernetes/cluster.sh"
CHART = ROOT / "deploy/helm/gpuslice"
HELM = BUILD / "deps/kubernetes/bin/helm"
PODS = "/api/v1/namespaces/default/pods"
RESOURCES = "/apis/resource.k8s.io/v1"
DRA_GATES = "DRAConsumableCapacity=true,DRAExtendedResource=true"
PATIENCE = 120


UNPRIVILEGED = {
    "runAsUser": 1234,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
}


class Refused(Exception):
    """By the API server."""


class Container(NamedTuple):
    node: str
    id: str
    restarts: int


def _busybox() -> Path | None:
    return next((BUILD / "deps/kubernetes-runtime").glob("**/bin/busybox"), None)


def _require_host() -> None:
    require_root()
    require(HELM.exists() and _busybox(), "needs deps/test-kubernetes*")
    require((BUILD / "deps/containerd-1.7").exists(), "needs containerd from deps/test.suites")
    if " - cgroup2 " not in Path("/proc/self/mountinfo").read_text():
        pytest.skip("needs cgroup v2")  # In CI too, since that cannot be installed.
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


class ControlPlane:
    """The API server and the scheduler, with as many kubelets as `nodes` says."""

    def __init__(self, nodes: int = 0, gates: str = "", scheduler: str = "") -> None:
        _require_host()
        self.nodes = [f"node{number + 1}" for number in range(nodes)]
        with contextlib.ExitStack() as self._stack:
            self.directory = Path(tempfile.mkdtemp(prefix="k8s.", dir="/tmp"))
            self._stack.callback(shutil.rmtree, self.directory)
            self._env = {"PATH": os.environ["PATH"], "DIR": str(self.directory)}
            self._env.update(OWNER=str(os.getpid()), NODES=str(nodes))
            self._env.update(FEATURE_GATES=gates, SCHEDULER=scheduler)
            self._processes = self._stack.enter_context(contextlib.ExitStack())
            self._stack.callback(self.control, "down")
            self.control("up")
            self._api = self.directory / "api.sock"
            proxy = self._start("kubectl", "proxy", f"--unix-socket={self._api}", node="control")
            proxy.stdout.readline()
            self._equip_nodes()
            self._stack = self._stack.pop_all()

    def _equip_nodes(self) -> None:
        pass

    def close(self) -> None:
        self._stack.close()

    def _start(self, *command: Any, node: str) -> subprocess.Popen:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        env = {**self._env, "NODE": node}
        process = subprocess.Popen([SCRIPT, "exec", *command], env=env, text=True, **pipes)
        return self._processes.enter_context(process)

    def attempt(self, *arguments: Any, node: str, text: str = "") -> subprocess.CompletedProcess:
        """Runs cluster.sh, with `text` as its input."""
        options = {"env": {**self._env, "NODE": node}, "capture_output": True, "text": True}
        return subprocess.run([SCRIPT, *arguments], input=text, timeout=300, **options)

    def control(self, *arguments: Any, node: str = "node1", text: str = "") -> str:
        result = self.attempt(*arguments, node=node, text=text)
        assert result.returncode == 0, f"{arguments}: {result.stdout}{result.stderr}"
        return result.stdout

    def on_node(self, *command: Any, node: str = "node1", text: str = "") -> str:
        return self.control("exec", *command, node=node, text=text)

    def request(self, path: str, method: str = "GET", body: Any = None) -> str:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(PATIENCE)
            connection.sock.connect(str(self._api))
            connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
            response = connection.getresponse()
            text = response.read().decode()
        if response.status >= 300:
            raise Refused(text)
        return text

    def items(self, path: str) -> dict[str, Any]:
        return {item["metadata"]["name"]: item for item in json.loads(self.request(path))["items"]}


class Cluster(ControlPlane):
    """Has the images localhost/gpuslice:test and localhost/workload:test."""

    def __init__(self, gpus: str, nodes: int = 1, gates: str = "") -> None:
        self._gpus = gpus
        self._machines: dict[str, str] = {}
        super().__init__(nodes, gates)

    def _equip_nodes(self) -> None:
        for node in self.nodes:
            self._start_machine(node)
        for name, files in ("gpuslice", product_files()), ("workload", _workload_files()):
            _fill(self.directory / name, files)
            self.control("image", f"localhost/{name}:test", self.directory / name)
        runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        self.request("/apis/node.k8s.io/v1/runtimeclasses", "POST", runtime)

    # Inside the node, so that NVML lists the PIDs that the node has. Its files go with $DIR.
    def _start_machine(self, node: str) -> None:
        knobs = [f"--set=uuid_seed={node[4:]}", "--set=minor_order=reversed", "--set=mig=off"]
        launch = [BIN / "gpuslice-sim", "--gpus", self._gpus, *knobs, "--", "sh", "-c"]
        hold = "echo $GPUSLICE_SIM_DIR && exec cat"
        machine = self._start("env", "TMPDIR=/var/lib", *launch, hold, node=node)
        driver = self._machines[node] = machine.stdout.readline().strip()
        script = f"""mkdir -p /var/run/cdi /run/nvidia && cat >/run/spec
            ln -s {driver} /run/nvidia/driver
            mv /run/spec /var/run/cdi/{OPERATORS_SPEC}"""
        spec = operators_spec(driver, gpus=int(self._gpus.split("x")[0]))
        self.on_node("sh", "-ec", script, node=node, text=spec)

    def reboot(self, node: str) -> None:
        self.control("reboot", node=node)
        self._start_machine(node)

    def set_knobs(self, *knobs: str, node: str) -> None:
        machine = f"GPUSLICE_SIM_DIR={self._machines[node]}"
        self.on_node("env", machine, BIN / "gpuslice-sim", "set", *knobs, node=node)

    def install(self, *options: str) -> None:
        values = "--set=image.repository=localhost/gpuslice,image.tag=test,runtimeClassName=nvidia"
        self.on_node("helm", "upgrade", "--install", "gpuslice", CHART, values, *options)

    def uninstall(self) -> None:
        self.on_node("helm", "uninstall", "gpuslice")
        self.wait(lambda: not self.pods("app.kubernetes.io/name=gpuslice"), "its pods to go")

    def leftovers(self, node: str = "node1") -> list[str]:
        """gpuslice's files, and MPS's processes."""
        places = ["/run/gpuslice", "/var/lib/gpuslice", "/dev/shm/gpuslice"]
        shared = [
            "/var/run/cdi/",
            "/var/lib/kubelet/device-plugins",
            "/var/lib/kubelet/plugins_registry",
        ]
        files = self.on_node("find", *places, *shared, "-mindepth", "1", node=node).split()
        programs = self.on_node("ps", "-eo", "comm", node=node).split()
        return [f for f in files if "gpuslice" in f] + [p for p in programs if "nvidia-cuda" in p]

    def ready_pod(self, node: str = "node1") -> Any:
        """Waits for gpuslice's pod on that node."""

        def ready() -> Any:
            for pod in self.pods("app.kubernetes.io/component=node").values():
                conditions = {c["type"]: c["status"] for c in pod["status"].get("conditions", [])}
                if conditions.get("Ready") == "True" and pod["spec"]["nodeName"] == node:
                    return pod
            return None

        return self.wait(ready, f"gpuslice's pod on {node} to be ready")

    def ls(self, node: str = "node1") -> dict[str, Any]:
        return json.loads(self.on_node(BIN / "gpuslice", "ls", "--json", node=node))

    def slices(self, node: str = "node1") -> dict[str, Any]:
        return {entry["name"]: entry for entry in self.ls(node)["slices"]}

    def create(self, name: str, *containers: Any, **spec: Any) -> None:
        spec = {"containers": containers, "restartPolicy": "Never", **spec}
        spec["terminationGracePeriodSeconds"] = 1
        self.request(PODS, "POST", {"metadata": {"name": name}, "spec": spec})

    def delete(self, *names: str) -> None:
        for name in names:
            self.request(f"{PODS}/{name}", "DELETE")
        self.wait(lambda: not set(names) & set(self.pods()), f"{names} to go")

    def outcome(self, pod: str) -> str:
        ends = {"Succeeded", "Failed"}
        return self.wait(lambda: {self.status(pod)["phase"]} & ends, f"{pod} to end").pop()

    def warnings(self, pod: str) -> str:
        selector = f"involvedObject.name={pod},type=Warning"
        events = self.items(f"/api/v1/namespaces/default/events?fieldSelector={selector}")
        return "\n".join(event["message"] for event in events.values())

    def pods(self, selector: str = "") -> dict[str, Any]:
        return self.items(f"{PODS}?labelSelector={selector}")

    def status(self, pod: str) -> dict[str, Any]:
        return json.loads(self.request(f"{PODS}/{pod}"))["status"]

    def allocatable(self, resource: str) -> int:
        node = json.loads(self.request("/api/v1/nodes/node1"))
        return int(node["status"]["allocatable"].get(resource, 0))

    def log(self, pod: str, container: str) -> str:
        return self.request(f"{PODS}/{pod}/log?container={container}")

    def wait(self, condition: Any, what: str) -> Any:
        return wait_until(condition, what, PATIENCE)

    def running(self, pod: str, restarts: int = 0, position: int = 0) -> Container:
        """Waits until one of the pod's containers runs, having restarted at least so often."""

        def container() -> Any:
            found = json.loads(self.request(f"{PODS}/{pod}"))
            assert found["status"]["phase"] != "Failed", found["status"]
            for status in found["status"].get("containerStatuses", [])[position:][:1]:
                if "running" in status["state"] and status["restartCount"] >= restarts:
                    identity = status["containerID"].split("//")[1]
                    return Container(found["spec"]["nodeName"], identity, status["restartCount"])
            return None

        return self.wait(container, f"pod {pod} to run")

    def job(self, container: Container, *prefix: str) -> Job:
        """A scriptable job in a container. It does not go through kubelet, which may restart."""
        enter = ["ctr", "-n", "k8s.io", "task", "exec", "--exec-id", os.urandom(8).hex()]
        command = [*enter, container.id, *prefix, PYTHON, "-I", "-S", "/puppet.py"]
        return Job(self._start(*command, node=container.node))

    def kill(self, container: Container) -> None:
        command = ["ctr", "-n", "k8s.io", "task", "kill", "--signal=KILL", container.id]
        self.on_node(*command, node=container.node)

    def describe(self) -> str:
        """For a test that has failed."""
        overview = "kubectl get pods -o wide; kubectl get events | grep Warning | grep -v DNS"
        scripts = {
            "control": overview,
            **dict.fromkeys(self.nodes, "tail -n 40 /var/log/pods/*/*/*.log"),
        }
        results = (self.attempt("exec", "sh", "-c", s, node=node) for node, s in scripts.items())
        return "".join(result.stdout for result in results)


@contextlib.contextmanager
def running_cluster(**options: Any) -> Iterator[Cluster]:
    with contextlib.closing(Cluster(**options)) as cluster:
        try:
            yield cluster
        except BaseException:
            print(cluster.describe())
            raise


def works(job: Job) -> bool:
    return job.launch(job.kernel(), 1000) == 0 and job.status("cuCtxSynchronize") == 0


def gpu_nodes(job: Job) -> list[str]:
    """The container's /dev/nvidiaN."""
    return sorted(
        name for name in job.eval("os.listdir('/dev')") if re.fullmatch(r"nvidia\d+", name)
    )
