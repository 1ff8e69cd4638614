"""Call a kernel, giving it its input in the form that it needs."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import rowops, tape
from ..indexing import Rows
from ..randomness import default_generator_at
from . import splitting
from .protocol import Call, Gradients, Kernel, Needs, Partial, Request
from .tile import Tile

Result = TypeVar("Result")

STATE_NOT_KEPT = object()


def _invoke(kernel: Kernel, method: Callable[..., Result], *arguments: Any) -> Result:
    return method(*arguments) if kernel.needs.tapes_itself else tape.call(method, *arguments)


def padded_dims(needs: Needs, qk_dim: int, v_dim: int) -> tuple[int, int]:
    if needs.equal_dims:
        qk_dim = v_dim = max(qk_dim, v_dim)
    return qk_dim + -qk_dim % needs.dim_multiple, v_dim + -v_dim % needs.dim_multiple


def _fit(x: Tensor, needs: Needs, dim: int) -> Tensor:
    tokens, batch, heads, own_dim = x.shape
    if own_dim != dim:
        x = F.pad(x, (0, dim - own_dim))
    if not needs.aligned:
        return x
    token, entry, head, last = x.stride()
    span = (tokens - 1) * token + (batch - 1) * entry + heads * head
    misaligned = ((token | entry | head) * x.element_size() | x.data_ptr()) % 16
    if last == 1 and token and entry and head and not misaligned and span < splitting.REACH:
        return x
    return x.new_empty(x.shape).copy_(x)


def _trim(x: Tensor, dim: int) -> Tensor:
    return x if x.size(3) == dim else x[..., :dim].contiguous()


def _scatter(x: Tensor, rows: Rows, count: int, fill: float) -> Tensor:
    whole = x.new_full((count, *x.shape[1:]), fill)
    rowops.put(whole, rows, x)
    return whole


def form_of(kernel: Kernel, request: Request, tile: Tile) -> Hashable | None:
    """All of a packed tile that decides the steps below. None if its documents do too."""
    needs, (traits, shape, batch, heads, _) = kernel.needs, request
    is_whole = splitting.runs_whole(max(tile.rows, tile.keys), batch, heads, shape, traits, needs)
    if needs.pack_form is None or not is_whole or (needs.no_gaps and tile.has_gaps):
        return None
    return kernel.name, tile.rows, tile.keys, tile.has_gaps, needs.pack_form(tile, traits)


def forward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
    needs, tile = kernel.needs, call.tile
    if needs.no_gaps and tile.has_gaps:
        tight, rows, keys = tile.compacted
        q, k, v = rowops.take(q, rows), rowops.take(k, keys), rowops.take(v, keys)
        part = forward(kernel, q, k, v, call._replace(tile=tight))
        out, lse = (
            _scatter(part.out, rows, tile.rows, 0),
            _scatter(part.lse, rows, tile.rows, -torch.inf),
        )
        return part._replace(out=out, lse=lse)
    if halves := splitting.halves(q, v, call, needs):
        parts = [
            forward(kernel, h.of_queries(q), h.of_keys(k), h.of_keys(v), h.call) for h in halves
        ]
        outs, lses, states, logits = zip(*parts, strict=True)
        axis, greatest = halves[0].axis, None
        if call.traits.max_logit:
            greatest = torch.cat(logits) if axis == splitting.HEADS else torch.maximum(*logits)
        return Partial(torch.cat(outs, axis), torch.cat(lses, axis), states, greatest)
    own_v_dim = v.size(3)
    qk_dim, v_dim = padded_dims(needs, q.size(3), own_v_dim)
    q, k, v = _fit(q, needs, qk_dim), _fit(k, needs, qk_dim), _fit(v, needs, v_dim)
    if call.dropout and needs.default_generator:
        with default_generator_at(q.device, int(call.seed)):
            part = _invoke(kernel, kernel.forward, q, k, v, call)
    else:
        part = _invoke(kernel, kernel.forward, q, k, v, call)
    return part if v_dim == own_v_dim else part._replace(out=_trim(part.out, own_v_dim))


def _joined_gradient(of: Tensor, parts: tuple[Tensor, ...], axis: int) -> Tensor:
    shared_by_both = parts[0].shape == of.shape
    return parts[0] + parts[1] if shared_by_both else torch.cat(parts, axis)


def backward(
    kernel: Kernel,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    call: Call,
    state: Any,
) -> Gradients:
    needs, tile = kernel.needs, call.tile
    if state is STATE_NOT_KEPT:
        # A compiled graph cannot carry a kernel's own record of its dropout; the seed remakes it.
        remake = call.dropout and needs.default_generator
        state = forward(kernel, q, k, v, call).state if remake else None
    if needs.no_gaps and tile.has_gaps:
        tight, rows, keys = tile.compacted
        dout, q, out, lse = (rowops.take(x, rows) for x in (dout, q, out, lse))
        k, v = rowops.take(k, keys), rowops.take(v, keys)
        grads = backward(kernel, dout, q, k, v, out, lse, call._replace(tile=tight), state)
        dk, dv = _scatter(grads.dk, keys, tile.keys, 0), _scatter(grads.dv, keys, tile.keys, 0)
        return Gradients(_scatter(grads.dq, rows, tile.rows, 0), dk, dv)
    if halves := splitting.halves(q, v, call, needs):
        parts = []
        for half, kept in zip(halves, state or (None, None), strict=True):
            grad, rows_q, *merged = map(half.of_queries, (dout, q, out, lse))
            inputs = grad, rows_q, half.of_keys(k), half.of_keys(v), merged[0], merged[1]
            parts.append(backward(kernel, *inputs, half.call, kept))
        dqs, dks, dvs, dbiases = zip(*parts, strict=True)
        axis, dbias = halves[0].axis, None
        if call.bias is not None and call.traits.bias_needs_grad:
            dbias = _joined_gradient(call.bias, dbiases, axis)
        dk, dv = _joined_gradient(k, dks, axis), _joined_gradient(v, dvs, axis)
        return Gradients(torch.cat(dqs, axis), dk, dv, dbias)
    own_qk_dim, own_v_dim = q.size(3), v.size(3)
    qk_dim, v_dim = padded_dims(needs, own_qk_dim, own_v_dim)
    q, k, v = _fit(q, needs, qk_dim), _fit(k, needs, qk_dim), _fit(v, needs, v_dim)
    dout, out = _fit(dout, needs, v_dim), _fit(out, needs, v_dim)
    dq, dk, dv, dbias = _invoke(kernel, kernel.backward, dout, q, k, v, out, lse, call, state)
    return Gradients(_trim(dq, own_qk_dim), _trim(dk, own_qk_dim), _trim(dv, own_v_dim), dbias)
