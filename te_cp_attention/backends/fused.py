"""cuDNN through nvidia-cudnn-frontend: the kernels that TransformerEngine calls fused."""

from typing import Any

import torch
from torch import Tensor

from .. import rowops
from ..adapters import cudnn
from ..capture import is_capturing, keep_for_replay
from ..plan.tile import Tile
from ..uploads import on_device
from . import cudnn_limits, trial
from .cudnn_geometry import (
    FORESEEN_FROM,
    Sizes,
    batch_as_pack,
    geometry_of,
    heads_to_fold,
    runs_as_ragged,
    sizes_of_other_packs,
    with_heads_as_rows,
)
from .cudnn_limits import is_pairwise
from .protocol import Call, Gradients, Needs, Partial, Request, Traits, hiding_bias

Matrices = dict[str, Tensor]  # by their names in a graph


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
    sizes: Sizes, matrices: Matrices, call: Call, bias: Tensor | None, device: int
) -> cudnn.Spec:
    q, backward, strides = matrices["q"], "dout" in matrices, []
    (_, entries, heads, qk_dim), (_, _, kv_heads, v_dim) = q.shape, matrices["v"].shape
    for name, x in matrices.items():
        token, batch, head = x.stride()[:3]
        if entries == 1:  # The stride of a lone entry is arbitrary, and must not split the cache.
            own, longest = (
                (kv_heads, sizes.keys) if name in cudnn.ON_KEY_SIDE else (heads, sizes.rows)
            )
            batch = max(token * longest, head * own)
        strides.append((name, token, batch, head))
    if sizes.totals is not None and not backward:  # They size only the backward's workspace.
        sizes = sizes._replace(totals=(0, 0))
    return cudnn.Spec(
        device, q.dtype, sizes.batch, heads, kv_heads, sizes.rows, sizes.keys, qk_dim, v_dim,
        call.scale, *sizes[3:], call.dropout,
        backward and call.traits.deterministic_in_cudnn,
        None if bias is None else (bias.size(0), bias.size(1)),
        backward and call.traits.bias_needs_grad,
        tuple(strides),
    )  # fmt: skip


_foreseen: set[object] = set()


def _build_for_other_packs(spec: cudnn.Spec, sizes: Sizes, matrices: Matrices, call: Call) -> None:
    """Once for each kind of pack, since each graph would otherwise stall a later step."""
    token_strides = tuple([x[:2] for x in spec.strides])
    kind = (
        spec._replace(batch=0, keys=0, totals=spec.totals and (spec.totals[0], 0), strides=()),
        token_strides,
    )
    if kind not in _foreseen:
        _foreseen.add(kind)
        for other in sizes_of_other_packs(call.tile, sizes):
            cudnn.graph_for(_spec(other, matrices, call, None, spec.device))


def _run(tensors: dict[str, Tensor | None], call: Call) -> None:
    given = {name: x for name, x in tensors.items() if x is not None}
    q, tile, traits, device = given["q"], call.tile, call.traits, given["q"].device
    matrices = {name: x for name, x in given.items() if name in cudnn.MATRICES}
    geometry = geometry_of(tile, q.size(1), _needs_top_left(traits), traits)
    spec = _spec(geometry.sizes, matrices, call, given.get("bias"), q.get_device())
    graph, addresses = cudnn.graph_for(spec), {name: x.data_ptr() for name, x in given.items()}
    is_usual = tile.left is None or tile.shape.square  # A cut window may have any width.
    if tile.usual_rows >= FORESEEN_FROM and is_usual and not traits.deterministic_in_cudnn:
        _build_for_other_packs(spec, geometry.sizes, matrices, call)
    if geometry.lengths is not None:
        ragged = matrices if tile.segments is not None else {}
        strides = [(name in cudnn.ON_KEY_SIDE, x.stride(0)) for name, x in ragged.items()]
        on_host, rows = geometry.table(strides)
        table, names = on_device(on_host, device), [f"{name}_start" for name in ragged]
        first, step = table.data_ptr(), 8 * table.stride(0)
        addresses |= {"q_len": first, "k_len": first + step}
        addresses |= {name: first + step * row for name, row in zip(names, rows, strict=True)}
    if call.dropout:
        stream = torch.zeros(4, dtype=torch.int64, device=device)
        addresses |= {
            "seed": stream[0].add_(call.seed).data_ptr(),
            "position": stream[2].data_ptr(),
        }
    if is_capturing():
        keep_for_replay(graph)
        keep_for_replay(geometry)
    workspace = torch.empty(max(graph.workspace_bytes, 1), dtype=torch.uint8, device=device)
    cudnn.execute(graph, addresses, workspace.data_ptr(), spec.device)


