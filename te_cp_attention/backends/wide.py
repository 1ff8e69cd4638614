"""Heads wider than 256, whose accumulators fit no flash kernel's registers on Hopper.

At such widths a score costs far more to compute than to store. So the weights go through a
workspace of fixed size, a round of blocks at a time, and each step is a plain matrix product.
"""

from functools import cache
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .. import rowops
from ..capture import is_capturing, keep_for_replay
from ..plan.tile import Tile
from ..uploads import on_device
from .objections import lacking, unless_16_bit
from .protocol import Call, Gradients, Needs, Partial, Request
from .wide_rounds import BLOCK, Round, Rounds, rounds_of

WORKSPACE_SCORES = 1 << 27  # 256 MiB, and the backward has two
_WIDEST_FLASH_HEAD = 256
_MOST_LANES = 65535  # CUDA's limit on a grid's later axes
_BOOST = 2.0**14  # A weight is at most 1. Unscaled, that of one key in 20,000 is subnormal in fp16.

LAUNCH = {
    "log_sums": {"num_warps": 8, "num_stages": 3},
    "weigh": {"num_warps": 8, "num_stages": 3},
    "add_products": {"num_warps": 8, "num_stages": 3},
}

_rounds: WeakKeyDictionary[Tile, dict[int, Rounds]] = WeakKeyDictionary()


@cache
def _kernels() -> ModuleType:
    """Where Triton is missing or cannot compile, this fails the trial."""
    from . import wide_triton

    return wide_triton


def _strided(*tensors: Tensor) -> list[Any]:
    return [each for x in tensors for each in (x, x.stride()[:3])]


class _Pass:
    """What the launches of one forward or backward share."""

    def __init__(self, q: Tensor, k: Tensor, call: Call) -> None:
        rows, batch, heads, _ = q.shape
        self.q, self.k, self.scale, self.lanes = q, k, call.scale, batch * heads
        known = _rounds.setdefault(call.tile, {})
        capacity = max(1, WORKSPACE_SCORES // (self.lanes * BLOCK * BLOCK))
        if capacity not in known:
            known[capacity] = rounds_of(call.tile, capacity)
        self.rounds = known[capacity]
        self.patches = on_device(self.rounds.patches, q.device)
        if is_capturing():
            keep_for_replay(self.patches)
        self.sizes = heads, heads // k.size(2), rows

    def workspace(self) -> Tensor:
        return self.q.new_empty((self.lanes, *self.rounds.workspace))

    def per_row(self, fill: float) -> Tensor:
        rows, batch, heads, _ = self.q.shape
        return self.q.new_full((batch, heads, rows), fill, dtype=torch.float32)

    def launch(self, name: str, patches: range, *arguments: Any) -> None:
        kernel = getattr(_kernels(), name)[len(patches), self.lanes]
        kernel(self.patches, patches.start, *self.sizes, *arguments, **LAUNCH.get(name, {}))

    def weigh(self, part: Round, lse: Tensor, weights: Tensor, *backward: Any) -> None:
        forward = self.scale, _BOOST, lse, weights, weights.stride()[:2], *_strided(self.q, self.k)
        self.launch("weigh", part.blocks, *forward, *backward)

    def add(
        self, part: Round, sums: Tensor, factor: float, weights: Tensor, x: Tensor, to_keys: bool
    ) -> None:
        _, batch, heads, dim = sums.shape
        strips, width = part.key_strips if to_keys else part.row_strips, 128 if dim % 256 else 256
        _kernels().add_products[dim // width, len(strips), batch * heads](
            *(self.patches, strips.start, *self.sizes, factor, weights, weights.stride()[:2]),
            *(*_strided(x, sums), to_keys, width),
            **LAUNCH["add_products"],
        )


def _sums(like: Tensor, dim: int) -> Tensor:
    return rowops.empty_rows(like, (*like.shape[:3], dim), torch.float32).zero_()


class WideHeads:
    name = "triton-wide"
    backend = "fused"
    needs = Needs(dim_multiple=128, aligned=True, mask_is_data=True)

    @property
    def version(self) -> str:
        return f"the Triton of torch {torch.__version__}"

    def why_not(self, request: Request) -> list[str]:
        traits, hardware = request.traits, request.traits.hardware
        if hardware.kind != "cuda" or hardware.capability != (9, 0):
            return [f"it needs an NVIDIA GPU of sm90, not {hardware}"]
        reasons = unless_16_bit(traits) + lacking(request, "varlen", "windowed", "offset")
        if max(traits.qk_dim, traits.v_dim) <= _WIDEST_FLASH_HEAD:
            reasons.append(f"it is for head sizes above {_WIDEST_FLASH_HEAD}")
        if request.batch * request.heads > _MOST_LANES:
            reasons.append(f"batch times heads is above its limit of {_MOST_LANES}")
        return reasons

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        run = _Pass(q, k, call)
        lse, weights, out = run.per_row(-torch.inf), run.workspace(), _sums(q, v.size(3))
        run.launch("log_sums", run.rounds.whole_rows, call.scale, lse, *_strided(q, k), q.size(3))
        for part in run.rounds.each:
            run.weigh(part, lse, weights, *[None] * 6, q.size(3), v.size(3))
            run.add(part, out, 1 / _BOOST, weights, v, to_keys=False)
        return Partial(out.to(q.dtype), lse.permute(2, 0, 1))

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        state: Any,
    ) -> Gradients:
        run = _Pass(q, k, call)
        lse, dots = run.per_row(0).copy_(lse.permute(1, 2, 0)), run.per_row(0)
        run.launch("row_dots", run.rounds.whole_rows, dots, *_strided(dout, out), v.size(3))
        weights, dscores = run.workspace(), run.workspace()
        dq, dk, dv = (_sums(x, x.size(3)) for x in (q, k, v))
        for part in run.rounds.each:
            run.weigh(part, lse, weights, dots, dscores, *_strided(dout, v), q.size(3), v.size(3))
            run.add(part, dq, call.scale, dscores, k, to_keys=False)
            run.add(part, dk, call.scale, dscores, q, to_keys=True)
            run.add(part, dv, 1 / _BOOST, weights, dout, to_keys=True)
        del weights, dscores
        return Gradients(dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype))


WIDE_HEADS = WideHeads()
