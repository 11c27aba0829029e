"""A cgroup v2 for a test to make its own below."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from containers.workstation import own_cgroup
from support import require_root, wait_until

WITH_CAPS = 13040  # the CUDA version of driver 615


def root_of(cgroup: Path) -> Path:
    return next(one for one in (cgroup, *cgroup.parents) if one.is_mount())


def drivers_controllers(cgroup: Path) -> set[str]:
    return {*(cgroup / "cgroup.controllers").read_text().split()} & {"dmem", "misc"}


def is_seen_by_driver(cgroup: Path) -> bool:
    return drivers_controllers(cgroup) == drivers_controllers(root_of(cgroup))


def show_to_driver(cgroup: Path) -> None:
    if not is_seen_by_driver(cgroup):
        show_to_driver(cgroup.parent)
        for name in drivers_controllers(cgroup.parent):
            (cgroup.parent / "cgroup.subtree_control").write_text(f"+{name}")


@contextlib.contextmanager
def scratch_cgroup() -> Iterator[Path]:
    require_root()
    own = own_cgroup()
    # Unless it is the root, a cgroup with processes cannot hand controllers down.
    parent = own.parent if own != root_of(own) and drivers_controllers(root_of(own)) else own
    top = Path(tempfile.mkdtemp(prefix="gpuslice-test.", dir=parent))
    top.chmod(0o755)
    try:
        yield top
    finally:
        (top / "cgroup.kill").write_text("1")
        remove = ["find", top, "-depth", "-type", "d", "-delete"]
        wait_until(lambda: subprocess.call(remove) == 0, "empty cgroups")


def inside(cgroup: Path) -> list[str]:
    """What to put before a command, for it to start in that cgroup."""
    cgroup.mkdir(parents=True, exist_ok=True)
    return ["sh", "-ec", f'echo $$ >{cgroup}/cgroup.procs; exec "$@"', "sh"]
