"""A cache keeps tokens and not their documents, so one that holds a pack cannot be continued."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .host import host_function, on_host
from .markers import Documents, packed_lengths, unflattened

_FILLED_FROM = "_te_cp_filled_from"


def note_filling(output: Any, documents: Documents, padding: Tensor | None, shape: Any) -> None:
    """The markers are read only if the cache is used again, which in training it never is."""
    from transformers import Cache

    parts = output.values() if isinstance(output, Mapping) else output
    for cache in parts if isinstance(output, Mapping | tuple) else ():
        if isinstance(cache, Cache):
            setattr(cache, _FILLED_FROM, (padding, *shape, *documents.flat()))


def refuse_cached_pack(cache: Any, history: int) -> None:
    if (filled_from := getattr(cache, _FILLED_FROM, None)) is not None:
        on_host(_refuse_cached_pack, 0, history, *filled_from)
        setattr(cache, _FILLED_FROM, None)


@host_function
def _refuse_cached_pack(
    history: int, padding: Tensor | None, rows: int, tokens: int, *markers: Any
) -> None:
    kept = (torch.arange(tokens, device="cpu") < history)[None]  # It may have been cropped.
    if padding is not None:
        kept = kept & (padding[:, -tokens:] != 0).cpu()
    if len(packed_lengths(unflattened(markers), kept, (rows, tokens))):
        raise NotImplementedError(
            "past_key_values was filled from packed documents, and a cache does not keep documents "
            "apart. Give each document a row of its own."
        )


def check_cache_position(model: Any, given: Mapping[str, Any], history: int, tokens: int) -> None:
    """transformers' own models no longer read it, so it must say what they do without it."""
    places = given.get("cache_position")
    if places is not None and "cache_position" not in inspect.signature(model.forward).parameters:
        on_host(_check_cache_position, 0, torch.as_tensor(places), history, tokens)


@host_function
def _check_cache_position(places: Tensor, history: int, tokens: int) -> None:
    if places.flatten().tolist() != list(range(history, history + tokens)):
        raise ValueError(
            f"cache_position={places} would be ignored: the input's {tokens} tokens follow the "
            f"cache's {history}. Leave it out, and pass position_ids."
        )
