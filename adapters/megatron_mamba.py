"""The Mamba2 mixer of megatron-core 0.21, on this rank's own rows.

It keeps Megatron's parameters, projections, norm, checkpoints and class name. Importing this
module imports Megatron.
"""

from typing import Any

import torch
from megatron.core.jit import jit_fuser
from megatron.core.ssm import mamba_mixer as stock
from torch import Tensor

from .megatron import Served


class MambaMixer(Served, stock.MambaMixer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Without the helper that trades heads, which asks for the CP size to divide them."""
        helper, stock.MambaContextParallel = stock.MambaContextParallel, lambda **_: None
        try:
            super().__init__(*args, **kwargs)
        finally:
            stock.MambaContextParallel = helper

    def forward(
        self,
        hidden_states: Tensor,
        inference_context: Any = None,
        *,
        inference_params: Any = None,
        packed_seq_params: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        self.refuse_inference(inference_context, inference_params)
        return self.forward_post_core_attn(self._mamba_chunk(hidden_states, packed_seq_params))

    def _mamba_chunk(self, hidden_states: Tensor, packed_seq_params: Any) -> Tensor:
        """All but the output projection. Megatron's two-stage execution calls this too."""
        _refuse_unread_boundaries(packed_seq_params)
        operations = self.operations(hidden_states, packed_seq_params, self.pg_collection)
        values, keys = self.d_inner_local_tp, self.ngroups_local_tp * self.d_state
        projected = self.in_proj(hidden_states)[0].transpose(0, 1)
        gate, mixed, dt = projected.split([values, values + 2 * keys, self.nheads_local_tp], -1)
        weight, bias = self.conv1d_weight.squeeze(1), self.conv1d_bias
        mixed = operations.convolve(mixed, weight, bias=bias, activation=self.activation)
        x, k, q = mixed.split([values, keys, keys], -1)
        x = x.unflatten(-1, (-1, self.headdim))
        q, k = (each.unflatten(-1, (-1, self.d_state)) for each in (q, k))
        v, log_decay = _discretized(x, dt, self.dt_bias, self.A_log)
        y = _with_skip(operations.recur(q, k, v, log_decay=log_decay, scale=1.0), x, self.D)
        y = self.norm(y, gate) if self.rmsnorm else y * self.act(gate)
        return y.transpose(0, 1).contiguous()

    def forward_post_core_attn(self, y: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.out_proj(y)


def _refuse_unread_boundaries(params: Any) -> None:
    """Megatron's Mamba also parts documents by these, which no other layer or cut follows."""
    if params is None:
        return
    if params.qkv_format != "thd":
        raise ValueError(
            f"MambaMixer got packed_seq_params with qkv_format={params.qkv_format!r}. Set it to "
            "'thd', or pass None for a dense batch."
        )
    if params.seq_idx is not None and params.total_tokens is None:
        raise ValueError(
            "MambaMixer got a packed_seq_params.seq_idx that Megatron did not derive from the "
            "offsets. Leave it out, and mark the documents in cu_seqlens_q."
        )


@jit_fuser
def _discretized(x: Tensor, dt: Tensor, bias: Tensor, log_rate: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the log of the decay, for a step of each token's own length."""
    step = torch.nn.functional.softplus(dt.float() + bias.float())
    return (x * step[..., None]).to(x.dtype), -log_rate.float().exp() * step


@jit_fuser
def _with_skip(y: Tensor, x: Tensor, skip: Tensor) -> Tensor:
    """`skip` has an entry for each head, or for each channel. The heads are joined."""
    return (y + x * skip.float().view(x.size(-2), -1)).to(y.dtype).flatten(-2)
