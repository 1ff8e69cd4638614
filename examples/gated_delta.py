"""The demo's gated-delta layers, built without TransformerEngine. This needs megatron-core 0.21."""

import copy
from typing import Any

from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset


def hybrid_block_spec(config: Any, vp_stage: int | None) -> Any:
    """Megatron's local layers, with a gated-delta layer wherever `linear_attention_freq` says."""
    _do_without_fla()
    plain = copy.copy(config)
    plain.experimental_attention_variant = None
    block = get_gpt_decoder_block_spec(plain, use_transformer_engine=False, vp_stage=vp_stage)
    first = get_transformer_layer_offset(config, vp_stage)
    is_recurrent = variants.get_linear_attention_pattern(config)[first:]
    block.layer_specs = [
        _with_gated_delta_rule(layer) if is_recurrent[index] else layer
        for index, layer in enumerate(block.layer_specs)
    ]
    return block


def _with_gated_delta_rule(layer: Any) -> Any:
    layer = copy.deepcopy(layer)
    parts = gated_delta_net.GatedDeltaNetSubmodules(
        in_proj=ColumnParallelLinear,
        out_norm=layer.submodules.input_layernorm,
        out_proj=RowParallelLinear,
    )
    layer.submodules.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=parts)
    return layer


def _do_without_fla() -> None:
    """Megatron builds no such layer without fla, though neither run has it call fla's kernels."""
    gated_delta_net.common.HAVE_FLA = True
    gated_delta_net.gdn.chunk_gated_delta_rule = gated_delta_net.torch_chunk_gated_delta_rule
