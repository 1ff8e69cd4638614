"""Find a call's plan, which all layers of a batch share, and make sure that kernels can run it.

Plans are kept by the contents of the mask and the layout, and not in a `Partition`: a compiled
graph has only its tensors, and a call with `cu_seqlens` has none.
"""

from collections import deque
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.hardware import hardware_of
from ..backends.protocol import Request, Traits
from ..backends.selection import Allowed, NoKernelError, require_kernel, takes_irregular_tiles
from ..encoding import content_of
from ..layout import forget_layouts, ownership_for
from ..mask import Contents
from ..plan.planner import Plan, plan
from ..plan.problem import Placement, Problem, Side, Tensors
from ..plan.runs import ascend_apart
from .context import Geometry, Inputs, Options

# Packs change with every microbatch. Their plans must last until the recompute of each microbatch
# in flight, and must not push out the dense ones, which are used for the whole run.
PACKED_PLANS_KEPT = 64
DENSE_PLANS_KEPT = 256
# Enough to hold each kind of a model's layers. Those of an earlier model soon drop out.
RECENT_CALLS = 128


def problem_of(mask: Contents, layout: bytes | str, size: int, tensors: Tensors) -> Problem:
    def side(offsets: np.ndarray) -> Side:
        return Side(offsets, ownership_for(layout, mask, offsets, size))

    queries = side(mask.query_offsets)
    keys = (
        queries if np.array_equal(mask.query_offsets, mask.key_offsets) else side(mask.key_offsets)
    )
    return Problem(mask.slices, queries, keys, mask.diagonals, mask.packed, tensors, mask.paths)


def _check_tokens(mask: Contents, shares: tuple[int, int], size: int) -> None:
    tokens, (rows, keys) = (int(mask.query_offsets[-1]), int(mask.key_offsets[-1])), shares
    if tokens != (rows * size, keys * size):
        ranks = f" on each of {size} ranks. The mask is global" if size > 1 else ". The mask"
        raise ValueError(
            f"mask covers {tokens[0]} tokens, but q has {rows} and k has {keys}{ranks}"
            f"{', and' * (size > 1)} must cover every token; count padding in cu_seqlens_padded."
        )


def _check_slopes(mask: Contents, tensors: Tensors) -> None:
    # Rows past a pack's last offset are one more document, which is empty and has no slopes.
    documents = len(mask.diagonals)
    has_tail = not mask.slices.size or mask.slices.document[-1] < documents - 1
    documents = documents if mask.paths is None else int(mask.paths.tree.max()) + 1
    sequences = (documents, documents - has_tail) if mask.packed else (tensors.batch,)
    if tensors.slopes not in (1, *sequences):
        raise ValueError(
            f"alibi_slopes has {tensors.slopes} rows, for {sequences[0]} sequences. Pass "
            f"[{tensors.heads}], or [{sequences[0]}, {tensors.heads}]."
        )


def _new_plan(
    content: bytes,
    layout: bytes | str,
    shares: tuple[int, int],
    size: int,
    tensors: Tensors,
    placement: Placement,
) -> Plan:
    mask = Contents.of(content)
    _check_tokens(mask, shares, size)
    if tensors.alibi:
        _check_slopes(mask, tensors)
    return plan(problem_of(mask, layout, size, tensors), placement)


_packed_plan = lru_cache(PACKED_PLANS_KEPT)(_new_plan)
_dense_plan = lru_cache(DENSE_PLANS_KEPT)(_new_plan)


@lru_cache(PACKED_PLANS_KEPT)
def _is_irregular(content: bytes) -> bool:
    """Plain documents never need the interval kernel, and so do not wait for its compiler."""
    x = Contents.of(content).slices
    return not ascend_apart(x.q0, x.q1) or x.has_window


