"""The interval-mask kernel, as far as a CPU can show it. `tests/gpu` runs the real one."""

import gc
import random
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from te_cp_attention import Mask, attend
from te_cp_attention.adapters import cudnn, cudnn_intervals
from te_cp_attention.backends import blockwise, intervals, launch, selection, trial
from te_cp_attention.backends.blockwise import BLOCKWISE
from te_cp_attention.backends.hardware import Hardware, hardware_of
from te_cp_attention.backends.intervals import CUDNN_INTERVALS, SWITCH, interval_ends
from te_cp_attention.backends.protocol import Call, Request, Traits
from te_cp_attention.plan.planner import plan
from te_cp_attention.plan.problem import Placement, Tensors
from te_cp_attention.plan.runs import Rows, exclusive_sum
from te_cp_attention.plan.tile import Segments, Shape, Tile
from te_cp_attention.runtime.plans import problem_of
from tests.support import oracle
from tests.support.cases import COMM_TYPES, Target, fresh_plans
from tests.support.patterns import KINDS, PATTERNS, named
from tests.support.tasks import assert_right, on_rank, task_for

ON_CPU = Traits(hardware_of(torch.device("cpu")), torch.float32, 16, 16)
ON_HOPPER = Traits(Hardware("cuda", (9, 0)), torch.bfloat16, 128, 128)
PACK = Request(ON_HOPPER, Shape(900, 900, 7, varlen=True, causal=True), 1, 32, 8)


def seen_under(ends, keys):
    """`[rows, keys]`. Each end that a key has reached switches it between seen and hidden."""
    return (torch.arange(keys) >= torch.as_tensor(ends)[..., None]).sum(0) % 2 == 0


