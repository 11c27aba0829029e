"""The examples in docs/reference/python.md."""

import re

import pytest
from support import ROOT

# A block of Python, and the block of text that shows its output, if one follows.
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
EXAMPLES = EXAMPLE.findall((ROOT / "docs/reference/python.md").read_text())


def test_the_examples_are_found():
    assert len(EXAMPLES) == (ROOT / "docs/reference/python.md").read_text().count("```python") > 0


@pytest.mark.parametrize(("source", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_prints_what_the_page_shows(machine, script, source, output):
    result = machine(gpus="2x16GiB").run(*script(source), check=True)
    assert result.stdout == output
