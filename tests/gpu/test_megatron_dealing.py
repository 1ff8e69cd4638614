"""Steps of a script that moves its packs to the GPU by itself, with TE's layers on two replicas."""

import importlib.util

import pytest

from tests.support.megatron_core.gpu_launches import assert_within_bounds, results_of

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="needs TE"),
    pytest.mark.fused,
    pytest.mark.xdist_group("dealing"),  # Every test reads the same launch.
    pytest.mark.parametrize("case", ["DP=2 x CP=2", "DP=2 x pipeline=2", "without the key"]),
]


def test_a_step_matches_stock_megatron(case):
    assert_within_bounds(results_of("dealt_cases", case)[0]["errors"])


def test_nothing_of_ours_waits_for_the_gpu(case):
    for outcome in results_of("dealt_cases", case):
        # The first microbatches' offsets are read back, which shows that a wait would be seen.
        assert any("steps.expected" in line for line in outcome["early waits"]), outcome
        assert outcome["late waits"] == []
