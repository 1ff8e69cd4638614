"""`layout: balanced` with TE's layers at CP=2 x pipeline=2, against each document alone."""

import importlib.util
import os
from collections import defaultdict

import pytest

from examples.megatron_on_cpu import import_megatron
from te_cp_attention.tools.ranks import Job, RankFailedError, local_ranks, messages_of

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="needs TE"),
    pytest.mark.fused,
    pytest.mark.xdist_group("balanced"),  # Every test reads the same launch.
]

RANKS = 4
LOSS_BOUND, GRADIENT_BOUND = 2e-3, 6e-2  # relative
SECONDS_OF_SILENCE = float(os.environ.get("TE_CP_TEST_SECONDS", "75"))


def run_cases():
    os.environ["NVTE_TORCH_COMPILE"] = "0"  # These runs are too short to repay compiling.
    import_megatron("cuda")
    from tests.support.megatron_core.balanced_cases import outcomes

    yield from outcomes("cuda")


@pytest.fixture(scope="module")
def results():
    """For each case, what the ranks found. After a hang, the cases before it still count."""
    found = defaultdict(list)
    with local_ranks([Job("the cases", RANKS, run_cases)], "cuda", SECONDS_OF_SILENCE) as ranks:
        try:
            for _, (name, seconds, result) in messages_of(ranks, SECONDS_OF_SILENCE):
                found[name].append((seconds, result))
        except RankFailedError as error:
            return found, f"{error}\n{error.__cause__ or ''}"
    return found, ""


def errors_of(results, case):
    found, failure = results
    tracebacks = [result for _, result in found[case] if isinstance(result, str)]
    if tracebacks or len(found[case]) < RANKS:
        pytest.fail(tracebacks[0] if tracebacks else failure, pytrace=False)
    seconds, errors = found[case][0]
    gradients = {name: error for name, error in errors.items() if name != "loss"}
    worst = max(gradients.values())
    print(f"{case}: loss {errors['loss']:.1e}, gradients {worst:.1e}, {seconds:.0f} s")
    return errors["loss"], gradients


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
def test_a_step_matches_stock_megatron(results, case):
    loss, gradients = errors_of(results, case)
    assert loss < LOSS_BOUND
    assert all(error < GRADIENT_BOUND for error in gradients.values()), gradients


def test_wrong_positions_would_break_the_bound(results):
    _, gradients = errors_of(results, "wrong positions")
    assert max(gradients.values()) > 3 * GRADIENT_BOUND
