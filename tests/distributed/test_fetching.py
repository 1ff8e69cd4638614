"""How a balanced pack fetches keys, and the warm-up of kernels in the first step."""

from dataclasses import replace
from functools import partial
from itertools import cycle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from te_cp_attention.plan import stages
from te_cp_attention.runtime import calls, warm_up
from tests.support.cases import COMM_TYPES, check_on, fresh_plans, run_again, run_on_rank
from tests.support.features import FEATURES

PACK = (0, 83, 83), (0, 1, 1), (0, 0, 2), (0, 5, 9), (0, 30, 30), (0, 12, 12), (0, 7, 7)
PACKED = [
    name
    for name, feature in FEATURES.items()
    if "thd" in feature.layouts and not {"keys", "shards"} & set(feature.options)
]


def balanced(name):
    return replace(FEATURES[name].case("thd"), queries=PACK, shards="balanced")


def fetching(saved_share, place, *arguments):
    with mock.patch.object(stages, "SAVED_SHARE_IF_WHOLE", saved_share), fresh_plans():
        return run_again(place, *arguments)


@pytest.mark.parametrize(("name", "saved_share"), list(zip(PACKED * 2, cycle([0, 10, 10]))))
def test_fetched_keys_may_be_saved(ranks, target, name, saved_share):
    check_on(ranks, balanced(name), target, "all_gather", run=partial(fetching, saved_share))


def watching(saved_share, place, case, target, comm_type):
    events, all_to_all = [], dist.all_to_all_single

    class Spy:
        def __init__(self, arrived, message, received=None, sent=None, *, group, async_op):
            self.work = all_to_all(arrived, message, received, sent, group, async_op)
            self.is_data = message.dtype != torch.int64
            if self.is_data:
                events.append("to itself" if sent[group.rank()] else "post")

        def wait(self):
            events.extend(["wait"] * self.is_data)
            self.work.wait()

    with (
        mock.patch.object(dist, "all_to_all_single", Spy),
        mock.patch.object(calls, "note_use", lambda _: events.append("kernel")),
        mock.patch.object(stages, "SAVED_SHARE_IF_WHOLE", saved_share),
        fresh_plans(),
    ):
        run_on_rank(place, case.on(target), target, comm_type)
    return " ".join(events)


def test_work_on_own_documents_hides_the_fetch_and_the_return(ranks, target):
    case = replace(balanced(PACKED[0]), mask="causal")
    for events in ranks.run(4, partial(watching, 10), case, target, "all_gather"):
        assert events.count("post") == events.count("post kernel") == 2


@pytest.mark.parametrize("comm_type", COMM_TYPES)
@pytest.mark.parametrize(
    "options", [{"bias": "alibi", "bias_shape": "h"}, {"window": (9, 0)}], ids=str
)
def test_no_rank_sends_rows_to_itself(ranks, target, options, comm_type):
    case = replace(balanced(PACKED[0]), **options)
    for events in ranks.run(4, partial(watching, 0), case, target, comm_type):
        assert "post" in events and "to itself" not in events


def warming_up(place, case, target, comm_type):
    run_on_rank(place, case, target, comm_type)
    messages = []
    for rows in 10**9, 1:
        with (
            mock.patch.multiple(
                warm_up, WARMED_FROM={True: rows, False: rows}, KERNEL_BLOCK=4, _warm=set()
            ),
            mock.patch.object(warm_up, "_attend", wraps=warm_up._attend) as runs,
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as posts,
        ):
            found = run_on_rank(place, case, target, comm_type)
        messages.append(posts.call_count)
    assert messages[0] == messages[1] > 0
    assert runs.call_count >= 2 or case.bias == "alibi"
    return found


@pytest.mark.parametrize("name", PACKED)
def test_a_warm_up_sends_nothing_and_changes_no_result(ranks, target, name):
    check_on(ranks, balanced(name), target, "auto", run=warming_up)
