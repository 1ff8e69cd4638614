"""Convolutions and recurrences token by token in fp64, and the same on ranks.

The two oracles share no code with the package.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from te_cp_attention import Layout, Mask, Partition, convolve, recur
from te_cp_attention.plan.ownership import Ownership

DELTA_RULES = "gated delta", "kda"
RECURRENCES = *DELTA_RULES, "mamba2", "decay by channel"
KINDS = *RECURRENCES, "convolution"
WEIGHTS = "weight", "bias"


@dataclass(frozen=True)
class Problem:
    kind: str
    real: tuple = (150, 1, 9, 0, 20)  # tokens of each document
    stored: tuple = (160, 8, 16, 0, 32)
    batch: int = 1
    key_heads: int = 2
    heads: int = 6
    key_dim: int = 8
    value_dim: int = 5
    normalize: bool = True
    width: int = 4
    dilation: int = 1
    activation: str | None = "silu"
    has_bias: bool = True
    dtype: torch.dtype = torch.float64
    device: str = "cpu"

    def on(self, target):
        """With a GPU's sizes and dtype. Each new size would cost its kernels a compilation."""
        if target.device == "cpu":
            return self
        if self.kind in DELTA_RULES:
            pytest.importorskip("fla")
        sizes = {"gated delta": (2, 4, 128), "kda": (4, 4, 128)}.get(self.kind, (2, 8, 64))
        real, stored = (tuple(7 * n for n in each) for each in (self.real, self.stored))
        sized = dict(zip(("key_heads", "heads", "value_dim"), sizes, strict=True), key_dim=128)
        return replace(self, real=real, stored=stored, dtype=target.dtype, device="cuda", **sized)

    @property
    def mask(self):
        real, stored = (np.cumsum([0, *each]) for each in (self.real, self.stored))
        return Mask.documents(real, cu_seqlens_padded=stored)

    @property
    def documents(self):
        starts = np.cumsum([0, *self.stored])
        return [slice(start, start + n) for start, n in zip(starts, self.real, strict=False) if n]


@lru_cache(maxsize=2)
def inputs_of(p):
    """And the output's gradient. Padding holds NaN. Heads forget from 1e-4 to 1 a token."""
    generator, rows = torch.Generator().manual_seed(0), (p.batch, sum(p.stored))

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    if p.kind == "convolution":
        channels = p.heads * p.value_dim
        x = {"x": normal(*rows, channels), "weight": normal(channels, p.width) / 2}
        x |= {"dout": normal(*rows, channels)} | ({"bias": normal(channels)} if p.has_bias else {})
    else:
        x = {name: normal(*rows, p.key_heads, p.key_dim) for name in "qk"}
        x = x if p.normalize else {name: F.normalize(each, dim=-1) for name, each in x.items()}
        x |= {name: normal(*rows, p.heads, p.value_dim) for name in ("v", "dout")}
        by_channel = p.kind in ("kda", "decay by channel")
        rates = torch.logspace(-4, 0, p.heads)[:, None]
        decay = -rates * normal(*rows, p.heads, p.key_dim if by_channel else 1).abs()
        x["log_decay"] = decay if by_channel else decay[..., 0]
        if p.kind in DELTA_RULES:
            x["beta"] = 2 * (normal(*rows, p.heads) - 2).sigmoid()
    is_real = torch.zeros(rows[1], dtype=torch.bool)
    for document in p.documents:
        is_real[document] = True
    for name in x.keys() - WEIGHTS:
        x[name][:, ~is_real] = torch.nan
    gates = torch.promote_types(p.dtype, torch.float32)
    dtypes = {"log_decay": gates, "beta": gates}
    return {name: each.to(p.device, dtypes.get(name, p.dtype)) for name, each in x.items()}


def _convolved(p, x, weight, bias=None):
    reach = (p.width - 1) * p.dilation
    padded = F.pad(x.mT, (reach, 0))
    out = F.conv1d(padded, weight[:, None], bias, dilation=p.dilation, groups=len(weight)).mT
    return F.silu(out) if p.activation else out


