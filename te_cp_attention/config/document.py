"""A YAML file or a Python mapping as entries that know where they were written.

Files are composed into nodes and never constructed. No tag can therefore run code, and the tags
and `${...}` interpolations of the recipe around the block do not matter.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

MAX_FILE_BYTES = 1 << 20
# More than any file of MAX_FILE_BYTES holds without aliases.
MAX_EXPANDED_NODES = 2 << 20

_STANDARD_TAG = "tag:yaml.org,2002:"


class ConfigError(ValueError):
    """A config that cannot be used. The message gives the place, the cause and the fix."""


@dataclass(frozen=True)
class Entry:
    """A YAML node or a Python object, with `FILE:LINE` or its equivalent."""

    content: object
    place: str

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.place}: {message}")

    def is_mapping(self) -> bool:
        return isinstance(self.content, yaml.MappingNode | Mapping)

    def keys(self) -> list[str]:
        if isinstance(self.content, Mapping):
            return [str(key) for key in self.content]
        return list(dict.fromkeys(name for name, _, _ in _pairs(self.content)))

    def get(self, key: str) -> "Entry | None":
        """Only this key is read, since reading a value of an OmegaConf mapping resolves it."""
        if isinstance(self.content, Mapping):
            found = [name for name in self.content if str(name) == key]
            return Entry(self.content[found[0]], self.place) if found else None
        matches = [(entry, owner) for name, entry, owner in _pairs(self.content) if name == key]
        if not matches:
            return None
        (first, first_owner), *others = matches
        for entry, owner in others:
            if owner is first_owner and entry.content is not first.content:
                raise entry.error(f"'{key}' is repeated (first at {first.place}). Keep one.")
        return first

    def elements(self) -> "list[Entry] | None":
        """The items of a list, or None for anything else."""
        if isinstance(self.content, yaml.SequenceNode):
            return [Entry(node, _place(node)) for node in self.content.value]
        if isinstance(self.content, Sequence) and not isinstance(self.content, str | bytes):
            return [Entry(item, self.place) for item in self.content]
        return None

    def text(self) -> str | None:
        """A scalar as it was spelled, None for null, or a phrase that no setting accepts."""
        if self.is_mapping():
            return "<a mapping>"
        if self.elements() is not None:
            return "<a list>"
        if not isinstance(self.content, yaml.ScalarNode):
            return None if self.content is None else str(self.content).strip()
        kind = self.content.tag.removeprefix(_STANDARD_TAG)
        if kind not in ("null", "bool", "int", "float", "str", "timestamp"):
            return f"<a value tagged {kind}>"
        return None if kind == "null" else self.content.value.strip()


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(
            f"{path}: the file is over 1 MiB. Put the cp_attention block in a file of its own."
        )
    # YAML tells UTF-8, -16 and -32 apart by JSON's rule. Every valid setting is ASCII, so a
    # comment in a legacy code page can be garbled without harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


def read_file(path: Path) -> Entry:
    """The root of the file's one YAML document."""
    text = read_text(path)
    try:
        roots = _compose(text, str(path))
        sizes: dict[int, int] = {}
        for root in roots:
            _expanded_size(root, sizes)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, path, text) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"{path}:{line}: character U+{error.character:04X} is not allowed in YAML. "
            "Save the file as plain text."
        ) from None
    except RecursionError:
        raise ConfigError(
            f"{path}: the file nests too deeply, or an alias contains itself. Flatten it."
        ) from None
    if len(roots) > 1:
        raise ConfigError(f"{_place(roots[1])}: a second YAML document starts here. Keep one.")
    return Entry(roots[0], _place(roots[0])) if roots else Entry(None, f"{path}:1")


def _compose(text: str, name: str) -> list[yaml.Node]:
    loader = yaml.SafeLoader(text)
    loader.name = name
    roots = []
    while loader.check_node():
        root = loader.get_node()
        if root is not None and root.tag != _STANDARD_TAG + "null":  # as after a closing `---`
            roots.append(root)
    return roots


def _syntax_error(error: yaml.MarkedYAMLError, path: Path, text: str) -> ConfigError:
    line = error.problem_mark.line if error.problem_mark else 0
    message = f"{path}:{line + 1}: not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != line:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if "\t" in "".join(text.splitlines()[line : line + 1]):
        message += ". Use spaces in place of tabs"
    return ConfigError(message + ".")


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    """Count nodes as if aliases were copies, visiting each once, and refuse an explosion."""
    if id(node) not in sizes:
        children = node.value if isinstance(node, yaml.CollectionNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
        if sizes[id(node)] > MAX_EXPANDED_NODES:
            raise ConfigError(
                f"{_place(node)}: aliases expand to over {MAX_EXPANDED_NODES:,} values. "
                "Remove the nested aliases."
            )
    return sizes[id(node)]


def _pairs(node: object, seen: set[int] | None = None) -> Iterator[tuple[str, Entry, yaml.Node]]:
    """Key, value and owning mapping: a mapping's own keys, then those merged in with `<<`."""
    seen = set() if seen is None else seen
    if not isinstance(node, yaml.MappingNode) or id(node) in seen:
        return
    seen.add(id(node))
    merged: list[yaml.Node] = []
    for key, value in node.value:
        if key.tag == _STANDARD_TAG + "merge":
            merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
        else:
            place = _place(key)
            yield str(Entry(key, place).text()), Entry(value, place), node
    for source in merged:
        if not isinstance(source, yaml.MappingNode):
            raise ConfigError(f"{_place(source)}: `<<` takes a mapping, such as `<<: *anchor`.")
        yield from _pairs(source, seen)


def _place(node: yaml.Node) -> str:
    return f"{node.start_mark.name}:{node.start_mark.line + 1}"
