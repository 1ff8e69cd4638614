"""The deal of a step's packs, their work, and the schedule by which a deal is judged."""

import numpy as np
import pytest

from te_cp_attention import AttentionWork, ModelWork, deal_packs
from te_cp_attention.plan.schedule import pipeline_time


def played(costs, stages):
    """One replica's 1F1B, an operation at a time. It shares no code with the package."""
    queues = []
    for stage in range(stages):
        ahead = min(len(costs), stages - 1 - stage)
        queue = [("forward", turn) for turn in range(ahead)]
        for turn in range(len(costs)):
            queue += [("forward", turn + ahead)] * (turn + ahead < len(costs)) + [
                ("backward", turn)
            ]
        queues.append(queue)
    clocks, ends = [0.0] * stages, {}
    while any(queues):
        for stage, queue in enumerate(queues):
            for way, turn in queue[:1]:
                source = stage - 1 if way == "forward" else stage + 1
                if 0 <= source < stages and (way, turn, source) not in ends:
                    continue
                start = max(clocks[stage], ends.get((way, turn, source), 0))
                share = (1 if way == "forward" else 2) / 3 / stages
                clocks[stage] = ends[way, turn, stage] = start + share * costs[turn]
                queue.pop(0)
    return max(clocks)


def times(costs, stages):
    return np.array([max(played(x, stages) for x in costs.T), played(costs.max(1), stages)])


def random_step(seed):
    random = np.random.default_rng(seed)
    costs = 1 + random.pareto(2, (random.integers(1, 10), random.integers(1, 6)))
    return costs.round(random.choice([0, 6])), int(random.choice([1, 1, 2, 4, 7]))


def test_the_schedule_equals_one_that_is_played_operation_by_operation():
    for costs, stages in map(random_step, range(100)):
        assert pipeline_time(costs, stages) == pytest.approx([played(x, stages) for x in costs.T])


def test_a_deal_has_each_pack_once_and_is_never_slower():
    for costs, stages in map(random_step, range(300)):
        order = deal_packs(costs, stages)
        assert order.shape == costs.shape and sorted(order.ravel()) == list(range(costs.size))
        assert (times(costs.ravel()[order], stages) <= times(costs, stages) * (1 + 1e-8)).all()


@pytest.mark.parametrize(("turns", "replicas", "stages"), [(8, 8, 1), (32, 2, 4), (300, 2, 2)])
def test_a_heavy_tail_leaves_little_waiting(turns, replicas, stages):
    costs = 1 + np.random.default_rng(0).random((turns, replicas)) ** 6
    dealt, given = (times(x, stages) for x in (costs.ravel()[deal_packs(costs, stages)], costs))
    least = played(np.full(turns, costs.mean()), stages)
    assert (dealt < given).all() and (dealt - least < (given - least) / 2).all()


def test_the_example_in_the_source():
    costs = np.array([[9, 1], [5, 3]])
    assert costs.ravel()[deal_packs(costs)].tolist() == [[9, 5], [1, 3]]


@pytest.mark.parametrize("costs", [np.full((5, 3), 0.1), np.zeros((2, 2)), [[3, 1, 2]], [[1], [7]]])
def test_nothing_moves_where_nothing_is_gained(costs):
    assert deal_packs(costs).ravel().tolist() == list(range(np.size(costs)))


@pytest.mark.parametrize("work", [[1, 2], [[1], [2, 3]], [[np.nan]], [[-1]], [[]], None, "heavy"])
def test_bad_work_is_named(work):
    with pytest.raises(ValueError, match=r"^work=.*\[turns, replicas\]"):
        deal_packs(work)


@pytest.mark.parametrize("most_keys", [None, 1, 4, 100])
def test_a_packs_work_counts_the_pairs_that_its_layers_see(most_keys):
    lengths, model = [7, 1, 0, 12], ModelWork(1000, (AttentionWork(3, 2, 8, 4, most_keys),))
    pairs = sum(min(token + 1, most_keys or n) for n in lengths for token in range(n))
    assert model.of_pack(lengths, tokens=32) == 6 * 1000 * 32 + 3 * 2 * 2 * (4 * 8 + 3 * 4) * pairs
    assert ModelWork(1000).of_pack(lengths) == 6 * 1000 * 20
