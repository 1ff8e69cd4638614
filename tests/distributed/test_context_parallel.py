"""Every layout, mask and communication type against the oracle, on real ranks."""

from unittest import mock

import pytest
import torch

from te_cp_attention.plan import planner, stages, waves
from te_cp_attention.plan.problem import Strategy
from tests.support.cases import (
    COMM_TYPES,
    LAYOUTS,
    Case,
    case_for,
    check_alone,
    check_on,
    fresh_plans,
    run_again,
)

MASKS = {
    "none": {"mask": "no_mask"},
    "causal": {},
    "narrow window": {"window": (5, 0)},
    "wide window": {"window": (20, 0)},
}
KERNELS = {
    "fused": {"cudnn", "cudnn-intervals", "torch-cudnn", "triton-wide"},
    "flash": {"flash-attn-2", "flash-attn-3", "flash-attn-4"},
    "sdpa": {"torch-flash", "torch-efficient"},
}


def assert_on_forced_backend(kernels, target):
    if target.device == "cuda" and target.backend != "auto":
        assert kernels and kernels <= KERNELS[target.backend]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_without_cp(target, layout, mask):
    assert_on_forced_backend(check_alone(case_for(layout, **MASKS[mask]), target), target)


@pytest.mark.parametrize("comm_type", COMM_TYPES)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_on_four_ranks(ranks, target, layout, mask, comm_type):
    kernels = check_on(ranks, case_for(layout, **MASKS[mask]), target, comm_type)
    assert_on_forced_backend(kernels, target)


@pytest.mark.parametrize("comm_type", COMM_TYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [2, 3])
def test_matches_on_two_and_three_ranks(ranks, target, size, layout, comm_type):
    check_on(ranks, case_for(layout), target, comm_type, size)


@pytest.mark.parametrize("comm_type", ["p2p", "a2a", "a2a+p2p"])
@pytest.mark.parametrize("heads", [(4, 4), (4, 1), (6, 3), (1, 1)], ids=str)
@pytest.mark.parametrize("layout", ["sbhd", "thd"])
def test_any_head_counts(ranks, target, layout, heads, comm_type):
    check_on(ranks, case_for(layout, heads=heads), target, comm_type)


@pytest.mark.parametrize("comm_type", ["all_gather", "a2a"])
@pytest.mark.parametrize("strides", ["fused", "awkward"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(ranks, target, layout, strides, comm_type):
    case = case_for(layout, strides=strides)
    check_alone(case, target)
    check_on(ranks, case, target, comm_type)


@pytest.mark.parametrize("comm_type", ["p2p", "all_gather"])
@pytest.mark.parametrize("window", [(0, 0), (5, 0), (6, 0), (15, 0)], ids=str)
def test_windows_around_the_chunk_length_with_one_sequence(ranks, target, window, comm_type):
    check_on(ranks, case_for("bshd", queries=((0, 48, 48),), window=window), target, comm_type)


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
@pytest.mark.parametrize("layout", ["sbhd", "thd"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_dtype(ranks, target, dtype, layout, comm_type):
    if dtype == torch.float32 and target.backend in ("fused", "flash"):
        pytest.skip("this backend is 16-bit only")
    target, case = target._replace(dtype=dtype), case_for(layout)
    check_alone(case, target)
    check_on(ranks, case, target, comm_type)


def in_halves(place, *arguments):
    with mock.patch.object(stages, "HALVED_FROM", 0), fresh_plans():
        return run_again(place, *arguments)


@pytest.mark.parametrize(
    "options",
    [
        {"queries": ((0, 48, 48),)},
        {"mask": "no_mask", "layout": "sbhd", "dims": (192, 128), "softmax": "learnable"},
        {"window": (30, 0), "strides": "fused"},
        {"shards": "contiguous"},
    ],
    ids=["causal", "unmasked MLA with sinks", "long window", "contiguous"],
)
def test_a_ring_whose_backward_runs_in_halves(ranks, target, options):
    check_on(ranks, Case(**options), target, "p2p", run=in_halves)


def in_two_waves(place, *arguments):
    made = []

    def recorded(*given):
        made.append(waves.ulysses_waves(*given))
        return made[-1]

    with (
        mock.patch.object(planner, "choose", lambda *_: Strategy(place.size, 1, waves=2)),
        mock.patch.object(planner, "ulysses_waves", recorded),
        fresh_plans(),
    ):
        found = run_again(place, *arguments)
    assert made and all(len(each) == 2 for each in made)
    return found


@pytest.mark.parametrize(
    "options",
    [
        {"heads": (4, 2)},
        {"heads": (3, 1), "softmax": "learnable", "window": (9, 0)},
        {"heads": (8, 4)},
    ],
    ids=["documents", "documents with repeated heads", "heads"],
)
def test_ulysses_in_two_waves(ranks, target, options):
    """Small problems never choose a second wave by their price."""
    check_on(ranks, case_for("thd", **options), target, "a2a", 2, in_two_waves)
