"""Stand-ins for the GPU kernels that stock Megatron's recurrent layers call: fla's and mamba-ssm's.

They take one document in each batch row, a token at a time, and share no code with the package.
"""

import functools
import importlib
import sys
import types

import torch
from torch.nn.functional import conv1d, pad, silu, softplus


def l2norm(x):
    return (x.float() / (x.float().square().sum(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype)


def causal_conv1d(x, weight, bias, activation, initial_state, output_final_state, **documents):
    assert activation == "silu" and not any(documents.values())
    history = pad(x.transpose(1, 2), (weight.size(1) - 1, 0))
    return silu(conv1d(history, weight[:, None], bias, groups=len(weight))).transpose(1, 2), None


def _delta_rule(q, k, v, decay, beta):
    """`decay` is `[batch, tokens, heads, 1 or key width]`."""
    dtype, (q, k, v) = v.dtype, (x.float() for x in (q, k, v))
    state, out = v.new_zeros(len(v), v.size(2), k.size(3), v.size(3)), []
    for t in range(v.size(1)):
        state = state * decay[:, t, :, :, None]
        change = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * change[:, :, None]
        out.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return (torch.stack(out, 1) * q.size(3) ** -0.5).to(dtype), None


def chunk_gated_delta_rule(q, k, v, g, beta, **unused):
    assert not any(unused.values())
    return _delta_rule(q, k, v, g.exp()[..., None], beta)


def chunk_kda(q, k, v, g, beta, A_log, dt_bias, lower_bound, use_qk_l2norm_in_kernel, **rest):
    assert rest["use_gate_in_kernel"] and rest["cu_seqlens"] is None
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    g, rate = g.float() + dt_bias.view(g.shape[2:]), A_log.float().exp().view(-1, 1)
    g = -rate * softplus(g) if lower_bound is None else lower_bound * torch.sigmoid(rate * g)
    return _delta_rule(q, k, v, g.exp(), beta)


def rms_norm_gated(x, gate, weight, bias, activation, eps):
    assert activation == "sigmoid" and bias is None
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps) * gate.sigmoid()


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, z, dt_bias, dt_softplus, **unused):
    assert dt_softplus and not any(unused.values())
    dtype, x, dt = x.dtype, x.float(), softplus(dt.float() + dt_bias)
    B, C = (each.float().repeat_interleave(x.size(2) // each.size(2), 2) for each in (B, C))
    state, out = x.new_zeros(len(x), x.size(2), x.size(3), B.size(3)), []
    for t in range(x.size(1)):
        step = dt[:, t, :, None, None]
        state = state * (step * A[:, None, None]).exp()
        state = state + step * x[:, t, :, :, None] * B[:, t, :, None]
        out.append(torch.einsum("bhpn,bhn->bhp", state, C[:, t]))
    y = torch.stack(out, 1) + x * (D if D.dim() == 2 else D[:, None])
    return (y if z is None else y * silu(z)).to(dtype)


class RMSNorm(torch.nn.Module):
    """mamba-ssm's, which gates first and then normalises each group."""

    def __init__(self, width, eps, group_size, norm_before_gate, device, dtype):
        super().__init__()
        assert not norm_before_gate
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(width, device=device, dtype=dtype))

    def forward(self, x, z):
        groups = (x.float() * silu(z.float())).unflatten(-1, (-1, self.group_size))
        groups = groups / (groups.square().mean(-1, keepdim=True) + self.eps).sqrt()
        return (groups.flatten(-2) * self.weight).to(x.dtype)


def _fused_scan(*_, **__):
    raise AssertionError("only Megatron's path without the fused scan has a stand-in")


@functools.cache
def install():
    """For the rest of the process. Call it before anything imports Megatron's Mamba mixer."""
    from megatron.core.ssm.gated_delta_net import common, gdn, gdn2, kda

    kernels = l2norm, causal_conv1d, chunk_gated_delta_rule, chunk_kda, rms_norm_gated
    names = {kernel.__name__: kernel for kernel in kernels}
    for module in common, gdn, gdn2, kda:
        vars(module).update(names, HAVE_FLA=True, HAVE_FLA_KDA=True)
    mamba = types.ModuleType("mamba_ssm")
    vars(mamba).update(RMSNorm=RMSNorm, mamba_chunk_scan_combined=mamba_chunk_scan_combined)
    mamba.mamba_split_conv1d_scan_combined = _fused_scan
    paths = [f"mamba_ssm.ops.triton.{name}" for name in ("layernorm_gated", "ssd_combined")]
    sys.modules.update(dict.fromkeys(paths, mamba))
    importlib.import_module("megatron.core.ssm.mamba_mixer")
    for path in paths:
        del sys.modules[path]
