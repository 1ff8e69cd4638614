"""`torch.compile(fullgraph=True)` and CUDA graphs."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from te_cp_attention import DotProductAttention

from .cases import (
    COMM_TYPES,
    assemble,
    assert_matches,
    attach,
    case_for,
    local_call,
    module_for,
    results_of,
    strided,
    without_cp,
)
from .features import FEATURES

pytestmark = pytest.mark.fullgraph

PACKS = [
    ((0, 41, 48), (0, 24, 24), (0, 20, 24)),
    ((0, 5, 8), (0, 80, 80), (0, 1, 8)),
    ((0, 96, 96), (0, 0, 0), (0, 0, 0)),
]


def run_compiled(place, cases, target, comm_type, backend="aot_eager", dynamic=None):
    torch._dynamo.reset()
    module, results = module_for(cases[0], target), []
    if place is not None:
        attach(module, cases[0], place, comm_type)
    call = torch.compile(module, fullgraph=True, backend=backend, dynamic=dynamic)
    for case in cases:
        leaves, arguments, dout = local_call(
            case, target, *((place.size, place.rank) if place else ())
        )
        if case.layout == "thd":
            arguments["max_seqlen_q"] = arguments["max_seqlen_kv"] = max(e[2] for e in case.queries)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results.append(results_of(module, case, leaves, arguments, dout, call))
    return results


def check(cases, target, per_rank):
    for number, case in enumerate(cases):
        found = assemble(case, [results[number] for results in per_rank])
        assert_matches(found, case, target, without_cp(case, target))


@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_new_documents_do_not_recompile(ranks, target, comm_type):
    cases = [case_for("thd", queries=pack).on(target) for pack in PACKS]
    check(cases, target, ranks.run(4, run_compiled, cases, target, comm_type))


def test_the_number_of_documents_may_change_too(target):
    packs = ((0, 9, 16),) * 6, PACKS[0], ((0, 90, 96),)
    cases = [case_for("thd", queries=pack).on(target) for pack in packs]
    check(cases, target, [run_compiled(None, cases, target, "auto", dynamic=True)])


@pytest.mark.parametrize(
    ("name", "layout", "comm_type"),
    [
        ("max logit, bias, sinks", "bshd", "a2a"),
        ("post bias, padded cross", "sbhd", "p2p"),
        ("left padding", "sbhd", "a2a"),
        ("alibi", "thd", "all_gather"),
        ("checkpoint", "bshd", "a2a"),
    ],
)
def test_features_compile(ranks, target, name, layout, comm_type):
    cases = [FEATURES[name].case(layout).on(target)]
    check(cases, target, ranks.run(2, run_compiled, cases, target, comm_type))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_inductor(target, layout):
    cases = [case_for(layout, softmax="learnable").on(target)]
    check(cases, target, [run_compiled(None, cases, target, "auto", "inductor")])


def capture(module, leaves, arguments, dout):
    def step():
        out = module(**arguments)
        return out.detach(), *torch.autograd.grad(out, list(leaves.values()), dout)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(
        graph := torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"
    ):
        outputs = step()
    return graph, outputs


def replay_on_new_data(place, case, target, comm_type):
    where = (place.size, place.rank) if place else ()
    module = module_for(case, target)
    if place is not None:
        attach(module, case, place, comm_type)

    def call(query_layer, key_layer, value_layer, **others):
        # Strided inputs are copies of the leaves, so the graph must make them to see new data.
        return module(*strided(query_layer, key_layer, value_layer, case.strides), **others)

    leaves, arguments, dout = local_call(replace(case, seed=1, strides="plain"), target, *where)
    graph, outputs = capture(call, leaves, arguments, dout)
    new_leaves, _, new_dout = local_call(case, target, *where)
    for old, new in zip([*leaves.values(), dout], [*new_leaves.values(), new_dout], strict=True):
        old.data.copy_(new)
    graph.replay()
    found = dict(zip(("out", "dq", "dk", "dv"), (x.double().cpu() for x in outputs), strict=True))
    graph.reset()
    return found | {"out": found["out"].unflatten(-1, (case.heads[0], -1))}


@pytest.mark.gpu
@pytest.mark.parametrize("comm_type", ["no_cp", "p2p", "a2a"])
@pytest.mark.parametrize("window", [None, (9, 0)], ids=str)
def test_dense_attention_replays_in_a_cuda_graph(ranks, target, window, comm_type):
    case = case_for("sbhd", window=window).on(target)
    if comm_type == "no_cp":
        parts = [replay_on_new_data(None, case, target, comm_type)]
    else:
        parts = ranks.run(2, replay_on_new_data, case, target, comm_type)
    assert_matches(assemble(case, parts), case, target, without_cp(case, target))


@pytest.mark.gpu
def test_each_replay_draws_new_dropout(target):
    case = case_for("sbhd").on(target)
    graph, outputs = capture(
        module_for(case, target, attention_dropout=0.3), *local_call(case, target)
    )
    graph.replay()
    first = outputs[0].clone()
    graph.replay()
    assert first.isfinite().all() and not torch.equal(first, outputs[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [case_for("thd"), FEATURES["padding mask"].case("bshd")], ids=["thd", "mask"]
)
def test_capturing_document_boundaries_raises(target, case):
    case = case.on(target)
    with pytest.raises(RuntimeError, match="boundaries of the capture"):
        capture(module_for(case, target), *local_call(case, target))


def test_reseeding_before_backward_keeps_the_dropout_mask(target):
    case = case_for("sbhd").on(target)
    leaves, arguments, _ = local_call(case, target)
    module = module_for(case, target, attention_dropout=0.5, get_rng_state_tracker=SameStream)
    torch._dynamo.reset()
    out = torch.compile(module, fullgraph=True, backend="aot_eager")(**arguments)
    torch.manual_seed(12345)
    out.backward(out.detach())
    # The output is linear in V, through the mask.
    along_v = (leaves["v"].grad.double() * leaves["v"]).sum().item()
    assert along_v == pytest.approx(out.double().square().sum().item(), rel=2e-3)


class SameStream:
    """A stand-in tracker that forks nothing."""

    fork = nullcontext


def test_offsets_overwritten_before_backward_raise():
    q, host = torch.randn(16, 2, 8, requires_grad=True), np.array([0, 4, 16], np.int32)
    module = DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")
    offsets = torch.from_numpy(host)
    torch._dynamo.reset()
    call = torch.compile(module, fullgraph=True, backend="aot_eager")
    out = call(q, q, q, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
    host[1] = 12
    with pytest.raises(RuntimeError, match="overwritten"):
        out.sum().backward()


@pytest.mark.gpu
def test_reduce_overhead_mode(target):
    torch._dynamo.reset()
    cases = [case_for("thd", queries=pack).on(target) for pack in PACKS * 2]
    module = module_for(cases[0], target)
    call = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    for case in cases:
        found = results_of(module, case, *local_call(case, target), call)
        assert_matches(assemble(case, [found]), case, target)
