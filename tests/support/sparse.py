"""Sparse attention from whole squares in fp64, and the same on ranks.

The oracle shares no code with the package. Index queries and keys are small integers, so scores
are exact in any dtype and have many ties.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch

from te_cp_attention import Mask, Partition, attend_selected, indexer_loss, select_keys

from .mixers import errors, shuffled_layout

INDEXER = "index_q", "index_k", "weights"
SCALE = 1.3  # over the root of the width


@dataclass(frozen=True)
class Problem:
    real: tuple = (75, 1, 9, 0, 20)  # tokens of each document, or of each node of a tree
    stored: tuple = (80, 8, 16, 0, 32)
    parents: tuple | None = None
    left: int | None = None  # of the mask's window
    causal: bool = True
    batch: int = 1
    heads: int = 3
    width: int = 7
    v_dim: int = 5
    index_heads: int = 4
    index_dim: int = 6
    top_k: int | None = 12  # None attends to every visible key.
    pool: int = 1
    window: int | None = None
    has_sinks: bool = True
    has_loss: bool = False
    prefetches: bool = False
    deterministic: bool = False
    dtype: torch.dtype = torch.float64
    device: str = "cpu"

    def on(self, target):
        """With GLM-5's sizes on a GPU, where each new one would cost its kernels a compilation."""
        if target.device == "cpu":
            return self
        real, stored = (tuple(9 * n for n in each) for each in (self.real, self.stored))
        sizes = {"heads": 64, "width": 576, "v_dim": 512, "index_heads": 32, "index_dim": 128}
        where = {"dtype": target.dtype, "device": "cuda", "top_k": self.top_k and 128}
        return replace(self, real=real, stored=stored, **sizes, **where)

    @property
    def mask(self):
        window = None if self.left is None else (self.left, 0)
        if self.parents:
            return Mask.tree(self.real, self.parents, window_size=window)
        real, stored = (np.cumsum([0, *each]) for each in (self.real, self.stored))
        return Mask.documents(
            real, cu_seqlens_padded=stored, causal=self.causal, window_size=window
        )


def paths_of(p):
    """The tokens of each document, or from the root to each node's end."""
    starts, paths = np.cumsum([0, *p.stored]), []
    for number, (start, count) in enumerate(zip(starts, p.real, strict=False)):
        parent = p.parents[number] if p.parents else -1
        paths.append([*(paths[parent] if parent >= 0 else []), *range(start, start + count)])
    return paths


def visible_in(p, pool=1, window=None):
    visible = torch.zeros(sum(p.stored), sum(p.stored), dtype=torch.bool)
    for path in paths_of(p):
        tokens, place = torch.tensor(path, dtype=torch.long), torch.arange(len(path))
        back = place[:, None] - place
        sees = (place % pool == pool - 1) & ((back >= 0) | (not p.causal))
        sees &= True if p.left is None else back <= p.left
        sees &= True if window is None else (back >= 0) & (back < window)
        visible[tokens[:, None], tokens] = sees
    return visible.to(p.device)


@lru_cache(maxsize=2)
def inputs_of(p):
    """And the output's gradient. Padding, and every row that holds no pooled key, is NaN."""
    generator, rows = torch.Generator().manual_seed(0), (p.batch, sum(p.stored))

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def integers(*shape):
        return torch.randint(-1, 2, shape, generator=generator).double()

    x = {
        "index_q": integers(*rows, p.index_heads, p.index_dim),
        "index_k": integers(*rows, p.index_dim),
        "weights": (2 * integers(*rows, p.index_heads) + 1) / (2 * p.index_heads),
        "q": normal(*rows, p.heads, p.width),
        "kv": normal(*rows, p.width),
        "dout": normal(*rows, p.heads, p.v_dim),
    }
    x |= {"window_kv": normal(*rows, p.width)} if p.window else {}
    for name, each in x.items():
        is_used = visible_in(p, p.pool if name in ("index_k", "kv") else 1).any(0)
        each[:, ~is_used.cpu()] = torch.nan
    x |= {"sinks": 1 + normal(p.heads)} if p.has_sinks else {}
    return {name: each.to(p.device, p.dtype) for name, each in x.items()}


def _softmax(logits, is_seen):
    return logits.masked_fill(~is_seen, -1e30).softmax(-1) * is_seen


