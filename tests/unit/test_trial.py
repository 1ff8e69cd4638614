"""The trial run: it catches planted faults, passes sound kernels, and disturbs nothing."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from te_cp_attention import DotProductAttention, capture
from te_cp_attention.backends import selection, trial
from te_cp_attention.backends.blockwise import Blockwise
from te_cp_attention.backends.selection import NoKernelError
from te_cp_attention.plan.tile import Tile
from tests.support.cases import (
    assemble,
    assert_matches,
    case_for,
    check_on,
    forget_kernels,
    local_call,
    module_for,
    results_of,
    run_on_rank,
)
from tests.support.features import MORE_KEYS


class StandIn(Blockwise):
    """A stand-in for a library's kernel. It changes what goes into plain torch, or comes out."""

    name, backend, version = "stand-in", "flash", "stand-in 0.1"

    def __init__(self, call=None, partial=None, gradients=None):
        self.changes = [change or (lambda x: x) for change in (call, partial, gradients)]

    def forward(self, q, k, v, call):
        return self.changes[1](super().forward(q, k, v, self.changes[0](call)))

    def backward(self, dout, q, k, v, out, lse, call, state):
        call = self.changes[0](call)
        return self.changes[2](super().backward(dout, q, k, v, out, lse, call, state))


class OwnLse(StandIn):
    def backward(self, dout, q, k, v, out, lse, call, state):
        return super().backward(dout, q, k, v, *self.forward(q, k, v, call)[:2], call, state)


class NewDropout(StandIn):
    def backward(self, dout, q, k, v, out, lse, call, state):
        return super().backward(dout, q, k, v, out, lse, call._replace(seed=99), state)


def with_tile(change):
    return StandIn(call=lambda call: call._replace(tile=change(call.tile)))


def top_left(tile):
    return Tile(tile.rows, tile.keys, None, tile.rows - tile.keys)


def last_row_zeroed(grads):
    grads.dv[-9] = 0
    return grads


def explode(_):
    raise AssertionError("no kernel for this")


WINDOW = {"window": (9, 0)}
LOG_2 = torch.tensor(2.0).log().item()
# The kernel, the options of a case that it gets wrong, and words of the warning.
FAULTS = {
    "ignored window": (with_tile(lambda tile: replace(tile, left=None)), WINDOW, "off by"),
    "window one short": (with_tile(lambda tile: replace(tile, left=tile.left - 1)), WINDOW, "off"),
    "top-left diagonal": (
        with_tile(top_left),
        {"mask": "causal_bottom_right", "keys": MORE_KEYS},
        "off by",
    ),
    "wrong dK": (StandIn(gradients=lambda g: g._replace(dk=1.05 * g.dk)), {}, "dK is off"),
    "one row of dV": (StandIn(gradients=last_row_zeroed), {"mask": "no_mask"}, "dV is off"),
    "LSE in base 2": (StandIn(partial=lambda p: p._replace(lse=p.lse / LOG_2)), {}, "LSE is off"),
    "NaN": (StandIn(gradients=lambda g: g._replace(dq=g.dq * torch.nan)), {}, "dQ is off by inf"),
    "its own LSE in backward": (OwnLse(), {}, "off by"),
    "ignored softcap": (StandIn(lambda c: c._replace(softcap=0)), {"softcap": 50.0}, "off by"),
    "ignored ALiBi": (StandIn(lambda c: c._replace(slopes=None)), {"bias": "alibi"}, "off by"),
    "no bias gradient": (
        StandIn(gradients=lambda g: g._replace(dbias=None)),
        {"bias": "post_scale_bias"},
        "bias's gradient is missing",
    ),
    "an exception": (StandIn(gradients=explode), {}, "AssertionError: no kernel for this"),
}


@pytest.fixture
def prefer(monkeypatch):
    """Put a kernel before all the others."""
    usual = selection.in_order

    def put_first(kernel):
        monkeypatch.setattr(selection, "in_order", lambda request: [kernel, *usual(request)])
        forget_kernels()

    yield put_first
    forget_kernels()


def run(case, target, **options):
    module = module_for(case, target, **options)
    with selection.record_kernels() as kernels:
        return results_of(module, case, *local_call(case, target)) | {"kernels": set(kernels)}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_kernel_is_declined_with_one_warning(prefer, target, name):
    kernel, options, words = FAULTS[name]
    case, target = case_for("bshd", **options).on(target), target._replace(backend="auto")
    prefer(kernel)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, _ = run(case, target), run(replace(case, queries=case.queries[:1] * 2), target)
    (warning,) = [str(w.message) for w in caught if "will not serve" in str(w.message)]
    assert warning.startswith("stand-in (stand-in 0.1) failed its trial") and words in warning
    assert "stand-in" not in found["kernels"]
    assert_matches(assemble(case, [found]), case, target)


