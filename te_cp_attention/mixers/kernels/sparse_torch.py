"""Sparse attention's kernels in plain torch, a few rows at a time, in fp32 or wider."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...plan.slabs import Slab
from ...rowops import sum_dtype
from ..sparse.indices import Names
from .sparse_protocol import Attention, Indexer, Loss, Selected, Selection

_ELEMENTS = 1 << 25  # of the largest temporary


def _wide(x: Tensor) -> Tensor:
    return x.to(sum_dtype(x.dtype))


def _few_rows(start: int, stop: int, elements: int) -> Iterator[slice]:
    """With so many `elements` in each."""
    height = max(_ELEMENTS // elements, 1)
    return (slice(first, min(first + height, stop)) for first in range(start, stop, height))


def _rows_of(q: Tensor, slots: Tensor) -> Iterator[slice]:
    return _few_rows(0, len(q), slots.size(1) * max(q.shape[1:]))


def hide_gaps(scores: Tensor, names: Names) -> Tensor:
    """Set -inf in the columns that a row does not see, and only there, so that they rank last."""
    scores.nan_to_num_(nan=torch.inf)
    return scores.masked_fill_(names.is_hidden(scores.size(1)), -torch.inf)


def _select(x: Indexer, slab: Slab, names: Names, top_k: int) -> Tensor:
    found = x.q.new_empty(len(x.q), top_k, dtype=torch.int32)
    bounds = (each.reshape(-1, 2).tolist() for each in (slab.segments.rows, slab.segments.slots))
    for (first_row, last_row), (start, stop) in zip(*bounds, strict=True):
        k = _wide(x.k[start:stop])
        # A sort takes the room of a few more heads.
        for rows in _few_rows(first_row, last_row, (x.q.size(1) + 4) * len(k)):
            scores = (x.weights[rows, None] @ (_wide(x.q[rows]) @ k.T).relu_())[:, 0]
            ranked = hide_gaps(scores, names.of_rows(rows)).argsort(descending=True, stable=True)
            found[rows] = ranked[:, :top_k]
    return found


def _add_rows(total: Tensor, slots: Tensor, terms: Tensor, deterministic: bool) -> None:
    index, terms = slots.flatten().long() % len(total), terms.flatten(0, 1)
    if deterministic and total.is_cuda:  # It sorts, where the other adds atomically.
        total.index_put_((index,), terms, accumulate=True)
    else:
        total.index_add_(0, index, terms)


def _logits(x: Selected, rows: slice) -> tuple[Tensor, Tensor]:
    """`[rows, heads, keys]`, and the keys of each row."""
    keys = _wide(x.kv[x.slots[rows]])
    logits = _wide(x.q[rows]) @ keys.mT * x.scale
    return logits.masked_fill_(x.slots[rows, None] < 0, -torch.inf), keys


def _weights(logits: Tensor, lse: Tensor) -> Tensor:
    """Zeros in a row that sees nothing."""
    return (logits - lse.masked_fill(lse == -torch.inf, 0)[..., None]).exp_()


def _forward(x: Selected) -> tuple[Tensor, Tensor]:
    out = x.q.new_empty(*x.q.shape[:2], x.v_dim)
    lse = x.q.new_empty(x.q.shape[:2], dtype=sum_dtype(x.q.dtype))
    for rows in _rows_of(x.q, x.slots):
        logits, keys = _logits(x, rows)
        total = logits.logsumexp(2)
        lse[rows] = total if x.sinks is None else total.logaddexp(x.sinks)
        out[rows] = _weights(logits, lse[rows]) @ keys[..., : x.v_dim]
    return out, lse


def _backward(x: Selected, out: Tensor, lse: Tensor, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dq, dkv = x.q.new_empty(x.q.shape), lse.new_zeros(x.kv.shape)
    dsinks = lse.new_zeros(x.q.size(1))
    for rows in _rows_of(x.q, x.slots):
        logits, keys = _logits(x, rows)
        # Padding may hold anything, and must reach no sum.
        upstream = torch.where((x.slots[rows] >= 0).any(1)[:, None, None], _wide(dout[rows]), 0)
        weights = _weights(logits, lse[rows])
        dweights = upstream @ keys[..., : x.v_dim].mT
        mean = (weights * dweights).sum(2, keepdim=True)
        dlogits = weights * (dweights - mean) * x.scale
        dq[rows] = dlogits @ keys
        dkeys = dlogits.mT @ _wide(x.q[rows])
        dkeys[..., : x.v_dim] += weights.mT @ upstream
        _add_rows(dkv, x.slots[rows], dkeys, x.deterministic)
        if x.sinks is not None:
            dsinks -= (_weights(x.sinks[:, None], lse[rows]) * mean).sum((0, 2))
    return dq, dkv.to(x.kv.dtype), dsinks


def _target(x: Selected) -> Tensor:
    target = x.q.new_empty(x.slots.shape, dtype=sum_dtype(x.q.dtype))
    for rows in _rows_of(x.q, x.slots):
        logits, _ = _logits(x, rows)
        target[rows] = _weights(logits, logits.logsumexp(2)).mean(1)
    return target


def kl_divergence(target: Tensor, log_predicted: Tensor) -> Tensor:
    return torch.where(target == 0, 0, target * (target.log() - log_predicted)).sum(1)


def _divergence(
    x: Indexer, slots: Tensor, target: Tensor, dk: Tensor, deterministic: bool
) -> tuple[Tensor, Tensor, Tensor]:
    losses = target.new_empty(len(target))
    dq, dweights = x.q.new_empty(x.q.shape), x.weights.new_empty(x.weights.shape)
    for rows in _rows_of(x.q, slots):
        q, keys, is_none = _wide(x.q[rows]), _wide(x.k[slots[rows]]), slots[rows] < 0
        by_head = (q @ keys.mT).relu_().masked_fill_(is_none[:, None], 0)
        scores = (x.weights[rows, None] @ by_head)[:, 0].masked_fill_(is_none, -torch.inf)
        log_predicted = scores.log_softmax(1)
        losses[rows] = kl_divergence(target[rows], log_predicted)
        dscores = (log_predicted.exp() - target[rows]).masked_fill_(is_none, 0)
        dweights[rows] = (by_head @ dscores[:, :, None])[:, :, 0]
        dproducts = torch.where(by_head > 0, x.weights[rows, :, None] * dscores[:, None], 0)
        dq[rows] = dproducts @ keys
        _add_rows(dk, slots[rows], dproducts.mT @ q, deterministic)
    return losses, dq, dweights


SELECTION = Selection("torch", _select)
ATTENTION = Attention("torch", _forward, _backward)
LOSS = Loss("torch", _target, _divergence)
