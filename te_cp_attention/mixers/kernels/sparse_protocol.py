"""What sparse attention asks of its kernels. They see only the keys at hand, and their slots.

The last key at hand is zeros, and a slot of -1 names no key. Weights and sinks are fp32 or wider.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...plan.slabs import Slab
from ..sparse.indices import Names


class IndexerKind(NamedTuple):
    heads: int
    dim: int
    top_k: int
    dtype: torch.dtype
    device: torch.device


class AttentionKind(NamedTuple):
    heads: int
    width: int
    v_dim: int
    keys: int  # the most that a row attends to
    deterministic: bool
    dtype: torch.dtype
    device: torch.device
    is_huge: bool = False  # The call has too many rows and keys at hand for cuDNN.


class LossKind(NamedTuple):
    index_heads: int
    index_dim: int
    heads: int
    width: int
    top_k: int | None  # None if the loss covers all visible keys
    deterministic: bool
    dtype: torch.dtype
    device: torch.device


class Indexer(NamedTuple):
    q: Tensor  # [rows, heads, dim]
    k: Tensor  # [slots, dim]
    weights: Tensor  # [rows, heads]


class Selected(NamedTuple):
    q: Tensor  # [rows, heads, width]
    kv: Tensor  # [slots, width]
    slots: Tensor  # [rows, keys]
    sinks: Tensor | None
    scale: float
    v_dim: int
    deterministic: bool


# The columns of each row's top k. Among equal scores the earlier key wins.
Select = Callable[[Indexer, Slab, Names, int], Tensor]


class Selection(NamedTuple):
    name: str
    select: Select


class Attention(NamedTuple):
    name: str
    # The output, and an LSE that only this kernel's backward can read.
    forward: Callable[[Selected], tuple[Tensor, Tensor]]
    # From the output, the LSE and the output's gradient: those of q, kv and the sinks.
    backward: Callable[[Selected, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class Loss(NamedTuple):
    name: str
    # [rows, keys]: the attention weights, averaged over the heads.
    target: Callable[[Selected], Tensor]
    # From the slots and the target: each row's KL divergence, and the gradients of their sum for q
    # and the weights. That for k is added to the fourth argument. The fifth asks for determinism.
    divergence: Callable[[Indexer, Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor, Tensor]]
