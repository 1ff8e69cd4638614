"""Recurrent layers at CP=4, against stock Megatron with its real kernels on each document alone."""

import importlib.metadata
import importlib.util

import pytest

from tests.support.megatron_core.gpu_launches import (
    RANKS,
    assert_far_off,
    assert_within_bounds,
    results_of,
)

KERNELS = {"GatedDeltaNet": "fla", "KDA": "fla", "MambaMixer": "mamba_ssm"}

pytestmark = [
    pytest.mark.fused,
    # The tests of a mixer read the same launch.
    pytest.mark.parametrize(
        "mixer", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in KERNELS]
    ),
]


def results_for(mixer, case):
    for library in "transformer_engine", KERNELS[mixer]:
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    if not importlib.metadata.version("megatron-core").startswith("0.21."):
        pytest.skip("needs megatron-core 0.21")
    # The first case compiles stock's kernels and ours.
    return results_of("hybrid_cases", case, mixer, seconds_of_silence=300)


@pytest.mark.parametrize("case", ["balanced", "zigzag, recompute"])
def test_a_step_matches_stock_megatron(mixer, case):
    assert_within_bounds(results_for(mixer, case)[0])


def test_lost_states_would_break_the_bound(mixer):
    assert_far_off(results_for(mixer, "lost states")[0])


def test_the_host_never_waits_in_a_mixer(mixer):
    assert results_for(mixer, "waits") == [[]] * RANKS
