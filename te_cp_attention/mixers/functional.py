"""`convolve` and `recur`: exact in any layout, alone or over a context-parallel (CP) group."""

from torch import Tensor

from .. import arguments as check
from ..mask import Mask
from ..offsets import MOST_TOKENS
from ..operands import checked_dtype
from ..partition import Partition
from ..plan.recurrence import STRATEGIES
from ..rowops import sum_dtype
from ..runtime.tracing import traced_where_possible
from . import convolution, recurrent
from .calling import Arranged, mixed, shaped

MOST_TAPS = 256  # Each costs a table of all rows, and a pass over them.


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

    def arranged() -> Arranged:
        if check.tensor("x", x).dim() not in (2, 3) or not x.numel():
            raise check.refusal("x", x, "[rows, channels] or [batch, rows, channels], not empty")
        dtype, channels = checked_dtype({"x": x}), x.size(-1)
        if check.tensor("weight", weight).dim() != 2 or not 0 < weight.size(1) <= MOST_TAPS:
            wanted = f"[{channels}, width], up to {MOST_TAPS} wide; of a Conv1d, weight.squeeze(1)"
            raise check.refusal("weight", weight, wanted)
        width = weight.size(1)
        weights = [shaped("weight", weight, x, (channels, width))]
        weights += [] if bias is None else [shaped("bias", bias, x, (channels,))]
        if activation is not None:
            check.choose("activation", activation, ["silu"])
        step = check.integer("dilation", dilation, 1, MOST_TOKENS // width)
        settings = convolution.Settings(channels, width, step, bias is not None, bool(activation))
        return Arranged(x.shape[:-1], [x.to(dtype).flatten(0, -2), *weights], settings)

    return mixed("convolve", part, check_ranks, {"rows": x}, arranged)[0]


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

    def arranged() -> Arranged:
        if check.tensor("v", v).dim() not in (3, 4) or not v.numel():
            raise check.refusal("v", v, "[rows, heads, size] or [batch, rows, heads, size]")
        *rows, heads, value_dim = v.shape
        if check.tensor("k", k).dim() != v.dim() or not k.numel() or heads % k.size(-2):
            wanted = f"{rows} by key heads by size, with key heads that divide the {heads} of v"
            raise check.refusal("k", k, wanted)
        key_heads, key_dim = k.shape[-2:]
        keys, by_head = (*rows, key_heads, key_dim), (*rows, heads)
        vectors = {"q": shaped("q", q, v, keys), "k": shaped("k", k, v, keys), "v": v}
        gates = [shaped("log_decay", log_decay, v, by_head, (*by_head, key_dim))]
        gates += [] if beta is None else [shaped("beta", beta, v, by_head)]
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
        return Arranged(rows, [t.flatten(0, len(rows) - 1) for t in x], settings, factor)

    return mixed("recur", part, check_ranks, {"queries": q, "keys": k, "values": v}, arranged)[0]
