"""Every recurrence in plain torch, one chunk at a time: the CPU's kernel, and a GPU's last resort.

It computes in the dtype of the gates. A decay is only ever taken from a row to a later one, so no
exponent is positive, however fast a head forgets.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import chain_torch, norm_torch
from .protocol import Chain, Operands, Recurrent


class _Chunk(NamedTuple):
    """`[heads, rows, dim]`, with the keys' heads repeated. A decay by head has a `dim` of 1."""

    number: int
    rows: slice
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor | None
    decay: Tensor  # its logarithm since the chunk's start
    between: Tensor  # [heads, later row, earlier row, dim], and 0 above the diagonal

    def of(self, x: Tensor) -> Tensor:
        return x[self.rows].transpose(0, 1)

    @property
    def since_start(self) -> Tensor:
        return self.decay.exp()

    @property
    def until_end(self) -> Tensor:
        return self.between[:, -1]

    def scores(self, later: Tensor) -> Tensor:
        if self.decay.size(2) == 1:
            return later @ self.k.mT * self.between[..., 0]
        return (later[:, :, None] * self.k[:, None] * self.between).sum(3)

    def scores_backward(self, dscores: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `later` and of the keys."""
        weights = dscores[..., None] * self.between
        if self.decay.size(2) == 1:
            return weights[..., 0] @ self.k, weights[..., 0].mT @ later
        return (weights * self.k[:, None]).sum(2), (weights * later[:, :, None]).sum(1)

    def solved(self, right: Tensor, transposed: bool = False) -> Tensor:
        """The delta rule inside a chunk: each row takes away what the earlier ones have written."""
        assert self.beta is not None
        square = self.beta * self.scores(self.k)
        square = square.mT if transposed else square
        return torch.linalg.solve_triangular(square, right, upper=transposed, unitriangular=True)


def _chunks(x: Operands, chain: Chain) -> Iterator[_Chunk]:
    heads, dtype = x.v.size(1), x.log_decay.dtype
    for number, (start, stop) in enumerate(chain.pieces.chunks.tolist()):
        q, k, v, log_decay = (torch.atleast_3d(t[start:stop]).transpose(0, 1) for t in x[:4])
        q, k = (t.to(dtype).repeat_interleave(heads // len(t), 0) for t in (q, k))
        beta = None if x.beta is None else x.beta[start:stop].T[..., None]
        decay = log_decay.cumsum(1)
        above = decay.new_ones(stop - start, stop - start, dtype=torch.bool).triu(1)
        between = (decay[:, :, None] - decay[:, None]).masked_fill(above[..., None], -torch.inf)
        yield _Chunk(number, slice(start, stop), q, k, v.to(dtype), beta, decay, between.exp())


class _Chained(NamedTuple):
    q: Tensor
    k: Tensor
    w: Tensor | None
    values: Tensor
    decay: Tensor
    states: Tensor


def _chained(x: Operands, chain: Chain) -> _Chained:
    (_, heads, value_dim), key_dim = x.v.shape, x.k.size(2)
    rows = int(chain.pieces.runs.stop.max(initial=0))  # So a rank with only padding needs no room.
    q, k = x.log_decay.new_empty(2, rows, heads, key_dim)
    w = None if x.beta is None else torch.empty_like(k)
    values = x.log_decay.new_empty(rows, heads, value_dim)
    decay = torch.empty_like(torch.atleast_3d(x.log_decay[:rows]))
    for c in _chunks(x, chain):
        c.of(q)[:], c.of(k)[:], c.of(decay)[:] = c.q * c.since_start, c.k * c.until_end, c.decay
        if w is None or c.beta is None:
            c.of(values)[:] = c.v
        else:
            both = c.solved(c.beta * torch.cat([c.k * c.since_start, c.v], 2))
            c.of(w)[:], c.of(values)[:] = both[..., :key_dim], both[..., key_dim:]
    return _Chained(q, k, w, values, decay, chain.forward(k, w, values, decay))


def forward(x: Operands, chain: Chain) -> tuple[Tensor, list[Tensor]]:
    y, out = _chained(x, chain), torch.empty_like(x.v)
    for c in _chunks(x, chain):
        earlier, own = c.of(y.q) @ y.states[c.number].mT, c.scores(c.q) @ c.of(y.values)
        c.of(out)[:] = chain.scale * (earlier + own)
    return out, [x.log_decay]


def _gradients(
    c: _Chunk, values: Tensor, dvalues: Tensor, dout: Tensor, state: Tensor, dstate: Tensor
) -> list[Tensor]:
    """Of one chunk. `dout` is scaled, and `dstate` belongs to the state after the chunk."""
    dq, writing = c.scores_backward(dout @ values.mT, c.q)
    carried = values @ dstate * c.until_end
    dq, writing = dq + dout @ state * c.since_start, writing + carried
    reading, dv, dbeta = torch.zeros_like(dq), dvalues, []
    if c.beta is not None:  # A key also reads what the state holds for it, to take that away.
        solved = c.solved(dvalues, transposed=True)
        held = c.k * c.since_start @ state.mT + c.scores(c.k).tril(-1) @ values
        dv, dbeta = c.beta * solved, [(solved * (c.v - held)).sum(2, keepdim=True)]
        reading, earlier = c.scores_backward(-(dv @ values.mT).tril(-1), c.k)
        reading, writing = reading - dv @ state * c.since_start, writing + earlier
    ddecay = c.q * dq + c.k * (reading - writing)
    ddecay[:, -1] += (c.k * carried).sum(1) + (state * dstate).sum(1) * c.since_start[:, -1]
    dlog_decay = ddecay.sum_to_size(c.decay.shape).flip(1).cumsum(1).flip(1)
    return [dq, reading + writing, dv, dlog_decay, *dbeta]


def backward(x: Operands, kept: list[Tensor], dout: Tensor, chain: Chain) -> list[Tensor]:
    y = _chained(x, chain)
    dout, dvalues = dout[: len(y.values)].to(x.log_decay.dtype), torch.empty_like(y.values)
    for c in _chunks(x, chain):
        c.of(dvalues)[:] = chain.scale * c.scores(c.q).mT @ c.of(dout)
    dstates = chain.backward(y.q, y.k, y.w, dvalues, y.decay, dout)
    gradients = [torch.empty_like(each) for each in x if each is not None]
    for c in _chunks(x, chain):
        state, dstate, own = y.states[c.number], dstates[c.number], c.of(dvalues)
        own = own if y.w is not None else own + c.of(y.k) @ dstate.mT
        found = _gradients(c, c.of(y.values), own, chain.scale * c.of(dout), state, dstate)
        for whole, part in zip(gradients, found, strict=True):
            c.of(torch.atleast_3d(whole))[:] = part.unflatten(0, (whole.size(1), -1)).sum(1)
    return gradients


KERNEL = Recurrent("torch", chain_torch, norm_torch, forward, backward)
