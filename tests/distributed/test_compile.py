"""`torch.compile(fullgraph=True)`."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from te_cp_attention import DotProductAttention
from tests.support.cases import (
    COMM_TYPES,
    assemble,
    assert_matches,
    attach,
    case_for,
    local_call,
    module_for,
    results_of,
    without_cp,
)
from tests.support.features import FEATURES
from tests.support.sweeps import long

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


@pytest.mark.parametrize("comm_type", [t if t == "a2a+p2p" else long(t) for t in COMM_TYPES])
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


def test_offsets_overwritten_before_backward_change_no_gradient():
    q, host = torch.randn(16, 2, 8, requires_grad=True), np.array([0, 4, 16], np.int32)
    module = DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")
    offsets = torch.from_numpy(host)
    torch._dynamo.reset()
    call = torch.compile(module, fullgraph=True, backend="aot_eager")
    out = call(q, q, q, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
    wanted = torch.autograd.grad(module(q, q, q, None, None, offsets, offsets).sum(), q)
    host[1] = 12
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), wanted)
