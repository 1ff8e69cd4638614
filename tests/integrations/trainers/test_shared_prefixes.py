"""What `share_prefixes` shares, with pictures too, and what it refuses."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from te_cp_attention.integrations.transformers import SwitchError, register, token_log_probs
from te_cp_attention.integrations.transformers.objections import decoder_of
from te_cp_attention.integrations.transformers.trainers.calls import WholeBatchModel
from tests.support.hugging_face import small_model
from tests.support.model_inputs import (
    PER_TOKEN,
    counting,
    illustrated,
    packed,
    padded,
    texts,
    words,
)
from tests.support.preferences import (
    SHARING,
    assert_as_on_one_process,
    plain_log_probs,
    preferring,
    with_its_own_loss,
)
from tests.support.sweeps import long
from tests.support.tiny_models import tiny_configs, tiny_model
from tests.support.trainers import Script, failure_of, stock_run


def answered(prompt, length):
    """`prompt` is a document of `tests.support.model_inputs`."""
    last = {name: x[:, -1:].expand(1, length) for name, x in prompt.items() if name in PER_TOKEN}
    last["input_ids"] = words(length, seed=length)
    return prompt | {name: torch.cat([prompt[name], x], 1) for name, x in last.items()}


def compared(place, eager, inputs, labels):
    """Each row's log-probabilities and the gradients; returns the tokens that the layers ran."""
    register()
    group, model, tokens = place and place.group, copy.deepcopy(eager), []
    decoder_of(model).set_attn_implementation({"": "te_cp"})
    if decoder_of(model).config is not model.config:
        model.set_attn_implementation({"": "te_cp", "text_config": "te_cp"})
    decoder_of(model).norm.register_forward_hook(lambda _, __, x: tokens.append(x[..., 0].numel()))
    whole = WholeBatchModel(model, group, None, False, shares_prefixes=True)
    found = token_log_probs(whole, labels, **inputs)
    wanted = plain_log_probs(eager, labels, **inputs)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    weights = torch.rand(wanted.shape, generator=torch.Generator().manual_seed(0))
    eager.zero_grad()
    ((found + wanted) * weights).sum().backward()
    whole.release()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        if theirs.grad is not None:
            if group is not None:
                dist.all_reduce(ours.grad, dist.ReduceOp.AVG, group)
            atol = 1e-5 + 3e-4 * theirs.grad.abs().max().item()
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=atol)
    return tokens[0] * (place.size if place else 1)


def tokens_for_text(place, lengths, left=(), first_label=20):
    prompt = {"input_ids": words(20, seed=0)}
    inputs = padded([answered(prompt, length) for length in lengths], left).inputs
    place_in_row = inputs["attention_mask"].cumsum(1) * inputs["attention_mask"]
    labels = inputs["input_ids"].masked_fill(place_in_row <= torch.tensor(first_label), -100)
    return compared(place, small_model("llama", "eager", vocab_size=60), inputs, labels)


def test_a_prompt_passes_through_the_layers_once():
    """But for its last two tokens: the last has three targets, and so parts the rows."""
    assert tokens_for_text(None, [5, 9, 7]) == 18 + 7 + 11 + 9


def test_rows_share_only_as_far_as_their_labels_agree():
    assert tokens_for_text(None, [5, 9], first_label=[[10], [20]]) == 8 + 17 + 21


def test_rows_at_other_positions_share_nothing_and_run_as_they_are():
    assert tokens_for_text(None, [5, 9], left=[0]) == 2 * 29


def test_rows_that_begin_apart_run_as_they_are():
    inputs = padded(texts([9, 14])).inputs
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    assert compared(None, small_model("llama", "eager", vocab_size=60), inputs, labels) == 2 * 14


def test_the_documents_of_a_pack_share_their_prefix():
    register()
    model, tokens = small_model("llama", vocab_size=60), []
    documents = [answered({"input_ids": words(20, seed=0)}, length) for length in (5, 9)]
    inputs = packed(documents, position_ids=torch.cat(list(map(counting, documents)), 1)).inputs
    labels = inputs["input_ids"].masked_fill(inputs["position_ids"] < 20, -100)
    wanted = plain_log_probs(model, labels, **inputs)
    model.model.norm.register_forward_hook(lambda _, __, x: tokens.append(x.size(1)))
    whole = WholeBatchModel(model, None, None, False, shares_prefixes=True)
    torch.testing.assert_close(token_log_probs(whole, labels, **inputs), wanted, rtol=0, atol=1e-4)
    assert tokens == [18 + 7 + 11]


def seeing(family):
    import transformers

    kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[transformers.CONFIG_MAPPING[family]]
    return tiny_model(kind, next(tiny_configs(kind, family)), "eager")


