"""Under the switch and CP=2, each family of models takes the step that it takes without both."""

import importlib
import importlib.util
import inspect
import sys
from unittest import SkipTest, mock

import torch
import torch.distributed as dist
from megatron.core import __version__, parallel_state
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import (
    MLATransformerConfig,
    multi_latent_attention,
    multi_token_prediction,
)
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from te_cp_attention.integrations.megatron import SwitchError, enable
from tests.support.megatron_core.layers import TOKENS, raises
from tests.support.megatron_core.steps import (
    VOCABULARY_SIZE,
    all_ours,
    announcements,
    assert_same_step,
    ends,
    gpt,
    slots,
    small_config,
    step,
)


def _assert_matches_stock(build, attention_layers, **fields):
    expected = step(build(small_config(**fields)))
    enable({})
    model = build(small_config(cp=2, **fields))
    assert all_ours(model) and len(slots(model)) == attention_layers
    assert_same_step(step(model), expected)


def _block(config):
    return gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)


def check_a_mixture_of_experts():
    experts = {"num_moe_experts": 4, "moe_layer_freq": 2, "moe_router_load_balancing_type": "none"}
    experts["moe_token_dispatcher_type"] = "allgather"  # the other one needs a CUDA stream
    with mock.patch.object(moe_utils, "te_general_gemm", None, create=True):  # unset without TE
        _assert_matches_stock(lambda c: gpt(c, _block(c)), 2, num_layers=2, **experts)


def check_multi_token_prediction():
    if "cp_group" not in inspect.signature(multi_token_prediction.roll_tensor).parameters:
        raise SkipTest("this release shifts MTP's tokens within each CP shard")

    def build(config):
        block = _block(config)
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, use_transformer_engine=False)
        return gpt(config, block, mtp_block_spec=mtp)

    needs_te = {"is_inference_column_parallel_linear": lambda _: False}
    with mock.patch.dict(vars(multi_token_prediction), needs_te):
        _assert_matches_stock(build, 2, num_layers=1, mtp_num_layers=1, mtp_loss_scaling_factor=0.5)


def check_multi_latent_attention():
    """The reference is ours on one rank, since Megatron's local attention takes no MLA."""
    # Without TE these names are None or mocks, and Megatron passes them to isinstance.
    for name in ("TELinear", "TEColumnParallelLinear", "QuantizedTensor"):
        if not isinstance(getattr(multi_latent_attention, name, None), type):
            setattr(multi_latent_attention, name, type(name, (), {}))
    fields = {"q_lora_rank": None, "kv_lora_rank": 16, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8}
    fields |= {"v_head_dim": 8, "rope_type": "rope", "num_query_groups": 4, "num_layers": 2}
    spec = gpt_layer_specs.get_gpt_layer_local_spec(multi_latent_attention=True)
    enable({})
    with announcements() as lines:
        _assert_matches_stock(
            lambda config: gpt(config, spec), 2, config_class=MLATransformerConfig, **fields
        )
    assert dist.get_rank() != 0 or "swapped 2 of its 2" in lines[0]  # each slot is filled twice


def hybrid(config, pattern):
    """Of attention (*) and MLP (-) layers. `hybrid_checks` has the recurrent ones."""
    if __version__.startswith("0.12"):
        raise SkipTest("this release's hybrid stack imports TE")
    if __version__ < "0.21" and not importlib.util.find_spec("triton"):  # which the mixers import
        for mixer in ("mamba_mixer", "gated_delta_product"):
            sys.modules.setdefault(f"megatron.core.ssm.{mixer}", mock.MagicMock())
    local = vars(gpt_layer_specs.get_gpt_layer_local_spec().submodules)

    def layer_of(*names):
        parts = TransformerLayerSubmodules(**{name: local[name] for name in names})
        return ModuleSpec(TransformerLayer, submodules=parts)

    if importlib.util.find_spec("megatron.core.models.hybrid"):
        from megatron.core.models.hybrid.hybrid_block import HybridStack as Stack
        from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules as Parts
        from megatron.core.models.hybrid.hybrid_model import HybridModel as Model

        layout = {"hybrid_layer_pattern": pattern}
    else:
        from megatron.core.models.mamba.mamba_model import MambaModel as Model
        from megatron.core.ssm.mamba_block import MambaStack as Stack
        from megatron.core.ssm.mamba_block import MambaStackSubmodules as Parts

        layout = {"hybrid_override_pattern": pattern}
    parts = Parts(
        attention_layer=layer_of("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=layer_of("pre_mlp_layernorm", "mlp", "mlp_bda"),
    )
    spec = ModuleSpec(Stack, submodules=parts)
    arguments = {"position_embedding_type": "rope", **layout, **ends()}
    final_norm = {"TENorm": WrappedTorchNorm}
    if hasattr(parts, "final_norm"):
        parts.final_norm = WrappedTorchNorm
    with mock.patch.dict(vars(sys.modules[Stack.__module__]), final_norm):
        return Model(config, spec, VOCABULARY_SIZE, TOKENS, **arguments)


def _hybrid_pipeline(pattern):
    expected = step(hybrid(small_config(), pattern))
    enable({})
    with announcements() as lines:
        assert_same_step(step(hybrid(small_config(cp=2, pp=2), pattern)), expected)
    return [line.split(":")[0] for line in lines]


def check_a_hybrid_whose_first_stage_has_no_attention():
    assert _hybrid_pipeline("--*-") == {
        0: ["rank 0 swapped 0 of its 0 attention layers"],
        2: ["rank 2 swapped 1 of its 1 attention layers"],
    }.get(dist.get_rank(), [])


def check_a_hybrid_whose_last_stage_has_no_attention():
    _hybrid_pipeline("**--")


def check_a_pipeline_with_no_attention_fails_on_its_last_stage():
    enable({})
    model = hybrid(small_config(pp=2), "----")
    if parallel_state.is_pipeline_first_stage():
        model(torch.zeros(1, TOKENS, dtype=torch.long), None, None)
    dist.barrier()
    if parallel_state.is_pipeline_last_stage():
        with raises(SwitchError, "the model has no attention layer"):
            model(None, None, None)
