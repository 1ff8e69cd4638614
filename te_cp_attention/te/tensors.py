"""Turn the caller's tensors into `[tokens, batch, heads, dim]` operands, and the output back.

Nothing here reads a tensor's values, so `torch.compile` traces it and autograd differentiates it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import integer, tensor
from ..layout import OF_A_BATCH, ownership_named
from ..operands import (
    Operands,
    bool_mask,
    by_name,
    by_row,
    checked_qkv,
    per_head,
    slopes_of,
)
from ..runtime.compiled import TAGS, library
from ..runtime.groups import Ranks
from ..uploads import taken
from .boundaries import Boundaries, Frame
from .settings import GIVEN_MASK, Settings, is_batch_as_pack

_NAMES = "query_layer", "key_layer", "value_layer"
_AXES = {"sbhd": "tokens, batch", "bshd": "batch, tokens", "thd": "tokens"}


class Arguments(NamedTuple):
    """The tensors of `forward`, as given."""

    q: Tensor
    k: Tensor
    v: Tensor
    attention_mask: Any
    bias: Tensor | None
    slopes: Tensor | None
    sinks: Tensor | None
    queries: Boundaries
    keys: Boundaries


class Arranged(NamedTuple):
    operands: Operands
    queries: Boundaries
    keys: Boundaries
    batch: int  # of the caller's tensors; 0 for thd
    settings: Settings
    padded_rows: Tensor | None = None  # where padding became a mask


def unpack_qkv(
    q: Any, k: Any, v: Any, qkv: Any, kv: Any, axis: int
) -> tuple[Tensor, Tensor, Tensor]:
    given = [x is not None for x in (q, k, v, qkv, kv)]
    axis = integer("qkv_interleave_dim", axis, -3, -2, "-3 (before the heads) or -2 (after them)")
    if given == [True, True, True, False, False]:
        return tensor("query_layer", q), tensor("key_layer", k), tensor("value_layer", v)
    if given not in ([False, False, False, True, False], [True, False, False, False, True]):
        names = "query_layer", "key_layer", "value_layer", "qkv_layer", "kv_layer"
        raise ValueError(
            f"forward got {[name for name, has in zip(names, given, strict=True) if has]}. Pass "
            "query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer."
        )
    name, packed, count = ("kv_layer", kv, 2) if qkv is None else ("qkv_layer", qkv, 3)
    if tensor(name, packed).dim() < 4 or packed.size(axis) != count:
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)} and qkv_interleave_dim={axis}. That axis must "
            f"have size {count}."
        )
    q, k, v = (
        packed.unbind(axis) if count == 3 else (tensor("query_layer", q), *packed.unbind(axis))
    )
    return q, k, v


def _check_heads(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> None:
    if not q.dim() == k.dim() == v.dim() == len(settings.qkv_format):
        return  # `checked_qkv` says so.
    if (q.size(-2), k.size(-2)) != (settings.heads, settings.kv_heads):
        raise ValueError(
            f"query_layer has {q.size(-2)} heads and key_layer has {k.size(-2)}, but "
            f"num_attention_heads and num_gqa_groups, divided by tp_size, are {settings.heads} and "
            f"{settings.kv_heads}. Correct those or qkv_format={settings.qkv_format!r}, and repeat "
            "no heads."
        )
    sizes = q.size(-1), k.size(-1), v.size(-1)
    if sizes != (settings.qk_dim, settings.qk_dim, settings.v_dim or sizes[2]):
        raise ValueError(
            f"The head sizes are {by_name(_NAMES, *sizes)}, but kv_channels gives "
            f"{settings.qk_dim} and {settings.v_dim}. For a V of another size, pass "
            "kv_channels=(qk_size, v_size)."
        )


def default_alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series over the largest power of two of the heads; the rest fall between."""
    whole = 1
    while 2 * whole <= heads:
        whole *= 2
    head = torch.arange(heads, device=device)
    return torch.exp2(-4 / whole * torch.where(head < whole, 2 * head + 2, 2 * (head - whole) + 1))


def _slopes(given: Arguments, settings: Settings, q: Tensor) -> Tensor | None:
    if settings.bias_type != "alibi":
        if given.slopes is not None:
            raise ValueError("alibi_slopes is given, so set core_attention_bias_type='alibi'.")
        return None
    if given.slopes is None:
        return default_alibi_slopes(settings.heads, q.device)[None]
    return slopes_of(given.slopes, q)


