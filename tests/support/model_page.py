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
TEXT = "dense", "packed", "CP", "CP loss", "trainer"
PICTURES, SOUNDS = ((x, f"packed {x}", f"CP {x}", f"trainer {x}") for x in ("pictures", "sounds"))
LISTS = {"Text": TEXT, "With pictures": PICTURES, "With sounds": SOUNDS}
COLUMNS = *TEXT, *PICTURES, *SOUNDS
HALF = "causal LM"  # of a type that also has a class with pictures or sounds
WORST_FIRST = FAULT, NOT_BUILT, REFUSED, IN_PART, RIGHT, ""
# The first pattern that a refusal holds gives its cause, without the names that part like models.
CAUSES = {
    r"bypasses": "it bypasses transformers' attention interface",
    r"sparse attention of \w+ models: (.*?)\. Use": r"\1",
    r"uses it as a tensor|attention_mask of shape": "it builds or reads the mask as a tensor",
    r"layer_types include|convolutions along|only \d+ of": "other layers mix its tokens too",
    r"does not count documents from 0": "it needs `position_ids`, as it does not count from 0",
    r"(?:on shards|attention_mask pack): (.*?)[;.] ": r"\1",
    r"cannot run \w+ with (.*?)\. If": r"it asks for \1",
    r"^\w+: \w+ (.*?), (?:so|which) ": r"it \1",
    r"^\w+: (.*?)(?:\. |$)": r"\1",
}


def columns_of(results):
    """Each column's worst verdict with its cause. It is "" if no call was made."""
    columns = {}
    for column in COLUMNS:
        names = (column, EVERY_CALL) if column in TEXT else (column,)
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
    for version, lists in versions.items():
        for title, columns in LISTS.items():
            for number, column in enumerate(columns):
                count = Counter(row[number] for row in lists[title].values())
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


def entries(ends, names):
    """For each list, the row of each `(model type, is its causal half)`. `names` are all models."""
    classes, lists = Counter(name.split()[0] for name in names), {title: {} for title in LISTS}
    for name, results in ends.items():
        model_type, class_name = name.split()
        is_half = classes[model_type] > 1 and class_name.endswith("ForCausalLM")
        for title, columns in LISTS.items():
            if any(row := _row(results, columns)):
                lists[title][model_type, is_half] = row
    return lists


def _list(versions, title):
    """Models with the same ends share a row."""
    seen, rows = defaultdict(dict), defaultdict(list)
    for version, lists in versions.items():
        for model, row in lists[title].items():
            seen[model][version] = row
    for model_type, is_half in sorted(seen, key=lambda model: (model[0], not model[1])):
        by_version = seen[model_type, is_half]
        for row in dict.fromkeys(by_version.values()):
            holds = [version for version, each in by_version.items() if each == row]
            notes = [HALF] * is_half + (holds if len(holds) < len(versions) else [])
            rows[row].append(f"`{model_type}`" + (f" ({', '.join(notes)})" if notes else ""))
    order = sorted(rows, key=lambda row: ([-WORST_FIRST.index(x) for x in row[:-1]], row[-1]))
    header = *LISTS[title], "Cause", "Model types"
    return _table(header, [[*x, ", ".join(rows[x])] for x in order])


def _read(written):
    """The `entries` of each release, from what `write` wrote."""
    tables = {}
    for title, text in re.findall(r"### (.*)\n\n((?:\|.*\n)+)", written):
        lines = text.splitlines()[2:]
        tables[title] = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    opening = written.partition("###")[0]
    versions = {x: {title: {} for title in LISTS} for x in re.findall(r"`(.*?)`", opening)}
    for title, rows in tables.items():
        for *row, models in rows:
            for model_type, text in re.findall(r"`(.*?)`(?: \((.*?)\))?", models):
                notes = text.split(", ")
                for version in [x for x in notes if x in versions] or versions:
                    versions[version][title][model_type, HALF in notes] = tuple(row)
    return versions


def write(version, swept, is_whole):
    """`swept` holds `entries`. The page keeps other releases', and after a part, other models'."""
    opening, written = PAGE.read_text().split(MARKER)
    versions, models = _read(written), {model for rows in swept.values() for model in rows}
    before = {} if is_whole else versions.get(version, {})
    versions[version] = {
        title: {x: row for x, row in before.get(title, {}).items() if x not in models} | rows
        for title, rows in swept.items()
    }
    versions = dict(sorted(versions.items(), key=lambda item: Version(item[0])))
    parts = [f"The lists cover transformers {', '.join(f'`{x}`' for x in versions)}."]
    for title in LISTS:
        parts += [f"### {title}", _list(versions, title)]
    PAGE.write_text(opening + MARKER + "\n" + "\n\n".join(parts) + "\n")
