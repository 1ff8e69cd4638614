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
    q_factor: Tensor | None  # of the normalization
    k_factor: Tensor | None
    first: Tensor | None
    summaries: Tensor | None


def dense(x: Any) -> Any:
    """Models split Q, K and V from one tensor, and torch is slow to copy such views."""
    if x is None or x.is_contiguous() or x.dim() < 3:
        return x if x is None else x.contiguous()
    return rowops.copy(x.new_empty(x.shape)[:, None], x[:, None])[:, 0]


def forward(
    kernel: Recurrent, x: Operands, normalize: bool, chain: RelayedChain
) -> tuple[Tensor, list[Tensor | None]]:
    x, q_factor, k_factor = Operands(*map(dense, x)), None, None
    if normalize:
        (q, q_factor), (k, k_factor) = kernel.normalize(x.q), kernel.normalize(x.k)
        x = x._replace(q=q, k=k)
    out, (decay, *kept) = kernel.forward(x, chain)
    saved = Saved(x.q, x.k, x.v, decay, x.beta, q_factor, k_factor, chain.first, chain.summaries)
    return out, [*saved, *kept]


def backward(
    kernel: Recurrent, tensors: list[Any], dout: Tensor, chain: RelayedChain
) -> list[Tensor]:
    saved, kept = Saved(*tensors[: len(Saved._fields)]), tensors[len(Saved._fields) :]
    x = Operands(*map(dense, saved[: len(Operands._fields)]))
    chain = replace(chain, first=saved.first, summaries=saved.summaries)
    dq, dk, *others = kernel.backward(x, kept, dense(dout), chain)
    if saved.q_factor is not None and saved.k_factor is not None:
        dq = kernel.normalize_backward(x.q, saved.q_factor, dq)
        dk = kernel.normalize_backward(x.k, saved.k_factor, dk)
    return [dq, dk, *others]
