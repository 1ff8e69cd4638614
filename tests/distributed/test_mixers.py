"""`convolve` and `recur` give each document's own results, wherever its tokens lie."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from te_cp_attention import Mask, Partition
from tests.support.mixers import (
    KINDS,
    RECURRENCES,
    Problem,
    assert_right,
    local_inputs,
    mixed,
    on_rank,
)
from tests.support.snippets import run_snippet
from tests.support.sweeps import covering

LAYOUTS = "balanced", "zigzag", "contiguous"
STATES, HEADS = {"strategy": "states"}, {"strategy": "heads"}


def by_states(kind):
    return None if kind == "convolution" else STATES


@pytest.mark.parametrize("kind", KINDS)
def test_without_cp_no_state_crosses_a_document(target, kind):
    p = Problem(kind).on(target)
    assert_right([on_rank(None, p)], p)


@pytest.mark.parametrize(("kind", "layout"), covering(KINDS, LAYOUTS))
def test_states_pass_between_ranks(ranks, target, kind, layout):
    p = Problem(kind).on(target)
    assert_right(ranks.run(4, on_rank, p, layout, by_states(kind)), p)


@pytest.mark.parametrize(("kind", "size"), covering(RECURRENCES, [2, 4]))
def test_heads_are_traded(ranks, target, kind, size):
    p = Problem(kind).on(target)
    assert_right(ranks.run(size, on_rank, p, "zigzag", HEADS), p)


def random_problem(seed):
    draw = random.Random(seed)
    size, kind = draw.choice([2, 3, 4, 5, 8]), draw.choice(KINDS)
    real = [draw.choice([0, 1, 2, 7, 30, 70]) for _ in range(draw.randint(0, 3))] + [3]
    layout = draw.choice([*LAYOUTS, seed, seed])
    stored = [n + draw.choice([0, 0, 3, 40]) for n in real]
    if layout == "zigzag":
        stored = [n + -n % (2 * size) for n in stored]
    stored[-1] += -sum(stored) % size
    key_heads = draw.randint(1, 3)
    p = Problem(
        kind,
        tuple(real),
        tuple(stored),
        batch=draw.choice([1, 1, 2]),
        key_heads=key_heads,
        heads=key_heads * draw.randint(1, 3),
        key_dim=draw.choice([1, 3, 4]),
        value_dim=draw.choice([1, 3]),
        normalize=draw.random() < 0.5,
        width=draw.choice([1, 2, 4, 7]),
        dilation=draw.choice([1, 1, 3, 20]),
        activation=draw.choice([None, "silu"]),
        has_bias=draw.random() < 0.5,
    )
    options = {"strategy": draw.choice(["auto", "states", "states", "heads"])}
    return size, p, layout, None if kind == "convolution" else options


@pytest.mark.cpu
def test_random_problems(threads, request):
    """They have pieces of one row, ranks with only padding, and fewer heads than ranks."""
    for seed in range(request.config.option.trials):
        size, p, layout, options = random_problem(seed)
        assert_right(threads.run(size, on_rank, p, layout, options), p)


def bytes_sent(place, p, layout, options=None):
    options = (options or {}) | {"check_ranks": False}
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sending:
        on_rank(place, p, layout, options)
    return sum(call.args[1].nbytes for call in sending.call_args_list)


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["gated delta", "convolution"])
def test_whole_documents_send_nothing(ranks, kind):
    p = Problem(kind, (8, 5, 8, 8), (8,) * 4)
    assert ranks.run(4, bytes_sent, p, "contiguous") == [0] * 4


@pytest.mark.cpu
@pytest.mark.parametrize(("lengths", "better"), [((8,) * 8, HEADS), ((256,), STATES)])
def test_the_strategy_that_sends_less_is_chosen(ranks, lengths, better):
    p = Problem("gated delta", lengths, lengths, heads=4, key_heads=2, dtype=torch.float32)
    sent = [ranks.run(2, bytes_sent, p, "zigzag", each) for each in (None, better, STATES, HEADS)]
    assert sent[0] == sent[1] and max(sent[0]) == min(map(max, sent[2:])) < max(map(max, sent[2:]))


def recomputed(how, p, part, x, **options):
    def function(*tensors):
        return mixed(p, part, dict(zip(x, tensors, strict=True)), **options)

    if how != "selective":
        return checkpoint(function, *x.values(), use_reentrant=how == "reentrant")
    contexts = torch.utils.checkpoint.create_selective_checkpoint_contexts
    saving_ours = partial(contexts, [torch.ops.te_cp_attention.mix.default])
    return checkpoint(function, *x.values(), use_reentrant=False, context_fn=saving_ours)


def compiled(backend, p, part, x, **options):
    torch._dynamo.reset()
    function = torch.compile(mixed, fullgraph=True, backend=backend)
    return function(p, part, x, **options)


def offloaded(p, part, x, **options):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return mixed(p, part, x, **options)


CALLS = [("gated delta", STATES), ("mamba2", HEADS), ("convolution", None)]
WRAPPERS = [partial(recomputed, how) for how in ("reentrant", "plain", "selective")] + [offloaded]


@pytest.mark.parametrize(("kind", "options", "function"), covering(CALLS, WRAPPERS, 2))
def test_under_recompute_and_offloading(ranks, target, kind, options, function):
    if "selective" in getattr(function, "args", ()) and torch.__version__ < "2.5":
        pytest.skip("needs torch 2.5")
    p = Problem(kind).on(target)
    assert_right(ranks.run(2, on_rank, p, "zigzag", options, function), p)


def in_one_graph(place, problems, options):
    torch._dynamo.reset()
    graph = torch.compile(partial(mixed, problems[0]), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        return [
            on_rank(place, p, "balanced", options, lambda _, *x, **more: graph(*x, **more))
            for p in problems
        ]


@pytest.mark.fullgraph
@pytest.mark.parametrize(("kind", "options"), CALLS)
def test_new_documents_do_not_recompile(ranks, target, kind, options):
    problems = [Problem(kind).on(target), Problem(kind, (30, 170), (36, 180)).on(target)]
    per_rank = ranks.run(2, in_one_graph, problems, options)
    for number, p in enumerate(problems):
        assert_right([results[number] for results in per_rank], p)


@pytest.mark.long
@pytest.mark.fullgraph
@pytest.mark.parametrize(("kind", "options"), CALLS)
def test_under_inductor(ranks, target, kind, options):
    p = Problem(kind, batch=2).on(target)
    assert_right(ranks.run(2, on_rank, p, "zigzag", options, partial(compiled, "inductor")), p)


class Convolution(torch.nn.Module):
    def __init__(self, p, weight, bias):
        super().__init__()
        self.p, self.weight, self.bias = p, torch.nn.Parameter(weight), torch.nn.Parameter(bias)

    def forward(self, x, part):
        return mixed(self.p, part, {"x": x, "weight": self.weight, "bias": self.bias}).clone()


def under_fsdp(place, p):
    from torch.distributed.fsdp import fully_shard

    part = Partition(p.mask, place.group)
    x, dout = local_inputs(p, part)
    module = Convolution(p, x["weight"], x["bias"])
    mesh = DeviceMesh.from_group(place.group, p.device)
    out = fully_shard(module, mesh=mesh, reshard_after_forward=True)(x["x"], part)
    out.backward(dout)
    # FSDP takes the mean of the ranks' shares, so the sum of what all ranks hold is the whole.
    weights = {name: each.grad.full_tensor().cpu() for name, each in module.named_parameters()}
    return part.indices, {"out": out.detach().cpu(), "x": x["x"].grad.cpu()} | weights


@pytest.mark.cpu
@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6")
def test_fsdp_may_free_the_weights_between_the_passes(ranks):
    p = Problem("convolution")
    assert_right(ranks.run(2, under_fsdp, p), p)


def with_one_change(place, p, other, options):
    try:
        on_rank(place, other if place.rank else p, "zigzag", options)
    except RuntimeError as error:
        return str(error)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("kind", "change", "fact"),
    [
        ("gated delta", {"real": (140, 1, 9, 0, 20)}, "mask"),
        ("gated delta", {"kind": "mamba2"}, "is_delta_rule"),
        ("gated delta", {"kind": "convolution"}, "function"),
        ("convolution", {"dilation": 2}, "dilation"),
    ],
)
def test_ranks_that_disagree_raise(ranks, kind, change, fact):
    p = Problem(kind)
    for message in ranks.run(2, with_one_change, p, replace(p, **change), None):
        assert "ranks disagree" in message and f"  {fact}: " in message


def with_only_one_gradient(place, p, name):
    part = Partition(p.mask, place.group, "zigzag")
    x, dout = local_inputs(p, part)
    x = {each: t if each == name else t.detach() for each, t in x.items()}
    mixed(p, part, x).backward(dout)
    return x[name].grad, on_rank(place, p, "zigzag")[1][name]


@pytest.mark.cpu
@pytest.mark.parametrize(("kind", "name"), [("kda", "beta"), ("convolution", "weight")])
def test_frozen_operands_change_no_other_gradient(ranks, kind, name):
    for alone, among_all in ranks.run(2, with_only_one_gradient, Problem(kind), name):
        assert alone.equal(among_all)


@pytest.mark.parametrize("kind", ["gated delta", "convolution"])
def test_a_mask_and_rows_without_a_batch_serve_too(target, kind):
    p = Problem(kind).on(target)

    def function(p, part, x):
        assert isinstance(part.mask, Mask)
        return mixed(p, part.mask, {n: t.squeeze(0) for n, t in x.items()})[None]

    assert_right([on_rank(None, p, function=function)], p)


def documented(place):
    run_snippet("hybrids.md", "convolve(x", cp_group=place.group, device="cpu")


@pytest.mark.cpu
def test_the_assertion_in_the_manual_holds(ranks):
    ranks.run(2, documented)
