"""Enforced slices of NVIDIA GPUs, pools of them, and MPS for the ranks of a job."""

from gpuslice._commands import Usage, drain, logs, resume, stop, suspend, undrain, usage
from gpuslice._errors import (
    AlreadyExistsError,
    DeniedError,
    Error,
    GpuFaultError,
    InvalidRequestError,
    MpsError,
    NoCapacityError,
    NoDriverError,
    NotFoundError,
    OutOfMemoryError,
    TimedOutError,
    UnavailableError,
    WorkerCrashedError,
)
from gpuslice._library import version as _version
from gpuslice._pool import Pool
from gpuslice._process import Popen, run
from gpuslice._ranks import check_mps, local_device, mps, mps_available
from gpuslice._status import Gpu, Grant, Slice, current, gpus, slices

__version__ = _version()

__all__ = [
    "AlreadyExistsError",
    "DeniedError",
    "Error",
    "Gpu",
    "GpuFaultError",
    "Grant",
    "InvalidRequestError",
    "MpsError",
    "NoCapacityError",
    "NoDriverError",
    "NotFoundError",
    "OutOfMemoryError",
    "Pool",
    "Popen",
    "Slice",
    "TimedOutError",
    "UnavailableError",
    "Usage",
    "WorkerCrashedError",
    "check_mps",
    "current",
    "drain",
    "gpus",
    "local_device",
    "logs",
    "mps",
    "mps_available",
    "resume",
    "run",
    "slices",
    "stop",
    "suspend",
    "undrain",
    "usage",
]

# Tracebacks and pickles then have the public names, which outlast the modules behind them.
for _public in map(globals().get, __all__):
    if isinstance(_public, type) and (
        issubclass(_public, Error) or _public in (Gpu, Grant, Slice, Usage)
    ):
        _public.__module__ = __name__
del _public