def _by_row(name: str, x: Any, q: Tensor, all_keys: int, settings: Settings) -> Tensor:
    if settings.qkv_format == "thd":
        raise ValueError(f"{name} has no meaning for qkv_format='thd'. Use 'bshd' or 'sbhd'.")
    return by_row(name, x, q, all_keys, floating=name == "core_attention_bias")


def _bias(given: Arguments, settings: Settings, q: Tensor, all_keys: int) -> Tensor | None:
    if (given.bias is not None) != settings.bias_type.endswith("scale_bias"):
        state = "None" if given.bias is None else "a tensor"
        raise ValueError(
            f"core_attention_bias is {state} with core_attention_bias_type={settings.bias_type!r}. "
            "A bias tensor goes with 'pre_scale_bias' or 'post_scale_bias', and only with those."
        )
    if given.bias is None:
        return None
    return _by_row("core_attention_bias", given.bias, q, all_keys, settings)


def _is_pair(mask: Any) -> bool:
    return isinstance(mask, (list, tuple)) and len(mask) == 2


def unread_masks(mask: Any, settings: Settings) -> list[Tensor]:
    """The tensors of an `attention_mask` that this kind of call does not apply."""
    is_applied = "padding" in settings.mask_type or settings.mask_type == "arbitrary"
    if mask is None or (is_applied and settings.qkv_format != "thd"):
        return []
    wanted = "a bool tensor, a pair of them, or None"
    parts = mask if _is_pair(mask) else [mask]
    return [tensor("attention_mask", part, wanted).detach() for part in parts]


def _boundaries(given: Arguments, settings: Settings) -> tuple[Boundaries, Boundaries]:
    queries, keys, mask = given.queries, given.keys, given.attention_mask
    if settings.mask_type == GIVEN_MASK:
        return queries, keys
    is_pair = _is_pair(mask)
    has_lengths = queries.cu_seqlens is not None and keys.cu_seqlens is not None
    if settings.qkv_format == "thd":
        if "padding" not in settings.mask_type or not has_lengths:
            raise ValueError(
                "qkv_format='thd' needs cu_seqlens_q, cu_seqlens_kv and a padding mask type, such "
                f"as 'padding_causal'. Got attn_mask_type={settings.mask_type!r}, and "
                f"{'both' if has_lengths else 'not both'} cu_seqlens."
            )
    elif "padding" not in settings.mask_type:
        return queries, keys
    elif mask is not None:
        if settings.attention_type == "cross" and not is_pair:
            raise ValueError("attention_type='cross' needs attention_mask=(query_mask, key_mask).")
        q_mask, k_mask = mask if is_pair else (mask, mask)
        q_mask, k_mask = bool_mask("attention_mask", q_mask), bool_mask("attention_mask", k_mask)
        return Boundaries(*queries[:2], q_mask), Boundaries(*keys[:2], k_mask)
    elif not has_lengths:
        raise ValueError(
            f"attn_mask_type={settings.mask_type!r} needs the lengths. Pass attention_mask, or "
            "both cu_seqlens_q and cu_seqlens_kv."
        )
    return queries, keys


def _real_tokens(side: Boundaries, x: Tensor, size: int) -> Tensor:
    """`[all tokens, batch]`."""
    tokens, batch = x.size(0) * size, x.size(1)
    if side.padding_mask is not None and side.padding_mask.numel() == tokens * batch:
        return ~side.padding_mask.to(x.device).reshape(batch, tokens).T
    if side.cu_seqlens is not None and side.cu_seqlens.shape == (batch + 1,):
        return torch.arange(tokens, device=x.device)[:, None] < side.cu_seqlens.to(x.device).diff()
    # Reading the mask refuses these boundaries, with the reason, before anything reads this.
    return torch.ones((tokens, batch), dtype=torch.bool, device=x.device)


@torch._disable_dynamo
def _own_rows(x: Tensor, layout: str, size: int, rank: int) -> Tensor:
    """`shard` as an operator, which a compiled graph can hold for any length."""
    ownership = ownership_named(layout, "attention_mask", np.array([0, len(x)]), size)
    return taken(x, 0, ownership.indices(rank)).contiguous()


