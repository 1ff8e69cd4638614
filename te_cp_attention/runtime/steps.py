"""What each kind of step does. A binder takes a step, and returns the action that runs it.

An action holds no tensor of the caller's, and no group: it finds them in the slots.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import rowops
from ..plan import program
from ..plan.program import (
    Attend,
    AttendBackward,
    Copy,
    Fill,
    Merge,
    New,
    Place,
    Post,
    Sink,
    Spread,
    Step,
    Wait,
)
from ..plan.runs import Ints, Rows
from ..uploads import on_device, upload
from .calls import bind_attend, bind_attend_backward, of_heads
from .views import Action, Setting, Slots, View, allocation, row_action, view_of


def _new(step: New, setting: Setting, _: Slots) -> Action:
    (x,) = step
    return allocation(x.buffer, *setting.geometry(x), setting.dtype(x), setting.device)


def _fill(step: Fill, _: Setting, slots: Slots) -> Action:
    target = view_of(step.target, slots)
    return lambda slots: target.of(slots).fill_(step.value)


def _index(rows: Rows | None, device: torch.device) -> Tensor | None:
    return on_device(rows.index, device) if rows is not None and rows.runs else None


def _row_views(places: tuple[Place, ...], slots: Slots) -> list[View]:
    """If one of them is a batch of ranges, the whole ones are cut to match."""
    copies = max([1 if x.rows is None or x.rows.runs else x.rows.copies for x in places])
    return [view_of(x, slots, copies) for x in places]


def _indices_of(step: Copy) -> Sequence[Ints | None]:
    if step.target.rows is not None and not step.target.rows.distinct:
        return step.target.rows.transposed
    return [x.rows.index if x.rows is not None and x.rows.runs else None for x in step[:2]]


def upload_indices(steps: list[Step], device: torch.device) -> None:
    """Of all copies at once. Binding them then finds each there."""
    found = [x for step in steps if type(step) is Copy for x in _indices_of(step)]
    upload([x for x in found if x is not None], device)


def _copy(step: Copy, setting: Setting, slots: Slots) -> Action:
    indices = [None if x is None else on_device(x, setting.device) for x in _indices_of(step)]
    return row_action(rowops.gather, _row_views(step[:2], slots), *indices, step.add)


def _spread(step: Spread, setting: Setting, slots: Slots) -> Action:
    operation = rowops.collect if step.back else rowops.spread
    where = _index(step.x.rows, setting.device)
    return row_action(operation, _row_views(step[:2], slots), where, step.deal, step.first_slot)


def _merge(step: Merge, setting: Setting, slots: Slots) -> Action:
    views = _row_views((step.out, step.other_out, step.lse, step.other_lse), slots)
    return row_action(rowops.merge, views, _index(step.out.rows, setting.device))


def _post(step: Post, *_: Any) -> Action:
    """The one transport. Every rank posts every exchange of its program, in the same order."""
    message, arrived, sent, received = step.message.buffer, step.arrived.buffer, *step[2:4]
    group = program.HEAD_GROUP if step.by_heads else program.KEY_GROUP

    def action(slots: Slots) -> None:
        slots[step.transfer] = dist.all_to_all_single(
            slots[arrived], slots[message], received, sent, group=slots[group], async_op=True
        )

    return action


def _wait(step: Wait, *_: Any) -> Action:
    def action(slots: Slots) -> None:
        slots.pop(step.transfer).wait()

    return action


def _sink(step: Sink, _: Setting, slots: Slots) -> Action:
    views = [view_of(place, slots) for place in step[1:] if place is not None]
    first, count = step.first_head, step.out.heads

    def action(slots: Slots) -> None:
        out, lse, *gradients = (view.of(slots) for view in views)
        sinks, is_empty = of_heads(slots[program.SINKS], first, count)[:, None], lse == -torch.inf
        if not gradients:  # Empty rows stay 0 and -inf, whatever the sinks hold.
            out.mul_(torch.sigmoid(lse - sinks).masked_fill_(is_empty, 0))
            lse.copy_(torch.where(is_empty, lse, torch.logaddexp(lse, sinks)))
            return
        pull = sum(gradients[1:]) - (out.to(lse.dtype) * gradients[0]).sum(-1, keepdim=True)
        terms = (torch.exp(sinks - lse) * pull).masked_fill_(lse.isinf(), 0).sum((0, 1, 3))
        total = slots[program.DSINKS][first : first + count]
        total += terms[: len(total)]

    return action


BINDERS: dict[type, Callable[[Any, Setting, Slots], Action]] = {
    **{New: _new, Fill: _fill, Copy: _copy, Spread: _spread, Merge: _merge, Sink: _sink},
    **{Post: _post, Wait: _wait, Attend: bind_attend, AttendBackward: bind_attend_backward},
}
