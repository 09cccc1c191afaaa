"""Checks the manual's links, and runs each page's Python examples in order, in one namespace.

An example with an HTML comment on the line before it is skipped, except that "needs a GPU" runs where there is one.
"""

import re

import pytest

from tests.helpers import ROOT
from tests.helpers.models import SMOL
from tests.helpers.servers import parrot, serving

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SERVING = ROOT / "docs/serve.md"
CHECKPOINT = "Qwen3-8B-NVFP4"  # The examples' name for a checkpoint, which the test links to a small fixture.


def examples(page):
    """Returns (comment, code) for each Python block. The comment is empty if the block has none."""
    return re.findall(r"(?:<!-- ([^\n]*) -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != SERVING and examples(page)], ids=lambda page: page.name
)
def test_examples(page, device, request, tmp_path, monkeypatch):
    blocks = [code for note, code in examples(page) if not note or (note == "needs a GPU" and device == "cuda")]
    program = "\n".join(blocks)
    for framework in "torch", "jax", "cupy", "transformers":
        if re.search(rf"(import|from) {framework}\b", program):
            pytest.importorskip(framework)
    if SMOL in program:
        request.getfixturevalue("smollm_on_the_hub")
    if CHECKPOINT in program:
        (tmp_path / CHECKPOINT).symlink_to(request.getfixturevalue("fixtures") / "modelopt")
    monkeypatch.chdir(tmp_path)
    assert blocks
    exec(compile(program, page.name, "exec"), {"__name__": "example"})


def test_the_servers_example(tmp_path, capsys):
    [(_, program)] = examples(SERVING)
    with serving(parrot(tmp_path)) as server:
        exec(program.replace(":8000/", f":{server.port}/"), {})
    assert capsys.readouterr().out == "Hello\n"


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []
