"""A CUDA program that a test drives one call at a time. puppet.py is the other end."""

from __future__ import annotations

import ast
import select
import subprocess
from pathlib import Path
from typing import Any

SPIN = "gpuslice_spin"


class Out:
    """An argument that the driver writes to: a `struct` format, and the values it starts with."""

    def __init__(self, layout: str = "Q", *initial: Any) -> None:
        self._literal = {"layout": layout, "initial": initial}

    def __repr__(self) -> str:
        return repr(self._literal)


class DriverError(Exception):
    def __init__(self, name: str, code: int) -> None:
        super().__init__(f"{name} returned {code}")
        self.code = code


class Job:
    """Arguments of a call are integers, None, strings, bytes (a structure that is only read),
    lists (an array of pointers to 64-bit values, as kernels take) and `Out`s.

    A function is found by `dlsym` on the driver's handle. With `linked=True` it is found as a
    program linked to the driver finds it; with `version=12000` and perhaps `flags=2`, through
    `cuGetProcAddress`.
    """

    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        self._pid: int | None = None

    def send(self, source: str) -> None:
        """Starts some Python in the job, where puppet.py's names are defined. Does not wait."""
        self.process.stdin.write(repr(source) + "\n")
        self.process.stdin.flush()

    def answered(self, timeout: float = 0) -> bool:
        poller = select.poll()
        poller.register(self.process.stdout, select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def receive(self, timeout: float = 60) -> Any:
        """The value of the last expression of what was sent. Receive before sending again."""
        if not self.answered(timeout):
            raise TimeoutError(f"the job gave no answer in {timeout} s")
        line = self.process.stdout.readline()
        if not line:
            raise EOFError(f"the job exited with status {self.process.wait(timeout)}")
        succeeded, value = ast.literal_eval(line)
        if not succeeded:
            raise RuntimeError(f"in the job:\n{value}")
        return value

    def eval(self, source: str, timeout: float = 60) -> Any:
        self.send(source)
        return self.receive(timeout)

    def load(self, module: Path) -> Job:
        """Makes the names of a Python file available to `eval`."""
        self.eval(f"sys.path.insert(0, {str(module.parent)!r}); from {module.stem} import *")
        return self

    def start(self, name: str, *args: Any, **lookup: Any) -> None:
        """Begins a `call`, whose answer `receive` gives."""
        self.send(f"call({name!r}, *{args!r}, **{lookup!r})")

    def call(self, name: str, *args: Any, **lookup: Any) -> tuple:
        """Calls a cu* or nvml* function: its result, then the values of its `Out`s."""
        self.start(name, *args, **lookup)
        return self.receive()

    def status(self, name: str, *args: Any, **lookup: Any) -> int:
        return self.call(name, *args, **lookup)[0]

    def ok(self, name: str, *args: Any, **lookup: Any) -> Any:
        """A `call` that raises DriverError unless it succeeds: one value, or a tuple of them."""
        code, *values = self.call(name, *args, **lookup)
        if code != 0:
            raise DriverError(name, code)
        return values[0] if len(values) == 1 else tuple(values)

    @property
    def pid(self) -> int:
        """The job's own PID, which is not `process.pid` if the prefix forked."""
        self._pid = self._pid or self.eval("os.getpid()")
        return self._pid

    def exit(self) -> int:
        """Lets the job end by itself, and returns its exit status."""
        self.process.stdin.close()
        return self.process.wait(60)

    def init(self, device: int = 0) -> Job:
        """Initialises CUDA and makes the device's primary context current."""
        self.ok("cuInit", 0)
        self.context = self.ok("cuDevicePrimaryCtxRetain", Out(), device)
        self.ok("cuCtxSetCurrent", self.context)
        return self

    def alloc(self, size: int, **lookup: Any) -> int:
        name = "cuMemAlloc" if "version" in lookup else "cuMemAlloc_v2"
        return self.ok(name, Out(), size, **lookup)

    def try_alloc(self, size: int) -> int:
        """The CUresult of an allocation, which is kept if it succeeds."""
        return self.status("cuMemAlloc_v2", Out(), size)

    def free(self, pointer: int) -> None:
        self.ok("cuMemFree_v2", pointer)

    def meminfo(self) -> tuple[int, int]:
        """Free and total bytes."""
        return self.ok("cuMemGetInfo_v2", Out(), Out())

    def uuids(self) -> list[str]:
        """The GPUs that CUDA shows, in its order."""
        self.ok("cuInit", 0)
        count = self.ok("cuDeviceGetCount", Out("i"))
        parts = (self.ok("cuDeviceGetUuid", Out("4s2s2s2s6s"), i) for i in range(count))
        return ["GPU-" + "-".join(part.hex() for part in uuid) for uuid in parts]

    def nvml_device(self, index: int = 0) -> int:
        self.ok("nvmlInit_v2")
        return self.ok("nvmlDeviceGetHandleByIndex_v2", index, Out())

    def nvml_processes(self, index: int = 0, mps: bool = False) -> dict[int, int]:
        """Bytes by PID."""
        name = f"nvmlDeviceGet{'MPS' if mps else ''}ComputeRunningProcesses_v3"
        count, *fields = self.ok(name, self.nvml_device(index), Out("I", 256), Out("IQII" * 256))
        return dict(zip(fields[: 4 * count : 4], fields[1::4]))

    def kernel(self, name: str = SPIN) -> int:
        """A function of the simulated GPU: see "Kernels" in docs/internals/simulator.md."""
        module = self.ok("cuModuleLoadData", Out(), f".entry {name}()")
        return self.ok("cuModuleGetFunction", Out(), module, name)

    def launch(self, kernel: int, *parameters: int, stream: int = 0) -> int:
        """Launches one thread, and returns the CUresult. The spin kernel takes nanoseconds."""
        shape = (1, 1, 1, 1, 1, 1, 0)
        return self.status("cuLaunchKernel", kernel, *shape, stream, list(parameters), None)
