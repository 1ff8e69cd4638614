"""One kernel call, forward and backward: take its rows and keys, and choose its kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import rowops
from ..backends import launch
from ..backends.protocol import Call, Gradients, Kernel, Request
from ..backends.selection import Allowed, note_use, select
from ..plan.planner import KEY_SIDE
from ..plan.runs import Rows
from ..plan.tiling import KernelCall
from ..randomness import seed_of_call
from ..uploads import on_device
from .context import Context, Named


def of_heads(per_head: Tensor, first: int, count: int) -> Tensor:
    """With zeros for the heads that only fill a split."""
    part = per_head[..., first : first + count]
    return part if part.size(-1) == count else F.pad(part, (0, count - part.size(-1)))


def _as_index(rows: Rows, device: torch.device) -> Tensor | slice:
    return rows.as_slice or on_device(rows.index, device)


def _taken(placed: KernelCall, x: Named) -> Named:
    device, positions = x["q"].device, placed.tile.positions
    taken = {
        name: rowops.take(each, placed.keys if name in KEY_SIDE else placed.rows)
        for name, each in x.items()
    }
    for name in taken.keys() & {"bias", "hidden"}:
        assert positions is not None
        taken[name] = taken[name][..., _as_index(positions.key_columns, device)]
    return taken


def _prepared(
    context: Context, placed: KernelCall, number: int, first_head: int, x: Named
) -> tuple[Kernel, Request, Call]:
    """`x` is taken already. `number` is for dropout's seed, and the same in both passes."""
    options, slopes, (_, batch, heads, _) = context.options, context.slopes, x["q"].shape
    request = Request(context.traits, placed.tile.shape, batch, heads, x["k"].size(2))
    kernel = select(request, options.allowed)
    note_use(kernel.name)
    if slopes is not None:
        if slopes.size(0) > 1 and placed.documents is not None:
            slopes = slopes[on_device(placed.documents, slopes.device)]
        slopes = of_heads(slopes, first_head, heads).contiguous()
    seed = seed_of_call(context.seed, number) if options.dropout else 0
    numbers = options.scale, options.softcap, options.dropout, seed
    call = Call(placed.tile, context.traits, *numbers, x.get("bias"), x.get("hidden"), slopes)
    return kernel, request, call


def _end_to_end(placed: KernelCall, *results: Tensor) -> list[Tensor]:
    return [rowops.end_to_end(x) if placed.rows.copies > 1 else x for x in results]


def forward(
    context: Context, placed: KernelCall, number: int, first_head: int, x: Named
) -> list[Tensor]:
    """The output and the LSE of its rows."""
    x = _taken(placed, x)
    kernel, _, call = _prepared(context, placed, number, first_head, x)
    part = launch.forward(kernel, x["q"], x["k"], x["v"], call)
    if context.max_logit is not None and part.max_logit is not None:
        so_far = context.max_logit[first_head : first_head + len(part.max_logit)]
        torch.maximum(so_far, part.max_logit[: len(so_far)], out=so_far)
    return _end_to_end(placed, part.out, part.lse.unsqueeze(3))


def _through_the_lse(request: Request, allowed: Allowed, x: Named, call: Call) -> Gradients:
    """The LSE's gradient gives each score `weight * dlse`, and no kernel takes it.

    A backward gives just that if the output is 0, V is all ones and dO sums to `dlse`.
    """
    traits = request.traits._replace(dropout=False, seed_on_device=False)
    kernel, lse = select(request._replace(traits=traits), allowed), x["lse"].squeeze(3)
    out, dout, ones = (
        torch.zeros_like(x["dout"]),
        torch.zeros_like(x["dout"]),
        torch.ones_like(x["v"]),
    )
    dlse = x["dlse"].squeeze(3).masked_fill(lse == -torch.inf, 0)
    # A power of two that brings it into the range of fp16, whatever the loss is scaled by.
    unit = dlse.abs().nan_to_num(0, 0).max().log2().floor().clamp(min=-100).exp2()
    dout[..., 0] = dlse / unit
    call = call._replace(traits=traits, dropout=0.0)
    dq, dk, dv, dbias = launch.backward(kernel, dout, x["q"], x["k"], ones, out, lse, call)
    dq, dk = dq.to(unit.dtype) * unit, dk.to(unit.dtype) * unit
    return Gradients(dq, dk, dv, None if dbias is None else (dbias.to(unit.dtype) * unit).to(dbias))


def _add_pairs(total: Tensor, placed: KernelCall, term: Tensor) -> None:
    """Tiles may share hidden pairs, where the gradient is zero, so this rounds nothing."""
    assert placed.tile.positions is not None
    row, key = (
        _as_index(x, total.device) for x in (placed.rows, placed.tile.positions.key_columns)
    )
    if isinstance(row, Tensor) and isinstance(key, Tensor):
        total[row[:, None], :, :, key] += term.permute(0, 3, 1, 2)
    else:
        total[row, :, :, key] += term


def backward(
    context: Context,
    placed: KernelCall,
    number: int,
    first_head: int,
    x: Named,
    dbias: Tensor | None,
) -> list[Tensor]:
    """dQ of its rows, and dK and dV of its keys. It adds to `dbias`. `x` has the merged results."""
    x = _taken(placed, x)
    kernel, request, call = _prepared(context, placed, number, first_head, x)
    inputs = x["dout"], x["q"], x["k"], x["v"], x["out"], x["lse"].squeeze(3)
    terms = [launch.backward(kernel, *inputs, call)]
    if "dlse" in x:
        terms.append(_through_the_lse(request, context.options.allowed, x, call))
        terms[0].dq.add_(terms[1].dq)
        terms[0].dk.add_(terms[1].dk)
    for term in terms:
        if dbias is not None and term.dbias is not None:
            _add_pairs(dbias, placed, term.dbias)
    return _end_to_end(placed, terms[0].dq, terms[0].dk, terms[0].dv)
