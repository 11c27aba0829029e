"""An installation in a directory of its own, ready to be packed."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
# It needs gRPC's dozens of libraries, and runs only in a container.
LEFT_TO_THE_IMAGE = "gpuslice-kubernetes"


class Failure(Exception):
    pass


def run(*command: object, cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words, cwd=cwd, env={**os.environ, "LC_ALL": "C"}, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise Failure(f"{words[0]} is not installed") from None
    if result.returncode != 0:
        raise Failure(f"{words[0]} failed:\n{result.stderr.strip()}")
    return result.stdout


def regular_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file() and not path.is_symlink())


def elf_files(directory: Path) -> list[Path]:
    return [path for path in regular_files(directory) if path.read_bytes().startswith(b"\x7fELF")]


def cached(build: Path, variable: str) -> str:
    return str(
        re.findall(rf"^{variable}:\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.M)[0]
    )


def processor_of(file: Path) -> str:
    """What a program is built for, as `uname -m` spells it."""
    return {62: "x86_64", 183: "aarch64"}[int.from_bytes(file.read_bytes()[18:20], "little")]


def install(build: Path, prefix: Path) -> None:
    """Installs whatever has an install() rule, and the licences of the libraries linked into it."""
    run("cmake", "--install", build, "--prefix", prefix)
    for path in prefix.rglob(f"{LEFT_TO_THE_IMAGE}*"):
        path.unlink()
    licences = prefix / "share/doc/gpuslice/licences"
    licences.mkdir()
    lists = [path for path in ROOT.glob("deps/build*.apt") if "kubernetes" not in path.name]
    for package in re.findall(r"^\S+-dev$", "".join(path.read_text() for path in lists), re.M):
        if (licence := Path("/usr/share/doc", package, "copyright")).exists():
            shutil.copyfile(licence, licences / package.removesuffix("-dev"))


def strip(directory: Path, build: Path) -> None:
    program = cached(build, "CMAKE_STRIP")
    run(program, "--strip-unneeded", "--remove-section=.comment", *elf_files(directory))
