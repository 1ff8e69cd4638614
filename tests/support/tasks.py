"""A call of `attend` on each rank's rows, and its comparison with the oracle."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from te_cp_attention import Layout, Mask, attend

from . import oracle
from .cases import PACK, dirty_memory

EXTRAS = {
    "plain": {},
    "sinks": {"sinks": True},
    "softcap": {"softcap": 3.0, "scale": 0.2},
    "bias": {"bias": True},
    "recompute": {"checkpoint": True, "sinks": True},
}


class Task(NamedTuple):
    mask: Mask
    seen: torch.Tensor  # [queries, keys]
    layout: Layout
    held: list  # each rank's positions
    batch: int = 1
    heads: tuple = (4, 2)
    extras: str = "plain"


def packed(target, size, pack=PACK, window=(-1, 0), contiguous=False, **more):
    pack = [[n * target.stretch for n in entry] for entry in pack]
    _, real, rooms = torch.tensor([(0, 0, 0), *pack]).cumsum(0).T
    mask = Mask.documents(real, cu_seqlens_padded=rooms, causal=not window[1], window_size=window)
    tokens = oracle.tokens_of([pack])
    layout = (Layout.contiguous if contiguous else Layout.zigzag)(mask, size)
    held = [oracle.held_by(rooms.diff().tolist(), size, rank, contiguous) for rank in range(size)]
    return Task(mask, oracle.visible(tokens, tokens, window, False)[0], layout, held, **more)


def task_for(mask, seen, layout, size, **more):
    held = [getattr(Layout, layout)(mask, size).indices(rank) for rank in range(size)]
    return Task(mask, torch.from_numpy(seen), layout, held, **more)


def whole_tensors(task, target):
    generator, tokens = torch.Generator().manual_seed(0), len(task.seen)
    (heads, kv_heads), rows = task.heads, (task.batch, tokens)
    shapes = dict.fromkeys(("q", "dout"), (*rows, heads, target.dim))
    shapes |= dict.fromkeys("kv", (*rows, kv_heads, target.dim))
    shapes |= {"dlse": (*rows, heads), "sinks": (heads,), "bias": (1, heads, tokens, tokens)}
    return {
        name: torch.randn(shape, generator=generator).to(target.device, target.dtype)
        for name, shape in shapes.items()
        if name not in ("sinks", "bias") or name in EXTRAS[task.extras]
    }


def with_gradients(function, x):
    leaves = {n: t.clone().requires_grad_() for n, t in x.items() if n not in ("dout", "dlse")}
    out, lse = function(**leaves)
    gradients = torch.autograd.grad((out, lse), list(leaves.values()), (x["dout"], x["dlse"]))
    found = {"out": out, "lse": lse} | dict(zip(leaves, gradients, strict=True))
    return {name: value.detach().double().cpu() for name, value in found.items()}


def by_the_oracle(task, target):
    options = {n: x for n, x in EXTRAS[task.extras].items() if n in ("softcap", "scale")}
    seen = task.seen.to(target.device)

    def function(q, k, v, bias=0, sinks=None):
        out, _ = oracle.attention(q, k, v, seen, post=bias, sinks=sinks, **options)
        return out, oracle.log_sum_exp(oracle.scores_of(q, k, seen, post=bias, **options), sinks)

    return with_gradients(function, {n: x.double() for n, x in whole_tensors(task, target).items()})


def group_for(place, comm_type):
    return place and (place.pair if comm_type == "a2a+p2p" else place.group)


def on_rank(place, task, target, comm_type, function=attend):
    rows = task.held[place.rank if place else 0]
    x = {
        name: t if name == "sinks" else t[:, :, rows] if name == "bias" else t[:, rows]
        for name, t in whole_tensors(task, target).items()
    }
    options = {n: value for n, value in EXTRAS[task.extras].items() if n not in x}
    options |= {"group": group_for(place, comm_type), "cp_comm_type": comm_type}
    options |= {"layout": task.layout, "link_gb_per_s": 350, "backend": target.backend}
    with dirty_memory(target.device):
        return with_gradients(partial(function, mask=task.mask, return_lse=True, **options), x)


def assert_right(parts, task, target):
    order = np.concatenate(task.held).argsort()
    for name, wanted in by_the_oracle(task, target).items():
        values, axis = [part[name] for part in parts], 2 if name == "bias" else 1
        if name != "sinks":
            values = [torch.cat(values, axis).index_select(axis, torch.from_numpy(order))]
        found, is_empty = sum(values), wanted == -torch.inf
        assert torch.equal(found == -torch.inf, is_empty), name
        error, size = ((x.masked_fill(is_empty, 0)).norm() for x in (found - wanted, wanted))
        allowed = max(2 * torch.finfo(target.dtype).eps, 1e-5)
        assert error <= allowed * size.clamp(min=1), f"{name}: {error} of {size}"