def _token_major(x: Tensor) -> Tensor:
    """Ragged offsets count whole tokens, so the heads of a token must lie together."""
    return x if x.stride(0) >= x.size(2) * x.stride(2) else x.new_empty(x.shape).copy_(x)


def _may_pack(request: Request) -> bool:
    """Whether a dense call may run as a pack, which is another kind to the tables and to trials."""
    if is_pairwise(request.traits) or request.traits.deterministic_in_cudnn:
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
    is_plain = not (is_pairwise(traits) or traits.dropout or traits.deterministic_in_cudnn)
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
    needs = Needs(dim_multiple=16, aligned=True, stores_scores=True)

    @property
    def version(self) -> str:
        return "frontend {}, cuDNN {}".format(*cudnn.versions())

    def why_not(self, request: Request) -> list[str]:
        reasons, shape = cudnn_limits.objections(request), request.shape
        is_decoding = not shape.varlen and min(shape.rows, shape.keys) == 1
        if not reasons and is_decoding and (request.traits.dropout or not _may_pack(request)):
            return ["it does not support these features for a single query or key"]
        return reasons

    def prepare(self, tile: Tile, traits: Traits, device: torch.device) -> None:
        if tile.segments is not None:
            on_device(geometry_of(tile, 1, _needs_top_left(traits), traits).table()[0], device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        batch, traits = q.size(1), call.traits
        if _should_pack(q, k, call):
            q, k, v = (rowops.end_to_end(x) for x in (q, k, v))
            part = self.forward(q, k, v, call._replace(tile=batch_as_pack(call.tile, batch)))
            out, lse = rowops.as_batch(part.out, batch), rowops.as_batch(part.lse, batch)
            return part._replace(out=out, lse=lse)
        if call.tile.segments is not None:
            q, k, v = _token_major(q), _token_major(k), _token_major(v)
        out, lse = _output(q, v.size(3), call), _statistic(q, call)
        tensors = {"q": q, "k": k, "v": v, "out": out, "bias": _additive(call, q.dtype)}
        if traits.max_logit:
            peak, mass = lse, torch.zeros_like(lse)
            _run(tensors | {"peak": peak, "mass": mass}, call)
            return Partial(out, peak + mass.log_(), max_logit=peak.amax((0, 1)))
        _run(tensors | {"lse": lse}, call)
        return Partial(out, lse)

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
            dout, q, k, v, out, lse = (rowops.end_to_end(x) for x in (dout, q, k, v, out, lse))
            packed = call._replace(tile=batch_as_pack(call.tile, batch))
            grads = self.backward(dout, q, k, v, out, lse, packed, state)
            dq, dk, dv = (rowops.as_batch(grad, batch) for grad in grads[:3])
            return Gradients(dq, dk, dv)
        if (fold := _backward_fold(q, k, call)) > 1:
            shape, call = q.shape, call._replace(tile=with_heads_as_rows(call.tile, fold))
            dout, q, out, lse = (
                x.reshape(call.tile.rows, 1, -1, *x.shape[3:]) for x in (dout, q, out, lse)
            )
            grads = self.backward(dout, q, k, v, out, lse, call, state)
            return Gradients(grads.dq.view(shape), grads.dk, grads.dv)
        bias, dbias = _additive(call, q.dtype), None
        if bias is not None:
            lse = lse.masked_fill(lse == -torch.inf, 0)
            dbias = torch.zeros_like(bias) if traits.bias_needs_grad else None
        rows, _, heads = lse.shape
        if call.tile.segments is not None:
            # The ragged backward writes dQ with the strides of Q, whatever it is told (cuDNN 9.19).
            q = q.contiguous()
            dout, k, v, out = map(_token_major, (dout, k, v, out))
        strides = (1, heads * rows, rows) if call.tile.segments is None else (heads, heads, 1)
        if lse.stride() != strides or lse.data_ptr() % 16:
            lse = lse.new_empty_strided(lse.shape, strides).copy_(lse)
        dq, dk, dv = (_output(x, x.size(3), call) for x in (q, k, v))
        inputs = {"dout": dout, "q": q, "k": k, "v": v, "out": out, "lse": lse, "bias": bias}
        _run(inputs | {"dq": dq, "dk": dk, "dv": dv, "dbias": dbias}, call)
        if dbias is not None and call.bias is not None:
            dbias = dbias.permute(2, 0, 1, 3).sum_to_size(call.bias.shape)
        return Gradients(dq, dk, dv, dbias)


CUDNN = Fused()
