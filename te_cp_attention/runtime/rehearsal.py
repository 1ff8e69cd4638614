"""Build, in the first step, the kernels that `auto` may choose for later packs.

A new kind of call takes seconds to compile and to prove, and all ranks would wait for it in
mid-run. So the first large pack also runs under each likely strategy, with zeros for messages.
"""

from contextlib import suppress
from itertools import product

import torch

from .. import rowops
from ..backends.selection import NoKernelError
from ..mask import Contents
from ..plan.planner import likely_programs
from ..plan.program import DLSE, DOUT, DSINKS, SINKS, Fill, Post, Program, Step, Wait
from .jobs import Job, Order, job_of, planned_tensors, problem_of
from .views import Slots

REHEARSED_FROM = 2048  # rows of a rank. Smaller packs are rarely trained on.

_rehearsed: set[tuple[object, ...]] = set()


def _alone(steps: list[Step]) -> list[Step]:
    return [Fill(x.arrived, 0) if type(x) is Post else x for x in steps if type(x) is not Wait]


def _without_messages(x: Program) -> Program:
    ends = x.out, x.lse, x.saved, x.demands
    return Program(
        x.strategy, x.tensors, _alone(x.forward), *ends, lambda: (_alone(x.backward), x.gradients)
    )


def _run(job: Job, slots: Slots, needs_grad: bool) -> None:
    job.forward(slots)
    if needs_grad:
        for gradient, result in (DOUT, job.program.out), (DLSE, job.program.lse):
            slots[gradient] = result and torch.zeros_like(slots[result.buffer])
        slots[DSINKS] = None if slots[SINKS] is None else torch.zeros_like(slots[SINKS])
        job.backward(slots)


def _build_row_kernels(order: Order) -> None:
    """Which of them a pack needs depends on how its calls happen to overlap."""
    tensors, wide = order.tensors, rowops.sum_dtype(order.dtype)

    def row(dim: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(1, 1, tensors.heads, dim, dtype=dtype, device=order.device)

    rowops.gather(row(1, wide), row(1, wide), None, None, False)
    dtypes = order.dtype, wide
    for dim, one, other in product({tensors.qk_dim, tensors.v_dim}, dtypes, dtypes):
        rowops.gather(row(dim, one), row(dim, other), None, None, False)
    for dtype in dtypes:
        outs = row(tensors.v_dim, dtype), row(tensors.v_dim, order.dtype)
        rowops.merge(*outs, row(1, wide), row(1, wide), None)


def is_due(order: Order) -> bool:
    is_large = order.device.type == "cuda" and order.size > 1 and order.rows >= REHEARSED_FROM
    return is_large and order.placement.comm_type == "auto" and Contents.is_packed(order.mask)


def rehearse(order: Order, slots: Slots) -> None:
    """It sends nothing, and leaves `slots` and its tensors as they are."""
    kind = order.size, order.rows.bit_length(), *order[5:]
    if kind in _rehearsed:
        return
    problem = problem_of(Contents.of(order.mask), order.layout, order.size, planned_tensors(order))
    for program in likely_programs(problem, order.placement):
        _rehearsed.add(kind)
        # This pack does not need the program, so it must not fail for it.
        with suppress(NoKernelError, torch.cuda.OutOfMemoryError):
            _run(job_of(_without_messages(program), order), dict(slots), order.options.needs_grad)
    if kind in _rehearsed:
        _build_row_kernels(order)
