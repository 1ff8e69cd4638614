"""Small Hugging Face models, and the check that a call is refused."""

from contextlib import contextmanager

import pytest
import torch

from te_cp_attention.integrations.transformers import register

WINDOW = {"sliding_window": 5}
FAMILIES = {
    "llama": {},
    "mistral": WINDOW,
    "gemma2": {**WINDOW, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {**WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def small_model(family, implementation="te_cp", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    register()
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = AutoConfig.for_model(family, **sizes | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation, experts_implementation="eager"
    )


@contextmanager
def refused(match):
    with pytest.raises((ValueError, NotImplementedError), match=match):
        yield