def tokens_for_pictures(place, family):
    eager = seeing(family)
    one, other = illustrated(eager)
    # The same tokens, and another picture.
    other = one | {name: x for name, x in other.items() if name not in PER_TOKEN}
    counts = []
    for prompts in [one, other, one, other], [one, other, other, one]:
        inputs = padded(list(map(answered, prompts, [3, 4, 5, 6]))).inputs
        is_text = inputs["attention_mask"].bool()
        is_text &= inputs["input_ids"] != eager.config.image_token_id
        labels = inputs["input_ids"].masked_fill(~is_text, -100)
        counts.append(compared(place, eager, inputs, labels))
    return one["input_ids"].size(1), counts


@pytest.mark.parametrize(
    "family", ["gemma3", *map(long, ["llava", "qwen2_vl", "qwen3_vl", "gemma4", "paligemma"])]
)
def test_pictures_are_part_of_a_prefix(two, family):
    prompt, (paired, unpaired) = tokens_for_pictures(None, family)
    assert (paired, unpaired) == (2 * (prompt - 2) + 4 * 2 + 18, 4 * (prompt + 6))
    for _, (on_shards, _) in two.run(2, tokens_for_pictures, family):
        assert on_shards == paired + -paired % 4


def _illustrated_pairs(prompts, examples):
    """As TRL's collator for pictures: the chosen rows, and then the rejected ones."""
    asked = [prompts[len(x["prompt_ids"]) % 2] for x in examples] * 2
    lengths = [len(x[name]) for name in ("chosen_ids", "rejected_ids") for x in examples]
    inputs = padded(list(map(answered, asked, lengths))).inputs
    ends = torch.tensor([[x["input_ids"].size(1)] for x in asked])
    is_answer = torch.arange(inputs["input_ids"].size(1)) >= ends
    return inputs | {"completion_mask": inputs["attention_mask"] * is_answer}


def with_pictures(family, kind, given):
    given["model"], given["ref_model"] = seeing(family), seeing(family)
    given["data_collator"] = partial(_illustrated_pairs, illustrated(given["model"]))


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_dpo_trains_on_pictures_as_on_one_process(two, family):
    script = preferring("DPO", change=partial(with_pictures, family), args={"learning_rate": 1e-3})
    stock = stock_run(script)
    assert any("vis" in name and x.any() for name, x in stock["gradients"][0].items())
    assert_as_on_one_process(two, script, stock)


def test_a_block_that_reaches_the_end_of_a_prefix_is_refused():
    """PaliGemma's prompt sees its own last token, of which each answer has a copy."""
    eager = seeing("paligemma")
    prompt = illustrated(eager)[0]
    inputs = padded([answered(prompt, length) for length in (3, 4)]).inputs
    inputs["token_type_ids"][:, : prompt["input_ids"].size(1)] = 0
    with pytest.raises(SwitchError, match="reaches the end of a shared prefix"):
        compared(
            None,
            eager,
            inputs,
            inputs["input_ids"].masked_fill(inputs["token_type_ids"] == 0, -100),
        )


def wrapped(kind, given):
    from tests.support.own_losses import subclassed

    given["model"] = subclassed(given["model"])


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
REFUSED = {
    "but Trainer cannot join": Script(),
    "but SFTTrainer cannot join": Script("SFTTrainer"),
    "attention_dropout=0.1": preferring("DPO", model={"attention_dropout": 0.1}),
    "lora_dropout.default.p=0.1": preferring(
        "DPO", lora={"lora_dropout": 0.1}, args={"disable_dropout": False}
    ),
    "jitter_noise=0.1": preferring("KTO", family="mixtral", model={"router_jitter_noise": 0.1}),
    "neftune_noise_alpha=5": preferring("Reward", args={"neftune_noise_alpha": 5}),
    "is a recurrent layer": preferring(
        "DPO", family="lfm2", model={"layer_types": ["conv", "full_attention"]}
    ),
    "rope_type='dynamic'": preferring("DPO", model={"rope_parameters": DYNAMIC_ROPE}),
    "chunked_attention layers": preferring("DPO", family="llama4_text"),
    "forward from outside transformers": preferring("DPO", change=wrapped),
    "did not call token_log_probs": Script(
        edit=partial(with_its_own_loss, plain_log_probs, Script())
    ),
}


@pytest.mark.parametrize("words", [*list(REFUSED)[:3], *map(long, list(REFUSED)[3:])])
def test_what_sharing_would_change_is_refused_by_name(words):
    failure = failure_of(None, replace(REFUSED[words], block=SHARING))
    assert words in failure and "share_prefixes" in failure
