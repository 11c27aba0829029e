"""What `gpuslice ls` shows, as records. Memory is in bytes and compute in percent."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from typing import Any, TypeVar

from gpuslice import _library
from gpuslice._errors import NotFoundError
from gpuslice._options import Percent, Size, spell

_Record = TypeVar("_Record")


@dataclasses.dataclass(frozen=True)
class Gpu:
    uuid: str
    index: int
    name: str
    memory_total: int
    memory_usable: int
    memory_granted: int
    memory_free: int  # what a new slice could have
    memory_unmanaged: int  # held by programs that are in no slice
    compute_granted: float
    time_busy: float | None
    healthy: bool
    problem: str | None
    instance: int | None = None  # of a MIG instance, whose GPU's index is `index`
    drained: str | None = None  # why it is out of service


@dataclasses.dataclass(frozen=True)
class Grant:
    """A slice's part of one GPU."""

    uuid: str
    index: int
    memory_limit: int
    memory_used: int
    memory_peak: int
    refusals: int  # allocations refused at the limit
    compute_limit: float | None
    compute_used: float | None  # known only where launches are paced
    compute_in_force: float | None = None  # what compute_limit comes to, as things stand
    held_seconds: float | None = None  # for which launches have waited
    memory_refused: int | None = None  # the last allocation that was
    memory_needed: int | None = None  # the least cap under which that would have fitted
    gpu_seconds: float | None = None  # these three as in Usage
    used_gpu_seconds: float | None = None
    busy_seconds: float | None = None
    instance: int | None = None  # as in Gpu


@dataclasses.dataclass(frozen=True)
class Slice:
    name: str
    user: str
    state: str  # running, stopping, ending, ended, kept, suspending, suspended or resuming
    mode: str  # overlap or isolated
    mode_reason: str
    burst: bool
    processes: int
    pids: tuple[int, ...]
    command: str
    started: float  # in seconds since 1970
    ended: float | None
    warnings: tuple[str, ...]
    gpus: tuple[Grant, ...]
    id: int | None = None
    uid: int | None = None
    exit_status: int | None = None  # as a shell reports it
    seconds_left: float | None = None  # of its user's run time or, once it is kept, of that
    family: str | None = None  # its name without a number that was made up for it
    stopped: bool | None = None  # True if the agent has stopped it
    priority: str | None = None
    suspendable: bool | None = None
    suspend_idle_seconds: float | None = None
    idle_seconds: float | None = None  # since its last GPU work; known only if it is suspendable
    waiting_for: str | None = None  # what keeps it from running
    memory_on_host: int | None = None  # while it is suspended
    suspensions: int | None = None
    suspended_seconds: float | None = None
    enforced_by: tuple[str, ...] | None = None  # of library, mps, driver and mig

    def resize(self, *, memory: Size | None = None, compute: Percent | None = None) -> Slice:
        """As `gpuslice set`. It returns the slice as it is then."""
        is_own = self.uid in (None, os.geteuid())
        self._as_it_is()  # Once it has ended, its name may be another job's.
        name = self.name if is_own else f"{self.uid}/{self.name}"
        _library.command("set", spell(memory=memory, compute=compute), name)
        return self._as_it_is()

    def _as_it_is(self) -> Slice:
        for each in slices():
            if (each.name, each.started) == (self.name, self.started):
                return each
        raise NotFoundError(f"the slice '{self.name}' has ended")

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(f"{self.name} ({self.state}, {self.mode})")
        for gpu in self.gpus:
            used, limit = gpu.memory_used / 2**30, gpu.memory_limit / 2**30
            peak = math.ceil(100 * gpu.memory_peak / 2**30) / 100  # enough, if it is typed back
            name = gpu.index if gpu.instance is None else f"{gpu.index}:{gpu.instance}"
            printer.text(f"\n  GPU {name}: {used:.2f} of {limit:.2f} GiB, {peak:.2f} at peak")
            if gpu.compute_limit:
                printer.text(f", {gpu.compute_limit:g}% of compute")


def record(kind: type[_Record], fields: dict[str, Any]) -> _Record:
    def frozen(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    return kind(*(frozen(fields.get(field.name)) for field in dataclasses.fields(kind)))  # type: ignore[arg-type]


def status(ended: bool = False) -> Any:
    return json.loads(_library.call_for_bytes("status", int(ended)))


def gpus() -> list[Gpu]:
    """This machine's GPUs, in nvidia-smi's order."""
    return [record(Gpu, gpu) for gpu in status()["gpus"]]


def slices(*, ended: bool = False) -> list[Slice]:
    """The running slices, oldest first. With `ended`, recent ones follow."""
    return [
        record(Slice, {**each, "gpus": [record(Grant, grant) for grant in each["gpus"]]})
        for each in status(ended)["slices"]
    ]


def newest_named(name: str) -> Slice | None:
    """This user's running or last slice of that name."""
    own = (each for each in slices(ended=True) if each.uid in (None, os.geteuid()))
    named = [each for each in own if each.name == name and each.state != "kept"]
    return max(named, key=lambda each: each.started, default=None)


def current() -> Slice | None:
    """The slice that this process is in, as it is now, or None if it is in none."""
    if not (directory := os.environ.get("GPUSLICE_SLICE")):
        return None
    for each in slices():
        if each.state != "kept" and (
            str(each.id) == os.path.basename(directory) or os.getpid() in each.pids
        ):
            return each
    return None