def oracle(p, factors=None):
    """Whether each query attends to each key, and the output and each gradient.

    `factors` scale each row's indexer loss.
    """
    x = {name: each.double().nan_to_num().requires_grad_() for name, each in inputs_of(p).items()}
    dout, visible = x.pop("dout").detach(), visible_in(p, p.pool)
    products = torch.einsum("bqhd,bkd->bqhk", x["index_q"], x["index_k"]).relu()
    scores = torch.einsum("bqhk,bqh->bqk", products, x["weights"])
    ranked = scores.masked_fill(~visible, -torch.inf).argsort(descending=True, stable=True)
    is_chosen = visible & (ranked.argsort() < (p.top_k or len(visible)))

    kv, is_seen = x["kv"], is_chosen
    if p.window:
        kv = torch.cat([kv, x["window_kv"]], 1)
        is_seen = torch.cat([is_seen, visible_in(p, 1, p.window).expand_as(is_seen)], 2)
    logits = torch.einsum("bqhd,bkd->bqhk", x["q"], kv) * SCALE / p.width**0.5
    sinks = x.get("sinks", logits.new_full((p.heads,), -1e30))
    with_sinks = torch.cat([logits, sinks[:, None].expand(*logits.shape[:3], 1)], 3)
    is_seen = torch.nn.functional.pad(is_seen, (0, 1), value=True)[:, :, None]
    out = torch.einsum(
        "bqhk,bkd->bqhd", _softmax(with_sinks, is_seen)[..., :-1], kv[..., : p.v_dim]
    )
    total, results = (out * dout).sum(), {"out": out.detach()}
    if p.has_loss:
        target = _softmax(logits.detach(), is_chosen[:, :, None]).mean(2)
        predicted = scores.masked_fill(~is_chosen, -1e30).log_softmax(2)
        losses = (target.xlogy(target) - target * predicted).sum(2)
        total = total + (losses * factors).sum()
        results["loss"] = losses.detach().sum()
    total.backward()
    results |= {name: each.grad for name, each in x.items() if each.grad is not None}
    return is_chosen.cpu(), {name: each.cpu() for name, each in results.items()}


def layer(p, part, x):
    """The chosen keys, the output and the indexer's loss."""
    indexer, kv, chosen = [x[name] for name in INDEXER], x["kv"], None
    if p.top_k and p.prefetches:
        chosen, kv = select_keys(*indexer, part, top_k=p.top_k, pool=p.pool, prefetch=kv)
    elif p.top_k:
        chosen = select_keys(*indexer, part, top_k=p.top_k, pool=p.pool)
    given = x["q"], kv, chosen, part
    options = {"scale": SCALE / p.width**0.5, "deterministic": p.deterministic}
    sources = {"pool": p.pool, "window": p.window, "window_kv": x.get("window_kv")}
    out = attend_selected(*given, v_dim=p.v_dim, sinks=x.get("sinks"), **sources, **options)
    return chosen, out, indexer_loss(*indexer, *given, **options) if p.has_loss else None


def local_inputs(p, part):
    x = {n: t if n == "sinks" else part.shard(t, 1) for n, t in inputs_of(p).items()}
    dout = x.pop("dout")
    return {name: each.detach().requires_grad_() for name, each in x.items()}, dout


def on_rank(place, p, layout="balanced", function=layer):
    """This rank's tokens, its choices and its results. `place` is None without CP."""
    if isinstance(layout, int):
        layout = shuffled_layout(sum(p.stored), place.size, layout)
    top_k = p.top_k if layout == "balanced" else None
    part = Partition(p.mask, place and place.group, layout, top_k=top_k)
    x, dout = local_inputs(p, part)
    chosen, out, loss = function(p, part, x)
    results = {"out": out} | ({"loss": loss} if p.has_loss else {})
    upstream = [dout] + [loss.new_tensor(1 + part.cp_rank) for _ in range(p.has_loss)]
    torch.autograd.backward(list(results.values()), upstream)
    results |= {name: each.grad for name, each in x.items() if each.grad is not None}
    on_cpu = {name: each.detach().cpu().double() for name, each in results.items()}
    return part.indices, None if chosen is None else chosen.cpu(), on_cpu


def assert_right(per_rank, p):
    """The very keys of the oracle, and in 16 bits each result within 1% of it."""
    indices, chosen, results = zip(*per_rank, strict=True)
    order = torch.cat(indices).argsort()
    factors = 1 + order // len(indices[0])  # Each rank scales its loss differently.
    is_chosen, wanted = oracle(p, factors.to(p.device))
    if p.top_k:
        chosen = torch.cat(chosen, 1)[:, order].long()
        counts = torch.zeros(*chosen.shape[:2], 1 + len(order), dtype=torch.long)
        counts.scatter_add_(2, chosen + 1, torch.ones_like(chosen))
        assert chosen.size(2) == p.top_k and torch.equal(counts[..., 1:], is_chosen.long())
    parts = {name: [each[name] for each in results] for name in results[0]}
    found = {n: torch.cat(t, 1)[:, order] if t[0].dim() > 1 else sum(t) for n, t in parts.items()}
    bound = {8: 1e-11, 4: 2e-5, 2: 0.01}[p.dtype.itemsize]
    gaps = errors(found, wanted)
    assert all(gap <= bound for gap in gaps.values()), gaps
    return gaps
