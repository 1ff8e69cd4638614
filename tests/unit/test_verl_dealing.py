"""The deal of a verl step's rows, judged by the trees that its microbatches really give."""

import numpy as np
import pytest

from te_cp_attention.integrations.verl.dealing import Room, SortedRows, deal_rows, digests_of
from te_cp_attention.prefixes import prefix_tree


def groups_of(rng, count, prompt, answer, rollouts=8, system=0):
    opening, rows = rng.integers(1000, size=system), []
    for _ in range(count):
        start = np.append(opening, rng.integers(1000, size=prompt))
        lengths = rng.integers(answer // 2, answer * 3 // 2 + 1, size=rollouts)
        rows += [np.append(start, rng.integers(1000, size=n)) for n in lengths]
    return [rows[at] for at in rng.permutation(len(rows))]


def dealt(rows, replicas, room, block=4, **options):
    lengths = np.array([len(row) for row in rows])
    ordered = SortedRows.of([digests_of(row, block) for row in rows], lengths, block)
    return deal_rows(ordered, np.arange(len(rows)) * replicas // len(rows), room, **options)


def computed(rows, members):
    chosen = [rows[at] for at in members]
    return len(prefix_tree(np.concatenate(chosen), [len(row) for row in chosen]).sources)


@pytest.mark.parametrize("seed", range(30))
def test_each_row_is_dealt_once_and_each_microbatch_fits(seed):
    rng = np.random.default_rng(seed)
    replicas, multiple, rollouts = (int(x) for x in rng.integers(1, [4, 3, 9], endpoint=True))
    rows = groups_of(rng, 12, 300, 60, rollouts + 2, system=int(rng.choice([0, 5, 200])))
    room = int(max(map(len, rows)) * rng.uniform(1.4, 6))
    deal = dealt(rows, replicas, Room(room), multiple=multiple, stages=multiple)
    (turns,) = {len(microbatches) for microbatches in deal}
    microbatches = [members for each in deal for members in each]
    assert (len(deal), turns % multiple) == (replicas, 0)
    assert sorted(np.concatenate(microbatches)) == list(range(len(rows)))
    assert max(computed(rows, members) for members in microbatches) <= room


@pytest.mark.parametrize("room", [Room(2000), Room(4000), Room(8, counts_rows=True)])
def test_scattered_groups_come_together_and_replicas_get_equal_work(room):
    rows = groups_of(np.random.default_rng(0), 16, 800, 100)
    loads = [sum(computed(rows, members) for members in each) for each in dealt(rows, 4, room)]
    assert sum(loads) < 1.001 * computed(rows, range(len(rows)))
    assert max(loads) < 1.05 * np.mean(loads)


def test_a_group_is_split_to_keep_every_replica_busy():
    rows = groups_of(np.random.default_rng(0), 1, 800, 100)
    assert [[len(x) for x in each] for each in dealt(rows, 2, Room(9000))] == [[4], [4]]


def test_verls_microbatches_stay_where_no_deal_is_faster():
    rng = np.random.default_rng(0)
    assert dealt(groups_of(rng, 8, 300, 60, rollouts=1), 2, Room(900)) is None
    assert dealt(groups_of(rng, 2, 300, 60), 2, Room(1, counts_rows=True)) is None
    # Three groups on two replicas would lose more than their short prompts save.
    assert dealt(groups_of(rng, 3, 40, 400), 2, Room(9000)) is None
