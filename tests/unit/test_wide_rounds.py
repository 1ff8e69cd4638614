"""The rounds of the kernel for wide heads, against the dense mask."""

import numpy as np
import pytest

from te_cp_attention.backends.wide_rounds import BLOCK, rounds_of
from te_cp_attention.plan.tile import Segments, Tile


def random_tile(random):
    rows = random.integers(1, 600, random.integers(1, 4))
    keys, gaps = rows + random.integers(0, 300, len(rows)), random.integers(0, 9, len(rows))
    q_stop, k_stop = (rows + gaps).cumsum(), (keys + gaps).cumsum()
    left, right = [(None, None), (None, 0), (200, 0), (5, 140)][random.integers(4)]
    segments = Segments(q_stop - rows, rows, k_stop - keys, keys)
    return Tile(int(q_stop[-1]), int(k_stop[-1]), left, right, segments)


def cells(tile, patches, workspace):
    """For each pair, one more than the cell of the workspace that the patches give it."""
    found = np.zeros((tile.rows, tile.keys), int)
    for row, row_stop, key, key_stop, down, across, *_ in patches:
        rows = BLOCK * down + np.arange(row_stop - row)
        keys = BLOCK * across + np.arange(key_stop - key)
        assert rows[-1] < workspace[0] and keys[-1] < workspace[1]
        found[row:row_stop, key:key_stop] += 1 + rows[:, None] * workspace[1] + keys
    return found


def times_seen(tile, patches):
    found = np.zeros((tile.rows, tile.keys), int)
    for row, row_stop, key, key_stop, _, _, lo, hi in patches:
        lead = np.arange(key, key_stop) - np.arange(row, row_stop)[:, None]
        inside = (lo <= lead) & (lead <= hi)
        assert inside.any()
        found[row:row_stop, key:key_stop] += inside
    return found


@pytest.mark.parametrize("seed", range(16))
def test_rounds_meet_each_visible_pair_once_and_agree_on_where_it_is_stored(seed):
    tile, capacity = random_tile(np.random.default_rng(seed)), [1, 5, 12, 1000][seed % 4]
    patches, whole_rows, workspace, rounds = rounds_of(tile, capacity)
    first, stop, _ = tile.row_ranges[:, :, None]
    visible = (first <= np.arange(tile.keys)) & (np.arange(tile.keys) < stop)
    assert workspace[0] * workspace[1] <= capacity * BLOCK**2
    assert (times_seen(tile, patches[whole_rows]) == visible).all()
    blocks = [at for part in rounds for at in part.blocks]
    assert (times_seen(tile, patches[blocks]) == visible).all()
    for part in rounds:
        stored, by_row, by_key = (cells(tile, patches[kind], workspace) for kind in part)
        assert (stored == by_row).all() and (stored == by_key).all()
        assert np.bincount(stored[stored > 0]).max() == 1
        assert len(set(patches[part.row_strips, 0])) == len(part.row_strips)
        assert len(set(patches[part.key_strips, 2])) == len(part.key_strips)
