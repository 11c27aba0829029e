"""The released programs, installed where an upgrade can replace them."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from pathlib import Path

from support import BIN, BUILD, LIB, Job, Machine
from support.agent import Agent, agent_pid

# build-release makes it. It is both an install prefix and the Python package.
RELEASE = BUILD / "deps/release/gpuslice"
OLD_GPUSLICE = RELEASE / "bin/gpuslice"
QUOTA_LIBRARY = "lib/libgpuslice-quota.so"


class Installation:
    """A prefix, first on the machine's PATH, that holds the release until `upgrade` is called."""

    def __init__(self, box: Machine, directory: Path) -> None:
        self.box = box
        self.directory = directory
        self.prefix = directory / "prefix"
        for part in ("bin", "lib"):
            shutil.copytree(RELEASE / part, self.prefix / part, symlinks=True)
        box.env["PATH"] = f"{self.prefix}/bin:{box.env['PATH']}"
        self.agent: Agent | None = None

    def start_agent(self, config: str = "version: v1\n") -> Installation:
        self.agent = Agent(self.box, self.directory, config)
        self.agent.wait_until_ready()
        assert self.agent_runs(RELEASE / "bin/gpusliced")
        return self

    def replace_files(self) -> None:
        """Renames today's files over the old ones, as dpkg does. Running programs keep theirs."""
        programs = (BIN / "gpuslice", BIN / "gpusliced")
        for new in (*programs, BUILD / QUOTA_LIBRARY, LIB / "libgpuslice.so.1"):
            installed = self.prefix / new.relative_to(BUILD)
            os.replace(shutil.copy(new, f"{installed}.new"), installed)

    def upgrade(self, ending: int = signal.SIGTERM) -> None:
        """Replaces the files and restarts the agent, as installing the .deb does."""
        self.replace_files()
        self.agent.end(ending)
        self.agent.start()
        self.agent.wait_until_ready()
        assert self.agent_runs(BIN / "gpusliced")

    def agent_runs(self, program: Path) -> bool:
        return Path(f"/proc/{agent_pid(self.box)}/exe").read_bytes() == program.read_bytes()

    def new_process_of(self, old: Job) -> Job:
        """A process that a job from before the upgrade starts after it."""
        new = self.box.job(env=old.eval("dict(os.environ)"))
        library = self.prefix / QUOTA_LIBRARY
        assert f"{library} (deleted)\n" in Path(f"/proc/{old.pid}/maps").read_text()
        assert f"{library}\n" in Path(f"/proc/{new.pid}/maps").read_text()
        return new

    def old_python(self) -> Job:
        """A Python that has imported the released package, with the programs that it carries."""
        job = self.box.job(python=(sys.executable, "-B"), env={"PYTHONPATH": RELEASE.parent})
        assert job.eval("import gpuslice; gpuslice.__path__") == [str(RELEASE)]
        return job
