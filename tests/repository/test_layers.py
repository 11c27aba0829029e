"""tools/check-layers, on small trees of its own. `make lint` runs it on src/."""

import subprocess

import pytest
from support import ROOT

LAYERS = """\
# From the bottom up.
base
abi:
quota: abi  # and nothing else
agent cli
"""


@pytest.fixture
def check(tmp_path):
    """The exit status and the complaints, for a tree with one file whose second line is given."""

    def run(name, line):
        (tmp_path / "layers.txt").write_text(LAYERS)
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"// A file.\n{line}\n")
        command = [ROOT / "tools/check-layers", "."]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stderr.strip()

    return run


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("cli/main.cc", '#include "base/error.h"'),
        ("cli/top/view.h", '#include "cli/options.h"'),
        ("quota/start.cc", '#include "abi/cuda.h"'),
        ("abi/cuda.h", "#include <sys/types.h>"),
        ("base/error.h", '// #include "cli/options.h"'),
    ],
)
def test_an_include_that_follows_the_layers_passes(check, name, line):
    assert check(name, line) == (0, "")


@pytest.mark.parametrize(
    ("name", "line", "complaint"),
    [
        ("base/error.h", '#include "cli/options.h"', "base/ may not include cli/"),
        ("base/old.c", "  #  include <cli/options.h>", "base/ may not include cli/"),
        ("agent/serve/socket.cc", '#include "cli/options.h"', "agent/ may not include cli/"),
        ("cli/main.cc", '#include "agent/agent.h"', "cli/ may not include agent/"),
        ("quota/start.cc", '#include "base/error.h"', "quota/ may not include base/"),
        ("abi/cuda.h", '#include "base/error.h"', "abi/ may not include base/"),
        ("base/error.h", '#include "../cli/options.h"', "base/ may not include ../"),
    ],
)
def test_an_include_against_the_layers_fails_and_is_named(check, name, line, complaint):
    assert check(name, line) == (1, f"{name}:2: {complaint}")


def test_a_folder_that_has_no_layer_fails(check):
    assert check("new/thing.cc", "") == (1, "new/thing.cc: new/ is not in layers.txt")
