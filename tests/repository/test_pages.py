"""The manual's links lead somewhere, and so do the paths by which the rest of the tree names it."""

import re
from collections import Counter

from support import ROOT

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.M | re.S)
LINK = re.compile(r"\]\(([^)]*)\)")
# Everything that could name a page, which leaves out what is built.
FOLDERS = ".ci .github bench cmake deploy deps examples include man packaging python sim src"
FOLDERS += " tests tools"


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings. A repeated one gets a number."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    names = Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {f"{name}-{n}" if n else name for name, count in names.items() for n in range(count)}


def relative_links(page):
    """Each as it is written, with the file and the anchor that it names."""
    for link in LINK.findall(prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        link
        for link, target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def named_pages():
    """Each file that names a page, by its place here or in an installation, and that page."""
    below = (path for folder in FOLDERS.split() for path in (ROOT / folder).rglob("*"))
    for path in [*ROOT.iterdir(), *below]:
        if path.is_file() and path.suffix != ".pyc":
            text = path.read_text(errors="replace").replace("\\-", "-")
            for name in re.findall(r"\b(?:docs|share/doc/gpuslice)/([\w/-]+\.\w+)", text):
                yield str(path.relative_to(ROOT)), name


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    good = ["page.md", "#the-deb", "page.md#the-deb-1", "https://example.invalid/x#y"]
    bad = ["gone.md", "#gone", "page.md#the-deb-2", "#comment"]
    links = " ".join(f"[text]({link})" for link in good + bad)
    page.write_text(f"# The `.deb`\n## The .deb\n```sh\n# comment\n[not](a-link)\n```\n{links}")
    assert broken_links(page) == bad


def test_every_relative_link_and_anchor_resolves():
    assert ROOT / "README.md" in PAGES
    assert [f"{page}: {link}" for page in PAGES for link in broken_links(page)] == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert {index, *(target for _, target, _ in relative_links(index))} == set(DOCS.rglob("*.md"))


def test_every_page_that_the_tree_names_exists():
    named = set(named_pages())
    assert {"Makefile", "packaging/package.py", "man/gpusliced.8.in"} <= {file for file, _ in named}
    missing = {(file, name) for file, name in named if not (DOCS / name).exists()}
    # packaging/CMakeLists.txt installs a copy of this page by its old name, and says why.
    assert missing == {("packaging/config.yaml", "configuration.md")}


def test_every_vllm_example_leaves_room_for_its_context():
    """By the guide's rule, on a simulated GPU. `make test-engines` runs these examples."""
    usable, context, margin = 15.7 * 1024, 300, 300
    text = "\n".join(page.read_text() for page in [*PAGES, *ROOT.glob("man/*.in")])
    examples = re.findall(r".*vllm serve .*", text.replace("\\-", "-"))
    assert examples
    for example in examples:
        sizes = re.search(r"--share 1/(\d+) .* --gpu-memory-utilization ([\d.]+)$", example)
        assert sizes, f"needs --share 1/N and --gpu-memory-utilization: {example}"
        assert float(sizes[2]) <= 1 - (context + margin) / (usable / int(sizes[1])), example


def test_the_readme_shows_the_pytorch_example_that_the_tests_run():
    guide = (DOCS / "guides/frameworks.md").read_text()
    (example,) = re.findall(r"^\$ gpuslice-sim -- [^`]*```", guide, re.M)
    assert example in (ROOT / "README.md").read_text()
