"""Sparse attention at CP=4, against stock Megatron on each document alone."""

import importlib.metadata
import importlib.util

import pytest

from tests.support.megatron_core.gpu_launches import RANKS, results_of

FP32_BOUND = 1e-4  # relative

pytestmark = [pytest.mark.fused, pytest.mark.xdist_group("sparse")]  # They read the same launch.


def results_for(case):
    if not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs transformer_engine")
    if not importlib.metadata.version("megatron-core").startswith("0.21."):
        pytest.skip("needs megatron-core 0.21")
    # The first case in bf16 compiles cuDNN's kernels.
    return results_of("sparse_cases", case, seconds_of_silence=300)


def shares_of_the_bound(case):
    """In bf16 a near tie flips a key, in Megatron too. So the bound is twice its own error.

    The addend is for the losses, in which its errors may happen to cancel.
    """
    errors = results_for(case)[0]
    shares = {name: ours / (2 * stocks + 5e-3) for name, (ours, stocks) in errors.items()}
    worst = max(shares, key=shares.get)
    print(f"{worst}: {errors[worst][0]:.1e}, and stock's {errors[worst][1]:.1e}")
    return shares


@pytest.mark.parametrize("case", ["fp32, balanced", "fp32, zigzag, dense loss"])
def test_a_step_in_fp32_matches_stock_megatron(case):
    errors = results_for(case)[0]
    print(f"at most {max(errors.values()):.1e}")
    assert all(error < FP32_BOUND for error in errors.values()), errors


@pytest.mark.parametrize("case", ["bf16, balanced", "bf16, zigzag, recompute"])
def test_a_step_in_bf16_is_about_as_exact_as_stock_megatron(case):
    shares = shares_of_the_bound(case)
    assert all(share < 1 for share in shares.values()), shares


def test_wrong_positions_would_break_the_bound():
    assert max(shares_of_the_bound("wrong positions").values()) > 3


def test_bf16_reaches_cudnns_kernels():
    for kernels in results_for("kernels"):
        assert kernels.keys() == {"select_keys", "attend_selected", "indexer_loss"}
        assert all("cudnn" in name.lower() for name, _ in kernels.values()), kernels


@pytest.mark.parametrize("layout", ["balanced", "zigzag"])
def test_the_host_never_waits_in_a_layer(layout):
    assert results_for(f"waits, {layout}") == [[]] * RANKS
