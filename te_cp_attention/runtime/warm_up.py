"""Build, in the first step, the kernels that later packs may need.

A new kind of call takes seconds to compile and to prove, and all ranks would wait for it in
mid-run. Kernels are built for a pack's usual size whatever a call's own, so a few rows are enough.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import rowops
from ..backends.protocol import Request
from ..backends.selection import NoKernelError, require_kernel
from ..plan.planner import Plan
from ..plan.problem import HeadSplit
from ..plan.runs import Rows
from ..plan.tile import KERNEL_BLOCK, Segments, Tile
from ..plan.tiling import KernelCall
from ..plan.waves import split_heads
from . import calls
from .context import Context, Named

# Rows of a rank, by whether it has a GPU. Smaller packs are rarely trained on.
WARMED_FROM = {True: 2048, False: math.inf}

_warm: set[tuple[object, ...]] = set()


class _Band(NamedTuple):
    left: int | None
    right: int | None
    is_square: bool = True


def _bands(plan: Plan) -> set[_Band]:
    """A pack's own, and those that cutting its documents may give."""
    bands = {_Band(x.tile.left, x.tile.right, x.tile.shape.square) for x in plan.calls}
    has_window = any(band.left is not None for band in bands)
    return bands | {_Band(None, None), _Band(None, 0), _Band(None, 0, is_square=not has_window)}


def _operands(context: Context, x: Named, size: int) -> Iterator[tuple[Named, int]]:
    """As each strategy gives them to a kernel, with the rows that it usually has."""
    rows, given = context.plan.rows, {name: x[name][:KERNEL_BLOCK] for name in "qkv"}
    copied = {name: each.contiguous() for name, each in given.items()}
    if context.options.comm_type != "a2a":
        yield from ((each, rows) for each in (given, copied | {"q": given["q"]}, copied))
    if context.options.comm_type in ("auto", "a2a"):
        q_split, kv_split = split_heads(x["q"].size(2), x["k"].size(2), size)
        for waves in (1, 2) if kv_split.slots % 2 == 0 and kv_split.is_exact else (1,):
            slots = {"q": q_split.slots, "k": kv_split.slots, "v": kv_split.slots}
            moved = {name: _zeros(x[name], KERNEL_BLOCK, slots[name] // waves) for name in slots}
            # A wave of documents has any part of the tokens.
            yield from ((moved, rows * size * quarters // 4) for quarters in (2, 3, 4))


def _zeros(like: Tensor, rows: int, heads: int) -> Tensor:
    return like.new_zeros(rows, like.size(1), heads, like.size(3))


def _attend(context: Context, x: Named, band: _Band, usual: int) -> None:
    rows = KERNEL_BLOCK if band.is_square else KERNEL_BLOCK // 2
    segments = Segments(*np.array([[0], [rows], [0], [KERNEL_BLOCK]]))
    tile = Tile(rows, KERNEL_BLOCK, band.left, band.right, segments, usual_rows=usual)
    request = Request(context.traits, tile.shape, x["q"].size(1), x["q"].size(2), x["k"].size(2))
    require_kernel(request, context.options.allowed)
    call = KernelCall(Rows.range(0, rows), Rows.range(0, KERNEL_BLOCK), tile)
    out, lse = calls.forward(context, call, 0, 0, x)
    if context.options.needs_grad:
        calls.backward(context, call, 0, 0, x | {"out": out, "lse": lse, "dout": out}, None)


def _move_rows(x: Named) -> None:
    """Each kernel is compiled for its dtypes and its width alone."""
    row, split = Rows.range(0, 1), HeadSplit(1, 1, 1, 1)
    dtypes = x["q"].dtype, rowops.sum_dtype(x["q"].dtype)
    lse = x["q"].new_zeros(1, 1, 1, 1, dtype=dtypes[1])
    widths = product([_zeros(x["q"], 1, 1), _zeros(x["v"], 1, 1)], dtypes, dtypes)
    for target, source in [(lse, lse), *((each.to(a), each.to(b)) for each, a, b in widths)]:
        rowops.copy(target, source)
        rowops.put(target, row, source)
        if target.dtype == source.dtype:
            rowops.spread(target, source, row, split, 0, 0)
            rowops.collect(target, source, row, split, 0, 0)
        if source.dtype == dtypes[0] and source is not lse:
            rowops.merge(target, lse, row, source, lse)


def warm_up(context: Context, x: Named, size: int) -> None:
    """For a pack under CP. It sends nothing, and changes no tensor."""
    plan, options = context.plan, context.options
    is_large = min(plan.rows, plan.keys) >= WARMED_FROM[x["q"].is_cuda]
    if not is_large or plan.tensors.is_positional:
        return
    kind = size, plan.rows.bit_length(), plan.tensors, context.traits, options
    if kind in _warm:
        return
    _warm.add(kind)
    for (operands, usual), band in product(_operands(context, x, size), _bands(plan)):
        # This pack may not need the kernel, so it must not fail for it.
        with suppress(NoKernelError, torch.cuda.OutOfMemoryError):
            _attend(context._replace(max_logit=None), operands, band, usual)
    _move_rows(x)
