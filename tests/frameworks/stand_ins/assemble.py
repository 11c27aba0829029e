"""Makes a Python environment whose frameworks run on the simulator.

A framework does not load unless every symbol that it imports exists. So each of NVIDIA's libraries
is linked here from the stand-in that was written for it, if there is one, and from a stub for each
other symbol that the frameworks' own files import. A stub names itself once, and fails.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sysconfig
import tempfile
import venv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Library:
    soname: str
    symbols: str  # A pattern for their names.
    failure: int  # The library's code for "not supported".
    version: str | None = None  # Of its symbols, where that is not the soname.

    @property
    def name(self) -> str:
        return self.soname.removeprefix("lib").partition(".")[0]


LIBRARIES = (
    Library("libcudart.so.13", r"(__)?cuda[A-Z]", 801),
    Library("libcublas.so.13", r"cublas(?!Lt)[A-Z]", 15),
    Library("libcublasLt.so.13", r"cublasLt", 15),
    Library("libcudnn.so.9", r"cudnn[A-Z]", 3000),
    Library("libnccl.so.2", r"nccl[A-Z]", 3, version=""),
    Library("libcufft.so.12", r"cufft[A-Z]", 16),
    Library("libcufile.so.0", r"cuFile", -1),
    Library("libcupti.so.13", r"cupti[A-Z]", 27),
    Library("libcurand.so.10", r"curand[A-Z]", 999),
    Library("libcusolver.so.12", r"cusolver[A-Z]", 9),
    Library("libcusparse.so.12", r"cusparse(?!Lt)[A-Z]", 10),
    Library("libcusparseLt.so.0", r"cusparseLt", 10, version=""),
    Library("libnvshmem_host.so.3", r".*@NVSHMEM$", 1, version="NVSHMEM"),
)

STUBS = r"""
#include <stdio.h>
#define STUB(name, failure) __attribute__((weak)) __typeof__((failure) + 0) name(void) { \
  static int said; \
  if (!said++) fputs("stand-in: " #name " is not implemented\n", stderr); \
  return failure; \
}
"""


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def imports_under(roots: Iterable[Path]) -> set[str]:
    """The symbols, as NAME or NAME@VERSION, that the shared libraries there need."""
    files = [
        file for root in roots for file in root.rglob("*.so*") if file.is_file() and is_elf(file)
    ]
    command = ["nm", "--dynamic", "--undefined-only", "--format=just-symbols", "--quiet"]
    return set(subprocess.check_output([*command, *map(str, files)], text=True).split())


def stubs_for(library: Library, names: Iterable[str]) -> str:
    def failure(name: str) -> str:
        return '"not supported"' if name.endswith("GetErrorString") else str(library.failure)

    return STUBS + "".join(f"STUB({name}, {failure(name)})\n" for name in names)


def link(library: Library, imports: set[str], archives: Path, compiler: str, out: Path) -> None:
    names = sorted({each.partition("@")[0] for each in imports if re.match(library.symbols, each)})
    version = library.soname if library.version is None else library.version
    archive = archives / f"libstand_in_{library.name}.a"
    written = ["-Wl,--whole-archive", str(archive), "-Wl,--no-whole-archive"]
    with tempfile.NamedTemporaryFile("w") as script:
        script.write(f"{version} {{ global: cu*; __cuda*; nccl*; *nvshmem*; local: *; }};")
        script.flush()
        options = f"-soname,{library.soname},-Bsymbolic,-z,defs,--version-script,{script.name}"
        subprocess.run(
            [compiler, "-shared", "-fPIC", f"-Wl,--as-needed,{options}", "-pthread"]
            + ["-o", str(out / library.soname), "-x", "c", "-", "-x", "none"]
            + (written if archive.exists() else [])
            + ["-ldl"],
            input=stubs_for(library, names),
            text=True,
            check=True,
        )


def make_environment(prefix: Path, packages: list[Path]) -> None:
    """A virtual environment that borrows the packages, with their commands in its own bin/."""
    venv.create(prefix, symlinks=True, clear=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(prefix)}))
    shutil.copy(Path(__file__).with_name("load_stand_ins.py"), site)
    lines = [*map(str, packages), "import load_stand_ins"]
    (site / "frameworks.pth").write_text("".join(f"{line}\n" for line in lines))
    for command in (command for root in packages for command in root.glob("bin/*")):
        if command.is_file() and not is_elf(command):
            body = command.read_text().partition("\n")[2]
            copy = prefix / "bin" / command.name
            copy.write_text(f"#!{prefix}/bin/python\n{body}")
            copy.chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="the environment to make, by its absolute path")
    parser.add_argument("--compiler", required=True)
    parser.add_argument("--archives", type=Path, required=True, help="the compiled stand-ins")
    parser.add_argument("--packages", type=Path, nargs="+", required=True, help="for sys.path")
    parser.add_argument("--programs", type=Path, nargs="*", default=[], help="others to serve")
    arguments = parser.parse_args()

    make_environment(arguments.prefix, arguments.packages)
    imports = imports_under(arguments.packages + arguments.programs)
    out = arguments.prefix / "stand-ins"
    out.mkdir()
    for library in LIBRARIES:
        link(library, imports, arguments.archives, arguments.compiler, out)


if __name__ == "__main__":
    main()
