"""Makes installed programs and libraries run on glibc 2.28, without compiling them again.

Each one's own link command is run again, against the real 2.28 libraries and start-up files. That
is sound because glibc's structures keep their layout, so newer headers differ only in the names
that they call: a name that 2.28 lacks is either in old_glibc.c or an error from the linker.
"""

from __future__ import annotations

import filecmp
import json
import re
import shlex
from pathlib import Path

from stage import HERE, Failure, elf_files, run

OLDEST = (2, 28)
GLIBC = re.compile(r"ld-linux.*|lib(c|m|dl|rt|pthread)\.so\.\d")


def excess_needs(file: Path) -> list[str]:
    """The libraries and symbol versions that `file` needs and glibc 2.28 does not provide."""
    facts = run("readelf", "--wide", "--dynamic", "--version-info", file)
    libraries = re.findall(r"\(NEEDED\).*\[(.*)\]", facts)
    versions = re.findall(r"Name: (\S+) +Flags", facts)

    def is_old(version: str) -> bool:
        numbers = re.fullmatch(r"GLIBC_(\d+)\.(\d+)[.\d]*", version)
        return numbers is not None and (int(numbers[1]), int(numbers[2])) <= OLDEST

    return [name for name in libraries if not GLIBC.fullmatch(name)] + sorted(
        {version for version in versions if not is_old(version)}
    )


def imports(file: Path) -> dict[str, str]:
    """Each undefined symbol's version. It is empty if the linker found no definition."""
    names = run("nm", "--dynamic", "--undefined-only", "--just-symbols", file).split()
    return {name.partition("@")[0]: name.partition("@")[2] for name in names}


def link_command(file: Path, build: Path, commands: dict[str, str]) -> list[str]:
    """The command that made the file of which `file` is a copy."""
    for output, command in commands.items():
        built = build / output
        is_namesake = built.name == file.name and built.is_file()
        if command and is_namesake and filecmp.cmp(built, file, shallow=False):
            return shlex.split(next(part for part in command.split(" && ") if " -o " in part))
    raise Failure(f"{file.name} is not as the build linked it, so it cannot be linked again")


def relink(prefix: Path, build: Path, sysroot: Path, scratch: Path) -> None:
    """Replaces each file under `prefix` that needs more than glibc 2.28."""
    files = [file for file in elf_files(prefix) if excess_needs(file)]
    if not files:
        return
    libraries = sysroot / "usr/lib64"
    if not (libraries / "crt1.o").exists():
        raise Failure(
            f"the tarball is linked against glibc 2.28, which is not in {sysroot}; put micromamba "
            "on PATH, set SYSROOT to a RHEL 8 tree with glibc-devel, or set FORMATS=deb"
        )
    old = [f"--sysroot={sysroot}", f"-B{libraries}", f"-L{libraries}"]
    filler = scratch / "old_glibc.o"
    flags = ["-O2", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-U_FORTIFY_SOURCE"]
    rules = json.loads(run("ninja", "-C", build, "-t", "compdb"))
    commands = {rule["output"]: rule["command"] for rule in rules}
    compiler = link_command(files[0], build, commands)[0]
    run(compiler, *old, *flags, "-c", "-x", "c", HERE / "old_glibc.c", "-o", filler)
    # The C++ library refers to pthreads weakly, and without them it takes no locks.
    parts = [filler, "-Wl,--no-as-needed", "-lpthread", "-Wl,--as-needed,-z,defs", "-ldl", "-lrt"]

    for file in files:
        compiler, *words = link_command(file, build, commands)
        words = [word for word in words if not word.startswith("-Wl,--dependency-file")]
        words[words.index("-o") + 1] = str(file)
        before = imports(file)
        try:
            run(compiler, *old, *words, *parts, cwd=build)
        except Failure as failure:
            raise Failure(
                f"{failure}\n{file.name} cannot be linked for glibc 2.28; define what is missing "
                "in packaging/old_glibc.c, build on an older system, or set FORMATS=deb"
            ) from None
        # The linker lets a weak reference go unresolved in silence.
        lost = [name for name, version in imports(file).items() if before.get(name) and not version]
        if wanting := excess_needs(file) + lost:
            raise Failure(f"{file.name} needs more than glibc 2.28: {', '.join(wanting)}")
