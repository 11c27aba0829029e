"""A cgroup v2 for a test to make its own below."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from containers.workstation import own_cgroup
from support import require_root, wait_until

WITH_CAPS = 13040  # the CUDA version of driver 615


@contextlib.contextmanager
def scratch_cgroup() -> Iterator[Path]:
    require_root()
    top = Path(tempfile.mkdtemp(prefix="gpuslice-test.", dir=own_cgroup()))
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
