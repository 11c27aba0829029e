"""A machine with simulated GPUs, a system agent and real engines, sealed in namespaces."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
from support import BUILD, public_build, require, require_root, wait_until
from support.host import Host

ALICE = 61001
IMAGE = "localhost/load:1"
DEPS = (BUILD / "deps").resolve()
NEEDED = ("containers/usr/bin/podman", "kubernetes-runtime/usr/sbin/runc")
# What NVIDIA's toolkit would give a container: here, the simulator's driver.
GPUS = ("--device", "nvidia.com/gpu=all")

CONTAINERS_CONF = """\
[containers]
netns = "none"
pids_limit = 0
default_sysctls = []
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
log_driver = "k8s-file"
[network]
network_backend = "cni"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
conmon_path = ["/usr/local/bin/conmon"]
[engine.runtimes]
runc = ["/usr/local/bin/runc"]
"""
ETC = {
    "passwd": f"root:x:0:0::/root:/bin/sh\nalice:x:{ALICE}:{ALICE}::/run/alice:/bin/sh\n",
    "group": f"root:x:0:\nalice:x:{ALICE}:\n",
    "subuid": "alice:200000:65536\n",
    "subgid": "alice:200000:65536\n",
    "containers/containers.conf": CONTAINERS_CONF,
    "containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
    "docker/daemon.json": json.dumps(
        {
            "features": {"cdi": True},
            "storage-driver": "vfs",
            "bridge": "none",
            **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq"), False),
        }
    ),
}
# dockerd sets some of the kernel's limits, which are the whole machine's.
DOCKERD = "mount --bind -o ro /proc/sys /proc/sys && mount --make-rshared / && exec dockerd"


def own_cgroup() -> Path:
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    top = next((point for _, point, kind, *_ in mounts if kind == "cgroup2"), None)
    if top is None:
        pytest.skip("needs a cgroup v2 hierarchy")
    return Path(top + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


def make_root(root: Path) -> None:
    """A root file system with glibc, BusyBox and gpuslice-load."""
    load = public_build() / "bin/gpuslice-load"
    users = [load, *(public_build() / "lib").glob("gpuslice-sim/*.so.1")]
    users.append(public_build() / "lib/libgpuslice-quota.so")
    needs = subprocess.run(["ldd", *users], capture_output=True, text=True, check=True).stdout
    for library in set(re.findall(r"(/\S+) \(0x", needs)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    for directory in ("bin", "dev", "etc", "proc", "run", "sys", "tmp", "usr/lib", "var/tmp"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    shutil.copy(load, root / "bin")
    subprocess.run(["strip", root / "bin/gpuslice-load"], check=True)
    shutil.copy(DEPS / "kubernetes-runtime/bin/busybox", root / "bin")
    for name in ("env", "sh", "sleep", "true"):
        (root / "bin" / name).symlink_to("busybox")
    for name in ("passwd", "group"):
        (root / "etc" / name).write_text(ETC[name])


class Workstation(Host):
    """Leaving its `with` block ends every process in it. `agent` is the agent's configuration."""

    def __init__(
        self, gpus: str = "2x16GiB", agent: str = "", settings: Sequence[str] = ()
    ) -> None:
        require_root()
        require(all((DEPS / path).exists() for path in NEEDED), "run tools/install-deps test")
        self._engines: set[tuple[str, int | None]] = set()
        with contextlib.ExitStack() as self._stack:
            self.dir = Path(tempfile.mkdtemp(prefix="gpuslice-engines.", dir="/tmp"))
            self._stack.callback(shutil.rmtree, self.dir)
            self.dir.chmod(0o755)
            self.root = self.dir / "root"
            make_root(self.root)
            subprocess.run(["tar", "-cf", self.dir / "image.tar", "-C", self.root, "."], check=True)
            for name, text in {**ETC, "gpuslice/config.yaml": f"gpuslice: {{{agent}}}"}.items():
                (self.dir / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
                (self.dir / "etc" / name).write_text(text)
            self._boot(gpus, settings)
            self._stack = self._stack.pop_all()

    def __enter__(self) -> Workstation:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _boot(self, gpus: str, settings: Sequence[str]) -> None:
        self._cgroup = own_cgroup() / self.dir.name
        self._cgroup.mkdir()
        remove = ["find", self._cgroup, "-depth", "-type", "d", "-delete"]
        self._stack.callback(wait_until, lambda: subprocess.call(remove) == 0, "empty cgroups")
        self._join = ["/bin/sh", "-ec", f'echo $$ >{self._cgroup}/cgroup.procs; exec "$@"', "sh"]
        seal = "unshare --net --mount --ipc --uts --cgroup --pid --fork --kill-child --mount-proc"
        machine = [public_build() / "bin/gpuslice-sim", "--gpus", gpus]
        machine += [*(f"--set={setting}" for setting in settings), "--"]
        boot = [Path(__file__).with_name("boot.sh"), self.dir, DEPS]
        self._seal = subprocess.Popen(
            [*self._join, *seal.split(), *machine, *boot],
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/run"},
            stdin=subprocess.PIPE,
        )
        self._stack.callback(self._shut_down)
        self._children = []
        listing = self.dir / "environment"
        wait_until(lambda: listing.exists() or self._seal.poll() is not None, "the namespaces")
        super().__init__(dict(e.split("=", 1) for e in listing.read_text().split("\0")[:-1]))
        del self.env["GPUSLICE_STATE_DIR"]
        self.env["STORAGE_DRIVER"] = "vfs"
        pid = self._seal.pid
        self._init = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
        self.state_dir = self.path("/run/gpuslice")
        self.run("install", "-d", f"--owner={ALICE}", "--mode=700", "/run/alice", check=True)
        self._daemon("gpusliced", "gpusliced", "--config", "/etc/gpuslice/config.yaml")
        wait_until((self.state_dir / "agent.sock").exists, "the agent's socket")
        self._describe_gpus()

    def _shut_down(self) -> None:
        self._seal.communicate(timeout=60)
        for child in self._children:
            child.kill()
            with contextlib.suppress(BrokenPipeError), child:
                pass

    def _daemon(self, name: str, *command: Any) -> subprocess.Popen:
        with (self.dir / f"{name}.log").open("w") as log:
            return self.popen(*command, stdout=log, stderr=log)

    def _describe_gpus(self) -> None:
        """Stands in for NVIDIA's CDI spec. The device `1` has only the second GPU's file."""
        driver = self.env["GPUSLICE_SIM_DIR"]
        self.driver = {
            f"{driver}/{name}": f"/usr/lib/{name}" for name in ("libcuda.so.1", "libnvidia-ml.so.1")
        }
        self.driver[driver] = "/usr/lib/gpuslice-sim.link"
        mounts = [
            {"hostPath": source, "containerPath": target, "options": ["bind"]}
            for source, target in self.driver.items()
        ]
        node = {"path": "/dev/nvidia1", "type": "c", "major": 240, "minor": 1}
        spec = {
            "cdiVersion": "0.5.0",
            "kind": "nvidia.com/gpu",
            "containerEdits": {"mounts": mounts},
            "devices": [
                {"name": "all", "containerEdits": {"env": ["NVIDIA_VISIBLE_DEVICES=void"]}},
                {"name": "1", "containerEdits": {"deviceNodes": [node]}},
            ],
        }
        self.path("/run/cdi").mkdir()
        self.path("/run/cdi/nvidia.json").write_text(json.dumps(spec))

    def path(self, path: str) -> Path:
        """Where a path of the machine's is, seen from outside."""
        return Path(f"/proc/{self._init}/root{path}")

    def popen(self, *command: Any, uid: int | None = None, **options: Any) -> subprocess.Popen:
        enter = f"nsenter -t {self._init} -m -n -i -u -p -C -S {uid or 0} -G {uid or 0}".split()
        home = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), "/run/alice") if uid else {}
        options["env"] = {**home, **(options.get("env") or {})}
        return super().popen(*self._join, *enter, *command, **options)

    def log(self, name: str) -> str:
        return (self.dir / f"{name}.log").read_text()

    def start_engine(self, name: str, uid: int | None = None) -> None:
        """Gets "docker" or "podman" ready for that user, with the image."""
        if (name, uid) in self._engines:
            return
        if name == "docker":
            require((DEPS / "docker/usr/sbin/dockerd").exists(), "needs Debian's dockerd")
            daemon = self._daemon("dockerd", "unshare", "--mount", "sh", "-c", DOCKERD)
            wait_until(lambda: daemon.poll() or "API listen" in self.log("dockerd"), "dockerd", 90)
            if daemon.poll():
                pytest.skip(f"dockerd does not start here: {self.log('dockerd')[-300:]}")

        self.run(name, "import", self.dir / "image.tar", IMAGE, uid=uid, check=True)
        self._engines.add((name, uid))
