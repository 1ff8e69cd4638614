"""Sparse attention on cuDNN's kernels. Heads and widths that they lack are padded with zeros."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...adapters import cudnn_sparse as cudnn
from ...plan.slabs import Slab
from ...uploads import on_device
from ..sparse.indices import Names
from .sparse_protocol import (
    Attention,
    AttentionKind,
    Indexer,
    IndexerKind,
    Loss,
    LossKind,
    Selected,
    Selection,
)
from .sparse_torch import hide_gaps, kl_divergence

_RANKED = 1 << 25  # scores at a time
_LEAST_PREDICTED = 1e-37  # The kernel drops the gradient of a key whose probability underflowed.


def _beyond(limits: dict[str, tuple[int, int]]) -> list[str]:
    return [
        f"cuDNN takes {what} up to {most}, not {size}"
        for what, (size, most) in limits.items()
        if size > most
    ]


def _objections_of_device(device: torch.device) -> list[str]:
    if device.type != "cuda":
        return ["the tensors are not on a GPU"]
    if torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        return ["cuDNN's kernels serve only Hopper"]
    return [why] if (why := cudnn.why_unavailable()) else []


def objections_to_indexer(kind: IndexerKind) -> list[str]:
    found = _beyond(
        {
            "index heads": (kind.heads, max(cudnn.INDEX_HEADS)),
            "their size": (kind.dim, cudnn.INDEX_DIM),
            "top_k": (kind.top_k, cudnn.MOST_CHOSEN),
        }
    )
    found += [f"cuDNN takes bfloat16, not {kind.dtype}"] * (kind.dtype != torch.bfloat16)
    return found or _objections_of_device(kind.device)


def is_huge(x: Selected) -> bool:
    return x.deterministic and not cudnn.fits_deterministic(len(x.q), x.q.size(1), len(x.kv))


def objections_to_attention(kind: AttentionKind) -> list[str]:
    found = _beyond(
        {
            "heads": (kind.heads, max(cudnn.HEADS)),
            "a width": (kind.width, max(cudnn.WIDTHS)),
            "v_dim": (kind.v_dim, cudnn.V_DIM),
        }
    )
    found += [f"cuDNN takes 16-bit types, not {kind.dtype}"] * (kind.dtype.itemsize != 2)
    found += ["cuDNN's deterministic kernel cannot address so many keys"] * kind.is_huge
    return found or _objections_of_device(kind.device)


def objections_to_loss(kind: LossKind) -> list[str]:
    if kind.top_k is None:
        return ["cuDNN's kernels serve only the loss over the chosen keys"]
    if kind.deterministic:
        return ["cuDNN's deterministic kernel would keep 96 copies of the keys' gradient"]
    where = kind.dtype, kind.device
    indexer = IndexerKind(kind.index_heads, kind.index_dim, kind.top_k, *where)
    attention = AttentionKind(kind.heads, kind.width, 0, kind.top_k, False, *where)
    return objections_to_indexer(indexer) or objections_to_attention(attention)


def _next_of(sizes: Sequence[int], size: int) -> int:
    return min(each for each in sizes if each >= size)


def _padded(x: Tensor, *sizes: int, fill: float = 0) -> Tensor:
    """Contiguous and aligned, with these sizes along its last axes."""
    more = [wanted - size for wanted, size in zip(sizes[::-1], x.shape[::-1], strict=False)]
    after = [side for each in more for side in (0, each)]
    x = (F.pad(x, after, value=fill) if any(more) else x).contiguous()
    return x.clone() if x.data_ptr() % cudnn.ALIGNMENT else x  # such as sinks in a flat buffer


def _padded_slots(slots: Tensor) -> Tensor:
    return _padded(slots, slots.size(1) + -slots.size(1) % cudnn.KEY_MULTIPLE, fill=-1)


def _padded_indexer(x: Indexer, heads: int) -> Indexer:
    q, k = _padded(x.q, heads, cudnn.INDEX_DIM), _padded(x.k, cudnn.INDEX_DIM)
    return Indexer(q, k, _padded(x.weights, heads))


def _select(x: Indexer, slab: Slab, names: Names, top_k: int) -> Tensor:
    device, rows = x.q.device, len(x.q)
    start, stop = on_device(slab.bounds, device)
    scores = x.weights.new_empty(len(start), slab.columns)
    segments = [on_device(each, device) for each in slab.segments]
    padded = _padded_indexer(x, _next_of(cudnn.INDEX_HEADS, x.q.size(1)))
    cudnn.scores(*padded, segments, int(np.diff(slab.segments.rows).max()), scores[:rows])
    found, height = [], max(_RANKED // slab.columns, 128)
    for first in range(0, rows, height):
        some = slice(first, first + height)
        if names.table.size(1) > 1:
            hide_gaps(scores[:rows][some], names.of_rows(some))
        found.append(cudnn.top_columns(scores[some], start[some], stop[some], top_k))
    return torch.cat(found)[:rows]


def _arguments(x: Selected, heads: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, float]:
    width, slots = _next_of(cudnn.WIDTHS, x.q.size(2)), _padded_slots(x.slots)
    # The kernels stop after a row's last key, which halves the work of a document's first k rows.
    places = torch.arange(1, slots.size(1) + 1, dtype=torch.int32, device=slots.device)
    lengths = (places * (slots >= 0)).amax(1)
    sinks = x.q.new_empty(0, dtype=torch.float32) if x.sinks is None else x.sinks
    q, kv = _padded(x.q, heads, width), _padded(x.kv, width)
    return q, kv, slots, lengths, _padded(sinks, heads, fill=-torch.inf), x.scale


def _forward(x: Selected) -> tuple[Tensor, Tensor]:
    heads = x.q.size(1)
    out, lse = cudnn.forward(*_arguments(x, _next_of(cudnn.HEADS, heads)))
    return out[:, :heads, : x.v_dim].contiguous(), lse


def _assert_distinct(slots: Tensor) -> None:
    """The deterministic kernel adds without atomics, and would lose one of two equal keys."""
    ranked = slots.sort(1).values
    is_repeated = (ranked[:, 1:] == ranked[:, :-1]) & (ranked[:, 1:] >= 0)
    torch._assert_async(~is_repeated.any(), "chosen holds a key twice for one row. Pass it once.")


def _backward(x: Selected, out: Tensor, lse: Tensor, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (_, heads, width), padded_heads = x.q.shape, lse.size(1)
    if x.deterministic:
        _assert_distinct(x.slots)
    if x.sinks is not None:  # Their gradient sums over padding too, which may hold anything.
        dout = torch.where((x.slots >= 0).any(1)[:, None, None], dout, 0)
    out, dout = (_padded(each, padded_heads, cudnn.V_DIM) for each in (out, dout))
    dq, dkv, dsinks = cudnn.backward(*_arguments(x, padded_heads), out, lse, dout, x.deterministic)
    return dq[:, :heads, :width], dkv[:, :width], dsinks[:heads]


def _target(x: Selected) -> Tensor:
    heads = x.q.size(1)
    q, kv, slots, *others = _arguments(x, _next_of(cudnn.TARGET_HEADS, heads))
    lse = cudnn.forward(q, kv, slots, *others)[1]  # type: ignore[arg-type]
    lse[:, heads:] = torch.inf  # Heads of padding then weigh nothing.
    target = cudnn.target(q, kv, slots, lse, x.scale)[:, : x.slots.size(1)]
    return torch.where(x.slots < 0, 0, target)


def _divergence(
    x: Indexer, slots: Tensor, target: Tensor, dk: Tensor, deterministic: bool
) -> tuple[Tensor, Tensor, Tensor]:
    assert not deterministic
    (_, heads, dim), slots = x.q.shape, _padded_slots(slots)
    q, k, weights = _padded_indexer(x, max(cudnn.INDEX_HEADS))
    # Padding may hold anything, and must reach no sum.
    is_real = (slots >= 0).any(1, keepdim=True)
    given = torch.where(is_real[:, None], q, 0), k, torch.where(is_real, weights, 0).to(q.dtype)
    target = _padded(target, slots.size(1))
    predicted = torch.where(slots < 0, 0, cudnn.predicted(*given, slots).clamp(_LEAST_PREDICTED))
    losses = kl_divergence(target, predicted.log())
    dq, dslots, dweights = cudnn.indexer_gradients(*given, slots, target, predicted)
    dk += dslots[:, :dim]
    return losses, dq[:, :heads, :dim], dweights[:, :heads].float()


SELECTION = Selection("cuDNN", _select)
ATTENTION = Attention("cuDNN", _forward, _backward)
LOSS = Loss("cuDNN", _target, _divergence)
