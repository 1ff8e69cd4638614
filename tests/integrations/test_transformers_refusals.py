"""Hugging Face models and calls that "te_cp" would get wrong, and so refuses."""

import inspect
from types import MethodType, SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from te_cp_attention import shard
from te_cp_attention.arguments import ArgumentError
from te_cp_attention.integrations.transformers import (
    register,
    set_context_parallel_group,
    shift_labels,
)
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
        "cu_seq_lens_q": {"cu_seq_lens_q": torch.tensor([0, 4, 8])},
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
        refused("only 1 of its 2 layers"),
    ):
        model(ids, position_ids=own)
    for match, other in {
        "attn_implementation='eager'": small_model("llama", "eager"),
        "rope_type": small_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
        "convolutions": small_model("mamba"),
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
    return inputs, {**inputs, "labels": own + 1, "shift_labels": own + 1, "num_items_in_batch": 16}


def router_loss_is_refused(place, device):
    for in_config in False, True:
        model = small_model("gpt_oss", output_router_logits=in_config)
        inputs, labelled = sharded_call(model, place, device)
        asked = {} if in_config else {"output_router_logits": True}
        for call in model, model.forward:
            with refused("output_router_logits with labels"):
                call(**labelled, **asked)
        out = model(**inputs, **asked)
        out.router_logits[-1].sum().backward(retain_graph=True)
        with refused("aux_loss covers one shard"):
            (out.logits.sum() + out.aux_loss).backward()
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


def calls_around_the_gather_are_refused(place, device):
    model = small_model("llama")
    inputs, _ = sharded_call(model, place, device)
    with refused("never gathered"):
        model.model.forward(**inputs)


def fused_head(model):
    """As TRL's: it replaces `forward`, calls the decoder itself, and shifts labels if it must."""

    def forward(self, labels=None, shift_labels=None, **kwargs):
        return self.lm_head(self.model(**kwargs).last_hidden_state)

    model.forward = MethodType(forward, model)


def heads_patched_later_are_checked(place, device):
    model = small_model("gpt_oss")
    inputs, _ = sharded_call(model, place, device)
    own = inputs["input_ids"]
    fused_head(model)
    for call in model, model.forward:  # PEFT calls the second.
        with refused("shifted inside each shard"):
            call(**inputs, labels=own)
        with refused("output_router_logits with shift_labels"):
            call(**inputs, shift_labels=own, output_router_logits=True)
        assert call(**inputs, labels=own + 1, shift_labels=own + 1).isfinite().all()


def different_batches_are_refused(place, device):
    model = small_model("llama")
    inputs, _ = sharded_call(model, place, device)
    texts = torch.randperm(48, generator=torch.Generator().manual_seed(0)).view(3, 1, 16).to(device)

    def call(text, targets=None, **others):
        targets = shift_labels(text) if targets is None else targets
        ids, own = (shard(x, 2, place.rank, seq_dim=1) for x in (text, targets))
        labels = {"labels": own, "shift_labels": own, "num_items_in_batch": 15}
        return model(ids, position_ids=inputs["position_ids"], **labels | others)

    with refused("shards of different texts: at 2 places"):
        call(texts[place.rank])
    for name, value in {
        "num_items_in_batch": 7 + place.rank,
        "attention_mask": torch.arange(16, device=device)[None] < 14 + place.rank,
        "cu_seq_lens_q": torch.tensor([0, 16, 16][: 2 + place.rank]),
    }.items():
        with refused(f"{name} describes the whole batch, but differs"):
            call(texts[0], **{name: value})
    with refused("never shifted"):
        call(texts[0], texts[0])
    late = shift_labels(shard(texts[0], 2, place.rank, seq_dim=1))
    with refused("shift_labels was shifted inside each shard"):
        call(texts[0], shift_labels=late)
    with refused("labels train on 3 tokens of padding"):
        call(texts[0], attention_mask=torch.arange(16, device=device)[None] < 12)
    call(texts[0], texts[2])  # Targets need not be the next tokens,
    call(texts[0], shift_labels(texts[0]).index_fill(1, texts.new_tensor([3]), 49))  # or not all.


# The names of transformers' own, which the refusal looks for among its callers.
TRAINER = """
class Trainer:
    def evaluation_loop(self, loss_only):
        return self.prediction_step(loss_only)

    def prediction_step(self, prediction_loss_only):
        return self.compute_loss()
"""


def stock_evaluation_is_refused(place, device):
    model, names = small_model("llama"), {"__name__": "transformers.trainer"}
    _, labelled = sharded_call(model, place, device)
    exec(TRAINER, names)

    class Overriding(names["Trainer"]):
        def prediction_step(self, prediction_loss_only):
            return super().prediction_step(prediction_loss_only)

    def evaluate(kind, loss_only, remainder):
        trainer = kind()
        trainer.accelerator = SimpleNamespace(gradient_state=SimpleNamespace(remainder=remainder))
        trainer.compute_loss = torch.no_grad()(lambda: model(**labelled))
        return trainer.evaluation_loop(loss_only)

    with refused("one shard's logits for whole rows"):
        evaluate(names["Trainer"], loss_only=False, remainder=0)
    with refused("short last batch"):
        evaluate(names["Trainer"], loss_only=True, remainder=1)
    evaluate(names["Trainer"], loss_only=True, remainder=0)
    evaluate(Overriding, loss_only=False, remainder=1)


@pytest.mark.parametrize(
    "check",
    [
        router_loss_is_refused,
        foreign_losses_are_refused,
        calls_around_the_gather_are_refused,
        heads_patched_later_are_checked,
        different_batches_are_refused,
        stock_evaluation_is_refused,
    ],
)
def test_models_that_shards_would_get_wrong_are_refused_on_every_rank(ranks, target, check):
    ranks.run(2, check, target.device)


@pytest.mark.parametrize("family", ["bloom", "xlm", "openai-gpt", "gpt_neox_japanese", "git"])
def test_a_model_with_its_own_attention_is_refused_as_it_loads(family):
    with refused(f"{family} models: .* bypasses"):
        small_model(family)


def test_own_attention_defined_elsewhere_is_refused_by_its_first_forward():
    class HomeMadeAttention(torch.nn.Module):
        def forward(self, hidden_states, **_):
            return hidden_states, None

    model = small_model("llama", num_hidden_layers=1)
    model.model.layers[0].self_attn = HomeMadeAttention()
    with refused("HomeMadeAttention bypasses"):
        model(torch.ones(1, 4, dtype=torch.long))


def test_a_model_that_reads_the_mask_as_a_tensor_is_refused():
    with refused("uses it as a tensor"):
        small_model("doge")(torch.ones(1, 4, dtype=torch.long))


IDS = torch.ones(2, 4, dtype=torch.long)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("config=7", lambda: register(7)),
        ("model='gpt2'", lambda: set_context_parallel_group("gpt2", None)),
        ("model=Identity", lambda: set_context_parallel_group(torch.nn.Identity(), None)),
        ("group=2", lambda: set_context_parallel_group(small_model("llama"), 2)),
        (r"labels=\[1, 2\]", lambda: shift_labels([1, 2])),
        (r"labels=<Tensor \(\)", lambda: shift_labels(IDS[0, 0])),
        (r"labels=<Tensor \(2, 0\)", lambda: shift_labels(IDS[:, :0])),
        (r"position_ids=<Tensor \(2, 2\)", lambda: shift_labels(IDS, IDS[:, :2])),
        (r"attention_mask=<Tensor \(3, 2", lambda: shift_labels(IDS, None, IDS.expand(3, 2, 4))),
        ("attention_mask=True", lambda: shift_labels(IDS, None, True)),
        ("ignore_index=0.5", lambda: shift_labels(IDS, ignore_index=0.5)),
        ("ignore_index=-100", lambda: shift_labels(IDS.byte())),
    ],
)
def test_a_bad_argument_is_named_with_its_value(name, call):
    with pytest.raises(ArgumentError, match=f"{name}.* Pass "):
        call()


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.zeros(1, 1, 4, 4)}, r"attention_mask of shape \(1, 1, 4, 4\)"),
        ({"is_causal": False}, "later tokens"),
        ({"position_bias": torch.zeros(4)}, "position_bias=.* would be ignored"),
        ({"position_ids": torch.tensor([[0, 1, 6, 7]])}, "set_context_parallel_group"),
    ],
)
def test_what_cannot_run_is_refused_without_cp(arguments, match):
    with refused(match):
        small_model("llama")(torch.ones(1, 4, dtype=torch.long), **arguments)
