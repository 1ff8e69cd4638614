"""Sparse models of Hugging Face in bf16 on NCCL ranks, against each document alone in fp32."""

import warnings

import pytest
import torch

from te_cp_attention.integrations.transformers.objections import sparse_layers_of
from tests.gpu.test_pictures import errors_of, moved
from tests.support.hugging_face import small_model
from tests.support.model_checks import Call, each_alone, results_of
from tests.support.model_inputs import counting, packed, texts

LENGTHS = [949, 70, 5]  # The first is split, and has more keys than a query may choose.
WIDE = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.06, "vocab_size": 64}
INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 128, "q_lora_rank": 64}
# Each new shape of a kernel compiles for many seconds.
SIZES = {
    "glm_moe_dsa": INDEXER
    | {"num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 64}
    | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    | {"indexer_types": ["full", "shared"], "mlp_layer_types": ["dense"] * 2},
    "deepseek_v4": INDEXER
    | {"num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "o_lora_rank": 16}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
    | {"n_routed_experts": 2, "num_experts_per_tok": 2, "mlp_layer_types": ["moe"] * 2},
    "qwen4_text": {"num_attention_heads": 16, "head_dim": 256, "hc_lowrank": 16}
    | {"indexer_n_heads": 32, "indexer_head_dim": 128, "indexer_budget": 512}
    | {"layer_types": ["indexed_attention"] * 2, "partial_rotary_factor": 0.25},
}


def waits_in_layers(model, group, call):
    """Where a sparse layer's forward waits for the GPU."""
    for layer in sparse_layers_of(model.model):
        layer.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("warn"))
        layer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        results_of(model, group, call)
    return [f"{x.filename}:{x.lineno}" for x in seen if "called a synchronizing" in str(x.message)]


def errors_in_bf16(place, family, device):
    """Of the logits and the gradients: transformers' own on each document, and ours on the pack."""
    model, exact, stock = (
        small_model(family, x, **WIDE | SIZES[family], use_cache=False).to(device).train()
        for x in ("te_cp", "eager", "eager")
    )
    documents = moved([x | {"position_ids": counting(x)} for x in texts(LENGTHS)], device)
    expected, alone = each_alone(exact, documents), each_alone(stock.bfloat16(), documents)
    offsets = torch.tensor([0, *LENGTHS], device=device).cumsum(0).int()
    calls = {
        "no CP": Call(packed(documents), expected),
        "zigzag": Call(packed(documents), expected, True),
        "balanced": Call(packed(documents, cu_seq_lens_q=offsets), expected, True, "balanced"),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*plain torch")
        found = {name: results_of(model.bfloat16(), place.group, x) for name, x in calls.items()}
    errors = {name: errors_of(x, expected) for name, x in found.items()}
    waits = waits_in_layers(model, place.group, calls["balanced"]) if device == "cuda" else []
    return errors_of(alone, expected), errors, waits


@pytest.mark.parametrize("family", SIZES)
def test_bf16_loses_no_more_than_it_does_on_each_document_alone(newest, target, family):
    """A near tie flips a key in bf16, with us or without."""
    for stock, ours, waits in newest.run(2, errors_in_bf16, family, target.device):
        print(f"{family}: errors {ours}, and {stock} without us")
        assert (stock < 0.15).all()
        assert all((x < 2 * stock).all() for x in ours.values()), ours
        assert not waits
