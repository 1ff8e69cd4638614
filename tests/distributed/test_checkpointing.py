"""Selective activation checkpointing gives the plain gradients, whatever its policy keeps."""

from functools import partial
from unittest.mock import patch

import pytest
import torch.distributed as dist
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from te_cp_attention.backends.selection import forget_choices, record_kernels
from tests.support.cases import (
    attach,
    case_for,
    check_on,
    fresh_plans,
    local_call,
    module_for,
    results_of,
)

KEPT = {
    "nothing": lambda name: False,
    "matmuls": lambda name: "mm." in name,
    "attention": lambda name: "attention" in name or "attend" in name,
    "copies": lambda name: any(word in name for word in ("clone", "_to_copy", "cat", "empty")),
    "everything": lambda name: True,
}
CASES = {
    "causal": case_for("sbhd"),
    "sinks": case_for("bshd", softmax="learnable", max_logit=True),
    "softcap": case_for("bshd", softcap=30.0, window=(7, 0)),
    "packed": case_for("thd"),
}


def checkpointed(kept, place, case, target, comm_type):
    """`kept` None runs without checkpointing."""

    def policy(_, operator, *arguments, **keywords):
        keeps = KEPT[kept](str(operator))
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    module = attach(module_for(case, target, link_gb_per_s=350), case, place, comm_type)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    call = kept and partial(checkpoint, module, use_reentrant=False, context_fn=contexts)
    forget_choices()  # The first pass then fills caches that the rerun finds.
    with fresh_plans():
        found = results_of(module, case, *local_call(case, target, place.size, place.rank), call)
    return found | {"kernels": set()}


def kernels_and_exchanges(place, kept, *arguments):
    with (
        record_kernels() as kernels,
        patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
    ):
        checkpointed(kept, place, *arguments)
    return len(kernels), exchange.call_count


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
@pytest.mark.parametrize("name", ["sinks", "packed"])
def test_saving_the_operator_runs_nothing_twice(ranks, target, name, comm_type):
    plain, saved, recomputed = (
        ranks.run(2, kernels_and_exchanges, kept, CASES[name].on(target), target, comm_type)[0]
        for kept in (None, "attention", "nothing")
    )
    assert saved == plain and recomputed[0] > plain[0] and recomputed[1] > plain[1]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kept", KEPT)
def test_any_policy_gives_the_plain_gradients(ranks, threads, target, kept, name):
    run = partial(checkpointed, kept)
    check_on(threads, CASES[name], target, "auto", 1, run)
    for comm_type in "p2p", "a2a":
        check_on(ranks, CASES[name], target, comm_type, 2, run)
