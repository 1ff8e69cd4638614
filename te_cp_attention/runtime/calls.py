"""The two steps that call an attention kernel."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import rowops
from ..backends import launch
from ..backends.protocol import Call, Gradients, Kernel, Request, Shortcut, Traits
from ..backends.selection import Allowed, note_use, select
from ..plan import program
from ..plan.program import (
    Attend,
    AttendBackward,
    Place,
)
from ..randomness import seed_of_call
from ..uploads import on_device
from .views import Action, Setting, Slots, View, allocation, row_action, view_of


def of_heads(per_head: Tensor, first: int, count: int) -> Tensor:
    """With zeros for the heads that only fill a deal."""
    part = per_head[..., first : first + count]
    return part if part.size(-1) == count else F.pad(part, (0, count - part.size(-1)))


def request_for(step: Attend | AttendBackward, traits: Traits) -> Request:
    batch = step.q.batch * step.call.rows.copies
    return Request(traits, step.call.tile.shape, batch, step.q.heads, step.k.heads)


def _kernel_call(
    step: Attend | AttendBackward, setting: Setting, slots: Slots
) -> tuple[Kernel, Request, Callable[[Slots], Call]]:
    """The kernel, and what completes its call from the slots."""
    (_, _, tile, documents, _), device, heads = step.call, setting.device, step.q.heads
    request = request_for(step, setting.traits)
    kernel = select(request, setting.allowed)
    call = Call(tile, setting.traits, setting.scale, setting.softcap, setting.dropout)
    if tile.positions is None and not setting.dropout:
        return kernel, request, lambda _: call
    pairwise = [place and view_of(place, slots) for place in (step.bias, step.hidden)]

    def of_keys(x: Tensor) -> Tensor:
        assert tile.positions is not None
        keys = tile.positions.key_columns
        if keys.runs:
            return x.index_select(3, on_device(keys.index, device))
        return x[..., keys.start : keys.start + keys.count]

    def completed(slots: Slots) -> Call:
        bias, mask = (None if view is None else of_keys(view.of(slots)) for view in pairwise)
        if (slopes := slots[program.SLOPES]) is not None:
            if slopes.size(0) > 1 and documents is not None:
                slopes = slopes[on_device(documents, device)]
            slopes = of_heads(slopes, step.first_head, heads).contiguous()
        seed = seed_of_call(slots[program.SEED], step.number) if setting.dropout else 0
        return call._replace(seed=seed, bias=bias, mask=mask, slopes=slopes)

    return kernel, request, completed


def _keeper(made: list[Place], step: Attend | AttendBackward) -> Callable[[Slots, Any], None]:
    """Stores a kernel's results end to end, and with the strides that later steps were bound to."""
    known: dict[int, tuple[int, ...]] = {}

    def keep(slots: Slots, results: tuple[Tensor, ...]) -> None:
        for place, x in zip(made, results, strict=True):
            x = rowops.end_to_end(x) if step.call.rows.copies > 1 else x
            strides = known.setdefault(place.buffer, x.stride())
            if x.stride() != strides or x.data_ptr() % 16:
                x = x.new_empty_strided(x.shape, strides).copy_(x)
            slots[place.buffer] = x

    return keep


def _allocation_like(buffer: int, x: Tensor) -> Action:
    return allocation(buffer, x.shape, x.stride(), x.dtype, x.device)


def _repeat_of(
    shortcut: Shortcut | None,
    step: Attend | AttendBackward,
    inputs: list[View],
    made: list[Place],
    slots: Slots,
) -> Callable[[Slots, Call], None] | None:
    """What the step has just done, as allocations, copies and a launch on bare addresses."""
    if shortcut is None:
        return None
    views = inputs + [view_of(place, slots, step.call.rows.copies) for place in made]
    before, after = [_allocation_like(x.buffer, slots[x.buffer]) for x in made], []
    for at, (view, x) in enumerate(zip(list(views), shortcut.tensors, strict=True)):
        if slots[view.buffer].data_ptr() + view.start == x.data_ptr():
            continue
        copy = views[at] = View(-1 - at, (*x.shape, 1)[:4], (*x.stride(), 1)[:4])
        if copy.shape != view.shape:  # It was padded.
            return None
        before.append(_allocation_like(copy.buffer, x))
        if at < len(inputs):
            before.append(row_action(rowops.gather, [copy, view], None, None, False))
        else:
            after.append(row_action(rowops.gather, [view, copy], None, None, False))
        after.append(methodcaller("pop", copy.buffer))
    results = zip(views[len(inputs) :], made, strict=True) if step.call.tile.has_gaps else ()
    blanks = [(x.buffer, 0 if place.dim else -torch.inf) for x, place in results]
    run = shortcut.run

    def repeat(slots: Slots, call: Call) -> None:
        for action in before:
            action(slots)
        for buffer, value in blanks:
            slots[buffer].fill_(value)
        run(call, *[slots[x.buffer].data_ptr() + x.start for x in views])
        for action in after:
            action(slots)

    return repeat


