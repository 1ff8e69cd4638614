"""`layout: balanced` with TE's layers at CP=2 x pipeline=2, against each document alone."""

import importlib.util

import pytest

from tests.support.megatron_core.gpu_launches import (
    assert_far_off,
    assert_within_bounds,
    results_of,
)

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="needs TE"),
    pytest.mark.fused,
    pytest.mark.xdist_group("balanced"),  # Every test reads the same launch.
]


@pytest.mark.parametrize(
    "case",
    [
        "fused RoPE, recompute",
        "multi-token prediction",
        "experts",
        "MLA, fused RoPE",
        "a whole row in zigzag",
        "cut on the CPU and moved",
    ],
)
def test_a_step_matches_stock_megatron(case):
    assert_within_bounds(results_of("balanced_cases", case)[0])


def test_wrong_positions_would_break_the_bound():
    assert_far_off(results_of("balanced_cases", "wrong positions")[0])
