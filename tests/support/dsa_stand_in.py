"""A stand-in on the CPU for cuDNN frontend's sparse-attention wrappers, with their limits."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch


def _assert_fit(*tensors):
    assert all(each.is_contiguous() for each in tensors)


def indexer_forward_wrapper(
    q, k, w, ratio, out, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, q_causal_offsets
):
    _assert_fit(q, k, w, out)
    assert q.size(1) in (16, 32, 64) and q.size(2) == 128 and out.shape == (len(q), max_seqlen_k)
    assert {x.dtype for x in (cu_seqlens_q, cu_seqlens_k, q_causal_offsets)} == {torch.int32}
    out.fill_(-torch.inf)
    segments = pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), q_causal_offsets
    for (q0, q1), (k0, k1), offset in zip(*segments, strict=True):
        assert 0 <= q1 - q0 <= max_seqlen_q
        if q1 > q0:
            scores = (w[q0:q1, None] @ (q[q0:q1].float() @ k[k0:k1, 0].float().T).relu())[:, 0]
            is_late = (
                torch.arange(k1 - k0) >= (offset + torch.arange(q1 - q0)[:, None] + 1) // ratio
            )
            out[q0:q1, : k1 - k0] = scores.masked_fill(is_late, -torch.inf)


def indexer_top_k_wrapper(scores, seq_lens, top_k, return_val, deterministic, starts):
    _assert_fit(scores, seq_lens, starts)
    assert deterministic and not return_val and len(scores) % 128 == 0
    found = torch.full((len(scores), top_k), -1, dtype=torch.int32)
    for row, (start, stop) in enumerate(zip(starts.tolist(), seq_lens.tolist(), strict=True)):
        best = scores[row, start:stop].argsort(descending=True, stable=True)[:top_k]
        found[row, : len(best)] = start + best.sort().values
    return {"indices": found}


def _logits(q, kv, slots, scale):
    """Over all keys at hand."""
    is_seen = torch.zeros(len(q), len(kv) + 1, dtype=torch.bool).scatter_(1, slots.long() + 1, True)
    q = torch.where(is_seen[:, 1:].any(1)[:, None, None], q, 0)
    return (q.float() @ kv.float().T * scale).masked_fill(~is_seen[:, None, 1:], -1e30)


def sparse_attention_forward_wrapper(q, kv, slots, attn_sink, topk_length, softmax_scale):
    _assert_fit(q, kv, slots, attn_sink, topk_length)
    assert q.size(1) in (16, 32, 64, 96, 128) and q.size(2) in (512, 576)
    assert (slots.dtype, topk_length.dtype, attn_sink.dtype) == (torch.int32,) * 2 + (
        torch.float32,
    )
    slots = slots.masked_fill(torch.arange(slots.size(1)) >= topk_length[:, None], -1)
    logits, is_empty = _logits(q, kv, slots, softmax_scale), (topk_length == 0)[:, None]
    weights = torch.cat([logits, attn_sink[:, None].expand(len(q), -1, 1)], 2).softmax(2)[..., :-1]
    out = (weights @ kv[:, :512].float()).masked_fill(is_empty[..., None], 0)
    return {"out": out.to(q.dtype), "lse": logits.logsumexp(2).masked_fill(is_empty, torch.inf)}


def _gradients(function, tensors, upstream):
    """A thread of its own has autograd, which the caller may have switched off."""

    def run():
        leaves = [each.detach().requires_grad_() for each in tensors]
        return torch.autograd.grad(function(*leaves), leaves, upstream)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def sparse_attention_backward_wrapper(
    q, kv, out, dout, lse, sinks, slots, scale, lengths, deterministic
):
    _assert_fit(out, dout, lse)
    assert out.shape == dout.shape == (*lse.shape, 512)

    def forward(q, kv, sinks):
        return sparse_attention_forward_wrapper(q, kv, slots, sinks, lengths, scale)["out"]

    return dict(
        zip(("dq", "dkv", "d_sink"), _gradients(forward, (q, kv, sinks), dout), strict=True)
    )


def sparse_attn_score_recompute_wrapper(q, kv, lse, slots, scale):
    total = (_logits(q[0], kv[0], slots[0], scale) - lse[0, ..., None]).exp().sum(1)
    chosen = total.gather(1, slots[0].long().clamp(min=0)) * (slots[0] >= 0)
    return {"target": (chosen / chosen.sum(1, keepdim=True))[None]}


def _scores(q, k, w, slots):
    scores = (w.float()[:, None] @ (q.float() @ k.float().T).relu())[:, 0]
    return scores.gather(1, slots.long().clamp(min=0)).masked_fill(slots < 0, -1e30)


def sparse_indexer_score_recompute_wrapper(q, k, w, slots):
    assert q.dtype == k.dtype == w.dtype
    return {"predict": _scores(q[0], k[0], w[0], slots[0]).softmax(1)[None]}


def indexer_backward_wrapper(q, w, k, target, predicted, slots, grad_loss, d_index_k):
    _assert_fit(q, w, k, target, predicted, slots)
    assert q.shape[2:] == (64, 128) and slots.size(2) % 128 == 0 and w.dtype == torch.bfloat16
    upstream = (predicted * target.sum(2, keepdim=True) - target)[0] * grad_loss / q.size(1)
    dq, dk, dw = _gradients(lambda *x: _scores(*x, slots[0]), (q[0], k[0].float(), w[0]), upstream)
    d_index_k[0] = dk
    return {"d_index_q": dq[None], "d_weights": dw[None]}