class CallKind(NamedTuple):
    """All that a plan takes from its call, and not from its batch."""

    tensors: Tensors
    size: int
    placement: Placement
    traits: Traits
    allowed: Allowed
    layout_name: str | None  # None if the call gave a `Layout`

    def find_plan(self, mask: bytes, layout: bytes | None, shares: tuple[int, int]) -> Plan:
        is_packed, tensors = Contents.is_packed(mask), self.tensors
        if is_packed and _is_irregular(mask):
            heads = tensors.heads, tensors.kv_heads
            tensors = tensors._replace(
                irregular=takes_irregular_tiles(self.traits, *heads, self.allowed)
            )
        given = layout if self.layout_name is None else self.layout_name
        cached = _packed_plan if is_packed else _dense_plan
        return cached(mask, given, shares, self.size, tensors, self.placement)


# Each with the traits for which its kernels were chosen.
recent_calls: deque[tuple[CallKind, Traits]] = deque(maxlen=RECENT_CALLS)


def forget_plans() -> None:
    for cached in _packed_plan, _dense_plan, _is_irregular:
        cached.cache_clear()
    forget_layouts()


def _traits_to_try(x: Inputs, like: Tensor, geometry: Geometry, options: Options) -> list[Traits]:
    """Those of training come first, and the call's own last.

    A reentrant recompute first runs without gradients. Another kernel would round differently, so
    that a router could choose other experts in the second run, and it would drop other weights.
    """
    own = Traits(
        hardware_of(like.device),
        like.dtype,
        geometry.qk_dim,
        geometry.v_dim,
        needs_grad=options.needs_grad,
        deterministic=options.deterministic,
        dropout=x.seed is not None,
        softcap=options.softcap > 0,
        bias=None if options.bias_type == "no_bias" else options.bias_type,
        bias_needs_grad=options.bias_needs_grad,
        mask=x.hidden is not None,
        max_logit=options.max_logit,
        seed_on_device=x.seed is not None and x.seed.is_cuda,
        bias_dtype=None if x.bias is None else x.bias.dtype,
    )
    if not options.needs_grad and torch.is_inference_mode_enabled():  # No recompute can follow.
        return [own]
    training = own._replace(needs_grad=True)
    with_bias = training._replace(bias_may_need_grad=x.bias is not None)
    return list(dict.fromkeys([with_bias, training, own]))


def feasible(found: Plan, traits_to_try: list[Traits], allowed: Allowed) -> Traits:
    def require_kernels(traits: Traits) -> Traits:
        for shape, heads, kv_heads in found.demands:
            if not shape.irregular:  # That is this rank's own choice, so it must not raise alone.
                request = Request(traits, shape, found.tensors.batch, heads, kv_heads)
                require_kernel(request, allowed)
        return traits

    *preferred, own = traits_to_try
    for traits in preferred:
        with suppress(NoKernelError):  # A named backend may have only this call's forward.
            return require_kernels(traits)
    return require_kernels(own)


def plan_for(
    x: Inputs, like: Tensor, geometry: Geometry, options: Options, size: int, placement: Placement
) -> tuple[Plan, Traits]:
    """It raises, on every rank alike and before any message, if no allowed kernel can run it."""
    mask, traits_to_try = content_of(x.mask), _traits_to_try(x, like, geometry, options)
    tensors = Tensors(
        geometry.batch,
        geometry.heads,
        geometry.kv_heads,
        geometry.qk_dim,
        geometry.v_dim,
        like.element_size(),
        is_pairwise=x.bias is not None or x.hidden is not None,
        bias_gradient=options.bias_needs_grad,
        slopes=0 if x.slopes is None else x.slopes.size(0),
        dropout=x.seed is not None,
        return_lse=options.return_lse,
    )
    name, layout = (options.layout, None) if x.layout is None else (None, content_of(x.layout))
    kind = CallKind(tensors, size, placement, traits_to_try[0], options.allowed, name)
    found = kind.find_plan(mask, layout, (geometry.rows, geometry.keys))
    traits = feasible(found, traits_to_try, options.allowed)
    recent_calls.append((kind, traits))
    return found, traits
