"""Hybrids of Hugging Face in bf16 on NCCL ranks, against each document alone in fp32."""

import inspect
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from te_cp_attention.adapters.transformers import (
    CONVOLUTION,
    DELTA_RULES,
    MAMBA2_FUSED,
    MAMBA2_SCAN,
)
from tests.gpu.test_pictures import errors_of, moved
from tests.support.hybrid_models import mixers_in, small_hybrid
from tests.support.model_checks import Call, each_alone, results_of
from tests.support.model_inputs import counting, packed, texts

LENGTHS = [437, 70, 5]  # The first is split, into pieces that end inside the kernels' chunks.
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 128, "initializer_range": 0.06}
# Each new size of a recurrent head would cost minutes of compilation.
SIZES = {
    "qwen3_5_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "kimi_linear": {"linear_head_dim": 128, "head_dim": 64, "v_head_dim": 128}
    | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64},
    "nemotron_h": {"ssm_state_size": 128, "mamba_head_dim": 64, "chunk_size": 64},
}


@contextmanager
def in_plain_torch(model):
    """Where fla or mamba-ssm is installed, transformers would run its kernels instead."""
    source = vars(sys.modules[type(mixers_in(model)[0]).__module__])
    names = source.keys() & {CONVOLUTION, *DELTA_RULES, MAMBA2_SCAN, MAMBA2_FUSED}
    with patch.dict(source, {name: inspect.unwrap(source[name]) for name in names}):
        yield


def errors_in_bf16(place, family, device):
    """Of the logits and the gradients: transformers' own on each document, and ours on the pack."""
    model, exact, stock = (
        small_hybrid(family, x, **WIDE | SIZES[family], use_cache=False).to(device).train()
        for x in ("te_cp", "eager", "eager")
    )
    documents = moved([x | {"position_ids": counting(x)} for x in texts(LENGTHS)], device)
    with in_plain_torch(exact):
        expected, alone = each_alone(exact, documents), each_alone(stock.bfloat16(), documents)
    offsets = torch.tensor([0, *LENGTHS], device=device).cumsum(0).int()
    calls = {
        "no CP": Call(packed(documents), expected),
        "zigzag": Call(packed(documents), expected, True),
        "balanced": Call(packed(documents, cu_seq_lens_q=offsets), expected, True, "balanced"),
    }
    found = {name: results_of(model.bfloat16(), place.group, x) for name, x in calls.items()}
    return errors_of(alone, expected), {name: errors_of(x, expected) for name, x in found.items()}


@pytest.mark.parametrize("family", SIZES)
def test_bf16_loses_no_more_than_it_does_on_each_document_alone(ranks, target, family):
    pytest.importorskip("transformers")
    for stock, ours in ranks.run(2, errors_in_bf16, family, target.device):
        print(f"{family}: errors {ours}, and {stock} without us")
        assert (stock < 0.1).all()
        assert all((x < 2 * stock).all() for x in ours.values()), ours
