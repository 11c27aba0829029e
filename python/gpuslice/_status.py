"""What `gpuslice ls` shows, as records. Memory is in bytes and compute in percent."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, TypeVar

from gpuslice import _library

_Record = TypeVar("_Record", "Gpu", "Grant", "Slice")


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


@dataclasses.dataclass(frozen=True)
class Slice:
    name: str
    user: str
    state: str  # running, stopping, ending or ended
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


def _record(kind: type[_Record], fields: dict[str, Any]) -> _Record:
    def frozen(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    return kind(*(frozen(fields.get(field.name)) for field in dataclasses.fields(kind)))


def status(ended: bool = False) -> Any:
    return json.loads(_library.call_for_bytes("status", int(ended)))


def gpus() -> list[Gpu]:
    """This machine's GPUs, in nvidia-smi's order."""
    return [_record(Gpu, gpu) for gpu in status()["gpus"]]


def slices(*, ended: bool = False) -> list[Slice]:
    """The running slices, oldest first. With `ended`, recent ones follow."""
    return [
        _record(Slice, {**each, "gpus": [_record(Grant, grant) for grant in each["gpus"]]})
        for each in status(ended)["slices"]
    ]


def stop(name: str) -> None:
    """Ends a job without harming its neighbours, as `gpuslice stop` does."""
    _library.call("stop", _library.c_text(name))
