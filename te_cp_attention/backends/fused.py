"""cuDNN through nvidia-cudnn-frontend: the kernels that TransformerEngine calls fused."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .. import rowops, tape
from ..adapters import cudnn
from ..capture import is_capturing, keep_for_replay
from ..indexing import Rows
from . import cudnn_limits, trial
from .cudnn_geometry import (
    Geometry,
    Sizes,
    TokenStrides,
    batch_as_pack,
    geometry_of,
    heads_to_fold,
    runs_as_ragged,
    with_heads_as_rows,
)
from .cudnn_limits import is_pairwise
from .protocol import Call, Gradients, Needs, Partial, Request, Traits, hiding_bias
from .tile import Tile


def _needs_top_left(traits: Traits) -> bool:
    return traits.dropout or is_pairwise(traits)


def _additive(call: Call, dtype: torch.dtype) -> Tensor | None:
    """The bias and the mask as one contiguous `[batch, heads, rows, keys]` tensor."""
    bias = None if call.bias is None else hiding_bias(call.bias.permute(1, 2, 0, 3))
    if call.mask is not None:
        visible = call.mask.new_zeros((), dtype=dtype) if bias is None else bias
        bias = torch.where(call.mask.permute(1, 2, 0, 3), -torch.inf, visible)
    if bias is None or (bias.is_contiguous() and bias.data_ptr() % 16 == 0):
        return bias
    return bias.new_empty(bias.shape).copy_(bias)


def _spec(
    sizes: Sizes, matrices: dict[str, Tensor], call: Call, bias: Tensor | None, device: int
) -> cudnn.Spec:
    q, backward, strides = matrices["q"], "dout" in matrices, []
    (_, entries, heads, qk_dim), (_, _, kv_heads, v_dim) = q.shape, matrices["v"].shape
    for name, x in matrices.items():
        token, batch, head = x.stride()[:3]
        if entries == 1:  # The stride of a lone entry is arbitrary, and must not split the cache.
            count, longest = (
                (kv_heads, sizes.keys) if name in cudnn.ON_KEY_SIDE else (heads, sizes.rows)
            )
            batch = max(token * longest, head * count)
        strides.append((name, token, batch, head))
    return cudnn.Spec(
        device, q.dtype, sizes.batch, heads, kv_heads, sizes.rows, sizes.keys, qk_dim, v_dim,
        call.scale, *sizes[3:], call.dropout,
        backward and call.traits.deterministic,
        None if bias is None else (bias.size(0), bias.size(1)),
        backward and call.traits.bias_needs_grad,
        tuple(strides),
    )  # fmt: skip


def _geometry(tile: Tile, batch: int, traits: Traits) -> Geometry:
    return geometry_of(tile, batch, _needs_top_left(traits), traits.deterministic)


def _pack_form(tile: Tile, traits: Traits) -> Hashable:
    return _geometry(tile, 1, traits).sizes


def _pack_table(tile: Tile, traits: Traits, strides: TokenStrides, device: torch.device) -> Tensor:
    return _geometry(tile, 1, traits).table(strides).on(device)


def _run(matrices: dict[str, Tensor], call: Call, **pairs: Any) -> None:
    q, tile, traits = matrices["q"], call.tile, call.traits
    geometry = _geometry(tile, q.shape[1], traits)
    graph = cudnn.graph_for(_spec(geometry.sizes, matrices, call, pairs["bias"], q.get_device()))
    if is_capturing():
        keep_for_replay(graph)
        keep_for_replay(geometry)
    tensors = matrices | {name: x for name, x in pairs.items() if x is not None}
    if tile.segments is not None:  # A step of its own, so that a tape can serve other packs.
        strides = tuple([(name, x.stride(0)) for name, x in matrices.items()])
        table = tape.call(_pack_table, tile, traits, strides, q.device)
        names = "q_len", "k_len", *[f"{name}_start" for name in matrices]
        tensors.update(zip(names, table.unbind(), strict=True))
    elif geometry.lengths is not None:
        tensors["q_len"], tensors["k_len"] = geometry.table(()).on(q.device).unbind()
    if call.dropout:
        stream = q.new_zeros(4, dtype=torch.int64)
        tensors["seed"], tensors["position"] = stream[0].add_(call.seed), stream[2]
    workspace = q.new_empty(max(graph.workspace_bytes, 1), dtype=torch.uint8)
    tape.launch(cudnn.launcher(graph, tensors, q.get_device()), [workspace, *tensors.values()])


def _token_major(x: Tensor) -> Tensor:
    """Ragged offsets count whole tokens, so the heads of a token must lie together."""
    return x if x.stride(0) >= x.size(2) * x.stride(2) else x.new_empty(x.shape).copy_(x)


def _may_pack(request: Request) -> bool:
    """Whether a dense call may run as a pack, which is another kind to the tables and to trials."""
    if is_pairwise(request.traits) or request.traits.deterministic:
        return False
    packed = request._replace(shape=request.shape._replace(varlen=True))
    return not (cudnn_limits.objections(packed) or trial.objections(CUDNN, packed))


def _should_pack(q: Tensor, k: Tensor, call: Call) -> bool:
    (_, batch, heads, _), tile = q.shape, call.tile
    if tile.segments is not None or is_pairwise(call.traits) or not runs_as_ragged(tile, batch):
        return False
    return _may_pack(Request(call.traits, tile.shape, batch, heads, k.size(2)))


def _backward_fold(q: Tensor, k: Tensor, call: Call) -> int:
    """cuDNN's workspace holds dK and dV once for each query head, so fewer heads need less.

    Where all queries see all keys of one K/V head, a query's heads are just more queries.
    """
    tile, traits, (keys, batch, kv_heads, _) = call.tile, call.traits, k.shape
    is_plain = not (is_pairwise(traits) or traits.dropout or traits.deterministic)
    sees_all = tile.segments is None and tile.right is None
    return heads_to_fold(keys, q.size(2)) if is_plain and sees_all and batch == kv_heads == 1 else 1


def _output(like: Tensor, dim: int, call: Call) -> Tensor:
    x = rowops.empty_rows(like, (*like.shape[:3], dim))
    return x.zero_() if call.tile.has_gaps else x


def _statistic(q: Tensor, call: Call) -> Tensor:
    rows, _, heads, _ = q.shape
    if call.tile.segments is None:
        return q.new_empty_strided(q.shape[:3], (1, heads * rows, rows), dtype=torch.float32)
    x = q.new_empty((rows, 1, heads), dtype=torch.float32)
    return x.fill_(-torch.inf) if call.tile.has_gaps else x


class Fused:
    name = "cudnn"
    backend = "fused"
    needs = Needs(
        dim_multiple=16, aligned=True, stores_scores=True, tapes_itself=True, pack_form=_pack_form
    )

    @property
    def version(self) -> str:
        return "frontend {}, cuDNN {}".format(*cudnn.versions())

    def why_not(self, request: Request) -> list[str]:
        reasons, shape = cudnn_limits.objections(request), request.shape
        is_decoding = not shape.varlen and min(shape.rows, shape.keys) == 1
        if not reasons and is_decoding and (request.traits.dropout or not _may_pack(request)):
            return ["it does not support these features for a single query or key"]
        return reasons

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        batch, traits = q.size(1), call.traits
        if _should_pack(q, k, call):
            packed = call._replace(tile=batch_as_pack(call.tile, batch))
            q, k, v = (rowops.end_to_end(x, batch) for x in (q, k, v))
            part = self.forward(q, k, v, packed)
            out, lse = rowops.as_batch(part.out, batch), rowops.as_batch(part.lse, batch)
            return part._replace(out=out, lse=lse)
        if call.tile.segments is not None:
            q, k, v = _token_major(q), _token_major(k), _token_major(v)
        out, lse, greatest = _output(q, v.size(3), call), _statistic(q, call), None
        matrices = {"q": q, "k": k, "v": v, "out": out}
        bias = _additive(call, q.dtype)
        if traits.max_logit:
            peak, mass = lse, torch.zeros_like(lse)
            _run(matrices | {"peak": peak, "mass": mass}, call, bias=bias)
            lse, greatest = peak + mass.log_(), peak.amax((0, 1))
        else:
            _run(matrices | {"lse": lse}, call, bias=bias)
        return Partial(out, lse, None, greatest)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        state: Any,
    ) -> Gradients:
        batch, traits = q.size(1), call.traits
        if _should_pack(q, k, call):
            dout, q, k, v, out, lse = (
                rowops.end_to_end(x, batch) for x in (dout, q, k, v, out, lse)
            )
            packed = call._replace(tile=batch_as_pack(call.tile, batch))
            dq, dk, dv, _ = self.backward(dout, q, k, v, out, lse, packed, state)
            dq, dk, dv = (rowops.as_batch(grad, batch) for grad in (dq, dk, dv))
            return Gradients(dq, dk, dv)
        if (fold := _backward_fold(q, k, call)) > 1:
            shape, call = q.shape, call._replace(tile=with_heads_as_rows(call.tile, fold))
            dout, q, out, lse = (
                x.reshape(call.tile.rows, 1, -1, *x.shape[3:]) for x in (dout, q, out, lse)
            )
            grads = self.backward(dout, q, k, v, out, lse, call, state)
            return grads._replace(dq=grads.dq.view(shape))
        bias, dbias = _additive(call, q.dtype), None
        if bias is not None:
            lse = lse.masked_fill(lse == -torch.inf, 0)
            dbias = torch.zeros_like(bias) if traits.bias_needs_grad else None
        rows, _, heads = lse.shape
        if call.tile.segments is not None:
            # The ragged backward writes dQ with the strides of Q, whatever it is told (cuDNN 9.19).
            q = q.contiguous()
            dout, k, v, out = map(_token_major, (dout, k, v, out))
        wanted = (1, heads * rows, rows) if call.tile.segments is None else (heads, heads, 1)
        if lse.stride() != wanted or lse.data_ptr() % 16:
            given, lse = lse, lse.new_empty_strided(lse.shape, wanted)
            rowops.put(lse, Rows(0, rows), given)
        dq, dk, dv = (_output(x, x.size(3), call) for x in (q, k, v))
        matrices = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
        matrices |= {"dq": dq, "dk": dk, "dv": dv}
        _run(matrices, call, bias=bias, dbias=dbias)
        if dbias is not None and call.bias is not None:
            dbias = dbias.permute(2, 0, 1, 3).sum_to_size(call.bias.shape)
        return Gradients(dq, dk, dv, dbias)


CUDNN = Fused()
