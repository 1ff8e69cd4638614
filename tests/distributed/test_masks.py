"""Spans, chunks, sink tokens, trees and intervals, through `attend` and through the module."""

import random
from functools import partial

import pytest
import torch

from te_cp_attention import DotProductAttention, Mask, attend
from te_cp_attention.te.settings import STRATEGIES
from tests.support.cases import COMM_TYPES
from tests.support.patterns import KINDS, PATTERNS, named
from tests.support.tasks import (
    EXTRAS,
    assert_right,
    by_the_oracle,
    group_for,
    on_rank,
    task_for,
    whole_tensors,
)

LAYOUTS = "zigzag", "contiguous", "balanced"


@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_without_cp(target, kind, extras):
    task = task_for(*named(kind, target.stretch), "zigzag", 1, extras=extras)
    assert_right([on_rank(None, task, target, "auto")], task, target)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_real_ranks_under_every_strategy(ranks, target, kind, layout):
    task = task_for(*named(kind, target.stretch), layout, 4, extras="sinks")
    for comm_type in COMM_TYPES:
        assert_right(ranks.run(4, on_rank, task, target, comm_type), task, target)


def test_random_masks_match_the_oracle(threads, target, request):
    for seed in range(request.config.getoption("--trials")):
        print("seed", seed)
        rng = random.Random(seed)
        size, layout = rng.choice([1, 2, 3, 4, 6]), rng.choice(LAYOUTS)
        multiple = 2 * size if layout == "zigzag" else 1
        found = rng.choice(PATTERNS)(rng, 2 * size * rng.randint(1, 9 * target.stretch), multiple)
        heads, extras = rng.choice([(4, 2), (3, 1), (6, 6)]), rng.choice(list(EXTRAS))
        task = task_for(
            *found, layout, size, batch=rng.choice([1, 1, 2]), heads=heads, extras=extras
        )
        assert_right(threads.run(size, on_rank, task, target, rng.choice(COMM_TYPES)), task, target)


def dropped_weights(place, task, target, comm_type):
    """With V an identity, the output is the weights, and dV is their transpose times dO."""
    x, rows = whole_tensors(task, target), task.held[place.rank]
    q, k = x["q"][0, rows], x["k"][0, rows]
    v = torch.eye(len(task.seen)).to(q)[rows, None].expand(-1, k.size(1), -1).requires_grad_()
    group = group_for(place, comm_type)
    out = attend(
        *(q, k, v, task.mask), group=group, layout=task.layout, cp_comm_type=comm_type, dropout=0.3
    )
    (dv,) = torch.autograd.grad(out.sum(), v)
    return out.detach().double().cpu(), dv.double().cpu()


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
@pytest.mark.parametrize("kind", ["spans in a window", "tree", "block diffusion"])
def test_dropout_keeps_to_the_mask_and_backward_drops_the_same(ranks, target, kind, comm_type):
    task = task_for(*named(kind, 1), "balanced", 4, heads=(2, 2))
    order = torch.cat(task.held).argsort()
    parts = ranks.run(4, dropped_weights, task, target, comm_type)
    weights, dv = (torch.cat(each)[order] for each in zip(*parts, strict=True))
    by_pair = weights.transpose(1, 2)
    assert not by_pair[~task.seen].any()
    assert 0.25 < (by_pair[task.seen] == 0).double().mean() < 0.35
    tolerance = max(4 * torch.finfo(target.dtype).eps, 1e-5)
    torch.testing.assert_close(dv[..., 0], by_pair.sum(0), atol=tolerance, rtol=tolerance)


def through_the_module(qkv_format, compiles, place, tasks, target):
    layer = DotProductAttention(4, target.dim, 2, qkv_format=qkv_format, backend=target.backend)
    layer.set_context_parallel_group(
        place.group, load_balancing_strategy=STRATEGIES[tasks[0].layout]
    )
    torch._dynamo.reset()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    there = {"bshd": torch.clone, "sbhd": lambda x: x.transpose(0, 1), "thd": lambda x: x[0]}
    back, found = there | {"thd": lambda x: x[None]}, []
    for task in tasks:
        x = {n: t[:, task.held[place.rank]] for n, t in whole_tensors(task, target).items()}
        qkv = [x[name].requires_grad_() for name in "qkv"]
        with torch._dynamo.config.patch(error_on_recompile=True):
            out = call(*map(there[qkv_format], qkv), mask=task.mask)
        out = back[qkv_format](out).view_as(x["dout"])
        results = out, torch.autograd.grad(out, qkv, x["dout"])[2]
        found.append([each.detach().double().cpu() for each in results])
    return found


@pytest.mark.parametrize(
    ("qkv_format", "layout", "compiles"),
    [
        ("thd", "balanced", False),
        ("sbhd", "zigzag", False),
        ("bshd", "contiguous", False),
        pytest.param("bshd", "zigzag", True, marks=pytest.mark.fullgraph),
    ],
)
def test_the_module_takes_a_mask(ranks, target, qkv_format, layout, compiles):
    batch = 1 if qkv_format == "thd" else 2
    tasks = [task_for(*named(kind, target.stretch), layout, 2, batch=batch) for kind in KINDS]
    by_rank = ranks.run(2, partial(through_the_module, qkv_format, compiles), tasks, target)
    for task, *parts in zip(tasks, *by_rank, strict=True):
        wanted, order = by_the_oracle(task, target), torch.cat(task.held).argsort()
        for name, each in zip(("out", "v"), zip(*parts, strict=True), strict=True):
            error = (torch.cat(each, 1)[:, order] - wanted[name]).norm() / wanted[name].norm()
            assert error < max(2 * torch.finfo(target.dtype).eps, 1e-5), name


@pytest.mark.parametrize(
    ("built", "called", "message"),
    [
        ({}, {"mask": torch.ones(8, 8, dtype=torch.bool)}, "goes to attention_mask"),
        ({}, {"cu_seqlens_q": torch.tensor([0, 8])}, "cu_seqlens_q=.*mask= already"),
        ({}, {"attn_mask_type": "no_mask"}, "attn_mask_type='no_mask'.*mask= already"),
        ({}, {"window_size": (3, 0)}, r"window_size=\(3, 0\).*Build the mask"),
        ({"window_size": (3, 0)}, {}, r"window_size=\(3, 0\).*Build the mask"),
        ({}, {"mask": Mask.tree([4, 5], [-1, 0])}, "mask covers 9 tokens"),
        ({}, {"score_mod": print}, "takes no mask="),
    ],
)
def test_the_module_refuses_a_second_description(built, called, message):
    q, layer = torch.zeros(8, 1, 2, 8), DotProductAttention(2, 8, **built)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        layer(q, q, q, **{"mask": Mask.tree([4, 4], [-1, 0])} | called)


@pytest.mark.filterwarnings("error")
def test_a_windowed_module_takes_a_mask_that_has_the_window():
    q, mask = torch.randn(8, 1, 2, 8), Mask.documents([0, 8], window_size=(3, 0), sink_tokens=1)
    out = DotProductAttention(2, 8, window_size=(3, 0))(q, q, q, mask=mask, window_size=(-1, -1))
    torch.testing.assert_close(out[:, 0], attend(q[:, 0], q[:, 0], q[:, 0], mask).flatten(1))
