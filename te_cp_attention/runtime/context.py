"""The arguments of one attention call, and what its forward or backward works with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.protocol import Traits
from ..backends.selection import Allowed, allowed_under
from ..plan.planner import Plan
from .groups import Groups

# By name: q, k, v, bias, hidden, out, lse, dout and dlse. All are `[tokens, batch, heads, dim]`.
Named = dict[str, Tensor]


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    bias: Tensor | None
    sinks: Tensor | None
    hidden: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    mask: Tensor
    layout: Tensor | None
    layer: Tensor | None  # Its number. As an int, it would compile each layer anew.


class Options(NamedTuple):
    """All of a call that is no tensor. Only literals, so that a compiled graph can carry them."""

    scale: float
    softcap: float
    dropout: float
    link_gb_per_s: float | None
    bias_type: str
    layout: str  # a name; empty if a `Layout` is given
    comm_type: str
    backend: str
    switches: str  # TransformerEngine's variables, if they restrict the backend
    deterministic: bool
    return_lse: bool
    max_logit: bool
    recompute: bool  # save only the inputs, and run the forward again in backward
    check_ranks: bool | None
    # The rest is not the caller's to say.
    tracker: int = 0
    needs_grad: bool = False
    bias_needs_grad: bool = False
    is_traced: bool = False  # so what is saved must have sizes that no mask changes

    @property
    def allowed(self) -> Allowed:
        return allowed_under(self.backend, self.switches)


class Geometry(NamedTuple):
    """What the backward must know of Q, K and V, which it may not get."""

    rows: int
    keys: int
    batch: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    batch_major: bool  # the memory order of the caller's tensors, which results follow

    @staticmethod
    def of(x: Inputs) -> "Geometry":
        (rows, batch, heads, qk_dim), (keys, _, kv_heads, v_dim) = x.q.shape, x.v.shape
        batch_major = bool(batch > 1 and x.q.stride(1) > x.q.stride(0))
        return Geometry(rows, keys, batch, heads, kv_heads, qk_dim, v_dim, batch_major)

    def new(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        if self.batch_major:
            return like.new_empty((shape[1], shape[0], *shape[2:]), dtype=dtype).transpose(0, 1)
        return like.new_empty(shape, dtype=dtype)

    def in_order(self, x: Tensor) -> Tensor:
        """With the strides of `new`."""
        if not self.batch_major:
            return x.contiguous()
        return x if x.transpose(0, 1).is_contiguous() else self.new(x, x.shape).copy_(x)


class Context(NamedTuple):
    plan: Plan
    traits: Traits  # for which kernels are chosen
    options: Options
    geometry: Geometry
    groups: Groups
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    seed: int | Tensor = 0  # this rank's
    # Every kernel call adds to these two.
    max_logit: Tensor | None = None
    dsinks: Tensor | None = None
