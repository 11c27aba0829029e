"""What the end-to-end tests and the benchmarks share."""

from support.build import BIN, BUILD, LIB, ROOT, public_build
from support.conditions import NOBODY, require, require_cgroup_v1, require_root, wait_until
from support.job import DriverError, Job, Out
from support.machine import Machine

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

__all__ = [
    "BIN",
    "BUILD",
    "LIB",
    "NOBODY",
    "ROOT",
    "DriverError",
    "GiB",
    "Job",
    "KiB",
    "Machine",
    "MiB",
    "Out",
    "public_build",
    "require",
    "require_cgroup_v1",
    "require_root",
    "wait_until",
]
