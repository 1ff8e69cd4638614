"""The ring: queries stay, keys come stage by stage, and their gradients go straight home.

Overlap is only the order of the lines: each transfer is posted before the kernel that hides it.
Without CP, and after Ulysses, there is one stage, which has the keys at hand.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .. import rowops
from ..plan.planner import FETCHED_KEYS, KEY_SIDE
from ..plan.stages import Stage
from ..plan.tiling import KernelCall
from ..plan.waves import Wave
from . import calls, sinks
from .context import Context, Named
from .route import Transfer, Widths, one_ahead, parts_of
from .sums import Sum, merge


def _key_widths(context: Context, wave: Wave) -> Widths:
    sizes = context.plan.sizes_in(wave)
    return [sizes[name][2:] for name in KEY_SIDE]


def _post_keys(context: Context, wave: Wave, x: Named, stage: Stage) -> Transfer | None:
    if stage.route is None or FETCHED_KEYS in x:
        return None
    widths = _key_widths(context, wave)
    transfer = Transfer(stage.route, context.groups.keys, x["k"], widths, back=False)
    for part, name in zip(transfer.message, KEY_SIDE, strict=True):
        rowops.copy(part, x[name], stage.route.rows)
    return transfer.post()


def _as_keys(context: Context, wave: Wave, arrived: Tensor) -> Named:
    return dict(zip(KEY_SIDE, parts_of(arrived, _key_widths(context, wave)), strict=True))


def _numbered(context: Context, wave: Wave, stage: Stage) -> Iterator[tuple[KernelCall, int]]:
    """Its calls, each with a number that no other has."""
    stages, waves = wave.schedule.stages, context.plan.waves
    for at, call in enumerate(stage.calls):
        yield call, (at * len(stages) + stage.number) * len(waves) + wave.number


def forward(context: Context, wave: Wave, x: Named) -> Named:
    """The output and the LSE, and the fetched keys if they are to be saved."""
    schedule, sizes, q, results = wave.schedule, context.plan.sizes_in(wave), x["q"], {}
    new_sum = partial(Sum, context.geometry, is_deep=lambda: schedule.rows_overlap_deeply)
    out = new_sum(q, sizes["out"])
    lse = new_sum(q.new_empty(0, dtype=rowops.sum_dtype(q.dtype)), sizes["lse"])

    def attend(stage: Stage, arrived: Tensor | None) -> None:
        inputs = x if arrived is None else x | _as_keys(context, wave, arrived)
        for call, number in _numbered(context, wave, stage):
            part = calls.forward(context, call, number, wave.first_head, inputs)
            merge(out, lse, call.rows, *part)
            del part  # before the next kernel allocates
        if arrived is not None and schedule.saves_keys:
            results[FETCHED_KEYS] = arrived

    for stage, fetch in one_ahead(schedule.stages, partial(_post_keys, context, wave, x)):
        attend(stage, fetch.wait() if fetch else None)
    results["lse"] = lse.result(-torch.inf)
    if context.sinks is not None:
        sinks.forward(context.sinks, wave.first_head, out.running(), results["lse"])
    return results | {"out": out.result()}


def _half(x: Tensor, which: int | None) -> Tensor:
    return x if which is None else x.chunk(2, 2)[which]


class _HeadGroup:
    """The backward of all heads, or of one half of them."""

    def __init__(
        self, context: Context, wave: Wave, x: Named, totals: Named, half: int | None
    ) -> None:
        """`totals` has the gradients that are allocated already."""
        self.context, self.wave, self.half, self.dbias = context, wave, half, totals.get("bias")
        self.x = {name: _half(each, half) for name, each in x.items() if name != FETCHED_KEYS}
        schedule, sizes = wave.schedule, context.plan.sizes_in(wave)

        def new_sum(name: str, is_deep: Callable[[], bool]) -> Sum:
            into = _half(totals[name], half) if name in totals else None
            shape = sizes[name] if into is None else into.shape
            return Sum(context.geometry, x["q"], shape, is_deep, into)

        self.dq = new_sum("q", lambda: schedule.rows_overlap_deeply)
        self.key_sums = [new_sum(name, lambda: schedule.keys_overlap_deeply) for name in KEY_SIDE]

    def _attend(self, stage: Stage, x: Named, dk_sum: Sum, dv_sum: Sum) -> None:
        context, first_head = self.context, self.wave.first_head
        for call, number in _numbered(context, self.wave, stage):
            dq, dk, dv = calls.backward(context, call, number, first_head, x, self.dbias)
            self.dq.add(call.rows, dq)
            dk_sum.add(call.keys, dk)
            dv_sum.add(call.keys, dv)
            del dq, dk, dv  # before the next kernel allocates

    def on_own_keys(self, stage: Stage) -> None:
        self._attend(stage, self.x, *self.key_sums)

    def on_fetched_keys(self, stage: Stage, keys: Named, returning: Transfer) -> None:
        geometry, parts = self.context.geometry, [_half(x, self.half) for x in returning.message]
        sums = [Sum(geometry, x, x.shape, lambda: stage.keys_overlap_deeply, x) for x in parts]
        self._attend(stage, self.x | {name: _half(x, self.half) for name, x in keys.items()}, *sums)
        for total in sums:
            total.result()

    def add_returned(self, returned: Transfer, arrived: Tensor) -> None:
        for total, term in zip(self.key_sums, parts_of(arrived, returned.widths), strict=True):
            total.add(returned.route.rows, _half(term, self.half), may_keep=False)


def backward(context: Context, wave: Wave, x: Named) -> Named:
    """The gradients, by the names of their inputs.

    A stage has two transfers, the next fetch and the last return. With
    `CUDA_DEVICE_MAX_CONNECTIONS=1`, one that is posted right after another holds up the next
    kernel. So large stages run in two halves of their heads, with one transfer posted before each.
    """
    schedule, sizes, totals = wave.schedule, context.plan.sizes_in(wave), Named()
    if context.sinks is not None and context.dsinks is not None:
        sinks.backward(context.sinks, wave.first_head, x, context.dsinks)
    if schedule.in_halves:
        totals = {name: context.geometry.new(x["q"], sizes[name]) for name in "qkv"}
    if context.plan.tensors.bias_gradient:
        totals["bias"] = x["bias"].new_zeros(x["bias"].shape)
    halves = (0, 1) if schedule.in_halves else (None,)
    groups = [_HeadGroup(context, wave, x, totals, half) for half in halves]
    # Work on own keys hides the first fetch. What is not needed for that hides the last return.
    own_before = 0 if FETCHED_KEYS in x else 1

    def settle(returned: Transfer | None) -> None:
        if returned is not None:
            arrived = returned.wait()
            for group in groups:
                group.add_returned(returned, arrived)

    def attend(stage: Stage, arrived: Tensor, earlier: Transfer | None) -> Transfer:
        assert stage.route is not None
        keys, widths = _as_keys(context, wave, arrived), _key_widths(context, wave)
        returning = Transfer(stage.route, context.groups.keys, arrived, widths, back=True)
        for group in groups[:-1]:
            group.on_fetched_keys(stage, keys, returning)
        posted = earlier and earlier.post()
        groups[-1].on_fetched_keys(stage, keys, returning)
        settle(posted)
        return returning

    returning = None
    for stage, fetch in one_ahead(schedule.stages, partial(_post_keys, context, wave, x)):
        if stage.route is None:
            for group in groups[:own_before]:
                group.on_own_keys(stage)
        else:
            returning = attend(stage, fetch.wait() if fetch else x[FETCHED_KEYS], returning)
    posted = returning and returning.post()
    for group in groups[own_before:] if schedule.stages[0].route is None else ():
        group.on_own_keys(schedule.stages[0])
    dq = [group.dq.result() for group in groups]  # while the last gradients travel
    settle(posted)
    dk, dv = zip(*([total.result() for total in group.key_sums] for group in groups), strict=True)
    return totals if schedule.in_halves else {"q": dq[0], "k": dk[0], "v": dv[0]} | totals
