"""One exception for each gpuslice_result of the C API."""

from __future__ import annotations

import signal
from typing import Any


class Error(Exception):
    """A failure of gpuslice itself. The message is the command line's: cause, then next step."""


class InvalidRequestError(Error, ValueError):
    """The request makes no sense."""


class NotFoundError(Error, LookupError):
    """There is no such GPU, slice or MPS server."""


class AlreadyExistsError(Error):
    """The name is taken, or the MPS daemon has other settings."""


class NoCapacityError(Error):
    """There is no room."""


class NoDriverError(Error):
    """There is no NVIDIA driver, or no GPU."""


class MpsError(Error):
    """MPS is missing or does not work."""


class DeniedError(Error):
    """It is not this user's to touch."""


class TimedOutError(Error):
    """The agent, the driver or MPS did not answer in time."""


class UnavailableError(Error):
    """There is no agent, or it cannot serve now."""


class GpuFaultError(Error):
    """A GPU, or MPS on it, is beyond recovery."""


class WorkerCrashedError(Error):
    """A pool's worker ended in the middle of a call. `returncode` is as in `subprocess`."""

    def __init__(self, returncode: int) -> None:
        super().__init__(returncode)
        self.returncode = returncode

    def __str__(self) -> str:
        return f"the worker {describe_end(self.returncode)} before its call returned"


class OutOfMemoryError(Error):
    """A pool's call failed after its slice had refused it an allocation.

    `memory_limit` is the slice's cap and `memory_needed` the least under which that allocation
    would have fitted, in bytes. It is also of the class of the call's own exception.
    """

    memory_limit: int
    memory_needed: int | None
    _message = "out of GPU memory"

    def __str__(self) -> str:
        return self._message

    def __reduce__(self) -> tuple[Any, ...]:
        return OutOfMemoryError, (self._message,), vars(self)


def out_of_memory(cause: Exception, limit: int, needed: int | None) -> OutOfMemoryError:
    """It stands in for `cause`, so `except torch.OutOfMemoryError` must still catch it."""
    error: OutOfMemoryError
    try:
        members = {"__module__": "gpuslice", "__init__": lambda self: None}
        error = type("OutOfMemoryError", (OutOfMemoryError, type(cause)), members)()
    except Exception:
        error = OutOfMemoryError()
    vars(error).update(vars(cause))
    if isinstance(cause, OSError):
        for slot in ("errno", "strerror", "filename"):
            setattr(error, slot, getattr(cause, slot))
    error.args, error.__cause__ = cause.args, cause.__cause__
    error.memory_limit, error.memory_needed = limit, needed
    advice = f"needs at least {-(-needed >> 20)}M" if needed else "needs more"
    error._message = f"{cause} (the call had {limit >> 20}M of GPU memory, and {advice})"
    return error


_BY_CODE: dict[int, type[Error]] = {
    1: InvalidRequestError,
    2: NotFoundError,
    3: AlreadyExistsError,
    4: NoCapacityError,
    5: NoDriverError,
    6: MpsError,
    7: DeniedError,
    8: TimedOutError,
    9: UnavailableError,
    11: GpuFaultError,
}


def error_for(code: int, message: str) -> Error:
    return _BY_CODE.get(code, Error)(message)


def describe_end(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was ended by signal {-returncode} ({signal.strsignal(-returncode)})"
