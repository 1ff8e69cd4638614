"""What the plans of different packs have in common, so that they can share their tapes.

Each microbatch brings a new pack, and recording a pass takes longer than a few of its layers run.
"""

from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..backends import launch
from ..backends.protocol import Request, Traits
from ..backends.selection import Allowed, select
from ..backends.tile import Tile
from ..indexing import DeviceArray, Rows
from .plan import Overlap, Plan, PlannedCall, Wave


class Outline(NamedTuple):
    """Plans with equal `form` make the same steps, each with its own `tables` and `tiles`.

    So `form` must hold every other value of a plan that the executor reads.
    """

    form: Hashable
    tables: list[DeviceArray]
    tiles: list[Tile]


def _only_call(wave: Wave) -> PlannedCall | None:
    """The one call that takes all of a wave's rows and keys, if there is no exchange of keys."""
    schedule, first = wave.schedule, wave.schedule.stages[0]
    is_whole = schedule.row_overlap is schedule.key_overlap is Overlap.NONE
    if len(schedule.stages) > 1 or first.fetch or len(first.calls) != 1 or not is_whole:
        return None
    return first.calls[0] if first.calls[0].tile.positions is None else None


def _outline(plan: Plan, traits: Traits, allowed: Allowed) -> Outline | None:
    forms: list[Hashable] = [plan.strategy, plan.saves_moved_queries, plan.saves_moved_keys]
    tables, tiles = [], []

    def form_of(rows: Rows) -> Hashable:
        if rows.index is not None:
            tables.append(rows.index)
        return rows.start, rows.stop, rows.copies, rows.step, rows.index is None

    for wave in plan.waves:
        call = _only_call(wave)
        if call is None or call.tile.segments is None:
            return None
        tile, heads = call.tile, wave.heads.stop - wave.heads.start
        request = Request(traits, tile.shape, 1, heads, wave.kv_heads)
        kernel_form = launch.form_of(select(request, allowed), request, tile)
        if kernel_form is None:
            return None
        tiles.append(tile)
        forms += kernel_form, form_of(call.rows), form_of(call.keys)
        forms += wave.heads.start, wave.heads.stop, wave.kv_heads
        if wave.queries is not None and wave.keys is not None:
            forms.append(wave.queries.order is wave.keys.order)
            for move in wave.queries, wave.keys:
                forms += move.split, move.slots.start, move.slots.stop
                forms += form_of(move.rows), form_of(move.order)
    return Outline(tuple(forms), tables, tiles)


_known: WeakKeyDictionary[Plan, dict[tuple[Traits, Allowed], Outline | None]] = WeakKeyDictionary()


def outline_of(plan: Plan, traits: Traits, allowed: Allowed) -> Outline | None:
    """None for a plan that must have tapes of its own."""
    known = _known.setdefault(plan, {})
    if (traits, allowed) not in known:
        known[traits, allowed] = _outline(plan, traits, allowed)
    return known[traits, allowed]
