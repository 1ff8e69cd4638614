"""`convolve` and `recur`: exact in any layout, alone or over a context-parallel (CP) group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .. import arguments as check
from ..mask import Mask
from ..offsets import MOST_TOKENS
from ..operands import check_tokens, checked_dtype
from ..partition import Partition
from ..plan.recurrence import STRATEGIES
from ..rowops import sum_dtype
from ..runtime.agreement import checks_ranks, sharing_refusals
from ..runtime.groups import ranks_of
from ..runtime.operator import needs_grad
from ..runtime.tracing import traced_where_possible
from ..shard_marks import check_marks
from . import convolution, operator, recurrent
from .passes import Call, Options

MOST_TAPS = 256  # Each costs a table of all rows, and a pass over them.

# The operands, with a batch dimension on those that have rows; the settings; and the scale.
_Arranged = tuple[list[Tensor], list[Tensor], tuple[Any, ...], float]


def _mixed(
    mixer: str,
    part: Mask | Partition,
    check_ranks: bool | None,
    marked: dict[str, Any],
    arranged: Callable[[], _Arranged],
) -> Tensor:
    """With a batch dimension. `marked` are the arguments that `shard` may have cut."""
    wanted = "a Partition, or a Mask such as Mask.documents([0, 64])"
    check.instance("part", part, (Partition, Mask), wanted)
    group = part.checked_group("group", None) if isinstance(part, Partition) else None
    ranks, compares = ranks_of(group), checks_ranks(check_ranks)
    mask = (part.mask if isinstance(part, Partition) else part).encoded
    layout = part.layout.encoded if isinstance(part, Partition) and ranks.size > 1 else None

    def checked() -> _Arranged:
        found = arranged()
        check_tokens(found[0][0].size(0) * found[0][0].size(1), ranks.size)
        if layout is not None:
            check_marks(marked, mask, layout, ranks)
        return found

    by_row, weights, settings, scale = sharing_refusals(checked, ranks, compares)
    x, (sequences, rows) = [each.flatten(0, 1) for each in by_row] + weights, by_row[0].shape[:2]
    is_traced = torch.compiler.is_compiling()
    if not is_traced and isinstance(x[0], FakeTensor):  # as when a tool estimates memory
        fake, is_traced = x[0].fake_mode.from_tensor, True
        mask, layout = fake(mask), None if layout is None else fake(layout)
    options = Options(mixer, settings, compares, any(map(needs_grad, x)), is_traced)
    out = operator.mix(x, Call(mask, layout, sequences, scale, ranks, options))
    return out.unflatten(0, (sequences, rows))


def _shaped(name: str, x: Any, like: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """A floating-point tensor of one of `shapes`, beside `like`."""
    if not check.tensor(name, x).is_floating_point() or not any(x.shape == s for s in shapes):
        wanted = " or ".join([f"{list(shape)}" for shape in shapes])
        raise check.refusal(name, x, f"a floating-point tensor of the shape {wanted}")
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device}. Move it to {like.device}, where the rows are.")
    return x


@traced_where_possible
def convolve(
    x: Tensor,
    weight: Tensor,
    part: Mask | Partition,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    check_ranks: bool | None = None,
) -> Tensor:
    """A causal, depthwise convolution inside each document. Padding gives zeros.

    `x` is this rank's `[rows, channels]` or `[batch, rows, channels]`. `weight` is `[channels,
    width]`, and its last tap is the token itself. Its gradient is this rank's share.
    """

    def arranged() -> _Arranged:
        if check.tensor("x", x).dim() not in (2, 3) or not x.numel():
            raise check.refusal("x", x, "[rows, channels] or [batch, rows, channels], not empty")
        dtype, channels = checked_dtype({"x": x}), x.size(-1)
        if check.tensor("weight", weight).dim() != 2 or not 0 < weight.size(1) <= MOST_TAPS:
            wanted = f"[{channels}, width], up to {MOST_TAPS} wide; of a Conv1d, weight.squeeze(1)"
            raise check.refusal("weight", weight, wanted)
        width = weight.size(1)
        weights = [_shaped("weight", weight, x, (channels, width))]
        weights += [] if bias is None else [_shaped("bias", bias, x, (channels,))]
        if activation is not None:
            check.choose("activation", activation, ["silu"])
        step = check.integer("dilation", dilation, 1, MOST_TOKENS // width)
        settings = convolution.Settings(channels, width, step, bias is not None, bool(activation))
        return [(x if x.dim() == 3 else x[None]).to(dtype)], weights, settings, 1.0

    out = _mixed("convolve", part, check_ranks, {"rows": x}, arranged)
    return out if x.dim() == 3 else out.squeeze(0)


@traced_where_possible
def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    part: Mask | Partition,
    *,
    log_decay: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    strategy: str = "auto",
    check_ranks: bool | None = None,
) -> Tensor:
    """A linear recurrence inside each document, from a state of zeros. Padding gives zeros.

    For each token: `S = exp(log_decay) S`; `S += k w'`, where `w` is `v`, or `beta (v - S'k)` if
    `beta` is given; and the result is `scale S'q`. `docs/hybrids.md` has the shapes and keywords.
    """

    def arranged() -> _Arranged:
        if check.tensor("v", v).dim() not in (3, 4) or not v.numel():
            raise check.refusal("v", v, "[rows, heads, size] or [batch, rows, heads, size]")
        *rows, heads, value_dim = v.shape
        if check.tensor("k", k).dim() != v.dim() or not k.numel() or heads % k.size(-2):
            wanted = f"{rows} by key heads by size, with key heads that divide the {heads} of v"
            raise check.refusal("k", k, wanted)
        key_heads, key_dim = k.shape[-2:]
        keys, by_head = (*rows, key_heads, key_dim), (*rows, heads)
        vectors = {"q": _shaped("q", q, v, keys), "k": _shaped("k", k, v, keys), "v": v}
        gates = [_shaped("log_decay", log_decay, v, by_head, (*by_head, key_dim))]
        gates += [] if beta is None else [_shaped("beta", beta, v, by_head)]
        dtype = checked_dtype(vectors)
        x = [t.to(dtype) for t in vectors.values()] + [t.to(sum_dtype(dtype)) for t in gates]
        settings = recurrent.Settings(
            key_heads,
            heads,
            key_dim,
            value_dim,
            dtype.itemsize,
            is_delta_rule=beta is not None,
            decays_by_channel=log_decay.dim() == v.dim(),
            normalize=check.flag("normalize", normalize),
            strategy=check.choose("strategy", strategy, STRATEGIES),
        )
        factor = check.scale("scale", scale) or key_dim**-0.5
        return [t if v.dim() == 4 else t[None] for t in x], [], settings, factor

    out = _mixed("recur", part, check_ranks, {"queries": q, "keys": k, "values": v}, arranged)
    return out if v.dim() == 4 else out.squeeze(0)