@pytest.mark.parametrize("kernel", [StandIn(lambda c: c._replace(dropout=0.0)), NewDropout()])
def test_faulty_dropout_is_declined(prefer, target, kernel):
    prefer(kernel)
    with pytest.warns(UserWarning, match="failed its trial"):
        found = run(case_for("thd").on(target), target, attention_dropout=0.1, backend="auto")
    assert "stand-in" not in found["kernels"]


def test_a_kernel_is_declined_only_for_the_kind_that_it_gets_wrong(prefer, target):
    prefer(FAULTS["ignored window"][0])
    with pytest.warns(UserWarning, match="windowed"):
        run(case_for("thd", **WINDOW).on(target), target, backend="auto")
    assert run(case_for("thd").on(target), target, backend="auto")["kernels"] == {"stand-in"}


def test_a_forced_backend_that_fails_its_trial_raises(prefer):
    prefer(FAULTS["wrong dK"][0])
    q = torch.randn(8, 1, 2, 8, requires_grad=True)
    with (
        pytest.warns(UserWarning),
        pytest.raises(NoKernelError, match=r"stand-in 0\.1\): dK is off"),
    ):
        DotProductAttention(2, 8, backend="flash")(q, q, q)


def faulty_on_rank_1(place, case, target, comm_type):
    kernel, usual = FAULTS["wrong dK"][0] if place.rank == 1 else StandIn(), selection.in_order
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setattr(selection, "in_order", lambda request: [kernel, *usual(request)])
        forget_kernels()
        try:
            found = run_on_rank(place, case, target._replace(backend="auto"), comm_type)
        finally:
            forget_kernels()
    assert ("stand-in" in found["kernels"]) == (place.rank != 1)
    return found


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
def test_ranks_may_end_on_different_kernels(ranks, target, comm_type):
    assert len(check_on(ranks, case_for("thd"), target, comm_type, 2, faulty_on_rank_1)) > 1


SURROUNDINGS = {
    "plain": lambda module, q: module(q, q, q),
    "autocast": lambda module, q: torch.autocast(q.device.type)(module)(q, q, q),
    "checkpoint": lambda module, q: checkpoint(module, q, q, q, use_reentrant=False),
    "reentrant": lambda module, q: checkpoint(module, q, q, q, use_reentrant=True),
    "compiled": lambda module, q: torch.compile(module, backend="aot_eager")(q, q, q),
    "inference": lambda module, q: torch.inference_mode()(module)(q, q, q),
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_a_first_call_is_like_the_second_in_results_and_generators(target, name):
    torch._dynamo.reset()
    forget_kernels()
    module, runs = DotProductAttention(2, target.dim, attention_dropout=0.2), []
    for _ in range(2):
        torch.manual_seed(0)
        q = torch.randn(32, 1, 2, target.dim, device=target.device, dtype=target.dtype)
        out = SURROUNDINGS[name](module, q.requires_grad_())
        if out.requires_grad:
            out.sum().backward()
        runs.append((out, q.grad, torch.rand(4), torch.rand(4, device=target.device)))
        assert trial.verdicts and all(verdict.passed for verdict in trial.verdicts.values())
    torch.testing.assert_close(*runs)


def test_new_lengths_and_head_counts_are_not_new_kinds(monkeypatch):
    def call(tokens, batch, heads):
        q = torch.randn(tokens, batch, heads, 8)
        DotProductAttention(heads, 8)(q, q, q)

    call(8, 1, 2)
    monkeypatch.setattr(trial, "_judge", lambda *_: pytest.fail("a second trial"))
    call(24, 3, 5)


def test_no_trial_runs_in_a_capture(monkeypatch):
    forget_kernels()
    monkeypatch.setattr(capture, "is_capturing", lambda: True)
    q = torch.randn(8, 1, 2, 8)
    with pytest.raises(RuntimeError, match="before capturing"):
        DotProductAttention(2, 8)(q, q, q)
    assert not trial.verdicts


def test_running_out_of_memory_is_not_held_against_a_kernel(prefer):
    def run_out(_):
        raise torch.cuda.OutOfMemoryError

    prefer(StandIn(partial=run_out))
    q = torch.randn(8, 1, 2, 8)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        DotProductAttention(2, 8)(q, q, q)
    assert not trial.verdicts
