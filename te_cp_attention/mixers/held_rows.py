"""A recurrence on the rows that a rank holds, with a given kernel: forward and backward."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from .. import rowops
from .chain import RelayedChain
from .kernels.protocol import Operands, Recurrent


class Saved(NamedTuple):
    """For backward. `Operands` come first, and the kernel's own tensors follow all of these."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor | None
    factors: Tensor | None  # of the normalization
    first: Tensor | None
    summaries: Tensor | None


def dense(x: Any) -> Any:
    """Models split Q, K and V from one tensor, and torch is slow to copy such views."""
    if x is None or x.is_contiguous():
        return x
    if x.dim() < 3:
        return x.contiguous()
    return rowops.copy(x.new_empty(x.shape)[:, None], x[:, None])[:, 0]


def forward(
    kernel: Recurrent, x: Operands, normalize: bool, chain: RelayedChain
) -> tuple[Tensor, list[Tensor | None]]:
    q, k, factors = kernel.norm.forward(x.q, x.k) if normalize else (x.q, x.k, None)
    x = Operands(*map(dense, (q, k, *x[2:])))
    out, (decay, *kept) = kernel.forward(x, chain)
    saved = Saved(x.q, x.k, x.v, decay, x.beta, factors, chain.first, chain.summaries)
    return out, [*saved, *kept]


def backward(
    kernel: Recurrent, tensors: list[Any], dout: Tensor, chain: RelayedChain
) -> list[Tensor]:
    saved, kept = Saved(*tensors[: len(Saved._fields)]), tensors[len(Saved._fields) :]
    x = Operands(*map(dense, saved[: len(Operands._fields)]))
    chain = replace(chain, first=saved.first, summaries=saved.summaries)
    dq, dk, *others = kernel.backward(x, kept, dense(dout), chain)
    if saved.factors is not None:
        kernel.norm.backward(x.q, x.k, saved.factors, dq, dk)
    return [dq, dk, *others]
