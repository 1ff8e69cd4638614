"""`torch.ops.te_cp_attention.attend` and its backward: the passes, as torch's compiler sees them.

Selective checkpointing and other dispatch modes see the same two operators.
"""

import ast
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..rowops import sum_dtype
from . import passes, saving
from .context import Geometry, Inputs, Options
from .groups import Ranks, name_of, ranks_named

library = torch.library.Library("te_cp_attention", "DEF")
# They read masks on the host, and cache what they upload.
TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_CONSTANTS = (
    "float scale, float softcap, float dropout, float? link_gb_per_s, str groups, str options"
)
library.define(
    "attend(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? hidden, "
    f"Tensor? slopes, Tensor? seed, Tensor mask, Tensor? layout, Tensor? layer, {_CONSTANTS})"
    " -> Tensor[]",
    tags=TAGS,
)
library.define(
    "attend_backward(Tensor dout, Tensor? dlse, Tensor?[] inputs, Tensor?[] results, "
    f"SymInt[] sizes, bool batch_major, {_CONSTANTS}) -> Tensor[]",
    tags=TAGS,
)
attend = torch.ops.te_cp_attention.attend.default
attend_backward = torch.ops.te_cp_attention.attend_backward.default
literals = lru_cache(maxsize=1024)(ast.literal_eval)


def constants(options: Options, ranks: Ranks) -> tuple[Any, ...]:
    """The numbers that the compiler may treat as symbols, and the rest as strings."""
    scale, softcap, dropout, link_gb_per_s, *others = options
    rest = ", ".join([f"{value!r}" for value in others])
    return scale, softcap, dropout, link_gb_per_s, name_of(ranks), rest


def _from_constants(*given: Any) -> tuple[Options, Ranks]:
    *numbers, groups, rest = given
    return Options(*numbers, *literals(rest)), ranks_named(groups)


def call_of(*arguments: Any) -> tuple[Inputs, Options, Ranks]:
    """From the arguments of `attend`."""
    count = len(Inputs._fields)
    return Inputs(*arguments[:count]), *_from_constants(*arguments[count:])


@torch._disable_dynamo
def _forward(*arguments: Any) -> list[Tensor]:
    return passes.forward(*call_of(*arguments))[1]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    x, options, ranks = call_of(*arguments)
    q, sizes, wide = x.q, Geometry.of(x), sum_dtype(x.q.dtype)
    makers: dict[str, Any] = {
        "out": lambda: sizes.new(q, (sizes.rows, sizes.batch, sizes.heads, sizes.v_dim)),
        "lse": lambda: q.new_empty(sizes.batch, sizes.heads, sizes.rows, dtype=wide),
        "max_logit": lambda: q.new_empty(sizes.heads, dtype=wide),
        "number": lambda: torch.empty((), dtype=torch.int64, device="cpu"),
        "seed": lambda: x.seed is not None and torch.empty_like(x.seed),
        passes.ALL_SAVED: lambda: q.new_empty(
            saving.room_for(sizes, q.dtype, options), dtype=torch.uint8
        ),
    }
    return [makers[name]() for name in passes.result_names(x, options, ranks)]


@torch._disable_dynamo
def _backward(
    dout: Tensor,
    dlse: Tensor | None,
    inputs: list[Any],
    results: list[Any],
    sizes: list[int],
    batch_major: bool,
    *given: Any,
) -> list[Tensor]:
    x, geometry = Inputs(*inputs), Geometry._make([*sizes, batch_major])
    options, ranks = _from_constants(*given)
    found = passes.planned(x, dout, geometry, options, ranks)
    dq, dk, dv, *others = passes.backward(found, dout, dlse, x, results, geometry, options, ranks)
    # The compiler relies on the strides that the fake operator reports.
    return [*map(geometry.in_order, (dq, dk, dv)), *(each.contiguous() for each in others)]


def _fake_backward(
    dout: Tensor,
    _: Any,
    inputs: list[Any],
    __: Any,
    sizes: list[int],
    batch_major: bool,
    *given: Any,
) -> list[Tensor]:
    x, of = Inputs(*inputs), Geometry._make([*sizes, batch_major])
    options, _ = _from_constants(*given)
    shapes = (
        (of.rows, of.batch, of.heads, of.qk_dim),
        (of.keys, of.batch, of.kv_heads, of.qk_dim),
        (of.keys, of.batch, of.kv_heads, of.v_dim),
    )
    others = [x.bias if options.bias_needs_grad else None, x.sinks]
    gradients = [of.new(dout, shape) for shape in shapes]
    return gradients + [each.new_empty(each.shape) for each in others if each is not None]


# Other ranks wait for its messages, even if this one never uses the result.
torch.fx.node.has_side_effect(attend)
library.impl("attend", _forward, "CompositeExplicitAutograd")
library.impl("attend_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("te_cp_attention::attend", _fake_forward, lib=library)
torch.library.register_fake("te_cp_attention::attend_backward", _fake_backward, lib=library)
