"""Sparse attention gives each document's own results, wherever its tokens lie."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from te_cp_attention import Partition, attend_selected, indexer_loss, select_keys
from te_cp_attention.runtime.tracing import CAN_TRACE
from tests.support.snippets import run_snippet
from tests.support.sparse import INDEXER, Problem, assert_right, layer, local_inputs, on_rank
from tests.support.sweeps import covering

LAYOUTS = "balanced", "zigzag", "contiguous"
NODES = 40, 24, 16, 8, 32
PROBLEMS = {
    "GLM-5": Problem(has_sinks=False, has_loss=True, prefetches=True),
    "sinks in a batch": Problem(batch=2),
    "DeepSeek-V4": Problem(pool=4, window=8, prefetches=True),
    "all pooled keys": Problem(top_k=None, pool=16, window=8),
    "the loss over all keys": Problem(top_k=None, has_loss=True),
    "a window's mask": Problem(left=20, has_loss=True),
    "not causal": Problem(causal=False),
    "a tree": Problem(NODES, NODES, parents=(-1, 0, 0, 1, 1), has_loss=True),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_without_cp(target, name):
    p = PROBLEMS[name].on(target)
    assert_right([on_rank(None, p)], p)


@pytest.mark.parametrize(("name", "layout"), covering(list(PROBLEMS), LAYOUTS))
def test_on_ranks(ranks, target, name, layout):
    p = PROBLEMS[name].on(target)
    assert_right(ranks.run(4, on_rank, p, layout), p)


def random_problem(seed):
    draw = random.Random(seed)
    size, layout = draw.choice([2, 3, 4, 5, 8]), draw.choice([*LAYOUTS, seed, seed])
    real = [draw.choice([0, 1, 2, 7, 30, 70]) for _ in range(draw.randint(0, 3))] + [3]
    stored = [n + draw.choice([0, 0, 3, 40]) for n in real]
    if layout == "zigzag":
        stored = [n + -n % (2 * size) for n in stored]
    stored[-1] += -sum(stored) % size
    pool, window = draw.choice([1, 1, 1, 2, 5]), draw.choice([None, None, 1, 6])
    p = Problem(
        tuple(real),
        tuple(stored),
        left=draw.choice([None, None, 0, 9]),
        batch=draw.choice([1, 1, 2]),
        top_k=draw.choice([None, 1, 4, 20, 500]),
        pool=pool,
        window=window,
        has_sinks=draw.random() < 0.5,
        has_loss=pool == 1 and not window,
        prefetches=draw.random() < 0.5,
    )
    return size, p, layout


def test_random_problems(threads, request):
    for seed in range(600 if request.config.option.long else 25):
        size, p, layout = random_problem(seed)
        assert_right(threads.run(size, on_rank, p, layout), p)


def messages(place, p, layout):
    """The widths of the rows of each, and the shapes of what is saved."""
    part, saved = Partition(p.mask, place.group, layout), []
    x, dout = local_inputs(p, part)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent, hooks:
        layer(p, part, x)[1].backward(dout)
    widths = [call.args[1].size(-1) for call in sent.call_args_list if call.args[1].dim() == 4]
    return widths, {len(each) for each in saved if each.dim() and each.numel()}


def test_latents_follow_the_index_keys_and_only_own_rows_are_saved(ranks):
    p = Problem(prefetches=True, has_sinks=False)
    wanted = [p.index_dim, p.width, p.width, p.width], {sum(p.stored) // 2}
    assert ranks.run(2, messages, p, "zigzag") == [wanted] * 2


def test_whole_documents_send_nothing(ranks):
    p = Problem((20, 17), (20, 20), has_sinks=False)
    assert ranks.run(2, messages, p, "contiguous") == [([], {20})] * 2


def recomputed(is_reentrant, p, part, x):
    def function(*tensors):
        return layer(p, part, dict(zip(x, tensors, strict=True)))

    return checkpoint(function, *x.values(), use_reentrant=is_reentrant)


def offloaded(p, part, x):
    with torch.autograd.graph.save_on_cpu():
        return layer(p, part, x)


def compiled(p, part, x):
    return torch.compile(layer, fullgraph=CAN_TRACE, backend="aot_eager")(p, part, x)


@pytest.mark.parametrize(
    "function", [partial(recomputed, True), partial(recomputed, False), offloaded, compiled]
)
def test_under_recompute_offloading_and_the_compiler(ranks, target, function):
    p = Problem(has_loss=True, prefetches=True).on(target)
    assert_right(ranks.run(2, on_rank, p, "zigzag", function), p)


def with_heads_split(place, p):
    part = Partition(p.mask)
    x, _ = local_inputs(p, part)
    indexer, found = [x[name] for name in INDEXER], []
    chosen = select_keys(*indexer, part, top_k=p.top_k) if p.top_k else None
    for q, group in (x["q"], None), (x["q"].chunk(place.size, 2)[place.rank], place.group):
        loss = indexer_loss(*indexer, q, x["kv"], chosen, part, tp_group=group)
        found.append([loss, *torch.autograd.grad(loss, indexer)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("top_k", [12, None])
def test_the_loss_covers_the_heads_of_other_ranks(ranks, top_k):
    ranks.run(2, with_heads_split, Problem(heads=4, top_k=top_k))


def with_a_stray(place, p, position):
    """In the last row of rank 1, which is token 101 and sees the tokens 88:102."""
    part = Partition(p.mask, place.group, "contiguous")
    x, _ = local_inputs(p, part)
    chosen = select_keys(*(x[name] for name in INDEXER), part, top_k=4).long()
    chosen[0, -1, 0] = position if place.rank == 1 else -1
    with pytest.raises((ValueError, RuntimeError), match=f"chosen holds {position} for row 50"):
        attend_selected(x["q"], x["kv"], chosen, part, v_dim=5)


@pytest.mark.parametrize("position", [87, 102, -2, 90 + (1 << 32)])
def test_a_key_that_its_row_cannot_see_is_refused_on_every_rank(ranks, position):
    ranks.run(2, with_a_stray, replace(Problem(), real=(88, 14), stored=(88, 14)), position)


def documented(place):
    run_snippet("sparse.md", "select_keys(index_q", cp_group=place.group, device="cpu")


@pytest.mark.cpu
def test_the_assertion_in_the_manual_holds(ranks):
    ranks.run(2, documented)
