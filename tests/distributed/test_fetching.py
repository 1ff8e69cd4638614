"""The ways in which a balanced pack fetches keys, and their rehearsal in the first step."""

from dataclasses import replace
from functools import partial
from itertools import cycle, product
from unittest import mock

import pytest
import torch.distributed as dist

from te_cp_attention.plan import keys, planner
from te_cp_attention.plan.problem import Strategy
from te_cp_attention.runtime import rehearsal
from tests.support.cases import check_on, fresh_plans, run_again, run_on_rank
from tests.support.features import FEATURES

PACK = (0, 83, 83), (0, 1, 1), (0, 0, 2), (0, 5, 9), (0, 30, 30), (0, 12, 12), (0, 7, 7)
PACKED = [
    name
    for name, feature in FEATURES.items()
    if "thd" in feature.layouts and not {"keys", "shards"} & set(feature.options)
]
WAYS = list(product([False, True], [0, 10]))


def balanced(name):
    return replace(FEATURES[name].case("thd"), queries=PACK, shards="balanced")


def fetching(together, saved_share, place, *arguments):
    strategy = Strategy(1, 3, together=together)
    with (
        mock.patch.object(planner, "choose", lambda *_: strategy),
        mock.patch.object(keys, "SAVED_SHARE_IF_WHOLE", saved_share),
        fresh_plans(),
    ):
        return run_again(place, *arguments)


@pytest.mark.parametrize(("name", "way"), list(zip(PACKED * 2, cycle([*WAYS, WAYS[3]]))))
def test_keys_may_come_with_the_own_ones_and_be_saved(ranks, target, name, way):
    check_on(ranks, balanced(name), target, "auto", run=partial(fetching, *way))


def rehearsing(place, *arguments):
    messages = []
    for is_due in False, True:
        with (
            mock.patch.object(
                rehearsal, "is_due", lambda order, due=is_due: due and order.size > 1
            ),
            mock.patch.object(rehearsal, "_rehearsed", set()),
            mock.patch.object(rehearsal, "_run", wraps=rehearsal._run) as runs,
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as posts,
            fresh_plans(),
        ):
            found = run_on_rank(place, *arguments)
        messages.append(posts.call_count)
    assert messages[0] == messages[1] > 0
    assert len({call.args[0].program.strategy for call in runs.call_args_list}) >= 3
    return found


@pytest.mark.parametrize("name", PACKED)
def test_a_rehearsal_sends_nothing_and_changes_no_result(ranks, target, name):
    check_on(ranks, balanced(name), target, "auto", run=rehearsing)
