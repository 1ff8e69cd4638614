"""After `plan_ahead`, the calls of a model find the plans of a new batch already made."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch

from te_cp_attention import Mask, Partition, attend, convolve, recur
from te_cp_attention.ahead import plan_ahead
from te_cp_attention.mixers import convolution, passes, recurrent
from te_cp_attention.runtime import plans
from tests.support.cases import forget_kernels
from tests.support.cudnn_stand_in import launches_of_cudnn
from tests.support.threads import Threads

CACHES = plans._packed_plan, convolution.plan_for, recurrent.plan_for


def plans_made(offsets, is_planned):
    """By one layer of each kind, and a second attention layer with a window."""
    part = Partition(Mask.documents(offsets))
    masks = [part.mask, Mask.documents(offsets, window_size=(3, 0))]
    if is_planned:
        plan_ahead(part, masks)
    before, x = [cache.cache_info().misses for cache in CACHES], torch.randn(offsets[-1], 2, 8)
    for mask in masks:
        attend(x, x, x, part.with_mask(mask))
    convolve(x.flatten(1), torch.ones(16, 3), part)
    recur(x, x, x, part, log_decay=-x[..., 0].abs())
    return [cache.cache_info().misses - n for cache, n in zip(CACHES, before, strict=True)]


@pytest.fixture(autouse=True)
def after_one_batch():
    forget_kernels()
    passes.forget_mixer_plans()
    passes.recent_mixers.clear()
    assert plans_made([0, 7, 20], is_planned=False) == [2, 1, 1]


def test_no_call_plans_a_batch_that_was_planned_ahead():
    assert plans_made([0, 5, 11, 26], is_planned=True) == [0, 0, 0]


def test_a_mask_that_a_mixer_would_refuse_is_no_error():
    plan_ahead(Partition(Mask.documents([0, 4, 9], causal=False)))


def layer(part, **options):
    """Q, K and V are views of one tensor, as in Megatron."""
    x = torch.randn(part.mask.tokens // part.cp_size, 16, 16, requires_grad=True)
    out = attend(*x.split([8, 4, 4], 1), part, **options)
    out.backward(torch.ones_like(out))


def functions_run(work):
    """How often each of the package's functions is called."""
    counts = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("te_cp_attention"):
            counts[frame.f_globals["__name__"], frame.f_code.co_name] += 1

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return counts


def extra_work_of_a_new_pack(place, comm_type, window, is_planned):
    def part_of(offsets):
        return Partition(Mask.documents(offsets, window_size=window), place.group)

    def work():
        layer(part, cp_comm_type=comm_type, link_gb_per_s=100)

    for offsets in [0, 700, 760, 1000, 1024], [0, 100, 1024]:
        part = part_of(offsets)
        work()
    part = part_of([0, 31, 840, 901, 1024])
    if is_planned:
        plan_ahead(part)
    new, known = functions_run(work), functions_run(work)
    return new - known


@pytest.mark.parametrize(
    ("comm_type", "window"), [("p2p", None), ("all_gather", None), ("a2a", None), ("p2p", (90, 0))]
)
def test_a_pack_that_was_planned_ahead_runs_no_more_code_than_a_known_one(comm_type, window):
    with launches_of_cudnn():
        for extra in Threads().run(4, extra_work_of_a_new_pack, comm_type, window, True):
            assert not extra


def test_a_pack_that_was_not_planned_ahead_makes_its_tables_in_the_layer():
    with launches_of_cudnn():
        for extra in Threads().run(4, extra_work_of_a_new_pack, "p2p", None, False):
            assert {"_table_at", "share_tables", "overlap_deeply"} <= {name for _, name in extra}


@pytest.mark.parametrize("is_planned", [False, True])
def test_cudnn_finds_each_document_in_each_matrix(is_planned):
    with launches_of_cudnn() as launches:
        layer(Partition(Mask.documents([0, 9, 40])))
        launches.clear()
        part = Partition(Mask.documents(offsets := [0, 5, 22, 31]))
        if is_planned:
            plan_ahead(part)
        layer(part)
    assert ["dq_start" in rows for _, rows in launches] == [False, True]
    for spec, rows in launches:
        assert rows["q_len"].tolist() == rows["k_len"].tolist() == [5, 17, 9, *[0] * 5]
        for name, token_stride, *_ in spec.strides:
            assert (rows[f"{name}_start"] == np.array(offsets + [31] * 5) * token_stride).all()
