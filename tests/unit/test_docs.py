"""The manual: its snippets run, and its links lead somewhere."""

import re

import pytest

from tests.support.snippets import DOCS, run_snippet

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "containing"),
    [
        ("balancing.md", "deal_packs(work)"),
        ("masks.md", "tree_position_ids"),
        ("token-layouts.md", "pad_packed("),
    ],
)
def test_the_assertions_in_a_snippet_hold(page, containing):
    run_snippet(page, containing)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
