"""An `attention_mask` beside a mask type that does not read it. It must change nothing.

Megatron sends a dense causal mask along with the type that already says so, and kernels are far
faster without it. A mask that hides more cannot take the slow path instead: under CP a rank may
hold only its own rows of it, and all ranks must run the same plan.

Each row sees one range of keys. With `causal` and a window of 2, the row at position 5 has the
bounds (5, 3, 6), and a True in its columns 3 to 5 is refused, unless token 5 is padding.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..host_values import holds
from ..layout import ZIGZAG, ownership_for, ownership_named
from ..mask import Contents
from ..patterns.documents import reach
from ..plan.runs import Ints
from ..runtime.agreement import ShardError
from ..uploads import beside

BLOCK = 1 << 25  # entries of a mask that are compared at one time; each takes up to 3 bytes
_HIDES_FROM = -1e4  # in an additive mask; BERT's is the least that is in use


class Sight(NamedTuple):
    """Who sees whom without the `attention_mask`."""

    mask: bytes | None  # None for a call that TransformerEngine runs
    mask_type: str
    window: tuple[int, int]
    is_self: bool  # A query and the key at its position are one token.
    batch: int  # 0 for thd
    layout: bytes | str  # a `Layout`'s content, or a name
    size: int
    rank: int
    device: torch.device  # of the queries


@lru_cache(maxsize=16)
def _bounds_in_call(sight: Sight, rows: int, keys: int) -> Ints | None:
    """`[3, rows]`: each row's position, first key and stop. None if the shape is not the call's."""
    if sight.mask is None:
        return None
    mask = Contents.of(sight.mask)
    tokens, x = int(mask.query_offsets[-1]), mask.slices
    if keys != mask.key_offsets[-1] or rows not in (1, tokens, tokens // sight.size):
        return None
    at = np.arange(tokens)
    if rows not in (1, tokens):
        layout = ownership_for(sight.layout, mask, mask.query_offsets, sight.size)
        at = layout.indices(sight.rank).astype(np.int64)
    bounds = np.stack([at, 0 * at, 0 * at])
    which = x.q1.searchsorted(at, "right")
    sees = np.append(x.q0, tokens)[which] <= at
    at, x = at[sees], x.take(which[sees])
    bounds[1:, sees] = np.maximum(x.k0, at + x.lo), np.minimum(x.k1, at + x.hi + 1)
    return bounds.astype(np.int32)


@lru_cache(maxsize=16)
def _bounds_alone(rows: int, keys: int, window: tuple[int, int], size: int, rank: int) -> Ints:
    """As if the mask were of one sequence of its own: its last rows, or a rank's in zigzag."""
    at = np.arange(0 if rows == 1 else keys - rows, keys)
    if rows * size == keys and rows % 2 == 0:
        zigzag = ownership_named(ZIGZAG, "attention_mask", np.array([0, keys]), size)
        at = zigzag.indices(rank).astype(np.int64)
    left, right = map(reach, window)
    return np.stack([at, at - left, at + right + 1]).clip(0, keys).astype(np.int32)


@lru_cache(maxsize=16)
def _lengths(content: bytes) -> Ints:
    x = Contents.of(content).slices
    return x.q1 - x.q0


