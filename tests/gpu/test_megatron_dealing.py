"""Steps of a script that moves its packs to the GPU by itself, with TE's layers on two replicas."""

import importlib.util
import os
from collections import defaultdict

import pytest

from examples.megatron_on_cpu import import_megatron
from te_cp_attention.tools.ranks import Job, RankFailedError, local_ranks, messages_of
from tests.gpu.test_megatron_balanced import GRADIENT_BOUND, LOSS_BOUND, RANKS, SECONDS_OF_SILENCE

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="needs TE"),
    pytest.mark.fused,
    pytest.mark.xdist_group("dealing"),  # Every test reads the same launch.
    pytest.mark.parametrize("case", ["DP=2 x CP=2", "DP=2 x pipeline=2", "without the key"]),
]


def run_cases():
    os.environ["NVTE_TORCH_COMPILE"] = "0"  # These runs are too short to repay compiling.
    import_megatron("cuda")
    from tests.support.megatron_core.dealt_cases import outcomes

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


def outcomes_of(results, case):
    found, failure = results
    tracebacks = [result for _, result in found[case] if isinstance(result, str)]
    if tracebacks or len(found[case]) < RANKS:
        pytest.fail(tracebacks[0] if tracebacks else failure, pytrace=False)
    return found[case]


def test_a_step_matches_stock_megatron(results, case):
    seconds, outcome = outcomes_of(results, case)[0]
    gradients = dict(outcome["errors"])
    loss = gradients.pop("loss")
    print(f"{case}: loss {loss:.1e}, gradients {max(gradients.values()):.1e}, {seconds:.0f} s")
    assert loss < LOSS_BOUND
    assert all(error < GRADIENT_BOUND for error in gradients.values()), gradients


def test_nothing_of_ours_waits_for_the_gpu(results, case):
    for _, outcome in outcomes_of(results, case):
        # The first microbatches' offsets are read back, which shows that a wait would be seen.
        assert any("steps.expected" in line for line in outcome["early waits"]), outcome
        assert outcome["late waits"] == []
