"""The attention function of every layer, which hands all but the sparse ones on."""

from typing import Any

import torch
from torch import Tensor

from ....config import Config
from ....mixers.sparse.functional import attend_selected
from .. import attention
from ..forwards import comparing, current, group_of
from .patches import eager_attention_of
from .running import Attending, running_layer


def attend(
    settings: Config,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """`[batch, heads, tokens, size]` in, `[batch, tokens, heads, size]` out."""
    operands = module, query, key, value, attention_mask
    if (call := running_layer()) is not None:
        return call.tokens(_attend(call, settings, *operands, **others)), None
    if isinstance(attention_mask, Tensor) and (
        eager := eager_attention_of(module)
    ):  # as in generation
        if (forward := current()) is not None:
            forward.tally.add()
        return eager(*operands, **others)
    return attention.attend(settings, *operands, **others)


def _unsupported(call: Attending, key: Tensor, value: Tensor, mask: Any, dropout: float) -> str:
    """A layer must hand on what it got from us, since we go on from what we kept."""
    if dropout:
        return f"attention_dropout={dropout}"
    if call.stand_ins and (key is not call.stand_ins[0] or value is not call.stand_ins[1]):
        return "keys or values that change after they are expanded"
    if call.window is None:
        return "" if mask is call.mask and call.chosen is not None else "a mask of its own"
    is_window = isinstance(mask, Tensor) and not mask.numel() and key.size(2) == mask.size(2)
    is_one_row = key is value and key.size(1) == 1
    return "" if is_window and is_one_row and call.kv is not None else "pooled keys of its own"


def _attend(
    call: Attending,
    settings: Config,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    indices: Tensor | None = None,  # which `keep_chosen` has seen
    input_ids: Tensor | None = None,  # which GLM-5 Next hands to all parts of a layer
    **others: Any,
) -> Tensor:
    with comparing(group_of(module), "sparse attention"):
        what = _unsupported(call, key, value, attention_mask, dropout)
        what = what or ("softcap" if softcap else attention.unsupported(module, call.mask, others))
        if what:
            raise attention.refusal_of(module, what)
    call.binding.tally.add()
    q, k, v = (call.rows(x.transpose(1, 2)) for x in (query, key, value))
    q, chosen = q.to(call.dtype), call.chosen
    options: dict[str, Any] = {
        "scale": q.size(-1) ** -0.5 if scaling is None else scaling,
        "sinks": s_aux,
        "deterministic": settings.deterministic,
        "check_ranks": settings.check_ranks,
    }
    if call.projections is not None:
        of_keys, of_values = call.projections
        q = torch.einsum("bthd,hwd->bthw", q, of_keys)
        out = attend_selected(q, call.kv, chosen, call.part, v_dim=of_values.size(1), **options)
        return torch.einsum("bthw,hwd->bthd", out, of_values)
    if call.window is not None:
        options |= {"pool": call.pool, "window": call.window, "window_kv": k[:, :, 0].to(q.dtype)}
        return attend_selected(q, call.kv, chosen, call.part, v_dim=v.size(-1), **options)
    if s_aux is not None:
        raise attention.refusal_of(module, "sinks beside several K/V heads")
    assert chosen is not None
    # Each K/V head runs as a sequence of its own, with rows of [V | K] and queries of [0 | Q].
    heads, v_dim = k.size(2), v.size(3)
    kv = torch.cat([v, k], -1).to(q.dtype).transpose(1, 2).flatten(0, 1)
    q = torch.nn.functional.pad(q.unflatten(2, (heads, -1)).transpose(1, 2), (v_dim, 0))
    chosen = chosen[:, None].expand(-1, heads, -1, -1).flatten(0, 1)
    out = attend_selected(q.flatten(0, 1), kv, chosen, call.part, v_dim=v_dim, **options)
    return out.unflatten(0, (-1, heads)).transpose(1, 2).flatten(2, 3)
