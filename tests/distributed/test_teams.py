"""Whole documents on teams of ranks. `auto` takes that plan only for packs too large to check."""

import random
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, pairwise
from unittest import mock

import numpy as np
import pytest
import torch

from te_cp_attention.backends.selection import NoKernelError
from te_cp_attention.plan import planner
from te_cp_attention.plan.heads import longest_first
from te_cp_attention.plan.problem import Strategy
from te_cp_attention.plan.teams import halved
from tests.distributed.test_properties import random_case
from tests.support.cases import Case, _run_dirty, check_on, fresh_plans, run_again
from tests.support.features import FEATURES

PACKS = {  # for each number of teams, with gaps and an empty document
    2: ((0, 41, 48), (0, 24, 24), (0, 0, 8), (0, 3, 16), (0, 33, 40), (0, 32, 32), (0, 9, 24)),
    4: tuple((0, length, 24) for length in (17, 24, 0, 3, 24, 9, 20, 1)),
}
PACKED = [
    name
    for name, feature in FEATURES.items()
    if "thd" in feature.layouts and not {"keys", "shards"} & set(feature.options)
]


@contextmanager
def choosing(teams):
    def choose(problem, *_):
        offsets = problem.queries.offsets
        dealt, rooms = [longest_first(offsets)], np.diff(offsets)
        while dealt and len(dealt) < teams and problem.size > 1:
            dealt = halved(dealt, rooms, rooms**2)
        assert dealt, f"{offsets} cannot be dealt to {teams} teams"
        return Strategy(problem.size, 1, teams=len(dealt)), dealt

    with mock.patch.object(planner, "choose", choose), fresh_plans():
        yield


def in_teams(teams, run, place, *arguments):
    with choosing(teams):
        return run(place, *arguments)


@pytest.mark.parametrize(("name", "teams"), list(zip(PACKED, cycle(PACKS))))
def test_packed_features_on_real_ranks(ranks, target, name, teams):
    case = replace(FEATURES[name].case("thd"), queries=PACKS[teams])
    check_on(ranks, case, target, "auto", run=partial(in_teams, teams, run_again))


@pytest.mark.parametrize("shards", ["zigzag", "contiguous", "balanced"])
def test_a_padded_batch_moves_whole_sequences(ranks, target, shards):
    queries = (0, 48, 48), (19, 29, 48), (7, 2, 48), (0, 0, 48)
    options = {"lengths_from": "attention_mask", "shards": shards, "heads": (4, 1)}
    case = Case("sbhd", "padding_causal", queries, bias="alibi", bias_shape="bh", **options)
    check_on(ranks, case, target, "auto", run=partial(in_teams, 2, _run_dirty))


def random_pack(rng, size, teams, **options):
    """Each team's share is cut at random, so that a deal exists."""
    cuts = [sorted({0, 12, *rng.sample(range(12), 3)}) for _ in range(teams)]
    rooms = [2 * size * (b - a) for each in cuts for a, b in pairwise(each)]
    rng.shuffle(rooms)
    return Case("thd", queries=tuple((0, n, n) for n in rooms), seed=rng.randrange(99), **options)


@pytest.mark.parametrize(("size", "heads"), [(2, (3, 1)), (6, (6, 1)), (6, (4, 2)), (8, (8, 1))])
def test_teams_of_any_size_and_heads(threads, target, size, heads):
    case = random_pack(random.Random(size), size, 2, heads=heads)
    with choosing(2):
        check_on(threads, case, target, "auto", size, run_again)


def refusal(place, case, target, comm_type):
    with pytest.raises(NoKernelError):
        _run_dirty(place, case, target, comm_type)
    return True


def test_a_team_with_only_padding_refuses_with_the_others(ranks, target):
    case = Case("thd", queries=((0, 24, 24), (0, 0, 24)), dims=(512, 512)).on(target)
    assert all(
        ranks.run(4, partial(in_teams, 2, refusal), case, target._replace(backend="flash"), "auto")
    )


def can_be_dealt(case):
    runs_as_pack = "padding" in case.mask_type and not case.bias.endswith("scale_bias")
    return runs_as_pack and not (case.layout == "thd" and case.shards != "zigzag")


def test_random_problems_match_the_oracle(threads, target, request):
    rng = random.Random(0)
    for _ in range(request.config.getoption("--trials") // 5):
        size = rng.choice([2, 4, 6, 8])
        while not can_be_dealt(case := random_case(rng, size)):
            pass
        case = replace(case, queries=case.queries * 2, keys=None)  # so that equal halves exist
        precise = target._replace(dtype=torch.float64) if target.device == "cpu" else target
        with choosing(2):
            check_on(threads, case, precise, "auto", size, run_again)
