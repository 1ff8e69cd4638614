"""Small models of megatron-core 0.21 with recurrent layers, whose states fade slowly.

A model is given by its pattern: G for the gated delta rule, K for KDA, M for Mamba2, * for
attention, D for sparse attention, - for an MLP and E for experts. After "gpt:" it is a GPTModel,
with an MLP in each layer.
"""

import copy
import dataclasses
import os
import zlib
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm import gated_delta_net as delta
from megatron.core.ssm import mamba_layer
from megatron.core.ssm.kda_layer_config import KDALayerConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)

from te_cp_attention import Mask, recur
from te_cp_attention.adapters.megatron import Served, is_mixer
from te_cp_attention.integrations.megatron import mixers
from tests.support.megatron_core import packs
from tests.support.megatron_core.layers import draw
from tests.support.megatron_core.steps import VOCABULARY_SIZE, chunks_of, parameters

# No CP size divides these heads.
SIZES = {"linear_num_key_heads": 3, "linear_num_value_heads": 3}
SIZES |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
SIZES |= {"mamba_num_heads": 9, "mamba_num_groups": 3, "mamba_head_dim": 4, "mamba_state_dim": 8}
PROJECTIONS = {"in_proj": ColumnParallelLinear, "out_proj": RowParallelLinear}


class Norm(torch.nn.RMSNorm):
    """Unlike Megatron's wrapper of it, this allows sequence parallelism."""

    def __init__(self, config, hidden_size, eps, **_):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


class Replicated(torch.nn.Linear):
    """For TE's linear layer with parallel_mode="duplicated"."""

    def __init__(self, inputs, outputs, bias, **_):
        super().__init__(inputs, outputs, bias)

    def forward(self, x):
        return super().forward(x), None


class IndexNorm(torch.nn.LayerNorm):
    def __init__(self, hidden_size, eps, **_):
        super().__init__(hidden_size, eps)


def config_for(pattern, kda=None, **fields):
    """`kda` has the fields that only KDA's config knows, which a hybrid stack copies from this."""
    layers = pattern.removeprefix("gpt:").split("/")[0].replace("|", "")
    # Stock's fused Mamba scan needs causal-conv1d, which has to be compiled.
    usual = {"num_layers": len(layers), "normalization": "RMSNorm", "use_mamba_mem_eff_path": False}
    usual["activation_func"] = torch.nn.functional.silu
    if not pattern.startswith("gpt:"):
        usual["is_hybrid_model"] = True
    elif "K" in pattern:
        usual["config_class"] = KDALayerConfig
    else:
        usual["experimental_attention_variant"] = "gdn"
        usual["linear_attention_freq"] = [int(kind == "G") for kind in layers]
    config = packs.config_for(**usual | SIZES | fields)
    vars(config).update(kda or {})
    return config


def local_parts(experts=None):
    """The submodules of each kind of layer, without TE."""
    parts = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=experts).submodules
    return dataclasses.replace(parts, input_layernorm=Norm, pre_mlp_layernorm=Norm)


def local_mixer(kind, **params):
    if kind == "G":
        parts = delta.GatedDeltaNetSubmodules(out_norm=Norm, **PROJECTIONS)
        return ModuleSpec(delta.GatedDeltaNet, params, parts)
    if kind == "K":
        gates = dict.fromkeys(("f_a_proj", "g_a_proj"), Replicated)
        gates |= dict.fromkeys(("beta_proj", "f_b_proj", "g_b_proj"), ColumnParallelLinear)
        parts = delta.KimiDeltaAttentionSubmodules(out_norm=Norm, **PROJECTIONS, **gates)
        return ModuleSpec(delta.KimiDeltaAttention, params, parts)
    if kind == "M":
        from megatron.core.ssm import mamba_mixer  # only once it has kernels or their stand-ins

        parts = mamba_mixer.MambaMixerSubmodules(**PROJECTIONS)
        return ModuleSpec(mamba_mixer.MambaMixer, params, parts)
    return _local_sparse_attention() if kind == "D" else local_parts().self_attention


def _local_sparse_attention():
    """Megatron's own spec, from a stand-in for the backend that names TE's layers."""
    backend = SimpleNamespace(
        linear=lambda: Replicated,
        column_parallel_linear=lambda: ColumnParallelLinear,
        row_parallel_linear=lambda: RowParallelLinear,
        layer_norm=lambda rms_norm, for_qk: Norm if rms_norm else IndexNorm,
    )
    config = SimpleNamespace(
        multi_latent_attention=True, qk_l2_norm=False, qk_layernorm=True, normalization="RMSNorm"
    )
    spec = variants.get_dsa_module_spec_for_backend(config, backend)
    spec.submodules.linear_q_down_proj = spec.submodules.linear_kv_down_proj = ColumnParallelLinear
    return spec


def _prediction_block(inner=None, depths=1):
    norms = dict.fromkeys(("enorm", "hnorm", "layer_norm"), Norm)
    parts = mtp.MultiTokenPredictionLayerSubmodules(
        **norms, eh_proj=ColumnParallelLinear, mtp_model_layer=inner
    )
    layer = ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=parts)
    return mtp.MultiTokenPredictionBlockSubmodules([layer] * depths)


