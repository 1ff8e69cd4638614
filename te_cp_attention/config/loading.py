"""Find the `cp_attention` block and turn its keys into settings."""

import difflib
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from te_cp_attention.arguments import refusal
from te_cp_attention.choices import BACKENDS, CP_COMM_TYPES
from te_cp_attention.config.document import ConfigError, Entry, read_file
from te_cp_attention.config.settings import Config
from te_cp_attention.layout import NAMES as LAYOUTS

ConfigSource = Config | str | os.PathLike[str] | Mapping[str, Any]

_BLOCK = "cp_attention"
_TRUE, _FALSE = ("true", "yes", "on", "y", "1"), ("false", "no", "off", "n", "0")


def load_config(source: ConfigSource) -> Config:
    """Read the `cp_attention` block, or raise ConfigError.

    `source` is the path of a YAML file or a mapping, with the block at the top or under `model`.
    A mapping may also be the block itself.
    """
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        root = Entry(source, "config mapping")
        is_block = not {_BLOCK, "model"} & set(root.keys())
        return _read_block(root if is_block else _find_block(root))
    if isinstance(source, str | os.PathLike):
        return _read_block(_find_block(read_file(Path(source).expanduser())))
    raise ConfigError(str(refusal("config", source, "the path of a YAML file or a mapping")))


def find_config(path: str | os.PathLike[str]) -> Config | None:
    """As `load_config`, for a file that need not have the block."""
    block = _block_if_any(read_file(Path(path).expanduser()))
    return None if block is None else _read_block(block)


def _find_block(root: Entry) -> Entry:
    block = _block_if_any(root)
    if block is None:
        raise root.error(f"no '{_BLOCK}' block. Add one at the top level or under 'model'.")
    return block


def _block_if_any(root: Entry) -> Entry | None:
    model = root.get("model")
    parents = [root] if model is None else [root, model]
    blocks = [block for parent in parents if (block := parent.get(_BLOCK)) is not None]
    if len(blocks) == 2:
        raise blocks[1].error(f"'{_BLOCK}' is also given at {blocks[0].place}. Keep one.")
    if blocks:
        return blocks[0]
    for parent in parents:
        near = _nearest(_BLOCK, parent.keys(), cutoff=0.8)
        if near is not None and (entry := parent.get(near)) is not None:
            raise entry.error(f"no '{_BLOCK}' block. Did you mean '{_BLOCK}' for '{near}'?")
    return None


def _read_block(block: Entry) -> Config:
    # An empty block is refused because its keys have usually just lost their indentation.
    if not block.is_mapping():
        raise block.error(
            f"'{_BLOCK}' is {block.text() or 'empty'}, but must hold keys. "
            "Indent them below it, such as 'enabled: true'."
        )
    names, settings = block.keys(), {}
    for name in names:
        entry = block.get(name)
        assert entry is not None
        if name not in _READERS:
            raise entry.error(f"unknown key '{name}' in {_BLOCK}. {_advice(name, _READERS)}")
        if entry.text() is not None or name == "enabled":
            settings[name] = _READERS[name](f"{_BLOCK}.{name}", entry)
    return Config(**settings)


def _read_word(name: str, entry: Entry) -> str:
    text = entry.text() or "null"
    if "${" in text:
        raise entry.error(
            f"{name} is '{text}', and interpolations are not resolved here. Write the value "
            "itself, or pass load_config the mapping that OmegaConf loaded."
        )
    return text.lower()


def _read_flag(name: str, entry: Entry) -> bool:
    word = _read_word(name, entry)
    if word not in _TRUE + _FALSE:
        raise entry.error(f"{name} cannot be '{word}'. {_advice(word, ('true', 'false'))}")
    return word in _TRUE


def _read_choice(name: str, entry: Entry, choices: tuple[str, ...]) -> str:
    word = _read_word(name, entry)
    if word not in choices:
        raise entry.error(f"{name} cannot be '{word}'. {_advice(word, choices)}")
    return word


def _read_cp_comm_type(name: str, entry: Entry) -> str | tuple[str, ...]:
    elements = entry.elements()
    if elements is None:
        return _read_choice(name, entry, CP_COMM_TYPES)
    if not elements:
        raise entry.error(f"{name} is an empty list. Give one type, or one per layer.")
    types = tuple(_read_choice(name, element, CP_COMM_TYPES) for element in elements)
    # Megatron-LM's own option reads a list of one as "every layer".
    return types[0] if len(types) == 1 else types


def _read_speed(name: str, entry: Entry) -> float:
    word = _read_word(name, entry)
    try:
        speed = float(word)
    except ValueError:
        speed = math.nan
    if not 0 < speed < math.inf:
        raise entry.error(f"{name} cannot be '{word}'. Give a positive number, such as 45.5.")
    return speed


_READERS: dict[str, Callable[[str, Entry], Any]] = {
    "enabled": _read_flag,
    "backend": lambda name, entry: _read_choice(name, entry, BACKENDS),
    "cp_comm_type": _read_cp_comm_type,
    "deterministic": _read_flag,
    "check_ranks": _read_flag,
    "link_gb_per_s": _read_speed,
    "layout": lambda name, entry: _read_choice(name, entry, LAYOUTS),
    "balance_microbatches": _read_flag,
    "plan_ahead": _read_flag,
    "share_prefixes": _read_flag,
}


def _nearest(word: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[close[0]] if close else None


def _advice(word: str, names: Iterable[str]) -> str:
    near = _nearest(word, names)
    return (f"Did you mean '{near}'? " if near else "") + f"Use one of: {', '.join(names)}."
