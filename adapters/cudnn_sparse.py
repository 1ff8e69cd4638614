"""The sparse-attention kernels of nvidia-cudnn-frontend for Hopper, as release 1.35 has them.

Its autograd function refuses Hopper, so these call the wrappers below it. All tensors are
contiguous, indices are int32, and -1 names no key.
"""

from functools import cache
from importlib import import_module
from math import ceil
from typing import Any

import torch
from torch import Tensor

HEADS, WIDTHS, V_DIM = (16, 32, 64, 96, 128), (512, 576), 512
INDEX_HEADS, INDEX_DIM, MOST_CHOSEN = (16, 32, 64), 128, 2048
TARGET_HEADS = 16, 32, 64, 128  # It takes 64 at a time, and no remainder.
KEY_MULTIPLE = 128
ALIGNMENT = 16  # in bytes

_WRAPPERS = (
    "indexer_forward_wrapper",
    "indexer_top_k_wrapper",
    "indexer_backward_wrapper",
    "sparse_attention_forward_wrapper",
    "sparse_attention_backward_wrapper",
    "sparse_attn_score_recompute_wrapper",
    "sparse_indexer_score_recompute_wrapper",
)


@cache
def _dsa() -> Any:
    return import_module("cudnn.deepseek_sparse_attention")


@cache
def why_unavailable() -> str | None:
    try:
        for name in _WRAPPERS:
            getattr(_dsa(), name)
    except Exception as error:  # A broken install raises anything.
        return (
            f"cuDNN's kernels cannot be loaded ({type(error).__name__}: {error}). Install "
            "'nvidia-cudnn-frontend>=1.35' and 'nvidia-cutlass-dsl[cu13]>=4.8'"
        )
    return None


def scores(
    q: Tensor, k: Tensor, weights: Tensor, segments: list[Tensor], height: int, out: Tensor
) -> None:
    """Fill `out`. `segments` are a slab's, and `height` is the most rows that one of them has."""
    rows, slots, diagonal = segments
    _dsa().indexer_forward_wrapper(
        q,
        k[:, None],
        weights,
        ratio=1,
        out=out,
        cu_seqlens_q=rows,
        cu_seqlens_k=slots,
        max_seqlen_q=height,
        max_seqlen_k=out.size(1),
        q_causal_offsets=diagonal,
    )


def top_columns(scores: Tensor, start: Tensor, stop: Tensor, top_k: int) -> Tensor:
    """In ascending order, and with the earlier of two equals. It takes twice the scores' room."""
    return _dsa().indexer_top_k_wrapper(
        scores, stop, top_k, return_val=False, deterministic=True, starts=start
    )["indices"]


def forward(
    q: Tensor, kv: Tensor, slots: Tensor, lengths: Tensor, sinks: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The LSE leaves out the sinks, and is +inf for a row without keys."""
    found = _dsa().sparse_attention_forward_wrapper(
        q, kv, slots, attn_sink=sinks, topk_length=lengths, softmax_scale=scale
    )
    return found["out"], found["lse"]


def fits_deterministic(rows: int, heads: int, keys: int) -> bool:
    """That backward has four planes within 32 bits. At 8k rows of 64 heads they hold 762k keys.

    In each, a key has its gradient, and two words for every 128 rows of 64 heads.
    """
    words = max(WIDTHS) + 2 * ceil(rows / 128) * ceil(heads / 64)
    return 4 * (keys + 128) * words <= 1 << 31  # Rounding adds less than 128 keys.


def backward(
    q: Tensor,
    kv: Tensor,
    slots: Tensor,
    lengths: Tensor,
    sinks: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    found = _dsa().sparse_attention_backward_wrapper(
        q, kv, out, dout, lse, sinks, slots, scale, lengths, deterministic=deterministic
    )
    return found["dq"], found["dkv"], found["d_sink"]


def target(q: Tensor, kv: Tensor, slots: Tensor, lse: Tensor, scale: float) -> Tensor:
    """The attention weights, summed over heads and scaled to a sum of 1."""
    batched = (each[None] for each in (q, kv, lse, slots))
    return _dsa().sparse_attn_score_recompute_wrapper(*batched, scale)["target"][0]


def predicted(q: Tensor, k: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
    """The softmax of an indexer's scores."""
    batched = (each[None] for each in (q, k, weights, slots))
    return _dsa().sparse_indexer_score_recompute_wrapper(*batched)["predict"][0]


def indexer_gradients(
    q: Tensor, k: Tensor, weights: Tensor, slots: Tensor, target: Tensor, predicted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the KL divergence, summed over rows: for `q`, `k` (in fp32) and `weights`.

    It takes 64 heads, and overwrites `target`.
    """
    batched = (each[None] for each in (q, weights, k, target, predicted, slots))
    rows = target.new_full((1,), len(q))  # The kernel takes their mean.
    dk = torch.empty_like(k[None], dtype=torch.float32)
    found = _dsa().indexer_backward_wrapper(*batched, rows, d_index_k=dk)
    return found["d_index_q"][0], dk[0], found["d_weights"][0]
