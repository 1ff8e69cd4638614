"""What a kernel call should give, from a dense matrix of fp32 scores. Only trials use it."""

import torch
from torch import Tensor

from .protocol import Call


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, call: Call) -> Tensor:
    """`[rows, batch, heads, keys]`, with -inf where a key is hidden."""
    tile = call.tile
    first, stop, sequence = torch.from_numpy(tile.row_ranges)
    scores = torch.einsum("qbhd,kbhd->qbhk", q, k)
    if bias is not None and call.traits.bias == "pre_scale_bias":
        scores = scores + bias
    scores = scores * call.scale
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if bias is not None and call.traits.bias == "post_scale_bias":
        scores = scores + bias
    if call.slopes is not None and tile.positions is not None:
        distance = abs(tile.positions.rows[:, None] - tile.positions.keys)
        slopes = call.slopes[None] if tile.segments is None else call.slopes[sequence, None]
        scores = scores - slopes[..., None] * torch.from_numpy(distance)[:, None, None]
    key = torch.arange(tile.keys)
    hidden = ((key < first[:, None]) | (key >= stop[:, None]))[:, None, None]
    return scores.masked_fill(hidden if call.mask is None else hidden | call.mask, -torch.inf)


def attention(inputs: list[Tensor], call: Call, kept: Tensor | None) -> dict[str, Tensor]:
    """`kept` marks the weights that dropout leaves.

    The gradients are those of the result merged with one more key, whose score and value are zero.
    """
    q, k, v, dout = inputs
    leaves = {"dQ": q, "dK": k, "dV": v, "the bias's gradient": call.bias}
    x = {name: t.float().clone().requires_grad_() for name, t in leaves.items() if t is not None}
    k, v = (x[name].repeat_interleave(q.size(2) // k.size(2), 2) for name in ("dK", "dV"))
    scores = _scores(x["dQ"], k, x.get("the bias's gradient"), call)
    merged_lse = torch.nn.functional.pad(scores, (0, 1)).logsumexp(3)
    weights = torch.exp(scores - merged_lse[..., None])
    if kept is not None:
        weights = weights * kept / (1 - call.dropout)
    merged = torch.einsum("qbhk,kbhd->qbhd", weights, v)
    found = dict(zip(x, torch.autograd.grad(merged, list(x.values()), dout.float()), strict=True))
    scores, merged, merged_lse = scores.detach(), merged.detach(), merged_lse.detach()
    lse = scores.logsumexp(3)
    if kept is not None:
        found["dropped share"] = 1 - kept[scores.isfinite()].float().mean()
    return found | {
        "the output": merged * torch.exp(merged_lse - lse).nan_to_num(posinf=0)[..., None],
        "the LSE": lse,
        "the greatest score": scores.amax((0, 1, 3)),
        "merged output": merged,
        "merged LSE": merged_lse,
    }
