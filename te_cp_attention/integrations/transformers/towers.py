"""Vision and audio towers keep transformers' own attention: their inputs are no shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .forwards import NAME


def _parts(config: Any) -> dict[str, Any]:
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    return {name: part for name, part in parts.items() if hasattr(part, "sub_configs")}


def _with_parts(config: Any) -> list[Any]:
    return [config, *(each for part in _parts(config).values() for each in _with_parts(part))]


def _towers(config: Any) -> list[Any]:
    text, found = config.get_text_config(decoder=True), []
    has_text_part = any(each is text for each in _with_parts(config)[1:])
    for name, part in _parts(config).items():
        if any(each is text for each in _with_parts(part)):
            found += _towers(part)
        elif has_text_part or name in ("vision_config", "audio_config"):
            found += _with_parts(part)
    return found


def leave_towers_to_choose(config: Any) -> None:
    """Before they are built. Each then picks what it would, had nothing been asked for."""
    for tower in _towers(config):
        if tower._attn_implementation == NAME:
            tower._attn_implementation = {"": None}


@contextmanager
def keeping_towers(config: Any) -> Iterator[None]:
    before = [(tower, tower._attn_implementation) for tower in _towers(config)]
    yield
    for tower, implementation in before:
        if tower._attn_implementation == NAME:
            tower._attn_implementation = {"": implementation}
