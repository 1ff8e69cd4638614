"""What our mixers call in place of transformers' functions. The parameters keep their names.

`chunk_size` only tiles transformers' own computation, so it changes no result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....adapters.transformers import RENAMED_BY_MIXERS
from ....mixers.functional import convolve, recur
from ....partition import Partition
from ..forwards import Mixing, registered

_SILU = "silu", "swish"


def _refuse_options(call: Mixing, others: dict[str, Any], **of_states: Any) -> None:
    """A mixer hands on the model's keywords, whose markers are in its mask. It adds any other."""
    added = {
        name: x
        for name, x in others.items()
        if RENAMED_BY_MIXERS.get(name, name) not in call.keywords
    }
    for name, x in (of_states | added).items():
        if x is not None and x is not False:
            raise NotImplementedError(
                f"attn_implementation='te_cp' cannot run {call.name} with the argument {name} of "
                "its convolution or recurrence. Use attn_implementation='eager', without context "
                "parallelism."
            )


def _on_rows(call: Mixing, function: Callable[..., Tensor], **tensors: Tensor) -> Tensor:
    """`tensors` and the result are `[batch, tokens, ...]`."""
    shape = next(iter(tensors.values())).shape[:2]
    if call.is_flat:
        tensors = {name: x.flatten(0, 1) for name, x in tensors.items()}
    out = function(**tensors, part=call.part, check_ranks=registered().check_ranks)
    return out.unflatten(0, shape) if call.is_flat else out


def convolution(
    call: Mixing,
    /,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    """`hidden_states` and the result are `[batch, channels, tokens]`."""
    from transformers.activations import ACT2FN

    _refuse_options(call, others)
    call.convolutions += 1
    fused = "silu" if activation in _SILU else None
    function = partial(convolve, weight=weight, bias=bias, activation=fused, dilation=dilation)
    out = _on_rows(call, function, x=hidden_states.transpose(1, 2))
    if activation is not None and fused is None:
        out = ACT2FN[activation](out)
    return out.transpose(1, 2)


def delta_rule(
    call: Mixing,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """The gated delta rule, or Kimi's (KDA) if `g` has a decay for each of a key's channels."""
    _refuse_options(
        call, others, initial_state=initial_state, output_final_state=output_final_state
    )
    call.recurrences += 1
    function = partial(recur, normalize=use_qk_l2norm_in_kernel)
    return _on_rows(call, function, q=query, k=key, v=value, log_decay=g, beta=beta), None


def mamba2(
    call: Mixing,
    /,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **others: Any,
) -> Tensor:
    """`hidden_states` is `[batch, tokens, heads, size]`. The step is fp32, as in mamba-ssm."""
    _refuse_options(
        call, others, initial_states=initial_states, return_final_states=return_final_states
    )
    call.recurrences += 1
    x, step = hidden_states, dt.float() if dt_bias is None else dt.float() + dt_bias
    step = (torch.nn.functional.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    values = (x * step[..., None]).to(x.dtype)
    out = _on_rows(call, partial(recur, scale=1.0), q=C, k=B, v=values, log_decay=step * A)
    return (out if D is None else out + x * D.view(len(D), -1).to(x.dtype)).contiguous()


def earlier_tokens(call: Mixing, /, table: Any, token_ids: Tensor, shift: int, **_: Any) -> Tensor:
    """The token so far back, or the end-of-text token if a text has ended or begun since.

    `token_ids` and the result begin with the context from a cache, which nothing reads.
    """
    call.recurrences += 1
    context, ids = token_ids.tensor_split([table.context_len], 1)
    part = call.part if isinstance(call.part, Partition) else Partition(call.part)
    found = rows = ids.flatten()[None] if call.is_flat else ids
    for back in range(1, shift + 1):
        earlier = part.shift(rows, -back, table.eos_token_id, seq_dim=1)
        found = earlier if back == 1 else torch.where(found == table.eos_token_id, found, earlier)
    return torch.cat([context, found.reshape(ids.shape)], 1)


def not_fused(call: Mixing, /, *_: Any, **__: Any) -> None:
    """None tells Mamba2's mixer that there is no fused kernel, so it calls the two parts."""
