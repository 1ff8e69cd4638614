"""Small hybrid models of Hugging Face, whose states decay slowly."""

import torch

from tests.support.hugging_face import small_model
from tests.support.tiny_models import VOCABULARY, with_slow_decay

_MIXED = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LATENT = {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 4}
_GROUPS = {"n_groups": 2, "chunk_size": 4}
HYBRIDS = {
    "qwen3_5_text": _MIXED | _DELTA,
    "qwen3_5_moe_text": _MIXED | _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 8},
    "kimi_linear": {"linear_num_heads": 2, "linear_head_dim": 8, "num_key_value_heads": 4}
    | {"mlp_layer_types": ["dense"] * 2, **_MIXED, **_LATENT},
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp", "full_attention"]}
    | {"num_hidden_layers": 3, "mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8}
    | _GROUPS,
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},  # Each layer has attention beside its mixer.
    "mamba2": _GROUPS | {"num_heads": 4, "state_size": 8},  # It has no attention.
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},  # It has no recurrence.
}


def small_hybrid(family, implementation="te_cp", **changes):
    changes = HYBRIDS[family] | {"vocab_size": VOCABULARY} | changes
    model = with_slow_decay(small_model(family, implementation, **changes))
    for mixer in mixers_in(model):  # A bias of zero would hide padding that is read.
        for name, weight in mixer.named_parameters():
            if name.endswith(".bias"):
                weight.data.normal_(std=0.3)
    return model


def mixers_in(model):
    return [x for x in model.modules() if torch.nn.Conv1d in map(type, x.children())]
