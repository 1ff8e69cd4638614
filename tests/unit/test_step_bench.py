"""The parts of `bench --step` that need no GPU."""

import numpy as np
import pytest

from te_cp_attention.plan.schedule import step_time
from te_cp_attention.tools.bench.step import contenders, packs
from te_cp_attention.tools.bench.step.contenders import Line
from te_cp_attention.tools.bench.step.playing import Turn, step_ms


@pytest.mark.parametrize("stages", [1, 2, 5])
def test_fixed_groups_play_as_the_dealer_expects(stages):
    costs = np.random.default_rng(0).random((7, 3))
    turns = [Turn(np.full(3, 2), row) for row in costs]
    found = step_ms(turns, stages), step_ms([turn.in_lockstep for turn in turns], stages)
    assert found == pytest.approx(np.array(step_time(costs, stages)))


def test_a_group_waits_for_the_last_of_its_ranks():
    apart, together = Turn(np.array([1, 1]), np.array([5, 1])), Turn(np.array([2]), np.array([2]))
    assert step_ms([apart, together, Turn(apart.sizes, apart.ms[::-1])], 1) == pytest.approx(12)


@pytest.mark.parametrize("lengths", packs.LENGTHS)
def test_packs_are_full(lengths):
    drawn = packs.packs_of(lengths, 20, seed=0)
    assert [pack.sum() for pack in drawn] == [packs.PACK] * 20 and min(map(min, drawn)) > 0


def test_a_line_is_found_again_from_packs_across_the_range():
    drawn, line = packs.across_the_range(6), Line("a2a", 8, 0.08, 2e-6, 0.0)
    assert len(drawn[0]) > 50 and len(drawn[-1]) == 1
    found = Line.fitted("a2a", 8, drawn, np.array([line.ms(pack, 8) for pack in drawn]))
    assert found[2:] == pytest.approx(line[2:], abs=1e-9)


def test_the_table_shows_whose_each_gain_is(monkeypatch):
    def stand_in_for_megatron(lengths, ranks, rows):
        return [[list(range(len(lengths)))] * ranks]

    monkeypatch.setattr(contenders, "dynamic_cp_turns", stand_in_for_megatron)
    ours, theirs = Line("balanced", 8, 0.04, 1e-6, 0), Line("a2a", 8, 0.08, 2e-6, 0)
    found = contenders.played(packs.CASES[0], [ours, theirs, Line("all_gather", 8, 1, 1, 0)])
    gain = {name: np.divide(found[contenders.TE], seconds) for name, seconds in found.items()}
    assert gain["Ours"] == pytest.approx([2, 2], rel=0.02) and (gain["TE, dealt"] > 1.05).all()
    assert gain["Ours, dealt"] == pytest.approx(2 * gain["TE, dealt"], rel=0.02)
    assert "{:.2f}x ({:.2f}x)".format(*gain["Ours, dealt"]) in contenders.table({"web": found})