def _recurred(p, q, k, v, log_decay, beta=None):
    if p.normalize:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(p.heads // p.key_heads, 2) for x in (q, k))
    decay = log_decay.exp().reshape(*v.shape[:3], -1, 1)
    betas = [None] * v.size(1) if beta is None else beta.unbind(1)
    state, out = v.new_zeros(p.batch, p.heads, p.key_dim, p.value_dim), []
    for *token, share in zip(*(x.unbind(1) for x in (q, k, v, decay)), betas, strict=True):
        query, key, value, kept = token
        state = kept * state
        if share is not None:
            value = share[..., None] * (value - (key[..., None, :] @ state)[..., 0, :])
        state = torch.addcmul(state, key[..., None], value[..., None, :])
        out.append((query[..., None, :] @ state)[..., 0, :])
    return torch.stack(out, 1) / p.key_dim**0.5


@lru_cache(maxsize=4)
def oracle(p):
    """The output and each gradient, from each document alone."""
    x = {name: each.to("cpu", torch.float64, copy=True) for name, each in inputs_of(p).items()}
    dout = x.pop("dout")
    leaves = {name: each.requires_grad_() for name, each in x.items()}
    out, function = torch.zeros_like(dout), _convolved if p.kind == "convolution" else _recurred
    for at in p.documents:
        alone = function(p, **{n: t if n in WEIGHTS else t[:, at] for n, t in leaves.items()})
        alone.backward(dout[:, at])
        out[:, at] = alone.detach()
    return {"out": out} | {name: each.grad for name, each in leaves.items()}


def mixed(p, part, x, **options):
    if p.kind == "convolution":
        return convolve(part=part, activation=p.activation, dilation=p.dilation, **x, **options)
    return recur(part=part, normalize=p.normalize, **x, **options)


def shuffled_layout(tokens, size, seed):
    """Runs of 1 to 5 tokens in any order: harder than any layout that has a name."""
    random = np.random.default_rng(seed)
    cuts = [
        np.unique(random.integers(1, 6, tokens).cumsum() % (tokens // size)) for _ in range(size)
    ]
    lengths = [
        np.diff(np.union1d(each[: tokens // size // 3], [0, tokens // size])) for each in cuts
    ]
    owners = np.repeat(np.arange(size), [len(each) for each in lengths])
    order = random.permutation(len(owners))
    starts = np.cumsum([0, *np.concatenate(lengths)[order]])[:-1]
    return Layout.of(Ownership.of_starts(starts, owners[order], tokens, size))


def local_inputs(p, part):
    x = {n: t if n in WEIGHTS else part.shard(t, 1) for n, t in inputs_of(p).items()}
    dout = x.pop("dout")
    return {name: each.detach().requires_grad_() for name, each in x.items()}, dout


def on_rank(place, p, layout="balanced", options=None, function=mixed):
    """This rank's tokens, and its results. `place` is None without CP."""
    if isinstance(layout, int):
        layout = shuffled_layout(sum(p.stored), place.size, layout)
    part = Partition(p.mask, place and place.group, layout)
    x, dout = local_inputs(p, part)
    out = function(p, part, x, **(options or {}))
    out.backward(dout)
    return part.indices, {"out": out.detach().cpu()} | {n: t.grad.cpu() for n, t in x.items()}


def joined(per_rank):
    order = torch.cat([indices for indices, _ in per_rank]).argsort()
    parts = {name: [found[name].double() for _, found in per_rank] for name in per_rank[0][1]}
    return {n: sum(t) if n in WEIGHTS else torch.cat(t, 1)[:, order] for n, t in parts.items()}


def errors(found, wanted):
    assert found.keys() == wanted.keys()
    return {n: float((found[n] - t).norm() / t.norm().clamp(min=1e-3)) for n, t in wanted.items()}


def assert_right(per_rank, p):
    """In 16 bits, within 1.3 times the error of the same kernel on one rank."""
    found = errors(joined(per_rank), oracle(p))
    if p.dtype.itemsize > 2:
        bounds = dict.fromkeys(found, 1e-11 if p.dtype == torch.float64 else 2e-5)
    else:
        unsplit = errors(joined([on_rank(None, p)]), oracle(p))
        assert all(error < 0.015 for error in unsplit.values()), unsplit
        # Each rank rounds its share of a weight's gradient. The decay's has one common error in
        # each chunk, of which these problems have too few to compare two runs closely.
        loose = *WEIGHTS, "log_decay"
        bounds = {n: (2.0 if n in loose else 1.3) * error for n, error in unsplit.items()}
    assert all(found[name] <= bounds[name] for name in found), (found, bounds)
