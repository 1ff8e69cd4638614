"""Hugging Face models and calls that "te_cp" would get wrong, and so refuses."""

import inspect
from unittest.mock import patch

import pytest
import torch

from te_cp_attention import shard
from te_cp_attention.integrations.transformers import set_context_parallel_group
from tests.support.hugging_face import refused, small_model


def misuse_is_refused(place, device):
    model = small_model("llama").to(device)
    set_context_parallel_group(model, place.group)
    whole = torch.arange(16, device=device)[None]
    ids = own = shard(whole, 2, place.rank, seq_dim=1)
    for match, arguments in {
        "position_ids is required": {"position_ids": None},
        "must rise by 1": {"position_ids": whole[:, :8]},
        "Give each of the 2 ranks": {"position_ids": whole.chunk(2, 1)[place.rank]},
        "no padding inside a document": {"attention_mask": own != 5},
        "attention_mask has shape": {"attention_mask": torch.ones(1, 1, 8, 16)},
        "shifted inside each shard": {"labels": ids},
        "num_items_in_batch": {"labels": ids, "shift_labels": ids},
        "KV cache": {"use_cache": True},
        "output_attentions": {"output_attentions": True},
        "cu_seq_lens_q": {"cu_seq_lens_q": torch.tensor([0, 4, 16])},
    }.items():
        with refused(match):
            model(ids, **{"position_ids": own, **arguments})
    with refused("shifted inside each shard"):
        model.forward(ids, position_ids=own, labels=ids)
    with refused("KV cache"):
        model.generate(ids, max_new_tokens=1)
    mixer = model.model.layers[1].self_attn
    with (
        patch.object(mixer, "forward", lambda hidden_states, **_: (hidden_states.cumsum(1), None)),
        refused("Only 1 of the 2 layers"),
    ):
        model(ids, position_ids=own)
    for match, other in {
        "attn_implementation='eager'": small_model("llama", "eager"),
        "rope_type": small_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
        "convolutions": small_model("lfm2", layer_types=["conv", "full_attention"]),
    }.items():
        with refused(match):
            set_context_parallel_group(other, place.group)
    set_context_parallel_group(model, None)
    assert model(whole, labels=whole).loss.isfinite()


def test_misuse_under_cp_is_refused_on_every_rank(ranks, target):
    ranks.run(2, misuse_is_refused, target.device)


def sharded_call(model, place, device):
    set_context_parallel_group(model.to(device), place.group)
    own = shard(torch.arange(16, device=device)[None], 2, place.rank, seq_dim=1)
    inputs = {"input_ids": own, "position_ids": own}
    return inputs, {**inputs, "labels": own, "shift_labels": own, "num_items_in_batch": 16}


def router_loss_is_refused(place, device):
    for in_config in False, True:
        model = small_model("gpt_oss", output_router_logits=in_config)
        inputs, labelled = sharded_call(model, place, device)
        asked = {} if in_config else {"output_router_logits": True}
        for call in model, model.forward:
            with refused("output_router_logits with labels"):
                call(**labelled, **asked)
        assert model(**inputs, **asked).router_logits
        assert model(**labelled, output_router_logits=False).loss.isfinite()


def foreign_losses_are_refused(place, device):
    from transformers import GPT2DoubleHeadsModel

    model = small_model("whisper", decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=8)
    _, labelled = sharded_call(model, place, device)
    for call in model, model.forward:
        with refused("WhisperForCausalLM computes a loss of its own"):
            call(**labelled)
    with refused("GPT2DoubleHeadsModel.*whole sequence"):
        set_context_parallel_group(GPT2DoubleHeadsModel(small_model("gpt2").config), place.group)
    for add in torch.Tensor.add, torch.Tensor.add_:
        model = small_model("llama")
        model.forward = lambda add=add, plain=model.forward, **x: (add(plain(**x).loss, 1),)
        sharded_call(model, place, device)
        with refused("changes the result of its loss_function"):
            model(**labelled)
    model = small_model("llama")
    signature = inspect.signature(model.forward)
    sharded_call(model, place, device)
    assert inspect.signature(model.forward) == signature
    with torch.inference_mode():
        assert model(**labelled, return_dict=False)[0].isfinite()


def unreachable_attention_is_refused(place, device):
    for family in "bloom", "xlm", "openai-gpt":
        with refused(f"{family} models: .* bypasses"):
            set_context_parallel_group(small_model(family), place.group)
    for family in "stablelm", "nemotron":
        model = small_model(family, head_dim=8)
        inputs, _ = sharded_call(model, place, device)
        with refused("does not hand its keyword arguments"):
            model(**inputs)
        set_context_parallel_group(model, None)
        assert model(inputs["input_ids"]).logits.isfinite().all()


@pytest.mark.parametrize(
    "check", [router_loss_is_refused, foreign_losses_are_refused, unreachable_attention_is_refused]
)
def test_models_that_shards_would_get_wrong_are_refused_on_every_rank(ranks, target, check):
    ranks.run(2, check, target.device)


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_with_its_own_attention_is_refused_without_cp(family):
    with refused(f"{family} models: .* bypasses"):
        small_model(family)(torch.ones(1, 4, dtype=torch.long))


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.zeros(1, 1, 4, 4)}, r"attention_mask of shape \(1, 1, 4, 4\)"),
        ({"is_causal": False}, "later tokens"),
        ({"position_bias": torch.zeros(4)}, "the tensor position_bias"),
        ({"position_ids": torch.tensor([[0, 1, 6, 7]])}, "set_context_parallel_group"),
    ],
)
def test_what_cannot_run_is_refused_without_cp(arguments, match):
    with refused(match):
        small_model("llama")(torch.ones(1, 4, dtype=torch.long), **arguments)
