"""A layer of sparse attention, as the commands check and time it."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..mixers.kernels import selection
from ..mixers.kernels.sparse_protocol import AttentionKind, IndexerKind, LossKind


class Sizes(NamedTuple):
    """The defaults are GLM-5's."""

    heads: int = 64
    width: int = 576
    v_dim: int = 512
    index_heads: int = 32
    index_dim: int = 128
    top_k: int = 2048


class Inputs(NamedTuple):
    index_q: Tensor
    index_k: Tensor
    weights: Tensor
    q: Tensor
    kv: Tensor
    dout: Tensor


def random_inputs(sizes: Sizes, rows: tuple[int, ...], dtype: torch.dtype, device: str) -> Inputs:
    """The indexer's are multiples of a half, so every kernel and dtype finds the same scores."""
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    heads, dim = sizes.index_heads, sizes.index_dim
    shapes = (heads, dim), (dim,), (heads,)
    index_q, index_k, weights = ((2 * normal(*rows, *shape)).round() / 2 for shape in shapes)
    others = (sizes.heads, sizes.width), (sizes.width,), (sizes.heads, sizes.v_dim)
    return Inputs(index_q, index_k, weights / 64, *(normal(*rows, *shape) for shape in others))


def choices(
    sizes: Sizes, deterministic: bool, dtype: torch.dtype, device: torch.device, with_trials: bool
) -> dict[str, selection.Choice]:
    """The kernel that each function gets."""
    heads, width, v_dim, index_heads, index_dim, top_k = sizes
    indexer = IndexerKind(index_heads, index_dim, top_k, dtype, device)
    attention = AttentionKind(heads, width, v_dim, top_k, deterministic, dtype, device)
    loss = LossKind(index_heads, index_dim, heads, width, top_k, deterministic, dtype, device)
    return {
        "select_keys": selection.indexer_choice(indexer, with_trials),
        "attend_selected": selection.attention_choice(attention, with_trials),
        "indexer_loss": selection.loss_choice(loss, with_trials),
    }
