"""Small models of megatron-core 0.21 with sparse attention, which is D in `hybrids`' patterns."""

import os
from unittest import mock

import torch
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.experimental_attention_variant import dsa

from te_cp_attention.adapters.megatron import Served, is_sparse
from te_cp_attention.integrations.megatron import disable, enable
from tests.support.megatron_core import hybrids, packs

LOGGED = "the indexer's logged loss"
SIZES = {"q_lora_rank": 16, "kv_lora_rank": 12, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4}
SIZES |= {"v_head_dim": 6, "num_query_groups": 4, "rope_type": "rope", "qk_layernorm": True}
# A score is zero if all heads' products are negative, and Megatron breaks such ties in any order.
# With 24 heads there are none.
SIZES |= {"dsa_indexer_n_heads": 24, "dsa_indexer_head_dim": 16, "dsa_indexer_topk": 6}
SETTINGS = {"config_class": MLATransformerConfig, "experimental_attention_variant": "dsa"}
SETTINGS |= {"cp_comm_type": "all_gather", "dsa_indexer_rotate_activation": False}
SETTINGS |= {"dsa_indexer_loss_coeff": 0.5, "dsa_indexer_use_sparse_loss": True}
# Otherwise the heads' weights are rounded to bf16, also in an fp32 model.
SETTINGS |= {"dsa_indexer_weights_proj_output_dtype": "fp32"}
SETTINGS |= {"dsa_indexer_weights_proj_use_quantization": False}


def config_for(pattern, **fields):
    return hybrids.config_for(pattern, **SIZES | SETTINGS | fields)


def served(chunks):
    return [isinstance(x, Served) for chunk in chunks for x in chunk.modules() if is_sparse(x)]


def step(chunks, microbatches, cut, total=packs.TOTAL):
    """Without frozen parameters, and with this rank's share of what the indexers logged."""
    tracker = dsa.DSAIndexerLossLoggingHelper.tracker
    tracker.clear()
    dsa.DSAIndexerLossAutoScaler.main_loss_backward_scale = None
    found = hybrids.step(chunks, microbatches, cut, total)
    found = {
        name: x
        for name, x in found.items()
        if ".indexer." not in name or chunks[0].config.dsa_indexer_loss_coeff
    }
    if "values" in tracker:  # Megatron later takes the mean over the CP ranks.
        logged = torch.stack([tracker["values"].sum(), tracker["raw_values"].sum()])
        found[LOGGED] = logged.cpu() / chunks[0].config.context_parallel_size
    return found


def _built(pattern, device, has_te=True, own=None, **fields):
    """Without `has_te`, a GPU gets the same layers as a CPU."""
    config = config_for(pattern, **fields)
    chunks = hybrids.model_for(pattern, config, device if has_te else "cpu", **own or {})
    for indexer in (
        x for chunk in chunks for x in chunk.modules() if isinstance(x, dsa.DSAIndexer)
    ):
        indexer._weights_proj_te_gemm_supported = None if has_te else False
    return [chunk.to(device) for chunk in chunks]


def on_each_document(pattern, microbatches, device="cpu", **fields):
    """Stock Megatron's step."""
    disable()
    documents = [each for pack in microbatches for each in pack]
    with mock.patch.dict(os.environ):  # A model sets NVTE_* for the whole process.
        chunks = _built(pattern, device, **fields)
        assert not any(served(chunks))
        return step(chunks, documents, lambda document, _: (document, None))


def model_for(pattern, layout="balanced", device="cpu", **fields):
    """Under the switch."""
    disable()
    enable({"layout": layout})
    chunks = _built(pattern, device, **fields)
    assert all(served(chunks))
    return chunks
