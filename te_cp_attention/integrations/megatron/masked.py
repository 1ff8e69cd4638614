"""Slice a batch that carries a `Mask` to every attention layer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from te_cp_attention.arguments import choose, instance, refusal
from te_cp_attention.integrations.megatron import switch
from te_cp_attention.integrations.megatron.batches import shares_of, tensors_of
from te_cp_attention.integrations.megatron.errors import SwitchError
from te_cp_attention.integrations.megatron.layouts.cuts import Cut
from te_cp_attention.integrations.megatron.masks import LayerMasks
from te_cp_attention.layout import NAMES, rank_of, size_of
from te_cp_attention.mask import Mask
from te_cp_attention.offsets import MOST_TOKENS, host_integers
from te_cp_attention.plan.runs import Ints, expand_runs


def shard_masked_batch(
    batch: Mapping[str, Tensor | None],
    mask: Mask | Callable[..., Mask],
    cp_size: int,
    cp_rank: int,
    *,
    layout: str = "zigzag",
) -> tuple[dict[str, Tensor | None], Any]:
    """As `shard_packed_batch`, for tensors of `[1, mask.tokens, ...]`. Nothing is padded.

    For a model with windowed layers, `mask` is a function that takes each `window_size=`.
    RoPE follows `batch["position_ids"]`, which a tree must have. Unless they count up from the
    start of each document, that needs `layout: balanced` or `contiguous`.
    """
    cp_size = size_of(cp_size)
    cp_rank = rank_of(cp_rank, cp_size)
    choose("layout", layout, NAMES)
    if not switch.is_on():
        raise SwitchError(
            "shard_masked_batch needs the switch, since any other attention would ignore the mask. "
            "Launch through `run`, or call enable(config) first."
        )
    if not callable(mask):
        instance("mask", mask, Mask, "a Mask, or a function from window_size= to a Mask")
    masks = LayerMasks(mask)
    whole = masks.for_window(None)
    offsets = whole.contents.query_offsets
    tensors = tensors_of(batch, "mask", whole.tokens)
    positions = _own_positions(tensors.get("position_ids"), whole)
    cut = replace(Cut.of(layout, offsets, cp_size, cp_rank), masks=masks, own_positions=positions)
    stored = torch.from_numpy(offsets.astype(np.int32))
    local, params = shares_of(tensors, cut, stored, stored)
    return {**batch, **local}, params


def _own_positions(position_ids: Tensor | None, mask: Mask) -> Ints | None:
    """None if Megatron's RoPE finds them by itself."""
    name, offsets, is_tree = "batch['position_ids']", mask.contents.query_offsets, mask.is_tree
    if position_ids is None:
        if is_tree:
            raise refusal(name, None, "tree_position_ids(lengths, parents)[None] with a tree")
        return None
    wanted = f"integers of shape [1, {mask.tokens}], from 0 to {MOST_TOKENS}"
    given = host_integers(name, position_ids, wanted)[0]
    if given.ndim != 1 or ((given < 0) | (given > MOST_TOKENS)).any():
        raise refusal(name, position_ids, wanted)
    is_plain = np.array_equal(given, expand_runs(0 * offsets[1:], np.diff(offsets)))
    return None if is_plain and not is_tree else given
