"""The one place where a mask of transformers becomes a `Mask`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...encoding import Opaque
from ...layout import Layout
from ...mask import Contents, Mask
from ...partition import Partition
from ...plan.runs import Ints, expand_runs
from .batches import Batch, held_tokens, joined, pack_in
from .host import host_function, on_host
from .predicates import Rule
from .rows import Row, mask_of


class Translation(NamedTuple):
    mask: Mask | Partition  # the latter under CP
    is_flat: bool  # The rows differ, so they run end to end as one pack.


def translate(rule: Rule, batch: Batch, queries: int, keys: int) -> Translation:
    """`queries` and `keys` are the last of a whole row's tokens. Without a cache, they are all."""
    if batch.tree is not None:
        return Translation(batch.tree(rule), is_flat=True)
    is_flat = not batch.is_alike or rule.blocks is not None or rule.parts is not None
    rows = batch.rows if is_flat else 1
    total = rows * batch.tokens
    tables = [x if x is None else x.expand(batch.rows, -1) for x in (rule.blocks, rule.parts)]
    is_sharded = batch.ranks.size > 1 and any(
        x is not None and x.size(1) != batch.tokens for x in tables
    )
    if is_sharded:
        tables = [x if x is None else joined(x, batch) for x in tables]
    sizes = rows, batch.tokens, queries, keys, rule.window, rule.chunk
    # A token adds at most a document, and two slices of seven numbers.
    flags = rule.window_cuts_blocks, is_sharded
    mask = on_host(_mask, 64 + 20 * total, batch.encoded, *tables, *sizes, *flags)
    if batch.ranks.size == 1:
        return Translation(Mask(Opaque(mask)), is_flat)
    layout = on_host(_layout, 16 + 4 * total, batch.encoded, total)
    part = Partition(Mask(Opaque(mask)), batch.ranks.groups.keys, Layout(Opaque(layout)))
    return Translation(part, is_flat)


@host_function
def _layout(encoded: Tensor, total: int) -> Tensor:
    return Layout.of(pack_in(encoded, total).ownership).encoded


@host_function
def _mask(
    encoded: Tensor,
    blocks: Tensor | None,
    parts: Tensor | None,
    rows: int,
    tokens: int,
    queries: int,
    keys: int,
    window: int | None,
    chunk: int | None,
    window_cuts_blocks: bool,
    is_sharded: bool,
) -> Tensor:
    pack = pack_in(encoded, rows * tokens)
    if parts is not None and len(_runs(pack, parts[:, :tokens])[0]) > len(pack.starts):
        raise NotImplementedError(
            "The model's mask parts tokens that position_ids put in one document. Restart "
            "position_ids with each part, or use attn_implementation='sdpa'."
        )
    spans = None if blocks is None else _spans(pack, blocks[:, :tokens], is_sharded)
    if spans is not None and window and not window_cuts_blocks and np.diff(spans).max() > window:
        mask = _window_or_span(pack, window, spans)
    else:
        band = None if window is None else (window - 1, 0)
        mask = mask_of(
            pack.starts, pack.lengths, rows * tokens, window_size=band, spans=spans, chunk=chunk
        )
    if queries == tokens:
        return mask.encoded
    return _last_rows(mask.contents, rows, tokens, queries, keys).encoded()


def _runs(pack: Row, table: Tensor) -> tuple[Ints, Ints, Ints, Ints]:
    """Of one value within one document: the start, stop, value and document of each."""
    places = expand_runs(pack.starts, pack.lengths)
    values = table.cpu().numpy().ravel()[places]
    documents = np.arange(len(pack.starts)).repeat(pack.lengths)
    (first,) = (
        (np.diff(documents, prepend=-1) != 0) | (np.diff(values, prepend=values[:1]) != 0)
    ).nonzero()
    lengths = np.diff(first, append=len(places))
    return places[first], places[first] + lengths, values[first], documents[first]


def _spans(pack: Row, blocks: Tensor, is_sharded: bool) -> Ints | None:
    runs = _runs(pack, blocks)
    start, stop, number, document = (column[runs[2] >= 0] for column in runs)
    if not len(start):
        return None
    if is_sharded:
        raise NotImplementedError(
            "The model's decoder finds the tokens that see each other from one shard. Leave "
            "token_type_ids out, or run without context parallelism."
        )
    if len(np.unique(np.stack([document, number], 1), axis=0)) < len(start):
        raise NotImplementedError(
            "The model's mask lets tokens see later ones across others that they do not see, as "
            "with two pictures in one block. Pass an attention_mask that hides any padding, give "
            "each document one such block, or use attn_implementation='sdpa'."
        )
    return np.stack([start, stop], 1)


def _window_or_span(pack: Row, window: int, spans: Ints) -> Mask:
    """As PaliGemma 2's local layers, where a prefix sees all of itself, whatever the window."""
    starts, stops = np.zeros((2, 1, pack.ownership.tokens), np.int64)
    real = expand_runs(pack.starts, pack.lengths)
    starts[0, real] = np.maximum(pack.starts.repeat(pack.lengths), real + 1 - window)
    stops[0, real] = real + 1
    first, lengths = spans[:, 0], spans[:, 1] - spans[:, 0]
    inside = expand_runs(first, lengths)
    starts[0, inside] = np.minimum(starts[0, inside], first.repeat(lengths))
    stops[0, inside] = spans[:, 1].repeat(lengths)
    return Mask.intervals(starts, stops)


def _last_rows(whole: Contents, rows: int, tokens: int, queries: int, keys: int) -> Contents:
    """A corner of each row's square: its new queries, and the keys that a cache has kept."""
    x = whole.slices
    row = x.q0 // tokens
    end = (row + 1) * tokens
    x = x._replace(
        q0=np.maximum(x.q0, end - queries), k0=np.maximum(x.k0, end - keys), document=row
    )
    x = x.shifted((row + 1) * (queries - tokens), (row + 1) * (keys - tokens)).trimmed()
    counts = np.arange(rows + 1)
    return Contents(x, counts * queries, counts * keys, counts[1:] * (keys - queries), whole.packed)


def places_in_documents(batch: Batch) -> Tensor:
    """`[rows, local tokens]`: each token's index, had its document come first in its row."""
    total = batch.rows * batch.tokens
    return on_host(_places, total, batch.encoded, total, batch.tokens)[held_tokens(batch)]


@host_function
def _places(encoded: Tensor, total: int, tokens: int) -> Tensor:
    starts, origins = pack_in(encoded, total).starts, np.arange(total) // tokens * tokens
    later = starts[1:][np.diff(starts // tokens) == 0]
    origins[later] = later
    return torch.from_numpy(np.arange(total) - np.maximum.accumulate(origins))
