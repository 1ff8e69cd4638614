"""Unsharded attention from a dense mask predicate. It shares no code with the package."""

from typing import NamedTuple

import torch


class Tokens(NamedTuple):
    """Each `[batch, tokens]`. Padding has document -1."""

    document: torch.Tensor
    position: torch.Tensor
    length: torch.Tensor


def tokens_of(rows, device="cpu"):
    """`rows` has, for each batch entry, its documents as (left padding, real length, room)."""
    table = []
    for documents in rows:
        entries = []
        for number, (left, real, room) in enumerate(documents):
            entries += [(-1, 0, 0)] * left + [(number, at, real) for at in range(real)]
            entries += [(-1, 0, 0)] * (room - left - real)
        table.append(entries)
    return Tokens(*torch.tensor(table, device=device).view(len(rows), -1, 3).unbind(2))


def distances(queries, keys, bottom_right):
    """`[batch, queries, keys]`: how far each key lies past the query's diagonal."""
    shift = keys.length[:, None] - queries.length[:, :, None] if bottom_right else 0
    return keys.position[:, None] - queries.position[:, :, None] - shift


def visible(queries, keys, window, bottom_right):
    (left, right), distance = window, distances(queries, keys, bottom_right)
    seen = (queries.document[:, :, None] == keys.document[:, None]) & (keys.document[:, None] >= 0)
    return seen & ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def alibi_slopes(heads):
    whole = 2 ** (heads.bit_length() - 1)
    slopes = [2 ** (-8 * k / whole) for k in range(1, whole + 1)]
    return slopes + [2 ** (-4 * (2 * k - 1) / whole) for k in range(1, heads - whole + 1)]


def scores_of(q, k, seen, scale=None, pre=0, softcap=0, post=0):
    k = k.repeat_interleave(q.size(2) // k.size(2), 2)
    scores = (torch.einsum("bqhd,bkhd->bhqk", q, k) + pre) * (scale or q.size(3) ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    return (scores + post).masked_fill(~seen, -torch.inf)


def log_sum_exp(scores, sinks=None):
    """`[batch, queries, heads]`. A row that sees nothing has -inf, and no gradient."""
    empty = (scores == -torch.inf).all(3, keepdim=True)
    total = scores.masked_fill(empty, 0).logsumexp(3)
    total = total if sinks is None else torch.logaddexp(total, sinks[:, None])
    return total.masked_fill(empty[..., 0], -torch.inf).mT


def attention(q, k, v, seen, scale=None, pre=0, softcap=0, post=0, sinks=None, keep=1):
    """Tensors are `[batch, tokens, heads, dim]`; pairs are `[batch, heads, queries, keys]`.

    Returns the output and each head's greatest score.
    """
    scores = scores_of(q, k, seen, scale, pre, softcap, post)
    v = v.repeat_interleave(q.size(2) // v.size(2), 2)
    # One more column, with no value: the sink, or else somewhere for an empty row's weight to go.
    empty = (scores == -torch.inf).all(3, keepdim=True)
    extra = torch.where(empty, 0, -torch.inf) if sinks is None else sinks.view(1, -1, 1, 1)
    weights = torch.cat([scores, extra.to(scores.dtype).expand_as(empty)], 3).softmax(3)[..., :-1]
    out = torch.einsum("bhqk,bkhd->bqhd", (weights * keep).to(v.dtype), v)
    return out, scores.detach().amax((0, 2, 3))


def held_by(rooms, size, rank, contiguous=False):
    """The stored positions that a rank holds, given each document's room."""
    everything = torch.arange(sum(rooms))
    if contiguous or size == 1:
        return everything.view(size, -1)[rank]
    chunks = [
        part.view(2 * size, len(part) // (2 * size)) for part in everything.split(list(rooms))
    ]
    return torch.cat([chunk[which] for chunk in chunks for which in (rank, 2 * size - 1 - rank)])