def local_stack(experts=None, **own_mixers):
    """`own_mixers` has specs under the letters of the pattern."""
    local, bda = local_parts(), local_parts().self_attn_bda
    mixer = {kind: local_mixer(kind) for kind in "GKM*D"} | own_mixers

    def mixing(kind):
        parts = {"input_layernorm": Norm, "self_attention": mixer[kind], "self_attn_bda": bda}
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**parts))

    def feeding(mlp):
        parts = {"pre_mlp_layernorm": Norm, "mlp": mlp, "mlp_bda": bda}
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**parts))

    mamba = mamba_layer.MambaLayerSubmodules(norm=Norm, mixer=mixer["M"], mamba_bda=bda)
    parts = HybridStackSubmodules(
        mamba_layer=ModuleSpec(mamba_layer.MambaLayer, submodules=mamba),
        gdn_layer=mixing("G"),
        kda_layer=mixing("K"),
        attention_layer=mixing("*"),
        dsa_layer=mixing("D"),
        mlp_layer=feeding(local.mlp),
        moe_layer=experts and feeding(local_parts(experts).mlp),
        mtp_block_spec=ModuleSpec(mtp.MultiTokenPredictionBlock, submodules=_prediction_block()),
        final_norm=Norm,
    )
    return ModuleSpec(HybridStack, submodules=parts)


def _gpt(config, layers, has_te, **ends):
    """Multi-token prediction gets a layer of the last one's kind."""
    if has_te:
        block = variants.get_transformer_block_with_experimental_attention_variant_spec(config)
        return GPTModel(config, block, VOCABULARY_SIZE, packs.TOTAL, **ends)
    specs = []
    for kind in layers:
        parts = copy.copy(local_parts(config.num_moe_experts))
        parts.self_attention = local_mixer(kind)
        specs.append(ModuleSpec(TransformerLayer, submodules=parts))
    if config.mtp_num_layers and ends["post_process"]:
        ends["mtp_block_spec"] = _prediction_block(specs[-1], config.mtp_num_layers)
    stages = config.pipeline_model_parallel_size * (
        config.virtual_pipeline_model_parallel_size or 1
    )
    first = get_transformer_layer_offset(config, ends["vp_stage"])
    block = TransformerBlockSubmodules(specs[first : first + len(specs) // stages], Norm)
    return GPTModel(config, block, VOCABULARY_SIZE, packs.TOTAL, **ends)


def model_for(pattern, config, device="cpu", **own_mixers):
    """This rank's chunks. A GPU gets Megatron's own specs, of TransformerEngine's layers."""

    def build(pre_process, post_process, vp_stage=None):
        ends = {"pre_process": pre_process, "post_process": post_process, "vp_stage": vp_stage}
        ends["position_embedding_type"] = "rope"
        if pattern.startswith("gpt:"):
            return _gpt(config, pattern.removeprefix("gpt:"), device == "cuda", **ends)
        stack = None if device == "cuda" else local_stack(config.num_moe_experts, **own_mixers)
        cut = pattern if config.pipeline_model_parallel_size > 1 else pattern.replace("|", "")
        return HybridModel(config, stack, VOCABULARY_SIZE, packs.TOTAL, cut, **ends)

    chunks = [chunk.to(device, config.params_dtype) for chunk in chunks_of(config, build)]
    for chunk in chunks:
        for name, parameter in parameters([chunk]).items():
            parameter.data.copy_(_values_of(name, parameter))
    return chunks


def _values_of(name, parameter):
    is_sharded = getattr(parameter, "tensor_model_parallel", False)
    shard = parallel_state.get_tensor_model_parallel_rank() if is_sharded else 0
    noise = draw(*parameter.shape, seed=zlib.crc32(name.encode()) + shard)
    if name.endswith("A_log"):  # A state keeps over a third of itself for 30 to 1,000 tokens.
        return torch.linspace(-7, -3.5, len(parameter))
    if parameter.dim() > 1:
        return noise * parameter.size(-1) ** -0.5
    return 0.3 * noise + (0 if name.endswith("bias") else 1)


def served(chunks):
    """For each recurrent layer, whether it runs through `convolve` and `recur`."""
    return [isinstance(x, Served) for chunk in chunks for x in chunk.modules() if is_mixer(x)]


def on_each_document(pattern, config, lengths, device="cpu", **own_mixers):
    """Stock Megatron's step. Every rank works out all of it, or all of its TP rank's share."""
    documents = [each for pack in lengths for each in packs.documents_of(pack, device)]
    with mock.patch.dict(os.environ):  # A model sets NVTE_* for the whole process.
        chunks = model_for(pattern, config, device, **own_mixers)
        assert not any(served(chunks))
        return step(chunks, documents, lambda document, _: (document, None))


def step(chunks, microbatches, cut, total=packs.TOTAL):
    """With the sums over TP ranks that Megatron's `finalize_model_grads` would make."""
    found = packs.step(chunks, microbatches, cut, total)
    if parallel_state.get_tensor_model_parallel_world_size() > 1:
        for name, parameter in parameters(chunks).items():
            marks = "sequence_parallel", "sum_gradients_across_tp_domain"
            if any(getattr(parameter, mark, False) for mark in marks):
                dist.all_reduce(found[name], group=parallel_state.get_tensor_model_parallel_group())
    return found


def losing_states():
    """As if each piece of a split document began from an empty state."""

    def on_pieces(q, k, v, part, check_ranks, **rest):
        follows = (part.indices.diff() == 1) & (part.positions[1:] > 0)
        offsets = [0, *(torch.nonzero(~follows)[:, 0] + 1).tolist(), len(part.indices)]
        return recur(q, k, v, Mask.documents(offsets), **rest)

    return mock.patch.object(mixers, "recur", on_pieces)
