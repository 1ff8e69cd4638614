"""A pass that is played from a tape gives what it would have computed, or is not played at all."""

from dataclasses import fields, replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from te_cp_attention import tape
from te_cp_attention.backends.tile import Tile
from te_cp_attention.indexing import DeviceArray, Rows
from te_cp_attention.parallel import executor, plan, planner
from tests.support.cases import (
    COMM_TYPES,
    Case,
    assemble,
    assert_matches,
    case_for,
    check_on,
    fresh_plans,
    local_call,
    module_for,
    run_on_rank,
    run_taped,
)
from tests.support.features import FEATURES

LAID_OUT = [(name, layout) for name, feature in FEATURES.items() for layout in feature.layouts]


@pytest.mark.parametrize(("name", "layout"), LAID_OUT)
def test_every_feature_plays_on_real_ranks(ranks, target, name, layout):
    comm_type = COMM_TYPES[LAID_OUT.index((name, layout)) % len(COMM_TYPES)]
    check_on(ranks, FEATURES[name].case(layout), target, comm_type, run=run_taped)


def pack_of(*rooms, padding=0, **options):
    queries = tuple((0, 8 * room - padding, 8 * room) for room in rooms)
    return Case("thd", queries=queries, heads=(8, 4), seed=rooms[0], **options)


@pytest.fixture(
    params=[(1, 1), (4, 1), (4, 2), (2, 2)], ids=["no CP", "whole", "documents", "heads"]
)
def size(request, monkeypatch):
    """The CP size, of a relayout in waves of these kinds."""
    size, waves = request.param
    monkeypatch.setattr(planner, "choose_strategy", lambda _, at: plan.Strategy(at.size, 1, waves))
    tape.forget()
    with fresh_plans():
        yield size


@pytest.mark.parametrize("options", [{}, {"mask": "no_mask"}, {"softmax": "learnable"}], ids=str)
def test_a_new_pack_plays_the_tapes_of_another(threads, target, size, options):
    first, second = pack_of(2, 9, 1, 6, 3, 11, **options), pack_of(1, 4, 13, 5, 2, 3, 4, **options)
    check_on(threads, second, target, "a2a", size, partial(run_taped, recorded=first.on(target)))


def after(earlier, place, case, target, comm_type):
    for _ in range(3):
        run_on_rank(place, earlier, target, comm_type)
    return run_on_rank(place, case, target, comm_type)


@pytest.mark.parametrize(
    "change",
    [
        {"padding": 3},
        {"window": (9, 0)},
        {"mask": "no_mask"},
        {"scale": 0.01},
        {"strides": "fused"},
    ],
    ids=str,
)
@pytest.mark.parametrize("changed_first", [False, True])
def test_a_pack_of_the_same_size_is_not_mistaken_for_another(
    threads, target, size, change, changed_first
):
    packs = [pack_of(2, 9, 1, 6, 3, 11), pack_of(1, 4, 13, 5, 2, 3, 4, **change)]
    earlier, case = packs[::-1] if changed_first else packs
    check_on(threads, case, target, "a2a", size, partial(after, earlier.on(target)))


def test_the_outline_knows_every_field_of_a_plan():
    """A new field must enter `outline._outline` if the executor reads it."""
    kinds = plan.Plan, plan.Wave, plan.Move, plan.Schedule, plan.Stage, plan.PlannedCall, Tile, Rows
    assert [len(fields(kind)) for kind in kinds] == [4, 6, 4, 4, 2, 4, 6, 5]


class Counted:
    """Runs `work` through its tapes, and counts how often Python did the work."""

    def __init__(self, work):
        self.work, self.runs = work, 0

    def __call__(self, *inputs):
        def counted():
            self.runs += 1
            return self.work(*inputs)

        return tape.run(self, "kind", inputs, counted)


def combine(a, b):
    total = a.new_empty(a.shape).copy_(a)
    total[1:] += b[:-1]
    return total.T, a


def test_results_are_fresh_and_follow_the_inputs(target):
    taped = Counted(combine)
    inputs = [[torch.randn(4, 3, device=target.device) for _ in range(2)] for _ in range(5)]
    results = [taped(*pair) for pair in inputs]
    assert taped.runs == 2
    for pair, (total, same) in zip(inputs, results, strict=True):
        assert torch.equal(total, combine(*pair)[0]) and same is pair[0]


