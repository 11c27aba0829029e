"""The programs that run as root are hardened, in the form in which they are shipped."""

import platform
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support import BUILD

# The Kubernetes plugin ships in the image, as the build links it. The rest are linked again.
PLUGIN = "bin/gpuslice-kubernetes"
PROGRAMS = [
    "bin/gpuslice",
    "bin/gpusliced",
    "bin/gpuslice-slurm",
    "lib/gpuslice/metrics-server",
    PLUGIN,
]
LIBRARIES = ["lib/libgpuslice.so.1", "lib/libgpuslice-quota.so"]
BRANCH_PROTECTION = {"x86_64": "IBT, SHSTK", "aarch64": "BTI, PAC"}


def output(*command) -> str:
    return subprocess.check_output(command, text=True, cwd=BUILD)


def shipped(prefix: Path, name: str) -> Path:
    return (BUILD if name == PLUGIN else prefix) / name


def compilations(program: str) -> dict[str, list[str]]:
    """The command for each object file of ours that goes into the program."""
    commands = map(shlex.split, output("ninja", "-t", "commands", program).splitlines())
    made = {words[words.index("-o") + 1]: words for words in commands if "-c" in words}
    # The plugin only carries the quota library, whose own rules are in src/quota/runtime.h.
    return {name: words for name, words in made.items() if not name.startswith("src/quota/")}


@pytest.mark.parametrize("name", PROGRAMS + LIBRARIES)
def test_its_tables_are_read_only_and_no_memory_is_both_writable_and_code(prefix, name):
    facts = output("readelf", "--wide", "--segments", "--dynamic", shipped(prefix, name))
    assert "Elf file type is DYN" in facts
    assert "GNU_RELRO" in facts and re.search(r"\(FLAGS\) .*BIND_NOW", facts)
    assert re.search(r"GNU_STACK .* RW  ", facts)
    assert " RWE " not in facts and "TEXTREL" not in facts


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_has_the_checks_of_the_compiler_and_of_both_libraries(prefix, name):
    program = shipped(prefix, name)
    imports = output("nm", "--dynamic", "--undefined-only", "--just-symbols", program)
    assert "__stack_chk_fail@" in imports and re.search(r"^__\w+_chk@", imports, re.MULTILINE)
    assert b"__n < this->size()" in program.read_bytes()  # std::vector's own assertion


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_part_of_it_is_compiled_with_them(name):
    """The system's static libraries bring some checks along, whatever our own code has."""
    objects = compilations(name)
    assert len(objects) > 10
    for path, words in objects.items():
        last = {re.sub(r"^-(fno-|[fDU])|(=.*|-strong)$", "", word): word for word in words}
        assert last["stack-protector"] == "-fstack-protector-strong", path
        assert last["stack-clash-protection"] == "-fstack-clash-protection", path
        assert last["_GLIBCXX_ASSERTIONS"] == "-D_GLIBCXX_ASSERTIONS", path
        assert last["_FORTIFY_SOURCE"] in ("-D_FORTIFY_SOURCE=2", "-D_FORTIFY_SOURCE=3"), path
    notes = output("readelf", "--wide", "--notes", *objects)
    assert notes.count(BRANCH_PROTECTION[platform.machine()]) == len(objects)
