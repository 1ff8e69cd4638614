"""Dropout: recover the mask with one-hot values, then hold both passes to that mask."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from te_cp_attention.backends.selection import record_kernels
from te_cp_attention.runtime.tracing import CAN_TRACE
from tests.support import oracle
from tests.support.cases import (
    COMM_TYPES,
    Case,
    assemble,
    attach,
    case_for,
    in_layout,
    inputs_of,
    local_call,
    module_for,
    results_of,
    tokens_in,
)
from tests.support.features import FAST_KERNELS, RIGHT_PADDED, UNPADDED
from tests.support.sweeps import covering

RATE = 0.25
CASES = {
    "dense": case_for("sbhd"),
    "packed": case_for("thd"),
    "window": case_for("bshd", window=(9, 0)),
    "packed window": case_for("thd", window=(9, 0)),
    "padded": case_for("bshd", "padding", queries=RIGHT_PADDED),
    "balanced": case_for("thd", queries=UNPADDED, shards="balanced"),
}


def prepare(place, case, target, comm_type, **options):
    module = module_for(case, target, attention_dropout=RATE, **options)
    if place is None:
        return module, local_call(case, target)
    return attach(module, case, place, comm_type), local_call(case, target, place.size, place.rank)


def weights_and_results(place, case, target, comm_type, how="plain"):
    module, (leaves, arguments, dout) = prepare(place, case, target, comm_type)
    call = module
    if how == "recompute":

        def call(**arguments):
            return checkpoint(lambda q: module(**arguments | {"query_layer": q}),
                              arguments["query_layer"], use_reentrant=False)  # fmt: skip

    elif how == "compiled":
        call = torch.compile(module, fullgraph=CAN_TRACE, backend="aot_eager")
    arguments["checkpoint_core_attention"] = how == "checkpoint_core_attention"
    keys, dim = inputs_of(case, target)["k"].size(1), case.dims[1]
    held = case.held_by(1, *((place.size, place.rank) if place else (1, 0))).to(target.device)
    weights = []
    for first in range(0, keys, dim):
        one_hot = held[:, None] == torch.arange(first, first + dim, device=target.device)
        v = one_hot[None, :, None].expand(
            inputs_of(case, target)["k"].size(0), -1, case.heads[1], -1
        )
        v = in_layout(v, case.layout).to(target.dtype).contiguous().requires_grad_()
        torch.manual_seed(7)
        out = call(**arguments | {"value_layer": v})
        weights.append(out.detach().unflatten(-1, (case.heads[0], dim)))
    torch.manual_seed(7)
    with record_kernels() as kernels:
        results = results_of(module, case, leaves, arguments, dout, call)
    return results | {"weights": torch.cat(weights, -1)[..., :keys].cpu(), "kernels": set(kernels)}


def check_dropout(case, target, parts):
    found, x = assemble(case, parts), inputs_of(case, target)
    window = case.window or (-1, 0 if "causal" in case.mask else -1)
    seen = oracle.visible(*tokens_in(case, "cpu"), window, False)[:, None]
    kept = found["weights"].permute(0, 2, 1, 3) != 0
    assert not (kept & ~seen).any()
    assert kept.sum() / (seen.sum() * case.heads[0]) == pytest.approx(1 - RATE, abs=0.03)
    q, k, v = (x[name].double().cpu().requires_grad_() for name in "qkv")
    out, _ = oracle.attention(q, k, v, seen, keep=kept.double() / (1 - RATE))
    wanted = out, *torch.autograd.grad(out, (q, k, v), x["dout"].double().cpu())
    for name, value in zip(("out", "dq", "dk", "dv"), wanted, strict=True):
        error = (found[name] - value).norm() / value.norm()
        assert (
            error < (1.5 if target.dtype.itemsize == 2 else 20) * torch.finfo(target.dtype).eps
        ), name
    if target.device == "cuda":
        assert found["kernels"] <= FAST_KERNELS


@pytest.mark.parametrize("name", CASES)
def test_backward_uses_the_mask_of_forward(target, name):
    case = CASES[name].on(target)
    check_dropout(case, target, [weights_and_results(None, case, target, "auto")])


@pytest.mark.parametrize(("name", "comm_type"), covering(CASES, COMM_TYPES, each=2))
def test_backward_uses_the_mask_of_forward_under_cp(ranks, target, name, comm_type):
    case = CASES[name].on(target)
    check_dropout(case, target, ranks.run(4, weights_and_results, case, target, comm_type))


@pytest.mark.parametrize("how", ["recompute", "checkpoint_core_attention", "compiled"])
@pytest.mark.parametrize(("name", "comm_type"), [("dense", "a2a"), ("packed window", "p2p")])
def test_a_second_forward_replays_the_mask(ranks, target, name, comm_type, how):
    case = CASES[name].on(target)
    check_dropout(case, target, ranks.run(2, weights_and_results, case, target, comm_type, how))


def on_equal_inputs(place, target, comm_type):
    """With equal scores everywhere, the output shows nothing but the dropout mask."""
    case = Case("bshd", "no_mask", heads=(4, 4)).on(target)
    module, (leaves, _, _) = prepare(place, case, target, comm_type)
    ones = torch.ones_like(leaves["q"])
    torch.manual_seed(7)
    return module(0 * ones, ones, ones).unflatten(2, (4, -1))[..., 0].cpu()


@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_ranks_with_one_seed_draw_different_masks(ranks, target, comm_type):
    counts = torch.stack(ranks.run(4, on_equal_inputs, target, comm_type))
    per_rank_and_head = counts.permute(0, 3, 1, 2).reshape(16, -1)
    assert len(per_rank_and_head.unique(dim=0)) == 16


class StandInTracker:
    """Has the `fork` of Megatron's RNG tracker; Megatron's tests use the real one."""

    def __init__(self, device, seed):
        self.generator = (
            torch.cuda.default_generators[0] if device == "cuda" else torch.default_generator
        )
        self.state = torch.Generator(device).manual_seed(seed).get_state()

    @contextmanager
    def fork(self):
        outer = self.generator.get_state()
        self.generator.set_state(self.state)
        yield
        self.state = self.generator.get_state()
        self.generator.set_state(outer)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_tracker_is_used_unless_sequence_parallel(target, sequence_parallel):
    case = CASES["dense"].on(target)

    def two_calls(tracker_seed, default_seed):
        tracker = StandInTracker(target.device, tracker_seed)
        options = {"get_rng_state_tracker": lambda: tracker, "sequence_parallel": sequence_parallel}
        module, (_, arguments, _) = prepare(None, case, target, "auto", **options)
        torch.manual_seed(default_seed)
        return torch.stack([module(**arguments), module(**arguments)])

    first = two_calls(1, 1)
    assert not torch.equal(first[0], first[1])
    assert torch.equal(first, two_calls(1, 2)) != sequence_parallel
    assert torch.equal(first, two_calls(2, 1)) == sequence_parallel


def test_evaluation_drops_nothing(target):
    case = CASES["dense"].on(target)
    module, (_, arguments, _) = prepare(None, case, target, "auto")
    assert torch.equal(module.eval()(**arguments), module_for(case, target)(**arguments))
