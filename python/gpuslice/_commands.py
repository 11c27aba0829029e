"""The commands that act on jobs and GPUs by name, and the accounts."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import Literal

from gpuslice import _library
from gpuslice._options import Time, Wait, spell
from gpuslice._status import record


def stop(
    name: str | None = None,
    *names: str,
    all: bool = False,
    grace: Time | None = None,
    main_only: bool = False,
) -> None:
    """Ends jobs without harming their neighbours, as `gpuslice stop` does."""
    options = spell(all=all, grace=grace, main_only=main_only)
    if name is not None and not names and not options:
        _library.call("stop", _library.c_text(name))
    else:
        _library.command("stop", options, *([] if name is None else [name]), *names)


def suspend(name: str) -> None:
    """Moves a job to host memory and frees its room, as `gpuslice suspend` does."""
    _library.command("suspend", [], name)


def resume(name: str, *, wait: Wait = False) -> None:
    """Brings a suspended job back, as `gpuslice resume` does."""
    _library.command("resume", spell(wait=wait), name)


def logs(name: str, *, follow: bool = False) -> Iterator[str]:
    """The lines of a detached job's output. With `follow`, until the job ends."""
    with _library.start_command("logs", spell(follow=follow), name) as process:
        try:
            yield from (line.decode(errors="replace") for line in process.stdout or ())
            _library.finish_command(process)
        finally:
            process.kill()


def drain(gpu: int | str, *, reason: str | None = None, wait: Wait = False) -> None:
    """Takes a GPU out of service, as `gpuslice drain` does. With `wait`, until its jobs end."""
    _library.command("drain", spell(reason=reason or None, wait=wait), str(gpu))


def undrain(gpu: int | str) -> None:
    """Puts a GPU back in service."""
    _library.command("undrain", [], str(gpu))


@dataclasses.dataclass(frozen=True)
class Usage:
    """What some jobs add up to. Of the first four fields, it has those that they have in common."""

    user: str | None
    name: str | None
    gpu: int | None
    uuid: str | None
    jobs: int
    failed: int
    out_of_memory: int  # those that failed after a refused allocation
    gpu_seconds: float  # granted: a quarter of a GPU's memory for 8 s is 2
    used_gpu_seconds: float  # the same, with each job's peak in place of its cap
    busy_seconds: float | None  # for which kernels ran, as far as that is known
    memory_peak: int


def usage(*, since: Time | None = None, by: Literal["user", "gpu", "name"] = "user") -> list[Usage]:
    """As `gpuslice usage`: the largest first."""
    report = json.loads(_library.command("usage", spell(since=since, by=by, json=True)))
    return [record(Usage, row) for row in report["rows"]]