def test_strides_offsets_and_shared_storage_each_get_their_own_tape(target):
    taped = Counted(combine)
    for _ in range(4):
        x, y = (torch.randn(8, 8, device=target.device) for _ in range(2))
        for pair in (
            (x[:4], x[4:]),
            (x[:4], y[4:]),
            (x[:4], y[:4]),
            (x[:4], y.T[:4]),
            (x, x),
            (x, y),
        ):
            assert torch.equal(taped(*pair)[0], combine(*pair)[0])
    assert taped.runs == 2 * 6


OUTSIDE = torch.ones(3)
UNREPEATABLE = {
    "reads a value": lambda x: x + 1 if x[0] > 0 else x - 1,
    "has a shape that depends on values": lambda x: x[x > 0],
    "reads a tensor that is no input": lambda x: x * OUTSIDE,
    "writes to a table": lambda x: torch.tensor([1, 2, 3]).add_(x.long()) * 1,
    "gets a number from a call": lambda x: x + tape.call(float, x[0]),
    "reads memory as another dtype": lambda x: x.view(torch.int32) + 1,
}


@pytest.mark.parametrize("work", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_work_that_a_tape_could_get_wrong_always_runs(work):
    taped = Counted(work)
    for x in torch.tensor([[1.0, 2, -3]] * 3 + [[-4.0, -5, 6]] * 2):
        assert torch.equal(taped(x.clone()), work(x))
    assert taped.runs == 5


def test_a_tape_without_an_owner_takes_no_table_along():
    x = torch.arange(4.0)
    for table in [torch.tensor([0, 1])] * 3 + [torch.tensor([3, 2])]:
        assert torch.equal(tape.run(None, "lookup", [x], partial(x.__getitem__, table)), x[table])


def test_a_table_first_uploaded_while_recording_is_played_with_its_values(target):
    x = torch.arange(4.0, device=target.device)
    tables = iter([DeviceArray(np.array([3, 1])) for _ in range(2)])
    taped = Counted(lambda x: x[next(tables).on(x.device)])
    assert [taped(x).tolist() for _ in range(4)] == [[3, 1]] * 4 and taped.runs == 2


def test_passes_after_a_failed_first_one_are_right(target, monkeypatch):
    case = case_for("thd", window=(11, 0)).on(target)
    planner.forget_plans()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(executor, "attend", Mock(side_effect=MemoryError))
        run_on_rank(None, case, target)
    assert_matches(assemble(case, [run_taped(None, case, target)]), case, target)


def test_a_compiler_around_backward_compiles_no_part_of_it(target):
    case, graphs = case_for("thd").on(target), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    planner.forget_plans()
    compiled_backward = torch.compile(lambda out, dout: out.backward(dout), backend=backend)
    for _ in range(3):
        _, arguments, dout = local_call(case, target)
        compiled_backward(module_for(case, target)(**arguments), dout)
    assert not graphs


def test_another_dispatch_mode_sees_every_pass():
    taped, x = Counted(lambda x: x @ x), torch.randn(4, 4)
    for _ in range(3):
        taped(x)
    with FlopCounterMode(display=False) as counter:
        taped(x)
    assert taped.runs == 3 and counter.get_total_flops() == 128


def test_no_pass_holds_a_buffer_after_its_last_use():
    watched, alive = [], []

    def work(x):
        for _ in range(4):
            x = x + 1
            tape.call(lambda x: watched.append(StorageWeakRef(x.untyped_storage())), x)
            tape.call(lambda: alive.append(sum(not each.expired() for each in watched)))

    taped = Counted(work)
    for _ in range(3):
        taped(torch.ones(3))
    assert taped.runs == 2 and alive == [1] * 8 + [1, 1, 1, 0]


def test_a_call_that_changes_its_layout_is_an_error():
    results = iter([torch.zeros(2, 3), torch.zeros(2, 3), torch.zeros(3, 2).T])
    taped = Counted(lambda: tape.call(lambda: next(results))[0] + 1)
    taped(), taped()
    with pytest.raises(RuntimeError, match="strides"):
        taped()


def test_tapes_go_with_their_plan(threads, target):
    planner.forget_plans()
    before = len(tape._owned)
    check_on(threads, replace(Case(), window=(5, 0)), target, "p2p", 2, run_taped)
    assert len(tape._owned) > before
    planner.forget_plans()
    assert len(tape._owned) <= before