def bind_attend(step: Attend, setting: Setting, slots: Slots) -> Action:
    kernel, _, call_for = _kernel_call(step, setting, slots)
    q, k, v = views = [view_of(place, slots) for place in (step.q, step.k, step.v)]
    made, repeat = [step.out, step.lse], None
    keep = _keeper(made, step)

    def action(slots: Slots) -> None:
        nonlocal repeat
        note_use(kernel.name)
        if repeat is not None:
            return repeat(slots, call_for(slots))
        part = launch.forward(kernel, q.of(slots), k.of(slots), v.of(slots), call_for(slots))
        keep(slots, part[:2])
        if part.max_logit is not None:
            so_far = slots[program.MAX_LOGIT][step.first_head : step.first_head + step.q.heads]
            torch.maximum(so_far, part.max_logit[: len(so_far)], out=so_far)
        repeat = _repeat_of(part.shortcut, step, views, made, slots)

    return action


def _through_the_lse(
    request: Request, allowed: Allowed, inputs: list[Tensor], dlse: Tensor, call: Call
) -> Gradients:
    """The LSE's gradient gives each score `weight * dlse`, and no kernel takes it.

    A backward gives just that if the output is 0, V is all ones and dO sums to `dlse`.
    """
    dout, q, k, v, _, lse = inputs
    traits = request.traits._replace(dropout=False, seed_on_device=False)
    kernel, out = select(request._replace(traits=traits), allowed), torch.zeros_like(dout)
    dout = torch.zeros_like(out)
    dlse = dlse.squeeze(3).masked_fill(lse == -torch.inf, 0)
    # A power of two that brings it into the range of fp16, whatever the loss is scaled by.
    unit = dlse.abs().nan_to_num(0, 0).max().log2().floor().clamp(min=-100).exp2()
    dout[..., 0] = dlse / unit
    call = call._replace(traits=traits, dropout=0.0)
    dq, dk, dv, dbias, _ = launch.backward(kernel, dout, q, k, torch.ones_like(v), out, lse, call)
    dq, dk = dq.to(unit.dtype) * unit, dk.to(unit.dtype) * unit
    return Gradients(dq, dk, dv, None if dbias is None else (dbias.to(unit.dtype) * unit).to(dbias))


def _add_pairs(total: Tensor, step: AttendBackward, term: Tensor) -> None:
    """Tiles may share hidden pairs, where the gradient is zero, so this rounds nothing."""
    assert step.call.tile.positions is not None
    row, key = (
        on_device(x.index, total.device) if x.runs else slice(x.start, x.start + x.count)
        for x in (step.call.rows, step.call.tile.positions.key_columns)
    )
    if isinstance(row, Tensor) and isinstance(key, Tensor):
        total[row[:, None], :, :, key] += term.permute(0, 3, 1, 2)
    else:
        total[row, :, :, key] += term


def bind_attend_backward(step: AttendBackward, setting: Setting, slots: Slots) -> Action:
    kernel, request, call_for = _kernel_call(step, setting, slots)
    views = [view_of(x, slots) for x in (step.dout, step.q, step.k, step.v, step.out, step.lse)]
    made, dlse = [step.dq, step.dk, step.dv], step.dlse and view_of(step.dlse, slots)
    keep, repeat = _keeper(made, step), None

    def action(slots: Slots) -> None:
        nonlocal repeat
        note_use(kernel.name)
        call = call_for(slots)
        if repeat is not None:
            return repeat(slots, call)
        dout, q, k, v, out, lse = [view.of(slots) for view in views]
        lse = lse.squeeze(3)
        terms = [launch.backward(kernel, dout, q, k, v, out, lse, call)]
        if dlse is not None:
            inputs = [dout, q, k, v, out, lse]
            terms.append(_through_the_lse(request, setting.allowed, inputs, dlse.of(slots), call))
            terms[0].dq.add_(terms[1].dq)
            terms[0].dk.add_(terms[1].dk)
        keep(slots, terms[0][:3])
        for term in terms:
            if step.dbias is not None and term.dbias is not None:
                _add_pairs(slots[step.dbias.buffer], step, term.dbias)
        if dlse is None:
            repeat = _repeat_of(terms[0].shortcut, step, views, made, slots)

    return action
