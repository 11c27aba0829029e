"""What a test needs before it starts, and what it waits for."""

import os
import time
from typing import Callable, TypeVar

import pytest

T = TypeVar("T")
NOBODY = 65534


def require(present: T, missing: str) -> T:
    """Returns `present` if it is true. Otherwise skips the test, or fails it when CI=true."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(missing)
    return present


def require_root() -> None:
    require(os.geteuid() == 0, "needs root")


def require_cgroup_v1(*controllers: str) -> None:
    """Skips in CI too: unlike a missing program, a machine's cgroups cannot be installed."""
    for name in controllers:
        if not os.path.exists(f"/sys/fs/cgroup/{name}/tasks"):
            pytest.skip(f"needs the {name} controller on cgroup v1")


def wait_until(condition: Callable[[], T], what: str = "a condition", timeout: float = 30) -> T:
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return value
