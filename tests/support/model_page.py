"""The lists in docs/hugging-face-models.md, from the ends of `make sweep`."""

import re
from collections import Counter, defaultdict

from packaging.version import Version

from tests.support.model_checks import FAULT, REFUSED, RIGHT
from tests.support.snippets import DOCS

PAGE = DOCS / "hugging-face-models.md"
MARKER = '<!-- `make sweep ARGS="--page"` writes the rest of this page. -->\n'
NOT_BUILT, IN_PART, EVERY_CALL = "not built", "in part", "every call"
# A call belongs to the column that its name has before any comma.
TEXT, PICTURES = (
    ("dense", "packed", "CP", "CP loss", "trainer"),
    ("pictures", "packed pictures", "CP pictures", "trainer pictures"),
)
COLUMNS = *TEXT, *PICTURES
WORST_FIRST = FAULT, NOT_BUILT, REFUSED, IN_PART, RIGHT, ""
# The first pattern that a refusal holds gives its cause, without the names that part like models.
CAUSES = {
    r"bypasses": "it bypasses transformers' attention interface",
    r"uses it as a tensor|attention_mask of shape": "it builds or reads the mask as a tensor",
    r"layer_types include|convolutions along|only \d+ of": "other layers mix its tokens too",
    r"does not count documents from 0": "it needs `position_ids`, as it does not count from 0",
    r"(?:on shards|position_ids pack): (.*?)[;.] ": r"\1",
    r"cannot run \w+ with (.*?)\. If": r"it asks for \1",
    r"^\w+: \w+ (.*?), (?:so|which) ": r"it \1",
    r"^\w+: (.*?)(?:\. |$)": r"\1",
}


def columns_of(results):
    """Each column's worst verdict with its cause. It is "" if no call was made."""
    columns = {}
    for column in COLUMNS:
        names = (column,) if column in PICTURES else (column, EVERY_CALL)
        ends = [end for call, end in sorted(results.items()) if call.split(",")[0] in names]
        verdict, cause = min(ends, key=lambda end: WORST_FIRST.index(end[0]), default=("", ""))
        is_mixed = verdict == REFUSED and any(end[0] == RIGHT for end in ends)
        columns[column] = IN_PART if is_mixed else verdict, cause
    return columns


def _table(header, rows):
    first, *others = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def counts(versions):
    rows = []
    for version, ends in versions.items():
        for column in COLUMNS:
            count = Counter(columns_of(results)[column][0] for results in ends.values())
            rows.append([version, column, *(count[x] for x in WORST_FIRST[-2::-1])])
    header = "transformers", "Call", "Right", "In part", "Refused", "Not built", "Wrong"
    return _table(header, rows)


def _cause(words):
    matches = ((re.search(pattern, words), cause) for pattern, cause in CAUSES.items())
    return next(match.expand(cause) for match, cause in matches if match)


def _row(results, columns):
    ends = [columns_of(results)[column] for column in columns]
    causes = [_cause(words) for verdict, words in ends if verdict in (REFUSED, IN_PART)]
    return *(verdict for verdict, _ in ends), causes[0] if causes else ""


def _list(versions, columns):
    """Models with the same ends share a row."""
    seen, rows = defaultdict(dict), defaultdict(list)
    for version, ends in versions.items():
        for name, results in ends.items():
            if any(row := _row(results, columns)):
                seen[name][version] = row
    classes = Counter(name.split()[0] for name in {x for ends in versions.values() for x in ends})
    for name, by_version in sorted(seen.items()):
        model_type, class_name = name.split()
        is_half = classes[model_type] > 1 and class_name.endswith("ForCausalLM")
        for row in dict.fromkeys(by_version.values()):
            holds = [version for version, each in by_version.items() if each == row]
            notes = ["causal LM"] * is_half + (holds if len(holds) < len(versions) else [])
            rows[row].append(f"`{model_type}`" + (f" ({', '.join(notes)})" if notes else ""))
    order = sorted(rows, key=lambda row: ([-WORST_FIRST.index(x) for x in row[:-1]], row[-1]))
    return _table([*columns, "Cause", "Model types"], [[*x, ", ".join(rows[x])] for x in order])


def write(versions):
    """`versions` holds the ends of a whole sweep for each release of transformers."""
    versions = dict(sorted(versions.items(), key=lambda item: Version(item[0])))
    parts = (
        *("### Counts", counts(versions)),
        *("### Text", _list(versions, TEXT)),
        *("### With pictures", _list(versions, PICTURES)),
    )
    PAGE.write_text(PAGE.read_text().split(MARKER)[0] + MARKER + "\n" + "\n\n".join(parts) + "\n")
