"""Adapter calls as data, and their comparison with fp64 attention."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch


@dataclass(frozen=True)
class Call:
    """`rows` and `keys` are lengths for a dense batch, or tuples of lengths for a varlen one."""

    rows: int | tuple[int, ...] = 12
    keys: int | tuple[int, ...] | None = None  # None: as rows
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    dropout: float = 0.0
    alibi: bool = False
    deterministic: bool = False
    scale: float | None = None
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    qk_dim: int = 16
    v_dim: int | None = None  # None: as qk_dim
    dtype: torch.dtype = torch.float16
    device: str = "cpu"

    @property
    def varlen(self):
        return isinstance(self.rows, tuple)

    @property
    def lengths(self):
        """The rows and the keys of every sequence."""
        keys = self.rows if self.keys is None else self.keys
        return (self.rows, keys) if self.varlen else ([self.rows] * self.batch, [keys] * self.batch)

    def tensors(self):
        """q, k, v and dout."""
        generator = torch.Generator().manual_seed(0)
        rows, keys = ((sum(n),) if self.varlen else (self.batch, n[0]) for n in self.lengths)
        v_dim = self.v_dim or self.qk_dim
        shapes = [(*rows, self.heads, self.qk_dim), (*keys, self.kv_heads, self.qk_dim)]
        shapes += [(*keys, self.kv_heads, v_dim), (*rows, self.heads, v_dim)]
        return [torch.randn(s, generator=generator).to(self.device, self.dtype) for s in shapes]

    def slopes(self):
        count = len(self.lengths[0])
        return torch.linspace(0.02, 0.3, count * self.heads, device=self.device).view(count, -1)

    def keywords(self):
        keywords = {"causal": self.causal, "window_size": self.window, "softcap": self.softcap}
        keywords |= {"softmax_scale": self.scale, "dropout_p": self.dropout}
        keywords["alibi_slopes"] = self.slopes() if self.alibi else None
        if self.varlen:
            for side, lengths in zip("qk", self.lengths, strict=True):
                cu = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device)
                keywords |= {f"cu_seqlens_{side}": cu, f"max_seqlen_{side}": max(lengths)}
            if self.keys is None:
                keywords["cu_seqlens_k"] = keywords["cu_seqlens_q"]
        return keywords

    def use(self):
        """The keywords of `why_not`."""
        sizes = {"qk_dim": self.qk_dim, "v_dim": self.v_dim or self.qk_dim}
        sizes |= {"heads": self.heads, "kv_heads": self.kv_heads}
        band = (self.window[0], 0 if self.causal else self.window[1])
        mask = {"causal": band == (-1, 0), "windowed": band not in ((-1, -1), (-1, 0))}
        sizes["varlen"] = self.varlen
        scores = {"softcap": self.softcap > 0, "dropout": self.dropout > 0, "alibi": self.alibi}
        return {**sizes, **mask, **scores, "deterministic": self.deterministic}


def oracle(call, q, k, v, dout, kept=None):
    """out, lse, dq, dk and dv in fp64. `kept[..., head, j]` says if a row keeps its j-th key."""
    q, k, v = leaves = [x.detach().double().requires_grad_() for x in (q, k, v)]
    rows, keys = (list(lengths) for lengths in call.lengths)
    parts = [x.flatten(0, -3).split(n) for x, n in ((q, rows), (k, keys), (v, keys))]
    masks = [None] * len(rows) if kept is None else kept.flatten(0, -3).split(rows)
    results = [
        _one_sequence(call, *each) for each in zip(*parts, call.slopes(), masks, strict=True)
    ]
    out, lse = (torch.cat(pieces) for pieces in zip(*results, strict=True))
    out, lse = out.view(dout.shape), lse.view(dout.shape[:-1]).transpose(-1, -2)
    return out.detach(), lse.detach(), *torch.autograd.grad(out, leaves, dout.double())


def _one_sequence(call, q, k, v, slopes, kept):
    k, v = (x.repeat_interleave(call.heads // call.kv_heads, 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->ihj", q, k) * (call.scale or 1 / math.sqrt(call.qk_dim))
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    query_at = torch.arange(len(k) - len(q), len(k), device=q.device).view(-1, 1, 1)
    ahead = torch.arange(len(k), device=q.device) - query_at
    if call.alibi:
        scores = scores - slopes.view(-1, 1) * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in call.window)
    weights = scores.exp() * ((ahead >= -left) & (ahead <= (0 if call.causal else right)))
    total = weights.sum(-1, keepdim=True)
    weights = weights / total.masked_fill(total == 0, 1)
    if kept is not None:
        weights = weights * kept[..., : len(k)] / (1 - call.dropout)
    return torch.einsum("ihj,jhd->ihd", weights, v), total.squeeze(-1).log()


def assert_near(name, actual, expected, roundings=1):
    """Within a few roundings to the 16-bit type, both in the mean and at the worst element."""
    assert actual.shape == expected.shape, name
    if name == "lse":
        assert actual.dtype == torch.float32
        torch.testing.assert_close(actual.double(), expected, atol=2e-3, rtol=0)
        return
    error, step = actual.double() - expected, roundings * torch.finfo(actual.dtype).eps
    floor = 0.01  # some gradients are exactly 0
    assert error.norm() <= step * (expected.norm() + floor * error.numel() ** 0.5), name
    assert error.abs().max() <= 3 * step * (expected.abs().max() + floor), name


def assert_matches(results, expected, roundings=1):
    for name, *pair in zip(("out", "lse", "dq", "dk", "dv"), results, expected, strict=True):
        assert_near(name, *pair, roundings)


def check(adapter, call, relayout=lambda name, x: x):
    """Run both passes on tensors laid out by `relayout`, and compare with the oracle."""
    named = zip(("q", "k", "v", "dout"), call.tensors(), strict=True)
    q, k, v, dout = (relayout(name, x) for name, x in named)
    keywords = call.keywords()
    kept = _dropout_mask(adapter, call, q, k, v) if call.dropout else None
    torch.manual_seed(1)
    out, lse, state = adapter.forward(q, k, v, **keywords)
    assert (state is not None) == bool(call.dropout)
    torch.manual_seed(2)  # other layers draw numbers between the passes
    saved = (relayout("out", out), relayout("lse", lse), state, call.deterministic)
    gradients = adapter.backward(dout, q, k, v, *saved, **keywords)
    assert_matches((out, lse, *gradients), oracle(call, q, k, v, dout, kept))


def _dropout_mask(adapter, call, q, k, v):
    """With one-hot values, the output is the matrix of weights after dropout."""
    one_hot = torch.cat([torch.eye(count, v.shape[-1]) for count in call.lengths[1]])
    one_hot = one_hot.to(v).view(*v.shape[:-2], 1, -1).expand_as(v)
    torch.manual_seed(1)
    kept = adapter.forward(q * 0, k, one_hot, **call.keywords())[0] != 0
    visible = oracle(call, q * 0, k, one_hot, torch.zeros_like(q))[0] != 0
    assert abs(kept.sum() / visible.sum() - (1 - call.dropout)) < 0.1
    return kept


def check_merged(adapter, call):
    """As under CP: attend to two blocks of keys, merge, and hand both backwards the merged result.

    The call is dense and causal, and its keys outnumber its queries.
    """
    q, k, v, dout = call.tensors()
    split = call.keys - call.rows
    blocks = [(k[:, :split], v[:, :split], False), (k[:, split:], v[:, split:], True)]
    partials = [adapter.forward(q, *kv, causal=causal)[:2] for *kv, causal in blocks]
    lse = torch.logaddexp(partials[0][1], partials[1][1])
    out = sum(part * (part_lse - lse).exp().mT[..., None] for part, part_lse in partials).to(
        q.dtype
    )
    gradients = [adapter.backward(dout, q, *kv, out, lse, causal=causal) for *kv, causal in blocks]
    dq, dk, dv = zip(*gradients, strict=True)
    results = (out, lse, dq[0] + dq[1], torch.cat(dk, 1), torch.cat(dv, 1))
    assert_matches(results, oracle(call, q, k, v, dout), roundings=1.5)


def _transposed(x, first, second):
    return x.transpose(first, second).contiguous().transpose(first, second)


def _inside(x, before, after):
    """The same values, as columns of a wider tensor."""
    wide = torch.nn.functional.pad(x, (before, after), value=math.nan)
    return wide[..., before : before + x.shape[-1]]


LAYOUTS = {
    "heads_outermost": lambda name, x: _transposed(x, 0, -2),
    "last_stride_not_1": lambda name, x: _transposed(x, -1, -2),
    "aligned_slice": lambda name, x: _inside(x, 8, 16),
    "misaligned_start": lambda name, x: _inside(x, 1, 7),
    "misaligned_rows": lambda name, x: _inside(x, 0, 3),
    "each_its_own": lambda name, x: (
        _transposed(x, 0, -2) if name in ("k", "out") else _inside(x, 0, 8 * len(name))
    ),
    "broadcast_dout": lambda name, x: x[:1].expand_as(x) if name == "dout" else x,
}