def _rows_that_lose_a_key(mask: Tensor, bounds: Ints) -> Tensor:
    """`[batch or 1, rows]`."""
    _, first, stop = beside(mask, bounds)
    if mask.size(2) == 1:
        hidden_before = torch.nn.functional.pad(mask.bool().any(1)[:, 0].cumsum(1), (1, 0))
        return hidden_before.index_select(1, stop) > hidden_before.index_select(1, first)
    found, step = [], max(1, BLOCK * mask.size(2) // mask.numel())
    for start in range(0, mask.size(2), step):
        rows = slice(start, start + step)
        low, high = int(bounds[1, rows].min()), int(bounds[2, rows].max())
        keys = torch.arange(low, high, dtype=torch.int32, device=mask.device)
        is_seen = (keys >= first[rows, None]).logical_and_(keys < stop[rows, None])
        found.append(is_seen.logical_and(mask[:, :, rows, low:high]).any(3).any(1))
    return torch.cat(found, 1)


def _spares_real_rows(mask: Tensor, bounds: Ints, padding: Tensor | None) -> Tensor:
    """`padding` is `[batch or 1, all queries]`."""
    loses = _rows_that_lose_a_key(mask, bounds)
    if padding is not None:
        loses = loses & ~padding.index_select(1, beside(mask, bounds)[0])
    return ~loses.any()


def _is_plain_causal(mask: Tensor, bounds: Ints) -> Tensor:
    """Whether each row shows its own position and not the next, so that `bounds` are its own."""
    at = beside(mask, bounds)[0].long()
    rows, last = torch.arange(len(at), device=mask.device), mask.size(3) - 1
    hides_next = mask[:, :, rows, (at + 1).clamp(max=last)].bool() | (at == last)
    return hides_next.all() & _spares_real_rows(mask, bounds, None)


def _is_causal_in_part(mask: Tensor, bounds: Ints) -> Tensor:
    """Whether some neighbours see each other, and others see only back, as in a prefix-LM.

    Such a mask is meant to replace the causal one. One of only padding or documents is symmetric.
    """
    at = beside(mask, bounds)[0].long()
    rows = torch.arange(len(at), device=mask.device)

    def shows(row: Tensor, key: Tensor) -> Tensor:
        return ~mask[:, :, row, key].bool()

    are_neighbours = (at.diff() == 1) & shows(rows[1:], at[1:]) & shows(rows[1:], at[:-1])
    sees_ahead = shows(rows[:-1], at[1:])
    is_real = shows(rows[:-1], at[:-1])
    return (are_neighbours & sees_ahead).any() & (are_neighbours & is_real & ~sees_ahead).any()


def _in_four_axes(mask: Tensor, sight: Sight) -> Tensor:
    """`[batch, heads, rows, keys]`. Two axes are a batch's padding, unless they are square."""
    if mask.dim() == 2:
        rows, keys = mask.shape
        is_matrix = rows != sight.batch and keys in (rows, rows * sight.size)
        return mask[None, None] if is_matrix else mask[:, None, None]
    if mask.dim() == 3 and mask.size(0) == sight.batch:
        return mask[:, None]
    return mask[(None,) * (4 - mask.dim())].flatten(0, -4)


def _seen_by_no_row(mask: Tensor) -> Tensor | None:
    """Such a token is padding. Among integers, a 1 may just as well mean a real one."""
    if mask.is_floating_point():
        return mask.amax((1, 2)) <= _HIDES_FROM
    return mask.all(2).all(1) if mask.dtype == torch.bool else None


def _changes_nothing(mask: Tensor, sight: Sight, padding: Tensor | None = None) -> Tensor:
    """A bool on the mask's device, for which nothing waits."""
    mask = _in_four_axes(mask, sight)
    pads_a_pack = mask.size(2) == 1 and not sight.batch
    if pads_a_pack and _bounds_in_call(sight, 1, mask.numel()) is not None:
        mask = mask.reshape(1, 1, 1, -1)  # The batch was laid end to end, padding and all.
    sequences, _, rows, keys = mask.shape
    bounds = in_call = _bounds_in_call(sight, rows, keys)
    alone = _bounds_alone(rows, keys, sight.window, sight.size, sight.rank)
    if bounds is None:
        bounds, padding = alone, None
    # With only its own keys, a rank cannot tell that no real token follows on another.
    if padding is None and sight.is_self and (in_call is not None or sight.size == 1):
        padding = _seen_by_no_row(mask)
    verdict = _spares_real_rows(mask, bounds, padding)
    is_causal = "causal" in sight.mask_type and rows > 1
    if is_causal and sight.is_self and keys in (rows, rows * sight.size):
        verdict = verdict & ~_is_causal_in_part(mask, bounds)
    if is_causal and rows * sight.size == keys:
        # Megatron cuts its mask as one sequence, however the tokens of a pack are dealt. To warm
        # up a CUDA graph, it gives every rank that sequence's first rows.
        for others in alone, _bounds_alone(rows, rows, sight.window, 1, 0):
            if not np.array_equal(bounds[0], others[0]):
                verdict = verdict | _is_plain_causal(mask, others)
    if mask.dtype != torch.bool:  # A 1 may keep or hide, so only a constant says the same as none.
        return verdict | (mask.amin() == mask.amax())
    if pads_a_pack and in_call is None and sight.mask is not None:
        lengths = _lengths(sight.mask)  # The pack was made by taking this padding out.
        if len(lengths) == sequences:
            verdict = verdict | ((~mask).sum((1, 2, 3)) == beside(mask, lengths)).all()
    return verdict


def _all_change_nothing(masks: Sequence[Tensor], sight: Sight) -> Tensor:
    if len(masks) == 2:
        queries, keys = (_in_four_axes(mask, sight) for mask in masks)
        bounds = _bounds_in_call(sight, 1, keys.size(3))
        shape = None if bounds is None else (keys.size(0), 1, 1, bounds.shape[1])
        if queries.shape == shape and queries.dtype == torch.bool:
            return _changes_nothing(keys, sight, queries[:, 0, 0].to(keys.device))
    return torch.stack([_changes_nothing(x, sight).to(masks[0].device) for x in masks]).all()


def check_unread(masks: Sequence[Tensor], sight: Sight, reader: int) -> None:
    """`masks` is the argument, or its two parts. `reader` identifies the layer."""
    masks = [mask for mask in masks if mask.numel()]
    fault = (
        f"attention_mask hides keys that real tokens see under attn_mask_type={sight.mask_type!r}"
        f"{'' if sight.batch else ' and cu_seqlens'}, or is causal only in part. It is not applied."
    )
    if not masks or holds(masks, sight, lambda: _all_change_nothing(masks, sight), reader, fault):
        return
    given = " and ".join(f"{list(mask.shape)} of {mask.dtype}" for mask in masks)
    raise ShardError(
        f"{fault} It is {given}, and True or nonzero hides. For padding, use a padding mask type "
        "such as 'padding_causal'. For documents, as from Megatron's --reset-attention-mask, pass "
        "cu_seqlens with qkv_format='thd', or packed_seq_params. For any other bool mask, use "
        "attn_mask_type='arbitrary'. If it should have no effect, pass None.",
        sight.device,
    )
