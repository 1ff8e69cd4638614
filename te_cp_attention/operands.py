"""The tensors of a call, as the operator takes them. Shapes are equal on all ranks, so all refuse.

Nothing here reads a tensor's values, so `torch.compile` traces it and autograd differentiates it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import refusal, tensor
from .host_values import check_factors
from .offsets import MOST_TOKENS, MOST_TOKENS_PER_RANK, check_count

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Operands(NamedTuple):
    q: Tensor  # a strided [tokens, batch, heads, dim] view
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # [local rows, batch or 1, heads or 1, all keys]
    sinks: Tensor | None = None  # [heads]
    hidden: Tensor | None = None  # bool, laid out like `bias`
    slopes: Tensor | None = None  # ALiBi: [sequences or 1, heads]


def _dtype_under_autocast(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else x.device.type
    if kind == "meta":
        raise ValueError("The call got meta tensors. It needs real ones, on the CPU or a GPU.")
    follows = torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if follows else x.dtype


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def by_name(names: tuple[str, str, str], q: object, k: object, v: object) -> str:
    return f"{names[0]} {q}, {names[1]} {k} and {names[2]} {v}"


def checked_dtype(named: dict[str, Tensor]) -> torch.dtype:
    """The one that they share, which is that of autocast if it is on."""
    dtype, *others = dtypes = [_dtype_under_autocast(x) for x in named.values()]
    if dtype not in _DTYPES or any(other != dtype for other in others):
        *first, last = [f"{name} {each}" for name, each in zip(named, dtypes, strict=True)]
        found = f"dtypes are {', '.join(first)} and {last}" if first else f"dtype is {last}"
        raise TypeError(
            f"The {found}. Cast {'all three' if first else 'it'} to one of bfloat16, float16 or "
            "float32, or run under torch.autocast."
        )
    return dtype


def check_tokens(tokens: int, cp_size: int) -> None:
    if tokens > MOST_TOKENS_PER_RANK or tokens * cp_size > MOST_TOKENS:
        raise ValueError(
            f"The batch has {tokens} tokens on each of {cp_size} ranks. The limits are "
            f"{MOST_TOKENS_PER_RANK} per rank and {MOST_TOKENS} in all; use a smaller microbatch."
        )


def checked_qkv(
    names: tuple[str, str, str], q: Tensor, k: Tensor, v: Tensor, axes: str, cp_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """In the dtype of autocast, if that is on. `axes` names those before the heads."""
    dtype = checked_dtype(dict(zip(names, (q, k, v), strict=True)))
    if not q.device == k.device == v.device:
        devices = by_name(names, q.device, k.device, v.device)
        raise ValueError(f"The devices are {devices}. Use one.")
    rows, keys, values = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    has_batch, batch = axes != "tokens", 0 if axes == "batch, tokens" else 1
    if (
        not len(rows) == len(keys) == len(values) == 3 + has_batch
        or keys[:-1] != values[:-1]
        or (has_batch and not 0 < rows[batch] == keys[batch])
        or not 0 < rows[-1] == keys[-1]
        or rows[-2] * keys[-2] * values[-1] == 0
        or rows[-2] % keys[-2]
    ):
        raise ValueError(
            f"The shapes are {by_name(names, rows, keys, values)}. They must be [{axes}, heads, "
            "size], with one non-empty batch, one size in Q and K, the same tokens and heads in K "
            "and V, and K/V heads that divide those of Q."
        )
    check_tokens(max(q.numel() // rows[-2], k.numel() // keys[-2]) // rows[-1], cp_size)
    return _cast(q, dtype), _cast(k, dtype), _cast(v, dtype)


def bool_mask(name: str, mask: Any) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise refusal(name, mask, "a bool tensor in which True hides")
    return mask


def by_row(name: str, x: Any, q: Tensor, all_keys: int, floating: bool) -> Tensor:
    """A bias, or else a dense mask, from `[batch, heads, queries, keys]`."""
    if floating and not tensor(name, x).is_floating_point():
        raise refusal(name, x, f"a tensor of {q.dtype}")
    dtype = _dtype_under_autocast(x) if floating else torch.bool
    x = x if floating else bool_mask(name, x)[(None,) * (4 - x.dim())]
    whole = q.size(1), q.size(2), q.size(0), all_keys
    if (
        x.dim() != 4
        or x.size(3) != all_keys
        or any(x.size(i) != 1 and x.size(i) != whole[i] for i in range(3))
    ):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but needs [batch, heads, queries, keys] = "
            f"{list(whole)}, where the first three may be 1. Under context parallelism it has this "
            "rank's queries, and all keys in their natural order."
        )
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device}. Move it to {q.device}, where the queries are.")
    return _cast(x, dtype).permute(2, 0, 1, 3).expand(q.size(0), -1, -1, -1)


def per_head(name: str, x: Any, q: Tensor) -> Tensor:
    if tensor(name, x).numel() != q.size(2) or not x.is_floating_point():
        raise refusal(name, x, f"{q.size(2)} floating-point values, one for each query head")
    return x.to(q.device, torch.promote_types(q.dtype, torch.float32)).reshape(q.size(2))


def slopes_of(slopes: Any, q: Tensor) -> Tensor:
    """Whether there are as many rows as sequences is checked with the mask."""
    heads = q.size(2)
    if (
        tensor("alibi_slopes", slopes).dim() not in (1, 2)
        or slopes.size(-1) != heads
        or not len(slopes)
    ):
        raise ValueError(
            f"alibi_slopes has shape {tuple(slopes.shape)}. Pass [{heads}], one for each head on "
            f"this rank, or [sequences, {heads}] for each sequence too."
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes requires a gradient, but ALiBi computes none. Detach it, or learn the "
            "slopes through a bias."
        )
    check_count("alibi_slopes", slopes.numel() // heads)
    check_factors("alibi_slopes", slopes)
    return slopes.to(q.device, torch.float32).reshape(-1, heads).contiguous()
