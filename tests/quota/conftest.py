"""Fixtures that put a job under the quota library with no agent."""

import ast
import itertools
import subprocess

import pytest
from support import BUILD, LIB

LIBRARY = LIB / "libgpuslice-quota.so"


class Limited:
    """Starts the processes of one job. `stderr()` is what they have all written there."""

    def __init__(self, machine, directory, env):
        self.machine = machine
        self.directory = directory
        self.ledger = directory / "ledger"
        self.env = {"LD_PRELOAD": LIBRARY, **env}

    def job(self, *prefix, **env):
        with open(self.directory / "stderr", "a") as stderr:
            return self.machine.job(*prefix, env={**self.env, **env}, stderr=stderr)

    def run(self, *command, **env):
        return self.machine.run(*command, env={**self.env, **env}, check=True, timeout=150)

    def stderr(self):
        return (self.directory / "stderr").read_text()


class Slice(Limited):
    """A slice whose ledger the test keeps, as the agent would."""

    def __init__(self, machine, directory, memory, gpus, pipes, compute, processes):
        super().__init__(machine, directory, {"GPUSLICE_SLICE": directory})
        every = machine.uuids()
        self.uuids = [every[gpu] if isinstance(gpu, int) else gpu for gpu in gpus]
        self._mode = ("overlap" if pipes else "isolated", pipes, processes)
        self._write("create", memory, compute)

    def _as_agent(self, command, *words):
        program = BUILD / "tests/quota-agent-side"
        arguments = [program, command, self.ledger, *map(str, words)]
        return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout

    def _write(self, command, memory, compute):
        limits = memory if isinstance(memory, list) else [memory] * len(self.uuids)
        gpus = [(uuid, limit, compute) for uuid, limit in zip(self.uuids, limits)]
        self._as_agent(command, *self._mode, *itertools.chain(*gpus))

    def update(self, memory, compute=0):
        self._write("update", memory, compute)

    def close(self):
        self._as_agent("close")

    def usage(self):
        return ast.literal_eval(self._as_agent("read"))

    def used(self, gpu=0):
        return self.usage()["gpus"][gpu]["memory"]


@pytest.fixture
def directories(tmp_path_factory):
    return lambda: tmp_path_factory.mktemp("job")


@pytest.fixture
def new_slice(directories):
    """`new_slice(machine, memory)`. GPUs go by NVML's index; `pipes` asks for mode overlap."""

    def make(machine, memory, gpus=(0,), pipes="", compute=0, processes=1):
        return Slice(machine, directories(), memory, gpus, pipes, compute, processes)

    return make


@pytest.fixture
def hami(directories):
    """`hami(machine, VARIABLE=value)`: a job that has only HAMi's variables."""

    def make(machine, **env):
        directory = directories()
        env = {"CUDA_DEVICE_MEMORY_SHARED_CACHE": directory / "ledger", **env}
        return Limited(machine, directory, env)

    return make