def _fake_own_rows(x: Tensor, layout: str, size: int, rank: int) -> Tensor:
    return x.new_empty(x.size(0) // size, *x.shape[1:])


library.define("own_rows(Tensor x, str layout, int size, int rank) -> Tensor", tags=TAGS)
library.impl("own_rows", _own_rows, "CompositeExplicitAutograd")
torch.library.register_fake("te_cp_attention::own_rows", _fake_own_rows, lib=library)


def _local(x: Tensor, settings: Settings, ranks: Ranks) -> Tensor:
    if ranks.size == 1:
        return x
    return torch.ops.te_cp_attention.own_rows(x, settings.layout, ranks.size, ranks.rank)


def _padding_as_mask(arranged: Arranged, ranks: Ranks) -> Arranged:
    """A bias is indexed by stored position, so with one the batch stays dense and masked."""
    x, queries, keys, _, settings, _ = arranged
    real_q, real_k = _real_tokens(queries, x.q, ranks.size), _real_tokens(keys, x.k, ranks.size)
    padded_rows = ~_local(real_q, settings, ranks)[:, :, None, None]
    padded_keys = ~_local(real_k, settings, ranks)[:, :, None, None]
    hidden = padded_rows | ~real_k.T[None, :, None, :]
    same_padding = queries.cu_seqlens is keys.cu_seqlens and x.q.size(0) == x.k.size(0)
    same_padding = same_padding and queries.padding_mask is keys.padding_mask
    if not same_padding and settings.window != (-1, -1):  # Each sequence has its own diagonal.
        diagonal = real_q.cumsum(0) + (real_k.sum(0) - real_q.sum(0)) * int(settings.bottom_right)
        diagonal = _local(diagonal, settings, ranks)[:, :, None, None]
        key, (left, right) = real_k.cumsum(0).T[None, :, None, :], settings.window
        hidden = hidden | (key < diagonal - left) if left >= 0 else hidden
        hidden = hidden | (key > diagonal + right) if right >= 0 else hidden
        settings = settings._replace(window=(-1, -1))
    # A hidden weight is zero, but zero times NaN is not.
    k, v = x.k.masked_fill(padded_keys, 0), x.v.masked_fill(padded_keys, 0)
    x = Operands(x.q.masked_fill(padded_rows, 0), k, v, x.bias, x.sinks, hidden, x.slopes)
    return Arranged(x, queries, keys, arranged.batch, settings, padded_rows)


def _token_major(x: Tensor, layout: str) -> Tensor:
    return x if layout == "sbhd" else x.transpose(0, 1) if layout == "bshd" else x.unsqueeze(1)


def arrange(given: Arguments, settings: Settings, ranks: Ranks) -> Arranged:
    q, k, v, layout = given.q, given.k, given.v, settings.qkv_format
    _check_heads(q, k, v, settings)
    q, k, v = checked_qkv(_NAMES, q, k, v, _AXES[layout], ranks.size)
    q, k, v = _token_major(q, layout), _token_major(k, layout), _token_major(v, layout)
    queries, keys = _boundaries(given, settings)
    batch, all_keys, mask = 0 if layout == "thd" else q.size(1), k.size(0) * ranks.size, None
    if settings.mask_type == "arbitrary":
        mask = _by_row("attention_mask", given.attention_mask, q, all_keys, settings)
    sinks = None if given.sinks is None else per_head("softmax_offset", given.sinks, q)
    bias, slopes = _bias(given, settings, q, all_keys), _slopes(given, settings, q)
    if is_batch_as_pack(settings):
        q, k, v = (x.transpose(0, 1).flatten(0, 1).unsqueeze(1) for x in (q, k, v))
    arranged = Arranged(
        Operands(q, k, v, bias, sinks, mask, slopes), queries, keys, batch, settings
    )
    if bias is not None and "padding" in settings.mask_type:
        return _padding_as_mask(arranged, ranks)
    return arranged


def frame_of(arranged: Arranged, size: int) -> Frame:
    x, settings, as_pack = arranged.operands, arranged.settings, is_batch_as_pack(arranged.settings)
    layout = settings.layout + OF_A_BATCH if as_pack else settings.layout
    sequences = arranged.batch if as_pack else 1
    tokens = x.q.size(0) // sequences * size, x.k.size(0) // sequences * size
    return Frame(tokens, arranged.batch, size, layout)


def restore(out: Tensor, arranged: Arranged) -> Tensor:
    """The caller's layout, with the heads flattened."""
    layout = arranged.settings.qkv_format
    if layout == "thd":
        return out.flatten(1)
    if arranged.padded_rows is not None:  # Already zero; this keeps their gradient out.
        out = out.masked_fill(arranged.padded_rows, 0)
    if is_batch_as_pack(arranged.settings):
        out = out.squeeze(1).unflatten(0, (arranged.batch, -1)).transpose(0, 1)
    return _token_major(out, layout).flatten(2).contiguous()
