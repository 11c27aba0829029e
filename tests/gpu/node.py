"""The machine that the suite runs on, with an agent of the suite's own and one GPU chosen."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import BIN, GiB, MiB, agent
from support.host import Host

PROGRAMS = Path(__file__).parent / "programs"
MARKS_OF_MPS = ("overlap", "selftest", "CUDA_MPS_PIPE_DIRECTORY=")  # in a command
ROOM_NEEDED = 6 * GiB
LESS_THAN_A_CONTEXT = 64 * MiB
TIME_TO_EXIT = 10


def require_package(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{sys.executable} has no {name}")


class Node(Host):
    def __init__(self, wanted_gpu):
        self.directory = Path(tempfile.mkdtemp(prefix="gpuslice-tests.", dir="/tmp"))
        env = {key: value for key, value in os.environ.items() if not key.startswith("CUDA_MPS_")}
        # With no directory named, a job outside a slice would join the site's own MPS daemon.
        env["CUDA_MPS_PIPE_DIRECTORY"] = str(self.directory / "no-daemon")
        env["GPUSLICE_STATE_DIR"] = str(self.directory / "state")
        env["PATH"] = f"{BIN}:{env['PATH']}"
        super().__init__(env)
        self.left_running = []
        self._wanted_gpu = wanted_gpu
        self._exits = contextlib.ExitStack()

    def __enter__(self):
        with self._exits as stack:
            stack.callback(self._close)
            self.uuid = self._choose_gpu()
            self.env["CUDA_VISIBLE_DEVICES"] = self.uuid
            self._observer = self.driver(env={"CUDA_VISIBLE_DEVICES": ""})
            self._children.remove(self._observer.process)  # It serves every test.
            stack.callback(self._end, [self._observer.process])
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def _choose_gpu(self):
        job = self.driver()
        try:
            free = {uuid: job.eval(f"memory({uuid!r})")["free"] for uuid in job.uuids()}
        except Exception as error:
            cause = str(error).strip().splitlines()[-1]
            pytest.exit(f"no GPU can be used: {cause}. To rehearse, run this under gpuslice-sim", 3)
        job.exit()
        allowed = [uuid for uuid in free if uuid.startswith(self._wanted_gpu or "")]
        if not allowed:
            pytest.exit(f"--gpu {self._wanted_gpu} is none of {', '.join(free)}", 4)
        self.all_gpus = allowed
        return max(allowed, key=free.get)

    def describe(self):
        packages = {}
        for name in ("torch", "jax", "cupy-cuda12x", "cupy-cuda13x"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                packages[name] = importlib.metadata.version(name)
        module = Path("/proc/driver/nvidia/version")
        return {
            "gpuslice": self.run("gpuslice", "--version").stdout.strip(),
            "date": time.strftime("%Y-%m-%d"),
            "kernel": platform.release(),
            "kernel_module": module.read_text().splitlines()[0] if module.exists() else None,
            "glibc": platform.libc_ver()[1],
            "cpus": len(os.sched_getaffinity(0)),
            "python": platform.python_version(),
            "packages": packages,
            "mps": self.has_mps(),
            "gpu": self.ask("describe"),
            "memory": self.memory(),
            "other_processes": len(self.processes()),
        }

    # What NVML says outside any slice.

    def ask(self, function, *arguments):
        """Calls one of programs/driver.py's NVML functions on the chosen GPU."""
        return self._observer.eval(f"{function}(*{(self.uuid, *arguments)!r})")

    def memory(self):
        return self.ask("memory")

    def processes(self):
        """Bytes by PID, MPS's clients included."""
        return dict(self.ask("processes", "Compute") + self.ask("processes", "MPSCompute"))

    def held_by(self, job):
        """NVML's figure for a job's process. Skips the test where NVML has none."""
        return self.processes().get(job.pid) or pytest.skip("NVML gives no figure for this PID")

    # Jobs.

    def driver(self, *prefix, **options):
        """A scriptable job with programs/driver.py's names."""
        return self.job(*prefix, **options).load(PROGRAMS / "driver.py")

    def framework(self, program, *prefix, **options):
        """A scriptable job in this Python, with the names of one of programs/."""
        job = self.job(*prefix, python=[sys.executable, "-B"], **options)
        return job.load(PROGRAMS / f"{program}.py")

    def slice(self, options):
        """The words that run a command in a slice. Skips the test if others have filled the GPU."""
        self.require_room()
        return ["gpuslice", "run", "--name", "test", *options.split(), "--"]

    def beside(self, job):
        """The words that run a command in a job's slice, as a child of the job would be."""
        names = ("CUDA_", "GPUSLICE_", "LD_PRELOAD")
        variables = job.eval("dict(os.environ)").items()
        return ["env", *(f"{name}={value}" for name, value in variables if name.startswith(names))]

    def charged(self, name="test"):
        """The slice's entry for the GPU, in `gpuslice ls`."""
        return agent.slices(self)[name]["gpus"][0]

    def listed(self):
        """The GPU's entry in `gpuslice ls`."""
        return next(gpu for gpu in agent.ls(self)["gpus"] if gpu["uuid"] == self.uuid)

    def require_room(self):
        if self.memory()["free"] < ROOM_NEEDED:
            pytest.skip("other programs have left too little of the GPU's memory")

    def has_mps(self):
        return shutil.which("nvidia-cuda-mps-control") is not None

    def require_mps(self):
        if not self.has_mps():
            pytest.skip("nvidia-cuda-mps-control is not on PATH")

    def require_idle(self):
        """Call it before starting a job. It goes by memory: a container hides others' PIDs."""
        self.stop_agent()
        try:
            agent.wait_until(lambda: self.memory()["used"] < LESS_THAN_A_CONTEXT, timeout=3)
        except TimeoutError:
            pytest.skip("other programs are on the GPU")

    # Clearing up.

    def clear(self):
        children, self._children = self._children, []
        self._end(children)
        with contextlib.suppress(OSError, TimeoutError):
            agent.agent_pid(self)  # With no agent there is nothing to wait for.
            if not self.left_running:
                agent.wait_until(lambda: not agent.slices(self), timeout=TIME_TO_EXIT)

    def _end(self, children):
        """A scriptable job exits when its input closes, and the loads end by themselves.

        One that does not is killed, unless it may be an MPS client: with work in flight, its death
        could hang the server or the GPU.
        """
        for child in children:
            with contextlib.suppress(BrokenPipeError):
                if child.stdin:
                    child.stdin.close()
        deadline = time.monotonic() + TIME_TO_EXIT
        for child in children:
            try:
                child.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                if any(mark in word for word in child.args for mark in MARKS_OF_MPS):
                    self.left_running.append({"pid": child.pid, "command": child.args})
                else:
                    os.killpg(child.pid, signal.SIGKILL)

    def popen(self, *command, **options):
        # A session of its own keeps the terminal's Ctrl-C from a client with work in flight.
        return super().popen(*command, start_new_session=True, **options)

    def stop_agent(self):
        """It takes its idle MPS daemon with it. The next slice starts another."""
        if not self.left_running:
            with contextlib.suppress(OSError):
                agent.kill(agent.agent_pid(self), signal.SIGTERM)

    def _close(self):
        self.clear()
        self.stop_agent()
        if not self.left_running:
            shutil.rmtree(self.directory)
