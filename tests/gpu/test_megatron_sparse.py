"""Sparse attention at CP=4, against stock Megatron on each document alone."""

import functools
import importlib.metadata
import importlib.util
import os
from collections import defaultdict

import pytest

from examples.megatron_on_cpu import import_megatron
from te_cp_attention.tools.ranks import Job, RankFailedError, local_ranks, messages_of

RANKS = 4
FP32_BOUND = 1e-4  # relative
# The first case in bf16 compiles cuDNN's kernels.
SECONDS_OF_SILENCE = float(os.environ.get("TE_CP_TEST_SECONDS", "300"))

pytestmark = [pytest.mark.fused, pytest.mark.xdist_group("sparse")]  # They read the same launch.


def run_cases():
    os.environ["NVTE_TORCH_COMPILE"] = "0"  # These runs are too short to repay compiling.
    import_megatron("cuda")
    from tests.support.megatron_core import sparse_cases

    yield from sparse_cases.outcomes("cuda")


@functools.cache
def launch():
    """For each case, what the ranks found. After a hang, the cases before it still count."""
    found, job = defaultdict(list), Job("the cases", RANKS, run_cases, ())
    with local_ranks([job], "cuda", SECONDS_OF_SILENCE) as ranks:
        try:
            for _, (name, seconds, result) in messages_of(ranks, SECONDS_OF_SILENCE):
                found[name].append((seconds, result))
        except RankFailedError as error:
            return found, f"{error}\n{error.__cause__ or ''}"
    return found, ""


def results_of(case):
    if not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs transformer_engine")
    if not importlib.metadata.version("megatron-core").startswith("0.21."):
        pytest.skip("needs megatron-core 0.21")
    found, failure = launch()
    tracebacks = [result for _, result in found[case] if isinstance(result, str)]
    if tracebacks or len(found[case]) < RANKS:
        pytest.fail(tracebacks[0] if tracebacks else failure, pytrace=False)
    print(f"{case}: {found[case][0][0]:.0f} s")
    return [result for _, result in found[case]]


def shares_of_the_bound(case):
    """In bf16 a near tie flips a key, in Megatron too. So the bound is twice its own error.

    The addend is for the losses, in which its errors may happen to cancel.
    """
    errors = results_of(case)[0]
    shares = {name: ours / (2 * stocks + 5e-3) for name, (ours, stocks) in errors.items()}
    worst = max(shares, key=shares.get)
    print(f"{worst}: {errors[worst][0]:.1e}, and stock's {errors[worst][1]:.1e}")
    return shares


@pytest.mark.parametrize("case", ["fp32, balanced", "fp32, zigzag, dense loss"])
def test_a_step_in_fp32_matches_stock_megatron(case):
    errors = results_of(case)[0]
    print(f"at most {max(errors.values()):.1e}")
    assert all(error < FP32_BOUND for error in errors.values()), errors


@pytest.mark.parametrize("case", ["bf16, balanced", "bf16, zigzag, recompute"])
def test_a_step_in_bf16_is_about_as_exact_as_stock_megatron(case):
    shares = shares_of_the_bound(case)
    assert all(share < 1 for share in shares.values()), shares


def test_wrong_positions_would_break_the_bound():
    assert max(shares_of_the_bound("wrong positions").values()) > 3


def test_bf16_reaches_cudnns_kernels():
    for kernels in results_of("kernels"):
        assert kernels.keys() == {"select_keys", "attend_selected", "indexer_loss"}
        assert all("cudnn" in name.lower() for name, _ in kernels.values()), kernels


@pytest.mark.parametrize("layout", ["balanced", "zigzag"])
def test_the_host_never_waits_in_a_layer(layout):
    assert results_of(f"waits, {layout}") == [[]] * RANKS
