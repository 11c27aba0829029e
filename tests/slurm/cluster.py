"""A real slurmctld and slurmd on one node with simulated GPUs, sealed in namespaces."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from support import BUILD, Job, public_build, require, require_cgroup_v1, require_root, wait_until
from support.host import PYTHON
from support.machine import FOREIGN_VARIABLES

ALICE, BOB = 61001, 61002
GPUS = 12
RELEASE = os.environ.get("TEST_SLURM_RELEASE", "22.05")  # Debian 12's; or 24.11, Debian 13's
PACKAGES = BUILD / ("deps/slurm" if RELEASE == "22.05" else f"deps/slurm-{RELEASE}")
HEADERS = (BUILD / "deps/spank" if RELEASE == "22.05" else PACKAGES) / "usr/include"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
HIERARCHIES = ("devices", "freezer")

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={dir}/munge.sock
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool-%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MessageTimeout=60
ReturnToService=0
KillWait=1
PrologEpilogTimeout=120
GresTypes=gpu,{sharing}
NodeName=n1 NodeAddr=127.0.0.1 CPUs=64 Gres=gpu:sim:{gpus},{sharing}:{shares}
PartitionName=all Nodes=n1 Default=YES
"""
HOOKS = "Prolog={dir}/prolog\nEpilog={dir}/epilog\nTaskProlog={dir}/taskprolog\n"
GRES_CONF = {
    "mps": "Name=gpu Type=sim File={dir}/nvidia[0-11]\nName=mps Count=1200 Flags=all_sharing\n",
    "shard": "Name=gpu Type=sim File={dir}/nvidia[0-11]\n",
}