class StandInPlan:
    """A stand-in for the adapter's plan: plain torch under the dense mask of the same ends."""

    def __init__(self, ends, q, k, v, with_backward):
        self.seen = seen_under(ends, k.size(1)).view(q.size(0), 1, q.size(1), -1)
        self.with_backward, self.tables = with_backward, []

    def forward(self, q, k, v, scale):
        lse = oracle.scores_of(q, k, self.seen, scale).logsumexp(3)
        return oracle.attention(q, k, v, self.seen, scale)[0], lse

    @torch.enable_grad()
    def backward(self, dout, q, k, v, out, lse, scale, deterministic):
        assert self.with_backward and lse.stride(2) == 1
        q, k, v = leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        weights = (oracle.scores_of(q, k, self.seen, scale) - lse[..., None]).exp()
        values = v.repeat_interleave(q.size(2) // v.size(2), 2)
        share = torch.einsum("bhqk,bkhd->bqhd", weights, values)
        return torch.autograd.grad(share - weights.sum(3).mT[..., None] * out, leaves, dout)


@pytest.fixture(autouse=True)
def afresh():
    cudnn_intervals._imported.cache_clear()
    selection.forget_choices()
    yield
    cudnn_intervals._imported.cache_clear()
    selection.forget_choices()


@pytest.fixture
def plans(monkeypatch):
    """Weak references to the stand-in plans that were made."""
    made = []

    def make(*arguments):
        made.append(weakref.ref(plan := StandInPlan(*arguments)))
        return plan

    monkeypatch.setattr(cudnn_intervals, "Plan", make)
    return made


@pytest.mark.parametrize("band", [(None, None), (None, 0), (0, 0), (4, 0), (3, 2), (None, 5)])
@pytest.mark.parametrize(("sequences", "batch"), [(1, 1), (1, 3), (6, 1)])
def test_the_ends_give_the_dense_mask(band, sequences, batch):
    for rng in map(np.random.default_rng, range(20)):
        rows, keys = rng.integers(1, 12, (2, sequences))
        keys = keys if band[1] is None else np.maximum(rows, keys)
        parts = Segments(exclusive_sum(rows)[:-1], rows, exclusive_sum(keys)[:-1], keys)
        tile = Tile(int(rows.sum()), int(keys.sum()), *band, parts if sequences > 1 else None)
        sides = (oracle.tokens_of([[(0, n, n) for n in x.tolist()]] * batch) for x in (rows, keys))
        wanted = oracle.visible(*sides, [-1 if side is None else side for side in band], True)
        ends = interval_ends(tile, batch)
        assert torch.equal(seen_under(ends, tile.keys), wanted.flatten(0, 1))
        # The library refuses any others.
        assert ends.dtype == np.int32 and ends.flags.c_contiguous
        assert (np.diff(ends, axis=0, prepend=0, append=tile.keys) >= 0).all()


@pytest.mark.parametrize("dims", [(16, 16), (24, 8)])
def test_one_trial_serves_every_tile(plans, dims):
    traits = ON_CPU._replace(qk_dim=dims[0], v_dim=dims[1])
    for shape in PACK.shape, Shape(5, 9), Shape(5, 9, 2, True, windowed=True, square=False):
        assert trial.verdict_on(CUDNN_INTERVALS, Request(traits, shape, 1, 8, 2)).passed
    assert len(plans) == 1


def test_a_tile_has_one_plan_for_as_long_as_it_lives(plans):
    tile = Tile(20, 20, None, 0, Segments(*np.array([[0, 12], [9, 8]] * 2)))
    call, padding = Call(tile, ON_CPU, 0.3), slice(9, 12)
    for _ in range(3):
        q, k, v, dout = inputs = torch.randn(4, 20, 1, 2, 16)
        inputs[:, padding] = torch.nan
        out, lse, *_ = launch.forward(CUDNN_INTERVALS, q, k, v, call)
        for x in out, *launch.backward(CUDNN_INTERVALS, dout, q, k, v, out, lse, call)[:3]:
            assert x.isfinite().all() and not x[padding].any()
    (plan,) = plans
    assert plan() is not None
    del tile, call
    gc.collect()
    assert plan() is None


@pytest.mark.parametrize("kernel", [CUDNN_INTERVALS, BLOCKWISE], ids=lambda kernel: kernel.name)
def test_irregular_tiles_match_the_oracle(monkeypatch, plans, threads, kernel):
    """Plain torch takes them if the interval kernel fails its trial for some ratio of heads."""
    monkeypatch.setattr("te_cp_attention.runtime.plans.takes_irregular_tiles", lambda *_: True)
    monkeypatch.setattr(selection, "in_order", lambda _: [kernel])
    monkeypatch.setattr(kernel, "why_not", lambda _: [])
    monkeypatch.setattr(blockwise, "CPU_BLOCK_SCORES", 1)
    with fresh_plans(), mock.patch.object(kernel, "forward", wraps=kernel.forward) as forward:
        for rng in map(random.Random, range(15)):
            size, layout = rng.choice([1, 2, 3]), rng.choice(["contiguous", "balanced"])
            task = task_for(*rng.choice(PATTERNS)(rng, 60), layout, size, batch=rng.randint(1, 2))
            parts = threads.run(size, on_rank, task, Target(), rng.choice(COMM_TYPES))
            assert_right(parts, task, Target())
    assert any(call.args[3].tile.irregular for call in forward.call_args_list)


def test_an_irregular_tile_that_its_kernel_declines_raises_on_no_rank(monkeypatch, threads):
    """Ulysses may change the ratio of heads, and the new ratio's trial may fail on one rank."""
    monkeypatch.setattr("te_cp_attention.runtime.plans.takes_irregular_tiles", lambda *_: True)
    task, target = task_for(*named("spans", 1), "balanced", 4), Target(backend="fused")
    with fresh_plans(), pytest.warns(UserWarning, match="falls back to torch-blockwise"):
        assert_right(threads.run(4, on_rank, task, target, "a2a"), task, target)


@pytest.mark.parametrize("kind", KINDS)
def test_no_block_of_the_kernel_has_two_documents(kind):
    mask = named(kind, 9)[0].contents
    problem = problem_of(mask, "balanced", 2, Tensors(1, 1, 1, 8, 8, irregular=True))
    for call in plan(problem, Placement(1, "all_gather")).calls:
        _, *sides = call.tile.in_blocks or (
            None,
            Rows.range(0, call.tile.rows),
            Rows.range(0, call.tile.keys),
        )
        for side, taken, locate in zip(sides, (call.rows, call.keys), call.locate, strict=True):
            (places,) = (side.index >= 0).nonzero()
            tokens = locate()[taken.index[side.index[places]]]
            documents = mask.query_offsets.searchsorted(tokens, "right")
            assert len(set(zip(places // 128, documents, strict=True))) == len(set(places // 128))


def test_documents_that_are_given_as_intervals_get_blocks_of_their_own():
    query = np.arange(512)[None]
    start, stop = np.where(query < 200, 0, 200), np.minimum(query - query % 8 + 8, 512)
    problem = problem_of(
        Mask.intervals(start, stop).contents, "zigzag", 1, Tensors(1, 1, 1, 8, 8, irregular=True)
    )
    (call,) = plan(problem, Placement()).calls
    for side in call.tile.in_blocks[1:]:
        assert side.index[199] == 199 and (side.index[200:256] < 0).all() and side.index[256] == 200


def test_plain_documents_do_not_ask_for_the_kernel():
    q = torch.randn(16, 1, 8)
    with fresh_plans(), mock.patch("te_cp_attention.runtime.plans.takes_irregular_tiles") as asked:
        asked.return_value = False
        attend(q, q, q, Mask.documents([0, 5, 16]))
        assert not asked.called
        attend(q, q, q, Mask.documents([0, 5, 16], spans=[(6, 9)]))
        assert asked.called


def test_no_kernel_of_bands_takes_an_irregular_tile():
    request = PACK._replace(shape=Shape(9, 9, varlen=True, irregular=True))
    kernels = set(selection.in_order(request)) - {CUDNN_INTERVALS, BLOCKWISE}
    assert all("it needs a band" in selection.known_objections(x, request) for x in kernels)


def chosen(request):
    selection.forget_choices()
    return selection.require_kernel(request, selection.allowed_by("fused")).name


def test_it_takes_irregular_tiles_unless_switched_off_and_bands_if_switched_on(monkeypatch):
    monkeypatch.setattr(cudnn, "versions", lambda: cudnn.Versions("stand-in", 91900))
    monkeypatch.setattr(cudnn_intervals, "why_unavailable", lambda: None)
    monkeypatch.setenv(SWITCH, "0")
    assert not selection.takes_irregular_tiles(ON_HOPPER, 32, 8, selection.Allowed())
    monkeypatch.delenv(SWITCH)
    assert chosen(PACK) == "cudnn"
    assert selection.takes_irregular_tiles(ON_HOPPER, 32, 8, selection.Allowed())
    monkeypatch.setenv(SWITCH, "1")
    assert not selection.takes_irregular_tiles(ON_HOPPER, 32, 8, selection.allowed_by("flash"))
    assert chosen(PACK) == "cudnn-intervals"
    assert chosen(PACK._replace(traits=ON_HOPPER._replace(dropout=True))) == "cudnn"
    assert chosen(PACK._replace(shape=Shape(900, 900, causal=True))) == "cudnn"
    assert intervals.is_fastest(PACK._replace(shape=Shape(1, 1, varlen=True)))


@pytest.mark.parametrize(
    ("frontend", "reason"),
    [
        ("1.18.0", "it needs nvidia-cudnn-frontend 1.33.0 to 1.35.1, not 1.18.0"),
        ("1.36.0", "it needs nvidia-cudnn-frontend 1.33.0 to 1.35.1, not 1.36.0"),
        ("1.34.0", "cudnn.flex_attention cannot be loaded (ModuleNotFoundError"),
        ("1.35.1", "cudnn.flex_attention cannot be loaded (ModuleNotFoundError"),
    ],
)
def test_without_the_library_packs_stay_on_the_ragged_graphs(monkeypatch, frontend, reason):
    monkeypatch.setenv(SWITCH, "1")
    monkeypatch.setattr(cudnn, "versions", lambda: cudnn.Versions(frontend, 91900))
    monkeypatch.setitem(sys.modules, "cudnn.flex_attention.plan.builder", None)
    (objection,) = CUDNN_INTERVALS.why_not(PACK)
    assert objection.startswith(reason)
    assert chosen(PACK) == "cudnn"
