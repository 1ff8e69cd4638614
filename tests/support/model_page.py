"""The lists in docs/hugging-face-models.md, from the ends of `make sweep`."""

import re
import sys
import textwrap
from collections import Counter, defaultdict

from packaging.version import Version

from tests.support.model_checks import FAULT, REFUSED, RIGHT
from tests.support.snippets import DOCS

PAGE = DOCS / "hugging-face-models.md"
MARKER = '<!-- `make sweep ARGS="--page"` writes the rest of this page. -->\n'
NOT_BUILT, EVERY_CALL = "not built", "every call"
# A call belongs to the column that its name has before any comma.
COLUMNS = "dense", "packed", "CP", "CP loss", "pictures", "packed pictures", "CP pictures"
WORST_FIRST = FAULT, NOT_BUILT, REFUSED, RIGHT, ""


def columns_of(results):
    """Each column's worst verdict with its cause. It is "" if no call was made."""
    columns = {}
    for column in COLUMNS:
        names = (column,) if "pictures" in column else (column, EVERY_CALL)
        ends = [tuple(end) for call, end in results.items() if call.split(",")[0] in names]
        columns[column] = min(ends, key=lambda end: WORST_FIRST.index(end[0]), default=("", ""))
    return columns


def _table(header, rows):
    lines = [" | ".join(map(str, row)) for row in (header, *rows)]
    return "\n".join(
        [f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {x} |" for x in lines[1:])]
    )


def counts(versions):
    rows = []
    for version, ends in versions.items():
        for column in COLUMNS:
            count = Counter(columns_of(results)[column][0] for results in ends.values())
            rows.append([version, column, *(count[x] for x in WORST_FIRST[3::-1])])
    return _table(["transformers", "Call", "Right", "Refused", "Not built", "Wrong"], rows)
