"""A guide's blocks of code, run as a reader would type them."""

import os
import re
import sys
from pathlib import Path

from support import BIN, LIB, ROOT

# Servers get a loopback of their own, and no other network.
OFFLINE = ("unshare", "--net", "--mount", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


class Page:
    def __init__(self, name: str) -> None:
        self.text = (ROOT / "docs/guides" / name).read_text()

    def blocks(self, language: str, heading: str = "") -> list[str]:
        text = (
            self.text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
            if heading
            else self.text
        )
        found = re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)
        assert found, f"no {language} under {heading!r}"
        return found

    def save_scripts(self, directory: Path) -> None:
        for block in self.blocks("python"):
            (directory / block.split()[1]).write_text(block)

    def run(self, box, heading: str, *prefix, **options):
        script = "".join(self.blocks("sh", heading))
        return box.run(*prefix, "bash", "-ec", script, check=True, **options)


def environment(box, directory: Path, python: Path = Path(sys.executable)) -> dict[str, str]:
    """It has `python`, the package as it is in this checkout, and the programs in `directory`."""
    package = directory / "site/gpuslice"
    package.mkdir(parents=True)
    for path in (*(ROOT / "python/gpuslice").glob("*.py"), BIN, LIB):
        (package / path.name).symlink_to(path)
    path = os.pathsep.join((str(directory), str(python.parent), box.env["PATH"]))
    return {"PATH": path, "PYTHONPATH": str(package.parent), "HOME": str(directory)}


def add_program(directory: Path, name: str, script: str) -> None:
    (directory / name).write_text(f"#!/bin/bash\n{script}\n")
    (directory / name).chmod(0o755)
