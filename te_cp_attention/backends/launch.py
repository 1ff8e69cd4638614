"""Call a kernel, giving it its input in the form that it needs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import rowops
from ..plan.runs import Rows
from ..plan.tile import Tile
from ..randomness import default_generator_at
from . import splitting
from .protocol import Call, Gradients, Kernel, Needs, Partial, Preparing, Traits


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


def _rearranged(tile: Tile, needs: Needs) -> tuple[Tile, Rows, Rows] | None:
    """Another tile for the kernel, with the rows and the keys that it is made of."""
    if needs.own_blocks:
        return tile.in_blocks
    return tile.compacted if needs.no_gaps and tile.has_gaps else None


def prepare(kernel: Kernel, tile: Tile, traits: Traits, device: torch.device) -> None:
    """Make what `forward` and `backward` keep for this tile."""
    tile, *selections = _rearranged(tile, kernel.needs) or (tile,)
    _ = tile.has_gaps
    for rows in selections:
        rowops.prepare(rows, device)
    if isinstance(kernel, Preparing):
        kernel.prepare(tile, traits, device)


def forward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
    if (rearranged := _rearranged(call.tile, kernel.needs)) is None:
        return _forward(kernel, q, k, v, call)
    (tile, rows, keys), count = rearranged, call.tile.rows
    q, k, v = rowops.take(q, rows), rowops.take(k, keys), rowops.take(v, keys)
    part = _forward(kernel, q, k, v, call._replace(tile=tile))
    lse = rowops.scattered(part.lse.unsqueeze(3), rows, count, -torch.inf).squeeze(3)
    return part._replace(out=rowops.scattered(part.out, rows, count, 0), lse=lse)


def _forward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
    needs = kernel.needs
    if halves := splitting.halves(q, v, call, needs):
        parts = [
            _forward(kernel, h.of_queries(q), h.of_keys(k), h.of_keys(v), h.call) for h in halves
        ]
        outs, lses, _, logits = zip(*parts, strict=True)
        axis, greatest = halves[0].axis, None
        if call.traits.max_logit:
            greatest = torch.cat(logits) if axis == splitting.HEADS else torch.maximum(*logits)
        return Partial(torch.cat(outs, axis), torch.cat(lses, axis), None, greatest)
    qk_dim, v_dim = padded_dims(needs, q.size(3), v.size(3))
    fitted = _fit(q, needs, qk_dim), _fit(k, needs, qk_dim), _fit(v, needs, v_dim)
    part = _seeded_forward(kernel, *fitted, call)
    return part._replace(out=_trim(part.out, v.size(3)))


def _seeded_forward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
    if not (call.dropout and kernel.needs.default_generator):
        return kernel.forward(q, k, v, call)
    with default_generator_at(q.device, int(call.seed)):
        return kernel.forward(q, k, v, call)


def _dropout_state(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Any:
    """A kernel's record of its dropout is only where the generator stood, whatever the sizes.

    So one query and one key remake it from the seed, and a forward need not save it.
    """
    if not (call.dropout and kernel.needs.default_generator):
        return None
    tiny = call._replace(tile=Tile(1, 1), slopes=None)
    q, k, v = (x[:1, :1].contiguous() for x in (q, k, v))
    return _seeded_forward(kernel, q, k, v, tiny).state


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
) -> Gradients:
    if (rearranged := _rearranged(call.tile, kernel.needs)) is None:
        return _backward(kernel, dout, q, k, v, out, lse, call)
    (tile, rows, keys), whole = rearranged, call.tile
    dout, q, out, lse = (rowops.take(x, rows) for x in (dout, q, out, lse.unsqueeze(3)))
    k, v = rowops.take(k, keys), rowops.take(v, keys)
    grads = _backward(kernel, dout, q, k, v, out, lse.squeeze(3), call._replace(tile=tile))
    dk, dv = (rowops.scattered(x, keys, whole.keys, 0) for x in (grads.dk, grads.dv))
    return Gradients(rowops.scattered(grads.dq, rows, whole.rows, 0), dk, dv)


def _backward(
    kernel: Kernel,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    call: Call,
) -> Gradients:
    needs = kernel.needs
    if halves := splitting.halves(q, v, call, needs):
        parts = []
        for half in halves:
            grad, rows_q, *merged = map(half.of_queries, (dout, q, out, lse))
            inputs = grad, rows_q, half.of_keys(k), half.of_keys(v), merged[0], merged[1]
            parts.append(_backward(kernel, *inputs, half.call))
        dqs, dks, dvs, dbiases = zip(*parts, strict=True)
        axis, dbias = halves[0].axis, None
        if call.bias is not None and call.traits.bias_needs_grad:
            dbias = _joined_gradient(call.bias, dbiases, axis)
        dk, dv = _joined_gradient(k, dks, axis), _joined_gradient(v, dvs, axis)
        return Gradients(torch.cat(dqs, axis), dk, dv, dbias)
    qk_dim, v_dim = padded_dims(needs, q.size(3), v.size(3))
    qkv = _fit(q, needs, qk_dim), _fit(k, needs, qk_dim), _fit(v, needs, v_dim)
    fitted = _fit(dout, needs, v_dim), *qkv, _fit(out, needs, v_dim)
    found = kernel.backward(*fitted, lse, call, _dropout_state(kernel, *qkv, call))
    dq, dk, dv = (_trim(grad, x.size(3)) for grad, x in zip(found[:3], (q, k, v), strict=True))
    return Gradients(dq, dk, dv, found.dbias)
