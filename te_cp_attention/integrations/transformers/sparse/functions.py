"""What our sparse layers call in place of transformers' functions, whose parameters these keep.

`attention_mask` and the other keywords say no more than the call's own mask does, and `tail` comes
from the call, which keeps none.
"""

from typing import Any

import torch
from torch import Tensor

from ....adapters.transformers_sparse import compress_each
from ....mixers.sparse.functional import select_keys
from ....mixers.sparse.pooling import Groups
from ..forwards import comparing, group_of, registered
from ..inputs import Call
from .linearity import refuse_nonlinear
from .running import Attending
from .scores import operands_of


def keep_latents(
    call: Attending, plain: Call, /, layer: Any, kv_nope: Tensor, k_rot: Tensor
) -> tuple[Tensor, Tensor]:
    """Expand the unit vectors in place of the tokens. That gives each head's two projections.

    It calls `kv_b_proj` as the layer would, so adapters, hooks and their gradients are included.
    """
    with comparing(group_of(layer), "the latents"):
        refuse_nonlinear(layer)
    latents = torch.cat([kv_nope.to(call.dtype), k_rot.to(call.dtype)], -1)
    rank, width = kv_nope.size(-1), latents.size(-1)
    units = torch.eye(width, dtype=call.dtype, device=latents.device)[None, None]
    keys, values = plain(layer, units[..., :rank], units[..., rank:])
    call.kv, call.projections = call.rows(latents[:, 0]), (keys[0], values[0, :, :rank])
    call.stand_ins = latents, kv_nope
    return call.stand_ins


def keep_keys(call: Attending, _: Call, /, keys: Tensor, attention_mask: Any, **__: Any) -> Tensor:
    return keys


def gather_groups(
    call: Attending,
    _: Call,
    /,
    states: Tensor,
    attention_mask: Any,
    group_size: int,
    tail: None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    """Only an indexer calls it, through which no gradient flows."""
    call.groups = Groups(call.part, group_size)
    return call.groups.gather(call.rows(states.detach())), None


def compress(
    call: Attending,
    plain: Call,
    /,
    kv: Tensor,
    gate: Tensor,
    position_bias: Tensor,
    attention_mask: Any,
    tail: None = None,
    overlap_groups: int = 0,
    **_: Any,
) -> tuple[Tensor, Tensor, None, None]:
    call.groups = Groups(call.part, len(position_bias), overlap_groups)
    groups, starts = (
        call.groups.gather(call.rows(torch.cat([kv, gate], -1))),
        call.groups.starts(kv),
    )
    return compress_each(plain, groups, starts, position_bias), starts[None], None, None


def _selected(call: Attending, scores: Any, top_k: int, pool: int) -> Tensor:
    q, k, weights = operands_of(scores)
    operands = call.rows(q.to(call.dtype)), k.to(call.dtype), call.rows(weights), call.part
    options: dict[str, Any] = {"top_k": top_k, "pool": pool}
    options["check_ranks"] = registered().check_ranks
    if call.kv is None:
        return select_keys(*operands, **options)
    chosen, call.kv = select_keys(*operands, **options, prefetch=call.kv, prefetch_pool=call.pool)
    return chosen


def select_tokens(
    call: Attending, _: Call, /, scores: Any, attention_mask: Any, budget: int, **__: Any
) -> Tensor:
    return call.tokens(_selected(call, scores, budget, 1))


def select_groups(
    call: Attending,
    _: Call,
    /,
    scores: Any,
    attention_mask: Any,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **__: Any,
) -> Tensor:
    """`budget` counts tokens, and so does the result."""
    chosen = _selected(call, scores, budget // group_size, group_size)
    return call.tokens(Groups(call.part, group_size).tokens_of(chosen, include_tail))


def select_pooled(
    call: Attending,
    _: Call,
    /,
    scores: Any,
    attention_mask: Any,
    budget: int,
    group_size: int,
    **__: Any,
) -> Tensor:
    """The compressor would make a mask of the result, so that is empty."""
    call.chosen = _selected(call, scores, budget, group_size)
    return call.tokens(call.chosen)[..., :0]


def keep_chosen(
    call: Attending,
    _: Call,
    /,
    config: Any,
    topk_indices: Tensor,
    query_states: Any,
    kv_length: int,
) -> Any:
    """An earlier layer may have chosen them."""
    call.chosen = call.rows(topk_indices)
    return call.mask
