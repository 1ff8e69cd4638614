"""The gated delta rule and KDA of megatron-core 0.21, on this rank's own rows.

They keep Megatron's parameters, projections, gates, norm and checkpoints. They also keep its class
names, by which Megatron-Bridge converts weights. Importing this module imports Megatron.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.jit import jit_fuser
from megatron.core.ssm import gated_delta_net as stock
from torch import Tensor

from .megatron import Operations, Served


class _DeltaRule(Served, stock.common._GDNBase):
    """Projections are `[rows, batch, channels]`, and all between them `[batch, rows, ...]`."""

    def _validate_runtime_cp_size(self, cp_size: int) -> None:
        """Every rank keeps all heads, so any CP size will do."""

    def forward_pre_attn_and_core_attn(
        self,
        hidden_states: Tensor,
        attention_mask: Any,
        inference_context: Any = None,
        packed_seq_params: Any = None,
        sequence_len_offset: Any = None,
        *,
        inference_params: Any = None,
        pg_collection: Any = None,
        **_for_attention: Any,
    ) -> Tensor:
        """All but the output projection. As in Megatron, only a pack's offsets part documents."""
        self.refuse_inference(inference_context, inference_params)
        groups = pg_collection or self.pg_collection
        operations = self.operations(hidden_states, packed_seq_params, groups)
        qkv, gate, log_decay, beta = self._projected(hidden_states)
        out = self._mixed(operations, qkv, log_decay, beta)
        gate = gate.unflatten(-1, (-1, self.value_head_dim))
        if not self.recompute_norm_out:
            return self._normalized(out, gate)
        self.norm_out_checkpoint = tensor_parallel.CheckpointWithoutOutput()
        return self.norm_out_checkpoint.checkpoint(self._normalized, out, gate)

    def _projected(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The convolution's input, the output's gate, the log of the decay, and beta."""
        raise NotImplementedError

    def _mixed(
        self, operations: Operations, qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        weight, bias = self.conv1d.weight.squeeze(1), self.conv1d.bias
        qkv = operations.convolve(qkv, weight, bias=bias, activation=self.activation)
        q, k, v = qkv.split(self.in_proj_split_sections[:3], -1)
        q, k = (x.unflatten(-1, (-1, self.key_head_dim)) for x in (q, k))
        v = v.unflatten(-1, (-1, self.value_head_dim))
        return operations.recur(
            q, k, v, log_decay=log_decay, beta=beta, normalize=self.use_qk_l2norm
        )

    def _normalized(self, out: Tensor, gate: Tensor) -> Tensor:
        gated = self._apply_gated_norm(out.contiguous(), gate)
        return gated.reshape(*out.shape[:2], -1).transpose(0, 1).contiguous()


class GatedDeltaNet(_DeltaRule, stock.GatedDeltaNet):
    def _projected(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        projected = self.in_proj(hidden_states)[0].transpose(0, 1)
        qkv, gate, beta, alpha = projected.split(self._get_feat_dim_split(1), -1)
        batch, rows, _ = projected.shape
        log_decay, more = self._compute_gates(self.A_log, self.dt_bias, batch, rows, beta, alpha)
        return qkv, gate, log_decay, more["beta"]


class KimiDeltaAttention(_DeltaRule, stock.KimiDeltaAttention):
    # KDA's own forward reads the offsets and trades heads. That of its base only adds recompute.
    forward = stock.common._GDNBase.forward

    def _projected(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        def through(*projections: Any) -> Tensor:
            x = hidden_states
            for projection in projections:
                x, _ = self._proj(projection, x)
            return x.transpose(0, 1)

        qkv, beta = through(self.in_proj), through(self.beta_proj)
        if self.two_stage_gates:
            decay = through(self.f_a_proj, self.f_b_proj)
            gate = through(self.g_a_proj, self.g_b_proj)
        else:
            qkv, decay, gate = qkv.split(self._get_feat_dim_split(1), -1)
        log_decay = _channel_decay(decay, self.A_log, self.dt_bias, self.config.kda_lower_bound)
        return qkv, gate, log_decay, beta.float().sigmoid()

    def forward_post_core_attn(self, norm_out: Tensor) -> tuple[Tensor, Tensor | None]:
        """`_proj` keeps a projection out of FP8 under `kda_disable_fp8`."""
        return self._proj(super().forward_post_core_attn, norm_out)


@jit_fuser
def _channel_decay(x: Tensor, log_rate: Tensor, bias: Tensor, lower_bound: float | None) -> Tensor:
    """The log of KDA's decay, which Megatron leaves to fla's kernel."""
    x = (x.float() + bias).unflatten(-1, (len(log_rate), -1))
    rate = log_rate.float().exp()[:, None]
    if lower_bound is None:
        return -rate * torch.nn.functional.softplus(x)
    return lower_bound * (rate * x).sigmoid()
