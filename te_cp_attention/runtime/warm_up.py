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
from ..capture import is_capturing
from ..plan.problem import HeadSplit
from ..plan.runs import Rows
from ..plan.tile import KERNEL_BLOCK, Segments, Tile
from ..plan.tiling import KernelCall
from ..plan.waves import cuts_by_heads, split_heads
from . import calls
from .context import Context, Named

# Rows of a rank, by whether it has a GPU. Smaller packs are rarely trained on.
WARMED_FROM = {True: 2048, False: math.inf}

_warm: set[tuple[object, ...]] = set()


class _Band(NamedTuple):
    left: int | None
    right: int | None
    is_square: bool = True
    is_irregular: bool = False


def _kinds(context: Context, x: Named, size: int) -> Iterator[tuple[Named, _Band, int]]:
    """Operands as a strategy gives them to a kernel, their band, and their usual rows."""
    plan, comm_type = context.plan, context.options.comm_type
    tiles = [call.tile for call in plan.waves[0].schedule.stages[0].calls]
    irregular = {_Band(None, None, is_irregular=True)} if plan.tensors.irregular else set()
    whole = {_Band(tile.left, tile.right) for tile in tiles if not tile.irregular} | irregular
    # Fetched keys are unmasked, but for the far edge of a window, which is causal in reverse.
    is_windowed = any(shape.windowed for shape, _, _ in plan.demands)
    fetched = {_Band(None, None), *[_Band(None, 0), _Band(None, 0, False)] * is_windowed}

    given = {name: x[name][:KERNEL_BLOCK] for name in "qkv"}
    copied = {name: each.contiguous() for name, each in given.items()}
    if comm_type in ("auto", "p2p", "all_gather"):
        yield from product([given], whole, [plan.rows])
        yield from product([copied, copied | {"q": given["q"]}], fetched, [plan.rows])
    if comm_type in ("auto", "a2a"):
        q_split, kv_split = split_heads(plan.tensors.heads, plan.tensors.kv_heads, size)
        slots = {"q": q_split.slots, "k": kv_split.slots, "v": kv_split.slots}
        for waves in (1, 2) if cuts_by_heads(plan.tensors, kv_split, 2) else (1,):
            moved = {name: _zeros(x[name], KERNEL_BLOCK, slots[name] // waves) for name in slots}
            # A wave of documents has any part of the tokens.
            yield from product([moved], whole, [plan.rows * size * n // 4 for n in (2, 3, 4)])


def _zeros(like: Tensor, rows: int, heads: int) -> Tensor:
    return like.new_zeros(rows, like.size(1), heads, like.size(3))


def _attend(context: Context, x: Named, band: _Band, usual: int) -> None:
    rows = KERNEL_BLOCK if band.is_square else KERNEL_BLOCK // 2
    segments = Segments(*np.array([[0], [rows], [0], [KERNEL_BLOCK]]))
    tile = Tile(rows, KERNEL_BLOCK, band.left, band.right, segments, usual_rows=usual)
    tile = Tile(rows, KERNEL_BLOCK, irregular=tile.slices) if band.is_irregular else tile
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
    if not is_large or plan.tensors.is_positional or is_capturing():
        return
    is_windowed = any(shape.windowed for shape, _, _ in plan.demands)
    kind = size, plan.rows.bit_length(), plan.tensors, is_windowed, context.traits, options
    if kind in _warm:
        return
    _warm.add(kind)
    for operands, band, usual in _kinds(context, x, size):
        # This pack may not need the kernel, so it must not fail for it.
        with suppress(NoKernelError, torch.cuda.OutOfMemoryError):
            _attend(context._replace(max_logit=None), operands, band, usual)
    _move_rows(x)
