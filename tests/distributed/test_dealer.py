"""Replicas trade whole batches, and only those that change replica."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from te_cp_attention import deal_packs
from te_cp_attention.integrations.dealer import Dealer

TOKENS = 10_000


def dealt(place, steps):
    """Each step is every replica's list of costs. A batch is a view, and holds its own cost."""
    said, found = [], []
    dealer = Dealer(place.group, say=said.append)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sending:
        for work in (step[place.rank] for step in steps):
            tokens = torch.tensor(work, dtype=torch.uint8)[:, None].repeat(1, TOKENS)
            batches = dealer.dealt([{"tokens": row, "note": None} for row in tokens], work)
            found.append([batch["tokens"].unique().item() for batch in batches])
    return found, sum(call.args[1].nbytes for call in sending.call_args_list), said


def test_each_replica_gets_its_column_and_only_what_must_travel_does(ranks):
    costs = 1 + np.random.default_rng(0).permutation(20).reshape(5, 4)
    found, sent, said = zip(*ranks.run(4, dealt, [costs.T.tolist()]), strict=True)
    order = deal_packs(costs)
    assert [steps[0] for steps in found] == costs.ravel()[order].T.tolist()
    assert sum(sent) // TOKENS == (order % 4 != np.arange(4)).sum() > 0
    assert "up to step 1: " in said[0][0]


@pytest.mark.parametrize("step", [[[3, 3], [3, 3]], [[9, 5], [1]], [[], []], [[9, 5], []]])
def test_even_work_and_data_that_runs_out_are_left_as_they_came(ranks, step):
    assert [x[:2] for x in ranks.run(2, dealt, [step])] == [([work], 0) for work in step]


def test_one_microbatch_in_a_step_is_named_once(ranks):
    _, sent, said = ranks.run(2, dealt, [[[9], [1]]] * 3)[0]
    assert not sent and len(said) == 1 and "cannot help" in said[0]


def test_the_report_gives_the_waiting_before_and_after(ranks):
    (line,) = ranks.run(2, dealt, [[[9, 5], [1, 3]]])[0][2]
    assert "for 36% of a step, and waits for 10%" in line and line.endswith("36% and 25%")
