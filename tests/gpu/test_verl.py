"""verl's actor in bf16 with TE's layers on two NCCL ranks, against one row at a time."""

import importlib.util
import os

import pytest

from examples.verl_job import ACTOR, import_verl
from te_cp_attention.tools.ranks import Job, local_ranks, messages_of

NEEDS = "transformer_engine", "verl"
pytestmark = [
    pytest.mark.skipif(not all(map(importlib.util.find_spec, NEEDS)), reason="needs TE and verl"),
    pytest.mark.fused,
]

BOUND = 6e-2  # relative, for each row's results and each gradient
SECONDS_OF_SILENCE = float(os.environ.get("TE_CP_TEST_SECONDS", "75"))
# Rounding would move a token across one of PPO's clips now and then.
CHANGES = {f"{ACTOR}.clip_ratio{end}": 1e4 for end in ("", "_low", "_high", "_c")}
CHANGES |= {f"{ACTOR}.megatron.use_distributed_optimizer": False}  # which shards the gradients


def errors_past_the_bound(device):
    os.environ["NVTE_TORCH_COMPILE"] = "0"  # These runs are too short to repay compiling.
    import_verl(device)
    from tests.support.verl_engine import steps

    batch = steps.batch_of()
    expected = steps.expected_of(batch, CHANGES)
    for block, cp in (steps.BALANCED, 2), (steps.SHARED, 2), (steps.SHARED, 1):
        found, _ = steps.step(steps.worker_for(block, CHANGES, cp=cp, room=160), batch)
        errors = steps.errors(found, expected)
        yield f"{block} at CP={cp}", {name: x for name, x in errors.items() if not x < BOUND}
        print(f"{block} at CP={cp}: {max(errors.values()):.1e}", flush=True)


def test_results_and_gradients_match_in_the_layout_and_with_shared_prefixes():
    job = Job("the steps", 2, errors_past_the_bound, ("cuda",))
    with local_ranks([job], "cuda", SECONDS_OF_SILENCE) as ranks:
        cases = [case for _, case in messages_of(ranks, SECONDS_OF_SILENCE)]
    assert len(cases) == 6
    assert not any(wrong for _, wrong in cases), cases
