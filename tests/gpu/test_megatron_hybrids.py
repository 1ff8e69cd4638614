"""Recurrent layers at CP=4, against stock Megatron with its real kernels on each document alone."""

import functools
import importlib.metadata
import importlib.util
import os
from collections import defaultdict

import pytest

from examples.megatron_on_cpu import import_megatron
from te_cp_attention.tools.ranks import Job, RankFailedError, local_ranks, messages_of
from tests.support.tuning import skip_tuning

RANKS = 4
LOSS_BOUND, GRADIENT_BOUND = 2e-3, 6e-2  # relative
# The first case compiles stock's kernels and ours.
SECONDS_OF_SILENCE = float(os.environ.get("TE_CP_TEST_SECONDS", "300"))
KERNELS = {"GatedDeltaNet": "fla", "KDA": "fla", "MambaMixer": "mamba_ssm"}

pytestmark = [
    pytest.mark.fused,
    # The tests of a mixer read the same launch.
    pytest.mark.parametrize(
        "mixer", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in KERNELS]
    ),
]


def run_cases(mixer):
    os.environ["NVTE_TORCH_COMPILE"] = "0"  # These runs are too short to repay compiling.
    import_megatron("cuda")
    from tests.support.megatron_core import hybrid_cases

    skip_tuning()
    yield from hybrid_cases.outcomes(mixer, "cuda")


@functools.cache
def launch(mixer):
    """For each case, what the ranks found. After a hang, the cases before it still count."""
    found, job = defaultdict(list), Job("the cases", RANKS, run_cases, (mixer,))
    with local_ranks([job], "cuda", SECONDS_OF_SILENCE) as ranks:
        try:
            for _, (name, seconds, result) in messages_of(ranks, SECONDS_OF_SILENCE):
                found[name].append((seconds, result))
        except RankFailedError as error:
            return found, f"{error}\n{error.__cause__ or ''}"
    return found, ""


def results_of(mixer, case):
    for library in "transformer_engine", KERNELS[mixer]:
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    if not importlib.metadata.version("megatron-core").startswith("0.21."):
        pytest.skip("needs megatron-core 0.21")
    found, failure = launch(mixer)
    tracebacks = [result for _, result in found[case] if isinstance(result, str)]
    if tracebacks or len(found[case]) < RANKS:
        pytest.fail(tracebacks[0] if tracebacks else failure, pytrace=False)
    print(f"{mixer}, {case}: {found[case][0][0]:.0f} s")
    return [result for _, result in found[case]]


def errors_of(mixer, case):
    gradients = dict(results_of(mixer, case)[0])
    loss, worst = gradients.pop("loss"), max(gradients, key=gradients.get)
    print(f"loss {loss:.1e}, gradients {gradients[worst]:.1e} ({worst})")
    return loss, gradients


@pytest.mark.parametrize("case", ["balanced", "zigzag, recompute"])
def test_a_step_matches_stock_megatron(mixer, case):
    loss, gradients = errors_of(mixer, case)
    assert loss < LOSS_BOUND
    assert all(error < GRADIENT_BOUND for error in gradients.values()), gradients


def test_lost_states_would_break_the_bound(mixer):
    _, gradients = errors_of(mixer, "lost states")
    assert max(gradients.values()) > 3 * GRADIENT_BOUND


def test_the_host_never_waits_in_a_mixer(mixer):
    assert results_of(mixer, "waits") == [[]] * RANKS