class Cluster:
    """Leaving its `with` block ends every process in it.

    Minor numbers run against NVML's order and CUDA's differs from both, so Slurm's GPU `n` is
    NVML's `11 - n`. A GPU has 100 of mps, or 4 shards. `plugins` are the sources of SPANK plugins,
    which take the place of the three hooks. With `detectable`, the node has the files in which
    AutoDetect=nvidia finds GPUs. `prepare` is a script to run on the node before its daemons.
    """

    def __init__(
        self,
        sharing: str = "mps",
        *,
        conf: str = "",
        gres: str | None = None,
        gpus: int = GPUS,
        shares: int | None = None,
        agent: str = "",
        constrain_devices: bool = False,
        plugins: Sequence[Path] = (),
        detectable: bool = False,
        prepare: str = "",
    ) -> None:
        require_root()
        require((PACKAGES / "usr/bin/srun").exists(), "needs Slurm: run tools/install-deps test")
        require(shutil.which("ip", path=SYSTEM_PATH), "needs ip")
        self.bin = public_build() / "bin"
        with contextlib.ExitStack() as self._stack:
            self.dir = Path(tempfile.mkdtemp(prefix="gpuslice-slurm.", dir="/tmp"))
            self._stack.callback(shutil.rmtree, self.dir)
            if constrain_devices:
                conf += "TaskPlugin=task/cgroup\n"
            if shares is None:
                shares = gpus * {"mps": 100, "shard": 4}[sharing]
            values = {"dir": self.dir, "sharing": sharing, "gpus": gpus, "shares": shares}
            self._write_files(
                {
                    "slurm.conf": (SLURM_CONF + ("" if plugins else HOOKS) + conf).format(**values),
                    "gres.conf": (gres or GRES_CONF[sharing]).format(**values),
                    "cgroup.conf": "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n",
                    "agent.yaml": f"gpuslice: {{{agent}}}",
                }
            )
            self._build_plugins(plugins)
            if detectable:
                (self.dir / "detectable").touch()
            self._boot(HIERARCHIES if constrain_devices else (), prepare)
            self._stack = self._stack.pop_all()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _write_files(self, files: Mapping[str, str]) -> None:
        self.dir.chmod(0o755)
        for name in ("state", "spool-n1", "out"):
            (self.dir / name).mkdir()
        (self.dir / "out").chmod(0o1777)
        users = {"root": 0, "alice": ALICE, "bob": BOB}.items()
        passwd = "".join(f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in users)
        group = "".join(f"{name}:x:{uid}:\n" for name, uid in users)
        for name, text in {**files, "passwd": passwd, "group": group}.items():
            (self.dir / name).write_text(text)
        for minor in range(GPUS):
            os.mknod(self.dir / f"nvidia{minor}", stat.S_IFCHR | 0o666, os.makedev(240, minor))
        for hook in ("prolog", "epilog", "taskprolog"):
            self.set_hook(hook)

    def _build_plugins(self, sources: Sequence[Path]) -> None:
        lines = []
        for source in sources:
            require(
                (HEADERS / "slurm/spank.h").exists(), "needs spank.h: run tools/install-deps test"
            )
            library = self.dir / f"{source.stem}.so"
            build = ["cc", "-shared", "-fPIC", "-o", library, source]
            subprocess.run([*build, "-Wall", "-Wextra", "-Werror", "-isystem", HEADERS], check=True)
            program = self.dir / "enroot" if "pyxis" in source.stem else self.bin / "gpuslice-slurm"
            lines.append(f"required {library} {program}\n")
        (self.dir / "plugstack.conf").write_text("".join(lines))

    def _make_cgroup(self, hierarchy: str) -> Path:
        require_cgroup_v1(hierarchy)
        lines = (line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines())
        own = next(path for _, name, path in lines if name == hierarchy)
        cgroup = Path(f"/sys/fs/cgroup/{hierarchy}{own}") / self.dir.name
        cgroup.mkdir()
        remove = ["find", cgroup, "-depth", "-type", "d", "-delete"]
        self._stack.callback(wait_until, lambda: subprocess.call(remove) == 0, "empty cgroups")
        return cgroup

    def _boot(self, hierarchies: Sequence[str], prepare: str) -> None:
        join = "".join(f"echo $$ >{self._make_cgroup(one)}/cgroup.procs; " for one in hierarchies)
        seal = "unshare --net --mount --ipc --cgroup --pid --fork --kill-child --mount-proc"
        machine = f"--gpus {GPUS}x16GiB --set minor_order=reversed --set cuda_order=rotated"
        boot = [
            self.bin / "gpuslice-sim",
            Path(__file__).with_name("boot.sh"),
            self.dir,
            BUILD,
            PACKAGES,
            *hierarchies,
        ]
        env = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN_VARIABLES)}
        self._children: list[subprocess.Popen] = []
        self._seal = subprocess.Popen(
            ["sh", "-ec", f'{join}exec {seal} "$0" {machine} -- "$@"', *boot],
            env={**env, "PATH": SYSTEM_PATH, "SLURM_CONF": str(self.dir / "slurm.conf")},
            stdin=subprocess.PIPE,
        )
        self._stack.callback(self._shut_down)
        wait_until((self.dir / "environment").exists, "the namespaces")
        listing = (self.dir / "environment").read_text()
        self.env = dict(entry.split("=", 1) for entry in listing.split("\0")[:-1])
        del self.env["GPUSLICE_STATE_DIR"]
        pid = self._seal.pid
        self._init = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
        if prepare:
            self.run("sh", "-ec", prepare)
        self.start_agent()
        wait_until(lambda: ":1AA1 " in self.path("/proc/1/net/tcp").read_text(), "port 6817")
        self.start_slurmd()
        wait_until(lambda: self.node_state() == "idle", "an idle node")

    def _shut_down(self) -> None:
        self._seal.communicate(timeout=60)
        for child in self._children:
            child.kill()
            with contextlib.suppress(BrokenPipeError), child:
                pass

    # Commands on the node.

    def path(self, path: str) -> Path:
        """Where a path of the node's is, seen from outside."""
        return Path(f"/proc/{self._init}/root{path}")

    def popen(
        self, *command: Any, uid: int = 0, env: Mapping | None = None, **options: Any
    ) -> subprocess.Popen:
        """`env` adds variables; a value of None removes one."""
        enter = f"/usr/bin/nsenter -t {self._init} -m -n -i -p -S {uid} -G {uid}".split()
        variables = {**self.env, **(env or {})}
        child = subprocess.Popen(
            [*enter, *map(str, command)],
            env={key: str(value) for key, value in variables.items() if value is not None},
            **{"text": True, "stdin": subprocess.DEVNULL, **options},
        )
        self._children.append(child)
        return child

    def run(self, *command: Any, check: bool = True, **options: Any) -> subprocess.CompletedProcess:
        child = self.popen(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        out, err = child.communicate(timeout=90)
        self._children.remove(child)
        assert not check or child.returncode == 0, f"{command}: {out}{err}"
        return subprocess.CompletedProcess(command, child.returncode, out, err)

    def _daemon(self, name: str, *arguments: Any) -> int:
        """Starts it with a log, and returns its PID on the node."""
        start = f'"$@" >>{self.dir}/{name}.log 2>&1 & echo $!'
        return int(self.run("sh", "-c", start, "sh", name, *arguments).stdout)

    def start_agent(self) -> None:
        self.agent = self._daemon("gpusliced", "--config", self.dir / "agent.yaml")
        wait_until(self.path("/run/gpuslice/agent.sock").exists, "the agent's socket")
        self.run("gpuslice", "ready", "--wait=30s")

    def start_slurmd(self) -> None:
        self.slurmd = self._daemon("slurmd", "-D", "-N", "n1")

    def kill(self, pid: int, signal: str = "KILL") -> None:
        self.run("sh", "-c", f"kill -{signal} {pid}")
        wait_until(lambda: not self.path(f"/proc/{pid}").exists(), f"process {pid} to end")

    def set(self, *settings: str) -> None:
        self.run("gpuslice-sim", "set", *settings)

    def set_hook(self, hook: str, script: str | None = None) -> None:
        """Makes the hook gpuslice-slurm itself, or a shell script in which that is $HOOK."""
        program, new = self.bin / "gpuslice-slurm", self.dir / "new-hook"
        if script is None:
            new.symlink_to(program)
        else:
            new.write_text(f"#!/bin/sh\nPATH={SYSTEM_PATH} HOOK={program}\n{script}\n")
            new.chmod(0o755)
        new.rename(self.dir / hook)

    def own_etc(self) -> None:
        """Makes changes to /etc the node's alone."""
        layers = "lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc.work"
        self.run("mkdir", "/run/etc", "/run/etc.work")
        self.run("cp", self.dir / "passwd", self.dir / "group", "/run/etc")
        self.run("mount", "-t", "overlay", "-o", layers, "overlay", "/etc")

    def replace_scontrol(self, script: str) -> None:
        (self.dir / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
        (self.dir / "scontrol").chmod(0o755)
        self.run("mount", "--bind", self.dir / "scontrol", "/usr/local/bin/scontrol")

    # Jobs.

    def srun(self, *arguments: Any, uid: int = ALICE, **options: Any) -> Any:
        return self.run("srun", *arguments, uid=uid, **options)

    def environment(self, *arguments: Any, **options: Any) -> dict[str, str]:
        """What a step finds."""
        listing = self.srun(*arguments, "/usr/bin/env", "-0", **options).stdout
        return dict(entry.split("=", 1) for entry in listing.split("\0")[:-1])

    def job(self, *arguments: Any, uid: int = ALICE, **options: Any) -> Job:
        """A scriptable job under srun, once it is running. Its `id` is Slurm's."""
        puppet = [PYTHON, "-I", "-S", public_build() / "puppet.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        job = Job(self.popen("srun", *arguments, *puppet, uid=uid, **pipes, **options))
        job.id = job.eval("os.environ['SLURM_JOB_ID']")
        return job

    def allocate(self, *arguments: Any, uid: int = ALICE) -> str:
        """A job with no step, and its ID."""
        told = self.run("salloc", "--no-shell", *arguments, uid=uid).stderr
        return told.split("Granted job allocation ")[1].split()[0]

    def sbatch(self, script: str, *arguments: Any, uid: int = ALICE) -> str:
        output = f"--output={self.dir}/out/%j"
        command = ["sbatch", "--parsable", output, "--open-mode=append", *arguments]
        return self.run(*command, f"--wrap={script}", uid=uid).stdout.strip()

    def output(self, job_id: str) -> str:
        path = self.dir / "out" / job_id
        return path.read_text() if path.exists() else ""

    def wait_for_end(self, *job_ids: str) -> None:
        """Until these jobs, or all, have ended and their epilogs have run."""

        def ended() -> bool:
            listed = set(self.run("squeue", "-h", "-o%i").stdout.split())
            return not (listed & set(job_ids) if job_ids else listed)

        wait_until(ended, "jobs to end", 60)

    def cancel(self, *job_ids: str) -> None:
        self.run("scancel", *(job_ids or ["--partition=all"]))
        self.wait_for_end(*job_ids)

    # What there is to see.

    def node_state(self) -> str:
        return self.run("sinfo", "-h", "-o%t").stdout.strip()

    def drain_reason(self) -> str:
        return self.run("sinfo", "-h", "-o%E").stdout.strip()

    def log(self, name: str) -> str:
        return (self.dir / f"{name}.log").read_text()

    def status(self) -> dict[str, Any]:
        return json.loads(self.run("gpuslice", "ls", "--json").stdout)

    def slices(self) -> dict[str, dict[str, Any]]:
        """By job ID."""
        return {one["name"].removeprefix("slurm-"): one for one in self.status()["slices"]}

    def gpu(self, slurm_id: int) -> dict[str, Any]:
        return self.status()["gpus"][GPUS - 1 - slurm_id]

    def inspect(self) -> dict[str, Any]:
        return json.loads(self.run("gpuslice-sim", "inspect").stdout)

    def mps_server(self, job: Job) -> int | None:
        """The PID of the server that the job is really a client of."""
        (process,) = (one for one in self.inspect()["processes"] if one["pid"] == job.pid)
        return process.get("server_pid")

    def mps_servers(self) -> dict[int, int]:
        """The PID of the server on each GPU that really has one, by Slurm's ID."""
        return {
            GPUS - 1 - index: process["pid"]
            for process in self.inspect()["processes"]
            if (process["kind"], process["state"]) == ("mps_server", "running")
            for index, use in enumerate(process["gpus"])
            if use["memory_held"]
        }

    def hook(self, name: str, job_id: Any, **variables: Any) -> subprocess.CompletedProcess:
        """Runs "prolog", "epilog" or "taskprolog" by hand, with what slurmd would give it."""
        env = {
            **dict.fromkeys(self.env),
            "SLURM_CONF": self.env["SLURM_CONF"],
            "SLURMD_NODENAME": "n1",
            "SLURM_SCRIPT_CONTEXT": "prolog_task" if name == "taskprolog" else f"{name}_slurmd",
            "SLURM_JOB_ID": job_id,
            "SLURM_JOB_UID": ALICE,
            "SLURM_JOB_GID": ALICE,
            **variables,
        }
        uid = ALICE if name == "taskprolog" else 0
        return self.run(self.bin / "gpuslice-slurm", env=env, uid=uid, check=False)

    def be_impatient(self) -> None:
        """The hooks wait a quarter of Slurm's timeout, which they reread and slurmd does not."""
        conf = self.dir / "slurm.conf"
        conf.write_text(conf.read_text().replace("EpilogTimeout=120", "EpilogTimeout=2"))
