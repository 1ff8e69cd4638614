"""Code blocks of the docs, so that tests run the very text that a reader copies."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def snippet(page, containing):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


def run_snippet(page, containing, **names):
    """`names` are what the page takes for given. Returns the names afterwards."""
    exec(compile(snippet(page, containing), f"docs/{page}", "exec"), names)
    return names
